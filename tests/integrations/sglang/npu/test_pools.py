"""Every kind of cache that SGLang has on an NPU, between servers that differ."""

from dataclasses import replace
from types import SimpleNamespace

import acl
import pytest
import torch
from sglang.srt.disaggregation.base.conn import StateType
from sglang.srt.hardware_backend.npu import utils as npu
from sglang.srt.layers.quantization.modelslim.schemes import (
    modelslim_qk_mxfp8_dynamic_v_mxfp8_per_channel as mxfp8,
)
from sglang.srt.mem_cache.memory_pool import MambaPool

import pdkv
from pdkv.integrations.sglang import pools
from tests.integrations.sglang.npu import models
from tests.integrations.sglang.npu.pair import Pair, RequestFailedError, prompt_of
from tests.integrations.sglang.npu.recipes import NO_RADIX, drafts, side

NZ = "SGLANG_USE_FIA_NZ=1"
FIA = "ASCEND_USE_FIA=1"
INT8 = "--kv-cache-dtype int8"
EAGLE3 = side(drafts("EAGLE3", 3), "--speculative-draft-model-path $MODEL/draft")
DSPARK = "--speculative-algorithm DSPARK --speculative-draft-model-path $MODEL"
CP2 = "--tp 2 --attn-cp-size 2 --enable-prefill-cp --cp-strategy interleave"
STAGES = "--pp-size 2"
FEW = "--max-running-requests 4 --chunked-prefill-size 256"

# Shorter than a piece of a ring, at its ends and at a page's, and just after a chunk's
ODD_LENGTHS = (1, 2, 4, 7, 128, 258, 387)


@pytest.fixture
def moves(serve):
    """Moves prompts of some lengths, and gives the names of the parts that were compared."""

    def moves(checkpoint, prefill, decode, lengths=(301,)):
        pair = serve(checkpoint, side(FEW, NO_RADIX, prefill), side(FEW, NO_RADIX, decode))
        for length in lengths:
            pair.move(prompt_of(length))
        return pair.compared

    return moves


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [("--tp 4", side(FIA, "--tp 2")), (side(STAGES, "--tp 2"), ""), (EAGLE3, "--tp 2")],
)
def test_attention(moves, prefill, decode):
    assert "V 1" in moves(models.LLAMA, prefill, decode)


def test_a_draft_s_heads_are_shared_out_by_their_own_number(moves):
    assert "draft K 0" in moves(models.LLAMA, side("--tp 2", EAGLE3), side("--tp 4", EAGLE3))


def test_a_draft_that_is_split_over_the_ranks_of_context_parallelism(moves):
    dflash = "--speculative-algorithm DFLASH --speculative-draft-model-path $MODEL/draft"
    checkpoint = models.Checkpoint(models.GLM_5_2.config, models.DFLASH)
    assert "draft K 1" in moves(checkpoint, side(CP2, dflash), dflash)


@pytest.mark.parametrize(
    ("prefill", "decode"), [(side(STAGES, "--tp 8"), "--tp 2"), ("", "--tp 8")]
)
def test_windows_with_heads_and_widths_of_their_own(moves, prefill, decode):
    assert "V 2" in moves(models.MIMO_V2_FLASH, prefill, decode, (100, 301))


@pytest.mark.parametrize(("prefill", "decode"), [(NZ, "--tp 2"), ("", NZ)])
def test_the_nz_order_on_one_side(moves, prefill, decode):
    assert "rope 2" in moves(models.DEEPSEEK_R1, prefill, decode)


def test_a_packed_int8_cache_which_is_never_in_the_nz_order(moves):
    assert "index scale 2" in moves(models.GLM_5_1, INT8, side(NZ, INT8))


@pytest.mark.parametrize(
    ("prefill", "decode", "lengths"),
    [
        ("", DSPARK, ODD_LENGTHS),
        (DSPARK, "--tp 2", (255, 390)),
        (side("--pp-size 4", DSPARK), DSPARK, (301,)),
        (CP2, "", (301,)),
    ],
)
def test_compressors_whose_rings_are_larger_beside_a_draft(moves, prefill, decode, lengths):
    compared = moves(models.DEEPSEEK_V4, prefill, decode, lengths)
    assert {"window 0", "rows 1", "index state 3", "rows 4", "state 4"} <= compared


def test_rows_of_many_tokens_in_several_pages_of_another_size(moves):
    large = "--max-total-tokens 16384 --context-length 8192 --chunked-prefill-size 1024"
    decode = side(large, "--c128-page-size 32")
    assert "rows 4" in moves(models.DEEPSEEK_V4, large, decode, (2048 + 5, 4096 + 130))


def test_compressors_on_an_ascend_950(moves, monkeypatch):
    monkeypatch.setattr(acl.rt, "get_device_info", lambda *args: (3510, 0))
    for question in (npu.is_npu_arch22, npu.is_npu_arch35):
        question.cache_clear()
    try:
        assert "rows 4" in moves(models.DEEPSEEK_V4, "", "--tp 2")
        assert "index scale 3" in moves(models.DEEPSEEK_V4_1, "", "--tp 2")
    finally:
        npu.is_npu_arch22.cache_clear()
        npu.is_npu_arch35.cache_clear()


