"""Cuts a pull into waves, and each wave into reads: direct or staged, by the cost model."""

import math
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from pdkv import _native
from pdkv.cache.layout import Cut, Layout, Selection, Tables, Tiling
from pdkv.plan.cost import CALL, PER_ID, ROUND_TRIP, CopyCost, LinkModel, WaveKind, loss
from pdkv.plan.rows import blank_rows, common_rows, padded, rows_of
from pdkv.plan.sources import Source
from pdkv.plan.steps import Leg, Steps
from pdkv.settings import limits
from pdkv.settings.staging_area import AreaSize

# A blank is a row of a pull's blocks that no read gives a meaning. It is zeroed, since it would
# otherwise hold another request's KV, or another group's bytes, which may read as NaN. Blanks are:
# - the rows after the last token, in the block that holds it;
# - a window's first rows, if the prompt side no longer has them;
# - all the rows of an optional tensor that the prompt side lacks.
Unsupplied = list[tuple[Tiling, tuple[Cut, ...]]]


def find_unsupplied(
    layout: Layout, sources: Iterable[Source], groups: tuple[int, ...]
) -> Unsupplied:
    """The tensors of some groups that no source has."""
    supplied = {pair.mine.tensor for source in sources for pair in source.cut_pairs}
    found = []
    for tiling, cuts in layout.whole_tensors.items():
        lacking = tuple(cut for cut in cuts if cut.tensor not in supplied)
        if lacking and tiling.group in groups:
            found.append((tiling, lacking))
    return found


def blanks_around(
    source: Source, table: list[int], blocks: range, shared: range, padding: int
) -> list[Selection]:
    """The rows that a source leaves blank in the `blocks`, which are given as a range of tokens.

    It has only the `shared` tokens. A staged read has put `padding` rows of zeroes after those.
    """
    tiling, cuts, blanks = source.here, source.my_cuts, []
    if before := range(blocks.start, min(shared.start, blocks.stop)):
        blanks += blank_rows(tiling, cuts, table, before)
    if after := range(max(blocks.start, shared.stop), blocks.stop):
        blanks += blank_rows(tiling, cuts, table, after, skip=padding)
    return blanks


_SHORT_WAVE = 8  # times smaller than a full one
_UNTIMED_RANGE = 4  # times smaller, on a link whose rate is not known yet


class DirectRead(Struct):
    """Entry `src[i]` of the source goes to entry `dst[i]` here."""

    source: Source
    src: list[int]
    dst: list[int]
    nbytes: int
    reads: int  # once the library has merged neighbours
    expected: float = 0.0  # its price in seconds, if there was a choice of way
    alone: bool = False  # it shares no call, and the library has no other of its link meanwhile


class StagedRead(Struct):
    """Gathered there, read in ranges of at most `range_bytes`, and scattered here."""

    source: Source
    theirs: Selection
    mine: Selection
    nbytes: int
    range_bytes: int
    expected: float = 0.0


class Wave(Struct):
    """The steps from `start` to `stop`, with a read for each source that has any of them.

    A direct read copies whole entries, so the `blanks` are zeroed after the reads. If some reads go
    `alone`, only those write to any blank.
    """

    start: int
    stop: int
    reads: list[DirectRead | StagedRead]
    blanks: list[Selection]


class Supply(Struct, frozen=True):
    """What is the same of one source for every wave of one leg."""

    source: Source
    model: LinkModel
    step_bytes: int  # that its rank supplies of one step, over all of the rank's sources
    most_blocks: int  # in one wave


KnownSupplies = dict[tuple[int, ...], tuple[list[Supply], Unsupplied]]  # by a leg's groups


class _Way(Struct, frozen=True):
    staged: bool
    chosen: bool  # by price, and so the link learns from how long the wave takes


_MUST_STAGE, _PLAINLY_DIRECT = _Way(staged=True, chosen=False), _Way(staged=False, chosen=False)


class StagingTooSmallError(Exception):
    pass


