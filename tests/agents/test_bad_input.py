"""A caller's mistake raises, names the value and changes nothing. A bad ticket never raises."""

import re

import numpy as np
import pytest

import pdkv
from pdkv import Status
from tests.engines import UNTOUCHED, filled_with, make_cache
from tests.sides import BLOCKS, ELSEWHERE, INTO, TOKENS

BAD_BLOCKS = [
    ([0, 32], "32"),
    ([0, -1], "-1"),
    ([5, 6, 5], "5"),
    ([0, 1.5], "1.5"),
    (["1"], "'1'"),
    ([2**70], str(2**70)),
    ([[0, 1]], "[[0, 1]]"),
    ([True, False], "True"),
    (np.array([True, False]), "True"),
    (np.array([0.0, 1.0]), "0."),
    ({0, 1}, "{0, 1}"),
    (b"\0\1", "x01"),
    (3, "3"),
    (None, "None"),
]
BAD_IDS = [("", "''"), (7, "7"), (b"id", "b'id'"), ("x" * 2000, "xxx"), ("\ud800", "ud800")]
BAD_SECONDS = [(-1, "-1"), (float("nan"), "nan"), ("soon", "soon"), ([], "[]")]
BAD_PROMPTS = [
    ("tokens", "some text", "some text"),
    ("tokens", [0.5] * TOKENS, "0.5"),
    ("context", "text", "text"),
    ("context", 5, "5"),
]
BAD_ADDRESSES = ["127.0.0.1", "127.0.0.1:0", "127.0.0.1:70000", "tcp://127.0.0.1:1", "", 9, None]


def cases(*rows, **columns):
    rows = [*rows, *((name, *bad) for name, column in columns.items() for bad in column)]
    ids = [f"{name}={shown}" for name, _, shown in rows]
    return pytest.mark.parametrize(("name", "value", "shown"), rows, ids=ids)


def refuses(agent, call, *words):
    before = agent.stats()
    with pytest.raises(pdkv.InvalidArgumentError) as caught:
        call()
    message = str(caught.value)
    assert all(word in message for word in words) and len(message) < 400, message
    assert isinstance(caught.value, ValueError) and agent.stats() == before
    return caught.value


@cases(
    *BAD_PROMPTS,
    ("tokens", [1, 2, 3], "3"),
    ("ready", "event", "event"),
    request_id=[*BAD_IDS, (None, "None")],
    blocks=BAD_BLOCKS,
    num_tokens=[(0, "0"), (-4, "-4"), (4.5, "4.5"), (None, "None"), (True, "True")],
    readers=[(0, "0"), (1.5, "1.5"), ("all", "all")],
)
def test_offer(prompt, name, value, shown):
    good = {"request_id": "req", "blocks": BLOCKS, "num_tokens": 4}
    refuses(prompt, lambda: pdkv.PromptAgent.offer(prompt, **good | {name: value}), name, shown)


@pytest.mark.parametrize(("blocks", "num_tokens"), [([0, 1], 9), ([], 1), (range(32), 10**12)])
def test_an_offer_with_too_few_blocks_names_the_numbers(prompt, blocks, num_tokens):
    words = f"{num_tokens} tokens", f"has {len(blocks)}"
    error = refuses(prompt, lambda: prompt.offer("req", blocks, num_tokens), *words)
    assert error.status is Status.SEQ_LEN_OVER_LIMIT


@cases(
    *BAD_PROMPTS,
    ("after", "event", "event"),
    into=BAD_BLOCKS,
    request_id=BAD_IDS,
    skip_tokens=[(-1, "-1"), (0.5, "0.5"), (None, "None")],
    timeout=[*BAD_SECONDS, (0, "0")],
)
def test_pull(prompt, decode, name, value, shown):
    ticket = prompt.put()
    refuses(decode, lambda: decode.pull(ticket, **{"into": INTO, name: value}), name, shown)
    assert filled_with(decode.cache, range(32), UNTOUCHED)
    assert decode.load(ticket).ok


def test_a_pool_larger_than_the_cache(prompt, decode):
    refuses(decode, lambda: decode.pull(prompt.put(), into=pdkv.BlockPool(33)), "33", "32")


def test_a_block_that_another_pull_is_writing(prompt, decode):
    decode.stall(prompt.put())
    ticket = prompt.put("second", ELSEWHERE)
    with pytest.raises(pdkv.InvalidArgumentError, match=f"block {INTO[3]}"):
        decode.pull(ticket, into=[*ELSEWHERE[:7], INTO[3]])
    assert decode.resume().ok and decode.load(ticket, "second", ELSEWHERE).ok


