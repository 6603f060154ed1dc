"""One offer, and who may read it."""

from dataclasses import dataclass
from enum import Enum

from msgspec import Struct

from pdkv.control.messages import Reader, Refusal, refuse
from pdkv.core.runtime.kernel import Signal, Timer
from pdkv.status import Status
from pdkv.ticket import Ticket


@dataclass(frozen=True, slots=True)
class Released:
    """An offer has ended, and `blocks` are the caller's again.

    `reason` is "pulled", "discarded", "revoked" or "expired".
    """

    request_id: str
    blocks: list[int]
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

    @property
    def result(self) -> str:
        return "pulled" if self.ever_claimed else "discarded"


class OfferState(Enum):
    WRITING = "its `ready` event has not passed, so claims wait"
    OPEN = "it may be claimed and read"
    REVOKED = "only those who have claimed it may still read"


class Offer(Struct):
    request_id: str
    blocks: list[int]
    ticket: Ticket
    needs: tuple[str, ...]  # features without which a reader would misread it
    readers: Readers
    made: float
    expiry: float
    written: Signal[None]  # set when it is no longer WRITING, or has ended
    state: OfferState
    identity: dict[str, str]
    timer: Timer | None = None
    ready: object = None  # the event that it is WRITING until
    read_since: float | None = None  # when a reader first could read all of it

    @property
    def ending(self) -> str | None:
        """The reason to release it now, if there is one."""
        if self.state is OfferState.REVOKED:
            return None if self.readers.claims else "revoked"
        return self.readers.result if self.readers.all_done else None

    @property
    def lapse(self) -> str:
        """The reason to release it once its time is up."""
        if self.state is OfferState.REVOKED:
            return "revoked"
        return self.readers.result if self.ticket.linger and self.readers.all_left else "expired"
