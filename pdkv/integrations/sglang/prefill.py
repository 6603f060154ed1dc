"""A prefill server. Its first rank makes one offer for each request, which grows with each chunk.

SGLang makes a *manager* once on each rank, and a *sender* for each request. It polls the sender
until the decode server is ready, gives it each computed chunk's blocks in `send`, and polls on
until the KV has gone. The methods and attributes whose names are not pdkv's are those that SGLang
requires.

Every rank's scheduler hands out the same block numbers, so one offer serves all the ranks. A chunk
that has ended on the first rank is written on the others too, since the ranks add up their results
after each layer.
"""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import pdkv
from pdkv.integrations.sglang.rank import SchedulerRank
from pdkv.integrations.sglang.transfer import ABORTED, UPDATED, Poll, Prompt, Transfer

log = logging.getLogger("pdkv")

# What a request's error says, by the reason for which its offer ended.
_ENDINGS = {
    "discarded": "the decode server gave the request up",
    "expired": "the decode server stopped reading",
    "revoked": "the prompt agent took the offer back",
}


class PrefillSide:
    """SGLang's manager on one rank. `timeout` is how long a request waits for its decode server."""

    deferred_bootstrap = None

    def __init__(self, rank: SchedulerRank, bootstrap_port: int, timeout: float) -> None:
        settings = rank.settings
        cache = rank.pools.cache()
        if settings.listen.port not in (0, bootstrap_port):
            raise pdkv.InvalidArgumentError(
                f"PDKV_LISTEN has port {settings.listen.port}, but a prefill server listens on "
                f"--disaggregation-bootstrap-port, which is {bootstrap_port}; make them equal"
            )
        self.kv_args = rank.pools.args
        self.rank = rank
        self.timeout = timeout
        self.block_bytes = sum(self.kv_args.kv_item_lens)
        self.senders: dict[str, Sender] = {}  # those whose offer has not come back, by its name
        self.agent: pdkv.PromptAgent | None = None  # makes the offers; only the first rank has one
        of_engine = settings.for_rank() | {"listen": f"{settings.listen.host}:{bootstrap_port}"}
        # All the agents of this process, starting with the one that has the device.
        self._agents: list[pdkv.PromptAgent | pdkv.PromptRank] = []
        if rank.pools.ranks == 1:
            self.agent = pdkv.PromptAgent(cache, **of_engine)
        else:
            self._agents.append(pdkv.PromptRank(cache, **settings.for_rank()))
            addresses = rank.gather(self._agents[0].address)
            if rank.is_first:
                self.agent = pdkv.PromptAgent.for_ranks(addresses, **of_engine)
        if self.agent:
            self._agents.append(self.agent)
            rank.weights.show_in(self.agent.show_weights)
            log.info("pdkv offers this server's KV at %s", self.agent.address)

    def collect(self) -> None:
        """Tell each sender whose offer has ended."""
        if not self.agent:
            return
        for released in self.agent.released():
            self.rank.metrics.add("offers_released", label=released.reason)
            self.senders.pop(released.request_id).on_release(released.reason)

    def deregister_buffer_to_engine(self) -> None:
        for agent in reversed(self._agents):
            agent.sleep()

    def register_buffer_to_engine(self) -> None:
        self._agents[0].wake()
        self.rank.gather(None)  # every device is awake before the agent that offers for them all
        for agent in self._agents[1:]:
            agent.wake()

    def close(self) -> None:
        for agent in reversed(self._agents):
            agent.close()


@dataclass(frozen=True)
class _Extension:
    """All of a prompt that SGLang has sent so far. It joins the offer once `event` has passed."""

    event: Any  # of the device; None if the blocks are written already
    tables: list[list[Any]]
    written: int
    attachment: bytes


