"""Blocks that vLLM counts as free, but that are on offer until it needs them.

vLLM keeps its free blocks in one queue, and allocates from the front. It orders those that its
prefix cache knows by their last use. It takes any other for worthless: a request's last, part-full
block, a state, and every block if prefix caching is off. Here such a block goes to the back while
it is on offer, and to the front when it is not.

Only a newly allocated block is ever written to. A request that hits a cached block reads it, and
copies it first if it must add to it. So an offer is safe until vLLM allocates one of its blocks.
"""

from collections.abc import Callable, Iterable
from typing import Any


class SpareBlocks:
    """`on_taken(name)` must end that offer and `remove` it. vLLM has not used the block yet.

    `on_reset()` hears that vLLM has emptied its prefix cache.
    """

    def __init__(
        self, pool: Any, on_taken: Callable[[str], None], on_reset: Callable[[], None]
    ) -> None:
        self._pool = pool
        self._on_taken = on_taken
        self._on_reset = on_reset
        self._offers: dict[int, set[str]] = {}  # their names, by block id
        self._get_new_blocks = pool.get_new_blocks
        self._free_blocks = pool.free_blocks
        self._reset_prefix_cache = pool.reset_prefix_cache
        pool.get_new_blocks = self._allocate_and_tell
        pool.free_blocks = self._free_and_sort
        pool.reset_prefix_cache = self._reset_and_tell

    def add(self, name: str, block_ids: list[int]) -> None:
        for block_id in block_ids:
            self._offers.setdefault(block_id, set()).add(name)
        self._sort(block_ids)

    def remove(self, name: str, block_ids: list[int]) -> None:
        unused = []
        for block_id in block_ids:
            names = self._offers[block_id]
            names.remove(name)
            if not names:
                del self._offers[block_id]
                unused.append(block_id)
        self._sort(unused)

    def _allocate_and_tell(self, *args: Any, **kwargs: Any) -> Any:
        blocks = self._get_new_blocks(*args, **kwargs)
        for block in blocks if self._offers else ():
            for name in list(self._offers.get(block.block_id, ())):
                self._on_taken(name)
        return blocks

    def _free_and_sort(self, ordered_blocks: Iterable[Any], *args: Any, **kwargs: Any) -> None:
        blocks = list(ordered_blocks)
        self._free_blocks(blocks, *args, **kwargs)
        if self._offers:
            self._sort(block.block_id for block in blocks)

    def _reset_and_tell(self) -> bool:
        was_reset: bool = self._reset_prefix_cache()
        if was_reset:
            self._on_reset()
        return was_reset

    def _sort(self, block_ids: Iterable[int]) -> None:
        """Move those that are free and not in the prefix cache to their end of the queue."""
        queue = self._pool.free_block_queue
        offered = []
        worthless = []
        for block_id in dict.fromkeys(block_ids):
            block = self._pool.blocks[block_id]
            if block.ref_cnt or block.is_null or block.block_hash is not None:
                continue
            queue.remove(block)
            if block_id in self._offers:
                offered.append(block)
            else:
                worthless.append(block)
        queue.append_n(offered)
        queue.prepend_n(worthless)
