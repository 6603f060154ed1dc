"""Past a limit a call is refused at once, with little memory taken, and nothing else suffers."""

import collections
import itertools
import logging
import re
import threading
import tracemalloc

import numpy as np
import pytest

import pdkv
from pdkv import OfferName, Status
from pdkv.settings import limits
from pdkv.wire import messages
from tests import ROOT
from tests.agents.test_bad_input import refuses
from tests.engines import Event, eventually, make_cache
from tests.sides import BLOCKS, ELSEWHERE, INTO, PATIENCE, TOKENS, Decode, Prompt

VAST = {
    "range": lambda: range(10**10),
    "range without a length": lambda: range(10**30),
    "array": lambda: np.broadcast_to(np.int64(0), 10**10),
    "table": lambda: np.broadcast_to(np.int64(0), (4, 10**10)),
    "counter": itertools.count,
    "generator": lambda: (0 for _ in itertools.count()),
}


@pytest.fixture
def frugal():
    tracemalloc.start()
    yield
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 32 << 20


@pytest.mark.parametrize("vast", VAST.values(), ids=VAST)
def test_vast_blocks_or_tokens_are_refused_by_every_call(prompt, decode, frugal, monkeypatch, vast):
    monkeypatch.setattr(limits, "ITERATOR_ITEMS", 1000)
    ticket = prompt.put(written=TOKENS)
    name = OfferName(prompt.address, "room", TOKENS)
    refuses(prompt, lambda: prompt.offer("other", vast(), TOKENS), "blocks")
    refuses(prompt, lambda: prompt.extend("req", vast(), written=TOKENS), "blocks")
    refuses(decode, lambda: decode.pull(ticket, into=vast()), "into")
    refuses(decode, lambda: pdkv.BlockPool(32).free(vast()), "blocks")
    refuses(prompt, lambda: prompt.offer("other", BLOCKS, TOKENS, tokens=vast()), "tokens")
    refuses(decode, lambda: decode.pull(ticket, into=INTO, tokens=vast()), "tokens")
    refuses(decode, lambda: decode.check(ticket, tokens=vast()), "tokens")
    refuses(decode, lambda: decode.discard(name, tokens=vast()), "tokens")
    assert decode.load(ticket).ok


def test_sequences_of_many_chunks_are_read_whole_in_every_form(prompt, decode):
    tokens = list(range(200_000))
    ticket = prompt.offer("req", [], len(tokens), written=0, tokens=tokens)
    for form in np.array, tuple, iter:
        assert decode.check(ticket, tokens=form(tokens))
        assert not decode.check(ticket, tokens=form([*tokens[:-1], 0]))


def test_other_arguments_past_their_limits(prompt, decode, frugal):
    endless = itertools.repeat(prompt.address)
    for call in decode.link, decode.unlink, pdkv.PromptAgent.for_ranks:
        refuses(decode, lambda call=call: call(endless), "addresses", str(limits.PEERS))
    refuses(decode, lambda: pdkv.BlockPool(10**12), "num_blocks", str(limits.CACHE_BLOCKS))
    vast = memoryview(np.broadcast_to(np.uint8(0), 10**11))
    refuses(prompt, lambda: prompt.offer("req", BLOCKS, TOKENS, attachment=vast), "attachment")
    refuses(prompt, lambda: prompt.offer("req", BLOCKS, TOKENS, context=vast), "context")
    refuses(decode, lambda: pdkv.Settings.load(staging_bytes=10**30), "staging_bytes")
    refuses(prompt, lambda: prompt.offer("req", BLOCKS, 10**5000), "num_tokens")
    refuses(prompt, lambda: prompt.offer("req", BLOCKS, TOKENS, written=10**5000), "written")


def test_an_offer_that_would_grow_past_a_limit_is_refused_at_its_start(keep, prompt):
    assert prompt.offer("longest", [], limits.TOKENS, written=0)
    refuses(prompt, lambda: prompt.offer("req", [], limits.TOKENS + 1, written=0), "limit")
    fine = keep(Prompt({"block_size": 1}))
    assert fine.offer("longest", [], limits.BLOCKS, written=0)
    words = str(limits.BLOCKS + 1), "larger blocks"
    error = refuses(fine, lambda: fine.offer("req", [], limits.BLOCKS + 1, written=0), *words)
    assert error.status is Status.SEQ_LEN_OVER_LIMIT


