"""pdkv's series in SGLang's /metrics, which adds up what each of a server's processes counts."""

import functools
from collections import Counter
from typing import Any

import pdkv
from pdkv.integrations.series import COUNTERS, HISTOGRAMS, LATENCY, PHASES

_REFUSED_LINKS = {"refused_links": ("cause", "Links that were refused, by cause.")}
_NO_SUCH_THING = ("recomputed_tokens", "unusable_tickets")  # here, such a request fails


@functools.cache
def _series() -> dict[str, Any]:
    import prometheus_client  # only now: it reads at import where SGLang's processes keep counts

    histogram = functools.partial(prometheus_client.Histogram, buckets=pdkv.LATENCY_BOUNDS)
    kinds: Any = (COUNTERS | _REFUSED_LINKS, prometheus_client.Counter), (HISTOGRAMS, histogram)
    return {
        name: kind(f"pdkv_{name}", text, [label] if label else [])
        for table, kind in kinds
        for name, (label, text) in table.items()
        if name not in _NO_SUCH_THING
    }


class Metrics:
    def __init__(self, enabled: bool) -> None:
        self._series = _series() if enabled else {}
        self._refusals: Counter[tuple[str, str]] = Counter()

    def add(self, name: str, value: float = 1, label: str = "") -> None:
        if self._series:
            series = self._series[name].labels(label) if label else self._series[name]
            (series.observe if name in HISTOGRAMS else series.inc)(value)

    def add_pull(self, result: pdkv.PullResult, skipped: int) -> None:
        self.add("pulls", label=result.status.name)
        self.add("skipped_tokens", skipped)
        self.add("loaded_tokens", result.loaded_tokens - skipped if result.ok else 0)
        self.add(LATENCY, result.seconds)
        for phase, seconds in result.phases.items():
            if seconds:
                self.add(PHASES, seconds, phase)

    def add_refusals(self, stats: dict[str, Any]) -> None:
        """Those that an agent has counted since the last call."""
        for name in ("refused_tickets", "refused_links"):
            for cause, count in stats[name].items():
                self.add(name, count - self._refusals[name, cause], cause)
                self._refusals[name, cause] = count
