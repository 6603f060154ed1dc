"""Each reason for ill health, seen from inside and through the control port; and the log."""

import contextlib
import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import pdkv
from pdkv import Status
from pdkv.core.health import is_about_a_peer
from pdkv.driver.client import ControlClient
from pdkv.sim import Fault, inject
from pdkv.wire.messages import Health, Inspect, Refusal
from tests.engines import eventually
from tests.remote import Remote
from tests.sides import INTO, PATIENCE, Decode, Desk, Prompt, RankSide, health, shard

QUICK = {"heartbeat": 0.05}


def ask(agent, **settings):
    with contextlib.closing(ControlClient(pdkv.Settings.load(**settings))) as client:
        return client.ask([agent.address], Inspect())[0]


def ails(agent, reason):
    """Wait for the reason, and check that the control port gives it too."""
    eventually(lambda: health(agent) == reason)
    with pytest.raises(pdkv.AgentUnhealthyError) as raised:
        agent.check_health()
    error, told = raised.value, ask(agent).health
    assert json.loads(json.dumps(error.details)) == error.details
    assert (told.reason, told.details.keys()) == (reason, error.details.keys())
    return error


def recovers(agent):
    eventually(lambda: not health(agent))
    assert ask(agent).health.reason == ""


@pytest.fixture(params=["prompt", "decode", "rank", "desk", "holder"])
def agent(request, keep):
    make = {
        "prompt": Prompt,
        "decode": Decode,
        "rank": RankSide,
        "desk": lambda: Desk.over([keep(RankSide())]),
        "holder": lambda: pdkv.TicketHolder.for_ranks([keep(Decode()).address]),
    }
    return keep(make[request.param]())


def test_every_role_drains_sleeps_wakes_and_dies(agent):
    recovers(agent)
    assert ask(agent).stats.to_dict() == json.loads(json.dumps(agent.stats()))
    assert agent.drain()
    assert type(ails(agent, "draining")) is pdkv.AgentUnhealthyError
    agent.wake()
    recovers(agent)
    agent.sleep()
    assert type(ails(agent, "sleeping")) is pdkv.AgentSleepingError
    agent.wake()
    recovers(agent)
    agent.close()
    with pytest.raises(pdkv.AgentDeadError, match="closed"):
        agent.check_health()
    assert agent.stats()["state"] == "dead"


def test_a_device_fault_is_death_and_the_control_port_still_says_why(prompt, decode):
    with inject(Fault("pull", Status.DEVICE_MEM_ERROR)), contextlib.suppress(pdkv.AgentDeadError):
        decode.load(prompt.put())
    with pytest.raises(pdkv.AgentDeadError) as raised:
        decode.check_health()
    assert raised.value.status is Status.DEVICE_MEM_ERROR
    told = ask(decode).health
    assert (told.reason, told.details) == ("dead", {"status": "DEVICE_MEM_ERROR"})


def test_a_call_that_overruns_is_a_stuck_worker_until_it_returns(keep, prompt):
    decode = keep(Decode(policy={"call_timeout": 1}))
    decode.stall(prompt.put())
    details = ails(decode, "stuck_worker").details
    assert details["call"] == "ReadBlocks" and details["seconds"] >= 2
    assert decode.resume().ok
    recovers(decode)


@pytest.mark.parametrize("skip", [0, 1], ids=["the first read", "a later one"])
def test_a_stuck_first_read_is_taken_for_a_peer_s_trouble(keep, prompt, skip):
    decode = keep(Decode(policy={"call_timeout": 0.5}))
    with inject(Fault("pull", skip=skip, times=1, pause=True)):
        pull = decode.pull(prompt.put(), into=INTO)
        error = ails(decode, "stuck_worker")
    assert is_about_a_peer(Health(error.reason, "", error.details)) == (skip == 0)
    assert pull.result().ok


@pytest.mark.parametrize("role", ["prompt", "decode"])
def test_a_killed_rank_is_missing_until_it_is_back(keep, role):
    make, watch = (RankSide, Desk.over) if role == "prompt" else (Decode, holder_over)
    ranks = [keep(make(shard(0, 2))), keep(Remote(make, shard(1, 2)))]
    engine = keep(watch(ranks, policy=QUICK))
    recovers(engine)
    ranks[1].kill()
    assert list(ails(engine, "rank_missing").details["ranks"]) == [ranks[1].address]
    keep(make(shard(1, 2), listen=ranks[1].address))
    recovers(engine)


