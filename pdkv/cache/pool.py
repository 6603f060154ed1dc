"""A block allocator for callers that have none."""

import threading
from collections.abc import Callable, Iterable

from pdkv import _native
from pdkv.cache.tables import parse_blocks
from pdkv.errors import InvalidArgumentError, PdkvError
from pdkv.settings import limits
from pdkv.settings.parse import invalid, parse_int
from pdkv.status import Status


class BlockPool:
    """Hands out the ids below `num_blocks`, lowest first, so that neighbours merge into one read.

    `reclaim(n)` is called, on one of pdkv's threads, when a pull is n blocks short. It may free
    blocks at once, later or never.
    """

    num_blocks: int

    def __init__(self, num_blocks: int, *, reclaim: Callable[[int], object] | None = None) -> None:
        if reclaim is not None and not callable(reclaim):
            raise invalid("reclaim", reclaim, "callable")
        self.num_blocks = parse_int("num_blocks", num_blocks, 1, limits.CACHE_BLOCKS)
        self._reclaim = reclaim
        # A call that never returns keeps one of pdkv's threads, and each pull would make another.
        self._reclaims = threading.Semaphore(limits.RECLAIMS)
        # A byte for each block, which is 1 while it is free. They change in one call into C, so
        # there is no lock that a signal's exception could leave held.
        self._free = bytearray(b"\1") * self.num_blocks
        # On a device, kernels that were queued before a block was freed may still use it. So each
        # `free` leaves an event on its stream, and a pull that takes blocks waits for those.
        self._mark_stream: Callable[[], tuple[object, object]] | None = None
        self._last_freed: dict[object, object] = {}  # by stream

    @property
    def available(self) -> int:
        return self._free.count(1)

    def allocate(self, n: int) -> list[int]:
        """Take `n` blocks, or none and raise a PdkvError with NO_FREE_BLOCK."""
        return self._pop(parse_int("n", n), all_or_none=True)

    def free(self, blocks: Iterable[int]) -> None:
        ids = parse_blocks("blocks", blocks, self.num_blocks)
        if self._mark_stream:
            stream, event = self._mark_stream()
            self._last_freed[stream] = event
        wrong = _native.mark_blocks(self._free, ids, True)
        if wrong >= 0:
            raise InvalidArgumentError(f"block {ids[wrong]} is already free")

    def _take(self, n: int, reclaim: bool) -> list[int]:
        """Take up to `n` blocks for a pull. With `reclaim`, only ask the owner to free enough."""
        if not reclaim:
            return self._pop(n, all_or_none=False)
        short = n - self.available
        if self._reclaim and short > 0 and self._reclaims.acquire(blocking=False):
            try:
                self._reclaim(short)
            finally:
                self._reclaims.release()
        return []

    def _pop(self, n: int, *, all_or_none: bool) -> list[int]:
        while True:  # again, if another thread takes one of them first
            blocks = self._lowest_free(n)
            if all_or_none and len(blocks) < n:
                raise PdkvError(
                    f"{n} blocks were asked for, but {len(blocks)} of {self.num_blocks} are "
                    "free; free some first",
                    status=Status.NO_FREE_BLOCK,
                )
            # A signal's handler may raise between a call and the assignment of its result, and we
            # would not know whether the blocks were taken. `extend` makes the call and stores its
            # result within C, where no handler runs. The result is -1 if they were taken.
            result: list[int] = []
            try:
                result.extend(map(_native.mark_blocks, (self._free,), (blocks,), (False,)))
                if result == [-1]:
                    return blocks
            except BaseException:
                if result == [-1]:
                    self.free(blocks)
                raise

    def _lowest_free(self, most: int) -> list[int]:
        free = bytes(self._free)
        blocks: list[int] = []
        block = free.find(1)
        while block >= 0 and len(blocks) < most:
            blocks.append(block)
            block = free.find(1, block + 1)
        return blocks
