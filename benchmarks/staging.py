"""Staged against direct pulls on modelled Ascend links, and whether the planner chooses well.

Name some parts, or none for all. No NPU is measured. "roce" and "planner" run on link_fill.py's
scale model, with idle engines. In "plain" and "memory", bytes of the real size move on this CPU.
"""

from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from statistics import median

import click
from msgspec.structs import replace

import pdkv.sim
from builds import TODAY, Build
from figures import Figure, json_option, number, print_figures, print_table, write_json
from modelled import Engines
from pdkv.tools.bench.tables import duration, path_taken, size
from pdkv.tools.rig import machine
from pdkv.tools.rig.decode import Reader, Way
from pdkv.tools.rig.engine import Job
from pdkv.tools.rig.gauge import Gauge
from pdkv.tools.rig.pair import Pair
from pdkv.tools.rig.prompt import Host
from pdkv.tools.rig.workloads import WORKLOADS, Side
from workers.link import Profile
from workers.scaled import SCALE, Model, ScaledShape

MIB = 1 << 20
PARTS = ("roce", "planner", "plain", "memory")
PATHS = ("direct", "staged", "auto")


@dataclass
class Run:
    """One workload, profile and setting of `path`. Times are for one pull.

    The scale model runs in real time, so a pull's modelled time is its wall time.
    """

    workload: str
    profile: str
    path: str
    taken: str
    read_bytes: float
    link_seconds: float
    modelled_seconds: float
    wall_seconds: float


def start(stack, workload):
    pages = workload.page_bytes[: len(workload.head_dims)]
    model = Model(workload.layers, tuple((nbytes,) for nbytes in pages))
    shape = ScaledShape(model, workload.pool_blocks)
    return Engines(stack, Build(TODAY), shape, Profile.named("a2-roce"))


def run(engines, workload, profile, path, pulls):
    """A new agent measures the link afresh. Its first pulls let the size of its waves settle."""
    engines.decode.use_link(Profile.named(profile), path=path)
    engines.warm_up(workload.pull_blocks)
    before = Counter(engines.decode.stats()["waves"])
    rounds = [engines.pull(1, workload.pull_blocks) for _ in range(pulls)]
    calls = [call for _, _, each in rounds for call in each]
    seconds = median(ended - started for started, ended, _ in rounds)
    return Run(
        workload.name,
        profile,
        path,
        taken=path_taken(Counter(engines.decode.stats()["waves"]) - before),
        read_bytes=sum(call.nbytes for call in calls) / sum(call.reads for call in calls),
        link_seconds=sum(call.end - call.start for call in calls) / pulls,
        modelled_seconds=seconds,
        wall_seconds=seconds,
    )


def roce(workload, pulls):
    with ExitStack() as stack:
        engines = start(stack, workload)
        direct = run(engines, workload, "a2-roce", "direct", pulls)
        chosen = run(engines, workload, "a2-roce", "auto", pulls)
    nbytes = workload.pull_bytes
    name = "modelled a2-roce, 32 KiB blocks"
    detail = f"the planner went {chosen.taken}; direct reads are {size(direct.read_bytes)}"
    yield Figure(f"{name}: mean read", chosen.read_bytes / MIB, "MiB", detail)
    peak = nbytes / Profile.named("a2-roce").peak
    detail = f"{duration(chosen.link_seconds)}, and {duration(peak)} at the link's peak"
    yield Figure(f"{name}: link time over peak", chosen.link_seconds / peak, "x", detail)
    gain = direct.wall_seconds / chosen.wall_seconds
    detail = f"wall time: {duration(chosen.wall_seconds)}, direct {duration(direct.wall_seconds)}"
    yield Figure(f"{name}: speed over direct", gain, "x", detail)


def planner(workloads, profiles, pulls, runs):
    rows = []
    worst = (0.0, "")
    for workload in workloads:
        with ExitStack() as stack:
            engines = start(stack, workload)
            for profile in profiles:
                click.echo(f"  {workload.name} on {profile}", err=True)
                three = [run(engines, workload, profile, path, pulls) for path in PATHS]
                runs += three
                direct, staged, auto = (each.modelled_seconds for each in three)
                ratio = auto / min(direct, staged)
                times = map(duration, (direct, staged, auto))
                rows.append([workload.name, profile, three[2].taken, *times, number(ratio)])
                worst = max(worst, (ratio, f"{workload.name} on {profile}"))
    click.echo("From pull() to the result (modelled, no NPU)")
    print_table(["workload", "profile", "auto went"], [*PATHS, "auto / best"], rows)
    detail = f"the worst of {len(rows)}: {worst[1]}"
    yield Figure("planner's modelled time over the better way", worst[0], "x", detail)


def plain(workloads, pulls):
    staged = []
    cases = 0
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
    yield Figure("no profile, equal layouts: cases that staged", len(staged), detail=detail)


def memory(workload):
    """The memory that one request of ten times the staging area takes.

    Smaller requests come first, so that the staging area itself is already resident.
    """
    block_bytes = sum(workload.page_bytes)
    staging = 32 * block_bytes
    blocks = 320
    side = Side(replace(workload, pool_blocks=blocks, pull_blocks=blocks))
    with ExitStack() as stack:
        pair = Pair(stack, side, host=Host({"staging_bytes": staging}))
        pair.connect(Way(path="staged"))
        tenths = [list(range(at, at + blocks // 10)) for at in range(0, blocks, blocks // 10)]
        tickets = pair.prompt.offer(tenths)
        pair.reader.run(Reader.sample, list(map(Job, tickets, tenths, tenths)))
        gauge = Gauge([pair.reader.pid, pair.prompt.desk.pid])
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
    yield Figure("ten times staging: growth over the request", share, "%", detail)


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("-w", "--workload", multiple=True, type=click.Choice(list(WORKLOADS)))
@click.option("--profile", multiple=True, type=click.Choice(pdkv.sim.PROFILES))
@click.option("--layers", type=click.IntRange(1), help="Fewer layers, to try the script.")
@click.option("--pulls", type=click.IntRange(1), default=5, show_default=True)
@json_option()
def main(parts, workload, profile, layers, pulls, json_to):
    sized = {name: replace(w, layers=layers or w.layers) for name, w in WORKLOADS.items()}
    chosen = [sized[name] for name in workload or sized]
    runs = []
    measurements = {  # generators, so only the chosen parts run
        "roce": roce(sized["llama8b"], pulls),
        "planner": planner(chosen, profile or pdkv.sim.PROFILES, pulls, runs),
        "plain": plain(chosen, pulls),
        "memory": memory(sized["llama8b"]),
    }
    heading = machine.heading()
    figures = []
    for part in dict.fromkeys(parts or PARTS):
        click.echo(f"{part} ...", err=True)
        figures += measurements[part]
    print_figures(figures)
    if json_to:
        write_json(
            json_to, heading, figures, layers=layers, scale=SCALE, runs=list(map(asdict, runs))
        )


if __name__ == "__main__":
    main()
