"""Requests to other agents, each of which gets a reply or times out."""

import itertools
from dataclasses import dataclass, field

from pdkv.core.effects import HangUp, Output, Send
from pdkv.core.kernel import Kernel, Signal, Timer
from pdkv.settings import limits
from pdkv.status import OK, Outcome, Status
from pdkv.wire.messages import Reply, Request, refuse

_IDLE_SECONDS = 60.0


@dataclass
class _Connection:
    used: float
    replies: int = 0
    # The oldest is first. Each has its deadline, and the count of replies when it was sent.
    pending: dict[int, tuple[Signal[Reply], float, int]] = field(default_factory=dict)
    timer: Timer | None = None  # one serves for all, since their deadlines are in order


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
        number = next(self._numbers)
        reply: Signal[Reply] = Signal(kernel)
        connection.pending[number] = reply, kernel.now + self._timeout, connection.replies
        if connection.timer is None:
            connection.timer = kernel.after(self._timeout, lambda: self._time_out(address))
        self._outputs.append(Send(address, number, request))
        return reply

    def keep_open(self, address: str) -> bool:
        """Whether there is a connection on which the peer has answered. It then counts as used."""
        connection = self._connections.get(address)
        if connection is None or not connection.replies:
            return False
        connection.used = self._kernel.now
        return True

    def _time_out(self, address: str) -> None:
        kernel, connection = self._kernel, self._connections[address]
        silence = Outcome(Status.WAIT_PROC_TIMEOUT, f"no answer in {self._timeout:g} s")
        connection.timer = None
        for number, (reply, deadline, replies) in list(connection.pending.items()):
            if deadline > kernel.now + 1e-6:
                connection.timer = kernel.after(
                    deadline - kernel.now, lambda: self._time_out(address)
                )
                return
            if connection.replies == replies:  # the connection may be dead without our knowing
                self.hang_up(address, silence)
                return
            del connection.pending[number]
            reply.set(refuse(*silence))

    def on_reply(self, address: str, number: int, reply: Reply) -> None:
        connection = self._connections.get(address)
        if connection and (waiting := connection.pending.pop(number, None)):
            connection.replies += 1
            waiting[0].set(reply)

    def hang_up(self, address: str, cause: Outcome) -> None:
        if connection := self._connections.pop(address, None):
            self._outputs.append(HangUp(address))
            if connection.timer:
                connection.timer.cancel()
            for reply, *_ in connection.pending.values():
                reply.set(refuse(*cause))

    def _close_when_idle(self, address: str, connection: _Connection) -> None:
        if self._connections.get(address) is not connection:
            return
        if connection.pending or self._kernel.now - connection.used < _IDLE_SECONDS:
            self._kernel.after(_IDLE_SECONDS, lambda: self._close_when_idle(address, connection))
        else:
            self.hang_up(address, OK)

    def unanswered(self) -> list[Signal[Reply]]:
        return [sent[0] for each in self._connections.values() for sent in each.pending.values()]
