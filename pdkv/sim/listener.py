"""The data port: the listener's side of the handshake that handshake.py describes.

One thread serves every connection, and never waits for a peer, so an idle or frozen dialler keeps
nobody out. The time that a link's communicator takes is spent by putting off the reply. The thread
does wait where the library's handshakes would all wait: for a pull on a record that it must
replace, and for the table buffer.
"""

import os
import secrets
import select
import socket
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import msgspec

from pdkv import _native
from pdkv.sim import handshake
from pdkv.sim.codes import LLMException, status_of
from pdkv.sim.handshake import LENGTH, Description, Greeting, Reply, Request
from pdkv.sim.instance import Instance
from pdkv.sim.link import Link, Tether
from pdkv.sim.routes import PeerMemory, describe
from pdkv.status import Status

_MAX_VISITS = 1024
_PATIENCE = 30.0  # seconds for a dialler to finish its handshake
_RECEIVE_BYTES = 65536


class _NoStreamsYetError(Exception):
    """The dialler's caches can be read only over TCP, and it has opened no back streams."""


@dataclass
class _Visit:
    """One connection from a dialler, until its handshake ends."""

    connection: socket.socket
    greeting: Greeting
    deadline: float
    proved: bool = False
    received: bytes = b""  # of the request that is arriving
    descriptors: list[int] = field(default_factory=list)  # that came with it
    back_streams: list[socket.socket] = field(default_factory=list)
    # While this end's communicator is being made, which is until the deadline:
    linking: Request | None = None
    too_late: bool = False  # whether one end's patience runs out first
    way_back: Link | None = None  # not yet recorded

    def tcp_route(self) -> _native.Route:
        if len(self.back_streams) != handshake.STREAMS:
            raise _NoStreamsYetError
        return _native.open_tcp([stream.fileno() for stream in self.back_streams])

    def close_descriptors(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())

    def close(self) -> None:
        self.close_descriptors()
        for stream in self.back_streams:
            stream.close()
        if self.way_back:
            self.way_back.close()
        self.connection.close()


