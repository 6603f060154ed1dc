"""When a pull or an offer was in which phase. One is kept only for what is traced.

A pull that follows a prefill goes round its phases once for each chunk, so there is no end to their
number. A timeline therefore keeps only the longest stretches, which are where the time went, and
each phase's total.
"""

import heapq
from typing import NamedTuple

from pdkv.settings import limits


class Stretch(NamedTuple):
    """An unbroken time in one phase."""

    seconds: float
    start: float
    phase: str


class Timeline:
    """Its times are those of the node's clock."""

    def __init__(self, now: float, phase: str) -> None:
        self.started = now
        self.ended = now  # of the last stretch so far
        self.seconds: dict[str, float] = {}  # by phase
        self.omitted = 0  # stretches
        self._phase = phase
        self._longest: list[Stretch] = []  # a heap

    def enter(self, phase: str, now: float) -> None:
        if phase != self._phase:
            self.end(now)
            self._phase = phase

    def end(self, now: float) -> None:
        """End the present stretch."""
        if now <= self.ended:
            return
        stretch = Stretch(now - self.ended, self.ended, self._phase)
        self.ended = now
        self.seconds[stretch.phase] = self.seconds.get(stretch.phase, 0.0) + stretch.seconds
        heapq.heappush(self._longest, stretch)
        if len(self._longest) > limits.SPAN_PARTS:
            heapq.heappop(self._longest)
            self.omitted += 1

    def stretches(self) -> list[Stretch]:
        return sorted(self._longest, key=lambda each: each.start)
