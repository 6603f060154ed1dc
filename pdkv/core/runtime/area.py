"""A device's staging area, lent out in ranges of whole pages."""

from collections import deque
from typing import Any, NamedTuple

from pdkv.core.planning.pages import AreaSize
from pdkv.core.runtime.kernel import Kernel, Signal


class _Waiter(NamedTuple):
    nbytes: int
    alignment: int  # 0: it must start at offset 0
    offset: Signal[int]


class Area:
    """First come, first served. Ranges are taken from the end, which keeps the start free."""

    def __init__(self, kernel: Kernel, size: AreaSize) -> None:
        self.size = size
        self.used = 0
        self._kernel = kernel
        self._taken: dict[int, int] = {}  # the bytes at each offset
        self._waiting: deque[_Waiter] = deque()

    async def take(
        self, nbytes: int, unless: Signal[Any], seconds: float | None = None, *, alignment: int = 1
    ) -> int | None:
        """The offset of a range; or None if `unless` or the time comes first.

        `alignment` is a power of two, or 0 for the very start of the area.
        """
        if unless.done:
            return None
        page = self.size.page_bytes
        alignment = alignment and max(alignment, page)
        waiter = _Waiter(nbytes + -nbytes % page, alignment, Signal(self._kernel))
        self._waiting.append(waiter)
        self._serve()
        await self._kernel.wait(waiter.offset, unless, seconds=seconds)
        if waiter.offset.done:
            return waiter.offset.value
        self._waiting.remove(waiter)
        self._serve()
        return None

    def give(self, offset: int) -> None:
        self.used -= self._taken.pop(offset)
        self._serve()

    def _serve(self) -> None:
        kept = 0  # at the start, for one who waits for that place, and lets the others pass
        for waiter in list(self._waiting):
            offset = self._find(waiter, kept)
            if offset is not None:
                self._waiting.remove(waiter)
                self._taken[offset] = waiter.nbytes
                self.used += waiter.nbytes
                waiter.offset.set(offset)
            elif waiter.alignment:
                return
            else:
                kept = max(kept, waiter.nbytes)

    def _find(self, waiter: _Waiter, kept: int) -> int | None:
        end = self.size.nbytes
        if not waiter.alignment:
            return 0 if not kept and waiter.nbytes <= min(self._taken, default=end) else None
        for start, nbytes in [*sorted(self._taken.items(), reverse=True), (0, 0)]:
            offset = (end - waiter.nbytes) // waiter.alignment * waiter.alignment
            if offset >= max(start + nbytes, kept):
                return offset
            end = start
        return None
