"""The share of an Ascend link's peak that whole pulls reach beside an engine's Python. Modelled.

Both sides are real agents in processes of their own, at 1/64 of the real size, and the link is a
model that moves no bytes. No NPU is used. A share is the time that the bytes would take at the
link's peak, over the time from pull() to the last result. Each cell drops its slowest round.
"""

import itertools
import random
from contextlib import ExitStack
from pathlib import Path
from statistics import mean

import click

from builds import against
from figures import print_table, write_json
from pdkv.rig import machine
from pdkv.rig.workloads import WORKLOADS
from workers.link import SCALE, STAGING_BYTES, peak, scaled_shape
from workers.modelled import Decode
from workers.sides import ENGINES, Prompt, Rank

PROFILES = ("a2-roce", "a2-roce-hixl_cs", "a3-hccs")
MORE_PROFILES = ("a3-hccs-hixl_cs", "a3-roce", "a3-roce-hixl_cs")
JOBS = {"256MiB": (1, 256 << 20), "2GiB": (1, 2 << 30), "8x256MiB": (8, 256 << 20)}
CACHE_BYTES = 4 << 30
PARTS = {
    "reading_seconds": "reading",
    "before_first_read_seconds": "idle before the first read",
    "between_reads_seconds": "between reads",
    "after_last_read_seconds": "after the last",
    "late_return_seconds": "calls' late returns",
}


class Engines:
    """A prompt engine and a decode engine of one build, with a modelled link between them."""

    def __init__(self, stack, build, profile, workload, ranks):
        self._block_bytes = sum(workload.page_bytes)
        self._blocks = CACHE_BYTES // self._block_bytes
        self._peak, self._random = peak(profile), random.Random(0)
        shape = scaled_shape(workload) | {"num_blocks": self._blocks}
        self._decode = build.start(stack, Decode, shape, profile)
        self._sides = [self._decode]
        if ranks:
            rank = build.start(stack, Rank, shape, staging_bytes=STAGING_BYTES)
            self._sides.append(rank)
            self._prompt = build.start(stack, Prompt, shape, ranks=[rank.address])
        else:
            self._prompt = build.start(stack, Prompt, shape, staging_bytes=STAGING_BYTES)
        self._sides.append(self._prompt)
        for _ in range(3):  # pdkv links, and learns what the link costs
            self.sample("idle", "2GiB")

    def _scattered(self, count, blocks):
        ids = self._random.sample(range(self._blocks), count * blocks)
        return [ids[first::count] for first in range(count)]

    def set_engine(self, name):
        for side in self._sides:
            side.set_engine(name)

    def sample(self, engine, job):
        count, nbytes = JOBS[job]
        blocks = nbytes // self._block_bytes
        tickets = self._prompt.offer(self._scattered(count, blocks))
        self.set_engine(engine)
        # An idle engine's thread sees the change, and the pull starts at any point of a step.
        pause = 0.05 + self._random.uniform(0.005, 0.035)
        started, ended, calls = self._decode.together(
            tickets, self._scattered(count, blocks), pause
        )
        self.set_engine("idle")
        return {
            "seconds": ended - started,
            "seconds_at_peak": count * blocks * self._block_bytes / self._peak,
            "calls": len(calls),
            "reads": sum(call.reads for call in calls),
            "reading_seconds": sum(call.end - call.start for call in calls),
            "before_first_read_seconds": calls[0].start - started,
            "between_reads_seconds": sum(b.start - a.end for a, b in itertools.pairwise(calls)),
            "after_last_read_seconds": ended - calls[-1].end,
            "late_return_seconds": sum(call.back - call.end for call in calls),
            "timeline": [
                [call.start - started, call.end - started, call.reads, call.nbytes]
                for call in calls
            ],
        }


