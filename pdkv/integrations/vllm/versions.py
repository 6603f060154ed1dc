"""All that differs between the releases of vLLM from 0.23 on."""

from collections.abc import Iterable
from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

# In 0.23, a step still in flight may finish a request that was preempted meanwhile. Its new blocks
# then count as computed before they are.
PREEMPTED_KV_IS_SOUND = hasattr(KVConnectorBase_V1, "requires_kv_delivery")

FAILS_REQUESTS = hasattr(KVConnectorBase_V1, "get_transfer_results")  # 0.23 fails only blocks
_FIND_FAILED = "_update_requests_with_invalid_blocks"
_ALL_TOKENS = "_all_token_ids"
_WRITES = "_version"  # of a torch tensor

# The workers' methods with which vLLM itself updates weights, from disk or from a trainer.
RELOAD = "reload_weights"
START = "start_weight_update"
START_DRAFT = "start_draft_weight_update"
UPDATE = "update_weights"
FINISH = "finish_weight_update"
# vLLM's own frequent RPCs, and those for a faulty device. They change no weights.
ROUTINE = (
    "has_incomplete_weight_update",
    "synchronize_device",
    "release_late_interaction_query_cache",
    "handle_ft_command",
)
_HAS_WEIGHT_VERSIONS = vllm.__version_tuple__[:2] >= (0, 32)  # and updates of a draft


def engine_methods(engine: type) -> list[str]:
    """Those with which an operator changes weights or adapters, or names them."""
    names = ["collective_rpc", "add_lora", "remove_lora"]
    if _HAS_WEIGHT_VERSIONS or hasattr(engine, "get_weight_version"):
        names.append("set_weight_version")
    return names


def worker_methods() -> list[str]:
    names = ["get_model", RELOAD, START, UPDATE, FINISH]
    return [*names, START_DRAFT] if _HAS_WEIGHT_VERSIONS else names


def transfer_results(sent: set[str], received: set[str], failed: set[str]) -> Any:
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

    return KVConnectorTransferResults(sent, received, failed)


def take_requests_for_blocks(scheduler: Any) -> None:
    """Let 0.23 find the ids of failed requests among those of bad blocks.

    Its own search raises if there are several groups, and would keep a part of a window.
    """
    find_by_blocks = getattr(scheduler, _FIND_FAILED)

    def find(requests: Iterable[Any], ids: set[Any], *args: Any, **kwargs: Any) -> Any:
        requests, blocks = list(requests), {each for each in ids if isinstance(each, int)}
        nothing: Any = set(), 0, set()
        found = find_by_blocks(requests, blocks, *args, **kwargs) if blocks else nothing
        failed, tokens, evicted = found
        for request in requests:
            if request.request_id in ids:
                failed.add(request.request_id)
                tokens += request.num_computed_tokens
                request.num_computed_tokens = 0
        return failed, tokens, evicted

    setattr(scheduler, _FIND_FAILED, find)


def guessed_tokens(config: Any) -> int:
    """With multi-module MTP, the draft's KV for so many last tokens rests on unverified guesses."""
    return max(0, int(getattr(config, "num_prefill_lookahead_tokens", 0)) - 1)


def allow_loads(request: Any) -> None:
    """From 0.32 on, vLLM ignores a connector's answer for a request that may take no hit."""
    if hasattr(request, "prefix_cache_hit_limit"):  # 0.35
        request.prefix_cache_hit_limit = None
    else:
        request.skip_reading_prefix_cache = False


def restore_load_limit(request: Any) -> None:
    """Undo `allow_loads`."""
    if hasattr(request, "prefix_cache_hit_limit"):
        request.prefix_cache_hit_limit = request.get_prefix_cache_hit_limit()
    else:
        request.skip_reading_prefix_cache = request.get_skip_reading_prefix_cache()


def all_tokens(request: Any) -> list[int]:
    """The list itself. vLLM's own connectors shorten it too, for want of a method."""
    tokens: list[int] = getattr(request, _ALL_TOKENS)
    return tokens


def writes_to(tensor: Any) -> int | None:
    """torch's count of them, for which it has no public name. Inference tensors keep none."""
    return None if tensor.is_inference() else getattr(tensor, _WRITES)


def registered_access() -> Any:
    """Asked for from 0.35 on, where a cache may otherwise be made of several allocations."""
    from vllm.config.kv_transfer import KVCacheAccess

    return KVCacheAccess.REGISTERS
