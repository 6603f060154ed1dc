"""Runs each chosen workload over each chosen transport."""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from rich.console import Console
from rich.progress import Progress

import pdkv.sim
from pdkv.sim.config import TRANSPORTS
from pdkv.tools.bench import measure
from pdkv.tools.bench.remote import RemotePrompt
from pdkv.tools.rig.decode import Way
from pdkv.tools.rig.pair import Pair
from pdkv.tools.rig.prompt import Host
from pdkv.tools.rig.workloads import Arrangement, Side, Workload


@dataclass(frozen=True)
class Cases:
    """What to measure. A transport of None leaves the choice to the backend."""

    workloads: Sequence[Workload]
    transports: Sequence[str | None]
    profile: str | None
    prompt_layout: Arrangement
    decode_layout: Arrangement
    samples: int
    sample_seconds: float
    faults: bool  # measure what faults cost, in place of speed
    memcpy: bool  # time a plain copy beside the pulls


def choose_transports(
    named: Sequence[str], *, local_simulator: bool, profile: str | None
) -> tuple[list[str | None], dict[str, str]]:
    """The transports to measure, and the reason for each one that was left out.

    If none is named, a simulator with both sides on this host tries all that the host allows.
    """
    chosen = list(dict.fromkeys(named))
    skipped = {}
    if local_simulator:
        forbidden = {name: why for name, why in pdkv.sim.transports().items() if why}
        for name in chosen:
            if name in forbidden:
                raise pdkv.InvalidArgumentError(f"this host forbids {name}: {forbidden[name]}")
        if not chosen and not profile:
            skipped = forbidden
            chosen = [name for name in TRANSPORTS if name not in forbidden]
    return [None if name == "auto" else name for name in chosen or ["auto"]], skipped


def measure_all(
    cases: Cases, host: Host, remote: RemotePrompt | None
) -> tuple[list[measure.Speed], list[measure.FaultCost]]:
    """Measure each case on new processes. With `remote`, the prompt side is on another host."""
    speeds = []
    costs = []
    combinations = list(itertools.product(cases.workloads, cases.transports))
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=len(combinations) * cases.samples)
        tick = partial(progress.advance, task)
        for workload, transport in combinations:
            progress.update(task, description=f"{workload.name} {transport or ''}")
            shared = transport in (None, "shm")
            source = Side(workload, cases.prompt_layout, shared=shared)
            destination = Side(workload, cases.decode_layout, shared=shared)
            way = Way(transport, cases.profile)
            open_remote = remote.open if remote else None
            with ExitStack() as stack:
                pair = Pair(stack, source, destination, host=host, open_remote=open_remote)
                if cases.faults:
                    costs += measure.fault_costs(pair, way, samples=cases.samples, tick=tick)
                else:
                    speed = measure.speed(
                        pair,
                        way,
                        samples=cases.samples,
                        seconds=cases.sample_seconds,
                        memcpy=cases.memcpy,
                        tick=tick,
                    )
                    speeds.append(speed)
    return speeds, costs
