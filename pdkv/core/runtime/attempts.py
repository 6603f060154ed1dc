"""Applies the policy to the failures of one piece of work: a pull, a link or an unlink."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from pdkv.core.policy import EFFECTS, TABLE, Action
from pdkv.core.runtime.runtime import Context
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


class Decision(NamedTuple):
    action: Action
    delay: float | None  # None: give up


class Attempts:
    def __init__(self, context: Context, subject: str) -> None:
        self.log: list[Attempt] = []
        self._context = context
        self._subject = subject
        self._started = context.now
        self._failures = 0
        self._reported = False

    def progress(self) -> None:
        self._failures = 0

    def decide(self, outcome: Outcome, *, can_shrink: bool = False) -> Decision:
        context, policy = self._context, self._context.policy
        action = policy.action(outcome.status)
        if action is Action.INCREMENTAL:
            if can_shrink:  # bounded by the size of the wave, so it uses up no attempt
                self.record(outcome, action)
                return Decision(action, 0.0)
            action = TABLE[outcome.status].at_one_block
        elif action is Action.DEAD:
            context.die(outcome)
        self._failures += 1
        spent = self._failures >= policy.max_attempts
        if action is Action.REPORT:
            self._report(outcome)
            spent, self._reported = spent or self._reported, True
        if not EFFECTS[action].again or spent:
            action = Action.RECOMPUTE if EFFECTS[action].again else action
            self.record(outcome, action)
            return Decision(action, None)
        self.record(outcome, action)
        ceiling = min(policy.backoff * 2 ** min(self._failures - 1, 32), policy.max_backoff)
        return Decision(action, ceiling * (1 + context.jitter()) / 2)

    def record(self, outcome: Outcome, action: Action) -> None:
        context = self._context
        status, message = outcome
        self.log.append(Attempt(status, action, context.now - self._started, message))
        context.counters.decisions[f"{status}/{action}"] += 1
        level = "info" if EFFECTS[action].again else "warning"
        context.note(level, f"{self._subject}: {status} -> {action}: {message}")

    def _report(self, outcome: Outcome) -> None:
        context = self._context
        report = {
            "subject": self._subject[:_REPORT_TEXT],
            "status": outcome.status.name,
            "message": outcome.message[:_REPORT_TEXT],
            "seconds": round(context.now - self._started, 6),
            "earlier": [f"{each.status}/{each.action}" for each in self.log[-_REPORT_ATTEMPTS:]],
            "jobs_running": len(context.jobs),
        }
        context.counters.fault_reports.append(report)
        context.note("error", f"fault report: {json.dumps(report)}")
