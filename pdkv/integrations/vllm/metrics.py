"""Samples from the scheduler, for vLLM's log and /metrics."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

import pdkv
from pdkv.integrations.series import COUNTERS, HISTOGRAMS, LATENCY, PHASES
from pdkv.integrations.vllm.messages import Loaded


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
        self.add(LATENCY, max(rank.seconds for rank in ranks))

    def add_phases(self, phases: Mapping[str, float]) -> None:
        for phase, seconds in phases.items():
            if seconds:
                self.add(PHASES, seconds, phase)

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
            for name, (own, text) in COUNTERS.items()
        }
        for name, (own, text) in HISTOGRAMS.items():
            self._metrics[name] = self._histogram_cls(
                name=f"pdkv_{name}",
                documentation=text,
                labelnames=[*labels, own] if own else labels,
                buckets=pdkv.LATENCY_BOUNDS,
            )
        for name in [LATENCY, *(name for name, (own, _) in COUNTERS.items() if not own)]:
            for values in engines.values():
                self._metrics[name].labels(*values)  # so that it reads 0, and is not absent

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for name, label, value in transfer_stats_data.get("samples", ()):
            series = self._metrics[name].labels(*engine, *([label] if label else []))
            (series.observe if name in HISTOGRAMS else series.inc)(value)
