"""llm_datadist's status codes and exception, and the ways in which it refuses an argument."""

from enum import Enum, IntEnum
from typing import Any, NoReturn

from pdkv.sim.releases import current_release
from pdkv.status import Status

# Where the library's name for a code differs from pdkv's.
_SPELLINGS = {
    Status.WAIT_PROC_TIMEOUT: "WAIT_PROCESS_TIMEOUT",
    Status.SEQ_LEN_OVER_LIMIT: "SEQ_LENOVERLIMIT",
}

# The library's enum omits four codes. Here every code exists, so that any can be injected.
_CODES = {f"LLM_{_SPELLINGS.get(status, status.name)}": status.value for status in Status}
LLMStatusCode: Any = IntEnum("LLMStatusCode", _CODES, module=__name__)  # type: ignore[misc]
# The same codes, for the releases in which they are not ints.
_PlainCode: Any = Enum(  # type: ignore[misc]
    "LLMStatusCode", _CODES, module=__name__, qualname="_PlainCode"
)

UINT16 = range(2**16)
UINT32 = range(2**32)
UINT64 = range(2**64)
INT32 = range(-(2**31), 2**31)
INT64 = range(-(2**63), 2**63)


def status_codes() -> Any:
    """The release's LLMStatusCode."""
    return LLMStatusCode if current_release().int_codes else _PlainCode


class LLMException(RuntimeError):
    """A failed call. As in the library, one made without a code carries LLM_SUCCESS."""

    def __init__(self, *args: object, status_code: int = Status.SUCCESS) -> None:
        super().__init__(*args)
        self._status_code = status_codes()(getattr(status_code, "value", status_code))

    @property
    def status_code(self) -> Any:
        return self._status_code


def status_of(error: LLMException) -> Status:
    return Status(error.status_code.value)


def invalid(message: str) -> LLMException:
    return LLMException(message, status_code=Status.PARAM_INVALID)


def check_type(name: str, value: object, *kinds: type) -> None:
    if not isinstance(value, kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"{name} must be {wanted}, not {type(value).__name__}")


def check_int(name: str, value: int, allowed: range) -> None:
    check_type(name, value, int)
    if not allowed.start <= value < allowed.stop:
        raise ValueError(f"{name} is {value}, outside {allowed.start} to {allowed.stop - 1}")


def not_simulated(owner: str, name: str) -> NoReturn:
    raise AttributeError(
        f"pdkv.sim has no {owner}.{name}: of llm_datadist's calls, it simulates only those that "
        "link, register blocks and pull them"
    )
