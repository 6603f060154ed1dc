"""The socket filter that admits only some hosts to a listening port."""

import socket

import pytest

from pdkv import _native
from tests.sides import PATIENCE


def may_set_a_gate():
    with socket.create_server(("127.0.0.1", 0)) as port:
        try:
            _native.Gate(*port.getsockname()).let_go()
        except PermissionError:
            return False
    return True


privileged = pytest.mark.skipif(not may_set_a_gate(), reason="it needs CAP_NET_ADMIN")


def answers(address, source="127.0.0.1", seconds=0.3):
    try:
        socket.create_connection(address, seconds, (source, 0)).close()
    except TimeoutError:
        return False
    return True


@privileged
def test_a_connection_from_before_the_gate_is_ended(keep):
    listener = keep(socket.create_server(("127.0.0.1", 0)))
    early = keep(socket.create_connection(listener.getsockname(), PATIENCE))
    keep(listener.accept()[0])
    _native.Gate(*listener.getsockname()).let_go()
    assert early.recv(1) == b""


@privileged
def test_no_gate_is_set_over_a_connection_that_cannot_be_ended(keep):
    listener = keep(socket.create_server(("127.0.0.1", 0)))
    keep(socket.create_connection(listener.getsockname(), PATIENCE))
    with pytest.raises(TimeoutError, match="still waiting"):
        _native.Gate(*listener.getsockname())


@privileged
@pytest.mark.parametrize("count", [1, 255, 256, 512])
def test_a_gate_admits_each_of_many_hosts_and_no_other(keep, count):
    listener = keep(socket.create_server(("127.0.0.1", 0), backlog=1024))
    gate = _native.Gate(*listener.getsockname())
    *hosts, other = [f"127.1.{at // 250}.{at % 250 + 1}" for at in range(count + 1)]
    gate.admit(hosts)
    assert all(answers(listener.getsockname(), host, PATIENCE) for host in hosts)
    assert not answers(listener.getsockname(), other)
    gate.let_go()
