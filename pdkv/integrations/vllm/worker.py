"""The connector in a worker: one device's agent. No step waits for a peer."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch

import pdkv
from pdkv.integrations.vllm.messages import Load, LoadOutcome, Step
from pdkv.integrations.vllm.roles import Role

log = logging.getLogger("pdkv")

_in_this_process: "WeakValueDictionary[str, Worker]" = WeakValueDictionary()  # by address


def run_in_ranks(_: object, ranks: list[str], work: Callable[["Worker"], None]) -> None:
    """An RPC for the workers of the engine whose agents have these addresses."""
    for address in ranks:
        if worker := _in_this_process.get(address):
            work(worker)


def _kind_of_agent(role: Role) -> type[pdkv.Agent | pdkv.PromptRank | pdkv.DecodeAgent]:
    if role.offers and role.pulls:
        return pdkv.Agent
    return pdkv.PromptRank if role.offers else pdkv.DecodeAgent


class Worker:
    """Starts the scheduler's loads, and keeps what vLLM will ask for until it does."""

    def __init__(self, cache: pdkv.KVCache, settings: pdkv.Settings, role: Role) -> None:
        self.agent = _kind_of_agent(role)(cache, **settings.for_rank())
        self.agent.show_role(role.name)
        self._cache = cache
        self._step = Step()
        self._pulls: dict[str, pdkv.Pull] = {}  # by vLLM's id
        self._released: set[str] = set()
        self._ended_loads: list[LoadOutcome] = []
        _in_this_process[self.agent.address] = self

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
        for request_id in step.empty_loads:
            empty = LoadOutcome(request_id, pdkv.Status.KV_CACHE_NOT_EXIST, tokens=0)
            self._ended_loads.append(empty)
        for request_id in self._pulls.keys() & step.cancelled:
            self._pulls[request_id].cancel()
        if not step.loads:
            return
        # A step that is still on the device may write to these blocks for their last owner.
        after = self.event()
        for load in step.loads:
            self._start_load(load, after)

    def _start_load(self, load: Load, after: object) -> None:
        assert not isinstance(self.agent, pdkv.PromptRank)
        try:
            self._pulls[load.request_id] = self.agent.pull(
                load.ticket,
                into=load.tables,
                request_id=load.reader,
                skip_tokens=load.tokens.start,
                after=after,
                timeout=load.timeout,
                identity=load.identity,
                priority=load.priority,
                trace=load.trace,
            )
        except pdkv.PdkvError as error:
            self._ended_loads.append(_refused(load.request_id, error))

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
        for request_id, pull in list(self._pulls.items()):
            if pull.done():
                del self._pulls[request_id]
                self._ended_loads.append(_outcome(request_id, pull))
            elif request_id in finished_requests:
                pull.cancel()
        ended, self._ended_loads = self._ended_loads, []
        return ended

    def stop_pulls(self) -> None:
        """Cancel them all, and wait until none can write. A later step reports them as usual."""
        for pull in self._pulls.values():
            pull.cancel()
        for pull in self._pulls.values():
            with contextlib.suppress(pdkv.InvalidArgumentError):  # see `_outcome`
                pull.result()

    def sleep(self) -> None:
        self.agent.sleep()

    def wake(self) -> None:
        self.agent.wake()

    def take_released(self) -> set[str]:
        """The requests whose offers have ended, each once."""
        released, self._released = self._released, set()
        return released


def _outcome(request_id: str, pull: pdkv.Pull) -> LoadOutcome:
    """AgentDeadError is left to stop the engine.

    It means that a write may still land, and vLLM can neither end the request nor recompute it
    without reusing the blocks.
    """
    try:
        result = pull.result()
    except pdkv.InvalidArgumentError as error:  # this engine has one of the blocks on offer
        return _refused(request_id, error)
    return LoadOutcome(
        request_id,
        status=result.status,
        tokens=result.loaded_tokens,
        message=result.message,
        mendable=result.mendable,
        cancelled=result.cancelled,
        nbytes=result.nbytes,
        seconds=result.seconds,
        phases=dict(result.phases),
    )


def _refused(request_id: str, error: pdkv.PdkvError) -> LoadOutcome:
    """For a load that has written nothing."""
    log.error("request %r pulls nothing: %s", request_id[:200], error)
    return LoadOutcome(
        request_id,
        status=error.status,
        tokens=0,
        message=str(error),
        mendable=isinstance(error, pdkv.AgentUnhealthyError),
    )
