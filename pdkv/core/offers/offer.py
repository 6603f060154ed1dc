"""One offer, and who may read it."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

from msgspec import Struct

from pdkv.cache.layout import Tables
from pdkv.cache.tables import as_given
from pdkv.core.kernel import Signal, Timer
from pdkv.status import Status
from pdkv.wire.messages import Reader, Refusal, refuse
from pdkv.wire.ticket import Ticket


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
