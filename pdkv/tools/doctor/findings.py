"""What a check found."""

from typing import Any, Literal, NamedTuple

Verdict = Literal["ok", "note", "skip", "warn", "FAIL"]


class Finding(NamedTuple):
    """One line of the doctor's output, and how to fix it if it is a fault."""

    verdict: Verdict
    check: str
    found: str
    fix: str = ""


class Answer(NamedTuple):
    """What one step of the acceptance run found. Its `facts` go into the report."""

    verdict: Verdict
    found: str
    facts: dict[str, Any]
