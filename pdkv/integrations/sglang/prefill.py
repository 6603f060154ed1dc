"""A prefill server. Each engine's first rank makes an offer for each request, which then grows.

SGLang makes a *manager* once on each rank, and a *sender* for each request. It polls the sender
until the decode server is ready, gives it each computed chunk's blocks in `send`, and polls on
until the KV has gone. The methods and attributes whose names are not pdkv's are those that SGLang
requires.

One offer serves all the ranks of an engine; stages.py says how. The first engine listens on the
bootstrap port, and the others list their offers there. So a decode server need not know which
engine got a request, however that was chosen.
"""

import itertools
import logging
import time
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import pdkv
from pdkv.integrations.sglang.agents import Agents
from pdkv.integrations.sglang.first_token import Handover
from pdkv.integrations.sglang.rank import SchedulerRank
from pdkv.integrations.sglang.retraction import Api
from pdkv.integrations.sglang.stages import Growth, Progress, PromptAgent, pass_reports_on
from pdkv.integrations.sglang.transfer import ABORTED, UPDATED, Poll, Prompt, Side, Transfer

log = logging.getLogger("pdkv")

# What a request's error says, by the reason for which its offer ended.
_ENDINGS = {
    "discarded": "the decode server gave the request up",
    "expired": "the decode server stopped reading",
    "revoked": "the prompt agent took the offer back",
}


class PrefillSide(Side):
    """SGLang's manager on one rank. `timeout` is how long a request waits for its decode server."""

    deferred_bootstrap = None

    def __init__(self, rank: SchedulerRank, agents: Agents, timeout: float, api: Api) -> None:
        place = rank.place
        self.kv_args = rank.pools.args
        self.rank = rank
        self.timeout = timeout
        self.api = api
        self.is_dummy_cp_rank = place.context_rank > 0  # so SGLang counts a replica's bytes once
        self.block_bytes = sum(self.kv_args.kv_item_lens)
        self.senders: dict[str, Sender] = {}  # those whose offer has not come back, by its name
        self.growths: dict[str, Growth] = {}  # of the same offers
        self.serials = itertools.count()
        self.agents = agents
        self.agent: PromptAgent | None = agents.engine  # makes the offers, on the first rank
        # This reports to that agent, unless that has the engine's only device.
        self.device: pdkv.PromptRank | pdkv.Agent | None = None if place.is_alone else agents.device
        if self.agent and self.device:
            pass_reports_on(self.agent, self.growths)
        if self.agent:
            log.info("pdkv offers the KV of engine %d at %s", place.engine, self.agent.address)

    def take_over(self) -> None:
        if self.agent:
            self.agent.show_role("prompt")
            self.rank.metrics.skip_refusals(self.agent.stats())

    def collect(self) -> None:
        """Tell each sender whose offer has ended."""
        if not self.agent:
            return
        for released in self.agent.released():
            self.rank.metrics.add("offers_released", label=released.reason)
            self.growths.pop(released.request_id).stop()
            self.senders.pop(released.request_id).on_release(released.reason)

    def deregister_buffer_to_engine(self) -> None:
        self.agents.sleep()

    def register_buffer_to_engine(self) -> None:
        self.agents.wake()

    def close(self) -> None:
        self.agents.close()


