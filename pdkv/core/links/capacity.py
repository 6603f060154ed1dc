"""How many bytes a link moves in a second while pulls wait for it."""

import statistics
from collections import deque

_FIRST_SAMPLES, _SAMPLES = 3, 9  # whose median a few stalls do not move
_EVIDENCE = 0.2


class Capacity:
    """Each sample covers at least `sample_seconds`."""

    def __init__(self, sample_seconds: float) -> None:
        self._sample_seconds = sample_seconds
        self._samples: deque[tuple[float, float]] = deque(maxlen=_SAMPLES)  # rates, and seconds
        self._since: float | None = None  # the start of the present sample
        self._nbytes = 0

    @property
    def rate(self) -> float | None:
        if len(self._samples) < _FIRST_SAMPLES:
            return None
        return statistics.median(rate for rate, _ in self._samples)

    def is_known_for(self, seconds: float) -> bool:
        """Whether the rate may be trusted for so long. The first samples may all be stalls."""
        watched = sum(length for _, length in self._samples)
        return len(self._samples) == _SAMPLES or watched >= _EVIDENCE * seconds

    def landed(self, nbytes: int, now: float) -> bool:
        """Whether that has made a new sample."""
        if self._since is None:
            self._since, self._nbytes = now, 0
            return False
        self._nbytes += nbytes
        if (seconds := now - self._since) < self._sample_seconds:
            return False
        self._samples.append((self._nbytes / seconds, seconds))
        self._since, self._nbytes = now, 0
        return True

    def forget(self) -> None:
        """Nothing waits, so the link may idle, and it may have changed by the next time."""
        if self._since is not None:
            self._since = None
            self._samples.clear()
