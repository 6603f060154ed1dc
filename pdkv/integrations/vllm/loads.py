"""The connector in the scheduler of an engine that pulls: it turns requests' tickets into loads.

vLLM takes a request through these steps, and each is a method of `Loads`:

1. `arrive`: the ticket is checked, and held while the request waits in the queue.
2. `match`: vLLM asks how many tokens can be loaded, beyond the prefix hit (`hits.py`).
3. `allocated`: vLLM has blocks for them, and a `Load` goes to the workers with the next step.
4. `on_loads_ended`: every worker's pull has ended, and the ticket is given back. If some of the KV
   has not come, `shortfalls.py` says what becomes of the request.

Behind a proxy that calls this engine first, a request arrives with no ticket, and an
`AwaitedTicket` takes its place. The request gets its blocks as if it had the ticket, and its load
starts when the real one is delivered. If that prefill fails and is repeated, the request goes back
to step 2.

A prefill's ticket is only for a start of its prompt (`reuse.py`). Its load takes the same steps,
but the engine computes whatever does not come.
"""

import logging
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.request import RequestStatus

import pdkv
from pdkv.integrations.vllm import versions
from pdkv.integrations.vllm.arrivals import Arrivals, Wanted
from pdkv.integrations.vllm.endings import Endings
from pdkv.integrations.vllm.hits import Hits
from pdkv.integrations.vllm.identity import Identity, RequestFilter
from pdkv.integrations.vllm.media import Media
from pdkv.integrations.vllm.media_guard import MediaGuard
from pdkv.integrations.vllm.messages import Load, LoadOutcome, Step
from pdkv.integrations.vllm.metrics import ConnectorStats
from pdkv.integrations.vllm.options import PrefillLimits
from pdkv.integrations.vllm.prompts import Prompts, Tables, new_name_for
from pdkv.integrations.vllm.proxy import AwaitedTicket, Proxy
from pdkv.integrations.vllm.reuse import Reuse
from pdkv.integrations.vllm.send_back import SendBack
from pdkv.integrations.vllm.shortfalls import Cause, Shortfalls
from pdkv.integrations.vllm.tickets import AnyTicket, Tickets
from pdkv.integrations.vllm.traces import trace_of

log = logging.getLogger("pdkv")

_RESET = Cause("the engine was reset or its weights changed", mendable=True)
_PREFILL_FAILED = Cause("its prefill has failed", mendable=True)
_STANDSTILL = Cause("this engine has no blocks for it, and its peers may be waiting for theirs")
_NO_EXPERTS = Cause(
    "it is to return the routed experts of tokens that a load would skip; from vLLM 0.35 on, set "
    "its routed_experts_prompt_start to its last prompt token, and use no object_key_prefix"
)
_UNFIT = (pdkv.Status.LINK_FAILED, pdkv.Status.LINK_BUSY)  # it is gone, or overloaded


@dataclass
class _Loading:
    """A request's load, until vLLM has taken over what was loaded."""

    wanted: Wanted
    tokens: range  # to load
    tables: Tables
    pulled: pdkv.Ticket | None = None  # None while an awaited ticket has not come
    by_rank: list[LoadOutcome] = field(default_factory=list)
    failure: Cause | None = None  # the first
    status: pdkv.Status = pdkv.Status.SUCCESS  # under which it is counted
    stale: bool = False  # the weights changed or the engine was reset, so the load is not kept


