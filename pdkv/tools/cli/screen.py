"""What `pdkv status` prints: the engines, their links to peers, notes, and what each runs.

An engine's own words always go through `plain` and into a `Text`, so that neither the terminal nor
rich takes them for commands.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec
import rich.console
from rich import filesize
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from pdkv.settings.parse import Address
from pdkv.tools.cli.options import plain
from pdkv.tools.monitor import peers
from pdkv.tools.monitor.fleet import Survey
from pdkv.tools.monitor.readings import (
    Reading,
    is_puller,
    pulls_cancelled,
    pulls_ended,
    pulls_failed,
    pulls_open,
)
from pdkv.wire.refusals import SPENT
from pdkv.wire.stats import LATEST_PULLS, LATEST_SECONDS, FailedPull, PeerStats, Stats

_ENGINE_COUNTS = ("links", "open", "ended", "failed", "refused")
_LINK_COUNTS = ("open", "pulls", "failed", "ms/pull", "queue ms", "read MB/s")
_MOST_LINKS = 64  # rows; a fleet has one for each pair of engines
_MOST_ADDRESSES = 8  # in one line
_RECENT = 60  # seconds for which a refusal is shown in red
_BRIEF = 0.05  # seconds; a failed pull that stopped sooner needs no explaining

_KEY_TO_ENGINES = (
    "Engines: offers on a prompt engine (failed: expired), pulls on a decode engine, or both as",
    "  offers+pulls, since its start. Links are counted for each device.",
)
_KEY_TO_LINKS = (
    f"Links: the latest {LATEST_PULLS} pulls within {LATEST_SECONDS // 60} minutes, on the device "
    "that fared worst. The times are means",
    "  of those that succeeded, without waits for a prefill. The rate is theirs while they read.",
)


def screen(survey: Survey) -> RenderableType:
    readings = survey.engines
    blank_line = Text()
    parts: list[RenderableType] = [_engine_table(readings)]
    key = list(_KEY_TO_ENGINES)
    if links := _links(survey):
        parts += [blank_line, _link_table(links)]
        key += _KEY_TO_LINKS
    notes = [
        f"{reading.address}: {plain(note)}"
        for reading in readings
        for note in _notes(reading, survey)
    ]
    for lines in (notes, list(_left_out(survey)), list(_releases_and_weights(readings))):
        if lines:
            parts.append(blank_line)
            parts += [Text(line) for line in lines]
    parts += [blank_line, *(Text(line, "dim") for line in key)]
    return rich.console.Group(*parts)


def _table(names: Sequence[str], counts: Sequence[str]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in names:
        table.add_column(heading, no_wrap=True)
    for heading in counts:
        table.add_column(heading, justify="right")
    return table


def _count(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"


def _scaled(value: float | None, scale: float) -> str:
    return "-" if value is None else f"{value * scale:,.1f}"


def _engine_table(readings: Sequence[Reading]) -> Table:
    table = _table(("engine", "role", "health"), _ENGINE_COUNTS)
    for reading in readings:
        health = Text(plain(reading.health.reason or "ready"), _colour(reading))
        stats = reading.stats
        if stats is None:
            table.add_row(str(reading.address), "-", health, *["-" for _ in _ENGINE_COUNTS])
            continue
        recent = any(last.seconds_ago < _RECENT for last in stats.last_refusals.values())
        table.add_row(
            str(reading.address),
            Text(plain(stats.role)),
            health,
            _count(stats.links),
            *_open_ended_failed(stats),
            Text(_count(sum(stats.refused_tickets.values())), "red" if recent else ""),
        )
    return table


def _colour(reading: Reading) -> str:
    if reading.ready:
        return "green"
    return "yellow" if reading.routable else "red"


def _open_ended_failed(stats: Stats) -> list[str]:
    """The cells that count an engine's offers or its pulls. If it does both, each is "2+1"."""
    offers = [
        _count(stats.offers_open),
        _count(sum(stats.released.values())),
        _count(stats.released.get("expired", 0)),
    ]
    pulls = [
        _count(pulls_open(stats)),
        _count(pulls_ended(stats)),
        _count(pulls_failed(stats)),
    ]
    if not is_puller(stats):
        return offers
    if stats.offers_open is None:  # also one of several devices, whose scheduler makes the offers
        return pulls
    return ["+".join(pair) for pair in zip(offers, pulls, strict=True)]


@dataclass(frozen=True)
class _Link:
    """From an engine that pulls, to one of its peers."""

    engine: Address
    peer: str
    stats: PeerStats
    is_gone: bool


def _links(survey: Survey) -> list[_Link]:
    gone = set(survey.gone)
    links = []
    for reading in survey.engines:
        if reading.stats and reading.stats.peers:
            for peer, stats in sorted(reading.stats.peers.items()):
                # That a peer which has gone cannot be reached is no trouble, but failed pulls are.
                is_gone = peer in gone and not stats.linked
                judged = msgspec.structs.replace(stats, failure="") if is_gone else stats
                name = survey.names.get(peer, peer)
                links.append(_Link(reading.address, name, judged, is_gone=is_gone))
    return links


