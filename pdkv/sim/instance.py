"""What one LLMDataDist holds between init and finalize, on either backend."""

import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from pdkv import _native
from pdkv.sim.codes import LLMException
from pdkv.sim.communicators import Communicators
from pdkv.sim.config import Settings
from pdkv.sim.fault_text import parse_faults
from pdkv.sim.faults import Exposure
from pdkv.sim.link import Link
from pdkv.sim.listener import Listener
from pdkv.sim.table import Table
from pdkv.status import Status

MAX_LINKS = 512

live: dict["Instance", None] = {}  # in order of init


class Inbound(NamedTuple):
    """The serving half of a link."""

    transport: str
    bound: int  # the last local cache that was registered before linking


class Instance:
    def __init__(self, cluster_id: int, settings: Settings) -> None:
        self.cluster_id, self.settings = cluster_id, settings
        self.faults = Exposure(cluster_id, parse_faults(os.environ.get("PDKV_SIM_FAULTS", "")))
        self.faults.suffer("init")
        self.outbound: dict[int, Link] = {}
        self.inbound: dict[int, Inbound] = {}
        self._unlinked: list[Link] = []  # those that may still write
        # The library takes this IP for the name of the server. The first link sets it if unset.
        self.identity = settings.listen[0] if settings.listen else ""
        self.communicators = Communicators()
        # The library has one buffer for reading peers' tables, on linking and on a first pull.
        self.table_buffer = threading.Lock()
        # Held to look up a link and to change `outbound`. As in the library, an unlink keeps it
        # while it waits for a running call, and so stalls every other link.
        self.gate = threading.Lock()
        self.link_calls: deque[int] = deque(maxlen=1024)
        self.calls = self.reads = self.nbytes = 0
        self.modelled_seconds = 0.0
        self.closed = False
        self._running = 0
        self._idle = threading.Condition()
        self.server = _native.Server()
        self.table = Table(self.server, Status.PARAM_INVALID if settings.hixl else Status.FAILED)
        self._listener = self._listen(settings.listen) if settings.listen else None
        live[self] = None

    def close(self) -> None:
        """Waits for running calls. Peers are not told."""
        with self._idle:
            self.closed = True
            self._idle.wait_for(lambda: not self._running)
        if self._listener:
            self._listener.close()
        with self.gate:
            while self.outbound:
                self.outbound.popitem()[1].close()
        self._close_unlinked()
        self.server.stop()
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

    def unregister(self, cache_id: int) -> None:
        if self.table.owns_memory(cache_id) and cache_id <= self.last_bound():
            raise LLMException(
                f"a link still uses the memory of cache {cache_id}: unlink first, or just finalize",
                status_code=self.table.refusal,
            )
        self._close_unlinked()  # the caller may now free the memory
        self.table.remove(cache_id)

    def last_bound(self) -> int:
        """The id of the last cache that was registered before any of the present links."""
        outbound, inbound = self.outbound.copy().values(), self.inbound.copy().values()
        return max([0, *(link.bound for link in outbound), *(half.bound for half in inbound)])

    def knows(self, peer: int) -> bool:
        return peer in self.inbound

    def admit(self, reader: int, transport: str) -> str:
        """Records the serving half of a link, or returns why not."""
        if self._link_count() >= MAX_LINKS:
            return f"it already has {MAX_LINKS} links"
        self.inbound[reader] = Inbound(transport, self.table.last_id)
        return ""

    def dismiss(self, reader: int) -> None:
        """The reader has unlinked, or is linking anew."""
        self.inbound.pop(reader, None)

    def record(self, link: Link) -> None:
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

    def remove(self, peer: int) -> Link | None:
        """Waits for the link's running call, and takes its record away. The caller holds `gate`."""
        link = self.outbound.get(peer)
        if link is not None:
            link.refuse_calls()
            del self.outbound[peer]
        return link

    def keep_until_closed(self, link: Link) -> None:
        """The caller holds `gate`."""
        self._unlinked = [*(each for each in self._unlinked if not each.closed), link]

    def _close_unlinked(self) -> None:
        for link in self._unlinked:
            link.close()

    def _link_count(self) -> int:
        return len(self.outbound) + len(self.inbound)

    def _listen(self, address: tuple[str, int]) -> Listener:
        try:
            return Listener(address, self)
        except OSError as error:
            raise LLMException(
                f"cannot listen on {address[0]}:{address[1]}: {os.strerror(error.errno or 0)}",
                status_code=Status.FAILED,
            ) from error
