"""An agent's counters and gauges: what `stats()` returns, and what `Inspect` is answered with.

An engine of several devices answers for all of them. So each field's annotation also names the
function that makes the engine's value from the scheduler's own and its ranks'. A field that names
none is the scheduler's alone. docs/operations.md says what each field means.

A *kept prefix* is a shared prefix with a lifetime. Most are never read, and none is promised to
anybody. So they have fields of their own, and are in none of those of offers: whatever looks at
those takes them for requests that wait for a reader.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, TypeVar, get_type_hints

import msgspec
from msgspec import Meta, Struct, field

from pdkv.settings import limits
from pdkv.settings.parse import WireAddress

T = TypeVar("T")

LATENCY_BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
PHASES = (
    "queue", "link", "claim", "read", "confirm", "stage", "prefill", "device", "blocks", "retry",
    "cleanup",
)  # fmt: skip
# A peer's latest pulls are so many, so that a link that turns slow soon shows it; and at most so
# old, so that past trouble does not show on a link that has fallen idle.
LATEST_PULLS = 32
LATEST_SECONDS = 300
_BUCKETS = (*map(str, LATENCY_BOUNDS), "+Inf")

_Count = Annotated[int, Meta(ge=0)]
_Seconds = Annotated[float, Meta(ge=0, le=1e12)]
_Counts = dict[str, _Count]


class LastRefusal(Struct, frozen=True):
    seconds_ago: float
    message: str


class FailedPull(Struct, frozen=True):
    status: str
    seconds: _Seconds  # until it gave up
    stopping: _Seconds  # from then until nothing could write to its blocks any more


class PeerStats(Struct, frozen=True, omit_defaults=True):
    """How pulls from one peer are going. From `pulls` on, it is of the latest, less the cancelled.

    `bytes` and `phases` are sums over those that succeeded, without the phase "prefill".
    """

    linked: bool
    failure: str
    open: _Count
    pulls: _Count
    failed: _Count
    busy: _Count  # those of the failed that were refused because they could not end in time
    bytes: _Count
    phases: dict[str, _Seconds]
    last_failed: FailedPull | None = None
    rank: str = ""  # in an engine of several devices, the one whose pulls these are

    @property
    def succeeded(self) -> int:
        return max(0, self.pulls - self.failed)


def summed_phases(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    total: dict[str, float] = {}
    for phases in parts:
        for name, seconds in phases.items():
            total[name] = total.get(name, 0.0) + seconds
    return total


def _summed(own: int | None, ranks: Sequence[int | None]) -> int | None:
    """For what each device counts of its own work."""
    known = [value for value in (own, *ranks) if value is not None]
    return sum(known) if known else None


def _summed_by_key(own: _Counts, ranks: Sequence[_Counts]) -> _Counts:
    return sum(map(Counter, ranks), Counter(own))


def _greatest(own: float | None, ranks: Sequence[float | None]) -> float | None:
    return max((value for value in (own, *ranks) if value is not None), default=None)


def _first_rank(own: T, ranks: Sequence[T]) -> T:
    """For what is counted by request. Every rank sees every request, so one speaks for all."""
    return own if ranks[0] is None else ranks[0]


def _least_of_ranks(own: int, ranks: Sequence[int]) -> int:
    return min(ranks)


def _most_of_ranks(own: int, ranks: Sequence[int]) -> int:
    return max(ranks)


def _worst_outcomes(own: _Counts, ranks: Sequence[_Counts]) -> _Counts:
    """Each failure as the rank that has had most of it counts it. These counts only grow.

    So they are a lower bound where the ranks fail in different requests. `decisions` has them all.
    """
    counts: Counter[str] = Counter()
    for rank in ranks:
        counts |= Counter(rank)
    # One rank's failure cancels the others' pulls, and that request is to show only as the failure.
    for status in ("SUCCESS", "REQUEST_ALREADY_COMPLETED"):
        counts[status] = min(rank.get(status, 0) for rank in ranks)
    return +counts


def _own_or_first_rank(own: T, ranks: Sequence[T]) -> T:
    return own or ranks[0]


def _own_and_first_rank(own: _Counts, ranks: Sequence[_Counts]) -> _Counts:
    """The scheduler refuses a ticket when it arrives, and every rank refuses it when it pulls."""
    return _summed_by_key(own, ranks[:1])


def _latest_refusals(
    own: dict[str, LastRefusal], ranks: Sequence[dict[str, LastRefusal]]
) -> dict[str, LastRefusal]:
    both = [*own.items(), *ranks[0].items()]
    return dict(sorted(both, key=lambda each: -each[1].seconds_ago))


def _last_few(own: list[T], ranks: Sequence[list[T]]) -> list[T]:
    everything = [item for items in (own, *ranks) for item in items]
    return everything[-limits.FAULT_REPORTS :]


def _worst_links(
    own: dict[str, PeerStats] | None, ranks: Sequence[dict[str, PeerStats] | None]
) -> dict[str, PeerStats] | None:
    """A request waits for its slowest rank, so that rank speaks for each peer."""

    def trouble(link: PeerStats) -> tuple[bool, int, float]:
        seconds = sum(link.phases.values()) / max(link.succeeded, 1)
        return bool(link.failure), link.failed, seconds

    if ranks[0] is None:
        return own
    worst: dict[str, PeerStats] = {}
    for links in ranks:
        for peer, link in (links or {}).items():
            if peer not in worst or trouble(link) > trouble(worst[peer]):
                worst[peer] = link
    return worst


def _histogram() -> _Counts:
    """The pulls in each bucket, by the bucket's upper bound."""
    return dict.fromkeys(_BUCKETS, 0)