def _link_table(links: list[_Link]) -> Table:
    table = _table(("engine", "peer", "link"), _LINK_COUNTS)
    table.add_column("longest phase")
    judged = list(zip(links, peers.troubles([link.stats for link in links]), strict=True))
    in_trouble = [(link, troubles) for link, troubles in judged if troubles]
    well = [(link, troubles) for link, troubles in judged if not troubles]
    if len(links) > _MOST_LINKS:
        hidden = len(links) - _MOST_LINKS
        ailing = len(in_trouble[_MOST_LINKS:])
        table.caption = f"and {hidden:,} more, of which {ailing:,} are in trouble; --json has all"
    for link, troubles in (in_trouble + well)[:_MOST_LINKS]:
        stats = link.stats
        if troubles:
            state = Text(",".join(troubles), "red")
        elif link.is_gone:
            state = Text("gone")
        else:
            state = Text("up" if stats.linked else "down")
        table.add_row(
            str(link.engine),
            link.peer,
            state,
            _count(stats.open),
            _count(stats.pulls),
            _count(stats.failed),
            _scaled(peers.mean_seconds(stats), 1000),
            _scaled(peers.mean_queue_seconds(stats), 1000),
            _scaled(peers.read_rate(stats), 1e-6),
            Text(plain(peers.longest_phase(stats) or "-")),
        )
    return table


def _notes(reading: Reading, survey: Survey) -> Iterator[str]:
    """What there is to say about an engine besides its row, trouble first."""
    health = reading.health
    stats = reading.stats
    if not reading.ready:
        # Without stats, the details are only this command's own code for the failure.
        details = f" {json.dumps(health.details)}" if stats and health.details else ""
        yield health.message + details
    if stats is None:
        return
    for cause, count in stats.refused_tickets.items():
        last = stats.last_refusals.get(cause)
        when = f"; the last {last.seconds_ago:,.0f} s ago: {last.message}" if last else ""
        yield f"tickets refused ({cause}): {count:,}{when}"
    for cause, count in stats.refused_links.items():
        yield f"links refused ({cause}): {count:,}"
    for address, peer in (stats.peers or {}).items():
        name = survey.names.get(address, address)
        if peer.failure and address not in survey.gone:
            yield f"peer {name} is failing: {peer.failure}"
        if peer.last_failed:
            yield f"the last failed pull from {name}: {_course_of(peer.last_failed)}"
    if stats.verify_mismatches:
        yield f"waves that arrived with the wrong bytes: {stats.verify_mismatches:,}"
    if pulls_ended(stats):
        yield (
            f"{stats.loaded_tokens:,} tokens loaded, {stats.recomputed_tokens:,} recomputed, "
            f"{filesize.decimal(stats.bytes)} read"
        )
    if cancelled := pulls_cancelled(stats):
        spent = ", or whose ticket was spent" if SPENT in stats.refused_tickets else ""
        yield f"pulls that were cancelled{spent}: {cancelled:,}"
    if stats.kept_open:
        yield f"prefixes kept: {stats.kept_open:,}, with {stats.kept_tokens or 0:,} tokens"
    if stats.prefix_matches:
        counts = (f"{outcome} {n:,}" for outcome, n in stats.prefix_matches.items())
        yield "prefixes asked for: " + ", ".join(counts)
    if stats.holds:
        yield f"tickets held: {stats.holds:,}"
    if stats.decisions:
        counts = (f"{name} {n:,}" for name, n in stats.decisions.items())
        devices = f", over its {stats.ranks:,} devices" if (stats.ranks or 0) > 1 else ""
        yield f"decisions{devices}: " + ", ".join(counts)


def _course_of(pull: FailedPull) -> str:
    course = f"{pull.status} after {pull.seconds:,.1f} s"
    if pull.stopping < _BRIEF:
        return course
    return f"{course}, and {pull.stopping:,.1f} s more until nothing could write to its blocks"


def _left_out(survey: Survey) -> Iterator[str]:
    """The addresses that were given or found, and have no row."""
    shown = {reading.address for reading in survey.engines}
    for reading in survey.named:
        if reading.engine and reading.address not in shown:
            health = "" if reading.ready else f", and is {plain(reading.health.reason)}"
            engine = survey.names.get(reading.engine, reading.engine)
            yield f"{reading.address} is a rank of {engine}{health}"
    if survey.gone:
        yield f"Gone, or out of this host's reach: {_some_of(survey.gone)}"
    by_objection: dict[str, list[str]] = {}
    for address, why in survey.not_followed.items():
        by_objection.setdefault(why, []).append(address)
    for why, addresses in by_objection.items():
        yield f"Not asked, since {why}: {_some_of(addresses)}"


def _some_of(addresses: Sequence[str]) -> str:
    more = len(addresses) - _MOST_ADDRESSES
    rest = f" and {more:,} more; --json has all" if more > 0 else ""
    return " ".join(addresses[:_MOST_ADDRESSES]) + rest


def _releases_and_weights(readings: Sequence[Reading]) -> Iterator[str]:
    """A heading for each release of pdkv, and under it a line for the engines of equal weights."""
    addresses: dict[str, dict[str | None, list[str]]] = {}  # by release, and then by weights
    named = set()
    for reading in readings:
        if stats := reading.stats:
            by_weights = addresses.setdefault(stats.version, {})
            by_weights.setdefault(stats.weights, []).append(str(reading.address))
            if stats.weights:
                named.add(stats.weights)
    for version, by_weights in sorted(addresses.items()):
        yield plain(f"pdkv {version}")
        for weights, engines in by_weights.items():
            yield f"  weights {plain(weights or 'not named')}: {' '.join(engines)}"
    if len(named) > 1:
        yield f"These engines have {len(named)} different weights, between which no KV moves."
