"""The reader's side of a handshake, which also chooses the transport for each of the caches."""

import array
import math
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, TypeVar

import msgspec

from pdkv import _native
from pdkv.sim import handshake
from pdkv.sim.codes import LLMException
from pdkv.sim.communicators import Communicators
from pdkv.sim.config import TRANSPORTS, Settings
from pdkv.sim.handshake import LENGTH, Greeting, Reply, Request, Timing
from pdkv.sim.link import Link, Remote
from pdkv.sim.profiles import between_servers
from pdkv.sim.table import Entry
from pdkv.status import Status

# The library's timeout covers only connecting: a frozen peer holds its handshake for ever.
# Here that wait is as awkward, but it does end.
_HANDSHAKE_SECONDS = 60.0
_CREDENTIALS = struct.Struct("iII")
_NO_TIMING = Timing()

_Message = TypeVar("_Message")


class _Call:
    """One connection to a listener, and the descriptors that came over it."""

    def __init__(
        self, address: tuple[str, int] | str, timeout: float, connected: Callable[[], None]
    ) -> None:
        self.descriptors: list[int] = []
        self.socket = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
        try:
            self.socket.settimeout(timeout)
            self.socket.connect(address)
            connected()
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

    def ask(self, request: Request) -> Reply:
        self.socket.sendall(handshake.frame(request))
        reply = self._receive(Reply)
        if reply.timed_out:
            raise TimeoutError(reply.refusal)
        if reply.refusal:
            raise PermissionError(f"refused: {reply.refusal!r}")
        return reply

    def pid(self) -> int:
        """The kernel's word, not the peer's. It is 0 for a peer in another pid namespace."""
        peer = self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        return int(_CREDENTIALS.unpack(peer)[0])

    def _receive(self, kind: type[_Message]) -> _Message:
        (length,) = LENGTH.unpack(self._read(LENGTH.size))
        if length > handshake.MAX_REPLY_BYTES:
            raise ConnectionError("that is not a simulator's data port")
        return msgspec.msgpack.decode(self._read(length), type=kind)

    def _read(self, size: int) -> bytes:
        room = socket.CMSG_SPACE(handshake.MAX_DESCRIPTORS * struct.calcsize("i"))
        data = b""
        while len(data) < size:
            more, extras, _, _ = self.socket.recvmsg(
                size - len(data), room, socket.MSG_CMSG_CLOEXEC
            )
            for level, kind, payload in extras:
                if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                    self.descriptors += array.array("i", payload)
            if not more:
                raise EOFError("it closed the connection during the handshake")
            data += more
        return data


class MisdialledError(LLMException):
    """The hixl backend files a channel under the peer's own address, and then cannot find it."""

    def __init__(self, dialled: tuple[str, int], listen: tuple[str, int]) -> None:
        super().__init__(
            f"{dialled[0]}:{dialled[1]} listens as {listen[0]}, and on the hixl backend a peer "
            "must be dialled exactly as it listens",
            status_code=Status.FAILED,
        )
        self.listen = listen


