"""The tickets that this side has asked prompt sides to deliver.

A router that repeats a prefill sends the same invitation again, to the same engine or to another.
So several offers may answer one invitation. The newest is the one to pull, but a pull may still be
reading an earlier one, so all are kept until the invitation is closed.
"""

from collections.abc import Callable

from pdkv.core.kernel import Timer
from pdkv.core.runtime import Runtime
from pdkv.settings import limits
from pdkv.status import Status
from pdkv.wire.messages import DONE, Deliver, Reply, refuse
from pdkv.wire.ticket import Ticket


class Invitations:
    """The open invitations, by id. Each ticket is held from its arrival."""

    def __init__(self, runtime: Runtime, hold: Callable[[Ticket], object]) -> None:
        self._runtime = runtime
        self._hold = hold
        self._open: dict[str, Timer] = {}
        self._tickets: dict[str, tuple[Ticket, ...]] = {}  # in the order of their arrival

    def __len__(self) -> int:
        return len(self._open)

    def invite(self) -> str | None:
        """A new invitation's id; None if there are too many."""
        if len(self) >= limits.HOLDS:
            return None
        name = self._runtime.fresh_id()
        self._close_after(name, self._runtime.policy.name_timeout)
        return name

    def newest(self, name: str) -> Ticket | None:
        """Any thread may ask this."""
        tickets = self._tickets.get(name)
        return tickets[-1] if tickets else None

    def serve(self, request: Deliver) -> Reply:
        name, ticket = request.invitation, request.ticket
        earlier = self._tickets.get(name, ())
        is_new = all(each.offer != ticket.offer for each in earlier)
        if name not in self._open or (is_new and len(earlier) >= limits.TICKETS_PER_INVITATION):
            return refuse(Status.REQUEST_ALREADY_COMPLETED, "nobody waits for this ticket")
        if is_new:
            self._tickets[name] = (*earlier, ticket)
            self._hold(ticket)
        if self.newest(name) == ticket:
            self._open[name].cancel()
            self._close_after(name, self._runtime.policy.max_hold)
        return DONE

    def close(self, name: str) -> tuple[Ticket, ...]:
        """The tickets that have come. Any that come later are turned away."""
        if timer := self._open.pop(name, None):
            timer.cancel()
        return self._tickets.pop(name, ())

    def _close_after(self, name: str, seconds: float) -> None:
        self._open[name] = self._runtime.after(seconds, lambda: self.close(name))
