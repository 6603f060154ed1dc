"""Faults as people type them: `pull:TIMEOUT,skip=2,times=1,landed=0.5; link:delay=0.1`."""

import re
from typing import Any

from pdkv.errors import InvalidArgumentError
from pdkv.sim.faults import Fault
from pdkv.status import Status

_WHOLE = ("local", "peer", "port", "skip", "times", "seed")
_REAL = ("chance", "landed", "delay")
_FLAGS = ("hang", "late", "reused", "flip", "swap")


def parse_faults(text: str) -> list[Fault]:
    """The faults in a value of PDKV_SIM_FAULTS."""
    faults = []
    for rule in text.split(";"):
        rule = rule.strip()
        if not rule:
            continue
        try:
            faults.append(_parse_rule(rule))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(
                f"PDKV_SIM_FAULTS: in {rule!r}, {error}. A rule looks like "
                "pull:TIMEOUT,skip=2,times=1, and a semicolon separates rules"
            ) from None
    return faults


def _parse_rule(rule: str) -> Fault:
    rule = re.sub(r"\s*=\s*", "=", rule)
    call, *words = re.split(r"[\s:,]+", rule)
    fields = {}
    for word in words:
        if not word:
            continue
        name, value = _field(word)
        if name in fields:
            raise InvalidArgumentError(f"{name} is given twice")
        fields[name] = value
    return Fault(call, **fields)


def _field(word: str) -> tuple[str, Any]:
    """The field of Fault that one word of a rule sets, and its value."""
    name, equals, value = word.partition("=")
    if name in _WHOLE + _REAL:
        try:
            return name, int(value) if name in _WHOLE else float(value)
        except ValueError:
            kind = "a whole number" if name in _WHOLE else "a number"
            raise InvalidArgumentError(f"{name}= needs {kind}, not {value!r}") from None
    if word in _FLAGS:
        return word, True
    if word == "pause":
        raise InvalidArgumentError("nothing could resume a pause: use delay=SECONDS or hang")
    status = Status.__members__.get(word.upper().removeprefix("LLM_"))
    if equals or status is None:
        known = ", ".join([*(f"{name}=" for name in _WHOLE + _REAL), *_FLAGS])
        raise InvalidArgumentError(f"{word!r} is neither a name in pdkv.Status nor one of {known}")
    return "status", status
