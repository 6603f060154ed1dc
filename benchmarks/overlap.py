"""What a pull adds to the first token, with and without an offer that grows. Modelled.

The prompt side "computes" a chunk by waiting, and then extends its offer. The link is the model of
link_fill.py, and the cache is Llama 3 8B's. No NPU is used.
"""

import math
import random
from contextlib import ExitStack
from statistics import median

import click

import pdkv.sim
from builds import TODAY, Build
from figures import json_option, number, print_table, write_json
from modelled import CACHE_BYTES
from pdkv.tools.rig import machine
from pdkv.tools.rig.engine import ACTIVITIES
from pdkv.tools.rig.workloads import WORKLOADS
from workers.link import Profile
from workers.modelled import Decode, Prompt
from workers.scaled import MODELS, SCALE, ScaledShape

WORKLOAD = WORKLOADS["llama8b"]
BLOCKS = CACHE_BYTES // sum(WORKLOAD.page_bytes)
MOST_TOKENS = BLOCKS * WORKLOAD.block_size


def measure(prompt, decode, tokens, chunk, rate, rounds):
    """A pull after the whole prefill takes turns with one that follows the prefill.

    The two processes are on one host, so their times can be compared.
    """
    dice = random.Random(0)
    count = math.ceil(tokens / WORKLOAD.block_size)
    turns = []
    for _ in range(rounds + 1):
        src, dst = (dice.sample(range(BLOCKS), count) for _ in range(2))
        started, ended, _ = decode.together(prompt.offer([src]), [dst])
        decode.follow(prompt.offer_unwritten(tokens), dst)
        written = prompt.prefill(src, tokens, chunk, chunk / rate)
        loaded, calls = decode.followed()
        early = sum(call.nbytes for call in calls if call.end <= written)
        turns.append((ended - started, loaded - written, early / sum(x.nbytes for x in calls)))
    without, overlapped, moved = map(median, zip(*turns[1:], strict=True))  # the first warms up
    return {
        "tokens": tokens,
        "chunks": math.ceil(tokens / chunk),
        "share_moved_before_the_end": moved,
        "modelled_ms_without": without * 1e3,
        "modelled_ms_with": overlapped * 1e3,
        "ratio": overlapped / without,
    }


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("-p", "--profile", type=click.Choice(pdkv.sim.PROFILES), default="a2-roce")
@click.option("-e", "--engine", type=click.Choice(list(ACTIVITIES)), default="idle")
@click.option("--tokens", type=click.IntRange(1, MOST_TOKENS), multiple=True, default=[4096, 32768])
@click.option("--chunk", type=click.IntRange(1), default=512, help="Tokens in each.")
@click.option("--rate", type=click.FloatRange(1), default=25_000, help="Prefill tokens a second.")
@click.option("--rounds", type=click.IntRange(1), default=9)
@json_option()
def main(profile, engine, tokens, chunk, rate, rounds, json_to):
    heading = machine.heading()
    build = Build(TODAY)
    shape = ScaledShape(MODELS["llama8b"], BLOCKS, block_size=WORKLOAD.block_size)
    with ExitStack() as stack:
        prompt = build.start(stack, Prompt, shape)
        decode = build.start(stack, Decode, shape, Profile.named(profile))
        for side in (prompt, decode):
            side.set_activity(engine)
        results = [measure(prompt, decode, each, chunk, rate, rounds) for each in tokens]
    click.echo(f"From the prefill's end to the result, on {profile} (modelled, no NPU)")
    names = ["tokens", "chunks", "moved before", "ms, no overlap", "ms, overlap", "ratio"]
    print_table([], names, [[*map(number, each.values())] for each in results])
    if json_to:
        write_json(
            json_to,
            heading,
            modelled=True,
            scale=SCALE,
            profile=profile,
            engine=engine,
            rate=rate,
            results=results,
        )


if __name__ == "__main__":
    main()