class Stats(Struct, kw_only=True):
    role: str = ""
    address: str = ""
    state: str = ""
    version: str = "unknown"
    weights: Annotated[str | None, _own_or_first_rank] = None

    # Counters, which only grow. The core adds to them as things happen.
    offers: _Count = 0
    released: _Counts = field(default_factory=Counter)
    kept: _Count = 0
    late_messages: _Count = 0
    reaped_peers: Annotated[_Count, _summed] = 0
    pulls: Annotated[_Counts, _worst_outcomes] = field(default_factory=Counter)
    decisions: Annotated[_Counts, _summed_by_key] = field(default_factory=Counter)
    waves: Annotated[_Counts, _summed_by_key] = field(default_factory=Counter)
    loaded_tokens: Annotated[_Count, _least_of_ranks] = 0
    skipped_tokens: Annotated[_Count, _first_rank] = 0
    recomputed_tokens: Annotated[_Count, _most_of_ranks] = 0
    bytes: Annotated[_Count, _summed] = 0
    reads: Annotated[_Count, _summed] = 0
    verified_bytes: Annotated[_Count, _summed] = 0
    verify_mismatches: Annotated[_Count, _summed] = 0
    pull_seconds: Annotated[float, _first_rank] = 0.0
    pull_latency: Annotated[_Counts, _first_rank] = field(default_factory=_histogram)
    phase_seconds: Annotated[dict[str, float], _first_rank] = {}
    phase_latency: Annotated[dict[str, _Counts], _first_rank] = {}
    refused_tickets: Annotated[_Counts, _own_and_first_rank] = field(default_factory=Counter)
    refused_readers: _Counts = field(default_factory=Counter)  # of those, on the offering side
    prefix_matches: Annotated[_Counts, _own_and_first_rank] = field(default_factory=Counter)
    refused_links: Annotated[_Counts, _summed_by_key] = field(default_factory=Counter)
    fault_reports: Annotated[list[dict[str, Any]], _last_few] = []

    # Gauges, which each part of an agent fills in when asked. None: it has no such part.
    last_refusals: Annotated[dict[str, LastRefusal], _latest_refusals] = {}
    holds: _Count = 0
    ranks: _Count | None = None
    num_blocks: Annotated[_Count | None, _first_rank] = None
    block_size: Annotated[_Count | None, _first_rank] = None
    links: Annotated[_Count | None, _summed] = None
    staging_bytes: Annotated[_Count | None, _summed] = None
    staging_bytes_used: Annotated[_Count | None, _summed] = None
    staging_fullest: Annotated[float | None, _greatest] = None
    offers_open: _Count | None = None
    offers_shared: _Count | None = None
    offered_tokens: _Count | None = None
    claims_open: _Count | None = None
    kept_open: _Count | None = None
    kept_tokens: _Count | None = None
    names_awaited: _Count | None = None
    pulls_running: Annotated[_Count | None, _first_rank] = None
    pulls_waiting: Annotated[_Count | None, _first_rank] = None
    pulling_tokens: Annotated[_Count | None, _first_rank] = None
    open_breakers: Annotated[_Count | None, _summed] = None
    peers: Annotated[dict[WireAddress, PeerStats] | None, _worst_links] = None

    def add_pull_seconds(self, seconds: float) -> None:
        self.pull_seconds += seconds
        self.pull_latency[_BUCKETS[bisect_left(LATENCY_BOUNDS, seconds)]] += 1

    def add_phases(self, phases: Mapping[str, float]) -> None:
        """A pull counts only in the phases that it spent time in."""
        for name, seconds in phases.items():
            if not seconds:
                continue
            if name not in self.phase_seconds:
                self.phase_seconds[name] = 0.0
                self.phase_latency[name] = _histogram()
            self.phase_seconds[name] += seconds
            self.phase_latency[name][_BUCKETS[bisect_left(LATENCY_BOUNDS, seconds)]] += 1

    def add_staging(self, nbytes: int, used: int) -> None:
        """An agent that both offers and pulls has a staging area for each."""
        self.staging_bytes = (self.staging_bytes or 0) + nbytes
        self.staging_bytes_used = (self.staging_bytes_used or 0) + used
        if nbytes:
            self.staging_fullest = max(self.staging_fullest or 0.0, used / nbytes)

    def take_in(self, ranks: Sequence["Stats"]) -> None:
        """Make a scheduler's stats those of its whole engine."""
        self.ranks = len(ranks)
        if not ranks:
            return
        ranks = [_naming_itself(rank) for rank in ranks]
        for name, combine in _COMBINED.items():
            of_ranks = [getattr(rank, name) for rank in ranks]
            setattr(self, name, combine(getattr(self, name), of_ranks))

    def to_dict(self) -> dict[str, Any]:
        """As JSON values, without the gauges of the parts that the agent lacks."""
        fields: dict[str, Any] = msgspec.to_builtins(self)
        present = {name: value for name, value in fields.items() if value is not None}
        return present | {"weights": self.weights}


def _naming_itself(rank: Stats) -> Stats:
    if not rank.peers:
        return rank
    replace = msgspec.structs.replace
    peers = {peer: replace(link, rank=rank.address) for peer, link in rank.peers.items()}
    return replace(rank, peers=peers)


_COMBINED = {
    name: note
    for name, kind in get_type_hints(Stats, include_extras=True).items()
    for note in getattr(kind, "__metadata__", ())
    if not isinstance(note, Meta)
}
