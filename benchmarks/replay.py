"""Replays a request trace on Ascend links: pdkv's default beside direct reads only. Modelled.

TRACE has a JSON object on each line, with `timestamp` in milliseconds and `input_length` in tokens.
The engines and the links are link_fill.py's scale model. No NPU is used.

The trace's times are scaled so that the bytes offered each second are --load of the link's peak.
Every pull starts on time, however many are running, unless the decode cache of 256 GiB is full:
then the request is turned away. A time runs from pull() to the result. A request that did not
complete counts as slower than all that did, and a percentile that falls on one reads "failed".
"Carried" is the completed pulls' share of the peak, up to the last result. Where it is well under
the load, the link is overloaded, and the times would be longer still in a longer run.
"""

import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import click

import pdkv
from builds import TODAY, Build
from figures import json_option, number, print_markdown, write_json
from modelled import CACHE_BYTES, Engines, profile_option
from pdkv.tools.rig import machine
from pdkv.tools.rig.engine import ACTIVITIES
from traces import read_trace
from workers.link import Profile
from workers.modelled import NO_BLOCKS
from workers.scaled import MODELS, SCALE, ScaledShape

BLOCK_TOKENS = 128
DECODE_CACHE_BYTES = 256 << 30  # far more than a device has, so that the link is what limits
PATHS = ("auto", "direct")
STALLS = 3
POLICY = pdkv.Policy()
COLUMNS = {
    "modelled_share_carried": "Carried",
    "modelled_median_ms": "Median, ms",
    "modelled_p99_ms": "99th percentile, ms",
    "completed": "Completed",
    "refused": "Refused",
    "failed": "Failed",
    "no_blocks": "No blocks",
    "modelled_median_of_completed_ms": "Median of completed, ms",
}


def blocks_of(request):
    return math.ceil(request.input_length / BLOCK_TOKENS)


def scaled_tokens(tokens, block_size):
    """The length that fills as many blocks of `block_size`. A part-full last block stays so."""
    full, rest = divmod(tokens, BLOCK_TOKENS)
    return full * block_size + min(math.ceil(rest * block_size / BLOCK_TOKENS), block_size - 1)


def arrival_seconds(requests, block_bytes, bytes_per_second):
    """The trace's own times, all scaled alike, so that its blocks are offered at this rate."""
    span = sum(map(blocks_of, requests)) * block_bytes / bytes_per_second
    first = requests[0].timestamp
    last = requests[-1].timestamp
    return [(request.timestamp - first) / (last - first) * span for request in requests]


