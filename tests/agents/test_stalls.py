"""Peers that fall silent for longer than all of a pull's tries, and than a lease, and come back."""

import time

import pytest

import pdkv
from pdkv import Action, Status
from pdkv.settings import limits
from pdkv.sim import Fault, inject
from tests.agents.test_names import PROMPT
from tests.engines import eventually
from tests.remote import Remote
from tests.sides import (
    BACKENDS,
    ELSEWHERE,
    INTO,
    PATIENCE,
    TOKENS,
    Decode,
    Desk,
    Prompt,
    RankSide,
    decisions,
    health,
    shard,
)

POLICY = {"call_timeout": 0.25, "heartbeat": 0.25, "max_attempts": 3}
LONG = 1000  # seconds


def outlast(decode, pull, tries=8):
    """Wait until the pull has failed more often than it has tries, which takes over a lease."""
    eventually(lambda: pull.done() or sum(decode.stats()["decisions"].values()) >= tries)
    assert not pull.done(), pull.result()


@pytest.mark.parametrize("path", ["direct", "staged"])
@pytest.mark.parametrize("stage", ["greeting", "claim", "read", "name"])
def test_a_pull_waits_for_a_frozen_engine_as_long_as_its_caller_allows(
    keep, monkeypatch, path, stage
):
    monkeypatch.setenv("PDKV_SIM_TRANSPORT", "tcp")  # whose reads stop with their peer
    prompt = keep(Remote(Prompt, lease=1.5, policy=POLICY))
    decode = keep(Decode(policy=POLICY, path=path))
    if stage in ("claim", "read"):
        decode.link([prompt.address])
    ticket = prompt.put(name="room", tokens=PROMPT)
    if stage == "read":
        decode.stall(ticket, timeout=LONG)
        prompt.freeze()
        decode.go_on()
        pull = decode.stalled
    else:
        prompt.freeze()
        wanted = pdkv.OfferName(prompt.address, "room", TOKENS) if stage == "name" else ticket
        pull = decode.pull(wanted, into=INTO, tokens=PROMPT, timeout=LONG)
    outlast(decode, pull)
    prompt.thaw()
    assert decode.sound(pull).ok and prompt.ends() == {"req": "pulled"}


@pytest.mark.parametrize("backend", BACKENDS)
def test_pulls_that_gave_up_on_a_silent_peer_are_not_held_against_it(keep, backend):
    settings = {"policy": POLICY, "backend_options": BACKENDS[backend]}
    prompt, decode = keep(Remote(Prompt, **settings)), keep(Decode(**settings))
    assert decode.load(prompt.put()).ok
    tickets = [prompt.put(f"r{n}", [n], 4) for n in range(4)]
    prompt.freeze()
    pulls = [decode.pull(ticket, into=[n], timeout=2) for n, ticket in enumerate(tickets)]
    for result in (pull.result() for pull in pulls):
        assert result.status in (Status.WAIT_PROC_TIMEOUT, Status.LINK_FAILED) and result.mendable
        assert result.seconds >= 2 and prompt.address in result.message
    stats = decode.stats()
    assert stats["peers"][prompt.address]["failure"] and not stats["open_breakers"]
    prompt.thaw()
    assert decode.load(prompt.put("new", ELSEWHERE), "new").ok


def test_a_request_that_waits_in_a_queue_keeps_its_offer_through_a_stall(keep):
    prompt, decode = keep(Remote(Prompt, lease=1, policy=POLICY)), keep(Decode(policy=POLICY))
    held, clock = prompt.put(), prompt.put("clock", ELSEWHERE)
    decode.hold(held)
    prompt.freeze()
    outlast(decode, decode.pull(clock, into=ELSEWHERE[:1], timeout=LONG))
    prompt.thaw()
    prompt.put("unheld", [0], 4)
    assert prompt.ends(2) == {"clock": "pulled", "unheld": "expired"}
    assert decode.load(held).ok


@pytest.mark.parametrize("held", [False, True])
def test_an_offer_that_lingers_outlasts_a_stall(keep, held):
    prompt, decode = keep(Remote(Prompt, lease=1.5, policy=POLICY)), keep(Decode(policy=POLICY))
    ticket = prompt.put(readers=None, linger=0.01 if held else 1.5)
    for _ in range(2 * held):
        decode.hold(ticket)
    assert decode.load(ticket).ok
    prompt.freeze()
    decode.wipe()
    pull = decode.pull(ticket, into=INTO, timeout=LONG)
    outlast(decode, pull)
    prompt.thaw()
    assert decode.sound(pull).ok


def test_pulls_that_join_a_silence_midway_lose_no_try_by_it(keep):
    prompt, decode = keep(Remote(Prompt)), keep(Decode(policy=POLICY | {"max_attempts": 1}))
    tickets, pulls = [prompt.put(f"r{n}", [n], 4) for n in range(8)], []
    prompt.freeze()
    for block, ticket in enumerate(tickets):
        pulls.append(decode.pull(ticket, into=[block], timeout=LONG))
        time.sleep(0.07)
    outlast(decode, pulls[-1], tries=24)
    prompt.thaw()
    assert [pull.result().message for pull in pulls] == [""] * 8


