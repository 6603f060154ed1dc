"""Which heads and tokens of a model one worker holds."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import pdkv
from pdkv.integrations.vllm.groups import kinds_of

_LATENT_KINDS = {"MLAAttention", "SlidingWindowMLA"}  # every rank computes the same latents
_DRAFT_PREFIXES = {"mtp", "draft_model"}
_HEAD_COUNT = re.compile("key_value_heads|kv_heads")


@dataclass(frozen=True)
class Rank:
    """A worker's place in its pipeline stage: `pcp_size` runs of `tp_size` ranks."""

    tp: int
    tp_size: int
    pcp: int
    pcp_size: int

    @classmethod
    def of(cls, config: Any) -> "Rank":
        parallel = config.parallel_config
        tp_size, pcp_size = parallel.tensor_parallel_size, parallel.prefill_context_parallel_size
        pcp, tp = divmod(parallel.rank % (tp_size * pcp_size), tp_size)
        return cls(tp, tp_size, pcp, pcp_size)

    def dealt(self, total: int) -> range:
        """vLLM deals the KV heads out in order, and repeats them where there are more ranks."""
        first = self.tp * total // self.tp_size
        return range(first, first + max(1, total // self.tp_size))

    def apart(self, name: str, count: int) -> tuple[str, range]:
        """A name and heads for a layer whose split is unknown, which only a like rank matches."""
        if self.tp_size * self.pcp_size > 1:
            name = f"{name}, which needs TP {self.tp_size} and PCP {self.pcp_size} on both sides"
        return name, share(self.pcp * self.tp_size + self.tp, count)


def share(number: int, count: int) -> range:
    return range(number * count, (number + 1) * count)


def kv_heads(model: Any) -> int:
    return 1 if model.use_mla else int(model.get_total_num_kv_heads())


def shard_of(config: Any, context_size: int) -> pdkv.Shard:
    parallel, rank = config.parallel_config, Rank.of(config)
    world_size = rank.tp_size * rank.pcp_size * parallel.pipeline_parallel_size
    split = context_size > 1
    return pdkv.Shard(
        rank=parallel.rank % world_size,
        world_size=world_size,
        heads=rank.dealt(kv_heads(config.model_config)),
        context_rank=_context_rank(rank, context_size) if split else 0,
        context_size=context_size,
        interleave=parallel.cp_kv_cache_interleave_size if split else 1,
    )


def _context_rank(rank: Rank, context_size: int) -> int:
    """vLLM is asked, since each of its releases numbers these ranks in another way."""
    from vllm.distributed import get_dcp_group

    group = get_dcp_group()
    before = rank.pcp * group.world_size if context_size > group.world_size else 0
    return int(before + group.rank_in_group)


def draft_of(config: Any) -> Any:
    """The draft's ModelConfig, if there is a draft."""
    return getattr(config.speculative_config, "draft_model_config", None)


def is_draft(config: Any, name: str, module: Any) -> bool:
    """vLLM's older model runner marks no layer, but names a draft's apart from the model's."""
    if not draft_of(config):
        return False
    return (
        bool(getattr(module, "is_draft_layer", False))
        or not _DRAFT_PREFIXES.isdisjoint(name.split("."))
        or _layer_number(name) >= config.model_config.get_total_num_hidden_layers()
    )


def _layer_number(name: str) -> int:
    return next((int(part) for part in name.split(".") if part.isdecimal()), 0)


def is_latent(spec: Any) -> bool:
    return bool(kinds_of(type(spec)) & _LATENT_KINDS) or getattr(spec, "max_tp_shards", 0) == 1


class Heads(NamedTuple):
    """What one rank holds of a layer's KV heads."""

    held: range
    total: int


def heads_of(config: Any, name: str, spec: Any, count: int, *, draft: bool) -> Heads | None:
    """Which `count` heads this rank has of an attention layer. None if that cannot be told."""
    rank, whole = Rank.of(config), Heads(range(count), count)
    if rank.tp_size == 1 or is_latent(spec):
        return whole
    totals = _head_counts(draft_of(config) if draft else config.model_config, name)
    fitting = [total for total in totals if len(rank.dealt(total)) == count]
    if len(fitting) == 1:
        return Heads(rank.dealt(fitting[0]), fitting[0])
    return whole if draft and totals == {count} else None  # a draft may run whole on every rank


def _head_counts(model: Any, name: str) -> set[int]:
    """The KV heads that the layer may have in all. A spec has only the number on one rank."""
    total, number = model.get_total_num_kv_heads(), _layer_number(name)
    by_layer = getattr(getattr(model, "model_arch_config", None), "per_layer_overrides", None)
    if by_layer and number < len(by_layer):
        return {by_layer[number].get("total_num_kv_heads", total)}
    fields = vars(model.hf_text_config).items()  # windowed layers may have a count of their own
    return {total} | {n for key, n in fields if _HEAD_COUNT.search(key) and type(n) is int and n}
