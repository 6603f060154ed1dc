"""The one queue of a link: whose waves go into the pump next, and which pulls cannot end in time.

The pump serves its waves in the order given, and holds only about `wave_seconds` of them. The rest
wait here. Each pull has one wave waiting, and plans its next when that goes in. The oldest pull
goes first, since pulls that shared the link evenly would all end late. Small pulls go ahead of
large ones.

While large pulls wait, the rate at which bytes land is the link's capacity, which says when each
would end. One that would be late is refused, so that the link spends its time on pulls that can
complete. A pull that has begun is never refused.
"""

import heapq
import itertools
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Protocol, cast

from msgspec import Struct

from pdkv.core.kernel import Signal
from pdkv.core.links.capacity import Capacity
from pdkv.core.runtime import Runtime
from pdkv.core.watch import Watchdog, copier_fault
from pdkv.plan.cost import WAVES_IN_PUMP, LinkModel, Pace, Probe, WaveKind
from pdkv.plan.waves import DirectRead, StagedRead
from pdkv.settings import limits
from pdkv.settings.staging_area import AreaSize
from pdkv.status import OK, Outcome, Status
from pdkv.wire.messages import Heartbeat

if TYPE_CHECKING:
    from pdkv import _native

GONE = Outcome(Status.NOT_YET_LINK, "the link was taken down")

# Beside its bytes, any wave takes this part of a full one's place in the pump.
_LEAST_DIRECT, _LEAST_STAGED = 1 / 512, 1 / 24
_MARGIN = 1.1  # of a pull's own time: one that only just fits is likely to waste it all


class Place(Struct, frozen=True, order=True, gc=False):
    """A pull's place in every queue. Those that compare lower go first."""

    large: bool
    number: int  # a lower one is older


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


class LargePull(Owner, Protocol):
    """The owner of each part whose place is `large`."""

    under_way: bool  # whether any of its waves has gone into a pump

    def seconds_left(self) -> float: ...
    def bytes_left(self, part: "Part") -> float: ...
    def refuse(self, cause: Outcome) -> None: ...


