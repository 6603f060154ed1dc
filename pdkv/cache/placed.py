"""The caller's tensors in memory, and the checks that no write to one can harm another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pdkv.cache.groups import CacheTensor
from pdkv.cache.memory import Memory, bytes_at
from pdkv.errors import InvalidArgumentError


@dataclass(frozen=True)
class Placed:
    """One of the caller's tensors, with its place in the cache and in memory."""

    layer: str
    index: int
    given: CacheTensor
    memory: Memory
    group: int

    def __str__(self) -> str:
        return f"tensor {self.index} of layer {self.layer!r}"

    @property
    def num_blocks(self) -> int:
        return self.memory.shape[0] // self.given.kernel_blocks

    @property
    def block_stride(self) -> int:
        """The bytes from one entry of axis 0 to the next."""
        if self.memory.shape[0] == 1:  # then the stride is arbitrary, and may be too small
            return max(self.memory.strides[0], self.span(1))
        return self.memory.strides[0]

    def span(self, axis: int) -> int:
        """The bytes that the axes from `axis` on cover, with any gaps among them."""
        memory = self.memory
        axes = zip(memory.shape[axis:], memory.strides[axis:], strict=True)
        return memory.itemsize + sum((size - 1) * stride for size, stride in axes)


def count_blocks(placed: Sequence[Placed]) -> dict[int, int]:
    """The number of blocks in each group that has a tensor. Tensors that disagree are refused."""
    first_of_group: dict[int, Placed] = {}
    for tensor in placed:
        _check_shape(tensor)
        first = first_of_group.setdefault(tensor.group, tensor)
        if tensor.num_blocks != first.num_blocks:
            raise InvalidArgumentError(
                f"{tensor} has {tensor.num_blocks} blocks, but {first} has {first.num_blocks}"
            )
        if tensor.memory.device != placed[0].memory.device:
            raise InvalidArgumentError(
                f"{tensor} is on {tensor.memory.device}, but {placed[0]} is on "
                f"{placed[0].memory.device}"
            )
        _check_strides(tensor)
    return {group: first.num_blocks for group, first in first_of_group.items()}


def _check_shape(tensor: Placed) -> None:
    shape = tensor.memory.shape
    if len(shape) < 2 or 0 in shape:
        raise InvalidArgumentError(
            f"{tensor} has shape {shape}; it needs blocks on axis 0 and values in them"
        )
    if shape[0] % tensor.given.kernel_blocks:
        raise InvalidArgumentError(
            f"{tensor} has {shape[0]} entries on axis 0, which is no multiple of "
            f"kernel_blocks={tensor.given.kernel_blocks}"
        )


def _check_strides(tensor: Placed) -> None:
    """Each axis must step past all that the axes with smaller strides span."""
    memory = tensor.memory
    spanned = memory.itemsize
    for stride, size in sorted(zip(memory.strides, memory.shape, strict=True)):
        if size > 1 and stride < spanned:
            raise InvalidArgumentError(
                f"{tensor} has strides {memory.strides} (bytes), which run backwards or overlap"
            )
        spanned += (size - 1) * stride


class _Extent(NamedTuple):
    tensor: Placed
    end: int  # the address after its last byte
    view: Any  # of its bytes, for NumPy to find overlaps in


def find_pools(placed: Sequence[Placed], groups: int) -> list[int]:
    """A number for each group, which is the same for groups that share memory.

    Two tensors may share bytes only if they are in different groups, and only at equal block ids.
    A caller never gives one id to two such groups, so a write to one cannot harm the other.
    """
    pools = list(range(groups))
    earlier: list[_Extent] = []  # the tensors that start before this one and reach into it
    for tensor in sorted(placed, key=lambda tensor: tensor.memory.address):
        memory = tensor.memory
        view = bytes_at(memory.address, (*memory.shape, memory.itemsize), (*memory.strides, 1))
        earlier = [extent for extent in earlier if extent.end > memory.address]
        for other, _, other_view in earlier:
            joined = (pools[tensor.group], pools[other.group])
            may_share = tensor.group != other.group and _blocks_coincide(other, tensor)
            if may_share and joined[0] == joined[1]:
                continue  # the slow test below could tell us nothing new
            if not np.shares_memory(view, other_view):
                continue
            if tensor.group == other.group:
                raise InvalidArgumentError(f"{tensor} overlaps {other}; give each byte only once")
            if not may_share:
                raise InvalidArgumentError(
                    f"{tensor} overlaps {other} at other block ids; groups may share memory only "
                    "if an id means the same part of it in each"
                )
            pools = [min(joined) if pool in joined else pool for pool in pools]
        earlier.append(_Extent(tensor, memory.address + tensor.span(0), view))
    return pools


def _blocks_coincide(first: Placed, second: Placed) -> bool:
    """Whether each block of one tensor can overlap only the same block of the other.

    That is so if their blocks are equally far apart, and block 0 of both ends before block 1 of
    `first`, which has the lower address, begins.
    """
    stride = first.block_stride * first.given.kernel_blocks
    if stride != second.block_stride * second.given.kernel_blocks:
        return False
    for tensor in (first, second):
        last_entry = tensor.memory.address + stride - tensor.block_stride  # of block 0
        if last_entry + tensor.span(1) > first.memory.address + stride:
            return False
    return True
