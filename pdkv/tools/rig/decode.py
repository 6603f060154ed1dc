"""A stand-in for one device of a decode engine: it times its pulls, and checks their bytes."""

import dataclasses
import logging
import os
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import pdkv
import pdkv.sim
from pdkv import _native
from pdkv.tools.rig.pool import Pool
from pdkv.tools.rig.prompt import Host
from pdkv.tools.rig.workloads import Side


@dataclass(frozen=True)
class Way:
    """How the bytes travel. What is left out is left to pdkv and its settings."""

    transport: str | None = None
    profile: str | None = None
    path: str | None = None
    wave_blocks: int | None = None


class Job(NamedTuple):
    ticket: dict[str, Any]
    src: list[int]
    dst: list[int]


@dataclass
class Sample:
    """Pulls made one after another. All but `seconds` are totals over them."""

    seconds: list[float] = field(default_factory=list)
    nbytes: int = 0
    reads: int = 0
    loaded_tokens: int = 0
    actions: Counter[str] = field(default_factory=Counter)
    waves: Counter[str] = field(default_factory=Counter)
    calls: int = 0  # this and the next are known only in the simulator
    modelled_seconds: float = 0.0

    def __add__(self, other: "Sample") -> "Sample":
        return Sample(**{name: value + vars(other)[name] for name, value in vars(self).items()})


class Reader:
    """With `tp` above 1 it is the first rank alone, which reads its own share of the heads."""

    def __init__(self, side: Side, source: Side, host: Host) -> None:
        logging.getLogger("pdkv").addHandler(logging.NullHandler())  # failures are in the results
        self.pool = Pool(side, device=host.device)
        self._source = source
        self._host = host
        self._agent: pdkv.DecodeAgent | None = None
        self._last: tuple[Job, int] | None = None
        self._memcpy_ids = zip(side.walk(3), side.walk(4), strict=True)

    @property
    def agent(self) -> pdkv.DecodeAgent:
        assert self._agent, "connect() comes first"
        return self._agent

    def connect(self, addresses: Sequence[str], way: Way) -> str:
        """Link with a new agent, and name the transport."""
        self.close()
        os.environ["PDKV_SIM_TRANSPORT"] = way.transport or ""
        os.environ["PDKV_SIM_PROFILE"] = way.profile or ""
        settings = self._host.settings | ({"path": way.path} if way.path else {})
        if way.wave_blocks:
            policy = pdkv.Settings.load(**settings).policy
            settings["policy"] = dataclasses.replace(policy, wave_blocks=way.wave_blocks)
        self._agent = pdkv.DecodeAgent(self.pool.cache, **settings)
        self._agent.link(addresses)
        links = (link for instance in pdkv.sim.instances() for link in instance.links)
        return next((link.transport for link in links), "ascend")

    def pull(self, jobs: Sequence[Job], faults: Sequence[pdkv.sim.Fault] = ()) -> Sample:
        """Time each from `pull()` to its result. Only a fault may leave tokens to recompute."""
        agent, sample, before = self.agent, Sample(), self._counts()
        with pdkv.sim.inject(*faults):
            for job in jobs:
                started = time.perf_counter()
                result = agent.pull(job.ticket, into=job.dst).result()
                sample.seconds.append(time.perf_counter() - started)
                if result.status not in [fault.status for fault in faults]:
                    result.raise_for_status()
                sample.nbytes += result.nbytes
                sample.reads += result.reads
                sample.loaded_tokens += result.loaded_tokens
                sample.actions.update(str(attempt.action) for attempt in result.attempts)
                self._last = job, result.loaded_tokens
        sample.waves, sample.calls, sample.modelled_seconds = (
            now - then for now, then in zip(self._counts(), before, strict=True)
        )
        return sample

    def _counts(self) -> tuple[Any, ...]:
        simulated = pdkv.sim.instances()
        return (
            Counter(self.agent.stats()["waves"]),
            sum(instance.calls for instance in simulated),
            sum(instance.modelled_seconds for instance in simulated),
        )

    def check(self) -> int:
        """Compare every byte that the last pull loaded, and give their number."""
        assert self._last, "pull() comes first"
        job, tokens = self._last
        return self.pool.check(self._source, job.src, job.dst, tokens)

    def pull_bytes(self) -> int:
        """The KV that one pull loads into this device."""
        side = self.pool.side
        return self.pool.cache.block_bytes // side.block_size * side.workload.tokens

    @cached_property
    def _twin(self) -> Pool:
        return Pool(self.pool.side).fill()

    def memcpy(self, count: int) -> list[float]:
        """Time one thread's memcpy of as many segments as a pull has, from a pool like this one."""
        sources, pool, seconds = self._twin.addresses, self.pool, []
        for _ in range(count):
            src, dst = next(self._memcpy_ids)
            started = time.perf_counter()
            _native.memcpy_blocks(sources, pool.addresses, pool.page_bytes, src, dst)
            seconds.append(time.perf_counter() - started)
        return seconds

    def close(self) -> None:
        if self._agent:
            self._agent.close()
