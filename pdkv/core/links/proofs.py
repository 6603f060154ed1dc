"""Which kinds of read a link has been seen to make rightly, by core/decode/verify.py."""

from pdkv.cache.layout import Tiling
from pdkv.core.planning.waves import DirectRead, StagedRead

# A sample whose spots are all alike, as in a cache that nothing has written to, would agree with
# the wrong block too. So it proves nothing; but such a cache must not be sampled for ever.
_MOST_UNIFORM_SAMPLES = 16


class Proofs:
    """A kind of read is a way, direct or staged, with the tilings of its two ends."""

    def __init__(self) -> None:
        self._samples_left: dict[tuple[type, Tiling, Tiling], int] = {}

    def lack(self, read: DirectRead | StagedRead) -> bool:
        return self._samples_left.get(_kind(read), _MOST_UNIFORM_SAMPLES) > 0

    def add(self, read: DirectRead | StagedRead, *, uniform: bool) -> None:
        """A sample of this read has agreed with its source."""
        left = self._samples_left.get(_kind(read), _MOST_UNIFORM_SAMPLES)
        self._samples_left[_kind(read)] = left - 1 if uniform else 0


def _kind(read: DirectRead | StagedRead) -> tuple[type, Tiling, Tiling]:
    return type(read), read.source.there, read.source.here
