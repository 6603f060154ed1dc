"""An agent's methods for linking to other engines, and for pulling their KV."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from pdkv import _native
from pdkv.agents.base import spans
from pdkv.agents.holding import OTHER_PROMPT, Holding
from pdkv.agents.pull import Pull
from pdkv.cache.kv_cache import KVCache
from pdkv.cache.layout import ABSENT, Group, Tables
from pdkv.cache.pool import BlockPool
from pdkv.cache.tables import parse_tables
from pdkv.core.node import State
from pdkv.core.pulls.order import Named, Order, Partial, Progress, PullResult
from pdkv.core.pulls.puller import Puller
from pdkv.core.pulls.trace import PullTrace
from pdkv.core.timeline import Timeline
from pdkv.driver import threads
from pdkv.driver.threads import Promise, Worker
from pdkv.errors import AgentUnhealthyError, InvalidArgumentError, LinkError, PdkvError
from pdkv.settings import limits
from pdkv.settings.parse import parse_flag, parse_int, parse_name, parse_seconds
from pdkv.status import Outcome, Status
from pdkv.wire import refusals
from pdkv.wire.messages import Reader
from pdkv.wire.names import OfferName, admit_name, require_tokens
from pdkv.wire.ticket import PromptDigest

_LOST = "; a write may still land, so the blocks of this pull must never be reused"
_FIRST_PRIORITY = -(2**63)
_OTHER_PROMPT = Outcome(Status.KV_CACHE_NOT_EXIST, OTHER_PROMPT)


class BlocksInUse:
    """The blocks of one device that running pulls may write to.

    Groups that are views of one memory share its block ids. So there is a byte for each block of
    each such pool, and a block's `mark` is the position of its byte.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        self._groups = groups
        self._pool_size = max(group.num_blocks for group in groups)
        self.flags = bytearray(self._pool_size * len(groups))

    def marks(self, tables: Tables) -> list[int]:
        marks: list[int] = []
        for group, blocks in zip(self._groups, tables, strict=True):
            start = group.pool * self._pool_size
            marks += [start + block for block in blocks] if start else blocks
        return marks

    def block_at(self, mark: int) -> int:
        return mark % self._pool_size

    def first_among(self, tables: Tables) -> int | None:
        """The first of these blocks that is in use, if any is."""
        if 1 not in self.flags:
            return None
        for group, blocks in zip(self._groups, tables, strict=True):
            for block in blocks if group.num_blocks else ():
                if block != ABSENT and self.flags[group.pool * self._pool_size + block]:
                    return block
        return None


class _Running(Struct):
    """What the agent keeps of a pull: its name, the marks of its blocks, and its result to come."""

    agent: "Pulling"
    reader: Reader
    marks: list[int]
    promise: Promise[PullResult]
    trace: PullTrace | None
    order: Order | None = None  # None if its ticket could not be read, and after its end

    def cancel(self) -> None:
        self.agent._loop.post(lambda: self.agent._puller.cancel(self.reader.attempt))

    def end(self, result: PullResult | None) -> None:
        loop, writing = self.agent._loop, self.agent._writing
        mistake = self.order.mistake if self.order else ""
        self.order = None  # the caller may keep its Pull for long, but must not keep the event
        _native.mark_blocks(writing.flags, self.marks, False)
        end: PullResult | PdkvError
        if result is None:
            end = loop.death(_LOST)
        elif mistake:
            end = InvalidArgumentError(mistake)
        else:
            end = result
        if trace := self.trace:
            trace.timeline.end(loop.node.runtime.now)
            address, reader = self.agent.address, self.reader
            self.agent._spans.add(lambda: spans().write_pull(address, reader, trace, end))
        loop.resolve(self.promise, end)


