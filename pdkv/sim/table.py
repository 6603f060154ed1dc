"""The caches that an instance has registered, within the library's documented limits.

The library registers each tensor's memory once, by its address and size. A later cache over the
same tensors is a *view*: it gives them another shape, counts towards no limit, works over links
that already exist, and ends with the cache that registered them.
"""

import threading
from collections.abc import Iterable
from itertools import pairwise
from typing import Annotated, NamedTuple

import msgspec

from pdkv import _native
from pdkv.sim.caches import Cache, CacheDesc, Placement
from pdkv.sim.codes import UINT64, LLMException, check_int, check_type, invalid
from pdkv.status import Status

MAX_ADDRESSES = 240
MAX_BYTES = 50 * 2**30
_MAX_DIMENSIONS = 31

Positive = Annotated[int, msgspec.Meta(gt=0)]


class Entry(msgspec.Struct, frozen=True):
    """One cache, as a peer learns of it."""

    cache_id: int
    model_id: int | None
    accessible: bool
    addresses: Annotated[tuple[Positive, ...], msgspec.Meta(min_length=1)]
    size: Positive  # of one tensor
    stride: Positive  # of one block


class LocalCache(NamedTuple):
    entry: Entry
    tensors: _native.Tensors
    # The ids of the caches that first registered these tensors: its own id, unless it is a view.
    owners: frozenset[int]


def _regions(entries: Iterable[Entry]) -> list[tuple[int, int]]:
    """The address and size of each distinct tensor, in order of address."""
    return sorted({(address, entry.size) for entry in entries for address in entry.addresses})


class Table:
    """An instance's caches. Any thread may read `caches`, which is replaced and never changed."""

    def __init__(self, server: _native.Server, refusal: Status) -> None:
        self.refusal = refusal  # this backend's status for an overlap, or for memory in use
        self.caches: dict[int, LocalCache] = {}
        self.last_id = 0
        self._server = server
        self._lock = threading.Lock()

    def entries(self) -> list[Entry]:
        return [local.entry for local in self.caches.values()]

    def add(
        self,
        desc: CacheDesc,
        addrs: list[int],
        *,
        model_id: int | None,
        accessible: bool | None,
    ) -> Cache:
        _check_registration(desc, addrs, accessible)
        if accessible is None:
            accessible = desc.placement is Placement.DEVICE
        with self._lock:
            cache_id = self.last_id + 1
            entry = Entry(
                cache_id=cache_id,
                model_id=model_id,
                accessible=accessible,
                addresses=tuple(addrs),
                size=desc.size,
                stride=desc.size // desc.shape[0],
            )
            _check_limits(_regions([*self.entries(), entry]), self.refusal)
            local = LocalCache(entry, _native.Tensors(addrs, entry.size), self._owners(entry))
            self._replace({**self.caches, cache_id: local})
            self.last_id = cache_id
        return Cache(cache_id, desc, list(addrs))

    def _owners(self, entry: Entry) -> frozenset[int]:
        first_by_region: dict[tuple[int, int], int] = {}
        for other in self.entries():  # oldest first
            if other.accessible and entry.accessible:
                for region in _regions([other]):
                    first_by_region.setdefault(region, other.cache_id)
        regions = _regions([entry])
        return frozenset(first_by_region.get(region, entry.cache_id) for region in regions)

    def owns_memory(self, cache_id: int) -> bool:
        """Whether links may use memory that this cache registered. A view has registered none."""
        local = self.caches.get(cache_id)
        return local is not None and local.entry.accessible and cache_id in local.owners

    def remove(self, cache_id: int) -> None:
        """Removes a cache, and every view of the memory that it registered."""
        with self._lock:
            kept = {}
            for other_id, other in self.caches.items():
                if other_id != cache_id and cache_id not in other.owners:
                    kept[other_id] = other
            self._replace(kept)

    def clear(self) -> None:
        with self._lock:
            self._replace({})

    def _replace(self, caches: dict[int, LocalCache]) -> None:
        self._server.expose(_regions(c.entry for c in caches.values() if c.entry.accessible))
        self.caches = caches


def _check_registration(desc: CacheDesc, addrs: list[int], accessible: bool | None) -> None:
    check_type("cache_desc", desc, CacheDesc)
    check_type("addrs", addrs, list)
    check_type("remote_accessible", accessible, bool, type(None))
    for address in addrs:
        check_int("an entry of addrs", address, UINT64)
    if not addrs or len(addrs) != desc.num_tensors:
        raise invalid(f"addrs has {len(addrs)} entries for {desc.num_tensors} tensors")
    if min(desc.shape) < 1 or len(desc.shape) > _MAX_DIMENSIONS:
        raise invalid(f"shape {desc.shape} needs 1 to {_MAX_DIMENSIONS} positive dimensions")
    for address in addrs:
        if desc.size not in UINT64 or not _native.is_mapped(address, desc.size):
            raise invalid(f"there are not {desc.size} bytes of memory at address {address:#x}")


def _check_limits(regions: list[tuple[int, int]], refusal: Status) -> None:
    for (first, size), (second, _) in pairwise(regions):
        if first + size > second:
            raise LLMException(
                f"the registered tensors at {first:#x} and {second:#x} overlap", status_code=refusal
            )
    total = sum(size for _, size in regions)
    if len(regions) > MAX_ADDRESSES or total > MAX_BYTES:
        raise LLMException(
            f"that would register {len(regions)} addresses and {total} bytes, but the limits are "
            f"{MAX_ADDRESSES} addresses and {MAX_BYTES} bytes",
            status_code=Status.FAILED,
        )
