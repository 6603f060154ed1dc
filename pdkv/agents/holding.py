"""An agent's methods for the tickets of requests that are still waiting in a queue."""

import contextlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from pdkv.agents.base import AgentBase
from pdkv.agents.prefix_match import PrefixMatch
from pdkv.core.pulls.order import Named
from pdkv.core.pulls.prefix import count_miss, match
from pdkv.core.runtime import Throttle
from pdkv.driver.threads import Promise
from pdkv.errors import AgentUnhealthyError, InvalidArgumentError
from pdkv.settings import limits
from pdkv.settings.parse import parse_int, parse_seconds, printable
from pdkv.wire import refusals
from pdkv.wire.names import Invitation, OfferName, admit_name, require_tokens
from pdkv.wire.refusals import TicketError
from pdkv.wire.ticket import PromptDigest, Ticket, check_identity, signed

log = logging.getLogger("pdkv")

OTHER_PROMPT = "the offer is for other tokens or another context than this request's"


def _invitation_id(given: object) -> str:
    name = given.get("id") if isinstance(given, Mapping) and "offer" not in given else None
    return name if isinstance(name, str) else ""


class Holding(AgentBase):
    """These calls do not block, never raise for a ticket and never end a pull."""

    def check(
        self,
        ticket: object,
        *,
        tokens: Sequence[int] | None = None,
        context: bytes | None = None,
        identity: Mapping[str, str] | None = None,
        request_id: str | None = None,
        on_refusal: Callable[[str, str], object] | None = None,
    ) -> Ticket | None:
        """The ticket, if it is well formed, trusted and for this prompt. It asks no one.

        A refusal is counted by its cause, logged under `request_id` at a bounded rate, and given
        to `on_refusal(cause, message)` before this returns.
        """
        prompt = PromptDigest(tokens, context)
        parts = self._identity(identity)
        offer = None
        try:
            admitted = self._admit(ticket)
            offer = admitted.offer
            check_identity(admitted, parts)
            if not prompt.matches(admitted):
                raise TicketError(OTHER_PROMPT, refusals.OTHER_TOKENS)
        except TicketError as error:
            cause, message = error.cause, str(error)
            self._loop.post(lambda: self._node.runtime.count_refusal(cause, message))
            if cause == refusals.OTHER_MODEL:  # it never links, so `pdkv status` has no other lead
                self._loop.post(lambda: self._node.neighbours.meet(admitted.address))
        else:
            return admitted
        line = f"{refusals.subject(request_id, offer)}: its ticket is refused ({cause}): {message}"
        if allowed := self._throttle.line(cause, line, time.monotonic()):
            log.warning("%s", printable(allowed))
        if on_refusal:
            on_refusal(cause, message)
        return None

    def match_prefix(
        self,
        ticket: object,
        *,
        tokens: Sequence[int],
        block_size: int,
        context: bytes | None = None,
        identity: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> PrefixMatch:
        """Ask how much of an offer is the start of `tokens`, as a partial pull does first.

        The answer is a ticket for those tokens, which is pulled like any other. Asking spends
        nothing, and a miss is not counted as a refusal.
        """
        prompt = PromptDigest(tokens, context)
        if prompt.tokens is None:
            raise InvalidArgumentError("match_prefix() needs tokens=, to compare with the offer's")
        block = parse_int("block_size", block_size, 1)
        seconds = self._settings.policy.call_timeout
        if timeout is not None:
            seconds = parse_seconds("timeout", timeout)
        parts = self._identity(identity)
        runtime = self._node.runtime
        answer: Promise[Ticket | str] = Promise()
        try:
            admitted = self._admit(ticket)
        except TicketError as error:
            why = str(error)
            self._loop.post(lambda: count_miss(runtime, refusals.REFUSED, why))
            answer.set(why)
            return PrefixMatch(answer)

        async def ask() -> None:
            found = await match(runtime, admitted, prompt, parts, block, seconds)
            if isinstance(found, Ticket) and self._ticket_keys:
                found = signed(found, self._ticket_keys[0])
            self._loop.resolve(answer, found)

        self._loop.post(lambda: runtime.spawn(ask()), answer)
        return PrefixMatch(answer)

    @cached_property
    def _throttle(self) -> Throttle:
        return Throttle()

    def _trusted(self, ticket: object) -> Ticket | None:
        try:
            return self._admit(ticket)
        except TicketError:
            return None

    def hold(self, ticket: object) -> None:
        """Keep the offer from expiring, for one request, until a pull or a discard ends that hold.

        Holds beyond the offer's `readers` are taken for repeats.
        """
        self._post(self._node.hold, ticket)

    def discard(
        self, ticket: object, *, tokens: Sequence[int] | None = None, context: bytes | None = None
    ) -> None:
        """Let the offer go unread. For an invitation, that is the one delivered now or later.

        For an OfferName, it is the one made now or within a lease, if it has these `tokens` and
        this `context`.
        """
        if isinstance(ticket, OfferName):
            self._check_process()
            prompt = PromptDigest(tokens, context)
            require_tokens(prompt, "discarding an OfferName")
            with contextlib.suppress(TicketError):
                wanted = admit_name(ticket, self._settings)
                named = Named(ticket.name, prompt)
                self._loop.post(lambda: self._node.doors.discard(wanted, named))
        elif name := _invitation_id(ticket):
            self._check_process()
            self._loop.post(lambda: self._node.close_invitation(name))
        else:
            self._post(self._node.discard, ticket)

    def invite(self) -> dict[str, str]:
        """JSON for a prompt side's `offer(invitation=)`, which then delivers its ticket here.

        It lasts for `Policy.name_timeout`. Discard it when its request has ended.
        """
        self._check_alive()
        if (name := self._loop.ask(self._node.invitations.invite)) is None:
            cause = f"{limits.HOLDS} invitations are open, which is the limit; discard some"
            raise AgentUnhealthyError(cause, reason="overloaded", details={})
        invitation = Invitation(self.address, name)
        keys = self._ticket_keys
        signature = invitation.signature_with(keys[0]) if keys else ""
        return {"address": self.address, "id": name, "signature": signature}

    def delivered(self, invitation: object) -> Ticket | None:
        """The newest ticket that has come for an invitation. It is held, but not yet checked."""
        self._check_process()
        return self._node.invitations.newest(_invitation_id(invitation))

    def _post(self, work: Callable[[Ticket], None], ticket: object) -> None:
        if admitted := self._trusted(ticket):
            self._loop.post(lambda: work(admitted))
