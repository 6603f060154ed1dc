"""Which heads and tokens of a model one worker holds."""

import re
from dataclasses import dataclass
from typing import Any

import pdkv
from pdkv.integrations.vllm.groups import kinds_of

_LATENT_KINDS = {"MLAAttention", "SlidingWindowMLA"}
_DRAFT_PREFIXES = {"mtp", "draft_model"}
_HEAD_COUNT = re.compile("key_value_heads|kv_heads")


@dataclass(frozen=True)
class StagePosition:
    """A worker's place in its pipeline stage, by tensor and by prefill context parallelism.

    vLLM numbers a stage's ranks as `pcp_size` runs of `tp_size` each.
    """

    tp: int
    tp_size: int
    pcp: int
    pcp_size: int

    @classmethod
    def of(cls, config: Any) -> "StagePosition":
        parallel = config.parallel_config
        tp_size = parallel.tensor_parallel_size
        pcp_size = parallel.prefill_context_parallel_size
        pcp, tp = divmod(parallel.rank % (tp_size * pcp_size), tp_size)
        return cls(tp=tp, tp_size=tp_size, pcp=pcp, pcp_size=pcp_size)

    @property
    def stage_size(self) -> int:
        return self.tp_size * self.pcp_size

    def heads_among(self, total: int) -> range:
        """Which of a layer's `total` KV heads this worker has.

        vLLM deals the heads out in order, and repeats them if there are more ranks than heads.
        """
        first = self.tp * total // self.tp_size
        return range(first, first + max(1, total // self.tp_size))

    def for_unknown_split(self, name: str, count: int) -> tuple[str, range]:
        """A name and `count` heads for a layer of which it is not known how it splits over ranks.

        The name holds the parallel sizes, and no other rank has these heads. So the layer moves
        only between engines of the same shape, from each rank to its counterpart.
        """
        if self.stage_size > 1:
            name = f"{name}, which needs TP {self.tp_size} and PCP {self.pcp_size} on both sides"
        return name, share(self.pcp * self.tp_size + self.tp, count)


def share(number: int, count: int) -> range:
    """The heads of the share with this number, if each share has `count`."""
    return range(number * count, (number + 1) * count)


def kv_heads(model: Any) -> int:
    return 1 if model.use_mla else int(model.get_total_num_kv_heads())


def shard_of(config: Any, context_size: int, *, over_tp: bool = False) -> pdkv.Shard:
    """`context_size` ranks split some layers' tokens: those of context parallelism, or of TP."""
    parallel = config.parallel_config
    position = StagePosition.of(config)
    world_size = position.stage_size * parallel.pipeline_parallel_size
    context_rank = 0
    interleave = 1
    if context_size > 1:
        context_rank = position.tp if over_tp else _context_rank(position, context_size)
        interleave = parallel.cp_kv_cache_interleave_size
    return pdkv.Shard(
        rank=parallel.rank % world_size,
        world_size=world_size,
        heads=position.heads_among(kv_heads(config.model_config)),
        context_rank=context_rank,
        context_size=context_size,
        interleave=interleave,
    )


def _context_rank(position: StagePosition, context_size: int) -> int:
    """This worker's number among the ranks that split a prompt's tokens.

    It is read from vLLM's process group for decode context parallelism, since each release numbers
    these ranks in another way.
    """
    from vllm.distributed import get_dcp_group

    dcp = get_dcp_group()
    if context_size > dcp.world_size:  # prefill context parallelism splits the tokens too
        return int(position.pcp * dcp.world_size + dcp.rank_in_group)
    return int(dcp.rank_in_group)


def draft_of(config: Any) -> Any:
    """The draft's ModelConfig, if there is a draft."""
    return config.speculative_config and config.speculative_config.draft_model_config


def drafted_tokens(config: Any) -> int:
    """How many tokens are proposed in each step."""
    return config.speculative_config.num_speculative_tokens if config.speculative_config else 0


def is_draft(config: Any, name: str, module: Any) -> bool:
    """Whether a layer is the draft's.

    vLLM's older model runner marks no layer as such. There a draft's layer has a prefix in its
    name, or a number beyond the model's last.
    """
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
    """Whether every rank has the same values for the layer, as with MLA's latents."""
    return bool(kinds_of(type(spec)) & _LATENT_KINDS) or getattr(spec, "max_tp_shards", 0) == 1


@dataclass(frozen=True)
class Heads:
    """What one rank holds of a layer's KV heads."""

    held: range
    total: int


def heads_of(
    config: Any, name: str, spec: Any, module: Any, count: int, *, draft: bool
) -> Heads | None:
    """Which `count` heads this rank has of an attention layer. None if that cannot be told."""
    position = StagePosition.of(config)
    whole = Heads(held=range(count), total=count)
    if position.tp_size == 1 or is_latent(spec):
        return whole
    if shards := getattr(spec, "max_tp_shards", None):
        totals = {count * min(shards, position.tp_size)}
    elif hasattr(module, "total_num_kv_heads"):
        totals = {module.total_num_kv_heads}
    else:
        totals = _head_counts(draft_of(config) if draft else config.model_config, name)
    fitting = [total for total in totals if len(position.heads_among(total)) == count]
    if len(fitting) == 1:
        return Heads(held=position.heads_among(fitting[0]), total=fitting[0])
    if draft and totals == {count}:  # a draft may run whole on every rank
        return whole
    return None


def _head_counts(model: Any, name: str) -> set[int]:
    """How many KV heads the layer may have over all ranks, going by the model's configuration."""
    total = model.get_total_num_kv_heads()
    number = _layer_number(name)
    by_layer = getattr(getattr(model, "model_arch_config", None), "per_layer_overrides", None)
    if by_layer and number < len(by_layer):
        return {by_layer[number].get("total_num_kv_heads", total)}
    counts = {total}
    # Some layers, such as those with a window, may have a count of their own under another key.
    for key, value in vars(model.hf_text_config).items():
        if _HEAD_COUNT.search(key) and type(value) is int and value:
            counts.add(value)
    return counts
