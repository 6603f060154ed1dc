"""The connector in a decode engine's scheduler."""

import contextlib
import logging
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.request import RequestStatus

import pdkv
from pdkv.integrations.vllm import versions
from pdkv.integrations.vllm.identity import Identity
from pdkv.integrations.vllm.media_guard import MediaGuard
from pdkv.integrations.vllm.messages import Load, Loaded, Step
from pdkv.integrations.vllm.metrics import Stats
from pdkv.integrations.vllm.old_results import Requests
from pdkv.integrations.vllm.prompts import Prompts, Tables, name_of, parameter
from pdkv.integrations.vllm.proxy import URL, Call, Proxy

log = logging.getLogger("pdkv")

_REMEMBERED_TICKETS = 4096
_IN_UPDATE = "it came while the engine was paused for new weights"


@dataclass(frozen=True)
class Limits:
    """What an engine that must not prefill does otherwise. The defaults are for one that may."""

    most_tokens: int | None = None  # it fails a request that it would run more of in one step
    pull_timeout: float | None = None


@dataclass
class _Wanted:
    """A request with a ticket that it can use, until vLLM has taken over what was loaded."""

    request: Any
    ticket: pdkv.Ticket | Call
    identity: dict[str, str]
    context: bytes | None
    tokens: range = range(0)  # to load
    tables: Tables = field(default_factory=list)
    ranks: list[Loaded] = field(default_factory=list)
    stale: bool = False


