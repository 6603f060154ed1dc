"""How long a small pull takes: alone, and behind a large one."""

import random
import time
from contextlib import ExitStack
from statistics import median, quantiles

from msgspec.structs import replace

from figures import Figure
from pdkv.tools.bench.tables import duration, size
from pdkv.tools.rig.child import Child
from pdkv.tools.rig.decode import Reader, Way
from pdkv.tools.rig.pair import Pair
from pdkv.tools.rig.prompt import Host, LocalPrompt
from pdkv.tools.rig.workloads import WORKLOADS, Side, routes
from peers import nixl, zeromq


def one_gibibyte(scaled):
    """Pulls of 1 GiB, from a pool with room for small ones beside them."""
    llama = WORKLOADS["llama8b"]
    return Side(replace(llama, layers=scaled(llama.layers), pool_blocks=528, pull_blocks=512))


def decode_here(stack, side):
    """A prompt engine in a child, and a reader in this process that is linked to it."""
    prompt = LocalPrompt(stack, side, Host())
    reader = stack.enter_context(Reader(side, side, Host()))
    reader.connect([prompt.address], Way())
    return prompt, reader


def finish(pull):
    pull.result().raise_for_status()
    return pull.result()


def cpu_seconds(_=None):
    """The CPU time of this process. It ignores an argument, so that `Child.run` can run it."""
    return time.process_time()


def latency(scaled):
    """One block, beside a bare ZeroMQ round trip and NIXL's bare read."""
    tiny = WORKLOADS["tiny"]
    count = scaled(300)
    pulls = []
    trips = []
    reads = []
    with ExitStack() as stack:
        echo = stack.enter_context(Child("echo", zeromq.echo))
        pair = Pair(stack, Side(tiny))
        transport = pair.connect(Way())
        pair.warm_up()
        address = echo.run(str)
        peer = None if nixl.obstacle() else nixl.same_host(stack, tiny)
        for _ in range(5):
            pulls += pair.pull(count).seconds
            trips += zeromq.round_trips(address, count)
            if peer:
                reads += peer.sample(0.05)
    read = f"NIXL's read of {duration(median(reads))}" if reads else "no NIXL (use .venv-peers)"
    detail = (
        f"over {transport}, p99 {duration(quantiles(pulls, n=100, method='inclusive')[-1])}; "
        f"beside a bare round trip of {duration(median(trips))} and {read}"
    )
    yield Figure("one-block pull, median", median(pulls) * 1e6, "µs", detail)


def behind(scaled):
    """One block, started at a random moment of a 1 GiB pull over the same link."""
    side = one_gibibyte(scaled)
    dice = random.Random(1)
    large_routes = routes(side, side)
    alone = []
    beside = []
    large_seconds = []
    with ExitStack() as stack:
        prompt, reader = decode_here(stack, side)
        agent = reader.agent

        def time_small(ticket, into):
            started = time.perf_counter()
            finish(agent.pull(ticket, into=into))
            return time.perf_counter() - started

        for turn in range(3 + scaled(40, least=4)):
            src, dst = next(large_routes)
            spare = [min(set(range(side.num_blocks)) - set(dst))]
            (ticket,) = prompt.offer([src])
            first, second = prompt.offer([[0], [1]])
            lone = time_small(first, spare)
            large = agent.pull(ticket, into=dst)
            time.sleep(dice.random() * min(large_seconds, default=0) / 2)
            waited = time_small(second, spare)
            large_seconds.append(finish(large).seconds)
            if turn >= 3:  # by now the size of a wave has settled
                alone.append(lone)
                beside.append(waited)
        reader.kv.check(src, dst)
        reader.kv.check([1], spare)
        # Each turn also had two small pulls, of one wave each.
        waves = sum(agent.stats()["waves"].values()) / len(large_seconds) - 2
    wait = max(0.0, quantiles(beside, n=20, method="inclusive")[-1] - median(alone))
    detail = (
        f"median {duration(median(beside))}, worst {duration(max(beside))}, alone "
        f"{duration(median(alone))}; {size(side.workload.pull_bytes)} took "
        f"{duration(median(large_seconds))} in {waves:.1f} waves"
    )
    yield Figure("wait behind a large pull, p95", wait * 1e3, "ms", detail)
