"""Many pulls, peers, blocks and offers."""

import itertools
import resource
import time
import tracemalloc
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from statistics import median

import numpy as np
from msgspec.structs import replace

import pdkv
from figures import Figure
from pdkv.tools.bench.tables import duration, size
from pdkv.tools.rig.child import Child
from pdkv.tools.rig.decode import Reader, Way
from pdkv.tools.rig.pool import Pool
from pdkv.tools.rig.prompt import Host, Offering
from pdkv.tools.rig.workloads import WORKLOADS, Side, Workload
from rows.waiting import cpu_seconds, decode_here, finish

IN_FLIGHT = 256
_SPECK = Side(replace(WORKLOADS["tiny"], layers=1))


class Crowd:
    """Prompt agents that share one process and one cache."""

    def __init__(self, side, count):
        self._pool = Pool(side).fill()
        self._agents = [pdkv.PromptAgent(self._pool.cache) for _ in range(count)]
        self._names = map(str, itertools.count())
        self._ids = side.walk(1)

    def addresses(self):
        return [agent.address for agent in self._agents]

    def offer(self, each):
        """That many (ticket, blocks) from each agent."""
        offers, tokens = [], self._pool.side.workload.tokens
        for agent in self._agents:
            agent.released()
            for src in itertools.islice(self._ids, each):
                offers.append((agent.offer(next(self._names), src, tokens).to_dict(), src))
        return offers


def _crowds(stack, side, processes, each):
    """The children, and the address of every agent."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    make = partial(Crowd, side, each)
    crowds = [stack.enter_context(Child("prompt", make)) for _ in range(processes)]
    return crowds, [address for crowd in crowds for address in crowd.call(Crowd.addresses)]


def _pull_all(reader, source, offers):
    """Pulls of one block. Each starts when the one IN_FLIGHT before it has ended."""
    agent, window = reader.agent, {}
    started = time.perf_counter()
    for (ticket, src), block in zip(offers, itertools.cycle(range(IN_FLIGHT))):
        if block in window:
            finish(window[block][0])
        window[block] = agent.pull(ticket, into=[block]), src
    for pull, _ in window.values():
        finish(pull)
    seconds = time.perf_counter() - started
    sources = [src[0] for _, src in window.values()]
    reader.pool.check(source, sources, list(window), len(window) * source.block_size)
    return seconds


def _cpu_seconds(crowds):
    return np.array([cpu_seconds(), sum(crowd.call(cpu_seconds) for crowd in crowds)])


def rate(scaled):
    """One-block pulls from 16 prompt processes, whose offers are made beforehand."""
    source, rates = Side(replace(WORKLOADS["tiny"], pool_blocks=64)), []
    peers = scaled(16, least=2)
    with ExitStack() as stack:
        crowds, addresses = _crowds(stack, source, peers, 1)
        reader = stack.enter_context(closing(Reader(Side(WORKLOADS["tiny"]), source, Host())))
        reader.connect(addresses, Way())
        for _ in range(1 + 3):
            by_peer = [crowd.call(Crowd.offer, scaled(300)) for crowd in crowds]
            offers = list(itertools.chain(*zip(*by_peer, strict=True)))
            before = _cpu_seconds(crowds)
            rates.append(len(offers) / _pull_all(reader, source, offers))
            here, there = (_cpu_seconds(crowds) - before) / len(offers)
    detail = f"median of 3 runs of {len(offers)} pulls of {size(source.workload.pull_bytes)}"
    detail += f"; CPU for each: {duration(here)} on the decode side, {duration(there)} on the other"
    name = f"small pulls, {peers} peers, {IN_FLIGHT} in flight"
    yield Figure(name, median(rates[1:]), 5000, "/s", True, detail)


def _tenfold(what, count, trial):
    """`trial(n)` is a context manager around the work, which it gives as a function."""
    seconds, memory = {count: [], 10 * count: []}, {}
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
        detail += "; the peak of the Python heap" if name == "memory" else ""
        yield Figure(f"ten times the {what}: {name}", many / few, 11, "x", detail=detail)


def blocks(scaled):
    """One pull of many small blocks, as the decode process sees it."""
    count = scaled(2000)
    side = Side(Workload("many", 2, 1, (32, 32), 16, 40 * count, 10 * count))
    ids = zip(side.walk(1), side.walk(2), strict=True)
    with ExitStack() as stack:
        prompt, reader = decode_here(stack, side)

        @contextmanager
        def trial(n):
            src, dst = (each[:n] for each in next(ids))
            (ticket,) = prompt.ranks[0].call(Offering.offer, [src], n * side.block_size)
            yield lambda: finish(reader.agent.pull(ticket, into=dst))
            reader.pool.check(side, src, dst, n * side.block_size)

        yield from _tenfold("blocks", count, trial)


def offers(scaled):
    """Making that many offers of 16 blocks, all open at once, then revoking and releasing them."""
    cache, src = Pool(_SPECK).cache, list(range(16))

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
        crowds, addresses = _crowds(stack, _SPECK, processes, scaled(64, least=10))
        addresses.sort(key=hash)  # so that a few of them are spread over the processes too
        reader = stack.enter_context(closing(Reader(_SPECK, _SPECK, Host())))

        @contextmanager
        def trial(n):
            reader.connect([], Way())
            yield lambda: reader.agent.link(addresses[:n])

        yield from _tenfold("peers", len(addresses) // 10, trial)
        reader.connect([], Way())
        started = time.perf_counter()
        reader.agent.link(addresses, atomic=False)
        linking, linked = time.perf_counter() - started, len(reader.agent.links)
        tickets = [offer for crowd in crowds for offer in crowd.call(Crowd.offer, 1)]
        pulling = _pull_all(reader, _SPECK, tickets)
    detail = f"in {duration(linking)}; then a pull from each, in {duration(pulling)}"
    yield Figure("peers linked", linked, len(addresses), "", True, detail)
