"""The life of one link to one prompt rank, from its Attach to its Detach."""

from collections.abc import Awaitable, Callable

from pdkv.core.kernel import Signal
from pdkv.core.links.proofs import Proofs
from pdkv.core.links.queue import LinkQueue, Pumping
from pdkv.core.runtime import Runtime
from pdkv.core.watch import SILENT
from pdkv.plan.cost import LinkModel
from pdkv.settings.policy import EFFECTS, UNSETTLED
from pdkv.status import Outcome, Status
from pdkv.wire.messages import ADMISSION_SECONDS, Detach, Heartbeat, Knock, RankInfo, outcome_of

# An abort does not stop reads that the device's AI CPU is still expanding. The library waits this
# long for them, but only on its hixl backend, and only from CANN 9.1 on.
_ABORT_SECONDS = 0.1
_SILENT_PEER = Outcome(Status.UNLINK_FAILED, "the peer is silent")

Unlink = Callable[[int, str, Signal[Outcome]], Awaitable[Outcome]]


class Link:
    def __init__(
        self,
        runtime: Runtime,
        rank: RankInfo,
        pumping: Pumping,
        model: LinkModel,
        unlink: Unlink,
        *,
        reader: int,
        generation: int,
        hixl: bool,
    ) -> None:
        self.rank, self.reader, self.generation = rank, reader, generation
        self.heartbeat = Heartbeat(rank.cluster, reader)
        pumping.native.open_link(
            generation,
            cluster=rank.cluster,
            address=rank.address,
            staging_bytes=rank.staging_bytes,
            page_bytes=rank.cell_bytes,
            siblings=max(1, pumping.world_size // max(1, rank.layout.world_size)),
        )
        self.queue = LinkQueue(
            runtime,
            pumping,
            generation,
            rank.address,
            self.heartbeat,
            model,
            self._after_failed_read,
        )
        self.proofs = Proofs()
        self.up = False
        self.unsettled = False  # a read has failed, and may still write
        self.linking: Signal[Outcome] | None = None  # the library's call
        self.dialled: Signal[Outcome] = Signal(runtime)  # that call has returned, or is not made
        self.opened: Signal[Outcome] = Signal(runtime)
        self.closing: Signal[None] = Signal(runtime)
        self.postponed: Signal[None] = Signal(runtime)  # its unlink waits for a silent peer
        self._aborted: Signal[Outcome] = Signal(runtime)  # by the first try at unlinking
        self.closed: Signal[Outcome] = Signal(runtime)  # our half is gone
        self.detached: Signal[Outcome] = Signal(runtime)  # and the peer has been told
        self._runtime, self._unlink, self._hixl = runtime, unlink, hixl

    @property
    def stuck(self) -> bool:
        """Whether the library has yet to return from linking."""
        return bool(self.linking and not self.linking.done)

    def close(self) -> None:
        if not self.closing.done:
            self.closing.set(None)
            self.up = False
            self.queue.close()
            self._runtime.spawn(self._tear_down())

    async def keep_admitted(self, call: Signal[Outcome]) -> None:
        """We have just asked the rank to admit us to its data port. Go on until `call` ends."""
        runtime = self._runtime
        while True:
            await runtime.wait(call, runtime.dead, seconds=ADMISSION_SECONDS / 3)
            if call.done or runtime.dead.done:
                return
            runtime.requests.send(self.rank.address, Knock())

    async def _tear_down(self) -> None:
        rank = self.rank
        # An unlink under a running call would stall every other link.
        if self.linking:
            await self.linking
        await self.queue.drained
        if self._hixl and not await self._peer_can_be_unlinked():
            self._aborted.set(outcome := _SILENT_PEER)
        else:
            if self._hixl:
                self._runtime.spawn(self.keep_admitted(self.closed))
            outcome = await self._unlink(rank.cluster, rank.address, self._aborted)
        self.closed.set(outcome)
        if not self.unsettled:
            self.queue.forget()
        request = Detach(rank.cluster, self.reader, self.generation)
        told = outcome_of(await self._runtime.requests.send(rank.address, request))
        if outcome.ok and not told.ok:
            outcome = Outcome(Status.NOTIFY_PROMPT_UNLINK_FAILED, told.message)
        self.detached.set(outcome)

    async def _peer_can_be_unlinked(self) -> bool:
        """Wait until the peer answers or refuses. False if this agent ends first.

        On the hixl backend even a forced unlink dials the peer's data port and waits for it, which
        stalls every other link.
        """
        runtime, address = self._runtime, self.rank.address
        while outcome_of(await runtime.requests.send(address, Knock())).status in SILENT:
            if not self.postponed.done:
                self.postponed.set(None)
                runtime.note("warning", f"{address} is silent; its unlink must wait")
            if runtime.dead.done:
                return False
        return True

    async def _after_failed_read(self, failure: Outcome, harmless: bool) -> bool:
        """Drop the link if need be, and say whether the read can no longer do harm."""
        runtime, unsettled = self._runtime, failure.status in UNSETTLED
        if unsettled or EFFECTS[runtime.policy.action(failure.status)].drops_link:
            self.close()
            if harmless or not unsettled:
                await runtime.wait(self.closed, self.postponed)
        if harmless or not unsettled:
            return True
        self.unsettled = True
        # A failed unlink removes the library's record too, so a second try would prove nothing.
        await runtime.wait(self._aborted, seconds=runtime.policy.max_hold)
        status, why = self._aborted.value if self._aborted.done else _SILENT_PEER
        if status is Status.SUCCESS:
            await runtime.wait(seconds=_ABORT_SECONDS)
            self.queue.forget()
            return True
        read = f"a read from {self.rank.address} failed ({failure.status})"
        runtime.die(Outcome(status, f"{read}, and its link could not be torn down: {why}"))
        return False
