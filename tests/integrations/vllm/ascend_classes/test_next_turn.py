"""A chat's next turn starts from the KV that the decode engine has kept of the last one."""

from unittest import mock

import numpy as np
import pytest
import torch
from vllm import SamplingParams
from vllm.v1.request import RequestStatus

from pdkv.integrations.vllm import versions
from tests.integrations.vllm.ascend_classes import npu, oracle
from tests.integrations.vllm.ascend_classes import test_decode_forms as forms
from tests.integrations.vllm.ascend_classes.forward import SAMPLED
from tests.integrations.vllm.ascend_classes.test_deployments import ALL

CHATS = {"bidirectional_kv_xfer": True}
ANSWER = 3  # tokens, of which the last stops it
FOLLOW_UP = range(5000, 5020)
QUICK = ("8 ", "23 ", "kernel blocks")  # the others are slow


def cases():
    return [
        pytest.param(
            each,
            id=name,
            marks=[pytest.mark.chip(each.chip), *[pytest.mark.slow] * (not name.startswith(QUICK))],
        )
        for name, each in ALL.items()
        if npu.RELEASE in each.releases
    ]


def answer(prompt, decode, tokens):
    """Run a turn that a token stops. Gives its tokens and its `kv_transfer_params`."""
    request = decode.add(tokens, prompt.ticket(tokens), max_tokens=100)
    decode.run_until(lambda: request.num_output_tokens == ANSWER - 1, prompt)
    request.sampling_params = SamplingParams(max_tokens=100, stop_token_ids=[SAMPLED])
    if decode.config.scheduler_config.async_scheduling:
        stop_with_a_step_in_flight(decode, request)
    decode.drain(prompt)
    prompt.drain()
    assert request.status == RequestStatus.FINISHED_STOPPED
    return list(request.all_token_ids), decode.outputs[request.request_id].kv_transfer_params


def stop_with_a_step_in_flight(decode, request):
    """As vLLM's engine core does, plan the next step before the last one's output is taken."""
    scheduler, name = decode.scheduler, request.request_id
    with decode.process:
        last = scheduler.schedule()
        while name not in last.num_scheduled_tokens:  # with stages, it runs only every few steps
            decode.take(last, decode.execute(last))
            last = scheduler.schedule()
        output = decode.execute(last)
        extra = scheduler.schedule()
        tables = scheduler.kv_cache_manager.get_block_ids(name)
        decode.take(last, output)
        with mock.patch.object(decode, "_run", return_value=[SAMPLED]):
            output = decode.execute(extra)
        if name in extra.num_scheduled_tokens:
            keys = oracle.keys_of(list(request.all_token_ids))
            for layer in decode.forward.layers:
                layer.write(tables[layer.group], keys, len(keys) - 1)
        decode.take(extra, output)


def computes(prompt, tokens, parameters):
    """How many tokens the prompt engine computes. The oracle checks all before those."""
    before = prompt.computed
    request = prompt.add(tokens, parameters)
    prompt.run_until(request.is_finished)
    assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
    return prompt.computed - before


@pytest.mark.parametrize("deployment", cases())
def test_the_prompt_engine_computes_only_what_the_next_turn_adds(ascend, deployment):
    prompt, decode = (deployment.start(ascend, role, **CHATS) for role in ("producer", "consumer"))
    ours, theirs = ({layer.name for layer in each.forward.layers} for each in (prompt, decode))
    decode.forward.unsent = theirs - ours
    said, parameters = answer(prompt, decode, range(deployment.prompt_length(prompt, decode)))
    rules = decode.connector._prompts
    has_state = any(group.state for group in rules.groups)
    is_compressed = any(group.compressed for group in rules.groups)
    is_data_parallel = decode.config.parallel_config.data_parallel_size > 1
    if is_data_parallel and (has_state or is_compressed) and not versions.since(0, 35):
        assert parameters is None
        return
    assert prompt.scheduler.reset_prefix_cache()
    prompt.forward.scribble(0x3C)
    prompt.forward.unsent = ours - theirs
    prompt.forward.compared.clear()

    kept = len(said) if has_state else len(said) - 1  # a state has taken in the stop token too
    left_to_the_decode_engine = 1 if rules.stops_early else 0
    tokens = [*said, *FOLLOW_UP]
    assert computes(prompt, tokens, parameters) == len(tokens) - kept - left_to_the_decode_engine
    assert {rank for rank, _ in prompt.forward.compared} == set(range(len(prompt.ranks)))


def test_a_cache_in_the_nz_order_goes_back_as_it_came(ascend):
    first = forms.start(ascend, "NZ", "producer")
    decode = forms.start(ascend, "NZ", "consumer", settings=CHATS)
    request, _ = forms.load(first, decode)
    parameters = decode.outputs[request.request_id].kv_transfer_params

    second = forms.start(ascend, "NZ", "producer", tp=2, settings=CHATS)
    request = second.add([*request.all_token_ids, *FOLLOW_UP], parameters)
    second.run_until(request.is_finished)
    (table,) = second.scheduler.kv_cache_manager.get_block_ids(request.request_id)
    pulled = forms.TOKENS - 1  # the decode engine's stand-in has written none of its own
    for rank in second.ranks:
        for name in rank.tensors:
            for number, tensor in enumerate(rank.members(name)):
                blocks, rows = np.divmod(np.arange(pulled), tensor.shape[1])
                found = tensor[np.array(table)[blocks], rows]
                assert torch.equal(found, forms.kv_of(rank, name, number)[:pulled])


@pytest.mark.parametrize("form", ["C8", pytest.param("FA", marks=pytest.mark.slow)])
def test_a_cache_that_was_rounded_to_int8_is_not_kept(ascend, form):
    prompt = forms.start(ascend, form, "producer", settings=CHATS)
    decode = forms.start(ascend, form, "consumer", settings=CHATS)
    request, _ = forms.load(prompt, decode)
    assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
    assert decode.outputs[request.request_id].kv_transfer_params is None


@pytest.mark.slow
@pytest.mark.parametrize("balanced", [False, True])
def test_engines_of_both_roles_never_run_a_hybrid_from_a_hit_without_its_state(
    ascend, monkeypatch, balanced
):
    if balanced and not versions.since(0, 35):
        pytest.skip("vllm-ascend 0.23's scheduler cannot load a state, so this engine is refused")
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    options = {
        "blocks": 48,
        "max_model_len": 8192,
        "max_num_batched_tokens": 2048,
        "enable_prefix_caching": True,
        "async_scheduling": False,
        "additional": {"enable_balance_scheduling": balanced},
        "settings": CHATS,
    }
    one, other = (ascend("both", "Qwen3.5-27B", **options) for _ in range(2))
    assert one.scheduler._balance_enabled == balanced
    block = other.scheduler.block_size
    said, parameters = answer(one, other, range(block + 200))

    # Full attention has this one's first block, but no state is cached at that edge.
    assert computes(other, range(block + 100), None) == block + 100
    assert one.scheduler.reset_prefix_cache()
    assert computes(one, [*said, *FOLLOW_UP], parameters) == len(FOLLOW_UP)
