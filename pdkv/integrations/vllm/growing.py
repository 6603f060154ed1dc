"""An offer that follows a prefill chunk by chunk, for a decode engine that has invited it.

vLLM lets a connector keep a request's blocks only once the request has ended. Until then it may
preempt the request and give the blocks to another. So when that happens, the offer is taken back
before the next step is sent, and a new one follows the prefill as it starts again.

For the same reason, the offer stays one token short while the request runs. A reader can thus
finish only from blocks that vLLM has handed over.
"""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pdkv
from pdkv.integrations.vllm import versions
from pdkv.integrations.vllm.metrics import ConnectorStats
from pdkv.integrations.vllm.prompts import Prompts, Tables, new_name_for

log = logging.getLogger("pdkv")


@dataclass(frozen=True)
class _Chunk:
    """A part of the prompt that is scheduled, and that the workers have not yet written."""

    step: int
    offer: str | None  # the name of the offer at that time; a preemption changes it
    stop: int  # the number of the prompt's tokens up to its end
    tables: Tables


class GrowingOffer:
    """One request's. `terms` are the keyword arguments of `PromptAgent.offer`."""

    def __init__(
        self,
        agent: pdkv.Agent | pdkv.PromptAgent,
        prompts: Prompts,
        stats: ConnectorStats,
        request: Any,
        terms: dict[str, Any],
    ) -> None:
        self.name: str | None = None  # of the offer; None once it has ended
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
        name = new_name_for(self._request)
        try:
            self._agent.offer(name, [], written=0, **self._terms)
        except pdkv.PdkvError as error:
            log.error("request %r delivers no ticket: %s", name, error)
            self.name = None
        else:
            self.name = name
            self._stats.add("offers")

    def follow_preemption(self) -> None:
        """If vLLM has preempted the request, replace the offer with a new, empty one.

        The reader keeps what was confirmed, and goes on with the new offer.
        """
        if self.name and self._preemptions != self._request.num_preemptions:
            self._preemptions = self._request.num_preemptions
            self._agent.revoke(self.name, now=True)
            self._open()

    def on_chunk_scheduled(self, step: int, count: int, blocks: Sequence[list[int]]) -> None:
        stop = self._request.num_computed_tokens + count
        tables = self._prompts.tables(blocks, self._short_of_whole(stop), whole=False)
        self._chunks.append(_Chunk(step=step, offer=self.name, stop=stop, tables=tables))

    def on_step_written(self, step: int) -> None:
        """Add to the offer the chunks of the steps up to this one."""
        self.follow_preemption()
        while self._chunks and self._chunks[0].step <= step:
            chunk = self._chunks.popleft()
            if chunk.offer == self.name:
                self._extend(chunk.tables, self._short_of_whole(chunk.stop))

    def _short_of_whole(self, num_tokens: int) -> int:
        return min(num_tokens, self._num_tokens - 1)

    def complete(self, blocks: Sequence[list[int]]) -> None:
        """The request has ended, so offer all of its prompt."""
        self.follow_preemption()
        if versions.preempted_kv_is_sound() or self._ran_to_its_end():
            self._extend(self._prompts.tables(blocks, self._num_tokens), self._num_tokens)
        else:
            self.abort()

    def _ran_to_its_end(self) -> bool:
        """Whether the step that ended the request wrote its last tokens for the present offer.

        vLLM ends a request before it passes on that step's outcome, so the step is the oldest
        chunk.
        """
        if not self._chunks:
            return False
        chunk = self._chunks[0]
        return chunk.offer == self.name and chunk.stop >= self._num_tokens

    def _extend(self, tables: Tables, written: int) -> None:
        if not self.name:
            return
        try:
            still_open = self._agent.extend(self.name, tables, written=written, ready=True)
        except pdkv.PdkvError as error:
            log.error("the offer of request %r cannot grow: %s", self.name, error)
            self.abort()
        else:
            if not still_open:  # its reader has left
                self.name = None

    def abort(self) -> None:
        """End the offer for good. Its readers fail, and its blocks are free when this returns."""
        if self.name:
            self._agent.abort(self.name)
            self.name = None

    def cancel(self) -> None:
        """As `abort`, for a request that has been given up. That is no failure of its readers."""
        if self.name:
            self._agent.cancel(self.name)
            self.name = None
