"""Makes this process pass for one on an Ascend NPU. Import it before anything of vLLM's.

Huawei's libraries are replaced by modules that accept every call and compute nothing, and tensors
that are meant for the device are made on the CPU. vllm-ascend chooses its code for one chip while
it is imported, so a process is one chip for good: `ASCEND_CHIP` is A2, A3 or A5 (the 950).
"""

import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import sys
import tempfile
import types
from unittest import mock

CHIP = os.environ.get("ASCEND_CHIP", "A3")
RELEASE = importlib.metadata.version("vllm-ascend").rpartition(".")[0]  # such as "0.35"
HAS_V1_RUNNER = RELEASE == "0.23"
SCRATCH = tempfile.TemporaryDirectory(prefix="pdkv-ascend-")

os.environ |= {
    "ASCEND_PROCESS_LOG_PATH": SCRATCH.name,
    "HF_HUB_OFFLINE": "1",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    "VLLM_CACHE_ROOT": SCRATCH.name,
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_PLUGINS": "ascend,ascend_kv_connector,ascend_model,pdkv",
}

import torch  # noqa: E402

_SOC_VERSIONS = {"A2": 220, "A3": 250, "A5": 260}
_HUAWEIS = (
    "acl",
    "cann_ops_transformer",
    "custom_ops",
    "fla_npu",
    "flash_attn_npu",
    "flash_attn_npu_3",
    "flash_attn_npu_v3",
    "memcache_hybrid",
    "memfabric_hybrid",
    "mooncake",
    "torch_npu",
    "torchair",
    "triton.backends.ascend",
    "triton.language.extra.ascend",
    "triton.language.extra.cann",
    "vllm_ascend.meta_registration",
    "vllm_ascend.vllm_ascend_C",
)
# vllm-ascend imports these for features that have no bearing on caches.
_NOT_NEEDED = ("arctic_inference", "concurrent_log_handler", "pandas", "scipy", "torchvision")
# This watches a model runner from threads of its own, and writes files where it is started.
_RUNTIME_GUARD = "vllm_ascend.observability.runtime_guard.processor"
# In 0.23 this mends Huawei's graph compiler, and needs the real one.
_COMPILER_PATCH = "vllm_ascend.patch.worker.patch_npugraph_ex_triton"

_stubs = []


class _Hollow(types.ModuleType):
    __version__ = "99.0.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        _stubs.append(mock.MagicMock(name=f"{self.__name__}.{name}"))
        setattr(self, name, _stubs[-1])
        return _stubs[-1]


def forget_calls():
    """A stub keeps the arguments of its calls, and with them whole engines."""
    for stub in _stubs:
        stub.reset_mock()


class _HollowPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names):
        self._prefixes = tuple(f"{name}." for name in names)

    def find_spec(self, name, path=None, target=None):
        if f"{name}.".startswith(self._prefixes):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Hollow(spec.name)

    def exec_module(self, module):
        pass


class _Idle:
    """A stream, an event or a graph. It is a class, since annotations and subclasses name it."""

    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None


class OnTheCpu(torch.overrides.TorchFunctionMode):
    """Within it, what is made on the NPU or sent to it is on the CPU, and nothing is pinned."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.device:
            return function(*args, **kwargs or {})
        if function is torch.Tensor.pin_memory:
            return args[0]
        kwargs = {key: _off_the_npu(value) for key, value in (kwargs or {}).items()}
        kwargs.pop("pin_memory", None)
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = "cpu"
        return function(*map(_off_the_npu, args), **kwargs)


def _off_the_npu(value):
    names_it = isinstance(value, str | torch.device) and str(value).split(":")[0] == "npu"
    return "cpu" if names_it else value


def _hollow_out_libraries():
    # These look for optional packages as they load, and must not find hollow ones.
    for name in ("numba", "torch._dynamo", "torch._inductor", "transformers.modeling_utils"):
        importlib.import_module(name)
    missing = [name for name in _NOT_NEEDED if not importlib.util.find_spec(name)]
    sys.meta_path.insert(0, _HollowPackages([*_HUAWEIS, *missing, _RUNTIME_GUARD, _COMPILER_PATCH]))


def _add_the_device():
    import torch_npu

    torch_npu.__version__ = torch.__version__
    torch_npu.hifloat8 = 290
    torch_npu.float8_e8m0fnu = 293
    torch_npu.float4_e2m1fn_x2 = 296
    torch_npu.npu_format_cast = lambda tensor, *args, **kwargs: tensor
    torch_npu._C._NPUTaskGroupHandle = _Idle

    device = importlib.import_module("torch_npu.npu")
    device.is_available = lambda: False  # or torch itself would call into it
    device.current_device = lambda: 0
    device.device_count = lambda: 64
    device.get_soc_version = lambda: _SOC_VERSIONS[CHIP]
    device.max_memory_allocated = device.memory_allocated = lambda *args: 0
    device.Stream = device.Event = device.ExternalEvent = device.NPUGraph = _Idle
    device.current_stream = _Idle
    torch.npu = device
    torch.utils.rename_privateuse1_backend("npu")
    torch.accelerator.empty_cache = lambda: None
    for operators in ("_C_ascend", "cann_ops_transformer"):
        setattr(torch.ops, operators, _Hollow(operators))
    torch.version.cann = None
    torch.Tensor.npu = lambda tensor, *args, **kwargs: tensor
    torch.distributed.is_hccl_available = lambda: True


def _load_vllm_ascend():
    built_for = types.ModuleType("vllm_ascend._build_info")
    built_for.__device_type__ = CHIP
    sys.modules[built_for.__name__] = built_for
    import vllm_ascend

    vllm_ascend._build_info = built_for

    from vllm.model_executor.models import registry
    from vllm.plugins import load_general_plugins
    from vllm.triton_utils import triton

    # With no device, vLLM has a placeholder for Triton, which lacks these.
    triton.runtime = mock.MagicMock()
    triton.runtime.driver.active.get_current_target().backend = "npu"
    triton.next_power_of_2 = lambda number: 1 << (number - 1).bit_length()
    # vLLM inspects a model's class in a new process, which would lack all of the above.
    registry._run_in_subprocess = lambda inspect: inspect()
    load_general_plugins()
    from vllm_ascend.utils import adapt_patch

    if not HAS_V1_RUNNER:  # it would set the level of every logger, again for each worker
        importlib.import_module("vllm_ascend.logger").apply_ascend_log_level = lambda *args: None
    adapt_patch(is_global_patch=True)
    adapt_patch()


torch.set_num_threads(1)  # on a busy machine, its threads spend their time waiting for each other
_hollow_out_libraries()
_add_the_device()
_load_vllm_ascend()
