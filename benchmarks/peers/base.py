"""What every peer shares: pdkv's pools, block ids, timing and check."""

import contextlib
import ctypes
import os
import signal
import time
from functools import partial

from pdkv.tools.rig.child import Child
from pdkv.tools.rig.pool import Pool
from pdkv.tools.rig.workloads import Side

PULL_TIMEOUT = 60  # seconds
_PR_SET_PDEATHSIG = 1


class End:
    """One end of a transfer, in the engine's own memory.

    A subclass has `describe()` for the source, and `connect(description)` and `pull(src, dst)`
    for the reader.
    """

    def __init__(self, workload, is_source):
        # A stopped process cannot notice that its parent has been killed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        self.side = Side(workload, shared=False)
        self.pool = Pool(self.side).fill() if is_source else Pool(self.side)
        self._ids = zip(self.side.walk(1), self.side.walk(2), strict=True)

    def sample(self, seconds):
        """The time of each pull, from two lists of ids to bytes in place. The last is checked."""
        times, total = [], 0.0
        while total < seconds:
            src, dst = next(self._ids)
            started = time.perf_counter()
            self.pull(src, dst)
            times.append(time.perf_counter() - started)
            total += times[-1]
        self.pool.check(self.side, src, dst, self.side.workload.tokens)
        return times

    def close(self):
        os._exit(0)  # a peer's own teardown may wait for the other end


class PeerPair:
    """Both ends, which are stopped between their turns, because some spin while idle."""

    def __init__(self, stack, kind, workload, env=None, **options):
        self._ends = source, reader = [
            stack.enter_context(
                Child(kind.__name__, partial(kind, workload, is_source, **options), env or {})
            )
            for is_source in (True, False)
        ]
        reader.call(kind.connect, source.call(kind.describe))
        stack.callback(self._signal, signal.SIGCONT)
        self.sample(0.1)

    def _signal(self, number):
        for end in self._ends:
            with contextlib.suppress(ProcessLookupError):
                os.kill(end.pid, number)

    def sample(self, seconds):
        self._signal(signal.SIGCONT)
        times = self._ends[1].call(End.sample, seconds)
        self._signal(signal.SIGSTOP)
        return times
