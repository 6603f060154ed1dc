"""A block allocator for callers that have none."""

import heapq
import threading
from collections.abc import Callable, Iterable

from pdkv.cache.kv_cache import parse_blocks
from pdkv.errors import InvalidArgumentError, PdkvError
from pdkv.parse import invalid, parse_int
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
        self.num_blocks = parse_int("num_blocks", num_blocks, 1)
        self._reclaim = reclaim
        self._lock = threading.Lock()
        self._free = list(range(self.num_blocks))
        self._taken: set[int] = set()

    @property
    def available(self) -> int:
        return len(self._free)

    def allocate(self, n: int) -> list[int]:
        """Take `n` blocks, or none and raise a PdkvError with NO_FREE_BLOCK."""
        n = parse_int("n", n)
        with self._lock:
            if n > len(self._free):
                raise PdkvError(
                    f"{n} blocks were asked for, but {len(self._free)} of {self.num_blocks} are "
                    "free; free some first",
                    status=Status.NO_FREE_BLOCK,
                )
            return self._pop(n)

    def free(self, blocks: Iterable[int]) -> None:
        ids = parse_blocks("blocks", blocks, self.num_blocks)
        with self._lock:
            if not_taken := set(ids) - self._taken:
                raise InvalidArgumentError(f"block {min(not_taken)} is already free")
            self._taken.difference_update(ids)
            for block in ids:
                heapq.heappush(self._free, block)

    def _take(self, n: int, reclaim: bool) -> list[int]:
        """For a pull: as many of `n` as there are, after asking the owner for the rest."""
        if reclaim and self._reclaim and (short := n - self.available) > 0:
            self._reclaim(short)
        with self._lock:
            return self._pop(min(n, len(self._free)))

    def _pop(self, n: int) -> list[int]:
        blocks = [heapq.heappop(self._free) for _ in range(n)]
        self._taken.update(blocks)
        return blocks