class Planner(Struct):
    """`src` is the prompt side's tables, and `dst` ours. `models` has each rank's, by cluster."""

    layout: Layout
    area: AreaSize
    copy_cost: CopyCost
    sources: Sequence[Source]
    models: Mapping[int, LinkModel]
    src: Sequence[list[int]]
    dst: Tables
    steps: Steps
    known: KnownSupplies = {}  # planners of the same sources and models may share it

    def wave(
        self, start: int, stop: int, *, room: int, busy: bool = False, follows: bool = False
    ) -> Wave:
        """The next wave: the steps from `start`, up to `stop` at most.

        `room` is the largest range that our staging area can take. The links are `busy` if they
        have other waves. If this one `follows` another pull's, that pull cannot end until our first
        call returns, so a direct wave is short.
        """
        leg = self.steps.leg(start)
        if stop > leg.stop:
            stop = leg.stop
        supplies, unsupplied = self.known.get(leg.groups) or self._find_supplies(leg)
        ways = []
        for supply in supplies:
            way = self._way(supply, start, stop, room, busy=busy)
            ways.append(way)
            if stop - start > 1:
                stop = self._stop(supply, way, start, stop, follows=follows)
        wave = Wave(start, stop, reads=[], blanks=[])
        for supply, way in zip(supplies, ways, strict=True):
            source, padding = supply.source, 0
            theirs, mine = self.rows(source, start, stop)
            if mine.count > 0 and way.staged:
                wave.reads.append(read := self._staged(source, theirs, mine, priced=way.chosen))
                padding = 0 if source.piece else read.mine.blank
            elif mine.count > 0:
                wave.reads.append(
                    self._direct(source, theirs.blocks, mine.blocks, priced=way.chosen)
                )
            if stop == leg.stop or not source.shares_every_token:
                self._add_blanks(wave, source, padding)
        for tiling, cuts in unsupplied:
            if blocks := self._whole_blocks(tiling.group, start, stop):
                wave.blanks += blank_rows(tiling, cuts, self.dst[tiling.group], blocks)
        if wave.blanks and stop == self.steps.total and not busy and self.large(start, stop):
            self._last_entry_first(wave)
        return wave

    def _way(self, supply: Supply, start: int, stop: int, room: int, *, busy: bool) -> _Way:
        source, model = supply.source, supply.model
        if not source.region_pairs:
            self._check_staging(source, room)
            return _MUST_STAGE
        if not model.curve:
            return _PLAINLY_DIRECT
        most_lost = model.lost_on(source.pages) + source.extra_ids * PER_ID  # for each entry
        if most_lost * self._entries(source, start, stop) <= ROUND_TRIP:
            return _PLAINLY_DIRECT
        if source.widest > source.block_limit or self._is_crowded(source, room):
            return _PLAINLY_DIRECT
        # The way that is not in use still has small waves, on which a round trip would weigh more.
        ways = _MUST_STAGE, _PLAINLY_DIRECT
        stop = max(self._stop(supply, way, start, stop, follows=False) for way in ways)
        return _Way(staged=self._staging_pays(source, start, stop, busy=busy), chosen=True)

    def _stop(self, supply: Supply, way: _Way, start: int, stop: int, *, follows: bool) -> int:
        """Where the wave must end, for this source's sake."""
        steps, model, load = self.steps, supply.model, supply.step_bytes
        left = min(stop, steps.after(supply.source.here.group, start, supply.most_blocks)) - start
        if way.staged:
            return start + model.staged.blocks(left, load)
        short = max(1, model.direct.nbytes // _SHORT_WAVE // load)
        if follows and left > 2 * short:
            return start + short
        return start + model.direct.blocks(left, load, whole=left >= steps.total)

    def large(self, start: int, stop: int) -> bool:
        """Whether some steps are more than the first link moves in a moment."""
        first = self.sources[0].rank.cluster
        return stop - start > 1 and self.models[first].small_bytes < self.nbytes(first, start, stop)

    def nbytes(self, cluster: int, start: int, stop: int) -> float:
        """About what one rank supplies of some steps."""
        block = self.steps.block
        return sum(
            source.block_bytes * (block(source.here.group, stop) - block(source.here.group, start))
            for source in self.sources
            if source.rank.cluster == cluster
        )

    def _find_supplies(self, leg: Leg) -> tuple[list[Supply], Unsupplied]:
        sources = [source for source in self.sources if source.here.group in leg.groups]
        loads = dict.fromkeys(self.models, 0)
        for source in sources:
            size = self.layout.cache_groups[source.here.group].block_size or leg.tokens
            loads[source.rank.cluster] += max(1, int(source.block_bytes * leg.tokens / size))
        supplies = []
        for source in sources:
            here, cluster = source.here, source.rank.cluster
            ids = here.entries * (here.entry_tokens // source.piece if source.piece else 1)
            most_blocks = max(1, limits.BLOCKS_PER_CALL // ids)
            supplies.append(Supply(source, self.models[cluster], loads[cluster], most_blocks))
        self.known[leg.groups] = supplies, find_unsupplied(self.layout, sources, leg.groups)
        return self.known[leg.groups]

    def rows(self, source: Source, start: int, stop: int) -> Sequence[Selection]:
        """What the source supplies of some steps: the same rows, there and here."""
        there, here = source.there, source.here
        theirs, mine = source.their_cuts, source.my_cuts
        first, last = self.steps.token(here.group, start), self.steps.token(here.group, stop)
        if not source.shares_every_token:
            shared = self._shared(source)
            first = max(first, shared.start)
            last = max(first, min(last, shared.stop))
        tokens, src, dst = range(first, last), self.src[there.group], self.dst[here.group]
        if source.piece:
            return common_rows(((there, theirs, src), (here, mine, dst)), tokens, source.piece)
        return rows_of(there, theirs, src, tokens), rows_of(here, mine, dst, tokens)

    def _shared(self, source: Source) -> range:
        """The tokens that the prompt side keeps, and that both sides' tables reach."""
        theirs, mine = source.group, self.steps.groups[source.here.group]
        end = self.steps.num_tokens
        if source.shares_every_token:
            return range(end)
        start = theirs.blocks_for(end).start * theirs.block_size
        if source.here.compressed:
            end -= end % source.here.row_tokens
        their_end = len(self.src[source.there.group]) * theirs.block_size
        my_end = len(self.dst[source.here.group]) * mine.block_size
        return range(start, min(end, their_end, my_end))

    def _whole_blocks(self, group: int, start: int, stop: int) -> range:
        """The tokens of a group's blocks that some steps move, to the end of the last block."""
        first, last = self.steps.token(group, start), self.steps.token(group, stop)
        return range(first, last + -last % (self.steps.groups[group].block_size or 1))

    def _add_blanks(self, wave: Wave, source: Source, padding: int) -> None:
        group = source.here.group
        blocks = self._whole_blocks(group, wave.start, wave.stop)
        for blank in blanks_around(source, self.dst[group], blocks, self._shared(source), padding):
            if blank not in wave.blanks:  # sources that share out the tokens leave the same ones
                wave.blanks.append(blank)

    def _last_entry_first(self, wave: Wave) -> None:
        """Give each part-full entry a call of its own, so that it is zeroed as the rest is read.

        That is for the last wave on an idle link, which would otherwise wait for the zeroing.
        """
        first: list[DirectRead | StagedRead] = []
        others: list[DirectRead | StagedRead] = []
        for read in wave.reads:
            source = read.source
            theirs, mine = self.rows(source, wave.start, wave.stop)
            if isinstance(read, StagedRead) or not mine.count % mine.rows(self.layout):
                others.append(read)
                continue
            last = self._direct(source, theirs.blocks[-1:], mine.blocks[-1:], priced=False)
            last.alone = True
            first.append(last)
            if len(mine.blocks) > 1:
                priced = bool(read.expected)
                rest = self._direct(source, theirs.blocks[:-1], mine.blocks[:-1], priced=priced)
                others.append(rest)
        wave.reads = first + others

    def _direct(
        self, source: Source, theirs: list[int], mine: list[int], *, priced: bool
    ) -> DirectRead:
        src, dst, runs = _native.sort_pairs(theirs, mine)
        runs = runs if source.merges else len(src)
        read = DirectRead(source, src, dst, len(src) * source.entry_bytes, runs * source.page_count)
        if priced:
            read.expected = self._direct_price(source, len(src), runs)
        return read

    def _staged(
        self, source: Source, theirs: Selection, mine: Selection, *, priced: bool
    ) -> StagedRead:
        # A last block that is part full is filled up, or a device would index every row by itself.
        if blank := -mine.count % math.gcd(mine.rows(self.layout), mine.first):
            theirs = padded(theirs, source.rank.layout, blank)
            mine = padded(mine, self.layout, blank)
        nbytes = mine.count * source.row_bytes
        read = StagedRead(source, theirs, mine, nbytes, self._range_bytes(source))
        if priced:
            read.expected = self._staged_price(source, len(mine.blocks))
        return read

    def _range_bytes(self, source: Source) -> int:
        timed = self.models[source.rank.cluster].staged.measured
        return self.area.part_bytes // (1 if timed else _UNTIMED_RANGE)

    def _is_crowded(self, source: Source, room: int) -> bool:
        """Whether links that have stalled leave too little of our staging area."""
        return room < min(self.area.part_bytes, source.widest + self.area.cell_bytes)

    def _check_staging(self, source: Source, room: int) -> None:
        if source.widest > source.block_limit:
            raise StagingTooSmallError(
                f"one block of one tensor is {source.widest} bytes, but an eighth of the smaller "
                f"staging area is {source.block_limit}; raise staging_bytes on both sides"
            )
        if self._is_crowded(source, room):
            raise StagingTooSmallError(
                "reads from peers that have stalled hold this device's staging area, and these "
                "caches cannot be read directly; resume or kill those peers, or raise staging_bytes"
            )

    def _entries(self, source: Source, start: int, stop: int) -> int:
        group, block = source.here.group, self.steps.block
        return (block(group, stop) - block(group, start)) * source.here.entries

    def _staging_pays(self, source: Source, start: int, stop: int, *, busy: bool) -> bool:
        theirs, mine = self.rows(source, start, stop)
        if not (entries := len(mine.blocks)):
            return False
        runs = _native.sort_pairs(theirs.blocks, mine.blocks)[2] if source.merges else entries
        direct, staged = (
            self._direct_price(source, entries, runs),
            self._staged_price(source, entries),
        )
        kind = WaveKind.of(entries * source.entry_bytes, busy=busy)
        return self.models[source.rank.cluster].staging_pays(kind, direct, staged)

    def _direct_price(self, source: Source, entries: int, runs: int) -> float:
        model = self.models[source.rank.cluster]
        on_link = entries * source.entry_bytes / model.bytes_per_second
        return CALL + on_link + _lost(source, model, entries, runs)

    def _staged_price(self, source: Source, entries: int) -> float:
        model, nbytes = self.models[source.rank.cluster], entries * source.entry_bytes
        ranges = -(-nbytes // self.area.part_bytes)
        on_link = nbytes / model.bytes_per_second + ranges * loss(model.curve, nbytes // ranges)
        return self.copy_cost.staging(on_link, nbytes, entries, len(source.cut_pairs), ranges)


def _lost(source: Source, model: LinkModel, entries: int, runs: int) -> float:
    """The seconds that direct reads take beyond one large read, if the runs are equally long."""
    lost = entries * source.extra_ids * PER_ID
    for size, count in source.pages:
        lost += runs * count * loss(model.curve, size * entries // runs)
    return lost
