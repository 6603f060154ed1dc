"""A link's queue of reads, and the library calls that it makes of them.

The library runs one call at a time on a link. So that the link does not idle while Python wakes, a
second call may wait at the library's own mutex. That one cannot be withdrawn, and nobody can tell
which of the two ran first. So neither counts until both have returned, and only if both succeeded.
"""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from pdkv.core import limits
from pdkv.core.links.line import Line, Place, Turns, Waiter
from pdkv.core.planning.cost import CALLS_AT_ONCE, LinkModel
from pdkv.core.policy import UNSETTLED
from pdkv.core.runtime.area import Area
from pdkv.core.runtime.effects import JobResult, Measure, ReadBlocks, ReadRange
from pdkv.core.runtime.kernel import Signal
from pdkv.core.runtime.runtime import Runtime
from pdkv.status import Outcome, Status

GONE = Outcome(Status.NOT_YET_LINK, "the link was taken down")

ReadJob = ReadBlocks | ReadRange | Measure


class Read(Waiter):
    """`done` is set once it can write no more, unless it is `lost`: then it may write at any time.

    Its value is an Outcome, or None if `halt` came before the library had the read.
    """

    __slots__ = ("halt", "job", "lost", "overlaps", "returned", "started", "value")

    def __init__(
        self, runtime: Runtime, job: ReadJob, nbytes: int, place: Place, halt: Signal[Outcome]
    ) -> None:
        super().__init__(runtime, place, nbytes)
        self.job, self.halt = job, halt
        self.overlaps = False  # whether it may be one of two calls in flight
        self.started: Signal[None] = Signal(runtime)
        self.returned: Signal[Outcome] = Signal(runtime)  # what its own call gave
        self.lost = False
        self.value: Any = None


@dataclass(eq=False, slots=True)
class _Call:
    returned: Signal[Outcome]
    partners: list["_Call"] = field(default_factory=list)  # in the library at the same time
    stuck: bool = False


