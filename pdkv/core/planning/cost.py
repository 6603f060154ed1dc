"""The cost model: what small reads lose on a link, what staging costs, and how long a wave is."""

import bisect
from dataclasses import dataclass
from typing import NamedTuple

Curve = tuple[tuple[int, float], ...]  # (bytes per read, seconds lost on each such read)

_ROCE_PEAK = 24e9  # bytes a second; turns a configured cost per read into a curve
_FIRST_WAVE, _LEAST_WAVE, _LEAST_TIMED_CALL = 64 << 20, 1 << 20, 1 << 20
_HEADROOM = 0.75  # so that a wave that is slower than the last still ends in time
PER_SLOT = 100e-6  # pdkv's own work between two reads of a staged wave
PER_ID = 0.4e-6  # the library's work on the host for each block id that a call lists
_ROUND_TRIPS = 300e-6  # the two more that a staged wave waits for


class CopyCost(NamedTuple):
    """One gather or one scatter."""

    bytes_per_second: float
    per_block: float  # for each block of each tensor
    per_tensor: float

    def staging(self, nbytes: int, blocks: int, tensors: int) -> float:
        """The seconds that staging adds to a wave. The copies are counted as if in series."""
        each = blocks * self.per_block + self.per_tensor
        return _ROUND_TRIPS + 2 * (nbytes / self.bytes_per_second + tensors * each)


HOST_COPY = CopyCost(8e9, 0.6e-6, 1e-6)
DEVICE_COPY = CopyCost(400e9, 0.0, 20e-6)  # an estimate: not measured on an NPU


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


@dataclass
class Pace:
    """The bytes in a wave, kept to what the link moves within `Policy.wave_seconds`."""

    nbytes: int = _FIRST_WAVE

    def blocks(self, left: int, block_bytes: int) -> int:
        """How many of those left go in the next wave. The headroom is spent to save a last one."""
        if left * block_bytes * _HEADROOM <= self.nbytes:
            return left
        return max(1, self.nbytes // block_bytes)

    def observe(self, nbytes: int, seconds: float, target: float) -> None:
        if seconds > 0 and (nbytes >= _LEAST_TIMED_CALL or seconds > target):
            wanted = int(nbytes / seconds * target * _HEADROOM)
            self.nbytes = max(_LEAST_WAVE, self.nbytes // 2, min(wanted, 4 * self.nbytes))


class LinkModel(NamedTuple):
    curve: Curve  # empty if there is no choice to make
    direct: Pace
    staged: Pace
