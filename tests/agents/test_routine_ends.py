"""A request that is given up is no failure, on either side: not in the stats, nor in the log."""

import logging

import pytest

import pdkv
from pdkv import Status
from tests.engines import eventually
from tests.remote import Remote
from tests.sides import INTO, TOKENS, WAVE, Decode, Prompt

CANCELLED = Status.REQUEST_ALREADY_COMPLETED
PROMPT = list(range(TOKENS))


@pytest.fixture
def prompt(keep):
    return keep(Prompt(slow_pull=600))


@pytest.fixture
def decode(keep):
    return keep(Decode(slow_pull=600))


@pytest.fixture
def warnings(caplog, prompt, decode):
    """Closes both agents, so that all their lines are written, and gives the warnings."""

    def close_and_read():
        decode.close()
        prompt.close()
        return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]

    return close_and_read


def assert_routine(result, prompt, decode):
    assert result.cancelled and not result.ok and result.attempts == ()
    here, there = decode.stats(), prompt.stats()
    assert here["pulls"] == {CANCELLED.name: 1}
    assert (here["recomputed_tokens"], here["decisions"], here["refused_tickets"]) == (0, {}, {})
    assert "expired" not in there["released"] and there["refused_tickets"] == {}


def waiting_for_a_prefill(prompt, decode, *, by_name):
    ticket = prompt.offer("req", [], TOKENS, written=0, name="room", tokens=PROMPT)
    wanted = pdkv.OfferName(prompt.address, "room", TOKENS) if by_name else ticket
    pull = decode.pull(wanted, into=INTO, tokens=PROMPT)
    eventually(lambda: prompt.claimed("req"))
    return pull


@pytest.mark.parametrize("side", ["pulling", "offering"])
def test_a_request_is_given_up_in_a_read(prompt, decode, warnings, side):
    decode.stall(prompt.put(), reused=side == "offering")
    decode.stalled.cancel() if side == "pulling" else prompt.cancel("req")
    decode.stats()  # the agent has heard of the cancel
    result = decode.resume()
    assert result.status is CANCELLED and WAVE <= result.loaded_tokens < TOKENS
    assert result.recompute == range(result.loaded_tokens, TOKENS)
    assert result.mendable == (side == "offering")
    assert prompt.ends() == {"req": "pulled" if side == "pulling" else "discarded"}
    assert_routine(result, prompt, decode)
    assert warnings() == []


@pytest.mark.parametrize("side", ["pulling", "offering"])
@pytest.mark.parametrize("stage", ["prefill", "preempted"])
def test_a_request_is_given_up_before_its_kv_is_there(prompt, decode, warnings, side, stage):
    pull = waiting_for_a_prefill(prompt, decode, by_name=True)
    if stage == "preempted":
        prompt.revoke("req", now=True)
    pull.cancel() if side == "pulling" else prompt.cancel("req")
    result = pull.result()
    assert prompt.ends() == {"req": "revoked" if stage == "preempted" else "discarded"}
    assert_routine(result, prompt, decode)
    assert warnings() == []


@pytest.mark.parametrize("how", ["sleep", "close"])
def test_an_agent_that_is_stopped_cancels_its_pulls(prompt, decode, warnings, how):
    pull = waiting_for_a_prefill(prompt, decode, by_name=False)
    getattr(decode, how)()
    assert_routine(pull.result(), prompt, decode)
    assert warnings() == []


def test_a_client_that_tires_of_a_silent_peer_hides_no_failure(keep):
    silent, decode = keep(Remote(Prompt)), keep(Decode(policy={"call_timeout": 0.3}))
    ticket = silent.put()
    silent.freeze()
    pull = decode.pull(ticket, into=INTO, timeout=600)
    eventually(lambda: decode.stats()["decisions"])
    pull.cancel()
    assert not pull.result().cancelled
    stats = decode.stats()
    assert stats["pulls"] == {"LINK_FAILED": 1}
    assert stats["peers"][ticket.address]["failed"] == 1


def test_a_preemption_is_not_even_a_cancel(prompt, decode, warnings):
    pull = waiting_for_a_prefill(prompt, decode, by_name=True)
    prompt.revoke("req", now=True)
    assert prompt.ends() == {"req": "revoked"}
    prompt.put(name="room", tokens=PROMPT)
    assert pull.result().ok and not pull.result().cancelled
    assert (decode.stats()["pulls"], decode.stats()["decisions"]) == ({"SUCCESS": 1}, {})
    assert warnings() == []


def test_an_offer_that_is_aborted_fails_its_pull(prompt, decode, warnings):
    pull = waiting_for_a_prefill(prompt, decode, by_name=True)
    prompt.abort("req")
    assert not pull.result().cancelled
    stats = decode.stats()
    assert (stats["pulls"], stats["recomputed_tokens"]) == ({"KV_CACHE_NOT_EXIST": 1}, TOKENS)
    assert len(warnings()) == 1


def test_a_ticket_that_was_spent_is_no_cancel(prompt, decode, warnings):
    ticket = prompt.put()
    assert decode.load(ticket).ok
    result = decode.load(ticket)
    assert result.status is CANCELLED and not result.cancelled
    stats = decode.stats()
    assert (stats["refused_tickets"], stats["recomputed_tokens"]) == ({"spent": 1}, TOKENS)
    assert len(warnings()) == 1


@pytest.mark.parametrize("by_name", [True, False])
def test_a_request_is_given_up_before_its_reader_comes(prompt, decode, warnings, by_name):
    ticket = prompt.put(name="room", tokens=PROMPT)
    prompt.cancel("req")
    wanted = pdkv.OfferName(prompt.address, "room", TOKENS) if by_name else ticket
    assert_routine(decode.pull(wanted, into=INTO, tokens=PROMPT).result(), prompt, decode)
    assert warnings() == []


def test_a_name_that_was_spent_is_no_cancel(prompt, decode):
    prompt.put(name="room", tokens=PROMPT, readers=2)
    name = pdkv.OfferName(prompt.address, "room", TOKENS)
    assert decode.load(name, tokens=PROMPT, request_id="reader").ok
    assert not decode.load(name, tokens=PROMPT, request_id="reader").cancelled
    assert decode.stats()["refused_tickets"] == {"spent": 1}
