"""The serving side of one device: its readers' links, and the digests that they ask for.

The core has no part in a read itself. A direct read is one-sided, and the rank's pump serves a
staged wave natively.
"""

from typing import TYPE_CHECKING

from pdkv.core.digests import Digests
from pdkv.core.kernel import Signal
from pdkv.core.links.admissions import Gate
from pdkv.core.links.inbound import InboundLinks
from pdkv.core.links.table import LinkTable
from pdkv.core.neighbours import Neighbours
from pdkv.core.runtime import Runtime
from pdkv.core.watch import Watchdog
from pdkv.status import Status
from pdkv.wire.messages import (
    DONE,
    Attach,
    Detach,
    Heartbeat,
    Knock,
    RankInfo,
    RankRequest,
    Reply,
    refuse,
)
from pdkv.wire.stats import Stats

if TYPE_CHECKING:
    from pdkv import _native

_POLL = 0.001  # for the last gather of a rank that retires


class RankServer:
    def __init__(
        self,
        runtime: Runtime,
        info: RankInfo,
        table: LinkTable,
        pump: "_native.RankHalf",
        gate: Gate | None,
        neighbours: Neighbours,
    ) -> None:
        self.info = info
        self.pump = pump
        self.inbound = InboundLinks(runtime, table, pump, gate, neighbours)
        self.served_at = 0.0  # when it last heard of a pull
        self._runtime = runtime
        self._digests = Digests(runtime, info.layout, serving=True)
        self._retired = False
        self._finished = False  # no gather is running, or one is stuck for good
        runtime.spawn(self._watch_gathers())

    async def _watch_gathers(self) -> None:
        watchdog = Watchdog(self._runtime, self.pump)
        while not self._finished:
            if await watchdog.stuck_work():
                self._runtime.die_stuck("a gather")
                self._finished = True

    def serve(self, request: RankRequest, host: str) -> Reply | Signal[Reply]:
        """`host` is where the request has come from."""
        runtime, inbound = self._runtime, self.inbound
        if isinstance(request, Knock):
            return inbound.admissions.admit(host)
        if request.cluster != self.info.cluster or self._retired:
            if isinstance(request, Detach):
                return DONE
            return refuse(Status.KV_CACHE_NOT_EXIST, "the rank has restarted, slept or closed")
        if not isinstance(request, Heartbeat) or request.confirming:
            self.served_at = runtime.now
        if isinstance(request, Heartbeat):
            return inbound.heartbeat(request)
        if isinstance(request, Attach):
            admitted = inbound.admissions.admit(host)
            return runtime.spawn(inbound.attach(request, host)) if admitted is DONE else admitted
        if isinstance(request, Detach):
            return runtime.spawn(inbound.detach(request))
        return runtime.spawn(self._digests.serve(request))

    async def retire(self) -> None:
        """When this returns, nothing that serves a reader uses the cache."""
        self._retired = True
        self.pump.retire()
        self.inbound.admit_for_unlinking()
        await self._digests.retire()
        while self.pump.running() and not self._finished:
            await self._runtime.wait(seconds=_POLL)
        self._finished = True

    def fill_in(self, stats: Stats) -> None:
        stats.num_blocks = self.info.layout.num_blocks
        stats.block_size = self.info.layout.block_size
        stats.add_staging(self.info.staging_bytes, self.pump.staging_used())
