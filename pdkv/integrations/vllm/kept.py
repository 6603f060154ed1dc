"""In a decode engine's scheduler: keeps a finished request's KV on offer for its chat's next turn.

vLLM frees the request's blocks as usual. So they cost no running request its room, and hold up no
pause, sleep or drain. The offer ends when vLLM allocates one of them again (`spare.py`), when a
later turn of the chat has finished, when the weights change or the prefix cache is reset, or when
its time is up.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pdkv
from pdkv.integrations.vllm import finished
from pdkv.integrations.vllm.endings import ANSWERED
from pdkv.integrations.vllm.identity import Identity, RequestFilter
from pdkv.integrations.vllm.metrics import ConnectorStats
from pdkv.integrations.vllm.prompts import Label, Prompts, new_name_for
from pdkv.integrations.vllm.spare import SpareBlocks
from pdkv.integrations.vllm.turns import Turns

log = logging.getLogger("pdkv")

# Offers share the blocks of a common prefix, so the cache's size does not bound them. Past either
# of these the oldest ends. The first is a quarter of what an agent allows, and the second bounds
# the memory in which it keeps their tokens.
_MOST_OFFERS = 1 << 14
_MOST_TOKENS = 1 << 25


@dataclass(frozen=True)
class _Offer:
    """It stands in for its request before a `RequestFilter`, since that one holds its images."""

    request_id: str
    lora_request: Any
    num_computed_tokens: int  # those on offer
    block_ids: list[int]

    def is_finished(self) -> bool:
        return True


class Kept:
    def __init__(
        self,
        agent: pdkv.Agent,
        prompts: Prompts,
        stats: ConnectorStats,
        identity: Identity,
        scheduler: Any,
        *,
        seconds: float,
    ) -> None:
        self._agent = agent
        self._prompts = prompts
        self._stats = stats
        self._identity = identity
        self._seconds = seconds
        self._finished = finished.Finished(scheduler, prompts, self._on_step_returned)
        self._spare = SpareBlocks(
            scheduler.kv_cache_manager.block_pool, self._on_block_taken, self._on_cache_reset
        )
        self._turns = Turns()
        self._obstacle = finished.obstacle(scheduler, prompts)
        if self._obstacle:
            log.warning("this engine keeps no KV for a chat's next turn: %s", self._obstacle)

        self._running: dict[str, tuple[Any, Label]] = {}  # by vLLM's id

        # By the name of the offer
        self._offers: dict[str, _Offer] = {}  # the oldest first
        self._unwritten: dict[str, finished.Final] = {}  # those that wait for a step
        self._uncollected: set[str] = set()  # all that `released()` has yet to name
        self._num_tokens = 0  # in all offers

    def arrive(self, request: Any) -> None:
        label = self._prompts.label(request)
        # A session's prompt and media grow after it has arrived.
        if label and not (self._obstacle or request.resumable):
            self._running[request.request_id] = request, label

    def finish(self, request: Any, blocks: Sequence[list[int]]) -> pdkv.Ticket | None:
        """The ticket for the next turn, if the request leaves KV for one."""
        if request.request_id in self._running:
            self._identity.refresh_for(request)  # which may `forget` it
        _, label = self._running.pop(request.request_id, (None, None))
        if not (label and request.status in ANSWERED and self._identity.has_name()):
            return None
        final = self._finished.final(request, blocks)
        ticket = self._offer(request, label, final) if final else None
        self._stats.add("kept_requests", label="kept" if ticket else "nothing_final")
        return ticket

    def _offer(self, request: Any, label: Label, final: finished.Final) -> pdkv.Ticket | None:
        name = new_name_for(request)
        tokens = label.tokens(final.tokens)
        try:
            ticket = self._agent.offer(
                name,
                final.tables,
                len(tokens),
                tokens=tokens,
                context=label.context,
                identity=self._identity.of(request),
                ready=True,
                written=None if final.after is None else 0,
                readers=None,
                lifetime=self._seconds,
                trace=False,  # it would stretch its request's trace by minutes
            )
        except pdkv.PdkvError as error:
            log.warning("request %r keeps no KV for a next turn: %s", name, error)
            return None
        block_ids = [block for table in final.tables for block in table if block is not None]
        self._offers[name] = _Offer(
            request.request_id, request.lora_request, len(tokens), block_ids
        )
        self._num_tokens += len(tokens)
        self._uncollected.add(name)
        self._spare.add(name, block_ids)
        if final.after is not None:
            self._unwritten[name] = final
        self._end_earlier_turns(name, label.context, tokens, request.num_prompt_tokens)
        while len(self._offers) > _MOST_OFFERS or self._num_tokens > _MOST_TOKENS:
            self._end(next(iter(self._offers)), "limit")
        return ticket

    def _end_earlier_turns(
        self, name: str, context: bytes, tokens: Sequence[int], num_prompt_tokens: int
    ) -> None:
        for earlier, whole in self._turns.before(context, tokens[:num_prompt_tokens]):
            # Another chat may have begun with the same question. But nobody has read its offer yet.
            if whole or self._agent.claimed(earlier):
                self._end(earlier, "next_turn")
        self._turns.add(name, context, tokens, num_prompt_tokens)

    def next_step(self, plan: Any) -> None:
        if self._offers:
            self._identity.refresh()
        self._finished.on_planned(plan)

    def _on_step_returned(self, plan: Any, ran: bool) -> None:
        for name, final in list(self._unwritten.items()):
            if final.after is not plan:
                continue
            del self._unwritten[name]
            if not (ran and self._open_to_readers(name, final)):
                self._end(name, "revoked")

    def _open_to_readers(self, name: str, final: finished.Final) -> bool:
        try:
            return self._agent.extend(name, final.tables, written=len(final.tokens), ready=True)
        except pdkv.PdkvError as error:
            log.warning("request %r keeps no KV for a next turn: %s", name, error)
            return False

    # An offer ends

    def _on_block_taken(self, name: str) -> None:
        self._end(name, "room")

    def _on_cache_reset(self) -> None:
        """vLLM tells a connector of this only on request, but kept blocks are of that cache."""
        for name in list(self._offers):
            self._end(name, "revoked")

    def forget(self, affected: RequestFilter) -> None:
        """The weights have changed or the engine was reset, so these requests' KV must not move."""
        for request_id, (request, _) in list(self._running.items()):
            if request.num_computed_tokens and affected(request):
                del self._running[request_id]
        for name, offer in list(self._offers.items()):
            if affected(offer):
                self._end(name, "revoked")

    def on_released(self, released: pdkv.Released) -> bool:
        """Whether the offer was one of these."""
        name = released.request_id
        if name not in self._uncollected:
            return False
        self._uncollected.remove(name)
        if name in self._offers:  # its time was up, or the agent was drained
            self._remove(name, "lapsed")
        return True

    def _end(self, name: str, reason: str) -> None:
        """No read counts from here on, so vLLM may write to the blocks."""
        self._agent.abort(name)
        self._remove(name, reason)

    def _remove(self, name: str, reason: str) -> None:
        offer = self._offers.pop(name)
        self._num_tokens -= offer.num_computed_tokens
        self._unwritten.pop(name, None)
        self._turns.remove(name)
        self._spare.remove(name, offer.block_ids)
        self._stats.add("kept_ended", label=reason)
