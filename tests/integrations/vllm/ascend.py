"""Caches as vllm-ascend 0.35 lays them out, made of CPU tensors, and the bytes that belong in them.

Each tensor's bytes are drawn once for the whole model, and each rank takes its heads and tokens
from them. So what a decode rank must end with does not depend on how the prompt engine was split.
"""

import functools
import math
import zlib
from dataclasses import dataclass, field
from types import SimpleNamespace as Fields
from typing import NamedTuple

import numpy as np
import torch

BF16, INT8, BYTE = torch.bfloat16, torch.int8, torch.uint8
KERNEL_BLOCK = 128  # tokens
ALIGNMENT = 2 << 20
UNWRITTEN = 0x5A


@dataclass(frozen=True)
class Side:
    """One engine's options. `drafted` is its num_speculative_tokens."""

    dp: int = 1
    tp: int = 1
    drafted: int = 0
    pp: int = 1
    dcp: int = 1
    pcp: int = 1
    block_size: int = 128
    prefix_caching: bool = False


class Place(NamedTuple):
    side: Side
    stage: int
    pcp: int
    tp: int

    @property
    def dcp(self):
        """vLLM fills a DCP group with PCP ranks first, and numbers its members by global rank."""
        across = min(self.side.pcp, self.side.dcp)
        within = self.side.dcp // across
        return self.pcp % across * within + self.tp % within

    def share(self, total):
        first = self.tp * total // self.side.tp
        return slice(first, first + max(1, total // self.side.tp))


class Part(NamedTuple):
    """One tensor of an attention layer. `values` is the shape of one head of one token."""

    values: tuple[int, ...]
    dtype: torch.dtype = BF16
    axes: tuple[int, ...] = (0, 1, 2, 3)  # how [block, row, head, values...] lies in memory


@functools.lru_cache(32)
def drawn(key, *shape):
    generator = np.random.default_rng(zlib.crc32(repr(key).encode()))
    return torch.from_numpy(generator.integers(0, 256, shape, np.uint8))


@dataclass(frozen=True)
class Attention:
    name: str
    parts: tuple[Part, ...]
    heads: int = 1
    block_size: int = 128
    latent: bool = False
    window: int | None = None
    tokens_per_row: int = 1
    indexer: bool = False  # under DCP, every rank keeps all of it
    page: int = 0  # the bytes that it is padded to
    draft: bool = False
    packed: bool = False  # each token has its own part of a row; or else the row is compressed

    @property
    def module(self):
        return None if self.packed else Fields(compress_ratio=self.tokens_per_row)

    def _rows_of(self, tokens):
        return -(-tokens // self.tokens_per_row) if self.packed else tokens // self.tokens_per_row

    def _copies(self, side):
        return side.dcp if self.indexer else 1

    def _rows(self):
        """Of one kernel block. A compressed block is never cut."""
        rows = self.block_size // self.tokens_per_row
        return min(rows, KERNEL_BLOCK)

    def entries(self, side):
        return self.block_size // self.tokens_per_row // self._rows() * self._copies(side)

    def shapes(self, side):
        """Each tensor's shape in one kernel block, and its dtype."""
        heads = max(1, self.heads // side.tp)
        return [
            (tuple((0, self._rows(), heads, *each.values)[at] for at in each.axes[1:]), each.dtype)
            for each in self.parts
        ]

    def cells(self, place, tensors, table, start, stop, length):
        """(bytes of a tensor, an index, what belongs there) for some tokens of a prompt."""
        if self.window:
            start = max(start, stop - (self.window - 1))
        rows = torch.arange(start // self.tokens_per_row, self._rows_of(stop))
        rows, index = self._locate(place, table, rows)
        for number, by_row in enumerate(self._by_row(tensors)):
            whole = drawn((self.name, number), length, self.heads, *by_row.shape[3:])
            yield by_row, index, whole[rows, place.share(self.heads)]

    def after(self, place, tensors, table, stop):
        """Each tensor's rows after `stop` tokens, in the block that has the last of them."""
        end = stop + -stop % (self.block_size * place.side.dcp)
        for part, by_row in zip(self.parts, self._by_row(tensors), strict=True):
            first = self._rows_of(stop)
            if len(part.axes) > 4:  # a packing in lanes can be cut only by kernel blocks
                first += -first % self._rows()
            rows = torch.arange(first, end // self.tokens_per_row)
            yield by_row[self._locate(place, table, rows)[1]]

    def _by_row(self, tensors):
        for part, tensor in zip(self.parts, tensors, strict=True):
            yield tensor.view(BYTE).permute(*np.argsort(part.axes))

    def _locate(self, place, table, rows):
        """Those of the rows that this rank holds, and where."""
        side, size, local = place.side, self.block_size // self.tokens_per_row, rows
        if side.dcp > 1 and not self.indexer:
            rows = rows[rows // size % side.dcp == place.dcp]
            local = rows // (size * side.dcp) * size + rows % size
        entries, entry = self.entries(side), local // self._rows()
        blocks = torch.tensor(table, dtype=torch.long)[entry // entries]
        assert blocks.all(), f"{self.name} needs a block that vLLM has not allocated"
        return rows, (blocks * entries + entry % entries, local % self._rows())


@dataclass(frozen=True)
class State:
    """`channels` are the parts of the convolution state; `repeated` ones are whole on each rank."""

    name: str
    kind: str  # the class of vLLM's layer
    channels: tuple[int, ...]
    recurrent: tuple[int, ...] = ()  # [head, ...]
    repeated: tuple[int, ...] = ()
    page: int = 0
    draft = False
    kernel = 4

    @property
    def module(self):
        norm = Fields(n_groups=1 if self.repeated else 8)
        return type(self.kind, (), {"conv_kernel_size": self.kernel, "norm": norm})()

    def entries(self, side):
        return 1

    def shapes(self, side):
        channels = sum(self.channels) // side.tp + sum(self.repeated)
        shapes = [((self.kernel - 1 + side.drafted, channels), BF16)]
        if self.recurrent:
            shapes.append(((self.recurrent[0] // side.tp, *self.recurrent[1:]), torch.float32))
        return shapes

    def after(self, place, tensors, table, stop):
        return []

    def cells(self, place, tensors, table, start, stop, length):
        """The state after `stop` tokens, which differs from that after any other number."""
        slot, rows, pieces = table[-1 - place.side.drafted], self.kernel - 1, []
        assert slot
        for number, size in enumerate(self.channels + self.repeated):
            whole = drawn((self.name, number, stop), rows, size, BF16.itemsize)
            pieces.append(whole[:, place.share(size)] if number < len(self.channels) else whole)
        yield tensors[0].view(BYTE), (slot, slice(rows)), torch.cat(pieces, 1).flatten(1)
        if self.recurrent:
            heads, state = self.recurrent[0], tensors[1].view(BYTE)
            yield state, slot, drawn((self.name, stop), heads, *state.shape[2:])[place.share(heads)]


def page_bytes(layer, side):
    sizes = (math.prod(shape) * dtype.itemsize for shape, dtype in layer.shapes(side))
    return layer.page or layer.entries(side) * sum(sizes)


@dataclass(frozen=True)
class Model:
    """`memory` is one of vllm-ascend's ways to allocate:

    - "tensors": each tensor by itself, but an indexer's keys and scales together;
    - "layers": each layer by itself, in pages that hold all its tensors, such as K and then V;
    - "planes": one allocation, in which each tensor is contiguous;
    - "pool": one allocation of pages, which the groups share.
    """

    groups: list[list[Attention | State]]
    memory: str
    layers: int = 2  # without the draft's

    @property
    def attention(self):
        return [each for group in self.groups for each in group if isinstance(each, Attention)]


@dataclass
class Device:
    """One worker's cache. `pages` has each layer's memory as views of [block, byte]."""

    place: Place
    tensors: dict = field(default_factory=dict)
    pages: dict = field(default_factory=dict)
    allocations: list = field(default_factory=list)

    def allocate(self, groups, memory, blocks):
        side, layers = self.place.side, [layer for group in groups for layer in group]
        sizes = {layer.name: blocks * page_bytes(layer, side) for layer in layers}
        if memory == "pool":
            slots = {}  # the n-th layers of one page size in all groups lie in the same pages
            for group in groups:
                for at, layer in enumerate(group):
                    size = sizes[layer.name]
                    number = [sizes[each.name] for each in group[:at]].count(size)
                    slots.setdefault((size, number), []).append(layer)
            spans = self._cut([size for size, _ in slots], together=True)
            for span, sharers in zip(spans, slots.values(), strict=True):
                for layer in sharers:
                    self._as_pages(layer, span, blocks)
        elif memory == "layers":
            for layer, span in zip(layers, self._cut(sizes.values(), together=False), strict=True):
                self._as_pages(layer, span, blocks)
        elif memory == "planes":
            self._as_planes(layers, blocks, together=True)
        else:
            for layer in layers:
                self._as_planes([layer], blocks, together=layer.indexer)

    def _cut(self, sizes, together):
        if not together:
            return [self._cut([size], together=True)[0] for size in sizes]
        raw = torch.from_numpy(np.zeros(sum(sizes) + ALIGNMENT, np.uint8))
        self.allocations.append(raw[-raw.data_ptr() % ALIGNMENT :][: sum(sizes)])
        return self.allocations[-1].split(sizes)

    def _as_pages(self, layer, span, blocks):
        side, tensors, at = self.place.side, [], 0
        by_entry = span.view(blocks * layer.entries(side), -1)
        for shape, dtype in layer.shapes(side):
            size = math.prod(shape) * dtype.itemsize
            tensors.append(by_entry[:, at : at + size].view(dtype).unflatten(1, shape))
            at += size
        self.tensors[layer.name], self.pages[layer.name] = tuple(tensors), [span.view(blocks, -1)]

    def _as_planes(self, layers, blocks, together):
        side = self.place.side
        planes = [
            (layer.name, (blocks * layer.entries(side), *shape), dtype)
            for layer in layers
            for shape, dtype in layer.shapes(side)
        ]
        spans = self._cut([math.prod(shape) * kind.itemsize for _, shape, kind in planes], together)
        for (name, shape, dtype), span in zip(planes, spans, strict=True):
            self.tensors[name] = (*self.tensors.get(name, ()), span.view(dtype).view(shape))
            self.pages.setdefault(name, []).append(span.view(blocks, -1))
