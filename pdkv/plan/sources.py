"""Which prompt ranks hold what a decode device needs."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pdkv.cache.layout import Cut, Group, Layout, Split, Tiling
from pdkv.plan import checks
from pdkv.plan.checks import IncompatibleError, name_of
from pdkv.plan.direct import CutPair, RegionPair, pair_regions
from pdkv.plan.rows import piece_tokens, share
from pdkv.settings.staging_area import AreaSize
from pdkv.wire.messages import RankInfo

_Holders = list[tuple[RankInfo, int]]  # each with its number for the tensor


@dataclass(frozen=True)
class Source:
    """All that one prompt rank supplies of the tensors that are tiled alike, there and here."""

    rank: RankInfo
    there: Tiling
    here: Tiling
    cut_pairs: tuple[CutPair, ...]
    region_pairs: tuple[RegionPair, ...]  # empty if it may not be read directly
    block_limit: int  # the smaller staging area's; 0 if it may not be staged
    shares_every_token: bool  # or else a window, or rows of several tokens, may leave some out

    @functools.cached_property
    def group(self) -> Group:
        """On the prompt side."""
        return self.rank.layout.cache_groups[self.there.group]

    @functools.cached_property
    def their_cuts(self) -> tuple[Cut, ...]:
        return tuple(pair.theirs for pair in self.cut_pairs)

    @functools.cached_property
    def my_cuts(self) -> tuple[Cut, ...]:
        return tuple(pair.mine for pair in self.cut_pairs)

    @functools.cached_property
    def row_bytes(self) -> int:
        """The bytes that it supplies of one row, over all its cuts."""
        return sum(pair.row_bytes for pair in self.cut_pairs)

    @functools.cached_property
    def block_bytes(self) -> float:
        """What it supplies of one decode block, on average."""
        return self.here.block_rows * self.row_bytes * share(self.there.split, self.here.split)

    @functools.cached_property
    def entry_bytes(self) -> int:
        """What it supplies of one whole entry here."""
        return self.here.rows * self.row_bytes

    @functools.cached_property
    def widest(self) -> int:
        """The most bytes in one decode block of one cut."""
        return self.here.block_rows * max(pair.row_bytes for pair in self.cut_pairs)

    @functools.cached_property
    def piece(self) -> int:
        return piece_tokens(self.there, self.here)

    @functools.cached_property
    def pages(self) -> tuple[tuple[int, int], ...]:
        """(bytes, how many) of the pages that its calls read for one entry."""
        pages: Counter[int] = Counter()
        for *_, regions, units in self.region_pairs:
            pages[units.nbytes * units.per_page] += len(regions) * len(units.starts)
        return tuple(pages.items())

    @functools.cached_property
    def page_count(self) -> int:
        return sum(count for _, count in self.pages)

    @functools.cached_property
    def merges(self) -> bool:
        """Whether neighbouring entries can be read as one."""
        return not any(any(call.units.gaps) for call in self.region_pairs)

    @functools.cached_property
    def extra_ids(self) -> int:
        """The ids that its calls list for each entry, beyond one for each call."""
        return sum(call.units.per_page * len(call.units.starts) - 1 for call in self.region_pairs)


def find_sources(
    mine: Layout, ranks: Sequence[RankInfo], *, block_limit: int, path: str, salt: int
) -> list[Source]:
    """`salt` spreads readers over replicas, and `path` is "auto", "direct" or "staged"."""
    holders: dict[tuple[str, int], _Holders] = defaultdict(list)
    for rank in ranks:
        checks.check_model(mine, rank.layout)
        for number, tensor in enumerate(rank.layout.tensors):
            holders[tensor.layer, tensor.index].append((rank, number))
    checks.check_nothing_is_left_over(mine, ranks)

    layers = {layer for layer, _ in holders}
    found: dict[int, dict[tuple[Tiling, Tiling], list[CutPair]]] = defaultdict(dict)
    for number, tensor in enumerate(mine.tensors):
        held = holders.get((tensor.layer, tensor.index), [])
        if not held and (not tensor.optional or tensor.layer in layers):
            raise IncompatibleError(f"layers differ: no prompt rank holds {name_of(tensor)}")
        for rank, theirs in held:
            checks.check_tensor(mine, number, rank.layout, theirs)
        for some in _by_tokens(mine, number, held) if held else ():
            for rank, pair in _cut_pairs(mine, number, some, salt):
                tilings = rank.layout.tilings[pair.theirs.tensor], mine.tilings[number]
                found[rank.cluster].setdefault(tilings, []).append(pair)
    if not found:
        raise IncompatibleError("layers differ: no prompt rank holds any of this device's")
    sources = []
    for rank in ranks:
        limit = min(block_limit, AreaSize(rank.staging_bytes, rank.cell_bytes).block_limit)
        for (there, here), pairs in found[rank.cluster].items():
            calls = _calls(mine, rank, tuple(pairs), limit, path)
            theirs_kept, mine_kept = (
                rank.layout.cache_groups[there.group],
                mine.cache_groups[here.group],
            )
            short_tables = max(theirs_kept.row_tokens, mine_kept.row_tokens) > 1
            source = Source(
                rank,
                there,
                here,
                tuple(pairs),
                calls,
                block_limit=0 if path == "direct" else limit,
                shares_every_token=not (theirs_kept.window or here.compressed or short_tables),
            )
            sources.append(source)
    return sources


def one_for_each_rank(sources: Sequence[Source]) -> list[Source]:
    """Where a rank has one that may go either way, that one, since its link must be priced."""
    chosen: dict[int, Source] = {}
    for source in sources:
        if source.rank.cluster not in chosen or source.region_pairs:
            chosen[source.rank.cluster] = source
    return list(chosen.values())


def _by_tokens(mine: Layout, number: int, held: _Holders) -> Iterator[_Holders]:
    """The holders of each share of the tokens, of which this device needs any."""
    by_split: dict[Split, _Holders] = defaultdict(list)
    for rank, at in held:
        by_split[rank.layout.tilings[at].split].append((rank, at))
    _, size, run = next(iter(by_split))
    for split in (Split(rank, size, run) for rank in range(size)):
        if share(split, mine.tilings[number].split):
            if split not in by_split:
                raise IncompatibleError(
                    f"no prompt rank has context_rank {split.rank} of {size} for "
                    f"{name_of(mine.tensors[number])}"
                )
            yield by_split[split]


def _cut_pairs(
    mine: Layout, number: int, held: _Holders, salt: int
) -> list[tuple[RankInfo, CutPair]]:
    tensor, wanted = mine.tensors[number], mine.heads_of(mine.tensors[number])
    if not wanted or not all(checks.cuts_by_head(tensor, r.layout.tensors[at]) for r, at in held):
        # With no axis to cut, only a rank with the same heads can have the same bytes. If the
        # tensor is split in a way of its own, as a draft's or a state may be, only the same rank.
        follows = tensor.heads == 1 and mine.tilings[number].row_tokens
        twins = [
            (rank, at)
            for rank, at in held
            if rank.layout.heads == mine.heads and (follows or _twin(mine, rank.layout))
        ]
        if not twins:
            raise IncompatibleError(
                f"shards differ: {name_of(tensor)} cannot be cut by head, and no prompt rank is "
                f"sharded as this one is (rank {mine.rank} of {mine.world_size}, {mine.heads})"
            )
        rank, at = _replica(mine, twins, salt)
        cuts = Cut(at, 0, tensor.heads), Cut(number, 0, tensor.heads)
        return [(rank, CutPair(*cuts, tensor.heads * tensor.width))]

    def heads(rank: RankInfo, at: int) -> range:
        return rank.layout.heads_of(rank.layout.tensors[at]) or range(0)

    cut_pairs, head = [], wanted.start
    while head < wanted.stop:
        replicas = [holder for holder in held if head in heads(*holder)]
        if not replicas:
            raise IncompatibleError(
                f"kv_heads differ: no prompt rank holds head {head} of {name_of(tensor)}"
            )
        rank, at = _replica(mine, replicas, salt)
        count = min(heads(rank, at).stop, wanted.stop) - head
        theirs = Cut(at, head - heads(rank, at).start, count)
        ours = Cut(number, head - wanted.start, count)
        cut_pairs.append((rank, CutPair(theirs, ours, count * tensor.width)))
        head += count
    return cut_pairs


def _twin(mine: Layout, theirs: Layout) -> bool:
    return (theirs.rank, theirs.world_size) == (mine.rank, mine.world_size)


def _replica(mine: Layout, replicas: _Holders, salt: int) -> tuple[RankInfo, int]:
    """Each rank of a decode engine has its own band of the replicas, and `salt` picks within it."""
    for replica in replicas:
        if _twin(mine, replica[0].layout):
            return replica
    band = max(1, len(replicas) // mine.world_size)
    return replicas[(mine.rank * band + salt % band) % len(replicas)]


def _calls(
    mine: Layout, rank: RankInfo, cut_pairs: tuple[CutPair, ...], block_limit: int, path: str
) -> tuple[RegionPair, ...]:
    """Those that read it directly, if it may be. There must be one way or the other."""
    cell = rank.cell_bytes
    if block_limit and (cell.bit_count() != 1 or rank.staging_bytes % cell):
        raise IncompatibleError(f"its staging area is not made of cells of {cell} bytes")
    try:
        calls = pair_regions(mine, rank.layout, cut_pairs)
    except IncompatibleError as why:
        if path == "direct":
            raise IncompatibleError(f"{why}; that needs staging, but path is 'direct'") from None
        if not block_limit:
            raise IncompatibleError(f"{why}; that needs staging_bytes on both sides") from None
        calls = ()
    if path == "staged" and not block_limit:
        raise IncompatibleError("path is 'staged', which needs staging_bytes on both sides")
    return () if path == "staged" else calls
