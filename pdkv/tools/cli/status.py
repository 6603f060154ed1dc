"""`pdkv status`: the health and counts of some engines, in the terminal."""

import contextlib
import json
import time
from typing import Any

import click
from rich.console import Console
from rich.live import Live

from pdkv.settings.parse import parse_address, parse_seconds
from pdkv.tools.cli.options import peer_options, settings_from
from pdkv.tools.cli.screen import screen
from pdkv.tools.monitor.readings import Observer, Reading

_UNLIMITED = 10_000  # columns, so that no cell is cut short


@click.command()
@click.argument("addresses", metavar="ADDRESS...", nargs=-1, required=True)
@click.option("--watch", is_flag=True, help="Ask again and again, until interrupted.")
@click.option(
    "--interval", default="1s", show_default=True, metavar="TIME", help="Between two rounds."
)
@click.option("--json", "as_json", is_flag=True, help="All of stats(), one line for each round.")
@peer_options
def status(
    addresses: tuple[str, ...], watch: bool, interval: str, as_json: bool, **given: Any
) -> None:
    """Show whether KV is flowing through some engines.

    Each ADDRESS is the HOST:PORT of a control port. Exits with 1 unless all are ready.
    """
    engines = dict(enumerate(parse_address("ADDRESS", address) for address in addresses))
    pause = parse_seconds("--interval", interval)
    console = Console()
    redraws = watch and console.is_terminal and not as_json
    if not redraws:
        console.width = _UNLIMITED
    with contextlib.ExitStack() as stack:
        observer = Observer(settings_from(**given), engines)
        stack.callback(observer.close)
        live = stack.enter_context(Live(console=console, auto_refresh=False)) if redraws else None
        if watch:
            stack.enter_context(contextlib.suppress(KeyboardInterrupt))
        while True:
            readings = observer.read_all()
            if as_json:
                click.echo(_as_json(readings))
            elif live:
                live.update(screen(readings), refresh=True)
            else:
                console.print(screen(readings))
            if not watch:
                raise SystemExit(0 if all(reading.ready for reading in readings) else 1)
            time.sleep(pause)


def _as_json(readings: list[Reading]) -> str:
    engines = []
    for reading in readings:
        stats = reading.stats.to_dict() if reading.stats else None
        engines.append(reading.verdict() | {"stats": stats})
    return json.dumps({"timestamp": time.time(), "engines": engines})
