"""Naming what the system has refused."""

import contextlib
import errno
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


def _refused(error: BaseException | None) -> str | None:
    while error:
        if isinstance(error, MemoryError):
            return _MEMORY
        if isinstance(error, RuntimeError) and "can't start new thread" in str(error):
            return _THREAD
        if resource := _BY_ERRNO.get(getattr(error, "errno", 0)):
            return resource
        error = error.__cause__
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