@cases(*BAD_PROMPTS)
def test_check(prompt, decode, name, value, shown):
    refuses(decode, lambda: decode.check(prompt.put(), **{name: value}), name, shown)


@pytest.mark.parametrize("bad", BAD_ADDRESSES, ids=repr)
def test_a_malformed_address_stops_the_whole_call(prompt, decode, bad):
    given = [prompt.address, bad]
    refuses(decode, lambda: decode.link(given), repr(bad))
    decode.link([prompt.address])
    refuses(decode, lambda: decode.unlink(given), repr(bad))
    refuses(decode, lambda: pdkv.PromptAgent.for_ranks(given), repr(bad))


def test_the_other_calls(prompt, decode):
    for bad in None, 9:
        refuses(decode, lambda bad=bad: decode.link(bad), "addresses", repr(bad))
    refuses(decode, lambda: decode.link([prompt.address], atomic="maybe"), "atomic", "maybe")
    refuses(decode, lambda: pdkv.PromptAgent.for_ranks([]), "addresses", "[]")
    for bad, shown in BAD_IDS:
        refuses(prompt, lambda bad=bad: prompt.revoke(bad), "request_id", shown)


@pytest.mark.parametrize("verb", ["released", "drain"])
@cases(timeout=[*BAD_SECONDS, (None, "None")])
def test_a_wait(prompt, verb, name, value, shown):
    refuses(prompt, lambda: getattr(prompt, verb)(value), name, shown)


def test_a_huge_timeout_is_just_a_long_one(prompt, decode):
    pull = decode.pull(prompt.put(), into=INTO, timeout=1e300)
    assert prompt.released(1e300) and pull.result().ok and prompt.drain(1e300)


def test_a_callback_that_is_not_callable(prompt, decode):
    pull = decode.pull(prompt.put(), into=INTO)
    pull.result()
    refuses(decode, lambda: pull.add_done_callback("print"), "print")


@pytest.mark.parametrize("kind", [pdkv.PromptAgent, pdkv.PromptRank, pdkv.DecodeAgent])
def test_a_constructor(kind):
    with pytest.raises(pdkv.InvalidArgumentError, match=r"KVCache.*list"):
        kind(make_cache().tensors)
    with pytest.raises(pdkv.InvalidArgumentError, match=re.escape("did you mean 'listen'")):
        kind(make_cache(), listne="127.0.0.1:0")


def test_arrays_and_ranges_serve_as_lists_and_are_copied(prompt, decode):
    blocks, into = np.array(BLOCKS, np.int32), list(INTO)
    prompt.prefill("req", BLOCKS, TOKENS)
    ticket = prompt.offer("req", blocks, np.int64(TOKENS), tokens=range(TOKENS))
    blocks[:] = 0
    pull = decode.pull(ticket, into=into, tokens=np.arange(TOKENS, dtype=np.uint16))
    into.reverse()
    assert decode.sound(pull).ok


def test_a_malformed_ticket_is_a_result_and_never_an_exception(prompt, decode):
    good = prompt.put().to_dict()
    junk = [None, "text", b"\xff", 7, 1.5, [], {}, [good], {1: 2}, object(), 10**5000]
    junk += ["\ud800", float("nan"), -1, "x" * 100_000, {"a": {"b": []}}]
    needed = "version", "address", "incarnation", "offer", "num_tokens", "lease"
    tickets = junk + [{k: v for k, v in good.items() if k != field} for field in needed]
    valid = dict.fromkeys(("lease", "linger", "lifetime"), (7, 1.5)) | {"readers": (7,)}
    for field in good:
        tickets += [good | {field: bad} for bad in junk if bad not in valid.get(field, ())]
    tickets = [each for each in tickets if each != good | {"num_tokens": 7}]
    for ticket in tickets:
        assert decode.check(ticket) is None
        decode.hold(ticket)
        decode.discard(ticket)
        result = decode.pull(ticket, into=INTO, tokens=range(TOKENS), skip_tokens=5).result()
        assert result.status is Status.PARAM_INVALID and result.recompute == range(4, TOKENS)
        assert len(result.message) < 1000
    assert filled_with(decode.cache, range(32), UNTOUCHED) and decode.load(good).ok
