"""pdkv's series in vLLM's log and /metrics.

The scheduler's process records samples, and vLLM carries them to the API server's process, which
has the Prometheus registry.
"""

from collections import Counter
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

import pdkv
from pdkv.integrations.series import LATENCY, PHASES, SERIES
from pdkv.integrations.vllm.messages import LoadOutcome


class ConnectorStats(KVConnectorStats):
    """Samples on their way to the API server: `data["samples"]` lists (name, label, value)."""

    data: dict[str, Any]

    def add(self, name: str, value: float = 1, label: str = "") -> None:
        self.data.setdefault("samples", []).append((name, label, value))

    def add_load(
        self, status: pdkv.Status, hit: int, loaded: int, by_rank: list[LoadOutcome]
    ) -> None:
        """Count a load that has ended on every rank, after which `loaded` tokens are in place."""
        slowest = max(by_rank, key=lambda outcome: outcome.seconds)
        self.add("pulls", label=status.name)
        self.add("skipped_tokens", hit)
        self.add("loaded_tokens", loaded - hit)
        self.add("pulled_bytes", sum(outcome.nbytes for outcome in by_rank))
        self.add(LATENCY, slowest.seconds)
        for phase, seconds in slowest.phases.items():
            if seconds:
                self.add(PHASES, seconds, label=phase)

    def take(self) -> "ConnectorStats":
        taken = ConnectorStats(self.data)
        self.data = {}
        return taken

    # What vLLM requires

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "ConnectorStats") -> "ConnectorStats":
        for name, label, value in other.data.get("samples", ()):
            self.add(name, value, label)
        return self

    def reduce(self) -> dict[str, float]:
        totals: Counter[str] = Counter()
        for name, label, value in self.data.get("samples", ()):
            totals[f"{name}[{label}]" if label else name] += value
        return {name: round(total, 4) for name, total in totals.items()}


class Prometheus(KVConnectorPromMetrics):
    """In the API server. `labels` are vLLM's own, and `engines` has their values by engine."""

    def __init__(self, config: Any, kinds: Any, labels: list[str], engines: dict[int, Any]) -> None:
        super().__init__(config, kinds, labels, engines)
        self._metrics = {}
        for name, series in SERIES.items():
            description = {
                "name": f"pdkv_{name}",
                "documentation": series.help,
                "labelnames": [*labels, series.label] if series.label else labels,
            }
            if series.is_histogram:
                metric = self._histogram_cls(**description, buckets=pdkv.LATENCY_BOUNDS)
            else:
                metric = self._counter_cls(**description)
            if not series.label:
                for values in engines.values():
                    metric.labels(*values)  # so that it reads 0, and is not absent
            self._metrics[name] = metric

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for name, label, value in transfer_stats_data.get("samples", ()):
            values = [*engine, label] if label else engine
            metric = self._metrics[name].labels(*values)
            if SERIES[name].is_histogram:
                metric.observe(value)
            else:
                metric.inc(value)
