"""`pdkv status`: the health and counts of some engines, in the terminal."""

import contextlib
import json
import time
from collections.abc import Iterator, Sequence
from typing import Any

import click
from rich import filesize
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from pdkv.cli.options import peer_options, plain, settings_from
from pdkv.observe.readings import Observer, Reading, Stats
from pdkv.parse import parse_address, parse_seconds

_COUNTS = ("links", "open", "ended", "failed")
_UNLIMITED = 10_000  # columns: a pipe gets whole lines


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
    if not console.is_terminal:
        console.width = _UNLIMITED
    with contextlib.ExitStack() as stack:
        observer = Observer(settings_from(**given), engines)
        stack.callback(observer.close)
        redraws = watch and console.is_terminal and not as_json
        live = stack.enter_context(Live(console=console, auto_refresh=False)) if redraws else None
        if watch:
            stack.enter_context(contextlib.suppress(KeyboardInterrupt))
        while True:
            readings = [asked.result() for asked in [observer.read(rank) for rank in engines]]
            if as_json:
                rows = [reading.verdict() | {"stats": reading.reported} for reading in readings]
                click.echo(json.dumps({"timestamp": time.time(), "engines": rows}))
            elif live:
                live.update(_screen(readings), refresh=True)
            else:
                console.print(_screen(readings))
            if not watch:
                raise SystemExit(0 if all(reading.ready for reading in readings) else 1)
            time.sleep(pause)


def _screen(readings: Sequence[Reading]) -> Group:
    table = Table(box=None, pad_edge=False)
    for heading in ("engine", "role", "health", *_COUNTS):
        table.add_column(heading, justify="right" if heading in _COUNTS else "left")
    notes = []
    for reading in readings:
        stats = reading.stats
        health = Text(plain(reading.health.reason or "ready"), "green" if reading.ready else "red")
        counts = ["-" if n is None else f"{n:,}" for n in _counts(stats)]
        role = Text(plain(stats.role) if stats else "-")
        table.add_row(str(reading.address), role, health, *counts)
        notes += [Text(f"{reading.address}: {plain(note)}") for note in _notes(reading)]
    return Group(table, *[Text(), *notes] if notes else [])


def _counts(stats: Stats | None) -> Sequence[int | None]:
    """Of pulls on the decode side, and of offers on the prompt side."""
    if stats is None:
        return [None] * len(_COUNTS)
    if stats.role == "decode":
        failed = stats.pulls_ended - stats.pulls.get("SUCCESS", 0)
        return stats.links, stats.pulls_open, stats.pulls_ended, failed
    ended = sum(stats.released.values())
    return stats.links, stats.offers_open, ended, stats.released.get("expired", 0)


def _notes(reading: Reading) -> Iterator[str]:
    health, stats, pace = reading.health, reading.stats, reading.pace
    if not reading.ready:
        yield health.message + (
            f" {json.dumps(health.details)}" if stats and health.details else ""
        )
    if stats is None:
        return
    if stats.pulls_ended:
        yield (
            f"{stats.loaded_tokens:,} tokens loaded, {stats.recomputed_tokens:,} recomputed, "
            f"{filesize.decimal(stats.bytes)} read"
        )
    if pace:
        speed = filesize.decimal(int(pace.bytes_per_second))
        yield f"the latest pulls took {pace.seconds * 1000:.1f} ms each, at {speed}/s"
    if stats.holds:
        yield f"tickets held: {stats.holds:,}"
    if stats.decisions:
        yield "decisions: " + ", ".join(f"{name} {n:,}" for name, n in stats.decisions.items())
