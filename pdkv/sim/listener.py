"""The data port: one thread that admits peers. A link over shm or cma costs it no descriptor."""

import os
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import msgspec

from pdkv import _native
from pdkv.sim import handshake
from pdkv.sim.handshake import LENGTH, Greeting, Reply, Request
from pdkv.sim.table import Table

MAX_LINKS = 512
_MAX_CALLERS = 1024
_PATIENCE = 30.0  # seconds for a caller to finish its handshake


@dataclass
class _Caller:
    connection: socket.socket
    greeting: Greeting
    deadline: float
    received: bytes = b""


class Listener:
    def __init__(
        self,
        address: tuple[str, int],
        cluster_id: int,
        keys: Sequence[bytes],
        table: Table,
        server: _native.Server,
        inbound: dict[int, str],
        link_count: Callable[[], int],
    ) -> None:
        self._cluster_id, self._keys, self._table = cluster_id, keys, table
        self._server, self._inbound, self._link_count = server, inbound, link_count
        self._name = secrets.token_bytes(16)
        self._callers: dict[int, _Caller] = {}  # oldest first
        self._poll = select.poll()
        with ExitStack() as stack:
            doors = [stack.enter_context(socket.create_server(address, backlog=_MAX_CALLERS))]
            with suppress(OSError):  # without a Unix socket, every peer uses TCP
                local = stack.enter_context(socket.socket(socket.AF_UNIX))
                local.bind(handshake.unix_address(self._name))
                local.listen(_MAX_CALLERS)
                doors.append(local)
            self._doors = {door.fileno(): door for door in doors}
            # Peers on this host watch the read end, which wakes them if this process dies.
            self._lifeline, self._held = os.pipe()
            stack.callback(os.close, self._lifeline)
            stack.callback(os.close, self._held)
            self._thread = threading.Thread(target=self._run, name="pdkv-sim-listen", daemon=True)
            self._thread.start()
            self._resources = stack.pop_all()

    def close(self) -> None:
        # A byte, because closing would go unnoticed if a forked child shared the write end.
        os.write(self._held, b"x")
        self._thread.join()
        self._resources.close()

    def _run(self) -> None:
        for door in self._doors.values():
            door.setblocking(False)
            self._poll.register(door, select.POLLIN)
        self._poll.register(self._lifeline, select.POLLIN)
        while True:
            ready = [fd for fd, _ in self._poll.poll(1000 if self._callers else None)]
            if self._lifeline in ready:
                break
            for fd in ready:
                if fd in self._doors:
                    self._accept(self._doors[fd])
                elif not self._hear(self._callers[fd]):
                    self._dismiss(fd)
            now = time.monotonic()
            for fd, caller in list(self._callers.items()):
                if caller.deadline < now or len(self._callers) > _MAX_CALLERS:
                    self._dismiss(fd)
        for fd in list(self._callers):
            self._dismiss(fd)

    def _accept(self, door: socket.socket) -> None:
        try:
            connection, _ = door.accept()
        except OSError:
            time.sleep(0.01)  # out of descriptors, and the door would stay ready
            return
        greeting = Greeting(handshake.VERSION, self._name, secrets.token_bytes(16))
        try:
            connection.setblocking(False)
            if connection.family == socket.AF_INET:
                handshake.tune(connection)
            connection.sendall(handshake.frame(greeting))
        except OSError:
            connection.close()
            return
        deadline = time.monotonic() + _PATIENCE
        self._callers[connection.fileno()] = _Caller(connection, greeting, deadline)
        self._poll.register(connection, select.POLLIN)

    def _dismiss(self, fd: int) -> None:
        self._poll.unregister(fd)
        self._callers.pop(fd).connection.close()

    def _hear(self, caller: _Caller) -> bool:
        """Takes what the caller has sent. Returns whether more is expected."""
        try:
            data = caller.connection.recv(handshake.MAX_REQUEST_BYTES)
            caller.received += data
            if not data or len(caller.received) < LENGTH.size:
                return bool(data)
            (length,) = LENGTH.unpack_from(caller.received)
            if len(caller.received) < LENGTH.size + length:
                return int(length) <= handshake.MAX_REQUEST_BYTES
            body, caller.received = caller.received[LENGTH.size :], b""
            return self._answer(caller, msgspec.msgpack.decode(body, type=Request))
        except (OSError, MemoryError, RecursionError, ValueError, msgspec.DecodeError):
            return False

    def _answer(self, caller: _Caller, request: Request) -> bool:
        refusal = ""
        if not handshake.is_proved(self._keys, caller.greeting, request.proofs):
            refusal = "the two sides share no secret"
        elif request.verb == "describe":
            self._describe(caller.connection)
            return True
        elif request.verb == "stream":
            self._server.serve(caller.connection.fileno())
        elif request.verb == "unlink":
            self._inbound.pop(request.cluster_id, None)
        elif request.cluster_id in self._inbound or self._link_count() < MAX_LINKS:
            self._inbound[request.cluster_id] = request.transport
        else:
            refusal = f"it already has {MAX_LINKS} links"
        caller.connection.sendall(handshake.frame(Reply(refusal)))
        return False

    def _describe(self, connection: socket.socket) -> None:
        caches = self._table.entries()
        if connection.family != socket.AF_UNIX:
            connection.sendall(handshake.frame(Reply("", self._cluster_id, caches)))
            return
        with ExitStack() as stack:
            files: dict[tuple[int, int], int] = {}
            for entry in caches:
                for address in entry.addresses if entry.accessible else ():
                    if any(start <= address < start + size for start, size in files):
                        continue
                    if found := _native.find_shared(address, entry.size):
                        stack.callback(os.close, found[0])
                        files[found[1:]] = found[0]
            reply = handshake.frame(Reply("", self._cluster_id, caches, list(files)))
            sent = socket.send_fds(connection, [reply], [self._lifeline, *files.values()])
            if sent < len(reply):
                connection.sendall(reply[sent:])
