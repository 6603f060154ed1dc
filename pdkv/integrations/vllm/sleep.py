"""In the scheduler: takes the connector through vLLM's sleep mode.

To sleep, vLLM does three things in turn, and transfers are in the way of each:

1. It pauses, and waits for every finished request's blocks. An offer may keep those for a lease.
2. It resets the prefix cache, and raises if a block is in use, as those of a load are.
3. It has the workers unmap their memory, which the library has registered and peers may read.

Only from 0.35 on is a connector told of any of this, and then only of the last, in its workers. So
`Sleep` follows the engine's methods instead (see `notices.py`), and the RPCs of its executor. Those
are the same in every release, and also show a trainer that sends "sleep" to the workers itself.

Waking maps new memory at the old addresses. The agents keep their control ports and register the
cache again, and peers link anew when they meet the first ticket from after the sleep.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

from vllm.v1.core.sched.interface import PauseState

import pdkv
from pdkv.integrations.vllm import notices, worker
from pdkv.integrations.vllm.groups import kinds_of
from pdkv.integrations.vllm.identity import Identity
from pdkv.integrations.vllm.loads import Loads
from pdkv.integrations.vllm.offers import Offers
from pdkv.integrations.vllm.shortfalls import free_blocks_now

log = logging.getLogger("pdkv")

# vLLM's tags for the parts of a worker's memory
_WEIGHTS = "weights"
_CACHE = "kv_cache"


class Sleep:
    """`ranks` are the workers' addresses.

    A sleep that waits for requests, or keeps the cache, gives transfers `grace` seconds to end.
    """

    def __init__(
        self,
        scheduler: Any,
        agent: pdkv.Agent | pdkv.PromptAgent | pdkv.TicketHolder,
        identity: Identity,
        *,
        ranks: list[str],
        offers: Offers | None,
        loads: Loads | None,
        grace: float,
    ) -> None:
        self.scheduler = scheduler
        self.unmapped: set[str] = set()  # the tags of the memory that the workers lack
        self._agent = agent
        self._identity = identity
        self._ranks = ranks
        self._offers = offers
        self._loads = loads
        self._grace = grace
        self._executor: Any = None
        self._waits_until: float | None = None  # for transfers, once a sleep has been asked for
        self._agents_sleep = False
        notices.listen(self)

    # 1. The pause

    @contextlib.contextmanager
    def around_sleep(self, engine: Any, level: int, mode: str, *_: object) -> Iterator[None]:
        self._follow(engine.model_executor)
        is_gentle = mode == "wait" or level < 1
        self._waits_until = time.monotonic() + (self._grace if is_gentle else 0.0)
        try:
            yield
        except Exception:
            self._waits_until = None
            raise

    def on_step(self) -> None:
        """vLLM takes steps for as long as its pause waits for anything."""
        if self._waits_until is None:
            return
        lets_requests_end = self.scheduler.pause_state == PauseState.PAUSED_NEW
        if lets_requests_end and self.scheduler.running:
            self._waits_until = time.monotonic() + self._grace
        elif time.monotonic() >= self._waits_until:
            self._end_offers()
            if lets_requests_end:  # it would go on waiting for those that load
                self.scheduler.set_pause_state(PauseState.PAUSED_ALL)

    def after_set_pause_state(self, state: Any) -> None:
        if state == PauseState.UNPAUSED:
            self._waits_until = None

    def _end_offers(self) -> None:
        """Those of finished requests. A reader that has fallen silent is not waited for."""
        self._identity.on_change(lambda request: request.is_finished())
        if self._offers:
            self._offers.abort_all()

    # 2. The reset. A pause that clears the cache has one too, as has `release_kv_cache_memory`.

    @contextlib.contextmanager
    def around_reset_caches(self, engine: Any, *_: object) -> Iterator[None]:
        self._follow(engine.model_executor)
        self._end_offers()
        dropped: set[str] = set()
        if self._loads:
            self._in_workers(worker.Worker.stop_pulls)
            dropped = self._loads.drop_all()
        for request in self.scheduler.requests.values():
            if self._is_done_with_its_blocks(request, dropped):
                free_blocks_now(self.scheduler, request)
        yield

    def _is_done_with_its_blocks(self, request: Any, dropped: set[str]) -> bool:
        """Whether only a transfer that has ended keeps its blocks. vLLM sees to those that run."""
        if request.is_finished():
            # Only an engine in its caller's process resets without waiting for these. Another
            # connector may still be saving their blocks.
            return "MultiConnector" not in kinds_of(type(self.scheduler.connector))
        name = request.request_id
        return name in dropped or name in self.scheduler.finished_recving_kv_req_ids

    # 3. The workers' memory

    def _follow(self, executor: Any) -> None:
        """A connector is given no executor, so this waits for a call of the engine's to show it."""
        if executor is self._executor:
            return
        self._executor = executor
        collective_rpc = executor.collective_rpc

        def follow_rpc(
            method: object, timeout: Any = None, args: Any = (), kwargs: Any = None, **more: Any
        ) -> Any:
            if method not in notices.SLEEP_RPCS:
                return collective_rpc(method, timeout, args, kwargs, **more)
            tags = _tags_of(method, args, kwargs)
            wakes = method == notices.WAKE_UP
            if not wakes:
                self._let_go(tags)
            results = collective_rpc(method, timeout, args, kwargs, **more)
            self.unmapped = self.unmapped - tags if wakes else self.unmapped | tags
            return results

        executor.collective_rpc = follow_rpc

    def _let_go(self, tags: set[str]) -> None:
        """If this raises, a write may yet land, and so the memory stays."""
        self._identity.reset()
        if _WEIGHTS in tags:
            self._identity.before_weights_sleep(self._executor)
        self._agents_sleep = True
        self._agent.sleep()  # first, or it would report its ranks as lost
        self._in_workers(worker.Worker.sleep)
        log.info("pdkv is asleep, and has let go of the cache")

    # Waking

    @contextlib.contextmanager
    def around_wake_up(self, engine: Any, *_: object) -> Iterator[None]:
        yield
        self._wake_what_is_mapped()

    @contextlib.contextmanager
    def around_collective_rpc(self, engine: Any, method: object, *_: object) -> Iterator[None]:
        self._follow(engine.model_executor)
        yield
        if method == notices.WAKE_UP:
            self._wake_what_is_mapped()

    def _wake_what_is_mapped(self) -> None:
        """This follows vLLM's own waking, so that if it fails, the operator can just try again."""
        if _WEIGHTS not in self.unmapped:
            self._identity.after_weights_wake()
        if self._agents_sleep and not self.unmapped:
            self._identity.after_all_wakes()
            self._in_workers(worker.Worker.wake)
            self._agent.wake()
            self._agents_sleep = False
            log.info("pdkv is awake")

    def _in_workers(self, work: Callable[[worker.Worker], None]) -> None:
        self._executor.collective_rpc(worker.run_in_ranks, args=(self._ranks, work))


def _tags_of(method: object, args: Any, kwargs: Any) -> set[str]:
    """The memory that one of the sleep RPCs is about."""
    tags = None
    if method != notices.SLEEP:
        tags = args[0] if args else (kwargs or {}).get("tags")
    if isinstance(tags, str):  # as from the API server's /collective_rpc, which passes only text
        return {tag for tag in (_WEIGHTS, _CACHE) if tag in tags}
    return {_WEIGHTS, _CACHE} if tags is None else set(tags)
