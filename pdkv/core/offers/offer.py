"""One offer: the caller's terms, who has come to read it, and how much of it may be read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from msgspec import Struct

from pdkv.cache.layout import Group, Tables
from pdkv.cache.tables import as_given, check_written
from pdkv.core.kernel import Signal, Timer
from pdkv.core.offers.trace import OfferTrace
from pdkv.errors import InvalidArgumentError
from pdkv.status import Status
from pdkv.wire import refusals
from pdkv.wire.messages import Claim, Claimed, Reader, Refusal, refuse
from pdkv.wire.ticket import PromptDigest, Ticket


@dataclass(frozen=True, slots=True)
class Released:
    """An offer has ended, and `blocks` are the caller's again.

    `reason` is "pulled", "discarded", "revoked" or "expired".
    """

    request_id: str
    blocks: list[Any]
    reason: str


class _Seat(Struct):
    """One reader of an offer. That is a whole engine, which has left once each rank has."""

    world_size: int
    attempts: dict[int, str] = {}  # by rank
    finished: set[int] = set()


class Readers(Struct):
    """Who has come for an offer. It has `limit` seats; a shared prefix has no limit, and no seats.

    An attempt's name is that of its agent's holds, a dash and a number. So a pull can be matched
    with the holds and discards of the same agent.
    """

    limit: int | None
    seats: dict[str, _Seat] = {}
    claims: dict[str, float] = {}  # attempts reading now, and until when
    confirmed: list[str] = []  # attempts whose last Confirm was granted, in case it repeats
    ever_claimed: bool = False
    holders: dict[str, float] = {}  # the agents that say they will come, and until when
    excused: set[str] = set()  # those that have said that one reader will not
    seated_schedulers: set[str] = set()  # those whose ranks we take to have a seat

    def admit(self, reader: Reader) -> Refusal | None:
        """Seat the reader, unless that would harm those who came first."""
        if self.limit is None:
            return None
        seat = self.seats.get(reader.name)
        if seat is None:
            if len(self.seats) >= self.limit:
                return refuse(Status.REPEAT_REQUEST, f"the offer has its {self.limit} reader(s)")
            seat = self.seats[reader.name] = _Seat(reader.world_size)
        if reader.rank in seat.finished:
            return refuse(Status.REQUEST_ALREADY_COMPLETED, "this reader has spent the ticket")
        if (
            reader.world_size != seat.world_size
            or reader.rank >= seat.world_size
            or seat.attempts.setdefault(reader.rank, reader.attempt) != reader.attempt
        ):
            return refuse(Status.REPEAT_REQUEST, "another pull has this request id and rank")
        return None

    def finish(self, reader: Reader) -> bool:
        """The reader will read no more. False if that is no news."""
        self.claims.pop(reader.attempt, None)
        self.holders.pop(reader.attempt.partition("-")[0], None)
        if self.admit(reader):
            return False
        if self.limit is not None:
            self.seats[reader.name].finished.add(reader.rank)
        return True

    def give_up_seat(self, holder: str, *, scheduler: bool) -> bool:
        """For a Discard: one reader fewer is expected. False if that is no news.

        A scheduler discards even after its ranks have pulled, and we cannot tell whose those are.
        So while any seat has no scheduler yet, we take it for this one's. If that is wrong, the
        offer only waits for its lease.
        """
        self.holders.pop(holder, None)
        pulled = any(
            attempt.startswith(holder)
            for seat in self.seats.values()
            for attempt in seat.attempts.values()
        )
        repeated = holder in self.excused or holder in self.seated_schedulers
        if pulled or repeated or self.limit in (None, len(self.seats)):
            return False
        if scheduler and len(self.seated_schedulers) < len(self.seats):
            self.seated_schedulers.add(holder)
        else:
            self.excused.add(holder)
        return True

    @property
    def all_left(self) -> bool:
        """Whether all who have come so far have finished."""
        return all(len(seat.finished) == seat.world_size for seat in self.seats.values())

    @property
    def none_expected(self) -> bool:
        """Whether each of its readers has come and left, or has been excused."""
        expected = self.limit is None or len(self.seats) + len(self.excused) < self.limit
        return not expected and self.all_left

    @property
    def all_done(self) -> bool:
        """Whether none is expected, and nobody who could still get a seat holds the offer."""
        return self.none_expected and (len(self.seats) == self.limit or not self.holders)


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
    lifetime: float = 0.0  # of a shared prefix that has one, which is then a kept prefix
    trace: OfferTrace | None = None

    @property
    def first_phase(self) -> str:
        if self.grows:
            return "prefill"
        return "wait" if self.ready is None else "device"


class Offer(Struct):
    """Its first `frontier` tokens may be read.

    If its blocks are taken back, a new offer of the same KV under the same name keeps the ticket,
    in the next `epoch`. A read counts only in the epoch in which it was claimed.
    """

    terms: Terms
    ticket: Ticket
    readers: Readers
    ended: Signal[None]  # its blocks are the caller's again
    epoch: int
    prompt: PromptDigest
    state: OfferState = OfferState.OPEN
    frontier: int = 0  # it follows `terms.written`, as the device's events pass
    made: float = 0.0
    expiry: float = 0.0
    end_of_life: float = math.inf  # of a kept prefix
    timer: Timer | None = None
    changed: Signal[None] | None = None  # what claims wait for, while any does
    writing: Signal[None] | None = None  # the wait for the caller's latest event
    read_since: float | None = None  # when a reader first could read all of it
    reprieved: bool = False  # a pause of the process has put off its expiry since its last renewal
    withdrawn: bool = False  # the caller never got its ticket

    @property
    def whole(self) -> bool:
        return self.frontier == self.terms.num_tokens

    @property
    def growing(self) -> bool:
        """Whether more of it may take long to come, and not just wait for a device's event."""
        return self.terms.grows or self.state is OfferState.VACANT

    @property
    def phase(self) -> str:
        """What it waits for, in its trace."""
        if not self.whole:
            return self.terms.first_phase
        if self.readers.claims:
            return "read"
        return "linger" if self.lingering else "wait"

    def announce(self) -> None:
        """Wake the claims that wait for its frontier."""
        if changed := self.changed:
            self.changed = None
            changed.set(None)

    def count_agreeing(self, ends: Sequence[int], digests: Sequence[str]) -> int:
        """How many of the digests, from the first on, are those of its first `ends[i]` tokens."""
        if self.prompt.tokens is None:
            return 0
        ours = self.prompt.prefixes(self.ticket.offer, ends)
        count, before = 0, -1
        for end, theirs, digest in zip(ends, digests, ours, strict=False):
            if not (before < end <= self.terms.num_tokens and theirs == digest):
                break
            count += 1
            before = end
        return count

    def claimed(self, claim: Claim, groups: Sequence[Group], now: float) -> Claimed:
        """What a reader may know of it now, which is nothing after the tokens that it claims.

        Windows and state are right only once it is whole.
        """
        terms = self.terms
        written = min(self.frontier, claim.num_tokens)
        whole = written == terms.num_tokens
        if whole and self.read_since is None:
            self.read_since = now
        if terms.trace:
            terms.trace.on_claimed(claim.reader, now)
        known = claim.known
        if claim.epoch != self.epoch or len(known) != len(groups):
            known = [0] * len(groups)
        tables = [
            table[start : group.blocks_for(written).stop] if whole or group.prefix else []
            for group, table, start in zip(groups, terms.tables, known, strict=True)
        ]
        attachment = terms.attachment if whole else b""
        return Claimed(tables, written, self.epoch, terms.grows, attachment)

    def is_repeated_by(self, terms: Terms, prompt: PromptDigest) -> bool:
        """Whether its ticket would be right for an offer on these terms too."""
        return (
            terms.num_tokens == self.ticket.num_tokens
            and terms.lifetime == self.ticket.lifetime
            and terms.identity == self.terms.identity
            and prompt.digest(self.ticket.offer, terms.num_tokens) == self.ticket.digest
        )

    def released(self, reason: str) -> Released:
        terms = self.terms
        return Released(terms.request_id, as_given(terms.tables, terms.nested), reason)

    @property
    def lingering(self) -> bool:
        """Whether its readers so far have left, and it is only waiting in case another comes."""
        readers = self.readers
        return bool(self.ticket.linger and (readers.seats or readers.excused)) and readers.all_left

    @property
    def reason_to_end_now(self) -> str | None:
        if self.state is OfferState.REVOKED:
            return None if self.readers.claims else "revoked"
        return self._how_readers_left if self.readers.all_done else None

    @property
    def reason_at_expiry(self) -> str:
        if self.state is not OfferState.OPEN:
            return "revoked"
        if self.readers.none_expected or (self.ticket.linger and self.readers.all_left):
            return self._how_readers_left
        return "expired"

    @property
    def _how_readers_left(self) -> str:
        left_early = self.terms.grows and not self.whole
        return "pulled" if self.readers.ever_claimed and not left_early else "discarded"

    def __str__(self) -> str:
        return refusals.subject(self.terms.request_id, self.ticket.offer)


