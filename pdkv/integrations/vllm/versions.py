"""What differs between the releases of vLLM from 0.23 on, and the private names that are used."""

from collections.abc import Iterable
from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

# In 0.23, a step still in flight may finish a request that was preempted meanwhile. Its new blocks
# then count as computed before they are.
PREEMPTED_KV_IS_SOUND = hasattr(KVConnectorBase_V1, "requires_kv_delivery")

# Whether a worker can say that a whole request's load has failed. In 0.23 it can name only blocks.
FAILS_REQUESTS = hasattr(KVConnectorBase_V1, "get_transfer_results")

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
ROUTINE_RPCS = (
    "has_incomplete_weight_update",
    "synchronize_device",
    "release_late_interaction_query_cache",
    "handle_ft_command",
)

# The releases that have weight versions can also update a draft.
_HAS_WEIGHT_VERSIONS = vllm.__version_tuple__[:2] >= (0, 32)


def engine_methods(engine: type) -> list[str]:
    """The methods of EngineCore with which an operator changes or names weights and adapters."""
    names = ["collective_rpc", "add_lora", "remove_lora"]
    if _HAS_WEIGHT_VERSIONS or hasattr(engine, "get_weight_version"):
        names.append("set_weight_version")
    return names


def worker_methods() -> list[str]:
    names = ["get_model", RELOAD, START, UPDATE, FINISH]
    if _HAS_WEIGHT_VERSIONS:
        names.append(START_DRAFT)
    return names


def transfer_results(sent: set[str], received: set[str], failed: set[str]) -> Any:
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

    return KVConnectorTransferResults(sent, received, failed)


def accept_failed_requests(scheduler: Any) -> None:
    """Let the workers of 0.23 fail a whole request, by putting its id among the ids of bad blocks.

    Naming its blocks will not do. The scheduler's search for their requests raises if there are
    several groups, and it would keep a part of a window.
    """
    find_by_blocks = getattr(scheduler, _FIND_FAILED)

    def find(requests: Iterable[Any], ids: set[Any], *args: Any, **kwargs: Any) -> Any:
        requests = list(requests)
        blocks = {each for each in ids if isinstance(each, int)}
        if blocks:
            failed, tokens, evicted = find_by_blocks(requests, blocks, *args, **kwargs)
        else:
            failed = set()
            tokens = 0
            evicted = set()
        for request in requests:
            if request.request_id in ids:
                failed.add(request.request_id)
                tokens += request.num_computed_tokens
                request.num_computed_tokens = 0
        return failed, tokens, evicted

    setattr(scheduler, _FIND_FAILED, find)


def guessed_tokens(config: Any) -> int:
    """How many of a prompt's last tokens have draft KV that rests on guesses (multi-module MTP)."""
    return max(0, int(getattr(config, "num_prefill_lookahead_tokens", 0)) - 1)


def allow_loads(request: Any) -> None:
    """Make vLLM heed the connector's answer for this request.

    From 0.32 on, it does not for a request that must not use the prefix cache.
    """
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
    """The request's private list of its tokens, to shorten it as vLLM's own connectors do."""
    tokens: list[int] = getattr(request, _ALL_TOKENS)
    return tokens


def writes_to(tensor: Any) -> int | None:
    """torch's private count of the writes to a tensor. Inference tensors have none."""
    return None if tensor.is_inference() else getattr(tensor, _WRITES)


def registered_access() -> Any:
    """Tells 0.35 that the connector registers the cache, which restricts how it is allocated."""
    from vllm.config.kv_transfer import KVCacheAccess

    return KVCacheAccess.REGISTERS
