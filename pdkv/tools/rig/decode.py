"""A decode engine for timing: it adds up what its pulls cost, and can time a plain copy."""

import dataclasses
import logging
import os
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import pdkv
import pdkv.sim
from pdkv import _native
from pdkv.tools.rig.engine import Engine, Job
from pdkv.tools.rig.pattern import PatternedCache
from pdkv.tools.rig.prompt import Host
from pdkv.tools.rig.workloads import Side


@dataclass(frozen=True)
class Way:
    """How the bytes travel. A field that is None is left to pdkv and its settings."""

    transport: str | None = None
    profile: str | None = None
    path: str | None = None
    wave_blocks: int | None = None


@dataclass
class Sample:
    """Some pulls, made one after another. `seconds` has each one's time; the rest are totals."""

    seconds: list[float] = field(default_factory=list)
    nbytes: int = 0
    reads: int = 0
    loaded_tokens: int = 0
    actions: Counter[str] = field(default_factory=Counter)
    waves: Counter[str] = field(default_factory=Counter)
    # Only the simulator counts these two.
    calls: int = 0
    modelled_seconds: float = 0.0

    def __add__(self, other: "Sample") -> "Sample":
        return Sample(**{name: value + vars(other)[name] for name, value in vars(self).items()})


class Reader(Engine):
    """One decode device, with a cache as in `side`, that pulls from a cache as in `source`.

    If `side` has several ranks, this is the first, and it reads only its own share of the heads.
    """

    def __init__(self, side: Side, source: Side, host: Host) -> None:
        super().__init__(side.allocate(device=host.device))
        logging.getLogger("pdkv").addHandler(logging.NullHandler())  # failures are in the results
        self._side = side
        self._source = source
        self._host = host
        self._last: tuple[Job, pdkv.PullResult] | None = None
        self._memcpy_routes = zip(side.walk(3), side.walk(4), strict=True)

    def connect(self, addresses: Sequence[str], way: Way) -> str:
        """Start a new agent and link it. Returns the name of the link's transport."""
        os.environ["PDKV_SIM_TRANSPORT"] = way.transport or ""
        os.environ["PDKV_SIM_PROFILE"] = way.profile or ""
        settings = dict(self._host.settings)
        if way.path:
            settings["path"] = way.path
        if way.wave_blocks:
            policy = pdkv.Settings.load(**settings).policy
            settings["policy"] = dataclasses.replace(policy, wave_blocks=way.wave_blocks)
        self.restart(pdkv.DecodeAgent, **settings)
        self.link(addresses)
        links = (link for instance in pdkv.sim.instances() for link in instance.links)
        return next((link.transport for link in links), "ascend")

    def sample(self, jobs: Sequence[Job], faults: Sequence[pdkv.sim.Fault] = ()) -> Sample:
        """Time the pulls one by one. A pull that fails raises, unless one of `faults` failed it."""
        sample = Sample()
        before = self._totals()
        with pdkv.sim.inject(*faults):
            for job in jobs:
                (result,), seconds = self.pull([job])
                if result.status not in [fault.status for fault in faults]:
                    result.raise_for_status()
                sample.seconds.append(seconds)
                sample.nbytes += result.nbytes
                sample.reads += result.reads
                sample.loaded_tokens += result.loaded_tokens
                sample.actions.update(str(attempt.action) for attempt in result.attempts)
                self._last = job, result
        after = self._totals()
        sample.waves = after.waves - before.waves
        sample.calls = after.calls - before.calls
        sample.modelled_seconds = after.modelled_seconds - before.modelled_seconds
        return sample

    def _totals(self) -> Sample:
        """The running counts that a PullResult does not have."""
        simulated = pdkv.sim.instances()
        return Sample(
            waves=Counter(self.stats()["waves"]),
            calls=sum(instance.calls for instance in simulated),
            modelled_seconds=sum(instance.modelled_seconds for instance in simulated),
        )

    def check(self) -> int:
        """Compare every byte that the last pull of a sample loaded. Returns their number."""
        assert self._last, "sample() comes first"
        job, result = self._last
        return self.kv.check(
            job.src, job.dst, tokens=result.loaded_tokens, src_block_size=self._source.block_size
        )

    def pull_bytes(self) -> int:
        """The bytes that one pull loads into this device."""
        return self.kv.cache.block_bytes // self._side.block_size * self._side.workload.tokens

    @cached_property
    def _memcpy_source(self) -> PatternedCache:
        source = self._side.allocate()
        source.fill()
        return source

    def memcpy(self, count: int) -> list[float]:
        """Time `count` plain copies on one thread, each of as many scattered pages as a pull."""
        sources = self._memcpy_source.addresses
        destinations = self.kv.addresses
        page_bytes = self.kv.page_bytes
        seconds = []
        for _ in range(count):
            src, dst = next(self._memcpy_routes)
            started = time.perf_counter()
            _native.memcpy_blocks(sources, destinations, page_bytes, src, dst)
            seconds.append(time.perf_counter() - started)
        return seconds
