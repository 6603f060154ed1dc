"""An agent in a process of its own, so that it can be killed, frozen or given another clock."""

import functools
import time
from operator import attrgetter, methodcaller

from pdkv.tools.rig import child

_ENV = {"OPENBLAS_NUM_THREADS": "1"}  # or NumPy starts a thread for each core in every child


class Remote:
    """`make(*args, **kwargs)` in the rig's `Child`. Calling a method here runs it there.

    `prefix` is a command that runs the process, and `installed` is a directory with an earlier
    build of pdkv. Leaving the `with` block kills the process.
    """

    def __init__(self, make, *args, clock_offset=0, prefix=(), env=None, installed=None, **kwargs):
        start = functools.partial(_start, functools.partial(make, *args, **kwargs), clock_offset)
        self.process = child.Child(
            make.__name__, start, env=_ENV | (env or {}), prefix=prefix, build=installed
        )
        self.freeze = self.process.freeze
        self.thaw = self.process.thaw
        self.kill = self.process.kill

    @functools.cached_property
    def address(self):
        """Waits for the start. The constructor does not, so that several can start at once."""
        return self.process.run(attrgetter("address"))

    def __getattr__(self, name):
        def forward(*args, **kwargs):
            assert self.address  # fetched now, so that a test still has it after a kill
            return self.process.run(methodcaller(name, *args, **kwargs))

        return forward

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.process.pipe.close()


def _start(make, clock_offset):
    child.die_with_parent()
    if clock_offset:
        for name in ("monotonic", "perf_counter", "time"):
            setattr(time, name, functools.partial(_shifted, getattr(time, name), clock_offset))
    return make().__enter__()


def _shifted(clock, seconds):
    return clock() + seconds
