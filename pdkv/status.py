"""CANN's return codes, which pdkv also uses for the conditions that it detects itself."""

from enum import IntEnum
from typing import NamedTuple

_BASE = 0x5010B000


class Status(IntEnum):
    """Why something ended. docs/return-codes.md says what pdkv does about each code."""

    SUCCESS = 0
    WAIT_PROC_TIMEOUT = _BASE + 1
    KV_CACHE_NOT_EXIST = _BASE + 2
    REPEAT_REQUEST = _BASE + 3
    REQUEST_ALREADY_COMPLETED = _BASE + 4
    PARAM_INVALID = _BASE + 5
    ENGINE_FINALIZED = _BASE + 6
    NOT_YET_LINK = _BASE + 7
    ALREADY_LINK = _BASE + 8
    LINK_FAILED = _BASE + 9
    UNLINK_FAILED = _BASE + 10
    NOTIFY_PROMPT_UNLINK_FAILED = _BASE + 11
    CLUSTER_NUM_EXCEED_LIMIT = _BASE + 12
    PROCESSING_LINK = _BASE + 13
    DEVICE_OUT_OF_MEMORY = _BASE + 14
    PREFIX_ALREADY_EXIST = _BASE + 15
    PREFIX_NOT_EXIST = _BASE + 16
    SEQ_LEN_OVER_LIMIT = _BASE + 17
    NO_FREE_BLOCK = _BASE + 18
    BLOCKS_OUT_OF_MEMORY = _BASE + 19
    CACHE_INCOMPATIBLE = _BASE + 20
    CACHE_KEY_ALREADY_EXIST = _BASE + 21
    COPY_CACHE_FAILED = _BASE + 22
    CACHE_ID_ALREADY_EXIST = _BASE + 23
    EXIST_LINK = _BASE + 24
    FEATURE_NOT_ENABLED = _BASE + 25
    TIMEOUT = _BASE + 26
    LINK_BUSY = _BASE + 27
    OUT_OF_MEMORY = _BASE + 28
    DEVICE_MEM_ERROR = 507053
    SUSPECT_REMOTE_ERROR = 507057
    FAILED = 0xFFFFFFFF
    UNKNOWN_ERROR = -1

    @classmethod
    def _missing_(cls, value: object) -> "Status | None":
        """Any integer is a Status, since a newer library may return codes that are not listed."""
        return cls.UNKNOWN_ERROR if isinstance(value, int) else None

    def __str__(self) -> str:
        return self.name

    def __format__(self, spec: str) -> str:
        return format(self.name, spec)


class Outcome(NamedTuple):
    """A status and, for a failure, its cause in words."""

    status: Status
    message: str = ""

    @property
    def ok(self) -> bool:
        return self.status == 0  # Status.SUCCESS, but quicker than looking that name up


OK = Outcome(Status.SUCCESS)
