"""The connector in a decode engine's scheduler: it turns requests' tickets into loads.

vLLM takes a request through these steps, and each is a method of `Loads`:

1. `arrive`: the ticket is checked, and held while the request waits in the queue.
2. `match`: vLLM asks how many tokens can be loaded, beyond its own prefix hit.
3. `allocated`: vLLM has blocks for them, and a `Load` goes to the workers with the next step.
4. `on_loads_ended`: every worker's pull has ended, and the ticket is given back.

Several requests may bring the same ticket: with `n > 1`, with a list of prompts, after a proxy's
retry, and when vLLM tells of a rejected request. So a ticket is held as long as any request here
uses it. The first of them pulls it, which *spends* it. Only an offer that lingers is pulled by each
of them, for what the prefix cache lacks.

Behind a proxy that calls this engine first, a request arrives with no ticket, and an
`AwaitedTicket` takes its place. The request gets its blocks as if it had the ticket, and its load
starts when the real one is delivered.
"""

import contextlib
import logging
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.request import RequestStatus

import pdkv
from pdkv.integrations.vllm import versions
from pdkv.integrations.vllm.identity import Identity, RequestFilter
from pdkv.integrations.vllm.media_guard import MediaGuard
from pdkv.integrations.vllm.messages import Load, LoadOutcome, Step
from pdkv.integrations.vllm.metrics import ConnectorStats
from pdkv.integrations.vllm.options import PrefillLimits
from pdkv.integrations.vllm.prompts import Prompts, Tables, new_name_for, transfer_param
from pdkv.integrations.vllm.proxy import URL, AwaitedTicket, Proxy

log = logging.getLogger("pdkv")

_REMEMBERED_TICKETS = 4096
_IN_UPDATE = "it came while the engine was paused for new weights"

_AnyTicket = pdkv.Ticket | AwaitedTicket


@dataclass
class _Wanted:
    """A request with a ticket that it can use, until vLLM has taken over what was loaded."""

    request: Any
    ticket: _AnyTicket
    identity: dict[str, str]
    context: bytes | None
    tokens: range = range(0)  # to load
    tables: Tables = field(default_factory=list)
    by_rank: list[LoadOutcome] = field(default_factory=list)
    stale: bool = False  # the weights changed or the engine was reset, so the load is not kept


