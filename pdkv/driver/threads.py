"""How pdkv's threads share a process with the program's own.

The program's threads do four things that pdkv cannot prevent, and each has its answer here.

- A signal can stop a caller between any two bytecodes, and its handler may call pdkv again or
  raise. If the caller held a lock then, pdkv's threads or the handler would wait for ever. So work
  goes to a `Worker`, and results come back in a `Promise`, by single steps that need no lock.
- A log handler may be slow, or its lock may be held by a caller that a signal has stopped. So the
  loop's lines go through a `LogQueue`, and spans through a `SpanQueue`.
- A fork copies an agent but none of its threads, so a call in the child would never be answered.
  `check_not_forked` refuses the call.
- A busy thread keeps the GIL for a whole switch interval each time that one of ours wakes.
  `shorten_gil_waits` makes that interval short while a transfer is open.
"""

import contextlib
import logging
import math
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from pdkv.errors import AgentDeadError
from pdkv.pump.device_thread import DeviceThread
from pdkv.settings import limits
from pdkv.settings.parse import printable

T = TypeVar("T")

log = logging.getLogger("pdkv")

# ---- Signals


class Promise(Generic[T]):
    """A result that one thread sets and any threads wait for.

    The waiters of a `concurrent.futures.Future` share a lock, so an interrupted waiter can block
    the others. Here each waiter has a lock of its own, which `set` releases.
    """

    __slots__ = ("_callbacks", "_value", "done")

    def __init__(self) -> None:
        self.done = False
        self._callbacks: list[Callable[[], object]] = []

    def set(self, value: T | BaseException) -> None:
        """Call this only once. If `value` is an exception, `result` raises it."""
        self._value = value
        self.done = True
        while self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:  # another thread has just taken the last one, in `forget`
                return
            try:
                callback()
            except Exception:
                log.exception("a callback could not be started")

    def wait(self, seconds: float = -1) -> None:
        """Return when it is done, or after `seconds` if that is not negative."""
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
        """Run `callback`, which must not block, in `set`; or here, if the value is set already.

        Whichever thread removes the callback from the list runs it, so it runs exactly once.
        """
        self._callbacks.append(callback)
        if self.done and self.forget(callback):
            callback()

    def forget(self, callback: Callable[[], object]) -> bool:
        """Withdraw a callback. Gives False if it has run already, or is about to."""
        try:
            self._callbacks.remove(callback)
        except ValueError:
            return False
        return True


class Worker:
    """A thread that runs tasks in order.

    A `ThreadPoolExecutor` would not do: it takes locks as a task is submitted, and joins its
    threads at exit, though a call into the library may never return.
    """

    def __init__(self, name: str, device: str = "cpu") -> None:
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._ended = False
        self._thread = DeviceThread(name, device, self._work)

    def start(self) -> None:
        self._thread.start()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    @property
    def waiting(self) -> int:
        return self._tasks.qsize()

    def submit(self, task: Callable[[], object]) -> None:
        """Queue a task, which must not raise. Once the worker has ended, the caller runs it."""
        self._tasks.put(task)
        if self._ended:
            self._run_leftovers()

    def begin(self, task: Callable[[], T]) -> Promise[T]:
        """Queue a task, and give a promise of what it returns or raises."""
        result: Promise[T] = Promise()

        def run() -> None:
            try:
                result.set(task())
            except BaseException as error:
                result.set(error)

        self.submit(run)
        return result

    def call(self, task: Callable[[], T]) -> T:
        """Queue a task, wait for it, and return or raise as it does."""
        promise = self.begin(task)
        try:
            return promise.result()
        finally:
            # An error's traceback refers to the promise. That circle would keep all the variables
            # of the caller's frames until the garbage collector runs.
            if promise.done:
                del promise._value

    def flush(self, seconds: float) -> None:
        """Wait at most `seconds` for the queued tasks. Inside one of them, return at once."""
        if self.running and self._thread is not threading.current_thread():
            self.begin(lambda: None).wait(seconds)

    def close(self) -> None:
        """Let the thread end after the tasks that are queued."""
        self._tasks.put(None)

    def _work(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # or what it refers to would live until the next task comes
        self._ended = True
        self._run_leftovers()

    def _run_leftovers(self) -> None:
        while True:
            try:
                task = self._tasks.get_nowait()
            except queue.Empty:
                return
            if task:
                task()


# ---- The log, and spans

_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}
_FLUSH_SECONDS = 1.0  # the longest that `close` waits for the last writes
_REPORT_SECONDS = 1.0  # between reports of what was dropped, while more waits
_LOST_SPAN_SECONDS = 60.0  # between reports of a tracer that raises


