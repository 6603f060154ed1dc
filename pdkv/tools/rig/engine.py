"""A stand-in for one process of an LLM engine: an agent over a patterned cache, with no model.

The same class serves with every agent class. Use the methods that the chosen agent supports:
`offer` needs one that offers, and `pull` one that pulls. The methods take whole batches and return
plain values, so that a parent can drive an engine in a `Child` and stay out of the timing.
"""

import ctypes
import itertools
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeVar

import pdkv
from pdkv.tools.rig.pattern import PatternedCache

E = TypeVar("E", bound="Engine")


class Step(NamedTuple):
    """One step of an engine's loop: it holds the GIL, and then waits for its device without it."""

    python_seconds: float
    device_seconds: float


# How hard the engine's own Python competes with pdkv's threads for the GIL.
ACTIVITIES = {
    "idle": Step(python_seconds=0, device_seconds=0.05),
    "stepping": Step(python_seconds=0.01, device_seconds=0.02),
    "busy": Step(python_seconds=0.05, device_seconds=0),
}


class Job(NamedTuple):
    """One pull: a ticket, the blocks that it offers, and the blocks to load them into."""

    ticket: dict[str, Any]
    src: list[int]
    dst: list[int]


def next_jobs(
    offer: Callable[[list[list[int]]], list[dict[str, Any]]],
    routes: Iterator[tuple[list[int], list[int]]],
    count: int,
) -> list[Job]:
    """Take `count` (source blocks, destination blocks) from `routes`, and get a ticket for each."""
    taken = list(itertools.islice(routes, count))
    tickets = offer([src for src, _ in taken])
    return [Job(ticket, src, dst) for ticket, (src, dst) in zip(tickets, taken, strict=True)]


class Engine:
    """Starts `agent_class(kv.cache, **settings)` at once, if given. Close it when done.

    `kv` is None in a process that has no patterned cache, such as a desk over other processes.
    """

    agent: Any

    def __init__(
        self,
        kv: PatternedCache | None,
        agent_class: Callable[..., Any] | None = None,
        **settings: Any,
    ) -> None:
        self._kv = kv
        self._agents = ExitStack()
        self._request_numbers = itertools.count(1)
        self._step: Step | None = None
        self._stepper: threading.Thread | None = None
        if agent_class:
            self.restart(agent_class, **settings)

    @property
    def kv(self) -> PatternedCache:
        assert self._kv, "this engine has no patterned cache"
        return self._kv

    @property
    def address(self) -> str:
        return str(self.agent.address)

    def restart(self, agent_class: Callable[..., Any], **settings: Any) -> None:
        """Close any agents, and start a new one over the same cache."""
        self.close_agents()
        self.adopt(agent_class(self.kv.cache, **settings))

    def start_desk(self, /, ranks: Sequence[str], **settings: Any) -> None:
        """Keep the desk for the ranks at those addresses. One of them may be this engine's own."""
        self.adopt(pdkv.PromptAgent.for_ranks(ranks, **settings))

    def adopt(self, agent: Any) -> None:
        """Make `agent` the one that the other methods use. It closes with the engine."""
        self.agent = self._agents.enter_context(agent)

    def fill(self) -> None:
        self.kv.fill()

    def offer(
        self, /, prompts: Sequence[list[int]], lengths: Sequence[int] | None = None, **terms: Any
    ) -> list[dict[str, Any]]:
        """A ticket for each list of blocks. The blocks are full, unless `lengths` gives tokens."""
        self.agent.released()  # or the list of ended offers would grow for ever
        if lengths is None:
            lengths = [len(blocks) * self.kv.cache.block_size for blocks in prompts]
        return [
            self.agent.offer(self.new_request_id(), blocks, tokens, **terms).to_dict()
            for blocks, tokens in zip(prompts, lengths, strict=True)
        ]

    def new_request_id(self) -> str:
        return f"req-{next(self._request_numbers)}"

    def released(self, timeout: float) -> list[pdkv.Released]:
        return list(self.agent.released(timeout))

    def link(self, addresses: Sequence[str]) -> None:
        self.agent.link(addresses)

    def start_pulls(self, jobs: Sequence[Job], **terms: Any) -> list[pdkv.Pull]:
        return [self.agent.pull(job.ticket, into=job.dst, **terms) for job in jobs]

    def pull(self, jobs: Sequence[Job], **terms: Any) -> tuple[list[pdkv.PullResult], float]:
        """Start the pulls at once. Returns their results, and the seconds until the last."""
        started = time.perf_counter()
        results = [pull.result() for pull in self.start_pulls(jobs, **terms)]
        return results, time.perf_counter() - started

    def stats(self) -> dict[str, Any]:
        return dict(self.agent.stats())

    def set_activity(self, name: str) -> None:
        """From now on, a thread takes steps of one of the ACTIVITIES."""
        self._step = ACTIVITIES[name]
        if self._stepper is None:
            self._stepper = threading.Thread(target=self._take_steps, daemon=True)
            self._stepper.start()

    def _take_steps(self) -> None:
        # A function of a PyDLL keeps the GIL while it runs. So this thread competes for the GIL
        # without using a core, which a real host has to spare and a small one does not.
        usleep = ctypes.PyDLL(None).usleep
        while step := self._step:
            until = time.perf_counter() + step.python_seconds
            while time.perf_counter() < until:
                usleep(100)
            if step.device_seconds:
                time.sleep(step.device_seconds * random.uniform(0.8, 1.2))

    def close_agents(self) -> None:
        self._agents.close()

    def close(self) -> None:
        self._step = None
        if self._stepper:
            # Or it would free the engine's tensors as the process exits, at which torch aborts.
            self._stepper.join()
            self._stepper = None
        self.close_agents()

    def __enter__(self: E) -> E:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