class Loads:
    def __init__(
        self,
        agent: pdkv.Agent | pdkv.TicketHolder,
        prompts: Prompts,
        stats: ConnectorStats,
        identity: Identity,
        own_media: Media,
        limits: PrefillLimits,
        proxy: Proxy,
        reuse: Reuse | None,
        scheduler: Any,
    ) -> None:
        self._address = agent.address
        self._prompts = prompts
        self._stats = stats
        self._identity = identity
        self._limits = limits
        self._proxy = proxy
        self._reuse = reuse
        self._scheduler = scheduler
        self._has_priorities = scheduler.scheduler_config.policy == "priority"

        self._hits = Hits(scheduler, prompts.groups, self._load_end)
        self._endings = Endings(scheduler)
        send_back = SendBack(scheduler, prompts, self._endings) if limits.sends_back else None
        self._shortfalls = Shortfalls(
            scheduler,
            prompts,
            stats,
            self._endings,
            send_back,
            gets_later_turns=limits.gets_later_turns,
        )
        self._tickets = Tickets(agent, proxy)
        self._guard = MediaGuard(agent, own_media, stats, identity, proxy, self._endings)
        self._arrivals = Arrivals(
            agent, prompts, stats, identity, self._guard, proxy, self._tickets, self._refuse
        )

        # These six are by vLLM's id of the request.
        self._waiting: dict[str, Wanted] = {}  # for blocks
        self._loading: dict[str, _Loading] = {}
        self._loaded: dict[str, _Loading] = {}  # and not yet running
        self._promised: dict[str, range] = {}  # the tokens of a load that is meant to fail
        self._failing: dict[str, Any] = {}  # the requests whose loads have no ticket
        self._optional: set[str] = set()  # the requests that do without a load, under any policy

        self._step = Step()

    # A request arrives

    def arrive(self, request: Any, *, is_prefill: bool) -> None:
        self._shortfalls.arrive(request)
        if is_prefill:
            assert self._reuse
            self._optional.add(request.request_id)
            wanted = self._reuse.admit(request, self._tickets)
        else:
            wanted = self._arrivals.admit(request)
        if wanted:
            self._waiting[request.request_id] = wanted

    def _computes_rest(self, request: Any) -> bool:
        return self._limits.computes_rest or request.request_id in self._optional

    def _refuse(self, request: Any, cause: Cause, *, logged: bool = False) -> None:
        """The request cannot use its ticket. If it ends for that, the log says so then."""
        self._stats.add("unusable_tickets")
        self._shortfalls.note(request, cause)
        if not logged and self._limits.may_prefill:
            log.warning("request %r pulls nothing: %s", request.request_id[:200], cause.text)

    # vLLM schedules it

    def may_load(self, request_id: str) -> bool:
        return request_id in self._waiting

    def _load_end(self, request: Any) -> int:
        """The number of tokens that the request's ticket covers. 0 if it has none to use."""
        wanted = self._waiting.get(request.request_id)
        if wanted is None or self._tickets.why_spent(wanted.ticket) or not wanted.is_settled():
            return 0
        return wanted.to_pull.num_tokens if wanted.to_pull else 0

    def match(self, request: Any, hit: int) -> int | None:
        """How many tokens can be loaded after the local `hit`. None means to ask again later."""
        if self._guard.holds_back(request) or self._shortfalls.ends_with_first_sample(request):
            return None
        request_id = request.request_id
        count = self._loadable_tokens(request_id, hit)
        if count is None or self._limits.most_tokens is None:
            return count
        left_to_run = request.num_tokens - hit - count
        if not count:
            left_to_run += min(hit, self._hits.replayed_tokens)
        if left_to_run <= self._limits.most_tokens and request_id not in self._promised:
            return count
        if count:
            cause = f"its ticket covers only {hit + count} of its {request.num_tokens} tokens"
            self._shortfalls.note(request, Cause(cause))
        # The request would prefill, which this engine must not do. But under MultiConnector, vLLM
        # may take another connector's tokens. So it is promised these, and their load will fail.
        versions.allow_loads(request)
        promised = range(hit, max(hit + 1, request.num_tokens - 1))
        if versions.drops_load(self._scheduler, request, promised):
            self._shortfalls.end(request)
            return None
        self._promised[request_id] = promised
        return len(promised)

    def _loadable_tokens(self, request_id: str, hit: int) -> int | None:
        wanted = self._waiting.get(request_id)
        if wanted is None:
            return 0
        # If the weights have changed, this drops the request from `_waiting`.
        self._identity.refresh_for(wanted.request)
        if request_id not in self._waiting:
            return None  # its hit was looked up for a load, so it needs another
        if not wanted.is_settled():
            return None
        if not wanted.to_pull:
            return 0
        ticket, tokens = wanted.ticket, range(hit, wanted.to_pull.num_tokens)
        if not self._prompts.starts_a_block(hit):  # a load writes whole blocks
            self._shortfalls.note(wanted.request, Cause("its prefix hit ends inside a block"))
            return 0
        if self._hits.leaves_a_gap(hit, tokens.stop):
            self._shortfalls.note(wanted.request, Cause("its prefix hit ends inside a window"))
            return 0
        if self._tickets.is_shared(ticket) and self._is_loading(ticket):
            return None  # what another request is loading now will be a local hit
        if cause := self._tickets.why_spent(ticket):
            self._shortfalls.note(wanted.request, cause)
            return 0
        if wanted.match and not self._is_worth_loading(wanted.request, tokens):
            return 0
        if tokens and versions.drops_load(self._scheduler, wanted.request, tokens):
            self._give_up_ticket(wanted, _NO_EXPERTS)
            return None  # this one needs another hit too
        wanted.hit = hit
        return len(tokens)

    def _is_worth_loading(self, request: Any, tokens: range) -> bool:
        assert self._reuse
        if len(tokens) >= self._reuse.least:
            return True
        # With no load, a hit that has diverged would not count either.
        diverges = not self._prompts.divisible
        return diverges and tokens.stop - self._hits.of_every_group(request) >= self._reuse.least

    def _give_up_ticket(self, wanted: Wanted, cause: Cause) -> None:
        if self._reuse and wanted.match:
            self._reuse.count(wanted.request, "missed", cause.text)
        else:
            self._refuse(wanted.request, cause)
        del self._waiting[wanted.request.request_id]
        self._tickets.stop_using(wanted.ticket)

    def _is_loading(self, ticket: AnyTicket) -> bool:
        return any(each.wanted.ticket == ticket for each in self._loading.values())

    def allocated(self, request: Any, blocks: Any, num_tokens: int) -> None:
        """vLLM has given the request its blocks, and expects `num_tokens` to be loaded into them.

        The request gets this one chance to use its ticket. If it is preempted later, it has none.
        """
        request_id = request.request_id
        self._loaded.pop(request_id, None)
        wanted = self._waiting.pop(request_id, None)
        promised = self._promised.pop(request_id, None)
        if num_tokens and wanted and not promised:
            self._start(wanted, range(wanted.hit, wanted.hit + num_tokens), blocks)
            return
        if num_tokens:  # it was promised them, or its ticket was given up since `match`
            self._send_failing_load(request)
        if wanted:
            self._tickets.stop_using(wanted.ticket)
        if wanted and wanted.match and self._reuse:
            self._reuse.count_unused(wanted)

    def _start(self, wanted: Wanted, tokens: range, blocks: Any) -> None:
        ticket = wanted.to_pull
        assert ticket
        tables = self._prompts.tables(blocks.get_block_ids(), tokens.stop)
        loading = _Loading(wanted, tokens, tables)
        self._loading[wanted.request.request_id] = loading
        if isinstance(ticket, AwaitedTicket):
            self._proxy.invite(ticket)
            return
        if not ticket.linger:
            self._tickets.spend(wanted.ticket)
        self._send_load(loading, ticket)

    def _send_load(self, loading: _Loading, ticket: pdkv.Ticket) -> None:
        request = loading.wanted.request
        loading.pulled = ticket
        timeout = self._limits.timeout(
            ticket, can_send_back=self._shortfalls.can_send_back(request)
        )
        if loading.wanted.match:  # to compute is soon the quicker way
            timeout = self._limits.policy.pull_timeout
        load = Load(
            request_id=request.request_id,
            reader=new_name_for(request),
            tables=loading.tables,
            tokens=loading.tokens,
            ticket=ticket,
            identity=loading.wanted.identity,
            timeout=timeout,
            priority=request.priority if self._has_priorities else 0,
            trace=trace_of(request),
        )
        self._step.loads.append(load)

    def _send_failing_load(self, request: Any) -> None:
        """vLLM waits for tokens that will not come, until the workers say that the load is over."""
        self._failing[request.request_id] = request
        self._step.empty_loads.append(request.request_id)

    def next_step(self) -> Step:
        for answered in self._guard.take_answered():
            self._tickets.stop_using(answered)
        for loading in list(self._loading.values()):
            awaited = loading.wanted.ticket
            if not isinstance(awaited, AwaitedTicket):
                continue
            if not loading.pulled:
                self._look_for_ticket(loading, awaited)
            elif loading.wanted.request.is_finished():
                pass  # the workers cancel its pulls
            elif self._proxy.is_abandoned(awaited, loading.pulled):
                # Its engine may never answer the pull.
                self._fail(loading, _PREFILL_FAILED, pdkv.Status.KV_CACHE_NOT_EXIST, stop=True)
        step, self._step = self._step, Step()
        return step

    def _look_for_ticket(self, loading: _Loading, awaited: AwaitedTicket) -> None:
        """Send the load if its ticket has come, and a load that fails if none will."""
        request = loading.wanted.request
        failure = None
        if request.is_finished():
            pass  # it still needs a load that ends, or vLLM would never free its blocks
        elif delivered := self._proxy.ticket(awaited):
            if delivered.address == self._address:  # the proxy has chosen this engine twice
                self._optional.add(request.request_id)
            elif ticket := self._arrivals.check_delivered(loading.wanted, delivered):
                self._send_load(loading, ticket)
                return
        elif why := self._proxy.follow_up(awaited):
            failure = Cause(why)
            self._refuse(request, failure)
        else:
            return
        self._stop_awaiting(loading, failure)

    def _stop_awaiting(self, loading: _Loading, failure: Cause | None) -> None:
        wanted = loading.wanted
        del self._loading[wanted.request.request_id]
        self._send_failing_load(wanted.request)
        if failure:  # so that its other samples do not wait too
            self._tickets.spend(wanted.ticket, failure)
        self._tickets.stop_using(wanted.ticket)

    def _fail(self, loading: _Loading, failure: Cause, status: pdkv.Status, *, stop: bool) -> None:
        """The first failure is the cause, since with `stop` it cancels the pulls that still run."""
        if loading.failure:
            return
        loading.failure = failure
        loading.status = status
        if stop:
            self._step.cancelled.append(loading.wanted.request.request_id)

    # Its load ends

    def on_loads_ended(self, outcomes: list[LoadOutcome], ended_on_every_rank: set[str]) -> None:
        for outcome in outcomes:
            if loading := self._loading.get(outcome.request_id):
                self._on_rank_ended(loading, outcome)
        for request_id in sorted(ended_on_every_rank):  # the first sample decides for the others
            if request_id in self._loading:
                self._on_ended(request_id)
            elif (request := self._failing.pop(request_id, None)) and not request.is_finished():
                self._fall_short(request, loaded=0)
        self._endings.end_due()

    def _on_rank_ended(self, loading: _Loading, outcome: LoadOutcome) -> None:
        loading.by_rank.append(outcome)
        if outcome.tokens >= loading.tokens.stop:
            return
        failure = Cause(
            f"its pull ended in {outcome.status}: {outcome.message}",
            mendable=outcome.mendable,
            engine_unfit=outcome.status in _UNFIT,
            cancelled=outcome.cancelled,
        )
        # If the engine computes the rest, what other ranks load is of use.
        computes_rest = self._computes_rest(loading.wanted.request)
        self._fail(loading, failure, outcome.status, stop=not computes_rest)

    def _on_ended(self, request_id: str) -> None:
        # If the weights have changed, this marks the load as stale.
        self._identity.refresh_for(self._loading[request_id].wanted.request)
        loading = self._loading.pop(request_id)
        wanted, tokens = loading.wanted, loading.tokens
        request = wanted.request
        loaded = max(tokens.start, min(tokens.stop, *(each.tokens for each in loading.by_rank)))
        status = loading.status if loaded < tokens.stop else pdkv.Status.SUCCESS
        failure = loading.failure if loaded < tokens.stop and not loading.stale else None
        if loading.stale:
            loaded = tokens.start
        self._stats.add_load(status, tokens.start, loaded, loading.by_rank)
        if failure and not request.is_finished() and self._awaits_another_prefill(loading, failure):
            self._shortfalls.start_again(request, loaded)
            self._waiting[request_id] = wanted
            return
        self._tickets.stop_using(wanted.ticket, failure)
        if request.is_finished():
            return
        self._loaded[request_id] = loading
        if failure:
            self._shortfalls.note(request, failure)
            self._fall_short(request, loaded)
        if self._reuse and wanted.match:
            self._reuse.count(request, "loaded" if loaded == tokens.stop else "failed")
        elif self._limits.computes_rest or (loading.stale and self._limits.may_prefill):
            if loaded < tokens.stop and not self._prompts.divisible:  # its hit may have diverged
                loaded = min(loaded, self._hits.of_every_group(request))
            self._stats.add("recomputed_tokens", tokens.stop - loaded)

    def _awaits_another_prefill(self, loading: _Loading, failure: Cause) -> bool:
        awaited = loading.wanted.ticket
        if not (isinstance(awaited, AwaitedTicket) and loading.pulled and failure.mendable):
            return False
        if not self._proxy.await_another(awaited, loading.pulled):
            return False
        name = loading.wanted.request.request_id[:200]
        level = logging.INFO if failure.cancelled else logging.WARNING
        log.log(level, "request %r waits for another prefill: %s", name, failure.text)
        self._stats.add("repeated_prefills")
        return True

    def _fall_short(self, request: Any, loaded: int) -> None:
        if self._computes_rest(request):
            self._shortfalls.keep_only(request, loaded)
        else:
            self._shortfalls.start_again(request, loaded)  # in case it has to wait for its end
            self._shortfalls.end(request)

    def finish(self, request: Any) -> None:
        """The request has ended. If it is loading, the workers cancel its pulls."""
        self._shortfalls.finish(request)
        self._loaded.pop(request.request_id, None)
        self._promised.pop(request.request_id, None)
        self._optional.discard(request.request_id)
        if wanted := self._waiting.pop(request.request_id, None):
            self._tickets.stop_using(wanted.ticket)

    def drop_all(self) -> set[str]:
        """The cache is being emptied, and the workers have stopped their pulls. Forget every load.

        This gives the ids of the requests that have blocks for a load, to which nothing will write.
        """
        dropped = {*self._loading, *self._loaded, *self._failing}
        for loading in [*self._loading.values(), *self._loaded.values()]:
            if not loading.wanted.request.is_finished():
                self._shortfalls.note(loading.wanted.request, _RESET)
        for request_id, loading in self._loading.items():
            if not loading.pulled:
                self._step.empty_loads.append(request_id)
            if self._reuse and loading.wanted.match:
                self._reuse.count(loading.wanted.request, "failed")
            self._tickets.stop_using(loading.wanted.ticket)
        self._loading.clear()
        self._loaded.clear()
        return dropped

    def forget(self, affected: RequestFilter) -> None:
        """The weights have changed or the engine was reset, so these requests use no pulled KV."""
        for wanted in list(self._waiting.values()):
            if affected(wanted.request):
                self._give_up_ticket(wanted, _RESET)
        for loading in [*self._loading.values(), *self._loaded.values()]:
            request = loading.wanted.request
            if affected(request) and request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                loading.stale = True
                self._shortfalls.note(request, _RESET)
                hit = loading.tokens.start if self._limits.may_prefill else 0
                self._shortfalls.keep_only(request, hit)

    # The engine stands still (`standstill.py`)

    def is_pulling(self) -> bool:
        return any(each.pulled for each in self._loading.values())

    def holds_back(self, request: Any) -> bool:
        """Whether the request waits for another engine or request, and not for blocks."""
        wanted = self._waiting.get(request.request_id)
        if wanted and (self._is_loading(wanted.ticket) or not wanted.is_settled()):
            return True
        return self._guard.holds_back(request)

    def loaded_prefills(self) -> list[Any]:
        """The requests that have loaded a start of their prompt, and have yet to run."""
        return [each.wanted.request for each in self._loaded.values() if each.wanted.match]

    def do_without_peers(self) -> None:
        """Compute each prompt for which another engine keeps blocks, or has yet to find some."""
        for wanted in list(self._waiting.values()):
            costs_no_room = isinstance(wanted.ticket, pdkv.Ticket) and wanted.ticket.lifetime
            if not (costs_no_room or self._guard.holds_back(wanted.request)):
                self._give_up_ticket(wanted, _STANDSTILL)
        for loading in list(self._loading.values()):
            request = loading.wanted.request
            self._optional.add(request.request_id)
            self._refuse(request, _STANDSTILL)
            self._stop_awaiting(loading, _STANDSTILL)