def holder_over(ranks, **settings):
    return pdkv.TicketHolder.for_ranks([rank.address for rank in ranks], **settings)


def test_a_frozen_rank_is_missing_until_it_thaws(keep):
    rank = keep(Remote(RankSide))
    desk = keep(Desk.over([rank], policy=QUICK | {"call_timeout": 0.7}))
    rank.freeze()
    assert "no answer" in ails(desk, "rank_missing").details["ranks"][rank.address]
    rank.thaw()
    recovers(desk)


def test_no_peer_is_reachable_only_when_the_last_has_gone(keep, decode):
    holder = keep(holder_over([decode], policy=QUICK))
    first, last = keep(Remote(Prompt)), keep(Remote(Prompt))
    decode.link([first.address, last.address])
    first.kill()
    eventually(lambda: decode.links == [last.address])
    recovers(decode)
    last.kill()
    assert set(ails(decode, "no_peer_reachable").details["peers"]) == {first.address, last.address}
    assert ails(holder, "no_peer_reachable").details["rank"] == decode.address
    keep(Prompt(listen=last.address))
    recovers(decode)  # with no request to prompt it
    recovers(holder)


@pytest.mark.parametrize("side", ["prompt", "decode"])
def test_threads_that_ask_without_a_pause_stop_no_pull(prompt, decode, side):
    agent = prompt if side == "prompt" else decode
    enough = threading.Event()

    def keep_asking():
        while not enough.is_set():
            agent.stats()

    with ThreadPoolExecutor(32) as threads:
        askers = [threads.submit(keep_asking) for _ in range(32)]
        try:
            for request in "abc":
                assert decode.load(prompt.put(request), request).ok
        finally:
            enough.set()
    assert [asker.exception() for asker in askers] == [None] * 32


def test_health_and_stats_are_behind_the_secret(keep):
    prompt = keep(Prompt(secret="right"))
    assert ask(prompt, secret="right").stats.role == "prompt"
    assert isinstance(ask(prompt, secret="wrong"), Refusal)
    assert isinstance(ask(prompt), Refusal)


def logged(caplog, request):
    records = [record for record in caplog.records if repr(request) in record.getMessage()]
    assert {record.name for record in records} <= {"pdkv"}
    return [(record.levelname, record.getMessage()) for record in records]


def test_each_decision_is_one_line_with_the_request_id(prompt, decode, caplog):
    caplog.set_level(logging.INFO, "pdkv")
    name = "a\nb \x1b[2J %s"
    assert decode.load(prompt.put("clean"), "clean", request_id="clean").ok
    with inject(Fault("pull", Status.TIMEOUT, times=1)):
        result = decode.pull(prompt.put(), into=INTO[:2], request_id=name).result()
    eventually(lambda: len(logged(caplog, name)) == len(result.attempts))
    (retry_level, retry), (last_level, last) = logged(caplog, name)
    assert retry_level == "INFO" and "TIMEOUT -> relink" in retry and prompt.address in retry
    assert last_level == "WARNING" and "SEQ_LEN_OVER_LIMIT -> give up" in last
    assert all(record.getMessage().isprintable() for record in caplog.records)
    assert logged(caplog, "clean") == []


def test_an_expiry_and_a_fault_report_are_logged_with_the_request_id(keep, prompt, decode, caplog):
    hasty = keep(Prompt(lease=0.01))
    hasty.put("forgotten")
    assert hasty.released(PATIENCE)
    ((level, line),) = eventually(lambda: logged(caplog, "forgotten"))
    assert level == "WARNING" and "expired" in line

    with inject(Fault("pull", Status.FAILED, times=1)):
        assert decode.load(prompt.put(), request_id="unlucky").ok
    ((level, line),) = eventually(lambda: logged(caplog, "unlucky"))
    assert level == "ERROR"
    assert [json.loads(line.removeprefix("fault report: "))] == decode.stats()["fault_reports"]


def test_the_role_that_an_agent_shows_is_only_a_label(prompt, decode):
    prompt.show_role("both")
    assert prompt.stats()["role"] == "both" and decode.load(prompt.put()).ok
    with pytest.raises(pdkv.InvalidArgumentError, match=r"role.*'prompt', 'decode' or 'both'"):
        prompt.show_role("prefill")
