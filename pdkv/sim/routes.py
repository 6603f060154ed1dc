"""How one end comes to read the other's memory: the owner describes it, and the reader opens it.

Either end of a handshake may take either part. The reader tries the transports fastest first, for
each cache, and caches that go the same way share a route. A *lifeline* is the read end of a pipe
that the owner holds while it lives: shm and cma watch it, since neither would notice a death.
"""

import os
import socket
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from pdkv import _native
from pdkv.sim.codes import LLMException
from pdkv.sim.config import TRANSPORTS
from pdkv.sim.handshake import Description
from pdkv.sim.instance import Instance
from pdkv.sim.link import Link, PeerCache
from pdkv.sim.profiles import between_hosts
from pdkv.sim.table import Entry
from pdkv.status import Status

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


@contextmanager
def describe(
    instance: Instance, lifeline: int, connection: socket.socket
) -> Iterator[tuple[Description, list[int]]]:
    """The instance's description, and the descriptors to send with it over this connection."""
    caches = instance.table.entries()
    files: dict[tuple[int, int], int] = {}  # by address and size
    descriptors = []
    try:
        if connection.family == socket.AF_UNIX:
            for entry in caches:
                if entry.accessible:
                    _find_files(entry, files)
            descriptors = [lifeline, *files.values()]
        description = Description(
            cluster_id=instance.cluster_id,
            caches=caches,
            files=list(files),
            listen=instance.settings.listen,
            hixl=instance.settings.hixl,
        )
        yield description, descriptors
    finally:
        for descriptor in files.values():
            os.close(descriptor)


def _find_files(entry: Entry, files: dict[tuple[int, int], int]) -> None:
    """Adds the shared allocations that hold the cache's tensors, each with a new descriptor."""
    for address in entry.addresses:
        if any(start <= address < start + size for start, size in files):
            continue
        found = _native.find_shared(address, entry.size)
        if found:
            descriptor, start, size = found
            files[start, size] = descriptor


class PeerMemory:
    """A peer's description, with the connection and the descriptors that brought it.

    `open_streams` makes the TCP route, and is called only if some cache needs it.
    """

    def __init__(
        self,
        peer: Description,
        connection: socket.socket,
        descriptors: Sequence[int],
        open_streams: Callable[[], _native.Route],
    ) -> None:
        self._peer = peer
        self._connection = connection
        self._descriptors = descriptors
        self._open_streams = open_streams
        self._routes: dict[str, _native.Route] = {}

    def open_link(self, instance: Instance, address: tuple[str, int], *, inbound: bool) -> Link:
        """A link over which `instance` can read the peer. The caller records it or closes it."""
        peer = self._peer
        last_cache_id = instance.table.last_id
        caches = []
        with ExitStack() as undo:
            undo.callback(self._close_routes)
            for entry in peer.caches:
                route = None
                if entry.accessible:
                    route = self._fastest_route(entry, instance.settings.transport, address[1])
                caches.append(PeerCache(entry, _native.Tensors(entry.addresses, entry.size), route))
            undo.pop_all()
        profile = instance.settings.profile
        if profile and peer.listen and instance.host_ip and peer.listen[0] != instance.host_ip:
            profile = between_hosts(profile)
        return Link(
            peer=peer.cluster_id,
            address=address,
            caches=caches,
            routes=self._routes,
            last_cache_id=last_cache_id,
            profile=profile,
            hixl=instance.settings.hixl,
            inbound=inbound,
        )

    def _close_routes(self) -> None:
        for route in self._routes.values():
            route.close()

    def _fastest_route(self, entry: Entry, forced: str | None, port: int) -> _native.Route:
        for transport in [forced] if forced else TRANSPORTS:
            try:
                self._check_reachable(transport, entry)
                if transport not in self._routes:
                    self._routes[transport] = self._open(transport, entry)
                return self._routes[transport]
            except (OSError, MemoryError) as error:
                if transport == "tcp":  # no host forbids it, so this is a failure of the network
                    raise
                reason = error
        raise LLMException(
            f"PDKV_SIM_TRANSPORT={forced} cannot reach port {port}: {reason}",
            status_code=Status.FEATURE_NOT_ENABLED,
        )

    def _check_reachable(self, transport: str, entry: Entry) -> None:
        files = self._peer.files
        if transport != "tcp" and len(self._descriptors) != 1 + len(files):
            raise OSError("the peer is on another host or in another network namespace")
        if transport == "shm":
            for address in entry.addresses:
                if not any(0 <= address - start <= size - entry.size for start, size in files):
                    raise OSError("the peer's cache was not made by KVCache.allocate")

    def _open(self, transport: str, entry: Entry) -> _native.Route:
        if transport == "tcp":
            return self._open_streams()
        lifeline, *descriptors = self._descriptors
        if transport == "cma":
            return _native.open_cma(self._pid(), entry.addresses[0], lifeline)
        files = []
        for descriptor, (address, size) in zip(descriptors, self._peer.files, strict=True):
            files.append((descriptor, address, size))
        return _native.open_shm(files, lifeline)

    def _pid(self) -> int:
        """The peer's pid, from the kernel. It is 0 if the peer is in another pid namespace."""
        raw = self._connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        return int(_CREDENTIALS.unpack(raw)[0])
