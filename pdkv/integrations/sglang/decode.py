"""A decode server. Each rank pulls its own heads, from the offer that has the request's name."""

import itertools
import logging
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import pdkv
from pdkv.integrations.sglang.rank import Rank
from pdkv.integrations.sglang.transfer import UPDATED, Poll, Prompt, Transfer

log = logging.getLogger("pdkv")


class _AnyPrefillServer:
    """SGLang asks how many engines a prefill server has. All else is learnt at the first link."""

    def get(self, address: str) -> Any:
        return SimpleNamespace(dp_size=1)


class DecodeSide:
    """SGLang's manager on one rank. `timeout` is for a request's prefill and transfer together."""

    prefill_info_table = _AnyPrefillServer()
    supports_host_destination = False
    enable_deferred_decode_kv_release = False  # a receiver that has failed writes no more

    def __init__(self, rank: Rank, timeout: float) -> None:
        self.kv_args, self.rank, self.timeout = rank.pools.args, rank, timeout
        cache, settings = rank.pools.cache(), rank.settings
        self.holder: pdkv.DecodeAgent | pdkv.TicketHolder | None = None
        if rank.pools.ranks == 1:
            self.holder = self.agent = pdkv.DecodeAgent(cache, **settings.for_engine(rank.engine))
        else:
            self.agent = pdkv.DecodeAgent(cache, **settings.for_rank())
            addresses = rank.gather(self.agent.address)
            if rank.leads:
                front = settings.for_engine(rank.engine)
                self.holder = pdkv.TicketHolder.for_ranks(addresses, **front)
        if self.holder:
            rank.weights.show_in(self.holder.show_weights)
            log.info("pdkv answers for this decode engine at %s", self.holder.address)

    def submit_prefill_recompute(self, receiver: "Receiver", payload: object) -> None:
        receiver.fail("the pdkv transfer backend cannot have a retracted request computed again")

    def deregister_buffer_to_engine(self) -> None:
        self.agent.sleep()

    def register_buffer_to_engine(self) -> None:
        self.agent.wake()

    def close(self) -> None:
        if self.holder:
            self.holder.close()
        self.agent.close()


class Receiver(Transfer):
    """SGLang cannot compute a prompt's tail here, so a pull that stops short fails the request."""

    require_staging = abort_notified = supports_host_destination = False

    def __init__(self, mgr: DecodeSide, bootstrap_addr: str, bootstrap_room: int | None) -> None:
        super().__init__(bootstrap_room)
        self.kv_mgr, self._address = mgr, bootstrap_addr
        self._pull: pdkv.Pull | None = None  # until its result is taken
        self._row = self._skipped = 0
        self._cancelled, self._unread = False, True

    def open(self, prompt: Prompt) -> None:
        self._prompt = prompt
        self._tokens = self.kv_mgr.rank.tokens(prompt.tokens)
        self._offer = pdkv.OfferName(self._address, self.name, len(prompt.tokens))
        if self.kv_mgr.rank.leads:
            log.info("request %r is in %s", prompt.request_id, self.name)

    def init(self, prefill_dp_rank: int) -> None:
        self._state = Poll.WAITING_FOR_INPUT

    def send_metadata(
        self,
        kv_indices: Any,
        aux_index: int,
        state_indices: Sequence[Any] | None = None,
        decode_prefix_len: int | None = None,
    ) -> None:
        self._fail_if_updated()
        if self._failure:
            return
        rank, pages = self.kv_mgr.rank, kv_indices.tolist()
        self._row, self._skipped = aux_index, decode_prefix_len or 0
        # SGLang does not name the pages of its prefix hit. They are not touched, so any will do.
        others = itertools.filterfalse(set(pages).__contains__, itertools.count())
        pages[:0] = itertools.islice(others, self._skipped // rank.pools.args.page_size)
        try:
            self._pull = self.kv_mgr.agent.pull(
                self._offer,
                into=rank.pools.tables(pages, state_indices),
                request_id=self.name,
                skip_tokens=self._skipped,
                tokens=self._tokens,
                identity=rank.identity_of(self._prompt),
                timeout=self.kv_mgr.timeout,
            )
        except pdkv.AgentDeadError:
            raise  # no request can succeed any more, so the server stops
        except pdkv.PdkvError as error:
            self.fail(str(error))
        else:
            self._state = Poll.TRANSFERRING

    def poll(self) -> Poll:
        self._fail_if_updated()
        if self._pull and self._pull.done():
            self._finish(self._pull)
        return Poll.FAILED if self._failure and not self._pull else self._state

    def clear(self) -> None:
        super().clear()
        if self._pull:
            self._finish(self._pull)

    def _fail_if_updated(self) -> None:
        """Its pull names the old weights, and its prefix hit may be of their KV."""
        if not self._failure and self._prompt.epoch != self.kv_mgr.rank.weights.epoch:
            self.fail(UPDATED)

    def _stop(self) -> None:
        if self._pull:
            self._cancelled = True
            self._pull.cancel()
        elif self._unread and (holder := self.kv_mgr.holder):
            self._unread = False
            holder.discard(self._offer, tokens=self._tokens)  # or the prefill server would wait

    def _finish(self, pull: pdkv.Pull) -> None:
        # AgentDeadError is left to stop the server. It means that a write may still land, and
        # SGLang cannot end the request without reusing its pages.
        result, rank = pull.result(), self.kv_mgr.rank
        self._pull, self._unread = None, not (result.ok or result.nbytes)
        rank.metrics.add("pulled_bytes", result.nbytes)
        if rank.leads:
            rank.metrics.add_pull(result, self._skipped)
            if not result.ok:
                rank.metrics.add_refusals(self.kv_mgr.agent.stats())
        if self._cancelled:
            self._stop()
            return
        try:
            if not result.ok:
                raise ValueError(f"{result.status.name}: {result.message}")
            rank.first_token.write(self._row, result.attachment)
        except ValueError as error:
            self.fail(str(error))
        else:
            self._state = Poll.SUCCESS
