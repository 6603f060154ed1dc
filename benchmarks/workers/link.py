"""A link that takes the time that a profile of the simulator charges for reads of the real size.

It stands between a decode agent and the simulator. It passes a read on only while a new link may
still have to prove itself, and when it is told to. The Python in `pull_blocks` holds the GIL and
counts against pdkv, so there is little.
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
_PROVING_BYTES = 4 << 30  # at the real size: so many of the first, direct and staged, really move


@dataclass(frozen=True)
class Profile:
    """A copy of a profile's times, so that an earlier build can run on a link that it lacks."""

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
        """Of one read."""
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


class Call(NamedTuple):
    """The link is at work from `start` to `end`. The caller has the GIL again at `back`."""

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
        """pdkv looks this one up on the class."""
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
        """Those that have returned since this was last asked, in the link's order."""
        calls, self._calls = self._calls, []
        return sorted(map(Call._make, calls))

    def stall(self, seconds):
        """Once the calls that it has are served, the link does nothing for so long."""
        with self._lock:
            self._taken_until = max(self._taken_until, time.perf_counter()) + seconds

    def pull_blocks(self, manager, key, cache, src_blocks, dst_blocks, **options):
        arrived = time.perf_counter()
        if layers := options.get("dst_layer_range"):
            tensors = len(layers) * options.get("tensor_num_per_layer", 2)
        else:
            tensors = len(cache.tensor_addrs)
        if (block_bytes := self._block_bytes.get(cache.cache_id)) is None:
            block_bytes = SCALE * cache.cache_desc.size // cache.cache_desc.shape[0]
            self._block_bytes[cache.cache_id] = block_bytes
        reads = tensors * _count_runs(src_blocks, dst_blocks)
        nbytes = tensors * len(dst_blocks) * block_bytes
        seconds = reads * self._read_seconds(nbytes // reads)
        way = "direct" if layers else "staged"
        with self._lock:
            proving = self._charged[way] < _PROVING_BYTES
            self._charged[way] += 0 if "label" in options else nbytes  # a probe has one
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
