"""An engine starts only on a release of vLLM that has every name that the connector depends on."""

import ast
import importlib.metadata
import re
import sys
import types
from pathlib import Path

import pytest
import vllm
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole

import pdkv
from pdkv.integrations.vllm import releases, required, versions
from pdkv.integrations.vllm.connector import PdkvConnector
from tests.integrations.vllm.modelless import TOKENS, Engine, request, serve
from tests.integrations.vllm.removals import refusal_of, remove, required_names

LISTED = {name for needs in required.NEEDS.values() for n in needs for name in n.names.split()}
NOT_LISTED = {
    "__dataclass_fields__": "Python's own",
    "rope_parameters": "from the model's config.json, which is compared too",
    "sparse_head_dim": "only in vllm-ascend 0.23",
    "prefix_lm": "from the config.json of some models",
    "num_speculative_blocks": "only Mamba's manager has it; without it, no state is kept",
    # These are on some layers only. Without one, pdkv moves more, or needs more alike engines.
    "total_num_kv_heads": "the model's configuration gives the count",
    "conv_state_len": "the kernel's size gives the rows",
    "fa_k": "only layers with FA's scales have it; without it the link is refused",
    "tp_size": "under PCP, the layer then needs equal shapes on both sides",
}
OF_REQUESTS_AND_SCHEDULERS = ("Request", "Scheduler", "EncoderCacheManager")


@pytest.fixture(scope="module")
def running():
    with Engine("producer") as engine:
        yield engine


@pytest.fixture
def release(monkeypatch):
    """`release(version)` makes vLLM pass for that one."""

    def claim(version):
        monkeypatch.setattr(vllm, "__version__", version)
        versions.release.cache_clear()

    yield claim
    versions.release.cache_clear()


def start(engine, role):
    return PdkvConnector(engine.config, role, engine.scheduler.kv_cache_config)


@pytest.mark.parametrize(("need", "name"), required_names(in_instances=False))
def test_a_release_whose_class_lacks_a_name_is_refused(running, monkeypatch, need, name):
    remove(monkeypatch, need, name)
    with refusal_of(name):
        start(running, KVConnectorRole.WORKER)
    if not need.in_workers:
        with refusal_of(name):
            start(running, KVConnectorRole.SCHEDULER)


@pytest.mark.parametrize(
    ("need", "name"), required_names(in_instances=True, owners=OF_REQUESTS_AND_SCHEDULERS)
)
def test_a_release_whose_scheduler_or_request_lacks_a_name_is_refused(
    running, monkeypatch, need, name
):
    remove(monkeypatch, need, name)
    with refusal_of(name):
        running.scheduler.connector.set_xfer_handshake_metadata_pp_aware(running.handshakes)


def test_a_module_that_has_moved_is_named(running, monkeypatch):
    moved = required.Need("vllm.v1.no_such_module:Class", "name")
    monkeypatch.setitem(required.NEEDS, "is tested", [moved])
    with pytest.raises(pdkv.InvalidArgumentError, match=r"without vllm\.v1\.no_such_module\.Class"):
        start(running, KVConnectorRole.WORKER)


def test_every_hook_and_every_name_that_may_be_missing_is_listed():
    sought = {name for name in vars(PdkvConnector) if not name.startswith("_")}
    for file in Path(required.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            asks = isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr")
            if asks and isinstance(node.args[1], ast.Constant):
                sought.add(node.args[1].value)
    assert sought - LISTED == NOT_LISTED.keys()


@pytest.mark.parametrize("version", ["0.22.1", "0.1.dev1+g1234567", "dev"])
def test_an_older_release_is_refused(engine, release, version):
    release(version)
    with pytest.raises(
        pdkv.InvalidArgumentError, match=f"vLLM {re.escape(version)}; use vLLM 0.23"
    ):
        engine("producer")


def test_a_build_from_source_is_told_its_release(engine, release, monkeypatch):
    monkeypatch.setenv("VLLM_VERSION", vllm.__version__)
    release("0.1.dev1+g1234567")
    prompt, decode = engine("producer"), engine("consumer")
    serve(prompt, decode, request(TOKENS, prompt.ticket(TOKENS)))
    assert decode.computed == 1


@pytest.mark.parametrize("installed", [None, "0.1.dev1+g1234567"])
def test_a_checkout_of_vllm_ascend_is_held_to_vllm_s_release(running, monkeypatch, installed):
    def version(package):
        if not installed:
            raise importlib.metadata.PackageNotFoundError(package)
        return installed

    monkeypatch.setattr(importlib.metadata, "version", version)
    monkeypatch.setattr(releases, "_installed_version", releases._installed_version.__wrapped__)
    monkeypatch.setitem(sys.modules, "vllm_ascend", ascend := types.ModuleType("vllm_ascend"))
    need = required.Need("vllm_ascend", "name", since=versions.release())
    monkeypatch.setattr(releases, "NEEDS", {"is tested": [need]})
    with refusal_of("name"):
        start(running, KVConnectorRole.WORKER)
    ascend.name = True
    start(running, KVConnectorRole.WORKER)


@pytest.mark.skipif(versions.release() < releases.NEWEST, reason="it lacks the newest's names")
def test_a_newer_release_with_every_name_serves_with_a_warning(engine, release, caplog):
    release("1.0.0")
    prompt, decode = engine("producer"), engine("consumer")
    serve(prompt, decode, request(TOKENS, prompt.ticket(TOKENS)))
    assert decode.computed == 1
    assert "vLLM 1.0.0 has every name" in caplog.text
