"""Decides what memory is registered with the library, so that blocks can be read directly.

The library sees a registered region as a row of equal units, and knows nothing of strides. An
engine's tensors are often strided views: K and V may alternate within one buffer, say. So what is
registered is not tensors. It is worked out from their addresses, in three steps:

1. Tensors whose blocks touch each other in memory share a page, which is a run of memory that one
   block fills exactly. That page of every block, at equal distances, is a plane.
2. A plane is registered as a region of its own, or all the planes of an allocation as one region.
3. Regions of the same size and unit form a bank, which is one registered cache to the library.

Peers are told where each plane lies in which region, and never an address. A cache that has no
such pages, or that exceeds the library's limits, is not registered, and all its pulls are staged.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pdkv.cache.layout import MAX_ADDRESSES, MAX_REGISTERED_BYTES, Plane, Tiling
from pdkv.cache.memory import ALIGNMENT
from pdkv.cache.placed import Placed


class Bank(NamedTuple):
    """Regions that are registered together: `nbytes` from each address, in units of `unit`."""

    addresses: list[int]
    nbytes: int
    unit: int


class Registration(NamedTuple):
    """What to register, and the fields of `Layout` that describe it."""

    banks: Sequence[Bank] = ()
    planes: tuple[Plane, ...] = ()
    unregistrable: str = ""


class _PlacedPlane(NamedTuple):
    """A plane, by its addresses in this process."""

    address: int  # of the first page
    end: int  # of the last page
    page_bytes: int
    stride: int  # from one page to the next
    tensors: tuple[tuple[int, int], ...]  # (tensor, byte offset) in a page
    allocation: range

    def unit(self, region_address: int) -> int:
        """The largest unit that addresses all its pages, in a region that starts there."""
        return math.gcd(self.page_bytes, self.stride, self.address - region_address)


class _Region(NamedTuple):
    address: int
    nbytes: int
    planes: list[_PlacedPlane]

    def unit(self, plane: _PlacedPlane) -> int:
        """The largest unit that addresses the plane's pages, and also divides the region."""
        return math.gcd(plane.unit(self.address), self.nbytes)

    def ids_per_block(self) -> int:
        return sum(plane.page_bytes // self.unit(plane) for plane in self.planes)


def register(
    placed: Sequence[Placed], tilings: Sequence[Tiling], *, by_allocation: bool
) -> Registration:
    """What to register for some tensors.

    With `by_allocation`, each allocation is one region, and there may be gaps between pages.
    """
    planes = []
    for numbers in _tensors_by_page(placed, tilings):
        plane = _plane_of(placed, numbers)
        if plane is None or (plane.page_bytes < plane.stride and not by_allocation):
            why = f"the blocks of {placed[numbers[0]]} are padded or not contiguous"
            return Registration(unregistrable=why)
        planes.append(plane)

    on_device = placed[0].memory.device != "cpu"
    regions = _regions(planes, align=on_device, by_allocation=by_allocation)
    if len(regions) > MAX_ADDRESSES:
        why = f"it has {len(regions)} addresses, and the library takes {MAX_ADDRESSES}"
        return Registration(unregistrable=why)
    total = sum(region.nbytes for region in regions)
    if total > MAX_REGISTERED_BYTES:
        why = f"it has {total} bytes, and the library takes {MAX_REGISTERED_BYTES}"
        return Registration(unregistrable=why)
    return _in_banks(regions)


@dataclass
class _GrowingPage:
    """The first page of a plane, while its tensors are being found."""

    address: int
    end: int
    tensors: list[int]


def _tensors_by_page(placed: Sequence[Placed], tilings: Sequence[Tiling]) -> list[list[int]]:
    """The numbers of the tensors that share each page, in the order of their addresses.

    Tensors share a page if they are tiled alike and their first blocks touch each other.
    """
    pages = []
    latest: dict[tuple[Tiling, int, range], _GrowingPage] = {}
    for number in sorted(range(len(placed)), key=lambda number: placed[number].memory.address):
        tensor = placed[number]
        address = tensor.memory.address
        kind = (tilings[number], tensor.block_stride, tensor.memory.allocation)
        page = latest.get(kind)
        if page is None or address > page.end or address >= page.address + tensor.block_stride:
            page = _GrowingPage(address, end=address, tensors=[])
            pages.append(page)
            latest[kind] = page
        page.tensors.append(number)
        page.end = max(page.end, address + tensor.span(1))
    return sorted((page.tensors for page in pages), key=min)


def _plane_of(placed: Sequence[Placed], numbers: list[int]) -> _PlacedPlane | None:
    """The plane of tensors that share a page. None if one block of them is no solid run."""
    tensors = [placed[number] for number in numbers]
    first = tensors[0]
    address = first.memory.address
    page_bytes = max(each.memory.address + each.span(1) for each in tensors) - address
    filled = sum(math.prod(each.memory.shape[1:]) * each.memory.itemsize for each in tensors)
    if filled != page_bytes or page_bytes > first.block_stride:
        return None
    return _PlacedPlane(
        address=address,
        end=address + (first.memory.shape[0] - 1) * first.block_stride + page_bytes,
        page_bytes=page_bytes,
        stride=first.block_stride,
        tensors=tuple((number, placed[number].memory.address - address) for number in numbers),
        allocation=first.memory.allocation,
    )


def _regions(planes: list[_PlacedPlane], *, align: bool, by_allocation: bool) -> list[_Region]:
    """A region for each plane, or with `by_allocation` for each allocation.

    With `align`, planes that are not aligned also share one region, if their allocation has an
    aligned address before them at which that region can start.
    """
    planes_in = defaultdict(list)
    for plane in planes:
        planes_in[plane.allocation].append(plane)
    regions = []
    for allocation, members in planes_in.items():
        lowest = min(plane.address for plane in members)
        aligned = lowest // ALIGNMENT * ALIGNMENT
        if align and aligned in allocation and any(each.address % ALIGNMENT for each in members):
            regions.append(_shared_region(aligned, members, allocation))
        elif by_allocation:
            regions.append(_shared_region(lowest, members, allocation))
        else:
            for plane in members:
                regions.append(_Region(plane.address, plane.end - plane.address, [plane]))
    return regions


def _shared_region(address: int, planes: list[_PlacedPlane], allocation: range) -> _Region:
    """One region from `address` that covers all the planes.

    Larger units mean fewer ids in a call, but a unit must divide the region. So the region takes
    some spare bytes of the allocation at its end, if that allows larger units.
    """
    needed = max(plane.end for plane in planes) - address
    units = {plane.unit(address) for plane in planes}
    sizes = sorted(needed + -needed % unit for unit in {1, math.lcm(*units), *units})
    choices = [
        _Region(address, size, planes) for size in sizes if address + size <= allocation.stop
    ]
    return min(choices, key=_Region.ids_per_block)


def _in_banks(regions: list[_Region]) -> Registration:
    """Regions go in the order of their tensors, so that two like caches number them alike."""
    by_size_and_unit = defaultdict(list)
    for region in sorted(regions, key=lambda region: min(region.planes[0].tensors)):
        unit = math.gcd(*(region.unit(plane) for plane in region.planes))
        by_size_and_unit[region.nbytes, unit].append(region)
    banks = []
    planes = []
    for bank, ((nbytes, unit), members) in enumerate(by_size_and_unit.items()):
        banks.append(Bank([region.address for region in members], nbytes, unit))
        for number, region in enumerate(members):
            planes += [
                Plane(
                    bank=bank,
                    region=number,
                    region_bytes=nbytes,
                    start=plane.address - region.address,
                    page_bytes=plane.page_bytes,
                    tensors=plane.tensors,
                    gap=plane.stride - plane.page_bytes,
                )
                for plane in region.planes
            ]
    return Registration(banks, tuple(planes))
