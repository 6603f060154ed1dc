"""`pdkv bench`: how fast pulls are on this host, or between two."""

import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
import msgspec
from rich.console import Console

import pdkv
import pdkv.sim
from pdkv.pump import library
from pdkv.settings.parse import invalid, parse_address, parse_int, parse_seconds
from pdkv.sim.config import TRANSPORTS
from pdkv.tools.bench import cases, remote, tables
from pdkv.tools.rig import machine, roles
from pdkv.tools.rig.prompt import Host
from pdkv.tools.rig.workloads import MOST_RANKS, WORKLOADS, Arrangement, Workload

_SETTINGS = ("listen", "advertise", "ports", "secret_file", "insecure", "backend", "path")
# The decode role chooses everything else.
_PROMPT_ROLE_OPTIONS = {*_SETTINGS, "role", "device"} - {"path"}
_LAYOUT_HELP = "How the {} side holds the cache, such as HND,block=32,tp=2."


def _choice(*choices: str) -> Any:
    return click.Choice(choices, case_sensitive=False)


@click.command()
@click.option(
    "-w",
    "--workload",
    multiple=True,
    type=_choice(*WORKLOADS),
    help="May be repeated.  [default: all; llama8b with --faults]",
)
@click.option(
    "-t",
    "--transport",
    multiple=True,
    type=_choice(*TRANSPORTS, "auto"),
    envvar="PDKV_SIM_TRANSPORT",
    help="The simulator's; may be repeated.  [default: all that this host allows]",
)
@click.option(
    "--faults",
    is_flag=True,
    help="Measure a retry, an incremental pull, a relink and a partial recompute.",
)
@click.option(
    "--profile",
    type=_choice(*pdkv.sim.PROFILES),
    envvar="PDKV_SIM_PROFILE",
    help="Slow the link to a model of an Ascend one.",
)
@click.option("--path", type=_choice("auto", "direct", "staged"), help="Overrule the planner.")
@click.option("--prompt-layout", default="", metavar="LAYOUT", help=_LAYOUT_HELP.format("prompt"))
@click.option(
    "--decode-layout",
    default="",
    metavar="LAYOUT",
    help=_LAYOUT_HELP.format("decode") + " Its first rank is timed.",
)
@click.option(
    "--layers",
    type=click.IntRange(1, 1024),
    help="Give each workload this many layers, to need less memory and time.",
)
@click.option("--samples", type=click.IntRange(1), default=5, show_default=True)
@click.option("--seconds", default="0.3", show_default=True, help="The length of a sample.")
@click.option(
    "--json",
    "json_to",
    is_flag=False,
    flag_value="-",
    metavar="[FILE]",
    help="Write JSON to FILE; or to standard output, in place of the table.",
)
@click.option("--backend", type=_choice("auto", "ascend", "sim"))
@click.option("--device", help="Such as npu:0. Each further process takes the next one.")
@click.option(
    "--role",
    type=_choice("prompt", "decode"),
    help="Run one side only. The decode role chooses what is measured.",
)
@click.option("--peer", metavar="HOST:PORT", help="Where the prompt role listens.")
@click.option("--wait", default="30", show_default=True, help="Seconds to wait for the peer.")
@click.option("--listen", metavar="HOST:PORT", help="This host's address, for the prompt role.")
@click.option("--advertise", metavar="HOST", help="The host that peers dial, if it differs.")
@click.option("--ports", metavar="FIRST-LAST", help="The range for the agents' own listeners.")
@click.option("--secret-file", metavar="FILE", help="The secret of both roles; or set PDKV_SECRET.")
@click.option("--insecure", is_flag=True, default=None, help="Do without a secret.")
def bench(**options: Any) -> None:
    """Time pulls between two processes, and check their bytes.

    A workload needs about 3.5 GiB of memory. On two hosts:

    \b
      pdkv bench --role prompt --listen HOST:PORT --secret-file FILE
      pdkv bench --role decode --peer HOST:PORT --secret-file FILE
    """
    _check_role(options)
    peer = parse_address("--peer", options["peer"]) if options["peer"] else None
    given = {name: options[name] for name in _SETTINGS}
    settings = pdkv.Settings.load(**given)
    if peer:
        settings = roles.facing(peer, settings)
    device = options["device"] or ("npu:0" if settings.backend == "ascend" else None)
    if device and not re.fullmatch(r"cpu|npu(:[0-9]+)?", device):
        raise invalid("--device", device, "'cpu' or an NPU, such as 'npu:0'")
    simulated = library.load(settings.backend, device or "cpu") is pdkv.sim
    for name in ("faults", "profile", "transport"):
        if options[name] and not simulated:
            raise click.UsageError(f"--{name} is for the simulator, not for an NPU")
    host = Host(settings.for_rank(), device)
    if options["role"] == "prompt":
        remote.serve(settings, host, click.echo)
        return

    target = options["json_to"]
    if target not in (None, "-"):
        _check_writable(Path(target))
    prompt_layout = _parse_layout("--prompt-layout", options["prompt_layout"])
    decode_layout = _parse_layout("--decode-layout", options["decode_layout"])
    sample_seconds = parse_seconds("--seconds", options["seconds"])
    wait = parse_seconds("--wait", options["wait"])
    transports, skipped = cases.choose_transports(
        options["transport"], local_simulator=simulated and not peer, profile=options["profile"]
    )
    chosen = cases.Cases(
        workloads=_workloads(options),
        transports=transports,
        profile=options["profile"],
        prompt_layout=prompt_layout,
        decode_layout=decode_layout,
        samples=options["samples"],
        sample_seconds=sample_seconds,
        faults=options["faults"],
        memcpy=simulated and not options["profile"],
    )
    heading = machine.heading()
    with ExitStack() as stack:
        prompt_role = remote.RemotePrompt(stack, peer, settings, wait) if peer else None
        speeds, costs = cases.measure_all(chosen, host, prompt_role)
    results = heading | {
        "backend": "sim" if simulated else "ascend",
        "device": device,
        "two_hosts": bool(peer),
        "profile": chosen.profile,
        "path": settings.path,
        "sim_faults": os.environ.get("PDKV_SIM_FAULTS"),
        "prompt_layout": prompt_layout,
        "decode_layout": decode_layout,
        "samples": chosen.samples,
        "sample_seconds": sample_seconds,
        "workloads": chosen.workloads,
        "skipped": skipped,
        "speeds": speeds,
        "faults": costs,
    }
    text = msgspec.json.format(msgspec.json.encode(results)).decode()
    if target == "-":
        click.echo(text)
        return
    _show(results)
    if target:
        try:
            Path(target).write_text(text + "\n")
        except OSError as error:
            raise click.FileError(target, error.strerror) from None


