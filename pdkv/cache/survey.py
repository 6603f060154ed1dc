"""Works out a cache's layout from the shapes, strides and addresses of its tensors."""

import math
from collections.abc import Sequence

from pdkv.cache.groups import CacheGroup
from pdkv.cache.layout import TOKEN_ORDERS, Group, Layout, Shard, Split, TensorLayout, Tiling
from pdkv.cache.placed import Placed, check_agreement, find_pools
from pdkv.cache.registration import Bank, register
from pdkv.errors import InvalidArgumentError


def survey(
    placed: list[Placed],
    groups: Sequence[CacheGroup],
    *,
    shard: Shard,
    model: str | None,
    named: bool,
    of_groups: bool,
) -> tuple[Layout, Sequence[Bank]]:
    """The layout, and the memory to register for its planes."""
    sizes = check_agreement(placed)
    pools = find_pools(placed, len(groups))
    tilings = [_tiling(each, groups[each.group], shard) for each in placed]
    axes = [_axes(each, tiling) for each, tiling in zip(placed, tilings, strict=True)]
    # A state is split over ranks in its own way, so it never follows the shard's heads.
    follows = [each.given.heads is None and not groups[each.group].state for each in placed]
    counts = [
        each.memory.shape[head]
        for each, (_, head), follow in zip(placed, axes, follows, strict=True)
        if head and follow
    ]
    heads, main = shard.heads or range(counts[0] if counts else 1), groups[placed[0].group]
    if counts and len(heads) not in counts and not any(each.opaque for each in tilings):
        raise InvalidArgumentError(
            f"the shard has {len(heads)} heads ({heads}), but the tensors hold {counts[0]}"
        )
    tensors = [
        _tensor_layout(
            each, tiling, token, head, len(heads) if follow else len(each.given.heads or ())
        )
        for each, tiling, (token, head), follow in zip(placed, tilings, axes, follows, strict=True)
    ]
    size = next((group.block_size for group in groups if group.block_size), 1)
    rows = size if main.layout in TOKEN_ORDERS else 1
    uniform = (
        len(groups) == 1
        and set(tilings) == {Tiling(0, main.layout, rows, size // rows)}
        and all(follows)
    )
    registration = register(placed, tilings, by_allocation=not uniform)
    layout = Layout(
        model=model,
        rank=shard.rank,
        world_size=shard.world_size,
        first_head=heads.start,
        num_heads=len(heads),
        all_heads=shard.heads is None,
        all_layers=not named or shard.world_size == 1,
        tensors=tuple(tensors),
        cache_groups=tuple(
            _group(group, sizes.get(at, 0), pools[at], [x for x in placed if x.group == at])
            for at, group in enumerate(groups)
        ),
        of_groups=of_groups,
        planes=registration.planes,
        unregistrable=registration.unregistrable,
    )
    return layout, registration.banks


def _group(given: CacheGroup, num_blocks: int, pool: int, members: list[Placed]) -> Group:
    row_tokens = math.gcd(*(each.given.tokens_per_row for each in members)) or 1
    sizes = given.block_size or 0, num_blocks, given.window or 0
    return Group(*sizes, given.whole_blocks, pool, row_tokens)


def _tiling(each: Placed, group: CacheGroup, shard: Shard) -> Tiling:
    given, shape = each.given, each.memory.shape
    order = given.layout or group.layout
    if group.block_size is None:
        if (given.tokens_per_row, given.kernel_blocks) != (1, 1):
            raise InvalidArgumentError(
                f"{each} is a state, so it has neither tokens_per_row nor kernel_blocks"
            )
        axis = 2 if order == "HND" and len(shape) > 2 else 1
        return Tiling(each.group, order, shape[axis] if order in TOKEN_ORDERS else 1, 0)
    split = Split()
    if shard.context_size > 1 and not given.replicated:
        split = Split(shard.context_rank, shard.context_size, shard.interleave)
    if split.size > 1 and split.run % given.tokens_per_row:
        raise InvalidArgumentError(
            f"{each} has rows of {given.tokens_per_row} tokens, which an interleave of {split.run} "
            "would cut between devices; make the interleave a multiple of that"
        )
    for divisor, what in (
        (split.size * split.run, "context_size times interleave"),
        (
            split.size * given.kernel_blocks * given.tokens_per_row,
            "context_size times kernel_blocks times tokens_per_row",
        ),
    ):
        if group.block_size % divisor:
            raise InvalidArgumentError(
                f"{each} has a block_size of {group.block_size}, which is no multiple of {what} "
                f"({divisor}); block_size counts all the tokens that one block id covers"
            )
    tokens = group.block_size // split.size // given.kernel_blocks
    row_tokens = given.tokens_per_row if order in TOKEN_ORDERS else tokens
    compressed = given.compressed and order in TOKEN_ORDERS and row_tokens > 1
    return Tiling(
        each.group, order, tokens // row_tokens, row_tokens, given.kernel_blocks, split, compressed
    )


def _axes(each: Placed, tiling: Tiling) -> tuple[int, int]:
    """A tensor's token axis and head axis; 0 where it has none."""
    shape, order, rows = each.memory.shape, tiling.order, tiling.rows
    if tiling.opaque:
        return 0, int(len(shape) > 2)
    if order == "HND" and len(shape) > 2 and shape[2] == rows:
        return 2, 1
    if shape[1] == rows and (order == "NHD" or len(shape) <= 3):
        return 1, 2 if len(shape) > 3 else 0
    size = tiling.entry_tokens * tiling.entries * tiling.split.size
    axis = "block_size" if rows == size else rows
    wanted = f"{axis}, heads" if order == "NHD" else f"heads, {axis}"
    raise InvalidArgumentError(
        f"{each} has shape {shape}, but layout {order!r} with block_size={size} means "
        f"[blocks, {wanted}, ...]; correct them, or name an opaque packing in layout="
    )


def _tensor_layout(
    each: Placed, tiling: Tiling, token: int, head: int, num_heads: int
) -> TensorLayout:
    memory = each.memory
    if token and not head and memory.shape[2:] == (num_heads,):
        head = 2  # one scale for each token and head
    inner = max(token, head) + 1
    width = memory.itemsize
    for size, stride in zip(memory.shape[: inner - 1 : -1], memory.strides[::-1], strict=False):
        if size > 1 and stride != width:
            raise InvalidArgumentError(
                f"{each} has shape {memory.shape} and strides {memory.strides} (bytes), but the "
                f"axes from {inner} on must be contiguous"
            )
        width *= size
    heads, own = memory.shape[head] if head else 1, each.given.heads
    if own and len(own) != heads:
        raise InvalidArgumentError(f"{each} holds {heads} heads, but its heads= is {own}")
    return TensorLayout(
        layer=each.layer,
        index=each.index,
        dtype=memory.dtype,
        heads=heads,
        sharded=bool(head) and heads == num_heads and not own,
        head_shape=memory.shape[inner:],
        width=width,
        # The stride of an axis of length 1 is arbitrary, and must not make layouts differ.
        token_stride=memory.strides[token] if token and memory.shape[token] > 1 else heads * width,
        head_stride=memory.strides[head] if heads > 1 else width,
        tiling=tiling,
        first_head=own.start if own else None,
        optional=each.given.optional,
    )
