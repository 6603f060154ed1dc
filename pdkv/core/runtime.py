"""The kernel of one node, with the parts that all its coroutines use."""

import math
from collections.abc import Callable
from typing import Any

from pdkv.core.effects import Note, Output
from pdkv.core.jobs import Events, Jobs
from pdkv.core.kernel import Kernel, Signal
from pdkv.core.requests import Requests
from pdkv.core.stats import Counters
from pdkv.core.throttle import Throttle
from pdkv.settings.policy import Policy
from pdkv.status import Outcome, Status

STUCK_CALLS = 5  # a job that outlasts this many call timeouts is taken never to return


class Runtime(Kernel):
    """`jitter` gives a number in [0, 1), and `fresh_id` an unguessable hex string."""

    def __init__(
        self, now: float, policy: Policy, jitter: Callable[[], float], fresh_id: Callable[[], str]
    ) -> None:
        super().__init__(now)
        self.policy, self.jitter, self.fresh_id = policy, jitter, fresh_id
        self.outputs: list[Output] = []
        self.requests = Requests(self, self.outputs, policy.call_timeout)
        self.jobs = Jobs(self, self.outputs)
        self.events = Events(self, self.jobs)
        self.counters = Counters()
        self.dead: Signal[Outcome] = Signal(self)
        self.slow_pull = math.inf  # a pull of this many seconds is logged
        self._throttle = Throttle()

    def note(self, level: str, text: str) -> None:
        self.outputs.append(Note(level, text))

    def warn(self, kind: str, text: str) -> None:
        """For a warning that every request may bring. Only so many of one kind are logged."""
        if line := self._throttle.line(kind, text, self.now):
            self.note("warning", line)

    def count_refusal(self, cause: str, why: str) -> None:
        """Of a ticket."""
        self.counters.add_refusal(cause, why, self.now)

    def die(self, cause: Outcome) -> None:
        if not self.dead.done:
            self.note("error", f"the agent is dead: {cause.status}: {cause.message}")
            self.dead.set(cause)

    async def finishes(self, call: Signal[Any], what: str) -> bool:
        """Wait for a job that cannot be abandoned. If it never returns, the agent dies."""
        # Counted in steps, so that a pause of this whole process uses up only one of them.
        for _ in range(STUCK_CALLS):
            await self.wait(call, seconds=self.policy.call_timeout)
            if call.done:
                return True
        self.die_stuck(what)
        return False

    def die_stuck(self, what: str) -> None:
        seconds = STUCK_CALLS * self.policy.call_timeout
        self.die(Outcome(Status.TIMEOUT, f"{what} has not returned in {seconds:g} s"))
