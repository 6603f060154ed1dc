"""Overrides, deadlines, the breaker, and the codes that pdkv raises itself."""

import itertools

import pytest

import pdkv
from pdkv import Action, Status
from pdkv.sim import Fault, inject
from pdkv.wire.messages import Claim, Confirm
from tests.agents.relay import Relay
from tests.engines import eventually, holds
from tests.sides import ELSEWHERE, INTO, TOKENS, WAVE, Decode, Prompt, decisions


@pytest.mark.parametrize(
    ("status", "action", "loaded"),
    [
        (Status.LINK_BUSY, Action.RECOMPUTE, 2 * WAVE),
        (Status.LINK_BUSY, Action.RELINK, TOKENS),
        (Status.TIMEOUT, Action.QUARANTINE, 0),
        (Status.TIMEOUT, Action.RETRY, TOKENS),
        (Status.FAILED, Action.DEAD, 2 * WAVE),
        (Status.FEATURE_NOT_ENABLED, Action.INCREMENTAL, TOKENS),
        (Status.DEVICE_MEM_ERROR, Action.RECOMPUTE, 2 * WAVE),
    ],
    ids=str,
)
def test_a_policy_overrides_any_row(keep, prompt, status, action, loaded):
    decode = keep(Decode(policy={"actions": {status: action}}))
    with inject(Fault("pull", status, skip=2, times=1, landed=0.5)):
        result = decode.load(prompt.put())
    assert decisions(result) == [(status, action)] and result.loaded_tokens == loaded
    assert (decode.stats()["state"] == "dead") == (action is Action.DEAD)


@pytest.mark.parametrize("action", sorted(set(Action) - {Action.PROCEED}, key=str), ids=str)
def test_no_override_makes_an_ended_offer_count(keep, prompt, action):
    decode = keep(Decode(policy={"actions": {Status.KV_CACHE_NOT_EXIST: action}, "backoff": 0.001}))
    ticket = prompt.put()
    prompt.revoke("req")
    assert decode.load(ticket).recompute == range(TOKENS)


def test_progress_resets_the_count_of_attempts(keep, prompt):
    decode = keep(Decode(policy={"max_attempts": 2, "wave_blocks": 1}))
    every_other = [Fault("pull", Status.LINK_BUSY, skip=2 * n, times=1) for n in range(8)]
    with inject(*every_other):
        result = decode.load(prompt.put())
    assert result.ok and decisions(result) == [(Status.LINK_BUSY, Action.RETRY)] * 8


def test_the_backoff_grows(keep, prompt):
    decode = keep(Decode(policy={"backoff": 0.02}))
    with inject(Fault("pull", Status.LINK_BUSY, times=5)):
        times = [attempt.seconds for attempt in decode.load(prompt.put()).attempts]
    pauses = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert len(pauses) == 4 and all(pause >= 0.01 * 2**n for n, pause in enumerate(pauses))


def test_at_the_deadline_the_status_is_the_last_attempt_s(keep, prompt):
    decode = keep(Decode(policy={"max_attempts": 10**6}))
    decode.link([prompt.address])
    with inject(Fault("pull", Status.LINK_BUSY, skip=2)):
        result = decode.load(prompt.put(), timeout=2)
    assert result.status is Status.LINK_BUSY and "deadline" in result.message
    assert result.recompute == range(2 * WAVE, TOKENS) and result.seconds >= 2


def test_a_deadline_that_passes_during_a_read_is_a_timeout(decode, prompt):
    decode.link([prompt.address])
    decode.stall(prompt.put(), timeout=1)
    eventually(lambda: decode.stats()["decisions"])
    assert not decode.stalled.done()
    result = decode.resume()
    assert result.status is Status.TIMEOUT and 2 * WAVE <= result.loaded_tokens <= 3 * WAVE


def test_a_deadline_that_passes_in_the_queue_is_a_wait_timeout(decode, prompt):
    decode.stall(prompt.put())
    result = decode.load_beside(prompt.put("queued", ELSEWHERE), "queued", timeout=0.3)
    assert result.status is Status.WAIT_PROC_TIMEOUT and result.recompute == range(TOKENS)
    assert decode.resume().ok


def test_a_desk_that_does_not_answer_is_asked_again(keep, prompt):
    relay, decode = keep(Relay(prompt.address)), keep(Decode(policy={"call_timeout": 0.5}))
    relay.withhold(Claim)
    pull = decode.pull(relay.divert(prompt.put()), into=INTO)
    relay.next_kept()
    relay.withhold()
    result = decode.sound(pull)
    assert result.ok and (Status.WAIT_PROC_TIMEOUT, Action.RETRY) in decisions(result)


