"""Naming what the system has refused."""

import contextlib
import errno
import mmap
import os
import threading
import time
from collections.abc import Iterator

from pdkv.errors import PdkvError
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


# What ZeroMQ takes as it starts, with room to spare.
_ZEROMQ_THREADS, _ZEROMQ_DESCRIPTORS, _ZEROMQ_BYTES = 2, 16, 16 << 20
_THREAD_BYTES = 16 << 20


def start(thread: threading.Thread) -> None:
    """Python waits for ever for a thread that gets its stack, and then no more memory."""
    try:
        mmap.mmap(-1, _THREAD_BYTES, flags=mmap.MAP_PRIVATE).close()
    except OSError as error:
        raise RuntimeError("no memory for a new thread") from error
    thread.start()


def make_sure_of_room() -> None:
    """ZeroMQ aborts the process if it is refused a thread, its pollers or memory. So ask first."""
    finished, threads = threading.Event(), []
    try:
        with contextlib.ExitStack() as stack:
            stack.callback(finished.set)
            for _ in range(_ZEROMQ_DESCRIPTORS):
                stack.callback(os.close, os.eventfd(0))
            stack.enter_context(mmap.mmap(-1, _ZEROMQ_BYTES, flags=mmap.MAP_PRIVATE))
            for _ in range(_ZEROMQ_THREADS):
                thread = threading.Thread(target=finished.wait, name="pdkv-trial", daemon=True)
                start(thread)
                threads.append(thread)
    finally:
        deadline = time.monotonic() + 1
        for thread in threads:
            thread.join()
            # It counts against the limits until the kernel has reaped it.
            task = f"/proc/self/task/{thread.native_id}"
            while os.path.exists(task) and time.monotonic() < deadline:
                time.sleep(0.0001)


def _refused(error: BaseException | None) -> str | None:
    while error:
        if isinstance(error, MemoryError):
            return _MEMORY
        if isinstance(error, RuntimeError) and "can't start new thread" in str(error):
            return _THREAD
        if isinstance(error, OSError) and error.errno == errno.EAGAIN:  # pthread_create's
            return _THREAD
        if resource := _BY_ERRNO.get(getattr(error, "errno", 0)):
            return resource
        error = error.__cause__ or error.__context__
    return None


@contextlib.contextmanager
def naming_refusals() -> Iterator[None]:
    """An error that a lack of some resource has caused becomes a PdkvError that says so."""
    try:
        yield
    except Exception as error:
        if resource := _refused(error):
            status = Status.OUT_OF_MEMORY if resource is _MEMORY else Status.FAILED
            raise PdkvError(f"the system refused {resource}", status=status) from error
        raise