class Listener:
    def __init__(self, address: tuple[str, int], instance: Instance) -> None:
        self._instance = instance
        self._name = secrets.token_bytes(16)
        self._visits: dict[int, _Visit] = {}  # by descriptor, oldest first
        self._poll = select.poll()
        with ExitStack() as stack:
            doors = [stack.enter_context(socket.create_server(address, backlog=_MAX_VISITS))]
            with suppress(OSError):  # without a Unix socket, every peer uses TCP
                local = stack.enter_context(socket.socket(socket.AF_UNIX))
                local.bind(handshake.unix_address(self._name))
                local.listen(_MAX_VISITS)
                doors.append(local)
            self._doors = {door.fileno(): door for door in doors}
            # The read end becomes readable when this listener closes or its process dies. Peers on
            # this host watch it, and so does the listener's own thread.
            self.lifeline, self._lifeline_writer = os.pipe()
            stack.callback(os.close, self.lifeline)
            stack.callback(os.close, self._lifeline_writer)
            self._thread = threading.Thread(target=self._run, name="pdkv-sim-listen", daemon=True)
            self._thread.start()
            self._resources = stack.pop_all()

    def close(self) -> None:
        # A byte, because closing would go unnoticed if a forked child shared the write end.
        os.write(self._lifeline_writer, b"x")
        self._thread.join()
        self._resources.close()

    def _run(self) -> None:
        for door in self._doors.values():
            door.setblocking(False)
            self._poll.register(door, select.POLLIN)
        self._poll.register(self.lifeline, select.POLLIN)
        while True:
            ready = [fd for fd, _ in self._poll.poll(self._milliseconds_to_wait())]
            if self.lifeline in ready:
                break
            for fd in ready:
                if fd in self._doors:
                    self._accept(self._doors[fd])
                elif not self._hear(self._visits[fd]):
                    self._end_visit(fd)
            self._end_due_visits()
        for fd in list(self._visits):
            self._end_visit(fd)

    def _milliseconds_to_wait(self) -> float | None:
        if not self._visits:
            return None
        seconds = min(visit.deadline for visit in self._visits.values()) - time.monotonic()
        return 1000 * min(max(0.0, seconds), 60)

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
            handshake.send(connection, greeting)
        except OSError:
            connection.close()
            return
        deadline = time.monotonic() + _PATIENCE
        self._visits[connection.fileno()] = _Visit(connection, greeting, deadline)
        self._poll.register(connection, select.POLLIN)

    def _end_due_visits(self) -> None:
        now = time.monotonic()
        for fd, visit in list(self._visits.items()):
            if visit.deadline <= now or len(self._visits) > _MAX_VISITS:
                if visit.linking:
                    with suppress(OSError):
                        handshake.send(visit.connection, self._finish_link(visit, visit.linking))
                self._end_visit(fd)

    def _end_visit(self, fd: int) -> None:
        self._poll.unregister(fd)
        self._visits.pop(fd).close()

    def _hear(self, visit: _Visit) -> bool:
        """Takes what the dialler has sent, and answers a whole request. False ends the visit."""
        if visit.linking:
            return False  # the dialler owes nothing more, so it has hung up
        try:
            if visit.proved:
                most = handshake.MAX_MESSAGE_BYTES
                data = handshake.receive(visit.connection, _RECEIVE_BYTES, visit.descriptors)
            else:
                most = handshake.MAX_UNPROVED_BYTES
                data = visit.connection.recv(most)
            if not data:
                return False
            visit.received += data
            if len(visit.received) < LENGTH.size:
                return True
            (length,) = LENGTH.unpack_from(visit.received)
            if len(visit.received) < LENGTH.size + length:
                return int(length) <= most
            request = msgspec.msgpack.decode(visit.received[LENGTH.size :], type=Request)
            visit.received = b""
            goes_on = self._answer(visit, request)
            visit.close_descriptors()
            return goes_on
        except (OSError, MemoryError, RecursionError, ValueError, msgspec.DecodeError):
            return False

    def _answer(self, visit: _Visit, request: Request) -> bool:
        """Returns whether the visit goes on."""
        instance = self._instance
        if not handshake.is_proved(instance.settings.keys, visit.greeting, request.proofs):
            handshake.send(visit.connection, Reply(refusal="the two sides share no secret"))
            return False
        visit.proved = True
        if request.verb == "describe":
            self._describe(visit.connection, request.cluster_id)
            return True
        if request.verb == "link":
            self._start_link(visit, request)
            return True
        if request.verb == "stream":
            instance.server.serve(visit.connection.fileno())
        elif request.verb == "back_stream":
            for other in self._visits.values():
                if other.greeting.challenge == request.handshake:
                    other.back_streams.append(visit.connection.dup())
        else:
            half = instance.readers.get(request.cluster_id)
            if not request.handshake or (half and half.handshake == request.handshake):
                instance.drop_reader(request.cluster_id)
        handshake.send(visit.connection, Reply())
        return False

    def _describe(self, connection: socket.socket, dialler: int) -> None:
        instance = self._instance
        with describe(instance, self.lifeline, connection) as (description, descriptors):
            fields = msgspec.structs.asdict(description)
            reply = Reply(**fields, knows_caller=instance.knows(dialler))
            handshake.send(connection, reply, descriptors)

    def _start_link(self, visit: _Visit, request: Request) -> None:
        """Gives up any old record of the dialler, and queues this end's communicator."""
        if request.dialler:
            try:
                visit.way_back = self._open_way_back(visit, request.dialler)
            except _NoStreamsYetError:
                handshake.send(visit.connection, Reply(wants_streams=True))
                return
        started = time.monotonic()
        self._instance.drop_reader(request.cluster_id)  # waits for this end's pull on that record
        wait = self._instance.communicators.join(request.timing.takes)
        visit.linking = request
        visit.deadline = time.monotonic() + wait
        ready_in = visit.deadline - started
        visit.too_late = abs(ready_in - request.timing.ready_in) > request.timing.patience

    def _open_way_back(self, visit: _Visit, dialler: Description) -> Link | None:
        if dialler.listen is None:
            return None
        memory = PeerMemory(dialler, visit.connection, visit.descriptors, visit.tcp_route)
        try:
            return memory.open_link(self._instance, dialler.listen, inbound=True)
        except LLMException:
            return None  # PDKV_SIM_TRANSPORT rules it out, which need not stop the dialler's pulls

    def _finish_link(self, visit: _Visit, request: Request) -> Reply:
        """Records the link, now that this end's communicator is made."""
        if visit.too_late:
            patience = request.timing.patience
            refusal = f"one end waited over {patience:g} s for the other's communicator"
            return Reply(refusal=refusal, timed_out=True)
        try:
            if visit.way_back is None:
                self._instance.add_reader(
                    request.cluster_id, request.transport, visit.greeting.challenge
                )
                return Reply()
            self._instance.read_table_on_linking(visit.way_back)
            visit.way_back.tether = Tether(visit.connection)
            self._instance.add_link(visit.way_back)
        except LLMException as error:
            return Reply(refusal=str(error), timed_out=status_of(error) is Status.TIMEOUT)
        visit.way_back = None
        return Reply(pulls_back=True)
