"""A fleet upgrades one node at a time, so the last release and this one pull from each other."""

import random

import pytest

from tests.released.agents import Decode, Desk, Prompt, Rank
from tests.sides import BLOCKS, INTO, TOKENS

LOADED = "SUCCESS", TOKENS
each_path = pytest.mark.parametrize("path", ["direct", "staged"])


def test_the_old_agents_are_the_release_s_own(old, installed):
    assert old(Prompt).source() == str(installed / "pdkv" / "__init__.py")


@each_path
@pytest.mark.parametrize("secret", [None, "open sesame"])
def test_one_device_pulls_from_another(sides, path, secret):
    prompt = sides[0](Prompt, secret=secret)
    decode = sides[1](Decode, secret=secret, path=path, policy={"wave_blocks": 3})
    terms = {"tokens": list(range(TOKENS)), "context": b"salt"}
    for request in "ab":
        prompt.prefill(request, BLOCKS, TOKENS)
        ticket = prompt.ticket(request, BLOCKS, TOKENS, **terms)
        assert decode.load(ticket, request, INTO, **terms) == LOADED
        assert prompt.ended() == {request: "pulled"}


@pytest.mark.parametrize("decode_size", [1, 2], ids=["staged", "direct"])
def test_ranks_pull_from_ranks(sides, decode_size):
    ranks = [sides[0](Rank, rank=n, world_size=2, secret="s") for n in range(2)]
    decodes = [
        sides[1](Decode, rank=n, world_size=decode_size, secret="s") for n in range(decode_size)
    ]
    desk = sides[0](Desk.for_ranks, [rank.address for rank in ranks], secret="s")
    for rank in ranks:
        rank.prefill("req", BLOCKS, TOKENS)
    ticket = desk.ticket("req", BLOCKS, TOKENS)
    assert [decode.load(ticket, "req", INTO) for decode in decodes] == [LOADED] * decode_size
    assert desk.ended() == {"req": "pulled"}


def test_a_ticket_is_held_and_discarded(sides):
    prompt, decode = sides[0](Prompt), sides[1](Decode)
    ticket = prompt.ticket("req", BLOCKS, TOKENS)
    decode.hold(ticket)
    decode.discard(ticket)
    assert prompt.ended() == {"req": "discarded"}


@pytest.mark.parametrize(
    ("there", "here"),
    [("8MiB", "4MiB"), ("4MiB", "8MiB"), ("3MB", "3MB"), ("5MB", "700KB"), ("100KB", "128MiB")],
)
def test_the_two_sides_may_have_any_staging(sides, there, here):
    shape = {"layers": 4, "num_blocks": 128, "block_size": 16, "kv_heads": 2, "head_dim": 128}
    prompt = sides[0](Prompt, shape, staging_bytes=there)
    decode = sides[1](Decode, shape, staging_bytes=here, path="staged")
    blocks, into = (random.Random(seed).sample(range(128), 100) for seed in (0, 1))
    prompt.prefill("req", blocks, 1595)
    assert decode.load(prompt.ticket("req", blocks, 1595), "req", into) == ("SUCCESS", 1595)


def test_an_identity_is_not_compared_with_a_side_that_has_none(old, new):
    pairs = (old(Prompt), new(Decode, weights="v2")), (new(Prompt, weights="v1"), old(Decode))
    for prompt, decode in pairs:
        prompt.prefill("req", BLOCKS, TOKENS)
        assert decode.load(prompt.ticket("req", BLOCKS, TOKENS), "req", INTO) == LOADED
        assert prompt.ended() == {"req": "pulled"}


def test_old_readers_share_an_offer_that_lingers(old, new):
    prompt, decode = new(Prompt, secret="s"), old(Decode, secret="s")
    prompt.prefill("req", BLOCKS, TOKENS)
    ticket = prompt.ticket("req", BLOCKS, TOKENS, readers=None, linger="1h")
    decode.hold(ticket)
    assert decode.load(ticket, "req", INTO) == LOADED
    assert decode.load(ticket, "req", INTO, reader="another") == LOADED
    assert prompt.released() == []


@each_path
def test_verify_warns_once_of_an_old_prompt_side_and_loads(old, new, path, caplog):
    prompt, decode = old(Prompt), new(Decode, verify="all", path=path)
    for request in "ab":
        prompt.prefill(request, BLOCKS, TOKENS)
        assert decode.load(prompt.ticket(request, BLOCKS, TOKENS), request, INTO) == LOADED
        assert prompt.ended() == {request: "pulled"}
    assert decode.stats()["verified_bytes"] == 0
    decode.close()
    assert caplog.text.count(f"{prompt.address} runs a release without verify") == 1


@each_path
def test_an_old_reader_loads_from_a_side_that_shares_the_verify_setting(old, new, path):
    prompt, decode = new(Prompt, verify="all"), old(Decode, path=path)
    prompt.prefill("req", BLOCKS, TOKENS)
    assert decode.load(prompt.ticket("req", BLOCKS, TOKENS), "req", INTO) == LOADED
    assert prompt.ended() == {"req": "pulled"}
