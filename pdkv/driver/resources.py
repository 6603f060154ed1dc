"""Turns the system's refusal of a thread, a descriptor or memory into an error that names it."""

import contextlib
import errno
import os
import threading
import time
from collections.abc import Iterator

from pdkv.errors import PdkvError
from pdkv.pump.device_thread import DeviceThread
from pdkv.status import Status

_DESCRIPTORS = "file descriptors; raise `ulimit -n`"
_MEMORY = "memory; raise `ulimit -v` or the container's limit, or lower staging_bytes"
_THREAD = "a thread; raise `ulimit -u`, the container's pids limit, or `ulimit -v` for its stack"
_BY_ERRNO = {
    errno.EMFILE: _DESCRIPTORS,
    errno.ENFILE: "file descriptors; raise fs.file-max",
    errno.ENOMEM: _MEMORY,
    errno.ENOBUFS: _MEMORY,
    errno.EFBIG: "shared memory; raise `ulimit -f`, or lower staging_bytes",
}

_ZEROMQ_THREADS = 2  # one for its I/O, and one that disposes of closed sockets
_ZEROMQ_DESCRIPTORS = 16  # a context and its first socket take 6; the rest is a margin
_REAPING_SECONDS = 1.0


def check_room_for_zeromq() -> None:
    """Raise an ordinary error now, where starting a ZeroMQ context would abort the process.

    libzmq asserts that it gets its threads and their epoll descriptors, so no caller can catch a
    refusal. Nor can the room be calculated: the limits on threads are shared by all the processes
    of a user or a container. So this takes what ZeroMQ is about to take, and gives it back.
    """
    with contextlib.ExitStack() as held:
        for _ in range(_ZEROMQ_DESCRIPTORS):
            held.callback(os.close, os.eventfd(0))
        for _ in range(_ZEROMQ_THREADS):
            held.enter_context(_idle_thread())


@contextlib.contextmanager
def _idle_thread() -> Iterator[None]:
    """Holds a thread, and so also the memory for its stack, until the block ends."""
    finished = threading.Event()
    thread = DeviceThread("pdkv-trial", "cpu", finished.wait)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
        # A joined thread counts against the limits until the kernel has reaped it, which only its
        # entry in /proc shows. With no room to spare, ZeroMQ would be refused in that moment.
        deadline = time.monotonic() + _REAPING_SECONDS
        while os.path.exists(f"/proc/self/task/{thread.native_id}") and time.monotonic() < deadline:
            time.sleep(0.0001)


@contextlib.contextmanager
def naming_refusals() -> Iterator[None]:
    """An error that a lack of some resource has caused becomes a PdkvError that says so."""
    try:
        yield
    except Exception as error:
        if resource := _refused_resource(error):
            status = Status.OUT_OF_MEMORY if resource is _MEMORY else Status.FAILED
            raise PdkvError(f"the system refused {resource}", status=status) from error
        raise


def _refused_resource(error: BaseException | None) -> str | None:
    """The resource whose lack caused `error` or an error behind it, with the remedy."""
    while error:
        if isinstance(error, MemoryError):
            return _MEMORY
        if isinstance(error, RuntimeError) and "can't start new thread" in str(error):
            return _THREAD
        if isinstance(error, OSError) and error.errno == errno.EAGAIN:  # from pthread_create
            return _THREAD
        if resource := _BY_ERRNO.get(getattr(error, "errno", 0)):
            return resource
        error = error.__cause__ or error.__context__
    return None
