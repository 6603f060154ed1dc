"""Keeps the offers of waiting requests from expiring, and lets go of those that are not wanted."""

from pdkv.control.messages import Discard, Hold, outcome_of
from pdkv.core import limits
from pdkv.core.runtime.kernel import Signal
from pdkv.core.runtime.runtime import Context
from pdkv.status import Status
from pdkv.ticket import Ticket

RENEWALS = 3  # in the time of one lease
_FASTEST_RENEWAL = 0.01
_UNANSWERED = (Status.WAIT_PROC_TIMEOUT, Status.LINK_FAILED)


class Holds:
    def __init__(self, context: Context) -> None:
        self.name = context.fresh_id()
        self._context = context
        self._held: dict[str, Signal[None]] = {}

    def __len__(self) -> int:
        return len(self._held)

    def hold(self, ticket: Ticket) -> None:
        if ticket.offer not in self._held and not ticket.shared and len(self) < limits.HOLDS:
            dropped = self._held[ticket.offer] = Signal[None](self._context)
            self._context.spawn(self._renew(ticket, dropped))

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
            self._context.request(ticket.address, request)

    async def _renew(self, ticket: Ticket, dropped: Signal[None]) -> None:
        context, missed = self._context, 0
        while not dropped.done:
            reply = await context.request(ticket.address, Hold(ticket.incarnation, ticket.offer))
            outcome = outcome_of(reply)
            missed = 0 if outcome.ok else missed + 1
            if not outcome.ok and (outcome.status not in _UNANSWERED or missed > RENEWALS):
                break
            await context.wait(dropped, seconds=max(ticket.lease / RENEWALS, _FASTEST_RENEWAL))
        if not dropped.done:
            self.drop(ticket)
