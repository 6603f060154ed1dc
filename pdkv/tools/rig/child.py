"""Runs an object in a child process, and its methods on request.

The transfer library allows one instance in a process, and a test of a failure needs a process that
it can kill or freeze. So each engine lives in a child. The parent pickles a function and its
arguments into a socket pair, and the child pickles the result back. Only a parent and its own child
use pickle; `roles.py` talks to other hosts, in JSON.

A child may import pdkv from an earlier build, to be compared with this one. It still takes
`pdkv.tools` from this build. pdkv's classes may have moved between the two, and pickle names a
class by its module, so send such a child only plain values and the rig's own.
"""

import contextlib
import ctypes
import faulthandler
import os
import re
import signal
import socket
import subprocess
import sys
import time
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from pdkv import PdkvError

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

_GRACE_SECONDS = 10.0  # for a child to close its object, before it is killed
_ANSWER_SECONDS = 1800.0  # a first answer may include the download of a model
_DYING_SECONDS = 10.0  # a process that is stuck in a device's driver may outlast SIGKILL
_STACK_SECONDS = 1.0  # for a child to write its threads' stacks
_PR_SET_PDEATHSIG = 1

_SET_PATH = "import sys; sys.path[:] = sys.argv[3:]"
_USE_THESE_TOOLS = (
    "import types; tools = sys.modules['pdkv.tools'] = types.ModuleType('pdkv.tools'); "
    f"tools.__path__ = [{str(Path(__file__).parents[1])!r}]"
)
_ENTER = "from pdkv.tools.rig.child import enter; enter()"


class ChildProcess:
    """A new interpreter that runs `main(pipe)`. `self.pipe` is the other end of that pipe.

    `prefix` is a command that runs the interpreter, such as `nsenter`. `build` is a directory in
    which an earlier pdkv is installed.
    """

    def __init__(
        self,
        main: Callable[[Connection], object],
        *,
        env: Mapping[str, str] = {},
        prefix: Sequence[str] = (),
        build: Path | None = None,
    ) -> None:
        if build:
            # -S skips `site`, whose hook for an editable install would take priority over the path.
            options = ["-S", "-c", f"{_SET_PATH}; {_USE_THESE_TOOLS}; {_ENTER}"]
            path = [str(build), *sys.path]
        else:
            options = ["-c", f"{_SET_PATH}; {_ENTER}"]
            path = sys.path
        ours, theirs = socket.socketpair()
        self._stacks = os.memfd_create("stacks")  # which the child writes if it crashes or hangs
        weakref.finalize(self, os.close, self._stacks)
        with theirs:
            descriptors = theirs.fileno(), self._stacks
            self._process = subprocess.Popen(
                [*prefix, sys.executable, *options, *map(str, descriptors), *path],
                stdin=subprocess.DEVNULL,
                stdout=2,  # whatever a library prints must not mix with a command's JSON
                env={**os.environ, **env},
                pass_fds=descriptors,
                start_new_session=True,  # so that Ctrl-C reaches only the parent
            )
        self.pid = self._process.pid
        self._killed = False
        self.pipe = Connection(ours.detach())
        self.pipe.send(main)

    def freeze(self) -> None:
        """Stop the process, and wait until it has stopped."""
        self._process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self._killed = True
        self._process.kill()
        self._wait(_DYING_SECONDS)

    def _wait(self, seconds: float) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode

    def _whereabouts(self) -> str:
        """The call that each thread is in or waits in, if the child has written its stacks."""
        text = os.pread(self._stacks, 1 << 20, 0).decode(errors="replace")
        places = []
        for stack in text.split("\n\n"):
            for file, line, name in re.findall(r'([^/"]+)", line (\d+) in (\S+)', stack):
                if file != "threading.py":
                    places.append(f"{name} ({file}:{line})")
                    break
        return f"; it was in {', '.join(dict.fromkeys(places))}" if places else ""


class Child(ChildProcess, Generic[T]):
    """Holds the object that `make()` returns. Use it in a `with` block.

    The constructor does not wait for `make()`, so several children can start at once. When the
    block ends or the parent dies, the child sees the pipe close, closes its object and exits.
    """

    def __init__(
        self,
        name: str,
        make: Callable[[], T],
        *,
        env: Mapping[str, str] = {},
        prefix: Sequence[str] = (),
        build: Path | None = None,
        patience: float = _ANSWER_SECONDS,
    ) -> None:
        super().__init__(_serve, env=env, prefix=prefix, build=build)
        self.pipe.send(make)
        self._name = name
        self._patience = patience
        self._ready = False

    def wait_ready(self) -> None:
        """Wait until the object has been made."""
        if not self._ready:
            self._answer()
            self._ready = True

    def run(
        self, method: Callable[Concatenate[T, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Run `method(the_object, ...)` in the child. Any failure there is a PdkvError here."""
        self.wait_ready()
        with contextlib.suppress(OSError):  # if the child has died, _answer() says so
            self.pipe.send((method, args, kwargs))
        answer: R = self._answer()
        return answer

    def _answer(self) -> Any:
        try:
            if not self.pipe.poll(self._patience):
                self._process.send_signal(signal.SIGUSR1)
                time.sleep(_STACK_SECONDS)
                raise PdkvError(
                    f"the {self._name} process (pid {self.pid}) has not answered in "
                    f"{self._patience:g} s{self._whereabouts()}"
                )
            answer = self.pipe.recv()
        except (EOFError, OSError):
            raise self._death() from None
        if isinstance(answer, PdkvError):
            raise answer
        return answer

    def _death(self) -> PdkvError:
        code = self._wait(_DYING_SECONDS)
        if code is None:
            return PdkvError(f"the {self._name} process (pid {self.pid}) is stuck as it exits")
        how = f"exited with code {code}" if code >= 0 else f"died: {signal.strsignal(-code)}"
        hint = "; the host may be out of memory" if code == -signal.SIGKILL else self._whereabouts()
        return PdkvError(f"the {self._name} process (pid {self.pid}) {how}{hint}")

    def __enter__(self) -> "Child[T]":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        crashed = not self._killed and bool(self._process.poll())
        try:
            self.pipe.close()
            self._wait(0 if error else _GRACE_SECONDS)
        finally:
            self.kill()
        if crashed and isinstance(error, PdkvError):
            # The error is probably a pull that failed because this child died. Name the cause.
            raise self._death() from error


def die_with_parent() -> None:
    """Have the kernel kill this process when the thread that started it ends.

    A child that may be frozen needs this, since a frozen process cannot see its pipe close.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def enter() -> None:
    """Where every child starts."""
    pipe = Connection(int(sys.argv[1]))
    stacks = int(sys.argv[2])
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has gone
        main = pipe.recv()
        main(pipe)


def _serve(pipe: Connection) -> None:
    hosted = _result_or_error(pipe.recv())
    if isinstance(hosted, PdkvError):
        pipe.send(hosted)
        return
    try:
        pipe.send(None)
        while True:
            method, args, kwargs = pipe.recv()
            pipe.send(_result_or_error(partial(method, hosted, *args, **kwargs)))
    finally:
        if hasattr(hosted, "close"):
            hosted.close()


def _result_or_error(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except PdkvError as error:
        return error
    except MemoryError as error:
        return PdkvError(f"out of memory: {error}")
    except Exception as error:
        traceback.print_exc()
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{frame.name} ({Path(frame.filename).name}:{frame.lineno})"
        return PdkvError(f"{type(error).__name__} in a child process: {error}; it was in {where}")
