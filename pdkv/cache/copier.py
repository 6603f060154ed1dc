"""Copies between a cache's blocks and its staging area: native on a CPU, torch on an NPU.

Staging holds a selection's cuts one after another, each as [rows, heads, width]. Peers of every
release rely on that order. Several threads may use a copier at once.
"""

import functools
import itertools
import os
from typing import Any

import numpy as np
from msgspec.structs import astuple

from pdkv import _native
from pdkv.cache.kv_cache import KVCache
from pdkv.cache.layout import REMEMBERED_CUTS, Cut, Selection
from pdkv.cache.memory import bytes_at
from pdkv.cache.strides import Strides, strides_of
from pdkv.cache.torch_copier import TorchCopier
from pdkv.parse import parse_choice


class NativeCopier:
    def __init__(self, cache: KVCache) -> None:
        self._layout = cache._layout

        @functools.lru_cache(REMEMBERED_CUTS)
        def strides(cuts: tuple[Cut, ...]) -> list[Strides]:
            return strides_of(cache, cuts)

        self._strides = strides

    def copy(self, selection: Selection, slot: Any, *, gather: bool) -> None:
        cuts, blocks, first, count, piece = astuple(selection)
        items, rows = self._strides(cuts), self._layout.tilings[cuts[0].tensor].rows
        if not piece:
            _native.copy_tokens(gather, slot.ctypes.data, items, blocks, rows, first, count)
            return
        # Pieces lie at uneven distances, so each is given by its offset in bytes.
        (entry, row), at = np.divmod(np.array(blocks) * piece, rows), slot.ctypes.data
        for (block, step), same in itertools.groupby(items, lambda each: (each.block, each.row)):
            some = [each._replace(block=1) for each in same]
            offsets = (entry * block + row * step).tolist()
            _native.copy_tokens(gather, at, some, offsets, piece, first, count)
            at += count * sum(each.heads * each.width for each in some)

    def zero(self, selection: Selection) -> None:
        """Either whole entries, or some rows of one."""
        blocks, rows = selection.blocks, selection.rows(self._layout)
        some = slice(selection.first, selection.first + selection.count)
        for each in self._strides(selection.cuts):
            shape = max(blocks) + 1, rows, each.heads, each.width
            bytes_at(each.address, shape, (each.block, each.row, each.head, 1))[blocks, some] = 0


def copier_for(cache: KVCache) -> NativeCopier | TorchCopier:
    chosen = os.environ.get("PDKV_SIM_COPIER", "").strip() or "native"
    native = parse_choice("PDKV_SIM_COPIER", chosen, ["native", "torch"]) == "native"
    return NativeCopier(cache) if native and cache.device == "cpu" else TorchCopier(cache)
