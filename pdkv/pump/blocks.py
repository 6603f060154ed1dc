"""The cache's blocks as the library knows them: registered here, and read from a peer."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from pdkv.cache.kv_cache import KVCache
from pdkv.cache.layout import Units
from pdkv.cache.memory import ALIGNMENT

# Before CANN 9.1 a request has room for this many entries: two for each run of blocks, and one for
# each tensor of the destination cache, whether it is read or not.
_ENTRIES_PER_CALL = 7160


class RegisteredBlocks:
    """`register(model id, addresses, blocks, bytes of a block)` gives the library's cache.

    It may be called again during a read. `pull` is `pull_blocks`, and `key` is `BlocksCacheKey`.
    """

    def __init__(
        self,
        cache: KVCache,
        register: Callable[[int, list[int], int, int], Any],
        pull: Callable[..., object],
        key: Callable[[int, int], Any],
    ) -> None:
        self._register, self._pull, self._key = register, pull, key
        self._groups = cache._regions
        self._lock = threading.Lock()
        self._views: dict[tuple[int, int], Any] = {}
        for number, group in enumerate(self._groups):  # so a group's number is its model id
            self._view(number, group.unit)
        stray = [at for group in self._groups for at in group.addresses if at % ALIGNMENT]
        if cache.device != "cpu" and stray:
            warnings.warn(
                f"{len(stray)} of the cache's addresses are not aligned to 2 MiB (the first is "
                f"{stray[0]:#x}), so links over HCCS may fail; KVCache.allocate aligns them",
                stacklevel=2,
            )

    def _view(self, group: int, unit: int) -> Any:
        """A group as blocks of `unit` bytes.

        The library finds the blocks of both sides by the destination's size, so only the reader
        needs such a view. The same addresses and sizes are no new memory to it, even once linked.
        """
        with self._lock:
            if (group, unit) not in self._views:
                addresses, nbytes, _ = self._groups[group]
                view = self._register(len(self._views), addresses, nbytes // unit, unit)
                self._views[group, unit] = view
            return self._views[group, unit]

    def read(
        self,
        cluster: int,
        calls: Iterable[tuple[int, range, int, range, Units]],
        src_entries: list[int],
        dst_entries: list[int],
    ) -> None:
        blocks = src_entries, dst_entries
        for src_group, src_pages, dst_group, dst_pages, units in calls:
            key, view = self._key(cluster, src_group), self._view(dst_group, units.nbytes)
            runs = (_ENTRIES_PER_CALL - len(self._groups[dst_group].addresses)) // 2
            for src, dst in _ids(blocks, units, runs):
                self._pull(
                    key,
                    view,
                    src,
                    dst,
                    src_layer_range=src_pages,
                    dst_layer_range=dst_pages,
                    tensor_num_per_layer=1,
                )


def _ids(blocks: Sequence[Sequence[int]], units: Units, most: int) -> Iterator[list[Sequence[int]]]:
    """The source's and the destination's ids, for `most` pages at a time. A page is one run."""
    if units.per_page == 1 and units.starts == ((0, 0),) and not any(units.gaps):
        for at in range(0, len(blocks[0]), most):
            yield [side[at : at + most] for side in blocks]
        return
    # As [side, plane, block], so that neighbouring blocks of a plane still merge.
    strides = np.array(units.gaps)[:, None, None] + units.per_page
    firsts = np.array(units.starts).T[:, :, None] + np.array(blocks)[:, None] * strides
    firsts = firsts.reshape(2, -1, 1)
    for at in range(0, firsts.shape[1], most):
        yield (firsts[:, at : at + most] + np.arange(units.per_page)).reshape(2, -1).tolist()
