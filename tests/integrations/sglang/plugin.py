"""A second plugin of the servers under test. None of its hooks touches the transfer."""

import pkgutil
import time
from unittest import mock

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from tests import ROOT

ATTENTION = "sglang.srt.layers.attention.torch_native_backend.TorchNativeAttnBackend"
RUNNER = "sglang.srt.model_executor.runner.eager_runner.EagerRunner"
# Qwen2-VL's processor imports a model that names these, which are not built here. None is called.
QWEN3_5_OPERATORS = (
    "fused_sigmoid_mul_cpu",
    "fused_qk_gemma_rmsnorm_cpu",
    "fused_qk_gemma_rmsnorm_with_gate_cpu",
    "fused_qkvzba_split_reshape_cat_contiguous_cpu",
)


def install(directory):
    """Gives the variables with which a server finds this plugin."""
    record = directory / "pdkv_tests-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: pdkv-tests\nVersion: 0\n")
    (record / "entry_points.txt").write_text(
        "[sglang.srt.plugins]\npdkv_tests = tests.integrations.sglang.plugin:register\n"
    )
    return {"PYTHONPATH": f"{directory}:{ROOT}"}


def register():
    run_batch = "sglang.srt.managers.scheduler.Scheduler.run_batch"
    HookRegistry.register(run_batch, dawdle, HookType.BEFORE)
    for kind in ("extend", "decode"):
        HookRegistry.register(
            f"{ATTENTION}._run_sdpa_forward_{kind}", window_slots, HookType.BEFORE
        )
    HookRegistry.register(f"{ATTENTION}.forward_extend", over_context_ranks, HookType.AROUND)
    HookRegistry.register(f"{RUNNER}._execute_extend_cp", without_a_stream, HookType.AROUND)
    # Data-parallel attention pads its batches with this length. Only the kernels for AMX give one.
    pkgutil.resolve_name(ATTENTION).get_cpu_graph_seq_len_fill_value = lambda _: 1
    # SGLang's LoRA layers ask for pinned memory, of which a machine without a device has none.
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)
    for name in QWEN3_5_OPERATORS:
        setattr(torch.ops.sgl_kernel, name, None)


def unpinned(make):
    return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)


def dawdle(scheduler, batch, *args, **kwargs):
    """So that a test can act in the middle of a prefill."""
    if any(request.rid.startswith("slow") for request in batch.reqs):
        time.sleep(2)


def over_context_ranks(attend, backend, query, keys, values, layer, batch, *args, **kwargs):
    """No attention for a CPU knows context parallelism, so each rank attends for all the tokens.

    As with the real kernels, every rank then stores all the KV, and goes on with its own tokens.
    """
    from sglang.srt.layers.cp.utils import get_cp_strategy, is_cp_active

    if not is_cp_active(batch):
        return attend(backend, query, keys, values, layer, batch, *args, **kwargs)
    strategy = get_cp_strategy()
    whole = [strategy.gather_kv_cache(each.contiguous(), batch) for each in (query, keys, values)]
    output = attend(backend, *whole, layer, batch, *args, **kwargs)
    return strategy.shard_hidden_states(output, batch)


def without_a_stream(execute, *args, **kwargs):
    """Under context parallelism SGLang asks CUDA for its stream, which it then does not use."""
    with mock.patch("torch.cuda.current_stream", return_value=None):
        return execute(*args, **kwargs)


def window_slots(backend, query, output, keys, values, slots, *args, **kwargs):
    """SGLang's attention for a CPU reads the window's pool at the full pool's slot numbers."""
    from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind

    if backend.use_sliding_window_kv_pool and kwargs.get("sliding_window_size"):
        slots = backend.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots)
    return (backend, query, output, keys, values, slots, *args), kwargs
