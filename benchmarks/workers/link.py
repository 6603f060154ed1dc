"""A link that moves no bytes, and takes the time that a profile of the simulator charges.

Caches and staging areas are `SCALE` times smaller than real ones, which brings a CPU's copies down
to about a device's time. The link charges for the real size.
"""

import threading
import time
from typing import NamedTuple

import pdkv.sim

SCALE = 64
STAGING_BYTES = (128 << 20) // SCALE
_PEAK_READ = 2 << 20


def scaled_shape(workload):
    """The arguments of `KVCache.allocate`, but for `num_blocks`."""
    dims = [workload.kv_heads * dim // SCALE for dim in workload.head_dims]
    return {
        "layers": workload.layers,
        "block_size": workload.block_size,
        "kv_heads": 1,
        "head_dim": dims,
    }


def peak(profile):
    """Bytes a second in the largest reads that the profile has a figure for."""
    return _PEAK_READ / pdkv.sim.modelled_seconds(profile, _PEAK_READ)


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

    @property
    def cache_manager(self):
        manager, link = self._base.cache_manager, self._link
        return _Overlay(manager, pull_blocks=link.pull_blocks)


class ModelledLink:
    """Give `backend` to a DecodeAgent. The link serves one call at a time, in order of arrival."""

    def __init__(self, profile, slowdown=1):
        self.calls = []
        self.slowdown = slowdown
        self._profile = profile
        self._lock = threading.Lock()
        self._taken_until = 0.0
        self.backend = _Overlay(
            pdkv.sim, LLMDataDist=lambda *args, **kwargs: _Library(self, *args, **kwargs)
        )

    def pull_blocks(self, src_cache_key, dst_cache, src_blocks=(), dst_blocks=(), **options):
        reads, follower = 0, None
        for src, dst in zip(src_blocks, dst_blocks, strict=True):
            reads += (src, dst) != follower  # neighbours on both sides go in one read
            follower = src + 1, dst + 1
        self._occupy(dst_cache, reads, len(dst_blocks) * _row_bytes(dst_cache), options)

    def _occupy(self, cache, reads, nbytes, options):
        """`reads` and `nbytes` are those of one tensor."""
        tensors = len(cache.tensor_addrs)
        if layers := options.get("dst_layer_range"):
            tensors = len(layers) * options.get("tensor_num_per_layer", 2)
        reads, nbytes = tensors * reads, tensors * nbytes * SCALE
        seconds = self.slowdown * reads * pdkv.sim.modelled_seconds(self._profile, nbytes // reads)
        with self._lock:
            start = max(self._taken_until, time.perf_counter())
            end = self._taken_until = start + seconds
        time.sleep(max(end - time.perf_counter(), 0))
        self.calls.append(Call(start, end, time.perf_counter(), reads, nbytes))


def _row_bytes(cache):
    return cache.cache_desc.size // cache.cache_desc.shape[0]
