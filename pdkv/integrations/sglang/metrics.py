"""pdkv's series in SGLang's /metrics, which adds up what each of a server's processes counts."""

import functools
from collections import Counter
from typing import Any

import pdkv
from pdkv.integrations.series import LATENCY, PHASES, SERIES, Series

_SERIES = SERIES | {"refused_links": Series("Links that were refused, by cause.", label="cause")}
# A decode server computes no part of a prompt. A request that would count in these fails instead.
del _SERIES["recomputed_tokens"]
del _SERIES["repeated_prefills"]
del _SERIES["unusable_tickets"]


@functools.cache
def _register() -> dict[str, Any]:
    # Imported late, since it reads at import where SGLang's processes keep their counts.
    import prometheus_client

    metrics: dict[str, Any] = {}
    for name, series in _SERIES.items():
        labels = [series.label] if series.label else []
        if series.is_histogram:
            buckets = pdkv.LATENCY_BOUNDS
            metrics[name] = prometheus_client.Histogram(
                f"pdkv_{name}", series.help, labels, buckets=buckets
            )
        else:
            metrics[name] = prometheus_client.Counter(f"pdkv_{name}", series.help, labels)
    return metrics


class Metrics:
    """One rank's counts. Unless it is `enabled`, it drops them."""

    def __init__(self, *, enabled: bool) -> None:
        self._metrics = _register() if enabled else {}
        self._refusals: Counter[tuple[str, str]] = Counter()  # those added so far

    def add(self, name: str, value: float = 1, label: str = "") -> None:
        if not self._metrics:
            return
        metric = self._metrics[name].labels(label) if label else self._metrics[name]
        if _SERIES[name].is_histogram:
            metric.observe(value)
        else:
            metric.inc(value)

    def add_pull(self, result: pdkv.PullResult, skipped: int) -> None:
        self.add("pulls", label=result.status.name)
        self.add("skipped_tokens", skipped)
        self.add("loaded_tokens", result.loaded_tokens - skipped if result.ok else 0)
        self.add(LATENCY, result.seconds)
        for phase, seconds in result.phases.items():
            if seconds:
                self.add(PHASES, seconds, label=phase)

    def add_refusals(self, stats: dict[str, Any]) -> None:
        """Add the refusals in an agent's stats that have not been added before."""
        for name in ("refused_tickets", "refused_links"):
            for cause, count in stats[name].items():
                self.add(name, count - self._refusals[name, cause], label=cause)
                self._refusals[name, cause] = count
