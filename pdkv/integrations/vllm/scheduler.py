"""The connector in the scheduler: offers on the prompt side, and loads on the decode side."""

import json
import logging
import secrets
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.request import RequestStatus

import pdkv
from pdkv.integrations.vllm import versions
from pdkv.integrations.vllm.identity import Identity, Requests
from pdkv.integrations.vllm.messages import Load, Loaded, Step
from pdkv.integrations.vllm.metrics import Stats

log = logging.getLogger("pdkv")

_ANSWERED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)
_NULL_BLOCK = 0  # stands in for a block that vLLM has let go
_REMEMBERED_TICKETS = 4096
_LINGER = 3.0  # seconds; the samples of a request reach their engines at about the same time
_UNUSABLE = (
    "its ticket is malformed, not signed with our secret, or for another prompt or other weights, "
    "or it asks for the prompt's logprobs"
)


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
            or request.sampling_params is None
            or request.sampling_params.skip_reading_prefix_cache  # as for the prompt's logprobs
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


def _family(request_id: str) -> str | None:
    """The request that this is a sample of. With `n > 1`, vLLM puts the index before its id."""
    index, _, parent = request_id.partition("_")
    return parent if index.isdecimal() and parent else None


class Offers:
    def __init__(
        self, agent: pdkv.PromptAgent, prompts: Prompts, stats: Stats, identity: Identity
    ) -> None:
        self.agent = agent
        self._prompts = prompts
        self._stats = stats
        self._identity = identity
        identity.on_change = self._forget
        self._offered: dict[str, Any] = {}  # requests, by the name of their offer
        self._running: dict[str, Any] = {}  # requests that want a ticket, by id
        self._unwritten: set[str] = set()  # those of them whose prompt has steps to come
        self._stale: set[str] = set()  # and those with KV from before a change

    def allocated(self, request: Any, blocks: Any, num_tokens: int) -> None:
        """The request starts, or starts again after it was preempted."""
        if _parameter(request, "do_remote_decode"):
            self._identity.refresh()
            self._identity.of(request)  # an adapter is sampled before it is used
            self._running[request.request_id] = request
            self._unwritten.add(request.request_id)
            self._stale.discard(request.request_id)

    def offer(self, request: Any, blocks: list[int]) -> dict[str, Any] | None:
        """The parameters for the decode engine, if the blocks are now on offer."""
        request_id = request.request_id
        if not _parameter(request, "do_remote_decode"):
            return None
        self._identity.refresh()
        identity, stale = self._identity.of(request), request_id in self._stale
        self._running.pop(request_id, None)
        self._unwritten.discard(request_id)
        self._stale.discard(request_id)
        # The decode engine runs the last token itself, since it needs the logits.
        num_tokens = request.num_prompt_tokens - 1
        if (
            stale
            or request.status not in _ANSWERED
            or not 0 < num_tokens <= request.num_computed_tokens
            or (request.num_preemptions and not versions.PREEMPTED_KV_IS_SOUND)
            or _NULL_BLOCK in blocks
            or (context := self._prompts.context(request)) is None
        ):
            return None
        name = _name(request)
        terms = {"tokens": request.prompt_token_ids, "context": context, "identity": identity}
        if _family(request_id):  # all the samples bring one ticket, each to any engine of a pool
            terms |= {"readers": None, "linger": _LINGER}
        try:
            ticket = self.agent.offer(name, blocks, num_tokens, **terms)
        except pdkv.PdkvError as error:
            log.error("request %r gets no ticket: %s", name, error)
            return None
        self._offered[name] = request
        self._stats.add("offers")
        return {"do_remote_prefill": True, "do_remote_decode": False, "pdkv": ticket.to_dict()}

    def step(self, plan: Any) -> Step:
        step = Step()
        if self._offered:
            self._identity.refresh()
        for request_id in self._unwritten & plan.num_scheduled_tokens.keys():
            request, count = self._running[request_id], plan.num_scheduled_tokens[request_id]
            if request.num_computed_tokens + count >= request.num_prompt_tokens:
                self._unwritten.remove(request_id)
                step.ends_a_prompt = True
        for released in self.agent.released():
            request_id = self._offered.pop(released.request_id).request_id
            step.released.append(request_id)
            self._stats.add("offers_released", label=released.reason)
            if released.reason == "pulled" and (family := _family(request_id)):
                # vLLM answers with one sample's ticket, so nobody has those of the others.
                self._revoke_samples(family)
        return step

    def _revoke_samples(self, family: str) -> None:
        self._revoke(lambda each: _family(each.request_id) == family)

    def _forget(self, among: Requests) -> None:
        self._stale.update(name for name, request in self._running.items() if among(request))
        self._revoke(among)

    def _revoke(self, among: Requests) -> None:
        for name, request in self._offered.items():
            if among(request):
                self.agent.revoke(name)


@dataclass
class _Wanted:
    """A request with a ticket that it can use, until vLLM has taken over what was loaded."""

    request: Any
    ticket: pdkv.Ticket
    identity: dict[str, str]
    tokens: range = range(0)  # to load
    ranks: list[Loaded] = field(default_factory=list)
    stale: bool = False


