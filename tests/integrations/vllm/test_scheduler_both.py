"""Engines with `kv_role="kv_both"`, under vLLM's real scheduler."""

import itertools
import random

import pytest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

import pdkv
from pdkv.integrations.vllm import standstill
from pdkv.sim import Fault, inject
from tests.integrations.vllm.decode_first import Proxy
from tests.integrations.vllm.modelless import TOKENS, request, serve
from tests.integrations.vllm.modelless_client import Client
from tests.integrations.vllm.pair import BLOCK
from tests.integrations.vllm.test_scheduler_hits import CACHES
from tests.integrations.vllm.test_scheduler_reuse import (
    HISTORY,
    NEXT,
    QUESTION,
    outcomes,
    prefill,
    turn,
)

pytestmark = pytest.mark.timeout(600)

ANSWERED = RequestStatus.FINISHED_LENGTH_CAPPED
LONGER = [*TOKENS, *range(3000, 3100)]


@pytest.fixture
def start(engine):
    def started(cache=None, **options):
        groups = CACHES[cache]() if cache else None
        return engine("both", groups=groups, **{"on_failure": "fail", "num_blocks": 200} | options)

    return started


@pytest.mark.parametrize(
    ("cache", "tp", "chats"), [(None, 1, False), (None, 3, True), ("state and window", 1, True)]
)
def test_two_engines_swap_roles_with_each_request(start, cache, tp, chats):
    engines = [start(cache, tp=each, bidirectional_kv_xfer=chats) for each in (tp, 1)]
    chance = random.Random(1)
    prefills, answers = {}, []
    for number in range(24):
        tokens = range(1000 * number, 1000 * number + chance.randrange(3, 200))
        at = chance.randrange(2)
        asked = engines[at].add(request(tokens, {"do_remote_decode": True}, max_tokens=1))
        prefills[asked] = at, tokens

    def relay():
        for asked in [each for each in prefills if each.is_finished()]:
            at, tokens = prefills.pop(asked)
            answers.append(
                engines[1 - at].add(request(tokens, engines[at].parameters[asked.request_id]))
            )
        return not (prefills or any(each.scheduler.has_requests() for each in engines))

    run_together(engines, relay)
    assert [each.status for each in answers] == [ANSWERED] * 24
    loaded = [each.count("loaded_tokens") for each in engines]
    assert all(loaded) and sum(loaded) == sum(each.num_prompt_tokens - 1 for each in answers)
    assert sum(each.count("offers_released[pulled]") for each in engines) == 24
    for each in engines:
        each.drain()


def test_a_request_with_no_parameters_is_served_as_it_is(start):
    alone = start("state", bidirectional_kv_xfer=True)
    plain = request(TOKENS)
    serve(alone, alone, plain)
    assert (plain.num_output_tokens, alone.parameters[plain.request_id]) == (3, None)


@pytest.mark.parametrize("cache", [None, "state and window"])
def test_one_prompt_engine_hands_a_prefix_to_another(start, cache):
    first, second = start(cache), start(cache)
    parameters, computed = prefill(second, LONGER, first.ticket(TOKENS))
    assert computed == len(LONGER) - (len(TOKENS) - 1) - bool(cache)
    first.drain()
    assert first.count("offers_released[pulled]") == 1
    serve(second, first, request(LONGER, parameters))


def test_a_handed_prefix_that_is_of_no_use_is_given_back(start):
    first, second = start(), start()
    prefill(second, range(5000, 5200), first.ticket(TOKENS))
    first.drain()
    assert (outcomes(second), first.count("offers_released[discarded]")) == ({"missed": 1}, 1)


@pytest.mark.parametrize("cache", [None, "state and window"])
def test_an_engine_that_is_sent_its_own_ticket_computes_what_its_cache_lacks(start, cache):
    alone = start(cache)
    serve(alone, alone, request(TOKENS, alone.ticket(TOKENS)))
    assert alone.computed <= len(TOKENS) + BLOCK
    assert (alone.count("offers_released[discarded]"), alone.count("unusable_tickets")) == (1, 0)


def test_a_prefill_does_not_pull_its_own_engine_s_ticket(start):
    alone = start()
    assert prefill(alone, LONGER, alone.ticket(TOKENS))[1] == len(LONGER) - 6 * BLOCK
    assert outcomes(alone) == {"needless": 1}
    alone.run_until(lambda: alone.count("offers_released[discarded]"))


