"""An engine's offers, each from the caller's `offer()` until its blocks are handed back.

While an offer is in the book, its blocks are as the caller wrote them. That is what the desk
confirms to readers. So the blocks may be handed back at any moment without harm: the offer leaves
the book first, and no read that was under way is ever confirmed.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable

from pdkv.cache.layout import Tables
from pdkv.core.kernel import Signal
from pdkv.core.offers.directory import Directory, deliver_ticket
from pdkv.core.offers.offer import Offer, OfferState, Released, changes
from pdkv.core.runtime import Runtime
from pdkv.settings import limits
from pdkv.status import OK
from pdkv.wire.messages import GIVEN_UP

OPEN, REVOKED, VACANT = OfferState


class Book:
    """`on_release` hears of each offer's blocks exactly once."""

    def __init__(
        self, runtime: Runtime, lease: float, on_release: Callable[[Released], object]
    ) -> None:
        self.by_id: dict[str, Offer] = {}  # all, by the id in their tickets
        self.by_request: dict[str, Offer] = {}  # those that hold blocks
        self.vacant: dict[str, Offer] = {}  # the others, by request too
        self.directory = Directory(runtime)
        # For readers that come late: why each offer ended, and the attempts that it confirmed.
        self.ended: OrderedDict[str, tuple[str, tuple[str, ...]]] = OrderedDict()
        self.shared = 0  # the shared prefixes that hold blocks
        self.idle = runtime.resolved(None)  # set while no offer holds blocks
        self._runtime = runtime
        self._lease = lease
        self._on_release = on_release
        # For each group, how many offers have each block. It is kept only once a pull has asked.
        self._block_counts: defaultdict[int, Counter[int]] | None = None

    def add(self, offer: Offer) -> None:
        runtime, terms = self._runtime, offer.terms
        if terms.name and not self._take_name(offer):
            self._on_release(offer.released("revoked"))
            return
        if terms.request_id in self.vacant:  # under another name
            self.release(self.vacant[terms.request_id], "revoked")
        if not self.by_request:
            self.idle = Signal(runtime)
        self.shared += offer.ticket.shared
        self.by_id[offer.ticket.offer] = offer
        self.by_request[terms.request_id] = offer
        self._count_blocks(terms.tables, 1)
        offer.made = runtime.now
        offer.expiry = runtime.now + self._lease
        seconds = self._lease
        if terms.lifetime:
            offer.end_of_life = runtime.now + terms.lifetime
            seconds = min(seconds, terms.lifetime)
            runtime.stats.kept += 1
        else:
            runtime.stats.offers += 1
        offer.timer = runtime.after(seconds, lambda: self._expire(offer))
        self._follow_writes(offer, terms.ready)
        if terms.name:
            self.directory.add(terms.name, offer)
        if terms.invitation:
            runtime.spawn(self._deliver(offer))

    def _take_name(self, offer: Offer) -> bool:
        """Replace a vacant offer of its name. False if the name has changed hands since its draft.

        If the new offer is the next epoch of the vacant one, it inherits that one's readers.
        """
        before = self.directory.offers.get(offer.terms.name)
        if before is None:
            return offer.epoch == 0
        follows = before.ticket.offer == offer.ticket.offer and before.epoch + 1 == offer.epoch
        if before.state is not VACANT or (offer.epoch and not follows):
            return False
        if follows:
            offer.readers = before.readers
        self.release(before, "revoked")
        return True

    async def _deliver(self, offer: Offer) -> None:
        if not await deliver_ticket(self._runtime, offer):
            self.release(offer, "discarded")

    def extend(
        self, offer: Offer, tables: Tables, written: int, ready: object, attachment: bytes
    ) -> bool:
        """False if the offer has ended, and so `released()` does not name the new blocks."""
        terms = offer.terms
        if self.by_request.get(terms.request_id) is not offer:
            return False
        if self._block_counts is not None:
            removed, added = changes(terms.tables, tables)
            self._count_blocks(removed, -1)
            self._count_blocks(added, 1)
        terms.tables = tables
        terms.written = written
        terms.attachment = attachment or terms.attachment
        self._follow_writes(offer, ready)
        return True

    def _follow_writes(self, offer: Offer, event: object) -> None:
        """Move the frontier to what the caller says is written, once the device has done that.

        That is when `event` has passed, and the events of all earlier chunks too.
        """
        runtime, earlier, written = self._runtime, offer.writing, offer.terms.written

        async def when_passed() -> None:
            if earlier:
                await earlier
            outcome = OK if event is None else await runtime.events.wait_for(event, offer.ended)
            if offer.ended.done:
                return
            if outcome.ok:
                self._move_frontier(offer, written)
            else:
                runtime.note("error", f"request {offer.terms.request_id!r}: {outcome.message}")
                self.release(offer, "revoked")

        if event is None and (earlier is None or earlier.done):
            self._move_frontier(offer, written)
        else:
            offer.writing = runtime.spawn(when_passed())

    def _move_frontier(self, offer: Offer, written: int) -> None:
        offer.frontier = written
        self._trace(offer)
        offer.announce()
        if offer.terms.grows and offer.whole and not offer.lingering:
            offer.made = self._runtime.now  # readers now have as long as for any other offer
            self.renew(offer)

    def _trace(self, offer: Offer) -> None:
        """Its frontier or its claims may have changed."""
        if trace := offer.terms.trace:
            trace.follow(offer.phase, offer.readers.claims, self._runtime.now)

    def renew(self, offer: Offer, attempt: str | None = None) -> bool:
        """Start its lease again, and that of a reader's claim. False if it is past renewing."""
        self._trace(offer)
        if not self._is_renewable(offer):
            return False
        offer.expiry = self._runtime.now + self._lease
        offer.reprieved = False
        if attempt:
            offer.readers.claims[attempt] = offer.expiry
        return True

    def _is_renewable(self, offer: Offer) -> bool:
        runtime = self._runtime
        too_old = not offer.ticket.shared and runtime.now - offer.made > runtime.policy.max_hold
        return not (offer.state is REVOKED or too_old)

    def _expire(self, offer: Offer) -> None:
        """Its timer has rung. Renewals do not move the timer, so its time may not be up yet."""
        runtime = self._runtime
        if offer.ticket.shared and offer.state is OPEN:
            self._review_shared(offer)
        elif offer.terms.grows and not (offer.whole or offer.lingering):
            self.renew(offer)
        elif offer.expiry <= runtime.now:
            self._outlast_pause(offer)
        if offer.expiry > runtime.now:
            offer.timer = runtime.after(offer.expiry - runtime.now, lambda: self._expire(offer))
        else:
            self.release(offer, offer.reason_at_expiry)

    def _review_shared(self, offer: Offer) -> None:
        """Only its readers' claims expire, until its lifetime is over. It then revokes itself."""
        now, readers = self._runtime.now, offer.readers
        readers.claims = {who: end for who, end in readers.claims.items() if end > now}
        offer.expiry = min(now + self._lease, offer.end_of_life)
        if offer.expiry <= now:
            offer.state = REVOKED
            offer.expiry = max(readers.claims.values(), default=0.0)

    def _outlast_pause(self, offer: Offer) -> None:
        """Nobody could come for it while this process was paused, so its time starts again.

        That happens only once between renewals, or many short pauses would keep it for ever.
        """
        runtime = self._runtime
        expected = offer.readers.holders or not offer.lingering
        expiry = runtime.resumed + (self._lease if expected else offer.ticket.linger)
        if expiry > runtime.now and self._is_renewable(offer) and not offer.reprieved:
            offer.expiry = expiry
            offer.reprieved = True

    def release_if_finished(self, offer: Offer) -> None:
        self._trace(offer)
        if reason := offer.reason_to_end_now:
            self.release(offer, reason)
        elif offer.lingering:
            self._linger(offer)

    def _linger(self, offer: Offer) -> None:
        """Its last reader has left. It waits a little for another, and for those who hold it."""
        assert offer.timer
        offer.timer.cancel()
        soon = self._runtime.now + offer.ticket.linger
        offer.expiry = max([soon, *offer.readers.holders.values()])
        self._expire(offer)

    def revoke(self, request_id: str) -> None:
        """Refuse new readers. Those who are reading keep the blocks until their lease ends."""
        offer = self.by_request.get(request_id)
        if offer is None or not offer.whole:
            self.abort(request_id)
        elif offer.state is OPEN:
            offer.state = REVOKED
            offer.expiry = max(offer.readers.claims.values(), default=0.0)
            self.release_if_finished(offer)

    def take_back(self, request_id: str) -> None:
        """Hand the blocks back now. Readers who came by its name wait for a new offer."""
        runtime, offer = self._runtime, self.by_request.get(request_id)
        if offer is None:
            return
        if not (offer.terms.name and offer.state is OPEN):
            self.release(offer, "revoked")
            return
        offer.state = VACANT  # before the caller hears, and offers it again
        offer.frontier = 0
        self._hand_back(offer, "revoked")
        self.vacant[request_id] = offer
        patience = runtime.policy.name_timeout
        offer.timer = runtime.after(patience, lambda: self.release(offer, "revoked"))
        if len(self.vacant) > limits.OFFERS:
            self.release(next(iter(self.vacant.values())), "revoked")

    def abort(self, request_id: str) -> None:
        """End the offer now and for good, so that no reader waits for another like it."""
        if offer := self.by_request.get(request_id) or self.vacant.get(request_id):
            self.release(offer, "revoked")

    def cancel(self, request_id: str) -> None:
        """The same, for a request that has been given up. Its readers' pulls do not fail."""
        if offer := self.by_request.get(request_id) or self.vacant.get(request_id):
            self.release(offer, "discarded", cancelled=True)

    def withdraw(self, offer: Offer) -> None:
        """Its `offer()` was interrupted, so the caller may be writing to its blocks already."""
        if self.by_request.get(offer.terms.request_id) is offer:
            self.take_back(offer.terms.request_id)

    def release(self, offer: Offer, reason: str, *, cancelled: bool = False) -> None:
        """Take it out of the book."""
        del self.by_id[offer.ticket.offer]
        for_readers = GIVEN_UP if cancelled else reason
        if offer.terms.name:
            self.directory.remove(offer.terms.name, for_readers)
        self.ended[offer.ticket.offer] = for_readers, tuple(offer.readers.confirmed)
        if len(self.ended) > limits.REMEMBERED_OFFERS:
            self.ended.popitem(last=False)
        offer.announce()
        if offer.state is VACANT:
            assert offer.timer
            offer.timer.cancel()
            del self.vacant[offer.terms.request_id]
        else:
            self._hand_back(offer, reason)

    def _hand_back(self, offer: Offer, reason: str) -> None:
        assert offer.timer
        offer.timer.cancel()
        offer.ended.set(None)
        del self.by_request[offer.terms.request_id]
        self._count_blocks(offer.terms.tables, -1)
        if not offer.terms.lifetime:
            self._runtime.stats.released[reason] += 1
        self._log_end(offer, reason)
        self._on_release(offer.released(reason))
        self.shared -= offer.ticket.shared
        if not self.by_request:
            self.idle.set(None)

    def why_not_writable(self, blocks: Tables) -> str:
        """Why a pull must not write `blocks`, which are given for each group; or "" if it may."""
        if self._block_counts is None:
            self._block_counts = defaultdict(Counter)
            for offer in self.by_request.values():
                self._count_blocks(offer.terms.tables, 1)
        for group, table in enumerate(blocks):
            counts = self._block_counts.get(group, Counter())
            for block in filter(counts.get, table):
                offers = self.by_request.items()
                request = next(name for name, x in offers if block in x.terms.tables[group])
                return (
                    f"into= has block {block}, which is on offer for request {request!r}; wait "
                    "until released() names it"
                )
        return ""

    def _count_blocks(self, tables: Tables, change: int) -> None:
        if self._block_counts is not None:
            for group, table in enumerate(tables):
                counts = self._block_counts[group]
                for block in table:
                    counts[block] += change

    def _log_end(self, offer: Offer, reason: str) -> None:
        """An offer that was pulled quickly writes nothing."""
        runtime, seats = self._runtime, offer.readers.seats
        if reason == "expired":
            came = offer.readers.ever_claimed
            why = "a reader came and did not finish" if came else "no reader came for it"
            runtime.warn(reason, f"{offer}: its offer has expired: {why}")
        elif reason == "pulled" and offer.read_since is not None and len(seats) == 1:
            # With more seats, it has also lain idle between its readers.
            seconds = runtime.now - offer.read_since - offer.ticket.linger
            if seconds >= runtime.slow_pull:
                (reader,) = seats
                runtime.note("warning", f"{offer}: slow pull by {reader!r}: {seconds:.3f} s")
