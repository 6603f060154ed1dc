"""The releases of CANN that the simulator can stand in for, and how their libraries differ."""

import os
from typing import NamedTuple

from pdkv.errors import InvalidArgumentError


class Release(NamedTuple):
    int_codes: bool  # whether LLMStatusCode is an IntEnum
    missing_options: tuple[str, ...]  # attributes that LLMConfig does not have yet
    has_hixl_cs: bool
    # A call's request holds one entry for each tensor and two for each run of blocks.
    most_entries: int
    counts_every_tensor: bool  # even those that the layer range leaves out


_RELEASES = {
    "8.5": Release(False, ("transfer_backend", "global_resource_config"), False, 7160, True),
    "9.0": Release(False, ("global_resource_config",), False, 7160, True),
    "9.1": Release(True, ("global_resource_config",), True, 131064, False),
    "9.2": Release(True, (), True, 131064, False),
}

RELEASES = tuple(_RELEASES)


def current_release() -> Release:
    name = os.environ.get("PDKV_SIM_RELEASE") or RELEASES[-1]
    if name not in _RELEASES:
        raise InvalidArgumentError(
            f"PDKV_SIM_RELEASE is {name!r}: use one of {', '.join(RELEASES)}"
        )
    return _RELEASES[name]
