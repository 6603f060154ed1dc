"""Keeps the offers of waiting requests from expiring, and lets go of those that are not wanted."""

from pdkv.control.messages import Discard, Hold
from pdkv.core import limits
from pdkv.core.runtime.kernel import Signal
from pdkv.core.runtime.runtime import Runtime
from pdkv.core.runtime.watch import Watch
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
        request, every = Hold(ticket.incarnation, ticket.offer), ticket.lease / RENEWALS
        watch = Watch(self._runtime, ticket.address, request, RENEWALS + 1, _UNANSWERED)
        if await watch.until_lost(0, max(every, _FASTEST_RENEWAL), dropped):
            self.drop(ticket)
