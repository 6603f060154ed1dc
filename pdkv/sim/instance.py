"""What one LLMDataDist holds between init and finalize: its caches, and its records of links.

A record is one of two kinds. A `Link` can be pulled over. A `ServingHalf` only notes that a peer
reads from here, which in the one-sided mode takes no work at this end. How records come and go
depends on the backend: see backends.py.
"""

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
from pdkv.sim.table import Table
from pdkv.status import Status

MAX_LINKS = 512

live: dict["Instance", None] = {}  # in order of init


class ServingHalf(NamedTuple):
    """The record of a link over which only the peer can pull."""

    transport: str
    handshake: bytes  # the link's name, as in Request
    last_cache_id: int  # the link uses the local memory that was registered up to this cache


class Instance:
    def __init__(self, cluster_id: int, settings: Settings) -> None:
        self.cluster_id = cluster_id
        self.settings = settings
        self.faults = Exposure(cluster_id, parse_faults(os.environ.get("PDKV_SIM_FAULTS", "")))
        self.faults.suffer("init")
        self.server = _native.Server()
        self.table = Table(self.server, Status.PARAM_INVALID if settings.hixl else Status.FAILED)

        self.links: dict[int, Link] = {}  # by the peer's cluster id, as is the next
        self.readers: dict[int, ServingHalf] = {}
        self.leaked: list[Link] = []  # overwritten in `links`, so that no unlink can find them
        self._unlinked: list[Link] = []  # removed, but their late bytes may still land
        # Held to look up a link and to change `links`. As in the library, an unlink keeps it while
        # it waits for a running call, and so stalls every other link.
        self.links_lock = threading.Lock()
        # The library has one buffer for reading peers' tables, on linking and on a first pull.
        self.table_buffer = threading.Lock()
        self.communicators = Communicators()
        # The library tells hosts apart by this IP. Without a listener, the first link sets it.
        self.host_ip = settings.listen[0] if settings.listen else ""

        # What census.py reports.
        self.link_calls: deque[int] = deque(maxlen=1024)
        self.calls = 0
        self.reads = 0
        self.nbytes = 0
        self.modelled_seconds = 0.0

        self.closed = False
        self._running = 0  # calls to link or unlink
        self._idle = threading.Condition()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keeps the instance open during a call to link or unlink."""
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

    def stop_calls(self) -> None:
        """Refuses new calls, and waits for those that are linking or unlinking."""
        with self._idle:
            self.closed = True
            self._idle.wait_for(lambda: not self._running)

    def release(self) -> None:
        """Stops serving, and closes every link once its running pull has returned."""
        self.server.stop()
        with self.links_lock:
            for link in [*self.links.values(), *self.leaked]:
                link.close()
            self.links.clear()
            self.leaked.clear()
        self._close_unlinked()
        self.table.clear()

    def unregister(self, cache_id: int) -> None:
        if self.table.owns_memory(cache_id) and cache_id <= self.last_cache_in_use():
            raise LLMException(
                f"a link still uses the memory of cache {cache_id}: unlink first, or just finalize",
                status_code=self.table.refusal,
            )
        self._close_unlinked()  # the caller may now free the memory
        self.table.remove(cache_id)

    def last_cache_in_use(self) -> int:
        """The highest id of a cache whose memory some link uses, or 0."""
        records: list[Link | ServingHalf] = [*self.leaked]
        records += self.links.copy().values()
        records += self.readers.copy().values()
        return max((record.last_cache_id for record in records), default=0)

    def read_table_on_linking(self, link: Link) -> None:
        """The library reads the head of the peer's table. Here that can only wait, or fail."""
        with self.table_buffer:
            self.faults.suffer("table", link.peer, link.port)

    def knows(self, peer: int) -> bool:
        """Whether this end has its half of a link over which the peer reads."""
        return peer in self.readers

    def add_reader(self, peer: int, transport: str, handshake: bytes) -> None:
        self._check_room()
        self.readers[peer] = ServingHalf(transport, handshake, self.table.last_id)

    def drop_reader(self, peer: int) -> None:
        """Removes this end's half of the peer's link: the peer has unlinked, or is linking anew."""
        self.readers.pop(peer, None)

    def add_link(self, link: Link) -> None:
        """As in the library, a record that appeared while this link was being made is leaked."""
        with self.links_lock:
            self._check_room()
            if link.peer in self.links:
                self.leaked.append(self.links[link.peer])
            self.links[link.peer] = link

    def remove_link(self, peer: int) -> Link | None:
        """Waits for the link's running call, and takes its record away. Needs `links_lock`."""
        link = self.links.get(peer)
        if link is not None:
            link.refuse_calls()
            del self.links[peer]
            self._unlinked = [each for each in self._unlinked if not each.closed] + [link]
        return link

    def _close_unlinked(self) -> None:
        for link in self._unlinked:
            link.close()

    def _check_room(self) -> None:
        if len(self.links) + len(self.readers) + len(self.leaked) >= MAX_LINKS:
            raise LLMException(
                f"cluster {self.cluster_id} already has {MAX_LINKS} links",
                status_code=Status.LINK_FAILED,
            )
