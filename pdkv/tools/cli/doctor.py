"""`pdkv doctor`: this host, the way to a peer, and the acceptance run."""

import re
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from pdkv.errors import InvalidArgumentError
from pdkv.pump.library import transfer_backend_of
from pdkv.settings.parse import Address, invalid, parse_address
from pdkv.settings.settings import Settings
from pdkv.tools.cli.options import peer_options, plain, settings_from
from pdkv.tools.doctor import other_host
from pdkv.tools.doctor.ascend import Ascend
from pdkv.tools.doctor.findings import Finding
from pdkv.tools.doctor.hardware import Step, acceptance_run, choose_steps
from pdkv.tools.doctor.host import check_host
from pdkv.tools.doctor.peer import check_peer
from pdkv.tools.doctor.report import Report, set_aside, this_host
from pdkv.tools.doctor.subject import Place, Subject
from pdkv.tools.rig.roles import facing

_REPORT = Path("pdkv-hardware-report.json")
_COLOURS = {"ok": "green", "warn": "yellow", "FAIL": "red"}


@click.command()
@click.argument("address", required=False)
@click.option(
    "--hardware",
    is_flag=True,
    help="The acceptance run: on two devices of this host, or with ADDRESS, between two hosts.",
)
@click.option(
    "--listen",
    metavar="HOST:PORT",
    help="With --hardware, be the prompt host: wait here for the other host's run.",
)
@click.option(
    "--devices",
    metavar="LIST",
    help="Free NPUs to use, such as npu:2,npu:3; or cpu, for the simulator.  [default: npu:0,npu:1 "
    "on an Ascend host, else cpu]",
)
@click.option(
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    help=f"Where --hardware writes its report.  [default: {_REPORT}]",
)
@click.option(
    "--only",
    metavar="LIST",
    help="With --hardware, run only these checks or sections, by their names in the report.",
)
@peer_options
def doctor(
    address: str | None,
    hardware: bool,
    listen: str | None,
    devices: str | None,
    report: Path | None,
    only: str | None,
    **given: Any,
) -> None:
    """Check this host, and say how to fix each fault.

    With the ADDRESS of a peer's control port, go on to check that port, the secret, the version,
    each rank's data port and the link. Exits with 1 if a check fails.

    The acceptance run between two hosts:

    \b
      pdkv doctor --hardware --listen HOST:PORT --secret-file FILE
      pdkv doctor --hardware HOST:PORT --secret-file FILE
    """
    for name, value in (("--report", report), ("--listen", listen), ("--only", only)):
        if value and not hardware:
            raise click.UsageError(f"{name} is for --hardware")
    if listen and (address or report or only):
        raise click.UsageError(
            "--listen only waits; give ADDRESS, --report and --only on the other host"
        )
    steps = choose_steps(only)
    peer = None if address is None else parse_address("ADDRESS", address)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        settings = settings_from(**given, listen=listen)
    warnings.filterwarnings("ignore", "ignoring unknown variable")  # check_host shows it once
    if peer:
        settings._check_reach(str(peer))
        settings = facing(peer, settings) if hardware else settings
    ascend = Ascend()
    both_sides_here = hardware and not (peer or listen)
    chosen = _devices(devices, settings, ascend, needed=2 if both_sides_here else 1)

    host = _section("This host", check_host(settings, [str(each.message) for each in caught]))
    if chosen[0] == "cpu":
        why = "the simulator was chosen" if ascend.present or devices else "no driver or device"
        found = f"{why}; --devices npu:0 checks the driver, CANN, torch-npu and device IPs"
        host += _section("Ascend", [Finding("skip", "NPU", found)])
    else:
        host += _section("Ascend", ascend.check(transfer_backend_of(settings.backend_options)))
    findings = list(host)
    if listen:
        place = Place.of(chosen[0], settings)
        other_host.serve(place, this_host(place, host), lambda text: click.echo(plain(text)))
    elif hardware:
        findings += _hardware(peer, settings, chosen, host, report, steps)
    elif peer:
        findings += _section(f"Peer {peer}", check_peer(peer, settings, chosen[0]))
    verdicts = [finding.verdict for finding in findings]
    click.echo(f"Faults: {verdicts.count('FAIL')}. Warnings: {verdicts.count('warn')}.")
    raise SystemExit(1 if "FAIL" in verdicts else 0)


def _hardware(
    peer: Address | None,
    settings: Settings,
    devices: list[str],
    checked: list[Finding],
    path: Path | None,
    steps: list[Step],
) -> list[Finding]:
    with ExitStack() as stack:
        if peer:
            place = Place.of(devices[0], settings)
            other = other_host.OtherHost(stack, peer, place)
            subject = Subject(other, place)
            prompt = other.host
            findings = _section(f"The prompt host, {peer.host}", prompt.findings)
        else:
            subject = Subject.on_this_host(devices, settings)
            prompt = this_host(Place.of(devices[0], settings), checked)
            findings = []
        if path is None and (earlier := set_aside(_REPORT)):
            click.echo(f"The last run's report is now {earlier}.")
        decode = this_host(subject.decode, checked)
        report = Report(path or _REPORT, prompt, decode, two_hosts=bool(peer))
        title = f"Acceptance run from {plain(prompt.device)} to {subject.decode.device}"
        if report.simulated:
            title = "Acceptance run, SIMULATED on the CPU: it says nothing about any NPU"
        return findings + _section(title, acceptance_run(subject, report, steps))


def _section(title: str, findings: Iterable[Finding]) -> list[Finding]:
    """Print each finding as it is made, and return them all."""
    click.secho(title, bold=True)
    shown = []
    for finding in findings:
        verdict = click.style(f"{finding.verdict:<4}", fg=_COLOURS.get(finding.verdict))
        click.echo(f"  {verdict}  {plain(finding.check)}: {plain(finding.found)}")
        if finding.fix:
            click.echo(f"        fix: {plain(finding.fix)}")
        shown.append(finding)
    return shown


def _devices(given: str | None, settings: Settings, ascend: Ascend, needed: int) -> list[str]:
    if given is None:
        on_npu = settings.backend == "ascend" or (settings.backend == "auto" and ascend.present)
        given = "npu:0,npu:1" if on_npu else "cpu"
    devices = [device.strip().lower() for device in given.split(",")]
    simulated = set(devices) == {"cpu"}
    if not simulated and not all(re.fullmatch(r"npu:(0|[1-9][0-9]*)", each) for each in devices):
        raise invalid("--devices", given, "cpu, or NPUs such as npu:0,npu:1")
    if settings.backend == ("ascend" if simulated else "sim"):
        raise InvalidArgumentError(
            f"--devices {given} cannot be used with PDKV_BACKEND={settings.backend}; drop one"
        )
    if simulated:
        return ["cpu"] * needed
    if len(set(devices[:needed])) < needed:
        raise invalid("--devices", given, "two different NPUs for --hardware, such as npu:0,npu:1")
    return devices[:needed]
