"""Finds which prompt ranks hold what a decode device needs.

The two engines may be sharded differently: by layer, by token and by head, and several ranks may
hold the same data. So each of our tensors is looked for in four steps:

1. Find the ranks that hold a tensor of the same name.
2. If those split the tokens among them, keep each share of which we need any token.
3. Within a share, cover our heads with cuts of the ranks' heads.
4. Where several ranks hold the same heads, choose one, so that readers spread over all of them.

The cuts are then collected into sources. A source is all the cuts of one rank that are tiled alike,
so that one list of rows serves them all. This is done once for each peer, and not for each pull.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pdkv.cache.layout import Cut, Group, Layout, Split, TensorLayout, Tiling
from pdkv.plan import checks
from pdkv.plan.checks import IncompatibleError, name_of
from pdkv.plan.cost import PageCounts
from pdkv.plan.direct import CutPair, RegionPair, pair_regions
from pdkv.plan.rows import piece_tokens, share
from pdkv.settings.staging_area import AreaSize
from pdkv.wire.messages import RankInfo

Unsupplied = list[tuple[Tiling, tuple[Cut, ...]]]  # whole tensors of ours, by their tiling


@dataclass(frozen=True)
class Source:
    """What one prompt rank supplies of the tensors that are tiled as `there` and `here` say."""

    rank: RankInfo
    there: Tiling
    here: Tiling
    cut_pairs: tuple[CutPair, ...]
    region_pairs: tuple[RegionPair, ...]  # empty if it may not be read directly
    block_limit: int  # of the smaller of the two staging areas; 0 if it may not be staged
    shares_every_token: bool  # False if a window, or rows of several tokens, may leave some out

    @cached_property
    def group(self) -> Group:
        """The group of these tensors on the prompt side."""
        return self.rank.layout.cache_groups[self.there.group]

    @cached_property
    def their_cuts(self) -> tuple[Cut, ...]:
        return tuple(pair.theirs for pair in self.cut_pairs)

    @cached_property
    def my_cuts(self) -> tuple[Cut, ...]:
        return tuple(pair.mine for pair in self.cut_pairs)

    @cached_property
    def row_bytes(self) -> int:
        """The bytes in one row, over all the cuts."""
        return sum(pair.row_bytes for pair in self.cut_pairs)

    @cached_property
    def entry_bytes(self) -> int:
        """The bytes in one of our entries, over all the cuts."""
        return self.here.rows * self.row_bytes

    @cached_property
    def block_bytes(self) -> float:
        """The bytes that it supplies of one of our blocks, on average."""
        return self.here.block_rows * self.row_bytes * share(self.there.split, self.here.split)

    @cached_property
    def widest_row(self) -> int:
        """The most bytes that any one cut has in one row."""
        return max(pair.row_bytes for pair in self.cut_pairs)

    @cached_property
    def widest(self) -> int:
        """The most bytes that any one cut has in one of our blocks."""
        return self.here.block_rows * self.widest_row

    @cached_property
    def piece(self) -> int:
        """The tokens in a piece, if the two sides split the tokens differently; otherwise 0."""
        return piece_tokens(self.there, self.here)

    @cached_property
    def pages(self) -> PageCounts:
        """The pages that a direct read copies for one entry."""
        pages: Counter[int] = Counter()
        for pair in self.region_pairs:
            units = pair.units
            pages[units.nbytes * units.per_page] += len(pair.dst_regions) * len(units.starts)
        return tuple(pages.items())

    @cached_property
    def page_count(self) -> int:
        return sum(count for _, count in self.pages)

    @cached_property
    def merges(self) -> bool:
        """Whether the library can read neighbouring entries as one: no gaps lie between pages."""
        return all(pair.units.gaps == (0, 0) for pair in self.region_pairs)

    @cached_property
    def extra_ids(self) -> int:
        """The unit ids that a direct read lists for each entry, beyond one in each call."""
        return sum(pair.units.per_page * len(pair.units.starts) - 1 for pair in self.region_pairs)


class _Holder(NamedTuple):
    """A prompt rank that holds some tensor, and the tensor's number in that rank's layout."""

    rank: RankInfo
    number: int

    @property
    def tensor(self) -> TensorLayout:
        return self.rank.layout.tensors[self.number]

    @property
    def heads(self) -> range:
        return self.rank.layout.heads_of(self.tensor) or range(0)


def find_sources(
    mine: Layout, ranks: Sequence[RankInfo], *, block_limit: int, path: str, salt: int
) -> list[Source]:
    """The sources that together fill our cache. IncompatibleError says why there are none.

    `block_limit` is that of our staging area, and `path` is the setting of that name. Readers with
    a different `salt` choose different replicas.
    """
    holders_of: dict[tuple[str, int], list[_Holder]] = defaultdict(list)
    for rank in ranks:
        checks.check_model(mine, rank.layout)
        for number, tensor in enumerate(rank.layout.tensors):
            holders_of[tensor.layer, tensor.index].append(_Holder(rank, number))
    checks.check_nothing_is_left_over(mine, ranks)

    their_layers = {layer for layer, _ in holders_of}
    # By the rank's cluster, and then by the tilings there and here.
    found: dict[int, dict[tuple[Tiling, Tiling], list[CutPair]]] = defaultdict(dict)
    for number, tensor in enumerate(mine.tensors):
        holders = holders_of.get((tensor.layer, tensor.index))
        if not holders:
            if tensor.optional and tensor.layer not in their_layers:
                continue
            raise IncompatibleError(f"layers differ: no prompt rank holds {name_of(tensor)}")
        for holder in holders:
            checks.check_tensor(mine, number, holder.rank.layout, holder.number)
        for of_one_share in _by_share_of_tokens(tensor, holders):
            for holder, pair in _cover_heads(mine, number, of_one_share, salt):
                tilings = (holder.tensor.tiling, tensor.tiling)
                found[holder.rank.cluster].setdefault(tilings, []).append(pair)
    if not found:
        raise IncompatibleError("layers differ: no prompt rank holds any of this device's")
    return [
        _source(mine, rank, tuple(cut_pairs), block_limit, path)
        for rank in ranks
        for cut_pairs in found[rank.cluster].values()
    ]


def one_for_each_rank(sources: Sequence[Source]) -> list[Source]:
    """One source of each rank, for making its link.

    A source that can be read directly is preferred. Only such a source has a choice of way, and
    for that choice the link must be timed.
    """
    chosen: dict[int, Source] = {}
    for source in sources:
        if source.rank.cluster not in chosen or source.region_pairs:
            chosen[source.rank.cluster] = source
    return list(chosen.values())


def find_unsupplied(
    layout: Layout, sources: Iterable[Source], groups: tuple[int, ...]
) -> Unsupplied:
    """The tensors of some groups that no source has. They are optional, and will be zeroed."""
    supplied = {cut.tensor for source in sources for cut in source.my_cuts}
    found = []
    for tiling, cuts in layout.whole_tensors.items():
        lacking = tuple(cut for cut in cuts if cut.tensor not in supplied)
        if lacking and tiling.group in groups:
            found.append((tiling, lacking))
    return found


def _by_share_of_tokens(tensor: TensorLayout, holders: list[_Holder]) -> Iterator[list[_Holder]]:
    """For each share of the tokens that overlaps our own, the ranks that hold that share."""
    by_split: dict[Split, list[_Holder]] = defaultdict(list)
    for holder in holders:
        by_split[holder.tensor.tiling.split].append(holder)
    first = holders[0].tensor.tiling.split
    for context_rank in range(first.size):
        split = Split(context_rank, first.size, first.run)
        if not share(split, tensor.tiling.split):
            continue
        if split not in by_split:
            raise IncompatibleError(
                f"no prompt rank has context_rank {context_rank} of {split.size} for "
                f"{name_of(tensor)}"
            )
        yield by_split[split]


def _cover_heads(
    mine: Layout, number: int, holders: list[_Holder], salt: int
) -> Iterator[tuple[_Holder, CutPair]]:
    """Cuts of the holders' tensors that together have every head of our tensor `number`."""
    tensor = mine.tensors[number]
    wanted = mine.heads_of(tensor)
    if not wanted or not all(checks.cuts_by_head(tensor, each.tensor) for each in holders):
        holder = _choose_replica(mine, _holders_of_same_bytes(mine, tensor, holders), salt)
        yield holder, _cut_pair(tensor, Cut(number, 0, tensor.heads), holder, their_head=0)
        return
    head = wanted.start
    while head < wanted.stop:
        replicas = [holder for holder in holders if head in holder.heads]
        if not replicas:
            raise IncompatibleError(
                f"kv_heads differ: no prompt rank holds head {head} of {name_of(tensor)}"
            )
        holder = _choose_replica(mine, replicas, salt)
        count = min(holder.heads.stop, wanted.stop) - head
        ours = Cut(number, head - wanted.start, count)
        yield holder, _cut_pair(tensor, ours, holder, their_head=head - holder.heads.start)
        head += count


