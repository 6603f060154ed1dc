"""A release of vllm-ascend, or a layer of vLLM's, that lacks a name is refused at start-up."""

import pytest
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole

from pdkv.integrations.vllm.connector import PdkvConnector
from tests.integrations.vllm.ascend_classes.engine import Engine
from tests.integrations.vllm.removals import refusal_of, remove, required_names

OF_LAYERS = ("ModelConfig", "Attention", "MLAAttention", "AscendMLAImpl")


@pytest.fixture(scope="module")
def ranks():
    """One with plain attention, and one with MLA."""
    with Engine("producer", "Qwen3-32B") as plain, Engine("producer", "DeepSeek-V3") as latent:
        yield plain.ranks[0], latent.ranks[0]


@pytest.mark.parametrize(
    ("need", "name"),
    required_names(in_instances=False, package="vllm_ascend")
    + required_names(in_instances=True, owners=OF_LAYERS),
)
def test_a_worker_does_not_start_without_a_name(ranks, monkeypatch, need, name):
    rank = ranks["MLA" in need.short_owner]
    remove(monkeypatch, need, name)
    with rank.running(), refusal_of(name):
        PdkvConnector(rank.config, KVConnectorRole.WORKER, rank.caches)
