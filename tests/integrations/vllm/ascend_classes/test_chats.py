"""A chat's later turns under vllm-ascend's own schedulers: pulled, or appended to the prefix."""

import pytest
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.request import RequestStatus

import pdkv
from pdkv.integrations.vllm import send_back, versions
from pdkv.integrations.vllm.options import why_no_prefill
from pdkv.sim import Fault, inject
from tests.integrations.vllm.ascend_classes.engine import RECOMPUTE, mtp

ANSWERED, FAILED = RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_ERROR
APPEND = {"decoder_append_prefill_enable": True}
LATER_TURN = {"require_decoder_cache_hit": 1}  # as the proxy for append-prefill marks it
CACHE_MISS = -1  # the stop_reason on which that proxy goes through a prompt engine after all
CACHING = {"enable_prefix_caching": True}

from_0_35 = pytest.mark.skipif(not versions.since(0, 35), reason="vllm-ascend 0.23 lacks it")


def ends(decode, tokens, ticket=None, **more):
    """How a request ends, and how many of its prompt's tokens the engine computes."""
    before = decode.computed
    request = decode.add(tokens, ticket, **more)
    decode.drain()
    return decode.outputs[
        request.request_id
    ].stop_reason or request.status, decode.computed - before


def slow(*values):
    return pytest.param(*values, marks=[pytest.mark.slow, from_0_35])


@pytest.mark.parametrize(
    ("model", "options", "additional"),
    [
        ("Qwen3.5-27B", {"max_num_batched_tokens": 2048}, RECOMPUTE),
        slow("Qwen3.5-27B", {"draft": mtp(1)}, RECOMPUTE),
        slow("Qwen3.5-27B", {}, {}),
        slow("Kimi-Linear", {}, RECOMPUTE),
        slow("GLM-5.3-Flash", {}, RECOMPUTE),
        slow("Qwen4", {}, RECOMPUTE),
        slow("DeepSeek-V4-Flash", {"blocks": 3000, "block_size": 32}, RECOMPUTE),
        slow("DeepSeek-V4.1", {"blocks": 400}, RECOMPUTE),
        slow("DeepSeek-V4.1", {"blocks": 400}, {}),
    ],
)
def test_a_hybrid_pulls_what_a_turn_adds_and_never_runs_from_a_hit_without_its_state(
    ascend, monkeypatch, model, options, additional
):
    monkeypatch.setattr(send_back, "_PAUSE", 0.0)
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")  # a block may have over 4,000 tokens
    options = {"blocks": 48, "max_model_len": 8192} | options
    prompt = ascend("producer", model, **options)
    settings = {"local_prefill": False, "send_back": True}
    options |= CACHING | {"additional": additional, "settings": settings}
    decode = ascend("consumer", model, **options)
    block = decode.scheduler.block_size
    first, second = range(block + 200), range(block + 400)
    assert ends(decode, first, prompt.ticket(first)) == (ANSWERED, 1)

    assert ends(decode, range(block + 1)) == (FAILED, 0), "full attention holds it, the rest not"
    with inject(Fault("pull", pdkv.Status.FAILED, landed=0.5)):
        assert ends(decode, second, prompt.ticket(second)) == ("recomputed", 0)

    loaded = decode.count("loaded_tokens")
    assert ends(decode, second, prompt.ticket(second)) == (ANSWERED, 1)
    assert decode.count("loaded_tokens") - loaded < 400
    for again in (second, range(block + 1)):
        assert ends(decode, again, prompt.ticket(again)) == (ANSWERED, 1)
    prompt.drain()


def after_a_turn(ascend, model="Qwen3-32B", **options):
    prompt = ascend("producer", model, **CACHING)
    decode = ascend("consumer", model, **CACHING, **options)
    assert ends(decode, range(600), prompt.ticket(range(600))) == (ANSWERED, 1)
    return prompt, decode


