"""The connector in a worker: one device's agent. Nothing here waits for a peer."""

import logging
from typing import Any

import torch

import pdkv
from pdkv.integrations.vllm.messages import Load, LoadOutcome, Step
from pdkv.integrations.vllm.prompts import Prompts

log = logging.getLogger("pdkv")


class Worker:
    """Starts the scheduler's loads, and keeps what vLLM will ask for until it does."""

    def __init__(
        self, cache: pdkv.KVCache, settings: pdkv.Settings, prompts: Prompts, *, prompt_side: bool
    ) -> None:
        kind = pdkv.PromptRank if prompt_side else pdkv.DecodeAgent
        self.agent = kind(cache, **settings.for_rank())
        self._cache = cache
        self._prompts = prompts
        self._step = Step()
        self._pulls: dict[str, tuple[Load, pdkv.Pull]] = {}  # by vLLM's id
        self._released: set[str] = set()
        self._ended_loads: list[LoadOutcome] = []
        self._bad_blocks: set[int] = set()
        self._failed_requests: set[str] = set()

    def event(self) -> Any:
        """An event that passes once the device has done the work queued so far. None on a CPU."""
        if self._cache.device == "cpu":
            return None
        event = torch.get_device_module(self._cache.device).Event()
        event.record()
        return event

    def start(self, step: Step) -> None:
        if step is self._step:  # vLLM may bind the same step more than once
            return
        self._step = step
        self._released.update(step.released)
        if not step.loads:
            return
        # A step that is still on the device may write to these blocks for their last owner.
        after = self.event()
        for load in step.loads:
            self._start_load(load, after)

    def _start_load(self, load: Load, after: object) -> None:
        assert isinstance(self.agent, pdkv.DecodeAgent)
        if not load.ticket:
            self._end_unstarted(load, pdkv.Status.KV_CACHE_NOT_EXIST)
            return
        try:
            pull = self.agent.pull(
                load.ticket,
                into=load.tables,
                request_id=load.reader,
                skip_tokens=load.tokens.start,
                after=after,
                timeout=load.timeout,
                identity=load.identity,
            )
        except pdkv.PdkvError as error:  # nothing was written
            log.error("request %r pulls nothing: %s", load.reader, error)
            self._end_unstarted(load, error.status)
        else:
            self._pulls[load.request_id] = load, pull

    def wait_for_offered_kv(self, *, drafts: bool) -> None:
        """Wait for the device, if the scheduler could otherwise offer KV that is not yet written.

        Usually there is no need: a prompt is offered once its first token has been sampled, which
        proves that every layer has run. But a chunk of a growing offer samples no token, and a
        draft's layers run after the sampling.
        """
        if self._step.number or (drafts and self._step.ends_a_prompt):
            event = self.event()
            if event:
                event.synchronize()

    def take_ended_loads(self, finished_requests: set[str]) -> list[LoadOutcome]:
        """The loads that have ended, each once. Those of `finished_requests` are cancelled."""
        for request_id, (load, pull) in list(self._pulls.items()):
            if pull.done():
                del self._pulls[request_id]
                # AgentDeadError is left to stop the engine. It means that a write may still land,
                # and vLLM can neither end the request nor recompute it without reusing the blocks.
                result = pull.result()
                outcome = LoadOutcome(
                    request_id,
                    status=result.status.name,
                    tokens=result.loaded_tokens,
                    nbytes=result.nbytes,
                    seconds=result.seconds,
                    phases=dict(result.phases),
                )
                self._end(load, outcome)
            elif request_id in finished_requests:
                pull.cancel()
        ended, self._ended_loads = self._ended_loads, []
        return ended

    def take_released(self) -> set[str]:
        """The requests whose offers have ended, each once."""
        released, self._released = self._released, set()
        return released

    def take_bad_blocks(self) -> set[int]:
        """The blocks that loads have left unfilled, where vLLM can keep those before them."""
        blocks, self._bad_blocks = self._bad_blocks, set()
        return blocks

    def take_failed_requests(self) -> set[str]:
        """The requests whose loads broke off, where vLLM can keep no part of a load."""
        failed, self._failed_requests = self._failed_requests, set()
        return failed

    def _end_unstarted(self, load: Load, status: pdkv.Status) -> None:
        self._end(load, LoadOutcome(load.request_id, status.name, tokens=load.tokens.start))

    def _end(self, load: Load, outcome: LoadOutcome) -> None:
        self._ended_loads.append(outcome)
        if outcome.tokens >= load.tokens.stop:
            return
        if self._prompts.divisible:
            first_bad = outcome.tokens // self._prompts.groups[0].block_size
            self._bad_blocks.update(block for block in load.tables[0][first_bad:] if block)
        else:
            self._failed_requests.add(load.request_id)
