"""A prompt engine and a decode device, driven from a third process that idles while they work."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import pdkv.sim
from pdkv.tools.rig.child import Child
from pdkv.tools.rig.decode import Job, Reader, Sample, Way
from pdkv.tools.rig.gauge import Gauge, Growth
from pdkv.tools.rig.prompt import Host, LocalPrompt, Prompt
from pdkv.tools.rig.workloads import Side

_MOST_PULLS = 1000  # in one sample, whose offers are all made before it
_MOST_WARM_UP = 32


class Pair:
    """Its processes end with `stack`. `remote` opens a prompt engine on another host."""

    def __init__(
        self,
        stack: ExitStack,
        source: Side,
        destination: Side | None = None,
        host: Host | None = None,
        remote: Callable[[Side], Prompt] | None = None,
    ) -> None:
        destination, host = destination or source, host or Host()
        self.workload = source.workload
        self.destination = destination
        self.checked_bytes = 0
        self._ids = zip(source.walk(1), destination.walk(2), strict=True)
        self._pace = math.inf  # the seconds that one pull took lately
        here = host if remote else host.after(source.arrangement.tp)
        prompts = stack.enter_context(ExitStack())  # so that the reader leaves first
        self.reader = stack.enter_context(
            Child("decode", partial(Reader, destination, source, here))
        )
        self.prompt = remote(source) if remote else LocalPrompt(prompts, source, host)

    def connect(self, way: Way) -> str:
        """Link, or link again in another way. Gives the name of the transport."""
        return self.reader.call(Reader.connect, [self.prompt.address], way)

    def pull(
        self, count: int, faults: Sequence[pdkv.sim.Fault] = (), *, check: bool = True
    ) -> Sample:
        """That many pulls. Every byte of the last is checked, outside the timing."""
        sources, destinations = zip(*(next(self._ids) for _ in range(count)), strict=True)
        jobs = list(map(Job, self.prompt.offer(sources), sources, destinations))
        sample = self.reader.call(Reader.pull, jobs, faults)
        self._pace = min(sample.seconds)
        if check:
            self.check()
        return sample

    def check(self) -> None:
        self.checked_bytes += self.reader.call(Reader.check)

    def sample(self, seconds: float) -> Sample:
        """As many pulls as take about that long."""
        return self.pull(max(1, min(round(seconds / self._pace), _MOST_PULLS)))

    def warm_up(self) -> Growth | None:
        """Two passes over the pool, or a part. Gives the memory that this took, on both sides."""
        gauge = Gauge([self.reader.pid])
        self.prompt.watch_memory()
        pulls = min(self.workload.pool_blocks // self.workload.pull_blocks, _MOST_WARM_UP)
        for _ in range(2):  # the first shows lasting memory, and the second temporary memory
            self.pull(pulls, check=False)
        here, there = gauge.read(), self.prompt.memory_growth()
        self.check()
        if here is None or there is None:
            return None
        return Growth(here.private + there.private, here.resident + there.resident)
