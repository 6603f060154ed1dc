"""Staged against direct pulls on modelled Ascend links, and whether the planner chooses well.

Name some parts, or none for all. No NPU is measured: the bytes move on this CPU, and each read
is held back to the time that Huawei publishes for its size.
"""

from contextlib import ExitStack
from dataclasses import asdict, dataclass
from statistics import median

import click
from msgspec.structs import replace

import pdkv.sim
from figures import Figure, number, print_figures, print_table, write_json
from pdkv.bench.tables import duration, path_taken, size
from pdkv.core.planning.cost import HOST_COPY
from pdkv.rig import machine
from pdkv.rig.decode import Job, Reader, Way
from pdkv.rig.gauge import Gauge
from pdkv.rig.pair import Pair
from pdkv.rig.prompt import Host, Offering
from pdkv.rig.workloads import WORKLOADS, Side

MIB = 1 << 20
PARTS = ("roce", "planner", "plain", "memory")


@dataclass
class Run:
    """One workload, profile and setting of `path`. Times are for one pull."""

    workload: str
    profile: str | None
    path: str
    taken: str
    read_bytes: float
    link_seconds: float
    modelled_seconds: float
    wall_seconds: float


def run(pair, profile, path, pulls):
    """A new agent measures the link afresh. Two pulls let the size of its waves settle."""
    work = pair.workload
    pair.connect(Way(profile=profile, path=path))
    pair.pull(2, check=False)
    sample = pair.pull(pulls)
    link, copies = sample.modelled_seconds / pulls, 0.0
    if waves := sample.waves["staged"] / pulls:
        # Where only some waves were staged, all of the bytes are charged, which never flatters.
        per_wave = work.pull_bytes / waves, work.pull_blocks / waves, len(work.page_bytes)
        copies = waves * HOST_COPY.staging(*per_wave)
    taken, read_bytes = path_taken(sample.waves), sample.nbytes / sample.reads
    return Run(
        work.name, profile, path, taken, read_bytes, link, link + copies, median(sample.seconds)
    )


def roce(workload, pulls):
    with ExitStack() as stack:
        pair = Pair(stack, Side(workload))
        direct, chosen = (run(pair, "a2-roce", path, pulls) for path in ("direct", "auto"))
    nbytes, name = workload.pull_bytes, "modelled a2-roce, 32 KiB blocks"
    detail = f"the planner went {chosen.taken}; direct reads are {size(direct.read_bytes)}"
    yield Figure(f"{name}: mean read", chosen.read_bytes / MIB, 1, "MiB", True, detail)
    peak = pdkv.sim.modelled_seconds("a2-roce", 1 << 30) * nbytes / (1 << 30)
    detail = f"{duration(chosen.link_seconds)}, and {duration(peak)} at the link's peak"
    yield Figure(
        f"{name}: link time over peak", chosen.link_seconds / peak, 1.1, "x", False, detail
    )
    gain = direct.wall_seconds / chosen.wall_seconds
    detail = f"wall time: {duration(chosen.wall_seconds)}, direct {duration(direct.wall_seconds)}"
    yield Figure(f"{name}: speed over direct", gain, 3, "x", True, detail)


def planner(workloads, profiles, pulls, runs):
    rows, worst = [], (0.0, "")
    for workload in workloads:
        with ExitStack() as stack:
            pair = Pair(stack, Side(workload))
            for profile in profiles:
                click.echo(f"  {workload.name} on {profile}", err=True)
                three = [run(pair, profile, path, pulls) for path in ("direct", "staged", "auto")]
                runs += three
                row = [workload.name, profile, three[2].taken]
                ratios = []
                for times in zip(
                    *((r.modelled_seconds, r.wall_seconds) for r in three), strict=True
                ):
                    ratios.append(times[2] / min(times[:2]))
                    row += [*map(duration, times), number(ratios[-1])]
                rows.append(row)
                worst = max(worst, (ratios[0], f"{workload.name} on {profile}"))
    columns = ("direct", "staged", "auto", "auto / best")
    numbers = [f"{kind}\n{column}" for kind in ("modelled", "wall") for column in columns]
    print_table(["workload", "profile", "auto went"], numbers, rows)
    click.echo(
        "Modelled: the profile's link time, plus two copies at the prices in pdkv/core/cost.py if "
        "staged.\nWall: the whole pull, with this CPU moving the bytes over the modelled link.\n"
    )
    detail = f"the worst of {len(rows)}: {worst[1]}"
    yield Figure("planner's modelled time over the better way", worst[0], 1.1, "x", False, detail)


