"""Cuts a pull into waves, and each wave into reads: direct or staged, by the cost model."""

import math
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct

from pdkv import _native
from pdkv.cache.layout import Layout, Selection, Tables
from pdkv.core import limits
from pdkv.core.planning.cost import CALL, PER_ID, ROUND_TRIP, CopyCost, LinkModel, WaveKind, loss
from pdkv.core.planning.pages import AreaSize
from pdkv.core.planning.rows import blank_rows, common_rows, padded, rows_of
from pdkv.core.planning.sources import Source
from pdkv.core.planning.steps import Leg, Steps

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


class StagedRead(Struct):
    """Gathered there, read in ranges of at most `range_bytes`, and scattered here."""

    source: Source
    theirs: Selection
    mine: Selection
    nbytes: int
    range_bytes: int
    expected: float = 0.0


class Wave(Struct):
    """The steps from `start` to `stop`, with a read for each source that has any of them."""

    start: int
    stop: int
    reads: list[DirectRead | StagedRead]


class Supply(Struct, frozen=True):
    """What is the same of one source for every wave of one leg."""

    source: Source
    model: LinkModel
    step_bytes: int  # that its rank supplies of one step, over all of the rank's sources
    most_blocks: int  # in one wave


KnownSupplies = dict[tuple[int, ...], list[Supply]]  # by the groups of a leg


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
        supplies = self.known.get(leg.groups) or self._find_supplies(leg)
        ways = []
        for supply in supplies:
            way = self._way(supply, start, stop, room, busy=busy)
            ways.append(way)
            if stop - start > 1:
                stop = self._stop(supply, way, start, stop, follows=follows)
        reads: list[DirectRead | StagedRead] = []
        for at, supply in enumerate(supplies):
            theirs, mine = self.rows(supply.source, start, stop)
            if mine.count > 0:
                read = self._staged if ways[at].staged else self._direct
                reads.append(read(supply.source, theirs, mine, priced=ways[at].chosen))
        return Wave(start, stop, reads)

    def _way(self, supply: Supply, start: int, stop: int, room: int, *, busy: bool) -> _Way:
        source, model = supply.source, supply.model
        if not source.calls:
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

    def _find_supplies(self, leg: Leg) -> list[Supply]:
        sources = [source for source in self.sources if source.here.group in leg.groups]
        loads = dict.fromkeys(self.models, 0)
        for source in sources:
            size = self.layout.cache_groups[source.here.group].block_size or leg.tokens
            loads[source.rank.cluster] += max(1, int(source.block_bytes * leg.tokens / size))
        supplies = self.known[leg.groups] = []
        for source in sources:
            here, cluster = source.here, source.rank.cluster
            ids = here.entries * (here.entry_tokens // source.piece if source.piece else 1)
            most_blocks = max(1, limits.BLOCKS_PER_CALL // ids)
            supplies.append(Supply(source, self.models[cluster], loads[cluster], most_blocks))
        return supplies

    def rows(self, source: Source, start: int, stop: int) -> Sequence[Selection]:
        """What the source supplies of some steps: the same rows, there and here."""
        there, here, (theirs, mine, _) = source.there, source.here, source.columns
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
        start = theirs.window and theirs.blocks_for(end).start * theirs.block_size
        return range(start, end - end % math.lcm(theirs.row_tokens, mine.row_tokens))

    def blanks(self, stop: int) -> list[Selection]:
        """The rows in the blocks of the steps before `stop` to which no source gives a meaning.

        Those past the last token are left alone in a cache of one group, where they are only stale.
        Beside other groups they may be of another dtype, and so read as NaN.
        """
        layout, steps = self.layout, self.steps
        if layout.simple and self.sources[0].rank.layout.simple:
            return []
        blanks: list[Selection] = []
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
                    blanks += blank_rows(tiling, tuple(some), self.dst[number], tokens)
        return blanks

    def _direct(
        self, source: Source, theirs: Selection, mine: Selection, *, priced: bool
    ) -> DirectRead:
        src, dst, runs = _native.sort_pairs(theirs.blocks, mine.blocks)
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
        nbytes = mine.count * source.columns[2][-1]
        read = StagedRead(source, theirs, mine, nbytes, self._range_bytes(source))
        if priced:
            read.expected = self._staged_price(source, len(mine.blocks))
        return read

    def _range_bytes(self, source: Source) -> int:
        timed = self.models[source.rank.cluster].staged.measured
        return self.area.part_bytes // (1 if timed else _UNTIMED_RANGE)

    def _is_crowded(self, source: Source, room: int) -> bool:
        """Whether links that have stalled leave too little of our staging area."""
        return room < min(self.area.part_bytes, source.widest + self.area.page_bytes)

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
