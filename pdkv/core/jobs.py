"""Calls that block, which the driver runs outside the core; and the poller of device events."""

import itertools
from typing import Any

from pdkv.core.effects import Job, JobResult, Output, QueryEvents, Run
from pdkv.core.kernel import Kernel, Signal
from pdkv.status import OK, Outcome

_FIRST_POLL, _SLOWEST_POLL = 0.0005, 0.005


class Jobs:
    def __init__(self, kernel: Kernel, outputs: list[Output]) -> None:
        self.running: dict[int, tuple[Job, float, Signal[JobResult]]] = {}  # with when it started
        self._kernel, self._outputs = kernel, outputs
        self._numbers = itertools.count(1)

    def start(self, job: Job) -> Signal[JobResult]:
        number = next(self._numbers)
        result: Signal[JobResult] = Signal(self._kernel)
        self.running[number] = job, self._kernel.now, result
        self._outputs.append(Run(number, job))
        return result

    def on_result(self, number: int, result: JobResult) -> None:
        self.running.pop(number)[2].set(result)


class Events:
    """One job at a time queries every event that is awaited, so any number need one thread."""

    def __init__(self, kernel: Kernel, jobs: Jobs) -> None:
        self._kernel, self._jobs = kernel, jobs
        self._awaited: dict[Signal[Outcome], object] = {}
        self._added: Signal[None] | None = None  # None while nothing is polled

    async def wait_for(self, event: object, unless: Signal[Any]) -> Outcome:
        """Until the event has passed or failed; or until `unless`, which the caller must check."""
        passed: Signal[Outcome] = Signal(self._kernel)
        self._awaited[passed] = event
        if self._added is None:
            self._added = Signal(self._kernel)
            self._kernel.spawn(self._poll())
        self._added.set(None)
        await self._kernel.wait(passed, unless)
        self._awaited.pop(passed, None)
        return passed.value if passed.done else OK

    async def _poll(self) -> None:
        pause = _FIRST_POLL
        while awaited := dict(self._awaited):
            added: Signal[None] = Signal(self._kernel)
            self._added = added
            query = await self._jobs.start(QueryEvents(list(awaited.values())))
            for passed, outcome in zip(awaited, query.value, strict=True):
                if outcome:
                    passed.set(outcome)
                    self._awaited.pop(passed, None)
            if self._awaited:
                await self._kernel.wait(added, seconds=pause)
            pause = _FIRST_POLL if added.done else min(2 * pause, _SLOWEST_POLL)
        self._added = None
