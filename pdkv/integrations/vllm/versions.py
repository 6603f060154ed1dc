"""All that differs between the releases of vLLM from 0.23 on."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

# In 0.23, a step still in flight may finish a request that was preempted meanwhile. Its new blocks
# then count as computed before they are.
PREEMPTED_KV_IS_SOUND = hasattr(KVConnectorBase_V1, "requires_kv_delivery")


def describe_group(group: Any) -> tuple[int, set[str], int | None]:
    """A cache group's block size, its kinds (such as "FullAttention") and its window, if any."""
    if hasattr(group, "manager_config"):  # 0.35
        block_size, kind = group.block_size, group.manager_cls
        fields = group.manager_config.params
    else:
        fields = group.kv_cache_spec
        fields = next(iter(getattr(fields, "kv_cache_specs", {}).values()), fields)
        block_size, kind = fields.block_size, type(fields)
    kinds = {base.__name__.removesuffix("Spec").removesuffix("Manager") for base in kind.__mro__}
    window = getattr(fields, "sliding_window", None) or getattr(fields, "attention_chunk_size", 0)
    return block_size, kinds, window or None


def registered_access() -> Any:
    """Asked for from 0.35 on, where a cache may otherwise be made of several allocations."""
    from vllm.config.kv_transfer import KVCacheAccess

    return KVCacheAccess.REGISTERS


def cpu_packing(config: Any, block_size: int) -> str:
    """The CPU backend's name, which is not public, for the way that it packs a head."""
    from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

    model = config.model_config
    family = _get_attn_isa(
        model.dtype, block_size, model.get_head_size(), config.cache_config.cache_dtype
    )
    return f"vllm-cpu-{family}"