def summary(samples):
    ordered = sorted(samples, key=lambda sample: sample["seconds"])
    kept = ordered[:-1] or ordered
    means = {key: mean(each[key] for each in kept) for key in kept[0] if key != "timeline"}
    return {
        "modelled_share_of_peak": means["seconds_at_peak"] / means["seconds"],
        **means,
        "sample_seconds": [sample["seconds"] for sample in samples],
        "timeline": kept[len(kept) // 2]["timeline"],
    }


def measure(builds, profile, engines, jobs, workload, ranks, rounds):
    with ExitStack() as stack:
        pairs = [Engines(stack, build, profile, workload, ranks) for build in builds]
        for engine, job in itertools.product(engines, jobs):
            turns = [[pair.sample(engine, job) for pair in pairs] for _ in range(rounds)]
            for build, samples in zip(builds, zip(*turns, strict=True), strict=True):
                cell = {"profile": profile, "engine": engine, "job": job, "build": build.name}
                yield cell | summary(samples)


def print_shares(results, jobs):
    rows = {}
    for each in results:
        row = rows.setdefault((each["profile"], each["engine"], each["build"]), [])
        row.append(f"{each['modelled_share_of_peak']:.2f}")
    click.echo("Share of the link's peak (modelled, no NPU)")
    print_table(["modelled link", "engines", "build"], jobs, [[*k, *v] for k, v in rows.items()])


def print_trace(cell):
    name = ", ".join(cell[key] for key in ("profile", "engine", "job", "build"))
    click.echo(f"{name}: {cell['seconds'] * 1e3:.2f} ms a round (modelled)")
    rows = [
        [part, f"{cell[key] * 1e3:.2f}", f"{cell[key] / cell['seconds']:.0%}"]
        for key, part in PARTS.items()
    ]
    print_table(["the link's time"], ["ms", "share"], rows)
    click.echo(
        f"At the peak, reading would take {cell['seconds_at_peak'] * 1e3:.2f} ms. Late returns are "
        "the wait for a core and the GIL as a call ends; they overlap the other parts."
    )
    rows, last = [], 0
    for start, end, reads, nbytes in cell["timeline"]:
        times = (f"{each * 1e3:.2f}" for each in (start, start - last, end - start))
        rows.append([*times, str(reads), f"{nbytes / (1 << 20):.1f}"])
        last = end
    click.echo("The calls of the median round")
    print_table([], ["at, ms", "idle before, ms", "reading, ms", "reads", "MiB"], rows)


def _some(*names, of):
    return click.option(*names, multiple=True, type=click.Choice(list(of)))


_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


@click.command(help=__doc__, context_settings={"show_default": True})
@_some("-p", "--profile", "profiles", of=PROFILES + MORE_PROFILES)
@_some("-e", "--engine", "engines", of=ENGINES)
@_some("-j", "--job", "jobs", of=JOBS)
@click.option("--shape", type=click.Choice(["llama8b", "mla", "tp8-small"]), default="llama8b")
@click.option("--ranks", is_flag=True, help="The prompt's rank and desk in two processes.")
@click.option("--rounds", type=click.IntRange(1), default=9)
@against
@click.option("--trace", is_flag=True, help="Show where the link is idle, for each chosen cell.")
@click.option("--json", "json_to", type=_FILE)
@click.option("--chart", "chart_to", type=_FILE, help="SVG or PNG.")
def main(profiles, engines, jobs, shape, ranks, rounds, builds, trace, json_to, chart_to):
    if chart_to:
        if chart_to.suffix not in (".svg", ".png"):
            raise click.UsageError("--chart must name an .svg or a .png file")
        import chart  # only a chart needs matplotlib

    engines, jobs = list(dict.fromkeys(engines or ENGINES)), list(dict.fromkeys(jobs or JOBS))
    heading, results = machine.heading(), []
    for profile in dict.fromkeys(profiles or PROFILES):
        click.echo(f"{profile} ...", err=True)
        results += measure(builds, profile, engines, jobs, WORKLOADS[shape], ranks, rounds)
    for cell in results:
        if trace:
            print_trace(cell)
        else:
            del cell["timeline"]
    print_shares(results, jobs)
    if json_to:
        setup = {"modelled": True, "scale": SCALE, "shape": shape, "ranks": ranks, "rounds": rounds}
        write_json(json_to, heading, [], **setup, results=results)
    if chart_to:
        chart.draw_link_fill(results, {each.name: each.label for each in builds}, shape, chart_to)


if __name__ == "__main__":
    main()
