"""The releases of CANN that the simulator can stand in for, and how their libraries differ."""

import os
from typing import NamedTuple

from pdkv.errors import InvalidArgumentError


class Release(NamedTuple):
    int_codes: bool  # whether LLMStatusCode is an IntEnum
    missing_options: tuple[str, ...]  # attributes that LLMConfig does not have yet
    has_hixl_cs: bool
    hixl_pauses: bool  # whether hixl's unlink after a failed read waits for late bytes
    # A call's request holds one entry for each tensor and two for each run of blocks.
    most_entries: int
    counts_every_tensor: bool  # whether tensors outside the layer range take entries too


_OLD = Release(
    int_codes=False,
    missing_options=("global_resource_config",),
    has_hixl_cs=False,
    hixl_pauses=False,
    most_entries=7160,
    counts_every_tensor=True,
)
_NEW = _OLD._replace(
    int_codes=True,
    has_hixl_cs=True,
    hixl_pauses=True,
    most_entries=131064,
    counts_every_tensor=False,
)
_RELEASES = {
    "8.5": _OLD._replace(missing_options=("transfer_backend", "global_resource_config")),
    "9.0": _OLD,
    "9.1": _NEW,
    "9.2": _NEW._replace(missing_options=()),
}

RELEASES = tuple(_RELEASES)


def current_release() -> Release:
    name = os.environ.get("PDKV_SIM_RELEASE") or RELEASES[-1]
    if name not in _RELEASES:
        raise InvalidArgumentError(
            f"PDKV_SIM_RELEASE is {name!r}: use one of {', '.join(RELEASES)}"
        )
    return _RELEASES[name]
