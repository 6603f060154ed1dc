"""Copies between a cache's blocks and its staging area: native on a CPU, torch on an NPU."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from pdkv import _native
from pdkv.cache.kv_cache import KVCache
from pdkv.cache.layout import Selection
from pdkv.cache.memory import bytes_at, torch_for


def _geometry(cache: KVCache) -> Iterator[tuple[Any, tuple[int, ...], tuple[int, ...]]]:
    """Each tensor, with its shape and strides as [block, row, head, byte]."""
    layout = cache._layout
    for placed, tensor in zip(cache._placed, layout.tensors, strict=True):
        shape = layout.num_blocks, layout.rows, tensor.heads, tensor.width
        yield placed, shape, (placed.block_stride, tensor.token_stride, tensor.head_stride, 1)


class NativeCopier:
    """Staging holds a selection's cuts one after another, each as [rows, heads, width]."""

    def __init__(self, cache: KVCache) -> None:
        self._rows = cache._layout.rows
        self._tensors = [
            (placed.memory.address, shape, strides) for placed, shape, strides in _geometry(cache)
        ]

    def copy(self, selection: Selection, slot: Any, *, gather: bool) -> None:
        items = []
        for tensor, head, heads in selection.cuts:
            address, shape, (block, row, per_head, _) = self._tensors[tensor]
            items.append((address + head * per_head, block, row, per_head, heads, shape[3]))
        blocks, first, count = selection.blocks, selection.first, selection.count
        _native.copy_tokens(gather, slot.ctypes.data, items, blocks, self._rows, first, count)

    def zero(self, blocks: list[int]) -> None:
        for tensor in self._tensors:
            bytes_at(*tensor)[blocks] = 0


class TorchCopier:
    """The same as tensor operations, on a stream of their own, finished when they return."""

    def __init__(self, cache: KVCache) -> None:
        self._torch = torch = torch_for(cache.device)
        self._device = cache.device
        self._rows = cache._layout.rows
        self._streams = torch.get_device_module(cache.device)
        self._stream = self._streams.Stream(cache.device) if cache.device != "cpu" else None
        # Indexing costs the same for each element, so the elements are as wide as the cache allows.
        tensors = list(_geometry(cache))
        sizes = [(at.memory.address, shape[3], *strides[:3]) for at, shape, strides in tensors]
        word = math.gcd(4, *(size for each in sizes for size in each))
        self._word = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[word]
        self._views = []
        for placed, shape, strides in tensors:
            size = placed.memory.itemsize
            values = placed.tensor.detach().as_strided(
                (*shape[:3], shape[3] // size), (*(stride // size for stride in strides[:3]), 1)
            )
            self._views.append(values.view(torch.uint8).view(self._word))

    def copy(self, selection: Selection, slot: Any, *, gather: bool) -> None:
        torch = self._torch
        with self._side_stream():
            rows = torch.arange(selection.first, selection.first + selection.count)
            blocks = torch.tensor(selection.blocks)[rows // self._rows]
            index = blocks.to(self._device), (rows % self._rows).to(self._device)
            at, words = 0, slot.view(self._word)
            for tensor, head, heads in selection.cuts:
                view = self._views[tensor][:, :, head : head + heads]
                size = selection.count * heads * view.shape[3]
                packed = words[at : at + size].view(selection.count, heads, -1)
                if gather:
                    packed.copy_(view[index])
                else:
                    view[index] = packed
                at += size

    def zero(self, blocks: list[int]) -> None:
        with self._side_stream():
            index = self._torch.tensor(blocks, device=self._device)
            for view in self._views:
                view[index] = 0

    @contextlib.contextmanager
    def _side_stream(self) -> Iterator[None]:
        # Engines make their caches in inference mode, and only that mode may write to them.
        with self._torch.inference_mode():
            if self._stream is None:
                yield
                return
            self._streams.set_device(self._device)
            try:
                with self._streams.stream(self._stream):
                    yield
            finally:  # also after an error: what was queued must not land later
                self._stream.synchronize()


def copier_for(cache: KVCache) -> NativeCopier | TorchCopier:
    return NativeCopier(cache) if cache.device == "cpu" else TorchCopier(cache)
