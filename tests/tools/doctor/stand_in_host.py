"""A host with two NPUs and vllm-ascend, on the stand-in for torch_npu. No NPU is used.

It adds what an engine does beside pdkv.
- Each device has a default stream. A matrix product loads its task queue, and a copy stays behind
  the products. They run only when something waits for them.
- A graph records `add_` as it is captured, and runs that when it is replayed.
- Memory is counted, and lies in segments. Large allocations are free until they are used.
- Sleep mode unmaps its memory, whose bytes are then lost.
"""

import collections
import contextlib
import dataclasses
import os
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from pdkv import Settings, _native
from pdkv.pump import workspace
from pdkv.tools.doctor.library import Instance
from pdkv.tools.doctor.subject import Place, Subject
from pdkv.tools.rig.engine import Engine
from tests import ROOT
from tests.pump import stand_in_npu

DEVICES = "npu:0", "npu:1"
CAMEM = "vllm_ascend.device_allocator.camem"
_POLLS = 3  # an event passes when it has been asked so often


class DefaultStream:
    def __init__(self, npu):
        self._npu = npu
        self.queued = []
        self.ran = 0
        self.loaded = False  # its task queue
        self._lock = threading.Lock()

    @property
    def npu_stream(self):
        self.empty_the_task_queue()
        return 0

    def empty_the_task_queue(self):
        if self.loaded:
            time.sleep(self._npu.queue_seconds)
            self.loaded = False

    def run(self):
        with self._lock:
            for work in self.queued[self.ran :]:
                work()
            self.ran = len(self.queued)
            self.loaded = False


class Event:
    def __init__(self):
        self._asked = 0

    def record(self, stream):
        self._stream, self._after = stream, len(stream.queued)

    def query(self):
        if self._stream.ran < self._after:
            self._asked += 1
            if self._asked >= _POLLS:
                self._stream.run()
        return self._stream.ran >= self._after


class Graph:
    def __init__(self):
        self.work = []

    def replay(self):
        for tensor, number in self.work:
            torch.add(tensor, number, out=tensor)


@dataclasses.dataclass
class Segment:
    storage: StorageWeakRef
    device: str
    address: int
    size: int
    kind: str  # "plain", "expandable" or "sleep"
    mapped: bool = True


class Host(stand_in_npu.Npu):
    devices = DEVICES
    Event = Event
    NPUGraph = Graph

    def __init__(self):
        super().__init__()
        self.queue_seconds = 0.5
        self.total_bytes = 64 << 30
        self.lost_bytes = 0  # of each device
        self.allocator_options = os.environ.get("PYTORCH_NPU_ALLOC_CONF", "")
        self.segments = []
        self.default_streams = collections.defaultdict(lambda: DefaultStream(self))
        # An ordinary stream waits for this.
        self.task_queue_empty = types.SimpleNamespace(
            wait=lambda: self.current_stream().empty_the_task_queue()
        )
        self._in_pool = None  # or the tensors of the pool that is in use

    def device_of_tensors(self):
        return self.open_current()

    def current_stream(self, device=None):
        return self.default_streams[device or self.open_current()]

    def synchronize(self, device):
        self.current_stream().run()

    @contextlib.contextmanager
    def graph(self, graph):
        with pytest.MonkeyPatch.context() as capturing:
            capturing.setattr(torch.Tensor, "add_", lambda *given: graph.work.append(given))
            yield

    def aclrtGetStreamAvailableNum(self, count):
        count.contents.value = 1984 - len(self.streams)
        return 0

    def mem_get_info(self, device):
        used = sum(each.size for each in self._live() if each.device == device and each.mapped)
        return self.total_bytes - self.lost_bytes - used, self.total_bytes

    def memory_snapshot(self):
        return [
            {
                "address": each.address,
                "total_size": each.size,
                "is_expandable": each.kind == "expandable",
            }
            for each in self._live()
        ]

    def segment_at(self, address):
        return next(each for each in self._live() if 0 <= address - each.address < each.size)

    def _live(self):
        return [each for each in self.segments if not each.storage.expired()]

    def note_allocation(self, tensor):
        kind = "expandable" if "expandable_segments:True" in self.allocator_options else "plain"
        if self._in_pool is not None:
            kind = "sleep"
            self._in_pool.append(tensor)
        storage = StorageWeakRef(tensor.untyped_storage())
        device = self.open_current()
        self.segments.append(Segment(storage, device, tensor.data_ptr(), tensor.nbytes, kind))


