"""A prefill server. Its first rank makes one offer for each request, which grows with each chunk.

Every rank's scheduler hands out the same page numbers, so that offer is for all of them. A chunk
that has ended on the first rank is written on the others too, since the ranks add up their results
after each layer.
"""

import logging
import time
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import pdkv
from pdkv.integrations.sglang.rank import Rank
from pdkv.integrations.sglang.transfer import ABORTED, UPDATED, Poll, Prompt, Transfer

log = logging.getLogger("pdkv")

_ENDINGS = {
    "discarded": "the decode server gave the request up",
    "expired": "the decode server stopped reading",
    "revoked": "the prompt agent took the offer back",
}


class PrefillSide:
    """SGLang's manager on one rank. `timeout` is how long a request waits for its decode server."""

    deferred_bootstrap = None

    def __init__(self, rank: Rank, bootstrap_port: int, timeout: float) -> None:
        settings, cache = rank.settings, rank.pools.cache()
        if settings.listen.port not in (0, bootstrap_port):
            raise pdkv.InvalidArgumentError(
                f"PDKV_LISTEN has port {settings.listen.port}, but a prefill server listens on "
                f"--disaggregation-bootstrap-port, which is {bootstrap_port}; make them equal"
            )
        self.kv_args, self.rank, self.timeout = rank.pools.args, rank, timeout
        self.page_bytes = sum(self.kv_args.kv_item_lens)
        self.senders: dict[str, Sender] = {}  # those whose offer has not come back, by its name
        self.agent: pdkv.PromptAgent | None = None
        front = settings.for_rank() | {"listen": f"{settings.listen.host}:{bootstrap_port}"}
        self._agents: list[pdkv.PromptAgent | pdkv.PromptRank] = []
        if rank.pools.ranks == 1:
            self.agent = pdkv.PromptAgent(cache, **front)
        else:
            self._agents.append(pdkv.PromptRank(cache, **settings.for_rank()))
            addresses = rank.gather(self._agents[0].address)
            if rank.leads:
                self.agent = pdkv.PromptAgent.for_ranks(addresses, **front)
        if self.agent:
            self._agents.append(self.agent)
            rank.weights.show_in(self.agent.show_weights)
            log.info("pdkv offers this server's KV at %s", self.agent.address)

    def collect(self) -> None:
        """Tell each sender whose offer has ended."""
        for released in self.agent.released() if self.agent else ():
            self.rank.metrics.add("offers_released", label=released.reason)
            self.senders.pop(released.request_id).on_release(released.reason)

    def deregister_buffer_to_engine(self) -> None:
        for agent in reversed(self._agents):
            agent.sleep()

    def register_buffer_to_engine(self) -> None:
        self._agents[0].wake()
        self.rank.gather(None)
        for agent in self._agents[1:]:
            agent.wake()

    def close(self) -> None:
        for agent in reversed(self._agents):
            agent.close()


