"""The lease desk: an engine's offers. While an offer is here, its blocks are as they were."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from pdkv import refusals
from pdkv.control import messages
from pdkv.control.messages import DONE, Claim, Confirm, DeskRequest, RankInfo, Reply, refuse
from pdkv.core import limits
from pdkv.core.policy import Action
from pdkv.core.prompt import journal
from pdkv.core.prompt.offer import Offer, OfferState, Readers, Released
from pdkv.core.runtime.kernel import Signal
from pdkv.core.runtime.runtime import Runtime
from pdkv.errors import AgentUnhealthyError, InvalidArgumentError
from pdkv.identity import differing, hint
from pdkv.status import Status
from pdkv.ticket import TICKET_VERSION, PromptDigest, Ticket

_READY_PATIENCE = 0.02  # far below any call timeout, so that a slow event is not a silent desk
_ANY_NUMBER = 65536  # of readers, for an offer that lingers
WRITING, OPEN, REVOKED = OfferState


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
        self.incarnation = runtime.fresh_id()
        self.ranks = tuple(ranks)
        self.block_size = ranks[0].layout.block_size
        self.num_blocks = min(rank.layout.num_blocks for rank in ranks)
        self.retired = False
        self._runtime = runtime
        self._address = address
        self._lease = lease
        self._on_release = on_release
        self._offers: dict[str, Offer] = {}
        self._by_request: dict[str, Offer] = {}
        self._ended: OrderedDict[str, tuple[str, tuple[str, ...]]] = OrderedDict()
        self.idle = runtime.resolved(None)  # set while there is no offer
        self._shared, self._served_at = 0, 0.0

    def offer(self, *terms: Any, **more: Any) -> Ticket:
        """`draft` and `add` in one step."""
        offer = self.draft(self._by_request, *terms, **more)
        if offer.request_id not in self._by_request:
            self.add(offer)
        return offer.ticket

    def draft(
        self,
        existing: Mapping[str, Offer],
        request_id: str,
        blocks: list[int],
        num_tokens: int,
        prompt: PromptDigest,
        readers: int | None = 1,
        ready: object = None,
        needs: tuple[str, ...] = (),
        identity: dict[str, str] | None = None,
        linger: float = 0.0,
    ) -> Offer:
        """A new offer, or the shared prefix that it repeats. Any thread may call this."""
        runtime, identity = self._runtime, identity or {}
        readers = _ANY_NUMBER if linger else readers
        if first := existing.get(request_id):
            return self._offer_again(first, blocks, num_tokens, prompt, readers, identity)
        if len(existing) >= limits.OFFERS:
            raise AgentUnhealthyError(
                f"{limits.OFFERS} offers are open, which is the limit; wait for released()",
                reason="overloaded",
                details={"offers_open": len(existing)},
            )
        name, now, shared = runtime.fresh_id(), runtime.now, readers is None
        terms = num_tokens, self._lease, shared, prompt.digest(name, num_tokens)
        names = TICKET_VERSION, self._address, self.incarnation, name
        ticket = Ticket(*names, *terms, identity=hint(identity, name), linger=linger)
        life = now, now + self._lease, Signal[None](runtime), OPEN if ready is None else WRITING
        return Offer(
            request_id, blocks, ticket, needs, Readers(readers), *life, identity, ready=ready
        )

    def add(self, offer: Offer) -> None:
        runtime = self._runtime
        if not self._offers:
            self.idle = Signal(runtime)
        self._shared += offer.ticket.shared
        self._offers[offer.ticket.offer] = self._by_request[offer.request_id] = offer
        offer.made, offer.expiry = runtime.now, runtime.now + self._lease
        offer.timer = runtime.after(self._lease, lambda: self._expire(offer))
        runtime.counters.offers += 1
        if offer.state is WRITING:
            runtime.spawn(self._await_event(offer, offer.ready))

    def _offer_again(
        self,
        first: Offer,
        blocks: list[int],
        num_tokens: int,
        prompt: PromptDigest,
        readers: int | None,
        identity: dict[str, str],
    ) -> Offer:
        if readers is not None or first.readers.limit is not None:
            raise InvalidArgumentError(
                f"request {first.request_id!r} is already on offer; use a new id, or wait for "
                "released()",
                status=Status.REPEAT_REQUEST,
            )
        ticket = first.ticket
        again = blocks, num_tokens, prompt.digest(ticket.offer, num_tokens), identity
        reuse = self._runtime.policy.action(Status.PREFIX_ALREADY_EXIST) is Action.REUSE
        if (
            first.state is REVOKED
            or not reuse
            or again != (first.blocks, ticket.num_tokens, ticket.digest, first.identity)
        ):
            raise InvalidArgumentError(
                f"the shared prefix {first.request_id!r} exists and cannot be reused for this "
                "offer; revoke it and wait for released(), or use a new id",
                status=Status.PREFIX_ALREADY_EXIST,
            )
        return first

    async def _await_event(self, offer: Offer, event: object) -> None:
        outcome = await self._runtime.events.wait_for(event, offer.written)
        if not offer.written.done:
            offer.state = OPEN
            offer.written.set(None)
            if not outcome.ok:
                self._runtime.note("error", f"request {offer.request_id!r}: {outcome.message}")
                self._release(offer, "revoked")

    def revoke(self, request_id: str) -> None:
        """Refuse new readers. Those who are reading keep the blocks until their lease ends."""
        if (offer := self._by_request.get(request_id)) and offer.state is not REVOKED:
            if offer.state is WRITING:
                offer.readers.claims.clear()
            offer.state, offer.expiry = REVOKED, max(offer.readers.claims.values(), default=0.0)
            self._release_if_finished(offer)

    def serve(self, request: DeskRequest) -> Reply | Signal[Reply]:
        offer, self._served_at = self._offers.get(request.offer), self._runtime.now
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
            self._runtime.counters.late_messages += 1
        self._release_if_finished(offer)
        return DONE

    def _too_late(self, request: DeskRequest) -> Reply:
        reason, confirmed = self._ended.get(request.offer, ("unknown", ()))
        # A scheduler ends its hold with a Discard even when its workers have pulled.
        if not (reason == "pulled" and isinstance(request, messages.Discard)):
            self._runtime.counters.late_messages += 1
        if request.incarnation != self.incarnation:
            return refuse(Status.KV_CACHE_NOT_EXIST, "it has restarted since it made the offer")
        if isinstance(request, Confirm) and request.release and request.reader.attempt in confirmed:
            return DONE  # our first answer was lost
        if reason in ("pulled", "discarded"):
            return refuse(Status.REQUEST_ALREADY_COMPLETED, f"the offer was already {reason}")
        return refuse(Status.KV_CACHE_NOT_EXIST, f"the offer is {reason}")

    def _claim(self, offer: Offer, claim: Claim) -> Reply | Signal[Reply]:
        ticket, attempt = offer.ticket, claim.reader.attempt
        turn_away = partial(journal.refuse_claim, self._runtime, offer, claim)
        if (claim.num_tokens, claim.digest) != (ticket.num_tokens, ticket.digest):
            return turn_away(refusals.OTHER_TOKENS, "the offer is for other tokens")
        if part := differing(offer.identity, claim.identity):
            values = f"'{offer.identity[part]}' in the offer, '{claim.identity[part]}' in the pull"
            return turn_away(refusals.OTHER_MODEL, f"{part!r} differs: {values}")
        for feature in offer.needs:
            if feature not in claim.features:
                cause = f"the offer needs the feature {feature!r}; upgrade the decode side"
                return turn_away(refusals.VERSION, cause)
        if attempt not in offer.readers.claims:
            if offer.state is REVOKED:
                return refuse(Status.KV_CACHE_NOT_EXIST, "the offer is revoked")
            if refusal := offer.readers.admit(claim.reader):
                return refusal
            offer.readers.claims[attempt] = offer.expiry
        offer.readers.ever_claimed = True
        self._renew(offer, attempt)
        claimed = messages.Claimed(offer.blocks[: -(-ticket.num_tokens // self.block_size)])
        if offer.state is not WRITING:
            offer.read_since = offer.read_since or self._runtime.now
            return claimed

        async def when_written() -> Reply:
            await self._runtime.wait(offer.written, seconds=_READY_PATIENCE)
            if ticket.offer not in self._offers:
                return self._too_late(claim)
            return messages.NotReady() if offer.state is WRITING else claimed

        return self._runtime.spawn(when_written())

    def _renew(self, offer: Offer, attempt: str | None = None) -> bool:
        now = self._runtime.now
        too_old = (
            offer.readers.limit is not None and now - offer.made > self._runtime.policy.max_hold
        )
        if offer.state is REVOKED or too_old:
            return False
        offer.expiry = now + self._lease
        if attempt:
            offer.readers.claims[attempt] = offer.expiry
        return True

    def _expire(self, offer: Offer) -> None:
        runtime = self._runtime
        if (
            offer.readers.limit is None and offer.state is not REVOKED
        ):  # only its readers' claims expire
            offer.readers.claims = {
                who: end for who, end in offer.readers.claims.items() if end > runtime.now
            }
            offer.expiry = runtime.now + self._lease
        if offer.expiry > runtime.now:
            offer.timer = runtime.after(offer.expiry - runtime.now, lambda: self._expire(offer))
        else:
            self._release(offer, offer.lapse)

    def _release_if_finished(self, offer: Offer) -> None:
        if reason := offer.ending:
            self._release(offer, reason)
        elif offer.ticket.linger and offer.readers.seats and offer.readers.all_left:
            self._linger(offer)

    def _linger(self, offer: Offer) -> None:
        """Its last reader has left. It waits a little for another, and for those who hold it."""
        assert offer.timer
        offer.timer.cancel()
        soon = self._runtime.now + offer.ticket.linger
        offer.expiry = max([soon, *offer.readers.holders.values()])
        self._expire(offer)

    def _release(self, offer: Offer, reason: str) -> None:
        del self._offers[offer.ticket.offer], self._by_request[offer.request_id]
        if offer.timer:
            offer.timer.cancel()
        offer.written.set(None)
        self._ended[offer.ticket.offer] = reason, tuple(offer.readers.confirmed)
        if len(self._ended) > limits.REMEMBERED_OFFERS:
            self._ended.popitem(last=False)
        self._runtime.counters.released[reason] += 1
        journal.ended(self._runtime, offer, reason)
        self._on_release(Released(offer.request_id, offer.blocks, reason))
        self._shared -= offer.ticket.shared
        if not self._offers:
            self.idle.set(None)

    @property
    def busy(self) -> bool:
        """Whether a reader is expected. A shared prefix may go unread for hours."""
        return self._served_at == self._runtime.now or len(self._offers) > self._shared

    def revoke_shared(self) -> None:
        for offer in [offer for offer in self._offers.values() if offer.readers.limit is None]:
            self.revoke(offer.request_id)

    async def retire(self) -> None:
        """Give running pulls a moment to finish, then take everything back."""
        self.retired = True
        for request_id in list(self._by_request):
            self.revoke(request_id)
        await self._runtime.wait(self.idle, seconds=self._runtime.policy.call_timeout)
        self.abandon()

    def abandon(self) -> None:
        """Take everything back now. That is safe, since none of it will be confirmed again."""
        self.retired = True
        for offer in list(self._offers.values()):
            self._release(offer, "revoked")

    def stats(self) -> dict[str, Any]:
        offers = self._offers.values()
        return {
            "num_blocks": self.num_blocks,
            "block_size": self.block_size,
            "offers_open": len(offers),
            "offers_shared": self._shared,
            "offered_tokens": sum(offer.ticket.num_tokens for offer in offers),
            "claims_open": sum(len(offer.readers.claims) for offer in offers),
        }
