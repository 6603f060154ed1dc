"""The staging areas as the library knows them, and the probe of what small reads cost."""

import itertools
import time
from collections.abc import Callable
from typing import Any, Protocol

from pdkv.cache.kv_cache import KVCache
from pdkv.cache.memory import allocate_bytes, memory_of
from pdkv.plan.cost import PER_ID, Probe
from pdkv.settings.staging_area import AreaSize

# The model ids under which peers find this memory.
_PROBE_ID, _CELLS_ID = 1 << 20, (1 << 20) + 1

_PROBE_BYTES = 2 << 20
_PROBE_SIZES = 4  # of a cache's pages, at most
_PROBE_READS = 2048  # in one call, at most
_PROBE_SECONDS = 0.002  # a call this long stands out from the wait for the GIL as it returns
_PROBE_REPEATS = 3


class Library(Protocol):
    """What this file needs of `DataDist`."""

    @property
    def blocks_key(self) -> Callable[[int, int], Any]: ...
    def register(self, model_id: int | None, addresses: list[int], *shape: int) -> Any: ...
    def pull_blocks(self, *args: Any, **keywords: Any) -> None: ...
    def keep(self, memory: Any) -> None: ...


class _Region:
    """One run of registered memory, which peers can read if it has a `model_id`.

    The library finds the source of a read by the destination's size of a unit. So a region is
    registered again under each size that a read needs. The same address and length are no new
    memory to the library, and it allows that after linking.
    """

    def __init__(self, library: Library, model_id: int | None, memory: Any, unit: int) -> None:
        self._library = library
        library.keep(memory)
        self._nbytes = len(memory)
        self._address = memory_of("", memory).address
        self._views = {unit: library.register(model_id, [self._address], len(memory) // unit, unit)}

    def read(self, key: Any, src: list[int], dst: list[int], unit: int, **more: str) -> None:
        """Into this region, from the peer's that `key` names."""
        library = self._library
        if (view := self._views.get(unit)) is None:
            count = self._nbytes // unit
            view = self._views[unit] = library.register(None, [self._address], count, unit)
        library.pull_blocks(key, view, src, dst, tensor_num_per_layer=1, **more)


class RegisteredStaging:
    """A device's staging areas, as in `DataDist`, and the memory with which it probes links."""

    def __init__(
        self, library: Library, cache: KVCache, size: AreaSize, outgoing: Any, incoming: Any
    ) -> None:
        self._key = library.blocks_key
        if outgoing is not None:
            self._outgoing = _Region(library, _CELLS_ID, outgoing, size.cell_bytes)
        if incoming is not None:
            self._incoming = _Region(library, None, incoming, size.cell_bytes)
        # The probe has memory of its own, so that it never reads anyone's KV.
        device = None if cache.device == "cpu" else cache.device
        probe_memory = allocate_bytes(_PROBE_BYTES, device, populate=False)
        self._probe = _Region(library, _PROBE_ID, probe_memory, _PROBE_BYTES)
        # It times one read as large as a range, and a few of the sizes that direct reads have.
        self._large = min(_PROBE_BYTES, 1 << (size.part_bytes.bit_length() - 1))
        pages = {plane.page_bytes for plane in cache._layout.planes}
        self._small = sorted(page for page in pages if page < self._large)
        if len(self._small) > _PROBE_SIZES:
            del self._small[_PROBE_SIZES - 1 : -1]

    def read_cells(self, cluster: int, there: int, here: int, count: int, cell: int) -> None:
        """One run of cells, which the library merges into one read."""
        src, dst = list(range(there, there + count)), list(range(here, here + count))
        self._incoming.read(self._key(cluster, _CELLS_ID), src, dst, cell)

    def measure(self, cluster: int, seconds: float) -> Probe:
        """Time reads of the cache's own page sizes, against reads that are as large as a range."""
        large = self._large
        little = max(1, large // 32)
        self._time_reads(cluster, little, 1)  # a link's first call also copies the peer's table
        end = time.perf_counter() + seconds
        call = self._time_reads(cluster, little, 1)
        if call * large / little > seconds:  # the link is too slow to time more
            return Probe((), little / call)
        least = min([little, *self._small])
        empty_call = min(self._time_reads(cluster, least, 1) for _ in range(_PROBE_REPEATS))

        each_read = {}
        for size in (large, *self._small):
            reads = 2
            while (taken := self._time_reads(cluster, size, reads)) < empty_call + _PROBE_SECONDS:
                if reads >= _PROBE_READS or time.perf_counter() > end:
                    break
                reads *= 4
            for _ in range(_PROBE_REPEATS - 1):
                if time.perf_counter() < end:
                    taken = min(taken, self._time_reads(cluster, size, reads))
            each_read[size] = max(taken - empty_call, taken / 2) / reads
            if time.perf_counter() > end:
                return Probe((), large / each_read[large])

        rate = large / each_read[large]
        # A direct read lists each block once for all its tensors, so it pays less for the ids.
        lost = {size: each_read[size] - size / rate - PER_ID for size in self._small}
        return Probe((*((size, max(0.0, each)) for size, each in lost.items()), (large, 0.0)), rate)

    def _time_reads(self, cluster: int, size: int, reads: int) -> float:
        """The seconds of one call of so many reads, each of about `size` bytes."""
        # A power of two, of which a read takes at most eight.
        unit = max(size & -size, 1 << max(0, size.bit_length() - 3))
        units = round(size / unit)
        # They lie apart, so that the library cannot merge them.
        starts = itertools.cycle(range(0, _PROBE_BYTES // unit - units + 1, units + 1))
        ids = [at + n for at in itertools.islice(starts, reads) for n in range(units)]
        started = time.perf_counter()
        # The label is for the simulator's faults. The library ignores it.
        self._probe.read(self._key(cluster, _PROBE_ID), ids, ids, unit, label="probe")
        return time.perf_counter() - started
