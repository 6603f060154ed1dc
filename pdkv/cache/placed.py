"""The caller's tensors in memory, and the checks that no write to one can harm another."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pdkv.cache.groups import CacheTensor
from pdkv.cache.memory import Memory, bytes_at
from pdkv.errors import InvalidArgumentError


@dataclass(frozen=True)
class Placed:
    """One of the caller's tensors, under the name that errors use for it."""

    layer: str
    index: int
    given: CacheTensor
    memory: Memory
    group: int

    def __str__(self) -> str:
        return f"tensor {self.index} of layer {self.layer!r}"

    @property
    def block_stride(self) -> int:
        """From one entry of axis 0 to the next."""
        memory = self.memory
        return memory.strides[0] if memory.shape[0] > 1 else max(memory.strides[0], self.span(1))

    def span(self, axis: int) -> int:
        """The bytes from the first to the last of the axes from `axis` on."""
        memory = self.memory
        axes = zip(memory.shape[axis:], memory.strides[axis:], strict=True)
        return memory.itemsize + sum((size - 1) * stride for size, stride in axes)


def check_agreement(placed: Sequence[Placed]) -> dict[int, int]:
    """The number of blocks in each group that has a tensor."""
    firsts: dict[int, tuple[Placed, int]] = {}
    for each in placed:
        memory = each.memory
        if len(memory.shape) < 2 or 0 in memory.shape:
            raise InvalidArgumentError(
                f"{each} has shape {memory.shape}; it needs blocks on axis 0 and values in them"
            )
        blocks, rest = divmod(memory.shape[0], each.given.kernel_blocks)
        if rest:
            raise InvalidArgumentError(
                f"{each} has {memory.shape[0]} entries on axis 0, which is no multiple of "
                f"kernel_blocks={each.given.kernel_blocks}"
            )
        first, wanted = firsts.setdefault(each.group, (each, blocks))
        if blocks != wanted:
            raise InvalidArgumentError(f"{each} has {blocks} blocks, but {first} has {wanted}")
        if memory.device != placed[0].memory.device:
            raise InvalidArgumentError(
                f"{each} is on {memory.device}, but {placed[0]} is on {placed[0].memory.device}"
            )
        reach = memory.itemsize
        for stride, size in sorted(zip(memory.strides, memory.shape, strict=True)):
            if size > 1 and stride < reach:
                raise InvalidArgumentError(
                    f"{each} has strides {memory.strides} (bytes), which run backwards or overlap"
                )
            reach += (size - 1) * stride
    return {group: blocks for group, (_, blocks) in firsts.items()}


def find_pools(placed: Sequence[Placed], groups: int) -> list[int]:
    """A number for each group, which is the same for those that share memory.

    Two tensors may share bytes only if they are in different groups, and only at equal block ids.
    """
    pools = list(range(groups))
    reaching: list[tuple[int, Placed, np.ndarray[tuple[int, ...], np.dtype[np.uint8]]]] = []
    for each in sorted(placed, key=lambda each: each.memory.address):
        memory = each.memory
        view = bytes_at(memory.address, (*memory.shape, memory.itemsize), (*memory.strides, 1))
        reaching = [entry for entry in reaching if entry[0] > memory.address]
        for _, other, other_view in reaching:
            mine, theirs = pools[each.group], pools[other.group]
            allowed = each.group != other.group and _same_pages(other, each)
            if (allowed and mine == theirs) or not np.shares_memory(view, other_view):
                continue
            if each.group == other.group:
                raise InvalidArgumentError(f"{each} overlaps {other}; give each byte only once")
            if not allowed:
                raise InvalidArgumentError(
                    f"{each} overlaps {other} at other block ids; groups may share memory only "
                    "if an id means the same page in each"
                )
            pools = [min(mine, theirs) if pool in (mine, theirs) else pool for pool in pools]
        reaching.append((memory.address + each.span(0), each, view))
    return pools


def _same_pages(first: Placed, second: Placed) -> bool:
    """Whether block 0 of both lies in one page, which starts where `first` does."""
    strides, ends = set(), []
    for each in (first, second):
        strides.add(stride := each.block_stride * each.given.kernel_blocks)
        ends.append(each.memory.address + stride - each.block_stride + each.span(1))
    return len(strides) == 1 and max(ends) - first.memory.address <= stride
