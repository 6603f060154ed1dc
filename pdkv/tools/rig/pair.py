"""A prompt engine and a decode device, driven from a third process that idles while they work."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import pdkv.sim
from pdkv.tools.rig.child import Child
from pdkv.tools.rig.decode import Reader, Sample, Way
from pdkv.tools.rig.engine import next_jobs
from pdkv.tools.rig.gauge import Gauge, Growth
from pdkv.tools.rig.prompt import Host, LocalPrompt, Prompt
from pdkv.tools.rig.workloads import Side, routes

_MOST_PULLS = 1000  # in one sample, since all its offers are made before it starts
_MOST_WARM_UP_PULLS = 32


class Pair:
    """Starts both sides, whose processes end with `stack`.

    The prompt engine is on this host, unless `open_remote` is given to open one on another.
    """

    def __init__(
        self,
        stack: ExitStack,
        source: Side,
        destination: Side | None = None,
        *,
        host: Host | None = None,
        open_remote: Callable[[Side], Prompt] | None = None,
    ) -> None:
        host = host or Host()
        self.workload = source.workload
        self.destination = destination or source
        self.checked_bytes = 0
        self._routes = routes(source, self.destination)
        self._recent_pull_seconds = math.inf
        decode_host = host if open_remote else host.after(source.arrangement.tp)
        # Entered first, so that the reader closes while the prompt engine is still there.
        prompt_stack = stack.enter_context(ExitStack())
        reader = Child("decode", partial(Reader, self.destination, source, decode_host))
        self.reader = stack.enter_context(reader)
        self.prompt: Prompt
        if open_remote:
            self.prompt = open_remote(source)
        else:
            self.prompt = LocalPrompt(prompt_stack, source, host)

    def connect(self, way: Way) -> str:
        """Link with a new decode agent. Returns the name of the link's transport."""
        return self.reader.run(Reader.connect, [self.prompt.address], way)

    def pull(
        self, count: int, faults: Sequence[pdkv.sim.Fault] = (), *, check: bool = True
    ) -> Sample:
        """Time `count` pulls. Then check every byte of the last, outside the timing."""
        jobs = next_jobs(self.prompt.offer, self._routes, count)
        sample = self.reader.run(Reader.sample, jobs, faults)
        self._recent_pull_seconds = min(sample.seconds)
        if check:
            self.check()
        return sample

    def check(self) -> None:
        self.checked_bytes += self.reader.run(Reader.check)

    def sample(self, seconds: float) -> Sample:
        """Time as many pulls as take about `seconds`."""
        count = round(seconds / self._recent_pull_seconds)
        return self.pull(max(1, min(count, _MOST_PULLS)))

    def warm_up(self) -> Growth | None:
        """Pull up to two laps of the cache. Returns the memory that this took on both sides."""
        gauge = Gauge([self.reader.pid])
        self.prompt.watch_memory()
        pulls = min(self.workload.pool_blocks // self.workload.pull_blocks, _MOST_WARM_UP_PULLS)
        # The first lap takes the memory that is kept. The second adds temporary memory on top.
        for _ in range(2):
            self.pull(pulls, check=False)
        here = gauge.read()
        there = self.prompt.memory_growth()
        self.check()
        if here is None or there is None:
            return None
        return Growth(here.private + there.private, here.resident + there.resident)
