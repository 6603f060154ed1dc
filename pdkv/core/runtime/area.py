"""A device's staging area, lent out in ranges of whole pages."""

from collections import deque
from typing import Any, NamedTuple

from pdkv.core.runtime.kernel import Kernel, Signal

_PAGES = 512  # at least; each page that is read costs the library a little time
_LEAST_PAGE = 64
_SLOTS = 8


def power_of_two_within(limit: int) -> int:
    return 1 << limit.bit_length() - 1


class AreaSize(NamedTuple):
    """`slot_bytes` is what release 0.1.0 makes of the same setting. All are 0 with no staging."""

    nbytes: int = 0
    page_bytes: int = 0
    slot_bytes: int = 0

    @classmethod
    def of(cls, staging_bytes: int) -> "AreaSize":
        """Pages are powers of two, so the smaller page of any two areas divides both."""
        page = power_of_two_within(max(_LEAST_PAGE, staging_bytes // _PAGES))
        slot = staging_bytes // _SLOTS // _LEAST_PAGE * _LEAST_PAGE
        return cls(staging_bytes // page * page, page, slot) if slot else cls()


class _Wish(NamedTuple):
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
        self._waiting: deque[_Wish] = deque()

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
        wish = _Wish(nbytes + -nbytes % page, alignment, Signal(self._kernel))
        self._waiting.append(wish)
        self._serve()
        await self._kernel.wait(wish.offset, unless, seconds=seconds)
        if wish.offset.done:
            return wish.offset.value
        self._waiting.remove(wish)
        self._serve()
        return None

    def give(self, offset: int) -> None:
        self.used -= self._taken.pop(offset)
        self._serve()

    def _serve(self) -> None:
        kept = 0  # at the start, for a wish that waits for it and lets the others pass
        for wish in list(self._waiting):
            offset = self._find(wish, kept)
            if offset is not None:
                self._waiting.remove(wish)
                self._taken[offset] = wish.nbytes
                self.used += wish.nbytes
                wish.offset.set(offset)
            elif wish.alignment:
                return
            else:
                kept = max(kept, wish.nbytes)

    def _find(self, wish: _Wish, kept: int) -> int | None:
        end = self.size.nbytes
        if not wish.alignment:
            return 0 if not kept and wish.nbytes <= min(self._taken, default=end) else None
        for start, nbytes in [*sorted(self._taken.items(), reverse=True), (0, 0)]:
            offset = (end - wish.nbytes) // wish.alignment * wish.alignment
            if offset >= max(start + nbytes, kept):
                return offset
            end = start
        return None
