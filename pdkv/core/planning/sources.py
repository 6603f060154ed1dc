"""Which prompt ranks hold what a decode device needs, and whether it can be read in place."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pdkv.cache.layout import Cut, Layout, TensorLayout, Units
from pdkv.control.messages import PAGES, RankInfo


class IncompatibleError(Exception):
    """The message names the field."""


class Call(NamedTuple):
    """One `pull_blocks`: these regions of a group there, into those regions of a group here."""

    src_group: int
    src_pages: range
    dst_group: int
    dst_pages: range
    units: Units


class CutPair(NamedTuple):
    """The same heads of the same tensor, as each side counts them."""

    theirs: Cut
    mine: Cut
    row_bytes: int


@dataclass(frozen=True)
class Source:
    """All that one prompt rank supplies."""

    rank: RankInfo
    cut_pairs: tuple[CutPair, ...]
    block_bytes: int  # for each decode block
    calls: tuple[Call, ...]  # empty if it may not be read directly
    pages: tuple[tuple[int, int], ...]  # (bytes, how many) of the pages in those calls
    slot_bytes: int  # 0 if it may not be staged

    @functools.cached_property
    def widest(self) -> int:
        """The most bytes in one row of one cut."""
        return max(pair.row_bytes for pair in self.cut_pairs)

    @functools.cached_property
    def columns(self) -> tuple[tuple[Cut, ...], tuple[Cut, ...], list[int]]:
        """Their cuts, our cuts, and the bytes in one row of all the cuts before each."""
        theirs, mine, sizes = zip(*self.cut_pairs, strict=True)
        return theirs, mine, [0, *itertools.accumulate(sizes)]

    @functools.cached_property
    def extra_ids(self) -> int:
        """The ids that those calls list for each block, beyond one for each call."""
        return sum(call.units.per_page * len(call.units.starts) - 1 for call in self.calls)


def find_sources(
    mine: Layout, ranks: Sequence[RankInfo], *, slot_bytes: int, path: str, salt: int
) -> list[Source]:
    """`salt` spreads readers over replicas, and `path` is "auto", "direct" or "staged"."""
    holders: dict[tuple[str, int], list[tuple[RankInfo, int]]] = defaultdict(list)
    for rank in ranks:
        _check_cache(mine, rank.layout)
        for number, tensor in enumerate(rank.layout.tensors):
            holders[tensor.layer, tensor.index].append((rank, number))
    _check_nothing_is_left_over(mine, ranks)

    cut_pairs: dict[int, list[CutPair]] = defaultdict(list)
    for number, tensor in enumerate(mine.tensors):
        held = holders.get((tensor.layer, tensor.index))
        if not held:
            raise IncompatibleError(f"layers differ: no prompt rank holds {_name(tensor)}")
        for rank, theirs in held:
            _check_tensor(tensor, rank.layout.tensors[theirs])
        for rank, pair in _cut_pairs(mine, number, held, salt):
            cut_pairs[rank.cluster].append(pair)
    return [
        _source(mine, rank, tuple(cut_pairs[rank.cluster]), min(slot_bytes, rank.slot_bytes), path)
        for rank in ranks
        if rank.cluster in cut_pairs
    ]


def _name(tensor: TensorLayout) -> str:
    return f"tensor {tensor.index} of layer {tensor.layer!r}"


def _same(field: str, theirs: object, mine: object, where: str = "") -> None:
    if theirs != mine:
        raise IncompatibleError(
            f"{field} differs{where}: {theirs!r} on the prompt side, {mine!r} on the decode side"
        )


def _check_cache(mine: Layout, theirs: Layout) -> None:
    if mine.model is not None and theirs.model is not None:
        _same("model", theirs.model, mine.model)
    if mine.opaque or theirs.opaque:
        _same("layout", theirs.order, mine.order)
        where = f", and the packing {mine.order!r} cannot be cut by token"
        _same("block_size", theirs.block_size, mine.block_size, where)


def _check_tensor(mine: TensorLayout, theirs: TensorLayout) -> None:
    where = f" in {_name(mine)}"
    _same("dtype", theirs.dtype, mine.dtype, where)
    _same("head_dim", theirs.head_shape, mine.head_shape, where)
    _same("the size of a head", theirs.width, mine.width, where)
    if not (mine.sharded and theirs.sharded):
        _same("kv_heads", theirs.heads, mine.heads, where)


def _check_nothing_is_left_over(mine: Layout, ranks: Sequence[RankInfo]) -> None:
    """A device that says that it holds the whole model must hold all that the other side has."""
    if mine.all_heads:
        _same("kv_heads", max(rank.layout.heads.stop for rank in ranks), mine.num_heads)
    needed = {(tensor.layer, tensor.index) for tensor in mine.tensors}
    layers = {tensor.layer for tensor in mine.tensors}
    for rank in ranks:
        for tensor in rank.layout.tensors:
            if (tensor.layer, tensor.index) not in needed and (
                mine.all_layers or tensor.layer in layers
            ):
                raise IncompatibleError(f"layers differ: the decode side lacks {_name(tensor)}")


def _cut_pairs(
    mine: Layout, number: int, held: list[tuple[RankInfo, int]], salt: int
) -> list[tuple[RankInfo, CutPair]]:
    tensor = mine.tensors[number]
    whole = not tensor.sharded or not all(rank.layout.tensors[at].sharded for rank, at in held)
    if whole:
        # With no axis to cut, only a rank with the same heads can have the same bytes. If the
        # tensor has heads of its own, as a draft model's may, only the same rank can.
        twins = [
            (rank, at)
            for rank, at in held
            if rank.layout.heads == mine.heads and (tensor.heads == 1 or _twin(mine, rank.layout))
        ]
        if not twins:
            raise IncompatibleError(
                f"shards differ: {_name(tensor)} cannot be cut by head, and no prompt rank is "
                f"sharded as this one is (rank {mine.rank} of {mine.world_size}, {mine.heads})"
            )
        rank, at = _replica(mine, twins, salt)
        cuts = Cut(at, 0, tensor.heads), Cut(number, 0, tensor.heads)
        return [(rank, CutPair(*cuts, tensor.heads * tensor.width))]

    cut_pairs = []
    head = mine.first_head
    while head < mine.heads.stop:
        replicas = [(rank, at) for rank, at in held if head in rank.layout.heads]
        if not replicas:
            raise IncompatibleError(
                f"kv_heads differ: no prompt rank holds head {head} of {_name(tensor)}"
            )
        rank, at = _replica(mine, replicas, salt)
        count = min(rank.layout.heads.stop, mine.heads.stop) - head
        theirs = Cut(at, head - rank.layout.first_head, count)
        ours = Cut(number, head - mine.first_head, count)
        cut_pairs.append((rank, CutPair(theirs, ours, count * tensor.width)))
        head += count
    return cut_pairs


def _twin(mine: Layout, theirs: Layout) -> bool:
    return (theirs.rank, theirs.world_size) == (mine.rank, mine.world_size)


def _replica(mine: Layout, replicas: list[tuple[RankInfo, int]], salt: int) -> tuple[RankInfo, int]:
    """Each rank of a decode engine has its own band of the replicas, and `salt` picks within it."""
    for replica in replicas:
        if _twin(mine, replica[0].layout):
            return replica
    band = max(1, len(replicas) // mine.world_size)
    return replicas[(mine.rank * band + salt % band) % len(replicas)]


def _source(
    mine: Layout, rank: RankInfo, cut_pairs: tuple[CutPair, ...], slot_bytes: int, path: str
) -> Source:
    page = rank.page_bytes
    if (
        PAGES in rank.features
        and slot_bytes
        and (page.bit_count() != 1 or rank.staging_bytes % page)
    ):
        raise IncompatibleError(f"its staging area is not made of pages of {page} bytes")
    try:
        calls = _direct_calls(mine, rank.layout, cut_pairs)
    except IncompatibleError as why:
        if path == "direct":
            raise IncompatibleError(f"{why}; that needs staging, but path is 'direct'") from None
        if not slot_bytes:
            raise IncompatibleError(f"{why}; that needs staging_bytes on both sides") from None
        calls = ()
    if path == "staged":
        if not slot_bytes:
            raise IncompatibleError("path is 'staged', which needs staging_bytes on both sides")
        calls = ()
    pages: Counter[int] = Counter()
    for call in calls:
        units = call.units
        pages[units.nbytes * units.per_page] += len(call.dst_pages) * len(units.starts)
    block_bytes = mine.rows * sum(pair.row_bytes for pair in cut_pairs)
    slot_bytes = 0 if path == "direct" else slot_bytes
    return Source(rank, cut_pairs, block_bytes, calls, tuple(pages.items()), slot_bytes)


def _direct_calls(mine: Layout, theirs: Layout, cut_pairs: tuple[CutPair, ...]) -> tuple[Call, ...]:
    """The library compares nothing, so each page is shown to be the same, byte for byte."""
    for side, layout in (("prompt", theirs), ("decode", mine)):
        if not layout.registered:
            raise IncompatibleError(f"the {side} cache is not registered: {layout.unregistrable}")
    _same("block_size", theirs.block_size, mine.block_size)
    twins = {}
    for pair in cut_pairs:
        ours, other = mine.tensors[pair.mine.tensor], theirs.tensors[pair.theirs.tensor]
        where = f" in {_name(ours)}"
        _same("kv_heads", other.heads, ours.heads, where)
        _same("the range of heads", pair.theirs[1:], (0, ours.heads), where)
        strides = [(each.token_stride, each.head_stride) for each in (other, ours)]
        _same("layout (token and head strides)", strides[0], strides[1], where)
        twins[pair.mine.tensor] = pair.theirs.tensor

    their_planes = {(plane.page_bytes, plane.tensors): plane for plane in theirs.registered}
    starts = defaultdict(list)
    for dst in mine.registered:
        if not any(tensor in twins for tensor, _ in dst.tensors):
            continue
        wanted = tuple((twins.get(tensor, -1), offset) for tensor, offset in dst.tensors)
        if (src := their_planes.get((dst.page_bytes, wanted))) is None:
            where = _name(mine.tensors[dst.tensors[0][0]])
            raise IncompatibleError(f"the two sides pack {where} into different pages")
        # If the unit did not divide the source's region, the library would cut the last run short.
        unit = math.gcd(dst.page_bytes, src.start, dst.start, src.region_bytes, dst.region_bytes)
        ends = src.group, src.region, dst.group, dst.region
        starts[ends, unit, dst.page_bytes // unit].append((src.start // unit, dst.start // unit))
    return _merged(
        (ends, Units(unit, count, tuple(each))) for (ends, unit, count), each in starts.items()
    )


def _merged(reads: Iterable[tuple[tuple[int, int, int, int], Units]]) -> tuple[Call, ...]:
    """One call serves regions that follow each other on both sides, and are read alike."""
    calls: dict[tuple[int, int, int, int, Units], Call] = {}  # by the read that would extend it
    for (src_group, src, dst_group, dst), units in reads:
        before = calls.pop((src_group, src, dst_group, dst, units), None)
        first = (before.src_pages.start, before.dst_pages.start) if before else (src, dst)
        calls[src_group, src + 1, dst_group, dst + 1, units] = Call(
            src_group, range(first[0], src + 1), dst_group, range(first[1], dst + 1), units
        )
    return tuple(calls.values())
