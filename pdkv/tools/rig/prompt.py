"""A stand-in for a prompt engine: a process for each rank, with a filled cache."""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import pdkv
from pdkv.tools.rig.child import Child
from pdkv.tools.rig.gauge import Gauge, Growth
from pdkv.tools.rig.pool import Pool
from pdkv.tools.rig.workloads import Side

# These override any PDKV_* variables that a shell has set for a real deployment.
LOOPBACK = {"listen": "127.0.0.1:0", "advertise": "127.0.0.1", "backend": "sim"}


@dataclass(frozen=True)
class Host:
    """What a machine brings to a run: its agents' settings, and its first device if it has any."""

    settings: dict[str, Any] = field(default_factory=LOOPBACK.copy)
    device: str | None = None

    def after(self, devices: int) -> "Host":
        """The same, from that many NPUs further on."""
        kind, _, index = (self.device or "").partition(":")
        return Host(self.settings, f"npu:{int(index or 0) + devices}") if kind == "npu" else self


class Offering:
    """One rank. The first also keeps the desk."""

    def __init__(self, side: Side, host: Host, rank: int = 0) -> None:
        tp = side.arrangement.tp
        self.pool = Pool(side, rank=rank, world_size=tp, device=host.after(rank).device).fill()
        self._settings = host.settings
        self._numbers = itertools.count(1)
        self._agents = ExitStack()
        if tp == 1:
            self.agent = self._agents.enter_context(
                pdkv.PromptAgent(self.pool.cache, **host.settings)
            )
        else:
            rank_agent = pdkv.PromptRank(self.pool.cache, **host.settings)
            self._rank = self._agents.enter_context(rank_agent)

    def rank_address(self) -> str:
        return self._rank.address

    def open_desk(self, ranks: Sequence[str]) -> str:
        if ranks:
            desk = pdkv.PromptAgent.for_ranks(ranks, **self._settings)
            self.agent = self._agents.enter_context(desk)
        return self.agent.address

    def offer(self, requests: Sequence[list[int]], tokens: int) -> list[dict[str, Any]]:
        self.agent.released()
        return [
            self.agent.offer(f"req-{next(self._numbers)}", blocks, tokens).to_dict()
            for blocks in requests
        ]

    def released(self, timeout: float) -> list[pdkv.Released]:
        return self.agent.released(timeout)

    def close(self) -> None:
        self._agents.close()


class Prompt(Protocol):
    """A prompt engine, on this host or on another."""

    @property
    def address(self) -> str: ...
    def offer(self, requests: Sequence[list[int]]) -> list[dict[str, Any]]: ...
    def watch_memory(self) -> None: ...
    def memory_growth(self) -> Growth | None: ...


class LocalPrompt:
    """Its processes end with `stack`."""

    def __init__(self, stack: ExitStack, side: Side, host: Host) -> None:
        self._tokens = side.workload.tokens
        self.ranks = ranks = [
            stack.enter_context(Child("prompt", partial(Offering, side, host, rank)))
            for rank in reversed(range(side.arrangement.tp))  # so that the desk leaves first
        ][::-1]
        addresses = [rank.call(Offering.rank_address) for rank in ranks if len(ranks) > 1]
        self.address = ranks[0].call(Offering.open_desk, addresses)
        self._gauge: Gauge | None = None

    def offer(self, requests: Sequence[list[int]]) -> list[dict[str, Any]]:
        return self.ranks[0].call(Offering.offer, requests, self._tokens)

    def watch_memory(self) -> None:
        self._gauge = Gauge(rank.pid for rank in self.ranks)

    def memory_growth(self) -> Growth | None:
        return self._gauge.read() if self._gauge else None