def _check_role(options: dict[str, Any]) -> None:
    if (options["role"] == "decode") != bool(options["peer"]):
        raise click.UsageError("--role decode and --peer HOST:PORT go together")
    if options["role"] != "prompt":
        return
    context = click.get_current_context()
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        typed = source is click.core.ParameterSource.COMMANDLINE
        if typed and parameter.name not in _PROMPT_ROLE_OPTIONS:
            raise click.UsageError(f"give {parameter.opts[-1]} to the decode role")


def _workloads(options: dict[str, Any]) -> list[Workload]:
    default = ["llama8b"] if options["faults"] else WORKLOADS
    workloads = [WORKLOADS[name] for name in dict.fromkeys(options["workload"] or default)]
    if options["layers"]:
        return [msgspec.structs.replace(each, layers=options["layers"]) for each in workloads]
    return workloads


def _parse_layout(option: str, text: str) -> Arrangement:
    """Parse words such as `HND,block=32,tp=2`."""
    order = "NHD"
    numbers = {}
    for word in filter(None, map(str.strip, text.split(","))):
        key, _, value = (part.strip() for part in word.partition("="))
        if word.upper() in ("NHD", "HND"):
            order = word.upper()
        elif key.lower() in ("block", "tp"):
            numbers[key.lower()] = parse_int(f"{key} in {option}", value, 1)
        else:
            raise invalid(option, text, "some of NHD or HND, block=N and tp=N, with commas")
    tp = numbers.get("tp", 1)
    if tp > MOST_RANKS:
        raise invalid(f"tp in {option}", tp, f"at most {MOST_RANKS}")
    return Arrangement(order, block_size=numbers.get("block"), tp=tp)


def _check_writable(path: Path) -> None:
    """Fail before a long run, not after it. The file is not opened, so old results survive."""
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise invalid("--json", str(path), "a file that can be written")


def _show(results: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False)
    where = results["device"] if results["backend"] == "ascend" else "the CPU simulator"
    host = results["machine"]
    console.print(f"pdkv {results['pdkv']} on {where}; {host['cores']} cores of {host['cpu']}")
    if results["profile"]:
        console.print(f"The link is a model of {results['profile']}: no NPU was measured.")
    if results["prompt_layout"] != Arrangement() or results["decode_layout"] != Arrangement():
        console.print(f"From {results['prompt_layout']} to {results['decode_layout']}")
    costs = results["faults"]
    table, note = tables.faults(costs) if costs else tables.speeds(results["speeds"])
    console.print("", table, "", note, sep="\n")
    for name, why in results["skipped"].items():
        console.print(f"{name} was left out, since this host forbids it: {why}")
