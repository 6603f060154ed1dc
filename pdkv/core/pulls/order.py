"""A pull as the caller asked for it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pdkv.cache.layout import Group, Tables
from pdkv.core.attempts import Attempt, Attempts
from pdkv.core.kernel import Kernel
from pdkv.core.runtime import Runtime
from pdkv.errors import PullError
from pdkv.plan.steps import Steps
from pdkv.status import Outcome, Status
from pdkv.wire.messages import Reader
from pdkv.wire.refusals import subject
from pdkv.wire.ticket import PromptDigest, Ticket


class Progress(Struct, frozen=True, gc=False):
    """Positions are in steps, and first <= confirmed <= touched <= total.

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


class Order(Struct):
    """It goes into `tables`, or into blocks from `pool`."""

    ticket: Ticket
    reader: Reader
    tables: Tables
    progress: Progress
    timeout: float
    patient: bool = False  # the timeout starts again while the desk says that more is to come
    nested: bool = False  # the caller gave a list of tables
    pool: Any = None
    after: object = None
    identity: dict[str, str] = {}
    name: tuple[str, PromptDigest] | None = None  # by which to find the rest of the ticket
    refusal: Outcome | None = None  # why it must not be tried at all
    cause: str = ""  # of `refusal`, if that is the ticket's fault

    def __str__(self) -> str:
        return subject(self.reader.name, self.ticket.offer)


class Deadline:
    """Once it has a `limit`, each `renew` starts the timeout again, up to that many seconds."""

    __slots__ = ("_kernel", "_started", "_timeout", "at", "limit")

    def __init__(self, kernel: Kernel, timeout: float) -> None:
        self._kernel, self._started, self._timeout = kernel, kernel.now, timeout
        self.at, self.limit = kernel.now + timeout, 0.0

    @property
    def seconds(self) -> float:
        return round(self.at - self._started, 6)

    @property
    def left(self) -> float:
        return self.at - self._kernel.now

    def renew(self) -> None:
        if self.limit:
            self.at = max(
                self.at, min(self._kernel.now + self._timeout, self._started + self.limit)
            )


_ALWAYS = dict.fromkeys(("queue", "link", "claim", "read", "confirm"), 0.0)


class Phases:
    """A new phase needs its name in `stats.PHASES`, or metrics count it as "other"."""

    __slots__ = ("_kernel", "_seconds", "_since", "current")

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._since = kernel, kernel.now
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

    def switch(self, old: str, new: str) -> None:
        if self.current == old:
            self.enter(new)

    def on_first_read(self, dequeued: float, staging: float) -> None:
        """The pump tells afterwards when a wave had its turn, and how long the rank then took."""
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
    `seconds` were spent on. `attachment` is the offer's, if the pull is `ok`.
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


def conclude(
    runtime: Runtime,
    outcome: Outcome,
    progress: Progress,
    blocks: list[Any],
    attempts: Attempts,
    nbytes: int = 0,
    reads: int = 0,
    phases: Phases | None = None,
    attachment: bytes = b"",
) -> PullResult:
    """Count a pull that has ended, and make its result."""
    counters, seconds = runtime.stats, runtime.now - attempts.started
    loaded, skipped = progress.loaded_tokens, progress.skipped_tokens
    rest = range(loaded, progress.steps.num_tokens)
    counters.pulls[outcome.status.name] += 1
    counters.skipped_tokens += skipped
    counters.loaded_tokens += loaded - skipped
    counters.recomputed_tokens += len(rest)
    counters.add_pull_seconds(seconds)
    counters.bytes += nbytes
    counters.reads += reads
    log, spent = tuple(attempts.log), (phases or Phases(runtime)).end()
    return PullResult(
        *outcome, loaded, rest, blocks, log, nbytes, reads, seconds, spent, attachment
    )
