"""What the simulated caches hold. Layers 0 and 1 keep every token; a hybrid has two more."""

import numpy as np

import pdkv
from pdkv.cache.layout import ABSENT

WINDOW = 6
PREFIX, WINDOWED, STATE = range(3)
_GROUP_OF = (PREFIX, PREFIX, WINDOWED, STATE)
_PLACES = np.arange(len(_GROUP_OF) * 64 * 2).reshape(len(_GROUP_OF), 64, 2)


class Quantised:
    """Layer 1 in a world whose decode engines quantise. Its numbers' 8 bytes count as int8 values.

    A prompt device keeps the floats that give those. Each head and value has its own multiplier.
    """

    LAYER = 1

    def __init__(self, numbers, heads, *, as_floats):
        self._values = numbers[..., None].view(np.int8)
        self._floats = np.zeros(self._values.shape, np.float32) if as_floats else None
        self._offset = np.arange(8 * heads.start, 8 * heads.stop).reshape(-1, 8)
        self._multiplier = 2.0 ** (self._offset % 5)
        self.tensor = pdkv.CacheTensor(
            self._floats if as_floats else self._values,
            int8_multiplier=self._multiplier,
            int8_offset=self._offset,
        )

    def refresh(self):
        """Call this before the copier reads the cache."""
        if self._floats is not None:
            self._floats[:] = (self._values - self._offset) / self._multiplier


def cache_over(memory, layers, block_size, shard, hybrid, quantised):
    groups = [{}, {}, {}]
    for layer, each in zip(layers, memory[..., None], strict=True):
        state = _GROUP_OF[layer] == STATE
        tensor = pdkv.CacheTensor(each, heads=shard.heads) if state else each
        if quantised and layer == Quantised.LAYER:
            tensor = quantised.tensor
        groups[_GROUP_OF[layer]][str(layer)] = tensor
    if not hybrid:
        return pdkv.KVCache(groups[PREFIX], block_size=block_size, shard=shard)
    kinds = {"block_size": block_size}, {"block_size": block_size, "window": WINDOW}, {"state": 1}
    made = [pdkv.CacheGroup(each, **kind) for each, kind in zip(groups, kinds, strict=True)]
    return pdkv.KVCache.of_groups(made, shard=shard)


def kept(group, num_tokens, size):
    """The rows that a group has of a prompt, from the start of a block."""
    start = max(0, num_tokens - WINDOW) // size * size if group == WINDOWED else 0
    return range(size) if group == STATE else range(start, num_tokens)


def take_tables(free, hybrid, num_tokens, size):
    """Takes the blocks from the front of `free`; or none, if it has too few."""
    rows = [kept(group, num_tokens, size) for group in range(3 if hybrid else 1)]
    counts = [-(-len(each) // size) for each in rows]
    if sum(counts) > len(free):
        return None
    return [
        [ABSENT] * (each.start // size) + [free.pop(0) for _ in range(count)]
        for each, count in zip(rows, counts, strict=True)
    ]


def blocks_in(tables):
    return [block for table in tables for block in table if block not in (ABSENT, None)]


def places(device, request, tables, group, rows):
    """For each of the device's layers in a group: where some rows are, and their right values."""
    rows, size = np.array(rows, int), device.block_size
    blocks = np.array(tables[group], int)[rows // size]
    for at, layer in enumerate(device.layers):
        if _GROUP_OF[layer] == group:
            right = _PLACES[layer, rows, device.heads.start : device.heads.stop] + request * 1000
            yield (at, blocks, rows % size), right


def strays(device, tables):
    """What each layer has at the blocks of the other groups."""
    for at, layer in enumerate(device.layers):
        others = [table for group, table in enumerate(tables) if group != _GROUP_OF[layer]]
        yield device.memory[at, blocks_in(others)]
