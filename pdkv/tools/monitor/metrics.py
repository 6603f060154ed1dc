"""Readings as Prometheus metrics.

An engine cannot add series without bound: its version and weights make one, its peers a few each,
and every other label's values come from a list here.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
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
from pdkv.tools.monitor.readings import Reading, Stats
from pdkv.wire import refusals
from pdkv.wire.stats import LATENCY_BOUNDS, PHASES

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_OTHER = "other"
_MOST_PEERS = 256
_LONGEST_LABEL = 200
_ROLES = ("prompt", "rank", "decode")
_REASONS = (
    "draining", "sleeping", "dead", "stuck_worker", "rank_missing", "no_peer_reachable",
    "peer_frozen", "link_stuck", "peer_incompatible",
    "no_answer", "unreachable", "incompatible",
)  # fmt: skip
_RELEASES = ("pulled", "discarded", "revoked", "expired")
_PATHS = ("direct", "staged")
_STATUSES = tuple(Status.__members__)
_ACTIONS = tuple(action.value for action in Action)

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
    "late_messages": ("late_messages", "Messages about an offer that had ended."),
    "reaped_peers": ("reaped_peers", "Readers that were unlinked after falling silent."),
}
_GAUGES = {
    "links": ("links", "Links that are up."),
    "open_breakers": ("open_breakers", "Prompt engines from which pulls are refused for now."),
    "offers_open": ("offers_open", "Offers whose blocks are leased."),
    "offered_tokens": ("offers_open_tokens", "Tokens in those offers."),
    "claims_open": ("claims_open", "Readers that are reading an offer."),
    "names_awaited": ("names_awaited", "Names that readers wait for, and that have no offer."),
    "holds": ("holds", "Tickets held for queued requests."),
    "pulls_running": ("pulls_running", "Pulls that are moving KV."),
    "pulls_waiting": ("pulls_waiting", "Pulls that have not begun to move KV."),
    "pulling_tokens": ("pulls_open_tokens", "Tokens in running and waiting pulls."),
    "staging_bytes": ("staging_bytes", "Size of the staging areas."),
    "staging_bytes_used": ("staging_used_bytes", "Staging that is in use."),
    "cache_tokens": ("cache_tokens", "Tokens that the cache has room for."),
}
_PEER_GAUGES = {
    "linked": ("peer_linked", "1 if the links to this prompt engine are up."),
    "read_rate": ("peer_read_bytes_per_second", "The speed of the latest pulls while they read."),
    "queue_seconds": ("peer_queue_seconds", "The mean wait of the latest pulls for the link."),
}


@dataclass
class _Collected:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def exposition(families: Iterable[Metric]) -> bytes:
    return generate_latest(_Collected(families))


def metrics(readings: Sequence[Reading]) -> Iterator[Metric]:
    """An engine that did not answer has its health and nothing else."""
    yield from _health(readings)
    engines = {str(reading.rank): reading.stats for reading in readings if reading.stats}
    for kind, table in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
        for field, (name, help_text) in table.items():
            family = kind(f"pdkv_{name}", help_text, labels=["dp_rank"])
            for rank, stats in engines.items():
                if (value := getattr(stats, field)) is not None:
                    family.add_metric([rank], value)
            yield family
    yield from _outcomes(engines)
    yield from _latencies(engines)
    yield _builds(engines)
    yield from _peers(engines)


def _bounded(value: str, known: Collection[str]) -> str:
    return value if value in known else _OTHER


def _health(readings: Sequence[Reading]) -> Iterable[Metric]:
    up = GaugeMetricFamily("pdkv_up", "1 if the engine answered.", labels=["dp_rank"])
    ready = GaugeMetricFamily("pdkv_ready", "1 if KV can flow.", labels=["dp_rank"])
    unhealthy = GaugeMetricFamily(
        "pdkv_unhealthy", "1 for the reason why KV cannot flow.", labels=["dp_rank", "reason"]
    )
    info = GaugeMetricFamily("pdkv_engine_info", "The engine's role.", labels=["dp_rank", "role"])
    in_service = GaugeMetricFamily(
        "pdkv_in_service",
        "0 until the engine first answers, and from a drain or a sleep until it serves again.",
        labels=["dp_rank"],
    )
    for reading in readings:
        rank = str(reading.rank)
        in_service.add_metric([rank], reading.in_service)
        up.add_metric([rank], reading.stats is not None)
        ready.add_metric([rank], reading.ready)
        cause = None if reading.ready else _bounded(reading.health.reason, _REASONS)
        for reason in (*_REASONS, _OTHER):
            unhealthy.add_metric([rank, reason], reason == cause)
        if reading.stats:
            info.add_metric([rank, _bounded(reading.stats.role, _ROLES)], 1)
    return up, ready, in_service, unhealthy, info


def _outcomes(engines: Mapping[str, Stats]) -> Iterator[Metric]:
    # Series that alerts watch start at zero, since rate() misses the first count of a new one.
    for field, name, help_text, labels, from_zero in (
        ("pulls", "pulls", "Pulls, by the code that ended them.",
            {"status": _STATUSES}, ["SUCCESS", "LINK_BUSY"]),
        ("decisions", "decisions", "Failures, by code and by what was done about them.",
            {"status": _STATUSES, "action": _ACTIONS}, ["FAILED/report", "UNKNOWN_ERROR/report"]),
        ("released", "offers_released", "Offers that ended, by why.",
            {"reason": _RELEASES}, _RELEASES),
        ("waves", "waves", "Waves read, by path.",
            {"path": _PATHS}, _PATHS),
        ("refused_tickets", "refused_tickets", "Tickets that were refused, by cause.",
            {"cause": refusals.TICKET_CAUSES}, refusals.TICKET_CAUSES),
        ("refused_links", "refused_links", "Tries to link that cannot succeed, by cause.",
            {"cause": refusals.LINK_CAUSES}, refusals.LINK_CAUSES),
    ):  # fmt: skip
        family = CounterMetricFamily(f"pdkv_{name}", help_text, labels=["dp_rank", *labels])
        for rank, stats in engines.items():
            counts: Counter[tuple[str, ...]] = Counter()
            for key, count in (dict.fromkeys(from_zero, 0) | getattr(stats, field)).items():
                counts[tuple(map(_bounded, [*key.split("/"), ""], labels.values()))] += count
            for values, count in counts.items():
                family.add_metric([rank, *values], count)
        yield family


def _latencies(engines: Mapping[str, Stats]) -> Iterable[Metric]:
    whole = HistogramMetricFamily(
        "pdkv_pull_duration_seconds", "From pull() to its result.", labels=["dp_rank"]
    )
    phases = HistogramMetricFamily(
        "pdkv_pull_phase_seconds",
        "The part of that time in each phase that the pull went through.",
        labels=["dp_rank", "phase"],
    )
    for rank, stats in engines.items():
        whole.add_metric([rank], _buckets(stats.pull_latency), stats.pull_seconds)
        counts: dict[str, Counter[str]] = {}
        seconds: dict[str, float] = {}
        for name, latency in stats.phase_latency.items():
            phase = _bounded(name, PHASES)
            counts.setdefault(phase, Counter()).update(latency)
            seconds[phase] = seconds.get(phase, 0.0) + stats.phase_seconds.get(name, 0.0)
        for phase, latency in counts.items():
            phases.add_metric([rank, phase], _buckets(latency), seconds[phase])
    return whole, phases


def _buckets(counts: Mapping[str, int]) -> list[tuple[str, int]]:
    below = accumulate(counts.get(str(bound), 0) for bound in LATENCY_BOUNDS)
    bounds = map(floatToGoString, LATENCY_BOUNDS)
    return [*zip(bounds, below, strict=True), ("+Inf", sum(counts.values()))]


def _builds(engines: Mapping[str, Stats]) -> Metric:
    family = GaugeMetricFamily(
        "pdkv_build_info",
        "The engine's release of pdkv, and the name of its weights.",
        labels=["dp_rank", "version", "weights"],
    )
    for rank, stats in engines.items():
        names = (printable(name[:_LONGEST_LABEL]) for name in (stats.version, stats.weights or ""))
        family.add_metric([rank, *names], 1)
    return family


def _peers(engines: Mapping[str, Stats]) -> Iterator[Metric]:
    for field, (name, help_text) in _PEER_GAUGES.items():
        family = GaugeMetricFamily(f"pdkv_{name}", help_text, labels=["dp_rank", "peer"])
        for rank, stats in engines.items():
            for address, peer in islice(stats.peers.items(), _MOST_PEERS):
                if (value := getattr(peer, field)) is not None:
                    family.add_metric([rank, address], value)
        yield family