class Sender(Transfer):
    """One request's offer on one rank.

    SGLang takes the least advanced of the answers to `poll` in an engine's first stage, and the
    other stages follow that. Only the first rank has the offer, so the others say that they are
    ready to go on, and the first decides. It is also the first to free a request's blocks, since
    each stage takes a step only when the one before it has finished that step.
    """

    # SGLang sets this if the blocks of the next `send` are still being written.
    _next_send_wait_event: Any = None

    def __init__(
        self,
        mgr: PrefillSide,
        bootstrap_addr: str,
        bootstrap_room: int,
        req_has_disagg_prefill_dp_rank: bool = False,
    ) -> None:
        super().__init__(bootstrap_room)
        self.kv_mgr = mgr
        self._place = mgr.rank.place
        self._serial = next(mgr.serials)
        self._deadline = time.monotonic() + mgr.timeout
        self._blocks: list[int] = []  # those that SGLang has sent so far
        self._num_blocks = 0
        self._first_token_row = 0
        # The rest is for the first rank.
        self._must_offer = False
        self._growth: Growth | None = None

    def open(self, prompt: Prompt) -> None:
        self._prompt = prompt
        self._identity = self.kv_mgr.rank.identity_of(prompt)
        if self.kv_mgr.agent:
            self._must_offer = True
            start = self._progress()
            self._growth = Growth(self.kv_mgr.agent, self._place, start, len(prompt.tokens))
            self._offer(self.kv_mgr.agent)
        else:
            self._state = Poll.WAITING_FOR_INPUT

    def _offer(self, agent: PromptAgent) -> None:
        side = self.kv_mgr
        prompt = self._prompt
        side.collect()
        if self.name in side.senders:
            self.fail("another request has this bootstrap_room")
            return
        try:
            agent.offer(
                self.name,
                [],
                len(prompt.tokens),
                written=0,
                name=self.name,
                tokens=side.rank.comparable_tokens(prompt.tokens),
                identity=self._identity,
                trace=prompt.trace or False,
            )
        except pdkv.PdkvError as error:
            # A pipeline's later stages wake after its first, so `poll` tries again.
            waking = isinstance(error, pdkv.AgentUnhealthyError) and error.reason == "rank_missing"
            if not waking or time.monotonic() > self._deadline:
                self.fail(str(error))
        else:
            assert self._growth
            self._must_offer = False
            side.growths[self.name] = self._growth
            side.senders[self.name] = self
            self._growth.begin()
            side.rank.metrics.add("offers")
            log.info("request %r is in %s", prompt.request_id, self.name)

    def mark_prefill_complete(self) -> None:
        """Only an allocation policy that is refused needs this. The last `send` says as much."""

    def pop_decode_prefix_len(self) -> int:
        """All blocks are offered, and the decode server reads only those that it lacks."""
        return 0

    def init(self, num_kv_indices: int, aux_index: int) -> None:
        self._num_blocks = num_kv_indices
        self._first_token_row = aux_index

    def send(
        self,
        kv_indices: Any,
        state_indices: Sequence[Any] | None = None,
        num_kv_tokens: int | None = None,
    ) -> None:
        """Add a chunk's blocks to the offer."""
        rank = self.kv_mgr.rank
        event = self._next_send_wait_event
        self._next_send_wait_event = None
        self._fail_if_updated()
        self._blocks += kv_indices.tolist()
        is_last = len(self._blocks) >= self._num_blocks
        if is_last and self._state is not Poll.SUCCESS:
            self._state = Poll.TRANSFERRING if self._place.is_first else Poll.SUCCESS
        if is_last and self._growth:
            # A pipeline's last stage samples it, but the first stage gets the most of it.
            rows = rank.first_token.read(self._first_token_row)
            rank.first_token.clear(self._first_token_row)
            engine = self._place.engine if self._place.engines > 1 else None
            self._growth.attachment = Handover(rows, self.kv_mgr.api, engine).encode()
        if self._failure or not self._place.speaks_for_team:
            return
        tables = []
        if self._place.speaks_for_stage:
            indices = state_indices if is_last else None
            tables = rank.pools.tables(list(self._blocks), indices, self._prompt)
        written = min(len(self._blocks) * rank.pools.block_size, len(self._prompt.tokens))
        progress = self._progress(written=written, tables=tables)
        if self._growth and (event is None or self._place.is_alone):
            self._growth.note_own(progress, event)
        else:  # only an agent with a device can wait for an event
            self._report(progress, event)

    def _progress(self, **fields: Any) -> Progress:
        weights = self._identity["weights"]
        return Progress(self.name, self._serial, self._place.team, weights, **fields)

    def _report(self, progress: Progress, event: Any = None) -> None:
        assert self.kv_mgr.device
        try:
            self.kv_mgr.device.report(progress.encode(), ready=True if event is None else event)
        except pdkv.PdkvError as error:
            # The offer then stops growing, and ends when its reader gives up.
            log.error("%s: cannot report to the engine's first rank: %s", self.name, error)

    def _fail_if_updated(self) -> None:
        """The offer names the old weights, so nothing that is computed from now on may join it."""
        computing = self._state in (Poll.BOOTSTRAPPING, Poll.WAITING_FOR_INPUT)
        if computing and self._prompt.epoch != self.kv_mgr.rank.weights.epoch:
            self.fail(UPDATED)

    def poll(self) -> Poll:
        if agent := self.kv_mgr.agent:
            self._advance(agent)
        return Poll.FAILED if self._failure else self._state

    # The first stage has heard from the others already, so it needs no other kind of poll.
    poll_pp_consensus = poll
    poll_pp_release = poll

    def _advance(self, agent: PromptAgent) -> None:
        self.kv_mgr.collect()
        self._fail_if_updated()
        if self._must_offer:
            self._offer(agent)
        if self._growth and self._growth.failure:
            self.fail(self._growth.failure)
        if self._state is Poll.BOOTSTRAPPING and self._on_offer:
            # The decode server claims the offer once it has blocks for it. Only then is the prompt
            # computed, so a full decode server does not fill this one too.
            if agent.claimed(self.name):
                self._state = Poll.WAITING_FOR_INPUT
            elif time.monotonic() > self._deadline:
                self.fail(f"no decode server asked for it in {self.kv_mgr.timeout} s")

    def fail(self, reason: str) -> None:
        """SGLang does not poll a later stage, so its failures go to the first rank."""
        if self._place.stage and self._place.speaks_for_stage and not self._failure:
            self._report(self._progress(failure=reason))
        super().fail(reason)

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
        """By the client, or by the decode server, which then gives the cause itself."""
        return self._failure in (ABORTED, _ENDINGS["discarded"])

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
        self._must_offer = False
        if self._growth:
            self._growth.stop()
        if self._on_offer and self.kv_mgr.agent:
            if self._failure == ABORTED:
                self.kv_mgr.agent.cancel(self.name)
            else:
                self.kv_mgr.agent.abort(self.name)
            self.kv_mgr.collect()
