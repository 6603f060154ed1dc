"""Offers that are found by name, or delivered on an invitation."""

import json

import pytest

import pdkv
from pdkv import InvalidArgumentError, OfferName, Status
from pdkv.settings import limits
from tests.agents.test_growing import IMPATIENT, arrives, reuse, write
from tests.engines import eventually
from tests.sides import BLOCKS, ELSEWHERE, INTO, TOKENS, Decode, Prompt

PROMPT = list(range(TOKENS))


def room(prompt, name="room", num_tokens=TOKENS):
    return OfferName(prompt.address, name, num_tokens)


def asked_for(prompt, count=1):
    eventually(lambda: prompt.stats()["names_awaited"] == count)


@pytest.mark.parametrize("early", [False, True])
def test_a_reader_may_ask_before_or_after_the_offer_is_made(prompt, decode, early):
    if early:
        pull = decode.pull(room(prompt), into=INTO, tokens=PROMPT)
        asked_for(prompt)
    prompt.put(name="room", tokens=PROMPT, attachment=b"more")
    pull = pull if early else decode.pull(room(prompt), into=INTO, tokens=PROMPT)
    assert decode.sound(pull).attachment == b"more"
    assert prompt.ends() == {"req": "pulled"}


@pytest.mark.parametrize("again", ["req", "another id"])
def test_a_reader_follows_a_new_offer_and_reads_nothing_twice(prompt, decode, again):
    first = prompt.offer("req", [], TOKENS, written=0, name="room", tokens=PROMPT)
    pull = decode.pull(room(prompt), into=INTO, tokens=PROMPT)
    write(prompt, 17)
    arrives(decode, 16)
    prompt.revoke("req", now=True)
    reuse(prompt)
    assert prompt.ends() == {"req": "revoked"}
    assert prompt.offer(again, [], TOKENS, written=0, name="room", tokens=PROMPT) == first
    for stop in (8, TOKENS):
        prompt.prefill("req", ELSEWHERE, stop)
        prompt.extend(again, ELSEWHERE, written=stop)
    result = decode.sound(pull)
    assert (result.ok, result.nbytes) == (True, 8 * decode.cache.block_bytes)
    assert prompt.ends() == {again: "pulled"}


@pytest.mark.parametrize("terms", [{"tokens": PROMPT[::-1]}, {"identity": {"weights": "v2"}}])
def test_it_does_not_follow_one_for_other_kv(prompt, decode, terms):
    pull = decode.pull(prompt.put(written=9, name="room", tokens=PROMPT), into=INTO)
    arrives(decode, 8)
    prompt.revoke("req", now=True)
    prompt.put("other", ELSEWHERE, name="room", **{"tokens": PROMPT} | terms)
    assert decode.sound(pull).loaded_tokens == 8


def test_an_abort_fails_those_who_wait_and_those_who_come_later(prompt, decode):
    pull = decode.pull(prompt.put(written=9, name="room", tokens=PROMPT), into=INTO)
    arrives(decode, 8)
    prompt.revoke("req", now=True)
    prompt.revoke("req")
    assert decode.sound(pull).loaded_tokens == 8
    assert "the offer is revoked" in decode.load(room(prompt), tokens=PROMPT).message
    prompt.put(name="room", tokens=PROMPT)
    assert decode.load(room(prompt), tokens=PROMPT).ok


@pytest.mark.parametrize(
    ("num_tokens", "terms"),
    [
        (TOKENS, {"tokens": []}),
        (TOKENS, {"tokens": PROMPT[::-1]}),
        (TOKENS - 1, {"tokens": PROMPT}),
    ],
)
def test_a_guessed_name_opens_nothing_and_spends_nothing(prompt, decode, num_tokens, terms):
    prompt.put(name="room", tokens=PROMPT)
    result = decode.load(room(prompt, num_tokens=num_tokens), **terms)
    assert (result.status, result.nbytes) == (Status.KV_CACHE_NOT_EXIST, 0)
    assert decode.stats()["refused_tickets"] == {"other_tokens": 1}
    assert decode.load(room(prompt), tokens=PROMPT).ok


@pytest.mark.parametrize("terms", [{}, {"context": b"a tenant"}])
def test_a_name_is_refused_without_tokens_on_either_side(prompt, decode, terms):
    with pytest.raises(InvalidArgumentError, match="an offer with name= needs tokens="):
        prompt.put(name="room", **terms)
    with pytest.raises(InvalidArgumentError, match="a pull by an OfferName needs tokens="):
        decode.pull(room(prompt), into=INTO, **terms)
    with pytest.raises(InvalidArgumentError, match="discarding an OfferName needs tokens="):
        decode.discard(room(prompt), **terms)
    assert prompt.stats()["offers_open"] == 0 and not any(decode._writing.flags)


