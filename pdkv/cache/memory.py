"""NumPy arrays and torch tensors as raw memory, and aligned allocation on either."""

import importlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from pdkv import _native
from pdkv.errors import InvalidArgumentError, require
from pdkv.settings.parse import invalid, parse_choice, quoted

ALIGNMENT = 2 << 20  # HCCS links may fail on registered memory that is not aligned to this

_NUMPY_DTYPES = ("float32", "float16", "int8", "uint8")
_OTHER_DTYPES = ("bfloat16", "float8_e4m3fn", "float8_e5m2")
_ALIASES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp8": "float8_e4m3fn"}


@dataclass(frozen=True)
class Memory:
    """Where a tensor's bytes are. Strides are in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    dtype: str
    device: str
    allocation: range  # the addresses of all the memory that the tensor is a view of


def memory_of(name: str, tensor: Any) -> Memory:
    if isinstance(tensor, np.ndarray):
        if tensor.dtype.hasobject or not tensor.flags.writeable:
            raise InvalidArgumentError(f"{name} must be a writeable array of numbers")
        return Memory(
            address=tensor.__array_interface__["data"][0],
            shape=tensor.shape,
            strides=tensor.strides,
            itemsize=tensor.itemsize,
            dtype=str(tensor.dtype),
            device="cpu",
            allocation=_allocation_of(tensor),
        )
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        raise invalid(name, type(tensor), "a NumPy array or a torch tensor")
    itemsize = tensor.element_size()
    storage = tensor.untyped_storage()
    return Memory(
        address=tensor.data_ptr(),
        shape=tuple(tensor.shape),
        strides=tuple(stride * itemsize for stride in tensor.stride()),
        itemsize=itemsize,
        dtype=str(tensor.dtype).removeprefix("torch."),
        device=_supported(name, str(tensor.device)),
        allocation=range(storage.data_ptr(), storage.data_ptr() + storage.nbytes()),
    )


def _allocation_of(array: Any) -> range:
    """The addresses of the outermost contiguous array that this one is a view of."""
    while isinstance(array.base, np.ndarray) and array.base.flags.forc:
        array = array.base
    start = array.ctypes.data
    axes = zip(array.shape, array.strides, strict=True)
    return range(start, start + array.itemsize + sum((size - 1) * stride for size, stride in axes))


def _supported(name: str, device: str) -> str:
    if device.partition(":")[0] not in ("cpu", "npu"):
        raise InvalidArgumentError(
            f"{name} is on {quoted(device)}; pdkv moves memory on 'npu' and 'cpu' only"
        )
    return device


def bytes_at(address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """A uint8 view of raw memory. One of a device's memory serves only to find overlaps."""
    interface = {
        "version": 3,
        "data": (address, False),
        "shape": shape,
        "strides": strides,
        "typestr": "|u1",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def flat_bytes(tensor: Any, allocation: range) -> Any:
    """A tensor's whole allocation as torch's int8, less any end too short for its own dtype."""
    torch = torch_for("cpu")
    if isinstance(tensor, np.ndarray):
        flat = torch.from_numpy(bytes_at(allocation.start, (len(allocation),), (1,)))
    else:
        flat = tensor.detach().as_strided((len(allocation) // tensor.element_size(),), (1,), 0)
    return flat.view(torch.int8)


def torch_for(device: str) -> ModuleType:
    """Import torch, and torch_npu too if `device` needs it."""
    torch = require("torch", "install pdkv's 'torch' extra")
    if _supported("the cache", device).startswith("npu"):
        require("torch_npu", "install pdkv's 'ascend' extra, in the release that matches CANN")
    return torch


def parse_dtype(dtype: Any) -> np.dtype[Any]:
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    name = parse_choice("dtype", name, [*_NUMPY_DTYPES, *_OTHER_DTYPES, *_ALIASES])
    name = _ALIASES.get(name, name)
    if name in _OTHER_DTYPES:  # ml_dtypes adds these to NumPy, and is slow to import
        importlib.import_module("ml_dtypes")
    return np.dtype(name)


def allocate_bytes(nbytes: int, device: str | None, *, populate: bool = True) -> Any:
    """Aligned, zeroed bytes: a NumPy array if no device is given, and otherwise a torch tensor.

    On the host they are shared memory, which the simulator in another process can map.
    """
    if device is None:
        return _native.allocate_shared(nbytes, populate)
    torch = torch_for(device)
    if device.startswith("cpu"):
        return torch.from_numpy(_native.allocate_shared(nbytes, populate))
    padded = torch.zeros(nbytes + ALIGNMENT, dtype=torch.uint8, device=device)
    torch.npu.synchronize(padded.device)  # the library does not wait for the stream that zeroes
    start = -padded.data_ptr() % ALIGNMENT
    return padded[start : start + nbytes]


def allocate_tensors(
    shapes: Sequence[tuple[int, ...]], dtype: np.dtype[Any], device: str | None
) -> list[Any]:
    sizes = [int(np.prod(shape)) * dtype.itemsize for shape in shapes]
    if device is not None and device.startswith("npu"):
        buffers = [allocate_bytes(size, device) for size in sizes]
    else:  # one mapping, so that a peer needs one descriptor for the whole cache
        starts = []
        end = 0
        for size in sizes:
            starts.append(end)
            end += size + -size % 4096
        whole = allocate_bytes(end, device)
        buffers = [whole[start : start + size] for start, size in zip(starts, sizes, strict=True)]
    kind = dtype if device is None else getattr(torch_for(device), dtype.name)
    return [raw.view(kind).reshape(shape) for raw, shape in zip(buffers, shapes, strict=True)]