class _Backlog:
    """Runs the program's slow code on a thread. If that falls behind, it drops work and says so.

    `complaint` is that line, with a place for the count. Only one thread at a time may add work,
    also before `start`. Each counter has one writer, so none needs a lock.
    """

    def __init__(self, name: str, device: str, complaint: str) -> None:
        self.started = False
        self._worker = Worker(name, device)
        self._complaint = complaint
        self._added = 0
        self._dropped = 0
        self._written = 0
        self._reported = 0  # of what was dropped
        self._report_due = 0.0

    def start(self) -> None:
        if not self.started:
            self._worker.start()
            self.started = True

    def _add(self, write: Callable[[], object], room: int) -> None:
        if self._added - self._written >= room:
            self._dropped += 1
            return
        self._added += 1
        self._worker.submit(partial(self._run, write))

    def _run(self, write: Callable[[], object]) -> None:
        with contextlib.suppress(Exception):  # one of the program's log handlers has raised
            write()
        self._written += 1
        unreported = self._dropped - self._reported
        if unreported and (self._written == self._added or time.monotonic() >= self._report_due):
            self._reported += unreported
            self._report_due = time.monotonic() + _REPORT_SECONDS
            with contextlib.suppress(Exception):
                log.warning(self._complaint, unreported)

    def close(self) -> None:
        self._worker.flush(_FLUSH_SECONDS)
        self._worker.close()


class LogQueue(_Backlog):
    def __init__(self, device: str) -> None:
        complaint = "%d log lines were dropped, since a handler was too slow"
        super().__init__("pdkv-log", device, complaint)

    def add(self, level: str, text: str, error: BaseException | None = None) -> None:
        # Errors have room of their own, so that a flood cannot hide why the agent has died.
        room = 2 * limits.LOG_LINES if level == "error" else limits.LOG_LINES
        self._add(partial(self._write, level, text[: limits.LOG_LINE_CHARACTERS], error), room)

    def _write(self, level: str, text: str, error: BaseException | None) -> None:
        log.log(_LEVELS[level], "%s", printable(text), exc_info=error)


class SpanQueue(_Backlog):
    def __init__(self, device: str) -> None:
        complaint = "%d spans were dropped, since the tracer was too slow"
        super().__init__("pdkv-spans", device, complaint)
        self._loss_due = 0.0

    def add(self, write: Callable[[], object]) -> None:
        self._add(partial(self._write, write), limits.SPANS)

    def _write(self, write: Callable[[], object]) -> None:
        try:
            write()
        except Exception as error:  # the program's tracer has raised
            if time.monotonic() >= self._loss_due:
                self._loss_due = time.monotonic() + _LOST_SPAN_SECONDS
                log.warning("a span is lost: %s", printable(repr(error)))


# ---- Forks

# How many forks lie between this process and the one that imported pdkv. An object notes the count
# when it is made. Comparing counts is cheaper than asking for the process id in every call.
forks = 0


def check_not_forked(made_at: int) -> None:
    """Raise unless `forks` is still `made_at`, its value when the agent was made."""
    if made_at != forks:
        raise AgentDeadError(
            "this process was forked from the one that made the agent, and only that one can use "
            "it or its pulls; make a new agent here"
        )


def _after_fork_in_child() -> None:
    global forks
    forks += 1
    _hurried.clear()  # the parent's transfers do not go on here
    restore_gil_waits(None)


os.register_at_fork(after_in_child=_after_fork_in_child)

# ---- The GIL
#
# In Python's default switch interval of 5 ms, an A2 link could move 120 MB. `pull()` calls these
# functions, so they take no lock. If a race undoes a change, the next call makes it again.


class _Change(NamedTuple):
    """The switch interval that the program had, and the shorter one that pdkv has set."""

    programs: float
    ours: float

    def stands(self) -> bool:
        """False once the program has set another interval. Python keeps whole microseconds."""
        return math.isclose(sys.getswitchinterval(), self.ours, abs_tol=1.1e-6)


_hurried: set[object] = set()  # the users that want a short interval now
_change: _Change | None = None


def shorten_gil_waits(user: object, seconds: float) -> None:
    """Keep the process's switch interval at `seconds` or less, until `user` restores it."""
    global _change
    _hurried.add(user)
    current = sys.getswitchinterval()
    if current > seconds * 1.05:  # the margin allows for Python's rounding
        earlier = _change
        programs = earlier.programs if earlier and earlier.stands() else current
        _change = _Change(programs, seconds)
        sys.setswitchinterval(seconds)


def restore_gil_waits(user: object) -> None:
    """Restore the program's interval, unless another user is left or the program has set one."""
    global _change
    _hurried.discard(user)
    change = _change
    if not _hurried and change and change.stands():
        sys.setswitchinterval(change.programs + 1e-9)  # Python rounds down
        _change = None
