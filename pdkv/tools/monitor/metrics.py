"""Readings as Prometheus metrics.

Each new value of a label is a new series, which Prometheus keeps for a long time. So an engine must
not be able to add values without bound. Its address makes one series, its version and weights
another, its peers a few each, and every other label takes its values from a list here, or is
"other".
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

from pdkv.settings.parse import printable
from pdkv.settings.policy import Action
from pdkv.status import Status
from pdkv.tools.monitor import peers
from pdkv.tools.monitor.readings import Reading, cache_tokens
from pdkv.wire import refusals
from pdkv.wire.stats import LATENCY_BOUNDS, PHASES, PeerStats, Stats

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_ENGINE = "dp_rank"  # the label for an engine's number in its pool, as in SGLang
_OTHER = "other"
_MOST_PEERS = 256
_LONGEST_LABEL = 200
_ROLES = ("prompt", "rank", "decode", "both")
_REASONS = (
    "draining", "sleeping", "dead", "stuck_worker", "rank_missing", "no_peer_reachable",
    "peer_frozen", "link_stuck", "peer_incompatible",
    "no_answer", "unreachable", "incompatible",
)  # fmt: skip
_RELEASES = ("pulled", "discarded", "revoked", "expired")
_PATHS = ("direct", "staged")
_STATUSES = tuple(Status.__members__)
_ACTIONS = tuple(action.value for action in Action)

_Engines = Mapping[str, Stats]  # those that have answered, by their label

# By the field of Stats: the metric's name after "pdkv_", and its help.
_COUNTERS = {
    "bytes": ("pulled_bytes", "Bytes that crossed a link, kept or not."),
    "reads": ("reads", "Pieces in which those bytes crossed."),
    "loaded_tokens": ("loaded_tokens", "Tokens that pulls loaded."),
    "recomputed_tokens": ("recomputed_tokens", "Tokens that pulls left to recompute."),
    "skipped_tokens": ("skipped_tokens", "Tokens that the decode side had already."),
    "verified_bytes": ("verified_bytes", "Bytes whose digests agreed on both sides."),
    "verify_mismatches": ("verify_mismatches", "Waves that arrived with the wrong bytes."),
    "offers": ("offers", "Offers made."),
    "kept": ("kept_prefixes", "Shared prefixes with a lifetime. They do not count as offers."),
    "late_messages": ("late_messages", "Messages about an offer that had ended."),
    "reaped_peers": ("reaped_peers", "Readers that were unlinked after falling silent."),
}
_GAUGES = {
    "links": ("links", "Links that are up."),
    "open_breakers": ("open_breakers", "Prompt engines whose pulls keep failing."),
    "offers_open": ("offers_open", "Offers whose blocks are leased."),
    "offered_tokens": ("offers_open_tokens", "Tokens in those offers."),
    "claims_open": ("claims_open", "Readers that are reading an offer."),
    "kept_open": ("kept_prefixes_open", "Kept prefixes that have not ended."),
    "kept_tokens": ("kept_prefixes_open_tokens", "Tokens in those."),
    "names_awaited": ("names_awaited", "Names that readers wait for, and that have no offer."),
    "holds": ("holds", "Tickets held for queued requests."),
    "pulls_running": ("pulls_running", "Pulls that are moving KV."),
    "pulls_waiting": ("pulls_waiting", "Pulls that have not begun to move KV."),
    "pulling_tokens": ("pulls_open_tokens", "Tokens in running and waiting pulls."),
    "staging_bytes": ("staging_bytes", "Size of the staging areas."),
    "staging_bytes_used": ("staging_used_bytes", "Staging that is in use."),
    "staging_fullest": ("staging_fullest_ratio", "The share in use of the fullest staging area."),
}


@dataclass(frozen=True, kw_only=True)
class _LabelledCounter:
    """A field of Stats that counts by key. A key is the labels' values, joined by "/"."""

    field: str
    name: str  # after "pdkv_"
    help: str
    labels: Mapping[str, Collection[str]]  # the values that each may have
    # The keys that alerts watch. They start at zero, since rate() misses a new series' first count.
    from_zero: Collection[str]


