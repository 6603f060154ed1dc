"""Decides what memory is registered with the library, and how peers are told of it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pdkv.cache.layout import MAX_ADDRESSES, MAX_REGISTERED_BYTES, PageSet, Plane
from pdkv.cache.memory import ALIGNMENT

# Only a reader that does not know `Layout.planes` shows this.
_NEEDS_PLANES = "it is registered by allocation, which only a newer pdkv can read in place"


class Pages(NamedTuple):
    """One page of every block, one after another."""

    address: int
    page_bytes: int
    tensors: tuple[tuple[int, int], ...]  # (tensor, byte offset) in a page
    allocation: range


class Regions(NamedTuple):
    """One registered cache: `nbytes` from each address, described as blocks of `unit` bytes."""

    addresses: list[int]
    nbytes: int
    unit: int


class Registration(NamedTuple):
    """What to register, and the fields of `Layout` that describe it."""

    regions: Sequence[Regions] = ()
    groups: tuple[PageSet, ...] = ()
    planes: tuple[Plane, ...] = ()
    unregistrable: str = ""


class _Region(NamedTuple):
    address: int
    nbytes: int
    members: list[Pages]

    def units(self) -> list[int]:
        """For each member, the largest unit in which the library can address its pages."""
        return [
            math.gcd(self.nbytes, each.page_bytes, each.address - self.address)
            for each in self.members
        ]


def register(pages: Sequence[Pages], num_blocks: int, *, align: bool) -> Registration:
    """With `align`, an allocation that has unaligned pages is one region, if that aligns it."""
    by_allocation = defaultdict(list)
    for each in pages:
        by_allocation[each.allocation].append(each)
    regions, whole = [], False
    for allocation, members in by_allocation.items():
        start = min(each.address for each in members) // ALIGNMENT * ALIGNMENT
        if align and start in allocation and any(each.address % ALIGNMENT for each in members):
            regions.append(_whole(start, members, num_blocks, allocation))
            whole = True
        else:
            regions += [_Region(at.address, num_blocks * at.page_bytes, [at]) for at in members]

    if len(regions) > MAX_ADDRESSES:
        why = f"it has {len(regions)} addresses, and the library takes {MAX_ADDRESSES}"
        return Registration(unregistrable=why)
    if (total := sum(region.nbytes for region in regions)) > MAX_REGISTERED_BYTES:
        why = f"it has {total} bytes, and the library takes {MAX_REGISTERED_BYTES}"
        return Registration(unregistrable=why)

    alike = defaultdict(list)
    for region in sorted(regions, key=lambda region: min(region.members[0].tensors)):
        alike[region.nbytes, math.gcd(*region.units())].append(region)
    caches = [Regions([each.address for each in same], *shape) for shape, same in alike.items()]
    if not whole:
        groups = tuple(
            PageSet(page_bytes, tuple(region.members[0].tensors for region in same))
            for (_, page_bytes), same in alike.items()
        )
        return Registration(caches, groups)
    planes = tuple(
        Plane(group, number, nbytes, each.address - address, each.page_bytes, each.tensors)
        for group, same in enumerate(alike.values())
        for number, (address, nbytes, members) in enumerate(same)
        for each in members
    )
    return Registration(caches, planes=planes, unregistrable=_NEEDS_PLANES)


def _whole(start: int, members: list[Pages], num_blocks: int, allocation: range) -> _Region:
    """A unit must divide the region, so take spare bytes of the allocation if that helps."""
    needed = max(each.address + num_blocks * each.page_bytes for each in members) - start
    best = {math.gcd(each.page_bytes, each.address - start) for each in members}
    sizes = sorted(needed + -needed % unit for unit in {1, math.lcm(*best), *best})

    def units_per_block(region: _Region) -> int:
        return sum(at.page_bytes // unit for at, unit in zip(members, region.units(), strict=True))

    fitting = [_Region(start, size, members) for size in sizes if start + size <= allocation.stop]
    return min(fitting, key=units_per_block)