def _cut_pair(tensor: TensorLayout, ours: Cut, holder: _Holder, *, their_head: int) -> CutPair:
    theirs = Cut(holder.number, their_head, ours.heads, checks.is_quantised(tensor, holder.tensor))
    checks.check_quantising(tensor, ours, holder.tensor, theirs)
    return CutPair(theirs, ours, tensor.row_bytes(ours))


def _holders_of_same_bytes(
    mine: Layout, tensor: TensorLayout, holders: list[_Holder]
) -> list[_Holder]:
    """For a tensor that cannot be cut by head, the ranks whose copy of it must equal ours.

    They must have our shard's heads. A state, or a tensor with several heads of its own as in a
    draft model, may also be split over the ranks in a way that we cannot see. Then only the rank
    that has our place in its engine will do.
    """
    found = [holder for holder in holders if holder.rank.layout.heads == mine.heads]
    is_state = not tensor.tiling.row_tokens
    if is_state or tensor.heads != 1:
        found = [holder for holder in found if _has_same_place(mine, holder.rank.layout)]
    if not found:
        raise IncompatibleError(
            f"shards differ: {name_of(tensor)} cannot be cut by head, and no prompt rank is "
            f"sharded as this one is (rank {mine.rank} of {mine.world_size}, {mine.heads})"
        )
    return found


