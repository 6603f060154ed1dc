"""From an engine's configuration and tensors to a KVCache. What cannot be moved is refused here."""

import json
from collections.abc import Mapping
from typing import Any

import pdkv
from pdkv.integrations.refusals import unsupported
from pdkv.integrations.vllm import attention, decode_forms, ranks, states
from pdkv.integrations.vllm.groups import EngineGroup, groups_of, tokens_per_row

_Layer = tuple[str, tuple[pdkv.CacheTensor, ...]]  # its name on both sides, and its tensors

# A tensor's own dtype shows these values of --kv-cache-dtype, and some layers ignore the option.
_EVIDENT_DTYPES = ("auto", "float16", "bfloat16", "int8")


def check_config(config: Any) -> None:
    cache = config.cache_config
    if getattr(cache, "calculate_kv_scales", False):
        raise unsupported("scales that each engine works out", "leave out --calculate-kv-scales")
    if getattr(cache, "use_replayssm", False):
        raise unsupported("ReplaySSM, whose state is partly outside the cache", "turn it off")
    if cache.cache_dtype == "mxfp8":
        raise unsupported(
            "mxfp8 caches, which vllm-ascend allows only with its own connectors",
            "choose another --kv-cache-dtype",
        )


def _meaning(config: Any) -> dict[str, Any]:
    """The options that change what the cache's bytes mean, though its shapes stay the same."""
    model = config.model_config
    cache_dtype = config.cache_config.cache_dtype
    return {
        "quantization": model.quantization,
        "kv_cache_dtype": "auto" if cache_dtype in _EVIDENT_DTYPES else cache_dtype,
        "kv_heads": ranks.kv_heads(model),
        "window": model.get_sliding_window(),
        "rope": getattr(model.hf_text_config, "rope_parameters", None),
    }


def cache_of(config: Any, caches: Any, tensors: Mapping[str, Any]) -> pdkv.KVCache:
    """A worker's cache, from its VllmConfig, its KVCacheConfig and its tensors by layer."""
    groups = groups_of(config, caches)
    shard = _shard(config, groups)
    layers = _Layers(config, tensors, caches.num_blocks, shard)
    return pdkv.KVCache.of_groups(
        [layers.group(group) for group in groups],
        shard=shard,
        model=json.dumps(_meaning(config), sort_keys=True, default=str),
    )


def has_nz_order(cache: pdkv.KVCache) -> bool:
    return any(each.layout == "NZ" for layer in cache.tensors.values() for each in layer)


def _shard(config: Any, groups: list[EngineGroup]) -> pdkv.Shard:
    context_size = max(group.context_size for group in groups)
    specs = (spec for group in groups for spec in group.specs.values())
    indexer_ranks = set(map(attention.indexer_ranks, specs)) - {1}
    if not indexer_ranks:
        return ranks.shard_of(config, context_size)
    tp_size = config.parallel_config.tensor_parallel_size
    if context_size > 1 or indexer_ranks != {tp_size}:
        raise unsupported(
            "indexers that split their tokens over only some TP ranks, or beside DCP",
            "turn indexer_decode_cp off",
        )
    return ranks.shard_of(config, tp_size, over_tp=True)


class _Layers:
    """Describes one worker's layers to pdkv."""

    def __init__(
        self, config: Any, tensors: Mapping[str, Any], num_blocks: int, shard: pdkv.Shard
    ) -> None:
        self._config = config
        self._tensors = tensors
        self._num_blocks = num_blocks
        self._shard = shard
        self._modules = config.compilation_config.static_forward_context
        self._on_cpu = config.device_config.device_type == "cpu"

    def group(self, group: EngineGroup) -> pdkv.CacheGroup:
        names = [name for name in group.specs if not self._borrows(name)]
        if group.state:
            return pdkv.CacheGroup(dict(self._state(name, group) for name in names), state=True)
        config = self._config
        order = "NHD"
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
        """Whether the layer uses another layer's KV, which is then moved only once.

        The tensors' addresses cannot tell, since the layers of different groups share memory too.
        """
        return bool(getattr(self._modules.get(name), "kv_sharing_target_layer_name", None))

    def _members(self, name: str) -> list[Any]:
        """The layer's tensors that hold anything. vLLM gives either one tensor or several."""
        layer = self._tensors.get(name)
        given = layer if isinstance(layer, list | tuple) else [layer]
        members = [each for each in given if each is not None and each.numel()]
        if not members:
            raise unsupported(f"the layer {name}, which has no tensor", "use another connector")
        return members

    def _state(self, name: str, group: EngineGroup) -> _Layer:
        module = self._modules.get(name)
        spec = group.specs[name]
        draft = ranks.is_draft(self._config, name, module)
        name, parts = states.parts_of(
            self._config, name, self._members(name), spec, module, self._num_blocks
        )
        return name, tuple(
            pdkv.CacheTensor(part.tensor, heads=part.heads, optional=draft) for part in parts
        )

    def _attention(self, name: str, group: EngineGroup, order: str) -> _Layer:
        config = self._config
        module = self._modules.get(name)
        members = self._members(name)
        if self._on_cpu:
            found = [
                attention.on_cpu(config, name, one, group, self._num_blocks) for one in members
            ]
        else:
            found = attention.on_ascend(config, name, module, members, group, self._num_blocks)
        draft = ranks.is_draft(config, name, module)
        # A compressed row is written only once all its tokens are there. A row may also just pack
        # several tokens, and then an incomplete one must move too. Only the module says which.
        row_tokens = tokens_per_row(group.specs[name])
        compressed = row_tokens > 1 and getattr(module, "compress_ratio", 0) == row_tokens
        holders = group.context_size * attention.indexer_ranks(group.specs[name])
        unsplit = holders < self._shard.context_size  # only other layers split their tokens
        name, heads = self._own_heads(name, group, found[0].heads, draft=draft)
        rules = decode_forms.quantising(config, module, [each.tensor for each in found])
        return name, tuple(
            pdkv.CacheTensor(
                each.tensor,
                heads=heads,
                tokens_per_row=row_tokens,
                compressed=compressed,
                kernel_blocks=each.kernel_blocks,
                replicated=each.replicated or unsplit,
                optional=draft,
                layout=None if each.packing == order else each.packing,
                int8_multiplier=quantising.multiplier,
                int8_offset=quantising.offset,
            )
            for each, quantising in zip(found, rules, strict=True)
        )

    def _own_heads(
        self, name: str, group: EngineGroup, count: int, *, draft: bool
    ) -> tuple[str, range | None]:
        """The name under which a layer is paired, and its heads, or None for the shard's."""
        config = self._config
        module = self._modules.get(name)
        heads = ranks.heads_of(config, name, group.specs[name], module, count, draft=draft)
        if heads:
            same_total = heads.total == ranks.kv_heads(config.model_config)
            if same_total and heads.held == self._shard.heads:
                return name, None
            return name, heads.held
        if group.context_size > 1:
            raise unsupported(
                f"context parallelism with {name}, whose number of KV heads is unknown",
                "set decode_context_parallel_size to 1",
            )
        return ranks.StagePosition.of(config).for_unknown_split(name, count)
