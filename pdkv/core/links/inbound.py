"""The peers that read from this device: each from its Attach until it leaves or falls silent.

The library does not tell this end when a link comes or goes. So a reader announces itself before it
dials, sends heartbeats for as long as it is linked, and says when it has finished.

Two devices that both offer and pull may each want the other at the same moment. On the default
backend only one of them may dial, or the library leaks a communicator. The rule is that nobody
dials without the other's leave, and nobody gives leave while dialling. When two requests for leave
cross, the device with the lower cluster id dials, and the other joins its link.
"""

from typing import TYPE_CHECKING

from pdkv.core.kernel import Signal
from pdkv.core.links.admissions import Admissions, Gate
from pdkv.core.links.table import Direction, Link, LinkTable
from pdkv.core.neighbours import Neighbours
from pdkv.core.runtime import Runtime
from pdkv.settings import limits
from pdkv.status import Status
from pdkv.wire.messages import DONE, Attach, Attached, Detach, Heartbeat, NotReady, Reply, refuse

if TYPE_CHECKING:
    from pdkv import _native


class Inbound:
    """One reader's use of its link. Each Attach for a new link has a higher `generation`."""

    def __init__(self, runtime: Runtime, link: Link, request: Attach, host: str) -> None:
        self.link = link
        self.host = host
        self.generation = request.generation
        self.silence = request.silence
        self.linking_until = 0.0  # by when its link is made, at the latest
        self.heard_at = runtime.now
        self.granted = ""  # the name of the link that this generation has leave to dial
        self.idle = runtime.resolved(None)  # the peer's reads make no call in our library
        self.stopped: Signal[None] = Signal(runtime)
        self.gone: Signal[None] = Signal(runtime)

    def stop(self) -> None:
        self.stopped.set(None)


class InboundLinks:
    def __init__(
        self,
        runtime: Runtime,
        table: LinkTable,
        pump: "_native.RankHalf",
        gate: Gate | None,
        neighbours: Neighbours,
    ) -> None:
        self.readers: dict[int, Inbound] = {}  # by cluster
        self.admissions = Admissions(runtime, gate)
        self._runtime = runtime
        self._table = table
        self._pump = pump
        self._neighbours = neighbours

    async def attach(self, request: Attach, host: str) -> Reply:
        runtime, table = self._runtime, self._table
        while True:
            reader = self.readers.get(request.reader)
            link = table.find(request.reader, Direction.INBOUND)
            if reader and reader.stopped.done:
                await reader.gone
            elif link and link.closing.done:  # its unlink would take the new link with it
                await link.closed
            else:
                break
        if reader is None:
            if table.is_shut or len(self.readers) >= limits.PEERS:
                cause = f"the rank is closing, or has {limits.PEERS} readers, which is its limit"
                return refuse(Status.LINK_FAILED, cause)
            reader = self._add(request, host)
        elif request.generation < reader.generation:
            return refuse(Status.NOT_YET_LINK, "the reader has attached again since")
        elif request.generation > reader.generation:
            reader.generation = request.generation
            reader.granted = ""
        reader.heard_at = runtime.now
        return self._who_dials(reader, request)

    def _add(self, request: Attach, host: str) -> Inbound:
        link = self._table.find_or_add(request.reader, Direction.INBOUND)
        reader = Inbound(self._runtime, link, request, host)
        link.users.append(reader)
        self.readers[request.reader] = reader
        self._runtime.spawn(self._keep_until_gone(reader))
        if request.engine:
            self._neighbours.keep(request.engine, until=reader.gone)
        return reader

    def _who_dials(self, reader: Inbound, request: Attach) -> Reply:
        runtime, table, link = self._runtime, self._table, reader.link
        if link.name and request.link == link.name:
            link.made = True
        if link.made:
            return Attached(link.name, dial=False)
        if link.dial or (link.asking and table.cluster < request.reader):
            return NotReady()
        link.asking = False  # we give way, whatever the peer answers us
        reader.granted = reader.granted or runtime.fresh_id()
        link.name = reader.granted
        # We are not told when a link is made, so each reader counts for as long as it may take.
        others = (each for each in self.readers.values() if each is not reader)
        ahead = sum(each.linking_until > runtime.now for each in others)
        reader.linking_until = runtime.now + (ahead + 1) * runtime.policy._link_seconds
        return Attached(link.name, dial=True, ahead=ahead)

    def heartbeat(self, request: Heartbeat) -> Reply:
        reader = self.readers.get(request.reader)
        if reader is None or reader.stopped.done or reader.link.name != request.link:
            return refuse(Status.NOT_YET_LINK, "the rank has dropped its half of the link")
        reader.heard_at = self._runtime.now
        return DONE

    async def detach(self, request: Detach) -> Reply:
        reader = self.readers.get(request.reader)
        if reader and reader.generation <= request.generation:
            reader.stop()
            await reader.gone
            closed = reader.link.closed
            if closed.done and not closed.value.ok:
                return refuse(Status.UNLINK_FAILED, closed.value.message)
        return DONE

    async def _keep_until_gone(self, reader: Inbound) -> None:
        runtime, link = self._runtime, reader.link
        while not reader.stopped.done:
            heard_at = reader.heard_at
            await runtime.wait(reader.stopped, seconds=heard_at + reader.silence - runtime.now)
            if not reader.stopped.done and reader.heard_at == heard_at:
                runtime.stats.reaped_peers += 1
                runtime.note("warning", f"reaping cluster {link.peer}, which has fallen silent")
                reader.stop()
        self._pump.forget(link.peer)
        self._table.leave(link, reader)
        if link.closing.done:
            await link.closed
        del self.readers[link.peer]
        reader.gone.set(None)

    def admit_for_unlinking(self) -> None:
        """The hixl backend dials to unlink, and waits long for a port that does not answer.

        Our readers will unlink once our control port has closed, when they can no longer knock.
        """
        if self._table.transfer_backend == "hixl":
            for reader in self.readers.values():
                self.admissions.admit(reader.host, reader.silence)
