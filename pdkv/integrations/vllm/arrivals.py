"""Finds out whether a request that reaches a decode engine can use its ticket."""

import contextlib
import time
from dataclasses import dataclass
from typing import Any, Protocol

import pdkv
from pdkv.integrations.vllm import versions
from pdkv.integrations.vllm.identity import Identity
from pdkv.integrations.vllm.media_guard import MediaGuard
from pdkv.integrations.vllm.metrics import ConnectorStats
from pdkv.integrations.vllm.prompts import Label, Prompts, new_name_for, transfer_param
from pdkv.integrations.vllm.proxy import URL, Proxy
from pdkv.integrations.vllm.shortfalls import Cause
from pdkv.integrations.vllm.tickets import AnyTicket, Tickets

_IN_UPDATE = Cause("it came while the engine was paused for new weights", mendable=True)
_ONE_TICKET = "vLLM returns one ticket for a whole list of prompts, so send each prompt by itself"


@dataclass
class Wanted:
    """A request with a ticket that it can use."""

    request: Any
    ticket: AnyTicket
    identity: dict[str, str]
    label: Label
    hit: int = 0  # its tokens in the local prefix cache, when vLLM last asked
    match: pdkv.PrefixMatch | None = None  # if the ticket is only for a start of the prompt
    wait_until: float = 0.0  # on the monotonic clock: how long the scheduler waits for that

    def is_settled(self) -> bool:
        """Whether `to_pull` is known."""
        return not self.match or self.match.done(max(0.0, self.wait_until - time.monotonic()))

    @property
    def to_pull(self) -> AnyTicket | None:
        return self.match.result() if self.match else self.ticket


class Refuse(Protocol):
    """Hears why a request cannot use its ticket, and whether that has been `logged` already."""

    def __call__(self, request: Any, cause: Cause, *, logged: bool = False) -> None: ...


class Arrivals:
    def __init__(
        self,
        agent: pdkv.Agent | pdkv.TicketHolder,
        prompts: Prompts,
        stats: ConnectorStats,
        identity: Identity,
        guard: MediaGuard,
        proxy: Proxy,
        tickets: Tickets,
        refuse: Refuse,
    ) -> None:
        self._agent = agent
        self._prompts = prompts
        self._stats = stats
        self._identity = identity
        self._guard = guard
        self._proxy = proxy
        self._tickets = tickets
        self._refuse = refuse

    def admit(self, request: Any) -> Wanted | None:
        """What the request wants loaded, if anything. It uses that ticket from now on."""
        if not transfer_param(request, "do_remote_prefill"):
            return None
        given = transfer_param(request, "pdkv")
        identity = self._identity.of(request)
        if given is None and transfer_param(request, URL) is not None:
            if not request.abort_immediately:
                return self._admit_before_prefill(request, identity)
        elif request.abort_immediately:
            # vLLM tells of a rejected request with this stand-in, which has no prompt to check.
            weights = {"weights": identity["weights"]}
            ticket = self._agent.check(given, identity=weights, request_id=new_name_for(request))
            if ticket:
                self._tickets.give_back_if_unused(ticket)
        elif self._guard.note_agrees(request, given):
            return self._admit_after_prefill(request, given, identity)
        else:
            # The request fails, and so would a retry with the same media. Nobody needs the offer.
            with contextlib.suppress(pdkv.InvalidArgumentError):  # there may be no ticket
                self._tickets.give_back_if_unused(pdkv.Ticket.from_dict(given))
        return None

    def _admit_after_prefill(
        self, request: Any, given: object, identity: dict[str, str]
    ) -> Wanted | None:
        if obstacle := self._prompts.obstacle(request):
            self._refuse(request, Cause(obstacle))
            return None
        label = Label.of(request)
        ticket = self._check(request, given, identity, label)
        if not ticket:
            return None
        if self._identity.in_update:
            self._refuse(request, _IN_UPDATE)
            self._tickets.give_back_if_unused(ticket)
            return None
        if ticket.address == self._agent.address:  # the prefix cache has what it can of that
            self._tickets.give_back_if_unused(ticket)
            return None
        self._tickets.use_and_hold(ticket)
        return Wanted(request, ticket, identity, label)

    def _admit_before_prefill(self, request: Any, identity: dict[str, str]) -> Wanted | None:
        if obstacle := self._proxy.obstacle(request):
            self._refuse(request, Cause(obstacle))
            self._guard.give_up(request, obstacle)
            return None
        num_tokens = request.num_prompt_tokens - self._prompts.left_out
        awaited = self._proxy.awaited_by(request, num_tokens, self._guard.note(request))
        if request.mm_features:
            self._tickets.use(awaited)  # until `guard.take_answered` gives it back
            self._guard.ask(request, awaited)
        if self._identity.in_update:
            self._refuse(request, _IN_UPDATE)
        elif obstacle := self._prompts.obstacle(request):
            self._refuse(request, Cause(obstacle))
        elif awaited.num_tokens >= 1:
            self._tickets.use(awaited)
            return Wanted(request, awaited, identity, Label.of(request))
        self._tickets.give_back_if_unused(awaited)
        return None

    def check_delivered(self, wanted: Wanted, delivered: pdkv.Ticket) -> pdkv.Ticket | None:
        """The ticket that has come for an awaited one, if the request can use it."""
        request = wanted.request
        if not self._guard.ticket_agrees(request, delivered):
            return None
        ticket = self._check(request, delivered, wanted.identity, wanted.label)
        if ticket and ticket.num_tokens != wanted.ticket.num_tokens:
            self._refuse(request, Cause("its ticket is not for the tokens that were asked for"))
            return None
        return ticket

    def _check(
        self, request: Any, given: object, identity: dict[str, str], label: Label
    ) -> pdkv.Ticket | None:
        """The ticket, if this request can use it.

        If not, its offer is left alone, since the request that it is for may still be on its way.
        """

        def on_refusal(cause: str, message: str) -> None:
            self._stats.add("refused_tickets", label=cause)
            text = f"its ticket is refused ({cause}): {message}"
            if cause == "other_tokens" and "cmpl-" in request.request_id:
                text = f"{text}; {_ONE_TICKET}"
            self._refuse(request, Cause(text), logged=True)

        ticket = self._agent.check(
            given,
            tokens=label.tokens(versions.prompt_tokens(request)),
            context=label.context,
            identity=identity,
            request_id=new_name_for(request),
            on_refusal=on_refusal,
        )
        if ticket and ticket.num_tokens >= request.num_prompt_tokens:
            cause = Cause("its ticket leaves no token to run, so it is for a longer prompt")
            self._refuse(request, cause)
            return None
        return ticket
