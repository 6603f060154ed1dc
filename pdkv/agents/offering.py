"""An agent's methods for offering KV, and for getting the blocks back.

`offer()` returns its ticket without waiting for the core. So the caller's side keeps a ledger of
its own, of the offers that are at the desk or on their way there.
"""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from pdkv.agents.base import AgentBase, spans
from pdkv.cache.kv_cache import KVCache
from pdkv.cache.layout import Tables
from pdkv.cache.tables import check_length, check_written, parse_tables
from pdkv.core.node import State
from pdkv.core.offers.desk import Desk
from pdkv.core.offers.offer import Offer, Released, Terms, changes, check_extension
from pdkv.core.offers.trace import OfferTrace
from pdkv.core.timeline import Timeline
from pdkv.driver.loop import Loop
from pdkv.driver.threads import Promise, SpanQueue
from pdkv.errors import AgentUnhealthyError, InvalidArgumentError
from pdkv.settings import limits
from pdkv.settings.parse import (
    parse_address,
    parse_buffer,
    parse_flag,
    parse_int,
    parse_name,
    parse_seconds,
)
from pdkv.wire.names import Invitation, admit_invitation, require_tokens
from pdkv.wire.refusals import TicketError
from pdkv.wire.ticket import PromptDigest, Ticket, signed

T = TypeVar("T")
R = TypeVar("R")

_LONGEST_DELAY = 0.1  # before the desk hears of an offer, and starts its lease


def _not_withdrawn(ended: list[tuple[Offer, Released]]) -> list[Released]:
    return [released for offer, released in ended if not offer.withdrawn]