def test_a_vast_ticket_or_skip_costs_a_pool_nothing(prompt, decode, frugal):
    pool, everything = pdkv.BlockPool(32), 2**31 - 1
    ticket = prompt.put(readers=None).to_dict()
    for vast in ticket | {"num_tokens": everything}, OfferName(prompt.address, "room", everything):
        result = decode.pull(vast, into=pool, skip_tokens=everything, tokens=[1]).result()
        assert result.status is Status.PARAM_INVALID and str(limits.TOKENS) in result.message
    longest = ticket | {"num_tokens": limits.TOKENS}
    refuses(decode, lambda: decode.pull(longest, into=pool, skip_tokens=everything), "skip_tokens")
    assert decode.pull(longest, into=pool).result().recompute == range(limits.TOKENS)
    assert decode.pull(ticket, into=pool, skip_tokens=everything).result().ok
    assert pool.available == 32 and decode.load(ticket).ok


def test_an_offer_whose_ids_exceed_the_size_of_a_request_is_pulled(keep):
    count = 3_500_000
    theirs = np.random.default_rng(0).integers(-128, 128, (count, 1, 1, 1), np.int8)
    ours = np.zeros_like(theirs)
    patient = {"policy": {"call_timeout": PATIENCE, "pull_timeout": 100}}
    prompt = keep(pdkv.PromptAgent(pdkv.KVCache([[theirs]], block_size=1), **patient))
    decode = keep(pdkv.DecodeAgent(pdkv.KVCache([[ours]], block_size=1), **patient))
    blocks = list(range(count))
    assert len(messages.encode([(1, blocks)])) > limits.REQUEST_BYTES
    ticket = prompt.offer("req", blocks, count)
    result = decode.pull(ticket, into=blocks, skip_tokens=count - 1000).result()
    assert result.ok and not result.attempts and np.array_equal(theirs[-1000:], ours[-1000:])


def pulled_beside_a_neighbour(prompt, decode, ticket, **terms):
    """The neighbour's claim waits on the same connection, and must notice nothing."""
    written = Event()
    beside = prompt.put("neighbour", ELSEWHERE, written=TOKENS, ready=written)
    neighbour = decode.pull(beside, into=ELSEWHERE, timeout=PATIENCE)
    eventually(lambda: prompt.claimed("neighbour"))
    result = decode.pull(ticket, into=INTO, **terms).result()
    written.set()
    assert neighbour.result().ok and not neighbour.result().attempts
    return result


@pytest.mark.parametrize("secret", [None, "open sesame"])
@pytest.mark.parametrize("limit", ["REQUEST_BYTES", "REPLY_BYTES"])
def test_a_message_that_is_too_large_fails_only_its_own_pull(keep, monkeypatch, limit, secret):
    monkeypatch.setattr(limits, limit, 4096)
    prompt, decode = keep(Prompt(secret=secret)), keep(Decode(secret=secret))
    identity = {f"part{number}": "x" * 200 for number in range(30)}  # it travels in the Claim
    ticket = prompt.put(attachment=bytes(5000))
    result = pulled_beside_a_neighbour(prompt, decode, ticket, identity=identity)
    assert result.status is Status.PARAM_INVALID
    assert re.search(r"message Claim(ed)? has \d+ bytes, and the limit is", result.message)


def test_a_message_that_cannot_be_encoded_kills_no_agent(keep, decode):
    prompt = keep(Prompt(cache=make_cache(model="\ud800")))
    assert "Welcome cannot be encoded" in decode.load(prompt.put()).message
    prompt.check_health()


def test_offers_are_refused_while_too_many_ended_ones_are_uncollected(prompt, monkeypatch):
    monkeypatch.setattr(limits, "UNCOLLECTED", 2)
    for request in "ab":
        prompt.put(request)
        prompt.abort(request)
    with pytest.raises(pdkv.AgentUnhealthyError, match=r"call released\(\)"):
        prompt.put()
    assert prompt.ends(2).keys() == {"a", "b"} and prompt.put()


def test_pulls_are_refused_while_too_many_callbacks_wait(prompt, decode, monkeypatch):
    monkeypatch.setattr(limits, "UNCOLLECTED", 2)
    ticket, gate, returns, called = prompt.put(readers=None), Event(), threading.Event(), []
    pull = decode.pull(ticket, into=INTO, after=gate)
    for _ in range(3):
        pull.add_done_callback(lambda _: called.append(returns.wait(PATIENCE)))
    gate.set()
    eventually(lambda: decode._callbacks.waiting >= 2 and pull.done() and decode.stats())
    with pytest.raises(pdkv.AgentUnhealthyError, match="callbacks"):
        decode.pull(ticket, into=INTO)
    returns.set()
    eventually(lambda: called == [True] * 3)
    assert decode.load(ticket).ok


