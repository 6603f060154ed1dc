"""The experiments that need to be in the library's process, next to its memory."""

import functools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pdkv.cache.memory import allocate_bytes
from pdkv.status import Status
from pdkv.tools.doctor.library import Bytes, Engine, read, write

PAGE = 16 << 10
_CHUNK = 1 << 20


def noise(seed: int, nbytes: int) -> Bytes:
    """The same bytes in every process, none of them zero."""
    noisy: Bytes = np.random.PCG64(seed).random_raw(nbytes // 8).view(np.uint8)
    noisy |= 1
    return noisy


class Probe(Engine):
    """One buffer, of which any part may be registered. The prompt side's holds noise(0)."""

    def allocate(self, nbytes: int, *, filled: bool) -> None:
        self._buffer = allocate_bytes(nbytes, None if self._device == "cpu" else self._device)
        if filled:
            write(self._buffer, noise(0, nbytes))

    @functools.cached_property
    def _source(self) -> Bytes:
        return noise(0, len(self._buffer))

    def view(self, model: int, offsets: list[int], blocks: int, page: int = PAGE) -> Status:
        """Register a tensor at each offset of the buffer."""
        tensors = [self._buffer[offset : offset + blocks * page] for offset in offsets]
        return self._status(self._register, model, tensors, (blocks, page))

    def fetch(self, cluster: int, src: list[int], dst: list[int], model: int = 0) -> Status:
        """From the peer's first view into one of ours."""
        return self.pull(cluster, src, dst, into=model, tensor_num_per_layer=1)

    def fetch_twice_at_once(self, cluster: int, blocks: list[int]) -> list[Status]:
        with ThreadPoolExecutor(2) as threads:
            halves = blocks[::2], blocks[1::2]
            return list(threads.map(lambda half: self.fetch(cluster, half, half), halves))

    def fetch_all(self, cluster: int, read_bytes: int) -> tuple[Status, float]:
        """The whole buffer, in reads of one size; and the seconds that it took."""
        pages = np.arange(len(self._buffer) // PAGE).reshape(-1, read_bytes // PAGE)
        blocks = pages[::-1].reshape(-1).tolist()  # in falling order, which is never merged
        started = time.perf_counter()
        return self.fetch(cluster, blocks, blocks), time.perf_counter() - started

    def wipe(self) -> None:
        write(self._buffer, 0)

    def written_within(self, seconds: float) -> int:
        """The bytes that arrive from now on, with no call running."""
        self.wipe()
        time.sleep(seconds)
        return int(np.count_nonzero(read(self._buffer)))

    def wrong_bytes(self, start: int = 0, size: int | None = None) -> int:
        """Just this range should have the peer's bytes, and the rest should be zero."""
        stop, held = start + (size or len(self._buffer)), read(self._buffer)
        wrong = np.count_nonzero(held[:start]) + np.count_nonzero(held[stop:])
        for at in range(start, stop, _CHUNK):
            part = slice(at, min(at + _CHUNK, stop))
            wrong += np.count_nonzero(held[part] != self._source[part])
        return int(wrong)
