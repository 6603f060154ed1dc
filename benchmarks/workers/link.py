"""A model of an Ascend link, which makes each call take as long as it would on hardware.

It stands between a decode agent and the simulator. For each `pull_blocks` it works out the reads
that the real library would make, at their real size, and sleeps for their time in a profile.

Moving the bytes would cost this CPU time that a real link does not, so most calls move nothing. The
exceptions are a link's first calls, whose bytes pdkv compares with their source, and a pull that
the benchmark wants to check. The Python in `pull_blocks` holds the GIL, which counts against pdkv,
so it is kept short.
"""

import bisect
import functools
import operator
import threading
import time
from dataclasses import dataclass
from typing import NamedTuple

import pdkv.sim
from workers.scaled import SCALE

_PUBLISHED_SIZES = tuple(1 << power for power in range(14, 22))  # 16 KiB to 2 MiB
# The first so many bytes of each path really move, since pdkv checks a new link. At the real size.
_PROVING_BYTES = 4 << 30


@dataclass(frozen=True)
class Profile:
    """The time of one read of each published size.

    It is a copy of one of the simulator's profiles, since an earlier build may lack that profile.
    """

    times: tuple[float, ...]

    @classmethod
    def named(cls, name, slowdown=1):
        times = (pdkv.sim.modelled_seconds(name, size) for size in _PUBLISHED_SIZES)
        return cls(tuple(slowdown * each for each in times))

    @property
    def peak(self):
        """Bytes a second in the largest reads that there is a figure for."""
        return _PUBLISHED_SIZES[-1] / self.times[-1]

    def seconds(self, nbytes):
        """The time of one read, interpolated between the published sizes."""
        above = bisect.bisect_left(_PUBLISHED_SIZES, nbytes)
        if above == 0:
            return self.times[0]
        if above == len(self.times):
            return nbytes / self.peak
        share = nbytes / _PUBLISHED_SIZES[above - 1] - 1
        return self.times[above - 1] * (1 - share) + self.times[above] * share

    def direct_share(self, model):
        """The share of the peak when each page is one read, and the link never waits."""
        return sum(model.page_bytes) / self.peak / sum(map(self.seconds, model.page_bytes))


class ServedCall(NamedTuple):
    """The link served a call from `start` to `end`. Its caller had the GIL again at `back`."""

    start: float
    end: float
    back: float
    reads: int
    nbytes: int


class _Overlay:
    """`base`, with some attributes replaced."""

    def __init__(self, base, **replaced):
        vars(self).update(replaced, _base=base)

    def __getattr__(self, name):
        return getattr(self._base, name)


class _Library(_Overlay):
    def __init__(self, link, *args, **kwargs):
        super().__init__(pdkv.sim.LLMDataDist(*args, **kwargs), _link=link)

    def finalize(self):
        """pdkv looks this method up on the class, where `__getattr__` does not help."""
        self._base.finalize()

    @functools.cached_property
    def cache_manager(self):
        manager = self._base.cache_manager
        return _Overlay(manager, pull_blocks=functools.partial(self._link.pull_blocks, manager))


class ModelledLink:
    """Give `backend` to a DecodeAgent. The link serves one call at a time, in order of arrival."""

    def __init__(self, profile):
        self.moves_bytes = False
        self._calls = []
        self._charged = {"direct": 0, "staged": 0}
        self._read_seconds = functools.cache(profile.seconds)
        self._block_bytes = {}  # of one tensor at its real size, by the id of a registered cache
        self._lock = threading.Lock()
        self._taken_until = 0.0
        self.backend = _Overlay(
            pdkv.sim, LLMDataDist=lambda *args, **kwargs: _Library(self, *args, **kwargs)
        )

    def take_calls(self):
        """The calls that have returned since this was last asked, in the order of service."""
        calls, self._calls = self._calls, []
        return sorted(map(ServedCall._make, calls))

    def stall(self, seconds):
        """Make the link idle for `seconds`, after the calls that it has already accepted."""
        with self._lock:
            self._taken_until = max(self._taken_until, time.perf_counter()) + seconds

    def pull_blocks(self, manager, key, cache, src_blocks, dst_blocks, **options):
        arrived = time.perf_counter()
        if layers := options.get("dst_layer_range"):
            tensors = len(layers) * options.get("tensor_num_per_layer", 2)
        else:
            tensors = len(cache.tensor_addrs)
        block_bytes = self._block_bytes.get(cache.cache_id)
        if block_bytes is None:
            block_bytes = SCALE * cache.cache_desc.size // cache.cache_desc.shape[0]
            self._block_bytes[cache.cache_id] = block_bytes
        reads = tensors * _count_runs(src_blocks, dst_blocks)
        nbytes = tensors * len(dst_blocks) * block_bytes
        seconds = reads * self._read_seconds(nbytes // reads)
        way = "direct" if layers else "staged"
        with self._lock:
            proving = self._charged[way] < _PROVING_BYTES
            if "label" not in options:  # pdkv labels its probes, which prove nothing
                self._charged[way] += nbytes
            start = max(self._taken_until, arrived)
            end = self._taken_until = start + seconds
        if self.moves_bytes or proving:
            manager.pull_blocks(key, cache, src_blocks, dst_blocks, **options)
        time.sleep(max(end - time.perf_counter(), 0))
        self._calls.append((start, end, time.perf_counter(), reads, nbytes))


def _count_runs(src, dst):
    """The library makes one read of blocks that are neighbours on both sides."""
    if _is_run(src) and _is_run(dst):
        return 1
    steps = zip(map(operator.sub, src[1:], src), map(operator.sub, dst[1:], dst), strict=True)
    return len(src) - operator.countOf(steps, (1, 1))


def _is_run(ids):
    return ids[-1] - ids[0] == len(ids) - 1 and ids == sorted(ids)
