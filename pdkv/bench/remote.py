"""Two hosts: the decode role asks the prompt role for caches and tickets, over one socket."""

import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

import pdkv
from pdkv.control.keys import derive
from pdkv.parse import Address
from pdkv.rig.gauge import Growth
from pdkv.rig.prompt import Host, LocalPrompt
from pdkv.rig.workloads import Side

_ANSWER_SECONDS = 300  # filling a cache on an NPU is the slowest request
_MAX_MESSAGE = 16 << 20


class Open(msgspec.Struct, tag=True):
    side: Side


class Offer(msgspec.Struct, tag=True):
    requests: list[list[int]]


class WatchMemory(msgspec.Struct, tag=True):
    pass


class ReadMemory(msgspec.Struct, tag=True):
    pass


class Finish(msgspec.Struct, tag=True):
    pass


Request = Open | Offer | WatchMemory | ReadMemory | Finish


class Reply(msgspec.Struct):
    value: Any = None
    error: str = ""


@contextmanager
def _socket(kind: int) -> Iterator[zmq.Socket[bytes]]:
    context = zmq.Context()
    try:
        made = context.socket(kind)
        made.maxmsgsize = _MAX_MESSAGE
        yield made
    finally:
        context.destroy(linger=500)


def serve(settings: pdkv.Settings, host: Host, say: Callable[[str], object]) -> None:
    """Be the prompt role, until a decode role has finished."""
    with _socket(zmq.REP) as listener, ExitStack() as engine:
        if settings.secret:
            # A caller must know the public key. It comes from the secret, and is never sent.
            listener.curve_secretkey = derive(settings.secret[0]).server_secret
            listener.curve_server = True
        try:
            listener.bind(f"tcp://{settings.listen}")
        except zmq.ZMQError as error:
            raise pdkv.InvalidArgumentError(
                f"cannot listen on {settings.listen}: {error}; give --listen "
                "an address of this host and a free port"
            ) from None
        port = listener.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]
        say(f"Waiting for: pdkv bench --role decode --peer {settings.host}:{port}")
        prompt = request = None
        while not isinstance(request, Finish):
            reply = Reply()
            try:
                request = msgspec.json.decode(listener.recv_multipart()[0], type=Request)
                match request:
                    case Open(side):
                        engine.close()
                        prompt = None
                        say(f"Serving {side.workload.name!a}")
                        prompt = LocalPrompt(engine, side, host)
                        reply.value = prompt.address
                    case Offer(requests) if prompt:
                        reply.value = prompt.offer(requests)
                    case WatchMemory() if prompt:
                        prompt.watch_memory()
                    case ReadMemory() if prompt:
                        reply.value = prompt.memory_growth()
                    case Offer() | WatchMemory() | ReadMemory():
                        reply.error = "it has no cache open; was it restarted?"
            except msgspec.DecodeError as error:
                reply.error = f"it is pdkv {pdkv.__version__}, and cannot read the request: {error}"
            except pdkv.PdkvError as error:
                reply.error = str(error)
                say(reply.error)
            listener.send(msgspec.json.encode(reply))


class RemotePrompt:
    """The prompt role, as the decode role sees it. It is told to finish when `stack` ends."""

    def __init__(
        self, stack: ExitStack, peer: Address, settings: pdkv.Settings, wait: float
    ) -> None:
        settings._check_reach(str(peer))
        self.address = ""
        self._peer = peer
        self._socket = stack.enter_context(_socket(zmq.DEALER))
        if settings.secret:
            keys = derive(settings.secret[0])
            self._socket.curve_serverkey = keys.server_public
            self._socket.curve_publickey = keys.client_public
            self._socket.curve_secretkey = keys.client_secret
        self._events = self._socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        )
        stack.callback(self._events.close)
        self._socket.connect(f"tcp://{peer}")
        if not self._events.poll(int(wait * 1000)):
            raise pdkv.LinkError(
                f"nothing answered at {peer} in {wait:g} s; start `pdkv bench --role prompt` there"
            )
        if recv_monitor_message(self._events)["event"] != zmq.EVENT_HANDSHAKE_SUCCEEDED:
            raise pdkv.LinkError(
                f"{peer} hung up; it must be `pdkv bench --role prompt`, with the same secret"
            )
        stack.callback(self._finish)

    def _finish(self) -> None:
        with suppress(zmq.Again):
            self._socket.send_multipart([b"", msgspec.json.encode(Finish())], zmq.NOBLOCK)

    def _ask(self, request: Request, kind: Any) -> Any:
        self._socket.send_multipart([b"", msgspec.json.encode(request)])
        ready, _, _ = zmq.select([self._socket, self._events], [], [], _ANSWER_SECONDS)
        if self._socket not in ready:
            fate = "has gone" if ready else f"has not answered in {_ANSWER_SECONDS} s"
            raise pdkv.LinkError(f"the prompt role at {self._peer} {fate}")
        try:
            reply = msgspec.json.decode(self._socket.recv_multipart()[-1], type=Reply)
            if not reply.error:
                return msgspec.convert(reply.value, kind)
        except msgspec.DecodeError:
            raise pdkv.LinkError(f"{self._peer} is not `pdkv bench --role prompt`") from None
        raise pdkv.PdkvError(f"the prompt role at {self._peer} failed: {reply.error!a}")

    def open(self, side: Side) -> "RemotePrompt":
        self.address = self._ask(Open(side), str)
        return self

    def offer(self, requests: Sequence[list[int]]) -> list[dict[str, Any]]:
        return list(self._ask(Offer(list(requests)), list[dict[str, Any]]))

    def watch_memory(self) -> None:
        self._ask(WatchMemory(), None)

    def memory_growth(self) -> Growth | None:
        growth: Growth | None = self._ask(ReadMemory(), Growth | None)
        return growth


def address_towards(peer: Address) -> str:
    """The address of this host that a connection to `peer` would start from. Nothing is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect(peer)
        except OSError as error:
            raise pdkv.LinkError(f"cannot reach {peer}: {error.strerror}") from None
        return str(probe.getsockname()[0])
