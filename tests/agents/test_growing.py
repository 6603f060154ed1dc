"""Offers that are read while they are written, and taken back at once."""

import pytest

import pdkv
from pdkv import InvalidArgumentError, Status
from pdkv.sim import Fault, inject
from pdkv.wire import messages
from tests.agents.relay import Relay
from tests.agents.test_groups import HYBRID
from tests.cache.hybrids import Engine
from tests.engines import UNTOUCHED, Event, byte_views, eventually, filled_with, holds
from tests.sides import BLOCKS, ELSEWHERE, INTO, TOKENS, Decode, Prompt

each_path = pytest.mark.parametrize("path", ["direct", "staged"])
IMPATIENT = {"pull_timeout": 1, "call_timeout": 1}


def write(prompt, stop, blocks=BLOCKS, request="req", **terms):
    prompt.prefill(request, blocks, stop)
    return prompt.extend(request, blocks[: -(-stop // 4)], written=stop, **terms)


def arrives(decode, tokens):
    """Until so many tokens are in place and confirmed, and the pull asks for more."""
    (transfer,) = eventually(lambda: list(decode._puller.transfers.values()))
    eventually(lambda: transfer._progress.loaded_tokens == tokens)
    assert holds(decode.cache, "req", INTO, range(tokens))


def reuse(prompt, blocks=BLOCKS):
    for _, _, view in byte_views(prompt.cache):
        view[blocks] = 0xEE


@each_path
def test_each_chunk_moves_when_it_is_written_and_nothing_before(keep, prompt, path):
    decode = keep(Decode(path=path))
    ticket = prompt.offer("req", [], TOKENS, written=0)
    assert not prompt.claimed("req")
    pull = decode.pull(ticket, into=INTO)
    eventually(lambda: prompt.claimed("req"))
    for stop in (3, 9, 16, 29):
        assert write(prompt, stop)
        arrives(decode, stop // 4 * 4)
        assert filled_with(decode.cache, INTO[stop // 4 :], UNTOUCHED) and not pull.done()
    write(prompt, TOKENS, attachment=b"first token")
    result = decode.sound(pull)
    assert (result.ok, result.attempts, result.attachment) == (True, (), b"first token")
    assert result.phases["prefill"] > 0
    assert prompt.released(20) == [pdkv.Released("req", BLOCKS, "pulled")]


@each_path
def test_a_hybrid_of_ranks_moves_its_window_and_state_last(keep, path):
    source, target = Engine(HYBRID, tensor=2), Engine(HYBRID, tensor=2)
    src, dst = source.tables(TOKENS), target.tables(TOKENS, 1)
    prompt = source.prompt_agent(keep)
    ticket = prompt.offer("req", [], TOKENS, written=0)
    decodes = [keep(pdkv.DecodeAgent(each.cache, path=path)) for each in target.devices]
    pulls = [each.pull(ticket, into=dst, request_id="req") for each in decodes]
    source.prefill("req", src, TOKENS, 29)
    prompt.extend("req", [src[0], [], []], written=29)
    for device in target.devices:
        eventually(lambda: device.holds("req", HYBRID[0], dst[0], range(28)))  # noqa: B023
        assert (device.memory[:, dst[1][-2:] + dst[2]] == UNTOUCHED).all()
    source.prefill("req", src, TOKENS)
    prompt.extend("req", src, written=TOKENS)
    for device, pull in zip(target.devices, pulls, strict=True):
        assert pull.result().ok
        target.assert_sound(device, "req", dst, pull.result())
    assert prompt.released(20) == [pdkv.Released("req", src, "pulled")]


def test_a_chunk_waits_for_its_event_and_for_those_before_it(prompt, decode):
    pull, first, second = (
        decode.pull(prompt.offer("req", [], TOKENS, written=0), into=INTO),
        Event(),
        Event(),
    )
    write(prompt, 8)
    prompt.extend("req", BLOCKS[:4], written=16, ready=first)
    prompt.extend("req", BLOCKS, written=TOKENS, ready=second)
    second.set()
    arrives(decode, 8)
    assert decode.load_beside(prompt.put("other", ELSEWHERE), "other").ok
    assert filled_with(decode.cache, INTO[2:], UNTOUCHED)
    prompt.prefill("req", BLOCKS, TOKENS)
    first.set()
    assert decode.sound(pull).ok


def test_a_pool_takes_a_growing_offer(prompt, decode):
    pull = decode.pull(prompt.offer("req", [], TOKENS, written=0), into=pdkv.BlockPool(32))
    for stop in (5, 17, TOKENS):
        write(prompt, stop)
    assert decode.sound(pull, into=list(range(8))).blocks == list(range(8))


@each_path
def test_after_a_preemption_the_reader_keeps_exactly_what_was_confirmed(keep, prompt, path):
    decode = keep(Decode(path=path))
    pull = decode.pull(prompt.offer("req", [], TOKENS, written=0), into=INTO)
    write(prompt, 13)
    arrives(decode, 12)
    prompt.revoke("req", now=True)
    assert prompt.released() == [pdkv.Released("req", BLOCKS[:4], "revoked")]
    assert not write(prompt, 20)
    result = decode.sound(pull)
    assert (result.status, result.loaded_tokens) == (Status.KV_CACHE_NOT_EXIST, 12)


@each_path
@pytest.mark.parametrize("name", [None, "room"])
def test_a_read_that_is_under_way_at_a_preemption_does_not_count(keep, prompt, path, name):
    decode = keep(Decode(path=path))
    decode.stall(prompt.put(name=name, tokens=range(TOKENS)))
    prompt.revoke("req", now=True)
    assert prompt.ends() == {"req": "revoked"}
    reuse(prompt)
    if name:
        prompt.put("req", ELSEWHERE, name=name, tokens=range(TOKENS))
    result = decode.resume()
    assert result.loaded_tokens in ((TOKENS,) if name else (8, 16))


def test_a_prefill_may_outlast_the_lease_and_the_pull_s_timeout(keep):
    prompt, decode = keep(Prompt(lease=2)), keep(Decode(policy=IMPATIENT))
    ticket = prompt.offer("req", [], TOKENS, written=0)
    prompt.offer("unread", [], TOKENS, written=0)
    pull = decode.pull(ticket, into=INTO)
    bounded = decode.pull(prompt.offer("b", [], TOKENS, written=0), into=ELSEWHERE, timeout=2.5)
    result = bounded.result()
    assert result.status is Status.WAIT_PROC_TIMEOUT and "still being written" in result.message
    assert prompt.ends() == {"b": "discarded"}
    write(prompt, TOKENS)
    assert decode.sound(pull).ok
    write(prompt, TOKENS, ELSEWHERE, "unread")
    assert prompt.ends(2) == {"req": "pulled", "unread": "expired"}


def test_a_growing_offer_may_take_longer_than_the_timeout_to_move(keep, prompt):
    decode = keep(Decode(policy={"pull_timeout": 3, "wave_blocks": 1}))
    decode.link([prompt.address])
    with inject(Fault("pull", delay=0.45)):
        result = decode.load(prompt.put(written=TOKENS))
    assert result.ok and result.seconds > 3


def test_a_prefill_that_never_ends_is_given_up_at_the_longest_hold(keep):
    policy = {"max_hold": 1} | IMPATIENT
    prompt, decode = keep(Prompt(lease=1, policy=policy)), keep(Decode(policy=policy))
    prompt.offer("unread", [], TOKENS, written=0)
    ticket = prompt.put(written=10)
    result = decode.load(ticket)
    assert not result.ok and result.loaded_tokens in (0, 8)
    assert prompt.ends(2)["unread"] == "expired"


def test_an_offer_is_no_longer_than_a_ticket_can_say(prompt):
    with pytest.raises(InvalidArgumentError, match=r"num_tokens must be .* at most"):
        prompt.offer("req", [], 2**31, written=0)


def test_a_plain_revoke_ends_an_unfinished_offer_at_once(prompt, decode):
    pull = decode.pull(prompt.put(written=10, name="room", tokens=range(TOKENS)), into=INTO)
    arrives(decode, 8)
    prompt.revoke("req")
    assert prompt.released() == [pdkv.Released("req", BLOCKS, "revoked")]
    assert decode.sound(pull).recompute == range(8, TOKENS)


@pytest.mark.parametrize(
    ("blocks", "terms", "words"),
    [
        (BLOCKS, {"written": 7}, "written is 7, but .* has 8 of its 30"),
        (BLOCKS, {"written": 31}, "written is 31"),
        (BLOCKS[:2], {"written": 9}, "9 tokens need 3 blocks"),
        ([7, 4, 9], {"written": 9}, "block 4 at entry 1, but readers were given 3"),
        (BLOCKS, {"written": None}, "written"),
        (BLOCKS, {"written": 9, "attachment": "text"}, "attachment"),
        (BLOCKS, {"written": 9, "attachment": bytes(2**20 + 1)}, "the limit is"),
    ],
)
def test_a_wrong_extension_is_refused_and_changes_nothing(prompt, decode, blocks, terms, words):
    ticket = prompt.put(written=8)
    with pytest.raises(InvalidArgumentError, match=words):
        prompt.extend("req", blocks, **terms)
    prompt.extend("req", BLOCKS, written=TOKENS)
    assert decode.load(ticket).ok


def test_each_block_id_is_sent_once_however_many_chunks_there_are(keep):
    shape, sent = {"num_blocks": 512}, []
    prompt, decode = keep(Prompt(shape)), keep(Decode(shape, policy={"wave_blocks": None}))
    relay, blocks = keep(Relay(prompt.address)), list(range(511, 255, -1))

    def note(frame):
        for _, reply in messages.decode_replies(frame):
            if isinstance(reply, messages.Claimed):
                sent.append(reply.tables[0])
        return frame

    relay.rewrite = note
    ticket = prompt.offer("req", [], 1024, written=0)
    pull = decode.pull(relay.divert(ticket), into=range(256))
    for chunk, stop in enumerate([*range(30, 1024, 30), 1024], start=1):
        write(prompt, stop, blocks)
        eventually(lambda chunk=chunk: len(sent) >= chunk)
    assert decode.sound(pull, into=range(256)).ok
    assert [block for table in sent for block in table] == blocks
