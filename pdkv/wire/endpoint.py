"""An agent's ZeroMQ sockets: one that it serves on, and one that dials every peer.

The core only says "send this to that address", and hears of requests, replies and peers that cannot
be reached. The endpoint dials on first use, and sends what a turn has for one peer as one frame. It
never blocks, and the core repeats whatever is lost. Two things about ZeroMQ shape the rest:

- A socket's descriptor does not stay readable while frames wait. It gives one sign that there may
  be news, and any call on the socket, even a send, can swallow that sign. So after a sign or a call
  a socket is marked as unchecked, and the loop does not sleep until all have been found empty.
- ZeroMQ hides connections, so a peer that is gone or has another secret would show only as a
  timeout. A monitor socket reports each connection's events, which tell us at once, and why.

With a secret, connections use CURVE. An agent serves under its first secret, admits clients that
have any of its secrets, and tries each in turn when it dials. That lets a fleet change its secret.
"""

import contextlib
import errno
import inspect
import itertools
import logging
import struct
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import zmq
from zmq.utils import z85

from pdkv import _native
from pdkv.errors import InvalidArgumentError
from pdkv.settings import limits
from pdkv.settings.parse import Address
from pdkv.status import Outcome, Status
from pdkv.wire import messages
from pdkv.wire.keys import Keys
from pdkv.wire.messages import MalformedFrameError, Refusal, Reply, Request, VersionError
from pdkv.wire.ports import free_ports

log = logging.getLogger("pdkv")

_GREETED = int(zmq.EVENT_HANDSHAKE_SUCCEEDED)
# A refused connection gives CLOSED and then RETRIED. CLOSED alone is no failure: it also comes when
# we hang up, and may arrive after we have dialled the same address again.
_CLOSED = int(zmq.EVENT_CLOSED)
_RETRIED = int(zmq.EVENT_CONNECT_RETRIED)
_DISCONNECTED = int(zmq.EVENT_DISCONNECTED)

_QUEUED_FRAMES = 1000  # for one peer, as in ZeroMQ's own queues
_ENCRYPTION_BYTES = 64  # more than CURVE adds to a frame, which counts towards its size

_Numbered = list[tuple[int, Any]]  # messages, each with the number of its request
_Socket = zmq.Socket[bytes]


class Receiver(Protocol):
    """Whoever is told what has arrived."""

    def on_request(self, sender: bytes, host: str, number: int, request: Request) -> None: ...
    def on_reply(self, address: str, number: int, reply: Reply) -> None: ...
    def on_unreachable(self, address: str, outcome: Outcome) -> None: ...
    def on_other_version(self, why: str) -> None: ...


@dataclass
class _Dialled:
    """A connection to one peer."""

    key: int  # which of our secrets it uses
    # The frames sent so far, to send again under the next key. None once the handshake has passed.
    unanswered: deque[bytes] | None
    closed: bool = False  # a CLOSED event has come


def _frames(batch: _Numbered, most_bytes: int) -> tuple[list[bytes], _Numbered]:
    """The frames to send, and a Refusal in place of each message that cannot be sent.

    A peer ends the connection on which too large a frame comes, and all the requests on it fail.
    """
    most_bytes -= _ENCRYPTION_BYTES
    with contextlib.suppress(OverflowError, UnicodeError):
        frames = list(messages.frames(batch))
        if max(map(len, frames)) <= most_bytes:
            return frames, []
    frames = []
    refusals: _Numbered = []
    for number, message in batch:
        try:
            frame = messages.encode([(number, message)])
        except (OverflowError, UnicodeError) as error:
            why = f"cannot be encoded: {error}"
        else:
            if len(frame) <= most_bytes:
                frames.append(frame)
                continue
            why = f"has {len(frame)} bytes, and the limit is {most_bytes}"
        why = f"the control message {type(message).__name__} {why}"
        refusals.append((number, messages.refuse(Status.PARAM_INVALID, why)))
    return frames, refusals


