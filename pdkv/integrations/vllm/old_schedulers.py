"""vllm-ascend 0.23's copies of vLLM's `schedule()`, which were made for engines that load nothing.

Every prompt engine of that release runs one, as does an engine with balance scheduling. They differ
from vLLM's own in two ways that bear on a load:

- They keep no blocks for the rest of a loaded prompt, and a prompt engine's never preempts. So
  prefills that each have a part of the cache may wait for each other (`standstill.py`).
- They align a load's chunk of no tokens as a recurrent state needs, take the result for a lack of
  budget, and schedule nothing from then on.
"""

from typing import Any

from pdkv.integrations.vllm import versions
from pdkv.integrations.vllm.groups import kinds_of

_COPIES = ("ProfilingChunkScheduler", "SchedulerDynamicBatch")
_SWITCHES = ("_balance_enabled", "_disable_preemption")  # of its BalanceScheduler

CANNOT_LOAD_STATE = "this scheduler of vllm-ascend's cannot load a state with prefix caching on"


def is_one(scheduler: Any) -> bool:
    if versions.since(0, 35):
        return False
    is_a_copy = any(kind in _COPIES for kind in kinds_of(type(scheduler)))
    return is_a_copy or any(getattr(scheduler, switch, False) for switch in _SWITCHES)


def cannot_load(scheduler: Any) -> bool:
    return is_one(scheduler) and scheduler.need_mamba_block_aligned_split
