"""The blocks that a pull writes to: the caller's own, or a pool's as they come free."""

from typing import Any

from pdkv.core.decode.progress import Progress
from pdkv.core.policy import EFFECTS, Action
from pdkv.core.runtime.attempts import Attempts
from pdkv.core.runtime.effects import FreeBlocks, TakeBlocks, Zero
from pdkv.core.runtime.kernel import Semaphore, Signal
from pdkv.core.runtime.runtime import Runtime
from pdkv.status import Outcome, Status

_POLL = 0.005
_ASK_AGAIN = 0.25  # an owner that frees blocks later must not be made to free them twice over


class Destination:
    """`blocks[i]` receives the i-th block, for i from `first` to `goal`.

    With a pool, the skipped blocks are the caller's business, and the list starts with padding.
    """

    def __init__(self, runtime: Runtime, blocks: list[int], pool: Any, progress: Progress) -> None:
        first, total = progress.first, progress.total
        self._runtime = runtime
        self._pool = pool
        self._dry: Outcome | None = None
        self._taking: Signal[int] | None = None
        self.changed: Signal[None] = Signal(runtime)
        if pool is None:
            self.blocks, self.own, self.goal = blocks, 0, min(total, len(blocks))
        else:
            self.blocks, self.own = [-1] * first, first
            self.goal = min(total, first + pool.num_blocks)

    def shortfall(self, progress: Progress) -> Outcome:
        """Why a pull that reached its goal has tokens left."""
        return self._dry or Outcome(
            Status.SEQ_LEN_OVER_LIMIT,
            f"{progress.num_tokens} tokens need {progress.total} blocks of {progress.block_size}, "
            f"but into= has {self.goal - self.own}",
        )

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
            self._taking = runtime.spawn(self._take(short))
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

    async def _take(self, count: int) -> int:
        taken = (await self._runtime.jobs.start(TakeBlocks(self._pool, count, False))).value or []
        self.blocks += taken
        return len(taken)

    async def clean_up(self, progress: Progress) -> bool:
        """Zero what was written but does not count, since a stray NaN survives a recompute.

        Then free the blocks that are not needed. False if the blocks are lost.
        """
        runtime = self._runtime
        if self._taking:
            await runtime.finishes(self._taking, "taking blocks")
        if written := self.blocks[progress.verified : progress.touched]:
            zero = runtime.jobs.start(Zero(written))
            if not await runtime.finishes(zero, "zeroing blocks") or not zero.value.outcome.ok:
                runtime.die(zero.value.outcome if zero.done else runtime.dead.value)
                return False
        if self._pool is not None and (spare := self.blocks[progress.verified :]):
            await runtime.finishes(
                runtime.jobs.start(FreeBlocks(self._pool, spare)), "freeing blocks"
            )
        return True
