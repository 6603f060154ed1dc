"""Cuts a pull into waves, and each wave into reads: direct or staged, by the cost model."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct

from pdkv.cache.layout import Layout, Selection
from pdkv.core import limits
from pdkv.core.planning.cost import PER_ID, PER_SLOT, CopyCost, LinkModel, loss
from pdkv.core.planning.sources import CutPair, Source


class DirectRead(Struct):
    source: Source
    pairs: list[tuple[int, int]]
    nbytes: int
    reads: int


class StagedRead(Struct):
    """One slot's worth: gathered there, read in one piece, scattered here."""

    source: Source
    theirs: Selection
    mine: Selection
    nbytes: int


class Wave(Struct):
    stop: int  # the decode block after its last
    reads: list[DirectRead | StagedRead]


class SlotTooSmallError(Exception):
    pass


class Planner(Struct):
    """`src` is the prompt's blocks, and `dst[i]` receives the i-th decode block of its tokens."""

    layout: Layout
    sources: Sequence[Source]
    copy_cost: CopyCost
    src: list[int]
    dst: list[int]
    num_tokens: int

    def wave(self, start: int, stop: int, models: Sequence[LinkModel]) -> Wave:
        """The next wave: decode blocks from `start`, up to `stop` at most."""
        stop = min(stop, start + limits.BLOCKS_PER_CALL)
        staged = []
        for source, model in zip(self.sources, models, strict=True):
            direct = start + model.direct.blocks(stop - start, source.block_bytes)
            staged.append(not source.calls or self._staging_pays(source, model, start, direct))
            if not staged[-1]:
                stop = direct
                continue
            if not (room := self._blocks_per_slot(source)):
                raise SlotTooSmallError(
                    f"one block of one tensor is {self._widest(source)} bytes, but a staging slot "
                    f"is {source.slot_bytes}; raise staging_bytes on both sides"
                )
            stop = start + min(room, model.staged.blocks(stop - start, source.block_bytes))
        reads: list[DirectRead | StagedRead] = []
        for source, through_staging in zip(self.sources, staged, strict=True):
            if through_staging:
                reads += self._staged(source, start, stop)
            else:
                reads.append(self._direct(source, start, stop))
        return Wave(stop, reads)

    def _pairs(self, start: int, stop: int) -> list[tuple[int, int]]:
        # The library merges neighbours, but only in the order given.
        return sorted(zip(self.src[start:stop], self.dst[start:stop], strict=True))

    def _direct(self, source: Source, start: int, stop: int) -> DirectRead:
        pairs = self._pairs(start, stop)
        reads = len(_runs(pairs)) * sum(count for _, count in source.pages)
        return DirectRead(source, pairs, len(pairs) * source.block_bytes, reads)

    def _widest(self, source: Source) -> int:
        return self.layout.rows * max(pair.row_bytes for pair in source.cut_pairs)

    def _blocks_per_slot(self, source: Source) -> int:
        return source.slot_bytes // self._widest(source)

    def _staging_pays(self, source: Source, model: LinkModel, start: int, stop: int) -> bool:
        if not model.curve or not source.slot_bytes:
            return False
        blocks = stop - start
        nbytes = blocks * source.block_bytes
        price = self.copy_cost.staging(nbytes, blocks, len(source.cut_pairs))

        def lost(runs: dict[int, int]) -> float:
            return blocks * source.extra_ids * PER_ID + sum(
                times * count * loss(model.curve, length * size)
                for length, times in runs.items()
                for size, count in source.pages
            )

        if lost({1: blocks}) <= price or not self._blocks_per_slot(source):
            return False
        price += nbytes / source.slot_bytes * (loss(model.curve, source.slot_bytes) + PER_SLOT)
        return lost(Counter(_runs(self._pairs(start, stop)))) > price

    def _staged(self, source: Source, start: int, stop: int) -> Iterator[StagedRead]:
        mine, their_rows = self.layout, source.rank.layout.rows
        first = start * mine.rows
        end = stop if mine.opaque else min(stop * mine.rows, self.num_tokens)
        src = self.src[first // their_rows : -(-end // their_rows)]
        dst = self.dst[start:stop]
        for cut_pairs in _fill_slots(source.cut_pairs, source.slot_bytes // (end - first)):
            theirs, ours, sizes = zip(*cut_pairs, strict=True)
            yield StagedRead(
                source,
                Selection(theirs, src, first % their_rows, end - first),
                Selection(ours, dst, 0, end - first),
                sum(sizes) * (end - first),
            )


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


def _fill_slots(cut_pairs: Sequence[CutPair], row_bytes: int) -> Iterator[list[CutPair]]:
    slot: list[CutPair] = []
    used = 0
    for pair in cut_pairs:
        if used + pair.row_bytes > row_bytes:
            yield slot
            slot, used = [], 0
        slot.append(pair)
        used += pair.row_bytes
    yield slot