class Sender(Transfer):
    """On any rank but the first it is always ready to go on, so that the first decides."""

    # Set by SGLang when the pages of the next `send` are still being written.
    _next_send_wait_event: Any = None

    def __init__(self, mgr: PrefillSide, bootstrap_room: int, **_: Any) -> None:
        super().__init__(bootstrap_room)
        self.kv_mgr = mgr
        self._deadline = time.monotonic() + mgr.timeout
        self._pages: list[int] = []
        self._num_tokens = self._num_pages = self._row = 0
        self._unpublished: tuple[Any, list[list[Any]], int, bytes] | None = None

    def open(self, prompt: Prompt) -> None:
        side, rank = self.kv_mgr, self.kv_mgr.rank
        self._num_tokens = len(prompt.tokens)
        self._epoch = prompt.epoch
        if not side.agent:
            self._state = Poll.WAITING_FOR_INPUT
            return
        side.collect()
        if self.name in side.senders:
            self.fail("another request has this bootstrap_room")
            return
        try:
            side.agent.offer(
                self.name,
                [],
                self._num_tokens,
                written=0,
                name=self.name,
                tokens=rank.tokens(prompt.tokens),
                identity=rank.identity_of(prompt),
            )
        except pdkv.PdkvError as error:
            self.fail(str(error))
        else:
            side.senders[self.name] = self
            rank.metrics.add("offers")
            log.info("request %r is in %s", prompt.request_id, self.name)

    def pop_decode_prefix_len(self) -> int:
        """All pages are offered, and the decode server reads only those that it lacks."""
        return 0

    def init(self, num_kv_indices: int, aux_index: int) -> None:
        self._num_pages, self._row = num_kv_indices, aux_index

    def send(self, kv_indices: Any, state_indices: Sequence[Any] | None = None, **_: Any) -> None:
        rank, event = self.kv_mgr.rank, self._next_send_wait_event
        self._next_send_wait_event = None
        self._fail_if_updated()
        self._pages += kv_indices.tolist()
        last = len(self._pages) >= self._num_pages
        if last and self._state is not Poll.SUCCESS:
            self._state = Poll.TRANSFERRING if rank.leads else Poll.SUCCESS
        if self._on_offer:
            tables = rank.pools.tables(self._pages[:], state_indices if last else None)
            written = min(len(self._pages) * rank.pools.args.page_size, self._num_tokens)
            attachment = rank.first_token.read(self._row) if last else b""
            self._unpublished = event, tables, written, attachment
            self._publish()
        if last and rank.leads:
            rank.first_token.clear(self._row)

    def _fail_if_updated(self) -> None:
        """The offer names the old weights, so nothing that is computed from now on may join it."""
        computing = self._state in (Poll.BOOTSTRAPPING, Poll.WAITING_FOR_INPUT)
        if computing and self._on_offer and self._epoch != self.kv_mgr.rank.weights.epoch:
            self.fail(UPDATED)

    def _publish(self) -> None:
        """Pages that are still being written go with the next send, or at a later poll."""
        if not (self._unpublished and self.kv_mgr.agent and self._on_offer):
            return
        event, tables, written, attachment = self._unpublished
        if event is None or event.query():
            self._unpublished = None
            try:
                self.kv_mgr.agent.extend(
                    self.name, tables, written=written, ready=True, attachment=attachment
                )
            except pdkv.PdkvError as error:
                self.fail(str(error))

    def poll(self) -> Poll:
        self.kv_mgr.collect()
        self._fail_if_updated()
        self._publish()
        if self._state is Poll.BOOTSTRAPPING and self._on_offer and self.kv_mgr.agent:
            # The decode server claims the offer once it has pages for it. Only then is the prompt
            # computed, so a full decode server does not fill this one too.
            if self.kv_mgr.agent.claimed(self.name):
                self._state = Poll.WAITING_FOR_INPUT
            elif time.monotonic() > self._deadline:
                self.fail(f"no decode server asked for it in {self.kv_mgr.timeout} s")
        return Poll.FAILED if self._failure and self.kv_mgr.agent else self._state

    def on_release(self, reason: str) -> None:
        if reason == "pulled" and self._state is Poll.TRANSFERRING:
            self._state = Poll.SUCCESS
        else:
            self.fail(_ENDINGS.get(reason, _ENDINGS["discarded"]))

    def failure_exception(self) -> None:
        if agent := self.kv_mgr.agent:
            self.kv_mgr.rank.metrics.add_refusals(agent.stats())
        super().failure_exception()

    def failed_by_requested_abort(self) -> bool:
        return self._failure == ABORTED

    def get_transfer_metric(self) -> Any:
        """SGLang's `KVTransferMetric`. The bytes are this rank's, with any that were not wanted."""
        nbytes = len(self._pages) * self.kv_mgr.page_bytes
        return SimpleNamespace(
            transfer_latency_s=None, alloc_latency_s=None, transfer_total_bytes=nbytes
        )

    @property
    def _on_offer(self) -> bool:
        return self.kv_mgr.senders.get(self.name) is self

    def _stop(self) -> None:
        if self._on_offer and (agent := self.kv_mgr.agent):
            agent.revoke(self.name)  # for good: its reader must not wait for another offer
            agent.revoke(self.name, now=True)
            self.kv_mgr.collect()