@from_0_35
@pytest.mark.parametrize(
    "options",
    [
        {"additional": {"scheduler_config": APPEND | RECOMPUTE}},
        {"additional": {"scheduler_config": APPEND}},
        {
            "additional": RECOMPUTE,
            "scheduler_cls": "vllm_ascend.core.decoder_append_prefill_scheduler."
            "DecoderAppendPrefillRecomputeScheduler",
            "async_scheduling": False,
        },
    ],
    ids=["with the recompute scheduler", "alone", "by its class"],
)
def test_a_later_turn_that_comes_straight_is_appended_to_its_prefix(ascend, options):
    _, decode = after_a_turn(ascend, **options)
    assert ends(decode, range(660), extra=LATER_TURN) == (ANSWERED, 660 - 512)
    assert ends(decode, range(300, 900), extra=LATER_TURN) == (CACHE_MISS, 0)


@from_0_35
def test_an_engine_that_appends_still_sends_back_a_request_whose_offer_is_gone(ascend):
    prompt, decode = after_a_turn(ascend, additional={"scheduler_config": APPEND | RECOMPUTE})
    ticket = prompt.ticket(range(300, 900))
    prompt.connector.reset_cache()
    prompt.drain()
    assert ends(decode, range(300, 900), ticket) == ("recomputed", 0)


@from_0_35
@pytest.mark.parametrize("scheduling", [APPEND | RECOMPUTE, APPEND], ids=["recompute", "alone"])
def test_an_engine_that_must_not_prefill_leaves_a_later_turn_to_a_prompt_engine(ascend, scheduling):
    prompt, decode = after_a_turn(
        ascend, additional={"scheduler_config": scheduling}, settings={"local_prefill": False}
    )
    assert ends(decode, range(660), extra=LATER_TURN) == (CACHE_MISS, 0)
    assert ends(decode, range(660)) == (FAILED, 0)
    assert ends(decode, range(660), prompt.ticket(range(660))) == (ANSWERED, 1)


def test_without_append_prefill_the_mark_of_a_later_turn_allows_no_prefill(ascend):
    _, decode = after_a_turn(ascend, additional=RECOMPUTE)
    assert ends(decode, range(660), extra=LATER_TURN) == (FAILED, 0)


@from_0_35
def test_features_that_count_on_decode_steps_forbid_an_append(ascend, monkeypatch):
    from vllm.config import EngramConfig

    additional = {"scheduler_config": APPEND | RECOMPUTE}
    config = ascend("consumer", "DeepSeek-V3", dp=2, additional=additional, **CACHING).config
    split, shared = (EngramConfig(dp_shared_memory=each) for each in (False, True))
    flash = AttentionBackendEnum.FLASHMLA_MEGA_ATTN_DSV41

    def with_tp(key):
        return additional | {"finegrained_tp_config": {key: 2}}

    for owner, name, value, cause in [
        (config, "additional_config", with_tp("oproj_tensor_parallel_size"), "oproj"),
        (config, "additional_config", with_tp("lmhead_tensor_parallel_size"), None),
        (config.attention_config, "backend", flash, flash.name),
        (config, "engram_config", split, "Engram"),
        (config, "engram_config", shared, None),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            found = why_no_prefill(config)
        assert cause in found if cause else found is None


@from_0_35
@pytest.mark.parametrize(
    ("model", "cause"),
    [
        pytest.param("DeepSeek-V3", "MLAPO", marks=pytest.mark.chip("A3")),
        pytest.param("DeepSeek-V3", None, marks=pytest.mark.chip("A5")),
        ("DeepSeek-V3.2", None),
    ],
)
def test_mlapo_forbids_an_append_only_where_it_drops_weights(ascend, monkeypatch, model, cause):
    additional = {"scheduler_config": APPEND | RECOMPUTE}
    decode = ascend("consumer", model, additional=additional, oracle=False, **CACHING)
    monkeypatch.setattr(decode.config.model_config, "quantization", "ascend")
    found = why_no_prefill(decode.config)
    assert cause in found if cause else found is None


@from_0_35
def test_append_prefill_is_refused_on_a_cache_that_only_a_decode_step_writes(ascend):
    additional = {"scheduler_config": APPEND | RECOMPUTE, "enable_kv_nz": True}
    with pytest.raises(pdkv.InvalidArgumentError, match=r"append-prefill on .* enable_kv_nz"):
        ascend("consumer", "DeepSeek-V3", additional=additional, oracle=False, **CACHING)
