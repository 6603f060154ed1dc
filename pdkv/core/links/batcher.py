"""Batches clusters for the library's link and unlink calls, which give a status for each."""

from collections.abc import Callable
from typing import Generic, TypeVar

from pdkv.core.effects import Job, JobResult
from pdkv.core.kernel import Signal
from pdkv.core.runtime import Runtime
from pdkv.settings import limits
from pdkv.settings.policy import Action
from pdkv.status import Outcome

T = TypeVar("T")


class Batcher(Generic[T]):
    """Puts the items of one turn into as few calls as the limit allows.

    Items of different parties never share a call, so one that hangs holds up only its own party.
    """

    def __init__(self, runtime: Runtime, job: Callable[[list[T]], Job]) -> None:
        self._runtime = runtime
        self._job = job
        self._size = limits.CLUSTERS_PER_CALL
        self._waiting: dict[object, list[tuple[T, Signal[Outcome]]]] = {}

    def submit(self, item: T, party: object = None) -> Signal[Outcome]:
        if not self._waiting:
            self._runtime.last(self._flush)
        outcome: Signal[Outcome] = Signal(self._runtime)
        self._waiting.setdefault(party, []).append((item, outcome))
        return outcome

    def _flush(self) -> None:
        for waiting in self._waiting.values():
            for at in range(0, len(waiting), self._size):
                self._runtime.spawn(self._call(waiting[at : at + self._size]))
        self._waiting.clear()

    async def _call(self, batch: list[tuple[T, Signal[Outcome]]]) -> None:
        result: JobResult = await self._runtime.jobs.start(self._job([item for item, _ in batch]))
        outcomes = result.value if result.outcome.ok else [result.outcome] * len(batch)
        for (_, signal), outcome in zip(batch, outcomes, strict=True):
            if self._runtime.policy.action(outcome.status) is Action.SPLIT and len(batch) > 1:
                self._size = min(self._size, len(batch) // 2)
            signal.set(outcome)
