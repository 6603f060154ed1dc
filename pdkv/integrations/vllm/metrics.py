"""Samples from the scheduler, for vLLM's log and /metrics. The names are `pdkv monitor`'s."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

import pdkv
from pdkv.integrations.vllm.messages import Loaded

# The name after "pdkv_": its label, if any, and its help.
_COUNTERS = {
    "loaded_tokens": ("", "Tokens that every rank loaded and verified."),
    "recomputed_tokens": ("", "Tokens that pulls left to recompute."),
    "skipped_tokens": ("", "Tokens that pulls skipped as local prefix hits."),
    "pulled_bytes": ("", "Bytes that crossed a link, kept or not."),
    "pulls": ("status", "Pulls, by the status of the rank that loaded least."),
    "unusable_tickets": ("", "Requests that could not use their ticket, and made no pull."),
    "refused_tickets": ("cause", "Tickets that were refused on arrival, by cause."),
    "offers": ("", "Offers made."),
    "offers_released": ("reason", "Offers that have ended."),
}
_LATENCY, _PHASES = "pull_duration_seconds", "pull_phase_seconds"
_HISTOGRAMS = {
    _LATENCY: ("", "The time of a pull on its slowest rank."),
    _PHASES: ("phase", "The part of that time in each phase that the pull went through."),
}


class Stats(KVConnectorStats):
    """`data["samples"]` is a list of (name, label, value)."""

    data: dict[str, Any]

    def add(self, name: str, value: float = 1, label: str = "") -> None:
        self.data.setdefault("samples", []).append((name, label, value))

    def add_load(self, wanted: range, ranks: list[Loaded], *, kept: bool) -> None:
        least = min(ranks, key=lambda rank: rank.tokens)
        stop = min(least.tokens, wanted.stop) if kept else wanted.start
        self.add("pulls", label=least.status)
        self.add("skipped_tokens", wanted.start)
        self.add("loaded_tokens", stop - wanted.start)
        self.add("recomputed_tokens", wanted.stop - stop)
        self.add("pulled_bytes", sum(rank.nbytes for rank in ranks))
        self.add(_LATENCY, max(rank.seconds for rank in ranks))

    def add_phases(self, phases: Mapping[str, float]) -> None:
        for phase, seconds in phases.items():
            if seconds:
                self.add(_PHASES, seconds, phase)

    def on_refusal(self, cause: str, message: str) -> None:
        self.add("refused_tickets", label=cause)

    def take(self) -> "Stats":
        taken, self.data = Stats(self.data), {}
        return taken

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "Stats") -> "Stats":
        for name, label, value in other.data.get("samples", ()):
            self.add(name, value, label)
        return self

    def reduce(self) -> dict[str, float]:
        totals: Counter[str] = Counter()
        for name, label, value in self.data.get("samples", ()):
            totals[f"{name}[{label}]" if label else name] += value
        return {name: round(total, 4) for name, total in totals.items()}


class Prometheus(KVConnectorPromMetrics):
    def __init__(self, config: Any, kinds: Any, labels: list[str], engines: dict[int, Any]) -> None:
        super().__init__(config, kinds, labels, engines)
        self._metrics = {
            name: self._counter_cls(
                name=f"pdkv_{name}",
                documentation=text,
                labelnames=[*labels, own] if own else labels,
            )
            for name, (own, text) in _COUNTERS.items()
        }
        for name, (own, text) in _HISTOGRAMS.items():
            self._metrics[name] = self._histogram_cls(
                name=f"pdkv_{name}",
                documentation=text,
                labelnames=[*labels, own] if own else labels,
                buckets=pdkv.LATENCY_BOUNDS,
            )
        for name in [_LATENCY, *(name for name, (own, _) in _COUNTERS.items() if not own)]:
            for values in engines.values():
                self._metrics[name].labels(*values)  # so that it reads 0, and is not absent

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for name, label, value in transfer_stats_data.get("samples", ()):
            series = self._metrics[name].labels(*engine, *([label] if label else []))
            (series.observe if name in _HISTOGRAMS else series.inc)(value)
