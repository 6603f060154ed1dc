"""Drives the pump's real state machines, as its threads do in a real process."""

from pdkv.core.policy import UNSETTLED

_TICK = 0.02  # as in csrc/pump/messages.h


class SteppedPump:
    """One device's half. Only that of a decode device `reads`."""

    def __init__(self, device, native, reads=False):
        self.native, self.reads = native, reads
        self._device, self._process, self._world = device, device.process, device.world
        self._ticking = False
        self._lent = []
        native.now = self._process.clock()

    def carry_out(self):
        """Start all that it asks for, and say whether the core has news from it."""
        native, device = self.native, self._device
        if not self.reads:
            self._spoil_what_came_free()
        if (blocks := native.take_copy()) is not None:
            device.copy(self, blocks, lambda code: self._step(native.finish_copy, code))
            self._lent = native.lent()
        while self.reads and (read := native.take_read()):
            device.read(read, lambda outcome, call=read.call: self._step(self._end, call, outcome))
        for peer, frame in native.take_frames():
            self._process.send_frame(peer, frame)
        if native.active and not self._ticking:
            self._ticking = True
            self._world.after(_TICK / self._process.rate, self._step, self._tick)
        return self.reads and native.has_ends()

    def _step(self, action, *arguments):
        self._process.step(action, *arguments)

    def _end(self, call, outcome):
        status, message = outcome
        self.native.finish_read(call, status, message.encode(), status in UNSETTLED)

    def _tick(self):
        self._ticking = False
        self.native.tick()

    def take_back(self, reader):
        """As if the reader had been silent while another needed its memory."""
        if not self.reads and self.native.staging_used():
            self._world.seen["taken back"] += 1
            self.native.forget(reader)

    def _spoil_what_came_free(self):
        """As if it were gathered into again at once."""
        if self._lent:
            lent = self.native.lent()
            for offset, nbytes in self._lent:
                if (offset, nbytes) not in lent:
                    self._device.staging[offset : offset + nbytes] = 0xEE
            self._lent = lent
