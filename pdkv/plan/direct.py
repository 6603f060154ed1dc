"""Whether a source can be read in place, and with which calls."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from pdkv.cache.layout import Cut, Layout, Units
from pdkv.plan.checks import IncompatibleError, name_of, same
from pdkv.plan.rows import piece_tokens

_MOST_UNITS = 4096  # in one page; each is an id in the call


class RegionPair(NamedTuple):
    """Regions of a bank there, and the regions here that one `pull_blocks` can read them into."""

    src_bank: int
    src_regions: range
    dst_bank: int
    dst_regions: range
    units: Units


class CutPair(NamedTuple):
    """The same heads of the same tensor, as each side counts them."""

    theirs: Cut
    mine: Cut
    row_bytes: int


def pair_regions(
    mine: Layout, theirs: Layout, cut_pairs: tuple[CutPair, ...]
) -> tuple[RegionPair, ...]:
    """The library compares nothing, so each page is shown to be the same, byte for byte."""
    for side, layout in (("prompt", theirs), ("decode", mine)):
        if not layout.planes:
            raise IncompatibleError(f"the {side} cache is not registered: {layout.unregistrable}")
    there, here = theirs.tilings[cut_pairs[0].theirs.tensor], mine.tilings[cut_pairs[0].mine.tensor]
    same("block_size", there.entry_tokens, here.entry_tokens)
    if piece_tokens(there, here) not in (0, here.entry_tokens):
        raise IncompatibleError("the two sides split the tokens of one block differently")
    twins = {}
    for pair in cut_pairs:
        ours, other = mine.tensors[pair.mine.tensor], theirs.tensors[pair.theirs.tensor]
        where = f" in {name_of(ours)}"
        same("kv_heads", other.heads, ours.heads, where)
        for cut in (pair.theirs, pair.mine):
            same("the range of heads", cut[1:], (0, ours.heads), where)
        strides = [(each.token_stride, each.head_stride) for each in (other, ours)]
        same("layout (token and head strides)", strides[0], strides[1], where)
        twins[pair.mine.tensor] = pair.theirs.tensor

    their_planes = {(plane.page_bytes, plane.tensors): plane for plane in theirs.planes}
    starts = defaultdict(list)
    for dst in mine.planes:
        if not any(tensor in twins for tensor, _ in dst.tensors):
            continue
        wanted = tuple((twins.get(tensor, -1), offset) for tensor, offset in dst.tensors)
        where = name_of(mine.tensors[dst.tensors[0][0]])
        if (src := their_planes.get((dst.page_bytes, wanted))) is None:
            raise IncompatibleError(f"the two sides pack {where} into different pages")
        # If the unit did not divide the source's region, the library would cut the last run short.
        unit = math.gcd(dst.page_bytes, src.start, dst.start, src.region_bytes, dst.region_bytes)
        unit = math.gcd(unit, src.gap, dst.gap)
        if dst.page_bytes > _MOST_UNITS * unit:
            raise IncompatibleError(f"the pages of {where} are aligned to only {unit} bytes")
        ends = src.bank, src.region, dst.bank, dst.region
        shape = unit, dst.page_bytes // unit, (src.gap // unit, dst.gap // unit)
        starts[ends, shape].append((src.start // unit, dst.start // unit))
    return _merged(
        (ends, Units(unit, count, tuple(each), gaps))
        for (ends, (unit, count, gaps)), each in starts.items()
    )


def _merged(reads: Iterable[tuple[tuple[int, int, int, int], Units]]) -> tuple[RegionPair, ...]:
    """One call serves regions that follow each other on both sides, and are read alike."""
    calls: dict[tuple[int, int, int, int, Units], RegionPair] = {}
    for (src_bank, src, dst_bank, dst), units in reads:
        before = calls.pop((src_bank, src, dst_bank, dst, units), None)
        first = (before.src_regions.start, before.dst_regions.start) if before else (src, dst)
        calls[src_bank, src + 1, dst_bank, dst + 1, units] = RegionPair(
            src_bank, range(first[0], src + 1), dst_bank, range(first[1], dst + 1), units
        )
    return tuple(calls.values())
