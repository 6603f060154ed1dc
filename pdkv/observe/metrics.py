"""Readings as Prometheus metrics. Every label's values come from a list here, never from a peer."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

from pdkv.core.counters import LATENCY_BOUNDS
from pdkv.core.policy import Action
from pdkv.observe.readings import Reading, Stats
from pdkv.status import Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_OTHER = "other"
_ROLES = ("prompt", "rank", "decode")
_REASONS = (
    "draining", "sleeping", "dead", "stuck_worker", "rank_missing", "no_peer_reachable",
    "peer_frozen", "link_stuck",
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
    "loaded_tokens": ("loaded_tokens", "Tokens that pulls loaded and verified."),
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
    "holds": ("holds", "Tickets held for queued requests."),
    "pulls_running": ("pulls_running", "Pulls that are moving KV."),
    "pulls_waiting": ("pulls_waiting", "Pulls that have not begun to move KV."),
    "pulling_tokens": ("pulls_open_tokens", "Tokens in running and waiting pulls."),
    "staging_bytes": ("staging_bytes", "Size of the staging areas."),
    "staging_bytes_used": ("staging_used_bytes", "Staging that is in use."),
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
    yield _latency(engines)


def _bounded(value: str, known: Collection[str]) -> str:
    return value if value in known else _OTHER


def _health(readings: Sequence[Reading]) -> Iterable[Metric]:
    up = GaugeMetricFamily("pdkv_up", "1 if the engine answered.", labels=["dp_rank"])
    ready = GaugeMetricFamily("pdkv_ready", "1 if KV can flow.", labels=["dp_rank"])
    unhealthy = GaugeMetricFamily(
        "pdkv_unhealthy", "1 for the reason why KV cannot flow.", labels=["dp_rank", "reason"]
    )
    info = GaugeMetricFamily("pdkv_engine_info", "The engine's role.", labels=["dp_rank", "role"])
    for reading in readings:
        rank = str(reading.rank)
        up.add_metric([rank], reading.stats is not None)
        ready.add_metric([rank], reading.ready)
        cause = None if reading.ready else _bounded(reading.health.reason, _REASONS)
        for reason in (*_REASONS, _OTHER):
            unhealthy.add_metric([rank, reason], reason == cause)
        if reading.stats:
            info.add_metric([rank, _bounded(reading.stats.role, _ROLES)], 1)
    return up, ready, unhealthy, info


def _outcomes(engines: Mapping[str, Stats]) -> Iterator[Metric]:
    # Series that alerts watch start at zero, since rate() misses the first count of a new one.
    for field, name, help_text, labels, from_zero in (
        ("pulls", "pulls", "Pulls, by the code that ended them.",
            {"status": _STATUSES}, ["SUCCESS"]),
        ("decisions", "decisions", "Failures, by code and by what was done about them.",
            {"status": _STATUSES, "action": _ACTIONS}, ["FAILED/report", "UNKNOWN_ERROR/report"]),
        ("released", "offers_released", "Offers that ended, by why.",
            {"reason": _RELEASES}, _RELEASES),
        ("waves", "waves", "Waves read, by path.",
            {"path": _PATHS}, _PATHS),
    ):  # fmt: skip
        family = CounterMetricFamily(f"pdkv_{name}", help_text, labels=["dp_rank", *labels])
        for rank, stats in engines.items():
            counts: Counter[tuple[str, ...]] = Counter()
            for key, count in (dict.fromkeys(from_zero, 0) | getattr(stats, field)).items():
                counts[tuple(map(_bounded, [*key.split("/"), ""], labels.values()))] += count
            for values, count in counts.items():
                family.add_metric([rank, *values], count)
        yield family


def _latency(engines: Mapping[str, Stats]) -> Metric:
    family = HistogramMetricFamily(
        "pdkv_pull_duration_seconds", "From pull() to its result.", labels=["dp_rank"]
    )
    for rank, stats in engines.items():
        below = accumulate(stats.pull_latency.get(str(bound), 0) for bound in LATENCY_BOUNDS)
        buckets = list(zip(map(floatToGoString, LATENCY_BOUNDS), below, strict=True))
        buckets.append(("+Inf", sum(stats.pull_latency.values())))
        family.add_metric([rank], buckets, stats.pull_seconds)
    return family
