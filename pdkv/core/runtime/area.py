"""A device's staging area, lent out in ranges of whole pages."""

from collections import deque
from typing import Any

from pdkv.core.planning.pages import PARTS, AreaSize
from pdkv.core.runtime.kernel import Kernel, Signal


class Area:
    """A range lies within one part, so that as many ranges as there are parts always fit."""

    def __init__(self, kernel: Kernel, size: AreaSize) -> None:
        self.size = size
        self.used = 0
        self._kernel = kernel
        self._borders = [part * size.part_bytes for part in range(PARTS)]
        self._lent: dict[int, int] = {}  # the bytes at each offset
        self._waiting: deque[tuple[int, Signal[int]]] = deque()

    def lend(self, nbytes: int) -> int | None:
        """The offset of a range, if there is room."""
        nbytes += -nbytes % self.size.page_bytes
        end, borders = self.size.nbytes, [(at, 0) for at in self._borders]
        for start, length in sorted([*self._lent.items(), *borders], reverse=True):
            if end - nbytes >= start + length:
                return self._lend_at(end - nbytes, nbytes)
            end = start
        return None

    def _lend_at(self, offset: int, nbytes: int) -> int:
        self._lent[offset] = nbytes
        self.used += nbytes
        return offset

    async def take(self, nbytes: int, unless: Signal[Any]) -> int | None:
        """Wait for a range, first come, first served. None if `unless` comes first."""
        lent: Signal[int] = Signal(self._kernel)
        waiter = nbytes, lent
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
            nbytes, lent = self._waiting[0]
            if (offset := self.lend(nbytes)) is None:
                return
            self._waiting.popleft()
            lent.set(offset)