class Loads:
    def __init__(
        self,
        agent: pdkv.TicketHolder,
        prompts: Prompts,
        stats: ConnectorStats,
        identity: Identity,
        guard: MediaGuard,
        limits: PrefillLimits,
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

        # These five are by vLLM's id of the request.
        self._waiting: dict[str, _Wanted] = {}  # for blocks
        self._loading: dict[str, _Wanted] = {}
        self._undelivered: dict[str, _Wanted] = {}  # also in `_loading`, but with no ticket yet
        self._loaded: dict[str, _Wanted] = {}  # and not yet running
        self._doomed: dict[str, range] = {}  # the tokens of a load that is meant to fail

        self._users: Counter[_AnyTicket] = Counter()  # requests that wait, load or are held back
        self._spent: OrderedDict[_AnyTicket, None] = OrderedDict()  # the latest ones
        self._step = Step()

    # A request arrives

    def arrive(self, request: Any) -> None:
        if not transfer_param(request, "do_remote_prefill"):
            return
        given = transfer_param(request, "pdkv")
        identity = self._identity.of(request)
        if given is None and transfer_param(request, URL) is not None:
            if not request.abort_immediately:
                self._arrive_before_prefill(request, identity)
        elif request.abort_immediately:
            # vLLM tells of a rejected request with this stand-in, which has no prompt to check.
            weights = {"weights": identity["weights"]}
            ticket = self.agent.check(given, identity=weights, request_id=new_name_for(request))
            if ticket:
                self._give_back_if_unused(ticket)
        elif self._guard.note_agrees(request, given):
            self._arrive_after_prefill(request, given, identity)
        else:
            # The request fails, and so would a retry with the same media. Nobody needs the offer.
            with contextlib.suppress(pdkv.InvalidArgumentError):  # there may be no ticket
                self._give_back_if_unused(pdkv.Ticket.from_dict(given))

    def _arrive_after_prefill(self, request: Any, given: object, identity: dict[str, str]) -> None:
        if obstacle := self._prompts.obstacle(request):
            self._refuse(request, obstacle)
            return
        context = self._prompts.context(request)
        ticket = self._check(request, given, identity, context)
        if not ticket:
            return
        if self._identity.in_update:
            self._refuse(request, _IN_UPDATE)
            self._give_back_if_unused(ticket)
            return
        self._waiting[request.request_id] = _Wanted(request, ticket, identity, context)
        self._users[ticket] += 1
        if ticket not in self._spent:
            self.agent.hold(ticket)  # now and not in a step, since a paused engine takes no steps

    def _arrive_before_prefill(self, request: Any, identity: dict[str, str]) -> None:
        if obstacle := self._proxy.obstacle(request):
            self._refuse(request, obstacle)
            self._guard.give_up(request, obstacle)
            return
        num_tokens = request.num_prompt_tokens - self._prompts.left_out
        awaited = self._proxy.awaited_by(request, num_tokens, self._guard.note(request))
        if request.mm_features:
            self._users[awaited] += 1  # until `guard.take_answered` gives it back
            self._guard.ask(request, awaited)
        obstacle = _IN_UPDATE if self._identity.in_update else self._prompts.obstacle(request)
        if obstacle:
            self._refuse(request, obstacle)
        if obstacle or awaited.num_tokens < 1:
            self._give_back_if_unused(awaited)
            return
        context = self._prompts.context(request)
        self._waiting[request.request_id] = _Wanted(request, awaited, identity, context)
        self._users[awaited] += 1

    def _check(
        self, request: Any, given: object, identity: dict[str, str], context: bytes | None
    ) -> pdkv.Ticket | None:
        """The ticket, if this request can use it.

        If not, its offer is left alone, since the request that it is for may still be on its way.
        """
        ticket = self.agent.check(
            given,
            tokens=request.prompt_token_ids,
            context=context,
            identity=identity,
            request_id=new_name_for(request),
            on_refusal=self._stats.on_refusal,
        )
        if not ticket:
            self._stats.add("unusable_tickets")  # the agent has logged why
            return None
        if ticket.num_tokens >= request.num_prompt_tokens:
            self._refuse(request, "its ticket leaves no token to run, so it is for a longer prompt")
            return None
        return ticket

    def _refuse(self, request: Any, cause: str) -> None:
        self._stats.add("unusable_tickets")
        log.warning("request %r pulls nothing: %s", request.request_id[:200], cause)

    # vLLM schedules it

    def may_load(self, request_id: str) -> bool:
        return request_id in self._waiting

    def match(self, request: Any, hit: int) -> int | None:
        """How many tokens can be loaded after the local `hit`. None means to ask again later."""
        if self._guard.holds_back(request):
            return None
        request_id = request.request_id
        count = self._loadable_tokens(request_id, hit)
        if count is None or self._limits.most_tokens is None:
            return count
        left_to_run = request.num_tokens - hit - count
        if left_to_run <= self._limits.most_tokens and request_id not in self._doomed:
            return count
        # The request would prefill, which this engine must not do. So vLLM is promised the tokens,
        # and their load will fail, which ends the request.
        versions.allow_loads(request)
        promised = range(hit, max(hit + 1, request.num_tokens - 1))
        self._doomed[request_id] = promised
        return len(promised)

    def _loadable_tokens(self, request_id: str, hit: int) -> int | None:
        if request_id in self._waiting:
            # If the weights have changed, this drops the request from `_waiting`.
            self._identity.refresh_for(self._waiting[request_id].request)
        wanted = self._waiting.get(request_id)
        if wanted is None or not self._prompts.starts_a_block(hit):  # a load writes whole blocks
            return 0
        ticket = wanted.ticket
        if self._users[ticket] > 1 and self._is_loading(ticket):
            return None  # what another request is loading now will be a local hit
        wanted.tokens = range(hit, ticket.num_tokens)
        return 0 if ticket in self._spent else len(wanted.tokens)

    def _is_loading(self, ticket: _AnyTicket) -> bool:
        return any(each.ticket == ticket for each in self._loading.values())

    def allocated(self, request: Any, blocks: Any, num_tokens: int) -> None:
        """vLLM has given the request its blocks, and expects `num_tokens` to be loaded into them.

        The request gets this one chance to use its ticket. If it is preempted later, it recomputes.
        """
        request_id = request.request_id
        self._loaded.pop(request_id, None)
        wanted = self._waiting.pop(request_id, None)
        doomed = self._doomed.pop(request_id, None)
        if num_tokens and wanted and not doomed:
            wanted.tokens = wanted.tokens[:num_tokens]
            self._start(wanted, blocks)
            return
        if num_tokens:
            self._send_failing_load(request, blocks, num_tokens, doomed)
        if wanted:
            self._stop_using(wanted.ticket)

    def _start(self, wanted: _Wanted, blocks: Any) -> None:
        request_id = wanted.request.request_id
        ticket = wanted.ticket
        wanted.tables = self._prompts.tables(blocks.get_block_ids(), wanted.tokens.stop)
        self._loading[request_id] = wanted
        if not ticket.linger:
            self._spend(ticket)
        if isinstance(ticket, AwaitedTicket):
            self._proxy.invite(ticket)
            self._undelivered[request_id] = wanted
        else:
            self._send_load(wanted, ticket)

    def _send_load(self, wanted: _Wanted, ticket: pdkv.Ticket | None) -> None:
        load = Load(
            request_id=wanted.request.request_id,
            reader=new_name_for(wanted.request),
            tables=wanted.tables,
            tokens=wanted.tokens,
            ticket=ticket,
            identity=wanted.identity,
            timeout=self._limits.pull_timeout,
        )
        self._step.loads.append(load)

    def _send_failing_load(
        self, request: Any, blocks: Any, num_tokens: int, doomed: range | None
    ) -> None:
        """vLLM waits for tokens that will not come, so the workers must say that they have failed.

        Either `match` has `doomed` the request, or its ticket was given up since then.
        """
        stop = doomed.start + num_tokens if doomed else request.num_computed_tokens
        load = Load(
            request_id=request.request_id,
            reader=new_name_for(request),
            tables=self._prompts.tables(blocks.get_block_ids(), stop),
            tokens=range(stop - num_tokens, stop),
        )
        self._step.loads.append(load)
        if doomed:
            log.error(
                "request %r fails: no ticket covers %d of its %d tokens, and this engine must not "
                "prefill",
                load.reader,
                request.num_tokens - doomed.start,
                request.num_tokens,
            )

    def next_step(self, plan: Any) -> Step:
        for awaited in self._guard.take_answered():
            self._stop_using(awaited)
        for wanted in list(self._undelivered.values()):
            self._look_for_ticket(wanted)
        step, self._step = self._step, Step()
        return step

    def _look_for_ticket(self, wanted: _Wanted) -> None:
        """Send the load if its ticket has come, and a load that fails if none will."""
        request = wanted.request
        awaited = wanted.ticket
        assert isinstance(awaited, AwaitedTicket)
        if request.is_finished():
            ticket = None  # it still needs a load that ends, or vLLM would never free its blocks
        elif delivered := self._proxy.ticket(awaited):
            ticket = self._check_delivered(wanted, delivered)
        elif failure := self._proxy.failure(awaited):
            self._refuse(request, failure)
            ticket = None
        else:
            return
        del self._undelivered[request.request_id]
        self._send_load(wanted, ticket)
        if not ticket:
            del self._loading[request.request_id]
            self._spend(awaited)
            self._stop_using(awaited)

    def _check_delivered(self, wanted: _Wanted, delivered: pdkv.Ticket) -> pdkv.Ticket | None:
        request = wanted.request
        if not self._guard.ticket_agrees(request, delivered):
            return None
        ticket = self._check(request, delivered, wanted.identity, wanted.context)
        if ticket and ticket.num_tokens != wanted.ticket.num_tokens:
            self._refuse(request, "its ticket is not for the tokens that were asked for")
            return None
        return ticket

    # Its load ends

    def on_loads_ended(self, outcomes: list[LoadOutcome], ended_on_every_rank: set[str]) -> None:
        for outcome in outcomes:
            if wanted := self._loading.get(outcome.request_id):
                wanted.by_rank.append(outcome)
        for request_id in ended_on_every_rank & self._loading.keys():
            # If the weights have changed, this marks the load as stale.
            self._identity.refresh_for(self._loading[request_id].request)
            wanted = self._loading.pop(request_id)
            self._stats.add_load(wanted.tokens, wanted.by_rank, kept=not wanted.stale)
            self._stop_using(wanted.ticket)
            if not wanted.request.is_finished():
                self._loaded[request_id] = wanted

    def finish(self, request: Any) -> None:
        """The request has ended. If it is loading, the workers cancel its pulls."""
        self._loaded.pop(request.request_id, None)
        self._doomed.pop(request.request_id, None)
        if wanted := self._waiting.pop(request.request_id, None):
            self._stop_using(wanted.ticket)

    def _forget(self, affected: RequestFilter) -> None:
        """The weights have changed or the engine was reset, so these requests use no pulled KV."""
        for wanted in list(self._waiting.values()):
            if affected(wanted.request):
                self._refuse(wanted.request, "the engine was reset or its weights changed")
                self.finish(wanted.request)
        for wanted in [*self._loading.values(), *self._loaded.values()]:
            request = wanted.request
            if affected(request) and request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                wanted.stale = True
                self._disregard_load(request, hit=wanted.tokens.start)

    def _disregard_load(self, request: Any, hit: int) -> None:
        """Make vLLM keep nothing that was loaded for the request.

        This edits the scheduler's state. The usual way is for the workers to say that the load has
        failed, but they may have said already that it succeeded.
        """
        if hit and self._prompts.divisible and self._limits.most_tokens is None:
            # Once the load has ended, vLLM caches this many tokens and computes the rest.
            request.num_computed_tokens = min(request.num_computed_tokens, hit)
        else:
            # vLLM then frees the blocks, and the request starts again.
            request.num_computed_tokens = 0
            self._scheduler.failed_recving_kv_req_ids.add(request.request_id)

    # Tickets

    def _stop_using(self, ticket: _AnyTicket) -> None:
        self._users[ticket] -= 1
        if not self._users[ticket]:
            del self._users[ticket]
            self._give_back_if_unused(ticket)

    def _give_back_if_unused(self, ticket: _AnyTicket) -> None:
        if ticket in self._users:
            return
        self._spend(ticket)
        if isinstance(ticket, AwaitedTicket):
            self._proxy.end(ticket)
        else:
            self.agent.discard(ticket)

    def _spend(self, ticket: _AnyTicket) -> None:
        self._spent[ticket] = None
        if len(self._spent) > _REMEMBERED_TICKETS:
            self._spent.popitem(last=False)
