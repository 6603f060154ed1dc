"""From an engine's configuration and tensors to a KVCache. What cannot be moved is refused here."""

import json
from collections.abc import Mapping
from typing import Any

import pdkv
from pdkv.integrations.vllm import attention, ranks, states
from pdkv.integrations.vllm.groups import Group, groups_of, tokens_per_row
from pdkv.integrations.vllm.refusals import unsupported

_Layer = tuple[str, tuple[pdkv.CacheTensor, ...]]


def check_config(config: Any) -> None:
    cache = config.cache_config
    if config.kv_transfer_config.kv_role == "kv_both":
        raise unsupported(
            "kv_role 'kv_both', as LLM-DataDist allows a process one role",
            "use 'kv_producer' or 'kv_consumer'",
        )
    if config.model_config.enable_sleep_mode:
        raise unsupported("sleep mode, which moves the cache", "leave out --enable-sleep-mode")
    if getattr(cache, "calculate_kv_scales", False):
        raise unsupported("scales that each engine works out", "leave out --calculate-kv-scales")
    if getattr(cache, "use_replayssm", False):
        raise unsupported("ReplaySSM, whose state is partly outside the cache", "turn it off")
    if cache.cache_dtype == "mxfp8":
        raise unsupported(
            "mxfp8 caches, which vllm-ascend allows only with its own connectors",
            "choose another --kv-cache-dtype",
        )
    if (config.additional_config or {}).get("enable_kv_nz"):
        raise unsupported("the NZ order", "turn enable_kv_nz off")
    if getattr(config.quant_config, "enable_c8_quant", False):
        raise unsupported("C8 caches, which are in the NZ order", "use weights without C8")


def _meaning(config: Any) -> dict[str, Any]:
    """What gives the bytes their meaning, and neither the shapes nor the weights' name show."""
    model = config.model_config
    return {
        "quantization": model.quantization,
        "kv_cache_dtype": config.cache_config.cache_dtype,
        "kv_heads": ranks.kv_heads(model),
        "window": model.get_sliding_window(),
        "rope": getattr(model.hf_text_config, "rope_parameters", None),
    }


def cache_of(config: Any, caches: Any, tensors: Mapping[str, Any]) -> pdkv.KVCache:
    """From a VllmConfig, a KVCacheConfig and what `register_kv_caches` gets."""
    groups = groups_of(config, caches)
    shard = ranks.shard_of(config, max(group.context_size for group in groups))
    layers = _Layers(config, tensors, caches.num_blocks, shard)
    return pdkv.KVCache.of_groups(
        [layers.group(group) for group in groups],
        shard=shard,
        model=json.dumps(_meaning(config), sort_keys=True, default=str),
    )


class _Layers:
    """One worker's layers."""

    def __init__(
        self, config: Any, tensors: Mapping[str, Any], num_blocks: int, shard: pdkv.Shard
    ) -> None:
        self._config = config
        self._tensors = tensors
        self._num_blocks = num_blocks
        self._shard = shard
        self._modules = config.compilation_config.static_forward_context
        self._on_cpu = config.device_config.device_type == "cpu"

    def group(self, group: Group) -> pdkv.CacheGroup:
        names = [name for name in group.specs if not self._borrows(name)]
        if group.state:
            return pdkv.CacheGroup(dict(self._state(name, group) for name in names), state=True)
        order, config = "NHD", self._config
        if self._on_cpu:
            head_size = config.model_config.get_head_size()
            order = attention.cpu_packing(config, group.block_size, head_size)
        return pdkv.CacheGroup(
            dict(self._attention(name, group, order) for name in names),
            block_size=group.block_size,
            layout=order,
            window=group.window,
            # vLLM caches the first block of a loaded window, as though all of it had been loaded.
            whole_blocks=bool(group.window and config.cache_config.enable_prefix_caching),
        )

    def _borrows(self, name: str) -> bool:
        """Equal addresses prove nothing, since the layers of different groups share memory."""
        return bool(getattr(self._modules.get(name), "kv_sharing_target_layer_name", None))

    def _members(self, name: str) -> list[Any]:
        layer = self._tensors.get(name)
        members = layer if isinstance(layer, list | tuple) else [layer]
        if not (members := [each for each in members if each is not None and each.numel()]):
            raise unsupported(f"the layer {name}, which has no tensor", "use another connector")
        return members

    def _state(self, name: str, group: Group) -> _Layer:
        module, spec = self._modules.get(name), group.specs[name]
        draft = ranks.is_draft(self._config, name, module)
        name, parts = states.parts_of(
            self._config, name, self._members(name), spec, module, self._num_blocks
        )
        return name, tuple(
            pdkv.CacheTensor(part.tensor, heads=part.heads, optional=draft) for part in parts
        )

    def _attention(self, name: str, group: Group, order: str) -> _Layer:
        config, spec, members = self._config, group.specs[name], self._members(name)
        if self._on_cpu:
            paged = [
                attention.on_cpu(config, name, one, group, self._num_blocks) for one in members
            ]
        else:
            paged = attention.on_ascend(config, name, members, group, self._num_blocks)
        draft = ranks.is_draft(config, name, self._modules.get(name))
        # The spec of a packed cache is the same, and there an incomplete row has tokens in it.
        compressed = (
            getattr(self._modules.get(name), "compress_ratio", 0) == tokens_per_row(spec) > 1
        )
        name, heads = self._own_heads(name, group, paged[0].heads, draft=draft)
        unsplit = group.context_size < self._shard.context_size
        return name, tuple(
            pdkv.CacheTensor(
                each.tensor,
                heads=heads,
                tokens_per_row=tokens_per_row(spec),
                compressed=compressed,
                kernel_blocks=each.kernel_blocks,
                replicated=each.replicated or unsplit,
                optional=draft,
                layout=None if each.packing == order else each.packing,
            )
            for each in paged
        )

    def _own_heads(
        self, name: str, group: Group, count: int, *, draft: bool
    ) -> tuple[str, range | None]:
        """The name under which a layer is paired, and its heads unless they are the shard's."""
        config = self._config
        heads = ranks.heads_of(config, name, group.specs[name], count, draft=draft)
        if heads == (self._shard.heads, ranks.kv_heads(config.model_config)):
            return name, None
        if heads:
            return name, heads.held
        if group.context_size > 1:
            raise unsupported(
                f"context parallelism with {name}, whose number of KV heads is unknown",
                "set decode_context_parallel_size to 1",
            )
        return ranks.Rank.of(config).apart(name, count)
