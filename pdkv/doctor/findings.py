"""What a check found."""

from typing import Literal, NamedTuple

Verdict = Literal["ok", "note", "skip", "warn", "FAIL"]


class Finding(NamedTuple):
    verdict: Verdict
    check: str
    found: str
    fix: str = ""
