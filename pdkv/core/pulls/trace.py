"""What a traced pull notes for its span, beyond its result. agents/spans.py makes the span."""

from dataclasses import dataclass, field

from pdkv.core.timeline import Timeline
from pdkv.wire.messages import RankInfo
from pdkv.wire.ticket import Ticket


@dataclass
class LinkUse:
    """A pull's reads from one of its peer's ranks."""

    rank: int
    nbytes: int = 0
    seconds: float = 0.0  # for which any of them was in the pump
    ended: float = 0.0  # the last


@dataclass
class PullTrace:
    parent: object  # the caller's span
    timeline: Timeline
    ticket: Ticket | None = None  # as the pull has come to know it; None if it cannot be read
    missed: bool = False  # it has only found that a kept prefix is gone
    links: dict[str, LinkUse] = field(default_factory=dict)  # by the rank's address

    def add_read(self, rank: RankInfo, nbytes: int, start: float, end: float) -> None:
        link = self.links.setdefault(rank.address, LinkUse(rank.layout.rank))
        link.nbytes += nbytes
        link.seconds += end - max(start, link.ended)
        link.ended = end
