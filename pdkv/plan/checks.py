"""What two caches must have in common for KV to move between them."""

from collections.abc import Sequence

from pdkv.cache.layout import Layout, TensorLayout
from pdkv.plan.rows import piece_tokens
from pdkv.wire.messages import RankInfo


class IncompatibleError(Exception):
    """The message names the field."""


def name_of(tensor: TensorLayout) -> str:
    return f"tensor {tensor.index} of layer {tensor.layer!r}"


def same(field: str, theirs: object, mine: object, where: str = "") -> None:
    if theirs != mine:
        raise IncompatibleError(
            f"{field} differs{where}: {theirs!r} on the prompt side, {mine!r} on the decode side"
        )


def check_engines(mine: str, ranks: Sequence[RankInfo]) -> None:
    """The library's backends cannot link to each other, and it would not say why."""
    for rank in ranks:
        same("transfer_backend", rank.engine, mine)


def check_model(mine: Layout, theirs: Layout) -> None:
    if theirs.model is not None and mine.model is not None:
        same("model", theirs.model, mine.model)


def check_tensor(mine: Layout, number: int, theirs: Layout, their_number: int) -> None:
    ours, other = mine.tensors[number], theirs.tensors[their_number]
    here, there = ours.tiling, other.tiling
    where = f" in {name_of(ours)}"
    group, kept = mine.cache_groups[here.group], theirs.cache_groups[there.group]
    if group.state != kept.state or (kept.window and not 0 < group.window <= kept.window):
        same("what is kept", kept.kind, group.kind, where)
    spare = kept.window - group.window + 1 >= group.block_size
    if group.whole_blocks and kept.window and kept.block_size % group.block_size and not spare:
        cause = f"{where}, and the block in which the window starts must be filled"
        same("block_size", kept.block_size, group.block_size, cause)
    if here.opaque or there.opaque:
        same("layout", there.order, here.order)
        cause = f", and the packing {here.order!r} cannot be cut by token"
        same("block_size", there.entry_tokens, here.entry_tokens, cause)
    if group.state:
        same("the number of rows", there.rows, here.rows, where)
    same("tokens_per_row", there.row_tokens, here.row_tokens, where)
    same("compressed", there.compressed, here.compressed, where)
    if (piece := piece_tokens(there, here)) and piece % here.row_tokens:
        cause = f"{where}, whose rows of {here.row_tokens} tokens cannot be cut"
        same("(context_size, interleave)", there.split[1:], here.split[1:], cause)
    same("dtype", other.dtype, ours.dtype, where)
    same("head_dim", other.head_shape, ours.head_shape, where)
    same("the size of a head", other.width, ours.width, where)
    if not cuts_by_head(ours, other):
        same("kv_heads", other.heads, ours.heads, where)


def cuts_by_head(ours: TensorLayout, other: TensorLayout) -> bool:
    """Both must count heads in one way: by their shards, or each by its own range."""
    return (ours.sharded and other.sharded) or None not in (ours.first_head, other.first_head)


def check_nothing_is_left_over(mine: Layout, ranks: Sequence[RankInfo]) -> None:
    """A device that says that it holds the whole model must hold all that the other side has."""
    if mine.all_heads and any(tensor.first_head is None for tensor in mine.tensors):
        same("kv_heads", max(rank.layout.heads.stop for rank in ranks), mine.num_heads)
    needed = {(tensor.layer, tensor.index): tensor for tensor in mine.tensors}
    layers = {tensor.layer for tensor in mine.tensors}
    for rank in ranks:
        for other in rank.layout.tensors:
            ours = needed.get((other.layer, other.index))
            if ours is None:
                if other.layer in layers or (mine.all_layers and not other.optional):
                    raise IncompatibleError(
                        f"layers differ: the decode side lacks {name_of(other)}"
                    )
            elif mine.world_size == 1 and ours.first_head == 0 and other.first_head is not None:
                heads = max(ours.heads, other.first_head + other.heads)
                same("kv_heads", heads, ours.heads, f" in {name_of(ours)}")
