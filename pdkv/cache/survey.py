"""Works out a cache's layout from the shapes, strides and addresses of its tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pdkv.cache.layout import TOKEN_ORDERS, Layout, Shard, TensorLayout
from pdkv.cache.memory import Memory, bytes_at
from pdkv.cache.registration import Pages, Regions, Registration, register
from pdkv.errors import InvalidArgumentError


@dataclass(frozen=True)
class Placed:
    """One of the caller's tensors, under the name that errors use for it."""

    layer: str
    index: int
    tensor: Any
    memory: Memory

    def __str__(self) -> str:
        return f"tensor {self.index} of layer {self.layer!r}"

    @property
    def block_stride(self) -> int:
        memory = self.memory
        return memory.strides[0] if memory.shape[0] > 1 else max(memory.strides[0], self.span(1))

    def span(self, axis: int) -> int:
        """The bytes from the first to the last of the axes from `axis` on."""
        memory = self.memory
        axes = zip(memory.shape[axis:], memory.strides[axis:], strict=True)
        return memory.itemsize + sum((size - 1) * stride for size, stride in axes)


def survey(
    placed: list[Placed],
    *,
    block_size: int,
    order: str,
    shard: Shard,
    model: str | None,
    named: bool,
) -> tuple[Layout, Sequence[Regions]]:
    """The layout, and the memory to register for each of its groups."""
    _check_agreement(placed)
    _check_disjoint(placed)
    axes = [_axes(each, order, block_size) for each in placed]
    counts = [each.memory.shape[head] for each, (_, head) in zip(placed, axes, strict=True) if head]
    heads = shard.heads or range(counts[0] if counts else 1)
    if counts and len(heads) not in counts and order in TOKEN_ORDERS:
        raise InvalidArgumentError(
            f"the shard has {len(heads)} heads ({heads}), but the tensors hold {counts[0]}"
        )
    registration = _pages(placed)
    layout = Layout(
        order=order,
        block_size=block_size,
        num_blocks=placed[0].memory.shape[0],
        model=model,
        rank=shard.rank,
        world_size=shard.world_size,
        first_head=heads.start,
        num_heads=len(heads),
        all_heads=shard.heads is None,
        all_layers=not named or shard.world_size == 1,
        tensors=tuple(
            _tensor_layout(each, *pair, len(heads)) for each, pair in zip(placed, axes, strict=True)
        ),
        groups=registration.groups,
        unregistrable=registration.unregistrable,
        planes=registration.planes,
    )
    return layout, registration.regions


def _check_agreement(placed: list[Placed]) -> None:
    first = placed[0]
    for each in placed:
        memory = each.memory
        if len(memory.shape) < 2 or 0 in memory.shape:
            raise InvalidArgumentError(
                f"{each} has shape {memory.shape}; it needs blocks on axis 0 and values in them"
            )
        if memory.shape[0] != first.memory.shape[0]:
            raise InvalidArgumentError(
                f"{each} has {memory.shape[0]} blocks, but {first} has {first.memory.shape[0]}"
            )
        if memory.device != first.memory.device:
            raise InvalidArgumentError(
                f"{each} is on {memory.device}, but {first} is on {first.memory.device}"
            )
        reach = memory.itemsize
        for stride, size in sorted(zip(memory.strides, memory.shape, strict=True)):
            if size > 1 and stride < reach:
                raise InvalidArgumentError(
                    f"{each} has strides {memory.strides} (bytes), which run backwards or overlap"
                )
            reach += (size - 1) * stride


def _check_disjoint(placed: list[Placed]) -> None:
    reaching: list[tuple[int, Placed, Any]] = []
    for each in sorted(placed, key=lambda each: each.memory.address):
        memory = each.memory
        view = bytes_at(memory.address, (*memory.shape, memory.itemsize), (*memory.strides, 1))
        reaching = [entry for entry in reaching if entry[0] > memory.address]
        for _, other, other_view in reaching:
            if np.shares_memory(view, other_view):
                raise InvalidArgumentError(f"{each} overlaps {other}; give each byte only once")
        reaching.append((memory.address + each.span(0), each, view))


def _axes(each: Placed, order: str, block_size: int) -> tuple[int, int]:
    """A tensor's token axis and head axis; 0 where it has none."""
    shape = each.memory.shape
    if order not in TOKEN_ORDERS:
        return 0, int(len(shape) > 2)
    if order == "HND" and len(shape) > 2 and shape[2] == block_size:
        return 2, 1
    if shape[1] == block_size and (order == "NHD" or len(shape) <= 3):
        return 1, 2 if len(shape) > 3 else 0
    wanted = "block_size, heads" if order == "NHD" else "heads, block_size"
    raise InvalidArgumentError(
        f"{each} has shape {shape}, but layout {order!r} with block_size={block_size} means "
        f"[blocks, {wanted}, ...]; correct them, or name an opaque packing in layout="
    )


def _tensor_layout(each: Placed, token: int, head: int, num_heads: int) -> TensorLayout:
    memory = each.memory
    if token and not head and memory.shape[2:] == (num_heads,):
        head = 2  # one scale for each token and head
    inner = max(token, head) + 1
    width = memory.itemsize
    for size, stride in zip(memory.shape[: inner - 1 : -1], memory.strides[::-1], strict=False):
        if size > 1 and stride != width:
            raise InvalidArgumentError(
                f"{each} has shape {memory.shape} and strides {memory.strides} (bytes), but the "
                f"axes from {inner} on must be contiguous"
            )
        width *= size
    heads = memory.shape[head] if head else 1
    return TensorLayout(
        layer=each.layer,
        index=each.index,
        dtype=memory.dtype,
        heads=heads,
        sharded=bool(head) and heads == num_heads,
        head_shape=memory.shape[inner:],
        width=width,
        # The stride of an axis of length 1 is arbitrary, and must not make layouts differ.
        token_stride=memory.strides[token] if token and memory.shape[token] > 1 else heads * width,
        head_stride=memory.strides[head] if heads > 1 else width,
    )


def _pages(placed: list[Placed]) -> Registration:
    """Find the pages: runs of memory that one block of one or more tensors fills exactly.

    `pull_blocks` knows no strides, so pages are what is registered, and not tensors.
    """
    pages: list[tuple[int, int, list[int]]] = []
    for number, each in sorted(enumerate(placed), key=lambda pair: pair[1].memory.address):
        address = each.memory.address
        if pages and each.block_stride == pages[-1][1] and address < pages[-1][0] + pages[-1][1]:
            pages[-1][2].append(number)
        else:
            pages.append((address, each.block_stride, [number]))

    found = []
    for base, size, numbers in sorted(pages, key=lambda page: min(page[2])):
        members = [placed[number] for number in numbers]
        filled = sum(math.prod(each.memory.shape[1:]) * each.memory.itemsize for each in members)
        end = max(each.memory.address + each.span(1) for each in members)
        if filled != size or end != base + size:
            why = f"the blocks of {members[0]} are padded or not contiguous"
            return Registration(unregistrable=why)
        offsets = tuple((number, placed[number].memory.address - base) for number in numbers)
        found.append(Pages(base, size, offsets, members[0].memory.allocation))
    memory = placed[0].memory
    return register(found, memory.shape[0], align=memory.device != "cpu")