def plain(workloads, pulls):
    staged, cases = [], 0
    allowed = [name for name, refusal in pdkv.sim.transports().items() if not refusal]
    for workload in workloads:
        for transport in allowed:
            with ExitStack() as stack:
                pair = Pair(stack, Side(workload, shared=transport == "shm"))
                pair.connect(Way(transport, path="auto"))
                cases += 1
                if pair.pull(pulls).waves["staged"]:
                    staged.append(f"{workload.name} over {transport}")
    detail = ", ".join(staged) or f"{cases} cases, over {', '.join(allowed)}"
    yield Figure("no profile, equal layouts: cases that staged", len(staged), 0, detail=detail)


def memory(workload):
    """Ordinary requests first touch the staging slots. Then comes one of ten times their size."""
    block_bytes = sum(workload.page_bytes)
    staging, blocks = 32 * block_bytes, 320
    side = Side(replace(workload, pool_blocks=blocks, pull_blocks=blocks))
    with ExitStack() as stack:
        pair = Pair(stack, side, host=Host({"staging_bytes": staging}))
        pair.connect(Way(path="staged"))
        (prompt,) = pair.prompt.ranks
        tenths = [list(range(at, at + blocks // 10)) for at in range(0, blocks, blocks // 10)]
        tickets = prompt.call(Offering.offer, tenths, side.workload.tokens // 10)
        pair.reader.call(Reader.pull, list(map(Job, tickets, tenths, tenths)))
        gauge = Gauge([pair.reader.pid, prompt.pid])
        pair.pull(1, check=False)
        growth = gauge.read()
        pair.check()
    if growth is None:
        raise click.ClickException("this kernel does not count a process's peak memory")
    request = side.workload.pull_bytes
    detail = (
        f"{size(growth.resident)} more resident at the peak, both sides, for {size(request)} "
        f"through {size(staging)}, after requests of {size(staging)}"
    )
    share = 100 * growth.resident / request
    yield Figure("ten times staging: growth over the request", share, 1, "%", detail=detail)


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("-w", "--workload", multiple=True, type=click.Choice(list(WORKLOADS)))
@click.option("--profile", multiple=True, type=click.Choice(pdkv.sim.PROFILES))
@click.option("--layers", type=click.IntRange(1), help="Fewer layers, to try the script.")
@click.option("--pulls", type=click.IntRange(1), default=5, show_default=True)
@click.option("--json", "json_to", type=click.Path(dir_okay=False, writable=True))
def main(parts, workload, profile, layers, pulls, json_to):
    sized = {name: replace(w, layers=layers or w.layers) for name, w in WORKLOADS.items()}
    chosen, runs = [sized[name] for name in workload or sized], []
    measurements = {
        "roce": roce(sized["llama8b"], pulls),
        "planner": planner(chosen, profile or pdkv.sim.PROFILES, pulls, runs),
        "plain": plain(chosen, pulls),
        "memory": memory(sized["llama8b"]),
    }
    heading, figures = machine.heading(), []
    for part in dict.fromkeys(parts or PARTS):
        click.echo(f"{part} ...", err=True)
        figures += measurements[part]
    print_figures(figures)
    if json_to:
        write_json(json_to, heading, figures, layers=layers, runs=list(map(asdict, runs)))


if __name__ == "__main__":
    main()
