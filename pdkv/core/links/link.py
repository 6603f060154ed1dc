"""One link to one prompt rank: its life, and its queue of reads."""

from collections import deque
from collections.abc import Callable
from typing import Any

from pdkv.control.messages import Detach, Done, Heartbeat, RankInfo, outcome_of
from pdkv.core import limits
from pdkv.core.links.batcher import Unlinker
from pdkv.core.planning.cost import LinkModel, Pace
from pdkv.core.policy import EFFECTS, UNSETTLED
from pdkv.core.runtime.effects import Measure, ReadBlocks, ReadRange
from pdkv.core.runtime.kernel import Signal, Tokens
from pdkv.core.runtime.runtime import Context
from pdkv.status import OK, Outcome, Status

MISSED_HEARTBEATS = 3
_STAGED_AT_ONCE = 3  # one being gathered, one being read and one being scattered
_SMALL_READ = 8 << 20
# An abort does not stop reads that the device's AI CPU is still expanding. The library waits this
# long for them, but only on its hixl backend, and only from CANN 9.1 on.
_ABORT_SECONDS = 0.1

GONE = Outcome(Status.NOT_YET_LINK, "the link was taken down")


class Read:
    """A place in a link's queue. `lost` means that it may still write, at any time."""

    __slots__ = ("done", "job", "lost", "nbytes", "started", "value")

    def __init__(
        self, context: Context, job: ReadBlocks | ReadRange | Measure, nbytes: int
    ) -> None:
        self.job = job
        self.nbytes = nbytes
        self.done: Signal[Outcome | None] = Signal(context)  # None: halted before it started
        self.started = self.lost = False
        self.value: Any = None


