"""The ticket: the note that tells a decode engine where a request's KV is on offer.

A ticket travels through routers, and often through the API client itself, so anyone may read or
alter it. It therefore holds nothing secret, and its reader trusts none of it unchecked:

- It names an address that the reader will dial. With a secret, it is signed. Without one, only
  loopback is dialled, unless the agent is `insecure`. `admit` decides that.
- It must not be used for another prompt, so it holds a digest of the tokens: `PromptDigest`.
- It must not be used with other weights, adapters or media. The caller names such things in an
  identity, which maps each part's name to a text, and the ticket holds a digest of each part.

The digests are salted with the offer's id, so tickets do not show which requests are alike.
"""

import hashlib
import hmac
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from pdkv.settings import limits
from pdkv.settings.parse import (
    MAX_PORT,
    WireAddress,
    invalid,
    is_loopback,
    parse_buffer,
    parse_ints,
    quoted,
)
from pdkv.wire import refusals
from pdkv.wire.refusals import TicketError

TICKET_VERSION = 2

_Id = Annotated[str, Meta(pattern=r"\A[0-9a-f]{1,64}\Z")]
_OptionalId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{0,64}\Z")]
# `name:digest` for each part of the identity, with commas between.
_Identity = Annotated[str, Meta(pattern=r"\A([\w.-]{1,64}:[0-9a-f]{12},?)*\Z", max_length=4096)]


class Ticket(msgspec.Struct, frozen=True):
    """Names one offer. It holds no memory address and no block id, so it opens nothing else."""

    version: int
    address: WireAddress  # of the desk that keeps the offer
    incarnation: _Id  # of that desk; it is new at every start
    offer: _Id
    num_tokens: Annotated[int, Meta(ge=1, le=limits.TOKENS)]
    lease: Annotated[float, Meta(gt=0, lt=1e9)]
    shared: bool = False  # the offer is a prefix that any number of readers may pull
    readers: Annotated[int, Meta(ge=1, lt=2**31)] = 1  # the most that it admits, if not shared
    digest: _OptionalId = ""  # of the prompt
    identity: _Identity = ""
    linger: Annotated[float, Meta(ge=0, lt=1e9)] = 0.0
    lifetime: Annotated[float, Meta(ge=0, lt=1e9)] = 0.0  # of a kept prefix, which may go sooner
    signature: _OptionalId = ""  # over every other field

    def to_dict(self) -> dict[str, Any]:
        """The ticket as plain JSON values."""
        return msgspec.structs.asdict(self)

    @staticmethod
    def from_dict(fields: object) -> "Ticket":
        """Read what `to_dict` gave. Unknown keys are ignored."""
        try:
            ticket = msgspec.convert(fields, Ticket, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise TicketError(f"malformed ticket {quoted(fields)}: {error}") from None
        if ticket.version != TICKET_VERSION:
            raise TicketError(
                f"the ticket has format version {quoted(ticket.version)}, but this release reads "
                f"{TICKET_VERSION}; run the same release of pdkv on both sides",
                refusals.VERSION,
            )
        if int(ticket.address.partition(":")[2]) > MAX_PORT:
            raise TicketError(f"malformed ticket: no such port in {ticket.address}")
        return ticket


def signed(ticket: Ticket, key: bytes) -> Ticket:
    return msgspec.structs.replace(ticket, signature=_signature(ticket, key))


def _signature(ticket: Ticket, key: bytes) -> str:
    unsigned = msgspec.structs.replace(ticket, signature="")
    fields = ascii(msgspec.structs.astuple(unsigned))
    return hashlib.blake2b(fields.encode(), key=key, digest_size=16).hexdigest()


def admit(given: object, keys: Sequence[bytes], insecure: bool) -> Ticket:
    """Read a ticket from outside, and refuse one whose address must not be dialled."""
    if given is None:
        raise TicketError("malformed ticket: there is none", refusals.MISSING)
    ticket = Ticket.from_dict(given.to_dict() if isinstance(given, Ticket) else given)
    if keys:
        if not any(hmac.compare_digest(_signature(ticket, key), ticket.signature) for key in keys):
            why = "its sender has another secret" if ticket.signature else "its sender has none"
            raise TicketError(
                f"the ticket from {ticket.address} (offer {ticket.offer[:12]}) is not signed with "
                f"this agent's secret: {why}",
                refusals.SIGNATURE,
            )
    elif not insecure and not is_loopback(ticket.address):
        raise TicketError(
            f"the ticket names {ticket.address}, which is not loopback; give both sides a "
            "secret, or set insecure=True",
            refusals.SIGNATURE,
        )
    return ticket


class PromptDigest:
    """The tokens and context that one side says a KV cache stands for."""

    def __init__(self, tokens: Any, context: Any) -> None:
        self.given = tokens is not None or context is not None
        self.tokens = None if tokens is None else parse_ints("tokens", tokens, limits.TOKENS)
        self.context = b""  # only its digest, since an offer keeps this
        if context is not None and (data := parse_buffer("context", context, limits.CONTEXT_BYTES)):
            self.context = hashlib.sha256(data).digest()

    def digest(self, offer: str, num_tokens: int) -> str:
        """The digest of the context and the first `num_tokens` tokens, for one offer's ticket."""
        if self.tokens is None and not self.context:
            return ""
        return next(self.prefixes(offer, [num_tokens]))

    def prefixes(self, offer: str, ends: Iterable[int]) -> Iterator[str]:
        """The digest for each number of tokens in `ends`, which must not decrease."""
        digest = hashlib.sha256(f"{offer}:{len(self.context)}:".encode() + self.context)
        if self.tokens is not None:
            digest.update(b":")
        tokens = memoryview(self.tokens or b"")
        start = 0
        for end in ends:
            digest.update(tokens[start:end])
            start = end
            yield digest.hexdigest()[:32]

    def matches(self, ticket: Ticket, *, must_know: bool = False) -> bool:
        """Whether the ticket is for this prompt.

        A reader that gave neither tokens nor context accepts any ticket, unless it `must_know`.
        """
        if not (self.given or must_know):
            return True
        return self.digest(ticket.offer, ticket.num_tokens) == ticket.digest


_MAX_VALUE = 200  # characters; a longer value travels as its start and a digest
_PART_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)


