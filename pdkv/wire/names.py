"""How the two sides meet when a router does not carry a ticket from the one to the other.

If the router calls both at once, they agree on a name, and the reader asks the prompt side for the
offer of that name. If it calls the decode side first, that side makes an invitation, and the prompt
side sends the ticket to it. Either may come from an API client, so its address is checked first.
"""

import hashlib
import hmac
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import msgspec
from msgspec import Meta

from pdkv.errors import InvalidArgumentError
from pdkv.settings import limits
from pdkv.settings.parse import (
    MAX_PORT,
    WireAddress,
    has_host_name,
    is_loopback,
    parse_int,
    parse_name,
    quoted,
)
from pdkv.settings.settings import Settings
from pdkv.wire import refusals
from pdkv.wire.refusals import TicketError
from pdkv.wire.ticket import TICKET_VERSION, PromptDigest, Ticket

_LONGEST_HOST = 254  # characters, as DNS allows with a final dot


@dataclass(frozen=True)
class OfferName:
    """Stands in for the ticket of the offer that the agent at `address` makes with `name=`."""

    address: str
    name: str
    num_tokens: int


def require_tokens(prompt: PromptDigest, what: str) -> None:
    if prompt.tokens is None:
        raise InvalidArgumentError(
            f"{what} needs tokens=, the prompt's token ids: a name can be guessed, so only one who "
            "knows the prompt may have its KV"
        )


def admit_name(given: OfferName, settings: Settings) -> Ticket:
    """Check an offer's name, and give a ticket that holds what is known of the offer so far.

    A host name stays in that ticket's address, since its lookup would block the caller. The core
    has it resolved later, and what it resolves to is checked then.
    """
    text = given.address if isinstance(given.address, str) else ""
    host, _, port = text.strip().rpartition(":")
    is_port = port.isascii() and port.isdigit() and len(port) <= 5 and 0 < int(port) <= MAX_PORT
    if not (host and is_port):
        raise TicketError(f"malformed offer name: {quoted(given.address)} is not 'host:port'")
    if len(host) > _LONGEST_HOST:
        raise TicketError(f"malformed offer name: {quoted(host)} is too long for a host name")
    if not settings.allows(host, int(port)):
        cause = f"the offer's name has the address {quoted(given.address)}, which allow_dial lacks"
        raise TicketError(cause, refusals.SIGNATURE)
    try:
        parse_name("name", given.name)
        address = f"{host.lower()}:{int(port)}"
        if not has_host_name(address):
            settings._check_reach(address)
        num_tokens = parse_int("num_tokens", given.num_tokens, 1, limits.TOKENS)
    except InvalidArgumentError as error:
        raise TicketError(f"malformed offer name: {error}") from None
    return Ticket(
        version=TICKET_VERSION,
        address=address,
        incarnation="",
        offer="",
        num_tokens=num_tokens,
        lease=settings.lease,
    )


class Invitation(msgspec.Struct, frozen=True):
    """A decode side's request for a ticket. Like a ticket, it passes through anyone's hands."""

    address: WireAddress
    id: Annotated[str, Meta(pattern=r"\A[0-9a-f]{1,64}\Z")]
    signature: Annotated[str, Meta(pattern=r"\A[0-9a-f]{0,64}\Z")] = ""

    def signature_with(self, key: bytes) -> str:
        fields = f"{self.address}|{self.id}".encode()
        return hashlib.blake2b(fields, key=key, digest_size=16, person=b"invitation").hexdigest()


def admit_invitation(given: object, keys: Sequence[bytes], settings: Settings) -> Invitation:
    """Read an invitation from outside, and refuse one whose address must not be dialled."""
    try:
        invitation = msgspec.convert(given, Invitation)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise TicketError(f"malformed invitation {quoted(given)}: {error}") from None
    address = invitation.address
    host, _, port = address.partition(":")
    if int(port) > MAX_PORT:
        raise TicketError(f"malformed invitation: no such port in {address}")
    if keys:
        for key in keys:
            if hmac.compare_digest(invitation.signature_with(key), invitation.signature):
                return invitation
        cause = f"the invitation from {address} is not signed with this agent's secret"
    elif settings.allows(host, int(port)) and (settings.insecure or is_loopback(address)):
        return invitation
    else:
        cause = f"the invitation names {address}; give both sides a secret, or set allow_dial"
    raise TicketError(cause, refusals.SIGNATURE)