class Ledger:
    """An engine's offers as its caller sees them, from `offer()` until `released()` names them.

    A signal may interrupt a caller anywhere, and its handler may call us again. So the caller's
    methods here take no lock, and each change that they make is a single call into C.
    """

    def __init__(self, loop: Loop, lease: float, span_queue: SpanQueue) -> None:
        self.open: dict[str, Offer] = {}  # by request; it includes those on their way to the desk
        self._loop = loop
        self._spans = span_queue
        self._delay = min(_LONGEST_DELAY, lease / 10)
        self._released: deque[tuple[Offer, Released]] = deque()
        self._news: Promise[None] = Promise()  # set, and replaced, at each release and report
        self._ending = False  # the agent has ended, and is releasing what is left
        self._ended = False
        ended: Promise[None] = Promise()
        ended.then(self._end)

        def start() -> None:
            loop.node.keep_desk(lease, self._on_release)
            loop.node.reports.on_arrival = self._announce
            loop.node.ended.then(partial(loop.resolve, ended))

        loop.post(start, ended)

    def check_collected(self) -> None:
        """An offer that has ended cannot be forgotten, so new ones are refused if those pile up."""
        if len(self._released) >= limits.UNCOLLECTED:
            raise AgentUnhealthyError(
                f"{limits.UNCOLLECTED} offers have ended and not been collected, which is the "
                "limit; call released()",
                reason="overloaded",
                details={},
            )

    def enter(self, desk: Desk, offer: Offer) -> bool:
        """Send an offer to the desk. False if its request has one already.

        No thread is woken for it, since its first reader will do that. Only a reader that asks by
        name may be waiting already.
        """
        if self.open.setdefault(offer.terms.request_id, offer) is not offer:
            return False
        self._loop.post_within(self._delay, partial(self._add, desk, offer))
        if self._ending and self.open.pop(offer.terms.request_id, None) is offer:
            raise self._loop.death()
        if offer.terms.name:
            self._loop.ask(lambda: None)
        return True

    def withdraw(self, desk: Desk, offer: Offer) -> None:
        """The caller never got the ticket, so the blocks are still its own."""
        offer.withdrawn = True

        def forget() -> None:
            if self.open.get(offer.terms.request_id) is offer:
                desk.book.withdraw(offer)
                self.open.pop(offer.terms.request_id, None)

        while self.open.get(offer.terms.request_id) is offer:
            with contextlib.suppress(KeyboardInterrupt):  # a second one must not leave it on offer
                self._loop.ask(forget)

    def take(self, seconds: float) -> list[Released]:
        return self._take_from(self._released, seconds, _not_withdrawn)

    def take_reports(self, seconds: float) -> list[bytes]:
        arrived = self._loop.node.reports.arrived
        reports = self._take_from(arrived, seconds, list)
        if self._ended and not (reports or arrived):
            raise self._loop.death()
        return reports

    def _take_from(
        self, queue: deque[T], seconds: float, for_caller: Callable[[list[T]], list[R]]
    ) -> list[R]:
        """Empty the queue, and wait until that gives something or the agent has ended.

        If this is interrupted, it puts back what it had taken.
        """
        deadline = time.monotonic() + seconds
        taken: list[T] = []
        found: list[R] = []
        try:
            while True:
                news = self._news
                ended = self._ended
                if queue:
                    # One call into C, so that no signal comes between a pop and our note of it.
                    with contextlib.suppress(IndexError):  # another thread has taken some
                        taken.extend(map(deque.popleft, itertools.repeat(queue, len(queue))))
                    found = for_caller(taken)
                if found or ended or (left := deadline - time.monotonic()) <= 0:
                    return found
                news.wait(left)
        except BaseException:
            queue.extendleft(reversed(taken))
            self._loop.post(self._announce)
            raise

    def _add(self, desk: Desk, offer: Offer) -> None:
        if self._loop.node.state is State.READY and not desk.retired:
            desk.book.add(offer)
        else:  # it raced with a drain, a sleep or the loss of a rank
            self._on_release(offer.released("revoked"))

    def _on_release(self, released: Released) -> None:
        if offer := self.open.pop(released.request_id, None):
            if trace := offer.terms.trace:
                offer.terms.trace = None  # readers may go on asking after an offer that is vacant
                trace.timeline.end(self._loop.node.runtime.now)
                reason = released.reason
                self._spans.add(lambda: spans().write_offer(offer, trace, reason))
            self._released.append((offer, released))
            self._announce()

    def _announce(self) -> None:
        news, self._news = self._news, Promise()
        news.set(None)

    def _end(self) -> None:
        self._ending = True
        for offer in list(self.open.values()):
            self._on_release(offer.released("revoked"))
        self._ended = True
        self._announce()


