"""The connector in the scheduler: offers on the prompt side, and loads on the decode side."""

import json
import logging
import secrets
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from vllm.v1.request import RequestStatus

import pdkv
from pdkv.integrations.vllm import versions
from pdkv.integrations.vllm.messages import Load, Loaded, Step
from pdkv.integrations.vllm.metrics import Stats

log = logging.getLogger("pdkv")

_ANSWERED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)
_NULL_BLOCK = 0  # stands in for a block that vLLM has let go
_REMEMBERED_TICKETS = 4096


@dataclass(frozen=True)
class Prompts:
    """Which prompts' KV can be moved in this engine."""

    block_size: int
    window: int | None  # if vLLM frees the blocks that leave it
    hashes_media: bool

    def context(self, request: Any) -> bytes | None:
        """All but the tokens that decides a prompt's KV. None if that KV must not be moved."""
        if (
            request.prompt_embeds is not None
            or (request.mm_features and not self.hashes_media)
            or (self.window and request.num_prompt_tokens >= self.window)
        ):
            return None
        adapter = request.lora_request and request.lora_request.lora_name
        media = [
            (each.identifier, each.mm_position.offset, each.mm_position.length)
            for each in request.mm_features
        ]
        return json.dumps([adapter, request.cache_salt or None, media]).encode()


def _parameter(request: Any, name: str) -> object:
    given = request.kv_transfer_params
    return given.get(name) if isinstance(given, dict) else None


def _name(request: Any) -> str:
    """For pdkv, which takes only short and unique names; a client chooses most of vLLM's id."""
    return f"{ascii(request.request_id)[1:-1][:200]}#{secrets.token_hex(4)}"


class Offers:
    def __init__(self, agent: pdkv.PromptAgent, prompts: Prompts, stats: Stats) -> None:
        self.agent = agent
        self._prompts = prompts
        self._stats = stats
        self._request_ids: dict[str, str] = {}

    def offer(self, request: Any, blocks: list[int]) -> dict[str, Any] | None:
        """The parameters for the decode engine, if the blocks are now on offer."""
        # The decode engine runs the last token itself, since it needs the logits.
        num_tokens = request.num_prompt_tokens - 1
        if (
            not _parameter(request, "do_remote_decode")
            or request.status not in _ANSWERED
            or not 0 < num_tokens <= request.num_computed_tokens
            or (request.num_preemptions and not versions.PREEMPTED_KV_IS_SOUND)
            or _NULL_BLOCK in blocks
            or (context := self._prompts.context(request)) is None
        ):
            return None
        name = _name(request)
        try:
            ticket = self.agent.offer(
                name, blocks, num_tokens, tokens=request.prompt_token_ids, context=context
            )
        except pdkv.PdkvError as error:
            log.error("request %r gets no ticket: %s", name, error)
            return None
        self._request_ids[name] = request.request_id
        self._stats.add("offers")
        return {"do_remote_prefill": True, "do_remote_decode": False, "pdkv": ticket.to_dict()}

    def step(self) -> Step:
        step = Step()
        for released in self.agent.released():
            step.released.append(self._request_ids.pop(released.request_id))
            self._stats.add("offers_released", label=released.reason)
        return step


class Loads:
    """A ticket waits, then loads, then is spent.

    Several requests may bring the same one: with `n > 1`, with a list of prompts, after a proxy's
    retry, and when vLLM reports a rejected request. One of them pulls it, once.
    """

    def __init__(self, agent: pdkv.TicketHolder, prompts: Prompts, stats: Stats) -> None:
        self.agent = agent
        self._prompts = prompts
        self._stats = stats
        self._waiting: dict[str, pdkv.Ticket] = {}
        self._hits: dict[str, int] = {}
        self._loading: dict[str, tuple[Load, list[Loaded]]] = {}
        self._spent: OrderedDict[pdkv.Ticket, None] = OrderedDict()
        self._held: set[pdkv.Ticket] = set()
        self._arrived: list[str] = []
        self._step = Step()

    def arrive(self, request: Any) -> None:
        if not _parameter(request, "do_remote_prefill") or request.abort_immediately:
            return
        ticket, context = None, self._prompts.context(request)
        if context is not None and not request.sampling_params.skip_reading_prefix_cache:
            given = _parameter(request, "pdkv")
            ticket = self.agent.check(given, tokens=request.prompt_token_ids, context=context)
        if ticket and ticket.num_tokens < request.num_prompt_tokens:
            self._waiting[request.request_id] = ticket
            self._arrived.append(request.request_id)
        else:
            self._stats.add("unusable_tickets")
            log.warning(
                "request %r is computed here: its ticket is malformed, not signed with our secret "
                "or for another prompt, or it asks for the prompt's logprobs",
                request.request_id,
            )

    def match(self, request_id: str, hit: int) -> int | None:
        """How many tokens can be loaded after a local hit. None means to ask again later."""
        ticket = self._waiting.get(request_id)
        if ticket is None or hit % self._prompts.block_size:  # a load writes whole blocks
            return 0
        if ticket in self._spent:
            # What another request is loading now will be a local hit.
            return None if any(load.ticket == ticket for load, _ in self._loading.values()) else 0
        self._hits[request_id] = hit
        return max(0, ticket.num_tokens - hit)

    def allocated(self, request: Any, blocks: Any, num_tokens: int) -> None:
        """The request is done with its ticket after this, even if it is preempted later."""
        request_id = request.request_id
        ticket, hit = self._waiting.pop(request_id, None), self._hits.pop(request_id, 0)
        if ticket and num_tokens:
            wanted = range(hit, hit + num_tokens)
            into = blocks.get_block_ids()[0][: -(-wanted.stop // self._prompts.block_size)]
            load = Load(request_id, _name(request), ticket, into, wanted)
            self._loading[request_id] = load, []
            self._step.loads.append(load)
            self._spend(ticket)
        elif ticket:
            self._let_go(ticket)

    def step(self) -> Step:
        # Most requests start to load in their first step, and need no hold.
        for ticket in filter(None, map(self._waiting.get, self._arrived)):
            if ticket not in self._spent:
                self._held.add(ticket)
                self.agent.hold(ticket)
        self._arrived.clear()
        step, self._step = self._step, Step()
        return step

    def hear(self, reports: list[Loaded], ended_on_every_rank: set[str]) -> None:
        for report in reports:
            self._loading[report.request_id][1].append(report)
        for request_id in ended_on_every_rank & self._loading.keys():
            load, ranks = self._loading.pop(request_id)
            self._stats.add_load(load.tokens, ranks)
            if load.ticket in self._held:
                self._discard(load.ticket)

    def finish(self, request: Any) -> None:
        self._waiting.pop(request.request_id, None)
        self._hits.pop(request.request_id, None)
        if ticket := self.agent.check(_parameter(request, "pdkv")):
            self._let_go(ticket)

    def _let_go(self, ticket: pdkv.Ticket) -> None:
        if ticket not in self._spent and ticket not in self._waiting.values():
            self._spend(ticket)
            self._discard(ticket)

    def _discard(self, ticket: pdkv.Ticket) -> None:
        self._held.discard(ticket)
        self.agent.discard(ticket)

    def _spend(self, ticket: pdkv.Ticket) -> None:
        self._spent[ticket] = None
        if len(self._spent) > _REMEMBERED_TICKETS:
            self._spent.popitem(last=False)
