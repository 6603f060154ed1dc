"""From an engine's configuration and tensors to a KVCache. What cannot be moved is refused here."""

import json
from collections.abc import Mapping
from typing import Any

import pdkv
from pdkv.integrations.vllm.refusals import unsupported as unsupported

_KERNEL_BLOCK = 128  # tokens; vllm-ascend may cut the scheduler's blocks into blocks of this size


def check_config(config: Any) -> None:
    parallel, model = config.parallel_config, config.model_config
    if config.kv_transfer_config.kv_role == "kv_both":
        raise unsupported(
            "kv_role 'kv_both', as LLM-DataDist allows a process one role",
            "use 'kv_producer' or 'kv_consumer'",
        )
    for size in ("prefill_context_parallel_size", "decode_context_parallel_size"):
        if getattr(parallel, size) > 1:
            raise unsupported("context parallelism", f"set {size} to 1")
    if model.enable_sleep_mode:
        raise unsupported("sleep mode, which moves the cache", "leave out --enable-sleep-mode")
    if getattr(config.cache_config, "calculate_kv_scales", False):
        raise unsupported("scales that each engine works out", "leave out --calculate-kv-scales")
    if getattr(model.hf_text_config, "compress_ratios", None):
        raise unsupported("compressed caches (compress_ratios)", "use another connector")
    if (config.additional_config or {}).get("enable_kv_nz"):
        raise unsupported("the NZ order", "turn enable_kv_nz off")
    if getattr(config.quant_config, "enable_c8_quant", False):
        raise unsupported("C8 caches, which are in the NZ order", "use weights without C8")


def shard_of(config: Any) -> pdkv.Shard:
    """vLLM deals the KV heads out in order, and repeats them where there are more ranks."""
    parallel = config.parallel_config
    size = parallel.tensor_parallel_size
    world_size = size * parallel.pipeline_parallel_size
    heads = _kv_heads(config.model_config)
    first = parallel.rank % size * heads // size
    return pdkv.Shard(
        rank=parallel.rank % world_size,
        world_size=world_size,
        heads=range(first, first + max(1, heads // size)),
    )


def _kv_heads(model: Any) -> int:
    return 1 if model.use_mla else int(model.get_total_num_kv_heads())


def fingerprint(config: Any) -> str:
    """What gives the bytes their meaning and cannot be told from the shapes."""
    model, parallel = config.model_config, config.parallel_config
    fields = {
        "name": model.served_model_name,
        "revision": model.revision,
        "quantization": model.quantization,
        "kv_cache_dtype": config.cache_config.cache_dtype,
        "kv_heads": _kv_heads(model),
        "window": model.get_sliding_window(),
        "rope": getattr(model.hf_text_config, "rope_parameters", None),
    }
    if draft := getattr(config.speculative_config, "draft_model_config", None):
        sizes = [parallel.tensor_parallel_size, parallel.pipeline_parallel_size]
        draft_size = config.speculative_config.draft_parallel_config.tensor_parallel_size
        if (_kv_heads(draft), draft_size) != (_kv_heads(model), sizes[0]):
            # The draft's heads do not follow the shard's, so only the same rank has the same ones.
            fields["draft"] = {"kv_heads": _kv_heads(draft), "tp_pp_draft_tp": [*sizes, draft_size]}
    return json.dumps(fields, sort_keys=True, default=str)


def cache_of(
    config: Any, layers: Mapping[str, Any], num_blocks: int, block_size: int, packing: str | None
) -> pdkv.KVCache:
    """`layers` is what `register_kv_caches` gets. With no `packing`, it is vllm-ascend's."""
    fa_quant = getattr(config.quant_config, "enable_fa_quant", False)
    tensors, seen = {}, set()
    for name, layer in layers.items():
        members = layer if isinstance(layer, list | tuple) else [layer]
        members = [tensor for tensor in members if tensor is not None and tensor.numel()]
        if not members or members[0].data_ptr() in seen:  # it uses an earlier layer's cache
            continue
        seen.add(members[0].data_ptr())
        if fa_quant and str(members[0].dtype) == "torch.int8":
            raise unsupported("int8 FA caches, which are in the NZ order", "use other weights")
        if packing is None:
            members = [_by_token(name, tensor, num_blocks, block_size) for tensor in members]
        elif any(len(tensor) != num_blocks for tensor in members):
            raise _misshapen(name, members[0], num_blocks, block_size)
        tensors[name] = tuple(tensor[:num_blocks] for tensor in members)
    return pdkv.KVCache(
        tensors,
        block_size=block_size,
        layout=packing or "NHD",
        shard=shard_of(config),
        model=fingerprint(config),
    )


def _by_token(name: str, tensor: Any, num_blocks: int, block_size: int) -> Any:
    """A view as [scheduler's block, token, head, value]."""
    if tensor.dim() == 4 and len(tensor) >= num_blocks:
        first, second = tensor.shape[1:3]
        if first != second and block_size in (first, second):
            return tensor if first == block_size else tensor.transpose(1, 2)
        parts, rest = divmod(block_size, _KERNEL_BLOCK)
        split = first == _KERNEL_BLOCK and parts > 1 and not rest
        if split and tensor.is_contiguous() and len(tensor) >= num_blocks * parts:
            return tensor[: num_blocks * parts].view(num_blocks, block_size, second, -1)
    raise _misshapen(name, tensor, num_blocks, block_size)


def _misshapen(name: str, tensor: Any, num_blocks: int, block_size: int) -> Exception:
    return unsupported(
        f"the cache of {name}, whose shape {tuple(tensor.shape)} and strides {tensor.stride()} do "
        f"not show where {num_blocks} blocks of {block_size} tokens lie",
        f"try --block-size {_KERNEL_BLOCK}",
    )
