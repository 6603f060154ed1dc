"""Which kinds of read a link has been seen to make rightly, by core/pulls/verify.py."""

from pdkv.cache.layout import Tiling
from pdkv.plan.waves import DirectRead, StagedRead

# Some samples would agree on a link that reads the wrong block too, so they prove nothing. But a
# link that only ever gives such samples must not be sampled for ever.
_MOST_WEAK_SAMPLES = 16


class Proofs:
    """A kind of read is a way, direct or staged, with the tilings of its two ends."""

    def __init__(self) -> None:
        self._samples_left: dict[tuple[type, Tiling, Tiling], int] = {}

    def lack(self, read: DirectRead | StagedRead) -> bool:
        return self._samples_left.get(_kind(read), _MOST_WEAK_SAMPLES) > 0

    def add(self, read: DirectRead | StagedRead, *, weak: bool) -> None:
        """A sample of this read has agreed with its source."""
        left = self._samples_left.get(_kind(read), _MOST_WEAK_SAMPLES)
        self._samples_left[_kind(read)] = left - 1 if weak else 0


def _kind(read: DirectRead | StagedRead) -> tuple[type, Tiling, Tiling]:
    return type(read), read.source.there, read.source.here