class Part:
    """What one link carries of a wave.

    Its owner hears of its end once it can write no more, with None for an outcome if it was
    withdrawn. If it is `lost`, it may write at any time.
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
        self.queue, self.read, self.owner = queue, read, owner
        self.overlaps = overlaps  # whether its calls may share the library with another's
        self.behind_others = False  # whether its link was busy when it came
        self.number = 0  # by which the pump knows it
        self.entered = 0.0  # when it went into the pump
        self.load = 0.0  # its share of the pump, in full waves
        self.end: _native.WaveEnd | None = None
        self.over = self.lost = False

    def finish(self, outcome: Outcome | None) -> None:
        self.over = True
        self.owner.on_ended(self, outcome)


class Pump(Protocol):
    """What the links of one device share."""

    native: "_native.ReaderHalf"

    def enter(self, part: Part) -> int: ...


class LinkQueue:
    """`after_failure(outcome, harmless)` says when a failed call's writes are over, if ever."""

    def __init__(
        self,
        runtime: Runtime,
        pump: Pump,
        number: int,
        address: str,
        heartbeat: Heartbeat,
        model: LinkModel,
        after_failure: Callable[[Outcome, bool], Awaitable[bool]],
    ) -> None:
        self.number, self.address, self.model = number, address, model
        self.in_pump: dict[Part, None] = {}
        self.drained: Signal[None] = Signal(runtime)  # it is closed, and no call of it is running
        self._runtime, self._pump, self._native = runtime, pump, pump.native
        self._heartbeat, self._after_failure = heartbeat, after_failure
        self._small: list[tuple[Place, int, Part]] = []  # heaps of the parts that wait
        self._large: list[tuple[Place, int, Part]] = []
        self._arrivals = itertools.count()
        self._load = 0.0  # of the parts in the pump
        self._passed = 0.0  # the load of small parts that have gone ahead of the first large one
        self._capacity = Capacity(runtime.policy.wave_seconds)
        self._closed = self._scheduled = self._review_due = self._dialling = False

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
            heapq.heappush(
                self._large if place.large else self._small, (place, next(self._arrivals), part)
            )
            self._review_due |= place.large and not cast(LargePull, part.owner).under_way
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
        """Last, so that a pull whose wave has just gone in has its next one here by then."""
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
        """Small parts go first, but not for longer than a full wave takes."""
        small, large = _first_of(self._small), _first_of(self._large)
        return large if large and (not small or self._passed >= 1) else small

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
        if not self._dialling:
            self._dialling = True
            requests.send(self.address, self._heartbeat).then(self._on_dialled)
        return False

    def _on_dialled(self, _: object) -> None:
        runtime = self._runtime
        if runtime.requests.keep_open(self.address):
            self._try_again()
        else:  # a refusal of our own comes at once, and must not be asked for again at once
            runtime.after(runtime.policy.backoff, self._try_again)

    def _try_again(self) -> None:
        self._dialling = False
        self._schedule()

    def _start(self, part: Part) -> None:
        read, native = part.read, self._native
        part.number, part.entered = self._pump.enter(part), self._runtime.now
        self.in_pump[part] = None
        self._load += part.load
        if isinstance(read, DirectRead):
            source = read.source
            call_bytes = min(self.model.direct.nbytes, limits.BLOCKS_PER_CALL * source.entry_bytes)
            shape = 0 if read.alone else id(source)
            native.start_direct(
                self.number, part.number, read.nbytes, shape, call_bytes, part.overlaps
            )
        elif isinstance(read, StagedRead):
            native.start_staged(
                self.number, part.number, read.theirs, read.mine, read.range_bytes, part.overlaps
            )
        else:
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
            self._runtime.spawn(self._fail(part, end))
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
        if self._large and _first_of(self._large):
            self._review_due |= self._capacity.landed(read.nbytes, self._runtime.now)
        else:
            self._capacity.forget()

    async def _fail(self, part: Part, end: "_native.WaveEnd") -> None:
        outcome, harmless = Outcome(Status(end.code), end.message), isinstance(part.read, Measure)
        if outcome.status is Status.TIMEOUT and end.timed_bytes and not harmless:
            self.pace_of(part).timed_out(end.timed_bytes)
        part.lost = not await self._after_failure(outcome, harmless)
        part.finish(outcome)
        self._native.resume_link(self.number)

    def abandon(self, cause: Outcome) -> None:
        """A call or a copy of it has never returned, so the waves that it touched never end."""
        self.close()
        for part in [part for part in self.in_pump if not part.over and self.touched(part)]:
            part.lost = True
            part.finish(cause)

    # Admission

    def _review(self) -> None:
        """Refuse the pulls that would end late, behind those that go before them."""
        self._review_due = False
        if (rate := self._capacity.rate) is None:
            return
        wait = sum(part.read.nbytes for part in self.in_pump) / rate
        waiting = [part for _, _, part in sorted(self._large) if not part.over]
        for owner, part in {cast(LargePull, part.owner): part for part in waiting}.items():
            seconds, left = owner.bytes_left(part) / rate, owner.seconds_left()
            late = wait + seconds * _MARGIN > left and self._capacity.is_known_for(left)
            if late and wait and not owner.under_way:
                cause = (
                    f"the link is overloaded: this pull would wait {wait:.3g} s and take "
                    f"{seconds:.3g} s, but its timeout leaves {left:.3g} s"
                )
                owner.refuse(Outcome(Status.LINK_BUSY, cause))
            else:
                wait += max(0.0, min(seconds, left - wait))


def _first_of(heap: list[tuple[Place, int, Part]]) -> Part | None:
    while heap and heap[0][2].over:
        heapq.heappop(heap)
    return heap[0][2] if heap else None


if TYPE_CHECKING:
    from pdkv import _native


class Pumping:
    """The threads that make the pump's calls read `parts`."""

    def __init__(
        self, runtime: Runtime, native: "_native.ReaderHalf", area: AreaSize, world_size: int
    ) -> None:
        self.native, self.area = native, area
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
