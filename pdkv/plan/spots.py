"""A sample of a wave: single heads of single rows, spread over its tensors, tokens and heads."""

import math

from pdkv.cache.layout import Cut, Layout, Selection
from pdkv.settings import limits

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
