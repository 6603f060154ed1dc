"""Tickets among several engines, and in engines that are paused or overloaded."""

import pytest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from pdkv.integrations.vllm import offers
from pdkv.settings import limits
from tests.integrations.vllm.modelless import TOKENS, request, serve

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(autouse=True)
def short_linger(monkeypatch):
    monkeypatch.setattr(offers, "_LINGER", 0.01)


def samples_ticket(prompt, count=2):
    """The prompt engine makes an offer for each sample, and answers with one ticket."""
    return [prompt.ticket(TOKENS, request_id=f"{index}_cmpl-a") for index in range(count)][-1]


def arrive(prompt, decode, *requests):
    """Add them, and wait until the prompt side has heard all that the scheduler has sent it."""
    decode.add(*requests)
    before = prompt.count("offers_released[discarded]")
    decode.abort(decode.add(request([1, 2], prompt.ticket([1, 2]))))
    prompt.run_until(lambda: prompt.count("offers_released[discarded]") > before)


def test_samples_load_in_different_engines_and_the_spare_offers_end(engine, prompt, caplog):
    pool = [engine("consumer", on_failure="fail", tp=tp) for tp in (1, 3, 1)]
    ticket = samples_ticket(prompt, 3)
    for index, decode in enumerate(pool):
        arrive(prompt, decode, request(TOKENS, ticket, request_id=f"{index}_cmpl-b"))
    for decode in pool:
        decode.drain()
        assert (decode.computed, decode.count("loaded_tokens")) == (1, 199)
    prompt.drain()
    assert [prompt.count(f"offers_released[{why}]") for why in ("pulled", "revoked")] == [1, 2]
    assert "expired" not in caplog.text


def test_a_sample_with_a_full_hit_leaves_the_offer_to_the_other(engine, prompt, decode):
    tokens, other = TOKENS[:65], engine("consumer", on_failure="fail")
    serve(prompt, decode, request(tokens))
    ticket = prompt.ticket(tokens, request_id="0_cmpl-a")
    arrive(prompt, other, request(tokens, ticket))
    decode.add(request(tokens, ticket))
    decode.drain()
    arrive(prompt, decode, request([5]))
    serve(prompt, other)
    assert other.computed == 1


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_samples_in_one_engine_compute_only_their_last_token(engine, prompt, prefix_caching):
    decode = engine("consumer", on_failure="fail", prefix_caching=prefix_caching)
    ticket = samples_ticket(prompt)
    samples = [request(TOKENS, ticket) for _ in range(2)]
    arrive(prompt, decode, *samples)
    serve(prompt, decode)
    assert decode.computed == 2


def test_offers_for_samples_that_nobody_pulls_end_quietly(engine, caplog):
    prompt = engine("producer", lease="0.2s")
    samples_ticket(prompt)
    prompt.drain()
    assert prompt.count("offers_released[discarded]") == 2 and "expired" not in caplog.text


def test_any_other_offer_has_one_reader(engine, prompt, decode):
    ticket, second = prompt.ticket(TOKENS, request_id="cmpl-0_a"), engine("consumer")
    serve(prompt, decode, request(TOKENS, ticket))
    serve(prompt, second, request(TOKENS, ticket))
    assert (decode.computed, second.computed) == (1, 200)


@pytest.mark.parametrize("tokens", [[9, *TOKENS[1:]], TOKENS[:199], TOKENS[:50]])
def test_a_request_for_other_tokens_leaves_the_offer_alone(engine, prompt, decode, tokens):
    ticket, other = prompt.ticket(TOKENS), engine("consumer", on_failure="fail")
    other.add(request(tokens, ticket))
    other.drain()
    assert (other.computed, other.count("unusable_tickets")) == (len(tokens), 1)
    arrive(prompt, other, request([5]))
    serve(prompt, decode, request(TOKENS, ticket))
    assert decode.computed == 1


def test_a_prompt_whose_logprobs_are_wanted_is_not_offered(prompt):
    assert prompt.ticket(TOKENS, sampling={"skip_reading_prefix_cache": True}) is None


def test_a_paused_engine_holds_the_offers_of_what_arrives(engine, decode):
    prompt = engine("producer", lease="3s")
    serve(prompt, decode, request(TOKENS[::-1], prompt.ticket(TOKENS[::-1])))
    decode.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    decode.add(request(TOKENS, prompt.ticket(TOKENS)))
    prompt.ticket(range(5000, 5100))  # younger, and nobody holds it
    prompt.run_until(lambda: prompt.count("offers_released[expired]"))
    decode.scheduler.set_pause_state(PauseState.UNPAUSED)
    serve(prompt, decode)
    assert decode.computed == 2


@pytest.mark.parametrize("on_failure", ["recompute", "fail"])
def test_a_pull_that_is_refused_as_busy_is_a_failed_pull(engine, prompt, monkeypatch, on_failure):
    monkeypatch.setattr(limits, "PULLS", 0)
    decode = engine("consumer", on_failure=on_failure)
    refused = decode.add(request(TOKENS, prompt.ticket(TOKENS)))
    serve(prompt, decode)
    decode.step()  # 0.23 collects a load's counts in the step after it
    assert decode.count("pulls[LINK_BUSY]") == 1
    assert (refused.status == RequestStatus.FINISHED_ERROR) == (on_failure == "fail")
    assert decode.computed == (0 if on_failure == "fail" else 200)
