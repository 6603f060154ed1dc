"""The dialler's side of the handshake that handshake.py describes."""

import math
import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TypeVar

import msgspec

from pdkv import _native
from pdkv.sim import handshake
from pdkv.sim.codes import LLMException
from pdkv.sim.handshake import LENGTH, Greeting, Reply, Request, Timing
from pdkv.sim.instance import Instance
from pdkv.sim.link import Link, Tether
from pdkv.sim.routes import PeerMemory, describe
from pdkv.status import Status

# The library's timeout covers only connecting, so a frozen peer holds its handshake for ever.
# Here that wait also ignores the timeout, but it ends after this many seconds.
_HANDSHAKE_SECONDS = 60.0

_Message = TypeVar("_Message")


class _Connection:
    """A connection to a listener, with its greeting and the descriptors that came over it."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self.descriptors: list[int] = []
        try:
            if self.socket.family == socket.AF_INET:
                handshake.tune(self.socket)
            self.socket.settimeout(_HANDSHAKE_SECONDS)
            self.greeting = self._receive(Greeting)
            if self.greeting.version != handshake.VERSION:
                raise ConnectionError(f"it speaks version {self.greeting.version} of the handshake")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.socket.close()
        while self.descriptors:
            os.close(self.descriptors.pop())

    def ask(self, request: Request, descriptors: Sequence[int] = ()) -> Reply:
        handshake.send(self.socket, request, descriptors)
        reply = self._receive(Reply)
        if reply.timed_out:
            raise TimeoutError(reply.refusal)
        if reply.refusal:
            raise PermissionError(f"refused: {reply.refusal!r}")
        return reply

    def _receive(self, kind: type[_Message]) -> _Message:
        (length,) = LENGTH.unpack(self._read(LENGTH.size))
        if length > handshake.MAX_MESSAGE_BYTES:
            raise ConnectionError("that is not a simulator's data port")
        return msgspec.msgpack.decode(self._read(length), type=kind)

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            more = handshake.receive(self.socket, size - len(data), self.descriptors)
            if not more:
                raise EOFError("it closed the connection during the handshake")
            data += more
        return data


class MisdialledError(LLMException):
    """On hixl, a peer was reached at an address other than the one that it listens as.

    The library files the new channel under the latter, and then looks for it under the former.
    """

    def __init__(self, dialled: tuple[str, int], listen: tuple[str, int]) -> None:
        super().__init__(
            f"{dialled[0]}:{dialled[1]} listens as {listen[0]}, and on the hixl backend a peer "
            "must be dialled exactly as it listens",
            status_code=Status.FAILED,
        )
        self.listen = listen


class Dialler:
    """Links to, or unlinks from, the listener at one address. Failures are LLMExceptions.

    One that the user must mend, such as a wrong secret, has a PermissionError as its cause.
    """

    def __init__(self, instance: Instance, address: tuple[str, int], timeout: float) -> None:
        self._instance = instance
        self._address = address
        self._timeout = timeout
        self.reached = False  # whether the peer has accepted a connection

    def unlink(self, only: bytes = b"") -> None:
        """Has the peer drop its half: whichever it has, or `only` that of the link so named."""
        with self._failing_as(Status.UNLINK_FAILED), closing(self._connect()) as connection:
            request = self._request(connection, "unlink")
            connection.ask(msgspec.structs.replace(request, handshake=only))

    def knows_us(self) -> bool:
        """Whether the peer has its half of a link with this instance."""
        with self._failing_as(Status.LINK_FAILED), closing(self._connect()) as connection:
            return connection.ask(self._request(connection, "describe")).knows_caller

    def link(self, communicator_seconds: float, lifeline: int | None) -> Link:
        """Makes a link, which the peer records and the caller is to record.

        Given the lifeline of this instance's listener, it lets the peer pull over the link too.
        """
        instance = self._instance
        unreachable = Status.FAILED if instance.settings.hixl else Status.LINK_FAILED
        with self._failing_as(unreachable), ExitStack() as connections:
            connection = connections.enter_context(closing(self._connect()))
            listener = connection.greeting.listener
            with suppress(OSError):  # the peer is on another host
                local = self._connect(handshake.unix_address(listener))
                connection = connections.enter_context(closing(local))
            peer = connection.ask(self._request(connection, "describe"))
            self._check_backend(peer)
            memory = PeerMemory(
                peer, connection.socket, connection.descriptors, lambda: self._tcp_route(listener)
            )
            link = memory.open_link(instance, self._address, inbound=False)
            link.handshake = connection.greeting.challenge
            try:
                if not instance.settings.hixl:
                    # The peer may have linked to this end since we looked. That record gives way.
                    instance.drop_reader(peer.cluster_id)
                if instance.settings.hixl or peer.cluster_id == instance.cluster_id:
                    lifeline = None
                self._make_communicator(connection, link, communicator_seconds, lifeline)
            except BaseException:
                link.close()
                raise
            return link

    def _check_backend(self, peer: Reply) -> None:
        settings = self._instance.settings
        if peer.hixl != settings.hixl:
            with self._failing_as(Status.FAILED if peer.hixl else Status.PARAM_INVALID):
                raise PermissionError('only one end has transfer_backend="hixl"')
        needs_exact_address = settings.hixl and not settings.hixl_cs
        if needs_exact_address and peer.listen and peer.listen != self._address:
            raise MisdialledError(self._address, peer.listen) from PermissionError()

    def _make_communicator(
        self, connection: _Connection, link: Link, seconds: float, lifeline: int | None
    ) -> None:
        """Asks the peer to link, and returns when both ends have had their turn in their queues."""
        ready_in = self._instance.communicators.join(seconds)
        ready_at = time.monotonic() + ready_in
        timing = Timing(takes=seconds, ready_in=ready_in, patience=math.ceil(self._timeout))
        connection.socket.settimeout(_HANDSHAKE_SECONDS + timing.ready_in + timing.patience)
        request = msgspec.structs.replace(
            self._request(connection, "link"), transport=link.transport, timing=timing
        )
        try:
            if lifeline is None:
                connection.ask(request)
            elif self._ask_both_ways(connection, request, lifeline).pulls_back:
                link.tether = Tether(connection.socket)
        finally:
            time.sleep(max(0.0, ready_at - time.monotonic()))

    def _ask_both_ways(self, connection: _Connection, request: Request, lifeline: int) -> Reply:
        with describe(self._instance, lifeline, connection.socket) as (description, descriptors):
            request = msgspec.structs.replace(request, dialler=description)
            reply = connection.ask(request, descriptors)
            if reply.wants_streams:
                self._serve_back_streams(connection.greeting)
                reply = connection.ask(request, descriptors)
            return reply

    def _serve_back_streams(self, greeting: Greeting) -> None:
        for _ in range(handshake.STREAMS):
            with closing(self._connect_again(greeting.listener)) as stream:
                request = self._request(stream, "back_stream")
                stream.ask(msgspec.structs.replace(request, handshake=greeting.challenge))
                self._instance.server.serve(stream.socket.fileno())

    def _tcp_route(self, listener: bytes) -> _native.Route:
        with ExitStack() as streams:
            descriptors = []
            for _ in range(handshake.STREAMS):
                stream = streams.enter_context(closing(self._connect_again(listener)))
                stream.ask(self._request(stream, "stream"))
                descriptors.append(stream.socket.fileno())
            return _native.open_tcp(descriptors)

    def _connect(self, unix_address: str | None = None) -> _Connection:
        new = socket.socket(socket.AF_UNIX if unix_address else socket.AF_INET)
        try:
            new.settimeout(self._timeout)
            new.connect(unix_address or self._address)
        except BaseException:
            new.close()
            raise
        self.reached = True
        return _Connection(new)

    def _connect_again(self, listener: bytes) -> _Connection:
        """One more TCP connection to the listener with which the handshake began."""
        connection = self._connect()
        if connection.greeting.listener != listener:
            connection.close()
            raise ConnectionError("it restarted during the handshake")
        return connection

    def _request(self, connection: _Connection, verb: handshake.Verb) -> Request:
        proofs = handshake.prove(self._instance.settings.keys, connection.greeting)
        return Request(verb, self._instance.cluster_id, proofs)

    @contextmanager
    def _failing_as(self, status: Status) -> Iterator[None]:
        """Turns the connection's errors into the library's codes. `status` is for a refusal."""
        try:
            yield
        except (OSError, EOFError, msgspec.DecodeError) as error:
            if isinstance(error, TimeoutError):
                status = Status.TIMEOUT
            elif isinstance(error, ConnectionResetError) or not isinstance(error, OSError):
                status = Status.FAILED
            host, port = self._address
            raise LLMException(f"{host}:{port}: {error}", status_code=status) from error
