"""Makes an offer and its ticket from a caller's terms. It changes nothing, so any thread may."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from pdkv.core.kernel import Signal
from pdkv.core.offers.offer import Offer, OfferState, Readers, Terms
from pdkv.errors import AgentUnhealthyError, InvalidArgumentError
from pdkv.settings import limits
from pdkv.settings.policy import Action
from pdkv.status import Status
from pdkv.wire import identity
from pdkv.wire.ticket import TICKET_VERSION, PromptDigest, Ticket

if TYPE_CHECKING:
    from pdkv.core.offers.desk import Desk

_ANY_NUMBER = 65536  # of readers, for an offer that lingers


def draft(desk: "Desk", existing: Mapping[str, Offer], terms: Terms, prompt: PromptDigest) -> Offer:
    """A new offer, or the shared prefix that it repeats."""
    runtime, readers = desk.runtime, _ANY_NUMBER if terms.linger else terms.readers
    if first := existing.get(terms.request_id):
        if readers is not None or first.readers.limit is not None:
            raise InvalidArgumentError(
                f"request {terms.request_id!r} is already on offer; use a new id, or wait for "
                "released()",
                status=Status.REPEAT_REQUEST,
            )
        reuse = runtime.policy.action(Status.PREFIX_ALREADY_EXIST) is Action.REUSE
        same = _same_kv(first, terms, prompt) and first.terms.tables == terms.tables
        if first.state is OfferState.REVOKED or not (reuse and same):
            raise InvalidArgumentError(
                f"the shared prefix {terms.request_id!r} exists and cannot be reused for this "
                "offer; revoke it and wait for released(), or use a new id",
                status=Status.PREFIX_ALREADY_EXIST,
            )
        return first
    if len(existing) >= limits.OFFERS:
        raise AgentUnhealthyError(
            f"{limits.OFFERS} offers are open, which is the limit; wait for released()",
            reason="overloaded",
            details={"offers_open": len(existing)},
        )
    before = desk.directory.offers.get(terms.name)
    if before and before.state is not OfferState.VACANT:
        raise InvalidArgumentError(
            f"request {before.terms.request_id!r} is on offer under that name or invitation",
            status=Status.REPEAT_REQUEST,
        )
    if before and before.readers.limit == readers and _same_kv(before, terms, prompt):
        ticket, epoch = before.ticket, before.epoch + 1
    else:
        name, epoch = runtime.fresh_id(), 0
        ticket = Ticket(
            version=TICKET_VERSION,
            address=desk.address,
            incarnation=desk.incarnation,
            offer=name,
            num_tokens=terms.num_tokens,
            lease=desk.lease,
            shared=readers is None,
            digest=prompt.digest(name, terms.num_tokens),
            identity=identity.for_ticket(terms.identity, name),
            linger=terms.linger,
        )
    return Offer(terms, ticket, Readers(readers), Signal(runtime), epoch)


def _same_kv(offer: Offer, terms: Terms, prompt: PromptDigest) -> bool:
    ticket = offer.ticket
    new = terms.num_tokens, prompt.digest(ticket.offer, terms.num_tokens), terms.identity
    return new == (ticket.num_tokens, ticket.digest, offer.terms.identity)