def test_an_invitations_id_is_no_name_by_which_to_get_an_offer_without_tokens(prompt, decode):
    invitation = decode.invite()
    prompt.put(invitation=invitation)
    result = decode.load(room(prompt, invitation["id"]), tokens=PROMPT)
    assert (result.status, result.nbytes) == (Status.KV_CACHE_NOT_EXIST, 0)


@pytest.mark.parametrize("early", [False, True])
def test_a_name_may_be_discarded_before_or_after_the_offer_is_made(keep, prompt, early):
    holder = keep(pdkv.TicketHolder())
    if early:
        holder.discard(room(prompt), tokens=PROMPT)
        asked_for(prompt)
    prompt.put(written=0, name="room", tokens=PROMPT)
    if not early:
        holder.discard(room(prompt), tokens=PROMPT)
    assert prompt.ends() == {"req": "discarded"}


def test_a_guessed_name_discards_nothing(prompt, decode):
    decode.discard(room(prompt), tokens=[])
    decode.discard(room(prompt), tokens=PROMPT[::-1])
    decode.discard(room(prompt, num_tokens=TOKENS - 1), tokens=PROMPT)
    decode.discard(OfferName("no address", "room", TOKENS), tokens=PROMPT)
    asked_for(prompt, 3)
    prompt.put(name="room", tokens=PROMPT)
    asked_for(prompt, 0)
    assert decode.load(room(prompt), tokens=PROMPT).ok


def test_the_time_before_the_first_chunk_counts_as_prefill(keep):
    policy = {"call_timeout": 10}  # so that a question that waits is not given up meanwhile
    prompt, decode = keep(Prompt(policy=policy)), keep(Decode(policy=policy))
    prompt.offer("req", [], TOKENS, written=0, name="room", tokens=PROMPT)
    pull = decode.pull(room(prompt), into=INTO, tokens=PROMPT)
    eventually(lambda: prompt.claimed("req"))
    assert keep(Decode()).load(prompt.put("other", ELSEWHERE), "other").ok  # which takes a while
    write(prompt, TOKENS)
    assert pull.result().phases["prefill"] > 0


def test_a_name_serves_one_offer_at_a_time(prompt):
    prompt.put(name="room", tokens=PROMPT)
    with pytest.raises(InvalidArgumentError, match="'req' is on offer under that name"):
        prompt.offer("other", ELSEWHERE, TOKENS, name="room", tokens=PROMPT)


def test_a_reader_that_has_every_token_still_gets_the_attachment(prompt, decode):
    prompt.offer("req", [], TOKENS, written=0, name="room", tokens=PROMPT)
    pull = decode.pull(room(prompt), into=INTO, skip_tokens=TOKENS, tokens=PROMPT)
    eventually(lambda: prompt.claimed("req"))
    write(prompt, TOKENS, attachment=b"more")
    assert (pull.result().attachment, pull.result().nbytes) == (b"more", 0)


def test_waits_are_bounded_in_time_and_number(keep, monkeypatch):
    monkeypatch.setattr(limits, "AWAITED_NAMES", 1)
    policy = IMPATIENT | {"name_timeout": 1.5}
    prompt, decode = keep(Prompt(policy=policy)), keep(Decode(policy=policy))
    result = decode.load(room(prompt), tokens=PROMPT)
    assert result.status is Status.WAIT_PROC_TIMEOUT and "has not been made" in result.message
    asked_for(prompt, 0)
    prompt.put(name="room", tokens=PROMPT)
    prompt.revoke("req", now=True)
    asked_for(prompt, 0)
    monkeypatch.setattr(limits, "AWAITED_NAMES", 0)
    assert "readers wait for names" in decode.load(room(prompt, "another"), tokens=PROMPT).message


def test_a_wait_ends_with_its_pull_or_its_prompt_side(prompt, decode):
    cancelled, orphan = (
        decode.pull(room(prompt), into=each, tokens=PROMPT) for each in (INTO, ELSEWHERE)
    )
    asked_for(prompt, 2)
    cancelled.cancel()
    assert cancelled.result().status is Status.REQUEST_ALREADY_COMPLETED
    prompt.close()
    assert orphan.result().recompute == range(TOKENS)


