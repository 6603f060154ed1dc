"""Where the core meets the pump: one queue for each link, in front of one pump.

A wave has a `Part` for each link that it uses. The pump serves a link's parts in the order given,
and holds only about `wave_seconds` of them, so that a new pull never waits long behind an old one.
The rest wait here. Each pull has one wave waiting, and plans its next when that goes in. The
caller's priority decides which pull goes first. Among equals it is the oldest, since pulls that
shared the link evenly would all end late; but small pulls go ahead of large ones.
"""

import heapq
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, cast

from msgspec import Struct

from pdkv.core.kernel import Signal
from pdkv.core.links.overload import Capacity, Need, WaitingPull
from pdkv.core.runtime import Runtime
from pdkv.core.watch import Watchdog, copier_fault
from pdkv.plan.cost import WAVES_IN_PUMP, LinkModel, Pace, Probe, WaveKind
from pdkv.plan.waves import DirectRead, StagedRead
from pdkv.settings import limits
from pdkv.settings.staging_area import AreaSize
from pdkv.status import OK, Outcome, Status
from pdkv.wire.messages import Heartbeat, RankInfo

if TYPE_CHECKING:
    from pdkv import _native

GONE = Outcome(Status.NOT_YET_LINK, "the link was taken down")

# What a part costs beyond its bytes, in full waves. It bounds how many tiny parts the pump holds.
_LEAST_DIRECT, _LEAST_STAGED = 1 / 512, 1 / 24


class Place(Struct, frozen=True, order=True, gc=False):
    """A pull's place in every queue. Those that compare lower go first."""

    priority: float
    number: int  # a lower one is older
    large: bool


class Measure(Struct):
    """A wave that only times reads, for about `seconds` at most."""

    seconds: float
    found: Probe | None = None
    nbytes: int = 0


class Owner(Protocol):
    """Whoever has put a part in a queue."""

    place: Place

    def on_entered(self, part: "Part") -> None: ...
    def on_ended(self, part: "Part", outcome: Outcome | None) -> None: ...


class LargePull(Owner, WaitingPull, Protocol):
    """The owner of each part whose place is `large`."""

    def bytes_left(self, part: "Part") -> float: ...


class Part:
    """What one link carries of a wave.

    Its owner hears of its end once it can write no more, with None for an outcome if it was
    withdrawn.
    """

    __slots__ = (
        "behind_others",
        "end",
        "entered",
        "load",
        "lost",
        "number",
        "over",
        "overlaps",
        "owner",
        "queue",
        "read",
    )

    def __init__(
        self,
        queue: "LinkQueue",
        read: DirectRead | StagedRead | Measure,
        owner: Owner,
        *,
        overlaps: bool,
    ) -> None:
        self.queue = queue
        self.read = read
        self.owner = owner
        self.overlaps = overlaps  # whether its calls may share the library with another's
        self.behind_others = False  # whether its link was busy when it came
        self.number = 0  # by which the pump knows it
        self.entered = 0.0  # when it went into the pump
        self.load = 0.0  # its share of the pump, in full waves
        self.end: _native.WaveEnd | None = None
        self.over = False  # its owner has heard of its end
        self.lost = False  # it is over, yet may write at any time

    def finish(self, outcome: Outcome | None) -> None:
        self.over = True
        self.owner.on_ended(self, outcome)