def test_an_open_breaker_does_not_cut_a_silence_short(keep):
    prompt, decode = keep(Remote(Prompt)), keep(Decode(policy=POLICY | {"breaker_failures": 1}))
    first, second = prompt.put("first"), prompt.put("req", ELSEWHERE)
    with inject(Fault("link", Status.LINK_FAILED)):
        assert not decode.load(first).ok and decode.stats()["open_breakers"]
        prompt.freeze()
    pull = decode.pull(second, into=INTO, timeout=LONG)
    outlast(decode, pull)
    prompt.thaw()
    assert decode.sound(pull).ok


def test_a_discard_by_name_outlasts_a_stall(keep):
    prompt, decode = keep(Remote(Prompt, lease="5m")), keep(Decode(policy=POLICY))
    prompt.put(name="room", tokens=PROMPT)
    clock = prompt.put("clock", ELSEWHERE)
    prompt.freeze()
    decode.discard(pdkv.OfferName(prompt.address, "room", TOKENS), tokens=PROMPT)
    outlast(decode, decode.pull(clock, into=INTO, timeout=LONG), tries=3)
    prompt.thaw()
    assert prompt.ends(2) == {"req": "discarded", "clock": "pulled"}


def test_one_frozen_rank_does_not_cost_its_engine_s_offers(keep):
    ranks = keep(RankSide(shard(0, 2))), keep(Remote(RankSide, shard(1, 2)))
    desk, decode = keep(Desk.over(ranks, policy=POLICY)), keep(Decode(policy=POLICY))
    ticket = desk.put()
    ranks[1].freeze()
    pull = decode.pull(ticket, into=INTO, timeout=LONG)
    eventually(lambda: health(desk) == "rank_missing")
    outlast(decode, pull)
    ranks[1].thaw()
    assert decode.sound(pull).ok and desk.ends() == {"req": "pulled"}
    eventually(lambda: not health(desk))


@pytest.mark.parametrize(
    ("call", "status"), [("pull", Status.TIMEOUT), ("link", Status.LINK_FAILED)], ids=str
)
def test_a_fabric_that_is_silent_costs_only_time_too(keep, prompt, call, status):
    decode = keep(Decode(policy=POLICY))
    with inject(Fault(call, status, delay=0.2, times=5)):
        result = decode.load(prompt.put(), timeout=PATIENCE)
    assert result.ok and [attempt.status for attempt in result.attempts].count(status) == 5


def test_a_policy_may_give_up_at_the_first_silence(keep):
    impatient = POLICY | {"actions": {Status.WAIT_PROC_TIMEOUT: Action.RECOMPUTE}}
    prompt, decode = keep(Remote(Prompt)), keep(Decode(policy=impatient))
    ticket = prompt.put()
    decode.link([prompt.address])
    prompt.freeze()
    result = decode.load(ticket, timeout=LONG)
    assert decisions(result) == [(Status.WAIT_PROC_TIMEOUT, Action.RECOMPUTE)]


@pytest.mark.parametrize("call", ["link", "pull"])
def test_an_open_breaker_fails_no_pull_once_its_peer_works(keep, prompt, call):
    decode = keep(Decode(policy={"backoff": 0.001}))
    with inject(Fault(call, Status.FAILED)):
        results = [decode.load(prompt.put(f"failed-{number}")) for number in range(6)]
    assert any("breaker" in result.message for result in results)
    assert decode.load(prompt.put()).ok and not decode.stats()["open_breakers"]


@pytest.mark.parametrize(
    "status", [Status.LINK_BUSY, Status.DEVICE_OUT_OF_MEMORY, Status.OUT_OF_MEMORY], ids=str
)
def test_a_full_queue_or_pool_opens_no_breaker(keep, prompt, status):
    decode = keep(Decode(policy={"backoff": 0.001, "breaker_failures": 1}))
    with inject(Fault("pull", status)):
        assert decode.load(prompt.put()).status is status
    assert not decode.stats()["peers"][prompt.address]["failure"]


@pytest.mark.parametrize("limit", ["AWAITED_NAMES", "PULLS", "PEERS"])
def test_a_limit_opens_no_breaker(keep, prompt, monkeypatch, limit):
    decode = keep(Decode(policy={"backoff": 0.001, "breaker_failures": 1}))
    with monkeypatch.context() as patch:
        patch.setattr(limits, limit, 0)
        result = decode.load(pdkv.OfferName(prompt.address, "room", TOKENS), tokens=PROMPT)
    assert "limit" in result.message and not decode.stats()["open_breakers"]
    assert decode.load(prompt.put()).ok


def test_a_failure_says_whether_another_prefill_may_mend_it(keep, prompt, decode):
    spent = prompt.put()
    assert not decode.load(spent).mendable
    revoked = prompt.put("revoked")
    prompt.revoke("revoked")
    gone = keep(Prompt())
    orphan = gone.put()
    gone.close()
    for ticket in spent, revoked, orphan:
        assert decode.load(ticket).mendable

    lasting = [
        decode.load("not a ticket"),
        decode.load(prompt.put("tokens", tokens=PROMPT), tokens=PROMPT[::-1]),
        decode.load(prompt.put("weights", identity={"weights": "1"}), identity={"weights": "2"}),
        decode.load(keep(Prompt({"head_dim": 16})).put()),
        keep(Decode(secret="x" * 32)).load(prompt.put("unsigned")),
        decode.load(prompt.put("long"), "long", into=INTO[:2]),
    ]
    assert [(result.ok, result.mendable) for result in lasting] == [(False, False)] * len(lasting)
