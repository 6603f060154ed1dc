"""The one retry loop. It applies the policy (settings/policy.py) to the failures of some work.

The work is a pull, a link or an unlink. Each failure's code gives an action, and the action says
whether to try again, and whether with smaller waves. Any progress starts the count of tries again.

That count is there to end work which fails quickly, again and again. A peer that does not answer is
another matter: it may be back at any moment, and only the caller knows how long it is worth waiting
for. So in work that has a deadline, a try that has only waited costs time and is not counted.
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
# One of these is a wait if it took long to come, and a refusal like any other if it came at once.
WAITS = (
    Status.WAIT_PROC_TIMEOUT,
    Status.TIMEOUT,
    Status.LINK_FAILED,
    Status.PROCESSING_LINK,
    Status.DEVICE_OUT_OF_MEMORY,
)


@dataclass(frozen=True)
class Attempt:
    """One decision: the code, what was done about it, and the seconds since the work began."""

    status: Status
    action: Action
    seconds: float
    message: str


class Attempts:
    """`subject` names the work in the log. It is turned into text only for a line that needs it."""

    def __init__(self, runtime: Runtime, subject: object, *, has_deadline: bool = False) -> None:
        self.log: list[Attempt] = []
        self.waiting = False  # the last try only waited, and there has been no progress since
        self._runtime = runtime
        self._subject = subject
        self.started = runtime.now
        self._has_deadline = has_deadline
        self._failures = 0
        self._reported = False

    @property
    def failing(self) -> bool:
        """Whether the last failure has not been followed by progress."""
        return self._failures > 0 or self.waiting

    def progress(self) -> None:
        self._failures = 0
        self.waiting = False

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
            began = runtime.now
            outcome = tried or await step()
            tried = None
            if outcome.ok:
                return outcome
            action = runtime.policy.action(outcome.status)
            # After a stop, only a grave failure is still acted on.
            if stopped.done and (outcome.status is stopped.value.status or action not in GRAVE):
                break
            shrunk = EFFECTS[action].halves and shrink()
            delay = self.decide(outcome, shrunk=shrunk, seconds=runtime.now - began)
            if delay is None:
                return outcome
            await runtime.wait(stopped, seconds=delay)
        return None

    def decide(self, outcome: Outcome, *, shrunk: bool = False, seconds: float = 0) -> float | None:
        """Record what the policy does about a try that has failed after so many `seconds`.

        Gives the pause before a retry, if there is to be one.
        """
        runtime, policy = self._runtime, self._runtime.policy
        action = policy.action(outcome.status)
        if action is Action.INCREMENTAL:
            if shrunk:  # waves can halve only so often, so this need not use up a try
                self.record(outcome, action)
                return 0.0
            action = TABLE[outcome.status].at_one_block
        elif action is Action.DEAD:
            runtime.die(outcome)
        self.waiting = self.has_waited(outcome, seconds)
        # The failures before a wait were most likely the first signs of the same silence. The pause
        # after it is the shortest, so that a request is there when the peer comes back.
        self._failures = 0 if self.waiting else self._failures + 1
        spent = self._failures >= policy.max_attempts
        if action is Action.REPORT:
            self._report(outcome)
            spent = spent or self._reported  # an unexplained failure gets only one more try
            self._reported = True
        again = EFFECTS[action].again
        self.record(outcome, Action.RECOMPUTE if again and spent else action)
        if spent or not again:
            return None
        doublings = min(max(0, self._failures - 1), 32)
        ceiling = min(policy.backoff * 2.0**doublings, policy.max_backoff)
        return ceiling * (1 + runtime.jitter()) / 2

    def has_waited(self, failure: Outcome, seconds: float) -> bool:
        """Whether a try that has just failed, after so many seconds, has only met a silence."""
        runtime = self._runtime
        # A try may have joined a connection or a greeting that had nearly timed out already.
        slow = (
            seconds >= runtime.policy.call_timeout / 2 or runtime.requests.timed_out == runtime.now
        )
        return self._has_deadline and slow and failure.status in WAITS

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
