"""Looking after the tickets of requests that are still in a queue."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pdkv.agents.agent import Agent
from pdkv.errors import InvalidArgumentError
from pdkv.identity import differing_from_hint
from pdkv.ticket import PromptDigest, Ticket, admit

log = logging.getLogger("pdkv")


class Holding(Agent):
    """These calls do not block, are idempotent, never raise for a ticket and never end a pull."""

    def _admit(self, ticket: object) -> Ticket:
        self._check_process()
        return admit(ticket, self._ticket_keys, self._settings.insecure)

    def check(
        self,
        ticket: object,
        *,
        tokens: Sequence[int] | None = None,
        context: bytes | None = None,
        identity: Mapping[str, str] | None = None,
    ) -> Ticket | None:
        """The ticket, if it is well formed, trusted and for this prompt. It asks no one.

        If the ticket shows that a part of `identity` differs, the log names that part.
        """
        prompt, parts = PromptDigest(tokens, context), self._identity(identity)
        admitted = self._trusted(ticket)
        if not (admitted and prompt.matches(admitted)):
            return None
        if part := differing_from_hint(parts, admitted.offer, admitted.identity):
            message = "a ticket from %s is refused: %r differs, and is '%s' here"
            log.warning(message, admitted.address, part, parts[part])
            return None
        return admitted

    def _trusted(self, ticket: object) -> Ticket | None:
        try:
            return self._admit(ticket)
        except InvalidArgumentError:
            return None

    def hold(self, ticket: object) -> None:
        """Keep the offer from expiring until it is pulled or discarded."""
        self._post(self._node.hold, ticket)

    def discard(self, ticket: object) -> None:
        """Let the offer go unread."""
        self._post(self._node.discard, ticket)

    def _post(self, work: Callable[[Ticket], None], ticket: object) -> None:
        if admitted := self._trusted(ticket):
            self._loop.post(lambda: work(admitted))


class TicketHolder(Holding):
    """`check`, `hold` and `discard`, for a scheduler that has no cache."""

    _role = "decode"

    def __init__(self, **settings: Any) -> None:
        self._start(settings, lambda: None)

    @classmethod
    def for_ranks(cls, addresses: Iterable[str], **settings: Any) -> "TicketHolder":
        """One that also answers for the health and stats of its engine's DecodeAgents."""
        holder = cls.__new__(cls)
        holder._start(settings, lambda: holder._watch_ranks(addresses))
        return holder
