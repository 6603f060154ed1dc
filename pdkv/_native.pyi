"""The CPU data plane, built from csrc/. Whatever copies or waits releases the GIL.

Addresses and sizes are in bytes. Descriptors that are passed in stay the caller's.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

def allocate_shared(nbytes: int, populate: bool) -> NDArray[np.uint8]:
    """Zeroed, 2 MiB aligned memory that peers can map. Unless populated, it is free until used."""

def find_shared(address: int, size: int, /) -> tuple[int, int, int] | None:
    """The shared allocation that holds a range: a new descriptor, its address and its size."""

def is_mapped(address: int, size: int, /) -> bool: ...
def mark_blocks(marks: bytearray, blocks: Sequence[int], value: bool) -> int:
    """Sets each block's byte, all or none, and gives -1; or the position of the first block that
    is out of range or already so marked. TypeError unless all are plain ints. It keeps the GIL.
    """

def ring(eventfd: int, /) -> None:
    """Adds one. Unlike os.eventfd_write it keeps the GIL, which could take 5 ms to get back."""

def post(inbox: deque[Any], work: object, eventfd: int, /) -> None:
    """Appends, and rings if the inbox was empty. No signal handler can run between the two."""

def wait_for_news(epoll: int, awake_us: int, milliseconds: int, /) -> list[int]:
    """The descriptors that have news. It polls for the first `awake_us`, yielding its core."""

def make_timer() -> int:
    """A descriptor that becomes readable when the time that was last set has passed."""

def set_timer(fd: int, nanoseconds: int, /) -> None: ...

class ZeroMQ:
    """Calls on the address of one of pyzmq's sockets. They keep the GIL, and never block."""

    def __init__(self, path: str, /) -> None:
        """`path` is pyzmq's compiled module."""

    def send(self, socket: int, peer: bytes, frame: bytes, /) -> None: ...
    def receive(self, socket: int, limit: int, /) -> tuple[list[tuple[bytes, bytes]], bool]:
        """The waiting messages of two parts, and whether the socket was then found empty."""

def copy_kernel() -> str:
    """The kernel chosen for this CPU: avx2, neon or portable."""

def copy_tokens(
    gather: bool,
    staging: int,
    items: Sequence[tuple[int, int, int, int, int, int]],
    blocks: Sequence[int],
    block_size: int,
    first: int,
    count: int,
) -> None:
    """Gathers tokens into staging, or scatters them from it. The caller checks the bounds.

    An item is (address, block_stride, token_stride, head_stride, heads, width). Staging holds the
    items one after another, each packed as [count, heads, width].
    """

def memcpy_blocks(
    sources: Sequence[int],
    destinations: Sequence[int],
    page_bytes: Sequence[int],
    src_blocks: Sequence[int],
    dst_blocks: Sequence[int],
) -> None:
    """One libc memcpy for each block of each tensor, on this thread: the benchmarks' baseline."""

class Tensors:
    def __init__(self, addresses: Sequence[int], size: int, /) -> None: ...

class Plan:
    """The merged reads of one call, with every bound checked."""

    @property
    def nbytes(self) -> int: ...
    @property
    def reads(self) -> int: ...
    def run_sizes(self) -> list[int]:
        """The size of each read from one tensor."""

    def fill(self, value: int, /) -> None:
        """Sets every byte of the destination."""

def plan_blocks(
    source: Tensors,
    src_tensors: tuple[int, int],
    destination: Tensors,
    dst_tensors: tuple[int, int],
    src_blocks: Sequence[int],
    dst_blocks: Sequence[int],
    block_bytes: int,
) -> Plan:
    """Tensors are selected as (first, count). Raises ValueError for anything out of range."""

def plan_bytes(
    source: Tensors,
    src_tensors: tuple[int, int],
    destination: Tensors,
    dst_tensors: tuple[int, int],
    src_offset: int,
    dst_offset: int,
    size: int,
    /,
) -> Plan: ...

class Route:
    """One transport to one peer, for one call at a time."""

    def read(self, plan: Plan, begin: int, end: int, timeout: float, at_least: float, /) -> None:
        """Reads bytes [begin, end) of the plan, taking `at_least` seconds. Raises OSError."""

    def close(self) -> None: ...

def open_shm(files: Sequence[tuple[int, int, int]], lifeline: int, /) -> Route:
    """`files` are the peer's answers from find_shared. The lifeline is a pipe that it holds."""

def open_cma(pid: int, probe: int, lifeline: int, /) -> Route:
    """Raises OSError unless the kernel lets this process read the peer's byte at `probe`."""

def open_tcp(sockets: Sequence[int], /) -> Route:
    """Takes two sockets, one for each thread of a large read."""

class Server:
    """Answers the reads of TCP routes, inside the exposed (address, size) regions."""

    def expose(self, regions: Sequence[tuple[int, int]], /) -> None: ...
    def serve(self, socket: int, /) -> None: ...
    def stop(self) -> None: ...
