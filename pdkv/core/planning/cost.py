"""The cost model: what small reads lose on a link, what staging costs, and how long a wave is."""

import bisect
from dataclasses import dataclass
from typing import NamedTuple

Curve = tuple[tuple[int, float], ...]  # (bytes per read, seconds lost on each such read)

_ROCE_PEAK = 24e9  # bytes a second; turns a configured cost per read into a curve
_FIRST_WAVE = 64 << 20  # on a device with no staging area to go by
_HEADROOM = 0.75  # so that a wave that is slower than the last still ends in time
CALLS_AT_ONCE = 2  # on a link: one that runs, and one that waits at the library's own mutex
PER_ID = 0.4e-6  # the library's work on the host for each block id that a call lists
_ROUND_TRIP = 300e-6  # the one more that a staged wave waits for


class CopyCost(NamedTuple):
    """One gather or one scatter."""

    bytes_per_second: float
    per_range: float
    per_tensor: float
    per_block: float = 0.0  # for each block of each tensor

    def staging(self, nbytes: int, blocks: int, tensors: int, ranges: int = 1) -> float:
        """The seconds that staging adds to a wave. The copies are counted as if in series."""
        fixed = ranges * self.per_range + tensors * (self.per_tensor + blocks * self.per_block)
        return _ROUND_TRIP + 2 * (nbytes / self.bytes_per_second + fixed)


# The native copier, which shares a CPU's memory with the simulated link. A device's is measured.
HOST_COPY = CopyCost(8e9, 50e-6, 1e-6, 0.05e-6)


class Probe(NamedTuple):
    """What timing a link has found. The curve is empty if that would have taken too long."""

    curve: Curve = ()
    bytes_per_second: float = 0.0


def curve_of(read_cost: float) -> Curve:
    """For a link on which no read, however small, takes less than `read_cost` seconds."""
    return ((0, read_cost), (max(1, int(read_cost * _ROCE_PEAK)), 0.0))


def loss(curve: Curve, nbytes: int) -> float:
    """The seconds that one read of `nbytes` takes beyond its share of a large read."""
    at = bisect.bisect_left(curve, (nbytes,))
    if at in (0, len(curve)):
        return curve[min(at, len(curve) - 1)][1]
    (small, at_small), (large, at_large) = curve[at - 1], curve[at]
    return at_small + (at_large - at_small) * (nbytes - small) / (large - small)


class Pace:
    """The bytes in a wave, kept so that the calls in flight end within `wave_seconds`."""

    def __init__(self, staging_bytes: int, wave_seconds: float, call_timeout: float) -> None:
        self.first = self.nbytes = staging_bytes // 2 or _FIRST_WAVE
        self.measured = False
        self._seconds, self._timeout = wave_seconds * _HEADROOM / CALLS_AT_ONCE, call_timeout

    def fits(self, nbytes: int) -> bool:
        """Whether one of the calls in flight may be so large, if the headroom is spent."""
        return nbytes * _HEADROOM <= self.nbytes

    def blocks(self, left: int, block_bytes: int, whole: bool = False) -> int:
        """How many of those left go in the next wave. The headroom is spent to save a last one.

        A `whole` pull may take the time of both calls, since cutting it would part its neighbours.
        """
        if self.fits(left * block_bytes // (CALLS_AT_ONCE if whole and self.measured else 1)):
            return left
        return max(1, self.nbytes // block_bytes)

    def expect(self, bytes_per_second: float) -> None:
        """Before any wave has been timed, start no larger than a probe allows."""
        if bytes_per_second and not self.measured:
            self.nbytes = min(self.nbytes, self._at(bytes_per_second))

    def observe(self, nbytes: int, seconds: float) -> None:
        wanted = self._at(nbytes / seconds)
        if wanted >= self.nbytes:
            self.nbytes = min(wanted, 4 * self.nbytes)
        elif seconds > self._timeout / 8:
            self.nbytes = wanted
        elif seconds > self._seconds:  # a short call is slow only because it is small
            self.nbytes = max(wanted, self.nbytes // 2)
        self.measured = True

    def timed_out(self, nbytes: int) -> None:
        least = self.first // 64
        self.nbytes = max(1, min(nbytes // 2, max(least, self._at(nbytes / self._timeout))))
        self.measured = False

    def _at(self, bytes_per_second: float) -> int:
        """Waves are not cut very small merely to be quick, since each has a fixed cost."""
        least = min(self.first // 64, bytes_per_second * self._timeout / 8)
        return max(1, int(max(least, bytes_per_second * self._seconds)))


@dataclass
class LinkModel:
    """What is known of the way to one rank. It outlives a link, for the next one."""

    direct: Pace
    staged: Pace
    share: int  # the bytes of the rank's staging area that this reader should hold at most
    curve: Curve = ()  # empty if there is no choice to make

    @property
    def small_bytes(self) -> int:
        """A pull of up to this size goes ahead of larger ones."""
        return min(self.direct.first // 8, self.direct.nbytes // 4, self.staged.nbytes // 4)
