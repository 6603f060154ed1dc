"""Makes CPU tensors pass for NPU tensors, so that the NPU-only lines run. No NPU is used.

It keeps the habits of torch_npu that can hurt pdkv.
- A thread that has set no device is on NPU 0, and destroying an event or asking for a stream there
  opens that device.
- An operator runs only when its stream is waited for, and reads its inputs only then.
- An ordinary stream launches through the engine's task queue, and so waits until that is empty.
- Freed memory stays with torch until `empty_cache`, which waits for the whole device.
- A launch that fails raises once. After that, every operator is dropped in silence.

On hardware each agent has a process to itself. Here they share one, so a failure stays in a stream.
"""

import contextlib
import ctypes
import dataclasses
import sys
import threading
import types
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import pdkv.sim
from pdkv.cache import kv_cache
from pdkv.cache.memory import ALIGNMENT

DEVICE = "npu:1"
LAUNCH_FAILED = "the kernel was not launched"
OUT_OF_MEMORY = "NPU out of memory. Tried to allocate 2.00 MiB"


class Upload(NamedTuple):
    pinned: bool
    non_blocking: bool


class Stream:
    """`on_launch(name, arguments)` sees each operator first, and may raise, wait or change it."""

    def __init__(self, npu, *, queued):
        self._npu, self.queued = npu, queued
        self.on_launch = npu.on_launch
        self.launched = []  # the operators' names
        self.pending = []
        self.failures = 0  # launches that `fail` has made raise
        self.dropping = False
        self.wait_code = 0
        npu.streams.append(self)
        self.npu_stream = len(npu.streams)

    def fail(self, operator, message=LAUNCH_FAILED, *, skip=0, times=1):
        """Makes some launches of the operators whose names contain `operator` raise."""
        seen = 0

        def on_launch(name, _):
            nonlocal seen
            if operator in name:
                seen += 1
                if skip < seen <= skip + times:
                    self.failures += 1
                    self.dropping = message != OUT_OF_MEMORY
                    raise RuntimeError(message)

        self.on_launch = on_launch

    def launch(self, operator, arguments, options):
        if self.dropping:
            return
        if self.queued:
            self._npu.task_queue_empty.wait()
        arguments = list(arguments)
        self.on_launch(operator.name(), arguments)
        self.launched.append(operator.name())
        self.pending.append((operator, arguments, options))

    def synchronize(self):
        if self.queued:
            self._npu.task_queue_empty.wait()
        with _disable_current_modes():
            while self.pending:
                operator, arguments, options = self.pending.pop(0)
                operator(*arguments, **options)
        self._npu.calls.append("stream finished")


