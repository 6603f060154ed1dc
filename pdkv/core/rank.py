"""The prompt side of one device: who is linked to it. Its pump serves their staged waves."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pdkv.core.digests import Digests
from pdkv.core.kernel import Signal
from pdkv.core.links.admissions import Admissions, Gate
from pdkv.core.links.owner import Links
from pdkv.core.runtime import Runtime
from pdkv.core.watch import Watchdog, copier_fault
from pdkv.settings import limits
from pdkv.status import Outcome, Status
from pdkv.wire import messages
from pdkv.wire.messages import DONE, Attach, Detach, RankInfo, RankRequest, Reply, refuse
from pdkv.wire.stats import Stats

if TYPE_CHECKING:
    from pdkv import _native

_POLL = 0.001  # for the last gather of a rank that retires


@dataclass
class _LinkedReader:
    host: str
    generation: int
    silence: float
    attached: float
    heard: float
    leaving: Signal[None]
    left: Signal[Outcome]


class Rank:
    def __init__(
        self,
        runtime: Runtime,
        info: RankInfo,
        links: Links,
        pump: "_native.RankHalf",
        gate: Gate | None,
    ) -> None:
        self.info, self.pump = info, pump
        self.served_at = 0.0  # when it last heard of a pull
        self._runtime = runtime
        self._digests = Digests(runtime, info.layout)
        self._links = links
        self._admissions = Admissions(runtime, gate)
        self._readers: dict[int, _LinkedReader] = {}
        self._retired = self._finished = False
        runtime.spawn(self._watch_gathers())

    def check_pump(self) -> None:
        if why := self.pump.fault():
            self._runtime.die(copier_fault(why))

    async def _watch_gathers(self) -> None:
        watchdog = Watchdog(self._runtime, self.pump)
        while not self._finished:
            if await watchdog.stuck_work():
                self._runtime.die_stuck("a gather")
                self._finished = True

    def serve(self, request: RankRequest, host: str) -> Reply | Signal[Reply]:
        """`host` is where the request has come from."""
        if isinstance(request, messages.Knock):
            return self._admissions.admit(host)
        if request.cluster != self.info.cluster or self._retired:
            if isinstance(request, Detach):
                return DONE
            return refuse(Status.KV_CACHE_NOT_EXIST, "the rank has restarted, slept or closed")
        if not isinstance(request, messages.Heartbeat) or not request.reader:
            self.served_at = self._runtime.now
        if isinstance(request, messages.Heartbeat):
            linked = self._readers.get(request.reader)
            if linked is None or linked.leaving.done:
                return refuse(Status.NOT_YET_LINK, "the rank has dropped its half of the link")
            linked.heard = self._runtime.now
            return DONE
        if isinstance(request, Attach):
            if (reply := self._admissions.admit(host)) is not DONE:
                return reply
            return self._runtime.spawn(self._attach(request, host))
        if isinstance(request, Detach):
            return self._runtime.spawn(self._detach(request, host))
        return self._runtime.spawn(self._digests.serve(request))

    async def _attach(self, request: Attach, host: str) -> Reply:
        runtime = self._runtime
        # An unlink that is still running here would take the new link with it.
        while (linked := self._readers.get(request.reader)) and linked.leaving.done:
            await linked.left
        if linked:
            linked.generation = max(linked.generation, request.generation)
            linked.heard = runtime.now
        elif self._retired or len(self._readers) >= limits.PEERS:
            cause = f"the rank is closing, or has {limits.PEERS} readers, which is its limit"
            return refuse(Status.LINK_FAILED, cause)
        else:
            linked = _LinkedReader(
                host,
                request.generation,
                request.silence,
                attached=runtime.now,
                heard=runtime.now,
                leaving=Signal(runtime),
                left=Signal(runtime),
            )
            self._readers[request.reader] = linked
            runtime.spawn(self._unlink_when_gone(request.reader, linked))
        # The library does not tell this side when a link is made, so recent readers all count.
        since = runtime.now - runtime.policy._link_seconds
        others = (each for each in self._readers.values() if each is not linked)
        return messages.Attached(sum(each.attached > since for each in others))

    async def _detach(self, request: Detach, host: str) -> Reply:
        linked = self._readers.get(request.reader)
        if linked is None:  # reaped, perhaps before a stuck link call made its half here
            attach = Attach(request.cluster, request.reader, request.generation, 1.0)
            await self._attach(attach, host)
            linked = self._readers.get(request.reader)
        if linked is None or linked.generation > request.generation:
            return DONE
        linked.leaving.set(None)
        outcome = await linked.left
        return DONE if outcome.ok else refuse(Status.UNLINK_FAILED, outcome.message)

    async def _unlink_when_gone(self, reader: int, linked: _LinkedReader) -> None:
        runtime = self._runtime
        while not linked.leaving.done:
            heard = linked.heard
            await runtime.wait(linked.leaving, seconds=heard + linked.silence - runtime.now)
            if not linked.leaving.done and linked.heard == heard:
                runtime.stats.reaped_peers += 1
                runtime.note("warning", f"reaping cluster {reader}, which has fallen silent")
                linked.leaving.set(None)
        self.pump.forget(reader)
        outcome = await self._links.unlink(reader, f"cluster {reader}")
        del self._readers[reader]
        linked.left.set(outcome)

    async def retire(self) -> None:
        runtime = self._runtime
        self._retired = True
        self.pump.retire()
        for linked in self._readers.values():
            linked.leaving.set(None)
            if self.info.engine == "hixl":
                # That backend dials to unlink, and waits long for a port that does not answer. The
                # reader will unlink once our control port has closed, when it can no longer knock.
                self._admissions.admit(linked.host, linked.silence)
        await self._digests.retire()
        await runtime.all_of(linked.left for linked in self._readers.values())
        while self.pump.running() and not self._finished:
            await runtime.wait(seconds=_POLL)
        self._finished = True

    def fill_in(self, stats: Stats) -> None:
        stats.num_blocks = self.info.layout.num_blocks
        stats.block_size = self.info.layout.block_size
        stats.links = len(self._readers)
        stats.add_staging(self.info.staging_bytes, self.pump.staging_used())
