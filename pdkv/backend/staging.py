"""The staging area as the library knows it, and the probe of what small reads cost."""

import math
import time
from typing import TYPE_CHECKING, Any

from pdkv.cache.memory import allocate_bytes, memory_of
from pdkv.core.planning.cost import Probe

if TYPE_CHECKING:
    from pdkv.backend.datadist import DataDist

# The model ids under which peers find this memory.
_PROBE_ID, _PAGES_ID = 1 << 20, (1 << 20) + 1
_PROBE_PAGE, _PROBE_PAGES = 4096, 512
_PROBE_RUNS = (_PROBE_PAGES, 1, 4, 8, 16, 32, 64, 128)  # pages in each read
_PROBE_REPEATS = 3
_FIRST_PAGES = 16  # few enough for any link


class RegisteredStaging:
    """The library finds the source of a read by the destination's size of a block.

    So the area is registered again under each size that a peer needs. The library adds no region
    for the same address and length, and allows that after linking.
    """

    def __init__(
        self, library: "DataDist", device: str | None, nbytes: int, page_bytes: int
    ) -> None:
        self._library = library
        self.memory = allocate_bytes(nbytes, device, populate=False)
        self._probe_memory = allocate_bytes(_PROBE_PAGES * _PROBE_PAGE, device, populate=False)
        self._address, probe = (
            memory_of("", at).address for at in (self.memory, self._probe_memory)
        )
        pages = library.register(_PAGES_ID, [self._address], nbytes // page_bytes, page_bytes)
        self._views = {page_bytes: pages}
        self._probe = library.register(_PROBE_ID, [probe], _PROBE_PAGES, _PROBE_PAGE)

    def _view(self, page: int) -> Any:
        if page not in self._views:
            count = len(self.memory) // page
            self._views[page] = self._library.register(None, [self._address], count, page)
        return self._views[page]

    def read_pages(self, cluster: int, there: int, here: int, nbytes: int, page: int) -> None:
        """One run of pages, which the library merges into one read."""
        count = -(-nbytes // page)
        src, dst = (list(range(at // page, at // page + count)) for at in (there, here))
        key = self._library.blocks_key(cluster, _PAGES_ID)
        self._library.pull_blocks(key, self._view(page), src, dst, tensor_num_per_layer=1)

    def measure(self, cluster: int, seconds: float) -> Probe:
        """Time the same 2 MiB in reads of several sizes, against one read of all of it."""
        key, pages = self._library.blocks_key(cluster, _PROBE_ID), list(range(_PROBE_PAGES))

        def timed(src: list[int]) -> float:
            started = time.perf_counter()
            # The library ignores `label`.
            self._library.pull_blocks(
                key, self._probe, src, pages[: len(src)], tensor_num_per_layer=1, label="probe"
            )
            return time.perf_counter() - started

        # A link's first call also copies the peer's table, so it does not count.
        timed(pages[:1])
        end = time.perf_counter() + seconds
        rate = _FIRST_PAGES * _PROBE_PAGE / timed(pages[:_FIRST_PAGES])
        if _PROBE_PAGES * _PROBE_PAGE / rate > seconds:
            return Probe((), rate)
        best = dict.fromkeys(sorted(_PROBE_RUNS), math.inf)
        for run in _PROBE_RUNS * _PROBE_REPEATS:
            if time.perf_counter() > end:
                break
            # Runs in falling order, which the library cannot merge.
            src = [page for at in pages[::run][::-1] for page in pages[at : at + run]]
            best[run] = min(best[run], timed(src))
        rate = max(rate, _PROBE_PAGES * _PROBE_PAGE / best[_PROBE_PAGES])
        if math.inf in best.values():
            return Probe((), rate)
        curve = tuple(
            (run * _PROBE_PAGE, max(0.0, taken - best[_PROBE_PAGES]) * run / _PROBE_PAGES)
            for run, taken in best.items()
        )
        return Probe(curve, rate)
