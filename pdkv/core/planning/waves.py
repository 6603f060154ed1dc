"""Cuts a pull into waves, and each wave into reads: direct or staged, by the cost model."""

import bisect
import math
import operator
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from pdkv.cache.layout import Layout, Selection, Tables
from pdkv.core import limits
from pdkv.core.planning.cost import PER_ID, CopyCost, LinkModel, loss
from pdkv.core.planning.pages import PARTS, AreaSize
from pdkv.core.planning.rows import blank_rows, common_rows, rows_of
from pdkv.core.planning.sources import Source
from pdkv.core.planning.steps import Steps


class DirectRead(Struct):
    source: Source
    pairs: list[tuple[int, int]]
    nbytes: int
    reads: int


class Range(Struct):
    """Some tensors of a staged read: gathered there, read in one piece, and scattered here."""

    theirs: Selection
    mine: Selection
    nbytes: int


class StagedRead(Struct):
    """It is cut into ranges by tensor, since a copy may cost a call for each tensor in it."""

    source: Source
    theirs: Selection
    mine: Selection
    range_bytes: int  # at most

    def range_from(self, at: int, nbytes: int) -> Range:
        """The tensors from number `at` on that fit in `nbytes`, and at least one."""
        theirs, mine, before = self.source.columns
        rows = self.mine.count
        stop = max(at + 1, bisect.bisect_right(before, before[at] + nbytes // rows) - 1)
        return Range(
            replace(self.theirs, cuts=theirs[at:stop]),
            replace(self.mine, cuts=mine[at:stop]),
            (before[stop] - before[at]) * rows,
        )


class Wave(Struct):
    """The steps from `start` to `stop`, with a read for each source that has any of them."""

    start: int
    stop: int
    reads: list[DirectRead | StagedRead]


class StagingTooSmallError(Exception):
    pass


class Planner(Struct):
    """`src` is the prompt side's tables, and `dst` ours. `models` has each rank's, by cluster."""

    layout: Layout
    area: AreaSize
    copy_cost: CopyCost
    sources: Sequence[Source]
    models: Mapping[int, LinkModel]
    src: Tables
    dst: Tables
    steps: Steps

    def wave(self, start: int, stop: int) -> Wave:
        """The next wave: the steps from `start`, up to `stop` at most."""
        steps, leg = self.steps, self.steps.leg(start)
        stop = min(stop, leg.stop)
        sources = [source for source in self.sources if source.here.group in leg.groups]
        loads = self._step_bytes(sources, leg.tokens)
        ranges = []  # the bytes in each source's ranges, or 0 to read it directly
        for source in sources:
            here, cluster = source.here, source.rank.cluster
            model, load = self.models[cluster], loads[cluster]
            ids = here.entries * (here.entry_tokens // source.piece if source.piece else 1)
            stop = min(stop, steps.after(here.group, start, max(1, limits.BLOCKS_PER_CALL // ids)))
            direct = start + model.direct.blocks(stop - start, load, stop - start >= steps.total)
            if source.calls and not self._staging_pays(source, model, start, direct):
                ranges.append(0)
                stop = direct
                continue
            if (widest := source.widest) > source.block_limit:
                raise StagingTooSmallError(
                    f"one block of one tensor is {widest} bytes, but an eighth of the smaller "
                    f"staging area is {source.block_limit}; raise staging_bytes on both sides"
                )
            ranges.append(self._range_bytes(source, model))
            # With at least two tensors to a range, no range is much smaller than it may be.
            most = max(1, ranges[-1] // (widest * min(2, len(source.cut_pairs))))
            paced = start + model.staged.blocks(stop - start, load)
            stop = min(paced, steps.after(here.group, start, most))
        reads: list[DirectRead | StagedRead] = []
        for source, nbytes in zip(sources, ranges, strict=True):
            theirs, mine = self.rows(source, start, stop)
            if mine.count > 0:
                way = StagedRead(source, theirs, mine, nbytes) if nbytes else None
                reads.append(way or _direct(source, theirs, mine))
        return Wave(start, stop, reads)

    def large(self, start: int, stop: int) -> bool:
        """Whether some steps are more than the first link moves in a moment."""
        first, block = self.sources[0].rank.cluster, self.steps.block
        return stop - start > 1 and self.models[first].small_bytes < sum(
            source.block_bytes * (block(source.here.group, stop) - block(source.here.group, start))
            for source in self.sources
            if source.rank.cluster == first
        )

    def _step_bytes(self, sources: Sequence[Source], tokens: int) -> dict[int, int]:
        """What each rank supplies of one step of so many tokens."""
        loads, groups = dict.fromkeys(self.models, 0), self.layout.cache_groups
        for source in sources:
            size = groups[source.here.group].block_size or tokens
            loads[source.rank.cluster] += max(1, int(source.block_bytes * tokens / size))
        return loads

    def rows(self, source: Source, start: int, stop: int) -> Sequence[Selection]:
        """What the source supplies of some steps: the same rows, there and here."""
        there, here, (theirs, mine, _) = source.there, source.here, source.columns
        shared, token = self._shared(source), self.steps.token
        first = max(token(here.group, start), shared.start)
        tokens = range(first, max(first, min(token(here.group, stop), shared.stop)))
        sides = (there, theirs, self.src[there.group]), (here, mine, self.dst[here.group])
        if source.piece:
            return common_rows(sides, tokens, source.piece)
        return rows_of(*sides[0], tokens), rows_of(*sides[1], tokens)

    def _shared(self, source: Source) -> range:
        """The tokens that the prompt side keeps, and that both sides' tables reach."""
        theirs, mine, end = (
            source.group,
            self.steps.groups[source.here.group],
            self.steps.num_tokens,
        )
        start = theirs.window and theirs.blocks_for(end).start * theirs.block_size
        return range(start, end - end % math.lcm(theirs.row_tokens, mine.row_tokens))

    def blanks(self, stop: int) -> Iterator[Selection]:
        """The rows in the blocks of the steps before `stop` to which no source gives a meaning.

        Those past the last token are left alone in a cache of one group, where they are only stale.
        Beside other groups they may be of another dtype, and so read as NaN.
        """
        layout, steps = self.layout, self.steps
        if layout.simple and self.sources[0].rank.layout.simple:
            return
        meant = {}  # for each tensor, the tokens whose rows are left as they are
        for source in self.sources:
            shared, groups = self._shared(source), source.rank.layout.cache_groups
            mixed = source.group.block_size and max(len(groups), len(layout.cache_groups)) > 1
            for pair in source.cut_pairs:
                meant[pair.mine.tensor] = shared.start, shared.stop if mixed else sys.maxsize
        for tiling, cuts in layout.whole_tensors.items():
            number, size = tiling.group, layout.cache_groups[tiling.group].block_size
            start, end = steps.token(number, steps.first), steps.kept(number, stop) * (size or 1)
            alike = defaultdict(list)
            for cut in cuts:
                alike[meant.get(cut.tensor, (end, end))].append(cut)
            for (front, back), some in alike.items():
                gaps = range(start, min(front, end)), range(max(start, min(back, end)), end)
                for tokens in filter(None, gaps):
                    yield from blank_rows(tiling, tuple(some), self.dst[number], tokens)

    def _range_bytes(self, source: Source, model: LinkModel) -> int:
        """An engine's ranks share our area as one, so that a frozen engine cannot hold it all."""
        rank = source.rank
        theirs = AreaSize(rank.staging_bytes, rank.page_bytes).part_bytes
        there = min(theirs, model.share // PARTS)
        return max(1, min(there, self.area.part_bytes // len(self.models)))

    def _staging_pays(self, source: Source, model: LinkModel, start: int, stop: int) -> bool:
        if not model.curve or source.widest > source.block_limit:
            return False
        here, block, tensors = source.here, self.steps.block, len(source.cut_pairs)
        blocks = (block(here.group, stop) - block(here.group, start)) * here.entries
        nbytes = blocks * here.rows * source.columns[2][-1]

        def lost(runs: dict[int, int]) -> float:
            return blocks * source.extra_ids * PER_ID + sum(
                times * count * loss(model.curve, length * size)
                for length, times in runs.items()
                for size, count in source.pages
            )

        if lost({1: blocks}) <= self.copy_cost.staging(nbytes, blocks, tensors):
            return False
        ranges = -(-nbytes // self._range_bytes(source, model))
        price = self.copy_cost.staging(nbytes, blocks, tensors, ranges)
        price += ranges * loss(model.curve, nbytes // ranges)
        if not source.merges:
            return lost({1: blocks}) > price
        # Blocks that lie at unlike distances cannot be in one run, which is quick to see.
        theirs, mine = self.rows(source, start, stop)
        runs = len(set(map(operator.sub, theirs.blocks, mine.blocks)))
        if runs and lost({blocks // runs: runs}) > 2 * price:
            return True
        return lost(Counter(_runs(_pairs(theirs, mine)))) > price


def _pairs(theirs: Selection, mine: Selection) -> list[tuple[int, int]]:
    # The library merges neighbours, but only in the order given.
    return sorted(zip(theirs.blocks, mine.blocks, strict=True))


def _direct(source: Source, theirs: Selection, mine: Selection) -> DirectRead:
    pairs = _pairs(theirs, mine)
    runs = len(_runs(pairs) if source.merges else pairs)
    nbytes = len(pairs) * source.here.rows * source.columns[2][-1]
    return DirectRead(source, pairs, nbytes, runs * sum(count for _, count in source.pages))


def _runs(pairs: list[tuple[int, int]]) -> list[int]:
    """The lengths of the runs in which source and destination both step by one."""
    runs: list[int] = []
    next_src = next_dst = -1
    for src, dst in pairs:
        if src == next_src and dst == next_dst:
            runs[-1] += 1
        else:
            runs.append(1)
        next_src, next_dst = src + 1, dst + 1
    return runs
