"""pdkv's series in SGLang's /metrics, which adds up what each of a server's processes counts."""

import functools
from collections import Counter
from typing import Any

import pdkv
from pdkv.integrations.series import LATENCY, PHASES, SERIES, Series

# The others are of what only vLLM does: computing what a pull left, and keeping KV for chats.
_SHARED = (
    "loaded_tokens",
    "skipped_tokens",
    "pulled_bytes",
    "pulls",
    "refused_tickets",
    "offers",
    "offers_released",
    LATENCY,
    PHASES,
)
_SERIES = {name: SERIES[name] for name in _SHARED}
_SERIES["refused_links"] = Series("Links that were refused, by cause.", label="cause")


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

    def add_pull(self, result: pdkv.PullResult, status: pdkv.Status, skipped: int) -> None:
        """`status` is the request's, which may have failed on another rank."""
        self.add("pulls", label=status.name)
        self.add("skipped_tokens", skipped)
        if status is pdkv.Status.SUCCESS:
            self.add("loaded_tokens", result.loaded_tokens - skipped)
        self.add(LATENCY, result.seconds)
        for phase, seconds in result.phases.items():
            if seconds:
                self.add(PHASES, seconds, label=phase)

    def add_refusals(self, stats: dict[str, Any]) -> None:
        """Add the refusals in an agent's stats that have not been added before."""
        new = _refusals_in(stats) - self._refusals
        for (name, cause), count in new.items():
            self.add(name, count, label=cause)
        self._refusals += new

    def skip_refusals(self, stats: dict[str, Any]) -> None:
        """From now on `add_refusals` gets this agent's stats. Those so far were another role's."""
        self._refusals = _refusals_in(stats)


def _refusals_in(stats: dict[str, Any]) -> Counter[tuple[str, str]]:
    names = ("refused_tickets", "refused_links")
    return Counter({(name, cause): count for name in names for cause, count in stats[name].items()})
