"""How pdkv's threads live beside the program's own, whatever a signal or a fork does to those."""

import contextlib
import logging
import math
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from pdkv.driver import resources
from pdkv.errors import AgentDeadError
from pdkv.pump.library import select_device

T = TypeVar("T")


class Promise(Generic[T]):
    """Waiters share no lock, unlike a Future's, so one that is interrupted cannot block another."""

    __slots__ = ("_callbacks", "_value", "done")

    def __init__(self) -> None:
        self.done = False
        self._callbacks: list[Callable[[], object]] = []

    def set(self, value: T | BaseException) -> None:
        """Once. An exception is raised by `result`."""
        self._value, self.done = value, True
        while self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:  # its owner has just taken it back
                return
            try:
                callback()
            except Exception:
                logging.getLogger("pdkv").exception("a callback could not be started")

    def wait(self, seconds: float = -1) -> None:
        if not self.done:
            unset = threading.Lock()
            unset.acquire()
            self.then(unset.release)
            if not unset.acquire(timeout=seconds):
                self.forget(unset.release)

    def result(self) -> T:
        self.wait()
        if isinstance(self._value, BaseException):
            raise self._value
        return self._value

    def then(self, callback: Callable[[], object]) -> None:
        """Call it once, on the thread that sets the value or on this one. It must not block."""
        self._callbacks.append(callback)
        if self.done and self.forget(callback):
            callback()

    def forget(self, callback: Callable[[], object]) -> bool:
        """False if it is too late."""
        try:
            self._callbacks.remove(callback)
        except ValueError:
            return False
        return True


def join_device(device: str) -> None:
    """The first thing that each of an agent's threads does.

    Any of them may drop the last reference to a caller's event. torch_npu destroys an event on the
    thread's current device, which is NPU 0 until another is set, and opens that device to do so.
    """
    with contextlib.suppress(Exception):  # the agent's start meets the same error, and raises it
        select_device(device)


class Worker:
    """Runs tasks in order. Handing one over is a single step, so a signal may land anywhere.

    Not a ThreadPoolExecutor, whose threads are joined at exit: a library call may never return.
    """

    def __init__(self, name: str, device: str = "cpu") -> None:
        self._device = device
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._ended = False
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)

    def start(self) -> None:
        resources.start(self._thread)

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def submit(self, task: Callable[[], object]) -> None:
        """`task` must not raise. After `close` it runs on this thread."""
        self._tasks.put(task)
        if self._ended:
            self._finish()

    def begin(self, task: Callable[[], T]) -> Promise[T]:
        result: Promise[T] = Promise()

        def run() -> None:
            try:
                result.set(task())
            except BaseException as error:
                result.set(error)

        self.submit(run)
        return result

    def flush(self, seconds: float) -> None:
        """Wait so long for the tasks that were submitted, unless one of them is asking."""
        if self.running and self._thread is not threading.current_thread():
            self.begin(lambda: None).wait(seconds)

    def close(self) -> None:
        """The thread ends after the tasks that it has."""
        self._tasks.put(None)

    def _work(self) -> None:
        join_device(self._device)
        while task := self._tasks.get():
            task()
            del task
        self._ended = True
        self._finish()

    def _finish(self) -> None:
        while True:
            try:
                task = self._tasks.get_nowait()
            except queue.Empty:
                return
            if task:
                task()


forks = 0  # the forks since pdkv was imported; reading it is cheaper than asking for the process id


def _count_fork() -> None:
    global forks
    forks += 1


os.register_at_fork(after_in_child=_count_fork)


def check_not_forked(made_at: int) -> None:
    if made_at != forks:
        raise AgentDeadError(
            "this process was forked from the one that made the agent, and only that one can use "
            "it or its pulls; make a new agent here"
        )


# Beside a busy Python thread, each of pdkv's threads waits one switch interval whenever it wakes.
# The default of 5 ms is 120 MB of an A2 link. Nothing here takes a lock, since `pull()` calls it
# and may be interrupted. What a race undoes, the next call does again.
_wanted: dict[object, float] = {}
_changed: list[float] = []  # the interval that the program had, and the one that we set


def shorten_gil_waits(user: object, seconds: float) -> None:
    _wanted[user] = seconds
    current = sys.getswitchinterval()
    if current > seconds * 1.05:  # it is kept in whole microseconds
        before = _changed[:]
        _changed[:] = before[0] if before and _is_ours(current, before) else current, seconds
        sys.setswitchinterval(seconds)


def restore_gil_waits(user: object) -> None:
    """Unless another agent still wants it short, or the program has set it since."""
    _wanted.pop(user, None)
    if not _wanted and (before := _changed[:]) and _is_ours(sys.getswitchinterval(), before):
        sys.setswitchinterval(before[0] + 1e-9)
        _changed.clear()


def _restore_in_child() -> None:
    _wanted.clear()
    restore_gil_waits(None)


os.register_at_fork(after_in_child=_restore_in_child)


def _is_ours(current: float, changed: list[float]) -> bool:
    return math.isclose(current, changed[1], abs_tol=1.1e-6)