class Interception(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or the first operator imports torch's compiler, which takes seconds


class _Launching(Interception):
    """Hands a stream the operators that write. Views and new tensors are made at once."""

    def __init__(self, npu, stream):
        super().__init__()
        self._npu, self._stream = npu, stream

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        options = kwargs or {}
        if operator.name() in ("aten::subtract.Tensor", "aten::sub.Tensor"):
            operator, options = torch.ops.aten.sub.out, options | {"out": torch.empty_like(args[0])}
        if not operator._schema.is_mutable:
            return operator(*args, **options)
        if operator is torch.ops.aten.copy_.default:
            self._npu.note_copy(*args[1:])
        try:
            self._stream.launch(operator, args, options)
        except RuntimeError as error:
            # torch's C++ then throws, with this text in its message, as torch_npu's would. An
            # exception of Python's would lose its text on the way, and stay set on the thread.
            return str(error)
        return options.get("out", args[0])


class EngineStream:
    """One of the engine's own. What is queued on it runs only when a test says so."""

    def __init__(self):
        self.queued = []
        self.ran = 0
        self.asked = 0  # how often one of its events was queried

    def run(self):
        for work in self.queued[self.ran :]:
            work()
            self.ran += 1


class Event:
    def __init__(self, npu):
        self._npu = npu
        self._stream, self._after = EngineStream(), 0

    def record(self, stream):
        self._stream, self._after = stream, len(stream.queued)

    def query(self):
        self._stream.asked += 1
        return self._stream.ran >= self._after

    def __del__(self):
        self._npu.destroyed.append((threading.current_thread().name, self._npu.open_current()))


class Npu:
    """Stands in for `torch.npu`, and records what is asked of it."""

    devices = (DEVICE,)  # those that pdkv may use

    def __init__(self):
        self.calls = []
        self.current = threading.local()
        self.chip = "Ascend910B2"
        self.opened = set()  # devices
        self.destroyed = []  # for each event, the name of the thread and its device
        self.streams = []
        self.default_stream = EngineStream()
        self.uploads = set()
        self.on_launch = lambda name, arguments: None  # for the streams that are yet to be made
        self.task_queue_empty = threading.Event()
        self.task_queue_empty.set()
        self._on_host = {}  # by a weak reference to each storage: whether it is pinned
        self.aclrtSynchronizeStream = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(self._wait)

    def get_device_name(self, device):
        return self.chip

    def device_of_tensors(self):
        return DEVICE

    def set_device(self, device):
        self.current.device = str(device)
        self.open_current()
        self.calls.append("set_device")

    def open_current(self):
        device = getattr(self.current, "device", "npu:0")
        self.opened.add(device)
        return device

    def synchronize(self, device):
        self.task_queue_empty.wait()
        self.calls.append("synchronize")

    def empty_cache(self):
        assert self.open_current() in self.devices
        self.task_queue_empty.wait()
        self.calls.append("empty_cache")

    def current_stream(self, device):
        assert str(device) in self.devices
        self.open_current()
        return getattr(self.current, "stream", self.default_stream)

    def Event(self):
        return Event(self)

    def Stream(self, device):
        assert self.open_current() == str(device)
        return Stream(self, queued=True)

    def SyncLaunchStream(self, device):
        assert self.open_current() == str(device)
        return Stream(self, queued=False)

    @contextlib.contextmanager
    def stream(self, stream):
        assert self.open_current() in self.devices
        self.calls.append("stream entered")
        with _Launching(self, stream):
            yield

    @contextlib.contextmanager
    def engine_backlog(self):
        """The task queue is not empty until the block ends."""
        self.task_queue_empty.clear()
        try:
            yield
        finally:
            self.task_queue_empty.set()

    def note_host_memory(self, tensor, *, pinned):
        self._on_host[StorageWeakRef(tensor.untyped_storage())] = pinned

    def note_copy(self, source, non_blocking=False):
        pinned = self._on_host.get(StorageWeakRef(source.untyped_storage()))
        if pinned is not None:
            self.uploads.add(Upload(pinned=pinned, non_blocking=non_blocking))

    def _wait(self, handle):
        stream = self.streams[handle - 1]
        stream.synchronize()
        return stream.wait_code


def aligned(nbytes, spare=0):
    """Random bytes as vllm-ascend allocates them: from a 2 MiB boundary inside an allocation."""
    padded = torch.empty(nbytes + spare + ALIGNMENT, dtype=torch.int8)
    start = -padded.data_ptr() % ALIGNMENT
    # The allocation ends `spare` bytes after them, wherever the boundary fell.
    allocation = torch.from_numpy(padded.numpy()[: start + nbytes + spare])
    return allocation[start : start + nbytes].random_(-128, 128)


def install(monkeypatch, kind=Npu):
    """Every cache that is made from now on is on DEVICE, and the simulator is its library."""
    npu, memory_of, load_library = kind(), kv_cache.memory_of, ctypes.CDLL

    def on_cpu(function):
        def call(*arguments, pin_memory=False, **options):
            arguments = ["cpu" if isinstance(a, str) and "npu" in a else a for a in arguments]
            made = function(
                *arguments, **options | ({"device": "cpu"} if "device" in options else {})
            )
            if options.get("device") == "cpu":
                npu.note_host_memory(made, pinned=pin_memory)
            return made

        return call

    def load(name, *arguments, **options):
        return npu if name == "libascendcl.so" else load_library(name, *arguments, **options)

    def on_the_device(*given):
        return dataclasses.replace(memory_of(*given), device=npu.device_of_tensors())

    monkeypatch.setitem(sys.modules, "torch_npu", types.ModuleType("torch_npu"))
    monkeypatch.setitem(sys.modules, "llm_datadist", pdkv.sim)
    monkeypatch.setattr(torch, "npu", npu, raising=False)
    monkeypatch.setattr(torch, "get_device_module", lambda _: npu)
    for owner, name in ((torch, "zeros"), (torch, "tensor"), (torch.Tensor, "to")):
        monkeypatch.setattr(owner, name, on_cpu(getattr(owner, name)))
    monkeypatch.setattr(kv_cache, "memory_of", on_the_device)
    monkeypatch.setattr("pdkv.pump.workspace.ctypes", _ctypes_with(CDLL=load))
    return npu


def _ctypes_with(**changes):
    return types.SimpleNamespace(**vars(ctypes) | changes)
