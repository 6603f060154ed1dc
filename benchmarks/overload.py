"""A link that is asked for more than it can carry, and a reader that freezes. Modelled.

The link is link_fill.py's model, made slower so that it is the limit and the CPU is not. Its
capacity is measured first, for each build. Then pulls of 2 GiB arrive at random, at a multiple of
that rate, whether or not the earlier ones have ended. A load's share of the capacity is taken over
its second half, when the backlog has formed. No NPU is used.
"""

import random
import time
from collections import Counter
from contextlib import ExitStack
from statistics import median

import click

from builds import against
from figures import json_option, number, print_table, write_json
from pdkv.tools.rig import machine
from workers.link import Profile
from workers.modelled import NO_BLOCKS, Decode, Prompt
from workers.scaled import MODELS, SCALE, Model, ScaledShape

PROFILE = "a2-roce"
SLOWDOWN = 4
LINK = Profile.named(PROFILE, SLOWDOWN)
MODEL = MODELS["llama8b"]
LONG = 1024  # the blocks of a 2 GiB prompt
BURST = 20  # the prompts in a burst
PROBE_SECONDS = 0.1
FROZEN_RANKS = 4
COLUMNS = {
    "pulls": "pulls",
    "completed": "completed",
    "modelled_share_of_capacity": "of capacity",
    "refused": "LINK_BUSY",
    "refused_after_ms": "after, ms",
    "missed_deadline": "missed deadline",
    "failed_otherwise": "other",
    "one_block_ms": "one block, ms",
    "one_block_failed": "of those, failed",
    "breaker_opened": "breaker opened",
}


def _scattered(blocks):
    return random.Random(blocks).sample(range(2 * LONG), blocks)


def _start_prompt(stack, build, kv_heads=1):
    shape = ScaledShape(MODEL, 2 * LONG, kv_heads=kv_heads)
    return build.start(stack, Prompt, shape, lease=600)


class Engines:
    """A warm pair. Each case starts its own, so that none inherits a backlog or an open breaker."""

    def __init__(self, stack, build, blocks):
        self._decode = build.start(stack, Decode, ScaledShape(MODEL, blocks), LINK)
        prompt = _start_prompt(stack, build)
        sizes = (1, LONG)
        tickets = prompt.offer([_scattered(size) for size in sizes], readers=None)
        self._tickets = dict(zip(sizes, tickets, strict=True))
        self.run([(0, LONG)], 60)  # pdkv links, and learns what the link costs

    def run(self, arrivals, timeout):
        tickets = [(second, self._tickets[blocks], blocks) for second, blocks in sorted(arrivals)]
        outcomes, opened = self._decode.open_loop(tickets, timeout)
        if any(each.status == NO_BLOCKS for each in outcomes):
            raise click.ClickException("the pulls in flight have filled the decode cache")
        return outcomes, opened


def capacity(build, pulls):
    """Whole pulls a second, from a backlog with no deadline to speak of."""
    with ExitStack() as stack:
        outcomes, _ = Engines(stack, build, pulls * LONG).run([(0, LONG)] * pulls, 60)
    if failed := {each.status for each in outcomes} - {"SUCCESS"}:
        raise click.ClickException(f"pulls failed while the capacity was measured: {failed}")
    return pulls / max(each.ended for each in outcomes)


def _median_ms(outcomes):
    return median(each.ended - each.started for each in outcomes) * 1e3 if outcomes else None


def case(build, arrivals, *, since, seconds, timeout, rate, blocks):
    """Run the (second, blocks) of `arrivals` into a cache of `blocks`, with small pulls between.

    The share of the capacity `rate` counts only pulls that completed from `since` to `seconds`.
    """
    probes = [(n * PROBE_SECONDS, 1) for n in range(1, int(seconds / PROBE_SECONDS) + 1)]
    with ExitStack() as stack:
        outcomes, opened = Engines(stack, build, blocks).run(arrivals + probes, timeout)
    whole = [each for each in outcomes if each.blocks > 1]
    small = [each for each in outcomes if each.blocks == 1]
    done = [each for each in whole if each.status == "SUCCESS"]
    refused = [each for each in whole if each.status == "LINK_BUSY" and not _late(each, timeout)]
    missed = [each for each in whole if each.status != "SUCCESS" and _late(each, timeout)]
    in_time = sum(each.blocks for each in done if since < each.ended <= seconds)
    return {
        "pulls": len(whole),
        "completed": len(done),
        "modelled_share_of_capacity": in_time / LONG / (seconds - since) / rate,
        "refused": len(refused),
        "refused_after_ms": _median_ms(refused),
        "missed_deadline": len(missed),
        "failed_otherwise": len(whole) - len(done) - len(refused) - len(missed),
        "one_block_ms": _median_ms([each for each in small if each.status == "SUCCESS"]),
        "one_block_failed": sum(each.status != "SUCCESS" for each in small),
        "breaker_opened": opened,
        "statuses": Counter(each.status for each in whole),
    }


