"""The library's hixl backend, on which an unlink waits for the peer and a link can get stuck."""

import itertools

import pytest

import pdkv
from pdkv import Status
from pdkv.sim import Fault, inject
from tests.engines import eventually
from tests.remote import Remote
from tests.sides import ELSEWHERE, INTO, TOKENS, Decode, Prompt, health
from tests.tools.monitor.tools import run

HIXL = {"backend_options": {"transfer_backend": "hixl"}}
HIXL_CS = {"backend_options": {"transfer_backend": "hixl", "local_comm_res": {"version": "1.3"}}}
ENGINES = {"default": {}, "hixl": HIXL, "hixl_cs": HIXL_CS}
QUICK = {"heartbeat": 0.1, "call_timeout": 0.5}


@pytest.fixture
def decode(keep):
    return keep(Decode(policy=QUICK, **HIXL))


@pytest.fixture
def prompt(keep):
    return keep(Prompt(**HIXL))


@pytest.fixture
def remote(keep):
    return keep(Remote(Prompt, **HIXL))


@pytest.mark.parametrize("path", ["direct", "staged"])
def test_a_pull_survives_a_timeout_with_late_bytes(keep, prompt, path):
    decode = keep(Decode(path=path, **HIXL))
    with inject(Fault("pull", Status.TIMEOUT, skip=1, times=1, landed=0.5, late=True)):
        assert decode.load(prompt.put()).ok
    assert decode.library().link_calls == (1, 1)


@pytest.mark.parametrize("fate", ["thaw", "kill"])
def test_a_frozen_peer_is_unlinked_later_and_stalls_no_pull(decode, prompt, remote, caplog, fate):
    decode.link([remote.address, prompt.address])
    remote.freeze()
    eventually(lambda: "its unlink must wait" in caplog.text)
    assert decode.load(prompt.put()).ok and health(decode) == ""
    assert len(decode.linked_clusters()) == 2
    getattr(remote, fate)()
    if fate == "thaw":
        eventually(lambda: len(decode.links) == 2)
        assert decode.load(remote.put()).ok
    else:
        eventually(lambda: decode.linked_clusters() == {prompt.cluster})


def test_an_unlink_that_waited_through_a_sleep_spares_the_new_link(decode, remote, caplog):
    ticket = remote.put()
    decode.link([remote.address])
    remote.freeze()
    eventually(lambda: "its unlink must wait" in caplog.text)
    decode.sleep()
    decode.wake()
    with inject(Fault("unlink", delay=0.001)) as unlinks:
        remote.thaw()
        assert decode.load(ticket).ok and unlinks.fired == [0]


def test_a_read_that_failed_keeps_its_blocks_until_its_frozen_peer_is_killed(
    decode, prompt, remote
):
    decode.stall(remote.put(), Status.TIMEOUT)
    remote.freeze()
    decode._stall.close()
    eventually(lambda: health(decode) == "peer_frozen")
    with pytest.raises(pdkv.AgentUnhealthyError, match=f"{remote.address}.*resume or kill"):
        decode.check_health()
    assert decode.load_beside(prompt.put("other", ELSEWHERE), "other").ok
    assert not decode.stalled.done()
    remote.kill()
    assert 0 < decode.resume().loaded_tokens < TOKENS and health(decode) == ""


def test_close_does_not_wait_for_a_frozen_peer(decode, remote):
    decode.link([remote.address])
    remote.freeze()
    decode.close()
    assert decode.cluster not in [each.cluster_id for each in pdkv.sim.instances()]


def test_a_peer_that_restarts_on_its_data_port_is_linked_at_the_first_try(keep, decode):
    with Prompt(**HIXL) as first:
        port = first.library().port
        assert decode.load(first.put()).ok
    result = decode.load(keep(Prompt(listen=first.address, ports=str(port), **HIXL)).put())
    assert result.ok and Status.ALREADY_LINK not in [each.status for each in result.attempts]


@pytest.mark.parametrize("remedy", ["restart the peer", "restart the library"])
def test_a_link_that_failed_half_way_is_a_health_reason_with_a_remedy(keep, decode, prompt, remedy):
    with inject(Fault("link", Status.FAILED, times=1, landed=0.5)):
        assert decode.pull(prompt.put(), into=INTO).result().status is Status.ALREADY_LINK
    with pytest.raises(pdkv.AgentUnhealthyError, match="another data port") as caught:
        decode.check_health()
    assert (caught.value.reason, caught.value.details) == (
        "link_stuck",
        {"ranks": [prompt.address]},
    )
    if remedy == "restart the peer":
        successor = keep(Prompt(**HIXL))  # while the old port is still taken
        prompt.close()
        prompt = successor
    else:
        decode.sleep()
        decode.wake()
    assert decode.load(prompt.put("next"), "next").ok
    eventually(lambda: health(decode) == "")


@pytest.mark.parametrize(("there", "here"), list(itertools.permutations(ENGINES, 2)))
def test_two_sides_on_different_backends_refuse_each_other_before_any_link(keep, there, here):
    prompt, decode = keep(Prompt(**ENGINES[there])), keep(Decode(**ENGINES[here]))
    why = f"transfer_backend differs: '{there}' on the prompt side, '{here}' on the decode side"
    result = decode.pull(prompt.put(), into=INTO).result()
    assert result.status is Status.CACHE_INCOMPATIBLE and why in result.message
    assert not decode.library().link_calls
    eventually(lambda: health(prompt) == "peer_incompatible")
    for side in (prompt, decode):
        with pytest.raises(pdkv.AgentUnhealthyError, match=why):
            side.check_health()


def test_the_doctor_names_a_backend_that_differs(prompt):
    code, output = run("doctor", prompt.address, "--devices", "cpu")
    assert code == 1 and "transfer_backend differs: 'hixl' on the prompt side" in output
    assert "fix: give both sides the same backend_options" in output