def parse_identity(given: object) -> dict[str, str]:
    """Check a caller's `identity=`, and shorten its values to fit a message."""
    if given is None:
        return {}
    most = limits.IDENTITY_PARTS
    if not (
        isinstance(given, Mapping)
        and len(given) < most  # the agent may add the weights' name
        and all(isinstance(each, str) for pair in given.items() for each in pair)
        and all(map(_PART_NAME.fullmatch, given))
    ):
        wanted = f"fewer than {most} texts, under names of letters, digits, '_', '.' and '-'"
        raise invalid("identity", given, f"a mapping of {wanted}")
    return {name: _short(value) for name, value in given.items()}


def _short(value: str) -> str:
    text = ascii(value)[1:-1]  # a path need not be valid Unicode
    if len(text) <= _MAX_VALUE:
        return text
    return f"{text[: _MAX_VALUE // 2]}... {hashlib.sha256(text.encode()).hexdigest()}"


def differing(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str | None:
    """The name of the first part that both have, and that is not the same."""
    for name, value in ours.items():
        if name in theirs and theirs[name] != value:
            return name
    return None


def for_ticket(identity: Mapping[str, str], offer: str) -> str:
    """An identity as a ticket carries it: with a digest in place of each value."""
    return ",".join([f"{name}:{digest}" for name, digest in _digests(identity, offer).items()])


def check_identity(ticket: Ticket, identity: Mapping[str, str]) -> None:
    """Refuse a ticket that has another value than `identity` for any part."""
    theirs = {}
    for part in ticket.identity.split(","):
        name, _, digest = part.partition(":")
        theirs[name] = digest
    if differs := differing(_digests(identity, ticket.offer), theirs):
        why = f"{differs!r} differs from {ticket.address}'s, and is '{identity[differs]}' here"
        raise TicketError(why, refusals.cause_of_part(differs))


def _digests(identity: Mapping[str, str], offer: str) -> dict[str, str]:
    return {
        name: hashlib.sha256(f"{offer}:{value}".encode()).hexdigest()[:12]
        for name, value in identity.items()
    }
