"""A decode server. Each rank pulls its own heads, from the offer that has the request's name.

SGLang makes a *manager* once on each rank, and a *receiver* for each request. It polls the
receiver, tells it in `send_metadata` which blocks it has allocated, and polls on until the KV is
there. The methods and attributes whose names are not pdkv's are those that SGLang requires.
"""

import contextlib
import itertools
import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future
from types import SimpleNamespace
from typing import Any

import pdkv
from pdkv.integrations.sglang.agents import Agents
from pdkv.integrations.sglang.first_token import Handover
from pdkv.integrations.sglang.rank import SchedulerRank
from pdkv.integrations.sglang.retraction import Recomputer
from pdkv.integrations.sglang.transfer import UPDATED, Poll, Prompt, Side, Transfer

log = logging.getLogger("pdkv")

_FIRST_RANKS_LEAD = 1.0  # seconds that it has to hear of a cancel by itself


class _AnyPrefillServer:
    """Stands in for SGLang's table of what it knows of each prefill server.

    SGLang looks up how many data-parallel engines the server has, to work out which has a request.
    It is told of one, since the server itself passes a pull on to the right engine.
    """

    def get(self, address: str) -> Any:
        return SimpleNamespace(dp_size=1)


class DecodeSide(Side):
    """SGLang's manager on one rank. `timeout` is for a request's prefill and transfer together."""

    prefill_info_table = _AnyPrefillServer()

    def __init__(
        self, rank: SchedulerRank, agents: Agents, timeout: float, recomputer: Recomputer
    ) -> None:
        self.kv_args = rank.pools.args
        self.rank = rank
        self.timeout = timeout
        self.recomputer = recomputer
        self.agents = agents
        self.agent: pdkv.DecodeAgent | pdkv.Agent = agents.device
        # Only the first rank has a holder. It discards offers, and answers for the whole engine.
        self.holder: pdkv.DecodeAgent | pdkv.TicketHolder | pdkv.Agent | None = agents.engine
        if self.holder:
            log.info("pdkv answers for this decode engine at %s", self.holder.address)

    def take_over(self) -> None:
        if self.holder:
            self.holder.show_role("decode")
            self.rank.metrics.skip_refusals(self.agent.stats())

    def submit_prefill_recompute(self, receiver: "Receiver", payload: dict[str, Any]) -> None:
        if self.rank.place.is_first:
            receiver.recompute(payload)

    def deregister_buffer_to_engine(self) -> None:
        self.agents.sleep()

    def register_buffer_to_engine(self) -> None:
        self.agents.wake()

    def teardown(self) -> None:
        """Let go of the prefill servers, whose troubles would otherwise show in our health."""
        # An error on this rank alone would leave it in another role than the rest. An agent that
        # is dead says so to the next request.
        with contextlib.suppress(pdkv.AgentDeadError):
            peers = self.agent.stats()["peers"]
            failing = [address for address, peer in peers.items() if peer["failure"]]
            self.agent.unlink([*self.agent.links, *failing])

    def close(self) -> None:
        self.recomputer.close()
        self.agents.close()


