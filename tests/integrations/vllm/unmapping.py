"""Does to tensors on a CPU what vLLM's sleep mode does to those on a device."""

import ctypes
import mmap

import torch

_GARBAGE = 0x4B
_NO_ACCESS = 0
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Unmapped:
    """Until `map()`, a read or a write of these tensors' pages kills the process.

    Afterwards they are at the same addresses, and hold garbage unless their values were `kept`.
    """

    def __init__(self, tensors, *, kept=False):
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in tensors}
        self._memory = [torch.empty(0, dtype=torch.uint8).set_(each) for each in storages.values()]
        for each in () if kept else self._memory:
            each.fill_(_GARBAGE)
        self._protect(_NO_ACCESS)

    def map(self):
        self._protect(mmap.PROT_READ | mmap.PROT_WRITE)

    def _protect(self, access):
        for each in self._memory:
            start = each.data_ptr() + -each.data_ptr() % mmap.PAGESIZE
            pages = (each.data_ptr() + each.nbytes - start) // mmap.PAGESIZE
            if pages > 0:
                assert _mprotect(start, pages * mmap.PAGESIZE, access) == 0


class Sleeper:
    """A worker's methods for sleep mode. The class that has them also has `cache_tensors()`."""

    unmapped = None  # by tag

    def sleep(self, level=1):
        self.discard(["kv_cache"])
        if "weights" not in self.unmapped:
            self.unmapped["weights"] = Unmapped(self.get_model().parameters(), kept=level == 1)

    def discard(self, tags):
        assert list(tags) == ["kv_cache"]
        self.unmapped = self.unmapped or {}
        if "kv_cache" not in self.unmapped:
            self.unmapped["kv_cache"] = Unmapped(self.cache_tensors())

    def wake_up(self, tags=None):
        for tag in list(self.unmapped or ()) if tags is None else tags:
            self.unmapped.pop(tag).map()
