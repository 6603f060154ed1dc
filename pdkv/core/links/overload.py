"""Refuses the pulls that an overloaded link could not finish in time.

While large pulls wait for a link, the rate at which bytes land is its capacity, which says when
each of them would end. One that would be late is refused at once, so that the link spends its time
on pulls that can complete. A pull that has begun is never refused.
"""

import statistics
from collections import deque
from collections.abc import Iterable
from typing import Protocol

from pdkv.status import Outcome, Status

_FIRST_SAMPLES, _SAMPLES = 3, 9  # the rate is their median, which a few stalls do not move
_EVIDENCE = 0.2  # the link must have been watched for this part of the time that is predicted
_MARGIN = 1.1  # of a pull's own time: one that only just fits is likely to waste it all


class WaitingPull(Protocol):
    under_way: bool  # whether any of its waves has gone into a pump

    def seconds_left(self) -> float: ...
    def refuse(self, cause: Outcome) -> None: ...


class Capacity:
    """A link's bytes a second while pulls wait. Each sample covers at least `sample_seconds`."""

    def __init__(self, sample_seconds: float, now: float) -> None:
        self._sample_seconds = sample_seconds
        self._samples: deque[tuple[float, float]] = deque(maxlen=_SAMPLES)  # rates, and seconds
        self._since = now  # the start of the present sample
        self._nbytes = 0

    def landed(self, nbytes: int, now: float) -> bool:
        """Note a wave. True if that completes a sample."""
        self._nbytes += nbytes
        seconds = now - self._since
        if seconds < self._sample_seconds:
            return False
        self._samples.append((self._nbytes / seconds, seconds))
        self._since = now
        self._nbytes = 0
        return True

    def refuse_late(self, bytes_ahead: int, pulls: Iterable[tuple[WaitingPull, float]]) -> None:
        """`pulls` are in the order in which they would be served, each with the bytes it needs."""
        if len(self._samples) < _FIRST_SAMPLES:
            return
        rate = statistics.median(rate for rate, _ in self._samples)
        wait = bytes_ahead / rate
        for pull, nbytes in pulls:
            seconds = nbytes / rate
            left = pull.seconds_left()
            late = wait + seconds * _MARGIN > left and self._is_known_for(left)
            if late and wait and not pull.under_way:
                cause = (
                    f"the link is overloaded: this pull would wait {wait:.3g} s and take "
                    f"{seconds:.3g} s, but its timeout leaves {left:.3g} s"
                )
                pull.refuse(Outcome(Status.LINK_BUSY, cause))
            else:
                wait += max(0.0, min(seconds, left - wait))

    def _is_known_for(self, seconds: float) -> bool:
        """Whether the rate may be trusted for so long. The first samples may all be stalls."""
        watched = sum(length for _, length in self._samples)
        return len(self._samples) == _SAMPLES or watched >= _EVIDENCE * seconds
