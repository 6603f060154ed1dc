"""An offer with several readers is held for as long as any of them needs it."""

import pytest

import pdkv
from tests.engines import Event, eventually
from tests.sides import ELSEWHERE, INTO, PATIENCE, Decode, Prompt

several_readers = pytest.mark.parametrize(
    "terms", [{"readers": 2}, {"readers": None, "linger": 0.5}], ids=["two", "lingering"]
)


@pytest.fixture
def prompt(keep):
    return keep(Prompt(lease=1, policy={"call_timeout": 0.5}))


def a_lease_passes(prompt):
    prompt.put("clock", [0], 4)
    assert prompt.ends() == {"clock": "expired"}


@several_readers
@pytest.mark.parametrize("first", ["is pulled", "is cancelled", "is discarded"])
def test_the_end_of_one_request_leaves_the_other_s_hold(prompt, decode, first, terms):
    ticket = prompt.put(**terms)
    decode.hold(ticket)
    decode.hold(ticket)
    if first == "is pulled":
        assert decode.load(ticket).ok
    elif first == "is cancelled":
        pull = decode.pull(ticket, into=INTO, after=Event())
        pull.cancel()
        assert not pull.result().ok
    else:
        decode.discard(ticket)
    a_lease_passes(prompt)
    assert decode.load(ticket).ok
    assert prompt.ends().keys() == {"req"} and not decode.stats()["holds"]


@several_readers
def test_a_pull_that_waits_keeps_the_offer_after_its_twin_has_ended(prompt, decode, terms):
    ticket, device = prompt.put(**terms), Event()
    waiting = decode.pull(ticket, into=INTO, after=device, timeout=PATIENCE)
    eventually(lambda: decode.stats()["holds"])
    assert decode.load_beside(ticket).ok and decode.stats()["holds"]
    a_lease_passes(prompt)
    device.set()
    assert decode.sound(waiting).ok and prompt.ends() == {"req": "pulled"}


def test_more_holds_than_readers_are_repeats(keep, decode):
    prompt = keep(Prompt(lease="5m"))
    ticket = prompt.put()
    for _ in range(3):
        decode.hold(ticket)
    decode.discard(ticket)
    assert prompt.ends() == {"req": "discarded"} and not decode.stats()["holds"]


def test_an_offer_expires_if_its_second_reader_never_comes(prompt, decode):
    ticket = prompt.put(readers=2)
    decode.hold(ticket)
    assert decode.load(ticket).ok and prompt.ends() == {"req": "expired"}


def hold_for_certain(prompt, decode, ticket):
    decode.hold(ticket)
    assert decode.load(prompt.put("later", ELSEWHERE), "later").ok and prompt.ends()


def test_a_scheduler_s_discard_after_its_ranks_pull_takes_no_other_engine_s_seat(keep, decode):
    prompt = keep(Prompt())
    scheduler, other = keep(pdkv.TicketHolder()), keep(Decode())
    ticket = prompt.put(readers=2)
    scheduler.hold(ticket)
    assert decode.load(ticket).ok
    scheduler.discard(ticket)
    scheduler.discard(prompt.put("later", ELSEWHERE))
    assert prompt.ends() == {"later": "discarded"}
    assert other.load(ticket).ok and prompt.ends() == {"req": "pulled"}


@pytest.mark.parametrize("holder", ["pulls", "discards", "vanishes"])
def test_a_discard_leaves_the_offer_to_an_engine_that_holds_it(keep, prompt, decode, holder):
    ticket = prompt.put()
    hold_for_certain(prompt, decode, ticket)
    keep(pdkv.TicketHolder()).discard(ticket)
    a_lease_passes(prompt)
    if holder == "pulls":
        assert decode.load(ticket).ok
    elif holder == "discards":
        decode.discard(ticket)
    else:
        decode.close()
    assert prompt.ends() == {"req": "pulled" if holder == "pulls" else "discarded"}
