"""The cost model: which way is quicker for a wave, and how large a wave is.

Each way, direct or staged, has a price in seconds, made from the link's rate, what small reads lose
on the link, and what copies cost. That price is too low, since it leaves out the waits for the
interpreter and the device. So each link also learns by what factor real waves overrun their price,
and compares the corrected prices. The factor of the way that is not taken drifts back towards 1. A
link therefore tries that way again now and then, but only if its plain price says it could win.

A wave's size follows the link's measured rate, so that the waves in flight take `wave_seconds`.
"""

import bisect
from collections import defaultdict
from typing import NamedTuple

Curve = tuple[tuple[int, float], ...]  # (bytes per read, seconds lost on each such read)
PageCounts = tuple[tuple[int, int], ...]  # (bytes in a page, how many such pages)

_ROCE_PEAK = 24e9  # bytes a second, for a link whose rate has not been measured
_FIRST_WAVE = 64 << 20  # bytes, on a device with no staging area to size the first wave by
_HEADROOM = 0.75  # a wave is sized to take this share of its time, in case the link slows down
# A link's pump holds three waves: one that moves, one that waits in the library, and one whose call
# has returned, but which is not settled until the next call has returned too.
_FULL_WAVES = 3
WAVES_IN_PUMP = _FULL_WAVES / _HEADROOM  # how many waves' time there is in `wave_seconds`

# Fixed costs, in seconds.
PER_ID = 0.4e-6  # the library's work on the host for each block id that a call lists
CALL = 100e-6  # to wake a thread and enter the library, which any wave waits for
ROUND_TRIP = 300e-6  # to the rank and back, twice, which a staged wave waits for too

# Staging takes memory bandwidth from both engines, so it must be clearly quicker.
_STAGING_MARGIN = 0.93
_LEARNING = 0.3  # how far one wave moves its own way's overrun towards what was seen
_REMEMBERING = 15 / 16  # how much of an overrun still counts after a wave has gone the other way


class CopyCost(NamedTuple):
    """The parts of the time of one gather or one scatter, in seconds."""

    per_range: float
    per_tensor: float
    per_block: float = 0.0  # for each block of each tensor
    per_byte: float = 0.0
    beside_the_link: bool = False  # copies run while the link reads, and do not take turns with it

    def staging(self, on_link: float, nbytes: int, blocks: int, tensors: int, ranges: int) -> float:
        """The price of a staged wave whose reads take `on_link` seconds."""
        copy = ranges * self.per_range + tensors * (self.per_tensor + blocks * self.per_block)
        copy += nbytes * self.per_byte
        if self.beside_the_link:  # the slower sets the time, and the quicker adds one range
            return CALL + ROUND_TRIP + max(on_link, copy) + min(on_link, copy) / ranges
        return CALL + ROUND_TRIP + on_link + 2 * copy


# The host's copier, which shares a CPU's memory with the simulated link. A device's is measured.
HOST_COPY = CopyCost(per_range=50e-6, per_tensor=1e-6, per_block=0.05e-6, per_byte=1 / 8e9)


class Probe(NamedTuple):
    """What timing a link has found. The curve is empty if timing would have been too slow."""

    curve: Curve = ()
    bytes_per_second: float = 0.0


def curve_of(read_cost: float) -> Curve:
    """The curve of a link on which no read, however small, takes less than `read_cost`."""
    return ((0, read_cost), (max(1, int(read_cost * _ROCE_PEAK)), 0.0))


def loss(curve: Curve, nbytes: int) -> float:
    """The seconds that one read of `nbytes` takes beyond its share of a large read."""
    at = bisect.bisect_left(curve, (nbytes,))
    if at == 0:
        return curve[0][1]
    if at == len(curve):
        return curve[-1][1]
    small, small_loss = curve[at - 1]
    large, large_loss = curve[at]
    return small_loss + (large_loss - small_loss) * (nbytes - small) / (large - small)


