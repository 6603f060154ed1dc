"""The messages with which two instances make and remove a link.

The *dialler* connects to the other end's data port, where the *listener* greets it with a
challenge. Every request answers that challenge with the link keys, if there are any. The same
exchange runs over TCP and, within one host, over a Unix socket, which can also carry the
descriptors that the shm and cma transports need.

To link, the dialler asks the listener to `describe` its caches, opens a route to each (over TCP,
two more connections that become `stream`s), and then asks it to `link`.

On the default backend the listener's end can pull over the link too, if the dialler has a data port
of its own. The listener never connects to that port, since a gate may be keeping it out. The
dialler describes itself in its `link` request. If the listener needs TCP to read those caches, it
says so; the dialler then opens two `back_stream`s, on which it is the one to serve, and asks again.
"""

import array
import hmac
import ipaddress
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Literal

import msgspec

from pdkv.sim.faults import LONGEST_DELAY
from pdkv.sim.table import MAX_ADDRESSES, Entry, Positive

VERSION = 2
LENGTH = struct.Struct("<I")
MAX_UNPROVED_BYTES = 4096  # of a message from a dialler that has not yet proved a key
MAX_MESSAGE_BYTES = 2**20
STREAMS = 2  # of a TCP route: one for each thread of a large read
_MAX_DESCRIPTORS = MAX_ADDRESSES + 1

Token = Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=LONGEST_DELAY)]
Verb = Literal["describe", "stream", "back_stream", "link", "unlink"]


class Greeting(msgspec.Struct, frozen=True):
    version: int
    listener: Token  # random for each listener, and the name of its Unix socket
    challenge: Token  # random for each connection


class Timing(msgspec.Struct, frozen=True):
    """How long the dialler expects a link's communicator to take, in seconds."""

    takes: Seconds = 0.0  # to make it, at each end
    ready_in: float = 0.0  # until the dialler's is made, counting those queued before it
    patience: float = 0.0  # how long the end that is ready first waits for the other


class Description(msgspec.Struct, frozen=True, kw_only=True):
    """What a peer must know of an instance to read its caches.

    Over a Unix socket it comes with descriptors: the instance's lifeline, then one for each file.
    """

    cluster_id: int = 0
    caches: list[Entry] = []
    files: list[tuple[Positive, Positive]] = []  # each shared allocation's address and size
    listen: tuple[str, int] | None = None  # the address as it was given to init
    hixl: bool = False


class Request(msgspec.Struct, frozen=True):
    verb: Verb
    cluster_id: int
    proofs: list[bytes]
    # For `link`:
    transport: str = ""  # the slowest by which the dialler reads
    timing: Timing = Timing()
    dialler: Description | None = None  # if the listener's end is to pull too
    # The challenge of the connection that asked to link, which names that link. For `back_stream`;
    # and for an `unlink` that must leave any later link alone.
    handshake: bytes = b""


class Reply(Description, frozen=True):
    """The answer to any request. Only that to `describe` fills in the description."""

    refusal: str = ""
    timed_out: bool = False  # whether the refusal is to be reported as TIMEOUT
    knows_caller: bool = False  # whether the listener's end has a record of the dialler
    pulls_back: bool = False  # to `link`: whether the listener's end can pull over it too
    wants_streams: bool = False


def send(
    connection: socket.socket, message: msgspec.Struct, descriptors: Sequence[int] = ()
) -> None:
    data = frame(message)
    sent = socket.send_fds(connection, [data], descriptors) if descriptors else 0
    if sent < len(data):
        connection.sendall(data[sent:])


def receive(connection: socket.socket, most: int, descriptors: list[int]) -> bytes:
    """Reads up to `most` bytes, and adds any descriptors that came with them to `descriptors`."""
    room = socket.CMSG_SPACE(_MAX_DESCRIPTORS * struct.calcsize("i"))
    data, extras, _, _ = connection.recvmsg(most, room, socket.MSG_CMSG_CLOEXEC)
    for level, kind, payload in extras:
        if level == socket.SOL_SOCKET and kind == socket.SCM_RIGHTS:
            descriptors += array.array("i", payload)
    return data


def frame(message: msgspec.Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body


def unix_address(listener: bytes) -> str:
    """An abstract name, which is reachable only inside one network namespace."""
    return f"\0pdkv-sim-{listener.hex()}"


def prove(keys: Sequence[bytes], greeting: Greeting) -> list[bytes]:
    text = b"pdkv data port" + greeting.listener + greeting.challenge
    return [hmac.digest(key, text, "sha256") for key in keys]


def is_proved(keys: Sequence[bytes], greeting: Greeting, proofs: Sequence[bytes]) -> bool:
    expected = prove(keys, greeting)
    return not keys or any(hmac.compare_digest(a, b) for a in expected for b in proofs)


def tune(connection: socket.socket) -> None:
    """Sets up either end of a TCP connection."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # The kernel closes the connections of a peer that vanished, after 30 s.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 15)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 30_000)
    here, there = connection.getsockname()[0], connection.getpeername()[0]
    if here == there or ipaddress.IPv4Address(there).is_loopback:
        # There is no congestion inside a host, where BBR's pacing would halve the speed.
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
