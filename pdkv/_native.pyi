"""The pump, the control sockets and the simulator's transports, built from csrc/.

Whatever copies or waits releases the GIL. Addresses and sizes are in bytes. Descriptors that are
passed in stay the caller's.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, type_check_only

import numpy as np
from numpy.typing import NDArray

from pdkv.cache.layout import Selection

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
    """Signals the eventfd. os.eventfd_write lets go of the GIL, and may wait 5 ms to regain it."""

def post(inbox: deque[Any], work: object, eventfd: int, /) -> None:
    """Appends `work`, and rings if `inbox` was empty. No signal handler can run between the two."""

def make_timer() -> int:
    """A descriptor that becomes readable when the time that was last set has passed."""

def set_timer(fd: int, nanoseconds: int, /) -> None: ...
def copy_kernel() -> str:
    """The kernel chosen for this CPU: avx2, neon or portable."""

def sort_pairs(src: Sequence[int], dst: Sequence[int], /) -> tuple[list[int], list[int], int]:
    """The pairs (src[i], dst[i]) in order, and the number of runs in which both step by one."""

def memcpy_blocks(
    sources: Sequence[int],
    destinations: Sequence[int],
    page_bytes: Sequence[int],
    src_blocks: Sequence[int],
    dst_blocks: Sequence[int],
) -> None:
    """One libc memcpy for each block of each tensor, on this thread: the benchmarks' baseline."""

_Frames = list[tuple[bytes, bytes]]  # each with the peer that it is from or for

class Sockets:
    """An endpoint's two ROUTER sockets, shared with the pump. See csrc/driver/sockets.h."""

    def __init__(
        self, path: str, server: tuple[int, int], client: tuple[int, int], epoll: int, /
    ) -> None:
        """`path` is pyzmq's compiled module. A socket is its address and its descriptor."""

    @property
    def bell(self) -> int:
        """The descriptor that stands for the news of the reader's pump, and for nothing else."""

    def wait(self, milliseconds: int, /) -> list[int]:
        """The descriptors that have news for Python. Only this call lets go of the GIL."""

    def dial(self, address: str, name: str, options: Sequence[tuple[int, bytes]], /) -> None: ...
    def hang_up(self, address: str, /) -> None: ...
    def request(self, address: str, frame: bytes, /) -> None: ...
    def reply(self, sender: bytes, frame: bytes, /) -> None: ...
    def requests(self, unchecked: bool, /) -> list[tuple[bytes, str, bytes]]:
        """Each frame that has come to the server socket, as (sender, its host, frame)."""

    def replies(self, unchecked: bool, /) -> _Frames: ...
    def close(self) -> None: ...

class Gate:
    """Admits only some hosts to a port that this process listens on. See csrc/driver/gate.h."""

    def __init__(self, host: str, port: int, /) -> None: ...
    def admit(self, hosts: Sequence[str], /) -> None: ...
    def let_go(self) -> None: ...

class Copier:
    """See csrc/pump/copier.h. It works on the calling thread, until it is given one of its own.

    It raises ValueError for a selection outside the cache, MemoryError for a failure that may be
    tried again, and OSError for any other.
    """

    def copy(self, selection: Selection, offset: int, *, gather: bool) -> None: ...
    def zero(self, selections: Iterable[Selection], /) -> None: ...
    def digest(self, selection: Selection, /) -> bytes: ...
    def fetch(self, selections: Iterable[Selection], /) -> list[bytes]:
        """The bytes of each selection's stream. They are copied to the host with no operator."""

    def use_thread(self) -> None:
        """From now on, queue all work for the thread that calls `serve`."""

    def serve(self) -> None:
        """Runs the queued work on this thread, until `close`."""

    def close(self) -> None: ...

_Places = Sequence[tuple[object, ...]]  # as in pdkv/pump/places.py
_Memory = tuple[int, int, object, object | None]  # as in pdkv/pump/workspace.py

def host_copier(cache: _Places, staging: int, staging_bytes: int, /) -> Copier: ...
def digest_piece_bytes(cache: _Places, /) -> int: ...
def device_copier(
    *,
    path: str,
    cache: _Places,
    allocations: Sequence[_Memory],
    staging: _Memory,
    zeroes: _Memory,
    piece: _Memory,
    scratch: _Memory,
    scratch_longs: object,
    index: object,
    host_index: object,
    host_bytes: object,
    host_numbers: tuple[int, int],
    work: _Memory | None,
    floats: Sequence[tuple[object, ...]],
    host_table: int,
    stream_wait: tuple[int, int],
    window: int,
) -> Copier:
    """See csrc/pump/device_copier.h. It takes over the tensors' handles."""

class Read:
    """A call for the library. csrc/pump/reader.h explains its fields, and those of WaveEnd."""

    call: int
    cluster: int
    waves: list[int]
    there: int
    here: int
    units: int
    unit: int

class WaveEnd:
    wave: int
    code: int
    message: str
    call_failed: bool
    unsettled: bool
    touched: bool
    calls: int
    nbytes: int
    queued: float
    staging: float
    timed_bytes: int
    timed_seconds: float
    link_seconds: float

class Work:
    number: int
    link: int
    copy: bool
    seconds: float
    first_read: bool

@type_check_only
class Half:
    """Either half of the pump. csrc/pump/rank.h and reader.h say what each call means.

    Its methods keep the GIL. The extension also has a `Stepped` class for each half, with no thread
    and no clock, which only tests/simulation uses.
    """

    def staging_used(self) -> int: ...
    def fault(self) -> str | None: ...
    def running(self) -> list[Work]: ...

@type_check_only
class RankHalf(Half):
    def forget(self, reader: int, /) -> None: ...
    def retire(self) -> None: ...

@type_check_only
class ReaderHalf(Half):
    def open_link(
        self,
        link: int,
        *,
        cluster: int,
        address: str,
        staging_bytes: int,
        cell_bytes: int,
        siblings: int,
    ) -> None: ...
    def close_link(self, link: int, /) -> None: ...
    def resume_link(self, link: int, /) -> None: ...
    def forget_link(self, link: int, /) -> None: ...
    def start_direct(
        self, link: int, wave: int, nbytes: int, shape: int, call_bytes: int, overlaps: bool, /
    ) -> None: ...
    def start_staged(
        self,
        link: int,
        wave: int,
        theirs: Selection,
        mine: Selection,
        range_bytes: int,
        overlaps: bool,
        /,
    ) -> None: ...
    def stop(self, link: int, wave: int, /) -> None: ...
    def take_ends(self) -> list[WaveEnd]: ...
    def has_ends(self) -> bool: ...
    def can_read(self) -> bool: ...
    def touched(self, link: int, wave: int, /) -> bool: ...
    def room(self, links: Sequence[int], /) -> int: ...

class RankPump(RankHalf):
    def __init__(self, copier: Copier, cluster: int, area: tuple[int, int], /) -> None:
        """`area` is the staging area's bytes, and those of one cell."""

    def attach(self, sockets: Sockets, /) -> None: ...
    def close(self) -> None: ...

class ReaderPump(ReaderHalf):
    def __init__(
        self,
        copier: Copier,
        cluster: int,
        area: tuple[int, int],
        call_timeout: float,
        most_links: int,
        /,
    ) -> None: ...
    def attach(self, sockets: Sockets, /) -> None: ...
    def close(self) -> None: ...
    def take_read(self) -> Read | None:
        """The next call to make, if any. If there is more to do, it wakes another thread."""

    def finish_read(self, call: int, code: int, message: bytes, unsettled: bool, /) -> Read | None:
        """Ends a call, and gives the next as `take_read` does. After None, check `has_ends`."""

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
