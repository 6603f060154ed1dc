"""What two caches must have in common for KV to move between them."""

from collections.abc import Sequence

from pdkv.cache.layout import FLOATS, Cut, Group, Layout, TensorLayout, Tiling
from pdkv.plan.rows import piece_tokens
from pdkv.wire.messages import RankInfo


class IncompatibleError(Exception):
    """The two sides do not match. The message names what differs."""


def name_of(tensor: TensorLayout) -> str:
    return f"tensor {tensor.index} of layer {tensor.layer!r}"


def same(field: str, theirs: object, mine: object, where: str = "") -> None:
    """Raise IncompatibleError unless the two sides have the same value for `field`."""
    if theirs != mine:
        raise IncompatibleError(
            f"{field} differs{where}: {theirs!r} on the prompt side, {mine!r} on the decode side"
        )


def check_transfer_backends(mine: str, ranks: Sequence[RankInfo]) -> None:
    """Both sides must use the same backend of the library, or linking fails with no reason."""
    for rank in ranks:
        same("transfer_backend", rank.transfer_backend, mine)


def check_model(mine: Layout, theirs: Layout) -> None:
    if theirs.model is not None and mine.model is not None:
        same("model", theirs.model, mine.model)


def check_tensor(mine: Layout, number: int, theirs: Layout, their_number: int) -> None:
    """Their tensor must be able to fill ours, at least through staging."""
    my_tensor = mine.tensors[number]
    their_tensor = theirs.tensors[their_number]
    where = f" in {name_of(my_tensor)}"
    my_group = mine.cache_groups[my_tensor.tiling.group]
    their_group = theirs.cache_groups[their_tensor.tiling.group]
    _check_what_is_kept(their_group, my_group, where)
    _check_rows(their_tensor.tiling, my_tensor.tiling, where, is_state=my_group.state)
    quantised = is_quantised(my_tensor, their_tensor)
    if not quantised:
        could_be = my_tensor.dtype == "int8" and their_tensor.dtype in FLOATS
        cause = ", for which both sides would need an int8_multiplier" if could_be else ""
        same("dtype", their_tensor.dtype, my_tensor.dtype, where + cause)
    same("head_dim", their_tensor.head_shape, my_tensor.head_shape, where)
    their_width = their_tensor.row_bytes(Cut(their_number, 0, 1, quantised))
    same("the size of a head", their_width, my_tensor.width, where)
    if not cuts_by_head(my_tensor, their_tensor):
        same("kv_heads", their_tensor.heads, my_tensor.heads, where)


def is_quantised(mine: TensorLayout, theirs: TensorLayout) -> bool:
    """Whether their floats become our int8 on the way."""
    return mine.dtype == "int8" and bool(mine.int8_digests) and theirs.can_be_quantised


def check_quantising(mine: TensorLayout, my_cut: Cut, theirs: TensorLayout, their_cut: Cut) -> None:
    """If both sides say what int8 values mean, they must agree on the heads of these cuts."""
    if mine.dtype != "int8" or not (mine.int8_digests and theirs.int8_digests):
        return
    my_digests = mine.int8_digests[my_cut.head : my_cut.head + my_cut.heads]
    their_digests = theirs.int8_digests[their_cut.head : their_cut.head + their_cut.heads]
    if their_digests != my_digests:
        raise IncompatibleError(
            f"int8_multiplier or int8_offset differs in {name_of(mine)}; both sides need the "
            "same checkpoint's KV scales"
        )


def _check_what_is_kept(theirs: Group, mine: Group, where: str) -> None:
    """They must keep every token that we do."""
    their_window_is_too_short = theirs.window and not 0 < mine.window <= theirs.window
    if theirs.state != mine.state or their_window_is_too_short:
        same("what is kept", theirs.kind, mine.kind, where)
    if mine.whole_blocks and theirs.window:
        # We then also need the tokens before our window, back to the start of its first block.
        their_blocks_start_with_ours = theirs.block_size % mine.block_size == 0
        their_window_reaches_back = theirs.window - mine.window >= mine.block_size - 1
        if not (their_blocks_start_with_ours or their_window_reaches_back):
            cause = f"{where}, and the block in which the window starts must be filled"
            same("block_size", theirs.block_size, mine.block_size, cause)


def _check_rows(there: Tiling, here: Tiling, where: str, *, is_state: bool) -> None:
    """A row must mean the same on both sides, since a copy never cuts one."""
    if here.opaque or there.opaque:
        same("layout", there.order, here.order)
        cause = f", and the packing {here.order!r} cannot be cut by token"
        same("block_size", there.entry_tokens, here.entry_tokens, cause)
    if is_state:
        same("the number of rows", there.rows, here.rows, where)
    same("tokens_per_row", there.row_tokens, here.row_tokens, where)
    same("compressed", there.compressed, here.compressed, where)
    piece = piece_tokens(there, here)
    if piece and piece % here.row_tokens:
        cause = f"{where}, whose rows of {here.row_tokens} tokens cannot be cut"
        same("(context_size, interleave)", there.split.pattern, here.split.pattern, cause)


def cuts_by_head(mine: TensorLayout, theirs: TensorLayout) -> bool:
    """Whether two tensors number their heads in the same way, so that heads can be matched.

    Either both follow their devices' shards, or both have a range of heads of their own.
    """
    if mine.sharded and theirs.sharded:
        return True
    return mine.first_head is not None and theirs.first_head is not None


def check_nothing_is_left_over(mine: Layout, ranks: Sequence[RankInfo]) -> None:
    """If we claim to hold all of the model's heads or layers, they must have none that we lack."""
    if mine.all_heads and any(tensor.first_head is None for tensor in mine.tensors):
        same("kv_heads", max(rank.layout.heads.stop for rank in ranks), mine.num_heads)
    my_tensors = {(tensor.layer, tensor.index): tensor for tensor in mine.tensors}
    my_layers = {tensor.layer for tensor in mine.tensors}
    for rank in ranks:
        for theirs in rank.layout.tensors:
            ours = my_tensors.get((theirs.layer, theirs.index))
            if ours is None:
                if theirs.layer in my_layers or (mine.all_layers and not theirs.optional):
                    raise IncompatibleError(
                        f"layers differ: the decode side lacks {name_of(theirs)}"
                    )
            elif mine.world_size == 1 and ours.first_head == 0 and theirs.first_head is not None:
                # We are the only device, so our own range of heads must cover each of theirs.
                heads = max(ours.heads, theirs.first_head + theirs.heads)
                same("kv_heads", heads, ours.heads, f" in {name_of(ours)}")
