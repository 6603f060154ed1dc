"""Connects the two halves of a command that runs on two hosts.

`pdkv bench` and `pdkv doctor --hardware` each have a decode role, which drives the run, and a
prompt role, which does what it is asked over one socket. Requests and answers are JSON of declared
types. Nothing from the other host is unpickled, since that would let it run any code here.
"""

import dataclasses
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

import pdkv
from pdkv.settings.parse import Address, is_loopback
from pdkv.wire.keys import derive

_ANSWER_SECONDS = 300  # filling a cache on an NPU is the slowest request
_MAX_MESSAGE = 16 << 20


class Roles(NamedTuple):
    """The command line that starts each role, for messages. An address follows `decode`."""

    prompt: str
    decode: str


class Finish(msgspec.Struct, tag=True):
    pass


class Reply(msgspec.Struct):
    value: Any = None
    error: str = ""


class RoleLostError(pdkv.LinkError):
    """The prompt role has gone, so no later request can succeed."""


@contextmanager
def _socket(kind: int) -> Iterator[zmq.Socket[bytes]]:
    context = zmq.Context()
    try:
        made = context.socket(kind)
        made.maxmsgsize = _MAX_MESSAGE
        yield made
    finally:
        context.destroy(linger=500)


def serve(
    roles: Roles,
    settings: pdkv.Settings,
    requests: Any,
    answer: Callable[[Any], object],
    say: Callable[[str], object],
) -> None:
    """Be the prompt role, until a decode role has finished. `requests` is a union of structs."""
    with _socket(zmq.REP) as listener:
        if settings.secret:
            # A client must know our public key, which is derived from the secret and never sent.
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
        say(f"Waiting for: {roles.decode} {settings.host}:{port}")
        request = None
        while not isinstance(request, Finish):
            reply = Reply()
            try:
                request = msgspec.json.decode(listener.recv_multipart()[0], type=requests | Finish)
                if not isinstance(request, Finish):
                    reply.value = answer(request)
            except msgspec.DecodeError as error:
                reply.error = (
                    f"it is `{roles.prompt}` of pdkv {pdkv.__version__}, and cannot read the "
                    f"request: {error}"
                )
            except pdkv.PdkvError as error:
                reply.error = str(error)
                say(reply.error)
            listener.send(msgspec.json.encode(reply))


class RoleClient:
    """The decode role's connection to the prompt role, which finishes when `stack` ends."""

    def __init__(
        self, stack: ExitStack, roles: Roles, peer: Address, settings: pdkv.Settings, wait: float
    ) -> None:
        settings._check_reach(str(peer))
        self.peer = peer
        self._roles = roles
        self._lost = ""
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
                f"nothing answered at {peer} in {wait:g} s; start `{roles.prompt}` there"
            )
        if recv_monitor_message(self._events)["event"] != zmq.EVENT_HANDSHAKE_SUCCEEDED:
            raise pdkv.LinkError(
                f"{peer} hung up; it must be `{roles.prompt}`, with the same secret"
            )
        stack.callback(self._finish)

    def _finish(self) -> None:
        with suppress(zmq.Again):
            self._socket.send_multipart([b"", msgspec.json.encode(Finish())], zmq.NOBLOCK)

    def ask(self, request: msgspec.Struct, kind: Any) -> Any:
        """Send a request, and return the answer converted to the type `kind`."""
        if not self._lost:
            self._socket.send_multipart([b"", msgspec.json.encode(request)])
            ready, _, _ = zmq.select([self._socket, self._events], [], [], _ANSWER_SECONDS)
            if self._socket not in ready:
                self._lost = "has gone" if ready else f"has not answered in {_ANSWER_SECONDS} s"
        if self._lost:
            raise RoleLostError(f"the prompt role at {self.peer} {self._lost}")
        try:
            reply = msgspec.json.decode(self._socket.recv_multipart()[-1], type=Reply)
            if not reply.error:
                return msgspec.convert(reply.value, kind)
        except msgspec.DecodeError:
            raise pdkv.LinkError(f"{self.peer} is not `{self._roles.prompt}`") from None
        raise pdkv.PdkvError(f"the prompt role at {self.peer} failed: {reply.error!a}")


def facing(peer: Address, settings: pdkv.Settings) -> pdkv.Settings:
    """`settings`, changed if need be to listen on an address that `peer` can reach."""
    if not is_loopback(settings.host) or is_loopback(peer.host):
        return settings
    settings._check_reach(str(peer))
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect(peer)  # this only looks up the route, and sends nothing
        except OSError as error:
            raise pdkv.LinkError(f"cannot reach {peer}: {error.strerror}") from None
        return dataclasses.replace(settings, listen=Address(probe.getsockname()[0], 0))
