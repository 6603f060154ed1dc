"""An object that lives in a process of its own, and never outlives the one that started it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from pdkv.errors import PdkvError

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

_START = "import sys; sys.path[:] = sys.argv[2:]; from pdkv.tools.rig.child import serve; serve()"
_GRACE_SECONDS = 10.0
_ANSWER_SECONDS = 1800.0  # a first answer may include the download of a model


class Child(Generic[T]):
    """Runs `make()` in a new interpreter, without waiting for it. Use it in a `with` block.

    The child has a session of its own, so Ctrl-C reaches only the parent, which then kills it.
    If the parent is killed, the child sees the end of their socket and closes its object.
    """

    def __init__(
        self,
        name: str,
        make: Callable[[], T],
        env: Mapping[str, str] = {},
        *,
        patience: float = _ANSWER_SECONDS,
    ) -> None:
        self._name = name
        self._patience = patience
        self._killed = False
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=2,  # whatever a library prints must not mix with a command's JSON
                env={**os.environ, **env},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.pid = self._process.pid
        self._pipe = Connection(ours.detach())
        self._pipe.send(make)
        self._ready = False

    def wait_ready(self) -> None:
        if not self._ready:
            self._answer()
            self._ready = True

    def call(self, method: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        """`method(the_object, ...)`, run in the child. Any failure there is a PdkvError here."""
        self.wait_ready()
        with contextlib.suppress(OSError):  # if it has died, _answer() says so
            self._pipe.send((method, args, kwargs))
        answer: R = self._answer()
        return answer

    def _answer(self) -> Any:
        try:
            if not self._pipe.poll(self._patience):
                raise PdkvError(
                    f"the {self._name} process (pid {self.pid}) has not answered in "
                    f"{self._patience:g} s"
                )
            answer = self._pipe.recv()
        except (EOFError, OSError):
            raise self._death() from None
        if isinstance(answer, PdkvError):
            raise answer
        return answer

    def _death(self) -> PdkvError:
        code = self._process.wait()
        how = f"exited with code {code}" if code >= 0 else f"died: {signal.strsignal(-code)}"
        hint = "; the host may be out of memory" if code == -signal.SIGKILL else ""
        return PdkvError(f"the {self._name} process (pid {self.pid}) {how}{hint}")

    def kill(self) -> None:
        self._killed = True
        self._process.kill()
        self._process.wait()

    def __enter__(self) -> "Child[T]":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        failed_first = isinstance(error, PdkvError) and not self._killed and self._process.poll()
        try:
            self._pipe.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(0 if error else _GRACE_SECONDS)
        finally:
            self.kill()
        if failed_first:  # a failed pull is only the symptom of that
            raise self._death() from error


def serve() -> None:
    """The child's main function."""
    pipe = Connection(int(sys.argv[1]))
    with contextlib.suppress(EOFError, ConnectionError):
        hosted = _attempt(pipe.recv())
        if isinstance(hosted, PdkvError):
            pipe.send(hosted)
            return
        try:
            pipe.send(None)
            while True:
                method, args, kwargs = pipe.recv()
                pipe.send(_attempt(method, hosted, *args, **kwargs))
        finally:
            if hasattr(hosted, "close"):
                hosted.close()


def _attempt(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except PdkvError as error:
        return error
    except MemoryError as error:
        return PdkvError(f"out of memory: {error}")
    except Exception as error:
        traceback.print_exc()
        return PdkvError(f"{type(error).__name__} in a child process: {error}")
