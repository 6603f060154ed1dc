"""These tests need vllm-ascend, and `scripts/test vllm` runs them in environments with it.

A process is one chip (see `npu.py`), and runs that chip's tests. They are for an A3 unless they are
marked, as in `@pytest.mark.chip("A5")`. Those marked `slow` run only under `--all`.
"""

import ctypes
import gc
import os
from importlib.util import find_spec
from pathlib import Path

import pytest

if find_spec("vllm_ascend"):
    from tests.integrations.vllm.ascend_classes import npu  # isort: skip
    import torch

    from tests.integrations.vllm.ascend_classes.engine import Engine
else:
    collect_ignore_glob = ["test_*.py"]


def pytest_collection_modifyitems(config, items):
    def is_for_another_chip(item):
        mark = item.get_closest_marker("chip", pytest.mark.chip("A3").mark)
        ours = item.path.parent == Path(__file__).parent
        return ours and os.environ.get("ASCEND_CHIP", "A3") not in mark.args

    config.hook.pytest_deselected(items=list(filter(is_for_another_chip, items)))
    items[:] = [item for item in items if not is_for_another_chip(item)]


def _free_earlier_engines():
    """Or a run would grow to many gigabytes."""
    npu.forget_calls()
    # torch's compiler keeps the layers of every engine that is not eager, in two places.
    torch.compiler.reset()
    torch._dynamo.convert_frame._bytecode_hooks.clear()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


@pytest.fixture
def ascend(keep, monkeypatch):
    """`ascend(role, model)` starts an `Engine`."""
    _free_earlier_engines()
    monkeypatch.setenv("PDKV_SIM_COPIER", "torch")  # as on an NPU
    return lambda role, model, **options: keep(Engine(role, model, **options))
