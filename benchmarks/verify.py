"""What verify="sample" and verify="all" cost, as the ratio of a pull's time to that with "off".

The bytes are real, and go between processes on this host's CPU, which also computes the digests.
"""

from contextlib import ExitStack
from statistics import median

import click

from builds import TODAY, Build
from figures import json_option, number, print_table, write_json
from pdkv.tools.rig import machine
from pdkv.tools.rig.engine import next_jobs
from pdkv.tools.rig.workloads import WORKLOADS, routes
from workers.real import Decode, side_for, start_prompt

MODES = "off", "sample", "all"
_SAMPLE_BYTES = 32 << 20  # small pulls are repeated up to this, in each turn


def measure(workload, transport, rounds):
    """The modes take turns, so that they meet the same noise."""
    side = side_for(workload, transport)
    build = Build(TODAY)
    blocks = routes(side, side)
    pulls = max(1, _SAMPLE_BYTES // workload.pull_bytes)
    with ExitStack() as stack:
        prompt = build.start(stack, start_prompt, side)
        decodes = [build.start(stack, Decode, side, transport, verify=mode) for mode in MODES]

        def median_seconds(decode):
            return median(decode.in_batches(next_jobs(prompt.offer, blocks, pulls), 1))

        for decode in decodes:
            median_seconds(decode)  # links and warms up
        turns = [[median_seconds(decode) for decode in decodes] for _ in range(rounds)]
        stats = [decode.stats() for decode in decodes]
    return [
        {
            "workload": workload.name,
            "verify": mode,
            "share_checked": stats[at]["verified_bytes"] / stats[at]["bytes"],
            "milliseconds": median(turn[at] for turn in turns) * 1e3,
            "ratio": median(turn[at] / turn[0] for turn in turns),
        }
        for at, mode in enumerate(MODES)
    ]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--transport", type=click.Choice(["shm", "cma", "tcp"]), default="shm")
@click.option("--rounds", type=click.IntRange(1), default=9)
@click.option(
    "-w",
    "--workload",
    "names",
    type=click.Choice(list(WORKLOADS)),
    multiple=True,
    default=["tiny", "tp8-small", "llama8b"],
)
@json_option()
def main(transport, rounds, names, json_to):
    heading = machine.heading()
    results = [each for name in names for each in measure(WORKLOADS[name], transport, rounds)]
    keys = "share_checked", "milliseconds", "ratio"
    rows = [
        [each["workload"], each["verify"], *(number(each[key]) for key in keys)] for each in results
    ]
    numbers = ["share checked", "a pull, median, ms", "ratio to off"]
    print_table([f"over {transport}", "verify"], numbers, rows)
    if json_to:
        write_json(json_to, heading, transport=transport, results=results)


if __name__ == "__main__":
    main()
