"""vLLM's cache groups in pdkv's terms: prefixes, windows and states.

This reads only the configuration and no tensor, so the scheduler can use it as the workers do.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pdkv.integrations.refusals import unsupported
from pdkv.integrations.vllm import versions

# The kinds that keep one block for a request, which is valid only after the last computed token.
_STATES = {"Mamba", "CircularBuffer", "KpoolTail"}


@dataclass(frozen=True)
class EngineGroup:
    """How vLLM keeps one group of layers that share a block table."""

    index: int  # vLLM's number for it
    block_size: int  # the tokens that one block id covers, over all context-parallel ranks
    window: int | None  # how many of the last tokens it keeps
    state: bool
    compressed: bool  # several tokens to a row
    context_size: int  # the ranks that share its tokens
    specs: Mapping[str, Any]  # vLLM's, of each layer on this rank


@dataclass(frozen=True)
class _Described:
    """One group, in the same form for every release of vLLM."""

    kinds: set[str]  # such as "FullAttention"
    rules: Any  # has the fields of its kind, such as `sliding_window`
    block_size: int
    specs: dict[str, Any]
    all_specs: list[Any]  # those of other pipeline stages too, as far as vLLM tells


def kinds_of(kind: type) -> set[str]:
    """The names of a class and its bases, such as "FullAttention" for `FullAttentionSpec`.

    Classes are told by name, since they move between releases and some are vllm-ascend's.
    """
    return {base.__name__.removesuffix("Spec").removesuffix("Manager") for base in kind.__mro__}


def _describe(caches: Any, index: int) -> _Described:
    group = caches.kv_cache_groups[index]
    if hasattr(group, "manager_config"):  # from 0.35 on, the rules are apart from the specs
        if hasattr(caches, "global_kv_cache_groups"):  # from 0.36 on
            all_specs = caches.global_kv_cache_groups[index].kv_cache_specs.values()
        else:
            all_specs = group.distinct_specs
        return _Described(
            kinds=kinds_of(group.manager_cls),
            rules=group.manager_config.params,
            block_size=group.block_size,
            specs=dict(group.kv_cache_specs),
            all_specs=list(all_specs),
        )
    spec = group.kv_cache_spec
    by_layer = getattr(spec, "kv_cache_specs", None) or {}
    all_specs = list(by_layer.values()) or [spec]
    first = all_specs[0]
    return _Described(
        kinds=kinds_of(type(first)),
        rules=first,
        block_size=first.block_size,
        specs={name: by_layer.get(name, first) for name in group.layer_names},
        all_specs=all_specs,
    )


def tokens_per_row(spec: Any) -> int:
    ratio = getattr(spec, "tokens_per_state", None) or getattr(spec, "compress_ratio", 1)
    if 0 < ratio < 1:
        raise unsupported("caches with several rows for each token", "use another connector")
    return max(1, int(ratio))


def groups_of(config: Any, caches: Any) -> list[EngineGroup]:
    """The groups that are transferred, from a VllmConfig and a KVCacheConfig."""
    return [
        _group(config, caches, index)
        for index, group in enumerate(caches.kv_cache_groups)
        if getattr(group, "enable_kv_transfer", True)
    ]


def _group(config: Any, caches: Any, index: int) -> EngineGroup:
    group = caches.kv_cache_groups[index]
    described = _describe(caches, index)
    kinds = described.kinds
    rules = described.rules
    specs = described.all_specs
    stored_on_host = any(getattr(spec, "store_on_host", False) for spec in specs)
    if stored_on_host or getattr(group, "host_resident", False):
        raise unsupported("caches that are kept on the host", "turn sparse KV offloading off")
    state = bool(kinds & _STATES)
    window = None
    if "ChunkedLocalAttention" in kinds:
        raise unsupported(
            "a cache group of chunked local attention",
            "if the model has layers of full attention too, add --disable-hybrid-kv-cache-manager",
        )
    if "SlidingWindow" in kinds and not state:
        # vLLM's window counts the token that is about to be computed.
        window = rules.sliding_window - 1 + getattr(rules, "extra_retained_tokens", 0)
    elif "FullAttention" not in kinds and not state:
        what = f"cache groups of the kinds {sorted(kinds - {'object', 'ABC'})}"
        raise unsupported(what, "use another connector")
    ratio = 1 if state else max(map(tokens_per_row, specs))
    context_size = 1 if state else _context_size(config.parallel_config, group, specs[0], kinds)
    block_size = described.block_size * context_size
    if "AscendMLAAttention" in kinds and not hasattr(rules, "tokens_per_state"):
        block_size *= ratio  # vllm-ascend 0.23 to 0.26 count a compressed block in rows
    return EngineGroup(
        index=index,
        block_size=block_size,
        window=window,
        state=state,
        compressed=ratio > 1,
        context_size=context_size,
        specs=described.specs,
    )


def _context_size(parallel: Any, group: Any, spec: Any, kinds: set[str]) -> int:
    """Over how many ranks the group's tokens are split."""
    dcp_size: int = parallel.decode_context_parallel_size
    pcp_size: int = parallel.prefill_context_parallel_size
    if dcp_size * pcp_size == 1:
        return 1
    if versions.since(0, 31):
        splits = group.dcp_sharded if versions.since(0, 35) else spec.dcp_sharded
        return dcp_size if splits else 1
    if versions.since(0, 29):
        return dcp_size if "FullAttention" in kinds else 1
    # Before 0.26, prefill context parallelism splits the tokens too.
    return dcp_size if versions.since(0, 26) else dcp_size * pcp_size
