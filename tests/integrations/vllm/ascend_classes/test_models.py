"""vllm-ascend's models whose caches are more than keys and values, between unequal engines."""

import pytest
import torch

from tests.integrations.vllm.ascend_classes import npu
from tests.integrations.vllm.ascend_classes.engine import RECOMPUTE, move, mtp
from tests.integrations.vllm.ascend_classes.models import CONFIGS

pytestmark = pytest.mark.skipif(npu.HAS_V1_RUNNER, reason="vllm-ascend 0.23 lacks these models")

ALL_SPARSE_M3 = CONFIGS["MiniMax-M3"] | {"layer_types": ["minimax_m3_sparse"] * 2}
GLM_WITH_MTP = CONFIGS["GLM-5.3-Flash"] | {"num_nextn_predict_layers": 1}
QWEN4_WITH_PLE = CONFIGS["Qwen4"] | {
    "ple_layer_ids": [2],
    "ngram_vocab_size_base": 1000,
    "split_ngram_parts": 1,
    "mtp_num_hidden_layers": 1,
}
STEP5 = {
    "architectures": ["Step5ForCausalLM"],
    "model_type": "step5",
    "torch_dtype": "bfloat16",
    "vocab_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 64,
    "num_attention_groups": 4,
    "head_dim": 192,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 512,
    "use_head_wise_attn_gate": True,
    "moe_layer_list": [],
    "sparse_config": {"enabled": True},
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def indexer(dtype, **more):
    return {"attention_config": {"indexer_kv_dtype": dtype, **more}}


def moves(ascend, model, prompt_side, decode_side, **both):
    both = {"max_model_len": 4096, "max_num_batched_tokens": 4096, "blocks": 40} | both
    prompt = ascend("producer", model, **prompt_side, **both)
    decode = ascend("consumer", model, additional=RECOMPUTE, **decode_side, **both)
    # It fills the smaller side's first block, and ends inside a block and a compressed row.
    block_size = min(each.config.cache_config.block_size for each in (prompt, decode))
    move(prompt, decode, range(max(640, block_size) + 47))


@pytest.mark.parametrize(("prompt_tp", "decode_tp"), [(2, 1), slow(2, 2), slow(8, 2), slow(1, 4)])
def test_minimax_m3(ascend, prompt_tp, decode_tp):
    moves(ascend, "MiniMax-M3", {"tp": prompt_tp}, {"tp": decode_tp})


@pytest.mark.parametrize(
    "options",
    [
        {"kv_cache_dtype": "int8"},
        pytest.param({"kv_cache_dtype": "fp8"}, marks=pytest.mark.chip("A5")),
        pytest.param(indexer("mxfp4"), marks=pytest.mark.chip("A5")),
    ],
)
def test_minimax_m3_with_quantised_caches(ascend, options):
    moves(ascend, ALL_SPARSE_M3, {"tp": 2}, {"tp": 1}, **options)


@pytest.mark.parametrize("one_group", [False, slow(True)])
def test_an_indexer_that_splits_its_tokens_over_the_decode_ranks(ascend, monkeypatch, one_group):
    has_the_kernel = "vllm_ascend.models.minimax_m3.msa_m3._can_use_index_score_topk_fusion"
    monkeypatch.setattr(has_the_kernel, lambda *args, **kwargs: True)
    split = {
        "tp": 4,
        "cp_kv_cache_interleave_size": 128,
        "disable_hybrid_kv_cache_manager": one_group,
        **indexer("auto", indexer_decode_cp=True),
    }
    moves(ascend, ALL_SPARSE_M3, {"tp": 2}, split, block_size=128)


@pytest.mark.parametrize(("prompt_tp", "decode_tp"), [(2, 1), slow(2, 4)])
@pytest.mark.parametrize("model", ["GLM-5.3-Flash", "Qwen4", "Kimi-Linear"])
def test_rings_and_states_between_unequal_tp(ascend, model, prompt_tp, decode_tp):
    moves(ascend, model, {"tp": prompt_tp}, {"tp": decode_tp})


@pytest.mark.slow
def test_glm_5_3_with_a_draft_and_an_int8_indexer(ascend):
    moves(ascend, GLM_WITH_MTP, {"tp": 4}, {"tp": 2}, draft=mtp(2), **indexer("int8"))


@pytest.mark.slow
def test_qwen4_with_a_dilated_convolution_and_unequal_drafts(ascend, monkeypatch):
    # Its n-gram table would be in host memory that only CANN can allocate.
    monkeypatch.setattr(
        "vllm_ascend.models.qwen4_exp.ple_embedding.AscendPLEHostEmbedding.allocate_embedding_weight",
        lambda _, rows, width, dtype: torch.empty(rows, width, dtype=dtype),
    )
    moves(ascend, QWEN4_WITH_PLE, {"tp": 4, "draft": mtp(1)}, {"tp": 2, "draft": mtp(3)})


@pytest.mark.slow
def test_deepseek_v4_1_between_unequal_tp(ascend):
    moves(ascend, "DeepSeek-V4.1", {"tp": 2}, {"tp": 1}, blocks=200, block_size=128)


@pytest.mark.slow
def test_step5_between_unequal_tp(ascend):
    moves(ascend, STEP5, {"tp": 8}, {"tp": 4}, blocks=100)


@pytest.mark.slow
def test_rings_of_two_sizes_are_refused_with_the_cause(ascend, caplog):
    """A token's row is its position modulo the ring's size, so a copy would misplace it."""
    prompt = ascend("producer", GLM_WITH_MTP, tp=1, draft=mtp(1))
    decode = ascend("consumer", GLM_WITH_MTP, tp=1, draft=mtp(3), additional=RECOMPUTE)
    request = decode.add(range(100), prompt.ticket(range(100)))
    decode.drain(prompt)
    assert request.status.name == "FINISHED_ERROR"
    assert "a ring whose size may follow num_speculative_tokens" in caplog.text
