"""The staging area as the library knows it, and the probe of what small reads cost."""

import itertools
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from pdkv.cache.memory import allocate_bytes, memory_of
from pdkv.plan.cost import PER_ID, Probe
from pdkv.settings.staging_area import AreaSize

if TYPE_CHECKING:
    from pdkv.pump.datadist import DataDist

# The model ids under which peers find this memory.
_PROBE_ID, _CELLS_ID = 1 << 20, (1 << 20) + 1

_PROBE_BYTES = 2 << 20
_PROBE_SIZES = 4  # of a cache's pages, at most
_PROBE_READS = 2048  # in one call, at most
_PROBE_SECONDS = 0.002  # a call this long stands out from the wait for the GIL as it returns
_PROBE_REPEATS = 3


class _Region:
    """Registered memory. The library finds the source of a read by the destination's size of a
    block, so it is registered again under each size that a read needs. The library adds no region
    for the same address and length, and allows that after linking.
    """

    def __init__(self, library: "DataDist", model_id: int, memory: Any, unit: int) -> None:
        self._library, self._model_id, self._memory = library, model_id, memory
        self._address = memory_of("", memory).address
        self._views = {unit: library.register(model_id, [self._address], len(memory) // unit, unit)}

    def read(self, cluster: int, src: list[int], dst: list[int], unit: int, **more: str) -> None:
        library = self._library
        if (view := self._views.get(unit)) is None:
            count = len(self._memory) // unit
            view = self._views[unit] = library.register(None, [self._address], count, unit)
        key = library.blocks_key(cluster, self._model_id)
        library.pull_blocks(key, view, src, dst, tensor_num_per_layer=1, **more)


class RegisteredStaging:
    """`page_sizes` are the bytes in the pages of the cache, which direct reads would move."""

    def __init__(
        self,
        library: "DataDist",
        device: str | None,
        memory: Any,
        size: AreaSize,
        page_sizes: Iterable[int],
    ) -> None:
        self._area = _Region(library, _CELLS_ID, memory, size.cell_bytes)
        # The probe has memory of its own, so that it never reads anyone's KV.
        probe_memory = allocate_bytes(_PROBE_BYTES, device, populate=False)
        self._probe = _Region(library, _PROBE_ID, probe_memory, _PROBE_BYTES)
        self._large = min(_PROBE_BYTES, 1 << size.part_bytes.bit_length() - 1)
        small = sorted({each for each in page_sizes if each < self._large})
        self._small = small[: _PROBE_SIZES - 1] + small[_PROBE_SIZES - 1 :][-1:]

    def read_cells(self, cluster: int, there: int, here: int, count: int, cell: int) -> None:
        """One run of cells, which the library merges into one read."""
        src, dst = list(range(there, there + count)), list(range(here, here + count))
        self._area.read(cluster, src, dst, cell)

    def measure(self, cluster: int, seconds: float) -> Probe:
        """Time reads of the cache's own page sizes, against reads that are as large as a range."""
        large, little = self._large, max(1, self._large // 32)
        self._time_reads(cluster, little, 1)  # a link's first call also copies the peer's table
        end = time.perf_counter() + seconds
        call = self._time_reads(cluster, little, 1)
        if call * large / little > seconds:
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
        unit = max(size & -size, 1 << max(0, size.bit_length() - 3))
        units = round(size / unit)
        # They lie apart, so that the library cannot merge them.
        starts = itertools.cycle(range(0, _PROBE_BYTES // unit - units + 1, units + 1))
        ids = [at + n for at in itertools.islice(starts, reads) for n in range(units)]
        started = time.perf_counter()
        self._probe.read(cluster, ids, ids, unit, label="probe")  # the library ignores the label
        return time.perf_counter() - started
