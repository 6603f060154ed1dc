"""Readings in the form of SGLang's /v1/loads. What pdkv cannot know is left out.

The names of the fields are SGLang's. Its `dp_rank` is an engine's number in the pool.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from prometheus_client.core import GaugeMetricFamily, Metric

import pdkv
from pdkv.errors import InvalidArgumentError
from pdkv.settings.parse import quoted
from pdkv.tools.monitor import peers
from pdkv.tools.monitor.readings import Reading, cache_tokens, is_puller, offers_awaited, pulls_open
from pdkv.wire.stats import Stats

SECTIONS = ("core", "memory", "spec", "lora", "disagg", "queues", "all")
FORMATS = ("json", "prometheus")

# By role. SGLang has no mode for an engine that does both: its "null" means that it does neither.
_MODES = {"prompt": "prefill", "rank": "prefill", "decode": "decode", "both": "both"}
_GAUGE_PREFIXES = {"memory": "sglang_memory", "disaggregation": "sglang_disagg"}
_GB = 1 << 30  # as SGLang counts it


@dataclass(frozen=True)
class Query:
    engines: Collection[int]  # their numbers in the pool
    sections: Collection[str]
    format: str


def parse_query(given: Iterable[tuple[str, str]], engines: Collection[int]) -> Query:
    """The parameters of a request, to a monitor that fronts these engines.

    An empty value means the default. `include` may be repeated; of any other, the last counts.
    """
    sections: set[str] = set()
    last = {}
    for name, value in given:
        if name == "include":
            parts = [part.strip() for part in value.split(",")]
            sections.update(_one_of("section", part, SECTIONS) for part in parts if part)
        elif value.strip():
            last[name] = value.strip()
    if "dp_rank" in last:
        engines = [_engine_named(last["dp_rank"], engines)]
    return Query(
        engines=engines,
        sections=SECTIONS if not sections or "all" in sections else sections,
        format=_one_of("format", last.get("format", "json"), FORMATS),
    )


def _engine_named(text: str, engines: Collection[int]) -> int:
    for index in engines:
        if str(index) == text:
            return index
    raise InvalidArgumentError(
        f"dp_rank {quoted(text)} is not in this monitor's slice; the valid ones are "
        f"{min(engines)} to {max(engines)}"
    )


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
    """One engine's loads. As in SGLang, the core fields come whatever the sections are."""
    entry: dict[str, Any] = {"timestamp": reading.timestamp, "dp_rank": reading.index}
    if not reading.ready:  # without this field, an engine that gives no load would look idle
        entry["unhealthy"] = reading.health.reason
    if stats := reading.stats:
        if capacity := cache_tokens(stats):
            entry["max_total_num_tokens"] = capacity
            if "memory" in sections:
                entry["memory"] = {"token_capacity": capacity}
        if "disagg" in sections:
            entry["disaggregation"] = _disaggregation(stats)
    return entry


def _disaggregation(stats: Stats) -> dict[str, Any]:
    latest = peers.together((stats.peers or {}).values())
    rate = peers.read_rate(latest)
    seconds = peers.mean_seconds(latest)
    fields = {
        "mode": _MODES.get(stats.role),
        "prefill_inflight_queue_reqs": offers_awaited(stats),
        "decode_prealloc_queue_reqs": stats.holds if is_puller(stats) else None,
        "decode_transfer_queue_reqs": pulls_open(stats),
        "kv_transfer_speed_gb_s": rate / _GB if rate else None,
        "kv_transfer_latency_ms": seconds * 1000 if seconds else None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def gauges(entries: Iterable[Mapping[str, Any]]) -> Iterable[Metric]:
    """The answer to `format=prometheus`, which has a gauge for each number of each entry."""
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
