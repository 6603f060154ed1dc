"""A pull as plain values: its order, how far it has come, its time, and its result.

Nothing here waits or sends, so the arithmetic of a result can be checked by itself. transfer.py is
the sequence that changes these values.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pdkv.cache.layout import ABSENT, Group, Tables
from pdkv.core.attempts import Attempt, Attempts
from pdkv.core.kernel import Kernel
from pdkv.core.pulls.trace import PullTrace
from pdkv.core.runtime import Runtime
from pdkv.core.timeline import Timeline
from pdkv.errors import PullError
from pdkv.plan.steps import Steps
from pdkv.status import Outcome, Status
from pdkv.wire.messages import Reader
from pdkv.wire.refusals import EXPIRED, SPENT, subject
from pdkv.wire.ticket import PromptDigest, Ticket


class Progress(Struct, frozen=True, gc=False):
    """How far a pull has come, in steps (plan/steps.py): first <= confirmed <= touched <= total.

    The caller had the steps before `first`. Those before `confirmed` count. Those from there to
    `touched` may have been written, and do not count.
    """

    steps: Steps
    total: int
    first: int
    confirmed: int
    touched: int

    @classmethod
    def start(cls, groups: Sequence[Group], num_tokens: int, skip_tokens: int) -> "Progress":
        steps = Steps(groups, num_tokens, skip_tokens)
        return cls(steps, steps.total, steps.first, steps.first, steps.first)

    def touch(self, stop: int) -> "Progress":
        return replace(self, touched=stop) if stop > self.touched else self

    def confirm(self, stop: int) -> "Progress":
        touched = stop if stop > self.touched else self.touched
        return Progress(self.steps, self.total, self.first, stop, touched)

    def void(self) -> "Progress":
        """Nothing that was read counts."""
        return replace(self, confirmed=self.first)

    @property
    def complete(self) -> bool:
        return self.confirmed == self.total

    @property
    def skipped_tokens(self) -> int:
        return self.steps.loaded(self.first)

    @property
    def loaded_tokens(self) -> int:
        return self.steps.loaded(self.confirmed)

    @property
    def recompute(self) -> range:
        return range(self.loaded_tokens, self.steps.num_tokens)

    def kept(self, group: int) -> int:
        """The entries of the group's table that count."""
        return self.steps.kept(group, self.confirmed)

    def spoiled(self, group: int) -> range:
        """The entries that may have been written, and do not count."""
        return range(self.kept(group), self.steps.block(group, self.touched))


class Named(Struct, frozen=True):
    """What a reader that has no ticket knows of the offer that it wants."""

    name: str
    prompt: PromptDigest

    def describes(self, found: Ticket, num_tokens: int) -> bool:
        """Anyone may guess a name, so the reader must know the tokens that the offer is for."""
        return found.num_tokens == num_tokens and self.prompt.matches(found, must_know=True)


class Partial(Struct, frozen=True):
    """A reader's whole prompt, whose start it hopes to find in an offer."""

    prompt: PromptDigest
    skip_tokens: int

    @property
    def num_tokens(self) -> int:
        return len(self.prompt.tokens or ())

    def progress(self, groups: Sequence[Group], agreed: int) -> Progress:
        """The start of a pull of at most so many tokens. Those that the caller has still count."""
        had = Progress.start(groups, self.num_tokens, self.skip_tokens).skipped_tokens
        return Progress.start(groups, max(min(agreed, self.num_tokens), had), self.skip_tokens)


class Order(Struct):
    """A pull as the caller asked for it. With a `pool`, its one table grows as it takes blocks."""

    ticket: Ticket
    reader: Reader
    tables: Tables
    progress: Progress
    timeout: float
    patient: bool = False  # the timeout starts again while the desk says that more is to come
    priority: int = 0  # a lower one goes first in a link's queue
    nested: bool = False  # the caller gave a list of tables
    pool: Any = None
    after: object = None  # a device's event, before which nothing may be written
    identity: dict[str, str] = {}
    name: Named | None = None  # then `ticket` lacks all that only the desk knows
    partial: Partial | None = None  # then `progress` is for the most that can agree
    refusal: Outcome | None = None  # why it must not be tried at all
    cause: str = ""  # of `refusal`, if that is the ticket's fault
    mistake: str = ""  # the caller's own, which only the core could find
    trace: PullTrace | None = None

    def writes(self) -> Tables:
        """For each group, the blocks of this device that the pull may write to."""
        steps, writes = self.progress.steps, []
        for at, (group, table) in enumerate(zip(steps.groups, self.tables, strict=True)):
            blocks = table[steps.block(at, steps.first) : steps.block(at, steps.total)]
            if group.window:
                blocks = [block for block in blocks if block != ABSENT]
            writes.append(blocks if group.num_blocks else [])
        return writes

    def overwrites(self) -> Tables:
        """The same, with the blocks of every other group that is a view of the same memory."""
        groups = self.progress.steps.groups
        by_pool: dict[int, list[int]] = {}
        for group, blocks in zip(groups, self.writes(), strict=True):
            by_pool.setdefault(group.pool, []).extend(blocks)
        return [by_pool[group.pool] if group.num_blocks else [] for group in groups]

    def __str__(self) -> str:
        return subject(self.reader.name, self.ticket.offer)


class Deadline:
    """When a pull gives up.

    The time that the other side takes to compute is not held against a pull. So once the pull is
    known to wait for that, it gets a `limit`. Each sign of life then starts the timeout again,
    until `limit` seconds after the pull's start.
    """

    __slots__ = ("_kernel", "_started", "_timeout", "at", "limit")

    def __init__(self, kernel: Kernel, timeout: float) -> None:
        self.at = kernel.now + timeout
        self.limit = 0.0
        self._kernel = kernel
        self._started = kernel.now
        self._timeout = timeout

    @property
    def seconds(self) -> float:
        return round(self.at - self._started, 6)

    @property
    def left(self) -> float:
        return self.at - self._kernel.now

    def renew(self) -> None:
        if self.limit:
            renewed = min(self._kernel.now + self._timeout, self._started + self.limit)
            self.at = max(self.at, renewed)


