"""The calls of Huawei's llm_datadist that pdkv makes, on a CPU. See docs/simulator.md."""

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
        """These two classes depend on PDKV_SIM_RELEASE."""
        if name not in ("LLMStatusCode", "LLMConfig"):
            not_simulated("llm_datadist", name)
        return status_codes() if name == "LLMStatusCode" else config_class(current_release())