class Loads:
    """A ticket waits, then loads, then is spent. It is held while any request here wants it.

    Several requests may bring the same one: with `n > 1`, with a list of prompts, after a proxy's
    retry, and when vLLM reports a rejected request. One of them pulls it, once; only an offer that
    lingers is pulled by each, for what the prefix cache lacks.

    Behind a proxy that calls this engine first, a call takes the ticket's place. The request gets
    its blocks as if it had the ticket, and its load starts when that is delivered.
    """

    def __init__(
        self,
        agent: pdkv.TicketHolder,
        prompts: Prompts,
        stats: Stats,
        identity: Identity,
        guard: MediaGuard,
        limits: Limits,
        proxy: Proxy,
        scheduler: Any,
    ) -> None:
        self.agent = agent
        self._prompts = prompts
        self._stats = stats
        self._identity = identity
        self._guard = guard
        self._limits = limits
        self._proxy = proxy
        self._scheduler = scheduler
        identity.on_change = self._forget
        self._waiting: dict[str, _Wanted] = {}
        self._loading: dict[str, _Wanted] = {}
        self._undelivered: dict[str, _Wanted] = {}  # those of them whose ticket has yet to come
        self._loaded: dict[str, _Wanted] = {}
        self._doomed: dict[str, range] = {}  # tokens that are promised, so that their load can fail
        self._users: Counter[pdkv.Ticket | Call] = Counter()  # waiting, loading or held back
        self._spent: OrderedDict[pdkv.Ticket | Call, None] = OrderedDict()
        self._step = Step()

    def arrive(self, request: Any) -> None:
        if not parameter(request, "do_remote_prefill"):
            return
        given, identity = parameter(request, "pdkv"), self._identity.of(request)
        if given is None and parameter(request, URL) is not None:
            if not request.abort_immediately:
                self._arrive_first(request, identity)
        elif request.abort_immediately:  # it stands in for a rejected request, and has no prompt
            weights = {"weights": identity["weights"]}
            if ticket := self.agent.check(given, identity=weights, request_id=name_of(request)):
                self._let_go(ticket)
        elif self._guard.note_agrees(request, given):
            self._arrive_second(request, given, identity)
        else:  # it fails, as would a retry with the same media
            with contextlib.suppress(pdkv.InvalidArgumentError):  # there may be no ticket
                self._let_go(pdkv.Ticket.from_dict(given))

    def _arrive_second(self, request: Any, given: object, identity: dict[str, str]) -> None:
        context = self._prompts.context(request)
        if obstacle := self._prompts.obstacle(request):
            self._refuse(request, obstacle)
        elif ticket := self._check(request, given, identity, context):
            if self._identity.in_update:
                self._refuse(request, _IN_UPDATE)
                self._let_go(ticket)
                return
            self._waiting[request.request_id] = _Wanted(request, ticket, identity, context)
            self._users[ticket] += 1
            if ticket not in self._spent:
                self.agent.hold(ticket)  # now, since a paused engine takes no step

    def _arrive_first(self, request: Any, identity: dict[str, str]) -> None:
        if obstacle := self._proxy.obstacle(request):
            self._refuse(request, obstacle)
            self._guard.give_up(request, obstacle)
            return
        num_tokens = request.num_prompt_tokens - self._prompts.left_out
        call = self._proxy.call_for(request, num_tokens, self._guard.note(request))
        if request.mm_features:
            self._users[call] += 1
            self._guard.ask(request, call)
        obstacle = _IN_UPDATE if self._identity.in_update else self._prompts.obstacle(request)
        if obstacle:
            self._refuse(request, obstacle)
        if obstacle or call.num_tokens < 1:
            self._let_go(call)
        else:
            context = self._prompts.context(request)
            self._waiting[request.request_id] = _Wanted(request, call, identity, context)
            self._users[call] += 1

    def _check(
        self, request: Any, given: object, identity: dict[str, str], context: bytes | None
    ) -> pdkv.Ticket | None:
        """A refused ticket's offer is left alone, since another request may be on its way to it."""
        ticket = self.agent.check(
            given,
            tokens=request.prompt_token_ids,
            context=context,
            identity=identity,
            request_id=name_of(request),
            on_refusal=self._stats.on_refusal,
        )
        if not ticket:
            self._stats.add("unusable_tickets")  # the agent has logged why
        elif ticket.num_tokens >= request.num_prompt_tokens:
            self._refuse(request, "its ticket leaves no token to run, so it is for a longer prompt")
            return None
        return ticket

    def _refuse(self, request: Any, cause: str) -> None:
        self._stats.add("unusable_tickets")
        log.warning("request %r pulls nothing: %s", request.request_id[:200], cause)

    def may_load(self, request_id: str) -> bool:
        return request_id in self._waiting

    def match(self, request: Any, hit: int) -> int | None:
        """How many tokens can be loaded after a local hit. None means to ask again later."""
        request_id, most = request.request_id, self._limits.most_tokens
        if self._guard.holds_back(request):
            return None
        count = self._available(request_id, hit)
        if count is None or most is None:
            return count
        if request.num_tokens - hit - count <= most and request_id not in self._doomed:
            return count
        # A connector can end a request only through a load that fails.
        versions.allow_loads(request)
        self._doomed[request_id] = range(hit, max(hit + 1, request.num_tokens - 1))
        return len(self._doomed[request_id])

    def _available(self, request_id: str, hit: int) -> int | None:
        if request_id in self._waiting:
            self._identity.refresh_for(self._waiting[request_id].request)
        wanted = self._waiting.get(request_id)
        if wanted is None or not self._prompts.starts_a_block(hit):  # a load writes whole blocks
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
        wanted, doomed = self._waiting.pop(request_id, None), self._doomed.pop(request_id, None)
        if not num_tokens:
            if wanted:
                self._leave(wanted.ticket)
        elif wanted and not doomed:
            wanted.tokens = wanted.tokens[:num_tokens]
            self._start(wanted, blocks)
        else:
            self._fail(request, blocks, num_tokens, doomed)
            if wanted:
                self._leave(wanted.ticket)

    def _start(self, wanted: _Wanted, blocks: Any) -> None:
        request_id, ticket = wanted.request.request_id, wanted.ticket
        wanted.tables = self._prompts.tables(blocks.get_block_ids(), wanted.tokens.stop)
        self._loading[request_id] = wanted
        if not ticket.linger:
            self._spend(ticket)
        if isinstance(ticket, Call):
            self._proxy.invite(ticket)
            self._undelivered[request_id] = wanted
        else:
            self._send(wanted, ticket)

    def _send(self, wanted: _Wanted, ticket: pdkv.Ticket | None) -> None:
        request, terms = wanted.request, (ticket, wanted.identity, self._limits.pull_timeout)
        load = Load(request.request_id, name_of(request), wanted.tables, wanted.tokens, *terms)
        self._step.loads.append(load)

    def _await_ticket(self, wanted: _Wanted) -> None:
        request, call, ticket = wanted.request, wanted.ticket, None
        assert isinstance(call, Call)
        if request.is_finished():
            pass  # vLLM frees its blocks only when its load has ended
        elif given := self._proxy.ticket(call):
            if self._guard.ticket_agrees(request, given):
                ticket = self._check(request, given, wanted.identity, wanted.context)
            if ticket and ticket.num_tokens != call.num_tokens:
                ticket = None
                self._refuse(request, "its ticket is not for the tokens that were asked for")
        elif failure := self._proxy.failure(call):
            self._refuse(request, failure)
        else:
            return
        del self._undelivered[request.request_id]
        self._send(wanted, ticket)
        if not ticket:
            del self._loading[request.request_id]
            self._spend(call)
            self._leave(call)

    def _fail(self, request: Any, blocks: Any, num_tokens: int, doomed: range | None) -> None:
        """Without `doomed`, the ticket was given up after vLLM had been promised its tokens."""
        stop = doomed.start + num_tokens if doomed else request.num_computed_tokens
        tables = self._prompts.tables(blocks.get_block_ids(), stop)
        name = name_of(request)
        self._step.loads.append(
            Load(request.request_id, name, tables, range(stop - num_tokens, stop))
        )
        if doomed:
            log.error(
                "request %r fails: no ticket covers %d of its %d tokens, and this engine must not "
                "prefill",
                name,
                request.num_tokens - doomed.start,
                request.num_tokens,
            )

    def step(self, plan: Any) -> Step:
        for call in self._guard.answered():
            self._leave(call)
        for wanted in list(self._undelivered.values()):
            self._await_ticket(wanted)
        step, self._step = self._step, Step()
        return step

    def hear(self, reports: list[Loaded], ended_on_every_rank: set[str]) -> None:
        for report in reports:
            if wanted := self._loading.get(report.request_id):
                wanted.ranks.append(report)
        for request_id in ended_on_every_rank & self._loading.keys():
            self._identity.refresh_for(self._loading[request_id].request)
            wanted = self._loading.pop(request_id)
            self._stats.add_load(wanted.tokens, wanted.ranks, kept=not wanted.stale)
            self._stats.add_phases(max(wanted.ranks, key=lambda rank: rank.seconds).phases)
            self._leave(wanted.ticket)
            if not wanted.request.is_finished():
                self._loaded[request_id] = wanted

    def finish(self, request: Any) -> None:
        self._loaded.pop(request.request_id, None)
        self._doomed.pop(request.request_id, None)
        if wanted := self._waiting.pop(request.request_id, None):
            self._leave(wanted.ticket)

    def _forget(self, among: Requests) -> None:
        for wanted in [each for each in self._waiting.values() if among(each.request)]:
            self._refuse(wanted.request, "the engine was reset or its weights changed")
            self.finish(wanted.request)
        for wanted in [*self._loading.values(), *self._loaded.values()]:
            request = wanted.request
            if among(request) and request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                wanted.stale = True
                self._void(request, wanted.tokens.start)

    def _void(self, request: Any, hit: int) -> None:
        """The workers could say that the load has failed, but they may have reported already."""
        if hit and self._prompts.divisible and self._limits.most_tokens is None:
            # Once the load has ended, vLLM caches this many tokens and computes the rest.
            request.num_computed_tokens = min(request.num_computed_tokens, hit)
        else:  # vLLM then frees the blocks, and the request starts again
            request.num_computed_tokens = 0
            self._scheduler.failed_recving_kv_req_ids.add(request.request_id)

    def _leave(self, ticket: pdkv.Ticket | Call) -> None:
        self._users[ticket] -= 1
        if not self._users[ticket]:
            del self._users[ticket]
            self._let_go(ticket)

    def _let_go(self, ticket: pdkv.Ticket | Call) -> None:
        if ticket in self._users:
            return
        self._spend(ticket)
        if isinstance(ticket, Call):
            self._proxy.end(ticket)
        else:
            self.agent.discard(ticket)

    def _spend(self, ticket: pdkv.Ticket | Call) -> None:
        self._spent[ticket] = None
        if len(self._spent) > _REMEMBERED_TICKETS:
            self._spent.popitem(last=False)
