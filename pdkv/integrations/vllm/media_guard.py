"""Keeps a decode engine from answering about other media than the prompt engine got."""

import logging
from typing import Any

import pdkv
from pdkv.integrations.vllm import media, versions
from pdkv.integrations.vllm.failures import Failures
from pdkv.integrations.vllm.identity import Identity
from pdkv.integrations.vllm.metrics import Stats
from pdkv.integrations.vllm.prompts import name_of, parameter
from pdkv.integrations.vllm.proxy import Call, Proxy

log = logging.getLogger("pdkv")

_OTHER_MEDIA = "other_media"
_UNCONFIRMED_MEDIA = "unconfirmed_media"


class MediaGuard:
    """A request that was told of a prefill fails if its media differ, or if nobody confirms them.

    If the prompt engine was called first, its note comes with the request. Otherwise this engine
    posts its own note, and the prompt engine's finding comes back in the ticket. A request with
    media takes no step until then, even if all of its prompt is in the prefix cache.
    """

    def __init__(
        self,
        agent: pdkv.TicketHolder,
        own_media: media.Media,
        stats: Stats,
        identity: Identity,
        proxy: Proxy,
        scheduler: Any,
    ) -> None:
        self.note = own_media.note
        self._agent = agent
        self._media = own_media
        self._stats = stats
        self._identity = identity
        self._proxy = proxy
        self._failures = Failures(scheduler)
        self._unconfirmed: dict[str, tuple[Any, Call]] = {}

    def holds_back(self, request: Any) -> bool:
        """Whether the request must not be scheduled now."""
        if request.request_id in self._unconfirmed or request.request_id in self._failures:
            versions.allow_loads(request)  # or vLLM may not wait
            return True
        return False

    def note_agrees(self, request: Any, ticket: object) -> bool:
        """Compare the media with the prompt engine's note. If they differ, the request fails."""
        note = media.Note.read(parameter(request, media.NOTE))
        if not note:
            self.give_up(request, f"its kv_transfer_params have no valid {media.NOTE}")
        elif difference := self._media.difference_if_same_prompt(note, request):
            self._fail_for_other_media(request, difference)
            self._has_finding(request, ticket, media.NOT_SAME)  # so that the agent counts it too
        return request.request_id not in self._failures

    def ticket_agrees(self, request: Any, ticket: pdkv.Ticket) -> bool:
        """The same for a ticket that was delivered."""
        if self._has_finding(request, ticket, media.SAME):
            return True
        self._fail_for_other_media(request, "the prompt engine got other media, as its log says")
        return False

    def ask(self, request: Any, call: Call) -> None:
        """Start the prefill now, and hold the request back until its ticket has come."""
        self._unconfirmed[request.request_id] = request, call
        self._proxy.invite(call)

    def answered(self) -> list[Call]:
        """The calls given to `ask` that have now ended, once for each request."""
        calls = []
        for request, call in list(self._unconfirmed.values()):
            if request.is_finished():
                pass
            elif ticket := self._proxy.ticket(call):
                self.ticket_agrees(request, ticket)
            elif failure := self._proxy.failure(call):
                self.give_up(request, failure)
            else:
                continue
            del self._unconfirmed[request.request_id]
            versions.restore_load_limit(request)
            calls.append(call)
        return calls

    def give_up(self, request: Any, why: str) -> None:
        """No prompt engine will say what media it got. A request that has none goes on."""
        if request.mm_features:
            doubt = "its media may be a stand-in, and no prompt engine has confirmed them"
            self._fail(request, _UNCONFIRMED_MEDIA, f"{doubt}: {why}")

    def _has_finding(self, request: Any, ticket: object, finding: str) -> bool:
        """False only if the ticket holds another. Its other faults do not count here."""
        causes: list[str] = []
        self._agent.check(
            ticket,
            identity={media.PART: finding} | self._identity.of(request),
            request_id=name_of(request),
            on_refusal=lambda cause, _: causes.append(cause),
        )
        return _OTHER_MEDIA not in causes

    def _fail_for_other_media(self, request: Any, difference: str) -> None:
        remedy = "send both engines the same images, audio and video"
        self._fail(request, _OTHER_MEDIA, f"{difference}; {remedy}")

    def _fail(self, request: Any, cause: str, message: str) -> None:
        self._stats.on_refusal(cause, message)
        log.error("request %r fails (%s): %s", request.request_id[:200], cause, message)
        self._failures.add(request)
