"""These tests make SGLang believe in an NPU, so they need a process of their own."""

import gc
import itertools
import logging
import os
import sys

import pytest

assert "sglang.srt" not in sys.modules, "run this folder by itself, as scripts/test-sglang does"

os.environ.pop("SGLANG_USE_CPU_ENGINE", None)
os.environ |= {
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_USE_MESSAGE_QUEUE_BROADCASTER": "0",  # it would wait without giving up its turn
    "SGLANG_EXTERNAL_MODEL_PACKAGE": "json",  # which has no model, so none is imported
    "TORCH_COMPILE_DISABLE": "1",
}

from tests.integrations.sglang.npu import device, processes  # noqa: E402

device.install()
processes.install()


@pytest.fixture
def start(keep, tmp_path, monkeypatch):
    """`start(mode, checkpoint, command)` gives a server whose event loops do not run yet."""
    from tests.integrations.sglang.npu.server import Server

    gc.collect()  # the last test's pools
    gc.freeze()  # SGLang's modules, which would make each collection slow
    monkeypatch.setenv("PDKV_STAGING_BYTES", str(8 << 20))
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)  # it would remove pytest's
    directories = (tmp_path / f"model-{number}" for number in itertools.count())

    def start(mode, checkpoint, command="", **options):
        directory = next(directories)
        checkpoint.save(directory)
        return keep(Server(mode, directory, command, **options))

    return start


@pytest.fixture
def serve(start):
    """`serve(checkpoint, prefill, decode)` gives a running pair, from the servers' commands."""
    from tests.integrations.sglang.npu.pair import Pair

    def serve(checkpoint, prefill="", decode=""):
        return Pair(start("prefill", checkpoint, prefill), start("decode", checkpoint, decode))

    return serve


@pytest.fixture
def metrics(monkeypatch):
    """SGLang's own series could not be made a second time in this process, so only ours are on."""
    from pdkv.integrations.sglang import metrics, rank

    monkeypatch.setattr(rank, "Metrics", lambda enabled: metrics.Metrics(enabled=True))


@pytest.fixture
def engine(start, metrics):
    """`engine(mode, tp, command)` gives an engine whose steps a test takes by hand."""
    from tests.integrations.sglang.npu import by_hand, recipes

    def engine(mode, tp=1, command="", checkpoint=by_hand.CHECKPOINT, **options):
        command = recipes.side(by_hand.SMALL, f"--tp {tp}", command)
        return by_hand.Engine(start(mode, checkpoint, command, **options))

    return engine
