"""Requests to other agents, each of which gets a reply or times out."""

import itertools
from dataclasses import dataclass, field

from pdkv.control.messages import Reply, Request, refuse
from pdkv.core import limits
from pdkv.core.runtime.effects import HangUp, Output, Send
from pdkv.core.runtime.kernel import Kernel, Signal, Timer
from pdkv.status import OK, Outcome, Status

_IDLE_SECONDS = 60.0


@dataclass
class _Connection:
    used: float
    replies: int = 0
    pending: dict[int, tuple[Signal[Reply], Timer]] = field(default_factory=dict)


class Requests:
    def __init__(self, kernel: Kernel, outputs: list[Output], timeout: float) -> None:
        self._kernel, self._outputs, self._timeout = kernel, outputs, timeout
        self._connections: dict[str, _Connection] = {}
        self._numbers = itertools.count(1)

    def send(self, address: str, request: Request) -> Signal[Reply]:
        """The reply; or a Refusal of our own, after one call timeout at the latest."""
        kernel, connection = self._kernel, self._connections.get(address)
        if connection is None:
            if len(self._connections) >= limits.PEERS:
                cause = f"this agent already talks to {limits.PEERS} peers, which is its limit"
                return kernel.resolved(refuse(Status.CLUSTER_NUM_EXCEED_LIMIT, cause))
            connection = self._connections[address] = _Connection(kernel.now)
            self._close_when_idle(address, connection)
        connection.used = kernel.now
        number, replies = next(self._numbers), connection.replies

        def time_out() -> None:
            silence = Outcome(Status.WAIT_PROC_TIMEOUT, f"no answer in {self._timeout:g} s")
            if connection.replies == replies:  # the connection may be dead without our knowing
                self.hang_up(address, silence)
            else:
                connection.pending.pop(number)[0].set(refuse(*silence))

        reply: Signal[Reply] = Signal(kernel)
        connection.pending[number] = reply, kernel.after(self._timeout, time_out)
        self._outputs.append(Send(address, number, request))
        return reply

    def on_reply(self, address: str, number: int, reply: Reply) -> None:
        connection = self._connections.get(address)
        if connection and (waiting := connection.pending.pop(number, None)):
            connection.replies += 1
            waiting[1].cancel()
            waiting[0].set(reply)

    def hang_up(self, address: str, cause: Outcome) -> None:
        if connection := self._connections.pop(address, None):
            self._outputs.append(HangUp(address))
            for reply, timer in connection.pending.values():
                timer.cancel()
                reply.set(refuse(*cause))

    def _close_when_idle(self, address: str, connection: _Connection) -> None:
        if self._connections.get(address) is not connection:
            return
        if connection.pending or self._kernel.now - connection.used < _IDLE_SECONDS:
            self._kernel.after(_IDLE_SECONDS, lambda: self._close_when_idle(address, connection))
        else:
            self.hang_up(address, OK)

    def unanswered(self) -> list[Signal[Reply]]:
        return [reply for each in self._connections.values() for reply, _ in each.pending.values()]
