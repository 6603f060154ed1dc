"""What differs between the releases of vLLM from 0.23 on, and the private names that are used.

`required.py` lists the names that each release must have.
"""

import functools
import os
import re
from typing import Any

Release = tuple[int, int]  # such as (0, 36)

_ALL_TOKENS = "_all_token_ids"
_WRITES = "_version"  # of a torch tensor

# The workers' methods with which vLLM itself updates weights, from disk or from a trainer.
RELOAD = "reload_weights"
START = "start_weight_update"
START_DRAFT = "start_draft_weight_update"
UPDATE = "update_weights"
FINISH = "finish_weight_update"

# vLLM's own frequent RPCs, and those for a faulty device. They change no weights.
ROUTINE_RPCS = (
    "has_incomplete_weight_update",
    "synchronize_device",
    "release_late_interaction_query_cache",
    "handle_ft_command",
)


def name() -> str:
    """vLLM's version. As in vllm-ascend, VLLM_VERSION gives that of a build from source."""
    import vllm

    return os.environ.get("VLLM_VERSION") or str(vllm.__version__)


def parse(version: str) -> Release:
    numbers = re.match(r"v?(\d+)\.(\d+)", version)
    return (int(numbers[1]), int(numbers[2])) if numbers else (0, 0)


@functools.cache
def release() -> Release:
    return parse(name())


def since(major: int, minor: int) -> bool:
    """Whether vLLM is this release or a later one."""
    return release() >= (major, minor)


def preempted_kv_is_sound() -> bool:
    """Before 0.27, a step still in flight may finish a request that was preempted meanwhile.

    Its new blocks then count as computed before they are.
    """
    return since(0, 27)


def idle_steps_spare_states() -> bool:
    """Whether the dummy steps of an idle data-parallel rank leave finished requests' states alone.

    Older model runners, vllm-ascend's among them, run those with block ids left from a real step.
    """
    return since(0, 35)


def drafts_have_own_states(config: Any, manager: Any) -> bool:
    """Whether the states after drafted tokens go to spare blocks, after the state's own.

    A ring has no such blocks, and the mode "all" of the oldest releases orders them otherwise.
    """
    if not since(0, 32) and config.cache_config.mamba_cache_mode == "all":
        return False
    return getattr(manager, "num_speculative_blocks", 0) > 0


def engine_methods() -> list[str]:
    """The methods of EngineCore with which an operator changes or names weights and adapters."""
    names = ["collective_rpc", "add_lora", "remove_lora"]
    return [*names, "set_weight_version"] if since(0, 27) else names


def guessed_tokens(config: Any) -> int:
    """How many of a prompt's last tokens have draft KV that rests on guesses (multi-module MTP)."""
    if since(0, 31):
        return max(0, int(config.num_prefill_lookahead_tokens) - 1)
    draft = config.speculative_config
    if since(0, 27) and draft and draft.use_multi_module_mtp():
        return int(draft.num_speculative_tokens) - 1
    return 0


def takes_no_load(request: Any) -> bool:
    """Whether vLLM runs the prompt itself whatever a connector has, as for its logprobs."""
    if since(0, 34):  # such a request may still use a local hit
        return request.get_prefix_cache_hit_limit() is not None
    return bool(request.sampling_params.skip_reading_prefix_cache)


def drops_load(scheduler: Any, request: Any, tokens: range) -> bool:
    """Whether vLLM would compute these tokens, even if a connector said that it can load them.

    From 0.33 on, it does if it must return their routed experts, which no load brings.
    """
    capture = scheduler.aux_output_connector if since(0, 33) else None
    return capture is not None and not capture.cap_external_hit(request, tokens.start, len(tokens))


def allow_loads(request: Any) -> None:
    """Make vLLM heed the connector's answer for this request.

    From 0.32 on, it does not for a request that must not use the prefix cache.
    """
    if since(0, 34):
        request.prefix_cache_hit_limit = None
    else:
        request.skip_reading_prefix_cache = False


def restore_load_limit(request: Any) -> None:
    """Undo `allow_loads`."""
    if since(0, 34):
        request.prefix_cache_hit_limit = request.get_prefix_cache_hit_limit()
    else:
        request.skip_reading_prefix_cache = request.get_skip_reading_prefix_cache()


def prompt_tokens(request: Any) -> list[int]:
    """As a plain list. From 0.35 on, vLLM keeps them in a buffer of its own."""
    tokens = request.prompt_token_ids or []
    return tokens if isinstance(tokens, list) else tokens.tolist()


def all_tokens(request: Any) -> list[int]:
    """The request's private list of its tokens, to shorten it as vLLM's own connectors do."""
    tokens: list[int] = getattr(request, _ALL_TOKENS)
    return tokens


def writes_to(tensor: Any) -> int | None:
    """torch's private count of the writes to a tensor. Inference tensors have none."""
    return None if tensor.is_inference() else getattr(tensor, _WRITES)


def registered_access() -> Any:
    """From 0.34 on, says that the cache is registered, which restricts how it is allocated."""
    from vllm.config.kv_transfer import KVCacheAccess

    return KVCacheAccess.REGISTERS


def is_ascend_950() -> bool:
    """Only for an engine on an NPU, from vllm-ascend 0.35 on."""
    from vllm_ascend.device.device_config import is_950

    return bool(is_950())


def from_a_peer() -> Any:
    """vLLM's label for tokens that another engine has computed."""
    from vllm.v1.metrics.cache_hit_source import CacheHitSource

    return CacheHitSource.P2P
