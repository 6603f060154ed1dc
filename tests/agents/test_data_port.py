"""With a secret, only a host that has just proved it reaches the library's handshake."""

import contextlib
import errno
import os
import socket

import psutil
import pytest

import pdkv
import pdkv.sim
from pdkv import _native
from pdkv.driver.client import ControlClient
from pdkv.sim import Fault, inject
from pdkv.wire.messages import Hello, Knock
from tests.engines import eventually, make_cache
from tests.hosts import DECODE, PROMPT, two_hosts
from tests.pump.test_gate import answers, privileged
from tests.remote import Remote
from tests.sides import INTO, PATIENCE, Decode, Prompt

SECRET = "the fleet's secret"
STRANGER = "127.0.0.2"
BACKENDS = {"default": {}, "hixl": {"transfer_backend": "hixl"}}
each_backend = pytest.mark.parametrize("options", BACKENDS.values(), ids=BACKENDS)


def data_port(agent):
    return agent._settings.host, agent._loop.executor.library.port


@privileged
@each_backend
def test_only_a_host_that_is_linking_is_answered(keep, options):
    settings = {"secret": SECRET, "backend_options": options}
    prompt, decode = keep(Prompt(**settings)), keep(Decode(**settings))
    assert not answers(data_port(prompt))
    with inject(Fault("link", pause=True)) as faults:
        pull = decode.pull(prompt.put(), into=INTO)
        faults.wait_paused(PATIENCE)
        assert answers(data_port(prompt), seconds=PATIENCE)
        assert not answers(data_port(prompt), STRANGER)
    assert decode.sound(pull).ok
    eventually(lambda: not answers(data_port(prompt)))
    result = decode.load(prompt.put("next"), "next")
    assert result.ok and not result.attempts


@privileged
def test_a_decode_device_that_listens_admits_nobody(keep):
    decode = keep(Decode(secret=SECRET, backend_options=BACKENDS["hixl"]))
    assert not answers(data_port(decode))


@privileged
@pytest.mark.timeout(25)  # the library would wait 30 s for a port that does not answer
@pytest.mark.parametrize("ending", ["unlink", "sleep", "close"])
def test_the_hixl_backend_is_admitted_again_to_unlink(keep, ending):
    settings = {"secret": SECRET, "backend_options": BACKENDS["hixl"]}
    prompt, decode = keep(Prompt(**settings)), keep(Decode(**settings))
    assert decode.load(prompt.put()).ok
    eventually(lambda: not answers(data_port(prompt)))
    if ending == "unlink":
        assert decode.unlink([prompt.address]) == {prompt.address: pdkv.Status.SUCCESS}
    elif ending == "sleep":
        prompt.sleep()
        prompt.wake()
    else:
        prompt.close()
    eventually(lambda: not decode.linked_clusters())
    other = keep(Prompt(**settings))
    assert decode.load(other.put()).ok


@privileged
def test_only_a_knock_with_the_secret_opens_the_port(keep):
    prompt = keep(Prompt(secret=SECRET))
    for secret in (None, "another"):
        client = keep(contextlib.closing(ControlClient(pdkv.Settings.load(secret=secret))))
        client.ask([prompt.address], Knock())
        assert not answers(data_port(prompt))
    client = keep(contextlib.closing(ControlClient(pdkv.Settings.load(secret=SECRET))))
    client.ask([prompt.address], Hello())
    assert not answers(data_port(prompt))
    client.ask([prompt.address], Knock())
    assert answers(data_port(prompt), seconds=PATIENCE)


@privileged
def test_the_port_closes_with_its_agent(keep):
    prompt = keep(Prompt(secret=SECRET))
    port = data_port(prompt)
    prompt.close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(port, PATIENCE)


@pytest.mark.parametrize("settings", [{}, {"secret": SECRET, "data_port_fenced": True}])
def test_with_no_secret_or_behind_a_fence_there_is_no_gate(keep, settings):
    assert answers(data_port(keep(Prompt(**settings))), STRANGER, PATIENCE)


class Visitor(Decode):
    def reaches(self, address):
        return answers(address, DECODE, 1)


class Host(Prompt):
    def data_port(self):
        return data_port(self)


@each_backend
def test_between_two_hosts(keep, options):
    there, here = keep(two_hosts())
    settings = {"secret": SECRET, "backend_options": options}
    prompt = keep(Remote(Host, prefix=there, listen=f"{PROMPT}:0", **settings))
    decode = keep(Remote(Visitor, prefix=here, listen=f"{DECODE}:0", **settings))
    port = prompt.data_port()
    assert not decode.reaches(port)
    assert decode.load(prompt.put()).ok
    eventually(lambda: not decode.reaches(port))
    assert not decode.load(prompt.put("next"), "next").attempts


class Starter(contextlib.nullcontext):
    """Tries to start agents in a process that is refused the filter."""

    address = "none"

    def __enter__(self):
        def refuse(host, port):
            raise PermissionError(errno.EPERM, f"attaching a socket filter: {os.strerror(1)}")

        _native.Gate = refuse
        return self

    def start(self, *, library, **settings):
        backend = pdkv.sim if library else "sim"  # a module stands for the real library
        try:
            pdkv.PromptAgent(make_cache(), backend=backend, secret=SECRET, **settings).close()
        finally:
            assert not psutil.Process().net_connections() and not pdkv.sim.instances()


def test_where_no_gate_can_be_set_it_starts_only_if_that_is_safe(keep):
    there, _ = keep(two_hosts())
    starter = keep(Remote(Starter, prefix=there, env={"PYTHONWARNINGS": "ignore"}))
    beyond = {"listen": f"{PROMPT}:0"}
    with pytest.raises(pdkv.PdkvError, match=r"not permitted.*CAP_NET_ADMIN.*data_port_fenced"):
        starter.start(library=True, **beyond)
    with pytest.raises(pdkv.PdkvError, match=PROMPT):
        starter.start(library=True, listen="0.0.0.0:0", advertise=PROMPT)
    starter.start(library=True, data_port_fenced=True, **beyond)
    starter.start(library=True, insecure=True, **beyond)
    starter.start(library=True)
    starter.start(library=False, **beyond)
