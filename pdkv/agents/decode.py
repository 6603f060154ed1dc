"""The decode side: it links to prompt engines and pulls their KV."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from pdkv import _native, refusals
from pdkv.agents.agent import parse_event, parse_request_id
from pdkv.agents.holder import OTHER_PROMPT, Holding
from pdkv.agents.pull import Pull
from pdkv.cache.kv_cache import KVCache, parse_blocks
from pdkv.cache.pool import BlockPool
from pdkv.control.messages import Reader
from pdkv.core.decode.progress import Progress
from pdkv.core.decode.puller import Puller
from pdkv.core.decode.result import PullResult
from pdkv.core.decode.transfer import Order
from pdkv.core.node import Node, State
from pdkv.driver import forks
from pdkv.driver.executor import Executor
from pdkv.driver.promise import Promise
from pdkv.driver.workers import Worker
from pdkv.errors import InvalidArgumentError, LinkError
from pdkv.parse import parse_flag, parse_int, parse_seconds
from pdkv.status import Outcome, Status
from pdkv.ticket import PromptDigest

_LOST = "; a write may still land, so the blocks of this pull must never be reused"
_OTHER_PROMPT = Outcome(Status.KV_CACHE_NOT_EXIST, OTHER_PROMPT)


class DecodeAgent(Holding):
    """One device of a decode engine."""

    _role = "decode"

    def __init__(self, cache: KVCache, **settings: Any) -> None:
        self._callbacks = Worker("pdkv-callbacks")
        self._attempts = itertools.count()

        def start() -> None:
            self._callbacks.start()
            self._open_device(cache)
            self._layout = cache._layout
            self._busy = bytearray(cache.num_blocks)  # those that a running pull may write to

        self._start(settings, start)

    def _install(self, node: Node, executor: Executor) -> None:
        node.start_puller(executor.puller_config())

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
        into: Sequence[int] | BlockPool,
        request_id: str | None = None,
        skip_tokens: int = 0,
        tokens: Sequence[int] | None = None,
        context: bytes | None = None,
        after: object = None,
        timeout: float | None = None,
        identity: Mapping[str, str] | None = None,
    ) -> Pull:
        """Start loading a ticket's KV, and return at once. The pull spends the ticket.

        `into[i]` receives the prompt's i-th block; or blocks come from a BlockPool. `request_id`
        names the reader: the same on every rank of an engine, and new for each attempt.
        `skip_tokens` are there already. If `tokens` or `context` is given, both must be the
        offer's, as must each part of `identity` that the offer has too. `after` is a device event
        to wait for before writing.
        """
        layout, pool = self._layout, into if isinstance(into, BlockPool) else None
        blocks = [] if pool else parse_blocks("into", into, layout.num_blocks)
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
        name = attempt if request_id is None else parse_request_id(request_id)
        skip = parse_int("skip_tokens", skip_tokens)
        seconds = self._settings.policy.pull_timeout
        seconds = seconds if timeout is None else parse_seconds("timeout", timeout)
        prompt, parts = PromptDigest(tokens, context), self._identity(identity)
        parse_event("after", after)
        self._check_ready()

        try:
            admitted = self._admit(ticket)
        except refusals.TicketError as error:
            # The ticket's own length cannot be believed, so all that the caller has is named.
            room = (pool.num_blocks if pool else len(blocks)) * layout.block_size
            total = room if prompt.tokens is None else len(prompt.tokens)
            why = name, error, blocks, skip, total
            return self._launch(lambda end: end(self._puller.refuse(*why)), attempt, [], None)

        progress = Progress.start(admitted.num_tokens, layout.block_size, skip)
        reader = Reader(name, layout.rank, layout.world_size, attempt)
        refusal = None if prompt.matches(admitted) else _OTHER_PROMPT
        order = Order(admitted, reader, blocks, seconds, skip, pool, after, refusal, identity=parts)
        order.cause = refusals.OTHER_TOKENS if refusal else ""
        written = blocks[progress.first : progress.total]
        return self._launch(lambda end: self._puller.pull(order, end), attempt, written, pool)

    def _launch(
        self,
        start: Callable[[Callable[[PullResult | None], None]], None],
        attempt: str,
        written: list[int],
        pool: BlockPool | None,
    ) -> Pull:
        """If this raises, for an interrupt at any point too, nothing is left of the pull."""
        loop = self._loop
        promise: Promise[PullResult] = Promise()
        clash: list[int] = []
        decision: dict[str, bool] = {}  # by whichever comes first, the loop or a failure here

        def begin() -> None:
            if decision.setdefault("runs", True):
                start(partial(self._end, promise, written))

        cancel = partial(loop.post, lambda: self._puller.cancel(attempt))
        try:
            # Through `extend`, so that no signal comes between the marks and our note of them.
            clash.extend(map(_native.mark_blocks, (self._busy,), (written,), (True,)))
            if clash[0] >= 0:
                raise InvalidArgumentError(
                    f"into= has block {written[clash[0]]}, which another pull is still writing "
                    "to; wait for its result"
                )
            loop.hurry()
            loop.post(begin, promise)
            if self._node.state is State.DEAD and not decision.setdefault("runs", False):
                raise loop.death()
            return Pull(promise, cancel, self._callbacks)
        except BaseException:
            if decision.setdefault("runs", False):
                cancel()
                while not promise.done:
                    with contextlib.suppress(KeyboardInterrupt):  # it has no Pull to wait on
                        promise.wait()
                if pool:
                    pool.free(promise.result().blocks)
            elif clash == [-1]:
                _native.mark_blocks(self._busy, written, False)
            loop.post(lambda: loop.resolve(promise, loop.death()))
            raise

    def _end(
        self, promise: Promise[PullResult], written: list[int], result: PullResult | None
    ) -> None:
        _native.mark_blocks(self._busy, written, False)
        self._loop.resolve(promise, result or self._loop.death(_LOST))

    def close(self) -> None:
        super().close()
        if self._depth == forks.depth:
            self._callbacks.flush(self._settings.policy.call_timeout)

    def _close(self) -> None:
        with contextlib.closing(self._callbacks):
            super()._close()
