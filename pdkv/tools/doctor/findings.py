"""What a check found."""

from typing import Any, Literal, NamedTuple

Verdict = Literal["ok", "note", "skip", "warn", "FAIL"]


class Finding(NamedTuple):
    verdict: Verdict
    check: str
    found: str
    fix: str = ""


class Answer(NamedTuple):
    """Of a step of the acceptance run. Its `facts` go into the report."""

    verdict: Verdict
    found: str
    facts: dict[str, Any]
