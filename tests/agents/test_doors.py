"""Servers that are replaced behind one stable address, as behind a Kubernetes Service."""

import contextlib
import select
import socket
import socketserver
import threading

import pytest

import pdkv
from pdkv import Status
from tests.agents.test_names import PROMPT
from tests.engines import eventually
from tests.remote import Remote
from tests.sides import ELSEWHERE, INTO, PATIENCE, TOKENS, Decode, Prompt, health


class _Forwarding(socketserver.BaseRequestHandler):
    def handle(self):
        host, port = self.server.target.split(":")
        with contextlib.suppress(OSError), socket.create_connection((host, port)) as server:
            other = {self.request: server, server: self.request}
            while True:
                for end in select.select(other, [], [])[0]:
                    if not (data := end.recv(65536)):
                        return
                    other[end].sendall(data)


class Service(socketserver.ThreadingTCPServer):
    """Forwards each new connection to `target`. Those that are open stay as they are."""

    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Forwarding)
        self.target = target
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def room(self, name):
        return pdkv.OfferName(f"127.0.0.1:{self.server_address[1]}", name, TOKENS)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


@pytest.fixture
def decode(keep):
    return keep(Decode(policy={"call_timeout": 0.5}))


def serves(service, prompt, decode, name):
    prompt.put(name, name=name, tokens=PROMPT)
    result = decode.load(service.room(name), name, tokens=PROMPT, timeout=PATIENCE)
    return result.ok and prompt.ends() == {name: "pulled"}


@pytest.mark.parametrize("secret", [None, "x" * 32], ids=["plain", "secret"])
def test_new_requests_find_the_new_server_while_the_old_one_finishes_its_own(keep, secret):
    old, new = keep(Prompt(secret=secret)), keep(Prompt(secret=secret))
    service = keep(Service(old.address))
    decode = keep(Decode(secret=secret, policy={"call_timeout": 0.5}))
    assert serves(service, old, decode, "before")
    queued = decode.pull(service.room("queued"), into=ELSEWHERE, tokens=PROMPT)
    eventually(lambda: old.stats()["names_awaited"])

    service.target = new.address
    new.put(name="after", tokens=PROMPT)
    assert decode.pull(service.room("after"), into=INTO, tokens=PROMPT, timeout=20).result().ok
    old.put("queued", name="queued", tokens=PROMPT)
    assert queued.result().ok and old.ends() and new.ends()
    assert serves(service, old, decode, "late") and serves(service, new, decode, "next")
    assert decode.library().link_calls == (1, 1)


@pytest.mark.parametrize("fate", ["freeze", "kill"])
def test_an_old_server_that_is_frozen_or_gone_holds_up_no_request(keep, prompt, decode, fate):
    old = keep(Remote(Prompt))
    service = keep(Service(old.address))
    assert serves(service, old, decode, "before")
    getattr(old, fate)()
    service.target = prompt.address
    assert serves(service, prompt, decode, "after") and serves(service, prompt, decode, "next")


@pytest.mark.parametrize("known", [False, True], ids=["unknown", "known"])
@pytest.mark.parametrize("on_the_old", ["aborted", "other tokens"])
def test_the_old_server_s_word_on_a_name_does_not_beat_the_new_one_s_offer(
    keep, prompt, decode, on_the_old, known
):
    old = keep(Prompt())
    service = keep(Service(old.address))
    assert serves(service, old, decode, "before")
    old.put(name="room", tokens=PROMPT[::-1])
    if on_the_old == "aborted":
        old.abort("req")
    assert decode.load(service.room("room"), tokens=PROMPT).status is Status.KV_CACHE_NOT_EXIST
    service.target = prompt.address
    assert not known or serves(service, prompt, decode, "first")
    assert serves(service, prompt, decode, "room")


def test_a_request_waits_while_no_server_is_behind_the_address(keep, prompt):
    old, decode = keep(Prompt()), keep(Decode(policy={"call_timeout": 0.25, "max_attempts": 2}))
    service = keep(Service(old.address))
    assert serves(service, old, decode, "before")
    old.close()
    prompt.put(name="room", tokens=PROMPT)
    decode.wipe()
    pull = decode.pull(service.room("room"), into=INTO, tokens=PROMPT, timeout=PATIENCE)
    eventually(lambda: pull.done() or sum(decode.stats()["decisions"].values()) > 5)
    service.target = prompt.address
    assert decode.sound(pull).ok and not health(decode)


def test_the_probe_of_an_address_that_has_failed_makes_no_link_through_it(
    keep, prompt, decode, vacant
):
    service = keep(Service(vacant))
    assert decode.load(service.room("room"), tokens=PROMPT).mendable and health(decode)
    service.target = prompt.address
    eventually(lambda: not any(peer["failure"] for peer in decode.stats()["peers"].values()))
    assert serves(service, prompt, decode, "room") and decode.links == [prompt.address]


def test_a_server_that_refuses_at_its_own_address_fails_the_pull_by_that_cause(keep, decode):
    prompt = keep(Prompt(listen="127.0.0.1:0", advertise="127.0.0.2"))
    name = pdkv.OfferName(prompt.address.replace("127.0.0.2", "127.0.0.1"), "room", TOKENS)
    result = decode.load(name, tokens=PROMPT, timeout=10)
    assert result.status is Status.LINK_FAILED and "nothing accepts" in result.message


def test_a_discard_finds_the_new_server_too(keep, prompt):
    old, holder = keep(Prompt()), keep(pdkv.TicketHolder(policy={"call_timeout": 0.5}))
    service = keep(Service(old.address))
    for server in old, prompt:
        service.target = server.address
        server.put(name=server.address, tokens=PROMPT)
        holder.discard(service.room(server.address), tokens=PROMPT)
        assert server.ends() == {"req": "discarded"}
