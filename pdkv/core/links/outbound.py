"""Our pulls' use of the link to one rank, and what a failed read does to that link."""

from pdkv.core.kernel import Signal
from pdkv.core.links.queue import LinkQueue, Pumping
from pdkv.core.links.table import SILENT_PEER, Link, LinkTable
from pdkv.core.runtime import Runtime
from pdkv.plan.cost import LinkModel
from pdkv.settings.policy import EFFECTS, UNSETTLED
from pdkv.status import OK, Outcome, Status
from pdkv.wire.messages import Detach, Heartbeat, RankInfo, outcome_of

# An abort does not stop reads that the device's AI CPU is still expanding. The library waits this
# long for them, but only on its hixl backend, and only from CANN 9.1 on.
_ABORT_SECONDS = 0.1


class Outbound:
    """Pulls may read through its `queue` while it is `up`. It is never up a second time."""

    def __init__(
        self,
        runtime: Runtime,
        table: LinkTable,
        link: Link,
        rank: RankInfo,
        *,
        pumping: Pumping,
        model: LinkModel,
        generation: int,
    ) -> None:
        self.link = link
        self.rank = rank
        self.generation = generation
        self.heartbeat = Heartbeat(rank.cluster, table.cluster, link="")  # until it is attached
        self.queue = LinkQueue(runtime, pumping, generation, rank, model, self._on_failed_read)
        self.up = False
        self.samples_left: dict[object, int] = {}  # by kind of read; see Route.lacks_proof

        # The steps of its life, in order.
        self.dialled: Signal[Outcome] = Signal(runtime)  # the library has linked, or need not
        self.opened: Signal[Outcome] = Signal(runtime)
        self.stopped: Signal[None] = Signal(runtime)
        self.idle: Signal[None] = Signal(runtime)
        self.left: Signal[None] = Signal(runtime)  # if the link went with it, our half is gone
        self.detached: Signal[Outcome] = Signal(runtime)  # the rank has been told

        self._runtime = runtime
        self._table = table

    def stop(self) -> None:
        """Read no more. The link goes too, unless it has another user."""
        if not self.stopped.done:
            self.stopped.set(None)
            self.up = False
            self.link.asking = False
            self.queue.close()
            self._runtime.spawn(self._leave())

    def close_link(self) -> None:
        """The link cannot be trusted, so it goes whoever else uses it."""
        if not self.left.done:
            self._table.close(self.link)

    async def _leave(self) -> None:
        link = self.link
        if link.dial:
            await link.dial
        await self.queue.drained
        self.idle.set(None)
        if link.dial and not link.made:  # a call that has failed may still have left records
            self.close_link()
        self._table.leave(link, self)
        if link.closing.done:
            await link.closed
        if not link.unsettled:
            self.queue.forget()
        self.left.set(None)
        self.detached.set(await self._tell_the_rank())

    async def _tell_the_rank(self) -> Outcome:
        link = self.link
        outcome = await link.told if link.closed.done else OK
        if link.closed.done and link.name:
            return outcome  # the table has sent a Drop, which says all that a Detach would
        request = Detach(self.rank.cluster, self._table.cluster, self.generation)
        answer = outcome_of(await self._runtime.requests.send(self.rank.address, request))
        if outcome.ok and not answer.ok:
            return Outcome(Status.NOTIFY_PROMPT_UNLINK_FAILED, answer.message)
        return outcome

    def _on_failed_read(self, failure: Outcome, harmless: bool) -> Signal[bool]:
        """Drop the link if need be. The signal is False if nothing can stop the read's writes.

        A `harmless` read writes only to the probe's memory, so nobody waits for it to stop.
        """
        runtime = self._runtime
        may_still_write = failure.status in UNSETTLED
        if not (may_still_write or EFFECTS[runtime.policy.action(failure.status)].drops_link):
            return runtime.resolved(True)
        self.close_link()
        if harmless or not may_still_write:
            return runtime.spawn(self._until_closed())
        self.link.unsettled = True
        return runtime.spawn(self._until_aborted(failure))

    async def _until_closed(self) -> bool:
        await self._runtime.wait(self.link.closed, self.link.postponed)
        return True

    async def _until_aborted(self, failure: Outcome) -> bool:
        runtime, link = self._runtime, self.link
        # A failed unlink removes the library's record too, so a second try would prove nothing.
        await runtime.wait(link.aborted, seconds=runtime.policy.max_hold)
        status, why = link.aborted.value if link.aborted.done else SILENT_PEER
        if status is Status.SUCCESS:
            await runtime.wait(seconds=_ABORT_SECONDS)
            self.queue.forget()
            return True
        read = f"a read from {self.rank.address} failed ({failure.status})"
        runtime.die(Outcome(status, f"{read}, and its link could not be torn down: {why}"))
        return False
