"""Offers for any number of readers, which end a while after the last has left."""

import pytest

import pdkv
from tests.sides import ELSEWHERE, Decode, Prompt, shard

BRIEFLY = {"readers": None, "linger": 0.01}


def test_it_admits_one_reader_after_another(keep, prompt, decode):
    ticket = prompt.put(readers=None, linger="1h")
    assert all(reader.load(ticket).ok for reader in (decode, keep(Decode()), decode))
    assert prompt.released() == []
    prompt.revoke("req")
    assert prompt.ends() == {"req": "revoked"}


def test_it_ends_after_its_last_reader_and_waits_for_one_that_holds_it(keep, decode):
    prompt, late = keep(Prompt(lease="5m")), keep(Decode())
    ticket = prompt.put(**BRIEFLY)
    late.hold(ticket)
    assert late.load(prompt.put("first", ELSEWHERE), "first").ok  # so the hold has arrived
    assert decode.load(ticket).ok
    assert decode.load(prompt.put("witness", ELSEWHERE, **BRIEFLY), "witness").ok
    assert prompt.ends(2) == {"first": "pulled", "witness": "pulled"}
    assert late.load(ticket).ok
    assert prompt.ends() == {"req": "pulled"}


def test_it_waits_for_every_rank_of_a_reader(keep, decode):
    prompt, ranks = keep(Prompt(lease="5m")), [keep(Decode(shard(n, 2))) for n in range(2)]
    ticket = prompt.put(**BRIEFLY)
    assert ranks[0].load(ticket, request_id="r").ok
    assert decode.load(prompt.put("witness", ELSEWHERE, **BRIEFLY), "witness").ok
    assert prompt.ends() == {"witness": "pulled"}
    assert ranks[1].load(ticket, request_id="r").ok
    assert prompt.ends() == {"req": "pulled"}


def test_one_that_nobody_comes_for_ends_quietly(keep, caplog):
    prompt = keep(Prompt(lease=0.05))
    prompt.put(**BRIEFLY)
    assert prompt.ends() == {"req": "discarded"} and "expired" not in caplog.text


def test_it_takes_no_count_of_readers(prompt):
    with pytest.raises(pdkv.InvalidArgumentError, match="readers=None"):
        prompt.put(linger=1)
