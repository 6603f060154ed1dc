"""The blocks that a pull writes to: the caller's own, or a pool's as they come free."""

from typing import Any

from pdkv.cache.layout import ABSENT, Layout, Selection, Tables
from pdkv.cache.tables import shortage
from pdkv.core.attempts import Attempts
from pdkv.core.effects import FreeBlocks, TakeBlocks, Zero
from pdkv.core.kernel import Semaphore, Signal
from pdkv.core.pulls.order import Progress
from pdkv.core.runtime import Runtime
from pdkv.plan.rows import blank_rows
from pdkv.settings.policy import EFFECTS, Action
from pdkv.status import Outcome, Status

_POLL = 0.005
_ASK_AGAIN = 0.25  # an owner that frees blocks later must not be made to free them twice over


class Destination:
    """`tables` receive the steps from `first` to `goal`.

    With a pool there is one table, `blocks`, and a step is a block. The skipped ones are then the
    caller's business, and the table starts with padding.
    """

    _dry: Outcome | None = None
    _taking: Signal[int] | None = None
    changed: Signal[None]  # only with a pool

    def __init__(
        self, runtime: Runtime, layout: Layout, tables: Tables, pool: Any, progress: Progress
    ) -> None:
        self._runtime, self._layout = runtime, layout
        self._pool = pool
        self.zeroing: list[Signal[bool]] = []  # each says whether it has ended in safety
        if pool is None:
            self.tables, self._own, self.goal = tables, 0, progress.steps.within(tables)
        else:
            self.tables, self._own = [[ABSENT] * progress.first], progress.first
            self.goal = min(progress.total, progress.first + pool.num_blocks)
            self.changed = Signal(runtime)
        self.blocks = self.tables[0]
        # The steps that there are blocks for now.
        self.room = self.goal if pool is None else len(self.blocks)

    def kept(self, progress: Progress) -> Tables:
        return [table[self._own : progress.kept(at)] for at, table in enumerate(self.tables)]

    def shortfall(self, progress: Progress) -> Outcome:
        """Why a pull that reached its goal has tokens left."""
        steps, causes = progress.steps, []
        for at, (group, table) in enumerate(zip(steps.groups, self.tables, strict=True)):
            name = f"into[{at}]" if len(self.tables) > 1 else "into"
            table = table if self._pool is None else [0] * (self.goal - self._own)
            causes.append(
                shortage(name, group, table, steps.num_tokens, steps.block(at, steps.first))
            )
        return self._dry or Outcome(Status.SEQ_LEN_OVER_LIMIT, next(filter(None, causes), ""))

    async def fill(self, turns: Semaphore, attempts: Attempts, stopped: Signal[Any]) -> None:
        """Pulls take from a pool one at a time, so that no two wait for each other's part."""
        runtime = self._runtime
        if not await turns.take(stopped):
            return
        action = runtime.policy.action(Status.NO_FREE_BLOCK)
        ask_at: float | None = None  # None until the shortage has been recorded
        while not stopped.done and (short := self.goal - len(self.blocks)) > 0:
            ask = action is Action.RECLAIM and ask_at is not None and runtime.now >= ask_at
            if ask:
                ask_at = runtime.now + _ASK_AGAIN
                # It takes nothing, so a pull may end without it: the owner's code may never return.
                asking = runtime.jobs.start(TakeBlocks(self._pool, short, True))
                await runtime.wait(asking, stopped)
                if stopped.done:
                    break
                if not asking.value.outcome.ok:
                    runtime.note("error", f"reclaim failed: {asking.value.outcome.message}")
            self._taking = runtime.spawn(self._take(short, stopped))
            taken = await self._taking
            if stopped.done:
                break
            if taken < short and (taken or ask_at is None):
                dry = Outcome(Status.NO_FREE_BLOCK, f"the pool is {short - taken} blocks short")
                if EFFECTS[action].again:
                    attempts.record(dry, action)
                else:
                    self._dry, self.goal = dry, len(self.blocks)
            changed, self.changed = self.changed, Signal(runtime)
            changed.set(None)
            if ask_at is None or (ask and taken):
                ask_at = runtime.now
            elif taken < short:
                await runtime.wait(stopped, seconds=_POLL)
        turns.give()

    async def _take(self, count: int, stopped: Signal[Any]) -> int:
        runtime = self._runtime
        taken = (await runtime.jobs.start(TakeBlocks(self._pool, count, False))).value or []
        self.blocks += taken
        for event in list(self._pool._last_freed.values()) if taken else ():
            if not (outcome := await runtime.events.wait_for(event, stopped)).ok:
                self._dry, self.goal = outcome, self.room
                return count
        if not stopped.done:
            self.room = len(self.blocks)
        return len(taken)

    def zero(self, rows: list[Selection]) -> None:
        """Start on it. `clean_up` waits for its end."""
        self.zeroing.append(self._runtime.spawn(self._zero_or_die(rows)))

    async def clean_up(self, progress: Progress) -> bool:
        """Zero what was written but does not count, since a NaN survives a recompute.

        Then free the blocks that are not needed. False if the blocks are lost.
        """
        runtime, groups = self._runtime, self._layout.cache_groups
        if self._taking:
            await runtime.finishes(self._taking, "taking blocks")
        blanks = []
        for tiling, cuts in self._layout.whole_tensors.items():
            if spoiled := progress.spoiled(tiling.group):
                size = groups[tiling.group].block_size
                tokens = range(spoiled.start * size, spoiled.stop * size)
                blanks += blank_rows(tiling, cuts, self.tables[tiling.group], tokens)
        if blanks:
            self.zero(blanks)
        safe = True
        for zeroing in self.zeroing:
            safe &= await zeroing
        if not safe:
            return False
        if self._pool is not None and (spare := self.blocks[progress.confirmed :]):
            await runtime.finishes(
                runtime.jobs.start(FreeBlocks(self._pool, spare)), "freeing blocks"
            )
        return True

    async def _zero_or_die(self, blanks: list[Selection]) -> bool:
        outcome = await self._zero(blanks)
        if not outcome.ok:
            self._runtime.die(outcome)
        return outcome.ok

    async def _zero(self, blanks: list[Selection]) -> Outcome:
        """Only a lack of memory leaves the copier fit for another try."""
        runtime, policy = self._runtime, self._runtime.policy
        for attempt in range(policy.max_attempts):
            if attempt:
                await runtime.wait(seconds=min(policy.backoff * attempt, policy.max_backoff))
            job = runtime.jobs.start(Zero(blanks))
            if not await runtime.finishes(job, "zeroing blocks"):
                return runtime.dead.value
            if job.value.outcome.status is not Status.DEVICE_OUT_OF_MEMORY:
                break
        return job.value.outcome