class Sender(Transfer):
    """One request's offer on one rank.

    SGLang takes the least advanced of the ranks' answers to `poll`. Only the first rank has the
    offer, so the others always say that they are ready to go on, and the first decides.
    """

    # SGLang sets this if the blocks of the next `send` are still being written.
    _next_send_wait_event: Any = None

    def __init__(self, mgr: PrefillSide, bootstrap_room: int, **_: Any) -> None:
        super().__init__(bootstrap_room)
        self.kv_mgr = mgr
        self._deadline = time.monotonic() + mgr.timeout
        self._blocks: list[int] = []  # those that SGLang has sent so far
        self._num_tokens = 0
        self._num_blocks = 0
        self._first_token_row = 0
        self._extension: _Extension | None = None

    def open(self, prompt: Prompt) -> None:
        side = self.kv_mgr
        rank = side.rank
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
                tokens=rank.comparable_tokens(prompt.tokens),
                identity=rank.identity_of(prompt),
            )
        except pdkv.PdkvError as error:
            self.fail(str(error))
        else:
            side.senders[self.name] = self
            rank.metrics.add("offers")
            log.info("request %r is in %s", prompt.request_id, self.name)

    def pop_decode_prefix_len(self) -> int:
        """All blocks are offered, and the decode server reads only those that it lacks."""
        return 0

    def init(self, num_kv_indices: int, aux_index: int) -> None:
        self._num_blocks = num_kv_indices
        self._first_token_row = aux_index

    def send(self, kv_indices: Any, state_indices: Sequence[Any] | None = None, **_: Any) -> None:
        """Add a chunk's blocks to the offer."""
        rank = self.kv_mgr.rank
        event = self._next_send_wait_event
        self._next_send_wait_event = None
        self._fail_if_updated()
        self._blocks += kv_indices.tolist()
        is_last = len(self._blocks) >= self._num_blocks
        if is_last and self._state is not Poll.SUCCESS:
            self._state = Poll.TRANSFERRING if rank.is_first else Poll.SUCCESS
        if self._on_offer:
            self._extension = _Extension(
                event=event,
                tables=rank.pools.tables(list(self._blocks), state_indices if is_last else None),
                written=min(len(self._blocks) * rank.pools.block_size, self._num_tokens),
                attachment=rank.first_token.read(self._first_token_row) if is_last else b"",
            )
            self._extend_if_written()
        if is_last and rank.is_first:
            rank.first_token.clear(self._first_token_row)

    def _fail_if_updated(self) -> None:
        """The offer names the old weights, so nothing that is computed from now on may join it."""
        computing = self._state in (Poll.BOOTSTRAPPING, Poll.WAITING_FOR_INPUT)
        if computing and self._on_offer and self._epoch != self.kv_mgr.rank.weights.epoch:
            self.fail(UPDATED)

    def _extend_if_written(self) -> None:
        """Blocks that are still being written are left for the next `send` or `poll`."""
        extension = self._extension
        if not (extension and self.kv_mgr.agent and self._on_offer):
            return
        if extension.event is not None and not extension.event.query():
            return
        self._extension = None
        try:
            self.kv_mgr.agent.extend(
                self.name,
                extension.tables,
                written=extension.written,
                ready=True,
                attachment=extension.attachment,
            )
        except pdkv.PdkvError as error:
            self.fail(str(error))

    def poll(self) -> Poll:
        agent = self.kv_mgr.agent
        if not agent:
            return self._state
        self.kv_mgr.collect()
        self._fail_if_updated()
        self._extend_if_written()
        if self._state is Poll.BOOTSTRAPPING and self._on_offer:
            # The decode server claims the offer once it has blocks for it. Only then is the prompt
            # computed, so a full decode server does not fill this one too.
            if agent.claimed(self.name):
                self._state = Poll.WAITING_FOR_INPUT
            elif time.monotonic() > self._deadline:
                self.fail(f"no decode server asked for it in {self.kv_mgr.timeout} s")
        return Poll.FAILED if self._failure else self._state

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
        """SGLang's `KVTransferMetric`. It counts this rank's offered bytes, whether read or not."""
        nbytes = len(self._blocks) * self.kv_mgr.block_bytes
        return SimpleNamespace(
            transfer_latency_s=None, alloc_latency_s=None, transfer_total_bytes=nbytes
        )

    @property
    def _on_offer(self) -> bool:
        return self.kv_mgr.senders.get(self.name) is self

    def _stop(self) -> None:
        if self._on_offer and self.kv_mgr.agent:
            self.kv_mgr.agent.abort(self.name)
            self.kv_mgr.collect()
