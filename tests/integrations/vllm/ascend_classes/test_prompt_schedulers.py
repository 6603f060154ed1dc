"""Loads under the schedulers of vllm-ascend's prompt engines, some of which expect none."""

import pytest
from vllm.v1.request import RequestStatus

import pdkv
from pdkv.integrations.vllm import versions

ANSWERED = RequestStatus.FINISHED_LENGTH_CAPPED
CHATS = {"settings": {"bidirectional_kv_xfer": True}, "async_scheduling": False}
HYBRID = CHATS | {"blocks": 48, "max_model_len": 4096, "max_num_batched_tokens": 2048}


def last_turn(prompt, decode, tokens):
    """Its tokens, and the parameters for the next turn."""
    request = decode.add(tokens, prompt.ticket(tokens), max_tokens=3)
    decode.drain(prompt)
    prompt.drain()
    return list(request.all_token_ids), decode.outputs[request.request_id].kv_transfer_params


@pytest.mark.parametrize("second_has_a_ticket", [True, False])
def test_prefills_that_each_have_a_part_of_the_cache_do_not_wait_for_each_other(
    ascend, second_has_a_ticket
):
    options = CHATS | {"max_model_len": 1400, "max_num_batched_tokens": 512}
    prompt = ascend("producer", "Qwen3-32B", blocks=13, **options)
    decode = ascend("consumer", "Qwen3-32B", blocks=40, **options)
    turns = [last_turn(prompt, decode, range(first, first + 500)) for first in (1000, 2000)]
    assert prompt.scheduler.reset_prefix_cache()
    requests = []
    for said, parameters in turns:
        if requests and not second_has_a_ticket:
            parameters = {"do_remote_decode": True}
        requests.append(prompt.add([*said, *range(850)], parameters))

    waiting = list(requests)
    with pdkv.TicketHolder() as reader:
        while waiting:
            prompt.run_until(lambda: any(each.is_finished() for each in waiting))
            for request in [each for each in waiting if each.is_finished()]:
                waiting.remove(request)
                reader.discard(prompt.outputs[request.request_id].kv_transfer_params["pdkv"])
        prompt.drain()
    assert [each.status for each in requests] == [ANSWERED] * 2
    assert prompt.count("loaded_tokens")


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_a_ticket_for_a_state_holds_up_no_queue(ascend, prefix_caching):
    options = HYBRID | {"enable_prefix_caching": prefix_caching, "oracle": False}
    prompt, decode = (ascend(role, "Qwen3.5-27B", **options) for role in ("producer", "consumer"))
    said, parameters = last_turn(prompt, decode, range(500))
    requests = [
        prompt.add([*said, *range(300)], parameters),
        prompt.add(range(5000, 5100), {"do_remote_decode": True}),
    ]
    prompt.run_until(lambda: all(each.is_finished() for each in requests))
    assert [each.status for each in requests] == [ANSWERED] * 2
    assert bool(prompt.count("loaded_tokens")) == (versions.since(0, 35) or not prefix_caching)


@pytest.mark.skipif(versions.since(0, 35), reason="its scheduler can load a state")
def test_both_roles_are_refused_where_no_state_can_be_loaded(ascend):
    balanced = {"additional": {"enable_balance_scheduling": True}, "enable_prefix_caching": True}
    with pytest.raises(pdkv.InvalidArgumentError, match="cannot load a state"):
        ascend("both", "Qwen3.5-27B", **HYBRID, **balanced)
