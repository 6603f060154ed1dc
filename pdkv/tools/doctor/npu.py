"""What an engine does with its NPU beside pdkv: it queues work, and manages memory."""

import ctypes
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from pdkv.cache.memory import torch_for
from pdkv.errors import PdkvError, require

# A device's stream takes a few thousand operators, and torch_npu's task queue 4,096 more. So many
# products of such matrices fill both, and last a few seconds.
_PRODUCTS = 8192
_SIDE = 4096

_COUNTERS = 1 << 16

_CHURN_BYTES = 1 << 20, 30 << 20, 300 << 20  # for the allocator's small pool, and its large one


class Backlog:
    """The work of an engine that has launched far ahead of its device, on the default stream.

    The `copies`, each (to, from), come last. `began` is an event from before all of it.
    """

    def __init__(self, npu: str, copies: Iterable[tuple[Any, Any]] = ()) -> None:
        torch = torch_for(npu)
        self._stream = torch.npu.current_stream(npu)
        factor = torch.zeros((_SIDE, _SIDE), dtype=torch.float16, device=npu)
        product = torch.zeros((_SIDE, _SIDE), dtype=torch.float16, device=npu)
        self.began = torch.npu.Event()
        self._ended = torch.npu.Event()
        self.began.record(self._stream)
        for _ in range(_PRODUCTS):
            torch.mm(factor, factor, out=product)
        for target, source in copies:
            target.copy_(source)
        self._ended.record(self._stream)

    @property
    def running(self) -> bool:
        return not self._ended.query()

    def wait_for_task_queue(self) -> float:
        """The seconds that the task queue takes to empty. The device works on for longer."""
        started = time.perf_counter()
        # torch_npu gives out an ordinary stream's handle only once the queue is empty. It keeps
        # the GIL meanwhile, so no pull may be running.
        self._stream.npu_stream  # noqa: B018
        return time.perf_counter() - started


class Graph:
    """A captured ACL graph, such as an engine decodes with. It adds one to some counters."""

    def __init__(self, npu: str) -> None:
        torch = torch_for(npu)
        self._counters = torch.zeros(_COUNTERS, dtype=torch.int32, device=npu)
        self._replays = 0
        self._graph = torch.npu.NPUGraph()
        with torch.npu.graph(self._graph):
            self._counters.add_(1)

    def replay(self) -> None:
        self._graph.replay()
        self._replays += 1

    @property
    def counts_rightly(self) -> bool:
        return bool((self._counters.cpu() == self._replays).all())


def free_streams() -> int | None:
    """How many more streams the current device has, if CANN says."""
    count = ctypes.c_uint32()
    ask = getattr(ctypes.CDLL("libascendcl.so"), "aclrtGetStreamAvailableNum", None)
    return count.value if ask and ask(ctypes.pointer(count)) == 0 else None


def free_bytes(npu: str) -> int:
    """The device's free memory, by the driver's count."""
    module = torch_for(npu).npu
    module.synchronize(npu)
    module.empty_cache()
    free, _ = module.mem_get_info(npu)
    return int(free)


def is_expandable(npu: str, tensor: Any) -> bool:
    """torch_npu falls back on plain segments if the driver has no virtual memory."""
    return any(
        segment["is_expandable"]
        for segment in torch_for(npu).npu.memory_snapshot()
        if 0 <= tensor.data_ptr() - segment["address"] < segment["total_size"]
    )


def churn(npu: str) -> None:
    """Take memory and give it back. An expandable segment then maps and unmaps pages."""
    torch = torch_for(npu)
    taken = [torch.zeros(size, dtype=torch.uint8, device=npu) for size in _CHURN_BYTES]
    torch.npu.synchronize(npu)
    del taken
    torch.npu.empty_cache()


class SleepMemory:
    """vllm-ascend's own allocator for sleep mode, which maps physical memory at fixed addresses."""

    def __init__(self, npu: str) -> None:
        self._npu = npu
        camem = require("vllm_ascend.device_allocator.camem", "run the check where it is installed")
        if not camem.camem_available:
            raise PdkvError("vllm-ascend cannot import its C module, vllm_ascend_C")
        self._allocator = camem.CaMemAllocator.get_instance()

    def pool(self) -> AbstractContextManager[None]:
        """Tensors that are made inside it get this memory."""
        context: AbstractContextManager[None] = self._allocator.use_memory_pool(tag="kv_cache")
        return context

    def remap(self) -> int:
        """Replace the physical memory. Gives the bytes that the device had back in between."""
        before = free_bytes(self._npu)
        self._allocator.sleep(offload_tags=())
        freed = free_bytes(self._npu) - before
        self._allocator.wake_up()
        return freed