class ReadQueue:
    """`after_failure(outcome, harmless)` says when a failed call's writes are over, if ever."""

    def __init__(
        self,
        runtime: Runtime,
        peer: str,
        model: LinkModel,
        area: Area,
        ranges: int,
        after_failure: Callable[[Outcome, bool], Awaitable[bool]],
    ) -> None:
        self.model = model
        self.ranges = Turns(runtime, ranges)  # of the peer's staging area
        self._runtime, self._peer, self._area = runtime, peer, area
        self._after_failure = after_failure
        self._line = Line[Read]()
        self._running: list[Read] = []  # the first read of each call that is taken from the line
        self._in_library: dict[_Call, Signal[JobResult]] = {}
        self._failing = 0  # calls whose failure is not yet dealt with
        self._sound = self._closed = self._scheduled = False
        self._last_return = -math.inf

    @property
    def calls(self) -> list[Signal[JobResult]]:
        """Those that have not returned."""
        return list(self._in_library.values())

    def close(self) -> None:
        self._closed = True
        while read := self._line.next():
            read.done.set(GONE)

    def submit(self, read: Read) -> None:
        if read.halt.done or self._closed:
            read.done.set(None if read.halt.done else GONE)
            return
        self._line.add(read)
        self._schedule()

    def withdraw(self, read: Read) -> None:
        """For one whose `halt` is set. It is too late if the library has it."""
        if not read.started.done and read not in self._running:
            read.done.set(None)

    def _schedule(self) -> None:
        """Last, so that the reads of one moment share a call, and the oldest pull's is there."""
        if not self._scheduled:
            self._scheduled = True
            self._runtime.last(self._start_next)

    def _start_next(self) -> None:
        self._scheduled, running = False, self._running
        if self._failing or len(running) == CALLS_AT_ONCE or not (first := self._line.next()):
            return
        if running and not (self._sound and first.overlaps and running[0].overlaps):
            return
        self._line.remove(first)
        running.append(first)
        self._runtime.spawn(self._call(self._merged(first)))
        self._schedule()

    def _merged(self, first: Read) -> list[Read]:
        batch, job, nbytes = [first], first.job, first.nbytes
        if isinstance(job, ReadBlocks):
            pairs = list(job.pairs)
            while read := self._line.first(first.place.large):
                if not (isinstance(read.job, ReadBlocks) and read.job.calls is job.calls):
                    break
                nbytes, blocks = nbytes + read.nbytes, len(pairs) + len(read.job.pairs)
                if nbytes > self.model.direct.nbytes or blocks > limits.BLOCKS_PER_CALL:
                    break
                self._line.remove(read, own_turn=False)
                batch.append(read)
                pairs += read.job.pairs
                first.overlaps &= read.overlaps
            if len(batch) > 1:
                first.job = ReadBlocks(job.cluster, job.calls, sorted(pairs))
            for read in batch:
                read.started.set(None)
        return batch

    async def _call(self, batch: list[Read]) -> None:
        first, job = batch[0], batch[0].job
        if isinstance(job, ReadRange) and not await self._take_range(first, job):
            return
        first.started.set(None)
        call = _Call(first.returned)
        for other in self._in_library:
            other.partners.append(call)
            call.partners.append(other)
        outcome = await self._make(call, batch)
        for partner in call.partners:
            outcome = _worse(outcome, await partner.returned)
        lost = call.stuck or any(partner.stuck for partner in call.partners)
        call.partners.clear()
        if not outcome.ok and not lost:
            lost = not await self._after_failure(outcome, isinstance(job, Measure))
        self._failing -= not first.returned.value.ok
        self._end(batch, outcome, lost)

    async def _take_range(self, read: Read, job: ReadRange) -> bool:
        """Ours is taken only now, so that a link that is stuck holds as few as can be."""
        offset = await self._area.take(job.nbytes, read.halt)
        if offset is not None and not (self._closed or self._failing):
            job.here = offset
            return True
        if offset is not None:
            self._area.give(offset)
        self._running.remove(read)
        self.submit(read)
        self._schedule()
        return False

    async def _make(self, call: _Call, batch: list[Read]) -> Outcome:
        runtime, first = self._runtime, batch[0]
        job = self._in_library[call] = runtime.jobs.start(first.job)
        if await runtime.finishes(job, f"a read from {self._peer}"):
            del self._in_library[call]
            outcome, first.value = job.value.outcome, job.value.value
            self._time(first.job, sum(read.nbytes for read in batch), job.value)
        else:
            outcome, call.stuck = runtime.dead.value, True
            self.close()
        self._sound = outcome.ok
        self._failing += not outcome.ok
        self._running.remove(first)
        call.returned.set(outcome)
        self._schedule()
        return outcome

    def _time(self, job: ReadJob, nbytes: int, result: JobResult) -> None:
        """Each of two calls is timed from the other's return."""
        pace = self.model.direct if isinstance(job, ReadBlocks) else self.model.staged
        seconds = result.ended - max(result.started, self._last_return)
        if isinstance(job, Measure):
            return
        if result.outcome.status is Status.TIMEOUT:
            pace.timed_out(nbytes)
        elif result.outcome.ok and seconds > 0:
            pace.observe(nbytes, seconds)
            self._last_return = result.ended

    def _end(self, batch: list[Read], outcome: Outcome, lost: bool) -> None:
        job = batch[0].job
        if isinstance(job, ReadRange) and not lost:
            self._area.give(job.here)
        for read in batch:
            read.lost = lost
            read.done.set(outcome)
        self._schedule()


def _worse(mine: Outcome, theirs: Outcome) -> Outcome:
    """Our own failure stands, unless theirs has left reads on the wire and ours has not."""
    if mine.ok or (theirs.status in UNSETTLED and mine.status not in UNSETTLED):
        return theirs
    return mine
