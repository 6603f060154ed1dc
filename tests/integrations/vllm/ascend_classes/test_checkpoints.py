"""Quantised checkpoints. What one declares does not say in which form a layer keeps its cache."""

import pytest
import torch

import pdkv
from tests.integrations.vllm.ascend_classes import npu
from tests.integrations.vllm.ascend_classes.checkpoints import (
    C8,
    FA,
    QFA,
    QSA_INT8,
    QSA_MXFP4,
    declaring,
)
from tests.integrations.vllm.ascend_classes.engine import RECOMPUTE, move

pytestmark = pytest.mark.skipif(npu.HAS_V1_RUNNER, reason="0.23 takes other options for these")


def dtypes_of(engine):
    return {
        each.dtype for rank in engine.ranks for name in rank.tensors for each in rank.members(name)
    }


@pytest.mark.parametrize(
    ("model", "declared", "cache_dtype", "stored"),
    [
        pytest.param("GLM-5.2", FA, "int8", torch.int8, id="FA under sparse attention"),
        pytest.param("DeepSeek-V3", FA, "auto", torch.bfloat16, id="FA, not turned on"),
        pytest.param("GLM-5.2", (C8[0], {}), "int8", torch.int8, id="C8 under sparse attention"),
        pytest.param("Qwen3-32B", (C8[0], {}), "auto", torch.bfloat16, id="C8 with no scales"),
        pytest.param("Qwen3-32B", QFA, "int8", torch.int8, id="QFA"),
        pytest.param("Qwen4", QSA_INT8, "auto", torch.int8, id="Qwen4 in int8"),
        pytest.param(
            "DeepSeek-V3",
            FA,
            "fp8",
            torch.float8_e4m3fn,
            id="FA in fp8",
            marks=pytest.mark.chip("A5"),
        ),
    ],
)
def test_a_cache_that_is_alike_on_both_sides_moves(ascend, model, declared, cache_dtype, stored):
    options = declaring(model, *declared) | {"kv_cache_dtype": cache_dtype}
    prompt = ascend("producer", model, tp=2, **options)
    decode = ascend("consumer", model, tp=1, additional=RECOMPUTE, **options)
    assert stored in dtypes_of(prompt) & dtypes_of(decode)
    move(prompt, decode, range(303))


@pytest.mark.parametrize(("model", "declared"), [("Qwen3-32B", C8), ("DeepSeek-V3", FA)])
def test_a_prompt_engine_keeps_a_plain_cache_whatever_is_declared(ascend, model, declared):
    prompt = ascend("producer", model, **declaring(model, *declared))
    assert dtypes_of(prompt) == {torch.bfloat16}
    assert prompt.ticket(range(303))


@pytest.mark.chip("A5")
def test_a_format_with_scales_that_follow_no_token_is_refused(ascend):
    with pytest.raises(pdkv.InvalidArgumentError, match="QSAMXFP4Spec, a format of one model"):
        ascend("producer", "Qwen4", kv_cache_dtype="mxfp4", **declaring("Qwen4", *QSA_MXFP4))


def test_qfa_lanes_move_between_blocks_of_two_sizes(ascend):
    options = declaring("Qwen3-32B", *QFA) | {"kv_cache_dtype": "int8"}
    prompt = ascend("producer", "Qwen3-32B", tp=2, **options)
    move(prompt, ascend("consumer", "Qwen3-32B", block_size=256, **options), range(303))
