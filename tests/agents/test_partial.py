"""An offer as the start of a longer prompt: `pull(partial=True)` and `match_prefix`."""

import math

import msgspec
import numpy as np
import pytest

import pdkv
from pdkv import InvalidArgumentError, Status
from pdkv.settings import limits
from pdkv.sim import Fault, inject
from pdkv.wire import messages
from pdkv.wire.ticket import PromptDigest
from tests.agents.relay import Relay
from tests.agents.test_both_ways import Both
from tests.agents.test_groups import HYBRID
from tests.agents.test_partial_layouts import Turn, whole_tables
from tests.cache import hybrids
from tests.engines import UNTOUCHED, eventually, filled_with, holds
from tests.remote import Remote
from tests.sides import BLOCKS, ELSEWHERE, INTO, PATIENCE, TOKENS, Decode, Prompt, health

OFFERED = list(range(TOKENS))
LONG = [*INTO, 21, 22]  # for a prompt of 40
SLOW = {"call_timeout": 600, "pull_timeout": 600}


def parting_at(parting, length=40):
    return Turn(TOKENS, length, parting).tokens


def put(prompt, request="req", blocks=BLOCKS, **terms):
    return prompt.put(request, blocks, tokens=OFFERED, **terms)


def load(decode, ticket, tokens, into=LONG, **terms):
    """A partial pull's result. It has written to no block after those of its loaded tokens."""
    result = decode.load(ticket, into=into, tokens=tokens, partial=True, **terms)
    assert result.recompute == range(result.loaded_tokens, len(tokens))
    assert filled_with(decode.cache, into[len(result.blocks) :], UNTOUCHED)
    return result


def match(agent, ticket, tokens, **terms):
    return agent.match_prefix(ticket, tokens=tokens, **{"block_size": 4} | terms)


def cut_by_hand(ticket, tokens, num_tokens):
    digest = PromptDigest(tokens, None).digest(ticket.offer, num_tokens)
    return msgspec.structs.replace(ticket, num_tokens=num_tokens, digest=digest)


@pytest.mark.parametrize("path", ["direct", "staged"])
def test_of_100_offered_tokens_a_prompt_that_leaves_them_at_70_loads_64(keep, path):
    prompt, decode = keep(Prompt({"block_size": 16})), keep(Decode({"block_size": 16}, path=path))
    ticket = prompt.put("req", BLOCKS[:7], 100, tokens=range(100))
    result = load(decode, ticket, [*range(70), *range(1000, 1090)])
    assert (result.ok, result.loaded_tokens, result.recompute) == (True, 64, range(64, 160))
    assert (result.blocks, result.nbytes) == (LONG[:4], 4 * decode.cache.block_bytes)
    assert prompt.ends() == {"req": "pulled"}


def test_a_prompt_may_part_at_any_token_and_end_at_any(prompt, decode):
    ticket = put(prompt, readers=None, attachment=b"first token")
    turns = [Turn(TOKENS, 40, parting) for parting in range(41)]
    turns += [Turn(TOKENS, length, parting=40) for length in range(40)]
    for turn in turns:
        result, due = load(decode, ticket, turn.tokens), turn.due(4)
        assert (result.ok, result.loaded_tokens) == (True, due)
        assert result.attachment == (b"first token" if due == TOKENS else b"")
        cut = match(decode, ticket, turn.tokens).result()
        assert (cut.num_tokens if cut else 0) == due


def test_tokens_that_were_given_but_not_offered_are_not_loaded(prompt, decode):
    ticket = prompt.put("req", BLOCKS, 10, tokens=range(40))
    assert load(decode, ticket, list(range(40))).loaded_tokens == 10


def test_the_offer_is_compared_as_it_was_made_though_the_caller_s_tokens_change(prompt, decode):
    tokens = np.arange(TOKENS)
    ticket = prompt.put(tokens=tokens)
    tokens[9] = -1
    assert load(decode, ticket, parting_at(9)).loaded_tokens == 8