def test_a_wave_that_is_never_confirmed_does_not_count(keep, decode, prompt):
    relay = keep(Relay(prompt.address))
    relay.withhold(Confirm)
    pull = decode.pull(relay.divert(prompt.put()), into=INTO)
    relay.next_kept()
    pull.cancel()
    result = decode.sound(pull)
    assert result.nbytes and result.recompute == range(TOKENS)


def test_a_row_that_does_not_fit_staging_names_the_setting(keep):
    shape = {"head_dim": 128}
    prompt, decode = keep(Prompt(shape)), keep(Decode(shape, path="staged", staging_bytes=1024))
    result = decode.load(prompt.put())
    assert result.status is Status.BLOCKS_OUT_OF_MEMORY and "staging_bytes" in result.message
    assert result.recompute == range(TOKENS) and prompt.ends().keys() == {"req"}


def test_full_staging_is_out_of_memory_and_heals(keep):
    prompt = keep(Prompt(staging_bytes=8 * 512))  # eight blocks
    patient = {"call_timeout": 30, "pull_timeout": 60}
    hogs = [keep(Decode(path="staged", policy=patient)) for _ in range(3)]
    decode = keep(Decode(path="staged", policy={"call_timeout": 0.5, "max_attempts": 100}))
    with inject(*(Fault("pull", local=hog.cluster, pause=True) for hog in hogs)):
        ticket = prompt.put("shared", readers=None)
        hogging = [hog.pull(ticket, into=[n]) for hog in hogs for n in range(3)]
        eventually(lambda: prompt.stats()["staging_bytes_used"] == prompt.stats()["staging_bytes"])
        pull = decode.pull(prompt.put("req", ELSEWHERE), into=INTO)
        eventually(lambda: "DEVICE_OUT_OF_MEMORY/incremental" in decode.stats()["decisions"])
    assert decode.sound(pull).ok
    assert all(each.result().loaded_tokens == 4 for each in hogging)


def fail_three_pulls(decode, prompt):
    for number in range(3):
        assert not decode.load(prompt.put(f"failed-{number}")).ok


def test_a_peer_that_keeps_failing_trips_its_breaker_and_no_other(keep, prompt):
    decode, healthy = keep(Decode(policy={"backoff": 0.001})), keep(Prompt())
    with inject(Fault("link", Status.LINK_FAILED, peer=prompt.cluster)):
        fail_three_pulls(decode, prompt)
        result = decode.load(prompt.put())
        assert decisions(result) == [(Status.LINK_FAILED, Action.RECOMPUTE)]
        assert "breaker" in result.message and decode.stats()["open_breakers"] == 1
        assert len(prompt.ends(4)) == 4
        assert decode.load(healthy.put()).ok
    eventually(lambda: not decode.stats()["open_breakers"])
    assert decode.load(prompt.put()).ok


def test_a_new_incarnation_is_let_past_the_breaker(keep, prompt):
    decode = keep(Decode(policy={"backoff": 0.001}))
    with inject(Fault("link", Status.LINK_FAILED, peer=prompt.cluster)):
        fail_three_pulls(decode, prompt)
        prompt.close()
        assert decode.load(keep(Prompt(listen=prompt.address)).put()).ok
    assert not decode.stats()["open_breakers"]


def test_bad_tickets_do_not_trip_a_healthy_peer_s_breaker(decode, prompt):
    spent = prompt.put()
    assert decode.load(spent).ok
    for _ in range(5):
        for change in {}, {"offer": "ab"}, {"incarnation": "ab"}, {"num_tokens": 4}:
            assert not decode.load(spent.to_dict() | change).ok
    assert decode.load(prompt.put()).ok and decode.library().link_calls == (1,)


def test_quarantine_voids_every_running_pull_from_the_peer_and_trips_at_once(keep, decode, prompt):
    healthy, pool = keep(Prompt()), pdkv.BlockPool(2)
    pool.allocate(1)
    waiting = decode.pull(prompt.put("waiting", ELSEWHERE, 8), into=pool)
    eventually(lambda: holds(decode.cache, "waiting", [1], range(4)))
    faults = Fault("pull", Status.SUSPECT_REMOTE_ERROR, times=1), Fault("link", Status.LINK_FAILED)
    with inject(*faults):
        assert not decode.pull(prompt.put(), into=INTO).result().ok
        assert waiting.result().status is Status.SUSPECT_REMOTE_ERROR
        assert waiting.result().recompute == range(8) and pool.available == 1
        assert "breaker" in decode.load(prompt.put("refused")).message
    assert decode.load(healthy.put()).ok
    eventually(lambda: not decode.stats()["open_breakers"])
    assert decode.load(prompt.put("later"), "later").ok
