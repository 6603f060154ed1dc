"""What a decode engine reports about each prompt engine, and which of those links stand out."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Annotated

from msgspec import Meta, Struct

_Count = Annotated[int, Meta(ge=0)]
_Seconds = Annotated[float, Meta(ge=0, le=1e12)]

_NOTICEABLE = 0.02  # seconds a pull; what is shorter is noise, however it compares
_SLOWER = 4  # times


class Peer(Struct, frozen=True):
    """From `pulls` on, the fields are sums over the latest pulls."""

    linked: bool
    failure: str
    open: _Count
    pulls: _Count
    failed: _Count
    busy: _Count  # those of the failed that were refused because they could not end in time
    bytes: _Count
    phases: dict[str, _Seconds]
    rank: str = ""  # in an engine of several, the one whose pulls these are

    def _mean(self, total: float) -> float | None:
        served = self.pulls - self.busy
        return total / served if served > 0 else None

    @property
    def seconds(self) -> float | None:
        return self._mean(sum(self.phases.values()))

    @property
    def queue_seconds(self) -> float | None:
        return self._mean(self.phases.get("queue", 0.0))

    @property
    def read_rate(self) -> float | None:
        """In bytes a second. It leaves out the wait for the link, so load does not lower it."""
        seconds = self.phases.get("read", 0.0)
        return self.bytes / seconds if self.bytes and seconds > 1e-9 else None

    @property
    def longest_phase(self) -> str | None:
        return max(self.phases, key=self.phases.__getitem__, default=None)

    @property
    def reading(self) -> tuple[float, float]:
        """The bytes of a pull, and the seconds for which it reads."""
        return self._mean(self.bytes) or 0.0, self._mean(self.phases.get("read", 0.0)) or 0.0


def troubles(peers: Sequence[Peer]) -> Iterator[list[str]]:
    """For each link. One is slow only by comparison, since nothing says how fast it should be.

    Small pulls have a low speed on any link. So another link is taken to need the time of its own
    pulls for any that are smaller, and to keep its speed for any that are larger.
    """
    known = sorted(peer.reading for peer in peers if peer.read_rate and peer.reading[0])
    pace_below = [*accumulate((seconds / size for size, seconds in known), min, initial=math.inf)]
    time_above = [*accumulate((seconds for _, seconds in known[::-1]), min, initial=math.inf)][::-1]
    for peer in peers:
        size, seconds = peer.reading
        place = bisect_left(known, (size, 0.0))
        elsewhere = min(time_above[place], pace_below[place] * max(size, 1))
        waits = peer.longest_phase == "queue" and (peer.queue_seconds or 0) > _NOTICEABLE
        found = {
            "failing": peer.failure or peer.failed - peer.busy > peer.pulls / 2,
            "slow": seconds > max(_NOTICEABLE, _SLOWER * elsewhere),
            "overloaded": peer.busy or waits,
        }
        yield [name for name, holds in found.items() if holds]
