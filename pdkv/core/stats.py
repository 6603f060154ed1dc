"""What an agent counts, and how the counts of an engine's ranks add up."""

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pdkv.settings import limits
from pdkv.settings.parse import printable
from pdkv.status import Status

LATENCY_BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
PHASES = (
    "queue", "link", "claim", "read", "confirm", "stage", "prefill", "device", "blocks", "retry",
    "cleanup",
)  # fmt: skip
_LONGEST_REFUSAL = 400  # characters
_BUCKETS = (*map(str, LATENCY_BOUNDS), "+Inf")


def _histogram() -> list[int]:
    return [0] * len(_BUCKETS)


@dataclass
class Counters:
    """These only grow. docs/operations.md describes each."""

    offers: int = 0
    released: Counter[str] = field(default_factory=Counter)
    late_messages: int = 0
    reaped_peers: int = 0
    pulls: Counter[Status] = field(default_factory=Counter)
    decisions: Counter[str] = field(default_factory=Counter)
    waves: Counter[str] = field(default_factory=Counter)
    loaded_tokens: int = 0
    skipped_tokens: int = 0
    recomputed_tokens: int = 0
    bytes: int = 0
    reads: int = 0
    verified_bytes: int = 0
    verify_mismatches: int = 0
    pull_seconds: float = 0.0
    pull_latency: list[int] = field(default_factory=_histogram)
    phase_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    phase_latency: dict[str, list[int]] = field(default_factory=lambda: defaultdict(_histogram))
    refused_tickets: Counter[str] = field(default_factory=Counter)
    last_refusals: dict[str, tuple[float, str]] = field(default_factory=dict)  # when, and why
    refused_links: Counter[str] = field(default_factory=Counter)
    fault_reports: deque[dict[str, Any]] = field(
        default_factory=lambda: deque(maxlen=limits.FAULT_REPORTS)
    )

    def add_phases(self, phases: Mapping[str, float]) -> None:
        """A pull counts only in the phases that it spent time in."""
        for name, seconds in phases.items():
            if seconds:
                self.phase_seconds[name] += seconds
                self.phase_latency[name][bisect_left(LATENCY_BOUNDS, seconds)] += 1

    def add_refusal(self, cause: str, why: str, now: float) -> None:
        self.refused_tickets[cause] += 1
        self.last_refusals[cause] = now, printable(why[:_LONGEST_REFUSAL])

    def snapshot(self, now: float) -> dict[str, Any]:
        """As JSON. The histogram maps each bucket's upper bound to the pulls in that bucket."""
        return {
            name: dict(value) if isinstance(value, dict) else value
            for name, value in vars(self).items()
        } | {
            "pulls": {status.name: count for status, count in self.pulls.items()},
            "pull_latency": dict(zip(_BUCKETS, self.pull_latency, strict=True)),
            "phase_latency": {
                name: dict(zip(_BUCKETS, counts, strict=True))
                for name, counts in self.phase_latency.items()
            },
            "last_refusals": {
                cause: {"seconds_ago": round(now - when, 1), "message": why}
                for cause, (when, why) in self.last_refusals.items()
            },
            "fault_reports": list(self.fault_reports),
        }


_PER_DEVICE = (
    "bytes", "reads", "links", "reaped_peers", "staging_bytes", "staging_bytes_used",
    "open_breakers", "decisions", "waves", "verified_bytes", "verify_mismatches",
    "refused_links",
)  # fmt: skip
_PER_REQUEST = (
    "pulls", "pulls_running", "pulls_waiting", "pulling_tokens", "loaded_tokens", "skipped_tokens",
    "recomputed_tokens", "pull_seconds", "pull_latency", "phase_seconds", "phase_latency",
)  # fmt: skip


def with_ranks(own: dict[str, Any], ranks: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """An engine's stats. Every rank sees every request, so the first rank speaks for those."""
    merged: dict[str, Any] = own | {"ranks": len(ranks)}
    for rank in ranks:
        for name in _PER_DEVICE:
            value = rank.get(name)
            if isinstance(value, dict):
                merged[name] = dict(Counter(merged.get(name)) + Counter(value))
            elif value is not None:
                merged[name] = merged.get(name, 0) + value
        reports = merged["fault_reports"] + rank.get("fault_reports", [])
        merged["fault_reports"] = reports[-limits.FAULT_REPORTS :]
    if not ranks:
        return merged
    first = ranks[0]
    for name in (*_PER_REQUEST, "num_blocks", "block_size"):
        if name in first:
            merged[name] = first[name]
    merged["weights"] = own.get("weights") or first.get("weights")
    # The scheduler refuses a ticket when it arrives, and a rank when it pulls.
    refused = Counter(own["refused_tickets"]) + Counter(first.get("refused_tickets"))
    merged["refused_tickets"] = dict(refused)
    latest = [*own["last_refusals"].items(), *first.get("last_refusals", {}).items()]
    merged["last_refusals"] = dict(sorted(latest, key=lambda each: -each[1]["seconds_ago"]))
    if "peers" in first:
        merged["peers"] = _worst_links(ranks)
    return merged


def _worst_links(ranks: Sequence[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """A request waits for its slowest rank, so that one speaks for each peer."""

    def trouble(link: dict[str, Any]) -> tuple[bool, int, float]:
        seconds = sum(link["phases"].values()) / max(link["pulls"], 1)
        return bool(link["failure"]), link["failed"], seconds

    worst: dict[str, dict[str, Any]] = {}
    for rank in ranks:
        for peer, link in rank.get("peers", {}).items():
            if peer not in worst or trouble(link) > trouble(worst[peer]):
                worst[peer] = link | {"rank": rank["address"]}
    return worst
