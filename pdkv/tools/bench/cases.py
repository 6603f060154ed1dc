"""Runs each chosen workload over each chosen transport, and adds the results to a report."""

import itertools
from contextlib import ExitStack
from functools import partial
from typing import Any

import msgspec
from rich.console import Console
from rich.progress import Progress

import pdkv.sim
from pdkv.sim.config import TRANSPORTS
from pdkv.tools.bench import measure, remote
from pdkv.tools.rig.decode import Way
from pdkv.tools.rig.pair import Pair
from pdkv.tools.rig.prompt import Host
from pdkv.tools.rig.workloads import WORKLOADS, Side


def _transports(options: dict[str, Any], report: dict[str, Any]) -> list[str | None]:
    """None leaves the choice to the backend."""
    chosen = list(dict.fromkeys(options["transport"]))
    if report["backend"] != "sim" or report["two_hosts"]:
        return [None if name == "auto" else name for name in chosen] or [None]
    forbidden = {name: why for name, why in pdkv.sim.transports().items() if why}
    for name in forbidden.keys() & chosen:
        raise pdkv.InvalidArgumentError(f"this host forbids {name}: {forbidden[name]}")
    if not chosen and not options["profile"]:
        report["skipped"] = forbidden
        chosen = [name for name in TRANSPORTS if name not in forbidden]
    return [None if name == "auto" else name for name in chosen] or [None]


def measure_all(
    report: dict[str, Any], options: dict[str, Any], host: Host, far: remote.RemotePrompt | None
) -> None:
    names = dict.fromkeys(options["workload"] or (["llama8b"] if options["faults"] else WORKLOADS))
    workloads = [
        msgspec.structs.replace(WORKLOADS[name], layers=options["layers"] or WORKLOADS[name].layers)
        for name in names
    ]
    report |= {"workloads": workloads, "skipped": {}, "speeds": [], "faults": []}
    cases = list(itertools.product(workloads, _transports(options, report)))
    samples, console = report["samples"], Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=len(cases) * samples)
        tick = partial(progress.advance, task)
        for workload, transport in cases:
            progress.update(task, description=f"{workload.name} {transport or ''}")
            source, destination = (
                Side(workload, report[layout], shared=transport in (None, "shm"))
                for layout in ("prompt_layout", "decode_layout")
            )
            way = Way(transport, options["profile"])
            with ExitStack() as stack:
                pair = Pair(stack, source, destination, host, far.open if far else None)
                if options["faults"]:
                    report["faults"] += measure.fault_costs(pair, way, samples=samples, tick=tick)
                    continue
                memcpy = report["backend"] == "sim" and not way.profile
                seconds = report["sample_seconds"]
                report["speeds"].append(
                    measure.speed(
                        pair, way, samples=samples, seconds=seconds, memcpy=memcpy, tick=tick
                    )
                )
