"""Refuses the pulls that an overloaded link could not finish in time.

While large pulls wait for a link, the rate at which bytes land is its capacity, which says when
each of them would end. One that would be late is refused, so that the link spends its time on pulls
that can complete. A pull that has begun is never refused.

A wrong refusal may fail a request, and a low rate may be only a stall that is about to end. So the
rate that has been seen is believed only as far ahead as the link has been watched. A pull whose
deadline lies beyond that is refused only if it would be late even at the link's best.
"""

import statistics
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from pdkv.status import Outcome, Status

_FIRST_SAMPLES, _SAMPLES = 9, 31  # the rate is their median, which a few stalls do not move
_MARGIN = 1.1  # of a pull's own time: one that only just fits is likely to waste it all
_MUCH_LARGER = 4  # such waves share each wave's fixed costs among far more bytes


class WaitingPull(Protocol):
    under_way: bool  # whether any of its waves has gone into a pump

    def seconds_left(self) -> float: ...
    def is_patient(self) -> bool: ...
    def refuse(self, cause: Outcome) -> None: ...


class Need(NamedTuple):
    """What one pull still wants of the link."""

    pull: WaitingPull
    nbytes: float
    wave_bytes: int


class Capacity:
    """A link's bytes a second while pulls wait. Each sample covers at least `sample_seconds`.

    `peak` is the rate of the link's largest reads, as far as that is known.
    """

    def __init__(self, sample_seconds: float, peak: float, now: float) -> None:
        self._sample_seconds = sample_seconds
        self._peak = peak
        self._rates: deque[float] = deque(maxlen=_SAMPLES)
        self._largest_waves: deque[int] = deque(maxlen=_SAMPLES)  # of each sample
        self._began = now
        self._since = now  # the start of the present sample
        self._nbytes = 0
        self._largest_wave = 0

    def landed(self, nbytes: int, now: float) -> bool:
        """Note a wave. True if that completes a sample."""
        self._nbytes += nbytes
        self._largest_wave = max(self._largest_wave, nbytes)
        seconds = now - self._since
        if seconds < self._sample_seconds:
            return False
        self._rates.append(self._nbytes / seconds)
        self._largest_waves.append(self._largest_wave)
        self._since = now
        self._nbytes = 0
        self._largest_wave = 0
        return True

    def refuse_late(self, bytes_ahead: float, needs: Iterable[Need]) -> None:
        """`needs` are in the order in which they would be served."""
        if len(self._rates) < _FIRST_SAMPLES:
            return
        watched = self._since - self._began
        usual = statistics.median(self._rates)
        best = max(self._peak, *self._rates)
        usual_wave = statistics.median(self._largest_waves)
        wait = bytes_ahead / usual
        for pull, nbytes, wave_bytes in needs:
            left = pull.seconds_left()
            seconds = nbytes / (best if wave_bytes > _MUCH_LARGER * usual_wave else usual)
            own = 0.0 if pull.is_patient() else seconds  # each wave renews a patient deadline
            late = wait + own * _MARGIN > left
            if left > watched:
                late = (bytes_ahead + (nbytes if own else 0)) / best > left
            if late and wait and not pull.under_way:
                cause = (
                    f"the link is overloaded: this pull would wait {wait:.3g} s and take "
                    f"{seconds:.3g} s, but its timeout leaves {left:.3g} s"
                )
                pull.refuse(Outcome(Status.LINK_BUSY, cause))
            elif wait + own <= left or left > watched:
                wait += seconds
                bytes_ahead += nbytes
            elif wait < left:  # it will have the link only until its deadline
                bytes_ahead += nbytes * (left - wait) / seconds
                wait = left
