"""The last release meets offers that grow, names, and caches of groups."""

import threading

import pytest

import pdkv
from tests.agents.test_groups import FULL, HYBRID
from tests.cache.hybrids import Engine
from tests.engines import byte_views, eventually, make_cache
from tests.released.agents import Decode, Prompt
from tests.sides import BLOCKS, INTO, TOKENS

each_path = pytest.mark.parametrize("path", ["direct", "staged"])


def once_claimed(prompt, action):
    def wait():
        eventually(lambda: prompt.claimed("req"))
        action()

    thread = threading.Thread(target=wait)
    thread.start()
    return thread


@each_path
def test_an_old_reader_waits_until_the_offer_is_whole(old, new, path):
    prompt, decode = new(Prompt), old(Decode, path=path)
    prompt.prefill("req", BLOCKS, TOKENS - 1)
    ticket = prompt.ticket("req", BLOCKS, TOKENS, written=TOKENS - 1)

    def finish():
        assert not prompt.released(0.2)
        prompt.prefill("req", BLOCKS, TOKENS)
        prompt.extend("req", BLOCKS, written=TOKENS)

    writer = once_claimed(prompt, finish)
    assert decode.load(ticket, "req", INTO) == ("SUCCESS", TOKENS)
    writer.join()


@each_path
def test_an_old_reader_keeps_nothing_that_was_read_after_a_preemption(old, new, path):
    prompt, decode = new(Prompt), old(Decode, path=path, policy={"wave_blocks": 1})
    prompt.prefill("req", BLOCKS, TOKENS)
    ticket = prompt.ticket("req", BLOCKS, TOKENS, name="room", written=0)

    def preempt():
        prompt.extend("req", BLOCKS, written=TOKENS)
        prompt.revoke("req", now=True)
        for _, _, view in byte_views(prompt.cache):
            view[BLOCKS] = 0xEE

    writer = once_claimed(prompt, preempt)
    status, loaded = decode.load(ticket, "req", INTO)  # which checks every byte
    writer.join()
    assert (status == "SUCCESS") == (loaded == TOKENS)


def test_an_old_prompt_side_is_not_asked_for_a_name(old, new):
    prompt, decode = old(Prompt), new(Decode)
    address = prompt.ticket("req", BLOCKS, TOKENS)["address"]
    name = pdkv.OfferName(address, "room", TOKENS)
    assert decode.load(name, "req", INTO) == ("FEATURE_NOT_ENABLED", 0)


def test_an_old_reader_recomputes_what_it_would_misread(keep, old):
    """Its own layers pair up, since the layout's old fields describe the first group."""
    layers = dict(enumerate(make_cache().tensors))
    groups = [pdkv.CacheGroup({name: layers[name]}, block_size=4) for name in layers]
    prompt = keep(pdkv.PromptAgent(pdkv.KVCache.of_groups(groups)))
    ticket = prompt.offer("req", [BLOCKS, INTO], TOKENS).to_dict()
    assert old(Decode).load(ticket, "req", INTO) == ("FEATURE_NOT_ENABLED", 0)
    assert [each.reason for each in prompt.released(20)] == ["discarded"]


@pytest.mark.parametrize("kinds", [HYBRID, [FULL]])
def test_a_cache_of_groups_is_refused_cleanly_either_way(keep, old, kinds):
    engine = Engine(kinds)
    tables = engine.tables(TOKENS)
    ticket = engine.prompt_agent(keep).offer("req", tables, TOKENS).to_dict()
    assert old(Decode).load(ticket, "req", INTO) == ("CACHE_INCOMPATIBLE", 0)
    decode = keep(pdkv.DecodeAgent(Engine(kinds).devices[0].cache))
    result = decode.pull(old(Prompt).ticket("req", BLOCKS, TOKENS), into=tables).result()
    assert result.status is pdkv.Status.CACHE_INCOMPATIBLE and "upgrade it" in result.message
