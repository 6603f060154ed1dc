"""pdkv, NIXL, Mooncake, plain pyzmq and this host's limits, taking turns in one run.

It installs the peers into .venv-peers, and runs in a network namespace of its own. It needs about
13 GiB of memory. These are CPU figures: the peers' home ground is RDMA.
"""

import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from importlib import metadata
from pathlib import Path
from statistics import median

import click
from msgspec.structs import replace

import pdkv.sim
from builds import against
from figures import (
    Figure,
    chart_option,
    json_option,
    number,
    print_figures,
    print_table,
    write_json,
)
from pdkv.tools.bench.measure import rate
from pdkv.tools.bench.tables import GIB
from pdkv.tools.rig import machine
from pdkv.tools.rig.decode import Way
from pdkv.tools.rig.pair import Pair
from pdkv.tools.rig.workloads import WORKLOADS, Side
from peers import environment, limits, mooncake, nixl, zeromq
from peers.base import PeerPair
from workers.real import Engines

COMPARED = ("llama8b", "tp8-small", "mla")
PEERS = ("NIXL", "Mooncake", "pyzmq")
LIMITS = ("limit, 1 thread", "limit, 2 threads")
CONTENDERS = ("pdkv", *PEERS, *LIMITS)


def start(stack, workload, transports, program, left_out):
    """Maps (transports, contender, variant) to a function that takes a sample of some seconds."""
    entrants = {}
    for transport in transports:
        pair = Pair(stack, Side(workload, shared=transport == "shm"))
        pair.connect(Way(transport))
        pair.warm_up()
        entrants[(transport,), "pdkv", ""] = lambda seconds, pair=pair: pair.sample(seconds).seconds
        limit = limits.Limit(stack, program, transport, workload)
        for threads, contender in enumerate(LIMITS, start=1):
            for index, variant in enumerate(limits.VARIANTS[transport]):
                entrants[(transport,), contender, variant] = partial(limit.sample, threads, index)
    if transports == ("tcp",):
        peers = {
            ("NIXL", "256 KiB segments"): partial(nixl.tcp, segment="256k"),
            ("NIXL", "1 MiB segments"): partial(nixl.tcp, segment="1m"),
            ("Mooncake", ""): mooncake.tcp,
            ("pyzmq", ""): lambda stack, workload: PeerPair(stack, zeromq.Gathered, workload),
        }
    else:  # NIXL has one way on a host, wherever the memory came from
        peers = {
            ("NIXL", "one thread"): nixl.same_host,
            ("NIXL", "num_threads=2"): partial(nixl.same_host, threads=2),
        }
    for (contender, variant), make in peers.items():
        if contender not in left_out:
            entrants[transports, contender, variant] = make(stack, workload).sample
    return entrants


def heat(workload, transports, program, left_out, rounds, seconds):
    """Measure every contender that can run over `transports`. Each takes a sample a round."""
    rates = defaultdict(list)
    with ExitStack() as stack:
        entrants = start(stack, workload, transports, program, left_out)
        for _ in range(rounds):
            for key, sample in entrants.items():
                rates[key].append(rate(workload.pull_bytes, sample(seconds)))
    return [
        {
            "workload": workload.name,
            "transport": transport,
            "contender": contender,
            "variant": variant,
            "bytes_per_second": median(samples),
            "sample_bytes_per_second": samples,
        }
        for (over, contender, variant), samples in rates.items()
        for transport in over
    ]


def beside_commit(builds, workload, transport, rounds, seconds):
    """Time today's build and an earlier one in turns, with the same engines around both."""
    lap = workload.pool_blocks // workload.pull_blocks

    def sample(engines):
        times = []
        while sum(times) < seconds:
            times += engines.decode.in_batches(engines.jobs(lap), 1)
        return rate(workload.pull_bytes, times)

    with ExitStack() as stack:
        pairs = [Engines(stack, build, workload, transport) for build in builds]
        for pair in pairs:
            sample(pair)  # links, and maps the peer's memory
        turns = [[sample(pair) for pair in pairs] for _ in range(rounds)]
    today, earlier = zip(*turns, strict=True)
    return {
        "workload": workload.name,
        "transport": transport,
        "commit": builds[1].name,
        "ratio": median(ours / theirs for ours, theirs in turns),
        "sample_bytes_per_second": today,
        "commit_sample_bytes_per_second": earlier,
    }


