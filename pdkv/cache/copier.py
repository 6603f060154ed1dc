"""Copies between a cache's blocks and its staging area: native on a CPU, torch on an NPU.

Staging holds a selection's cuts one after another, each as [rows, heads, width]. Peers of every
release rely on that order. Several threads may use a copier at once.
"""

import functools
import os
from typing import Any

from pdkv import _native
from pdkv.cache.kv_cache import KVCache
from pdkv.cache.layout import REMEMBERED_CUTS, Cut, Selection
from pdkv.cache.memory import bytes_at
from pdkv.cache.strides import Strides, strides_of, whole_tensors
from pdkv.cache.torch_copier import TorchCopier
from pdkv.parse import parse_choice


class NativeCopier:
    def __init__(self, cache: KVCache) -> None:
        self._layout = cache._layout
        self._whole = strides_of(cache, whole_tensors(cache))

        @functools.lru_cache(REMEMBERED_CUTS)
        def strides(cuts: tuple[Cut, ...]) -> list[Strides]:
            return strides_of(cache, cuts)

        self._strides = strides

    def copy(self, selection: Selection, slot: Any, *, gather: bool) -> None:
        items, rows = self._strides(selection.cuts), self._layout.rows
        blocks, first, count = selection.blocks, selection.first, selection.count
        _native.copy_tokens(gather, slot.ctypes.data, items, blocks, rows, first, count)

    def zero(self, blocks: list[int]) -> None:
        for each in self._whole:
            shape = self._layout.num_blocks, self._layout.rows, each.heads, each.width
            bytes_at(each.address, shape, (each.block, each.row, each.head, 1))[blocks] = 0


def copier_for(cache: KVCache) -> NativeCopier | TorchCopier:
    chosen = os.environ.get("PDKV_SIM_COPIER", "").strip() or "native"
    native = parse_choice("PDKV_SIM_COPIER", chosen, ["native", "torch"]) == "native"
    return NativeCopier(cache) if native and cache.device == "cpu" else TorchCopier(cache)