class Loads:
    """A ticket waits, then loads, then is spent. It is held while any request here wants it.

    Several requests may bring the same one: with `n > 1`, with a list of prompts, after a proxy's
    retry, and when vLLM reports a rejected request. One of them pulls it, once; only an offer that
    lingers is pulled by each, for what the prefix cache lacks.
    """

    def __init__(
        self, agent: pdkv.TicketHolder, prompts: Prompts, stats: Stats, identity: Identity
    ) -> None:
        self.agent = agent
        self._prompts = prompts
        self._stats = stats
        self._identity = identity
        identity.on_change = self._forget
        self._waiting: dict[str, _Wanted] = {}
        self._loading: dict[str, _Wanted] = {}
        self._loaded: dict[str, _Wanted] = {}
        self._users: Counter[pdkv.Ticket] = Counter()  # waiting or loading
        self._spent: OrderedDict[pdkv.Ticket, None] = OrderedDict()
        self._step = Step()

    def arrive(self, request: Any) -> None:
        if not _parameter(request, "do_remote_prefill"):
            return
        self._identity.refresh()
        given, identity = _parameter(request, "pdkv"), self._identity.of(request)
        if request.abort_immediately:  # it stands in for a rejected request, and has no prompt
            if ticket := self.agent.check(given, identity={"weights": identity["weights"]}):
                self._let_go(ticket)
            return
        ticket, tokens = None, request.prompt_token_ids
        if (context := self._prompts.context(request)) is not None:
            ticket = self.agent.check(given, tokens=tokens, context=context, identity=identity)
        if not (ticket and ticket.num_tokens < request.num_prompt_tokens):
            # The offer is left alone, since another request may be on its way to it.
            self._refuse(request, _UNUSABLE)
        elif self._identity.in_update:
            self._refuse(request, "it came while the engine was paused for new weights")
            self._let_go(ticket)
        else:
            self._waiting[request.request_id] = _Wanted(request, ticket, identity)
            self._users[ticket] += 1
            if ticket not in self._spent:
                self.agent.hold(ticket)  # now, since a paused engine takes no step

    def _refuse(self, request: Any, cause: str) -> None:
        self._stats.add("unusable_tickets")
        log.warning("request %r is computed here: %s", request.request_id, cause)

    def may_load(self, request_id: str) -> bool:
        return request_id in self._waiting

    def match(self, request_id: str, hit: int) -> int | None:
        """How many tokens can be loaded after a local hit. None means to ask again later."""
        if request_id in self._waiting:
            self._identity.refresh()
        wanted = self._waiting.get(request_id)
        if wanted is None or hit % self._prompts.block_size:  # a load writes whole blocks
            return 0
        ticket = wanted.ticket
        if self._users[ticket] > 1 and any(
            ticket == each.ticket for each in self._loading.values()
        ):
            return None  # what another request is loading now will be a local hit
        wanted.tokens = range(hit, ticket.num_tokens)
        return 0 if ticket in self._spent else len(wanted.tokens)

    def allocated(self, request: Any, blocks: Any, num_tokens: int) -> None:
        """The request is done with its ticket after this, even if it is preempted later."""
        request_id = request.request_id
        self._loaded.pop(request_id, None)
        if not (wanted := self._waiting.pop(request_id, None)):
            return
        ticket, tokens = wanted.ticket, wanted.tokens[:num_tokens]
        if not tokens:
            self._leave(ticket)
            return
        into = blocks.get_block_ids()[0][: -(-tokens.stop // self._prompts.block_size)]
        load = Load(request_id, _name(request), ticket, into, tokens, wanted.identity)
        self._step.loads.append(load)
        self._loading[request_id] = wanted
        if not ticket.linger:
            self._spend(ticket)

    def step(self, plan: Any) -> Step:
        step, self._step = self._step, Step()
        return step

    def hear(self, reports: list[Loaded], ended_on_every_rank: set[str]) -> None:
        for report in reports:
            self._loading[report.request_id].ranks.append(report)
        for request_id in ended_on_every_rank & self._loading.keys():
            self._identity.refresh()
            wanted = self._loading.pop(request_id)
            self._stats.add_load(wanted.tokens, wanted.ranks, kept=not wanted.stale)
            self._leave(wanted.ticket)
            if not wanted.request.is_finished():
                self._loaded[request_id] = wanted

    def finish(self, request: Any) -> None:
        self._loaded.pop(request.request_id, None)
        if wanted := self._waiting.pop(request.request_id, None):
            self._leave(wanted.ticket)

    def _forget(self, among: Requests) -> None:
        for wanted in [each for each in self._waiting.values() if among(each.request)]:
            self._refuse(wanted.request, "the engine was reset or its weights changed")
            self.finish(wanted.request)
        for wanted in [*self._loading.values(), *self._loaded.values()]:
            request = wanted.request
            if among(request) and request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                # Once the load has ended, vLLM caches this many tokens and computes the rest. The
                # workers could say so too, but they may have reported already.
                request.num_computed_tokens = min(request.num_computed_tokens, wanted.tokens.start)
                request.skip_reading_prefix_cache = True  # it has its blocks, and can take no hit
                wanted.stale = True

    def _leave(self, ticket: pdkv.Ticket) -> None:
        self._users[ticket] -= 1
        if not self._users[ticket]:
            del self._users[ticket]
            self._let_go(ticket)

    def _let_go(self, ticket: pdkv.Ticket) -> None:
        if ticket not in self._users:
            self._spend(ticket)
            self.agent.discard(ticket)

    def _spend(self, ticket: pdkv.Ticket) -> None:
        self._spent[ticket] = None
        if len(self._spent) > _REMEMBERED_TICKETS:
            self._spent.popitem(last=False)
