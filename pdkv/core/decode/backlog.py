"""The pulls that share the way to one prompt engine, and which of them cannot end in time.

A link serves its oldest pull first. While some pull waits, the rate at which blocks land is the
link's capacity, which says when each would end. One that would be late is refused, so that the link
spends its time on pulls that complete. The oldest pull is never refused.
"""

import statistics
from collections import deque
from collections.abc import Callable

from msgspec import Struct

from pdkv.core.decode.mover import Mover
from pdkv.core.runtime.runtime import Runtime
from pdkv.status import Outcome, Status

_FIRST_SAMPLES, _SAMPLES = 3, 9  # of the rate, whose median a short stall does not move
_MARGIN = 1.1  # of a pull's own time: one that only just fits is likely to waste it all


class Entry(Struct):
    blocks: int  # still to land
    deadline: float
    mover: Mover
    refuse: Callable[[Outcome], object]
    seconds: float = 0.0  # that it adds to the wait of those behind it


class Backlog:
    def __init__(self, runtime: Runtime) -> None:
        self.entries: dict[int, Entry] = {}  # by number; a lower one is older
        self._runtime = runtime
        self._rates: deque[float] = deque(maxlen=_SAMPLES)  # blocks a second
        self._since: float | None = None  # the start of the present sample
        self._blocks = 0
        self._empty_at = 0.0

    def join(self, number: int, entry: Entry) -> None:
        self.entries[number] = entry
        if len(self._rates) >= _FIRST_SAMPLES:
            self._admit(entry, statistics.median(self._rates))

    def leave(self, number: int) -> None:
        entry = self.entries.pop(number)
        self._empty_at -= entry.seconds if entry.blocks else 0

    def landed(self, number: int, blocks: int) -> None:
        self.entries[number].blocks = max(0, self.entries[number].blocks - blocks)
        now = self._runtime.now
        if next(
            reversed(self.entries.values())
        ).mover.under_way:  # nothing waits, so the link may idle
            self._since = None
            self._rates.clear()
        elif self._since is None:
            self._since, self._blocks = now, 0
        else:
            self._blocks += blocks
            if now - self._since >= self._runtime.policy.wave_seconds:
                self._rates.append(self._blocks / (now - self._since))
                self._since, self._blocks = now, 0
                if len(self._rates) >= _FIRST_SAMPLES:
                    self._review()

    def _review(self) -> None:
        self._empty_at, rate = self._runtime.now, statistics.median(self._rates)
        for number in sorted(self.entries):
            self._admit(self.entries[number], rate)

    def _admit(self, entry: Entry, rate: float) -> None:
        now, seconds = self._runtime.now, entry.blocks / rate
        wait, left = max(0.0, self._empty_at - now), entry.deadline - now
        entry.seconds = 0.0
        if entry.mover.halt.done:
            return
        if wait and not entry.mover.under_way and wait + seconds * _MARGIN > left:
            cause = (
                f"the link is overloaded: this pull would wait {wait:.3g} s and take "
                f"{seconds:.3g} s, but its timeout leaves {left:.3g} s"
            )
            entry.refuse(Outcome(Status.LINK_BUSY, cause))
        else:
            entry.seconds = max(0.0, min(seconds, left - wait))
            self._empty_at = now + wait + entry.seconds
