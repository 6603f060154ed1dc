"""The connector in a worker: one device's agent. Nothing here waits for a peer."""

import logging
from typing import Any

import torch

import pdkv
from pdkv.integrations.vllm.messages import Load, Loaded, Step
from pdkv.integrations.vllm.prompts import Prompts

log = logging.getLogger("pdkv")


class Worker:
    def __init__(
        self, cache: pdkv.KVCache, settings: pdkv.Settings, prompts: Prompts, *, prompt_side: bool
    ) -> None:
        kind = pdkv.PromptRank if prompt_side else pdkv.DecodeAgent
        self.agent = kind(cache, **settings.for_rank())
        self._cache = cache
        self._prompts = prompts
        self._step = Step()
        self._pulls: dict[str, tuple[Load, pdkv.Pull]] = {}
        self._released: set[str] = set()
        self._loaded: list[Loaded] = []
        self._bad_blocks: set[int] = set()
        self._failed: set[str] = set()

    def event(self) -> Any:
        """An event that passes with the work queued on the device so far. A CPU queues none."""
        if self._cache.device == "cpu":
            return None
        event = torch.get_device_module(self._cache.device).Event()
        event.record()
        return event

    def start(self, step: Step) -> None:
        """Each step counts once, however often it is given."""
        if step is self._step:
            return
        self._step = step
        self._released.update(step.released)
        # A step that is still on the device may write to these blocks for their last owner.
        after = self.event() if step.loads else None
        for load in step.loads:
            try:
                if load.ticket:
                    self._pulls[load.request_id] = load, self._pull(load, after)
                    continue
                status = pdkv.Status.KV_CACHE_NOT_EXIST
            except pdkv.PdkvError as error:  # nothing was written
                log.error("request %r pulls nothing: %s", load.reader, error)
                status = error.status
            self._end(load, Loaded(load.request_id, status.name, load.tokens.start))

    def _pull(self, load: Load, after: object) -> pdkv.Pull:
        assert isinstance(self.agent, pdkv.DecodeAgent)
        return self.agent.pull(
            load.ticket,
            into=load.tables,
            request_id=load.reader,
            skip_tokens=load.tokens.start,
            after=after,
            timeout=load.timeout,
            identity=load.identity,
        )

    def wait_for_offered_kv(self, *, drafts: bool) -> None:
        """A sampled token proves every layer written but a draft's, and a chunk samples none."""
        step = self._step
        if (step.number or (drafts and step.ends_a_prompt)) and (event := self.event()):
            event.synchronize()

    def poll(self, finished_requests: set[str]) -> tuple[set[str], list[Loaded]]:
        """The offers and the loads that have ended, each once. An aborted load is among them."""
        for request_id, (load, pull) in list(self._pulls.items()):
            if pull.done():
                del self._pulls[request_id]
                # AgentDeadError is left to stop the engine. It means that a write may still land,
                # and vLLM can neither end the request nor recompute it without reusing the blocks.
                result = pull.result()
                ending = result.status.name, result.loaded_tokens, result.nbytes, result.seconds
                self._end(load, Loaded(request_id, *ending, dict(result.phases)))
            elif request_id in finished_requests:
                pull.cancel()
        ended = self._released, self._loaded
        self._released, self._loaded = set(), []
        return ended

    def take_bad_blocks(self) -> set[int]:
        blocks, self._bad_blocks = self._bad_blocks, set()
        return blocks

    def take_failed_requests(self) -> set[str]:
        """Those that vLLM must give up whole, since it cannot keep a part of their load."""
        failed, self._failed = self._failed, set()
        return failed

    def _end(self, load: Load, loaded: Loaded) -> None:
        self._loaded.append(loaded)
        if loaded.tokens >= load.tokens.stop:
            return
        if self._prompts.divisible:
            first = loaded.tokens // self._prompts.groups[0].block_size
            self._bad_blocks.update(filter(None, load.tables[0][first:]))
        else:
            self._failed.add(load.request_id)
