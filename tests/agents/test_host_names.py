"""An OfferName whose address has a host name. The name server here is the test's own."""

import socket
import threading

import pytest

import pdkv
from pdkv import OfferName, Status
from pdkv.settings import limits
from pdkv.wire.endpoint import Endpoint
from tests.agents.test_names import PROMPT, asked_for
from tests.engines import eventually
from tests.sides import ELSEWHERE, INTO, PATIENCE, TOKENS, Decode, Prompt, health

SETTINGS = {"allow_dial": ["*.test", "127.0.0.0/8"], "policy": {"call_timeout": 0.5}}


class NameServer:
    def __init__(self):
        self.addresses = {"prefill.test": "127.0.0.1", "slow.test": "127.0.0.1"}
        self.slow = {"slow.test"}  # these are answered once `awake` is set
        self.awake = threading.Event()
        self.asked = []  # each name, with the thread that asked

    def look_up(self, name):
        self.asked.append((name, threading.current_thread()))
        if name in self.slow:
            self.awake.wait()
        if name not in self.addresses:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return self.addresses[name]


@pytest.fixture
def names(monkeypatch):
    """It lets only loopback be dialled, and never a name, which ZeroMQ would resolve."""
    server, dialled, dial = NameServer(), [], Endpoint._dial

    def dial_loopback(endpoint, address, key):
        dialled.append(address)
        assert address.startswith("127.")
        return dial(endpoint, address, key)

    monkeypatch.setattr(socket, "gethostbyname", server.look_up)
    monkeypatch.setattr(Endpoint, "_dial", dial_loopback)
    yield server
    server.awake.set()
    assert all(address.startswith("127.") for address in dialled)
    assert threading.current_thread() not in [thread for _, thread in server.asked]


@pytest.fixture
def decode(names, keep):
    return keep(Decode(**SETTINGS))


def port_of(agent):
    return agent.address.partition(":")[2]


def room(prompt, host="prefill.test", name="room"):
    return OfferName(f"{host}:{port_of(prompt)}", name, TOKENS)


def serves(prompt, decode, name):
    prompt.put(name, name=name, tokens=PROMPT)
    return decode.load(room(prompt, name=name), name, tokens=PROMPT).ok


def test_a_slow_name_delays_only_its_own_pulls_which_share_one_lookup(names, prompt, decode):
    prompt.put("slow", ELSEWHERE, name="slow", tokens=PROMPT)
    slow = room(prompt, "slow.test", "slow")
    patient = decode.pull(slow, into=ELSEWHERE, tokens=PROMPT, timeout=PATIENCE)
    cancelled = decode.pull(slow, into=[29], tokens=PROMPT)
    late = decode.pull(slow, into=[31], tokens=PROMPT, timeout=1.6)  # a call so old counts as stuck
    assert serves(prompt, decode, "quick")
    cancelled.cancel()
    assert cancelled.result().status is Status.REQUEST_ALREADY_COMPLETED
    assert "the name server has not answered for slow.test" in late.result().message
    assert not patient.done() and not health(decode)
    assert [name for name, _ in names.asked].count("slow.test") == 1
    names.awake.set()
    assert patient.result().ok


@pytest.mark.parametrize("verb", ["sleep", "close"])
def test_a_lookup_that_never_returns_holds_up_neither_sleep_nor_close(names, prompt, decode, verb):
    pull = decode.pull(room(prompt, "slow.test"), into=INTO, tokens=PROMPT, timeout=1000)
    eventually(lambda: names.asked)
    getattr(decode, verb)()
    assert pull.result().recompute == range(TOKENS)


def test_a_discard_does_not_wait_for_its_lookup(names, keep, prompt):
    prompt.put(name="room", tokens=PROMPT)
    keep(pdkv.TicketHolder(**SETTINGS)).discard(room(prompt, "slow.test"), tokens=PROMPT)
    names.awake.set()
    assert prompt.ends() == {"req": "discarded"}


def test_an_unknown_name_fails_its_pulls_until_it_is_known(names, prompt, decode):
    del names.addresses["prefill.test"]
    for _ in range(3):
        result = decode.load(room(prompt), tokens=PROMPT, timeout=1)
        assert result.status is Status.LINK_FAILED and "cannot resolve" in result.message
    assert not health(decode) and not decode.stats()["open_breakers"]
    names.addresses["prefill.test"] = "127.0.0.1"
    assert serves(prompt, decode, "room")


@pytest.mark.parametrize("trouble", ["slow", "down"])
def test_the_last_address_serves_while_the_name_server_is_in_trouble(
    names, prompt, decode, trouble
):
    assert serves(prompt, decode, "before")
    if trouble == "slow":
        names.slow.add("prefill.test")
    else:
        names.addresses.clear()
    assert serves(prompt, decode, "meanwhile")


def test_the_guards_hold_for_a_name_and_for_what_it_resolves_to(names, prompt, decode):
    assert "allow_dial" in decode.load(room(prompt, "other.invalid"), tokens=PROMPT).message
    assert "too long" in decode.load(room(prompt, "x" * 300 + ".test"), tokens=PROMPT).message
    assert not names.asked and serves(prompt, decode, "before")
    names.addresses["prefill.test"] = "192.0.2.1"  # the fixture keeps it from being dialled
    decode.discard(room(prompt), tokens=PROMPT)

    def refusal():
        result = decode.load(room(prompt), tokens=PROMPT, timeout=0.5)
        return result.status is Status.PARAM_INVALID and result.message

    assert "192.0.2.1" in eventually(refusal)


def test_lookups_past_the_limit_fail_and_a_known_name_still_serves(
    names, prompt, decode, monkeypatch
):
    assert serves(prompt, decode, "before")
    monkeypatch.setattr(limits, "LOOKUPS", 0)
    assert "the limit" in decode.load(room(prompt, "new.test"), tokens=PROMPT, timeout=1).message
    assert serves(prompt, decode, "after")


@pytest.fixture
def successor(keep, prompt):
    return keep(Prompt(listen=f"127.0.0.2:{port_of(prompt)}"))


@pytest.mark.parametrize("old_server", ["drains", "is gone"])
def test_a_name_is_followed_to_its_new_address(names, prompt, successor, decode, old_server):
    assert serves(prompt, decode, "before")
    names.addresses["prefill.test"] = "127.0.0.2"
    if old_server == "is gone":
        prompt.close()
    assert serves(successor, decode, "after")


@pytest.mark.parametrize("computed_by", ["old", "new"])
@pytest.mark.parametrize("asked", ["before the change", "after it"])
def test_an_offer_is_found_on_either_server(names, prompt, successor, decode, computed_by, asked):
    assert serves(prompt, decode, "before") and prompt.ends()
    decode.wipe()
    if asked == "after it":
        names.addresses["prefill.test"] = "127.0.0.2"
    pull = decode.pull(room(prompt), into=INTO, tokens=PROMPT, timeout=PATIENCE)
    if asked == "before the change":
        asked_for(prompt)
        names.addresses["prefill.test"] = "127.0.0.2"
    lookups = len(names.asked)
    eventually(lambda: len(names.asked) > lookups + 1)
    server = prompt if computed_by == "old" else successor
    server.put(name="room", tokens=PROMPT)
    assert decode.sound(pull).ok and server.ends() == {"req": "pulled"}
    server.put("unwanted", name="unwanted", tokens=PROMPT)
    decode.discard(room(prompt, name="unwanted"), tokens=PROMPT)
    assert server.ends() == {"unwanted": "discarded"}
