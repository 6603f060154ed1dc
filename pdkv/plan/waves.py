"""Cuts a pull into waves, and each wave into one read for each source.

A wave is a range of a pull's steps. Large waves keep a link full, but a pull can stop only between
waves, and a small pull waits behind those in flight. So each link's `Pace` limits a wave's bytes.

Each source is read in one of two ways. A direct read needs no copy, but the link pays for every
page. A staged read is gathered there and scattered here, so the link sees a few large ranges. Where
both are possible, the wave is priced both ways, and the link's model chooses.

A wave also lists its blanks, which are the rows of its blocks that no read gives a meaning. They
are zeroed, since another request's KV or another group's bytes may read as NaN. They are:

- the rows after the last token, in the block that holds it;
- a window's first rows, if the prompt side no longer has them;
- all the rows of an optional tensor that the prompt side lacks.
"""

import math
from collections.abc import Mapping, Sequence

from msgspec import Struct

from pdkv import _native
from pdkv.cache.layout import Layout, Selection, Tables
from pdkv.plan.cost import CALL, PER_ID, ROUND_TRIP, CopyCost, LinkModel, WaveKind, loss
from pdkv.plan.rows import Side, blank_rows, common_rows, in_runs, padded, rows_of
from pdkv.plan.sources import Source, Unsupplied, find_unsupplied
from pdkv.plan.steps import Leg, Steps
from pdkv.settings import limits
from pdkv.settings.staging_area import AreaSize

_SHORT_WAVE = 8  # a short wave is this many times smaller than a full one
_UNTIMED_RANGE = 4  # ranges are this many times smaller until their link has been timed


class DirectRead(Struct):
    """Entry `src[i]` of the source goes to entry `dst[i]` here."""

    source: Source
    src: list[int]
    dst: list[int]
    nbytes: int
    reads: int  # on the link, once the library has merged neighbouring entries
    expected: float = 0.0  # its price in seconds, if there was a choice of way
    alone: bool = False  # it gets a call of its own, and no other call of its link runs meanwhile


class StagedRead(Struct):
    """Gathered there, read in ranges of at most `range_bytes`, and scattered here."""

    source: Source
    theirs: Selection
    mine: Selection
    nbytes: int
    range_bytes: int
    expected: float = 0.0  # as in DirectRead


class Wave(Struct):
    """The steps from `start` to `stop`, with a read for each source that has any of them.

    A direct read copies whole entries, so the `blanks` are zeroed after the reads. If any reads
    are `alone`, only those touch the blanks, so the zeroing need not wait for the others.
    """

    start: int
    stop: int
    reads: list[DirectRead | StagedRead]
    blanks: list[Selection]


class Supply(Struct, frozen=True):
    """A source, with the figures about it that stay the same for every wave of one leg."""

    source: Source
    model: LinkModel
    step_bytes: int  # the load of one step on its link, from all the sources of its rank
    most_blocks: int  # in one wave, for the limit on the ids in a read


KnownSupplies = dict[tuple[int, ...], tuple[list[Supply], Unsupplied]]  # by a leg's groups


class _Way(Struct, frozen=True):
    """How one source is read in one wave."""

    staged: bool
    priced: bool  # it was chosen by price, so the link learns from how long the wave takes


_MUST_STAGE = _Way(staged=True, priced=False)
_PLAINLY_DIRECT = _Way(staged=False, priced=False)


class StagingTooSmallError(Exception):
    """A source must be staged, and one of its rows does not fit."""


