"""The connector in a prompt engine's scheduler: it puts finished prefills on offer.

Usually the proxy calls this engine first. When the request ends, its blocks are offered, and the
ticket goes back in the answer's `kv_transfer_params`. vLLM keeps the blocks until the offer has
ended and a `Step` names the request as released.

A proxy may instead call the decode engine first (see `proxy.py`). The request then brings that
engine's invitation, and is offered as soon as it starts, in an offer that grows (see `growing.py`).
"""

import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm.v1.request import RequestStatus

import pdkv
from pdkv.integrations.vllm import media, proxy, traces, versions
from pdkv.integrations.vllm.endings import ANSWERED
from pdkv.integrations.vllm.growing import GrowingOffer
from pdkv.integrations.vllm.identity import Identity, RequestFilter
from pdkv.integrations.vllm.messages import Step
from pdkv.integrations.vllm.metrics import ConnectorStats
from pdkv.integrations.vllm.prompts import (
    Label,
    Prompts,
    is_first_sample,
    new_name_for,
    parent_of,
    shorten,
)

log = logging.getLogger("pdkv")

# For how many seconds an offer for `n > 1` outlasts its last reader. The samples of a request reach
# their decode engines at about the same time.
_LINGER = 3.0


@dataclass
class _Prefill:
    """A running request whose KV a decode engine wants."""

    request: Any
    num_tokens: int  # to offer
    label: Label
    invitation: object = None  # if the decode engine was called first, and waits for the ticket
    media_verdict: str = media.SAME  # on the media of such a decode engine
    unwritten: bool = False  # the step that ends its prompt has yet to be planned
    stale: bool = False  # some of its KV is from before a reset or a change of the weights