class Link:
    def __init__(
        self,
        context: Context,
        unlinker: Unlinker,
        rank: RankInfo,
        identity: tuple[int, int],
        owner: object,
        hixl: bool,
    ) -> None:
        self.rank = rank
        self.reader, self.generation = identity
        self.owner = owner  # the link() call that may still roll it back
        self.up = False
        self.parked: Signal[None] = Signal(context)  # its unlink waits for a silent peer
        self.unsettled = False  # a read has failed, and may still write
        self.model = LinkModel((), Pace(), Pace())
        self.window = Tokens(context, _STAGED_AT_ONCE)
        self.call: Signal[Any] = context.resolved(None)  # the library call that is using it
        self.opened: Signal[Outcome] = Signal(context)
        self.closing: Signal[None] = Signal(context)
        self.closed: Signal[Outcome] = Signal(context)  # our half is gone
        self.detached: Signal[Outcome] = Signal(context)  # and the peer has been told
        self._context = context
        self._unlinker = unlinker
        self._hixl = hixl
        self._aborted: Signal[Outcome] = Signal(context)  # by the first try at unlinking
        self._queue: deque[Read] = deque()
        self._pumping = False

    def close(self) -> None:
        if not self.closing.done:
            self.closing.set(None)
            self.up = False
            while self._queue:
                self._queue.popleft().done.set(GONE)
            self._context.spawn(self._tear_down())

    async def _tear_down(self) -> None:
        await self.call  # an unlink under a running call would stall every other link
        if self._hixl and not await self._peer_can_be_unlinked():
            outcome = Outcome(Status.UNLINK_FAILED, "the peer is silent")
            self._aborted.set(outcome)
        else:
            outcome = await self._unlinker.unlink(
                self.rank.cluster, self.rank.address, self._aborted
            )
        self.closed.set(outcome)
        request = Detach(self.rank.cluster, self.reader, self.generation)
        told = outcome_of(await self._context.request(self.rank.address, request))
        if outcome.ok and not told.ok:
            outcome = Outcome(Status.NOTIFY_PROMPT_UNLINK_FAILED, told.message)
        self.detached.set(outcome)

    async def _peer_can_be_unlinked(self) -> bool:
        """Wait until the peer answers or refuses. False if this agent ends first.

        On the hixl backend even a forced unlink waits for the peer, and stalls every other link.
        """
        context, request = self._context, Heartbeat(self.rank.cluster, self.reader)
        while True:
            outcome = outcome_of(await context.request(self.rank.address, request))
            if outcome.status is not Status.WAIT_PROC_TIMEOUT:
                return True
            if not self.parked.done:
                self.parked.set(None)
                context.note("warning", f"{self.rank.address} is silent; its unlink must wait")
            if context.dead.done:
                return False

    async def watch(self, on_loss: Callable[[Outcome], object]) -> None:
        """The library has no way to ask whether a link is alive, so we ask the peer."""
        context, missed = self._context, 0
        while True:
            await context.wait(self.closing, seconds=context.policy.heartbeat)
            if self.closing.done:
                return
            request = Heartbeat(self.rank.cluster, self.reader)
            outcome = outcome_of(await context.request(self.rank.address, request), Done)
            missed = missed + 1 if outcome.status is Status.WAIT_PROC_TIMEOUT else 0
            if not outcome.ok and missed in (0, MISSED_HEARTBEATS) and not self.closing.done:
                on_loss(outcome)

    def submit(self, read: Read, halt: Signal[Outcome]) -> None:
        """`read.done` is set once it can write no more, unless it is `lost`."""
        if halt.done or not self.up:
            read.done.set(None if halt.done else GONE)
            return
        self._queue.append(read)
        halt.then(lambda _: self._withdraw(read))
        if not self._pumping:
            self._pumping = True
            self._context.spawn(self._pump())

    def _withdraw(self, read: Read) -> None:
        if not read.started and not read.done.done:
            self._queue.remove(read)
            read.done.set(None)

    async def _pump(self) -> None:
        context, small = self._context, False
        while self._queue:
            batch, small = self._next_batch(small_first=not small)
            nbytes = sum(read.nbytes for read in batch)
            job = batch[0].job
            if isinstance(job, ReadBlocks) and len(batch) > 1:
                pairs = [pair for read in batch for pair in _pairs(read)]
                job = ReadBlocks(job.cluster, job.calls, sorted(pairs))
            self.call = call = context.start(job)
            if not await context.finishes(call, f"a read from {self.rank.address}"):
                outcome, lost = context.dead.value, True
                self.close()
            elif call.value.outcome.ok:
                outcome, lost = OK, False
                pace = self.model.direct if isinstance(job, ReadBlocks) else self.model.staged
                if isinstance(job, Measure):
                    batch[0].value = call.value.value
                else:
                    pace.observe(nbytes, call.value.seconds, context.policy.wave_seconds)
            else:
                outcome = call.value.outcome
                lost = not await self._settles(outcome, harmless=isinstance(job, Measure))
            for read in batch:
                read.lost = lost
                read.done.set(outcome)
        self._pumping = False

    def _next_batch(self, *, small_first: bool) -> tuple[list[Read], bool]:
        """Small reads go ahead of large ones, but never twice in a row while one waits."""
        candidates = [read for read in self._queue if read.nbytes <= _SMALL_READ]
        small = bool(candidates) and (small_first or len(candidates) == len(self._queue))
        if not small:
            candidates = [read for read in self._queue if read.nbytes > _SMALL_READ]
        first = candidates[0]
        batch, nbytes, blocks = [first], first.nbytes, len(_pairs(first))
        if isinstance(first.job, ReadBlocks):
            for read in candidates[1:]:
                if isinstance(read.job, ReadBlocks) and read.job.calls is first.job.calls:
                    nbytes, blocks = nbytes + read.nbytes, blocks + len(read.job.pairs)
                    if nbytes > self.model.direct.nbytes or blocks > limits.BLOCKS_PER_CALL:
                        break
                    batch.append(read)
        for read in batch:
            read.started = True
        self._queue = deque(read for read in self._queue if not read.started)
        return batch, small

    async def _settles(self, failure: Outcome, *, harmless: bool) -> bool:
        """After a failed read: drop the link if need be, and say whether its writes are over."""
        context = self._context
        unsettled = failure.status in UNSETTLED
        if harmless or not unsettled:
            if unsettled or EFFECTS[context.policy.action(failure.status)].drops_link:
                self.close()
                await context.wait(self.closed, self.parked)
            return True
        self.unsettled = True
        self.close()
        # A failed unlink removes the library's record too, so a second try would prove nothing.
        await context.wait(self._aborted, seconds=context.policy.max_hold)
        if self._aborted.done and self._aborted.value.ok:
            await context.wait(seconds=_ABORT_SECONDS)
            return True
        status, why = (
            self._aborted.value if self._aborted.done else (Status.TIMEOUT, "it is silent")
        )
        read = f"a read from {self.rank.address} failed ({failure.status})"
        context.die(Outcome(status, f"{read}, and its link could not be torn down: {why}"))
        return False


def _pairs(read: Read) -> list[tuple[int, int]]:
    return read.job.pairs if isinstance(read.job, ReadBlocks) else []
