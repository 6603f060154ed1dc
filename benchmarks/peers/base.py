"""What every peer shares: the rig's caches, block ids, timing and check."""

import os
import time
from functools import partial

from pdkv.tools.rig.child import Child, die_with_parent
from pdkv.tools.rig.workloads import Side, routes

PULL_TIMEOUT = 60  # seconds


class End:
    """One end of a transfer, in the engine's own memory.

    A subclass has `describe()` for the source, and `connect(description)` and `pull(src, dst)`
    for the reader.
    """

    def __init__(self, workload, is_source):
        die_with_parent()
        self.side = Side(workload, shared=False)
        self.kv = self.side.allocate()
        if is_source:
            self.kv.fill()
        self.tensors = [tensor.raw for tensor in self.kv.tensors]
        self._routes = routes(self.side, self.side)

    def sample(self, seconds):
        """Pull for about `seconds`, check the last pull, and return the time of each."""
        times = []
        total = 0.0
        while total < seconds:
            src, dst = next(self._routes)
            started = time.perf_counter()
            self.pull(src, dst)
            times.append(time.perf_counter() - started)
            total += times[-1]
        self.kv.check(src, dst)
        return times

    def close(self):
        os._exit(0)  # a peer's own teardown may wait for the other end


class PeerPair:
    """Both ends of a peer. They are frozen between their samples, because some spin while idle."""

    def __init__(self, stack, kind, workload, env=None, **options):
        def start(*, is_source):
            make = partial(kind, workload, is_source=is_source, **options)
            return stack.enter_context(Child(kind.__name__, make, env=env or {}))

        self._source = start(is_source=True)
        self._reader = start(is_source=False)
        self._reader.run(kind.connect, self._source.run(kind.describe))
        stack.callback(self._thaw)
        self.sample(0.1)

    def _thaw(self):
        self._source.thaw()
        self._reader.thaw()

    def sample(self, seconds):
        self._thaw()
        times = self._reader.run(End.sample, seconds)
        self._source.freeze()
        self._reader.freeze()
        return times
