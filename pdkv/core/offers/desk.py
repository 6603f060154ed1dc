"""The desk: the one place in an engine that makes tickets, and answers the readers of its offers.

The library's reads are one-sided, so this side never sees them. All that it knows of a reader is
its Claim before the reads, and its Confirm or Release after them. The offers themselves are in the
desk's book.
"""

from collections.abc import Callable, Mapping, Sequence

from pdkv.cache.tables import common_groups
from pdkv.core.kernel import Signal
from pdkv.core.offers.book import REVOKED, VACANT, Book
from pdkv.core.offers.directory import CANCELLED
from pdkv.core.offers.offer import Offer, Readers, Released, Terms
from pdkv.core.runtime import Runtime
from pdkv.errors import AgentUnhealthyError, InvalidArgumentError
from pdkv.settings import limits
from pdkv.settings.policy import Action
from pdkv.status import Status
from pdkv.wire import refusals
from pdkv.wire.messages import (
    DONE,
    GIVEN_UP,
    MOVED,
    Claim,
    Compare,
    Compared,
    Confirm,
    DeskRequest,
    Discard,
    Hold,
    NotReady,
    RankInfo,
    Release,
    Reply,
    refuse,
)
from pdkv.wire.stats import Stats
from pdkv.wire.ticket import TICKET_VERSION, PromptDigest, Ticket, differing, for_ticket

_ANY_NUMBER = 65536  # of readers, for an offer that lingers
_READY_PATIENCE = 0.02  # far below any call timeout, so that a slow event is not a silent desk
_MOVED = refuse(Status.KV_CACHE_NOT_EXIST, "the offer's blocks were taken back", MOVED)
_REVOKED = refuse(Status.KV_CACHE_NOT_EXIST, "the offer is revoked")


