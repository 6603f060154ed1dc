"""The blocks that a pull writes to: the caller's own, or a pool's as they come free."""

from typing import Any

from pdkv.core.policy import EFFECTS, Action
from pdkv.core.runtime.attempts import Attempts
from pdkv.core.runtime.effects import FreeBlocks, JobResult, TakeBlocks
from pdkv.core.runtime.kernel import Signal, Tokens
from pdkv.core.runtime.runtime import Context
from pdkv.status import Outcome, Status

_POLL = 0.005
_ASK_AGAIN = 0.25  # an owner that frees blocks later must not be made to free them twice over


class Destination:
    """`blocks[i]` receives the i-th block, for i from `first` to `goal`.

    With a pool, the skipped blocks are the caller's business, and the list starts with padding.
    """

    def __init__(
        self, context: Context, blocks: list[int], pool: Any, first: int, total: int
    ) -> None:
        self._context = context
        self._pool = pool
        self._dry: Outcome | None = None
        self.changed: Signal[None] = Signal(context)
        if pool is None:
            self.blocks, self.own, self.goal = blocks, 0, min(total, len(blocks))
        else:
            self.blocks, self.own = [-1] * first, first
            self.goal = min(total, first + pool.num_blocks)

    def shortfall(self, block_size: int, num_tokens: int) -> Outcome:
        """Why a pull that reached its goal has tokens left."""
        return self._dry or Outcome(
            Status.SEQ_LEN_OVER_LIMIT,
            f"{num_tokens} tokens need {-(-num_tokens // block_size)} blocks of {block_size}, "
            f"but into= has {self.goal - self.own}",
        )

    async def fill(self, turns: Tokens, attempts: Attempts, stopped: Signal[Any]) -> None:
        """Pulls take from a pool one at a time, so that no two wait for each other's part."""
        context = self._context
        if (turn := await turns.take(stopped)) is None:
            return
        action = context.policy.action(Status.NO_FREE_BLOCK)
        ask_at: float | None = None  # None until the shortage has been recorded
        while not stopped.done and (short := self.goal - len(self.blocks)) > 0:
            ask = action is Action.RECLAIM and ask_at is not None and context.now >= ask_at
            if ask:
                ask_at = context.now + _ASK_AGAIN
            taking = context.start(TakeBlocks(self._pool, short, ask))
            await context.wait(taking, stopped)
            if stopped.done:
                taking.then(self._give_back)
                break
            taken = taking.value.value or []
            self.blocks += taken
            if not taking.value.outcome.ok:
                context.note("error", f"reclaim failed: {taking.value.outcome.message}")
            if len(taken) < short and (taken or ask_at is None):
                dry = Outcome(
                    Status.NO_FREE_BLOCK, f"the pool is {short - len(taken)} blocks short"
                )
                if EFFECTS[action].again:
                    attempts.record(dry, action)
                else:
                    self._dry, self.goal = dry, len(self.blocks)
            changed, self.changed = self.changed, Signal(context)
            changed.set(None)
            if ask_at is None or (ask and taken):
                ask_at = context.now
            elif len(taken) < short:
                await context.wait(stopped, seconds=_POLL)
        turns.give(turn)

    def _give_back(self, late: JobResult) -> None:
        if late.value:
            self._context.start(FreeBlocks(self._pool, late.value))
