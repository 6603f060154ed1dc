"""The cache's blocks as the library knows them: registered here, and read from a peer."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pdkv.cache.kv_cache import KVCache
from pdkv.cache.memory import ALIGNMENT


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
        self._pull, self._key = pull, key
        layout = cache._layout
        self._groups = [
            register(number, addresses, layout.num_blocks, group.page_bytes)
            for number, (group, addresses) in enumerate(
                zip(layout.groups, cache._page_addresses, strict=True)
            )
        ]
        stray = [at for addresses in cache._page_addresses for at in addresses if at % ALIGNMENT]
        if cache.device != "cpu" and stray:
            warnings.warn(
                f"{len(stray)} of the cache's addresses are not aligned to 2 MiB (the first is "
                f"{stray[0]:#x}), so links over HCCS may fail; KVCache.allocate aligns them",
                stacklevel=2,
            )

    def read(
        self,
        cluster: int,
        calls: Iterable[tuple[int, range, int, range]],
        pairs: Sequence[tuple[int, int]],
    ) -> None:
        src, dst = zip(*pairs, strict=True)
        for src_group, src_pages, dst_group, dst_pages in calls:
            self._pull(
                self._key(cluster, src_group),
                self._groups[dst_group],
                src,
                dst,
                src_layer_range=src_pages,
                dst_layer_range=dst_pages,
                tensor_num_per_layer=1,
            )