class Desk:
    """Serves one set of ranks under one incarnation. If a rank changes, the desk is replaced."""

    def __init__(
        self,
        runtime: Runtime,
        address: str,
        ranks: Sequence[RankInfo],
        lease: float,
        on_release: Callable[[Released], object],
    ) -> None:
        self.incarnation = runtime.fresh_id()
        self.ranks = tuple(ranks)
        self.groups = common_groups([rank.layout for rank in ranks])
        self.book = Book(runtime, lease, on_release)
        self.retired = False
        # Windows and state are right only after an offer's last token.
        self._divisible = all(group.prefix for group in self.groups)
        self._runtime = runtime
        self._address = address
        self._lease = lease
        self._served_at = 0.0

    def draft(self, existing: Mapping[str, Offer], terms: Terms, prompt: PromptDigest) -> Offer:
        """A new offer with its ticket, or the shared prefix that `terms` repeat.

        `existing` has the caller's offers by request. This changes nothing, so any thread may call
        it, and `offer()` need not wait for the core.
        """
        readers = _ANY_NUMBER if terms.linger else terms.readers
        if first := existing.get(terms.request_id):
            self._check_repeat(first, terms, prompt, shared=readers is None)
            return first
        if len(existing) >= limits.OFFERS:
            raise AgentUnhealthyError(
                f"{limits.OFFERS} offers are open, which is the limit; wait for released()",
                reason="overloaded",
                details={"offers_open": len(existing)},
            )
        before = self.book.directory.offers.get(terms.name)
        if before and before.state is not VACANT:
            raise InvalidArgumentError(
                f"request {before.terms.request_id!r} is on offer under that name or invitation",
                status=Status.REPEAT_REQUEST,
            )
        ended: Signal[None] = Signal(self._runtime)
        if before and before.readers.limit == readers and before.is_repeated_by(terms, prompt):
            epoch = before.epoch + 1
            return Offer(terms, before.ticket, Readers(readers), ended, epoch=epoch, prompt=prompt)
        offer_id = self._runtime.fresh_id()
        ticket = Ticket(
            version=TICKET_VERSION,
            address=self._address,
            incarnation=self.incarnation,
            offer=offer_id,
            num_tokens=terms.num_tokens,
            lease=self._lease,
            shared=readers is None,
            readers=min(readers or 1, _ANY_NUMBER),
            digest=prompt.digest(offer_id, terms.num_tokens),
            identity=for_ticket(terms.identity, offer_id),
            linger=terms.linger,
            lifetime=terms.lifetime,
        )
        return Offer(terms, ticket, Readers(readers), ended, epoch=0, prompt=prompt)

    def _check_repeat(
        self, first: Offer, terms: Terms, prompt: PromptDigest, *, shared: bool
    ) -> None:
        """Only a shared prefix may be offered twice, and only exactly as it is."""
        if not (shared and first.ticket.shared):
            raise InvalidArgumentError(
                f"request {terms.request_id!r} is already on offer; use a new id, or wait for "
                "released()",
                status=Status.REPEAT_REQUEST,
            )
        reuse = self._runtime.policy.action(Status.PREFIX_ALREADY_EXIST) is Action.REUSE
        same = first.is_repeated_by(terms, prompt) and first.terms.tables == terms.tables
        if first.state is REVOKED or not (reuse and same):
            raise InvalidArgumentError(
                f"the shared prefix {terms.request_id!r} exists and cannot be reused for this "
                "offer; revoke it and wait for released(), or use a new id",
                status=Status.PREFIX_ALREADY_EXIST,
            )

    def serve(self, request: DeskRequest) -> Reply | Signal[Reply]:
        self._served_at = self._runtime.now
        offer = self.book.by_id.get(request.offer)
        if offer and offer.withdrawn:  # this request has overtaken the caller's word
            self.book.withdraw(offer)
            offer = self.book.by_id.get(request.offer)
        if offer is None or request.incarnation != self.incarnation:
            return self._too_late(request)
        if isinstance(request, Claim):
            return self._claim(offer, request)
        if isinstance(request, Confirm):
            return self._confirm(offer, request)
        if isinstance(request, Compare):
            return self._compare(offer, request)
        if isinstance(request, Hold):
            return self._hold(offer, request)
        return self._leave(offer, request)

    def _compare(self, offer: Offer, request: Compare) -> Reply:
        if offer.state is REVOKED:
            return _REVOKED
        return Compared(offer.count_agreeing(request.ends, request.digests), self._divisible)

    def _is_for(self, offer: Offer, claim: Claim) -> bool:
        """Whether the claim is for the offer's tokens, or for a start of them that is of use."""
        if claim.num_tokens == offer.ticket.num_tokens:
            return claim.digest == offer.ticket.digest
        return self._divisible and offer.count_agreeing([claim.num_tokens], [claim.digest]) == 1

    def _claim(self, offer: Offer, claim: Claim) -> Reply | Signal[Reply]:
        runtime, attempt = self._runtime, claim.reader.attempt
        if not self._is_for(offer, claim):
            why = "the offer is for other tokens"
            return self._turn_away(offer, claim, refusals.OTHER_TOKENS, why)
        if part := differing(offer.terms.identity, claim.identity):
            ours, theirs = offer.terms.identity[part], claim.identity[part]
            why = f"{part!r} differs: '{ours}' in the offer, '{theirs}' in the pull"
            return self._turn_away(offer, claim, refusals.cause_of_part(part), why)
        if attempt not in offer.readers.claims:
            if offer.state is REVOKED:
                return _REVOKED
            if refusal := offer.readers.admit(claim.reader):
                return refusal
            offer.readers.claims[attempt] = offer.expiry
        offer.readers.ever_claimed = True
        self.book.renew(offer, attempt)
        enough = min(claim.beyond + 1, claim.num_tokens)
        if offer.frontier >= enough:
            return offer.claimed(claim, self.groups, runtime.now)
        patience = min(claim.patience, runtime.policy.call_timeout)
        wait = self._when_written(claim, enough, patience if offer.growing else _READY_PATIENCE)
        return runtime.spawn(wait)

    def _turn_away(self, offer: Offer, claim: Claim, cause: str, why: str) -> Reply:
        """For a reader that must not have this offer, as opposed to one that comes too late."""
        self._runtime.count_refused_reader(cause, why)
        self._runtime.warn(cause, f"{offer}: its reader {claim.reader.name!r} is refused: {why}")
        return refuse(Status.KV_CACHE_NOT_EXIST, why, cause)

    async def _when_written(self, claim: Claim, enough: int, patience: float) -> Reply:
        """The offer is looked up again after each wait, since a new epoch may have replaced it."""
        runtime = self._runtime
        late: Signal[None] = Signal(runtime)
        timer = runtime.after(patience, lambda: late.set(None))
        while (offer := self.book.by_id.get(claim.offer)) and offer.frontier < enough:
            if late.done:
                return NotReady(offer.growing)
            offer.changed = offer.changed or Signal(runtime)
            await runtime.wait(offer.changed, late)
        timer.cancel()
        return offer.claimed(claim, self.groups, runtime.now) if offer else self._too_late(claim)

    def _confirm(self, offer: Offer, request: Confirm) -> Reply:
        """The offer is here in the same epoch, so its blocks have been held since the claim."""
        readers, attempt = offer.readers, request.reader.attempt
        if offer.state is VACANT or request.epoch != offer.epoch:
            answered_before = request.release and attempt in readers.confirmed
            return DONE if answered_before else _MOVED
        if attempt in readers.claims and request.release:
            if readers.limit is not None or offer.state is REVOKED:
                readers.confirmed.append(attempt)
            readers.finish(request.reader)
        elif attempt in readers.claims:
            self.book.renew(offer, attempt)
        self.book.release_if_finished(offer)
        return DONE

    def _hold(self, offer: Offer, request: Hold) -> Reply:
        if not self.book.renew(offer):
            return refuse(Status.KV_CACHE_NOT_EXIST, "the offer is no longer renewed")
        offer.readers.holders[request.holder] = offer.expiry
        return DONE

    def _leave(self, offer: Offer, request: Release | Discard) -> Reply:
        if isinstance(request, Release):
            is_news = offer.readers.finish(request.reader)
        else:
            is_news = offer.readers.give_up_seat(request.holder, scheduler=request.scheduler)
        if not is_news:
            self._runtime.stats.late_messages += 1
        self.book.release_if_finished(offer)
        return DONE

    def _too_late(self, request: DeskRequest) -> Reply:
        reason, confirmed = self.book.ended.get(request.offer, ("unknown", ()))
        # A scheduler ends its hold with a Discard even when its workers have pulled. And a Compare
        # asks after an offer that may well have gone.
        routine = reason == "pulled" and isinstance(request, Discard)
        if not (routine or isinstance(request, Compare)):
            self._runtime.stats.late_messages += 1
        if request.incarnation != self.incarnation:
            return refuse(Status.KV_CACHE_NOT_EXIST, "it has restarted since it made the offer")
        if isinstance(request, Confirm) and request.release and request.reader.attempt in confirmed:
            return DONE  # our first answer was lost
        if reason == GIVEN_UP:
            return CANCELLED
        if reason in ("pulled", "discarded"):
            return refuse(Status.REQUEST_ALREADY_COMPLETED, f"the offer was already {reason}")
        return refuse(Status.KV_CACHE_NOT_EXIST, f"the offer is {reason}")

    @property
    def busy(self) -> bool:
        """Whether a reader is here or expected. A shared prefix may go unread for hours."""
        return self._served_at == self._runtime.now or len(self.book.by_request) > self.book.shared

    def revoke_shared(self) -> None:
        for offer in list(self.book.by_id.values()):
            if offer.ticket.shared:
                self.book.revoke(offer.terms.request_id)

    async def retire(self) -> None:
        """Give running pulls a moment to finish, then take everything back."""
        self.retired = True
        for request_id in [*self.book.by_request, *self.book.vacant]:
            self.book.revoke(request_id)
        await self._runtime.wait(self.book.idle, seconds=self._runtime.policy.call_timeout)
        self.abandon()

    def abandon(self) -> None:
        """Take everything back now."""
        self.retired = True
        for offer in list(self.book.by_id.values()):
            self.book.release(offer, "revoked")

    def fill_in(self, stats: Stats) -> None:
        kept = [offer for offer in self.book.by_request.values() if offer.ticket.lifetime]
        offers = [offer for offer in self.book.by_request.values() if not offer.ticket.lifetime]
        stats.num_blocks = min(rank.layout.num_blocks for rank in self.ranks)
        stats.block_size = self.ranks[0].layout.block_size
        stats.names_awaited = self.book.directory.waiting + len(self.book.vacant)
        stats.offers_open = len(offers)
        stats.offers_shared = self.book.shared - len(kept)
        stats.offered_tokens = sum(offer.ticket.num_tokens for offer in offers)
        stats.claims_open = sum(len(offer.readers.claims) for offer in offers)
        stats.kept_open = len(kept)
        stats.kept_tokens = sum(offer.ticket.num_tokens for offer in kept)
