"""A stand-in for Huawei's llm_datadist ("the library") that runs on a CPU and moves real bytes.

It has only the one-sided mode: linking, registering blocks and pulling them. It copies the
library's awkward behaviour on purpose, so that code which works here should work there; tests/sim
shows each such habit. The newest release that it stands for is hicann/hixl at commit 9ed283b.

It is stricter than the library in these ways:

- It enforces 16 clusters a call, 512 links, 240 addresses and 50 GiB.
- It refuses addresses with no memory behind them, overlapping registrations, and reads that leave a
  tensor. The library reads on into whatever registered memory comes next.
- A dialler that does not listen cannot be read. The library's default backend allows that.
- A link knows the peer's caches as they were at linking, and not as they are at its first pull.

And it differs in these:

- A process may hold many instances, and each stands for one process of the library.
- A frozen peer holds a handshake for 60 s. In the library that is for ever, or on hixl_cs until the
  call's timeout.
- A pull from a dead peer is FAILED at once. On hardware it may time out or even succeed, which
  faults can imitate.
- Whether reads go on after the peer's forced unlink is up to the fabric. Here one more succeeds and
  then none, so that code can rely on neither.
- `finalize` waits for running calls, which the library's does not in 8.5.
- hixl and hixl_cs link to each other. In the library that is FAILED.
- hixl has no heartbeat, so the serving half of a dead reader's link stays until its room is needed.
- The hixl backends do not free the buffer that pump/pin.py keeps alive.

The files:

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
