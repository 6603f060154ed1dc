"""`pdkv drain`: take engines out of service from outside, and wait until they are idle."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Any

import click

from pdkv.driver.client import ControlClient
from pdkv.settings.parse import Address, parse_address, parse_int, parse_seconds
from pdkv.settings.settings import Settings
from pdkv.tools.cli.options import peer_options, plain, settings_from
from pdkv.tools.monitor.pool import slice_of
from pdkv.tools.monitor.readings import Observer, Reading, offers_awaited, pulls_ended, pulls_open
from pdkv.wire.messages import Drain, Draining, outcome_of

_POLL_SECONDS = 0.1


@click.command()
@click.argument("addresses", metavar="ADDRESS...", nargs=-1, required=True)
@click.option(
    "--engine-count",
    type=int,
    default=1,
    show_default=True,
    metavar="C",
    help="Each ADDRESS is the first of C engines on consecutive ports.",
)
@click.option(
    "--idle",
    default="5s",
    show_default=True,
    metavar="TIME",
    help="How long the engines must go without an offer, a held ticket or a pull.",
)
@click.option(
    "--deadline", default="2m", show_default=True, metavar="TIME", help="When to stop waiting."
)
@click.option("--wait-only", is_flag=True, help="Only wait until the engines are idle.")
@click.option("--undo", is_flag=True, help="Put the engines back in service.")
@peer_options
def drain(
    addresses: tuple[str, ...],
    engine_count: int,
    idle: str,
    deadline: str,
    wait_only: bool,
    undo: bool,
    **given: Any,
) -> None:
    """Make engines report that they are not ready, and wait until their KV has stopped moving.

    Each ADDRESS is the HOST:PORT of a control port. A draining engine still serves the requests
    that reach it. Exits with 1 unless all were drained and became idle before the deadline.
    """
    if wait_only and undo:
        raise click.UsageError("--undo does not wait, so it cannot go with --wait-only")
    engines = _engines(addresses, parse_int("--engine-count", engine_count, 1))
    quiet = parse_seconds("--idle", idle, zero=True)
    patience = parse_seconds("--deadline", deadline, zero=True)
    if quiet > patience and not undo:
        raise click.UsageError(f"--idle ({quiet:g} s) is longer than --deadline ({patience:g} s)")
    settings = settings_from(**given)

    faults = {} if wait_only else _switch_all(settings, engines, on=not undo)
    _show(faults)
    # One engine's fault does not end the wait for the others, whose pod is about to be stopped.
    engines = [engine for engine in engines if engine not in faults]
    busy = _wait(settings, engines, quiet, patience) if engines and not undo else {}
    _show(busy)
    for engine in engines:
        if engine not in busy:
            click.echo(f"{engine}: {'back in service' if undo else 'idle'}")
    raise SystemExit(1 if faults or busy else 0)


def _engines(addresses: Sequence[str], count: int) -> list[Address]:
    """`count` engines on consecutive ports from each address on. None is listed twice."""
    engines: list[Address] = []
    for address in addresses:
        first = parse_address("ADDRESS", address)
        engines += slice_of([str(first)], count).values()
    return list(dict.fromkeys(engines))


def _show(faults: Mapping[Address, str]) -> None:
    for engine, fault in faults.items():
        click.echo(f"{engine}: {plain(fault)}", err=True)


class _NotSwitchedError(Exception):
    pass


def _switch_all(settings: Settings, engines: list[Address], *, on: bool) -> dict[Address, str]:
    """Start or end every engine's drain. Gives the cause for each engine where that failed."""
    faults = {}
    with contextlib.closing(ControlClient(settings)) as client:
        for engine in engines:
            try:
                _switch(client, str(engine), on=on)
            except _NotSwitchedError as error:
                faults[engine] = str(error)
    return faults


def _switch(client: ControlClient, address: str, *, on: bool) -> None:
    """Start or end an engine's drain.

    An engine obeys only a request that names the present position of its switch, so that an old or
    repeated request does nothing. So the position is asked for first.
    """

    def ask(request: Drain) -> Draining:
        (reply,) = client.ask([address], request)
        if isinstance(reply, Draining):
            return reply
        raise _NotSwitchedError(outcome_of(reply, Draining).message)

    before = ask(Drain())
    after = ask(Drain(position=before.position, on=on))
    if after.on != on:
        raise _NotSwitchedError("it was restarted or switched meanwhile; run this again")


def _wait(
    settings: Settings, engines: list[Address], quiet: float, patience: float
) -> dict[Address, str]:
    """Wait until all the engines have been idle for `quiet` seconds, or `patience` has run out.

    Gives the cause for each engine that is not idle by then.
    """
    with contextlib.closing(Observer(settings, dict(enumerate(engines)))) as observer:
        started = time.monotonic()
        idle_since = dict.fromkeys(engines, started)
        last_activity: dict[Address, object] = {}
        while True:
            readings = observer.read_all()
            now = time.monotonic()
            busy = {}
            for reading in readings:
                engine = reading.address
                work = _open_work(reading)
                # A request may begin and end between two readings. It then shows only in these.
                stats = reading.stats
                activity = (stats.offers, pulls_ended(stats), work) if stats else None
                if work or activity != last_activity.get(engine, activity):
                    idle_since[engine] = now
                last_activity[engine] = activity
                idle_for = now - idle_since[engine]
                if work or idle_for < quiet:
                    cause = work or f"it has been idle for only {idle_for:.1f} s"
                    busy[engine] = f"not idle after {patience:g} s: {cause}"
            if not busy or now - started >= patience:
                return busy
            time.sleep(_POLL_SECONDS)


def _open_work(reading: Reading) -> str:
    """What keeps the engine from being idle now, in words. Empty if nothing does."""
    stats = reading.stats
    if stats is None:
        # An engine that gives no answer may be frozen, with offers that are still wanted.
        return "" if reading.health.reason == "dead" else reading.health.message
    counts = {
        "open offers": offers_awaited(stats),
        "readers": stats.claims_open,
        "held tickets": stats.holds,
        "open pulls": pulls_open(stats),
    }
    return ", ".join(f"{name}: {count}" for name, count in counts.items() if count)