class Pulling(Holding):
    _writing: BlocksInUse  # if it has a device
    _callbacks: Worker | None = None

    def _add_parts(self, cache: KVCache | None) -> None:
        super()._add_parts(cache)
        if cache:
            self._layout = cache._layout
            self._writing = BlocksInUse(cache._layout.cache_groups)
            self._attempts = itertools.count()
            self._callbacks = Worker("pdkv-callbacks", cache.device)
            self._callbacks.start()

    def _check_has_device(self) -> None:
        if not self._pulls:
            raise InvalidArgumentError(
                "this agent is its engine's scheduler, and has no cache; link and pull through "
                "the Agent of each device"
            )

    @property
    def _puller(self) -> Puller:
        assert self._node.puller
        return self._node.puller

    @property
    def links(self) -> list[str]:
        """The addresses of the prompt engines that are linked now."""
        self._check_has_device()
        return self._loop.ask(lambda: self._puller.peers.linked())

    def link(self, addresses: Iterable[str], *, atomic: bool = True) -> dict[str, Status]:
        """Link to any number of prompt engines, and give a status for each.

        If one fails, the links that this call made are undone on both sides, and LinkError is
        raised. With `atomic=False`, the good ones stay and nothing is raised.
        """
        self._check_has_device()
        pairs = self._addresses(addresses)
        atomic = parse_flag("atomic", atomic)
        self._check_ready()
        wanted = list(dict.fromkeys(address for _, address in pairs))
        outcomes = self._loop.call(lambda: self._puller.peers.link(wanted, atomic=atomic))
        results = {given: outcomes[address].status for given, address in pairs}
        failed = [(address, outcome) for address, outcome in outcomes.items() if not outcome.ok]
        if atomic and failed:
            # Links that were only rolled back are not the cause.
            causes = [pair for pair in failed if pair[1].status is not Status.NOT_YET_LINK]
            causes = causes or failed
            address, (status, message) = causes[0]
            raise LinkError(
                f"{len(causes)} of {len(wanted)} links failed, so none was added; the first was "
                f"{address}: {status}: {message}",
                status=status,
                results=results,
            )
        return results

    def unlink(self, addresses: Iterable[str]) -> dict[str, Status]:
        """Drop links at both ends, each after its running call. A pull links again on demand.

        A link over which the peer reads from this agent stays, for as long as the peer needs it.
        """
        self._check_has_device()
        pairs = self._addresses(addresses)
        self._check_alive()
        wanted = list(dict.fromkeys(address for _, address in pairs))
        outcomes = self._loop.call(lambda: self._puller.peers.unlink(wanted))
        return {given: outcomes[address].status for given, address in pairs}

    def pull(
        self,
        ticket: object,
        *,
        into: Sequence[Any] | BlockPool,
        request_id: str | None = None,
        skip_tokens: int = 0,
        tokens: Sequence[int] | None = None,
        context: bytes | None = None,
        after: object = None,
        timeout: float | None = None,
        identity: Mapping[str, str] | None = None,
        priority: int = 0,
        partial: bool = False,
        trace: object = None,
    ) -> Pull:
        """Start loading a ticket's KV, and return at once. The pull spends the ticket.

        An OfferName may stand in for the ticket. `into[i]` receives the prompt's i-th block; or it
        is such a table for each group; or blocks come from a BlockPool. `request_id` names the
        reader: the same on every rank of an engine, and new for each attempt.
        `skip_tokens` are there already. If `tokens` or `context` is given, both must be the
        offer's, as must each part of `identity` that the offer has too. An OfferName needs
        `tokens`. Nothing is written before the work on the caller's current stream is done; or,
        with `after`, before that device event has passed. No block of `into` may be on offer.
        On a busy link, the pull with the lowest `priority` goes first.

        With `partial`, `tokens` may be longer than the offer, and may leave it anywhere. The pull
        loads the whole blocks on which the two agree, and `recompute` is the rest of `tokens`.

        The pull is traced under the caller's current OpenTelemetry span; or under `trace`, which is
        a span, a context or a request's W3C headers. `trace=False` makes no span.
        """
        self._check_has_device()
        layout = self._layout
        pool = into if isinstance(into, BlockPool) else None
        tables, nested = self._parse_into(into)
        if request_id is None and layout.world_size > 1:
            raise InvalidArgumentError(
                f"this device is one of {layout.world_size}, so pull() needs a request_id that is "
                "the same on every rank"
            )
        attempt = f"{self._node.holds.name}-{next(self._attempts)}"
        name = attempt if request_id is None else parse_name("request_id", request_id)
        skip = parse_int("skip_tokens", skip_tokens)
        seconds = self._settings.policy.pull_timeout
        if timeout is not None:
            seconds = parse_seconds("timeout", timeout)
        priority = parse_int("priority", priority, _FIRST_PRIORITY)
        prompt = PromptDigest(tokens, context)
        parts = self._identity(identity)
        by_name = ticket if isinstance(ticket, OfferName) else None
        if by_name:
            require_tokens(prompt, "a pull by an OfferName")
        if parse_flag("partial", partial) and prompt.tokens is None:
            raise InvalidArgumentError("partial=True needs tokens=, to compare with the offer's")
        self._check_ready()
        self._check_callbacks_run()
        reader = Reader(name, layout.rank, layout.world_size, attempt)
        parent = self._parent_span(trace)
        traced = PullTrace(parent, Timeline(time.monotonic(), "queue")) if parent else None
        after = self._streams.event("after", after)
        if pool and self._streams.on_a_device:
            pool._mark_stream = self._streams.mark

        try:
            admitted = admit_name(by_name, self._settings) if by_name else self._admit(ticket)
        except refusals.TicketError as error:
            total = self._most_tokens(tables, pool) if prompt.tokens is None else len(prompt.tokens)
            nothing = Progress.start(layout.cache_groups, total, skip)
            return self._refuse(reader, traced, error, tables, nothing, nested=nested)

        order = Order(
            ticket=admitted,
            reader=reader,
            tables=tables,
            progress=Progress.start(layout.cache_groups, admitted.num_tokens, skip),
            timeout=seconds,
            patient=timeout is None,
            priority=priority,
            nested=nested,
            pool=pool,
            after=after,
            identity=parts,
            trace=traced,
        )
        if partial:
            order.partial = Partial(prompt, skip)
            order.progress = order.partial.progress(layout.cache_groups, admitted.num_tokens)
        if by_name:
            order.name = Named(by_name.name, prompt)
        elif not (partial or prompt.matches(admitted)):
            order.refusal = _OTHER_PROMPT
            order.cause = refusals.OTHER_TOKENS
        if pool:
            self._check_skipped(order.progress.first)
        self._check_not_on_offer(order)
        marks = self._writing.marks(order.writes())
        running = _Running(self, reader, marks, Promise(), traced, order)
        return self._launch(running, start=lambda: self._puller.pull(order, running.end))

    def _parse_into(self, into: Sequence[Any] | BlockPool) -> tuple[Tables, bool]:
        """A table for each group, and whether the caller gave them as a list of tables."""
        layout, groups = self._layout, self._layout.cache_groups
        if not isinstance(into, BlockPool):
            return parse_tables("into", into, groups, layout.of_groups)
        if not (len(groups) == 1 and groups[0].prefix and groups[0].row_tokens == 1):
            raise InvalidArgumentError(
                "a BlockPool serves a cache of one group that keeps every token; give into= a "
                "table for each group"
            )
        if into.num_blocks > layout.num_blocks:
            raise InvalidArgumentError(
                f"the pool has {into.num_blocks} blocks, but the cache has {layout.num_blocks}"
            )
        return parse_tables("into", [], groups, layout.of_groups)

    def _check_skipped(self, blocks: int) -> None:
        """With a pool, no table of the caller's bounds the blocks that it says that it has."""
        num_blocks = self._layout.num_blocks
        if blocks > max(num_blocks, limits.SKIPPED_BLOCKS):
            raise InvalidArgumentError(
                f"skip_tokens says that {blocks} blocks are here already, but the cache has only "
                f"{num_blocks}"
            )

    def _check_callbacks_run(self) -> None:
        """A callback cannot be dropped, so new pulls are refused if those pile up."""
        if self._callbacks and self._callbacks.waiting >= limits.UNCOLLECTED:
            raise AgentUnhealthyError(
                f"{limits.UNCOLLECTED} callbacks of pulls wait behind one that has not returned, "
                "which is the limit; a callback must not block",
                reason="overloaded",
                details={},
            )

    def _most_tokens(self, tables: Tables, pool: BlockPool | None) -> int:
        """What `into` has room for. It stands in for the length of a ticket that is not trusted."""
        if pool:
            return pool.num_blocks * self._layout.block_size
        pairs = zip(tables, self._layout.cache_groups, strict=True)
        return max(len(table) * group.block_size for table, group in pairs)

    def _check_not_on_offer(self, order: Order) -> None:
        """Only an `Agent` has offers to look through."""

    def _refuse(
        self,
        reader: Reader,
        trace: PullTrace | None,
        error: refusals.TicketError,
        tables: Tables,
        nothing: Progress,
        *,
        nested: bool,
    ) -> Pull:
        """A bad ticket is not the caller's mistake, so it gives a pull that has failed."""
        running = _Running(self, reader, marks=[], promise=Promise(), trace=trace)

        def start() -> None:
            running.end(self._puller.refuse(reader.name, error, tables, nothing, nested=nested))

        return self._launch(running, start)

    def _launch(self, running: _Running, start: Callable[[], object]) -> Pull:
        """Mark the pull's blocks, and have the loop run `start`.

        An interrupt may raise at any point here, and the caller then has no Pull to wait on. So we
        either keep the pull from starting, or cancel it and wait for its end. Which of the two is
        decided by who first sets `decision`: the loop, or our failure.
        """
        loop, promise, marks, writing = self._loop, running.promise, running.marks, self._writing
        assert self._callbacks
        pool = running.order.pool if running.order else None
        clash: list[int] = []
        decision: dict[str, bool] = {}

        def begin() -> None:
            if decision.setdefault("runs", True):
                start()

        try:
            # One call into C, so that no signal comes between the marking and our note of it.
            clash.extend(map(_native.mark_blocks, [writing.flags], [marks], [True]))
            if clash[0] >= 0:
                raise InvalidArgumentError(
                    f"into= has block {writing.block_at(marks[clash[0]])}, which another pull "
                    "is still writing to; wait for its result"
                )
            loop.hurry()
            loop.post(begin, promise)
            if self._node.state is State.DEAD and not decision.setdefault("runs", False):
                raise loop.death()
            return Pull(promise, running.cancel, self._callbacks)
        except BaseException:
            if decision.setdefault("runs", False):
                running.cancel()
                while not promise.done:
                    with contextlib.suppress(KeyboardInterrupt):
                        promise.wait()
                if pool:
                    pool.free(promise.result().blocks)
            elif clash == [-1]:
                _native.mark_blocks(writing.flags, marks, False)
            loop.post(lambda: loop.resolve(promise, loop.death()))
            raise

    def close(self) -> None:
        super().close()
        if self._callbacks and self._forks == threads.forks:
            self._callbacks.flush(self._settings.policy.call_timeout)

    def _close(self) -> None:
        try:
            super()._close()
        finally:
            if self._callbacks:
                self._callbacks.close()