_LABELLED_COUNTERS = (
    _LabelledCounter(
        field="pulls",
        name="pulls",
        help="Pulls, by the code that ended them.",
        labels={"status": _STATUSES},
        from_zero=("SUCCESS", "LINK_BUSY"),
    ),
    _LabelledCounter(
        field="decisions",
        name="decisions",
        help="Failures, by code and by what was done about them.",
        labels={"status": _STATUSES, "action": _ACTIONS},
        from_zero=("FAILED/report", "UNKNOWN_ERROR/report"),
    ),
    _LabelledCounter(
        field="released",
        name="offers_released",
        help="Offers that ended, by why.",
        labels={"reason": _RELEASES},
        from_zero=_RELEASES,
    ),
    _LabelledCounter(
        field="waves",
        name="waves",
        help="Waves read, by path.",
        labels={"path": _PATHS},
        from_zero=_PATHS,
    ),
    _LabelledCounter(
        field="refused_tickets",
        name="refused_tickets",
        help="Tickets that were refused, by cause.",
        labels={"cause": refusals.TICKET_CAUSES},
        from_zero=refusals.TICKET_CAUSES,
    ),
    _LabelledCounter(
        field="refused_readers",
        name="refused_readers",
        help="Those of the refused tickets that were for this engine's own offers.",
        labels={"cause": refusals.TICKET_CAUSES},
        from_zero=refusals.TICKET_CAUSES,
    ),
    _LabelledCounter(
        field="prefix_matches",
        name="prefix_matches",
        help="Searches for the start of a prompt in an offer, by what came of them.",
        labels={"outcome": refusals.MATCH_OUTCOMES},
        from_zero=refusals.MATCH_OUTCOMES,
    ),
    _LabelledCounter(
        field="refused_links",
        name="refused_links",
        help="Tries to link that cannot succeed, by cause.",
        labels={"cause": refusals.LINK_CAUSES},
        from_zero=refusals.LINK_CAUSES,
    ),
)


@dataclass
class _Collector:
    """Hands finished metrics to prometheus_client, which takes them only from a collector."""

    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def exposition(families: Iterable[Metric]) -> bytes:
    """Metrics in Prometheus's text format."""
    return generate_latest(_Collector(families))


def metrics(readings: Sequence[Reading]) -> Iterator[Metric]:
    """All the metrics. An engine that did not answer has only those of its health."""
    yield from _health(readings)
    engines = {str(reading.index): reading.stats for reading in readings if reading.stats}
    yield from _numbers(engines)
    for counter in _LABELLED_COUNTERS:
        yield _labelled(counter, engines)
    yield from _latencies(engines)
    yield _builds(engines)
    yield _addresses(engines)
    yield from _peers(engines)


def _bounded(value: str, known: Collection[str]) -> str:
    return value if value in known else _OTHER


def _health(readings: Sequence[Reading]) -> Iterable[Metric]:
    up = GaugeMetricFamily("pdkv_up", "1 if the engine answered.", labels=[_ENGINE])
    ready = GaugeMetricFamily("pdkv_ready", "1 if KV can flow.", labels=[_ENGINE])
    routable = GaugeMetricFamily(
        "pdkv_routable", "1 if it should get requests, whatever its peers' state.", labels=[_ENGINE]
    )
    unhealthy = GaugeMetricFamily(
        "pdkv_unhealthy", "1 for the reason why KV cannot flow.", labels=[_ENGINE, "reason"]
    )
    info = GaugeMetricFamily("pdkv_engine_info", "The engine's role.", labels=[_ENGINE, "role"])
    in_service = GaugeMetricFamily(
        "pdkv_in_service",
        "0 until the engine first answers, and from a drain or a sleep until it serves again.",
        labels=[_ENGINE],
    )
    for reading in readings:
        engine = str(reading.index)
        in_service.add_metric([engine], reading.in_service)
        up.add_metric([engine], reading.stats is not None)
        ready.add_metric([engine], reading.ready)
        routable.add_metric([engine], reading.routable)
        cause = None if reading.ready else _bounded(reading.health.reason, _REASONS)
        for reason in (*_REASONS, _OTHER):
            unhealthy.add_metric([engine, reason], reason == cause)
        if reading.stats:
            info.add_metric([engine, _bounded(reading.stats.role, _ROLES)], 1)
    return up, ready, routable, in_service, unhealthy, info


def _numbers(engines: _Engines) -> Iterator[Metric]:
    """The metrics that are one number for each engine that has such a thing."""
    for kind, table in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
        for field, (name, help_text) in table.items():
            family = kind(f"pdkv_{name}", help_text, labels=[_ENGINE])
            for engine, stats in engines.items():
                value = getattr(stats, field)
                if value is not None:
                    family.add_metric([engine], value)
            yield family
    room = GaugeMetricFamily(
        "pdkv_cache_tokens", "Tokens that the cache has room for.", labels=[_ENGINE]
    )
    for engine, stats in engines.items():
        if tokens := cache_tokens(stats):
            room.add_metric([engine], tokens)
    yield room