def test_compressors_of_pairs(moves):
    assert {"state 1", "rows 3"} <= moves(models.DEEPSEEK_V4_1, "--tp 2", "", (1, 130, 301))


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        (side("--tp 2", drafts("NEXTN", 2)), drafts("NEXTN", 4)),
        (STAGES, side("--tp 4", drafts("NEXTN", 3))),
        (drafts("NEXTN", 4), "--tp 2"),
    ],
)
def test_convolutions_between_unequal_tp_and_drafts(moves, prefill, decode):
    assert {"conv q 0", "conv v 2", "state 2"} <= moves(
        models.QWEN3_NEXT, prefill, decode, (2, 301)
    )


@pytest.mark.parametrize(
    ("prefill", "decode", "lengths"),
    [
        ("--tp 2", side(NZ, drafts("NEXTN", 3)), (*ODD_LENGTHS, 513)),
        (side(NZ, STAGES, drafts("NEXTN", 2)), side("--tp 2", drafts("NEXTN", 4)), (515,)),
    ],
)
def test_an_indexer_that_pools_its_keys(moves, prefill, decode, lengths):
    chunks = "--chunked-prefill-size 512"  # which is one of its pages
    compared = moves(models.glm_5_3_flash(), side(prefill, chunks), side(decode, chunks), lengths)
    assert {"tail K 3", "tail S 1", "draft tail K 0", "index 3", "conv k 2"} <= compared


def test_an_indexer_beside_recurrent_layers_in_stages(moves):
    """SGLang gives the first indexer of every stage the same id."""
    assert "index 3" in moves(models.glm_5_3_flash(kpool=1), STAGES, "")


@pytest.mark.parametrize(
    ("prefill", "decode"), [("--tp 2", drafts("NEXTN", 4)), (STAGES, "--tp 2")]
)
def test_pending_keys_and_their_positions(moves, prefill, decode):
    compared = moves(models.QWEN4, prefill, decode, (3, 128, 302))
    assert {"keys 3", "positions", "index 1", "ple_ngram", "ple_short_conv"} <= compared


def test_index_keys_beside_dense_and_sparse_attention(moves):
    compared = moves(models.MINIMAX_M3, side(STAGES, "--tp 2"), side(FIA, "--tp 4"))
    assert {"K 0", "V 3", "index 3"} <= compared


def test_the_scales_of_an_mxfp8_cache(moves, monkeypatch):
    def layout(model, use_mla_backend):
        _, ranks = model.attention_place
        fp8 = torch.float8_e4m3fn
        return mxfp8._MXFP8KVCacheLayout("gqa_mxfp8", 128, 128, 8 // ranks, fp8, fp8, torch.uint8)

    quantization = SimpleNamespace(
        get_name=lambda: "modelslim", get_modelslim_kv_cache_layout=layout
    )
    monkeypatch.setattr(models.Model, "quant_config", quantization, raising=False)
    fp8 = "--kv-cache-dtype fp8_e4m3"
    assert "scales 1" in moves(models.LLAMA, side(fp8, STAGES, "--tp 2"), side(fp8, "--tp 4"))


@pytest.mark.parametrize("checkpoint", [models.GLM_5_1, models.DEEPSEEK_V4_1])
def test_prefixes_that_either_side_has(serve, checkpoint):
    pair = serve(checkpoint, FEW, side(FEW, "--disaggregation-decode-enable-radix-cache"))
    first = prompt_of(600)
    pair.move(first)
    pair.move(first[:400] + prompt_of(300))
    assert pair.decode.ranks[0].scheduler.disagg_decode_prealloc_queue.prefix_destinations == 1


def test_a_convolution_of_unknown_parts_needs_equal_tp(start, monkeypatch):
    def server(mode, tp):
        with monkeypatch.context() as patch:
            patch.setattr(MambaPool, "get_state_conv_shard_groups", lambda pool: [None] * 4)
            return start(mode, models.QWEN3_NEXT, side(FEW, f"--tp {tp}"))

    Pair(server("prefill", 2), server("decode", 2)).move(prompt_of(9))
    with pytest.raises(RequestFailedError, match="at TP"):
        Pair(server("prefill", 2), server("decode", 1)).move(prompt_of(9))


def test_caches_of_other_dtypes_are_refused(serve):
    with pytest.raises(RequestFailedError, match=r"model differs.*int8"):
        serve(models.GLM_5_1, side(FEW, INT8), FEW).move(prompt_of(9))


def test_what_cannot_be_moved_is_refused_at_start_up(start):
    made = start("decode", models.LLAMA).ranks[0].manager.rank.pools

    def refusal(**changes):
        with pytest.raises(pdkv.InvalidArgumentError) as raised:
            replace(made, args=SimpleNamespace(**vars(made.args) | changes)).cache()
        return str(raised.value)

    lists = ("state_data_ptrs", "state_data_lens", "state_item_lens", "state_layer_ids")
    empty = {name: [[]] for name in lists}
    # No pool has these on an NPU, or else SGLang itself refuses them to a backend from outside.
    for kind in set(StateType) - {StateType(each) for each in pools.KINDS}:
        assert kind.value in ("swa_ring", "draft_ring", "corrector_ring", "block_scale_swa")
        assert f"{kind.value!r} state" in refusal(state_types=[kind], **empty)
    assert "kv memory is in none of its tensors" in refusal(kv_data_ptrs=[64] * 4)
    made.target.kv_cache_layout = "vectorized_5d"
    assert "layout 'vectorized_5d'" in refusal()
