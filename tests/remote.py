"""An agent in a process of its own, so that it can be killed, frozen or given another clock."""

import ctypes
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from multiprocessing.connection import Connection

from tests import ROOT

_PR_SET_PDEATHSIG = 1


def paths_without_site():
    """The environment in which `python -S` still finds the tests and every package."""
    return {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}


class Child:
    """`python -m module`, after the words of `prefix`, with a pipe to it.

    With `installed`, it imports the pdkv in that directory, and not this checkout's.
    """

    def __init__(self, module, prefix=(), env=None, installed=None):
        self.pipe, theirs = multiprocessing.Pipe()
        python = [sys.executable]
        if installed:  # an editable install is found through `site`, ahead of any path
            python.append("-S")
            env = paths_without_site() | (env or {})
        with theirs:
            self.process = subprocess.Popen(
                [*prefix, *python, "-m", module, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                cwd=installed or ROOT,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"} | (env or {}),
            )

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.pipe.close()


def pipe_to_parent():
    """For a Child's module. Even a frozen child then dies with its parent."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    return Connection(int(sys.argv[1]))


class Remote(Child):
    """`make(*args, **kwargs)` in another process. Calling a method here calls it there."""

    def __init__(self, make, *args, clock_offset=0, prefix=(), env=None, installed=None, **kwargs):
        super().__init__("tests.remote", prefix, env, installed)
        self.pipe.send((clock_offset, make, args, kwargs))

    @functools.cached_property
    def address(self):
        """It waits for the start, so that several can start at once."""
        return self._answer()

    def __getattr__(self, name):
        def call(*args, **kwargs):
            assert self.address
            self.pipe.send((name, args, kwargs))
            return self._answer()

        return call

    def _answer(self):
        value = self.pipe.recv()
        if isinstance(value, Exception):
            raise value
        return value


def _shift_clocks(seconds):
    for name in ("monotonic", "perf_counter", "time"):
        setattr(time, name, lambda clock=getattr(time, name): clock() + seconds)  # noqa: B008


def _serve():
    pipe = pipe_to_parent()
    clock_offset, make, args, kwargs = pipe.recv()
    _shift_clocks(clock_offset)
    with make(*args, **kwargs) as agent:
        pipe.send(agent.address)
        while True:
            name, args, kwargs = pipe.recv()
            try:
                value = getattr(agent, name)(*args, **kwargs)
            except Exception as error:
                value = error
            pipe.send(value)


if __name__ == "__main__":
    _serve()
