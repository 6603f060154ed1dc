"""Kept prefixes, which are shared prefixes with a `lifetime`."""

import math
import time

import pytest

import pdkv
from pdkv import InvalidArgumentError, Status
from tests.agents.test_both_ways import Both
from tests.engines import eventually, holds
from tests.sides import BLOCKS, ELSEWHERE, INTO, PATIENCE, TOKENS, Decode, Prompt, health

KEPT = {"readers": None, "lifetime": 600, "tokens": range(TOKENS)}
SLOW = {"call_timeout": PATIENCE, "pull_timeout": PATIENCE}


def match(agent, ticket):
    return agent.match_prefix(ticket, tokens=range(TOKENS), block_size=4)


@pytest.mark.parametrize("lease", [0.05, 600], ids=["longer than a lease", "shorter"])
def test_it_revokes_itself_after_its_lifetime_and_no_sooner(keep, decode, lease):
    prompt = keep(Prompt(lease=lease, policy={"call_timeout": 0.05, "heartbeat": 0.05}))
    started = time.monotonic()
    ticket = prompt.put(**KEPT | {"lifetime": 0.3})
    assert prompt.ends() == {"req": "revoked"} and time.monotonic() - started >= 0.3
    assert match(decode, ticket).result() is None
    assert decode.load(ticket).status is Status.PREFIX_NOT_EXIST


def test_it_has_any_number_of_readers_and_needs_no_hold(prompt, decode):
    ticket = prompt.put(**KEPT)
    decode.hold(ticket)
    decode.discard(ticket)
    assert all(decode.load(ticket).ok for _ in range(3))
    assert not prompt.released() and not decode.stats()["holds"]


def test_readers_do_not_prolong_it(prompt, decode):
    ticket = prompt.put(**KEPT | {"lifetime": 0.3})
    eventually(lambda: not decode.load(ticket).ok)
    assert prompt.ends() == {"req": "revoked"}


def test_a_reader_that_has_begun_outlasts_it_and_no_other_may_begin(keep):
    prompt, decode = keep(Prompt(lease=600)), keep(Decode(policy=SLOW))
    decode.link([prompt.address])
    ticket = prompt.put(**KEPT | {"lifetime": 1.5})
    decode.stall(ticket)
    eventually(lambda: "revoked" in match(decode, ticket).why)
    assert keep(Decode()).load(ticket).status is Status.PREFIX_NOT_EXIST
    assert not prompt.released()
    assert decode.resume().ok and prompt.ends() == {"req": "revoked"}


def test_an_abort_frees_its_blocks_under_a_reader_which_keeps_no_wrong_byte(prompt, decode):
    decode.stall(prompt.put(**KEPT), partial=True, tokens=range(32))
    prompt.abort("req")
    assert prompt.ends() == {"req": "revoked"}
    prompt.prefill("another", BLOCKS, TOKENS)
    result = decode.resume()
    assert result.status is Status.PREFIX_NOT_EXIST
    assert result.recompute in (range(8, 32), range(16, 32))

    stats = decode.stats()
    assert stats["prefix_matches"] == {"matched": 1, "lapsed": 1}
    assert (stats["pulls"], stats["refused_tickets"], stats["recomputed_tokens"]) == ({}, {}, 0)
    assert stats["loaded_tokens"] == result.loaded_tokens


@pytest.mark.parametrize("end", ["drain", "sleep", "close"])
def test_it_holds_up_no_end_of_its_agent(prompt, end):
    prompt.put(**KEPT)
    assert getattr(prompt, end)() is not False
    assert prompt.ends() == {"req": "revoked"}


def test_it_may_be_offered_before_it_is_written(prompt, decode):
    ticket = prompt.offer("req", [], TOKENS, written=0, **KEPT)
    pull = decode.pull(match(decode, ticket).result(), into=INTO)
    prompt.prefill("req", BLOCKS, TOKENS)
    prompt.extend("req", BLOCKS, written=TOKENS)
    assert decode.sound(pull).ok


def test_one_that_is_never_written_ends_too(prompt):
    prompt.offer("req", [], TOKENS, written=0, **KEPT | {"lifetime": 0.05})
    assert prompt.ends() == {"req": "revoked"}


def test_it_is_repeated_only_with_the_same_lifetime(prompt):
    ticket = prompt.put(**KEPT)
    assert prompt.put(**KEPT) == ticket
    for lifetime in (None, 1200):
        with pytest.raises(InvalidArgumentError, match="exists and cannot be reused"):
            prompt.put(**KEPT | {"lifetime": lifetime})


def test_it_is_counted_apart_from_the_offers(prompt, decode):
    decode.stall(prompt.put(**KEPT))
    prompt.put("for a reader", ELSEWHERE[:2], 5)
    kept, offers = ["kept", "kept_open", "kept_tokens"], ["offers", "offers_open", "offered_tokens"]
    stats = prompt.stats()
    assert [stats[key] for key in kept + offers] == [1, 1, TOKENS, 1, 1, 5]
    assert stats["offers_shared"] == stats["claims_open"] == 0
    assert decode.resume().ok
    prompt.abort("req")
    prompt.ends()
    stats = prompt.stats()
    assert [stats[key] for key in kept] == [1, 0, 0] and not stats["released"]


@pytest.mark.parametrize("needed", [False, True], ids=["kept prefixes", "requests' KV"])
def test_an_engine_misses_its_only_peer_only_if_it_needs_that_one_s_kv(keep, needed):
    engine, peer = keep(Both()), keep(Prompt())
    assert engine.pull(peer.put(**{} if needed else KEPT), into=INTO).result().ok
    assert holds(engine.cache, "req", INTO, range(TOKENS))
    peer.close()
    eventually(lambda: engine.stats()["peers"][peer.address]["failure"])
    assert health(engine) == ("no_peer_reachable" if needed else "")


@pytest.mark.parametrize("lifetime", [0, -1, math.nan, "soon", True])
def test_a_bad_lifetime_is_named(prompt, lifetime):
    with pytest.raises(InvalidArgumentError, match="lifetime"):
        prompt.put(**KEPT | {"lifetime": lifetime})


@pytest.mark.parametrize("terms", [{"readers": 1}, {"linger": 1}])
def test_only_a_shared_prefix_has_one(prompt, terms):
    with pytest.raises(InvalidArgumentError, match="lifetime= is for a shared prefix"):
        prompt.put(**KEPT | terms)


def test_its_ticket_says_so_and_survives_json(prompt):
    ticket = pdkv.Ticket.from_dict(prompt.put(**KEPT).to_dict())
    assert (ticket.shared, ticket.lifetime) == (True, 600)
