"""`pdkv status`: the health and counts of a fleet, in the terminal."""

import contextlib
import json
import time
from typing import Any

import click
from rich.console import Console
from rich.live import Live

from pdkv.core.service import RESTING
from pdkv.settings.parse import parse_address, parse_seconds
from pdkv.tools.cli.options import peer_options, settings_from
from pdkv.tools.cli.screen import screen
from pdkv.tools.monitor.fleet import Fleet, Survey
from pdkv.tools.monitor.readings import Reading

_UNLIMITED = 10_000  # columns, so that no cell is cut short
_ROUTINE = (*RESTING, "no_peer_reachable")  # the last may follow a scale-down


@click.command()
@click.argument("addresses", metavar="ADDRESS...", nargs=-1, required=True)
@click.option("--only", is_flag=True, help="Ask only these addresses, and follow no peers.")
@click.option(
    "--strict", is_flag=True, help="Also exit with 1 if an engine that was found has a fault."
)
@click.option("--watch", is_flag=True, help="Ask again and again, until interrupted.")
@click.option(
    "--interval", default="1s", show_default=True, metavar="TIME", help="Between two rounds."
)
@click.option("--json", "as_json", is_flag=True, help="All of stats(), one line for each round.")
@peer_options
def status(
    addresses: tuple[str, ...],
    only: bool,
    strict: bool,
    watch: bool,
    interval: str,
    as_json: bool,
    **given: Any,
) -> None:
    """Show whether KV is flowing through a fleet.

    Each ADDRESS is the HOST:PORT of a control port. One is enough, since the other engines are
    found by following its peers. Exits with 1 unless all that were named are ready.
    """
    named = [parse_address("ADDRESS", address) for address in addresses]
    pause = parse_seconds("--interval", interval)
    console = Console()
    redraws = watch and console.is_terminal and not as_json
    if not redraws:
        console.width = _UNLIMITED
    with contextlib.ExitStack() as stack:
        fleet = Fleet(settings_from(**given), named, follows=not only)
        stack.callback(fleet.close)
        live = stack.enter_context(Live(console=console, auto_refresh=False)) if redraws else None
        if watch:
            stack.enter_context(contextlib.suppress(KeyboardInterrupt))
        while True:
            survey = fleet.survey()
            if as_json:
                click.echo(_as_json(survey))
            elif live:
                live.update(screen(survey), refresh=True)
            else:
                console.print(screen(survey))
            if not watch:
                raise SystemExit(0 if _is_well(survey, strict=strict) else 1)
            time.sleep(pause)


def _is_well(survey: Survey, *, strict: bool) -> bool:
    """A program that waits for one engine must not be held up by another, unless it asks to be."""
    faults = [each for each in survey.found if not (each.ready or each.health.reason in _ROUTINE)]
    return all(reading.ready for reading in survey.named) and not (strict and faults)


def _as_json(survey: Survey) -> str:
    return json.dumps(
        {
            "timestamp": time.time(),
            "engines": [_entry(reading) for reading in survey.named],
            "found": [_entry(reading) for reading in survey.found],
            "gone": survey.gone,
            "not_followed": survey.not_followed,
        }
    )


def _entry(reading: Reading) -> dict[str, Any]:
    stats = reading.stats.to_dict() if reading.stats else None
    return reading.verdict() | {"engine": reading.engine, "stats": stats}
