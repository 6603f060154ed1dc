"""Where the bytes of a cut lie, for the copiers."""

from collections.abc import Iterable
from typing import NamedTuple

from pdkv.cache.kv_cache import KVCache
from pdkv.cache.layout import Cut


class Strides(NamedTuple):
    """A cut as [block, row, head, byte]: its first byte, three strides, and the last two sizes."""

    address: int
    block: int
    row: int
    head: int
    heads: int
    width: int


def strides_of(cache: KVCache, cuts: Iterable[Cut]) -> list[Strides]:
    found = []
    for number, head, heads in cuts:
        placed, tensor = cache._placed[number], cache._layout.tensors[number]
        address = placed.memory.address + head * tensor.head_stride
        strides = placed.block_stride, tensor.token_stride, tensor.head_stride
        found.append(Strides(address, *strides, heads, tensor.width))
    return found
