"""Sets up the device's copier (csrc/pump/device_copier.h): its stream, buffers and views."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pdkv import _native
from pdkv.cache.kv_cache import KVCache
from pdkv.cache.layout import FLOATS
from pdkv.cache.memory import flat_bytes, torch_for
from pdkv.errors import PdkvError
from pdkv.pump.places import allocations_of, places_of
from pdkv.status import Status

LARGEST_VIEW = 2**31 - 1  # bytes
_INDEX_NUMBERS = 1 << 17  # the most indices that go up to the device at once
_WORK_PIECES = 8  # the memory for conversions, in pieces of a digest; a piece holds any one row


class StreamWait(NamedTuple):
    """The addresses of a C function that waits for a stream, and of that stream. 0 on a CPU."""

    function: int = 0
    stream: int = 0


@contextlib.contextmanager
def own_stream(device: str) -> Iterator[StreamWait]:
    """Gives the calling thread a stream of its own on `device`.

    An ordinary stream of torch_npu launches through the one task queue that it shares with the
    engine, so it waits behind the engine's operators. A SyncLaunchStream launches from the calling
    thread. It also raises each failure there, whereas the queue raises only its first failure and
    drops the operators that follow.
    """
    torch = torch_for(device)
    # Engines make their caches in inference mode, and only that mode may write to them.
    with torch.inference_mode():
        if device == "cpu":
            yield StreamWait()
            return
        torch.npu.set_device(device)
        stream = torch.npu.SyncLaunchStream(device)
        wait = ctypes.CDLL("libascendcl.so").aclrtSynchronizeStream
        with torch.npu.stream(stream):
            yield StreamWait(ctypes.cast(wait, ctypes.c_void_p).value or 0, stream.npu_stream)


class Workspace:
    """All the memory that a device's copier takes, beside the staging area.

    Make it, and use its copiers, on a thread that is inside `own_stream`.
    """

    def __init__(self, cache: KVCache, wait: StreamWait) -> None:
        self.device, self._wait = cache.device, wait
        self.torch = torch = torch_for(self.device)
        if torch.__version__ < (2, 10):
            raise PdkvError(
                f"copies on a device need torch 2.10 or later, and this is {torch.__version__}",
                status=Status.FEATURE_NOT_ENABLED,
            )
        places = places_of(cache)
        piece_bytes = _native.digest_piece_bytes(places)
        self._work = None
        if any(place.lanes > 1 or place.quantiser for place in places):
            work_bytes = _WORK_PIECES * piece_bytes
            self._work = torch.zeros(work_bytes, dtype=torch.int8, device=self.device)
        self._zeroes = torch.zeros(4, dtype=torch.int8, device=self.device)
        self._piece = torch.zeros(piece_bytes, dtype=torch.int8, device=self.device)
        self._scratch = torch.zeros(2 * piece_bytes, dtype=torch.int8, device=self.device)
        self._index = torch.zeros(_INDEX_NUMBERS, dtype=torch.int64, device=self.device)
        self._host_index = torch.zeros(
            _INDEX_NUMBERS, dtype=torch.int64, device="cpu", pin_memory=self.device != "cpu"
        )

    def copier(self, cache: KVCache, staging: Any, window: int = LARGEST_VIEW) -> _native.Copier:
        """A native copier, none of whose views has more than `window` bytes.

        All the copiers of a workspace share its buffers, so only one of them may work at a time.
        """
        # Each allocation is viewed through one of its tensors. A wide dtype may not reach the last
        # byte, so the tensors are sorted to leave the one with the narrowest dtype in the dict.
        members = sorted(cache._placed, key=lambda placed: -placed.memory.itemsize)
        tensors = {placed.memory.allocation: placed.given.tensor for placed in members}
        if isinstance(staging, np.ndarray):
            staging = self.torch.from_numpy(staging)
        return _native.device_copier(
            path=self.torch._C.__file__,
            cache=places_of(cache),
            allocations=[self._flat(flat_bytes(tensors[at], at)) for at in allocations_of(cache)],
            staging=self._flat(staging.view(self.torch.int8)),
            zeroes=self._flat(self._zeroes),
            piece=self._flat(self._piece),
            scratch=self._flat(self._scratch),
            scratch_longs=self._handle(self._scratch.view(self.torch.int64)),
            index=self._handle(self._index),
            host_index=self._handle(self._host_index),
            host_bytes=self._handle(self._host_index.view(self.torch.int8)),
            host_numbers=(self._host_index.data_ptr(), _INDEX_NUMBERS),
            work=None if self._work is None else self._flat(self._work),
            floats=self._float_views(cache),
            host_table=cache._quantisers.table.ctypes.data,
            stream_wait=self._wait,
            window=window,
        )

    def _float_views(self, cache: KVCache) -> list[tuple[object, ...]]:
        """In each of FLOATS: the work memory, the quantisers' numbers, and the limits of int8."""
        if self._work is None or not any(each.can_be_quantised for each in cache._layout.tensors):
            return []
        torch = self.torch
        found = []
        for name in FLOATS:
            dtype = getattr(torch, name)
            table = torch.from_numpy(cache._quantisers.table).to(dtype).to(self.device)
            limits = torch.tensor([-128, 127], dtype=dtype, device=self.device)
            found.append(tuple(map(self._handle, (self._work.view(dtype), table, limits))))
        return found

    def _flat(self, flat: Any) -> tuple[int, int, object, object | None]:
        """An int8 vector's address, size, handle, and handle as int32 if it is aligned for that."""
        words = None
        if len(flat) >= 4 and flat.data_ptr() % 4 == 0 and flat.storage_offset() % 4 == 0:
            words = self._handle(flat[: len(flat) // 4 * 4].view(self.torch.int32))
        return flat.data_ptr(), len(flat), self._handle(flat), words

    def _handle(self, tensor: Any) -> object:
        """A reference to `tensor` for torch's C interface. Native code takes it over."""
        return self.torch._C._aoti.unsafe_alloc_void_ptr_from_tensor(tensor)