def _late(outcome, timeout):
    """pdkv may give up just short of the deadline, when a call or a retry no longer fits."""
    return outcome.ended - outcome.started >= 0.9 * timeout


def steady(build, load, rate, timeout, seconds):
    # One arrival at random in each equal slot. So few independent arrivals would miss the rate.
    draw = random.Random(0)
    count = round(load * rate * seconds)
    arrivals = [((slot + draw.random()) * seconds / count, LONG) for slot in range(count)]
    in_flight = min(len(arrivals), round(1.5 * load * rate * timeout) + 12)
    return case(
        build,
        arrivals,
        since=seconds / 2,
        seconds=seconds,
        timeout=timeout,
        rate=rate,
        blocks=(in_flight + 1) * LONG,
    )


def burst(build, rate, timeout):
    return case(
        build,
        [(0, LONG)] * BURST,
        since=0,
        seconds=timeout,
        timeout=timeout,
        rate=rate,
        blocks=(BURST + 1) * LONG,
    )


def isolation(build, timeout):
    """A staged one-block pull: alone, and just after another engine's ranks froze in mid-pull."""
    pages = tuple((nbytes // FROZEN_RANKS,) for nbytes in MODEL.page_bytes)
    one_head = Model(MODEL.layers, pages)
    crawling = Profile.named(PROFILE, 200)  # so that the ranks are still reading when they freeze
    with ExitStack() as stack:
        prompt = _start_prompt(stack, build, FROZEN_RANKS)
        every_head = ScaledShape(MODEL, 1, kv_heads=FROZEN_RANKS)
        other = build.start(stack, Decode, every_head, Profile.named(PROFILE), path="staged")
        ranks = []
        for rank in range(FROZEN_RANKS):
            own = ScaledShape(one_head, 2 * LONG, rank=rank, world_size=FROZEN_RANKS)
            ranks.append(build.start(stack, Decode, own, crawling, path="staged"))
        for rank in ranks:
            rank.link([prompt.address])
        (small,) = prompt.offer([[0]], readers=None)
        alone = median([other.one_block(small, timeout)[0] for _ in range(10)][1:])
        (long,) = prompt.offer([_scattered(LONG)])
        for rank in ranks:
            rank.begin(long, LONG, "frozen")
        time.sleep(0.3)
        if not all(rank.is_running() for rank in ranks):
            raise click.ClickException("a rank's pull ended before the rank could be frozen")
        for rank in ranks:
            rank.freeze()
        seconds, retries, status = other.one_block(small, timeout)
    return {
        "alone_ms": alone * 1e3,
        "beside_frozen_ms": seconds * 1e3,
        "times_alone": seconds / alone,
        "retries": retries,
        "status": status,
    }


def _text(value):
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return number(value)
    return "-" if value is None else str(value)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option(
    "--load", "loads", type=click.FloatRange(0.1, 4), multiple=True, default=(0.5, 1.3, 2)
)
@click.option("--timeout", type=click.FloatRange(0.2, 10), default=2.0, help="Of each pull.")
@click.option("--timeouts", type=click.IntRange(1), default=6, help="How long a load lasts.")
@against
@json_option()
def main(loads, timeout, timeouts, builds, json_to):
    heading = machine.heading()
    results = []
    rates = {build.name: capacity(build, max(3, round(3 * timeout))) for build in builds}
    for load in (*loads, None):  # None is the burst
        name = f"{load:g} x capacity" if load else f"{BURST} x 2 GiB at once"
        click.echo(f"{name} ...", err=True)
        for build in builds:
            rate = rates[build.name]
            if load:
                figures = steady(build, load, rate, timeout, timeouts * timeout)
            else:
                figures = burst(build, rate, timeout)
            results.append({"case": name, "load": load, "build": build.name} | figures)
    frozen = [{"build": build.name} | isolation(build, 5 * timeout) for build in builds]

    at_peak = LINK.peak / (LONG * MODEL.block_bytes)
    click.echo(f"Modelled, no NPU: {PROFILE}, {SLOWDOWN} times slower; timeouts of {timeout:g} s")
    rows = [[name, number(rate), number(rate / at_peak)] for name, rate in rates.items()]
    print_table(["capacity"], ["pulls a second", "of the link's peak"], rows)
    rows = [[_text(each[key]) for key in ("case", "build", *COLUMNS)] for each in results]
    print_table(["arrivals", "build"], list(COLUMNS.values()), rows)
    click.echo(f"A staged one-block pull beside a frozen engine of {FROZEN_RANKS} ranks (modelled)")
    columns = ["alone, ms", "beside it, ms", "ratio", "retries", "status"]
    print_table(["build"], columns, [list(map(_text, each.values())) for each in frozen])
    if json_to:
        write_json(
            json_to,
            heading,
            modelled=True,
            scale=SCALE,
            profile=PROFILE,
            slowdown=SLOWDOWN,
            timeout=timeout,
            capacity_pulls_per_second=rates,
            results=results,
            isolation=frozen,
        )


if __name__ == "__main__":
    main()
