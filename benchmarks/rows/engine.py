"""What pdkv takes from the engine that it lives in."""

import contextlib
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from statistics import median

from msgspec.structs import replace

from figures import Figure
from pdkv.tools.bench.tables import GIB, duration, size
from pdkv.tools.rig.child import Child
from pdkv.tools.rig.decode import Reader, Way
from pdkv.tools.rig.engine import Job
from pdkv.tools.rig.pair import Pair
from pdkv.tools.rig.prompt import Host, start_prompt_rank
from pdkv.tools.rig.workloads import WORKLOADS, Side, routes
from rows.waiting import cpu_seconds, decode_here, finish, one_gibibyte

_BURST = 16


def _timed(times, method, *args, **kwargs):
    started = time.perf_counter()
    value = method(*args, **kwargs)
    times.append(time.perf_counter() - started)
    return value


def caller(scaled):
    """What offer(), pull() and released() take on the caller's thread, for 128 blocks.

    The peer is in another process. Each method is timed after a wait, when the CPU's caches are
    cold as they are in an engine, and also in a burst.
    """
    side = Side(replace(WORKLOADS["tiny"], layers=1, pool_blocks=_BURST * 128, pull_blocks=128))
    blocks = routes(side, side)
    tokens = side.workload.tokens
    alone = {"offer": [], "pull": [], "released": []}
    burst = {"offer": [], "pull": [], "released": []}
    # Each batch is where its times go, and its blocks. One lap of the cache is spent on batches of
    # one, and the next on one burst.
    batches = []
    for _ in range(scaled(20)):
        batches += [(alone, [next(blocks)]) for _ in range(_BURST)]
        batches.append((burst, list(itertools.islice(blocks, _BURST))))
    with ExitStack() as stack:
        engine = stack.enter_context(start_prompt_rank(side, Host()))
        prompt = engine.agent
        child = stack.enter_context(Child("decode", partial(Reader, side, side, Host())))
        child.run(Reader.connect, [prompt.address], Way())
        for times, batch in batches:
            jobs = []
            for src, dst in batch:
                ticket = _timed(times["offer"], prompt.offer, engine.new_request_id(), src, tokens)
                jobs.append(Job(ticket.to_dict(), src, dst))
            child.run(Reader.sample, jobs)
            if len(_timed(times["released"], prompt.released)) != len(batch):
                raise RuntimeError("an offer had not been released when its pull ended")
            times["released"][-1] /= len(batch)
        child.run(Reader.check)
    with ExitStack() as stack:
        prompt, reader = decode_here(stack, side)
        for times, batch in batches:
            tickets = prompt.offer([src for src, _ in batch])
            pulls = [
                _timed(times["pull"], reader.agent.pull, ticket, into=dst)
                for ticket, (_, dst) in zip(tickets, batch, strict=True)
            ]
            for pull in pulls:
                finish(pull)
        src, dst = batch[-1]
        reader.kv.check(src, dst)
    for name, each in alone.items():
        detail = f"after a wait; {duration(median(burst[name]))} each in a burst of {_BURST}"
        yield Figure(f"{name}(), 128 blocks, median", median(each) * 1e6, "µs", detail)


def _step():
    """Some microseconds of pure Python."""
    total = 0
    for number in range(1000):
        total += number * number


def _step_until(done):
    """Take steps until `done()`. Returns their number and the seconds."""
    steps = 0
    started = time.perf_counter()
    while not done():
        _step()
        steps += 1
    return steps, time.perf_counter() - started


def _share_kept(done):
    """Run Python on this thread until `done()`, and then undisturbed for as long again.

    Returns the ratio of the two speeds, and the first run's share of a core and its seconds.
    """
    used = time.thread_time()
    steps, seconds = _step_until(done)
    on_core = (time.thread_time() - used) / seconds
    end = time.perf_counter() + max(seconds, 0.01)
    free_steps, free_seconds = _step_until(lambda: time.perf_counter() > end)
    return steps / seconds / (free_steps / free_seconds), on_core, seconds


def _set_cores(cores):
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


def busy(scaled):
    """A thread that starts a 1 GiB pull, and runs Python until the pull is done."""
    side = one_gibibyte(scaled)
    cores = os.sched_getaffinity(0)
    blocks = routes(side, side)
    one_core = []
    beside = []
    bare = []
    with ExitStack() as stack:
        prompt, reader = decode_here(stack, side)
        copier = stack.enter_context(ThreadPoolExecutor(1))
        reader.memcpy(1)

        def start():
            src, dst = next(blocks)
            (ticket,) = prompt.offer([src])
            return time.perf_counter(), reader.agent.pull(ticket, into=dst), src, dst

        for _ in range(3):
            finish(start()[1])
        for _ in range(scaled(40, least=2)):
            _set_cores({min(cores)})
            started, pull, _, _ = start()
            finish(pull)
            one_core.append(time.perf_counter() - started)
            _set_cores(cores)

            copying = copier.submit(reader.memcpy, 1)
            bare.append(_share_kept(copying.done)[0])
            copying.result()

            _, pull, src, dst = start()
            beside.append(_share_kept(pull.done))
            finish(pull)
        reader.kv.check(src, dst)
    nbytes = side.workload.pull_bytes
    kept, on_core, seconds = map(median, zip(*beside, strict=True))
    detail = f"it had a core and the GIL for {on_core:.0%} of the time; beside one bare memcpy of "
    detail += f"the same size it keeps {median(bare):.0%}"
    yield Figure("a busy Python thread keeps", 100 * kept, "%", detail)
    rates = [f"{nbytes / each / GIB:.1f} GiB/s" for each in (seconds, median(one_core))]
    detail = f"{size(nbytes)} at {rates[0]}; {rates[1]} when alone and held to one core"
    share = 100 * median(one_core) / seconds
    yield Figure("a large pull beside it keeps", share, "%", detail)


def idle(scaled):
    """The CPU time of both processes of a linked pair, heartbeats and all."""
    seconds = scaled(10)
    with ExitStack() as stack:
        pair = Pair(stack, Side(replace(WORKLOADS["tiny"], layers=1)))
        pair.connect(Way())
        pair.pull(1)
        time.sleep(0.2)
        children = [*pair.prompt.ranks, pair.reader]
        before = sum(child.run(cpu_seconds) for child in children)
        time.sleep(seconds)
        used = sum(child.run(cpu_seconds) for child in children) - before
    detail = f"{duration(used)} of CPU in {seconds} s"
    yield Figure("idle linked pair, of a core", 100 * used / seconds, "%", detail)
