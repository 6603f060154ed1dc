"""A request moves through each deployment of vllm-ascend's tutorials."""

import pytest

from tests.integrations.vllm.ascend_classes.deployments import TUTORIALS
from tests.integrations.vllm.ascend_classes.engine import decode_first, move, prompt_first


def cases(deployments):
    return [
        pytest.param(each, id=name, marks=pytest.mark.chip(each.chip))
        for name, each in deployments.items()
    ]


def length_for(engine):
    """It fills a block on each context-parallel rank, and ends inside a block and a row."""
    config = engine.config
    span = config.cache_config.block_size * config.parallel_config.decode_context_parallel_size
    return max(256, span) + 46


@pytest.mark.parametrize("deployment", cases(TUTORIALS))
def test_every_rank_gets_its_bytes(ascend, deployment):
    prompt, decode = deployment.start(ascend)
    order = decode_first if deployment.decode_first else prompt_first
    move(prompt, decode, range(length_for(decode)), order)
