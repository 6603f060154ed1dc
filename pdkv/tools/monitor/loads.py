"""Readings in the form of SGLang's /v1/loads. What pdkv cannot know is left out."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timezone
from typing import Any, NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric

import pdkv
from pdkv.errors import InvalidArgumentError
from pdkv.settings.parse import quoted
from pdkv.tools.monitor.readings import Reading, Stats

SECTIONS = ("core", "memory", "spec", "lora", "disagg", "queues", "all")
FORMATS = ("json", "prometheus")

_MODES = {"prompt": "prefill", "rank": "prefill", "decode": "decode"}
_GAUGE_PREFIXES = {"memory": "sglang_memory", "disaggregation": "sglang_disagg"}
_GB = 1 << 30  # as SGLang counts it


class Query(NamedTuple):
    ranks: Collection[int]
    sections: Collection[str]
    format: str


def parse_query(given: Iterable[tuple[str, str]], ranks: Collection[int]) -> Query:
    """An empty value is the default, and `include` may be repeated."""
    pairs = [(name, value.strip()) for name, value in given if value.strip()]
    parts = [part for name, value in pairs if name == "include" for part in value.split(",")]
    sections = {_one_of("section", part.strip(), SECTIONS) for part in parts if part.strip()}
    last = dict(pairs)
    if "dp_rank" in last:
        by_name = {str(rank): rank for rank in ranks}
        if last["dp_rank"] not in by_name:
            raise InvalidArgumentError(
                f"dp_rank {quoted(last['dp_rank'])} is not in this monitor's slice; the valid "
                f"ones are {min(ranks)} to {max(ranks)}"
            )
        ranks = [by_name[last["dp_rank"]]]
    everything = not sections or "all" in sections
    format = _one_of("format", last.get("format", "json"), FORMATS)
    return Query(ranks, SECTIONS if everything else sections, format)


def _one_of(kind: str, value: str, valid: Sequence[str]) -> str:
    if value not in valid:
        raise InvalidArgumentError(
            f"unknown {kind} {quoted(value)}; the valid ones are {', '.join(valid)}"
        )
    return value


def envelope(readings: Iterable[Reading], sections: Collection[str]) -> dict[str, Any]:
    return {
        "timestamp": datetime.now(timezone.utc).isoformat(),
        "version": pdkv.__version__,
        "loads": [_entry(reading, sections) for reading in readings],
    }


def _entry(reading: Reading, sections: Collection[str]) -> dict[str, Any]:
    """The core fields come whatever the sections are, as they do from SGLang."""
    entry: dict[str, Any] = {"timestamp": reading.timestamp, "dp_rank": reading.rank}
    if not reading.ready:  # or an engine that reports no load would look idle
        entry["unhealthy"] = reading.health.reason
    if stats := reading.stats:
        if stats.cache_tokens:
            entry["max_total_num_tokens"] = stats.cache_tokens
            if "memory" in sections:
                entry["memory"] = {"token_capacity": entry["max_total_num_tokens"]}
        if "disagg" in sections:
            entry["disaggregation"] = _disaggregation(reading, stats)
    return entry


def _disaggregation(reading: Reading, stats: Stats) -> dict[str, Any]:
    pace = reading.pace
    fields = {
        "mode": _MODES.get(stats.role),
        "prefill_inflight_queue_reqs": stats.offers_open,
        "decode_prealloc_queue_reqs": stats.holds if stats.role == "decode" else None,
        "decode_transfer_queue_reqs": stats.pulls_open,
        "kv_transfer_speed_gb_s": pace and pace.bytes_per_second / _GB,
        "kv_transfer_latency_ms": pace and pace.seconds * 1000,
    }
    return {name: value for name, value in fields.items() if value is not None}


def gauges(entries: Iterable[Mapping[str, Any]]) -> Iterable[Metric]:
    """`format=prometheus`: each number of each entry."""
    families: dict[str, GaugeMetricFamily] = {}
    for entry in entries:
        for name, value in _numbers("sglang", entry):
            if name not in families:
                help_text = "The field of this name in /v1/loads."
                families[name] = GaugeMetricFamily(name, help_text, labels=["dp_rank"])
            families[name].add_metric([str(entry["dp_rank"])], value)
    return families.values()


def _numbers(prefix: str, fields: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _numbers(_GAUGE_PREFIXES[name], value)
        elif isinstance(value, int | float) and name != "dp_rank":
            yield f"{prefix}_{name}", value