def replay(requests, times, model, profile, *, path, engine, timeout, stall):
    """The outcomes on a new pair of engines. All the offers are made before the clock starts."""
    blocks = [blocks_of(request) for request in requests]
    usual = CACHE_BYTES // model.block_bytes
    # Offers share the prompt side's blocks, so that cache need only hold the longest.
    shape = ScaledShape(model, max(usual, 2 * max(blocks)))
    backlog = min(sum(blocks), DECODE_CACHE_BYTES // model.block_bytes)
    lease = times[-1] + timeout + 60
    with ExitStack() as stack:
        engines = Engines(
            stack,
            Build(TODAY),
            shape,
            profile,
            path=path,
            decode_shape=replace(shape, num_blocks=max(shape.num_blocks, backlog)),
            lease=lease,
            policy={"max_hold": max(lease, POLICY.max_hold)},
        )
        engines.warm_up(usual // 4)
        tickets = engines.prompt.offer(
            [engines.scattered(1, count)[0] for count in blocks],
            lengths=[scaled_tokens(each.input_length, shape.block_size) for each in requests],
        )
        engines.set_activity(engine)
        stalls = [(times[-1] * (n + 1) / (STALLS + 1), stall) for n in range(STALLS) if stall]
        arrivals = list(zip(times, tickets, blocks, strict=True))
        outcomes, _ = engines.decode.open_loop(arrivals, timeout, stalls)
    return outcomes


def percentile_ms(seconds, percent, count):
    """A percentile of `count` pulls, of which only those in `seconds` completed.

    The others count as slowest. Returns None if the percentile falls on one of them.
    """
    place = math.ceil(percent * count / 100)
    return sorted(seconds)[place - 1] * 1e3 if 0 < place <= len(seconds) else None


def summary(outcomes, block_seconds):
    """`block_seconds` is the time of one block at the link's peak."""
    count = len(outcomes)
    statuses = Counter(each.status for each in outcomes)
    completed = [each for each in outcomes if each.status == "SUCCESS"]
    seconds = [each.ended - each.started for each in completed]
    at_peak = sum(each.blocks for each in completed) * block_seconds
    return {
        "pulls": count,
        "modelled_share_carried": at_peak / max(each.ended for each in outcomes),
        "modelled_median_ms": percentile_ms(seconds, 50, count),
        "modelled_p99_ms": percentile_ms(seconds, 99, count),
        "modelled_median_of_completed_ms": percentile_ms(seconds, 50, len(seconds)),
        "completed": len(seconds),
        "refused": statuses["LINK_BUSY"],
        "failed": count - len(seconds) - statuses["LINK_BUSY"] - statuses[NO_BLOCKS],
        "no_blocks": statuses[NO_BLOCKS],
        "statuses": statuses,
        "start_delay_p99_ms": percentile_ms([x.started - x.due for x in outcomes], 99, count),
        "requests": [each._asdict() for each in sorted(outcomes, key=lambda each: each.started)],
    }


def print_results(results):
    rows = []
    for each in results:
        link = f"`{each['profile']}`" if each["path"] == PATHS[0] else ""
        figures = ["failed" if each[key] is None else number(each[key]) for key in COLUMNS]
        rows.append([link, each["path"], *figures])
    print_markdown(["Modelled link", "Path", *COLUMNS.values()], rows)
    delay = max(each["start_delay_p99_ms"] for each in results)
    click.echo(f"\nIn every run, 99 in 100 pulls started within {number(delay)} ms of their time.")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("trace", type=click.Path(path_type=Path))
@profile_option
@click.option("-m", "--model", type=click.Choice(["gqa", "mla"]), default="gqa")
@click.option("-e", "--engine", type=click.Choice(list(ACTIVITIES)), default="stepping")
@click.option("--load", type=click.FloatRange(0.01, 10), default=0.7, help="Of the link's peak.")
@click.option("--requests", "most", type=click.IntRange(2, 50_000), default=800, help="The first.")
@click.option(
    "--timeout", type=click.FloatRange(0.01, 60), default=POLICY.pull_timeout, help="Of each pull."
)
@click.option(
    "--stall",
    metavar="SECONDS",
    # The library would end a longer call with TIMEOUT, which the model does not do.
    type=click.FloatRange(0, POLICY.call_timeout, max_open=True),
    default=0,
    help=f"Stop the link for this long, {STALLS} times in each run.",
)
@json_option()
def main(trace, profiles, model, engine, load, most, timeout, stall, json_to):
    requests = read_trace(trace, most)
    heading = machine.heading()
    results = []
    for name in profiles:
        profile = Profile.named(name)
        times = arrival_seconds(requests, MODELS[model].block_bytes, load * profile.peak)
        for path in PATHS:
            click.echo(f"{name}, {path}: {times[-1]:.1f} s of arrivals ...", err=True)
            outcomes = replay(
                requests,
                times,
                MODELS[model],
                profile,
                path=path,
                engine=engine,
                timeout=timeout,
                stall=stall,
            )
            case = {"profile": name, "path": path, "arrival_seconds": times[-1]}
            results.append(case | summary(outcomes, MODELS[model].block_bytes / profile.peak))
    stalls = f", {STALLS} stalls of {stall:g} s" if stall else ""
    click.echo(
        f"{len(requests)} requests of {model} at {load:.0%} of the link's peak, {engine} engines, "
        f"timeouts of {timeout:g} s{stalls} (modelled, no NPU)\n"
    )
    print_results(results)
    if json_to:
        write_json(
            json_to,
            heading,
            modelled=True,
            scale=SCALE,
            copier="torch",
            trace=trace.name,
            model=model,
            engine=engine,
            load=load,
            timeout=timeout,
            stall_seconds=stall,
            tokens=sum(request.input_length for request in requests),
            results=results,
        )


if __name__ == "__main__":
    main()
