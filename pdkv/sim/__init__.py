"""A stand-in for Huawei's llm_datadist ("the library") that runs on a CPU and moves real bytes.

It has only the calls that pdkv makes. It copies the library's awkward behaviour on purpose, so that
code which works here should work there; docs/simulator.md lists what is copied and what is not.

- datadist, transfers, caches, config and codes are the library's public classes.
- instance and table hold what one LLMDataDist knows, and backends decides how its links change.
- handshake, dial, listener and routes make a link, and link reads over it (with csrc/sim).
- faults, profiles, releases and census are the simulator's own controls.
"""

from typing import TYPE_CHECKING

from pdkv.sim.caches import (
    BlocksCacheKey,
    Cache,
    CacheDesc,
    DataType,
    Placement,
)
from pdkv.sim.census import instances, transports
from pdkv.sim.codes import LLMException, not_simulated, status_codes
from pdkv.sim.config import LLMClusterInfo, LLMRole, config_class
from pdkv.sim.datadist import LLMDataDist
from pdkv.sim.fault_text import parse_faults
from pdkv.sim.faults import Fault, inject
from pdkv.sim.profiles import PROFILES, modelled_seconds
from pdkv.sim.releases import current_release

__all__ = [
    "PROFILES",
    "BlocksCacheKey",
    "Cache",
    "CacheDesc",
    "DataType",
    "Fault",
    "LLMClusterInfo",
    "LLMConfig",
    "LLMDataDist",
    "LLMException",
    "LLMRole",
    "LLMStatusCode",
    "Placement",
    "inject",
    "instances",
    "modelled_seconds",
    "parse_faults",
    "transports",
]

if TYPE_CHECKING:
    from pdkv.sim.codes import LLMStatusCode
    from pdkv.sim.config import LLMConfig
else:

    def __getattr__(name: str) -> type:
        """Gives LLMStatusCode and LLMConfig as they are in the release in PDKV_SIM_RELEASE."""
        if name == "LLMStatusCode":
            return status_codes()
        if name == "LLMConfig":
            return config_class(current_release())
        return not_simulated("llm_datadist", name)
