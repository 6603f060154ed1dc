"""The lease desk: an engine's offers. While an offer is here, its blocks are as they were."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial

from pdkv.cache.layout import Tables
from pdkv.cache.tables import common_groups
from pdkv.core.kernel import Signal
from pdkv.core.offers.directory import Directory
from pdkv.core.offers.offer import Offer, OfferState, Released, claimed, ended, refuse_claim
from pdkv.core.runtime import Runtime
from pdkv.settings import limits
from pdkv.status import OK, Status
from pdkv.wire import messages, refusals
from pdkv.wire.messages import DONE, Claim, Confirm, DeskRequest, RankInfo, Reply, refuse
from pdkv.wire.stats import Stats
from pdkv.wire.ticket import differing

_READY_PATIENCE = 0.02  # far below any call timeout, so that a slow event is not a silent desk
_MOVED = refuse(Status.KV_CACHE_NOT_EXIST, "the offer's blocks were taken back", messages.MOVED)
OPEN, REVOKED, VACANT = OfferState


class Desk:
    """Serves one set of ranks under one incarnation. If either changes, it is replaced."""

    def __init__(
        self,
        runtime: Runtime,
        address: str,
        ranks: Sequence[RankInfo],
        lease: float,
        on_release: Callable[[Released], object],
    ) -> None:
        self.runtime, self.address, self.lease = runtime, address, lease
        self.incarnation = runtime.fresh_id()
        self.ranks = tuple(ranks)
        self.groups = common_groups([rank.layout for rank in ranks])
        self.directory = Directory(runtime)
        self.retired = False
        self._on_release = on_release
        self._offers: dict[str, Offer] = {}
        self._by_request: dict[str, Offer] = {}  # those that hold blocks
        self._vacant: dict[str, Offer] = {}  # the others, by request too
        self._ended: OrderedDict[str, tuple[str, tuple[str, ...]]] = OrderedDict()
        self.idle = runtime.resolved(None)  # set while no offer holds blocks
        self._shared, self._served_at = 0, 0.0

    def add(self, offer: Offer) -> None:
        runtime, terms = self.runtime, offer.terms
        before = self.directory.offers.get(terms.name)
        follows = before and (before.ticket.offer, before.epoch + 1) == (
            offer.ticket.offer,
            offer.epoch,
        )
        if (before and before.state is not VACANT) or (offer.epoch and not follows):
            self._on_release(
                offer.released("revoked")
            )  # the name has changed hands since its draft
            return
        if before and follows:
            offer.readers = before.readers
        if before:
            self._release(before, "revoked")
        if terms.request_id in self._vacant:  # under another name
            self._release(self._vacant[terms.request_id], "revoked")
        if not self._by_request:
            self.idle = Signal(runtime)
        self._shared += offer.ticket.shared
        self._offers[offer.ticket.offer] = self._by_request[terms.request_id] = offer
        offer.made, offer.expiry = runtime.now, runtime.now + self.lease
        offer.timer = runtime.after(self.lease, lambda: self._expire(offer))
        runtime.stats.offers += 1
        self._write(offer, terms.ready)
        if terms.name:
            self.directory.add(terms.name, offer)
        if terms.invitation:
            runtime.spawn(self._deliver(offer, *terms.invitation))

    def extend(
        self, offer: Offer, tables: Tables, written: int, ready: object, attachment: bytes
    ) -> bool:
        """False if it has ended, and so `released()` does not name the new blocks."""
        terms = offer.terms
        if self._by_request.get(terms.request_id) is not offer:
            return False
        terms.tables, terms.written = tables, written
        terms.attachment = attachment or terms.attachment
        self._write(offer, ready)
        return True

    def _write(self, offer: Offer, event: object) -> None:
        """The frontier follows the caller's word once this event has passed, and all before it."""
        runtime, earlier, written = self.runtime, offer.writing, offer.terms.written

        async def when_passed() -> None:
            if earlier:
                await earlier
            outcome = OK if event is None else await runtime.events.wait_for(event, offer.ended)
            if outcome.ok and not offer.ended.done:
                self._move_frontier(offer, written)
            elif not offer.ended.done:
                runtime.note("error", f"request {offer.terms.request_id!r}: {outcome.message}")
                self._release(offer, "revoked")

        if event is None and (earlier is None or earlier.done):
            self._move_frontier(offer, written)
        else:
            offer.writing = runtime.spawn(when_passed())

    def _move_frontier(self, offer: Offer, written: int) -> None:
        offer.frontier = written
        offer.announce()
        if offer.terms.grows and offer.whole and not offer.lingering:
            offer.made = self.runtime.now  # readers have as long as for any other offer
            self._renew(offer)

    async def _deliver(self, offer: Offer, address: str, invitation: str) -> None:
        runtime, request = self.runtime, messages.Deliver(invitation, offer.ticket)
        pause = runtime.policy.backoff
        while not (offer.ended.done or offer.readers.ever_claimed):
            status, why = messages.outcome_of(await runtime.requests.send(address, request))
            if status is Status.SUCCESS or offer.ended.done or offer.readers.ever_claimed:
                return
            if status is Status.REQUEST_ALREADY_COMPLETED:
                self._release(offer, "discarded")
                return
            subject = refusals.subject(offer.terms.request_id, offer.ticket.offer)
            runtime.warn("deliver", f"{subject}: cannot deliver its ticket to {address}: {why}")
            await runtime.wait(offer.ended, seconds=min(pause, runtime.policy.max_backoff))
            pause *= 2

    def revoke(self, request_id: str, now: bool = False) -> None:
        """Refuse new readers. Those who are reading keep the blocks until their lease ends.

        With `now` they do not, which is safe since nothing more is confirmed to them.
        """
        offer = self._by_request.get(request_id)
        if offer is None:
            if not now and (vacant := self._vacant.get(request_id)):
                self._release(vacant, "revoked")
        elif now and offer.terms.name and offer.state is OPEN:
            self._vacate(offer)
        elif now or not offer.whole:
            self._release(offer, "revoked")
        elif offer.state is OPEN:
            offer.state, offer.expiry = REVOKED, max(offer.readers.claims.values(), default=0.0)
            self._release_if_finished(offer)

    def abort(self, request_id: str) -> None:
        """End the offer now and for good, so that no reader waits for another like it."""
        if offer := self._by_request.get(request_id) or self._vacant.get(request_id):
            self._release(offer, "revoked")

    def withdraw(self, offer: Offer) -> None:
        """Its caller takes it for never made, and may be writing to its blocks already.

        So nothing more of it is confirmed. Readers who came by its name wait for a new offer.
        """
        if self._by_request.get(offer.terms.request_id) is offer:
            self.revoke(offer.terms.request_id, now=True)

    def _vacate(self, offer: Offer) -> None:
        runtime = self.runtime
        offer.state, offer.frontier = VACANT, 0  # before the caller hears, and offers it again
        self._hand_back(offer, "revoked")
        self._vacant[offer.terms.request_id] = offer
        offer.timer = runtime.after(
            runtime.policy.name_timeout, lambda: self._release(offer, "revoked")
        )
        if len(self._vacant) > limits.OFFERS:
            self._release(next(iter(self._vacant.values())), "revoked")

    def serve(self, request: DeskRequest) -> Reply | Signal[Reply]:
        offer, self._served_at = self._offers.get(request.offer), self.runtime.now
        if offer and offer.withdrawn:  # this request has overtaken the caller's word
            self.withdraw(offer)
            offer = self._offers.get(request.offer)
        if offer is None or request.incarnation != self.incarnation:
            return self._too_late(request)
        if isinstance(request, Claim):
            return self._claim(offer, request)
        if isinstance(request, messages.Hold):
            if self._renew(offer):
                if offer.ticket.linger:
                    offer.readers.holders[request.holder] = offer.expiry
                return DONE
            return refuse(Status.KV_CACHE_NOT_EXIST, "the offer is no longer renewed")
        if isinstance(request, Confirm):
            attempt = request.reader.attempt
            if offer.state is VACANT or request.epoch != offer.epoch:
                return DONE if request.release and attempt in offer.readers.confirmed else _MOVED
            if attempt in offer.readers.claims and not request.release:
                self._renew(offer, attempt)
            elif attempt in offer.readers.claims:
                if offer.readers.limit is not None or offer.state is REVOKED:
                    offer.readers.confirmed.append(attempt)
                offer.readers.report(request.reader)
        elif not (
            offer.readers.report(request.reader)
            if isinstance(request, messages.Release)
            else offer.readers.give_up_seat(request.holder)
        ):
            self.runtime.stats.late_messages += 1
        self._release_if_finished(offer)
        return DONE

    def _too_late(self, request: DeskRequest) -> Reply:
        reason, confirmed = self._ended.get(request.offer, ("unknown", ()))
        # A scheduler ends its hold with a Discard even when its workers have pulled.
        if not (reason == "pulled" and isinstance(request, messages.Discard)):
            self.runtime.stats.late_messages += 1
        if request.incarnation != self.incarnation:
            return refuse(Status.KV_CACHE_NOT_EXIST, "it has restarted since it made the offer")
        if isinstance(request, Confirm) and request.release and request.reader.attempt in confirmed:
            return DONE  # our first answer was lost
        if reason in ("pulled", "discarded"):
            return refuse(Status.REQUEST_ALREADY_COMPLETED, f"the offer was already {reason}")
        return refuse(Status.KV_CACHE_NOT_EXIST, f"the offer is {reason}")

    def _claim(self, offer: Offer, claim: Claim) -> Reply | Signal[Reply]:
        ticket, attempt = offer.ticket, claim.reader.attempt
        turn_away = partial(refuse_claim, self.runtime, offer, claim)
        if (claim.num_tokens, claim.digest) != (ticket.num_tokens, ticket.digest):
            return turn_away(refusals.OTHER_TOKENS, "the offer is for other tokens")
        if part := differing(offer.terms.identity, claim.identity):
            values = (
                f"'{offer.terms.identity[part]}' in the offer, '{claim.identity[part]}' in the pull"
            )
            return turn_away(refusals.cause_of_part(part), f"{part!r} differs: {values}")
        if attempt not in offer.readers.claims:
            if offer.state is REVOKED:
                return refuse(Status.KV_CACHE_NOT_EXIST, "the offer is revoked")
            if refusal := offer.readers.admit(claim.reader):
                return refusal
            offer.readers.claims[attempt] = offer.expiry
        offer.readers.ever_claimed = True
        self._renew(offer, attempt)
        enough = min(claim.beyond + 1, ticket.num_tokens)
        if offer.frontier >= enough:
            return self._claimed(offer)
        slow = offer.terms.grows or offer.state is VACANT
        patience = min(claim.patience, self.runtime.policy.call_timeout)
        wait = self._when_written(claim, enough, patience if slow else _READY_PATIENCE)
        return self.runtime.spawn(wait)

    async def _when_written(self, claim: Claim, enough: int, patience: float) -> Reply:
        runtime = self.runtime
        late: Signal[None] = Signal(runtime)
        timer = runtime.after(patience, lambda: late.set(None))
        while (offer := self._offers.get(claim.offer)) and offer.frontier < enough:
            if late.done:
                return messages.NotReady(offer.terms.grows or offer.state is VACANT)
            offer.changed = offer.changed or Signal(runtime)
            await runtime.wait(offer.changed, late)
        timer.cancel()
        return self._claimed(offer) if offer else self._too_late(claim)

    def _claimed(self, offer: Offer) -> Reply:
        if offer.whole:
            offer.read_since = offer.read_since or self.runtime.now
        return claimed(offer, self.groups)

    def _renew(self, offer: Offer, attempt: str | None = None) -> bool:
        now = self.runtime.now
        too_old = (
            offer.readers.limit is not None and now - offer.made > self.runtime.policy.max_hold
        )
        if offer.state is REVOKED or too_old:
            return False
        offer.expiry = now + self.lease
        if attempt:
            offer.readers.claims[attempt] = offer.expiry
        return True

    def _expire(self, offer: Offer) -> None:
        runtime, readers = self.runtime, offer.readers
        if readers.limit is None and offer.state is OPEN:  # only its readers' claims expire
            readers.claims = {who: end for who, end in readers.claims.items() if end > runtime.now}
            offer.expiry = runtime.now + self.lease
        elif offer.terms.grows and not (offer.whole or offer.lingering):
            self._renew(offer)
        if offer.expiry > runtime.now:
            offer.timer = runtime.after(offer.expiry - runtime.now, lambda: self._expire(offer))
        else:
            self._release(offer, offer.lapse)

    def _release_if_finished(self, offer: Offer) -> None:
        if reason := offer.ending:
            self._release(offer, reason)
        elif offer.lingering:
            self._linger(offer)

    def _linger(self, offer: Offer) -> None:
        """Its last reader has left. It waits a little for another, and for those who hold it."""
        assert offer.timer
        offer.timer.cancel()
        soon = self.runtime.now + offer.ticket.linger
        offer.expiry = max([soon, *offer.readers.holders.values()])
        self._expire(offer)

    def _release(self, offer: Offer, reason: str) -> None:
        del self._offers[offer.ticket.offer]
        if offer.terms.name:
            self.directory.remove(offer.terms.name, reason)
        self._ended[offer.ticket.offer] = reason, tuple(offer.readers.confirmed)
        if len(self._ended) > limits.REMEMBERED_OFFERS:
            self._ended.popitem(last=False)
        offer.announce()
        if offer.state is VACANT:
            assert offer.timer
            offer.timer.cancel()
            del self._vacant[offer.terms.request_id]
        else:
            self._hand_back(offer, reason)

    def _hand_back(self, offer: Offer, reason: str) -> None:
        assert offer.timer
        offer.timer.cancel()
        offer.ended.set(None)
        del self._by_request[offer.terms.request_id]
        self.runtime.stats.released[reason] += 1
        ended(self.runtime, offer, reason)
        self._on_release(offer.released(reason))
        self._shared -= offer.ticket.shared
        if not self._by_request:
            self.idle.set(None)

    @property
    def busy(self) -> bool:
        """Whether a reader is expected. A shared prefix may go unread for hours."""
        return self._served_at == self.runtime.now or len(self._by_request) > self._shared

    def revoke_shared(self) -> None:
        for offer in [offer for offer in self._offers.values() if offer.readers.limit is None]:
            self.revoke(offer.terms.request_id)

    async def retire(self) -> None:
        """Give running pulls a moment to finish, then take everything back."""
        self.retired = True
        for request_id in [*self._by_request, *self._vacant]:
            self.revoke(request_id)
        await self.runtime.wait(self.idle, seconds=self.runtime.policy.call_timeout)
        self.abandon()

    def abandon(self) -> None:
        """Take everything back now. That is safe, since none of it will be confirmed again."""
        self.retired = True
        for offer in list(self._offers.values()):
            self._release(offer, "revoked")

    def fill_in(self, stats: Stats) -> None:
        offers = self._by_request.values()
        stats.num_blocks = min(rank.layout.num_blocks for rank in self.ranks)
        stats.block_size = self.ranks[0].layout.block_size
        stats.names_awaited = self.directory.waiting + len(self._vacant)
        stats.offers_open = len(offers)
        stats.offers_shared = self._shared
        stats.offered_tokens = sum(offer.ticket.num_tokens for offer in offers)
        stats.claims_open = sum(len(offer.readers.claims) for offer in offers)
