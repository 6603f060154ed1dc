"""The calls of Huawei's llm_datadist that pdkv makes, on a CPU. See docs/simulator.md."""

from typing import TYPE_CHECKING, NoReturn

from pdkv.sim.caches import (
    BlocksCacheKey,
    Cache,
    CacheDesc,
    CacheKeyByIdAndIndex,
    DataType,
    Placement,
)
from pdkv.sim.census import instances, transports
from pdkv.sim.codes import LLMException, LLMStatusCode, not_simulated
from pdkv.sim.config import LLMClusterInfo, LLMConfig, LLMRole
from pdkv.sim.datadist import LLMDataDist
from pdkv.sim.fault_text import parse_faults
from pdkv.sim.faults import Fault, inject
from pdkv.sim.profiles import PROFILES, modelled_seconds

__all__ = [
    "PROFILES",
    "BlocksCacheKey",
    "Cache",
    "CacheDesc",
    "CacheKeyByIdAndIndex",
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

if not TYPE_CHECKING:

    def __getattr__(name: str) -> NoReturn:
        not_simulated("llm_datadist", name)
