"""The connector in a prompt engine's scheduler."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm.v1.request import RequestStatus

import pdkv
from pdkv.integrations.vllm import versions
from pdkv.integrations.vllm.identity import Identity, Requests
from pdkv.integrations.vllm.messages import Step
from pdkv.integrations.vllm.metrics import Stats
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
    unwritten: bool = False  # its prompt has steps to come
    stale: bool = False  # it has KV from before a change


class Offers:
    def __init__(
        self, agent: pdkv.PromptAgent, prompts: Prompts, stats: Stats, identity: Identity
    ) -> None:
        self.agent = agent
        self._prompts = prompts
        self._stats = stats
        self._identity = identity
        identity.on_change = self._forget
        self._prefills: dict[str, _Prefill] = {}  # by vLLM's id
        self._offered: dict[str, Any] = {}  # requests that have ended, by the name of their offer

    def arrive(self, request: Any) -> None:
        if not parameter(request, "do_remote_decode"):
            return
        num_tokens = request.num_prompt_tokens - self._prompts.left_out
        if num_tokens < 1 or (context := self._prompts.context(request)) is None:
            return
        if not self._prompts.stops_early or shorten(request, num_tokens):
            self._prefills[request.request_id] = _Prefill(request, num_tokens, context)

    def allocated(self, request: Any, blocks: Any, num_tokens: int) -> None:
        """The request starts, or starts again after it was preempted."""
        if prefill := self._prefills.get(request.request_id):
            self._identity.refresh()
            self._identity.of(request)  # an adapter is sampled before it is used
            prefill.unwritten, prefill.stale = True, False

    def finish(self, request: Any, blocks: Sequence[list[int]]) -> dict[str, Any] | None:
        """The parameters for the decode engine, if the blocks are now on offer."""
        if not self._prompts.stops_early and request.request_id not in self._prefills:
            self.arrive(request)  # nothing had to be done before it ran
        if not (prefill := self._prefills.get(request.request_id)):
            return None
        self._identity.refresh()
        identity = self._identity.of(request)
        del self._prefills[request.request_id]
        if not self._is_written(prefill):
            return None
        name = name_of(request)
        terms: dict[str, Any] = {"tokens": request.prompt_token_ids, "context": prefill.context}
        if family_of(request.request_id):
            # All the samples bring one ticket, each to any engine of a pool.
            terms |= {"readers": None, "linger": _LINGER}
        tables = self._prompts.tables(blocks, prefill.num_tokens)
        try:
            ticket = self.agent.offer(name, tables, prefill.num_tokens, identity=identity, **terms)
        except pdkv.PdkvError as error:
            log.error("request %r gets no ticket: %s", name, error)
            return None
        self._offered[name] = request
        self._stats.add("offers")
        return {"do_remote_prefill": True, "do_remote_decode": False, "pdkv": ticket.to_dict()}

    def _is_written(self, prefill: _Prefill) -> bool:
        request = prefill.request
        beyond = request.num_computed_tokens - prefill.num_tokens
        return (
            request.status in _ANSWERED
            and not prefill.stale
            and (beyond == 0 if self._prompts.stops_early else beyond >= 0)
            and (versions.PREEMPTED_KV_IS_SOUND or not request.num_preemptions)
        )

    def step(self, plan: Any) -> Step:
        step = Step()
        if self._offered:
            self._identity.refresh()
        for request_id, count in plan.num_scheduled_tokens.items():
            if (prefill := self._prefills.get(request_id)) and prefill.unwritten:
                request = prefill.request
                if request.num_computed_tokens + count >= request.num_prompt_tokens:
                    prefill.unwritten, step.ends_a_prompt = False, True
        for released in self.agent.released():
            request_id = self._offered.pop(released.request_id).request_id
            step.released.append(request_id)
            self._stats.add("offers_released", label=released.reason)
            if released.reason == "pulled" and (family := family_of(request_id)):
                # vLLM answers with one sample's ticket, so nobody has those of the others.
                self._revoke_samples(family)
        return step

    def _revoke_samples(self, family: str) -> None:
        self._revoke(lambda each: family_of(each.request_id) == family)

    def _forget(self, among: Requests) -> None:
        for prefill in self._prefills.values():
            prefill.stale |= among(prefill.request)
        self._revoke(among)

    def _revoke(self, among: Requests) -> None:
        for name, request in self._offered.items():
            if among(request):
                self.agent.revoke(name)