class Dialler:
    """Links to, or unlinks from, the listener at one address. Failures are LLMExceptions."""

    def __init__(
        self, address: tuple[str, int], timeout: float, cluster_id: int, settings: Settings
    ) -> None:
        self._address, self._timeout = address, timeout
        self._cluster_id, self._settings = cluster_id, settings
        self.reached = False  # whether the peer has accepted a connection

    def unlink(self) -> None:
        with self._failing_as(Status.UNLINK_FAILED), closing(self._connect()) as call:
            self._ask(call, "unlink")

    def knows_us(self) -> bool:
        """Whether the peer has its half of a link with this instance."""
        with self._failing_as(Status.LINK_FAILED), closing(self._connect()) as call:
            return self._ask(call, "describe").knows_caller

    def link(self, bound: int, identity: str, queue: Communicators, seconds: float) -> Link:
        """`seconds` is the time to make the communicator, which each end spends in its queue."""
        unreachable = Status.FAILED if self._settings.hixl else Status.LINK_FAILED
        with self._failing_as(unreachable), ExitStack() as calls, ExitStack() as undo:
            call = calls.enter_context(closing(self._connect()))
            with suppress(OSError):  # another host
                local = self._connect(handshake.unix_address(call.greeting.listener))
                call = calls.enter_context(closing(local))
            peer = self._ask(call, "describe")
            if peer.hixl != self._settings.hixl:
                with self._failing_as(Status.FAILED if peer.hixl else Status.PARAM_INVALID):
                    raise PermissionError('only one end has transfer_backend="hixl"')
            exact = peer.hixl and not self._settings.hixl_cs
            if exact and peer.listen and peer.listen != self._address:
                raise MisdialledError(self._address, peer.listen) from PermissionError()
            routes: dict[str, _native.Route] = {}
            caches = []
            for entry in peer.caches:
                route = self._route(entry, call, peer, routes, undo) if entry.accessible else None
                caches.append(Remote(entry, _native.Tensors(entry.addresses, entry.size), route))
            profile = self._settings.profile
            if profile and peer.listen and identity and peer.listen[0] != identity:
                profile = between_servers(profile)
            link = Link(peer.cluster_id, self._address, caches, routes, bound, profile)
            link.fragile = self._settings.hixl
            timing = Timing(seconds, queue.join(seconds), math.ceil(self._timeout))
            ready = time.monotonic() + timing.ready_in
            call.socket.settimeout(_HANDSHAKE_SECONDS + timing.ready_in + timing.patience)
            try:
                self._ask(call, "link", link.transport, timing)
            finally:
                time.sleep(max(0.0, ready - time.monotonic()))
            undo.pop_all()
            return link

    def _route(
        self,
        entry: Entry,
        call: _Call,
        peer: Reply,
        routes: dict[str, _native.Route],
        undo: ExitStack,
    ) -> _native.Route:
        """The fastest way to read one cache. Caches that go the same way share a route."""
        forced = self._settings.transport
        for transport in [forced] if forced else TRANSPORTS:
            try:
                opener = self._opener(transport, entry, call, peer)
                if transport not in routes:
                    routes[transport] = opener()
                    undo.callback(routes[transport].close)
                return routes[transport]
            except (OSError, MemoryError) as error:
                if transport == "tcp":
                    raise
                reason = error
        raise LLMException(
            f"PDKV_SIM_TRANSPORT={forced} cannot reach port {self._address[1]}: {reason}",
            status_code=Status.FEATURE_NOT_ENABLED,
        )

    def _opener(
        self, transport: str, entry: Entry, call: _Call, peer: Reply
    ) -> Callable[[], _native.Route]:
        if transport == "tcp":
            return lambda: self._open_streams(call.greeting.listener)
        if len(call.descriptors) != 1 + len(peer.files):
            raise OSError("the peer is on another host or in another network namespace")
        lifeline, *descriptors = call.descriptors
        if transport == "cma":
            return lambda: _native.open_cma(call.pid(), entry.addresses[0], lifeline)
        for address in entry.addresses:
            if not any(0 <= address - start <= size - entry.size for start, size in peer.files):
                raise OSError("the peer's cache was not made by KVCache.allocate")
        files = [(fd, *place) for fd, place in zip(descriptors, peer.files, strict=True)]
        return lambda: _native.open_shm(files, lifeline)

    def _open_streams(self, listener: bytes) -> _native.Route:
        with ExitStack() as stack:
            calls = [stack.enter_context(closing(self._connect())) for _ in range(2)]
            for call in calls:
                if call.greeting.listener != listener:
                    raise ConnectionError("it restarted during the handshake")
                self._ask(call, "stream")
            return _native.open_tcp([call.socket.fileno() for call in calls])

    def _connect(self, unix_address: str | None = None) -> _Call:
        return _Call(unix_address or self._address, self._timeout, self._on_connected)

    def _on_connected(self) -> None:
        self.reached = True

    def _ask(
        self, call: _Call, verb: Any, transport: str = "", timing: Timing = _NO_TIMING
    ) -> Reply:
        proofs = handshake.prove(self._settings.keys, call.greeting)
        return call.ask(Request(verb, self._cluster_id, proofs, transport, timing))

    @contextmanager
    def _failing_as(self, status: Status) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, msgspec.DecodeError) as error:
            if isinstance(error, TimeoutError):
                status = Status.TIMEOUT
            elif isinstance(error, ConnectionResetError) or not isinstance(error, OSError):
                status = Status.FAILED
            host, port = self._address
            raise LLMException(f"{host}:{port}: {error}", status_code=status) from error
