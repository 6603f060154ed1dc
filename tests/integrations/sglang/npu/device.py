"""Makes SGLang believe that it runs on an Ascend A3, while every tensor lives on the CPU.

SGLang decides at import which device it has, so `install` must come first, and the process is then
of no use for tests of another device. No kernel runs.
"""

import contextlib
import importlib.machinery
import sys
import types
from unittest.mock import MagicMock

import torch
from torch.overrides import TorchFunctionMode

# The packages that need a device
ABSENT = ("torch_npu", "torchair", "sgl_kernel_npu", "acl", "zbal", "deep_ep", "checkpoint_engine")
A3 = 2201
MEMORY = 64 << 30
LARGEST_TENSOR = 128 << 20


class Anything(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, MagicMock(name=f"{self.__name__}.{name}"))
        return getattr(self, name)


class Finder:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in ABSENT:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Anything(spec.name)

    def exec_module(self, module):
        pass


class Idle:
    """A stream or an event, on which nothing is ever pending."""

    def __init__(self, *args, **kwargs):
        pass

    def query(self):
        return True

    def synchronize(self, *args, **kwargs):
        pass

    record = wait = wait_event = wait_stream = synchronize

    def record_event(self, event=None):
        return event or Idle()


def on_cpu(value):
    if isinstance(value, str | torch.device) and str(value).partition(":")[0] == "npu":
        return "cpu"
    return value


class OnCpu(TorchFunctionMode):
    """In the thread that enters it, a tensor that is asked for on the NPU is made on the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in (torch.Tensor.pin_memory, torch.Tensor.record_stream):
            return args[0]
        if function is torch.Tensor.to:
            args = tuple("cpu" if type(each) is int else on_cpu(each) for each in args)
        if "device" in kwargs:
            kwargs["device"] = on_cpu(kwargs["device"])
        kwargs.pop("pin_memory", None)
        if function in (torch.zeros, torch.full):
            # SGLang sizes a pool by the device's memory, unless an option says otherwise.
            nbytes = function(*args, **kwargs | {"device": "meta"}).nbytes
            assert nbytes <= LARGEST_TENSOR, f"SGLang asks for {nbytes} bytes; limit that pool"
        return function(*args, **kwargs)


def allocate_slots(prefix_lens, seq_lens, last_loc, free_pages, page_size, out, *args):
    """The allocator's kernel, by SGLang's own version for a CPU."""
    from sglang.srt.mem_cache.allocator import alloc_extend_naive

    alloc_extend_naive(prefix_lens, seq_lens, last_loc, free_pages, out, page_size, "cpu")


def install():
    # These would take the stand-in for a real device, so they look before it is there.
    import torch._dynamo
    import transformers.utils

    transformers.utils.is_torch_npu_available()
    sys.meta_path.insert(0, Finder())
    import acl
    import torch_npu

    npu = Anything("torch.npu")
    npu.Stream = npu.Event = Idle
    npu.current_stream = npu.default_stream = Idle
    npu.stream = npu.StreamContext = npu.device = contextlib.nullcontext
    npu.is_available = lambda: True
    npu.is_current_stream_capturing = lambda: False
    npu.current_device = lambda: 0
    npu.device_count = lambda: 64
    npu.mem_get_info = lambda *args: (MEMORY - (4 << 30), MEMORY)
    npu.memory_allocated = npu.memory_reserved = npu.max_memory_allocated = lambda *args: 0
    npu.get_device_name = lambda *args: "Ascend910_9392"
    torch.utils.rename_privateuse1_backend("npu")
    torch.npu = torch_npu.npu = npu
    torch.get_device_module = lambda device=None: torch.cpu if str(device) == "cpu" else npu
    torch_npu.__version__ = torch.__version__
    acl.rt.get_device_info = lambda *args: (A3, 0)
    kernels = importlib.import_module("sgl_kernel_npu.operators.mem_cache")
    kernels.alloc_extend_indices = allocate_slots
    kernels.get_npu_kv_quant_path().packed_dim = lambda *args: 640  # on a 950, with CANN 9.1