class Receiver(Transfer):
    """One request's pull on one rank.

    SGLang cannot compute a prompt's tail on a decode server, so a pull that stops short fails the
    request.
    """

    require_staging = False
    abort_notified = False
    supports_host_destination = False

    def __init__(self, mgr: DecodeSide, bootstrap_addr: str, bootstrap_room: int | None) -> None:
        super().__init__(bootstrap_room)
        self.kv_mgr = mgr
        self._address = bootstrap_addr
        self._pull: pdkv.Pull | None = None  # until its result is taken
        self._first_token_row = 0
        self._skipped_tokens = 0
        self._post: Future[str | None] | None = None  # that asks for a retracted request again
        self._cancelled = False
        self._failed_elsewhere = False  # on another rank, or in the post
        self._silent_until = 0.0  # on the monotonic clock; see `_finish`
        self._uncounted: pdkv.PullResult | None = None  # until the other ranks' are known too
        self._must_discard = True  # no pull has read from the offer, so it still waits for us

    def open(self, prompt: Prompt) -> None:
        self._prompt = prompt
        self._tokens = self.kv_mgr.rank.comparable_tokens(prompt.tokens)
        self._offer = pdkv.OfferName(self._address, self.name, len(prompt.tokens))
        if self.kv_mgr.rank.place.is_first:
            log.info("request %r is in %s", prompt.request_id, self.name)

    def init(self, prefill_dp_rank: int) -> None:
        self._state = Poll.WAITING_FOR_INPUT

    def send_metadata(
        self,
        kv_indices: Any,
        aux_index: int,
        state_indices: Sequence[Any] | None = None,
        decode_prefix_len: int | None = None,
        destination: str = "device",
    ) -> None:
        """Start the pull. `kv_indices` are the blocks for the tokens after the local prefix hit."""
        if destination != "device":
            self.fail("pdkv cannot pull into host memory")
        self._fail_if_updated()
        if self._failure:
            return
        rank = self.kv_mgr.rank
        self._first_token_row = aux_index
        self._skipped_tokens = decode_prefix_len or 0
        skipped_blocks = self._skipped_tokens // rank.pools.block_size
        blocks = _with_placeholders(kv_indices.tolist(), skipped_blocks)
        try:
            self._pull = self.kv_mgr.agent.pull(
                self._offer,
                into=rank.pools.tables(blocks, state_indices, self._prompt),
                request_id=self.name,
                skip_tokens=self._skipped_tokens,
                tokens=self._tokens,
                identity=rank.identity_of(self._prompt),
                timeout=self.kv_mgr.timeout,
                priority=self._prompt.priority,
                trace=self._prompt.trace or False,
            )
        except pdkv.AgentDeadError:
            raise  # no request can succeed any more, so the server stops
        except pdkv.PdkvError as error:
            self.fail(str(error))
        else:
            self._state = Poll.TRANSFERRING

    def recompute(self, payload: dict[str, Any]) -> None:
        """Post a retracted request to its prefill server. Its pull has started already."""
        if self._failure:
            return
        origin = self._prompt.origin
        if origin.api is None:
            self.fail("the retracted request has no prefill server that could compute it again")
            return
        # The first transfer has shown that we may dial this host, and that it had our secret.
        host = self._address.rpartition(":")[0].strip()
        body = payload | self._prompt.recompute_with | {"routed_dp_rank": origin.engine}
        if self._prompt.trace:
            body["external_trace_header"] = self._prompt.trace
        self._post = self.kv_mgr.recomputer.post(host, origin.api, body, self.kv_mgr.timeout)

    def poll(self) -> Poll:
        self._fail_if_updated()
        if self._pull and self._pull.done():
            self._finish(self._pull)
        if self._pull and self._post and self._post.done() and (error := self._post.result()):
            self._failed_elsewhere |= not self._failure
            self.fail(error)
        # SGLang frees a failed request's blocks, so it hears of a failure only after the pull's
        # end.
        if self._failure and not self._pull and time.monotonic() >= self._silent_until:
            return Poll.FAILED
        return self._state

    def is_abort_release_safe(self) -> bool:
        return self._pull is None

    def failure_exception(self) -> None:
        self._failed_elsewhere |= not self._failure
        super().failure_exception()

    def clear(self) -> None:
        super().clear()
        if self._pull:
            self._finish(self._pull)
        self._count()

    def _fail_if_updated(self) -> None:
        """After an update, the pull names the old weights, and the prefix hit may be their KV."""
        if not self._failure and self._prompt.epoch != self.kv_mgr.rank.weights.epoch:
            self.fail(UPDATED)

    def _stop(self) -> None:
        if self._post:
            self._post.cancel()  # if it has been sent, the end of the offer ends it
            self._post = None
        if self._pull:
            self._cancelled = True
            self._pull.cancel()
        elif self._must_discard and self.kv_mgr.holder:
            self._must_discard = False
            self.kv_mgr.holder.discard(self._offer, tokens=self._tokens)

    def _finish(self, pull: pdkv.Pull) -> None:
        """Wait for the pull's result, and act on it."""
        # AgentDeadError is left to stop the server. It means that a write may still land, and
        # SGLang cannot end the request without reusing its blocks.
        result = pull.result()
        self._pull = None
        self._must_discard = not (result.ok or result.nbytes)
        self._uncounted = result
        if self._cancelled:
            self._stop()
        elif not result.ok:
            if result.cancelled and not self.kv_mgr.rank.place.is_first:
                # The first rank counts the pull, and would take our word for a failure.
                self._silent_until = time.monotonic() + _FIRST_RANKS_LEAD
            self.fail(f"{result.status.name}: {result.message}")
        else:
            try:
                handover = Handover.decode(result.attachment)
                self.kv_mgr.rank.first_token.write(self._first_token_row, handover.rows)
            except ValueError as error:
                self.fail(str(error))
            else:
                self._prompt.origin.api = handover.api
                self._prompt.origin.engine = handover.engine
                self._state = Poll.SUCCESS

    def _count(self) -> None:
        """SGLang adds up the ranks' counts, so all but the bytes are counted on one rank only."""
        result, self._uncounted = self._uncounted, None
        if not result:
            return
        rank = self.kv_mgr.rank
        rank.metrics.add("pulled_bytes", result.nbytes)
        if rank.place.is_first:
            # SGLang does not say why another rank has failed.
            status = pdkv.Status.FAILED if self._failed_elsewhere else result.status
            rank.metrics.add_pull(result, status, self._skipped_tokens)
            if not result.ok:
                rank.metrics.add_refusals(self.kv_mgr.agent.stats())


def _with_placeholders(blocks: list[int], count: int) -> list[int]:
    """A table that has `count` other blocks before these.

    A pull's table starts at the prompt's first block, but SGLang does not name the blocks of its
    prefix hit. The pull does not touch those, so any that are not in the table already will do.
    """
    taken = set(blocks)
    others = (block for block in itertools.count() if block not in taken)
    return [*itertools.islice(others, count), *blocks]
