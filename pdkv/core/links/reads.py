"""A link's queue of reads. The library runs one call at a time on a link."""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from pdkv.core import limits
from pdkv.core.planning.cost import LinkModel, Pace
from pdkv.core.runtime.effects import JobResult, Measure, ReadBlocks, ReadRange
from pdkv.core.runtime.kernel import Semaphore, Signal
from pdkv.core.runtime.runtime import Runtime
from pdkv.status import Outcome, Status

_STAGED_AT_ONCE = 3  # one being gathered, one being read and one being scattered
_SMALL_READ = 8 << 20

GONE = Outcome(Status.NOT_YET_LINK, "the link was taken down")


class Read:
    """A place in the queue. `lost` means that it may still write, at any time."""

    __slots__ = ("done", "job", "lost", "nbytes", "started", "value")

    def __init__(
        self, runtime: Runtime, job: ReadBlocks | ReadRange | Measure, nbytes: int
    ) -> None:
        self.job, self.nbytes = job, nbytes
        self.done: Signal[Outcome | None] = Signal(runtime)  # None: halted before it started
        self.started = self.lost = False
        self.value: Any = None


class ReadQueue:
    """`after_failure(outcome, harmless)` says when a failed call's writes are over, if ever."""

    def __init__(
        self, runtime: Runtime, peer: str, after_failure: Callable[[Outcome, bool], Awaitable[bool]]
    ) -> None:
        self.model = LinkModel((), Pace(), Pace())
        self.window = Semaphore(runtime, _STAGED_AT_ONCE)
        self.call: Signal[JobResult] | None = None  # the latest
        self._runtime, self._peer, self._after_failure = runtime, peer, after_failure
        self._queue: deque[Read] = deque()
        self._calling = self._closed = False

    def close(self) -> None:
        self._closed = True
        while self._queue:
            self._queue.popleft().done.set(GONE)

    def submit(self, read: Read, halt: Signal[Outcome]) -> None:
        """`read.done` is set once it can write no more, unless it is `lost`."""
        if halt.done or self._closed:
            read.done.set(None if halt.done else GONE)
            return
        self._queue.append(read)
        halt.then(lambda _: self._withdraw(read))
        if not self._calling:
            self._calling = True
            self._runtime.spawn(self._make_calls())

    def _withdraw(self, read: Read) -> None:
        if not read.started and not read.done.done:
            self._queue.remove(read)
            read.done.set(None)

    async def _make_calls(self) -> None:
        runtime, small = self._runtime, False
        while self._queue:
            batch, small = self._next_batch(small_first=not small)
            job, nbytes = batch[0].job, sum(read.nbytes for read in batch)
            if isinstance(job, ReadBlocks) and len(batch) > 1:
                pairs = [pair for read in batch for pair in _pairs(read)]
                job = ReadBlocks(job.cluster, job.calls, sorted(pairs))
            self.call = call = runtime.jobs.start(job)
            lost = not await runtime.finishes(call, f"a read from {self._peer}")
            outcome = runtime.dead.value if lost else call.value.outcome
            if lost:
                self.close()
            elif not outcome.ok:
                lost = not await self._after_failure(outcome, isinstance(job, Measure))
            elif isinstance(job, Measure):
                batch[0].value = call.value.value
            else:
                pace = self.model.direct if isinstance(job, ReadBlocks) else self.model.staged
                pace.observe(nbytes, call.value.seconds, runtime.policy.wave_seconds)
            for read in batch:
                read.lost = lost
                read.done.set(outcome)
        self._calling = False

    def _next_batch(self, *, small_first: bool) -> tuple[list[Read], bool]:
        """Small reads go ahead of large ones, but never twice in a row while one waits."""
        candidates = [read for read in self._queue if read.nbytes <= _SMALL_READ]
        small = bool(candidates) and (small_first or len(candidates) == len(self._queue))
        if not small:
            candidates = [read for read in self._queue if read.nbytes > _SMALL_READ]
        first = candidates[0]
        batch, nbytes, blocks = [first], first.nbytes, len(_pairs(first))
        if isinstance(first.job, ReadBlocks):
            for read in candidates[1:]:
                if isinstance(read.job, ReadBlocks) and read.job.calls is first.job.calls:
                    nbytes, blocks = nbytes + read.nbytes, blocks + len(read.job.pairs)
                    if nbytes > self.model.direct.nbytes or blocks > limits.BLOCKS_PER_CALL:
                        break
                    batch.append(read)
        for read in batch:
            read.started = True
        self._queue = deque(read for read in self._queue if not read.started)
        return batch, small


def _pairs(read: Read) -> list[tuple[int, int]]:
    return read.job.pairs if isinstance(read.job, ReadBlocks) else []