class LinkQueue:
    """The parts for the link to one rank. The pump knows that link by `number`.

    `on_failure(outcome, harmless)` hears of a failed call at once, before anything else can decide
    the link's fate. Its signal is set when that call can write no more, or to False if never.
    """

    def __init__(
        self,
        runtime: Runtime,
        pumping: "Pumping",
        number: int,
        rank: RankInfo,
        model: LinkModel,
        on_failure: Callable[[Outcome, bool], Signal[bool]],
    ) -> None:
        self.number = number
        self.address = rank.address
        self.model = model
        self.in_pump: dict[Part, None] = {}
        self.drained: Signal[None] = Signal(runtime)  # it is closed, and no call of it is running
        self._runtime = runtime
        self._pumping = pumping
        self._native = pumping.native
        self._cluster = rank.cluster
        self._on_failure = on_failure
        self._small: list[tuple[Place, int, Part]] = []  # heaps of the parts that wait
        self._large: list[tuple[Place, int, Part]] = []
        self._arrivals = itertools.count()
        self._load = 0.0  # of the parts in the pump
        self._passed = 0.0  # the load of small parts that have gone ahead of the first large one
        self._capacity: Capacity | None = None  # only while large parts wait
        self._closed = False
        self._scheduled = False
        self._review_due = False
        self._connecting = False
        self._native.open_link(
            number,
            cluster=rank.cluster,
            address=rank.address,
            staging_bytes=rank.staging_bytes,
            cell_bytes=rank.cell_bytes,
            siblings=max(1, pumping.world_size // max(1, rank.layout.world_size)),
        )

    @property
    def busy(self) -> bool:
        return bool(self.in_pump or self._large)

    def submit(self, part: Part) -> None:
        part.behind_others = self.busy
        if self._closed:
            part.finish(GONE)
        elif not (self._small or self._large) and self._has_room(part):
            self._start(part)
        else:
            place = part.owner.place
            heap = self._large if place.large else self._small
            heapq.heappush(heap, (place, next(self._arrivals), part))
            if place.large and not cast(LargePull, part.owner).under_way:
                self._review_due = True
            self._schedule()

    def withdraw(self, part: Part) -> None:
        """Start nothing more of it."""
        if part in self.in_pump:
            self._native.stop(self.number, part.number)
        elif not (part.number or part.over):
            part.finish(None)
            self._schedule()

    def touched(self, part: Part) -> bool:
        """Whether any of its reads has reached the library."""
        if part in self.in_pump:
            return self._native.touched(self.number, part.number)
        return bool(part.end and part.end.touched)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._native.close_link(self.number)
        while part := self._next():
            part.finish(GONE)
        if not self.in_pump:
            self.drained.set(None)

    def forget(self) -> None:
        """It has drained, and none of its reads can land any more."""
        self._native.forget_link(self.number)

    # Into the pump

    def _schedule(self) -> None:
        """Choose the next part last in this turn, when every pull has had time to submit one."""
        if not self._scheduled:
            self._scheduled = True
            self._runtime.last(self._start_next)

    def _start_next(self) -> None:
        self._scheduled = False
        if (part := self._next()) and self._has_room(part):
            large = part.owner.place.large
            heapq.heappop(self._large if large else self._small)
            self._start(part)
            self._passed = 0.0 if large or not self._large else self._passed + part.load
            self._schedule()
        elif self._review_due:
            self._review()

    def _next(self) -> Part | None:
        """At equal priority small parts go first, but not for longer than a full wave takes."""
        small, large = _first_of(self._small), _first_of(self._large)
        if small is None or large is None:
            return small or large
        if small.owner.place.priority == large.owner.place.priority:
            return large if self._passed >= 1 else small
        return small if small.owner.place < large.owner.place else large

    def _has_room(self, part: Part) -> bool:
        read, model = part.read, self.model
        if isinstance(read, StagedRead):
            part.load = read.nbytes / model.staged.nbytes + _LEAST_STAGED
            if not self._is_connected():
                return False
        else:
            part.load = read.nbytes / model.direct.nbytes + _LEAST_DIRECT
        return not self.in_pump or self._load + part.load <= WAVES_IN_PUMP

    def _is_connected(self) -> bool:
        """The pump's frames take the control connection, which a silence or idleness may close."""
        requests = self._runtime.requests
        if requests.keep_open(self.address):
            return True
        if not self._connecting:
            self._connecting = True
            any_request = Heartbeat(self._cluster, reader=0, link="")
            requests.send(self.address, any_request).then(self._on_answer)
        return False

    def _on_answer(self, _: object) -> None:
        runtime = self._runtime
        if runtime.requests.keep_open(self.address):
            self._try_again()
        else:  # a refusal of our own comes at once, and must not be asked for again at once
            runtime.after(runtime.policy.backoff, self._try_again)

    def _try_again(self) -> None:
        self._connecting = False
        self._schedule()

    def _start(self, part: Part) -> None:
        read, native = part.read, self._native
        part.number = self._pumping.enter(part)
        part.entered = self._runtime.now
        self.in_pump[part] = None
        self._load += part.load
        if isinstance(read, DirectRead):
            source = read.source
            call_bytes = min(self.model.direct.nbytes, limits.BLOCKS_PER_CALL * source.entry_bytes)
            shape = 0 if read.alone else id(source)  # waves of one shape may share a call
            native.start_direct(
                self.number, part.number, read.nbytes, shape, call_bytes, part.overlaps
            )
        elif isinstance(read, StagedRead):
            native.start_staged(
                self.number, part.number, read.theirs, read.mine, read.range_bytes, part.overlaps
            )
        else:  # a Measure, which is one call of no bytes
            native.start_direct(self.number, part.number, 0, 0, 0, part.overlaps)
        part.owner.on_entered(part)

    # Out of it

    def on_end(self, part: Part, end: "_native.WaveEnd") -> None:
        part.end = end
        del self.in_pump[part]
        self._load = self._load - part.load if self.in_pump else 0.0
        if not end.code:
            self._learn(part, end)
            part.finish(OK)
        elif end.call_failed:
            self._fail(part, end)
        else:
            part.finish(Outcome(Status(end.code), end.message))
        if self._closed and not self.in_pump:
            self.drained.set(None)
        elif self._small or self._large:
            self._schedule()

    def pace_of(self, part: Part) -> Pace:
        return self.model.staged if isinstance(part.read, StagedRead) else self.model.direct

    def _learn(self, part: Part, end: "_native.WaveEnd") -> None:
        read, nbytes = part.read, end.timed_bytes
        if isinstance(read, Measure):
            return
        if nbytes and (seconds := end.timed_seconds) > 0:
            self.pace_of(part).observe(nbytes, seconds)
        if read.expected:
            kind = WaveKind.of(read.nbytes, busy=part.behind_others)
            overrun = end.link_seconds / read.expected
            self.model.learn(kind, overrun, staged=isinstance(read, StagedRead))
        runtime = self._runtime
        if not (self._large and _first_of(self._large)):
            self._capacity = None  # the link may now idle, and may have changed by the next time
        elif self._capacity is None:
            self._capacity = Capacity(
                runtime.policy.wave_seconds, self.model.bytes_per_second, runtime.now
            )
        elif self._capacity.landed(read.nbytes, runtime.now):
            self._review_due = True

    def _fail(self, part: Part, end: "_native.WaveEnd") -> None:
        outcome = Outcome(Status(end.code), end.message)
        harmless = isinstance(part.read, Measure)
        if outcome.status is Status.TIMEOUT and end.timed_bytes and not harmless:
            self.pace_of(part).timed_out(end.timed_bytes)

        def finish(stopped: bool) -> None:
            part.lost = not stopped
            part.finish(outcome)
            self._native.resume_link(self.number)

        self._on_failure(outcome, harmless).then(finish)

    def abandon(self, cause: Outcome) -> None:
        """A call or a copy of it has never returned, so the waves that it touched never end."""
        self.close()
        for part in [part for part in self.in_pump if not part.over and self.touched(part)]:
            part.lost = True
            part.finish(cause)

    def _review(self) -> None:
        """Refuse the pulls that would end late, behind those that go before them."""
        self._review_due = False
        if self._capacity is None:
            return
        needs = {}  # a wave may have several parts here
        for _, _, part in sorted(self._large):
            if not part.over:
                pull = cast(LargePull, part.owner)
                needs[pull] = Need(pull, pull.bytes_left(part), part.read.nbytes)
        self._capacity.refuse_late(sum(part.read.nbytes for part in self.in_pump), needs.values())


def _first_of(heap: list[tuple[Place, int, Part]]) -> Part | None:
    while heap and heap[0][2].over:
        heapq.heappop(heap)
    return heap[0][2] if heap else None


class Pumping:
    """A device's reader pump, which all its queues share, and the `parts` that are in it.

    The threads that make the library's calls look up in `parts` which blocks to read.
    """

    def __init__(
        self, runtime: Runtime, native: "_native.ReaderHalf", area: AreaSize, world_size: int
    ) -> None:
        self.native = native
        self.area = area
        self.world_size = world_size  # of this device's engine
        self.parts: dict[int, Part] = {}
        self._runtime = runtime
        self._numbers = itertools.count(1)
        self._watched = False

    def enter(self, part: Part) -> int:
        self.parts[number := next(self._numbers)] = part
        if not self._watched:
            self._watched = True
            self._runtime.spawn(self._watch())
        return number

    def take_ends(self) -> None:
        for end in self.native.take_ends():
            if end.code and (why := self.native.fault()):
                self._runtime.die(copier_fault(why))
            part = self.parts.pop(end.wave)
            if not part.over:
                part.queue.on_end(part, end)

    async def _watch(self) -> None:
        watchdog = Watchdog(self._runtime, self.native)
        while any(not part.over for part in self.parts.values()):
            for work in await watchdog.stuck_work():
                for queue in dict.fromkeys(part.queue for part in self.parts.values()):
                    if not work.copy and queue.number != work.link:  # all links share the copier
                        continue
                    what = "a scatter" if work.copy else f"a read from {queue.address}"
                    self._runtime.die_stuck(what)
                    queue.abandon(self._runtime.dead.value)
        self._watched = False