def test_behind_a_proxy_that_calls_the_decode_engine_first(start, keep):
    proxy, first, second = keep(Proxy()), start(), start()
    for number, (prompt, decode) in enumerate([(first, second), (second, first), (first, first)]):
        client = Client(proxy, decode, range(1000 * number, 1000 * number + 200))
        client.relay(prompt)
        assert client.finish(prompt) == {ANSWERED}
    assert [each.count("loaded_tokens") for each in (first, second)] == [199, 199]


def run_together(engines, condition):
    def step_others():
        for each in engines[1:]:
            each.step()
        return condition()

    engines[0].run_until(step_others)


@pytest.mark.parametrize("cache", [None, "state"])
def test_caches_that_are_full_of_offers_for_each_other_do_not_stand_still(start, cache):
    engines = [start(cache, num_blocks=16) for _ in range(2)]
    prompts = [range(1000, 1300), range(2000, 2300)]
    tickets = [each.ticket(tokens) for each, tokens in zip(engines, prompts, strict=True)]
    asked = [engines[1 - at].add(request(prompts[at], tickets[at])) for at in range(2)]
    run_together(engines, lambda: not any(each.scheduler.has_requests() for each in engines))
    assert [each.status for each in asked] == [ANSWERED] * 2
    assert sum(each.count("unusable_tickets") for each in engines) in (1, 2)
    for each in engines:
        each.drain()


def test_caches_that_are_full_of_requests_that_await_each_other_do_not_stand_still(start, keep):
    proxy, engines = keep(Proxy()), [start(num_blocks=12) for _ in range(2)]
    clients = [Client(proxy, engines[at], range(1000 * at, 1000 * at + 300)) for at in range(2)]
    for at, client in enumerate(clients):
        client.relay(engines[1 - at])
    run_together(engines, lambda: not any(each.scheduler.has_requests() for each in engines))
    assert [each.decoding[0].status for each in clients] == [ANSWERED] * 2
    assert sum(each.count("unusable_tickets") for each in engines) in (1, 2)
    for each in engines:
        each.drain()


@pytest.mark.parametrize("samples", [1, 2])
def test_an_engine_that_is_only_idle_or_paused_goes_on_waiting(start, keep, monkeypatch, samples):
    monkeypatch.setattr(standstill, "_PATIENCE", 0)
    proxy, prompt, decode = keep(Proxy()), start(), start()
    client = Client(proxy, decode, range(200), samples=samples)
    for _ in range(5):
        decode.step()
    decode.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    asked = decode.add(request(TOKENS, prompt.ticket(TOKENS)))
    for _ in range(5):
        decode.step()
    decode.scheduler.set_pause_state(PauseState.UNPAUSED)
    client.relay(prompt)
    assert client.finish(prompt) == {asked.status} == {ANSWERED}
    assert (decode.computed, decode.count("unusable_tickets")) == (samples + 1, 0)


def test_a_full_prompt_engine_still_reuses_a_last_turn(start, monkeypatch):
    monkeypatch.setattr(standstill, "_PATIENCE", 0)
    decode = start(bidirectional_kv_xfer=True)
    last_turn, _ = turn(start(), decode, QUESTION)
    prompt, other = start(num_blocks=12), range(5000, 5300)
    unread = prompt.ticket(other)
    asked = prompt.add(request(HISTORY + NEXT, last_turn, max_tokens=1))
    steps = itertools.count()
    prompt.run_until(lambda: next(steps) == 50)
    assert asked.status == RequestStatus.WAITING
    decode.add(request(other, unread))
    run_together([prompt, decode], asked.is_finished)
    assert outcomes(prompt) == {"loaded": 1}


def test_the_failure_policy_still_holds_for_a_decode(start):
    prompt, decode = start(), start()
    with inject(Fault("pull", pdkv.Status.FAILED)):
        asked = decode.add(request(TOKENS, prompt.ticket(TOKENS)))
        decode.drain()
    assert asked.status == RequestStatus.FINISHED_ERROR


def test_a_prefill_with_no_ticket_is_not_taken_for_one_by_the_next_engine(start):
    """vLLM's proxy for chats replaces a request's parameters only if the answer has some."""
    prompt, decode = start("state"), start("state")
    aborted_offer = {"do_remote_decode": True}
    parameters = prompt.ticket(TOKENS, sampling={"prompt_logprobs": 0}) or aborted_offer
    asked = request(TOKENS, parameters)
    serve(prompt, decode, asked)
    assert (asked.num_prompt_tokens, asked.num_output_tokens) == (len(TOKENS), 3)


def test_an_engine_that_must_not_prefill_is_refused(start):
    with pytest.raises(pdkv.InvalidArgumentError, match="'kv_both' on an engine that must not"):
        start(local_prefill=False)
