"""How a pull ended."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pdkv.core.attempts import Attempt, Attempts
from pdkv.core.pulls.phases import Phases
from pdkv.core.pulls.progress import Progress
from pdkv.core.runtime import Runtime
from pdkv.core.stats import LATENCY_BOUNDS
from pdkv.errors import PullError
from pdkv.status import Outcome, Status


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
    counters, seconds = runtime.counters, runtime.now - attempts.started
    loaded, skipped = progress.loaded_tokens, progress.skipped_tokens
    rest = range(loaded, progress.steps.num_tokens)
    counters.pulls[outcome.status] += 1
    counters.skipped_tokens += skipped
    counters.loaded_tokens += loaded - skipped
    counters.recomputed_tokens += len(rest)
    counters.pull_seconds += seconds
    counters.pull_latency[bisect.bisect_left(LATENCY_BOUNDS, seconds)] += 1
    counters.bytes += nbytes
    counters.reads += reads
    log, spent = tuple(attempts.log), (phases or Phases(runtime)).end()
    return PullResult(
        *outcome, loaded, rest, blocks, log, nbytes, reads, seconds, spent, attachment
    )
