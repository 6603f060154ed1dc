"""The cost model: which way is quicker for a wave, and how large a wave is.

Each way has a price from first principles: the link's rate, what small reads lose on it, and what
copies cost. That price is hopeful, since it leaves out the waits for the interpreter and the
device. So each link also learns by how much whole waves have overrun their price, and chooses by
the two together. What it has learnt of the way that it does not take fades. It therefore tries that
way again now and then, but only if the hopeful price says that it could win.
"""

import bisect
from typing import NamedTuple

Curve = tuple[tuple[int, float], ...]  # (bytes per read, seconds lost on each such read)
Pages = tuple[tuple[int, int], ...]  # (bytes, how many)

_ROCE_PEAK = 24e9  # bytes a second, for a link whose rate has not been measured
_FIRST_WAVE = 64 << 20  # on a device with no staging area to go by
_HEADROOM = 0.75  # so that a wave that is slower than the last still ends in time
# In a link's pump: one that moves, one that waits in the library, and one whose call has returned
# but is not settled until the next has too.
_FULL_WAVES = 3
WAVES_IN_PUMP = _FULL_WAVES / _HEADROOM  # the same with its headroom, which is `wave_seconds`
PER_ID = 0.4e-6  # the library's work on the host for each block id that a call lists
CALL = 100e-6  # to wake a thread and enter the library, which any wave waits for
ROUND_TRIP = 300e-6  # to the rank and back, twice, which a staged wave waits for too

# Staging takes memory bandwidth from both engines, so it must be clearly quicker.
_STAGING_MARGIN = 0.93
_LEARNING, _FORGETTING = 0.3, 1 / 32  # how far one wave moves what is known of each way


class CopyCost(NamedTuple):
    """The seconds of one gather or one scatter."""

    per_range: float
    per_tensor: float
    per_block: float = 0.0  # for each block of each tensor
    per_byte: float = 0.0
    beside_the_link: bool = False  # or else the copies and the link take turns

    def staging(self, on_link: float, nbytes: int, blocks: int, tensors: int, ranges: int) -> float:
        """The price of a staged wave whose reads take `on_link` seconds."""
        copy = ranges * self.per_range + tensors * (self.per_tensor + blocks * self.per_block)
        copy += nbytes * self.per_byte
        if self.beside_the_link:
            return CALL + ROUND_TRIP + max(on_link, copy) + min(on_link, copy) / ranges
        return CALL + ROUND_TRIP + on_link + 2 * copy


# The host's copier, which shares a CPU's memory with the simulated link. A device's is measured.
HOST_COPY = CopyCost(per_range=50e-6, per_tensor=1e-6, per_block=0.05e-6, per_byte=1 / 8e9)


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
    """The bytes in a wave, kept so that the waves in the pump end within `wave_seconds`."""

    def __init__(self, staging_bytes: int, wave_seconds: float, call_timeout: float) -> None:
        self.first = self.nbytes = staging_bytes // 2 or _FIRST_WAVE
        self.measured = False
        self._seconds, self._timeout = wave_seconds * _HEADROOM / _FULL_WAVES, call_timeout

    def fits(self, nbytes: int) -> bool:
        """Whether a pump full of such waves would still end within `wave_seconds`."""
        return nbytes * _HEADROOM <= self.nbytes

    def blocks(self, left: int, block_bytes: int, whole: bool = False) -> int:
        """How many of those left go in the next wave. The headroom is spent to save a last one.

        A `whole` pull may take the time of all the pump's waves, since a cut would part neighbours.
        """
        if self.fits(left * block_bytes // (_FULL_WAVES if whole and self.measured else 1)):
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


class WaveKind(NamedTuple):
    """Waves of one kind overrun their price alike.

    Fixed waits are most of a small wave's time, and little of a large one's. On a busy link they
    pass while other waves are read.
    """

    size: int
    busy: bool

    @classmethod
    def of(cls, nbytes: int, *, busy: bool) -> "WaveKind":
        return cls(nbytes.bit_length() // 3, busy)


class LinkModel:
    """What is known of the way to one rank. It outlives a link, for the next one."""

    def __init__(self, staging_bytes: int, wave_seconds: float, call_timeout: float) -> None:
        self.direct = Pace(staging_bytes, wave_seconds, call_timeout)
        self.staged = Pace(staging_bytes, wave_seconds, call_timeout)
        self.curve: Curve = ()  # empty if there is no choice to make
        self.bytes_per_second = _ROCE_PEAK
        self._measured = False  # or else the curve is the user's, and its word is final
        # Of whole waves, their time over their price: by whether they were staged, and by kind.
        self._overruns: dict[tuple[bool, WaveKind], float] = {}
        self._lost: dict[Pages, float] = {}

    @property
    def small_bytes(self) -> int:
        """A pull of up to this size goes ahead of larger ones."""
        return min(self.direct.first // 8, self.direct.nbytes // 4, self.staged.nbytes // 4)

    def teach(self, found: Probe) -> None:
        self.curve = found.curve
        self._lost.clear()
        if found.bytes_per_second:
            self.bytes_per_second, self._measured = found.bytes_per_second, True
            self.direct.expect(found.bytes_per_second)
            self.staged.expect(found.bytes_per_second)

    def lost_on(self, pages: Pages) -> float:
        """The seconds that these lose if each is a read of its own."""
        if (lost := self._lost.get(pages)) is None:
            lost = self._lost[pages] = sum(count * loss(self.curve, size) for size, count in pages)
        return lost

    def staging_pays(self, kind: WaveKind, direct: float, staged: float) -> bool:
        """For a wave that has these two prices."""
        if staged >= direct * _STAGING_MARGIN:
            return False
        staged *= self._overruns.get((True, kind), 1.0)
        return staged < direct * self._overruns.get((False, kind), 1.0) * _STAGING_MARGIN

    def learn(self, kind: WaveKind, overrun: float, *, staged: bool) -> None:
        """A wave has taken `overrun` times its price. One stall must not turn the choice."""
        if not self._measured:
            return
        taken, other = (staged, kind), (not staged, kind)
        known = self._overruns.get(taken, 1.0)
        self._overruns[taken] = known + (min(overrun, 2 * known) - known) * _LEARNING
        if other in self._overruns:
            self._overruns[other] += (1 - self._overruns[other]) * _FORGETTING