class CaMemAllocator:
    def __init__(self, npu):
        assert "expandable_segments:True" not in npu.allocator_options
        self._npu = npu
        self._tensors = []

    @contextlib.contextmanager
    def use_memory_pool(self, tag):
        self._npu._in_pool = self._tensors
        yield
        self._npu._in_pool = None

    def sleep(self, offload_tags):
        for tensor in self._tensors:
            tensor.zero_()
            self._npu.segment_at(tensor.data_ptr()).mapped = False

    def wake_up(self):
        for tensor in self._tensors:
            self._npu.segment_at(tensor.data_ptr()).mapped = True


def install(monkeypatch):
    npu = stand_in_npu.install(monkeypatch, Host)
    zeros, copy = torch.zeros, torch.Tensor.copy_

    def allocate(size, *, dtype, device, **options):
        if dtype is torch.uint8:
            made = torch.from_numpy(_native.allocate_shared(size, False))
        else:
            made = zeros(size, dtype=dtype, device=device, **options)
        if device != "cpu":
            npu.note_allocation(made)
        return made

    def multiply(*_, out):
        npu.current_stream().queued.append(lambda: None)
        npu.current_stream().loaded = True

    def copy_later(target, source):
        npu.current_stream().queued.append(lambda: copy(target, source))

    allocator = types.SimpleNamespace(get_instance=lambda: CaMemAllocator(npu))
    camem = types.SimpleNamespace(camem_available=True, CaMemAllocator=allocator)
    monkeypatch.setitem(sys.modules, CAMEM, camem)
    monkeypatch.setattr("pdkv.tools.doctor.npu.ctypes", workspace.ctypes)  # which loads `npu`
    monkeypatch.setattr(torch, "zeros", allocate)
    monkeypatch.setattr(torch, "mm", multiply)
    monkeypatch.setattr(torch.Tensor, "copy_", copy_later)
    return npu


class _OnAThread:
    """Stands in for a process, so that a test's patches reach it."""

    def __init__(self, make):
        self._thread = ThreadPoolExecutor(1)
        self._object = self._thread.submit(make).result()

    def run(self, method, /, *args, **keywords):
        return self._thread.submit(method, self._object, *args, **keywords).result()

    def kill(self):
        self.run(Instance.finalize)

    def close(self):
        with self._thread:
            if isinstance(self._object, Instance):
                self.kill()
            else:
                self.run(Engine.close)


class _Here(Place):
    def start(self, name, kind, conditions):
        if self.npu:
            (torch.npu.allocator_options,) = conditions.environment().values()
        return contextlib.closing(_OnAThread(lambda: kind(self.under(conditions))))


def in_this_process(devices=DEVICES, **policy):
    patient = {"call_timeout": 30, "pull_timeout": 60}
    settings = Settings.load(staging_bytes="16MiB", policy=patient | policy)
    subject = Subject.on_this_host(devices, settings)
    return Subject(*(_Here(**vars(place)) for place in (subject.prompt, subject.decode)))


def environment_for_a_command(folder: Path):
    """Variables under which each process that imports torch_npu gets this host."""
    (folder / "torch_npu.py").write_text(f"from {__name__} import _enter\n_enter()\n")
    (folder / "llm_datadist.py").write_text("from pdkv.sim import *")
    return {"PYTHONPATH": f"{folder}:{ROOT}"}


def _enter():
    npu = install(pytest.MonkeyPatch())
    npu.device_count = lambda: len(DEVICES)
    sys.modules["torch_npu"].__version__ = "stand-in"
