"""ZeroMQ gives one sign for any amount of news, and a send can swallow it."""

import contextlib
import socket
import time
from types import SimpleNamespace

import pytest

from pdkv import Settings, Status
from pdkv.driver.client import ControlClient
from pdkv.driver.loop import Alarm
from pdkv.settings.parse import Address
from pdkv.wire.endpoint import Endpoint
from pdkv.wire.messages import DONE, Hello


def wait(endpoint):
    return endpoint.sockets.wait(30_000)


def take_turns(endpoint, receiver, until):
    """As the loop does: it blocks unless the endpoint says that it is busy."""
    while not until():
        news = () if endpoint.busy() else wait(endpoint)
        assert news or endpoint.busy(), "news was missed"
        endpoint.receive(news, receiver)
        endpoint.flush()


@pytest.fixture
def ends(keep):
    server, client = (keep(contextlib.closing(Endpoint([]))) for _ in range(2))
    port = server.listen(Address("127.0.0.1", 0), None)
    for endpoint in server, client:
        alarm = keep(contextlib.closing(Alarm(endpoint.own_descriptors)))
        endpoint.start(alarm.epoll.fileno())
    return server, client, f"127.0.0.1:{port}"


def test_more_frames_than_one_turn_reads_all_arrive(ends):
    server, client, address = ends
    for number in range(900):
        client.send(address, number, Hello())
        client.flush()
    numbers = []
    receiver = SimpleNamespace(on_request=lambda *request: numbers.append(request[2]))
    take_turns(server, receiver, lambda: len(numbers) == 900)
    assert numbers == list(range(900))


def test_after_a_send_a_socket_is_looked_at_again_before_the_loop_sleeps(ends):
    server, client, address = ends
    routes, replies = [], []
    serving = SimpleNamespace(on_request=lambda route, *_: routes.append(route))
    asking = SimpleNamespace(on_reply=lambda _, number, __: replies.append(number))
    client.send(address, 0, Hello())
    client.flush()
    take_turns(server, serving, lambda: routes and not server.busy())
    server.reply(routes[0], 0, DONE)
    server.flush()
    assert server.busy()
    take_turns(client, asking, lambda: replies and not client.busy())
    client.send(address, 1, Hello())
    client.flush()
    assert client.busy()


def test_a_reply_that_has_come_just_before_a_send_is_still_read(ends):
    server, client, address = ends
    routes, replies = [], []
    serving = SimpleNamespace(on_request=lambda route, *_: routes.append(route))
    asking = SimpleNamespace(on_reply=lambda _, number, __: replies.append(number))
    for number in range(20):
        client.send(address, number, Hello())
        client.flush()
        take_turns(server, serving, lambda number=number: len(routes) > 2 * number)
        client.receive((), asking)
        server.reply(routes[0], number, DONE)
        server.flush()
        time.sleep(0.02)  # for the reply to come, unseen
        client.send(address, 0, Hello())
        client.flush()
        take_turns(client, asking, lambda number=number: number in replies)
    assert replies == list(range(20))


def test_a_host_that_is_off_stays_silent_and_is_not_taken_to_refuse(keep):
    """A listener whose queue is full drops what dials it, as such a host does."""
    off = keep(socket.create_server(("127.0.0.1", 0), backlog=0))
    keep(socket.create_connection(off.getsockname()))
    client = keep(contextlib.closing(ControlClient(Settings.load(policy={"call_timeout": 0.2}))))
    for _ in range(5):
        (reply,) = client.ask([f"127.0.0.1:{off.getsockname()[1]}"], Hello())
        assert reply.outcome.status is Status.WAIT_PROC_TIMEOUT
