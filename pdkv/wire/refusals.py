"""Why a ticket or a link is refused. Each refusal has one cause, which is a metric's label."""

from pdkv.errors import InvalidArgumentError

SIGNATURE = "signature"  # the two sides' secrets differ, or the ticket was altered
OTHER_TOKENS = "other_tokens"
OTHER_MEDIA = "other_media"  # the identity's part `media` differs: other images, audio or video
OTHER_MODEL = "other_model"  # other weights, any other part of the identity, or another layout
MALFORMED = "malformed"
EXPIRED = "expired"  # the offer's lease ran out, or it was revoked, or its engine restarted
VERSION = "version"  # the two sides speak different versions of the protocol or the ticket
MISSING = "missing"  # the request brought no ticket
SPENT = "spent"  # another reader has had the offer

TICKET_CAUSES = (
    SIGNATURE,
    OTHER_TOKENS,
    OTHER_MEDIA,
    OTHER_MODEL,
    MALFORMED,
    EXPIRED,
    VERSION,
    MISSING,
    SPENT,
)
LINK_CAUSES = (SIGNATURE, OTHER_MODEL, VERSION)

# What comes of looking for the start of a prompt in an offer. None of these refuses a ticket.
MATCHED = "matched"
PARTED = "parted"  # too few tokens agree
LAPSED = "lapsed"  # the offer is gone
UNREACHABLE = "unreachable"  # its engine is gone, or silent
REFUSED = "refused"  # another context or identity, or a ticket that is not trusted
MATCH_OUTCOMES = (MATCHED, PARTED, LAPSED, UNREACHABLE, REFUSED)


class TicketError(InvalidArgumentError):
    """A ticket, an offer's name or an invitation is refused, for one of `TICKET_CAUSES`."""

    def __init__(self, message: str, cause: str = MALFORMED) -> None:
        super().__init__(message)
        self.cause = cause


def cause_of_part(part: str) -> str:
    """The cause for refusing a ticket whose identity differs from ours in this part."""
    return OTHER_MEDIA if part == "media" else OTHER_MODEL


def subject(request_id: str | None, offer: str | None) -> str:
    """How a log line names a request. Each engine has its own id for it; both know the offer's."""
    request = "a request" if request_id is None else f"request {request_id!r}"
    return f"{request} (offer {offer[:12]})" if offer else request
