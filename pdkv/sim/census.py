"""What the simulator is doing in this process, and what this host allows it."""

import os
import socket
import subprocess
import sys
from dataclasses import dataclass

from pdkv import _native
from pdkv.sim import handshake
from pdkv.sim.instance import Instance, live


@dataclass(frozen=True)
class LinkInfo:
    peer: int
    inbound: bool  # whether it was the peer that dialled
    transport: str  # the slowest by which this end reads; the peer's, if this end cannot pull


@dataclass(frozen=True)
class InstanceInfo:
    cluster_id: int
    port: int | None
    profile: str | None
    links: tuple[LinkInfo, ...]
    link_calls: tuple[int, ...]  # the number of clusters in each recent link_clusters
    # Totals over the pulls and probes that succeeded:
    calls: int
    reads: int
    nbytes: int
    modelled_seconds: float


def instances() -> list[InstanceInfo]:
    """Describes this process's live instances, oldest first, without waiting for any call."""
    return [_describe(instance) for instance in live.copy()]


def _describe(instance: Instance) -> InstanceInfo:
    settings = instance.settings
    links = []
    for link in [*instance.links.copy().values(), *instance.leaked]:
        links.append(LinkInfo(link.peer, inbound=link.inbound, transport=link.transport))
    for peer, half in instance.readers.copy().items():
        links.append(LinkInfo(peer, inbound=True, transport=half.transport))
    return InstanceInfo(
        cluster_id=instance.cluster_id,
        port=settings.listen[1] if settings.listen else None,
        profile=settings.profile.name if settings.profile else None,
        links=tuple(links),
        link_calls=tuple(instance.link_calls.copy()),
        calls=instance.calls,
        reads=instance.reads,
        nbytes=instance.nbytes,
        modelled_seconds=instance.modelled_seconds,
    )


def transports() -> dict[str, str]:
    """For each transport, why this host forbids it, or an empty string if it is allowed."""
    reasons = {}
    for name, attempt in (("shm", _try_shm), ("cma", _try_cma), ("tcp", _try_tcp)):
        try:
            attempt()
            reasons[name] = ""
        except (OSError, MemoryError, subprocess.TimeoutExpired) as error:
            reasons[name] = str(error)
    return reasons


def _try_unix() -> None:
    with socket.socket(socket.AF_UNIX) as door:
        door.bind(handshake.unix_address(os.urandom(16)))


def _try_shm() -> None:
    _try_unix()
    _native.allocate_shared(1, False)


# The kernel's Yama module may let a process read its descendants and nothing else. Peers are not
# descendants, so the test is whether a child can read its parent.
_READ_PARENT = """
import ctypes, os, sys
byte = ctypes.c_char()
here = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
there = (ctypes.c_size_t * 2)(int(sys.argv[2]), 1)
one, none = ctypes.c_ulong(1), ctypes.c_ulong(0)
libc = ctypes.CDLL(None, use_errno=True)
if libc.process_vm_readv(int(sys.argv[1]), here, one, there, one, none) != 1:
    sys.exit(os.strerror(ctypes.get_errno()))
"""


def _try_cma() -> None:
    _try_unix()
    address = id(None)  # any readable byte of this process will do
    command = [sys.executable, "-I", "-S", "-c", _READ_PARENT, str(os.getpid()), str(address)]
    child = subprocess.run(command, capture_output=True, text=True, timeout=30)
    if child.returncode:
        raise OSError(
            f"process_vm_readv: {child.stderr.strip() or 'the process was killed'}; it needs "
            "kernel.yama.ptrace_scope=0 or CAP_SYS_PTRACE, and no seccomp rule against it"
        )


def _try_tcp() -> None:
    with socket.create_server(("127.0.0.1", 0)) as door:
        socket.create_connection(door.getsockname(), timeout=5).close()
