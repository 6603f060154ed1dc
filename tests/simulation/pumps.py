"""Drives the pump's real state machines, as its threads do in a real process."""

import struct

from pdkv.settings.policy import UNSETTLED
from pdkv.status import Outcome, Status
from tests.simulation.world import require

# As in csrc/pump/messages.h and messages.cpp.
_TICK = 0.02
_HEADER_BYTES = 20
_STAGE, _READY = 0, 4
_RANGE = struct.Struct("<QQQ")  # a Ready's wave, serial and begin


class SteppedHalf:
    def __init__(self, device, native):
        self.native = native
        self._device, self._process, self._world = device, device.process, device.world
        self._ticking = False
        native.now = self._process.clock()

    def receive(self, peer, frame):
        self.native.receive(peer, frame)

    def _send_and_keep_time(self):
        for peer, frame in self.native.take_frames():
            self._process.send_frame(self.reads, peer, frame)
        if not self._ticking and self.native.active:
            self._ticking = True
            self._world.after(_TICK / self._process.rate, self._process.step, self._tick)

    def _tick(self):
        self._ticking = False
        self.native.tick()


class SteppedReader(SteppedHalf):
    reads = True

    def __init__(self, device, native):
        super().__init__(device, native)
        self._last_read_into = {}  # by offset in the staging area

    def carry_out(self):
        """Start all that it asks for, and say whether the core has news from it."""
        native = self.native
        if (blocks := native.take_copy()) is not None:
            self._device.copy(self, blocks, self._on_scattered)
        while read := native.take_read():
            self._start(read)
        self._send_and_keep_time()
        return native.has_ends()

    def receive(self, peer, frame):
        if frame[_HEADER_BYTES] == _READY:
            _, _, begin = _RANGE.unpack_from(frame, _HEADER_BYTES + 1)
            self._world.seen["a wave's later range"] += begin > 0
        super().receive(peer, frame)

    def is_lent_to(self, read):
        offset = read.here * read.unit
        return self._last_read_into[offset] is read and offset in dict(self.native.lent())

    def _on_scattered(self, code):
        self._process.step(self.native.finish_copy, code)

    def _start(self, read):
        link = self._device.links.get(read.cluster)
        require(not (link and link.known_to_have_failed), "no call after a failure", read.cluster)
        if read.units:
            self._last_read_into[read.here * read.unit] = read
            rank = self._world.devices[read.cluster].pump(reads=False)
            if rank and rank.is_inside_a_range(read.there * read.unit):
                self._world.seen["a range's later piece"] += 1
        self._device.read(read, lambda outcome: self._process.step(self._end, read, link, outcome))

    def _end(self, read, link, outcome):
        status, message = outcome
        unsettled = status in UNSETTLED
        if link and unsettled:
            link.known_to_have_failed = True
        if unsettled and self._world.chance(0.1):  # the same fault ends the control connection
            lost = Outcome(Status.LINK_FAILED, "the control connection was lost")
            peer = self._world.devices[read.cluster].process
            self._process.node.on_unreachable(peer.address, lost)
        self.native.finish_read(read.call, status, message.encode(), unsettled)
        if unsettled and read.units and self.is_lent_to(read):
            self._world.seen["pinned"] += 1


class SteppedRank(SteppedHalf):
    reads = False

    def __init__(self, device, native):
        super().__init__(device, native)
        self._lent = set()  # the offset and size of each range
        self._gathering = set()  # the one of those that a gather writes to
        self._last_stage = {}  # by peer

    def carry_out(self):
        if self._lent:
            self._spoil_what_came_free()
            require(self._gathering <= self._lent, "no late write", "a gather's range is free")
        if (blocks := self.native.take_copy()) is not None:
            require(not self._gathering, "one gather at a time")
            lent = set(self.native.lent())
            # It is empty if the gather has taken over a range of just its size.
            self._gathering = lent - self._lent
            self._world.seen["taken back for another"] += not self._lent < lent
            self._spoil_what_came_free()
            self._device.copy(self, blocks, self._on_gathered)
        self._send_and_keep_time()
        return False

    def receive(self, peer, frame):
        if frame[_HEADER_BYTES] == _STAGE:
            self._last_stage[peer] = frame
        super().receive(peer, frame)

    def is_inside_a_range(self, at):
        return any(offset < at < offset + nbytes for offset, nbytes in self._lent)

    def take_back(self, reader):
        """As when it reaps a reader. The network may lose the refusal and repeat the request."""
        peer = reader.process.name
        if self._lent and peer in self._last_stage:
            self._world.seen["taken back"] += 1
            self.native.forget(reader.cluster)
            if self._world.random.random() < 0.5:
                self._world.seen["served twice"] += 1
                self.native.take_frames()
                self._world.after(0, self._process.step, self.receive, peer, self._last_stage[peer])

    def _on_gathered(self, code):
        self._process.step(self._finish_gather, code)

    def _finish_gather(self, code):
        self._gathering = set()
        self.native.finish_copy(code)

    def _spoil_what_came_free(self):
        """As if it were gathered into again at once."""
        lent = set(self.native.lent())
        for offset, nbytes in self._lent - lent:
            self._device.staging[False][offset : offset + nbytes] = 0xEE
        self._lent = lent
