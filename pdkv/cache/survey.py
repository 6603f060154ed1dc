"""Works out a cache's layout from the shapes, strides and addresses of its tensors.

Engines store KV in many shapes, and a caller tells us little more than a block size and an order
such as "NHD". The rest of pdkv wants to see every tensor in one way, as [entry, row, head, bytes].
So for each tensor the survey finds how tokens map to its rows (its tiling), and which of its axes
hold the rows and the heads. Whatever lies within those axes is a head's bytes, and is never cut.

A tensor that does not match what the caller said of it is refused here, by name, so that no later
step has to doubt a local layout.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pdkv.cache.groups import CacheGroup
from pdkv.cache.layout import LANE, TOKEN_ORDERS, Group, Layout, Shard, Split, TensorLayout, Tiling
from pdkv.cache.placed import Placed, count_blocks, find_pools
from pdkv.cache.quantising import Quantisers, read_quantisers
from pdkv.cache.registration import Bank, register
from pdkv.errors import InvalidArgumentError


class _Axes(NamedTuple):
    """Which axes of a tensor hold its rows and its heads. Each is 0 if it has no such axis."""

    row: int
    head: int


class _Surveyed(NamedTuple):
    placed: Placed
    tiling: Tiling
    axes: _Axes
    follows_shard: bool  # its heads, if it has any, are those of the device's shard


def survey(
    placed: list[Placed],
    groups: Sequence[CacheGroup],
    *,
    shard: Shard,
    model: str | None,
    named: bool,
    of_groups: bool,
) -> tuple[Layout, Sequence[Bank], Quantisers]:
    """The layout of some tensors, the memory to register for them, and their quantisers.

    The layers are `named` if the caller gave their names in the whole model. Only then can a
    device hold just some of them.
    """
    blocks_in_group = count_blocks(placed)
    pools = find_pools(placed, len(groups))
    surveyed = [_survey_tensor(tensor, groups[tensor.group], shard) for tensor in placed]
    heads = _heads_of_shard(surveyed, shard)
    tensors = tuple(_tensor_layout(tensor, heads) for tensor in surveyed)
    quantisers = read_quantisers(placed, tensors)
    tensors = tuple(
        replace(tensor, int8_digests=quantiser.digests) if quantiser else tensor
        for tensor, quantiser in zip(tensors, quantisers.of_tensors, strict=True)
    )
    tilings = [tensor.tiling for tensor in surveyed]
    registration = register(placed, tilings, by_allocation=not _is_plain(surveyed, groups))
    cache_groups = tuple(
        Group(
            block_size=group.block_size or 0,
            num_blocks=blocks_in_group.get(number, 0),
            window=group.window or 0,
            whole_blocks=group.whole_blocks,
            pool=pools[number],
            row_tokens=_common_row_tokens(placed, number),
        )
        for number, group in enumerate(groups)
    )
    layout = Layout(
        model=model,
        rank=shard.rank,
        world_size=shard.world_size,
        first_head=heads.start,
        num_heads=len(heads),
        all_heads=shard.heads is None,
        all_layers=not named or shard.world_size == 1,
        tensors=tensors,
        cache_groups=cache_groups,
        of_groups=of_groups,
        planes=registration.planes,
        unregistrable=registration.unregistrable,
    )
    return layout, registration.banks, quantisers


def _survey_tensor(tensor: Placed, group: CacheGroup, shard: Shard) -> _Surveyed:
    order = tensor.given.layout or group.layout
    if group.block_size is None:
        tiling = _tiling_of_state(tensor, order)
    else:
        tiling = _tiling_of_tokens(tensor, order, group.block_size, shard)
    # A state is split over ranks in its own way, so it never follows the shard's heads.
    follows_shard = tensor.given.heads is None and not group.state
    return _Surveyed(tensor, tiling, _axes(tensor, tiling), follows_shard)


def _tiling_of_state(tensor: Placed, order: str) -> Tiling:
    given, shape = tensor.given, tensor.memory.shape
    if given.tokens_per_row != 1 or given.kernel_blocks != 1:
        raise InvalidArgumentError(
            f"{tensor} is a state, so it has neither tokens_per_row nor kernel_blocks"
        )
    if order not in TOKEN_ORDERS:
        rows = 1
    elif order == "HND" and len(shape) > 2:
        rows = shape[2]
    else:
        rows = shape[1]
    return Tiling(tensor.group, order, rows, row_tokens=0)


def _tiling_of_tokens(tensor: Placed, order: str, block_size: int, shard: Shard) -> Tiling:
    given = tensor.given
    split = Split()
    if shard.context_size > 1 and not given.replicated:
        split = Split(shard.context_rank, shard.context_size, shard.interleave)
    if split.size > 1 and split.run % given.tokens_per_row:
        raise InvalidArgumentError(
            f"{tensor} has rows of {given.tokens_per_row} tokens, which an interleave of "
            f"{split.run} would cut between devices; make the interleave a multiple of that"
        )

    def check_multiple(divisor: int, what: str) -> None:
        if block_size % divisor:
            raise InvalidArgumentError(
                f"{tensor} has a block_size of {block_size}, which is no multiple of {what} "
                f"({divisor}); block_size counts all the tokens that one block id covers"
            )

    check_multiple(split.size * split.run, "context_size times interleave")
    check_multiple(
        split.size * given.kernel_blocks * given.tokens_per_row,
        "context_size times kernel_blocks times tokens_per_row",
    )
    entry_tokens = block_size // split.size // given.kernel_blocks
    opaque = order not in TOKEN_ORDERS  # it cannot be cut by token, so an entry is one row
    row_tokens = entry_tokens if opaque else given.tokens_per_row
    return Tiling(
        group=tensor.group,
        order=order,
        rows=entry_tokens // row_tokens,
        row_tokens=row_tokens,
        entries=given.kernel_blocks,
        split=split,
        compressed=given.compressed and not opaque and row_tokens > 1,
    )


def _axes(tensor: Placed, tiling: Tiling) -> _Axes:
    shape, order, rows = tensor.memory.shape, tiling.order, tiling.rows
    if tiling.opaque:
        return _Axes(row=0, head=1 if len(shape) > 2 else 0)
    if order == "NZ" and len(shape) == 4 and shape[1] == rows:
        return _Axes(row=1, head=2)
    if order == "HND" and len(shape) > 2 and shape[2] == rows:
        return _Axes(row=2, head=1)
    if shape[1] == rows and (order == "NHD" or (order == "HND" and len(shape) <= 3)):
        return _Axes(row=1, head=2 if len(shape) > 3 else 0)
    block_size = tiling.entry_tokens * tiling.entries * tiling.split.size
    row_axis = "block_size" if rows == block_size else rows
    wanted = f"heads, {row_axis}" if order == "HND" else f"{row_axis}, heads"
    rest = "head_dim" if order == "NZ" else "..."
    raise InvalidArgumentError(
        f"{tensor} has shape {shape}, but layout {order!r} with block_size={block_size} means "
        f"[blocks, {wanted}, {rest}]; correct them, or name an opaque packing in layout="
    )


def _heads_of_shard(surveyed: list[_Surveyed], shard: Shard) -> range:
    """The heads that the shard names; or, if it names none, as many as the tensors hold."""
    counts = [
        tensor.placed.memory.shape[tensor.axes.head]
        for tensor in surveyed
        if tensor.axes.head and tensor.follows_shard
    ]
    if not counts:
        return shard.heads or range(1)
    heads = shard.heads or range(counts[0])
    # What looks like the head axis of an opaque packing may be something else.
    if len(heads) not in counts and not any(tensor.tiling.opaque for tensor in surveyed):
        raise InvalidArgumentError(
            f"the shard has {len(heads)} heads ({heads}), but the tensors hold {counts[0]}"
        )
    return heads


def _tensor_layout(surveyed: _Surveyed, shard_heads: range) -> TensorLayout:
    tensor, memory = surveyed.placed, surveyed.placed.memory
    own_heads = tensor.given.heads
    expected_heads = len(shard_heads if surveyed.follows_shard else own_heads or ())
    row_axis, head_axis = surveyed.axes
    if row_axis and not head_axis and memory.shape[2:] == (expected_heads,):
        head_axis = 2  # it has one scale for each token and head
    inner_axis = max(row_axis, head_axis) + 1
    width = _contiguous_bytes(tensor, inner_axis)
    heads = memory.shape[head_axis] if head_axis else 1
    if own_heads and len(own_heads) != heads:
        raise InvalidArgumentError(f"{tensor} holds {heads} heads, but its heads= is {own_heads}")
    # The stride of an axis of length 1 is arbitrary, and must not make two layouts differ.
    several_rows = row_axis and memory.shape[row_axis] > 1
    token_stride = memory.strides[row_axis] if several_rows else heads * width
    head_stride = memory.strides[head_axis] if heads > 1 else width
    if surveyed.tiling.order == "NZ":
        _check_lanes(tensor, width)
        token_stride = LANE
        head_stride = surveyed.tiling.rows * width
    return TensorLayout(
        layer=tensor.layer,
        index=tensor.index,
        dtype=memory.dtype,
        heads=heads,
        sharded=bool(head_axis) and heads == expected_heads and not own_heads,
        head_shape=memory.shape[inner_axis:],
        width=width,
        token_stride=token_stride,
        head_stride=head_stride,
        tiling=surveyed.tiling,
        first_head=own_heads.start if own_heads else None,
        optional=tensor.given.optional,
    )


def _check_lanes(tensor: Placed, width: int) -> None:
    """In the NZ order the strides within an entry mean nothing, but it must have no gaps."""
    memory = tensor.memory
    if width % LANE:
        raise InvalidArgumentError(
            f"{tensor} has heads of {width} bytes, but the NZ order needs a multiple of {LANE}"
        )
    if tensor.span(1) != math.prod(memory.shape[1:]) * memory.itemsize:
        raise InvalidArgumentError(
            f"{tensor} has shape {memory.shape} and strides {memory.strides} (bytes), but in the "
            "NZ order a block must be one run of memory"
        )


def _contiguous_bytes(tensor: Placed, first_axis: int) -> int:
    """The bytes in the axes from `first_axis` on, which must have no gaps."""
    memory = tensor.memory
    nbytes = memory.itemsize
    for axis in reversed(range(first_axis, len(memory.shape))):
        if memory.shape[axis] > 1 and memory.strides[axis] != nbytes:
            raise InvalidArgumentError(
                f"{tensor} has shape {memory.shape} and strides {memory.strides} (bytes), but the "
                f"axes from {first_axis} on must be contiguous"
            )
        nbytes *= memory.shape[axis]
    return nbytes


def _common_row_tokens(placed: list[Placed], group: int) -> int:
    counts = [tensor.given.tokens_per_row for tensor in placed if tensor.group == group]
    return math.gcd(*counts) if counts else 1


def _is_plain(surveyed: list[_Surveyed], groups: Sequence[CacheGroup]) -> bool:
    """Whether the cache has one group, and none of its tensors differs from the usual."""
    if len(groups) > 1:
        return False
    order = groups[0].layout
    block_size = groups[0].block_size or 1
    rows = block_size if order in TOKEN_ORDERS else 1
    usual = Tiling(group=0, order=order, rows=rows, row_tokens=block_size // rows)
    return all(tensor.tiling == usual and tensor.follows_shard for tensor in surveyed)
