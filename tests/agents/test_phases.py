"""A pull is held up in one place for a known time, and that phase has at least that time."""

import time

import pytest

import pdkv
from pdkv import Status
from pdkv.sim import Fault, inject
from pdkv.wire.stats import PHASES
from tests.engines import Event, eventually
from tests.remote import Remote
from tests.sides import BLOCKS, ELSEWHERE, INTO, TOKENS, Decode, Prompt

HELD = 0.2


def phases(result):
    assert {"queue", "link", "claim", "read", "confirm"} <= result.phases.keys() <= set(PHASES)
    assert sum(result.phases.values()) == pytest.approx(result.seconds)
    assert min(result.phases.values()) >= 0
    return result.phases


def lines(caplog, words):
    return [each.getMessage() for each in caplog.records if words in each.getMessage()]


@pytest.mark.parametrize("path", ["direct", "staged"])
@pytest.mark.parametrize(("call", "phase"), [("link", "link"), ("pull", "read")])
def test_a_slow_call_of_the_library(keep, prompt, path, call, phase):
    with inject(Fault(call, delay=HELD, times=1)):
        result = keep(Decode(path=path)).load(prompt.put())
    assert phases(result)[phase] >= HELD


def test_a_prompt_side_that_is_slow_to_answer(keep):
    prompt, decode = keep(Remote(Prompt)), keep(Decode())
    decode.link([prompt.address])
    ticket = prompt.put()
    prompt.freeze()
    pull = decode.pull(ticket, into=INTO)
    eventually(lambda: decode.stats()["pulls_waiting"])
    time.sleep(HELD)
    prompt.thaw()
    assert phases(decode.sound(pull))["claim"] >= HELD


def test_a_pull_behind_another(prompt, decode):
    decode.stall(prompt.put())
    pull = decode.pull(prompt.put("next", ELSEWHERE), into=ELSEWHERE)
    eventually(lambda: prompt.stats()["claims_open"] == 2)
    time.sleep(2 * HELD)
    decode._stall.close()
    spent = phases(pull.result())
    assert spent["queue"] + spent["claim"] >= 2 * HELD and spent["queue"] > 0


@pytest.mark.parametrize("phase", ["device", "blocks"])
def test_a_destination_that_is_not_ready(prompt, decode, phase):
    event, pool = Event(), pdkv.BlockPool(8)
    taken = pool.allocate(8)
    terms = {"into": pool} if phase == "blocks" else {"into": INTO, "after": event}
    pull = decode.pull(prompt.put(), **terms)
    transfers = decode._node.puller.transfers
    eventually(lambda: [each._phases.current for each in list(transfers.values())] == [phase])
    time.sleep(HELD)
    event.set()
    pool.free(taken)
    assert phases(pull.result())[phase] >= HELD


def test_a_pause_before_another_try(keep, prompt):
    with inject(Fault("pull", Status.LINK_BUSY, times=1)):
        result = keep(Decode(policy={"backoff": 2 * HELD})).load(prompt.put())
    assert phases(result)["retry"] >= HELD  # the jitter takes off at most half


def test_a_pull_that_fails_or_never_starts_has_phases_too(prompt, decode):
    with inject(Fault("pull", Status.PARAM_INVALID, skip=1, landed=0.5)):
        assert phases(decode.load(prompt.put()))["cleanup"] > 0
    assert not any(phases(decode.pull("junk", into=INTO).result()).values())


def test_a_slow_pull_is_one_line_on_each_side_under_one_id(keep, caplog):
    prompt, decode = keep(Prompt(slow_pull=HELD)), keep(Decode(slow_pull=f"{HELD}s"))
    ticket = prompt.put("there")
    with inject(Fault("pull", delay=HELD, times=1)):
        result = decode.load(ticket, "there", request_id="here")
    offer = f"(offer {ticket.offer[:12]})"
    eventually(lambda: len(lines(caplog, offer)) == 2)
    here, there = sorted(lines(caplog, offer))
    assert here.startswith(f"request 'here' {offer}: slow pull from {prompt.address}: SUCCESS")
    assert all(f"{name} {seconds:.3f}" in here for name, seconds in result.phases.items())
    assert there.startswith(f"request 'there' {offer}: slow pull by 'here'")


def test_the_wait_for_a_prefill_is_neither_a_slow_pull_nor_the_links_time(keep, caplog):
    prompt, decode = keep(Prompt(slow_pull=3)), keep(Decode(slow_pull=3))
    decode.link([prompt.address])
    ticket = prompt.put(written=8)
    pull = decode.pull(ticket, into=INTO)
    eventually(lambda: decode.stats()["waves"])
    time.sleep(3.2)
    prompt.extend("req", BLOCKS, written=TOKENS)
    spent = phases(decode.sound(pull))
    assert spent["prefill"] > 0 and prompt.ends()
    assert decode.stats()["peers"][prompt.address]["phases"].keys() == spent.keys() - {"prefill"}
    prompt.close()
    decode.close()  # which writes out the log
    assert lines(caplog, "slow pull") == []
