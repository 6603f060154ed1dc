"""The one retry loop. It applies the policy (settings/policy.py) to the failures of some work.

The work is a pull, a link or an unlink. Each failure's code gives an action, and the action says
whether to try again, and whether with smaller waves. Any progress starts the count of tries again.
"""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from pdkv.core.kernel import Signal
from pdkv.core.runtime import Runtime
from pdkv.settings import limits
from pdkv.settings.policy import EFFECTS, GRAVE, TABLE, Action
from pdkv.status import Outcome, Status

_REPORT_TEXT = 1000
_REPORT_ATTEMPTS = 16


@dataclass(frozen=True)
class Attempt:
    """One decision: the code, what was done about it, and the seconds since the work began."""

    status: Status
    action: Action
    seconds: float
    message: str


class Attempts:
    """`subject` names the work in the log. It is turned into text only for a line that needs it."""

    def __init__(self, runtime: Runtime, subject: object) -> None:
        self.log: list[Attempt] = []
        self._runtime = runtime
        self._subject = subject
        self.started = runtime.now
        self._failures = 0
        self._reported = False

    @property
    def failing(self) -> bool:
        """Whether the last failure has not been followed by progress."""
        return self._failures > 0

    def progress(self) -> None:
        self._failures = 0

    async def repeat(
        self,
        step: Callable[[], Awaitable[Outcome]],
        stopped: Signal[Outcome] | None = None,
        shrink: Callable[[], bool] = lambda: False,
        tried: Outcome | None = None,
    ) -> Outcome | None:
        """Run `step` until it succeeds. Gives OK, the failure given up on, or None if stopped.

        `shrink` halves the work, and says whether there was more than one block of it. `tried`
        is the outcome of a first try that the caller has made already.
        """
        runtime = self._runtime
        stopped = stopped or Signal(runtime)
        while not stopped.done:
            outcome = tried or await step()
            tried = None
            if outcome.ok:
                return outcome
            action = runtime.policy.action(outcome.status)
            # After a stop, only a grave failure is still acted on.
            if stopped.done and (outcome.status is stopped.value.status or action not in GRAVE):
                break
            delay = self.decide(outcome, shrunk=EFFECTS[action].halves and shrink())
            if delay is None:
                return outcome
            await runtime.wait(stopped, seconds=delay)
        return None

    def decide(self, outcome: Outcome, *, shrunk: bool = False) -> float | None:
        """Record what the policy does about a failure. Gives the pause before a retry, if any."""
        runtime, policy = self._runtime, self._runtime.policy
        action = policy.action(outcome.status)
        if action is Action.INCREMENTAL:
            if shrunk:  # waves can halve only so often, so this need not use up a try
                self.record(outcome, action)
                return 0.0
            action = TABLE[outcome.status].at_one_block
        elif action is Action.DEAD:
            runtime.die(outcome)
        self._failures += 1
        spent = self._failures >= policy.max_attempts
        if action is Action.REPORT:
            self._report(outcome)
            spent = spent or self._reported  # an unexplained failure gets only one more try
            self._reported = True
        again = EFFECTS[action].again
        self.record(outcome, Action.RECOMPUTE if again and spent else action)
        if spent or not again:
            return None
        ceiling = min(policy.backoff * 2.0 ** min(self._failures - 1, 32), policy.max_backoff)
        return ceiling * (1 + runtime.jitter()) / 2

    def record(self, outcome: Outcome, action: Action) -> None:
        runtime = self._runtime
        status, message = outcome
        self.log.append(Attempt(status, action, runtime.now - self.started, message))
        runtime.stats.decisions[f"{status}/{action}"] += 1
        # Whether anybody will compute the rest is for the caller to decide, and to say.
        step = "give up" if action is Action.RECOMPUTE else action
        line = f"{self._subject}: {status} -> {step}: {message}"
        if EFFECTS[action].again:
            runtime.note("info", line)
        else:
            runtime.warn(status.name, line)

    def _report(self, outcome: Outcome) -> None:
        runtime = self._runtime
        report = {
            "subject": str(self._subject)[:_REPORT_TEXT],
            "status": outcome.status.name,
            "message": outcome.message[:_REPORT_TEXT],
            "seconds": round(runtime.now - self.started, 6),
            "earlier": [f"{each.status}/{each.action}" for each in self.log[-_REPORT_ATTEMPTS:]],
            "jobs_running": len(runtime.jobs.running),
        }
        runtime.stats.fault_reports.append(report)
        del runtime.stats.fault_reports[: -limits.FAULT_REPORTS]
        runtime.note("error", f"fault report: {json.dumps(report)}")