def test_two_engines_take_turns_at_a_chat_in_both_directions(keep):
    engines, ticket, loaded = [keep(Both()), keep(Both())], None, []
    for turn, length in enumerate((6, 13, 19, 30)):
        engine, table = engines[turn % 2], (BLOCKS, ELSEWHERE)[turn // 2]
        start = 0
        if ticket:
            pull = engine.pull(ticket, into=table, tokens=range(length), partial=True)
            start = pull.result().loaded_tokens
            assert holds(engine.cache, "chat", table, range(start))
        loaded.append(start)
        engine.prefill("chat", table, length)
        terms = {"tokens": range(length), "readers": None, "lifetime": 600}
        ticket = engine.offer(f"turn {turn}", table, length, **terms)
    assert loaded == [0, 6, 13, 19]


@pytest.mark.parametrize(("block_size", "rounds"), [(16, 2), (1, 3)])
def test_a_long_prompt_is_compared_in_a_few_small_messages(keep, block_size, rounds):
    offered = 1_100_003
    prompt = keep(Prompt())
    ticket = prompt.offer("req", [], offered, tokens=np.arange(offered), written=0)
    holder, relay, asked = keep(pdkv.TicketHolder()), keep(Relay(prompt.address)), []
    relay.copies = lambda request: asked.append(len(request.ends)) or 1
    most = 0
    for parting in (0, 15, 16, 1075, 1076, 550_001, offered - 4, offered - 1, offered):
        tokens = np.arange(offered + 5)
        tokens[parting] = -1
        asked.clear()
        found = match(holder, relay.divert(ticket), tokens, block_size=block_size, timeout=PATIENCE)
        cut = found.result()
        assert (cut.num_tokens if cut else 0) == Turn(offered, offered + 5, parting).due(block_size)
        assert max(asked) <= limits.PREFIXES
        most = max(most, len(asked))
    assert most == rounds


def test_a_pull_of_more_blocks_than_one_message_compares_loads_all_that_agree(keep):
    shape = {"num_blocks": 3000, "block_size": 1, "layers": 1}
    prompt, decode = keep(Prompt(shape)), keep(Decode(shape, policy={"wave_blocks": None}))
    ticket = prompt.put("req", range(2500), 2500, tokens=range(2500))
    into, tokens = list(range(2600))[::-1], Turn(2500, 2600, parting=1777).tokens
    result = decode.pull(ticket, into=into, tokens=tokens, partial=True).result()
    assert (result.ok, result.recompute) == (True, range(1777, 2600))
    assert holds(decode.cache, "req", into, range(1777))
    assert filled_with(decode.cache, into[1777:], UNTOUCHED)


@pytest.mark.parametrize(
    ("skip", "loaded", "blocks_read"),
    [(9, 16, 2), (16, 16, 0), (18, 16, 0), (25, 24, 0), (37, 36, 0), (40, 40, 0), (99, 40, 0)],
)
def test_skipped_tokens_count_even_beyond_those_that_agree(
    prompt, decode, skip, loaded, blocks_read
):
    pull = decode.pull(
        put(prompt), into=LONG, tokens=parting_at(18), partial=True, skip_tokens=skip
    )
    result, read = pull.result(), LONG[4 - blocks_read : 4]
    assert (result.ok, result.recompute) == (True, range(loaded, 40))
    assert holds(decode.cache, "req", LONG, range(16 - 4 * blocks_read, 16))
    assert filled_with(decode.cache, set(range(32)) - set(read), UNTOUCHED)
    assert list(prompt.ends()) == ["req"]


@pytest.mark.parametrize(
    ("blocks", "parting", "status", "loaded"),
    [
        (4, 18, Status.SUCCESS, 16),
        (3, 18, Status.SEQ_LEN_OVER_LIMIT, 12),
        (7, 40, Status.SEQ_LEN_OVER_LIMIT, 28),
        (0, 18, Status.SEQ_LEN_OVER_LIMIT, 0),
        (0, 3, Status.SUCCESS, 0),
    ],
)
def test_into_needs_room_only_for_what_agrees(prompt, decode, blocks, parting, status, loaded):
    result = load(decode, put(prompt), parting_at(parting), into=LONG[:blocks])
    assert (result.status, result.loaded_tokens) == (status, loaded)
    assert result.ok or f"but into= has {blocks}" in result.message


@pytest.mark.parametrize(
    ("parting", "skip", "taken"), [(18, 0, 4), (18, 9, 2), (18, 24, 0), (2, 0, 0), (40, 0, 8)]
)
def test_a_pool_gives_only_the_blocks_that_agree(prompt, decode, parting, skip, taken):
    pool, tokens = pdkv.BlockPool(max(taken, 1)), parting_at(parting)
    pull = decode.pull(put(prompt), into=pool, tokens=tokens, partial=True, skip_tokens=skip)
    result = pull.result()
    assert (result.ok, len(result.blocks), pool.available) == (True, taken, pool.num_blocks - taken)
    table = [0] * (skip // 4) + result.blocks
    assert holds(decode.cache, "req", table, range(skip // 4 * 4, result.loaded_tokens))
    assert filled_with(decode.cache, set(range(32)) - set(result.blocks), UNTOUCHED)


def test_a_growing_offer_is_read_only_as_far_as_it_agrees(prompt, decode):
    prompt.prefill("req", BLOCKS, TOKENS)
    ticket = prompt.offer("req", BLOCKS[:2], TOKENS, tokens=OFFERED, written=8, readers=None)
    pull = decode.pull(ticket, into=LONG, tokens=parting_at(18), partial=True)
    eventually(lambda: holds(decode.cache, "req", LONG, range(8)))
    assert not pull.done()
    prompt.extend("req", BLOCKS[:5], written=20)
    assert decode.sound(pull, into=LONG[:4]).recompute == range(16, 40)


def test_by_name_all_the_offered_tokens_must_agree(prompt, decode):
    name = pdkv.OfferName(prompt.address, "turn", TOKENS)
    put(prompt, name="turn", readers=None)
    parted = load(decode, name, parting_at(TOKENS - 1))
    assert (parted.status, parted.loaded_tokens) == (Status.KV_CACHE_NOT_EXIST, 0)
    assert load(decode, name, parting_at(TOKENS)).loaded_tokens == TOKENS


def test_the_reader_is_told_nothing_of_the_tokens_after_those_that_agree(keep, prompt, decode):
    relay, replies = keep(Relay(prompt.address)), []
    relay.rewrite = lambda frame: replies.extend(messages.decode_replies(frame)) or frame
    ticket = relay.divert(put(prompt, attachment=b"first token"))
    assert load(decode, ticket, parting_at(18)).loaded_tokens == 16
    told = [each for _, each in replies if isinstance(each, messages.Compared | messages.Claimed)]
    assert told == [messages.Compared(5, True), messages.Claimed([BLOCKS[:4]], 16, 0, False, b"")]


STRANGERS = {
    "another context": ({"context": b"a"}, {"context": b"b"}, "other_tokens"),
    "no context": ({"context": b"a"}, {}, "other_tokens"),
    "a context": ({}, {"context": b"b"}, "other_tokens"),
    "no tokens": ({"tokens": None}, {}, "other_tokens"),
    "only a context": ({"tokens": None, "context": b"a"}, {"context": b"a"}, "other_tokens"),
    "an adapter": ({"identity": {"lora": "a"}}, {"identity": {"lora": "b"}}, "other_model"),
    "media": ({"identity": {"media": "a"}}, {"identity": {"media": "b"}}, "other_media"),
}


@pytest.mark.parametrize("case", STRANGERS)
def test_a_stranger_loads_nothing_and_does_not_learn_whether_its_tokens_agree(prompt, decode, case):
    theirs, mine, cause = STRANGERS[case]
    ticket = prompt.put(readers=None, **{"tokens": OFFERED} | theirs)
    results = [load(decode, ticket, parting_at(parting), **mine) for parting in (0, 18, 40)]
    assert {(each.ok, each.loaded_tokens, each.mendable) for each in results} == {(False, 0, False)}
    assert len({(each.status, each.message) for each in results}) == 1
    assert decode.stats()["refused_tickets"] == {cause: 3}
    matches = [match(decode, ticket, parting_at(parting), **mine) for parting in (0, 18, 40)]
    assert [each.result() for each in matches] == [None] * 3
    assert len({each.why for each in matches}) == 1


def test_the_desk_refuses_a_ticket_that_is_cut_past_what_agrees(prompt, decode):
    ticket, tokens = put(prompt, readers=None), parting_at(18)
    forged = [cut_by_hand(ticket, tokens, length) for length in (19, 20, TOKENS, 32)]
    forged.append(cut_by_hand(ticket, parting_at(40), 32))  # past the offer's end
    forged.append(msgspec.structs.replace(ticket, num_tokens=16))  # with the whole one's digest
    forged.append(msgspec.structs.replace(ticket, num_tokens=16, digest=""))
    for each in forged:
        result = decode.load(each, into=LONG)
        assert (result.status, result.loaded_tokens) == (Status.PREFIX_NOT_EXIST, 0)
    assert prompt.stats()["refused_tickets"] == {"other_tokens": len(forged)}
    assert decode.load(cut_by_hand(ticket, tokens, 18)).loaded_tokens == 18


def test_an_offer_without_tokens_cannot_be_cut(prompt, decode):
    ticket = msgspec.structs.replace(prompt.put(), num_tokens=16)
    assert decode.load(ticket).status is Status.KV_CACHE_NOT_EXIST


def test_the_desk_refuses_a_cut_ticket_for_windows_and_state(keep):
    source, target = hybrids.Engine(HYBRID), hybrids.Engine(HYBRID)
    ticket = source.prompt_agent(keep).offer("r", source.tables(TOKENS), TOKENS, tokens=OFFERED)
    decode = keep(pdkv.DecodeAgent(target.devices[0].cache))
    result = decode.pull(cut_by_hand(ticket, OFFERED, 28), into=whole_tables(target, 28)).result()
    assert (result.status, result.loaded_tokens) == (Status.KV_CACHE_NOT_EXIST, 0)
    assert (target.devices[0].memory == UNTOUCHED).all()


def test_with_a_secret_only_an_agent_can_cut_a_ticket(keep):
    prompt, decode = keep(Prompt(secret="ours")), keep(Decode(secret="ours"))
    holder, stranger = (keep(pdkv.TicketHolder(secret=each)) for each in ("ours", "theirs"))
    ticket, tokens = put(prompt, readers=None), parting_at(18)
    assert decode.load(cut_by_hand(ticket, tokens, 16)).status is Status.PARAM_INVALID
    assert "not signed with this agent's secret" in match(stranger, ticket, tokens).why
    cut = match(holder, ticket.to_dict(), tokens).result()
    assert decode.load(cut.to_dict(), tokens=tokens).loaded_tokens == 16
    assert load(decode, ticket, tokens).loaded_tokens == 16


def test_a_cut_ticket_is_only_for_the_prompt_that_it_was_cut_for(prompt, decode):
    cut = match(decode, put(prompt, readers=None), parting_at(18)).result()
    assert decode.check(cut, tokens=parting_at(18)) and not decode.check(cut, tokens=parting_at(15))
    assert not decode.load(cut, tokens=parting_at(15)).ok
    assert load(decode, cut, parting_at(15)).loaded_tokens == 12
    assert load(decode, cut, parting_at(40)).loaded_tokens == 16


def test_asking_spends_no_ticket_and_a_pull_that_loads_nothing_does(prompt, decode):
    ticket = put(prompt)
    assert match(decode, ticket, parting_at(40)).result().num_tokens == TOKENS
    assert match(decode, ticket, parting_at(2)).result() is None
    assert prompt.stats()["offers_open"] == 1
    assert load(decode, ticket, parting_at(2)).ok
    assert prompt.ends() == {"req": "discarded"} and not decode.links
    assert "already discarded" in match(decode, ticket, parting_at(40)).why


def test_a_pull_that_breaks_off_keeps_its_prefix(prompt, decode):
    with inject(Fault("pull", Status.KV_CACHE_NOT_EXIST, skip=2, landed=0.5)):
        pull = decode.pull(put(prompt), into=LONG, tokens=parting_at(26), partial=True)
        result = decode.sound(pull, into=LONG[:6])
    assert not result.ok and result.recompute in (range(8, 40), range(16, 40))
    assert decode.stats()["recomputed_tokens"] == 24 - result.loaded_tokens
    assert list(prompt.ends()) == ["req"]


def test_blocks_that_are_reused_after_the_match_are_not_loaded(prompt, decode):
    cut = match(decode, put(prompt, readers=None, lifetime=600), parting_at(18)).result()
    prompt.abort("req")
    assert prompt.ends() == {"req": "revoked"}
    put(prompt, "other")
    result = decode.load(cut)
    assert (result.status, result.loaded_tokens) == (Status.PREFIX_NOT_EXIST, 0)


def test_a_lost_or_repeated_comparison_is_made_again(keep, prompt):
    decode, relay = keep(Decode(policy={"call_timeout": 0.3})), keep(Relay(prompt.address))
    copies = iter([0, 2])
    relay.copies = lambda each: next(copies, 1) if isinstance(each, messages.Compare) else 1
    result = load(decode, relay.divert(put(prompt)), parting_at(18), timeout=PATIENCE)
    assert (result.ok, result.loaded_tokens) == (True, 16) and result.attempts


@pytest.mark.parametrize("end", ["cancel", "timeout"])
def test_a_pull_may_end_while_it_waits_for_the_comparison(keep, prompt, end):
    decode, relay = keep(Decode(policy=SLOW)), keep(Relay(prompt.address))
    relay.withhold(messages.Compare)
    terms = {"tokens": parting_at(18), "timeout": 0.2 if end == "timeout" else 600}
    pull = decode.pull(relay.divert(put(prompt)), into=LONG, partial=True, **terms)
    kept = relay.next_kept(messages.Compare)
    if end == "cancel":
        pull.cancel()
    result = pull.result()
    status = Status.REQUEST_ALREADY_COMPLETED if end == "cancel" else Status.WAIT_PROC_TIMEOUT
    assert (result.status, result.recompute) == (status, range(40))
    assert prompt.ends() == {"req": "discarded"}
    relay.deliver(kept)
    assert filled_with(decode.cache, range(32), UNTOUCHED)


@pytest.mark.parametrize("fate", ["kill", "freeze"])
def test_a_desk_that_is_dead_or_frozen_gives_nothing_in_time(keep, fate):
    prompt, decode = keep(Remote(Prompt)), keep(Decode(policy={"call_timeout": 0.3}))
    ticket = put(prompt, readers=None, lifetime=600)
    getattr(prompt, fate)()
    found = match(decode, ticket, parting_at(18), timeout=0.1)
    assert found.result() is None and found.done() and f"at {prompt.address}" in found.why
    for _ in range(pdkv.Policy().breaker_failures):
        result = load(decode, ticket, parting_at(18), timeout=0.5)
        assert (result.ok, result.loaded_tokens) == (False, 0)
    assert not health(decode) and not decode.stats()["open_breakers"]


def test_a_restarted_desk_has_nothing_for_an_old_ticket(keep, decode):
    with Prompt() as old:
        ticket = put(old, readers=None)
    put(keep(Prompt(listen=old.address)), readers=None)
    assert "restarted" in match(decode, ticket, OFFERED).why
    assert load(decode, ticket, OFFERED).status is Status.PREFIX_NOT_EXIST


def test_closing_an_agent_answers_its_open_question(keep, prompt):
    holder, relay = keep(pdkv.TicketHolder(policy={"call_timeout": 2})), keep(Relay(prompt.address))
    relay.withhold(messages.Compare)
    ticket = relay.divert(put(prompt))
    found = match(holder, ticket, OFFERED, timeout=600)
    relay.next_kept()
    holder.close()
    assert found.result() is None and found.why
    assert "closed" in match(holder, ticket, OFFERED).why


def test_tokens_that_were_never_on_offer_are_no_loss_in_the_stats(prompt, decode):
    ticket = put(prompt, readers=None)
    assert load(decode, ticket, parting_at(18), skip_tokens=4).ok
    assert load(decode, ticket, parting_at(2)).ok
    assert match(decode, ticket, parting_at(18)).result()
    assert not match(decode, ticket, parting_at(2)).result()
    assert not match(decode, ticket, OFFERED, context=b"another").result()
    assert not match(decode, "junk", OFFERED).result()
    prompt.revoke("req")
    prompt.ends()
    assert not match(decode, ticket, OFFERED).result()
    stats = decode.stats()
    tokens = [stats[f"{kind}_tokens"] for kind in ("skipped", "loaded", "recomputed")]
    assert (tokens, stats["pulls"], stats["refused_tickets"]) == ([4, 12, 0], {"SUCCESS": 2}, {})
    assert stats["prefix_matches"] == {"matched": 2, "parted": 2, "refused": 2, "lapsed": 1}


@pytest.mark.parametrize(
    ("terms", "words"),
    [
        ({"tokens": None}, "partial=True needs tokens="),
        ({"tokens": None, "context": b"a"}, "partial=True needs tokens="),
        ({"tokens": "a prompt"}, "tokens"),
        ({"tokens": [1.5]}, "tokens"),
        ({"partial": "perhaps"}, "partial"),
        ({"skip_tokens": -1}, "skip_tokens"),
    ],
)
def test_a_pull_s_bad_input_is_named_and_spends_no_ticket(prompt, decode, terms, words):
    ticket = put(prompt)
    with pytest.raises(InvalidArgumentError, match=words):
        decode.pull(ticket, into=LONG, **{"tokens": OFFERED, "partial": True} | terms)
    assert load(decode, ticket, OFFERED).ok


@pytest.mark.parametrize(
    "terms",
    [
        {"tokens": None},
        {"tokens": "a prompt"},
        {"block_size": 0},
        {"block_size": 1.5},
        {"timeout": 0},
        {"timeout": math.nan},
        {"context": 7},
        {"identity": "weights"},
    ],
    ids=str,
)
def test_a_match_s_bad_input_is_named(prompt, decode, terms):
    with pytest.raises(InvalidArgumentError, match=next(iter(terms))):
        match(decode, put(prompt), **{"tokens": OFFERED} | terms)


@pytest.mark.parametrize("ticket", [None, "junk", {}, {"version": 2}, 7])
def test_a_bad_ticket_leaves_the_whole_prompt_to_compute(decode, ticket):
    assert load(decode, ticket, parting_at(18)).status is Status.PARAM_INVALID
    found = match(decode, ticket, OFFERED)
    assert found.done() and found.result() is None and "malformed ticket" in found.why
