"""What a traced offer notes for its span. agents/spans.py makes the span."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from pdkv.core.timeline import Timeline
from pdkv.settings import limits
from pdkv.wire.messages import RankInfo, Reader


@dataclass
class Visit:
    """One rank of a reader, from its first claim until it has left."""

    reader: Reader
    came: float
    left: float | None = None


@dataclass
class OfferTrace:
    parent: object  # the caller's span
    timeline: Timeline
    ranks: Sequence[RankInfo]  # of the engine that offers
    visits: dict[str, Visit] = field(default_factory=dict)  # the first ones, by attempt

    def on_claimed(self, reader: Reader, now: float) -> None:
        if reader.attempt not in self.visits and len(self.visits) < limits.SPAN_PARTS:
            self.visits[reader.attempt] = Visit(reader, came=now)

    def follow(self, phase: str, reading: Container[str], now: float) -> None:
        """`reading` has the attempts that have not left."""
        self.timeline.enter(phase, now)
        for attempt, visit in self.visits.items():
            if visit.left is None and attempt not in reading:
                visit.left = now
