"""Every deployment on each path, whichever its pulls would choose."""

import pytest

from tests.integrations.vllm.test_scheduler_deployments import DEPLOYMENTS, move_a_request

pytestmark = pytest.mark.timeout(600)

# Their two sides' pages differ, in the heads or the tokens that they hold.
ONLY_STAGED = {
    "13 GLM-4.7",
    "18 Kimi-K2.5",
    "gated delta, joined",
    "gated delta, split",
    "Mamba2",
    "Mamba2, one group",
    "short convolution",
    "compressed, unequal blocks",
    "draft, split further",
    "PCP with DCP, dense",
    "QFA int8",
    "kernel blocks",
    "heads first",
}


@pytest.mark.parametrize("name", [name for name in DEPLOYMENTS if name not in ONLY_STAGED])
def test_direct_pulls_move_every_byte(keep, name):
    move_a_request(keep, DEPLOYMENTS[name], path="direct")


@pytest.mark.parametrize("name", DEPLOYMENTS)
@pytest.mark.parametrize("copier", ["torch", "native"])
def test_staged_pulls_move_every_byte(keep, monkeypatch, name, copier):
    monkeypatch.setenv("PDKV_SIM_COPIER", copier)
    move_a_request(keep, DEPLOYMENTS[name], path="staged")