class Pace:
    """Keeps a wave's size, `nbytes`, such that the waves in the pump end in `wave_seconds`."""

    def __init__(self, staging_bytes: int, wave_seconds: float, call_timeout: float) -> None:
        self.first = staging_bytes // 2 or _FIRST_WAVE  # the size before anything is known
        self.nbytes = self.first
        self.measured = False
        self._seconds = wave_seconds * _HEADROOM / _FULL_WAVES  # that one wave should take
        self._timeout = call_timeout

    def fits(self, nbytes: int) -> bool:
        """Whether a pump full of such waves would still end within `wave_seconds`."""
        return nbytes * _HEADROOM <= self.nbytes

    def blocks(self, left: int, block_bytes: int, *, whole: bool = False) -> int:
        """How many of the `left` blocks go in the next wave.

        A wave may use up its headroom if it then takes all of them, which saves a small last wave.
        If they are a `whole` pull, one wave may take the time of three, since cutting it would
        separate blocks that the library could have read as one.
        """
        waves = _FULL_WAVES if whole and self.measured else 1
        if self.fits(left * block_bytes // waves):
            return left
        return max(1, self.nbytes // block_bytes)

    def expect(self, bytes_per_second: float) -> None:
        """Before any wave has been timed, start no larger than a probe allows."""
        if bytes_per_second and not self.measured:
            self.nbytes = min(self.nbytes, self._size_at(bytes_per_second))

    def observe(self, nbytes: int, seconds: float) -> None:
        """Follow a call's measured rate. One slow call changes little, unless it was very slow."""
        wanted = self._size_at(nbytes / seconds)
        if wanted >= self.nbytes:
            self.nbytes = min(wanted, 4 * self.nbytes)
        elif seconds > self._timeout / 8:
            self.nbytes = wanted
        elif seconds > self._seconds:  # a quicker call has a low rate only because it was small
            self.nbytes = max(wanted, self.nbytes // 2)
        self.measured = True

    def timed_out(self, nbytes: int) -> None:
        """A call of `nbytes` has timed out, so the next is at most half as large."""
        wanted = max(self.first // 64, self._size_at(nbytes / self._timeout))
        self.nbytes = max(1, min(nbytes // 2, wanted))
        self.measured = False

    def _size_at(self, bytes_per_second: float) -> int:
        """The size of a wave at this rate.

        Each wave has a fixed cost, so it is made very small only to stay clear of the timeout.
        """
        least = min(self.first // 64, bytes_per_second * self._timeout / 8)
        return max(1, int(max(least, bytes_per_second * self._seconds)))


class WaveKind(NamedTuple):
    """A class of waves that overrun their price by about the same factor.

    Fixed waits are most of a small wave's time, and little of a large one's. On a busy link they
    pass while other waves are read.
    """

    size: int  # goes up by one for each eightfold of bytes
    busy: bool

    @classmethod
    def of(cls, nbytes: int, *, busy: bool) -> "WaveKind":
        return cls(nbytes.bit_length() // 3, busy)


class Overrun:
    """By what factor the waves of one way and one kind take longer than their price.

    A way that is passed over looks better and better, until a wave tries it. Then its whole factor
    counts again, even before that wave lands. Otherwise, on a link with a long queue, every wave
    that was planned meanwhile would try it too.
    """

    def __init__(self) -> None:
        self._measured = 1.0
        self._unchosen = 0  # waves that have gone the other way since this was last chosen
        self._unmeasured = 0  # and since it was last measured

    @property
    def factor(self) -> float:
        return 1 + (self._measured - 1) * _REMEMBERING**self._unchosen

    def choose(self) -> None:
        self._unchosen = 0

    def pass_over(self) -> None:
        self._unchosen += 1
        self._unmeasured += 1

    def learn(self, seen: float) -> None:
        seen = min(seen, 2 * self._measured)  # so that one stall cannot turn the choice
        kept = (1 - _LEARNING) * _REMEMBERING**self._unmeasured
        self._measured = kept * self._measured + (1 - kept) * seen
        self._unmeasured = 0


class LinkModel:
    """What is known of the speed of the link to one rank. It is kept if the link is remade."""

    def __init__(self, staging_bytes: int, wave_seconds: float, call_timeout: float) -> None:
        self.direct = Pace(staging_bytes, wave_seconds, call_timeout)
        self.staged = Pace(staging_bytes, wave_seconds, call_timeout)
        self.curve: Curve = ()  # while it is empty, whatever can be read directly is
        self.bytes_per_second = _ROCE_PEAK
        self._probed = False  # a curve that comes from `read_cost` instead is never corrected
        # By whether a wave is staged, and by its kind.
        self._overruns: dict[tuple[bool, WaveKind], Overrun] = defaultdict(Overrun)
        self._lost: dict[PageCounts, float] = {}  # the answers of `lost_on`

    @property
    def small_bytes(self) -> int:
        """A pull of up to this size goes ahead of larger ones."""
        return min(self.direct.first // 8, self.direct.nbytes // 4, self.staged.nbytes // 4)

    def teach(self, found: Probe) -> None:
        self.curve = found.curve
        self._lost.clear()
        if found.bytes_per_second:
            self.bytes_per_second = found.bytes_per_second
            self._probed = True
            self.direct.expect(found.bytes_per_second)
            self.staged.expect(found.bytes_per_second)

    def lost_on(self, pages: PageCounts) -> float:
        """The seconds that are lost if each of these pages is a read of its own."""
        lost = self._lost.get(pages)
        if lost is None:
            lost = sum(count * loss(self.curve, size) for size, count in pages)
            self._lost[pages] = lost
        return lost

    def choose_staging(self, kind: WaveKind, direct: float, staged: float) -> bool:
        """Whether to stage a wave that has these two prices, before and after their overruns."""
        direct *= _STAGING_MARGIN
        if staged >= direct:
            return False
        overruns = self._overruns
        staging = staged * overruns[True, kind].factor < direct * overruns[False, kind].factor
        overruns[staging, kind].choose()
        overruns[not staging, kind].pass_over()
        return staging

    def learn(self, kind: WaveKind, overrun: float, *, staged: bool) -> None:
        """Note that a wave has taken `overrun` times its price."""
        if self._probed:
            self._overruns[staged, kind].learn(overrun)
