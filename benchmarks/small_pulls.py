"""What a one-block pull costs: its time, how many go in a second, and what an engine loses.

The bytes are real, and go between two processes on this host's CPU.
"""

from contextlib import ExitStack
from statistics import median

import click

from builds import against
from figures import json_option, number, print_table, write_json
from pdkv.tools.rig import machine
from pdkv.tools.rig.workloads import WORKLOADS
from workers.real import Engines

AT_ONCE = 64
EACH_STEP = 8
ROWS = {
    "microseconds": "a one-block pull, median, µs",
    "pulls_per_second": f"pulls a second, {AT_ONCE} at once",
    "step_speed_kept": f"share of its speed that an engine keeps, {EACH_STEP} pulls a step",
    "python_speed_kept": "the same, for the 10 ms of Python in a step of 30 ms",
}


def sample(engines, pulls):
    alone = engines.decode.in_batches(engines.jobs(pulls), 1)
    batches = engines.decode.in_batches(engines.jobs(pulls), AT_ONCE)
    steps = engines.decode.stepping(engines.jobs(pulls // 4), EACH_STEP)
    return {
        "microseconds": median(alone) * 1e6,
        "pulls_per_second": pulls / sum(batches),
        "step_speed_kept": median(free.seconds / beside.seconds for free, beside in steps),
        "python_speed_kept": median(
            free.python_seconds / beside.python_seconds for free, beside in steps
        ),
    }


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--transport", type=click.Choice(["shm", "cma", "tcp"]), default="shm")
@click.option("--rounds", type=click.IntRange(1), default=9)
@click.option("--pulls", type=click.IntRange(AT_ONCE, 1024), default=512, help="In a sample.")
@against
@json_option()
def main(transport, rounds, pulls, builds, json_to):
    heading = machine.heading()
    with ExitStack() as stack:
        pairs = [Engines(stack, build, WORKLOADS["tiny"], transport) for build in builds]
        for pair in pairs:
            sample(pair, pulls)  # links and warms up
        turns = [[sample(pair, pulls) for pair in pairs] for _ in range(rounds)]
    results = []
    for build, samples in zip(builds, zip(*turns, strict=True), strict=True):
        medians = {key: median(each[key] for each in samples) for key in ROWS}
        results.append({"build": build.name, **medians, "samples": samples})
    today, *earlier = results
    ratios = {key: today[key] / each[key] for each in earlier for key in ROWS}
    columns = {each["build"]: each for each in results}
    if ratios:
        columns["ratio"] = ratios
    rows = [[name, *(number(each[key]) for each in columns.values())] for key, name in ROWS.items()]
    print_table([f"over {transport}"], list(columns), rows)
    if json_to:
        write_json(json_to, heading, transport=transport, results=results, ratios=ratios)


if __name__ == "__main__":
    main()
