"""The library's link and unlink calls, which take several clusters and give a status for each."""

from collections.abc import Callable
from typing import Generic, TypeVar

from pdkv.core import limits
from pdkv.core.policy import Action
from pdkv.core.runtime.attempts import Attempts
from pdkv.core.runtime.effects import Job, JobResult, UnlinkClusters
from pdkv.core.runtime.kernel import Signal
from pdkv.core.runtime.runtime import Context
from pdkv.status import OK, Outcome, Status

T = TypeVar("T")


class Batcher(Generic[T]):
    """Puts what one party submits at one moment into as few calls as the limit allows."""

    def __init__(self, context: Context, job: Callable[[list[T]], Job]) -> None:
        self._context = context
        self._job = job
        self._size = limits.CLUSTERS_PER_CALL
        self._waiting: dict[object, list[tuple[T, Signal[Outcome]]]] = {}

    def submit(self, item: T, party: object = None) -> Signal[Outcome]:
        if not self._waiting:
            self._context.last(self._flush)
        outcome: Signal[Outcome] = Signal(self._context)
        self._waiting.setdefault(party, []).append((item, outcome))
        return outcome

    def _flush(self) -> None:
        for waiting in self._waiting.values():
            for at in range(0, len(waiting), self._size):
                self._context.spawn(self._call(waiting[at : at + self._size]))
        self._waiting.clear()

    async def _call(self, batch: list[tuple[T, Signal[Outcome]]]) -> None:
        result: JobResult = await self._context.start(self._job([item for item, _ in batch]))
        outcomes = result.value if result.outcome.ok else [result.outcome] * len(batch)
        for (_, signal), outcome in zip(batch, outcomes, strict=True):
            if self._context.policy.action(outcome.status) is Action.SPLIT and len(batch) > 1:
                self._size = min(self._size, len(batch) // 2)
            signal.set(outcome)


class Unlinker:
    """Removes this side's half of links, always by force: a plain unlink can hang on the peer."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._batcher = Batcher[int](context, UnlinkClusters)

    async def unlink(
        self, cluster: int, peer: str, first: Signal[Outcome] | None = None
    ) -> Outcome:
        """`first` gets the outcome of the first try."""
        context = self._context
        attempts = Attempts(context, f"unlink from {peer}")
        while True:
            call = self._batcher.submit(cluster)
            if not await context.finishes(call, f"unlinking {peer}"):
                outcome, delay = Outcome(Status.UNLINK_FAILED, "the call never returned"), None
            elif call.value.status in (Status.SUCCESS, Status.NOT_YET_LINK):
                outcome, delay = OK, None
            else:
                outcome, delay = call.value, attempts.decide(call.value).delay
            if first:
                first.set(outcome)
            if delay is None:
                return outcome
            await context.wait(seconds=delay)
