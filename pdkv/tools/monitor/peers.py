"""Which of a fleet's links stand out, from what each pulling engine says about its peers.

Nothing says how fast a link should be, so a link is slow only in comparison with the others. Their
speeds alone will not do for that, since small pulls have a low speed on any link. The question is
instead how long the best other link would need for this link's mean pull. A link whose own pulls
are larger would need at most its own time, and one whose pulls are smaller would keep at least its
speed.
"""

import math
from bisect import bisect_left
from collections.abc import Collection, Sequence

from pdkv.wire.stats import PeerStats, summed_phases

_NOTICEABLE = 0.02  # seconds for each pull; what is shorter is noise, however it compares
_SLOWER = 4  # a slow link needs over so many times as long as another would


def together(peers: Collection[PeerStats]) -> PeerStats:
    """The latest pulls from all these peers, as if they had come over one link."""
    return PeerStats(
        linked=any(peer.linked for peer in peers),
        failure="",
        open=sum(peer.open for peer in peers),
        pulls=sum(peer.pulls for peer in peers),
        failed=sum(peer.failed for peer in peers),
        busy=sum(peer.busy for peer in peers),
        bytes=sum(peer.bytes for peer in peers),
        phases=summed_phases(peer.phases for peer in peers),
    )


def mean_seconds(peer: PeerStats) -> float | None:
    return _per_pull(peer, sum(peer.phases.values()))


def mean_queue_seconds(peer: PeerStats) -> float | None:
    return _per_pull(peer, peer.phases.get("queue", 0.0))


def read_rate(peer: PeerStats) -> float | None:
    """In bytes a second. It leaves out the wait for the link, so load does not lower it."""
    seconds = peer.phases.get("read", 0.0)
    return peer.bytes / seconds if peer.bytes and seconds > 1e-9 else None


def longest_phase(peer: PeerStats) -> str | None:
    return max(peer.phases, key=lambda phase: peer.phases[phase], default=None)


def _per_pull(peer: PeerStats, total: float) -> float | None:
    """A mean over the latest pulls that succeeded, if there are any."""
    return total / peer.succeeded if peer.succeeded else None


def _mean_bytes(peer: PeerStats) -> float:
    return _per_pull(peer, peer.bytes) or 0.0


def _mean_read_seconds(peer: PeerStats) -> float:
    return _per_pull(peer, peer.phases.get("read", 0.0)) or 0.0


class _BestLinks:
    """How long the best of some links would need to read a pull of a given size.

    A fleet has a link for each pair of engines, which is too many to compare each with each. So the
    links are sorted by the size of their pulls, and the best on either side of each place is noted.
    """

    def __init__(self, peers: Sequence[PeerStats]) -> None:
        measured = [peer for peer in peers if read_rate(peer) and _mean_bytes(peer)]
        measured.sort(key=_mean_bytes)
        self._sizes = [_mean_bytes(peer) for peer in measured]
        times = [_mean_read_seconds(peer) for peer in measured]

        # At i: the fewest seconds for a byte, among the links before the i-th.
        self._least_per_byte_before = [math.inf]
        for size, seconds in zip(self._sizes, times, strict=True):
            self._least_per_byte_before.append(min(self._least_per_byte_before[-1], seconds / size))

        # At i: the fewest seconds for a pull, among the links from the i-th on.
        self._least_from = [math.inf]
        for seconds in reversed(times):
            self._least_from.append(min(self._least_from[-1], seconds))
        self._least_from.reverse()

    def seconds_for(self, size: float) -> float:
        place = bisect_left(self._sizes, size)
        return min(self._least_from[place], self._least_per_byte_before[place] * max(size, 1))


def troubles(peers: Sequence[PeerStats]) -> list[list[str]]:
    """For each link, which of "failing", "slow" and "overloaded" it is."""
    best = _BestLinks(peers)
    return [_troubles_of(peer, best) for peer in peers]


def _troubles_of(peer: PeerStats, best: _BestLinks) -> list[str]:
    found = []
    if peer.failure or peer.failed - peer.busy > peer.pulls / 2:
        found.append("failing")
    elsewhere = best.seconds_for(_mean_bytes(peer))
    if _mean_read_seconds(peer) > max(_NOTICEABLE, _SLOWER * elsewhere):
        found.append("slow")
    mostly_waits = longest_phase(peer) == "queue" and (mean_queue_seconds(peer) or 0) > _NOTICEABLE
    if peer.busy or mostly_waits:
        found.append("overloaded")
    return found