class Planner(Struct):
    """Plans the waves of one pull."""

    layout: Layout
    area: AreaSize
    copy_cost: CopyCost
    sources: Sequence[Source]
    models: Mapping[int, LinkModel]  # of each rank's link, by cluster
    src: Sequence[list[int]]  # the prompt side's block tables
    dst: Tables  # ours
    steps: Steps
    known: KnownSupplies = {}  # planners of the same sources and models may share it

    def wave(
        self, start: int, stop: int, *, room: int, busy: bool = False, follows: bool = False
    ) -> Wave:
        """The next wave: the steps from `start`, up to `stop` at most.

        `room` is the most that one staged read can take now: less than a range while other links
        have stalled. The links are `busy` if they have other waves. If this one `follows` another
        pull's, that pull cannot end until our first call returns, so a direct wave is short.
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
            source = supply.source
            theirs, mine = self.rows(source, start, stop)
            padding = 0
            if mine.count > 0 and way.staged:
                staged = self._staged(source, theirs, mine, room, priced=way.priced)
                wave.reads.append(staged)
                if not source.piece:  # the padding of pieces may not be the very next rows
                    padding = staged.mine.blank
            elif mine.count > 0:
                direct = self._direct(source, theirs.blocks, mine.blocks, priced=way.priced)
                wave.reads.append(direct)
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
        # Staging costs a round trip, so it cannot win unless small reads lose more than that.
        lost_per_entry = model.lost_on(source.pages) + source.extra_ids * PER_ID
        if lost_per_entry * self._entries(source, start, stop) <= ROUND_TRIP:
            return _PLAINLY_DIRECT
        if source.widest > source.block_limit or not room:
            return _PLAINLY_DIRECT
        # Both are priced at the size of the larger wave. A way that the link has not been using
        # still has small waves, and would look dear only because of their fixed costs.
        stop = max(
            self._stop(supply, _MUST_STAGE, start, stop, follows=False),
            self._stop(supply, _PLAINLY_DIRECT, start, stop, follows=False),
        )
        return _Way(staged=self._choose_staging(source, start, stop, room, busy=busy), priced=True)

    def _stop(self, supply: Supply, way: _Way, start: int, stop: int, *, follows: bool) -> int:
        """The furthest step at which the wave may end, if this source is read in this way."""
        steps, model, load = self.steps, supply.model, supply.step_bytes
        left = min(stop, steps.after(supply.source.here.group, start, supply.most_blocks)) - start
        if way.staged:
            return start + model.staged.blocks(left, load)
        short = max(1, model.direct.nbytes // _SHORT_WAVE // load)
        if follows and left > 2 * short:
            return start + short
        return start + model.direct.blocks(left, load, whole=left >= steps.total)

    def large(self, start: int, stop: int) -> bool:
        """Whether some steps are too many for a small pull, going by the first source's link."""
        first = self.sources[0].rank.cluster
        return stop - start > 1 and self.models[first].small_bytes < self.nbytes(first, start, stop)

    def nbytes(self, cluster: int, start: int, stop: int) -> float:
        """About how many bytes one rank supplies of some steps."""
        block = self.steps.block
        return sum(
            source.block_bytes * (block(source.here.group, stop) - block(source.here.group, start))
            for source in self.sources
            if source.rank.cluster == cluster
        )

    def _find_supplies(self, leg: Leg) -> tuple[list[Supply], Unsupplied]:
        sources = [source for source in self.sources if source.here.group in leg.groups]
        step_bytes = dict.fromkeys(self.models, 0)
        for source in sources:
            size = self.layout.cache_groups[source.here.group].block_size or leg.tokens
            step_bytes[source.rank.cluster] += max(1, int(source.block_bytes * leg.tokens / size))
        supplies = []
        for source in sources:
            here, cluster = source.here, source.rank.cluster
            ids_per_block = here.entries
            if source.piece:
                ids_per_block *= here.entry_tokens // source.piece
            elif here.row_tokens:  # their ids travel in one message, and may be many more than ours
                theirs = -(-here.entries * here.entry_tokens // source.there.entry_tokens)
                ids_per_block = max(ids_per_block, theirs)
            most_blocks = max(1, limits.BLOCKS_PER_CALL // ids_per_block)
            supplies.append(Supply(source, self.models[cluster], step_bytes[cluster], most_blocks))
        self.known[leg.groups] = supplies, find_unsupplied(self.layout, sources, leg.groups)
        return self.known[leg.groups]

    def rows(self, source: Source, start: int, stop: int) -> tuple[Selection, Selection]:
        """What the source supplies of some steps: the same rows, there and here."""
        there, here = source.there, source.here
        first, last = self.steps.token(here.group, start), self.steps.token(here.group, stop)
        if not source.shares_every_token:
            shared = self._shared(source)
            first = max(first, shared.start)
            last = max(first, min(last, shared.stop))
        tokens = range(first, last)
        src, dst = self.src[there.group], self.dst[here.group]
        if source.piece:
            theirs, mine = Side(there, source.their_cuts, src), Side(here, source.my_cuts, dst)
            return common_rows(theirs, mine, tokens, source.piece)
        return (
            rows_of(there, source.their_cuts, src, tokens),
            rows_of(here, source.my_cuts, dst, tokens),
        )

    def _shared(self, source: Source) -> range:
        """The tokens that the prompt side keeps, and that both sides' tables reach."""
        end = self.steps.num_tokens
        if source.shares_every_token:
            return range(end)
        theirs, mine = source.group, self.steps.groups[source.here.group]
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
        """Add the rows of the wave's blocks that lie before or after what the source supplies.

        The first `padding` rows after it are left out, since a staged read fills them with zeroes.
        """
        tiling = source.here
        table = self.dst[tiling.group]
        blocks = self._whole_blocks(tiling.group, wave.start, wave.stop)
        shared = self._shared(source)
        before = range(blocks.start, min(shared.start, blocks.stop))
        after = range(max(blocks.start, shared.stop), blocks.stop)
        blanks = []
        if before:
            blanks += blank_rows(tiling, source.my_cuts, table, before)
        if after:
            blanks += blank_rows(tiling, source.my_cuts, table, after, skip=padding)
        for blank in blanks:
            if blank not in wave.blanks:  # sources of different tokens can have the same blanks
                wave.blanks.append(blank)

    def _last_entry_first(self, wave: Wave) -> None:
        """Read each part-full last entry first, so that its blanks are zeroed as the rest is read.

        Otherwise an idle link would do nothing while the pull waits for that zeroing.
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
        if not source.merges:
            runs = len(src)
        read = DirectRead(source, src, dst, len(src) * source.entry_bytes, runs * source.page_count)
        if priced:
            read.expected = self._direct_price(source, len(src), runs)
        return read

    def _staged(
        self, source: Source, theirs: Selection, mine: Selection, room: int, *, priced: bool
    ) -> StagedRead:
        if source.widest > source.block_limit:
            mine = in_runs(mine, self.layout, most=source.block_limit // source.widest_row)
        # A part-full last entry is filled up with zeroes. The device's copies can then move whole
        # entries, or equal parts of them, and need not index every row by itself.
        rows_at_once = math.gcd(mine.rows(self.layout), mine.first)
        blank = -mine.count % rows_at_once
        if blank:
            theirs = padded(theirs, source.rank.layout, blank)
            mine = padded(mine, self.layout, blank)
        nbytes = mine.count * source.row_bytes
        read = StagedRead(source, theirs, mine, nbytes, self._range_bytes(source))
        if priced:
            read.expected = self._staged_price(source, len(mine.blocks), room)
        return read

    def _range_bytes(self, source: Source) -> int:
        timed = self.models[source.rank.cluster].staged.measured
        return self.area.part_bytes // (1 if timed else _UNTIMED_RANGE)

    def _check_staging(self, source: Source, room: int) -> None:
        if source.widest_row > source.block_limit:
            raise StagingTooSmallError(
                f"one row of one tensor is {source.widest_row} bytes, but an eighth of the smaller "
                f"staging area is {source.block_limit}; raise staging_bytes on both sides"
            )
        if not room:
            raise StagingTooSmallError(
                "reads from peers that have stalled hold all of this device's staging area, and "
                "these caches cannot be read directly; resume or kill those peers"
            )

    def _entries(self, source: Source, start: int, stop: int) -> int:
        group = source.here.group
        blocks = self.steps.block(group, stop) - self.steps.block(group, start)
        return blocks * source.here.entries

    def _choose_staging(
        self, source: Source, start: int, stop: int, room: int, *, busy: bool
    ) -> bool:
        theirs, mine = self.rows(source, start, stop)
        entries = len(mine.blocks)
        if not entries:
            return False
        direct = self._direct(source, theirs.blocks, mine.blocks, priced=True).expected
        staged = self._staged_price(source, entries, room)
        kind = WaveKind.of(entries * source.entry_bytes, busy=busy)
        return self.models[source.rank.cluster].choose_staging(kind, direct, staged)

    def _direct_price(self, source: Source, entries: int, runs: int) -> float:
        model = self.models[source.rank.cluster]
        on_link = entries * source.entry_bytes / model.bytes_per_second
        lost = entries * source.extra_ids * PER_ID
        for size, count in source.pages:  # taking the runs to be equally long
            lost += runs * count * loss(model.curve, size * entries // runs)
        return CALL + on_link + lost

    def _staged_price(self, source: Source, entries: int, room: int) -> float:
        model = self.models[source.rank.cluster]
        nbytes = entries * source.entry_bytes
        ranges = -(-nbytes // room)
        on_link = nbytes / model.bytes_per_second + ranges * loss(model.curve, nbytes // ranges)
        if room < self.area.part_bytes:  # the link then idles between its reads
            on_link += ranges * CALL
        return self.copy_cost.staging(on_link, nbytes, entries, len(source.cut_pairs), ranges)
