"""The order in which pulls use a link: the oldest first, but small ones go ahead."""

import heapq
import itertools
from typing import Any, Generic, NamedTuple, TypeVar

from pdkv.core.runtime.kernel import Kernel, Signal

_PASSES = 16  # small turns that may go ahead of one large one, if they are not as large together


class Place(NamedTuple):
    """A pull's place in every line. A lower number is older."""

    large: bool
    number: int


class Waiter:
    """It leaves the line when `done` is set."""

    __slots__ = ("done", "nbytes", "place")

    def __init__(self, kernel: Kernel, place: Place, nbytes: int) -> None:
        self.place, self.nbytes = place, nbytes
        self.done: Signal[Any] = Signal(kernel)


W = TypeVar("W", bound=Waiter)


class Line(Generic[W]):
    def __init__(self) -> None:
        self._heaps: tuple[list[tuple[int, int, W]], ...] = [], []  # the small, and the large
        self._order = itertools.count()
        self._passed = 0.0  # how much of the first large one's size has gone ahead of it

    def add(self, waiter: W) -> None:
        large, number = waiter.place
        heapq.heappush(self._heaps[large], (number, next(self._order), waiter))

    def first(self, large: bool) -> W | None:
        heap = self._heaps[large]
        while heap and heap[0][2].done.done:
            heapq.heappop(heap)
        return heap[0][2] if heap else None

    def next(self) -> W | None:
        small, large = self.first(False), self.first(True)
        return large if large and (not small or self._passed >= 1) else small

    def remove(self, first: W, *, own_turn: bool = True) -> None:
        heapq.heappop(self._heaps[first.place.large])
        if first.place.large:
            self._passed = 0.0
        elif large := self.first(True):
            self._passed += max(first.nbytes / max(1, large.nbytes), own_turn / _PASSES)


class Turns:
    """A semaphore that serves a Line."""

    def __init__(self, kernel: Kernel, count: int) -> None:
        self._kernel, self._count, self._free = kernel, count, count
        self._line = Line[Waiter]()

    @property
    def idle(self) -> bool:
        return self._free == self._count

    async def take(self, place: Place, nbytes: int, unless: Signal[Any]) -> bool:
        """False if `unless` comes first."""
        if unless.done:
            return False
        if self._free and not self._line.next():
            self._free -= 1
            return True
        self._line.add(waiter := Waiter(self._kernel, place, nbytes))
        await self._kernel.wait(waiter.done, unless)
        waiter.done.set(False)
        return bool(waiter.done.value)

    def give(self) -> None:
        self._free += 1
        # One turn at a time, and last, so that a pull that has just had one can ask again.
        self._kernel.last(self._serve)

    def _serve(self) -> None:
        if self._free and (waiter := self._line.next()):
            self._line.remove(waiter)
            self._free -= 1
            waiter.done.set(True)
            self._kernel.last(self._serve)