@pytest.mark.parametrize(
    "name",
    [
        OfferName(7, "room", 4),
        OfferName("127.0.0.1", "room", 4),
        OfferName("127.0.0.1:99999", "room", 4),
        OfferName("{}", "", 4),
        OfferName("{}", None, 4),
        OfferName("{}", "room", 0),
        OfferName("{}", "room", 2**64),
    ],
)
def test_a_malformed_name_is_a_result_and_no_exception(prompt, decode, name):
    address = prompt.address if name.address == "{}" else name.address
    result = decode.load(OfferName(address, name.name, name.num_tokens), tokens=PROMPT)
    assert result.status is Status.PARAM_INVALID and not decode.links


def test_only_an_allowed_address_is_dialled(keep, prompt):
    port = int(prompt.address.partition(":")[2])
    prompt.put(name="room", tokens=PROMPT)
    refused = keep(Decode(allow_dial=f"127.0.0.0/8:{port - 1}"))
    assert "allow_dial" in refused.load(room(prompt), tokens=PROMPT).message and not refused.links
    allowed = keep(Decode(allow_dial=[f"localhost:{port}"]))
    assert allowed.load(OfferName(f"localhost:{port}", "room", TOKENS), tokens=PROMPT).ok


@pytest.mark.parametrize("secret", [None, "open sesame"])
def test_an_invitation_brings_the_ticket_which_outlives_a_preemption(keep, secret):
    prompt, decode = keep(Prompt(secret=secret)), keep(Decode(secret=secret))
    holder = keep(pdkv.TicketHolder(secret=secret))
    invitation = json.loads(json.dumps(holder.invite()))
    assert holder.delivered(invitation) is None
    prompt.offer("req", [], TOKENS, written=0, invitation=invitation)
    ticket = eventually(lambda: holder.delivered(invitation))
    prompt.revoke("req", now=True)
    prompt.put(invitation=invitation)
    assert decode.load(ticket).ok
    holder.discard(invitation)
    eventually(lambda: holder.delivered(invitation) is None and not holder.stats()["holds"])


@pytest.mark.parametrize("first", ["aborted", "aborted, on the same engine", "still open"])
def test_a_repeated_prefill_delivers_its_ticket_too(keep, prompt, decode, first):
    invitation = decode.invite()
    failed = prompt.offer("first", [], TOKENS, written=0, invitation=invitation)
    eventually(lambda: decode.delivered(invitation) == failed)
    if first != "still open":
        prompt.abort("first")
    again = prompt if "same" in first else keep(Prompt())
    ticket = again.put(invitation=invitation)
    eventually(lambda: decode.delivered(invitation) == ticket)
    assert ticket.offer != failed.offer and decode.load(ticket).ok
    decode.discard(invitation)
    assert prompt.ends()["first"] == ("discarded" if first == "still open" else "revoked")
    eventually(lambda: not decode.stats()["holds"])


def test_an_invitation_takes_only_so_many_tickets(keep, prompt, decode, monkeypatch):
    monkeypatch.setattr(limits, "TICKETS_PER_INVITATION", 1)
    invitation, late = decode.invite(), keep(Prompt())
    ticket = prompt.put(invitation=invitation)
    eventually(lambda: decode.delivered(invitation))
    late.put(invitation=invitation)
    assert late.ends() == {"req": "discarded"} and decode.delivered(invitation) == ticket


@pytest.mark.parametrize("when", ["before", "after", "preempted"])
def test_a_discarded_invitation_ends_its_offer_in_mid_prefill(prompt, decode, when):
    invitation = decode.invite()
    if when != "before":
        prompt.offer("req", [], TOKENS, written=0, invitation=invitation)
        eventually(lambda: decode.delivered(invitation))
    if when == "preempted":
        prompt.revoke("req", now=True)
        prompt.ends()
    decode.discard(invitation)
    if when != "after":
        prompt.offer("req", [], TOKENS, written=0, invitation=invitation)
    assert prompt.ends()["req"] in ("discarded", "revoked")


def test_an_invitation_that_was_altered_is_not_dialled(keep, vacant):
    prompt, holder = keep(Prompt(secret="a")), keep(pdkv.TicketHolder(secret="a"))
    for wrong, words in (
        (holder.invite() | {"address": vacant}, "not signed"),
        (keep(pdkv.TicketHolder(secret="b")).invite(), "not signed"),
        ({"address": "here"}, "malformed invitation"),
    ):
        with pytest.raises(InvalidArgumentError, match=words):
            prompt.offer("req", BLOCKS, TOKENS, invitation=wrong)
