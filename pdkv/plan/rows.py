"""Which rows of a tensor hold some tokens, on one side or on both."""

import functools
import math

import numpy as np
from msgspec.structs import replace

from pdkv.cache.layout import Cut, Layout, Selection, Split, Tiling
from pdkv.settings import limits


def rows_of(tiling: Tiling, cuts: tuple[Cut, ...], table: list[int], tokens: range) -> Selection:
    """The rows that a device holds of `tokens`. A state is all the rows of its one block."""
    if not tiling.row_tokens:
        return Selection(cuts, table[:1], 0, tiling.rows)
    start, stop = tokens.start, tokens.stop
    if tiling.split.size > 1:
        start, stop = tiling.split.held(start), tiling.split.held(stop)
    return _rows(tiling, cuts, table, start // tiling.row_tokens, tiling.rows_in(stop))


def _rows(
    tiling: Tiling, cuts: tuple[Cut, ...], table: list[int], start: int, stop: int
) -> Selection:
    rows, entries = tiling.rows, tiling.entries
    first, last = start // rows, -(-stop // rows)
    if entries == 1:
        listed = table[first:last]
    else:
        listed = [table[at // entries] * entries + at % entries for at in range(first, last)]
    return Selection(cuts, listed, start % rows, stop - start)


def padded(selection: Selection, layout: Layout, blank: int) -> Selection:
    """With so many blank rows at its end. Where it has no block for them, its last one serves."""
    count, blocks = selection.count + blank, selection.blocks
    missing = -(-(selection.first + count) // selection.rows(layout)) - len(blocks)
    return replace(selection, blocks=blocks + blocks[-1:] * missing, count=count, blank=blank)


def blank_rows(
    tiling: Tiling, cuts: tuple[Cut, ...], table: list[int], tokens: range, skip: int = 0
) -> list[Selection]:
    """The rows of `tokens` that no earlier token reaches, less the first `skip` of them.

    They are given as whole entries and as parts of one. A state is all the rows of its one block.
    """
    rows = tiling.rows
    start, stop = 0, rows
    if tiling.row_tokens:
        start = tiling.rows_in(tiling.split.held(tokens.start)) + skip
        stop = min(
            tiling.split.held(tokens.stop) // tiling.row_tokens, len(table) * tiling.block_rows
        )
    inner = min(stop, start + -start % rows)
    outer = max(inner, stop - stop % rows)
    parts = (start, inner), (inner, outer), (outer, stop)
    return [_rows(tiling, cuts, table, *part) for part in parts if part[0] < part[1]]


def piece_tokens(theirs: Tiling, mine: Tiling) -> int:
    """The longest runs of tokens that lie together on both sides; 0 if they are split alike."""
    if theirs.split[1:] == mine.split[1:]:
        return 0
    runs = [each.split.run for each in (theirs, mine) if each.split.size > 1]
    return math.gcd(theirs.entry_tokens, mine.entry_tokens, *runs)


@functools.lru_cache(1024)
def share(theirs: Split, mine: Split) -> float:
    """Of the tokens that we hold, the part that they hold too."""
    if theirs[1:] == mine[1:]:
        return float(theirs == mine)
    period = math.lcm(theirs.size * theirs.run, mine.size * mine.run)
    starts = np.arange(0, period, math.gcd(theirs.run, mine.run))
    return float(_holds(theirs, starts[_holds(mine, starts)]).mean())


def _holds(split: Split, tokens: np.ndarray) -> np.ndarray:
    holds: np.ndarray = tokens // split.run % split.size == split.rank
    return holds


def common_rows(
    sides: tuple[tuple[Tiling, tuple[Cut, ...], list[int]], ...], tokens: range, piece: int
) -> list[Selection]:
    """For sides that are split differently: on each, the rows of `tokens` that all of them hold."""
    starts = np.arange(tokens.start, tokens.stop, piece)
    for tiling, _, _ in sides:
        starts = starts[_holds(tiling.split, starts)]
    row_tokens = sides[0][0].row_tokens
    rows, count = piece // row_tokens, 0
    if len(starts):  # the last piece may be cut short
        count = (len(starts) - 1) * rows + sides[0][0].rows_in(min(piece, tokens.stop - starts[-1]))
    found = []
    for tiling, cuts, table in sides:
        (_, size, run), block_tokens = tiling.split, tiling.entry_tokens * tiling.entries
        block, token = np.divmod(starts // (size * run) * run + starts % run, block_tokens)
        ids = (np.array(table, int)[block] * block_tokens + token) // piece
        found.append(Selection(cuts, ids.tolist(), 0, int(count), rows * (rows < tiling.rows)))
    return found


# The multiples of an irrational number spread evenly, and fall into step with no block size.
_ROW_STRIDE, _HEAD_STRIDE = (math.sqrt(5) - 1) / 2, math.sqrt(2) - 1

Spot = tuple[int, int, int]  # the numbers of a cut, a row, and a head within the cut


def spots_in(selection: Selection, layout: Layout, most: int) -> list[Spot]:
    """They have its first and last rows, and every cut unless those are more than `most`."""
    cuts, rows = selection.cuts, selection.count
    widest = max(layout.tensors[cut.tensor].width for cut in cuts)
    everything = rows * sum(cut.heads for cut in cuts)
    count = max(2, min(most, limits.SAMPLE_SPOTS, limits.SAMPLE_BYTES // widest, everything))
    spots = []
    for number in range(count):
        cut = number * len(cuts) // count
        row = rows - 1 if number == count - 1 else int(number * _ROW_STRIDE % 1 * rows)
        spots.append((cut, row, int(number * _HEAD_STRIDE % 1 * cuts[cut].heads)))
    return list(dict.fromkeys(spots))


def select(selection: Selection, layout: Layout, spots: list[Spot]) -> list[Selection]:
    """Where the spots lie on one side."""
    found = []
    for cut, row, head in spots:
        tensor, first_head, _ = selection.cuts[cut]
        found.append(selection.part(layout, row, 1, (Cut(tensor, first_head + head, 1),)))
    return found
