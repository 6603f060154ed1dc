"""Makes CPU tensors pass for NPU tensors, so that the NPU-only lines run. No NPU is used."""

import contextlib
import dataclasses
import sys
import threading
import types

import torch

from pdkv.cache import kv_cache
from pdkv.cache.memory import ALIGNMENT


class Npu:
    """Stands in for `torch.npu`, and records what is asked of it."""

    def __init__(self):
        self.calls = []
        self.current = threading.local()
        self.chip = "Ascend910B2"

    def get_device_name(self, device):
        return self.chip

    def set_device(self, device):
        self.current.device = str(device)
        self.calls.append("set_device")

    def synchronize(self, device):
        self.calls.append("synchronize")

    def Stream(self, device):
        assert self.current.device == str(device)
        return types.SimpleNamespace(synchronize=lambda: self.calls.append("stream finished"))

    @contextlib.contextmanager
    def stream(self, stream):
        assert self.current.device == "npu:1"
        self.calls.append("stream entered")
        yield


def aligned(nbytes, spare=0):
    """Random bytes as vllm-ascend allocates them: from a 2 MiB boundary inside an allocation."""
    padded = torch.empty(nbytes + spare + ALIGNMENT, dtype=torch.int8)
    start = -padded.data_ptr() % ALIGNMENT
    # The allocation ends `spare` bytes after them, wherever the boundary fell.
    allocation = torch.from_numpy(padded.numpy()[: start + nbytes + spare])
    return allocation[start : start + nbytes].random_(-128, 128)


def install(monkeypatch):
    npu, memory_of = Npu(), kv_cache.memory_of

    def on_cpu(function):
        def call(*arguments, **options):
            arguments = ["cpu" if isinstance(a, str) and "npu" in a else a for a in arguments]
            return function(
                *arguments, **options | ({"device": "cpu"} if "device" in options else {})
            )

        return call

    monkeypatch.setitem(sys.modules, "torch_npu", types.ModuleType("torch_npu"))
    monkeypatch.setattr(torch, "npu", npu, raising=False)
    monkeypatch.setattr(torch, "get_device_module", lambda _: npu)
    for owner, name in ((torch, "zeros"), (torch, "tensor"), (torch.Tensor, "to")):
        monkeypatch.setattr(owner, name, on_cpu(getattr(owner, name)))
    monkeypatch.setattr(
        kv_cache, "memory_of", lambda *given: dataclasses.replace(memory_of(*given), device="npu:1")
    )
    return npu
