"""The tickets that this side has asked prompt sides to deliver."""

from collections.abc import Callable

from pdkv.core.kernel import Timer
from pdkv.core.runtime import Runtime
from pdkv.settings import limits
from pdkv.status import Status
from pdkv.wire.messages import DONE, Deliver, Reply, refuse
from pdkv.wire.ticket import Ticket


class Invitations:
    """The open invitations, by id. Any thread may read `tickets`, each held from its arrival."""

    def __init__(self, runtime: Runtime, hold: Callable[[Ticket], object]) -> None:
        self.tickets: dict[str, Ticket] = {}
        self._runtime = runtime
        self._hold = hold
        self._open: dict[str, Timer] = {}

    def __len__(self) -> int:
        return len(self._open)

    def invite(self) -> str | None:
        """A new invitation's id; None if there are too many."""
        if len(self) >= limits.HOLDS:
            return None
        name = self._runtime.fresh_id()
        self._close_after(name, self._runtime.policy.name_timeout)
        return name

    def serve(self, request: Deliver) -> Reply:
        name, ticket = request.invitation, request.ticket
        if name not in self._open or self.tickets.get(name, ticket).offer != ticket.offer:
            return refuse(Status.REQUEST_ALREADY_COMPLETED, "nobody waits for this ticket")
        self.tickets[name] = ticket
        self._open[name].cancel()
        self._close_after(name, self._runtime.policy.max_hold)
        self._hold(ticket)
        return DONE

    def close(self, name: str) -> Ticket | None:
        """Its ticket, if one has come. One that comes later is turned away."""
        if timer := self._open.pop(name, None):
            timer.cancel()
        return self.tickets.pop(name, None)

    def _close_after(self, name: str, seconds: float) -> None:
        self._open[name] = self._runtime.after(seconds, lambda: self.close(name))