def _labelled(counter: _LabelledCounter, engines: _Engines) -> Metric:
    labels = [_ENGINE, *counter.labels]
    family = CounterMetricFamily(f"pdkv_{counter.name}", counter.help, labels=labels)
    for engine, stats in engines.items():
        by_key = dict.fromkeys(counter.from_zero, 0) | getattr(stats, counter.field)
        by_values: Counter[tuple[str, ...]] = Counter()  # several keys may become "other"
        for key, count in by_key.items():
            by_values[_label_values(key, counter)] += count
        for values, count in by_values.items():
            family.add_metric([engine, *values], count)
    return family


def _label_values(key: str, counter: _LabelledCounter) -> tuple[str, ...]:
    parts = key.split("/")
    values = []
    for at, known in enumerate(counter.labels.values()):
        values.append(_bounded(parts[at], known) if at < len(parts) else _OTHER)
    return tuple(values)


def _latencies(engines: _Engines) -> Iterable[Metric]:
    whole = HistogramMetricFamily(
        "pdkv_pull_duration_seconds", "From pull() to its result.", labels=[_ENGINE]
    )
    phases = HistogramMetricFamily(
        "pdkv_pull_phase_seconds",
        "The part of that time in each phase that the pull went through.",
        labels=[_ENGINE, "phase"],
    )
    for engine, stats in engines.items():
        whole.add_metric([engine], _buckets(stats.pull_latency), stats.pull_seconds)
        counts: dict[str, Counter[str]] = {}
        seconds: dict[str, float] = {}
        for name, latency in stats.phase_latency.items():
            phase = _bounded(name, PHASES)
            counts.setdefault(phase, Counter()).update(latency)
            seconds[phase] = seconds.get(phase, 0.0) + stats.phase_seconds.get(name, 0.0)
        for phase, latency in counts.items():
            phases.add_metric([engine, phase], _buckets(latency), seconds[phase])
    return whole, phases


def _buckets(counts: Mapping[str, int]) -> list[tuple[str, int]]:
    """From the pulls in each bucket to the pulls up to each bound, as Prometheus counts them."""
    up_to = accumulate(counts.get(str(bound), 0) for bound in LATENCY_BOUNDS)
    bounds = map(floatToGoString, LATENCY_BOUNDS)
    return [*zip(bounds, up_to, strict=True), ("+Inf", sum(counts.values()))]


def _builds(engines: _Engines) -> Metric:
    family = GaugeMetricFamily(
        "pdkv_build_info",
        "The engine's release of pdkv, and the name of its weights.",
        labels=[_ENGINE, "version", "weights"],
    )
    for engine, stats in engines.items():
        family.add_metric([engine, _as_label(stats.version), _as_label(stats.weights or "")], 1)
    return family


def _addresses(engines: _Engines) -> Metric:
    family = GaugeMetricFamily(
        "pdkv_address_info",
        "The engine's address, as its peers have it in their label `peer`.",
        labels=[_ENGINE, "address"],
    )
    for engine, stats in engines.items():
        family.add_metric([engine, _as_label(stats.address)], 1)
    return family


def _as_label(text: str) -> str:
    return printable(text[:_LONGEST_LABEL])


def _peers(engines: _Engines) -> Iterator[Metric]:
    def gauge(name: str, help_text: str, value_of: Callable[[PeerStats], float | None]) -> Metric:
        family = GaugeMetricFamily(name, help_text, labels=[_ENGINE, "peer"])
        for engine, stats in engines.items():
            for address, peer in islice((stats.peers or {}).items(), _MOST_PEERS):
                value = value_of(peer)
                if value is not None:
                    family.add_metric([engine, address], value)
        return family

    yield gauge(
        "pdkv_peer_linked",
        "1 if the links to this prompt engine are up.",
        lambda peer: peer.linked,
    )
    yield gauge("pdkv_peer_pulls", "How many pulls count as the latest.", lambda peer: peer.pulls)
    yield gauge(
        "pdkv_peer_failed_pulls",
        "Those that failed, for another cause than overload.",
        lambda peer: peer.failed - peer.busy,
    )
    yield gauge(
        "pdkv_peer_read_seconds",
        "The mean time for which the latest pulls that succeeded read.",
        lambda peer: peer.phases.get("read", 0.0) / peer.succeeded if peer.succeeded else None,
    )
    yield gauge(
        "pdkv_peer_read_bytes_per_second",
        "The speed of the latest pulls while they read.",
        peers.read_rate,
    )
    yield gauge(
        "pdkv_peer_queue_seconds",
        "The mean wait of the latest pulls for the link.",
        peers.mean_queue_seconds,
    )
