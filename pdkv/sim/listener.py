"""The data port: one thread that admits peers. A link over shm or cma costs it no descriptor."""

import os
import secrets
import select
import socket
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec

from pdkv import _native
from pdkv.sim import handshake
from pdkv.sim.handshake import LENGTH, Greeting, Reply, Request

if TYPE_CHECKING:
    from pdkv.sim.instance import Instance

_MAX_CALLERS = 1024
_PATIENCE = 30.0  # seconds for a caller to finish its handshake


@dataclass
class _Caller:
    connection: socket.socket
    greeting: Greeting
    deadline: float
    received: bytes = b""
    reply: Reply | None = None  # to a link, which is sent at the deadline


class Listener:
    def __init__(self, address: tuple[str, int], instance: "Instance") -> None:
        self._instance = instance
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
            due = min((caller.deadline for caller in self._callers.values()), default=None)
            wait_ms = None if due is None else 1000 * min(max(0.0, due - time.monotonic()), 60)
            ready = [fd for fd, _ in self._poll.poll(wait_ms)]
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
                    if caller.reply:
                        with suppress(OSError):
                            caller.connection.sendall(handshake.frame(caller.reply))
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
        if caller.reply:
            return False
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
        instance, reply = self._instance, Reply()
        if not handshake.is_proved(instance.settings.keys, caller.greeting, request.proofs):
            reply = Reply("the two sides share no secret")
        elif request.verb == "describe":
            self._describe(caller.connection, request.cluster_id)
            return True
        elif request.verb == "stream":
            instance.server.serve(caller.connection.fileno())
        elif request.verb == "unlink":
            instance.dismiss(request.cluster_id)
        else:
            reply, wait = self._link(request)
            if wait:
                caller.reply, caller.deadline = reply, time.monotonic() + wait
                return True
        caller.connection.sendall(handshake.frame(reply))
        return False

    def _link(self, request: Request) -> tuple[Reply, float]:
        """The reply, and the seconds until this end's communicator is made."""
        instance, timing = self._instance, request.timing
        instance.dismiss(request.cluster_id)
        wait = instance.communicators.join(timing.takes)
        if abs(wait - timing.ready_in) > timing.patience:
            refusal = f"one end waited over {timing.patience:g} s for the other's communicator"
            return Reply(refusal, timed_out=True), wait
        return Reply(instance.admit(request.cluster_id, request.transport)), wait

    def _describe(self, connection: socket.socket, reader: int) -> None:
        instance = self._instance
        caches = instance.table.entries()
        description = Reply(
            cluster_id=instance.cluster_id,
            caches=caches,
            listen=instance.settings.listen,
            hixl=instance.settings.hixl,
            knows_caller=instance.knows(reader),
        )
        if connection.family != socket.AF_UNIX:
            connection.sendall(handshake.frame(description))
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
            reply = handshake.frame(msgspec.structs.replace(description, files=list(files)))
            sent = socket.send_fds(connection, [reply], [self._lifeline, *files.values()])
            if sent < len(reply):
                connection.sendall(reply[sent:])
