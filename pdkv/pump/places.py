"""Where a cache's tensors lie, in the form that native code takes."""

from typing import Any, NamedTuple

from pdkv import _native
from pdkv.cache.kv_cache import KVCache
from pdkv.cache.layout import FLOATS, TensorLayout
from pdkv.cache.memory import memory_of
from pdkv.cache.quantising import Quantiser


class QuantiserPlace(NamedTuple):
    values: int  # the dtype's place in FLOATS
    arithmetic: int  # likewise
    multipliers: int  # an address on the host
    offsets: int  # likewise, or 0 if they are all 0


class TensorPlace(NamedTuple):
    """A tensor seen as [entry, row, head, `width` bytes]. Strides are in bytes.

    In the NZ order each of a head's `lanes` counts as a head here.
    """

    allocation: int  # its number in `allocations_of`
    address: int
    entry_stride: int
    row_stride: int
    head_stride: int
    entries: int
    rows: int
    heads: int
    width: int
    lanes: int
    quantiser: QuantiserPlace | None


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
            head_stride=tensor.head_stride // tensor.lanes,
            entries=placed.memory.shape[0],
            rows=tensor.tiling.rows,
            heads=tensor.heads * tensor.lanes,
            width=tensor.width // tensor.lanes,
            lanes=tensor.lanes,
            quantiser=_quantiser_place(tensor, quantiser),
        )
        for placed, tensor, quantiser in zip(
            cache._placed, cache._layout.tensors, cache._quantisers.of_tensors, strict=True
        )
    ]


def _quantiser_place(tensor: TensorLayout, quantiser: Quantiser | None) -> QuantiserPlace | None:
    if quantiser is None or not tensor.can_be_quantised:
        return None
    multipliers, offsets = quantiser.numbers
    return QuantiserPlace(
        values=FLOATS.index(tensor.dtype),
        arithmetic=FLOATS.index(quantiser.arithmetic),
        multipliers=multipliers.ctypes.data,
        offsets=offsets.ctypes.data if offsets.any() else 0,
    )


def host_copier(cache: KVCache, staging: Any) -> _native.Copier:
    """A copier for a cache in host memory. The caller must keep `cache` and `staging` alive."""
    return _native.host_copier(
        places_of(cache), memory_of("staging", staging).address, len(staging)
    )
