"""Makes OpenTelemetry spans of the pulls and offers that have ended.

It is imported only in a process that has imported OpenTelemetry itself, and only once a span is
wanted. It uses the API alone, so the program's own provider samples the spans and exports them.

The core only notes times while a transfer runs. Its span is made afterwards, with those times, on
a thread of its own. So a slow exporter holds up nothing but other spans.
"""

import copy
import functools
import secrets
import time
from collections.abc import Mapping
from typing import Any

from opentelemetry import trace as api
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from pdkv._version import __version__
from pdkv.cache.layout import ABSENT
from pdkv.core.offers.offer import Offer
from pdkv.core.offers.trace import OfferTrace
from pdkv.core.pulls.order import PullResult
from pdkv.core.pulls.trace import PullTrace
from pdkv.core.timeline import Timeline
from pdkv.errors import PdkvError
from pdkv.settings import limits
from pdkv.settings.parse import printable
from pdkv.wire.messages import Reader
from pdkv.wire.ticket import Ticket

_LONGEST_TEXT = 1024  # characters
# As in the log. The whole id, like an offer's name, would let whoever reads traces ask for its KV.
_OFFER_DIGITS = 12

_Facts = Mapping[str, str | int | float | bool]


def tracer() -> Any:
    return _tracer_of(api.get_tracer_provider())


@functools.lru_cache(1)
def _tracer_of(provider: Any) -> Any:
    """By default the SDK draws ids from `random`, which engines seed alike in all their processes.

    Every rank's spans would then have the same ids, and a viewer would keep only one of each. So
    our own tracer draws them from the system, unless the program has chosen another way.
    """
    made = provider.get_tracer("pdkv", __version__)
    if type(getattr(made, "id_generator", None)).__name__ == "RandomIdGenerator":
        made.id_generator = copy.copy(made.id_generator)
        made.id_generator.generate_span_id = functools.partial(_random_id, 64)
        made.id_generator.generate_trace_id = functools.partial(_random_id, 128)
    return made


def _random_id(bits: int) -> int:
    return secrets.randbits(bits) or 1  # 0 is no id


def span_in(given: object) -> Any:
    """The span that a span, a context or W3C's headers name. None if `given` is none of these."""
    if isinstance(given, api.Span):
        return given
    if isinstance(given, Context):
        return api.get_current_span(given)
    if isinstance(given, Mapping):
        headers = {str(name).lower(): x for name, x in given.items() if isinstance(x, str)}
        return api.get_current_span(TraceContextTextMapPropagator().extract(headers, Context()))
    return None


class _Span:
    """A span that is written after the fact, with a child for each stretch of its timeline."""

    def __init__(self, name: str, parent: Any, timeline: Timeline) -> None:
        self._name = name
        self._timeline = timeline
        self._epoch = time.time_ns() - time.monotonic_ns()
        under = api.set_span_in_context(api.NonRecordingSpan(parent), Context())
        self._span = tracer().start_span(name, under, start_time=self._wall(timeline.started))
        self.is_sampled: bool = self._span.is_recording()

    def _wall(self, monotonic: float) -> int:
        return self._epoch + round(monotonic * 1e9)

    def describe(self, facts: _Facts) -> None:
        self._span.set_attributes(_attributes(facts))

    def add_event(self, name: str, at: float, facts: _Facts) -> None:
        self._span.add_event(name, _attributes(facts), self._wall(at))

    def fail(self, why: str) -> None:
        self._span.set_status(api.StatusCode.ERROR, _text(why))

    def end(self) -> None:
        timeline = self._timeline
        self.describe({f"seconds.{phase}": total for phase, total in timeline.seconds.items()})
        if timeline.seconds:
            self.describe(
                {"slowest_phase": max(timeline.seconds, key=timeline.seconds.__getitem__)}
            )
        if timeline.omitted:
            self.describe({"omitted_phases": timeline.omitted})
        under = api.set_span_in_context(self._span, Context())
        for seconds, start, phase in timeline.stretches():
            child = tracer().start_span(
                f"{self._name}.{phase}", under, start_time=self._wall(start)
            )
            child.end(self._wall(min(start + seconds, timeline.ended)))
        self._span.end(self._wall(timeline.ended))