class Offering(AgentBase):
    _ledger: Ledger | None = None  # None on one of several devices, whose scheduler offers

    def _add_parts(self, cache: KVCache | None) -> None:
        super()._add_parts(cache)
        if cache is None or cache.shard.world_size == 1:
            self._ledger = Ledger(self._loop, self._settings.lease, self._spans)

    def offer(
        self,
        request_id: str,
        blocks: Sequence[Any],
        num_tokens: int,
        *,
        tokens: Sequence[int] | None = None,
        context: bytes | None = None,
        ready: object = None,
        readers: int | None = 1,
        identity: Mapping[str, str] | None = None,
        linger: float | None = None,
        lifetime: float | None = None,
        written: int | None = None,
        name: str | None = None,
        invitation: object = None,
        attachment: bytes = b"",
        trace: object = None,
    ) -> Ticket:
        """Put a prompt's blocks on offer. Leave them as they are until `released()` names them.

        `blocks` is a block table, or one for each group. `tokens` and `context` go into the ticket
        as one digest. Nobody reads before the work on the caller's current stream is done; or, with
        `ready`, before that device event has passed. `ready=True` says that it is done already.
        `readers=None` makes a shared prefix, which stays until it is revoked or its `lifetime` is
        over; or with `linger`, an offer that ends that long after its last reader has left.
        `identity` names what made the KV, and a reader that names a part otherwise is refused.

        With `written`, only so many tokens are there yet, and `extend` adds the rest. A reader may
        find the offer by its `name`, which needs `tokens`, or be sent the ticket for its
        `invitation`. It gets `attachment` with its result.

        The offer is traced under the caller's current OpenTelemetry span; or under `trace`, which
        is a span, a context or a request's W3C headers. `trace=False` makes no span.
        """
        ledger = self._own_ledger()
        parse_name("request_id", request_id)
        num_tokens = parse_int("num_tokens", num_tokens, 1)
        terms = Terms(request_id, tables=[], num_tokens=num_tokens, written=num_tokens)
        terms.readers = None if readers is None else parse_int("readers", readers, 1)
        terms.identity = self._identity(identity)
        terms.attachment = parse_buffer("attachment", attachment, limits.ATTACHMENT_BYTES)
        if linger is not None and readers is not None:
            raise InvalidArgumentError("linger= is for any number of readers; add readers=None")
        if linger is not None:
            terms.linger = parse_seconds("linger", linger)
        if lifetime is not None and (readers is not None or linger is not None):
            raise InvalidArgumentError(
                "lifetime= is for a shared prefix; give readers=None, and no linger="
            )
        if lifetime is not None:
            terms.lifetime = parse_seconds("lifetime", lifetime)
        prompt = PromptDigest(tokens, context)
        if prompt.tokens is not None and len(prompt.tokens) < num_tokens:
            raise InvalidArgumentError(
                f"num_tokens is {num_tokens}, but tokens= has only {len(prompt.tokens)}"
            )
        if written is not None:
            terms.written = parse_int("written", written)
            terms.grows = True
            if terms.written > num_tokens:
                raise InvalidArgumentError(f"written is {written}, but num_tokens is {num_tokens}")
        if invitation is not None:
            invited = self._admit_invitation(invitation)
            terms.invitation = invited.address, invited.id
            terms.name = invited.id
        if name is not None:
            terms.name = parse_name("name", name)
            require_tokens(prompt, "an offer with name=")
        self._check_ready()
        ledger.check_collected()
        desk = self._desk
        if desk.retired:
            self.check_health()
        terms.tables, terms.nested = self._tables(blocks)
        self._check_not_being_pulled(terms.tables)
        check_written(terms.tables, desk.groups, terms.written, terms.written == num_tokens)
        check_length(desk.groups, num_tokens)
        if terms.written or ready is not None:
            terms.ready = self._event(ready)
        if parent := self._parent_span(trace):
            timeline = Timeline(time.monotonic(), terms.first_phase)
            terms.trace = OfferTrace(parent, timeline, desk.ranks)
        return self._enter(ledger, desk, terms, prompt)

    def _admit_invitation(self, invitation: object) -> Invitation:
        try:
            return admit_invitation(invitation, self._ticket_keys, self._settings)
        except TicketError as error:
            cause, why = error.cause, str(error)
            self._loop.post(lambda: self._node.runtime.count_refused_reader(cause, why))
            raise

    def _enter(self, ledger: Ledger, desk: Desk, terms: Terms, prompt: PromptDigest) -> Ticket:
        while True:  # again, if another thread offers the same request meanwhile
            offer = desk.draft(ledger.open, terms, prompt)
            if offer.terms is not terms:  # it is a shared prefix that exists already
                return offer.ticket
            if self._ticket_keys:
                offer.ticket = signed(offer.ticket, self._ticket_keys[0])
            try:
                if ledger.enter(desk, offer):
                    return offer.ticket
            except BaseException:
                ledger.withdraw(desk, offer)
                raise

    def extend(
        self,
        request_id: str,
        blocks: Sequence[Any],
        *,
        written: int,
        ready: object = None,
        attachment: bytes = b"",
    ) -> bool:
        """More of an offer is written. `blocks` is all so far, and `ready` is as in `offer`.

        False if the offer has ended; `released()` then names only the blocks that it had before.
        """
        parse_name("request_id", request_id)
        self._check_process()
        desk = self._desk
        tables, nested = self._tables(blocks)
        written = parse_int("written", written)
        attachment = parse_buffer("attachment", attachment, limits.ATTACHMENT_BYTES)
        ready = self._event(ready)
        if (offer := self._own_ledger().open.get(request_id)) is None:
            return False
        _, added = changes(offer.terms.tables, tables)
        self._check_not_being_pulled(added)
        check_extension(offer, desk.groups, tables, written)
        offer.terms.nested |= nested
        return self._loop.ask(lambda: desk.book.extend(offer, tables, written, ready, attachment))

    def claimed(self, request_id: str) -> bool:
        """Whether the request is on offer, and a reader has come for it."""
        offer = self._own_ledger().open.get(parse_name("request_id", request_id))
        return bool(offer and offer.readers.ever_claimed)

    def list_at(self, front: str) -> None:
        """From now on, a reader also finds this engine's named offers at the agent `front`."""
        self._own_ledger()
        self._check_alive()
        address = str(parse_address("front", front))
        self._settings._check_reach(address)
        if address == self.address:
            raise InvalidArgumentError(f"front is {address}, which is this agent itself")
        self._loop.ask(lambda: self._node.list_at(address))

    def reports(self, timeout: float = 0) -> list[bytes]:
        """What this engine's ranks have sent with `report()`; wait up to `timeout` for one."""
        seconds = parse_seconds("timeout", timeout, zero=True)
        self._check_process()
        return self._own_ledger().take_reports(seconds)

    def _own_ledger(self) -> Ledger:
        if self._ledger is None:
            raise InvalidArgumentError(
                "this agent is one of its engine's several devices; the engine offers through "
                "Agent.for_ranks(addresses)"
            )
        return self._ledger

    @property
    def _desk(self) -> Desk:
        self._own_ledger()
        assert self._node.desk
        return self._node.desk

    def _tables(self, blocks: object) -> tuple[Tables, bool]:
        """A table for each group, and whether the caller gave them as a list of tables."""
        desk = self._desk
        return parse_tables("blocks", blocks, desk.groups, desk.ranks[0].layout.of_groups)

    def _check_not_being_pulled(self, tables: Tables) -> None:
        """Only an `Agent` has pulls to look through."""

    def _event(self, ready: object) -> object:
        if ready is True:
            return None
        event = self._streams.event("ready", ready)
        if event is not None and self._node.roster and not self._streams.on_a_device:
            raise InvalidArgumentError(
                "ready= is for an agent with a device; over ranks in other processes, offer only "
                "finished KV"
            )
        return event

    def released(self, timeout: float = 0) -> list[Released]:
        """The offers that have ended, each exactly once; wait up to `timeout` for the first.

        It works on a closed or dead agent too.
        """
        seconds = 0 if timeout == 0 else parse_seconds("timeout", timeout, zero=True)
        self._check_process()
        return self._own_ledger().take(seconds)

    def revoke(self, request_id: str, *, now: bool = False) -> None:
        """Admit no more readers. The blocks come back through `released()`, as ever.

        With `now`, they are back when this returns, and readers keep what was confirmed before.
        If the offer has a name or an invitation, they then wait for a new one like it.
        """
        parse_name("request_id", request_id)
        book = self._desk.book
        end = book.take_back if parse_flag("now", now) else book.revoke
        self._loop.ask(lambda: end(request_id))

    def abort(self, request_id: str) -> None:
        """End the offer now and for good. The blocks are back when this returns.

        Its readers keep what was confirmed before, and do not wait for a new offer.
        """
        parse_name("request_id", request_id)
        book = self._desk.book
        self._loop.ask(lambda: book.abort(request_id))

    def cancel(self, request_id: str) -> None:
        """As `abort`, for a request that has been given up, as when its client leaves.

        The offer ends as "discarded", and the pulls that are reading it as `cancelled`.
        """
        parse_name("request_id", request_id)
        book = self._desk.book
        self._loop.ask(lambda: book.cancel(request_id))
