"""Keeps the offers of waiting requests from expiring, and lets go of those that are not wanted."""

from msgspec.structs import replace

from pdkv.core.kernel import Signal
from pdkv.core.runtime import Runtime
from pdkv.settings import limits
from pdkv.status import Status
from pdkv.wire import messages
from pdkv.wire.messages import Discard, Hold, outcome_of
from pdkv.wire.ticket import PromptDigest, Ticket

RENEWALS = 3  # in the time of one lease
_FASTEST_RENEWAL = 0.01
_UNANSWERED = (Status.WAIT_PROC_TIMEOUT, Status.LINK_FAILED)


class Holds:
    def __init__(self, runtime: Runtime) -> None:
        self.name = runtime.fresh_id()
        self._runtime = runtime
        self._held: dict[str, Signal[None]] = {}
        self._sought = 0  # names whose offers are to be discarded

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

    def discard_named(self, wanted: Ticket, name: str, prompt: PromptDigest) -> None:
        """`wanted` is what is known of its ticket. It may be made up to one lease later."""
        if self._sought < limits.AWAITED_NAMES:
            self._sought += 1
            self._runtime.spawn(self._seek(wanted, name, prompt))

    async def _seek(self, wanted: Ticket, name: str, prompt: PromptDigest) -> None:
        runtime, find = self._runtime, messages.Find(name, self._runtime.policy.call_timeout / 2)
        until = runtime.now + wanted.lease
        reply = await runtime.requests.send(wanted.address, find)
        while isinstance(reply, messages.NotReady) and runtime.now < until:
            reply = await runtime.requests.send(wanted.address, find)
        self._sought -= 1
        # Anyone may guess a name, so only one who knows the offer's tokens may end it.
        if (
            isinstance(reply, messages.Found)
            and reply.ticket.num_tokens == wanted.num_tokens
            and prompt.matches(reply.ticket, must_know=True)
        ):
            self.discard(replace(reply.ticket, address=wanted.address))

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
