"""Cuts a pull into waves, and each wave into reads: direct or staged, by the cost model."""

import bisect
import operator
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from pdkv.cache.layout import Layout, Selection
from pdkv.control.messages import PAGES
from pdkv.core import limits
from pdkv.core.planning.cost import PER_ID, CopyCost, LinkModel, loss
from pdkv.core.planning.pages import PARTS, AreaSize
from pdkv.core.planning.sources import Source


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
    src: list[int]
    first: int  # the first row, in the first of `src`
    dst: list[int]
    rows: int
    range_bytes: int  # at most

    def range_from(self, at: int, nbytes: int) -> Range:
        """The tensors from number `at` on that fit in `nbytes`, and at least one."""
        theirs, mine, before = self.source.columns
        stop = max(at + 1, bisect.bisect_right(before, before[at] + nbytes // self.rows) - 1)
        return Range(
            Selection(theirs[at:stop], self.src, self.first, self.rows),
            Selection(mine[at:stop], self.dst, 0, self.rows),
            (before[stop] - before[at]) * self.rows,
        )


class Wave(Struct):
    """Decode blocks from `start` to `stop`, with a read for each source."""

    start: int
    stop: int
    reads: list[DirectRead | StagedRead]


class SlotTooSmallError(Exception):
    pass


class Planner(Struct):
    """`src` is the prompt's blocks, and `dst[i]` receives the i-th decode block of its tokens."""

    layout: Layout
    area: AreaSize
    copy_cost: CopyCost
    sources: Sequence[Source]
    models: Sequence[LinkModel]
    src: list[int]
    dst: list[int]
    num_tokens: int

    def wave(self, start: int, stop: int) -> Wave:
        """The next wave: decode blocks from `start`, up to `stop` at most."""
        stop = min(stop, start + limits.BLOCKS_PER_CALL)
        ranges = []  # the bytes in each source's ranges, or 0 to read it directly
        for source, model in zip(self.sources, self.models, strict=True):
            whole = stop - start >= self.layout.blocks_for(self.num_tokens)
            direct = start + model.direct.blocks(stop - start, source.block_bytes, whole)
            if source.calls and not self._staging_pays(source, model, start, direct):
                ranges.append(0)
                stop = direct
                continue
            if (widest := self.layout.rows * source.widest) > source.slot_bytes:
                raise SlotTooSmallError(
                    f"one block of one tensor is {widest} bytes, but an eighth of the smaller "
                    f"staging area is {source.slot_bytes}; raise staging_bytes on both sides"
                )
            ranges.append(self._range_bytes(source, model))
            # With at least two tensors to a range, no range is much smaller than it may be.
            most = max(1, ranges[-1] // (widest * min(2, len(source.cut_pairs))))
            stop = start + min(most, model.staged.blocks(stop - start, source.block_bytes))
        reads = [
            self._staged(source, start, stop, nbytes)
            if nbytes
            else self._direct(source, start, stop)
            for source, nbytes in zip(self.sources, ranges, strict=True)
        ]
        return Wave(start, stop, reads)

    def _range_bytes(self, source: Source, model: LinkModel) -> int:
        """An engine's ranks share our area as one, so that a frozen engine cannot hold it all."""
        rank = source.rank
        theirs = AreaSize(rank.staging_bytes, rank.page_bytes).part_bytes
        there = min(theirs, model.share // PARTS) if PAGES in rank.features else source.slot_bytes
        return max(1, min(there, self.area.part_bytes // len(self.sources)))

    def _pairs(self, start: int, stop: int) -> list[tuple[int, int]]:
        # The library merges neighbours, but only in the order given.
        return sorted(zip(self.src[start:stop], self.dst[start:stop], strict=True))

    def _direct(self, source: Source, start: int, stop: int) -> DirectRead:
        pairs = self._pairs(start, stop)
        reads = len(_runs(pairs)) * sum(count for _, count in source.pages)
        return DirectRead(source, pairs, len(pairs) * source.block_bytes, reads)

    def _staging_pays(self, source: Source, model: LinkModel, start: int, stop: int) -> bool:
        if not model.curve or self.layout.rows * source.widest > source.slot_bytes:
            return False
        blocks = stop - start
        nbytes, tensors = blocks * source.block_bytes, len(source.cut_pairs)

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
        # Blocks that lie at unlike distances cannot be in one run, which is quick to see.
        runs = len(set(map(operator.sub, self.src[start:stop], self.dst[start:stop])))
        if lost({blocks // runs: runs}) > 2 * price:
            return True
        return lost(Counter(_runs(self._pairs(start, stop)))) > price

    def _staged(self, source: Source, start: int, stop: int, range_bytes: int) -> StagedRead:
        mine, their_rows = self.layout, source.rank.layout.rows
        first = start * mine.rows
        end = stop if mine.opaque else min(stop * mine.rows, self.num_tokens)
        src = self.src[first // their_rows : -(-end // their_rows)]
        dst = self.dst[start:stop]
        return StagedRead(source, src, first % their_rows, dst, end - first, range_bytes)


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