def test_a_reclaim_that_never_returns_takes_only_so_many_threads(prompt, decode, monkeypatch):
    monkeypatch.setattr(limits, "RECLAIMS", 1)
    returns, calls = threading.Event(), []
    pool = pdkv.BlockPool(8, reclaim=lambda short: (calls.append(short), returns.wait(PATIENCE)))
    taken, ticket = pool.allocate(8), prompt.put(readers=None)
    first = decode.pull(ticket, into=pool, timeout=PATIENCE)
    eventually(lambda: calls)
    first.cancel()
    first.result()
    assert decode.pull(ticket, into=pool, timeout=0.5).result().status is Status.NO_FREE_BLOCK
    pool.free(taken)
    assert decode.pull(ticket, into=pool).result().ok and calls == [8]
    returns.set()


class StuckHandler(logging.Handler):
    def __init__(self):
        super().__init__()
        self.entered = threading.Event()
        self.freed = threading.Event()
        self.lines = []

    def emit(self, record):
        self.entered.set()
        self.freed.wait(PATIENCE)
        self.lines.append(record.getMessage())


def test_a_stuck_log_drops_lines_says_how_many_and_keeps_errors(keep, monkeypatch, request):
    monkeypatch.setattr(limits, "LOG_LINES", 5)
    handler, logger = StuckHandler(), logging.getLogger("pdkv")
    logger.addHandler(handler)
    request.addfinalizer(lambda: logger.removeHandler(handler))
    prompt, decode = keep(Prompt(slow_pull="off")), keep(Decode(slow_pull=0))
    ticket = prompt.put(readers=None)
    for _ in range(20):
        assert decode.load(ticket).ok and handler.entered.wait(PATIENCE)
    decode._loop.ask(lambda: decode._node.runtime.note("error", "the root cause"))
    decode.stats()  # a later turn, so the line has been queued
    handler.freed.set()
    eventually(lambda: "the root cause" in handler.lines)
    assert sum("slow pull" in line for line in handler.lines) == 5
    assert "15 log lines were dropped, since a handler was too slow" in handler.lines


def test_the_manual_states_the_limits():
    table = (ROOT / "docs" / "api.md").read_text().partition("## Limits")[2]
    counts = "TOKENS BLOCKS ITERATOR_ITEMS SKIPPED_BLOCKS NAME_CHARACTERS CACHE_BLOCKS OFFERS"
    counts += " PULLS HOLDS UNCOLLECTED PEERS AWAITED_NAMES LOOKUPS RECLAIMS LOG_LINES"
    wanted = [f"| {getattr(limits, name):,}" for name in counts.split()]
    for nbytes in limits.ATTACHMENT_BYTES, limits.REQUEST_BYTES, limits.REPLY_BYTES:
        wanted.append(f" {nbytes >> 20} MiB")
    assert [text for text in wanted if text not in table] == []


def test_a_wave_from_far_smaller_blocks_fits_a_request(keep, monkeypatch):
    monkeypatch.setattr(limits, "REQUEST_BYTES", 4096)
    monkeypatch.setattr(limits, "BLOCKS_PER_CALL", 256)
    prompt = keep(Prompt({"num_blocks": 2048, "block_size": 1}))
    decode = keep(Decode({"block_size": 64}, policy={"wave_blocks": None}, verify="all"))
    result = decode.load(prompt.put("req", list(range(2048)), 2048), into=list(range(32)))
    assert result.ok and not result.attempts


def test_a_rank_asks_its_scheduler_about_many_blocks_in_several_requests(keep, monkeypatch):
    monkeypatch.setattr(limits, "REQUEST_BYTES", 4096)
    shape, blocks = {"num_blocks": 4000, "block_size": 1}, list(range(3000))
    prompt, rank = keep(Prompt(shape)), keep(pdkv.Agent(make_cache(**shape), path="direct"))
    scheduler = keep(pdkv.Agent.for_ranks([rank.address]))
    scheduler.offer("mine", [3999], 1)
    ticket = prompt.put("req", blocks, len(blocks))
    with pytest.raises(pdkv.InvalidArgumentError, match="block 3999, which is on offer"):
        rank.pull(ticket, into=[*blocks[:-1], 3999]).result()
    assert rank.pull(ticket, into=blocks).result().ok


@pytest.mark.parametrize("name", ["layers", "num_blocks", "block_size", "kv_heads", "head_dim"])
@pytest.mark.parametrize("size", [10**14, 2**63])
def test_a_cache_that_no_device_could_hold_is_refused(decode, frugal, name, size):
    refuses(decode, lambda: make_cache(**{name: size}), name)


def test_tokens_may_be_a_buffer_whose_slices_are_plain_lists(prompt, decode):
    class Buffer(collections.UserList):
        def __getitem__(self, at):
            return self.data[at]

        def tolist(self):
            return self.data

    tokens = list(range(TOKENS))
    assert decode.load(prompt.put(tokens=Buffer(tokens)), tokens=tokens).ok
