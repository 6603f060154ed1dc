"""Every refused ticket or link has one cause, which is counted, and logged at a bounded rate."""

import pytest

import pdkv
from pdkv.core.runtime import BURST
from tests.engines import eventually
from tests.sides import INTO, TOKENS, Decode, Prompt, health
from tests.tools.monitor.tools import NASTY, Impostor

PROMPT = list(range(TOKENS))
OURS = {"tokens": PROMPT, "identity": {"weights": "v1", "media": "a cat"}}
# What makes the ticket from a prompt agent that has the secret "ours", and words of the message.
ON_ARRIVAL = {
    "missing": (lambda prompt: None, "there is none"),
    "malformed": (lambda prompt: {"address": f"{NASTY}\ud800" * 1000}, "malformed ticket"),
    "version": (lambda prompt: prompt.put(**OURS).to_dict() | {"version": 9}, "format version 9"),
    "signature": (lambda prompt: prompt.put(**OURS).to_dict() | {"num_tokens": 9}, "not signed"),
    "other_tokens": (lambda prompt: prompt.put(tokens=PROMPT[::-1]), "other tokens"),
    "other_media": (
        lambda prompt: prompt.put(tokens=PROMPT, identity={"media": "a dog"}),
        "'media' differs",
    ),
    "other_model": (
        lambda prompt: prompt.put(tokens=PROMPT, identity={"weights": "v2"}),
        "'weights' differs",
    ),
}


def refused(agent):
    return agent.stats()["refused_tickets"]


def warnings(caplog, words):
    return [each.getMessage() for each in caplog.records if words in each.getMessage()]


@pytest.mark.parametrize("cause", ON_ARRIVAL)
def test_check_and_pull_give_the_same_one_cause(keep, caplog, cause):
    make, words = ON_ARRIVAL[cause]
    ticket, decode, told = make(keep(Prompt(secret="ours"))), keep(Decode(secret="ours")), []
    terms = OURS | {"request_id": "chat"}
    assert decode.check(ticket, **terms, on_refusal=lambda *why: told.append(why)) is None
    assert refused(decode) == {cause: 1} and told[0][0] == cause and words in told[0][1]
    (line,) = warnings(caplog, "'chat'")
    assert f"refused ({cause})" in line and line.isprintable()

    assert not decode.pull(ticket, into=INTO, **terms).result().ok
    stats = decode.stats()
    message = stats["last_refusals"][cause]["message"]
    assert stats["refused_tickets"] == {cause: 2}
    assert words in message and message.isprintable() and len(message) < 1000
    assert not health(decode)  # or any API client could take an engine out of service


def test_the_prompt_side_counts_the_readers_that_it_turns_away(prompt, decode, caplog):
    ticket = prompt.put(identity={"weights": "v1"})
    assert not decode.load(ticket, request_id="chat", identity={"weights": "v2"}).ok
    assert refused(prompt) == refused(decode) == {"other_model": 1}
    eventually(lambda: len(warnings(caplog, f"(offer {ticket.offer[:12]})")) == 2)


def test_an_offer_that_is_gone_is_expired_and_one_that_was_read_is_spent(prompt, decode):
    ticket = prompt.put()
    assert decode.load(ticket).ok and prompt.ends() and not refused(decode)
    assert not decode.load(ticket).ok and refused(decode) == {"spent": 1}
    ticket = prompt.put()
    prompt.revoke("req")
    assert not decode.load(ticket).ok and refused(decode) == {"spent": 1, "expired": 1}
    assert decode.stats()["peers"][prompt.address]["failed"] == 0  # the link did no wrong


def test_a_cancelled_pull_is_no_refusal_and_no_failure_of_its_link(prompt, decode):
    pull = decode.pull(prompt.offer("req", [], TOKENS, written=0), into=INTO)
    eventually(lambda: prompt.stats()["claims_open"])
    pull.cancel()
    assert not pull.result().ok and not refused(decode)
    assert decode.stats()["peers"][prompt.address]["failed"] == 0


def test_a_flood_of_bad_tickets_is_all_counted_and_hides_no_other_cause(decode, caplog):
    for _ in range(500):
        decode.check("junk")
    decode.check(None)
    assert refused(decode) == {"malformed": 500, "missing": 1}
    assert BURST <= len(warnings(caplog, "(malformed)")) < 2 * BURST
    assert len(warnings(caplog, "(missing)")) == 1


def test_a_wrong_secret_shows_when_the_router_carries_no_ticket(keep):
    prompt, decode = keep(Prompt(secret="one")), keep(Decode(secret="another"))
    with pytest.raises(pdkv.InvalidArgumentError, match="not signed"):
        prompt.put(invitation=decode.invite())
    assert refused(prompt) == {"signature": 1}

    name = pdkv.OfferName(prompt.address, "room", TOKENS)
    assert not decode.pull(name, into=INTO, tokens=range(TOKENS)).result().ok
    assert list(decode.stats()["refused_links"]) == ["signature"]
    assert health(decode) == "peer_incompatible"


def test_a_peer_of_another_protocol_is_a_refused_link(keep, decode):
    with pytest.raises(pdkv.LinkError):
        decode.link([keep(Impostor().from_the_future()).address])
    assert decode.stats()["refused_links"] == {"version": 1}


def test_a_mismatch_shows_on_both_sides_and_ends_when_the_peer_is_replaced(keep):
    wrong, decode = keep(Prompt({"model": "a"})), keep(Decode({"model": "b"}))
    with pytest.raises(pdkv.LinkError):
        decode.link([wrong.address])
    eventually(lambda: health(wrong) == health(decode) == "peer_incompatible")
    assert wrong.stats()["refused_links"] == decode.stats()["refused_links"] == {"other_model": 1}
    assert keep(Decode({"model": "a"})).load(wrong.put()).ok

    wrong.close()
    right = keep(Prompt({"model": "b"}, listen=wrong.address))
    assert decode.load(right.put()).ok
    assert not health(decode)
