"""What the prompt side logs about an offer. A pull that is quick and clean writes nothing."""

from pdkv.core.offers.offer import Offer
from pdkv.core.runtime import Runtime
from pdkv.status import Status
from pdkv.wire import refusals
from pdkv.wire.messages import Claim, Refusal, refuse


def refuse_claim(runtime: Runtime, offer: Offer, claim: Claim, cause: str, why: str) -> Refusal:
    """For a reader that must not have this offer, as opposed to one that comes too late."""
    runtime.count_refusal(cause, why)
    subject = refusals.subject(offer.terms.request_id, offer.ticket.offer)
    runtime.warn(cause, f"{subject}: its reader {claim.reader.name!r} is refused: {why}")
    return refuse(Status.KV_CACHE_NOT_EXIST, why, cause)


def ended(runtime: Runtime, offer: Offer, reason: str) -> None:
    if reason == "expired":
        came = offer.readers.ever_claimed
        why = "a reader came and did not finish" if came else "no reader came for it"
        subject = refusals.subject(offer.terms.request_id, offer.ticket.offer)
        runtime.warn(reason, f"{subject}: its offer has expired: {why}")
    elif (
        offer.read_since is not None
        and len(offer.readers.seats) == 1  # between several readers, an offer also lies idle
        and (seconds := runtime.now - offer.read_since - offer.ticket.linger) >= runtime.slow_pull
    ):
        subject = refusals.subject(offer.terms.request_id, offer.ticket.offer)
        (reader,) = offer.readers.seats
        runtime.note("warning", f"{subject}: slow pull by {reader!r}: {seconds:.3f} s")
