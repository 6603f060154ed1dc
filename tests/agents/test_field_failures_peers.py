"""Ways in which P/D systems have been hurt by peers that restart, stall or leave."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import pdkv
from pdkv import Status
from pdkv.sim import Fault, inject
from tests.engines import eventually
from tests.remote import Remote
from tests.sides import ELSEWHERE, INTO, PATIENCE, TOKENS, WAVE, Decode, Prompt, health


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_restarted_prompt_side_is_relinked_and_its_old_tickets_fail(keep, monkeypatch, transport):
    monkeypatch.setenv("PDKV_SIM_TRANSPORT", transport)
    first, decode = keep(Remote(Prompt)), keep(Decode())
    assert decode.load(first.put("first"), "first").ok
    old = first.put()
    first.kill()
    second = keep(Prompt(listen=first.address))
    second.prefill("another request", list(range(32)), 128)
    new = second.put("new", ELSEWHERE)
    result = decode.load(old)
    assert result.status is Status.KV_CACHE_NOT_EXIST and "restarted" in result.message
    assert decode.load(new, "new").ok and decode.linked_clusters() == {second.cluster}


def test_a_restarted_decode_side_needs_nothing_of_the_prompt_side(keep):
    prompt, first = keep(Prompt()), keep(Remote(Decode))
    assert first.load(prompt.put()).ok
    first.kill()
    result = keep(Decode(listen=first.address)).load(prompt.put())
    assert result.ok and not result.attempts


@pytest.mark.parametrize("status", [Status.FAILED, Status.TIMEOUT], ids=str)
def test_one_failed_copy_bans_no_peer(keep, status):
    prompt, decode = keep(Prompt()), keep(Decode(policy={"backoff": 0.001}))
    for _ in range(4):
        with inject(Fault("pull", status)):
            assert decode.load(prompt.put("failed")).status is status
        assert decode.load(prompt.put()).ok and len(prompt.ends(2)) == 2


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_frozen_peer_s_pulls_end_and_the_others_do_not_wait(keep, monkeypatch, transport):
    monkeypatch.setenv("PDKV_SIM_TRANSPORT", transport)
    frozen, healthy = keep(Remote(Prompt)), keep(Prompt())
    decode = keep(Decode(policy={"call_timeout": PATIENCE}))
    ticket = frozen.put()
    decode.link([frozen.address])
    frozen.freeze()
    stuck = decode.pull(ticket, into=INTO, timeout=1000)
    for _ in range(20):
        assert decode.load_beside(healthy.put()).ok
    assert not stuck.done()

    result = decode.load_beside(ticket, timeout=0.3)
    assert result.status is Status.WAIT_PROC_TIMEOUT and frozen.address in result.message
    frozen.thaw()
    assert decode.sound(stuck).ok


def test_a_peer_that_freezes_under_a_read_times_out(keep, monkeypatch):
    monkeypatch.setenv("PDKV_SIM_TRANSPORT", "tcp")
    frozen, decode = keep(Remote(Prompt)), keep(Decode(policy={"call_timeout": 1}))
    decode.link([frozen.address])
    decode.stall(frozen.put(), reused=True, timeout=3)
    frozen.freeze()
    result = decode.resume()
    assert not result.ok and WAVE <= result.loaded_tokens <= 2 * WAVE
    assert result.nbytes == 4 * decode.cache.block_bytes and decode.stats()["state"] == "ready"


def test_a_link_that_stays_in_preparing_holds_up_only_its_own_pulls(keep):
    stuck, healthy, decode = keep(Prompt()), keep(Prompt()), keep(Decode())
    with inject(Fault("link", peer=stuck.cluster, hang=True)) as faults:
        pull = decode.pull(stuck.put(), into=INTO, timeout=1)
        faults.wait_paused(PATIENCE)
        assert decode.load_beside(healthy.put()).ok
        assert decode.sound(pull).recompute == range(TOKENS) and stuck.ends().keys() == {"req"}


def test_a_link_that_stays_in_preparing_fails_no_pull_that_started_with_it(keep):
    fleet, decode = [keep(Prompt()) for _ in range(9)], keep(Decode(policy={"call_timeout": 1}))
    with inject(Fault("link", peer=fleet[4].cluster, hang=True)):
        tickets = [prompt.put("req", [0], 4) for prompt in fleet]
        pulls = [decode.pull(ticket, into=[n]) for n, ticket in enumerate(tickets)]
        stuck = pulls.pop(4)
        assert [pull.result().status for pull in pulls] == [Status.SUCCESS] * 8
        stuck.cancel()


@pytest.mark.parametrize("kind", [Prompt, Decode])
@pytest.mark.parametrize("call", ["init", "register"])
def test_a_local_fault_stops_the_start_and_says_what_to_do(kind, call):
    with inject(Fault(call, Status.FAILED)), pytest.raises(pdkv.PdkvError) as caught:
        kind()
    assert f"FAILED on {call}" in str(caught.value) and "pdkv doctor" in str(caught.value)


def test_a_first_link_that_fails_costs_one_request_and_shows_in_health(keep):
    prompt, decode = keep(Prompt()), keep(Decode())
    with inject(Fault("link", Status.LINK_FAILED)):
        result = decode.load(prompt.put("first"))
        assert result.status is Status.LINK_FAILED and prompt.address in result.message
        assert health(decode) == "no_peer_reachable"
    assert decode.load(prompt.put()).ok and not health(decode)


def test_a_draining_prompt_side_serves_its_offers_and_takes_no_more(keep):
    prompt, decode = keep(Prompt()), keep(Decode())
    decode.stall(prompt.put())
    waiting, abandoned = prompt.put("waiting", ELSEWHERE), prompt.offer("abandoned", [0], 4)
    assert prompt.drain(0.05) is False
    with pytest.raises(pdkv.AgentUnhealthyError, match="draining"):
        prompt.offer("new", [0], 4)
    assert decode.resume().ok and keep(Decode()).load(waiting, "waiting").ok
    with ThreadPoolExecutor() as threads:
        draining = threads.submit(prompt.drain, PATIENCE)
        decode.discard(abandoned)
        assert draining.result() is True


def test_a_prompt_side_that_closes_under_a_pull_gives_it_an_error(keep):
    prompt, decode = keep(Prompt(policy={"call_timeout": 0.3})), keep(Decode())
    decode.stall(prompt.put())
    waiting = prompt.put("waiting", ELSEWHERE)
    prompt.close()
    assert prompt.ends(2) == {"req": "revoked", "waiting": "revoked"}
    prompt.prefill("next", list(range(32)), 128)
    assert WAVE <= decode.resume().loaded_tokens <= 2 * WAVE
    assert decode.load(waiting).recompute == range(TOKENS)
    eventually(lambda: not decode.linked_clusters())


@pytest.mark.parametrize("kind", [Prompt, Decode, pdkv.TicketHolder])
@pytest.mark.parametrize("setting", ["listen", "ports"])
def test_a_port_in_use_is_named_at_once(keep, kind, setting):
    port = keep(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    value = f"127.0.0.1:{port}" if setting == "listen" else f"{port}-{port}"
    with pytest.raises(pdkv.InvalidArgumentError, match=str(port)):
        kind(**{setting: value})


def test_engines_with_one_range_of_ports_do_not_collide(keep):
    with ThreadPoolExecutor(6) as threads:
        prompts = list(map(keep, threads.map(lambda _: Prompt(ports="26300-26319"), range(6))))
    decode = keep(Decode())
    assert all(decode.load(each.put(each.address), each.address).ok for each in prompts)
