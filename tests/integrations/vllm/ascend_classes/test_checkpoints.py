"""Quantised checkpoints. What one declares does not say in which form a layer keeps its cache."""

import pytest
import torch

import pdkv
from tests.integrations.vllm.ascend_classes import npu
from tests.integrations.vllm.ascend_classes.engine import RECOMPUTE, move
from tests.integrations.vllm.ascend_classes.models import CONFIGS

pytestmark = pytest.mark.skipif(npu.HAS_V1_RUNNER, reason="0.23 takes other options for these")

_FUSED = {
    "self_attn": "q_proj k_proj v_proj q_a_proj kv_a_proj_with_mqa indexer.wk indexer.weights_proj",
    "linear_attn": "in_proj_qkv in_proj_z in_proj_b in_proj_a",
    "mlp": "gate_proj up_proj experts.0.gate_proj experts.0.up_proj experts.0.down_proj",
    "mlp.shared_expert": "gate_proj up_proj",
    "mlp.shared_experts": "gate_proj up_proj",
}
FA = {"fa_quant_type": "FAKQuant"}, {"fa_k.scale": "FAKQuant"}
C8 = {"kv_cache_type": "C8"}, {"k_proj.kv_cache_scale": "C8"}
QFA = {"fa_quant_type": "FAKQuant"}, {"quant_type": "QK_INT8_DYNAMIC_V_INT8"}
QSA_INT8 = (
    {"fa_quant_type": "FAKQuant"},
    {"quant_type": "QK_INT8_DYNAMIC_V_INT8_PER_CHANNEL", "indexer.quant_type": "QK_INT8_DYNAMIC"},
)
QSA_MXFP4 = (
    {},
    {
        "quant_type": "QK_MXFP4_DYNAMIC_V_MXFP4_PER_CHANNEL",
        "indexer.quant_type": "QK_MXFP4_DYNAMIC",
    },
)


def declaring(model, whole, in_attention):
    """Options for a ModelSlim checkpoint that has plain weights, and declares this of its KV."""
    description = dict(whole)
    for number in range(CONFIGS[model]["num_hidden_layers"]):
        layer = f"model.layers.{number}"
        for module, names in _FUSED.items():
            description |= {f"{layer}.{module}.{name}.weight": "FLOAT" for name in names.split()}
        description |= {f"{layer}.self_attn.{key}": value for key, value in in_attention.items()}
    return {"quantization": "ascend", "files": {"quant_model_description.json": description}}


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