def print_beside_commit(cases):
    keys = ("sample_bytes_per_second", "commit_sample_bytes_per_second")
    rows = [
        [
            each["transport"],
            each["workload"],
            *(number(median(each[key]) / GIB) for key in keys),
            f"{each['ratio']:.2f}",
        ]
        for each in cases
    ]
    print_table(["GiB/s over", "workload"], ["today", cases[0]["commit"], "ratio"], rows)


def best_of(results):
    """For each workload and transport, each contender's rate in its best variant."""
    best = defaultdict(dict)
    for each in sorted(results, key=lambda each: each["bytes_per_second"]):
        best[each["workload"], each["transport"]][each["contender"]] = each["bytes_per_second"]
    return {
        (workload, transport): best[workload, transport]
        for transport in ("shm", "cma", "tcp")
        for workload in COMPARED
        if (workload, transport) in best
    }


def ratios(best):
    for (workload, transport), rates in best.items():
        name = f"{transport}, {workload}"
        ours, limit = rates["pdkv"], rates[LIMITS[-1]]
        if "NIXL" in rates:
            detail = f"the two-thread limit is {limit / rates['NIXL']:.1f} x"
            yield Figure(f"{name}: times NIXL", ours / rates["NIXL"], "x", detail)
        if "Mooncake" in rates:
            yield Figure(f"{name}: times Mooncake", ours / rates["Mooncake"], "x")
        yield Figure(f"{name}: of the two-thread limit", 100 * ours / limit, "%")


def _version(package):
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("-w", "--workload", multiple=True, type=click.Choice(COMPARED))
@click.option("--rounds", type=click.IntRange(1), default=5)
@click.option("--seconds", type=click.FloatRange(0, min_open=True), default=0.3, help="A sample.")
@click.option("--layers", type=click.IntRange(1), help="Fewer layers, to try the script.")
@click.option("--installed", is_flag=True, help="Install nothing: run the peers that are here.")
@click.option("--no-peers", is_flag=True, help="Leave out NIXL, Mooncake and pyzmq.")
@against
@json_option("build/compare.json")
@chart_option("build/compare.svg")
def main(workload, rounds, seconds, layers, installed, no_peers, builds, json_to, chart_to):
    if not environment.has_restarted():
        environment.restart(sys.executable if installed or no_peers else environment.install())
    if environment.is_isolated():
        environment.prepare_namespace()
    import chart  # matplotlib may be only in the peers' environment

    obstacles = {"NIXL": nixl.obstacle(), "Mooncake": mooncake.obstacle(), **pdkv.sim.transports()}
    if no_peers:
        obstacles |= dict.fromkeys(PEERS, "--no-peers was given")
    left_out = {name: why for name, why in obstacles.items() if why}
    heats = [tuple(t for t in ways if t not in left_out) for ways in (("shm", "cma"), ("tcp",))]
    heading = machine.heading()
    results = []
    beside = []
    with tempfile.TemporaryDirectory() as folder:
        program = limits.build(folder)
        for name in dict.fromkeys(workload or COMPARED):
            sized = replace(WORKLOADS[name], layers=layers or WORKLOADS[name].layers)
            for transports in filter(None, heats):
                click.echo(f"{name} over {' and '.join(transports)} ...", err=True)
                results += heat(sized, transports, program, left_out, rounds, seconds)
                if len(builds) > 1:
                    beside += [beside_commit(builds, sized, t, rounds, seconds) for t in transports]

    best = best_of(results)
    figures = list(ratios(best))
    rows = [
        [*case[::-1], *(number(rates[c] / GIB) if c in rates else "-" for c in CONTENDERS)]
        for case, rates in best.items()
    ]
    print_table(["GiB/s over", "workload"], CONTENDERS, rows)
    print_figures(figures)
    if beside:
        print_beside_commit(beside)
    for name, why in left_out.items():
        click.echo(f"{name} was left out: {why}")
    packages = [*(peer.partition("==")[0] for peer in environment.PEERS), "pyzmq"]
    write_json(
        json_to,
        heading,
        figures,
        versions={package: _version(package) for package in packages},
        congestion_control=Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip(),
        rounds=rounds,
        sample_seconds=seconds,
        layers=layers,
        left_out=left_out,
        results=results,
        against=beside,
    )
    chart.draw(best, heading["machine"], chart_to)
    click.echo(f"Wrote {json_to} and {chart_to}")


if __name__ == "__main__":
    main()
