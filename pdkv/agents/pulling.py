"""The decode side: it links to prompt engines and pulls their KV."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec import Struct

from pdkv import _native
from pdkv.agents.base import device_of
from pdkv.agents.holding import OTHER_PROMPT, Holding
from pdkv.agents.pull import Pull
from pdkv.cache.kv_cache import KVCache
from pdkv.cache.layout import ABSENT, Tables
from pdkv.cache.pool import BlockPool
from pdkv.cache.tables import parse_tables
from pdkv.core.node import Node, State
from pdkv.core.pulls.order import Order, Progress, PullResult
from pdkv.core.pulls.puller import Puller
from pdkv.driver import threads
from pdkv.driver.executor import Executor
from pdkv.driver.threads import Promise, Worker
from pdkv.errors import InvalidArgumentError, LinkError
from pdkv.plan.steps import Steps
from pdkv.settings.parse import parse_flag, parse_int, parse_name, parse_seconds
from pdkv.status import Outcome, Status
from pdkv.wire import refusals
from pdkv.wire.messages import Reader
from pdkv.wire.names import OfferName, admit_name, require_tokens
from pdkv.wire.ticket import PromptDigest

_LOST = "; a write may still land, so the blocks of this pull must never be reused"
_OTHER_PROMPT = Outcome(Status.KV_CACHE_NOT_EXIST, OTHER_PROMPT)

_OnEnd = Callable[[PullResult | None], None]


class _Running(Struct):
    """What the agent keeps of a pull: its name, the marks of its blocks, and its result to come."""

    agent: "DecodeAgent"
    attempt: str
    written: list[int]
    promise: Promise[PullResult]

    def cancel(self) -> None:
        self.agent._cancel(self.attempt)

    def end(self, result: PullResult | None) -> None:
        loop = self.agent._loop
        _native.mark_blocks(self.agent._busy, self.written, False)
        loop.resolve(self.promise, result or loop.death(_LOST))


class DecodeAgent(Holding):
    """One device of a decode engine."""

    _role = "decode"

    def __init__(self, cache: KVCache, **settings: Any) -> None:
        self._callbacks = Worker("pdkv-callbacks", device_of(cache))
        self._attempts = itertools.count()

        def start() -> None:
            self._callbacks.start()
            self._open_device(cache)
            self._layout = cache._layout
            groups = self._layout.cache_groups
            self._most_blocks = max(group.num_blocks for group in groups)
            # The blocks that a running pull may write to, in each pool of memory in turn.
            self._busy = bytearray(self._most_blocks * len(groups))

        self._start(settings, start, device_of(cache))

    def _install(self, node: Node, executor: Executor) -> None:
        node.start_puller(executor.puller_config(self._loop.sockets))

    @property
    def _puller(self) -> Puller:
        assert self._node.puller
        return self._node.puller

    @property
    def links(self) -> list[str]:
        """The addresses of the prompt engines that are linked now."""
        return self._loop.ask(lambda: self._puller.peers.linked())

    def link(self, addresses: Iterable[str], *, atomic: bool = True) -> dict[str, Status]:
        """Link to any number of prompt engines, and give a status for each.

        If one fails, the links that this call made are undone on both sides, and LinkError is
        raised. With `atomic=False`, the good ones stay and nothing is raised.
        """
        pairs, atomic = self._addresses(addresses), parse_flag("atomic", atomic)
        self._check_ready()
        wanted = list(dict.fromkeys(address for _, address in pairs))
        outcomes = self._loop.call(lambda: self._puller.peers.link(wanted, atomic))
        results = {given: outcomes[address].status for given, address in pairs}
        failed = [(address, outcome) for address, outcome in outcomes.items() if not outcome.ok]
        if atomic and failed:
            causes = [
                pair for pair in failed if pair[1].status is not Status.NOT_YET_LINK
            ] or failed
            address, (status, message) = causes[0]
            raise LinkError(
                f"{len(causes)} of {len(wanted)} links failed, so none was added; the first was "
                f"{address}: {status}: {message}",
                status=status,
                results=results,
            )
        return results

    def unlink(self, addresses: Iterable[str]) -> dict[str, Status]:
        """Drop links at both ends, each after its running call. A pull links again on demand."""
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
    ) -> Pull:
        """Start loading a ticket's KV, and return at once. The pull spends the ticket.

        An OfferName may stand in for the ticket. `into[i]` receives the prompt's i-th block; or it
        is such a table for each group; or blocks come from a BlockPool. `request_id` names the
        reader: the same on every rank of an engine, and new for each attempt.
        `skip_tokens` are there already. If `tokens` or `context` is given, both must be the
        offer's, as must each part of `identity` that the offer has too. An OfferName needs
        `tokens`. Nothing is written before the work on the caller's current stream is done; or,
        with `after`, before that device event has passed.
        """
        layout, pool = self._layout, into if isinstance(into, BlockPool) else None
        groups = layout.cache_groups
        if pool and not (len(groups) == 1 and groups[0].prefix and groups[0].row_tokens == 1):
            raise InvalidArgumentError(
                "a BlockPool serves a cache of one group that keeps every token; give into= a "
                "table for each group"
            )
        tables, nested = parse_tables("into", [] if pool else into, groups, layout.of_groups)
        if pool and pool.num_blocks > layout.num_blocks:
            raise InvalidArgumentError(
                f"the pool has {pool.num_blocks} blocks, but the cache has {layout.num_blocks}"
            )
        if request_id is None and layout.world_size > 1:
            raise InvalidArgumentError(
                f"this device is one of {layout.world_size}, so pull() needs a request_id that is "
                "the same on every rank"
            )
        attempt = f"{self._node.holds.name}-{next(self._attempts)}"
        name = attempt if request_id is None else parse_name("request_id", request_id)
        skip = parse_int("skip_tokens", skip_tokens)
        seconds = self._settings.policy.pull_timeout
        seconds = seconds if timeout is None else parse_seconds("timeout", timeout)
        prompt, parts = PromptDigest(tokens, context), self._identity(identity)
        named = ticket if isinstance(ticket, OfferName) else None
        if named:
            require_tokens(prompt, "a pull by an OfferName")
        self._check_ready()
        after = self._streams.event("after", after)
        if pool and self._streams.on_a_device:
            pool._mark_stream = self._streams.mark

        try:
            admitted = admit_name(named, self._settings) if named else self._admit(ticket)
        except refusals.TicketError as error:
            # The ticket's own length cannot be believed, so all that the caller has is named.
            sized = [len(x) * group.block_size for x, group in zip(tables, groups, strict=True)]
            room = pool.num_blocks * layout.block_size if pool else max(sized)
            total = room if prompt.tokens is None else len(prompt.tokens)
            nothing = Progress.start(groups, total, skip)
            refuse = partial(self._refuse, name, error, tables, nested, nothing)
            return self._launch(refuse, attempt, [], None)

        progress = Progress.start(groups, admitted.num_tokens, skip)
        reader = Reader(name, layout.rank, layout.world_size, attempt)
        order = Order(
            admitted,
            reader,
            tables,
            progress,
            timeout=seconds,
            patient=timeout is None,
            nested=nested,
            pool=pool,
            after=after,
            identity=parts,
        )
        if named:
            order.name = named.name, prompt
        elif not prompt.matches(admitted):
            order.refusal, order.cause = _OTHER_PROMPT, refusals.OTHER_TOKENS
        written = self._marks(tables, progress.steps)
        return self._launch(partial(self._run, order), attempt, written, pool)

    def _run(self, order: Order, on_end: _OnEnd) -> None:
        self._puller.pull(order, on_end)

    def _refuse(
        self,
        name: str,
        error: refusals.TicketError,
        tables: Tables,
        nested: bool,
        progress: Progress,
        on_end: _OnEnd,
    ) -> None:
        on_end(self._puller.refuse(name, error, tables, nested, progress))

    def _cancel(self, attempt: str) -> None:
        self._loop.post(lambda: self._puller.cancel(attempt))

    def _marks(self, tables: Tables, steps: Steps) -> list[int]:
        """Where in `_busy` the blocks are that a pull may write to."""
        marks: list[int] = []
        for at, group in enumerate(steps.groups):
            blocks = tables[at][steps.block(at, steps.first) : steps.block(at, steps.total)]
            if group.pool or group.window:
                blocks = [group.pool * self._most_blocks + x for x in blocks if x != ABSENT]
            marks += blocks if group.num_blocks else ()
        return marks

    def _launch(
        self,
        start: Callable[[_OnEnd], None],
        attempt: str,
        written: list[int],
        pool: BlockPool | None,
    ) -> Pull:
        """If this raises, for an interrupt at any point too, nothing is left of the pull."""
        loop = self._loop
        promise: Promise[PullResult] = Promise()
        running = _Running(self, attempt, written, promise)
        clash: list[int] = []
        decision: dict[str, bool] = {}  # by whichever comes first, the loop or a failure here

        def begin() -> None:
            if decision.setdefault("runs", True):
                start(running.end)

        try:
            # Through `extend`, so that no signal comes between the marks and our note of them.
            clash.extend(map(_native.mark_blocks, (self._busy,), (written,), (True,)))
            if clash[0] >= 0:
                raise InvalidArgumentError(
                    f"into= has block {written[clash[0]] % self._most_blocks}, which another pull "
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
                    with contextlib.suppress(KeyboardInterrupt):  # it has no Pull to wait on
                        promise.wait()
                if pool:
                    pool.free(promise.result().blocks)
            elif clash == [-1]:
                _native.mark_blocks(self._busy, written, False)
            loop.post(lambda: loop.resolve(promise, loop.death()))
            raise

    def close(self) -> None:
        super().close()
        if self._forks == threads.forks:
            self._callbacks.flush(self._settings.policy.call_timeout)

    def _close(self) -> None:
        with contextlib.closing(self._callbacks):
            super()._close()
