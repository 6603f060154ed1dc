"""What one LLMDataDist holds between init and finalize, and how its links come and go."""

import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from pdkv import _native
from pdkv.sim.codes import LLMException, invalid
from pdkv.sim.config import LLMClusterInfo, Settings, ip_text
from pdkv.sim.dial import Dialler
from pdkv.sim.fault_text import parse_faults
from pdkv.sim.faults import Exposure, Strike
from pdkv.sim.link import Link
from pdkv.sim.listener import MAX_LINKS, Listener
from pdkv.sim.table import Table
from pdkv.status import Status

live: dict["Instance", None] = {}  # in order of init


class Instance:
    def __init__(self, cluster_id: int, settings: Settings) -> None:
        self.cluster_id, self.settings = cluster_id, settings
        self.faults = Exposure(cluster_id, parse_faults(os.environ.get("PDKV_SIM_FAULTS", "")))
        self.faults.suffer("init")
        self.outbound: dict[int, Link] = {}
        self.inbound: dict[int, str] = {}  # each reader's transport
        # Held to look up a link and to change `outbound`. As in the library, an unlink keeps it
        # while it waits for a running call, and so stalls every other link.
        self.gate = threading.Lock()
        self.link_calls: deque[int] = deque(maxlen=1024)
        self.calls = self.reads = self.nbytes = 0
        self.modelled_seconds = 0.0
        self.closed = False
        self._running = 0
        self._idle = threading.Condition()
        self._server = _native.Server()
        self.table = Table(self._server)
        self._listener = self._listen(settings.listen) if settings.listen else None
        live[self] = None

    def close(self) -> None:
        """Waits for running calls. Peers are not told."""
        with self._idle:
            self.closed = True
            self._idle.wait_for(lambda: not self._running)
        with self.gate:
            while self.outbound:
                self.outbound.popitem()[1].close()
        if self._listener:
            self._listener.close()
        self._server.stop()
        self.table.clear()
        del live[self]

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._idle:
            if self.closed:
                raise RuntimeError("this LLMDataDist has been finalized")
            self._running += 1
        try:
            yield
        finally:
            with self._idle:
                self._running -= 1
                self._idle.notify_all()

    def link(self, peer: int, info: LLMClusterInfo, timeout: float, strike: Strike | None) -> None:
        dialler = self._dialler(info, timeout)
        if peer == self.cluster_id or not self.settings.can_link:
            raise invalid("a link needs another cluster, and hixl_cs needs the hixl backend")
        if peer in self.outbound or peer in self.inbound:
            raise LLMException(f"{peer} is already linked", status_code=Status.ALREADY_LINK)
        if strike:
            strike.wait()
        try:
            link = dialler.link(self.table.last_id)
            self._record(link)
        except LLMException:
            if strike:
                strike.fail()
            raise
        if strike and strike.fault.status:
            # The library's worst case: both ends keep a record of a link that does not work.
            link.refusal = Status.NOT_YET_LINK, "linking failed: unlink by force and link again"
            strike.fail()

    def unlink(
        self, peer: int, info: LLMClusterInfo, timeout: float, strike: Strike | None, force: bool
    ) -> None:
        if strike:
            strike.wait()
            strike.fail()
        if not force:
            self._dialler(info, timeout).unlink()
        with self.gate:
            if peer in self.outbound:
                self.outbound[peer].close()
                del self.outbound[peer]
            self.inbound.pop(peer, None)

    def _record(self, link: Link) -> None:
        """Stores the link under the id that the peer reported, whatever the caller expected."""
        with self.gate:
            if link.peer in self.outbound:
                refusal = Status.ALREADY_LINK, f"{link.peer} is already linked"
            elif self._link_count() >= MAX_LINKS:
                refusal = Status.LINK_FAILED, f"this instance already has {MAX_LINKS} links"
            else:
                self.outbound[link.peer] = link
                return
        link.close()
        raise LLMException(refusal[1], status_code=refusal[0])

    def _link_count(self) -> int:
        return len(self.outbound) + len(self.inbound)

    def _dialler(self, info: LLMClusterInfo, timeout: float) -> Dialler:
        if len(info.remote_ip_info_list) != 1:
            raise invalid(f"a cluster needs 1 remote address, not {len(info.remote_ip_info_list)}")
        ip, port = info.remote_ip_info_list[0]
        return Dialler((ip_text(ip), port), timeout, self.cluster_id, self.settings)

    def _listen(self, address: tuple[str, int]) -> Listener:
        try:
            return Listener(
                address,
                self.cluster_id,
                self.settings.keys,
                self.table,
                self._server,
                self.inbound,
                self._link_count,
            )
        except OSError as error:
            raise LLMException(
                f"cannot listen on {address[0]}:{address[1]}: {os.strerror(error.errno or 0)}",
                status_code=Status.FAILED,
            ) from error
