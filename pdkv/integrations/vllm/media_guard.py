"""Keeps a decode engine from answering about other media than the prompt engine got.

A request that was told of a prefill fails if its media differ, or if no prompt engine confirms
them. `media.py` says why, and how they are compared.

If the prompt engine was called first, its note comes with the request, and is compared here.
Otherwise this engine posts its own note, and the prompt engine's verdict comes back in the ticket.
A request with media takes no step until then, even if all of its prompt is in the prefix cache.
"""

import logging
from typing import Any

import pdkv
from pdkv.integrations.vllm import media, versions
from pdkv.integrations.vllm.endings import Endings
from pdkv.integrations.vllm.identity import Identity
from pdkv.integrations.vllm.metrics import ConnectorStats
from pdkv.integrations.vllm.prompts import new_name_for, transfer_param
from pdkv.integrations.vllm.proxy import AwaitedTicket, Proxy

log = logging.getLogger("pdkv")

# Causes, as they appear in the log and in the metrics
_OTHER_MEDIA = "other_media"
_UNCONFIRMED_MEDIA = "unconfirmed_media"


class MediaGuard:
    def __init__(
        self,
        agent: pdkv.Agent | pdkv.TicketHolder,
        own_media: media.Media,
        stats: ConnectorStats,
        identity: Identity,
        proxy: Proxy,
        endings: Endings,
    ) -> None:
        self._agent = agent
        self._media = own_media
        self._stats = stats
        self._identity = identity
        self._proxy = proxy
        self._endings = endings
        self._unconfirmed: dict[str, tuple[Any, AwaitedTicket]] = {}  # by vLLM's id

    def note(self, request: Any) -> dict[str, Any]:
        """This engine's note about the request's media, for the prompt engine."""
        return self._media.note(request)

    def holds_back(self, request: Any) -> bool:
        """Whether the request must not be scheduled now."""
        if request.request_id in self._unconfirmed or request.request_id in self._endings:
            versions.allow_loads(request)  # or vLLM may ignore the connector, and schedule it
            return True
        return False

    def note_agrees(self, request: Any, ticket: object) -> bool:
        """Compare the media with the prompt engine's note. If they differ, the request fails."""
        note = media.Note.read(transfer_param(request, media.NOTE))
        if not note:
            self.give_up(request, f"its kv_transfer_params have no valid {media.NOTE}")
        elif difference := self._media.difference_if_same_prompt(note, request):
            self._fail_for_other_media(request, difference)
            # The agent refuses the ticket for this, and so counts the refusal in its own stats.
            self._refusals(request, ticket, verdict=media.NOT_SAME)
        return request.request_id not in self._endings

    def ticket_agrees(self, request: Any, ticket: pdkv.Ticket) -> bool:
        """Read the verdict in a delivered ticket. If the media differ, the request fails."""
        if _OTHER_MEDIA not in self._refusals(request, ticket, verdict=media.SAME):
            return True  # any other fault of the ticket is for `Arrivals` to find
        self._fail_for_other_media(request, "the prompt engine got other media, as its log says")
        return False

    def ask(self, request: Any, awaited: AwaitedTicket) -> None:
        """Start the prefill now, and hold the request back until its ticket has come."""
        self._unconfirmed[request.request_id] = request, awaited
        self._proxy.invite(awaited)

    def take_answered(self) -> list[AwaitedTicket]:
        """Stop holding back those whose verdict has come or never will. Gives what each awaited."""
        answered = []
        for request, awaited in list(self._unconfirmed.values()):
            if self._settle(request, awaited):
                del self._unconfirmed[request.request_id]
                versions.restore_load_limit(request)
                answered.append(awaited)
        return answered

    def _settle(self, request: Any, awaited: AwaitedTicket) -> bool:
        """Act on the verdict, or on the news that none will come. False if neither is here yet."""
        if request.is_finished():
            return True
        if ticket := self._proxy.ticket(awaited):
            self.ticket_agrees(request, ticket)
            return True
        if failure := self._proxy.follow_up(awaited):
            self.give_up(request, failure)
            return True
        return False

    def give_up(self, request: Any, why: str) -> None:
        """No prompt engine will say what media it got. The request fails if it has any."""
        if request.mm_features:
            doubt = "its media may be a stand-in, and no prompt engine has confirmed them"
            self._fail(request, _UNCONFIRMED_MEDIA, f"{doubt}: {why}")

    def _refusals(self, request: Any, ticket: object, verdict: str) -> list[str]:
        """Why the agent refuses the ticket, if it does, when it expects this verdict in it."""
        causes: list[str] = []
        self._agent.check(
            ticket,
            identity={media.PART: verdict} | self._identity.of(request),
            request_id=new_name_for(request),
            on_refusal=lambda cause, _: causes.append(cause),
        )
        return causes

    def _fail_for_other_media(self, request: Any, difference: str) -> None:
        remedy = "send both engines the same images, audio and video"
        self._fail(request, _OTHER_MEDIA, f"{difference}; {remedy}")

    def _fail(self, request: Any, cause: str, message: str) -> None:
        self._stats.add("refused_tickets", label=cause)
        log.error("request %r fails (%s): %s", request.request_id[:200], cause, message)
        self._endings.fail(request)