def check_extension(offer: Offer, groups: Sequence[Group], tables: Tables, written: int) -> None:
    """Raise unless `extend` goes forward, and leaves what is written in the same blocks."""
    terms = offer.terms
    if not terms.written <= written <= terms.num_tokens:
        raise InvalidArgumentError(
            f"written is {written}, but request {terms.request_id!r} has {terms.written} of its "
            f"{terms.num_tokens} tokens written; to start again, revoke it with now=True"
        )
    check_written(tables, groups, written, written == terms.num_tokens)
    for group, old, new in zip(groups, terms.tables, tables, strict=True):
        needed = group.blocks_for(terms.written)
        held = range(needed.start, min(needed.stop, len(old)))
        fixed = group.num_blocks and (group.prefix or terms.written == terms.num_tokens)
        if fixed and old[held.start : held.stop] != new[held.start : held.stop]:
            at = next(at for at in held if old[at : at + 1] != new[at : at + 1])
            now = f"block {new[at]}" if at < len(new) else "no block"
            raise InvalidArgumentError(
                f"blocks= has {now} at entry {at}, but readers were given {old[at]}; "
                "to move what is written, revoke it with now=True and offer it again"
            )


def changes(old: Tables, new: Tables) -> tuple[Tables, Tables]:
    """The blocks that leave an offer, and those that join it. A table that has grown loses none."""
    removed, added = [], []
    for before, after in zip(old, new, strict=True):
        kept = len(before) if after[: len(before)] == before else 0
        removed.append(before[kept:])
        added.append(after[kept:])
    return removed, added