def _has_same_place(mine: Layout, theirs: Layout) -> bool:
    return theirs.rank == mine.rank and theirs.world_size == mine.world_size


def _choose_replica(mine: Layout, replicas: list[_Holder], salt: int) -> _Holder:
    """The replica that has our place in its engine, if any does.

    Otherwise the replicas are divided into a band for each rank of our engine, and `salt` chooses
    within our band.
    """
    for replica in replicas:
        if _has_same_place(mine, replica.rank.layout):
            return replica
    band = max(1, len(replicas) // mine.world_size)
    return replicas[(mine.rank * band + salt % band) % len(replicas)]


def _source(
    mine: Layout, rank: RankInfo, cut_pairs: tuple[CutPair, ...], my_limit: int, path: str
) -> Source:
    """The source of some cuts, which must be readable in at least one way that `path` allows."""
    cell = rank.cell_bytes
    block_limit = min(my_limit, AreaSize(rank.staging_bytes, cell).block_limit)
    if block_limit and (cell.bit_count() != 1 or rank.staging_bytes % cell):
        raise IncompatibleError(f"its staging area is not made of cells of {cell} bytes")
    try:
        region_pairs = pair_regions(mine, rank.layout, cut_pairs)
    except IncompatibleError as why:
        if path == "direct":
            raise IncompatibleError(f"{why}; that needs staging, but path is 'direct'") from None
        if not block_limit:
            raise IncompatibleError(f"{why}; that needs staging_bytes on both sides") from None
        region_pairs = ()
    if path == "staged" and not block_limit:
        raise IncompatibleError("path is 'staged', which needs staging_bytes on both sides")

    there = rank.layout.tilings[cut_pairs[0].theirs.tensor]
    here = mine.tilings[cut_pairs[0].mine.tensor]
    if "NZ" in (there.order, here.order) or any(pair.theirs.quantised for pair in cut_pairs):
        # A device converts neighbouring cuts together, if they are alike.
        cut_pairs = tuple(
            sorted(cut_pairs, key=lambda pair: (pair.theirs.quantised, pair.row_bytes))
        )
    their_group = rank.layout.cache_groups[there.group]
    my_group = mine.cache_groups[here.group]
    # Where a row stands for several tokens, a table may end before an incomplete last row.
    tables_may_be_short = their_group.row_tokens > 1 or my_group.row_tokens > 1
    return Source(
        rank=rank,
        there=there,
        here=here,
        cut_pairs=cut_pairs,
        region_pairs=() if path == "staged" else region_pairs,
        block_limit=0 if path == "direct" else block_limit,
        shares_every_token=not (their_group.window or here.compressed or tables_may_be_short),
    )