class Offers:
    def __init__(
        self,
        agent: pdkv.Agent | pdkv.PromptAgent,
        prompts: Prompts,
        stats: ConnectorStats,
        identity: Identity,
        own_media: media.Media,
        scheduler: Any,
    ) -> None:
        self._agent = agent
        self._prompts = prompts
        self._stats = stats
        self._identity = identity
        self._media = own_media
        self._scheduler = scheduler
        self._steps = 0

        # Of running requests, by vLLM's id
        self._prefills: dict[str, _Prefill] = {}
        self._growing: dict[str, GrowingOffer] = {}
        self._media_notes: dict[str, dict[str, Any]] = {}

        # Requests that have ended and whose blocks are on offer, by the name of the offer
        self._offered: dict[str, Any] = {}

        self._finish_requests = scheduler.finish_requests
        scheduler.finish_requests = self._cancel_and_finish

    # A request arrives and starts

    def arrive(self, request: Any) -> None:
        if proxy.is_relayed(request):
            self._arrive_invited(request, proxy.posted(request) or {})
            return
        self._media_notes[request.request_id] = self._media.note(request)
        num_tokens = request.num_prompt_tokens - self._prompts.left_out
        if num_tokens < 1:
            return
        if label := self._prepare(request, num_tokens):
            self._prefills[request.request_id] = _Prefill(request, num_tokens, label)

    def _arrive_invited(self, request: Any, post: dict[str, Any]) -> None:
        invitation = post.get("invitation")
        num_tokens = post.get("num_tokens")
        note = media.Note.read(post.get("note"))
        if not (invitation and note and type(num_tokens) is int):
            return
        if not is_first_sample(request):
            return  # all the samples bring the same invitation, and one offer serves them
        verdict = media.SAME
        if difference := self._media.difference(note, request):
            log.error("request %r will fail: %s", request.request_id[:200], difference)
            verdict = media.NOT_SAME
            num_tokens = request.num_prompt_tokens - 1  # other media may take more tokens
        if not (request.prompt_token_ids and 0 < num_tokens < request.num_prompt_tokens):
            return
        # Only a ticket can bring the verdict to the decode engine. So it gets one even if the KV
        # must not be moved, with a context that no request has.
        label = self._prepare(request, num_tokens) or Label(secrets.token_bytes(16), media={})
        self._prefills[request.request_id] = _Prefill(
            request, num_tokens, label, invitation=invitation, media_verdict=verdict
        )

    def _prepare(self, request: Any, num_tokens: int) -> Label | None:
        """Shorten the prompt if the cache needs that, and give the label of its offer.

        None if the request cannot be offered.
        """
        label = self._prompts.label(request)
        if label and self._prompts.stops_early and not shorten(request, num_tokens):
            return None
        return label

    def allocated(self, request: Any) -> None:
        """The request starts, or starts again after it was preempted."""
        prefill = self._prefills.get(request.request_id)
        if not prefill:
            return
        self._identity.refresh()
        prefill.unwritten = True
        if prefill.invitation and request.request_id not in self._growing:
            self._abort_earlier_attempt(prefill.invitation)
            terms = self._terms(prefill) | {"invitation": prefill.invitation}
            growing = GrowingOffer(self._agent, self._prompts, self._stats, request, terms)
            self._growing[request.request_id] = growing

    def _abort_earlier_attempt(self, invitation: object) -> None:
        """A proxy's retry may start before the prefill that it has given up is aborted."""
        for request_id, growing in self._growing.items():
            if self._prefills[request_id].invitation == invitation:
                growing.abort()

    def _terms(self, prefill: _Prefill) -> dict[str, Any]:
        """The keyword arguments of `PromptAgent.offer`."""
        request = prefill.request
        terms = {
            "num_tokens": prefill.num_tokens,
            "tokens": prefill.label.tokens(versions.prompt_tokens(request)),
            "context": prefill.label.context,
            "identity": self._identity.of(request) | {media.PART: prefill.media_verdict},
            # The workers have said that the KV is written. By default the offer would wait for this
            # thread's stream, on which a worker in this process has queued the next step by now.
            "ready": True,
            "trace": traces.trace_of(request),
        }
        if parent_of(request.request_id):
            # All the samples bring one ticket, each to any engine of a pool.
            terms["readers"] = None
            terms["linger"] = _LINGER
        return terms

    # Each step

    def add_to_step(self, step: Step, plan: Any) -> None:
        if self._offered or self._growing:
            self._identity.refresh()
        self._steps += 1
        if self._add_chunks(plan):
            step.number = self._steps
        step.ends_a_prompt = self._mark_ending_prompts(plan)

    def _add_chunks(self, plan: Any) -> bool:
        """Tell the growing offers what this step will write. False if it writes for none."""
        any_grows = False
        for request_id, growing in self._growing.items():
            growing.follow_preemption()  # now, since this step may reuse the request's old blocks
            count = plan.num_scheduled_tokens.get(request_id)
            if growing.name and count:
                blocks = self._scheduler.kv_cache_manager.get_block_ids(request_id)
                growing.on_chunk_scheduled(self._steps, count, blocks)
                any_grows = True
        return any_grows

    def _mark_ending_prompts(self, plan: Any) -> bool:
        """Note the prefills whose last tokens this step computes. False if there are none."""
        any_ends = False
        for request_id, count in plan.num_scheduled_tokens.items():
            prefill = self._prefills.get(request_id)
            if not (prefill and prefill.unwritten):
                continue
            request = prefill.request
            if request.num_computed_tokens + count >= request.num_prompt_tokens:
                prefill.unwritten = False
                any_ends = True
        return any_ends

    def on_released(self, released: pdkv.Released, step: Step) -> None:
        """An offer has ended. If its request has too, the step tells vLLM to free the blocks."""
        self._stats.add("offers_released", label=released.reason)
        request = self._offered.pop(released.request_id, None)
        if not request:
            self._stop_growing(released.request_id)
            return
        step.released.append(request.request_id)
        parent = parent_of(request.request_id)
        if parent and released.reason == "pulled":
            # vLLM answers with one sample's ticket, so nobody has those of the others.
            self._revoke_samples(parent)

    def _stop_growing(self, name: str) -> None:
        """An offer has ended before its request has. vLLM will free those blocks as usual."""
        for growing in self._growing.values():
            if growing.name == name:
                growing.name = None

    def on_step_written(self, step: int) -> None:
        """The workers have written all that was scheduled up to this step."""
        for growing in self._growing.values():
            growing.on_step_written(step)

    # A request ends

    def finish(
        self, request: Any, blocks: Sequence[list[int]]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Whether the blocks are now on offer, and the parameters for the decode engine."""
        if request.request_id in self._prefills:
            self._identity.refresh_for(request)
        note = self._media_notes.pop(request.request_id, None)
        prefill = self._prefills.pop(request.request_id, None)
        if prefill and prefill.invitation:
            return self._complete_growing(prefill, blocks), None
        ticket = self._offer(prefill, blocks) if prefill else None
        flags: dict[str, Any] = {"do_remote_prefill": True, "do_remote_decode": False}
        flags |= traces.as_parameters(traces.trace_of(request))
        if ticket:
            return True, flags | {"pdkv": ticket.to_dict(), media.NOTE: note}
        if note and request.mm_features and request.status in ANSWERED:
            # The decode engine will compute the prompt, and must first know that its media are
            # right.
            return False, flags | {media.NOTE: note}
        return False, None

    def _offer(self, prefill: _Prefill, blocks: Sequence[list[int]]) -> pdkv.Ticket | None:
        request = prefill.request
        if not (self._is_written(prefill) and self._identity.has_name()):
            return None
        if request.num_preemptions and not versions.preempted_kv_is_sound():
            return None
        name = new_name_for(request)
        tables = self._prompts.tables(blocks, prefill.num_tokens)
        try:
            ticket = self._agent.offer(name, tables, **self._terms(prefill))
        except pdkv.PdkvError as error:
            log.error("request %r gets no ticket: %s", name, error)
            return None
        self._offered[name] = request
        self._stats.add("offers")
        return ticket

    def _complete_growing(self, prefill: _Prefill, blocks: Sequence[list[int]]) -> bool:
        """Whether the request's blocks stay on offer."""
        growing = self._growing.pop(prefill.request.request_id, None)
        if not growing:
            return False
        if self._is_written(prefill):
            growing.complete(blocks)
        elif prefill.request.status == RequestStatus.FINISHED_ABORTED:
            growing.cancel()
        else:
            growing.abort()
        if not growing.name:
            return False
        self._offered[growing.name] = prefill.request
        return True

    def _is_written(self, prefill: _Prefill) -> bool:
        """Whether the blocks of a request that has ended hold the KV that is to be offered."""
        request = prefill.request
        if request.status not in ANSWERED or prefill.stale:
            return False
        if self._prompts.stops_early:
            return bool(request.num_computed_tokens == prefill.num_tokens)
        return bool(request.num_computed_tokens >= prefill.num_tokens)

    # Taking offers back

    def _cancel_and_finish(self, request_ids: Any, *args: Any, **kwargs: Any) -> Any:
        """vLLM ignores the API server's abort of a request that has just ended.

        But the server sends that only if it has not seen the end. So the answer's ticket goes to
        nobody, and its offer would keep its blocks until it expired.
        """
        if isinstance(request_ids, list):
            aborted = set(request_ids)
            for name, request in self._offered.items():
                if request.request_id in aborted and not proxy.is_relayed(request):
                    self._agent.cancel(name)
        return self._finish_requests(request_ids, *args, **kwargs)

    def forget(self, affected: RequestFilter) -> None:
        """The weights have changed or the engine was reset, so these requests' KV must not move."""
        for request_id, prefill in self._prefills.items():
            if not affected(prefill.request):
                continue
            if prefill.request.num_computed_tokens > 0:
                prefill.stale = True
            if growing := self._growing.get(request_id):
                growing.abort()
        self._revoke(affected)

    def abort_all(self) -> None:
        """End the offers of all finished requests now, whoever is reading them."""
        for name in self._offered:
            self._agent.abort(name)

    def _revoke_samples(self, parent: str) -> None:
        self._revoke(lambda request: parent_of(request.request_id) == parent)

    def _revoke(self, affected: RequestFilter) -> None:
        for name, request in self._offered.items():
            if affected(request):
                self._agent.revoke(name)
