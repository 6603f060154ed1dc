"""The rows of a pull's blocks that no read gives a meaning, and that are zeroed for that reason.

They would otherwise hold another request's KV, or another group's bytes, which may read as NaN.
There are three kinds:
- the rows after the last token, in the block that holds it;
- a window's first rows, if the prompt side no longer has them;
- all the rows of an optional tensor that the prompt side lacks.
"""

from collections.abc import Iterable

from pdkv.cache.layout import Cut, Layout, Selection, Tiling
from pdkv.plan.rows import blank_rows
from pdkv.plan.sources import Source

Unsupplied = list[tuple[Tiling, tuple[Cut, ...]]]


def unsupplied(layout: Layout, sources: Iterable[Source], groups: tuple[int, ...]) -> Unsupplied:
    """The tensors of some groups that no source has."""
    supplied = {pair.mine.tensor for source in sources for pair in source.cut_pairs}
    found = []
    for tiling, cuts in layout.whole_tensors.items():
        lacking = tuple(cut for cut in cuts if cut.tensor not in supplied)
        if lacking and tiling.group in groups:
            found.append((tiling, lacking))
    return found


def around(
    source: Source, table: list[int], blocks: range, shared: range, padding: int
) -> list[Selection]:
    """The rows that a source leaves blank in the `blocks`, which are given as a range of tokens.

    It has only the `shared` tokens. A staged read has put `padding` rows of zeroes after those.
    """
    tiling, cuts, blanks = source.here, source.columns[1], []
    if before := range(blocks.start, min(shared.start, blocks.stop)):
        blanks += blank_rows(tiling, cuts, table, before)
    if after := range(max(blocks.start, shared.stop), blocks.stop):
        blanks += blank_rows(tiling, cuts, table, after, skip=padding)
    return blanks
