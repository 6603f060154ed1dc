"""One offer, and who may read it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from pdkv.cache.layout import Group, Tables
from pdkv.cache.tables import as_given, check_written
from pdkv.core.kernel import Signal, Timer
from pdkv.core.runtime import Runtime
from pdkv.errors import AgentUnhealthyError, InvalidArgumentError
from pdkv.settings import limits
from pdkv.settings.policy import Action
from pdkv.status import Status
from pdkv.wire import refusals
from pdkv.wire.messages import Claim, Claimed, Reader, Refusal, refuse
from pdkv.wire.ticket import TICKET_VERSION, PromptDigest, Ticket, for_ticket


@dataclass(frozen=True, slots=True)
class Released:
    """An offer has ended, and `blocks` are the caller's again.

    `reason` is "pulled", "discarded", "revoked" or "expired".
    """

    request_id: str
    blocks: list[Any]
    reason: str


class _Seat(Struct):
    """One reader: an engine, each of whose ranks must report."""

    world_size: int
    attempts: dict[int, str] = {}
    reported: set[int] = set()


class Readers(Struct):
    """Who has come for an offer. A pure value. `limit` is None for a shared prefix."""

    limit: int | None
    seats: dict[str, _Seat] = {}
    claims: dict[str, float] = {}  # attempts reading now, and until when
    confirmed: list[str] = []  # attempts that released it while it was held
    ever_claimed: bool = False
    holders: dict[str, float] = {}  # those who will come for an offer that lingers, and until when

    def admit(self, reader: Reader) -> Refusal | None:
        """Seat the reader, unless that would harm those who came first."""
        if self.limit is None:
            return None
        seat = self.seats.get(reader.name)
        if seat is None:
            if len(self.seats) >= self.limit:
                return refuse(Status.REPEAT_REQUEST, f"the offer has its {self.limit} reader(s)")
            seat = self.seats[reader.name] = _Seat(reader.world_size)
        if reader.rank in seat.reported:
            return refuse(Status.REQUEST_ALREADY_COMPLETED, "this reader has spent the ticket")
        if (
            reader.world_size != seat.world_size
            or reader.rank >= seat.world_size
            or seat.attempts.setdefault(reader.rank, reader.attempt) != reader.attempt
        ):
            return refuse(Status.REPEAT_REQUEST, "another pull has this request id and rank")
        return None

    def report(self, reader: Reader) -> bool:
        """The reader will read no more. False if that is no news."""
        self.claims.pop(reader.attempt, None)
        self.holders.pop(reader.attempt.partition("-")[0], None)
        if self.admit(reader):
            return False
        if self.limit is not None:
            self.seats[reader.name].reported.add(reader.rank)
        return True

    def give_up_seat(self, holder: str) -> bool:
        """Take one unclaimed seat out of use, unless this holder has had one."""
        self.holders.pop(holder, None)
        pulled = any(
            attempt.startswith(holder)
            for seat in self.seats.values()
            for attempt in seat.attempts.values()
        )
        return not pulled and self.report(Reader(holder, 0, 1, holder))

    @property
    def all_left(self) -> bool:
        """Whether all who have come so far have finished."""
        return all(len(seat.reported) == seat.world_size for seat in self.seats.values())

    @property
    def all_done(self) -> bool:
        return len(self.seats) == self.limit and self.all_left


class OfferState(Enum):
    OPEN = "it may be claimed, and read up to its frontier"
    REVOKED = "only those who have claimed it may still read"
    VACANT = "its blocks were taken back, and its readers wait for a new offer of its name"


class Terms(Struct):
    """An offer as the caller has made it. `extend` changes the tables and what is written."""

    request_id: str
    tables: Tables
    num_tokens: int
    written: int
    grows: bool = False
    nested: bool = False  # the caller gave a list of tables
    readers: int | None = 1
    ready: object = None
    identity: dict[str, str] = {}
    linger: float = 0.0
    name: str = ""
    invitation: tuple[str, str] | None = None  # an address and an id
    attachment: bytes = b""


class Offer(Struct):
    """A new offer of the same KV under the same name keeps the ticket, in the next `epoch`."""

    terms: Terms
    ticket: Ticket
    readers: Readers
    ended: Signal[None]  # its blocks are the caller's again
    epoch: int
    state: OfferState = OfferState.OPEN
    frontier: int = 0  # it follows `terms.written`, as the caller's events pass
    made: float = 0.0
    expiry: float = 0.0
    timer: Timer | None = None
    changed: Signal[None] | None = None  # what claims wait for, while any does
    writing: Signal[None] | None = None  # the wait for the caller's latest event
    read_since: float | None = None  # when a reader first could read all of it
    withdrawn: bool = False  # the caller never got its ticket

    @property
    def whole(self) -> bool:
        return self.frontier == self.terms.num_tokens

    def announce(self) -> None:
        if changed := self.changed:
            self.changed = None
            changed.set(None)

    def released(self, reason: str) -> Released:
        terms = self.terms
        return Released(terms.request_id, as_given(terms.tables, terms.nested), reason)

    @property
    def ending(self) -> str | None:
        """The reason to release it now, if there is one."""
        if self.state is OfferState.REVOKED:
            return None if self.readers.claims else "revoked"
        return self._result if self.readers.all_done else None

    @property
    def lingering(self) -> bool:
        return bool(self.ticket.linger and self.readers.seats) and self.readers.all_left

    @property
    def lapse(self) -> str:
        """The reason to release it once its time is up."""
        if self.state is not OfferState.OPEN:
            return "revoked"
        return self._result if self.ticket.linger and self.readers.all_left else "expired"

    @property
    def _result(self) -> str:
        left_early = self.terms.grows and not self.whole
        return "pulled" if self.readers.ever_claimed and not left_early else "discarded"


def check_extension(offer: Offer, groups: Sequence[Group], tables: Tables, written: int) -> None:
    terms = offer.terms
    if not terms.written <= written <= terms.num_tokens:
        raise InvalidArgumentError(
            f"written is {written}, but request {terms.request_id!r} has {terms.written} of its "
            f"{terms.num_tokens} tokens written; to start again, revoke it with now=True"
        )
    check_written(tables, groups, written, written == terms.num_tokens)
    for group, old, new in zip(groups, terms.tables, tables, strict=True):
        held = group.blocks_for(terms.written)
        held = range(held.start, min(held.stop, len(old)))
        fixed = group.num_blocks and (group.prefix or terms.written == terms.num_tokens)
        if fixed and old[held.start : held.stop] != new[held.start : held.stop]:
            at = next(at for at in held if old[at : at + 1] != new[at : at + 1])
            now = f"block {new[at]}" if at < len(new) else "no block"
            raise InvalidArgumentError(
                f"blocks= has {now} at entry {at}, but readers were given {old[at]}; "
                "to move what is written, revoke it with now=True and offer it again"
            )


def claimed(offer: Offer, groups: Sequence[Group]) -> Claimed:
    """What a reader may know of it now."""
    terms, written, whole = offer.terms, offer.frontier, offer.whole
    tables = [
        table[: group.blocks_for(written).stop] if whole or group.prefix else []
        for group, table in zip(groups, terms.tables, strict=True)
    ]
    attachment = terms.attachment if whole else b""
    return Claimed(tables, written, offer.epoch, terms.grows, attachment)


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
            identity=for_ticket(terms.identity, name),
            linger=terms.linger,
        )
    return Offer(terms, ticket, Readers(readers), Signal(runtime), epoch)


def _same_kv(offer: Offer, terms: Terms, prompt: PromptDigest) -> bool:
    ticket = offer.ticket
    new = terms.num_tokens, prompt.digest(ticket.offer, terms.num_tokens), terms.identity
    return new == (ticket.num_tokens, ticket.digest, offer.terms.identity)
