"""The connector in a prompt engine's scheduler."""

import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm.v1.request import RequestStatus

import pdkv
from pdkv.integrations.vllm import media, proxy, versions
from pdkv.integrations.vllm.growing import Growing
from pdkv.integrations.vllm.identity import Identity
from pdkv.integrations.vllm.messages import Step
from pdkv.integrations.vllm.metrics import Stats
from pdkv.integrations.vllm.old_results import Requests
from pdkv.integrations.vllm.prompts import Prompts, family_of, name_of, parameter, shorten

log = logging.getLogger("pdkv")

_ANSWERED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)
_LINGER = 3.0  # seconds; the samples of a request reach their engines at about the same time


@dataclass
class _Prefill:
    """A request whose KV a decode engine wants, until it ends."""

    request: Any
    num_tokens: int  # to offer
    context: bytes
    invitation: object = None  # the decode engine was called first, and waits for the ticket
    finding: str = media.SAME  # about the media that such an engine has
    unwritten: bool = False  # its prompt has steps to come
    stale: bool = False  # it has KV from before a change


def _is_first_sample(request: Any) -> bool:
    """All samples bring the same invitation, and one offer serves them."""
    return not family_of(request.request_id) or request.request_id.startswith("0_")


class Offers:
    def __init__(
        self,
        agent: pdkv.PromptAgent,
        prompts: Prompts,
        stats: Stats,
        identity: Identity,
        own_media: media.Media,
        scheduler: Any,
    ) -> None:
        self.agent = agent
        self._prompts = prompts
        self._stats = stats
        self._identity = identity
        self._media = own_media
        self._scheduler = scheduler
        identity.on_change = self._forget
        self._steps = 0
        self._growing: dict[str, Growing] = {}  # by vLLM's id
        self._prefills: dict[str, _Prefill] = {}  # by vLLM's id
        self._offered: dict[str, Any] = {}  # requests that have ended, by the name of their offer
        self._notes: dict[str, dict[str, Any]] = {}  # about the media, by vLLM's id

    def arrive(self, request: Any) -> None:
        if not parameter(request, "do_remote_decode"):
            return
        if proxy.is_relayed(request):
            self._arrive_second(request, proxy.posted(request) or {})
            return
        self._notes[request.request_id] = self._media.note(request)
        num_tokens = request.num_prompt_tokens - self._prompts.left_out
        if num_tokens > 0 and (context := self._prepare(request, num_tokens)):
            self._prefills[request.request_id] = _Prefill(request, num_tokens, context)

    def _arrive_second(self, request: Any, post: dict[str, Any]) -> None:
        invitation, num_tokens = post.get("invitation"), post.get("num_tokens")
        note = media.Note.read(post.get("note"))
        if not (invitation and note and type(num_tokens) is int and _is_first_sample(request)):
            return
        finding = media.SAME
        if difference := self._media.difference(note, request):
            log.error("request %r will fail: %s", request.request_id[:200], difference)
            finding = media.NOT_SAME
            num_tokens = request.num_prompt_tokens - 1  # a stand-in's size may be another
        if not (request.prompt_token_ids and 0 < num_tokens < request.num_prompt_tokens):
            return
        # Only a ticket can bring the decode engine that finding. So it gets one even if the KV must
        # not be moved, with a context that no request has.
        context = self._prepare(request, num_tokens) or secrets.token_bytes(16)
        prefill = _Prefill(request, num_tokens, context, invitation, finding)
        self._prefills[request.request_id] = prefill

    def _prepare(self, request: Any, num_tokens: int) -> bytes | None:
        """Have the request leave KV that can be offered, if it can, and give its context."""
        context = self._prompts.context(request)
        if context and self._prompts.stops_early and not shorten(request, num_tokens):
            return None
        return context

    def allocated(self, request: Any, blocks: Any, num_tokens: int) -> None:
        """The request starts, or starts again after it was preempted."""
        if prefill := self._prefills.get(request.request_id):
            self._identity.refresh()
            prefill.unwritten = True
            if prefill.invitation and request.request_id not in self._growing:
                terms = self._terms(prefill) | {"invitation": prefill.invitation}
                growing = Growing(self.agent, self._prompts, self._stats, request, terms)
                self._growing[request.request_id] = growing

    def _terms(self, prefill: _Prefill) -> dict[str, Any]:
        request = prefill.request
        terms = {
            "num_tokens": prefill.num_tokens,
            "tokens": request.prompt_token_ids,
            "context": prefill.context,
            "identity": self._identity.of(request) | {media.PART: prefill.finding},
            # The workers have reported it written. One of them may share this thread's stream, on
            # which the next step is queued by now.
            "ready": True,
        }
        # All the samples bring one ticket, each to any engine of a pool.
        return terms | (
            {"readers": None, "linger": _LINGER} if family_of(request.request_id) else {}
        )

    def finish(
        self, request: Any, blocks: Sequence[list[int]]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Whether the blocks are now on offer, and the parameters for the decode engine."""
        if request.request_id in self._prefills:
            self._identity.refresh_for(request)
        note = self._notes.pop(request.request_id, None)
        prefill = self._prefills.pop(request.request_id, None)
        if prefill and prefill.invitation:
            return self._complete(prefill, blocks), None
        ticket = self._offer(prefill, blocks) if prefill else None
        flags = {"do_remote_prefill": True, "do_remote_decode": False}
        if ticket:
            return True, flags | {"pdkv": ticket.to_dict(), media.NOTE: note}
        if note and request.mm_features and request.status in _ANSWERED:
            return False, flags | {media.NOTE: note}  # the decode engine will compute its own media
        return False, None

    def _offer(self, prefill: _Prefill, blocks: Sequence[list[int]]) -> pdkv.Ticket | None:
        request = prefill.request
        if not (self._is_written(prefill) and self._identity.has_name()):
            return None
        if request.num_preemptions and not versions.PREEMPTED_KV_IS_SOUND:
            return None
        name, tables = name_of(request), self._prompts.tables(blocks, prefill.num_tokens)
        try:
            ticket = self.agent.offer(name, tables, **self._terms(prefill))
        except pdkv.PdkvError as error:
            log.error("request %r gets no ticket: %s", name, error)
            return None
        self._offered[name] = request
        self._stats.add("offers")
        return ticket

    def _complete(self, prefill: _Prefill, blocks: Sequence[list[int]]) -> bool:
        if not (growing := self._growing.pop(prefill.request.request_id, None)):
            return False
        if self._is_written(prefill):
            growing.complete(blocks)
        else:
            growing.abort()
        if growing.name:
            self._offered[growing.name] = prefill.request
        return bool(growing.name)

    def _is_written(self, prefill: _Prefill) -> bool:
        request = prefill.request
        beyond = request.num_computed_tokens - prefill.num_tokens
        return (
            request.status in _ANSWERED
            and not prefill.stale
            and (beyond == 0 if self._prompts.stops_early else beyond >= 0)
        )

    def step(self, plan: Any) -> Step:
        step = Step()
        if self._offered or self._growing:
            self._identity.refresh()
        self._steps += 1
        for request_id, growing in self._growing.items():
            growing.follow_preemption()  # before the step that reuses its blocks is sent
            if growing.name and (count := plan.num_scheduled_tokens.get(request_id)):
                blocks = self._scheduler.kv_cache_manager.get_block_ids(request_id)
                growing.scheduled(self._steps, count, blocks)
                step.number = self._steps
        for request_id, count in plan.num_scheduled_tokens.items():
            if (prefill := self._prefills.get(request_id)) and prefill.unwritten:
                request = prefill.request
                if request.num_computed_tokens + count >= request.num_prompt_tokens:
                    prefill.unwritten, step.ends_a_prompt = False, True
        for released in self.agent.released():
            self._stats.add("offers_released", label=released.reason)
            if not (request := self._offered.pop(released.request_id, None)):
                self._stop_growing(released.request_id)
                continue
            step.released.append(request.request_id)
            if released.reason == "pulled" and (family := family_of(request.request_id)):
                # vLLM answers with one sample's ticket, so nobody has those of the others.
                self._revoke_samples(family)
        return step

    def _stop_growing(self, name: str) -> None:
        """The offer has ended before its request, whose blocks vLLM will then free as ever."""
        for growing in self._growing.values():
            if growing.name == name:
                growing.name = None

    def hear(self, step: int) -> None:
        """The workers have written all that was scheduled up to this step."""
        for growing in self._growing.values():
            growing.written(step)

    def _revoke_samples(self, family: str) -> None:
        self._revoke(lambda each: family_of(each.request_id) == family)

    def _forget(self, among: Requests) -> None:
        for request_id, prefill in self._prefills.items():
            if among(prefill.request):
                prefill.stale |= prefill.request.num_computed_tokens > 0
                if growing := self._growing.get(request_id):
                    growing.abort()
        self._revoke(among)

    def _revoke(self, among: Requests) -> None:
        for name, request in self._offered.items():
            if among(request):
                self.agent.revoke(name)
