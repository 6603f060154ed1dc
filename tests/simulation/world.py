"""Time, the network and processes: everything that can be late, lost, paused or killed."""

import functools
import heapq
import itertools
import math
import random
import zlib
from collections import Counter

from pdkv.core.effects import Answer, HangUp, Note, Run, Send
from pdkv.core.node import Node
from pdkv.core.runtime import Runtime
from pdkv.status import Outcome, Status

CLOCK_OFFSET = 1e6  # every clock reads more than this, and no duration does


class Violation(AssertionError):
    pass


def require(condition, invariant, detail=""):
    if not condition:
        raise Violation(f"{invariant}: {detail}")


@functools.cache
def _durations_in(kind):
    return [field for field in ("silence", "patience", "lease") if hasattr(kind, field)]


class World:
    def __init__(self, seed, trace=None):
        self.random = random.Random(seed)
        self.now = 0.0
        self.processes = {}  # by address; a door is one more address for some process
        self.cuts = set()
        self.boots = itertools.count()
        self.hostility = 0.0  # scales the chance of every fault
        self.seen = Counter()
        self.fingerprint = 0
        self._trace = trace
        self._events = []
        self._order = itertools.count()

    def chance(self, probability):
        return self.random.random() < probability * self.hostility

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def run(self, seconds):
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        self.now = end

    def log(self, text):
        self.fingerprint = zlib.crc32(f"{self.now!r}{text}".encode(), self.fingerprint)
        if self._trace:
            self._trace(f"{self.now:12.6f} {text}")

    def carry(self, sender, receiver, deliver, *arguments):
        """One control message or one of the pump's frames, which may come late, twice or never."""
        message = arguments[-1]
        for field in _durations_in(type(message)):
            require(getattr(message, field) < CLOCK_OFFSET, "no trust in clocks", field)
        if self._trace:
            self._trace(f"{self.now:12.6f} {sender.address} > {receiver.address} {message}")
        if self.cuts and frozenset((sender.address, receiver.address)) in self.cuts:
            return
        copies = 1
        if self.chance(0.03):
            copies = self.random.choice((0, 2, 2))
            self.seen["repeated" if copies else "lost"] += 1
        for _ in range(copies):
            delay = 0.0001 + self.random.random() * 0.001
            if self.chance(0.02):
                delay = self.random.expovariate(1 / 0.4)
                self.seen["late"] += 1
            self.after(delay, receiver.step, deliver, *arguments)


class Process:
    """One agent's process: a real Node, with a clock of its own that drifts."""

    def __init__(self, world, address, role, policy):
        self.world = world
        self.address = address
        self.name = f"{address}#{next(world.boots)}".encode()
        self.alive = True
        self.device = None
        self.pumps = {}  # by whether it is the one that reads
        self.paused_since = self.paused_until = self.paused_for = 0.0
        self.rate = world.random.choice((1.0, 1.0, 0.7, 1.4))
        self._offset = CLOCK_OFFSET + world.random.uniform(0, 1e5)
        self._alarm = math.inf
        self._dialled = {}
        self._callers = {}
        fresh_id = lambda: f"{world.random.getrandbits(64):016x}"  # noqa: E731
        self.runtime = Runtime(self.clock(), policy, world.random.random, fresh_id)
        self.node = Node(self.runtime, role, address)
        world.processes[address] = self

    def clock(self):
        return self._offset + self.world.now * self.rate

    def step(self, action, *arguments):
        """Deliver one event, as soon as the process is running."""
        world, runtime = self.world, self.runtime
        if not self.alive:
            return
        if world.now < self.paused_until:
            world.after(self.paused_until - world.now, self.step, action, *arguments)
            return
        runtime.now = self.clock()
        for pump in self.pumps.values():
            pump.native.now = runtime.now
        action(*arguments)
        while True:
            self.node.hear_pumps()
            runtime.run()
            if runtime.outputs:
                outputs = runtime.outputs[:]
                runtime.outputs.clear()
                for output in outputs:
                    self._carry_out(output)
            if not any([pump.carry_out() for pump in self.pumps.values()]):  # noqa: C419
                break
        due = runtime.next_due()
        if due < self._alarm:
            self._alarm = due
            world.after((due - runtime.now) / self.rate + 1e-6, self.step, self._ring, due)

    def _ring(self, due):
        if self._alarm == due:
            self._alarm = math.inf

    def spawn(self, coroutine, then=lambda _: None):
        self.step(lambda: self.runtime.spawn(coroutine()).then(then))

    def _carry_out(self, output):
        world = self.world
        if isinstance(output, Send):
            peer = self._dialled.get(output.address) or world.processes[output.address]
            if peer.alive:
                self._dialled[output.address] = peer
                peer._callers[self] = None
                request = (self, output.address), self.address, output.number, output.request
                world.carry(self, peer, peer.node.on_request, *request)
            elif not world.chance(0.2):  # or its host is gone too, and nothing comes back
                self._unreachable(output.address)
        elif isinstance(output, Answer):
            peer, dialled = output.sender
            world.carry(self, peer, peer.node.on_reply, dialled, output.number, output.reply)
        elif isinstance(output, Run):
            self.device.start(output.job, lambda result: self._finish(output.number, result))
        elif isinstance(output, HangUp):
            self._dialled.pop(output.address, None)
        elif isinstance(output, Note):
            world.log(f"{self.address} {output.text}")

    def send_frame(self, reads, peer, frame):
        """The pump's frames take the control connection, if there is one."""
        if reads:
            receiver = self._dialled.get(peer.decode())
        else:
            receiver = next(each for each in self._callers if each.name == peer)
        if receiver:
            self.world.carry(self, receiver, receiver.receive_frame, not reads, self.name, frame)

    def receive_frame(self, reads, peer, frame):
        if pump := self.pumps.get(reads):
            pump.receive(peer, frame)

    def _finish(self, number, result):
        self.step(self.runtime.jobs.on_result, number, result)

    def _unreachable(self, address):
        self._dialled.pop(address, None)
        cause = Outcome(Status.LINK_FAILED, "connection refused")
        self.world.after(0.0005, self.step, self.node.on_unreachable, address, cause)

    def pause(self, seconds):
        start = max(self.world.now, self.paused_until)
        if self.paused_until < self.world.now:
            self.paused_since = start
        self.paused_until = start + seconds
        self.paused_for += seconds

    def kill(self):
        self.alive = False
        if self.device:
            self.device.scribble()
        for caller in self._callers:
            if caller._dialled.get(self.address) is self and not self.world.chance(0.2):
                caller._unreachable(self.address)