class Endpoint:
    """Sends and receives control messages. Only one thread at a time may use it.

    From `start` on, the server and the client socket are shared with the pump, through `sockets`.
    """

    sockets: _native.Sockets

    def __init__(self, keys: Sequence[Keys]) -> None:
        self._keys = keys
        self._dialled: dict[str, _Dialled] = {}
        self._names = itertools.count()
        self._requests: dict[str, _Numbered] = defaultdict(list)
        self._replies: dict[bytes, _Numbered] = defaultdict(list)
        self._unsendable: list[tuple[str, int, Refusal]] = []  # our own answers to our requests
        self._context = zmq.Context()
        self._started = False
        try:
            self._open_sockets(keys)
        except BaseException:
            self._context.destroy()
            raise

    def _open_sockets(self, keys: Sequence[Keys]) -> None:
        self._server = self._socket(zmq.ROUTER, limits.REQUEST_BYTES)
        self._client = self._socket(zmq.ROUTER, limits.REPLY_BYTES)
        # The core decides when to dial again, so ZeroMQ should not. But with its retries turned
        # off there would be no RETRIED event, so they are only made very slow.
        self._client.setsockopt(zmq.RECONNECT_IVL, 60_000)
        self._monitor = self._client.get_monitor_socket(
            _GREETED | _CLOSED | _RETRIED | _DISCONNECTED
        )
        self._unchecked = {self._server, self._client, self._monitor}
        if keys:
            self._authenticator = self._socket(zmq.REP, limits.REQUEST_BYTES)
            self._authenticator.bind("inproc://zeromq.zap.01")
            self._unchecked.add(self._authenticator)
            self._server.curve_server = True
            self._server.curve_secretkey = keys[0].server_secret
        self.descriptors = {socket.fileno(): socket for socket in self._unchecked}

    def _socket(self, kind: int, most_bytes: int) -> _Socket:
        socket: _Socket = self._context.socket(kind)
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.MAXMSGSIZE, most_bytes)
        socket.setsockopt(zmq.BACKLOG, 1024)
        socket.setsockopt(zmq.TCP_KEEPALIVE, 1)  # or a vanished host keeps its socket for ever
        socket.setsockopt(zmq.TCP_KEEPALIVE_IDLE, 30)
        socket.setsockopt(zmq.TCP_KEEPALIVE_INTVL, 5)
        return socket

    def listen(self, address: Address, ports: range | None, first_engine: int = 0) -> int:
        """Serve on `address`, or with port 0 on a free one of `ports`, and return the port."""
        choices = [address.port] if address.port else free_ports(address.host, ports, first_engine)
        for port in choices:
            try:
                self._server.bind(f"tcp://{address.host}:{port}")
                return port
            except zmq.ZMQError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    raise
                cause = zmq.strerror(error.errno or 0)
        raise InvalidArgumentError(
            f"cannot listen on port {address.port} of {address.host}: {cause}; "
            "choose another in listen=, or port 0 for any"
        )

    @property
    def own_descriptors(self) -> list[int]:
        """The descriptors that the caller must add to its epoll. `start` adds the other two."""
        shared = self._server, self._client
        return [number for number, socket in self.descriptors.items() if socket not in shared]

    def start(self, epoll: int) -> None:
        """Call this after `listen`. From then on, wait for the epoll only with `sockets.wait`."""
        server, client = self._server, self._client
        self.sockets = _native.Sockets(
            inspect.getfile(zmq.backend.Socket),
            (server.underlying, server.fileno()),
            (client.underlying, client.fileno()),
            epoll,
        )
        self._started = True

    def send(self, address: str, number: int, request: Request) -> None:
        self._requests[address].append((number, request))

    def reply(self, sender: bytes, number: int, reply: Reply) -> None:
        self._replies[sender].append((number, reply))

    def flush(self) -> None:
        """Send what `send` and `reply` have collected. A peer whose queue is full loses it."""
        for address, batch in self._requests.items():
            peer = self._dialled.get(address) or self._dial(address, key=0)
            frames, refusals = _frames(batch, limits.REQUEST_BYTES)
            for number, refusal in refusals:
                self._unsendable.append((address, number, refusal))
            for frame in frames:
                if peer.unanswered is not None:
                    peer.unanswered.append(frame)
                self._request(address, frame)
        self._requests.clear()
        for sender, batch in self._replies.items():
            frames, refusals = _frames(batch, limits.REPLY_BYTES)
            if refusals:
                frames += messages.frames(refusals)
            for frame in frames:
                self._reply(sender, frame)
        self._replies.clear()

    def _request(self, address: str, frame: bytes) -> None:
        self._unchecked.add(self._client)
        self.sockets.request(address, frame)

    def _reply(self, sender: bytes, frame: bytes) -> None:
        self._unchecked.add(self._server)
        self.sockets.reply(sender, frame)

    def _dial(self, address: str, key: int) -> _Dialled:
        options: list[tuple[int, bytes]] = []
        if self._keys:
            options = [
                (zmq.CURVE_SERVERKEY, self._keys[key].server_public),
                (zmq.CURVE_PUBLICKEY, self._keys[key].client_public),
                (zmq.CURVE_SECRETKEY, self._keys[key].client_secret),
            ]
        self._unchecked.add(self._client)
        self.sockets.dial(address, str(next(self._names)), options)
        peer = self._dialled[address] = _Dialled(key, unanswered=deque(maxlen=_QUEUED_FRAMES))
        return peer

    def hang_up(self, address: str) -> None:
        if self._dialled.pop(address, None):
            self._unchecked.add(self._client)
            self.sockets.hang_up(address)

    def busy(self) -> bool:
        """Whether anything is left to flush or to receive. No descriptor would say so."""
        return bool(self._requests or self._replies or self._unsendable or self._unchecked)

    def _read_events(self) -> list[list[bytes]]:
        self._unchecked.discard(self._monitor)
        events = []
        while self._monitor.poll(0):
            events.append(self._monitor.recv_multipart())
        return events

    def receive(self, descriptors: Iterable[int], receiver: Receiver) -> None:
        """Hand all news to `receiver`. `descriptors` are readable, and need not all be ours."""
        unchecked = self._unchecked
        for descriptor in descriptors:
            if descriptor in self.descriptors:
                unchecked.add(self.descriptors[descriptor])
        # Connection events are read before replies and handled after: a peer may answer and close.
        events = self._read_events() if self._monitor in unchecked else ()
        replies = self.sockets.replies(bool(events) or self._client in unchecked)
        requests = self.sockets.requests(self._server in unchecked)
        unchecked.discard(self._client)
        unchecked.discard(self._server)
        while self._unsendable:
            receiver.on_reply(*self._unsendable.pop())
        for address, frame in replies:
            self._on_replies(address.decode(), frame, receiver)
        for sender, host, frame in requests:
            self._on_requests(sender, host, frame, receiver)
        if events:
            self._on_events(events, receiver)
        if self._keys and self._authenticator in unchecked:
            unchecked.discard(self._authenticator)
            while self._authenticator.poll(0):
                self._admit()

    def _on_events(self, events: Iterable[list[bytes]], receiver: Receiver) -> None:
        failed: set[str] = set()  # the events that follow a failure are about the old connection
        for event, endpoint in events:
            address = endpoint.decode().removeprefix("tcp://")
            peer = self._dialled.get(address)
            if peer is None or address in failed:
                continue
            (code,) = struct.unpack_from("=H", event)
            if code == _GREETED:
                peer.unanswered = None
            elif code == _CLOSED:
                peer.closed = True
            elif code == _DISCONNECTED or (code == _RETRIED and peer.closed):
                failed.add(address)
                self._on_failure(address, code, receiver)

    def _on_replies(self, address: str, frame: bytes, receiver: Receiver) -> None:
        try:
            replies = messages.decode_replies(frame)
        except VersionError as error:
            receiver.on_unreachable(address, Outcome(Status.CACHE_INCOMPATIBLE, str(error)))
        except MalformedFrameError as error:
            log.debug("dropped a control frame: %r", error)
        else:
            for number, reply in replies:
                receiver.on_reply(address, number, reply)

    def _on_requests(self, sender: bytes, host: str, frame: bytes, receiver: Receiver) -> None:
        try:
            requests = messages.decode_requests(frame)
        except VersionError as error:
            receiver.on_other_version(str(error))
            self._reply(sender, messages.encode([]))  # the frame's header tells them our version
        except MalformedFrameError as error:
            log.debug("dropped a control frame: %r", error)
        else:
            for number, request in requests:
                if isinstance(request, Refusal):  # it could not be decoded
                    self.reply(sender, number, request)
                else:
                    receiver.on_request(sender, host, number, request)

    def _on_failure(self, address: str, code: int, receiver: Receiver) -> None:
        peer = self._dialled[address]
        self.hang_up(address)
        if peer.unanswered is None:
            cause = "the control connection was lost"
        elif code != _DISCONNECTED:
            cause = "nothing accepts connections on its control port"
        elif peer.key + 1 < len(self._keys):  # during a rotation it may serve under another secret
            again = self._dial(address, peer.key + 1)
            again.unanswered = peer.unanswered
            for frame in peer.unanswered:
                self._request(address, frame)
            return
        else:
            cause = messages.OTHER_SECRET
        receiver.on_unreachable(address, Outcome(Status.LINK_FAILED, cause))

    def _admit(self) -> None:
        """Answer ZeroMQ's question whether a client's key may pass."""
        version, number, *_, key = self._authenticator.recv_multipart()
        known = any(key == z85.decode(keys.client_public) for keys in self._keys)
        status = b"200" if known else b"400"
        self._authenticator.send_multipart([version, number, status, b"", b"", b""])

    def close(self) -> None:
        if self._context.closed:
            return
        if self._started:
            self.sockets.close()
        self._server.setsockopt(zmq.LINGER, 100)  # milliseconds, for the last replies to leave
        self._client.disable_monitor()
        self._context.destroy()