_ALWAYS = dict.fromkeys(("queue", "link", "claim", "read", "confirm"), 0.0)


class Phases:
    """Where a pull's time goes. It is in one phase at a time, so the phases add up to the whole.

    A new phase needs its name in `PHASES` (wire/stats.py), or metrics count it as "other".
    """

    __slots__ = ("_kernel", "_seconds", "_since", "_timeline", "current")

    def __init__(self, kernel: Kernel, timeline: Timeline | None = None) -> None:
        self._kernel = kernel
        self._timeline = timeline
        self._since = kernel.now
        self._seconds = _ALWAYS.copy()
        self.current = "queue"

    def enter(self, name: str, since: float = math.inf) -> None:
        """From now on; or from `since`, if that is earlier."""
        now = self._kernel.now
        if since < now:
            now = since
        if now > self._since:
            seconds, current = self._seconds, self.current
            seconds[current] = seconds.get(current, 0.0) + now - self._since
            self._since = now
        self.current = name
        if self._timeline:
            self._timeline.enter(name, self._since)

    def switch(self, old: str, new: str) -> None:
        if self.current == old:
            self.enter(new)

    def on_first_read(self, dequeued: float, staging: float) -> None:
        """The pump says afterwards when a wave left the queue, and how long the rank then took."""
        if self.current == "queue":
            if staging:
                self.enter("stage", dequeued)
            self.enter("read", dequeued + staging)

    def end(self) -> dict[str, float]:
        self.enter(self.current)
        return self._seconds


@dataclass(frozen=True, slots=True)
class PullResult:
    """The first `loaded_tokens` tokens are confirmed and in `blocks`; `recompute` is the rest.

    `attempts` has every decision that a failure led to, so a clean pull has none. `nbytes` and
    `reads` count what crossed the link, whether or not it was kept. `phases` says what the
    `seconds` were spent on. `attachment` is the offer's, if the pull is `ok`. A failure is
    `mendable` if the prompt may be prefilled again, with a fair chance that the new ticket loads.
    A pull is `cancelled`, and has not failed, if its request was given up on either side.
    """

    status: Status
    message: str
    loaded_tokens: int
    recompute: range
    blocks: list[Any]
    attempts: tuple[Attempt, ...]
    nbytes: int
    reads: int
    seconds: float
    phases: Mapping[str, float] = field(default_factory=dict)
    attachment: bytes = b""
    mendable: bool = False
    cancelled: bool = False

    @property
    def ok(self) -> bool:
        return self.status is Status.SUCCESS

    def raise_for_status(self) -> None:
        if not self.ok:
            raise PullError(
                f"{self.status}: {self.message}; recompute tokens {self.recompute.start} to "
                f"{self.recompute.stop}",
                status=self.status,
            )


# A new ticket would fare no better after one of these. The first is a cancel.
_LASTING = (
    Status.REQUEST_ALREADY_COMPLETED,
    Status.PARAM_INVALID,
    Status.CACHE_INCOMPATIBLE,
    Status.SEQ_LEN_OVER_LIMIT,
    Status.BLOCKS_OUT_OF_MEMORY,
    Status.NO_FREE_BLOCK,
    Status.FEATURE_NOT_ENABLED,
)


def is_mendable(failure: Outcome, refusal: str) -> bool:
    """Whether the fault lay with this offer, its engine or the link, and so may pass.

    `refusal` is the cause for which the ticket was refused, if it was.
    """
    if refusal:
        return refusal in (EXPIRED, SPENT)
    return failure.status not in _LASTING


def conclude(
    runtime: Runtime,
    outcome: Outcome,
    progress: Progress,
    *,
    blocks: list[Any],
    attempts: Attempts,
    phases: Phases,
    nbytes: int = 0,
    reads: int = 0,
    attachment: bytes = b"",
    mendable: bool = False,
    partial: Partial | None = None,
    miss: str = "",
    cancelled: bool = False,
) -> PullResult:
    """Count a pull that has ended, and make its result.

    The tokens that only a partial pull's prompt has are to be computed, but are no loss to count.
    Nor are those of a request that was `cancelled`. A `miss` of a kept prefix is not counted as a
    pull at all.
    """
    seconds = runtime.now - attempts.started
    loaded = progress.loaded_tokens
    skipped = progress.skipped_tokens
    recompute = range(loaded, progress.steps.num_tokens)
    stats = runtime.stats
    stats.skipped_tokens += skipped
    stats.loaded_tokens += loaded - skipped
    stats.bytes += nbytes
    stats.reads += reads
    if miss:
        stats.prefix_matches[miss] += 1
    elif cancelled:
        stats.pulls[Status.REQUEST_ALREADY_COMPLETED.name] += 1
        stats.add_pull_seconds(seconds)
    else:
        stats.pulls[outcome.status.name] += 1
        stats.recomputed_tokens += len(recompute)
        stats.add_pull_seconds(seconds)
    return PullResult(
        status=outcome.status,
        message=outcome.message,
        loaded_tokens=loaded,
        recompute=range(loaded, partial.num_tokens) if partial else recompute,
        blocks=blocks,
        attempts=tuple(attempts.log),
        nbytes=nbytes,
        reads=reads,
        seconds=seconds,
        phases=phases.end(),
        attachment=attachment,
        mendable=mendable,
        cancelled=cancelled,
    )
