"""Keeps the offers of waiting requests from expiring, and lets go of those that are not wanted."""

from pdkv.control.messages import Discard, Hold, outcome_of
from pdkv.core import limits
from pdkv.core.runtime.kernel import Signal
from pdkv.core.runtime.runtime import Runtime
from pdkv.status import Status
from pdkv.ticket import Ticket

RENEWALS = 3  # in the time of one lease
_FASTEST_RENEWAL = 0.01
_UNANSWERED = (Status.WAIT_PROC_TIMEOUT, Status.LINK_FAILED)


class Holds:
    def __init__(self, runtime: Runtime) -> None:
        self.name = runtime.fresh_id()
        self._runtime = runtime
        self._held: dict[str, Signal[None]] = {}

    def __len__(self) -> int:
        return len(self._held)

    def hold(self, ticket: Ticket) -> None:
        if ticket.offer not in self._held and not ticket.shared and len(self) < limits.HOLDS:
            dropped = self._held[ticket.offer] = Signal[None](self._runtime)
            self._runtime.spawn(self._renew(ticket, dropped))

    def drop(self, ticket: Ticket) -> None:
        if dropped := self._held.pop(ticket.offer, None):
            dropped.set(None)

    def drop_all(self) -> None:
        while self._held:
            self._held.popitem()[1].set(None)

    def discard(self, ticket: Ticket) -> None:
        self.drop(ticket)
        if not ticket.shared:
            request = Discard(ticket.incarnation, ticket.offer, self.name)
            self._runtime.requests.send(ticket.address, request)

    async def _renew(self, ticket: Ticket, dropped: Signal[None]) -> None:
        """Until the desk refuses, or has been silent for so long that the offer has expired."""
        runtime, request = self._runtime, Hold(ticket.incarnation, ticket.offer, self.name)
        every = max(ticket.lease / RENEWALS, _FASTEST_RENEWAL)
        renewed = runtime.now
        while not dropped.done:
            asked = runtime.now
            status = outcome_of(await runtime.requests.send(ticket.address, request)).status
            if status is Status.SUCCESS:
                renewed, pause = runtime.now, every
            elif status in _UNANSWERED and asked < renewed + ticket.lease:
                # A desk that comes back in the lease's last moment must find a renewal waiting.
                pause = asked + min(every, runtime.policy.call_timeout) - runtime.now
            else:
                break
            await runtime.wait(dropped, seconds=max(pause, 0.0))
        if not dropped.done:
            self.drop(ticket)
