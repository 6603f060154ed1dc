"""An offer that follows a prefill chunk by chunk, for a decode engine that has invited it."""

import logging
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import pdkv
from pdkv.integrations.vllm import versions
from pdkv.integrations.vllm.metrics import Stats
from pdkv.integrations.vllm.prompts import Prompts, Tables, name_of

log = logging.getLogger("pdkv")


class _Chunk(NamedTuple):
    """It is scheduled, and written only when the workers have ended its step."""

    step: int
    offer: str | None
    stop: int  # the prompt's tokens up to its end
    tables: Tables


class Growing:
    """Nothing pins a running request's blocks, so the offer goes before vLLM can reuse them."""

    def __init__(
        self,
        agent: pdkv.PromptAgent,
        prompts: Prompts,
        stats: Stats,
        request: Any,
        terms: dict[str, Any],
    ) -> None:
        """`terms` are the keywords of `offer`."""
        self.name: str | None = None  # of the offer, until it has ended
        self._agent = agent
        self._prompts = prompts
        self._stats = stats
        self._request = request
        self._terms = terms
        self._num_tokens: int = terms["num_tokens"]
        self._preemptions = request.num_preemptions
        self._chunks: deque[_Chunk] = deque()
        self._open()

    def _open(self) -> None:
        name, self.name = name_of(self._request), None
        try:
            self._agent.offer(name, [], written=0, **self._terms)
        except pdkv.PdkvError as error:
            log.error("request %r delivers no ticket: %s", name, error)
        else:
            self.name = name
            self._stats.add("offers")

    def follow_preemption(self) -> None:
        """The reader keeps what was confirmed, and goes on with the new offer."""
        if self.name and self._preemptions != self._request.num_preemptions:
            self._preemptions = self._request.num_preemptions
            self._agent.revoke(self.name, now=True)
            self._open()

    def scheduled(self, step: int, count: int, blocks: Sequence[list[int]]) -> None:
        stop = self._request.num_computed_tokens + count
        tables = self._prompts.tables(blocks, self._short_of_whole(stop), whole=False)
        self._chunks.append(_Chunk(step, self.name, stop, tables))

    def written(self, step: int) -> None:
        self.follow_preemption()
        while self._chunks and self._chunks[0].step <= step:
            chunk = self._chunks.popleft()
            if chunk.offer == self.name:
                self._extend(chunk.tables, self._short_of_whole(chunk.stop))

    def _short_of_whole(self, stop: int) -> int:
        """Only a request that has ended makes it whole, since only then do its blocks stay."""
        return min(stop, self._num_tokens - 1)

    def complete(self, blocks: Sequence[list[int]]) -> None:
        """The request has ended, in the oldest step that the workers have not yet reported."""
        self.follow_preemption()
        last = self._chunks[0] if self._chunks else None
        ran_to_its_end = last and last.offer == self.name and last.stop >= self._num_tokens
        if ran_to_its_end or versions.PREEMPTED_KV_IS_SOUND:
            self._extend(self._prompts.tables(blocks, self._num_tokens), self._num_tokens)
        else:
            self.abort()

    def _extend(self, tables: Tables, written: int) -> None:
        try:
            if self.name and not self._agent.extend(self.name, tables, written=written, ready=True):
                self.name = None  # its reader has left
        except pdkv.PdkvError as error:
            log.error("the offer of request %r cannot grow: %s", self.name, error)
            self.abort()

    def abort(self) -> None:
        """Its readers fail, and its blocks are free when this returns."""
        if self.name:
            self._agent.revoke(self.name)
            self._agent.revoke(self.name, now=True)
            self.name = None
