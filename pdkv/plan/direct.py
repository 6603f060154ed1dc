"""Works out whether a source can be read straight from its blocks into ours, and how.

The library knows nothing of tensors. It copies equal units of registered regions, by their ids, and
never checks that the two sides mean the same by them. So a direct read is right only if each of our
pages has a twin there: a page of the same size, with the same heads of the same tensors at the same
offsets. If any page lacks a twin, the source must be staged.

With all the twins found, each pair gets the largest unit by which the library can address both.
Neighbouring regions that are read alike are then joined, so that they need only one call.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pdkv.cache.layout import Cut, Layout, Plane, Units
from pdkv.plan.checks import IncompatibleError, name_of, same
from pdkv.plan.rows import piece_tokens

_MOST_UNITS = 4096  # in one page, since a call must list the id of every unit


class CutPair(NamedTuple):
    """The same heads of the same tensor, as each side numbers them."""

    theirs: Cut
    mine: Cut
    row_bytes: int


class RegionPair(NamedTuple):
    """Regions of a bank there, and the regions here that one `pull_blocks` can read them into."""

    src_bank: int
    src_regions: range
    dst_bank: int
    dst_regions: range
    units: Units


def pair_regions(
    mine: Layout, theirs: Layout, cut_pairs: tuple[CutPair, ...]
) -> tuple[RegionPair, ...]:
    """How to read the cuts directly. If they cannot be, IncompatibleError says why."""
    _check_tensors_are_alike(mine, theirs, cut_pairs)
    # Planes that differ only in where they start within their regions are read together.
    starts: dict[RegionPair, list[tuple[int, int]]] = defaultdict(list)
    for src, dst in _twin_planes(mine, theirs, cut_pairs):
        # If the unit did not divide the source's region, the library would cut the last run short.
        unit = math.gcd(
            math.gcd(src.region_bytes, src.start, src.page_bytes, src.gap),
            math.gcd(dst.region_bytes, dst.start, dst.page_bytes, dst.gap),
        )
        if dst.page_bytes > _MOST_UNITS * unit:
            raise IncompatibleError(
                f"the pages of {_first_tensor(mine, dst)} are aligned to only {unit} bytes"
            )
        gaps = (src.gap // unit, dst.gap // unit)
        pair = RegionPair(
            src_bank=src.bank,
            src_regions=range(src.region, src.region + 1),
            dst_bank=dst.bank,
            dst_regions=range(dst.region, dst.region + 1),
            units=Units(unit, per_page=dst.page_bytes // unit, starts=(), gaps=gaps),
        )
        starts[pair].append((src.start // unit, dst.start // unit))
    return _join_neighbours(
        pair._replace(units=pair.units._replace(starts=tuple(of_planes)))
        for pair, of_planes in starts.items()
    )


def _check_tensors_are_alike(mine: Layout, theirs: Layout, cut_pairs: tuple[CutPair, ...]) -> None:
    """Both sides must be registered, and hold the same tokens and heads in the same order."""
    for side, layout in (("prompt", theirs), ("decode", mine)):
        if not layout.planes:
            raise IncompatibleError(f"the {side} cache is not registered: {layout.unregistrable}")
    there = theirs.tilings[cut_pairs[0].theirs.tensor]
    here = mine.tilings[cut_pairs[0].mine.tensor]
    same("block_size", there.entry_tokens, here.entry_tokens)
    if piece_tokens(there, here) not in (0, here.entry_tokens):
        raise IncompatibleError("the two sides split the tokens of one block differently")
    for pair in cut_pairs:
        their_tensor = theirs.tensors[pair.theirs.tensor]
        my_tensor = mine.tensors[pair.mine.tensor]
        where = f" in {name_of(my_tensor)}"
        same("dtype", their_tensor.dtype, my_tensor.dtype, where)
        same("kv_heads", their_tensor.heads, my_tensor.heads, where)
        for cut in (pair.theirs, pair.mine):
            same("the range of heads", (cut.head, cut.heads), (0, my_tensor.heads), where)
        same(
            "layout (token and head strides)",
            (their_tensor.token_stride, their_tensor.head_stride),
            (my_tensor.token_stride, my_tensor.head_stride),
            where,
        )


def _twin_planes(
    mine: Layout, theirs: Layout, cut_pairs: tuple[CutPair, ...]
) -> Iterator[tuple[Plane, Plane]]:
    """Their plane and ours, for each of our planes that holds any of the cuts."""
    their_number = {pair.mine.tensor: pair.theirs.tensor for pair in cut_pairs}
    their_planes = {(plane.page_bytes, plane.tensors): plane for plane in theirs.planes}
    for plane in mine.planes:
        if not any(tensor in their_number for tensor, _ in plane.tensors):
            continue
        # A tensor that is not among the cuts becomes -1, which no plane of theirs has.
        wanted = tuple((their_number.get(tensor, -1), offset) for tensor, offset in plane.tensors)
        twin = their_planes.get((plane.page_bytes, wanted))
        if twin is None:
            raise IncompatibleError(
                f"the two sides pack {_first_tensor(mine, plane)} into different pages"
            )
        yield twin, plane


def _first_tensor(layout: Layout, plane: Plane) -> str:
    number, _ = plane.tensors[0]
    return name_of(layout.tensors[number])


def _join_neighbours(pairs: Iterable[RegionPair]) -> tuple[RegionPair, ...]:
    """Join pairs whose regions follow each other on both sides, and whose units are the same."""
    by_end: dict[tuple[int, int, int, int, Units], RegionPair] = {}
    for pair in pairs:
        src_bank, src, dst_bank, dst, units = pair
        before = by_end.pop((src_bank, src.start, dst_bank, dst.start, units), None)
        if before:
            src = range(before.src_regions.start, src.stop)
            dst = range(before.dst_regions.start, dst.stop)
        joined = RegionPair(src_bank, src, dst_bank, dst, units)
        by_end[src_bank, src.stop, dst_bank, dst.stop, units] = joined
    return tuple(by_end.values())
