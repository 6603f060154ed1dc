"""A device's staging area, lent out in ranges of whole pages."""

from collections import deque
from typing import Any

from pdkv.core.planning.pages import PARTS, AreaSize
from pdkv.core.runtime.kernel import Kernel, Signal


class Area:
    """Ranges are lent from the end, which keeps the start free for readers of 0.1.0.

    A range lies within one part of the area, so that as many ranges as there are parts always fit.
    """

    def __init__(self, kernel: Kernel, size: AreaSize) -> None:
        self.size = size
        self.used = 0
        self._kernel = kernel
        self._borders = [part * size.part_bytes for part in range(PARTS)]
        self._lent: dict[int, int] = {}  # the bytes at each offset
        self._waiting: deque[tuple[int, int, Signal[int]]] = deque()

    def lend(self, nbytes: int, *, alignment: int = 1, above: int = 0) -> int | None:
        """The offset of a range, if there is room. `alignment` is a power of two."""
        page, end = self.size.page_bytes, self.size.nbytes
        nbytes += -nbytes % page
        # A range that is aligned to more than a page might fit in no part.
        borders = self._borders if alignment <= page else self._borders[:1]
        alignment, lent = max(alignment, page), self._lent.items()
        # And so one may lie across a border, which then starts no free space.
        free = [(at, 0) for at in borders if not any(x < at < x + length for x, length in lent)]
        for start, length in sorted([*lent, *free], reverse=True):
            offset = (end - nbytes) // alignment * alignment
            if offset >= max(start + length, above):
                return self._lend_at(offset, nbytes)
            end = min(end, start)
        return None

    def lend_start(self, nbytes: int) -> int | None:
        nbytes += -nbytes % self.size.page_bytes
        return self._lend_at(0, nbytes) if nbytes <= min(self._lent, default=nbytes) else None

    def _lend_at(self, offset: int, nbytes: int) -> int:
        self._lent[offset] = nbytes
        self.used += nbytes
        return offset

    async def take(self, nbytes: int, alignment: int, unless: Signal[Any]) -> int | None:
        """Wait for a range, first come, first served. None if `unless` comes first."""
        lent: Signal[int] = Signal(self._kernel)
        waiter = nbytes, alignment, lent
        self._waiting.append(waiter)
        self._serve()
        await self._kernel.wait(lent, unless)
        if lent.done:
            return lent.value
        self._waiting.remove(waiter)
        self._serve()
        return None

    def give(self, offset: int) -> None:
        self.used -= self._lent.pop(offset)
        self._serve()

    def _serve(self) -> None:
        while self._waiting:
            nbytes, alignment, lent = self._waiting[0]
            if (offset := self.lend(nbytes, alignment=alignment)) is None:
                return
            self._waiting.popleft()
            lent.set(offset)
