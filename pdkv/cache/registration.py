"""Decides what memory is registered with the library, and how peers are told of it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pdkv.cache.layout import MAX_ADDRESSES, MAX_REGISTERED_BYTES, Plane, Tiling
from pdkv.cache.memory import ALIGNMENT
from pdkv.cache.placed import Placed


class Pages(NamedTuple):
    """One page of every block, at equal distances."""

    address: int
    page_bytes: int
    stride: int
    end: int  # of the last page
    tensors: tuple[tuple[int, int], ...]  # (tensor, byte offset) in a page
    allocation: range


class Bank(NamedTuple):
    """One registered cache: `nbytes` from each address, described as blocks of `unit` bytes."""

    addresses: list[int]
    nbytes: int
    unit: int


class Registration(NamedTuple):
    """What to register, and the fields of `Layout` that describe it."""

    banks: Sequence[Bank] = ()
    planes: tuple[Plane, ...] = ()
    unregistrable: str = ""


class _Region(NamedTuple):
    address: int
    nbytes: int
    members: list[Pages]

    def units(self) -> list[int]:
        """For each member, the largest unit in which the library can address its pages."""
        return [
            math.gcd(self.nbytes, each.page_bytes, each.stride, each.address - self.address)
            for each in self.members
        ]


def register(
    placed: Sequence[Placed], tilings: Sequence[Tiling], *, by_allocation: bool
) -> Registration:
    """`pull_blocks` knows no strides, so pages are what is registered, and not tensors.

    A page is a run of memory that one block of one or more tensors fills exactly. With
    `by_allocation`, each allocation is one region, and there may be gaps between the pages.
    """
    pages = []
    for numbers in _runs(placed, tilings):
        members = [placed[number] for number in numbers]
        first, start = members[0], members[0].memory.address
        size = max(each.memory.address + each.span(1) for each in members) - start
        filled = sum(math.prod(each.memory.shape[1:]) * each.memory.itemsize for each in members)
        stride = first.block_stride
        if filled != size or size > stride or (size < stride and not by_allocation):
            return Registration(unregistrable=f"the blocks of {first} are padded or not contiguous")
        end = start + (first.memory.shape[0] - 1) * stride + size
        offsets = tuple((number, placed[number].memory.address - start) for number in numbers)
        pages.append(Pages(start, size, stride, end, offsets, first.memory.allocation))
    return _regions(pages, align=placed[0].memory.device != "cpu", whole=by_allocation)


def _runs(placed: Sequence[Placed], tilings: Sequence[Tiling]) -> list[list[int]]:
    """The tensors whose first blocks touch each other, and which are tiled alike."""
    runs: list[list[int]] = []
    growing: dict[tuple[Tiling, int, range], tuple[list[int], int]] = {}  # each with its end
    for number, each in sorted(enumerate(placed), key=lambda pair: pair[1].memory.address):
        address, key = (
            each.memory.address,
            (tilings[number], each.block_stride, each.memory.allocation),
        )
        run, end = growing.get(key, ([], -1))
        if address > end or address >= placed[run[0]].memory.address + each.block_stride:
            runs.append(run := [])
        run.append(number)
        growing[key] = run, max(end, address + each.span(1))
    return sorted(runs, key=min)


def _regions(pages: Sequence[Pages], *, align: bool, whole: bool) -> Registration:
    """With `whole`, each allocation is one region. With `align` it is, if that aligns its pages."""
    by_allocation = defaultdict(list)
    for each in pages:
        by_allocation[each.allocation].append(each)
    regions = []
    for allocation, members in by_allocation.items():
        first = min(each.address for each in members)
        start = first // ALIGNMENT * ALIGNMENT
        if align and start in allocation and any(each.address % ALIGNMENT for each in members):
            regions.append(_whole(start, members, allocation))
        elif whole:
            regions.append(_whole(first, members, allocation))
        else:
            regions += [_Region(at.address, at.end - at.address, [at]) for at in members]

    if len(regions) > MAX_ADDRESSES:
        why = f"it has {len(regions)} addresses, and the library takes {MAX_ADDRESSES}"
        return Registration(unregistrable=why)
    if (total := sum(region.nbytes for region in regions)) > MAX_REGISTERED_BYTES:
        why = f"it has {total} bytes, and the library takes {MAX_REGISTERED_BYTES}"
        return Registration(unregistrable=why)

    alike = defaultdict(list)
    for region in sorted(regions, key=lambda region: min(region.members[0].tensors)):
        alike[region.nbytes, math.gcd(*region.units())].append(region)
    caches = [Bank([each.address for each in same], *shape) for shape, same in alike.items()]
    planes = tuple(
        Plane(
            bank,
            number,
            nbytes,
            each.address - address,
            each.page_bytes,
            each.tensors,
            each.stride - each.page_bytes,
        )
        for bank, same in enumerate(alike.values())
        for number, (address, nbytes, members) in enumerate(same)
        for each in members
    )
    return Registration(caches, planes)


def _whole(start: int, members: list[Pages], allocation: range) -> _Region:
    """A unit must divide the region, so take spare bytes of the allocation if that helps."""
    needed = max(each.end for each in members) - start
    best = {math.gcd(each.page_bytes, each.stride, each.address - start) for each in members}
    sizes = sorted(needed + -needed % unit for unit in {1, math.lcm(*best), *best})

    def units_per_block(region: _Region) -> int:
        return sum(at.page_bytes // unit for at, unit in zip(members, region.units(), strict=True))

    fitting = [_Region(start, size, members) for size in sizes if start + size <= allocation.stop]
    return min(fitting, key=units_per_block)
