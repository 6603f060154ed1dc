"""Where a cache's tensors lie, in the form that native code takes."""

from typing import Any, NamedTuple

from pdkv import _native
from pdkv.cache.kv_cache import KVCache
from pdkv.cache.memory import memory_of


class TensorPlace(NamedTuple):
    """A tensor seen as [entry, row, head, `width` bytes]. Strides are in bytes."""

    allocation: int  # its number in `allocations_of`
    address: int
    entry_stride: int
    row_stride: int
    head_stride: int
    entries: int
    rows: int
    heads: int
    width: int


def allocations_of(cache: KVCache) -> list[range]:
    """The addresses of each allocation that holds some of the cache's tensors."""
    return list(dict.fromkeys(placed.memory.allocation for placed in cache._placed))


def places_of(cache: KVCache) -> list[TensorPlace]:
    numbers = {allocation: number for number, allocation in enumerate(allocations_of(cache))}
    return [
        TensorPlace(
            allocation=numbers[placed.memory.allocation],
            address=placed.memory.address,
            entry_stride=placed.block_stride,
            row_stride=tensor.token_stride,
            head_stride=tensor.head_stride,
            entries=placed.memory.shape[0],
            rows=tensor.tiling.rows,
            heads=tensor.heads,
            width=tensor.width,
        )
        for placed, tensor in zip(cache._placed, cache._layout.tensors, strict=True)
    ]


def host_copier(cache: KVCache, staging: Any) -> _native.Copier:
    """A copier for a cache in host memory. The caller must keep `cache` and `staging` alive."""
    return _native.host_copier(
        places_of(cache), memory_of("staging", staging).address, len(staging)
    )
