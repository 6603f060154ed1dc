"""What `pdkv status` prints: the engines, their links to peers, notes, and what each runs."""

import json
from collections.abc import Iterator, Sequence

from rich import filesize
from rich.console import Group, JustifyMethod, RenderableType
from rich.table import Table
from rich.text import Text

from pdkv.tools.cli.options import plain
from pdkv.tools.monitor.peers import troubles
from pdkv.tools.monitor.readings import Reading, Stats

_ENGINE_COUNTS = ("links", "open", "ended", "failed", "refused")
_PEER_COUNTS = ("open", "pulls", "failed", "ms/pull", "queue ms", "read MB/s")
_MOST_PEERS = 64  # rows; a fleet has one for each pair of engines
_RECENT = 60  # seconds for which a refusal is shown in red


def screen(readings: Sequence[Reading]) -> Group:
    parts: list[RenderableType] = [_engines(readings)]
    if (peers := _peers(readings)).row_count:
        parts += [Text(), peers]
    notes = [
        f"{reading.address}: {plain(note)}" for reading in readings for note in _notes(reading)
    ]
    for lines in (notes, list(_fleet(readings))):
        parts += [Text(), *map(Text, lines)] if lines else []
    return Group(*parts)


def _table(names: Sequence[str], counts: Sequence[str], last: Sequence[str] = ()) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in (*names, *counts, *last):
        justify: JustifyMethod = "right" if heading in counts else "left"
        table.add_column(heading, justify=justify, no_wrap=heading in names)
    return table


def _number(value: float | None, scale: float | None = None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if scale is None else f"{value * scale:,.1f}"


def _engines(readings: Sequence[Reading]) -> Table:
    table = _table(("engine", "role", "health"), _ENGINE_COUNTS)
    for reading in readings:
        colour = "green" if reading.ready else "yellow" if reading.routable else "red"
        health = Text(plain(reading.health.reason or "ready"), colour)
        if (stats := reading.stats) is None:
            table.add_row(str(reading.address), "-", health, *"-" * len(_ENGINE_COUNTS))
            continue
        recent = any(last.seconds_ago < _RECENT for last in stats.last_refusals.values())
        table.add_row(
            str(reading.address),
            Text(plain(stats.role)),
            health,
            *map(_number, _counts(stats)),
            Text(_number(sum(stats.refused_tickets.values())), "red" if recent else ""),
        )
    return table


def _counts(stats: Stats) -> Sequence[int | None]:
    """Of pulls on the decode side, and of offers on the prompt side."""
    if stats.role == "decode":
        failed = stats.pulls_ended - stats.pulls.get("SUCCESS", 0)
        return stats.links, stats.pulls_open, stats.pulls_ended, failed
    ended = sum(stats.released.values())
    return stats.links, stats.offers_open, ended, stats.released.get("expired", 0)


def _peers(readings: Sequence[Reading]) -> Table:
    table = _table(("engine", "peer", "link"), _PEER_COUNTS, ("longest phase",))
    rows = [
        (reading.address, address, peer)
        for reading in readings
        if reading.stats
        for address, peer in sorted(reading.stats.peers.items())
    ]
    judged = list(zip(rows, troubles([peer for _, _, peer in rows]), strict=True))
    judged.sort(key=lambda row: not row[1])
    if (more := len(rows) - _MOST_PEERS) > 0:
        ailing = sum(bool(found) for _, found in judged[_MOST_PEERS:])
        table.caption = f"and {more:,} more, of which {ailing:,} are in trouble; --json has all"
    for (engine, address, peer), found in judged[:_MOST_PEERS]:
        table.add_row(
            str(engine),
            address,
            Text(",".join(found), "red") if found else Text("up" if peer.linked else "down"),
            *map(_number, (peer.open, peer.pulls, peer.failed)),
            _number(peer.seconds, 1000),
            _number(peer.queue_seconds, 1000),
            _number(peer.read_rate, 1e-6),
            Text(plain(peer.longest_phase or "-")),
        )
    return table


def _notes(reading: Reading) -> Iterator[str]:
    health, stats, pace = reading.health, reading.stats, reading.pace
    if not reading.ready:
        yield health.message + (
            f" {json.dumps(health.details)}" if stats and health.details else ""
        )
    if stats is None:
        return
    for cause, count in stats.refused_tickets.items():
        last = stats.last_refusals.get(cause)
        when = f"; the last {last.seconds_ago:,.0f} s ago: {last.message}" if last else ""
        yield f"tickets refused ({cause}): {count:,}{when}"
    for cause, count in stats.refused_links.items():
        yield f"links refused ({cause}): {count:,}"
    for address, peer in stats.peers.items():
        if peer.failure:
            yield f"peer {address} is failing: {peer.failure}"
    if stats.verify_mismatches:
        yield f"waves that arrived with the wrong bytes: {stats.verify_mismatches:,}"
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


def _fleet(readings: Sequence[Reading]) -> Iterator[str]:
    """Engines that run the same share a line, so a fleet that is half upgraded has two."""
    builds: dict[str, dict[str | None, list[str]]] = {}  # the addresses, by build and by weights
    for reading in readings:
        if stats := reading.stats:
            build = f"pdkv {stats.version}"
            builds.setdefault(build, {}).setdefault(stats.weights, []).append(str(reading.address))
    for build, engines in sorted(builds.items()):
        yield plain(build)
        for weights, addresses in engines.items():
            yield f"  weights {plain(weights or 'not named')}: {' '.join(addresses)}"
    if len(named := {weights for engines in builds.values() for weights in engines if weights}) > 1:
        yield f"These engines have {len(named)} different weights, between which no KV moves."
