"""A request moves through each deployment of vllm-ascend's tutorials, and through variations."""

import pytest

from tests.integrations.vllm.ascend_classes import npu
from tests.integrations.vllm.ascend_classes.deployments import TUTORIALS
from tests.integrations.vllm.ascend_classes.variations import VARIATIONS

ALL = TUTORIALS | VARIATIONS
# These two differ from 3 only in their proxy and their scheduler.
DISTINCT_CACHES = {name: each for name, each in ALL.items() if not name.startswith(("2 ", "5 "))}
WITH_A_CHOICE = {name: each for name, each in DISTINCT_CACHES.items() if not each.staged}


def cases(deployments):
    return [
        pytest.param(each, id=name, marks=pytest.mark.chip(each.chip))
        for name, each in deployments.items()
        if npu.RELEASE in each.releases
    ]


@pytest.mark.parametrize("deployment", cases(ALL))
def test_every_rank_gets_its_bytes(ascend, deployment):
    prompt, decode = deployment.start(ascend, "producer"), deployment.start(ascend, "consumer")
    recomputes = "recompute_scheduler_enable" in deployment.decode.get("additional", {})
    assert ("Recompute" in type(decode.scheduler).__name__) == recomputes
    assert len(decode.ranks[-1].models) == (2 if deployment.decode["draft"] else 1)
    deployment.move(prompt, decode)


@pytest.mark.slow
@pytest.mark.parametrize("deployment", cases(WITH_A_CHOICE))
def test_on_each_path_that_a_pull_could_choose(ascend, deployment):
    prompt = deployment.start(ascend, "producer")
    for path in ("direct", "staged"):
        deployment.move(prompt, deployment.start(ascend, "consumer", path=path))


@pytest.mark.slow
@pytest.mark.parametrize("deployment", cases(DISTINCT_CACHES))
def test_with_the_copier_for_host_memory(ascend, monkeypatch, deployment):
    monkeypatch.setenv("PDKV_SIM_COPIER", "native")
    prompt = deployment.start(ascend, "producer")
    deployment.move(prompt, deployment.start(ascend, "consumer", path="staged"))
