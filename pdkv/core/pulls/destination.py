"""The blocks that a pull writes to: the caller's own, or a pool's as they come free."""

from collections.abc import Awaitable, Callable
from typing import Any

from pdkv.cache.layout import ABSENT, Layout, Selection, Tables
from pdkv.cache.tables import shortage
from pdkv.core.attempts import Attempts
from pdkv.core.effects import FreeBlocks, TakeBlocks, Zero
from pdkv.core.kernel import Semaphore, Signal
from pdkv.core.pulls.order import Order, Progress
from pdkv.core.runtime import Runtime
from pdkv.plan.rows import blank_rows
from pdkv.settings.policy import EFFECTS, Action
from pdkv.status import OK, Outcome, Status

_POLL = 0.005
_ASK_AGAIN = 0.25  # seconds between calls of `reclaim`, which may free its blocks only later


# Gives why some blocks must not be written, or "". It gives up when the signal is set.
WhyNotWritable = Callable[[Tables, Signal[Any]], Awaitable[str]]


class Destination:
    """The pull loads the steps before `goal` into `tables`, which now have room up to `room`.

    With a pool there is one table, which grows as blocks are taken, and a step is a block. The
    skipped blocks are then the caller's own, so the table starts with padding in their place.
    """

    changed: Signal[None]  # with a pool: `room` or `goal` may have changed

    def __init__(
        self, runtime: Runtime, layout: Layout, order: Order, check: WhyNotWritable | None
    ) -> None:
        progress = order.progress
        self._runtime = runtime
        self._layout = layout
        self._pool = order.pool
        self._check = check
        self._cut_short: Outcome | None = None  # why `goal` was lowered
        self._taking: Signal[int] | None = None
        self.zeroing: list[Signal[bool]] = []  # each gives False if it may never end
        self.tables = order.tables
        self._blocks = order.tables[0]  # with a pool, the table that grows
        if order.pool is None:
            self._padding = 0
            self.goal = progress.steps.within(order.tables)
            self.room = self.goal
        else:
            self._blocks += [ABSENT] * progress.first
            self._padding = progress.first
            self.goal = min(progress.total, progress.first + order.pool.num_blocks)
            self.room = progress.first
            self.changed = Signal(runtime)

    def shorten(self, progress: Progress) -> None:
        """The pull is for fewer tokens than was thought. Nothing is written or taken yet."""
        if self._pool is None:
            self.goal = progress.steps.within(self.tables)
            self.room = self.goal
        else:
            self.goal = min(self.goal, progress.total)

    def kept(self, progress: Progress) -> Tables:
        """The blocks that hold loaded tokens."""
        return [table[self._padding : progress.kept(at)] for at, table in enumerate(self.tables)]

    def shortfall(self, progress: Progress) -> Outcome:
        """Why a pull that reached its goal has tokens left."""
        steps, causes = progress.steps, []
        for at, (group, table) in enumerate(zip(steps.groups, self.tables, strict=True)):
            name = f"into[{at}]" if len(self.tables) > 1 else "into"
            if self._pool is not None:
                table = [0] * (self.goal - self._padding)
            causes.append(
                shortage(name, group, table, steps.num_tokens, steps.block(at, steps.first))
            )
        return self._cut_short or Outcome(Status.SEQ_LEN_OVER_LIMIT, next(filter(None, causes), ""))

    async def fill(self, turns: Semaphore, attempts: Attempts, stopped: Signal[Any]) -> None:
        """Take blocks from the pool until there are enough, asking its owner to free some.

        Pulls take `turns` at a pool. Otherwise two could each hold half, and wait for the other's.
        """
        runtime = self._runtime
        if not await turns.take(stopped):
            return
        action = runtime.policy.action(Status.NO_FREE_BLOCK)
        ask_at: float | None = None  # when to ask the owner next; None before the first take
        while not stopped.done and (short := self.goal - len(self._blocks)) > 0:
            ask = action is Action.RECLAIM and ask_at is not None and runtime.now >= ask_at
            if ask:
                ask_at = runtime.now + _ASK_AGAIN
                # The owner's code may never return. This job takes no block, so we can leave it.
                asking = runtime.jobs.start(TakeBlocks(self._pool, short, reclaim=True))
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
                    self._cut_short = dry
                    self.goal = len(self._blocks)
            changed, self.changed = self.changed, Signal(runtime)
            changed.set(None)
            if ask_at is None or (ask and taken):
                ask_at = runtime.now
            elif taken < short:
                await runtime.wait(stopped, seconds=_POLL)
        turns.give()

    async def _take(self, count: int, stopped: Signal[Any]) -> int:
        """Take up to `count` blocks, and give by how many the pull is now less short."""
        job = TakeBlocks(self._pool, count, reclaim=False)
        taken = (await self._runtime.jobs.start(job)).value or []
        self._blocks += taken
        outcome = await self._until_writable(taken, stopped) if taken else OK
        if not outcome.ok:
            self._cut_short = outcome
            self.goal = self.room
            return count
        if not stopped.done:
            self.room = len(self._blocks)
        return len(taken)

    async def _until_writable(self, taken: list[int], stopped: Signal[Any]) -> Outcome:
        """The device may still have work queued on blocks that have just been freed."""
        if self._check and (mistake := await self._check([taken], stopped)):
            return Outcome(Status.PARAM_INVALID, f"the pool is wrong: {mistake}")
        for event in list(self._pool._last_freed.values()):
            outcome = await self._runtime.events.wait_for(event, stopped)
            if not outcome.ok:
                return outcome
        return OK

    def zero(self, rows: list[Selection]) -> None:
        """Start zeroing them. `clean_up` waits for the end."""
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
        if self._pool is not None and (spare := self._blocks[progress.confirmed :]):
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
