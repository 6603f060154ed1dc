"""Many pulls, peers, blocks and offers."""

import itertools
import resource
import time
import tracemalloc
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median

import numpy as np
from msgspec.structs import replace

import pdkv
from figures import Figure
from pdkv.tools.bench.tables import duration, size
from pdkv.tools.rig.child import Child
from pdkv.tools.rig.decode import Reader, Way
from pdkv.tools.rig.engine import Engine
from pdkv.tools.rig.prompt import Host
from pdkv.tools.rig.workloads import WORKLOADS, Side, Workload, routes
from rows.waiting import cpu_seconds, decode_here, finish

IN_FLIGHT = 256
_ONE_LAYER = Side(replace(WORKLOADS["tiny"], layers=1))


class Crowd:
    """Prompt engines that share one process and one cache."""

    def __init__(self, side, count):
        kv = side.allocate()
        kv.fill()
        self._engines = [Engine(kv, pdkv.PromptAgent) for _ in range(count)]
        self._walk = side.walk(1)

    def addresses(self):
        return [engine.address for engine in self._engines]

    def offer(self, each):
        """`each` pairs of (ticket, blocks) from every engine."""
        offers = []
        for engine in self._engines:
            prompts = list(itertools.islice(self._walk, each))
            offers += zip(engine.offer(prompts), prompts, strict=True)
        return offers


def _crowds(stack, side, processes, each):
    """Start `processes` crowds of `each` engines. Returns the children, and every address."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    make = partial(Crowd, side, each)
    crowds = [stack.enter_context(Child("prompt", make)) for _ in range(processes)]
    return crowds, [address for crowd in crowds for address in crowd.run(Crowd.addresses)]


def _pull_all(reader, offers):
    """Pull offers of one block, with at most IN_FLIGHT running. Returns the seconds."""
    agent = reader.agent
    window = {}  # by destination block: the latest pull into it, and its source
    started = time.perf_counter()
    for (ticket, src), block in zip(offers, itertools.cycle(range(IN_FLIGHT))):
        if block in window:
            finish(window[block][0])
        window[block] = agent.pull(ticket, into=[block]), src
    for pull, _ in window.values():
        finish(pull)
    seconds = time.perf_counter() - started
    sources = [src[0] for _, src in window.values()]
    reader.kv.check(sources, list(window))
    return seconds


def _cpu_seconds(crowds):
    return np.array([cpu_seconds(), sum(crowd.run(cpu_seconds) for crowd in crowds)])


def rate(scaled):
    """One-block pulls from 16 prompt processes, whose offers are made beforehand."""
    source = Side(replace(WORKLOADS["tiny"], pool_blocks=64))
    rates = []
    peers = scaled(16, least=2)
    with ExitStack() as stack:
        crowds, addresses = _crowds(stack, source, peers, 1)
        reader = stack.enter_context(Reader(Side(WORKLOADS["tiny"]), source, Host()))
        reader.connect(addresses, Way())
        for _ in range(1 + 3):  # the first run warms up
            by_peer = [crowd.run(Crowd.offer, scaled(300)) for crowd in crowds]
            offers = list(itertools.chain(*zip(*by_peer, strict=True)))
            before = _cpu_seconds(crowds)
            rates.append(len(offers) / _pull_all(reader, offers))
            here, there = (_cpu_seconds(crowds) - before) / len(offers)
    detail = f"median of 3 runs of {len(offers)} pulls of {size(source.workload.pull_bytes)}"
    detail += f"; CPU for each: {duration(here)} on the decode side, {duration(there)} on the other"
    name = f"small pulls, {peers} peers, {IN_FLIGHT} in flight"
    yield Figure(name, median(rates[1:]), "/s", detail)


def _tenfold(what, count, trial):
    """How time and memory grow from `count` things to ten times as many.

    `trial(n)` is a context manager that prepares for n things, and yields the function to measure.
    """
    seconds = {count: [], 10 * count: []}
    memory = {}
    for n in [count] + [count, 10 * count] * 3:
        with trial(n) as work:
            started = time.perf_counter()
            work()
            seconds[n].append(time.perf_counter() - started)
    for n in seconds:
        with trial(n) as work:
            tracemalloc.start()
            work()
            memory[n] = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
    times = [median(each[-3:]) for each in seconds.values()]
    for name, (few, many), text in (("time", times, duration), ("memory", memory.values(), size)):
        detail = f"{text(few)} for {count}, {text(many)} for {10 * count}"
        if name == "memory":
            detail += "; the peak of the Python heap"
        yield Figure(f"ten times the {what}: {name}", many / few, "x", detail)


def blocks(scaled):
    """One pull of many small blocks, as the decode process sees it."""
    count = scaled(2000)
    side = Side(
        Workload(
            "many",
            layers=2,
            kv_heads=1,
            head_dims=(32, 32),
            block_size=16,
            pool_blocks=40 * count,
            pull_blocks=10 * count,
        )
    )
    ids = routes(side, side)
    with ExitStack() as stack:
        prompt, reader = decode_here(stack, side)

        @contextmanager
        def trial(n):
            src, dst = (each[:n] for each in next(ids))
            (ticket,) = prompt.offer([src])
            yield lambda: finish(reader.agent.pull(ticket, into=dst))
            reader.kv.check(src, dst)

        yield from _tenfold("blocks", count, trial)


def offers(scaled):
    """Making many offers of 16 blocks, all open at once, then revoking and releasing them."""
    cache = _ONE_LAYER.allocate().cache
    src = list(range(16))

    @contextmanager
    def trial(n):
        def work():
            for name in map(str, range(n)):
                agent.offer(name, src, len(src) * cache.block_size)
            for name in map(str, range(n)):
                agent.revoke(name)
            if len(agent.released()) != n:
                raise RuntimeError("some offers were not released")

        with pdkv.PromptAgent(cache) as agent:
            yield work

    yield from _tenfold("open offers", scaled(2000), trial)


def peers(scaled):
    """Linking, as the decode process sees it. Then 512 links, and a pull over each."""
    processes = scaled(8)
    with ExitStack() as stack:
        crowds, addresses = _crowds(stack, _ONE_LAYER, processes, scaled(64, least=10))
        addresses.sort(key=hash)  # shuffled, so that the first few are spread over the processes
        reader = stack.enter_context(Reader(_ONE_LAYER, _ONE_LAYER, Host()))

        @contextmanager
        def trial(n):
            reader.connect([], Way())
            yield lambda: reader.agent.link(addresses[:n])

        yield from _tenfold("peers", len(addresses) // 10, trial)
        reader.connect([], Way())
        started = time.perf_counter()
        reader.agent.link(addresses, atomic=False)
        linking = time.perf_counter() - started
        linked = len(reader.agent.links)
        tickets = [offer for crowd in crowds for offer in crowd.run(Crowd.offer, 1)]
        pulling = _pull_all(reader, tickets)
    detail = f"in {duration(linking)}; then a pull from each, in {duration(pulling)}"
    yield Figure("peers linked", linked, f"of {len(addresses)}", detail)
