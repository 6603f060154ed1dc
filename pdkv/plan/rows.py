"""Turns a range of tokens into the rows of a tensor that hold them.

A pull thinks in tokens, but a copy needs rows. The two differ in four ways: a block table scatters
the blocks, a block may be several entries, a row may stand for several tokens, and with context
parallelism a device holds only some of the tokens. All of that arithmetic is here, and its result
is always a `Selection`. It answers three questions:

- Which rows does a read move? `rows_of` says so for one side. If the two sides split the tokens
  differently, `common_rows` cuts the tokens into pieces, which are runs that lie together on both.
- Which rows must be zeroed, because no read gives them a meaning? `blank_rows`.
- Which few rows does a new link compare with their source? `spots_in` and `select`.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from pdkv.cache.layout import Cut, Layout, Selection, Split, Tiling
from pdkv.settings import limits


def rows_of(tiling: Tiling, cuts: tuple[Cut, ...], table: list[int], tokens: range) -> Selection:
    """The rows in which a device holds `tokens`. A state is all the rows of its one block."""
    if not tiling.row_tokens:
        return Selection(cuts, table[:1], 0, tiling.rows)
    start, stop = tokens.start, tokens.stop
    if tiling.split.size > 1:
        start, stop = tiling.split.held(start), tiling.split.held(stop)
    return _rows(tiling, cuts, table, start // tiling.row_tokens, tiling.rows_in(stop))


def _rows(
    tiling: Tiling, cuts: tuple[Cut, ...], table: list[int], start: int, stop: int
) -> Selection:
    """A request's rows from `start` to `stop`, counted through all the blocks of its table."""
    rows = tiling.rows
    first, end = start // rows, -(-stop // rows)
    per_block = tiling.entries
    if per_block == 1:
        entries = table[first:end]
    else:
        entries = [table[at // per_block] * per_block + at % per_block for at in range(first, end)]
    return Selection(cuts, entries, start % rows, stop - start)


def padded(selection: Selection, layout: Layout, blank: int) -> Selection:
    """The selection with `blank` more rows at its end, for which a gather gives zeroes.

    If those rows run past the last entry, that entry is listed again to stand for them.
    """
    count = selection.count + blank
    needed = -(-(selection.first + count) // selection.rows(layout))
    repeats = selection.blocks[-1:] * (needed - len(selection.blocks))
    return replace(selection, blocks=selection.blocks + repeats, count=count, blank=blank)


def in_runs(selection: Selection, layout: Layout, *, most: int) -> Selection:
    """The same rows, with each of its blocks cut into equal runs of at most `most` rows.

    The pump stages nothing smaller than one of a selection's blocks, so large ones must be cut.
    """
    rows = selection.rows(layout)
    if rows <= most:
        return selection
    run = next(size for size in range(most, 0, -1) if rows % size == 0)
    per_block = rows // run
    runs = [block * per_block + at for block in selection.blocks for at in range(per_block)]
    start, stop = selection.first // run, -(-(selection.first + selection.count) // run)
    return replace(selection, blocks=runs[start:stop], first=selection.first % run, piece=run)


def blank_rows(
    tiling: Tiling, cuts: tuple[Cut, ...], table: list[int], tokens: range, skip: int = 0
) -> list[Selection]:
    """The rows to zero so that nothing is left of `tokens`, less the first `skip` of those rows.

    A row that also holds an earlier token is spared. The whole entries are one selection, and a
    part of an entry before or after them is another. A state is all the rows of its one block.
    """
    rows = tiling.rows
    if tiling.row_tokens:
        start = tiling.rows_in(tiling.split.held(tokens.start)) + skip
        stop = tiling.split.held(tokens.stop) // tiling.row_tokens
        stop = min(stop, len(table) * tiling.block_rows)
    else:
        start, stop = 0, rows
    whole_start = min(stop, start + -start % rows)
    whole_stop = max(whole_start, stop - stop % rows)
    selections = []
    for first, end in ((start, whole_start), (whole_start, whole_stop), (whole_stop, stop)):
        if first < end:
            selections.append(_rows(tiling, cuts, table, first, end))
    return selections


# Two sides that split the tokens differently


def piece_tokens(theirs: Tiling, mine: Tiling) -> int:
    """The longest run of tokens that always lies together on both sides; 0 if they split alike."""
    if theirs.split.pattern == mine.split.pattern:
        return 0
    tokens = math.gcd(theirs.entry_tokens, mine.entry_tokens)
    for split in (theirs.split, mine.split):
        if split.size > 1:
            tokens = math.gcd(tokens, split.run)
    return tokens


@functools.lru_cache(1024)
def share(theirs: Split, mine: Split) -> float:
    """The fraction of our tokens that they hold too."""
    if theirs.pattern == mine.pattern:
        return 1.0 if theirs.rank == mine.rank else 0.0
    period = math.lcm(theirs.size * theirs.run, mine.size * mine.run)
    starts = np.arange(0, period, math.gcd(theirs.run, mine.run))
    my_starts = starts[_holds(mine, starts)]
    return float(_holds(theirs, my_starts).mean())


def _holds(split: Split, tokens: np.ndarray) -> np.ndarray:
    """For each token, whether the device holds it."""
    holds: np.ndarray = tokens // split.run % split.size == split.rank
    return holds


class Side(NamedTuple):
    """Where one side keeps a request's KV, of some cuts."""

    tiling: Tiling
    cuts: tuple[Cut, ...]
    table: list[int]


def common_rows(theirs: Side, mine: Side, tokens: range, piece: int) -> tuple[Selection, Selection]:
    """The rows of those `tokens` that both sides hold, there and here, in pieces of `piece`."""
    starts = np.arange(tokens.start, tokens.stop, piece)
    starts = starts[_holds(theirs.tiling.split, starts)]
    starts = starts[_holds(mine.tiling.split, starts)]
    count = 0
    if len(starts):
        tiling = theirs.tiling  # a row has the same tokens on both sides
        in_last_piece = min(piece, tokens.stop - int(starts[-1]))
        count = (len(starts) - 1) * (piece // tiling.row_tokens) + tiling.rows_in(in_last_piece)
    return _pieces(theirs, starts, piece, count), _pieces(mine, starts, piece, count)


def _pieces(side: Side, starts: np.ndarray, piece: int, count: int) -> Selection:
    """The first `count` rows of the pieces that begin at the tokens `starts`."""
    tiling, split = side.tiling, side.tiling.split
    held_before = starts // (split.size * split.run) * split.run + starts % split.run
    block_tokens = tiling.entry_tokens * tiling.entries  # that this device holds
    place_in_table, place_in_block = np.divmod(held_before, block_tokens)
    blocks = np.array(side.table, int)[place_in_table]
    ids = (blocks * block_tokens + place_in_block) // piece
    piece_rows = piece // tiling.row_tokens
    if piece_rows >= tiling.rows:  # the pieces are whole entries
        return Selection(side.cuts, ids.tolist(), 0, count)
    return Selection(side.cuts, ids.tolist(), 0, count, piece=piece_rows)


# The sample with which a new link proves itself

# The multiples of an irrational number spread evenly, and fall into step with no block size.
_ROW_STRIDE = (math.sqrt(5) - 1) / 2
_HEAD_STRIDE = math.sqrt(2) - 1


class Spot(NamedTuple):
    """One head of one row of a selection. It means the same data on both sides of a read."""

    cut: int
    row: int
    head: int  # within the cut


def spots_in(selection: Selection, layout: Layout, most: int) -> list[Spot]:
    """About `most` spots, spread over a selection.

    They include its first row and its last, and touch every cut if there are enough of them.
    """
    cuts, rows = selection.cuts, selection.count
    widest = max(layout.tensors[cut.tensor].width for cut in cuts)
    everything = rows * sum(cut.heads for cut in cuts)
    count = max(2, min(most, limits.SAMPLE_BYTES // widest, everything))
    spots = []
    for number in range(count):
        cut = number * len(cuts) // count
        row = rows - 1 if number == count - 1 else int(number * _ROW_STRIDE % 1 * rows)
        head = int(number * _HEAD_STRIDE % 1 * cuts[cut].heads)
        spots.append(Spot(cut, row, head))
    return list(dict.fromkeys(spots))


def select(selection: Selection, layout: Layout, spots: list[Spot]) -> list[Selection]:
    """Where the spots lie on one side, as a selection for each."""
    found = []
    for spot in spots:
        cut = selection.cuts[spot.cut]
        one_head = cut._replace(head=cut.head + spot.head, heads=1)
        found.append(selection.part(layout, spot.row, 1, (one_head,)))
    return found
