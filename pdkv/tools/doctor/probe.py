"""The parts of the questions that run in the library's process, since they touch its memory."""

import functools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pdkv.cache.memory import allocate_bytes
from pdkv.status import Status
from pdkv.tools.doctor.library import Instance, noise
from pdkv.tools.rig.pattern import Bytes, read, write

BLOCK_BYTES = 16 << 10
_CHUNK = 1 << 20


class Probe(Instance):
    """An instance with one buffer, any part of which may be registered as a cache.

    The prompt side fills its buffer with noise(0), so the reader knows what should arrive.
    """

    def allocate(self, nbytes: int, *, filled: bool) -> None:
        self._buffer = allocate_bytes(nbytes, self._npu)
        if filled:
            write(self._buffer, noise(0, nbytes))

    @functools.cached_property
    def _source(self) -> Bytes:
        return noise(0, len(self._buffer))

    def view(
        self, model: int, offsets: list[int], blocks: int, block_bytes: int = BLOCK_BYTES
    ) -> Status:
        """Register the cache `model`, with a tensor at each offset of the buffer."""
        tensors = [self._buffer[offset : offset + blocks * block_bytes] for offset in offsets]
        return self._status(self._register, model, tensors, (blocks, block_bytes))

    def fetch(self, cluster: int, src: list[int], dst: list[int], model: int = 0) -> Status:
        """Pull from the peer's cache 0 into our cache `model`."""
        return self.pull(cluster, src, dst, into=model, tensor_num_per_layer=1)

    def fetch_twice_at_once(self, cluster: int, blocks: list[int]) -> list[Status]:
        with ThreadPoolExecutor(2) as threads:
            halves = blocks[::2], blocks[1::2]
            return list(threads.map(lambda half: self.fetch(cluster, half, half), halves))

    def fetch_all(self, cluster: int, read_bytes: int) -> tuple[Status, float]:
        """Pull the whole buffer in reads of `read_bytes`. Returns the code and the seconds."""
        runs = np.arange(len(self._buffer) // BLOCK_BYTES).reshape(-1, read_bytes // BLOCK_BYTES)
        # The library merges rising neighbours into one read, so list the runs in falling order.
        blocks = runs[::-1].reshape(-1).tolist()
        started = time.perf_counter()
        status = self.fetch(cluster, blocks, blocks)
        return status, time.perf_counter() - started

    def wipe(self) -> None:
        write(self._buffer, 0)

    def written_within(self, seconds: float) -> int:
        """Count the bytes that land in the next `seconds`, although no call is running."""
        self.wipe()
        time.sleep(seconds)
        return int(np.count_nonzero(read(self._buffer)))

    def wrong_bytes(self, start: int = 0, size: int | None = None) -> int:
        """Count the bytes that differ from the peer's in this range, or from zero outside it."""
        stop = start + (size or len(self._buffer))
        held = read(self._buffer)
        wrong = np.count_nonzero(held[:start]) + np.count_nonzero(held[stop:])
        for at in range(start, stop, _CHUNK):
            part = slice(at, min(at + _CHUNK, stop))
            wrong += np.count_nonzero(held[part] != self._source[part])
        return int(wrong)
