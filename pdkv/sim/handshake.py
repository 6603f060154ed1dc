"""What is said on the data port before a link carries reads.

The listener greets each connection with a challenge. Every request then proves a link key, if the
listener has any. The same exchange runs over TCP and, on one host, over a Unix socket, which also
carries descriptors and tells the reader the listener's pid.
"""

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
MAX_REQUEST_BYTES = 4096
MAX_REPLY_BYTES = 2**20
MAX_DESCRIPTORS = MAX_ADDRESSES + 1

Token = Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=LONGEST_DELAY)]


class Greeting(msgspec.Struct, frozen=True):
    version: int
    listener: Token  # random for each listener, and the name of its Unix socket
    challenge: Token


class Timing(msgspec.Struct, frozen=True):
    """The reader's side of making a link's communicator, in seconds."""

    takes: Seconds = 0.0  # at each end
    ready_in: float = 0.0  # the reader's own, with its queue
    patience: float = 0.0  # of the end that is ready first


class Request(msgspec.Struct, frozen=True):
    """After `describe` the connection takes another request; after `stream` it carries reads."""

    verb: Literal["describe", "stream", "link", "unlink"]
    cluster_id: int
    proofs: list[bytes]
    transport: str = ""
    timing: Timing = Timing()  # only for `link`


class Reply(msgspec.Struct, frozen=True):
    """On a Unix socket, a description comes with the lifeline and a descriptor for each file."""

    refusal: str = ""
    cluster_id: int = 0
    caches: list[Entry] = []
    files: list[tuple[Positive, Positive]] = []  # each shared allocation's address and size
    listen: tuple[str, int] | None = None  # as the listener was given it
    hixl: bool = False
    knows_caller: bool = False
    timed_out: bool = False  # the kind of refusal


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
