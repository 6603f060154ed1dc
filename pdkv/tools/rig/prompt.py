"""A whole prompt engine for timing and demos: a process for each rank, each with a filled cache."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any, Protocol

import pdkv
from pdkv.tools.rig.child import Child
from pdkv.tools.rig.engine import Engine
from pdkv.tools.rig.gauge import Gauge, Growth
from pdkv.tools.rig.workloads import Side

# These override any PDKV_* variables that a shell has set for a real deployment.
LOOPBACK = {"listen": "127.0.0.1:0", "advertise": "127.0.0.1", "backend": "sim"}


@dataclass(frozen=True)
class Host:
    """The settings for a machine's agents, and its first free device. None means NumPy caches."""

    settings: dict[str, Any] = field(default_factory=LOOPBACK.copy)
    device: str | None = None

    def after(self, devices: int) -> "Host":
        """This host once that many of its NPUs are taken."""
        kind, _, index = (self.device or "").partition(":")
        if kind != "npu":
            return self
        return Host(self.settings, f"npu:{int(index or 0) + devices}")


def start_prompt_rank(side: Side, host: Host, rank: int = 0) -> Engine:
    """One rank of a prompt engine, in this process. An engine's only rank also keeps the desk."""
    tp = side.arrangement.tp
    kv = side.allocate(rank=rank, world_size=tp, device=host.after(rank).device)
    kv.fill()
    return Engine(kv, pdkv.PromptAgent if tp == 1 else pdkv.PromptRank, **host.settings)


class Prompt(Protocol):
    """A prompt engine, on this host or on another."""

    @property
    def address(self) -> str: ...
    def offer(self, prompts: Sequence[list[int]]) -> list[dict[str, Any]]: ...
    def watch_memory(self) -> None: ...
    def memory_growth(self) -> Growth | None: ...


class LocalPrompt:
    """A prompt engine in child processes, which end with `stack`. The first keeps the desk."""

    def __init__(self, stack: ExitStack, side: Side, host: Host) -> None:
        self._side = side
        self._gauge: Gauge | None = None
        self.ranks: list[Child[Engine]] = []
        # The stack ends them in reverse, and the desk should close before the other ranks go.
        for rank in reversed(range(side.arrangement.tp)):
            child = Child("prompt", partial(start_prompt_rank, side, host, rank))
            self.ranks.insert(0, stack.enter_context(child))
        self.desk = self.ranks[0]
        if len(self.ranks) > 1:
            addresses = [each.run(attrgetter("address")) for each in self.ranks]
            self.desk.run(Engine.start_desk, addresses, **host.settings)
        self.address: str = self.desk.run(attrgetter("address"))

    def offer(self, prompts: Sequence[list[int]]) -> list[dict[str, Any]]:
        """A ticket for each list of blocks, of at most the tokens of the workload's pull."""
        side = self._side
        lengths = [min(len(blocks) * side.block_size, side.workload.tokens) for blocks in prompts]
        return self.desk.run(Engine.offer, prompts, lengths)

    def watch_memory(self) -> None:
        self._gauge = Gauge(rank.pid for rank in self.ranks)

    def memory_growth(self) -> Growth | None:
        return self._gauge.read() if self._gauge else None
