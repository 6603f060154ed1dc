"""Keeps a decode engine from answering about other media than the prompt engine got.

A request that was told of a prefill fails if its media differ, or if no prompt engine confirms
them. `media.py` says why, and how they are compared.

If the prompt engine was called first, its note comes with the request, and is compared here.
Otherwise this engine posts its own note, and the prompt engine's verdict comes back in the ticket.
A request with media takes no step until then, even if all of its prompt is in the prefix cache.
"""

import logging
from typing import Any

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.request import RequestStatus

import pdkv
from pdkv.integrations.vllm import media, versions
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
        agent: pdkv.TicketHolder,
        own_media: media.Media,
        stats: ConnectorStats,
        identity: Identity,
        proxy: Proxy,
        scheduler: Any,
    ) -> None:
        self._agent = agent
        self._media = own_media
        self._stats = stats
        self._identity = identity
        self._proxy = proxy
        self._failing = _FailingRequests(scheduler)
        self._unconfirmed: dict[str, tuple[Any, AwaitedTicket]] = {}  # by vLLM's id

    def note(self, request: Any) -> dict[str, Any]:
        """This engine's note about the request's media, for the prompt engine."""
        return self._media.note(request)

    def holds_back(self, request: Any) -> bool:
        """Whether the request must not be scheduled now."""
        if request.request_id in self._unconfirmed or request.request_id in self._failing:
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
        return request.request_id not in self._failing

    def ticket_agrees(self, request: Any, ticket: pdkv.Ticket) -> bool:
        """Read the verdict in a delivered ticket. If the media differ, the request fails."""
        if _OTHER_MEDIA not in self._refusals(request, ticket, verdict=media.SAME):
            return True  # any other fault of the ticket is for `Loads` to find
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
        if failure := self._proxy.failure(awaited):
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
        self._stats.on_refusal(cause, message)
        log.error("request %r fails (%s): %s", request.request_id[:200], cause, message)
        self._failing.add(request)


class _FailingRequests:
    """Ends requests with an error, whatever `kv_load_failure_policy` says.

    vLLM lets a connector fail a load, but under "recompute" it then computes the prompt. So this
    wraps the scheduler's `update_from_output`, as vllm-ascend's own schedulers do to reject a
    request.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._requests: dict[str, Any] = {}
        self._update_from_output = scheduler.update_from_output
        scheduler.update_from_output = self._fail_and_update

    def add(self, request: Any) -> None:
        """The request fails when the next step ends, and none of its tokens leaves the engine."""
        self._requests[request.request_id] = request

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._requests

    def _fail_and_update(self, *args: Any, **kwargs: Any) -> Any:
        failed = [each for each in self._requests.values() if not each.is_finished()]
        self._requests.clear()
        if failed:
            ids = [each.request_id for each in failed]
            self._scheduler.finish_requests(ids, RequestStatus.FINISHED_ERROR)
        by_client = self._update_from_output(*args, **kwargs)
        for request in failed:
            output = EngineCoreOutput(
                request_id=request.request_id,
                new_token_ids=[],
                finish_reason=request.get_finished_reason(),
                events=request.take_events(),
                trace_headers=request.trace_headers,
            )
            by_client.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(output)
        return by_client