def _attributes(facts: _Facts) -> _Facts:
    return {f"pdkv.{name}": _text(x) if isinstance(x, str) else x for name, x in facts.items()}


def _text(given: str) -> str:
    """One character that is not valid Unicode would make an exporter drop its whole batch."""
    return printable(given[:_LONGEST_TEXT])


def write_pull(address: str, reader: Reader, trace: PullTrace, end: PullResult | PdkvError) -> None:
    """`end` is what the pull's `result()` gives or raises."""
    span = _Span("pdkv.pull", trace.parent, trace.timeline)
    if not span.is_sampled:
        return
    span.describe(
        {
            "address": address,
            "request_id": reader.name,
            "rank": reader.rank,
            "world_size": reader.world_size,
            "status": end.status.name,
        }
    )
    if trace.ticket:
        _describe_ticket(span, trace.ticket)
        span.describe({"peer": trace.ticket.address})
    if isinstance(end, PdkvError):
        span.fail(str(end))
    else:
        _describe_result(span, trace, end)
    _describe_links(span, trace)
    span.end()


def _describe_ticket(span: _Span, ticket: Ticket) -> None:
    span.describe({"tokens": ticket.num_tokens})
    if ticket.offer:
        span.describe({"offer": ticket.offer[:_OFFER_DIGITS]})


def _describe_result(span: _Span, trace: PullTrace, result: PullResult) -> None:
    def safe(message: str) -> str:
        # The refusal of a ticket that cannot be read may quote it, with its signature.
        return message if trace.ticket else "its ticket is refused; the pull's result says why"

    span.describe(
        {
            "cancelled": result.cancelled,
            "bytes": result.nbytes,
            "reads": result.reads,
            "loaded_tokens": result.loaded_tokens,
            "missing_tokens": len(result.recompute),
            "decisions": len(result.attempts),
        }
    )
    for attempt in result.attempts[-limits.SPAN_PARTS :]:
        decision = {
            "status": attempt.status.name,
            "action": str(attempt.action),
            "message": safe(attempt.message),
        }
        span.add_event("decision", trace.timeline.started + attempt.seconds, decision)
    if not (result.ok or result.cancelled or trace.missed):
        span.fail(f"{result.status}: {safe(result.message)}")


def _describe_links(span: _Span, trace: PullTrace) -> None:
    slowest_first = sorted(trace.links.items(), key=lambda each: -each[1].seconds)
    if slowest_first:
        span.describe({"slowest_peer_rank": slowest_first[0][1].rank})
    for address, link in slowest_first[: limits.SPAN_PARTS]:
        reads: _Facts = {
            "peer": address,
            "rank": link.rank,
            "bytes": link.nbytes,
            "seconds": link.seconds,
        }
        span.add_event("reads", link.ended, reads)


def write_offer(offer: Offer, trace: OfferTrace, reason: str) -> None:
    span = _Span("pdkv.offer", trace.parent, trace.timeline)
    if not span.is_sampled:
        return
    terms, ticket = offer.terms, offer.ticket
    _describe_ticket(span, ticket)
    span.describe(
        {
            "address": ticket.address,
            "request_id": terms.request_id,
            "reason": reason,
            "bytes": _offered_bytes(offer, trace),
        }
    )
    if terms.invitation:
        span.describe({"peer": terms.invitation[0]})
    for visit in trace.visits.values():
        who: _Facts = {"reader": visit.reader.name, "rank": visit.reader.rank}
        span.add_event("claimed", visit.came, who)
        if visit.left is not None:
            span.add_event("left", visit.left, who)
    if reason == "expired":
        span.fail("the offer has expired")
    span.end()


def _offered_bytes(offer: Offer, trace: OfferTrace) -> int:
    """In the blocks that its written tokens take, on all the ranks."""
    terms, total = offer.terms, 0
    for layout in (rank.layout for rank in trace.ranks):
        for tiling, cuts in layout.whole_tensors.items():
            needed = layout.cache_groups[tiling.group].blocks_for(terms.written)
            blocks = terms.tables[tiling.group][needed.start : needed.stop]
            rows = (len(blocks) - blocks.count(ABSENT)) * tiling.block_rows
            total += rows * layout.row_bytes(cuts)
    return total
