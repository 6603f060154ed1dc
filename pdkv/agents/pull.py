"""The caller's handle on a running pull."""

import asyncio
import contextlib
import inspect
import sys
import threading
import types
from collections.abc import Callable, Generator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from pdkv.core.pulls.order import PullResult
from pdkv.driver import threads
from pdkv.driver.loop import log
from pdkv.driver.threads import Promise, Worker
from pdkv.errors import PdkvError
from pdkv.settings.parse import invalid

_Callback = Callable[["Pull"], object]


class Pull:
    """Its blocks are pdkv's until it is done, so nothing here gives up waiting before that."""

    __slots__ = ("_added", "_callbacks", "_cancel", "_early", "_forks", "_promise")

    def __init__(
        self, promise: Promise[PullResult], cancel: Callable[[], object], callbacks: Worker
    ) -> None:
        self._promise = promise
        self._cancel = cancel
        self._callbacks = callbacks
        self._added: list[tuple[_Callback, Callable[[], object]]] = []
        self._forks = threads.forks
        self._early = False

    def result(self) -> PullResult:
        """Wait for the end.

        AgentDeadError means that a write could not be stopped: never reuse those blocks.
        """
        threads.check_not_forked(self._forks)
        return self._promise.result()

    def exception(self) -> PdkvError | None:
        """Wait for the end, and give what `result()` would raise."""
        threads.check_not_forked(self._forks)
        try:
            self._promise.result()
        except PdkvError as error:
            return error
        return None

    def done(self) -> bool:
        threads.check_not_forked(self._forks)
        return self._promise.done

    def cancel(self) -> None:
        """Ask it to stop after the wave in flight. What is confirmed by then is kept."""
        threads.check_not_forked(self._forks)
        self._cancel()

    def cancelled(self) -> bool:
        """Always False, since a cancelled pull has a result too. `asyncio.wait` asks."""
        threads.check_not_forked(self._forks)
        return False

    def add_done_callback(self, callback: _Callback) -> None:
        """Call `callback(pull)` at the end, on a thread that callbacks share; or now, if done."""
        if not callable(callback):
            raise invalid("callback", callback, "callable")
        done = self.done()
        # `asyncio.wait` takes a pull for a future, and its callback is not thread-safe.
        if getattr(callback, "__module__", None) == "asyncio.tasks":
            start = partial(call_on, asyncio.get_running_loop(), callback, self)
        elif done:
            return self._call(callback)
        else:
            start = partial(self._callbacks.submit, partial(self._call, callback))
        self._added.append((callback, start))
        return self._promise.then(start)

    def remove_done_callback(self, callback: _Callback) -> int:
        """Take back a callback that is not yet due, and say how many times it had been added."""
        threads.check_not_forked(self._forks)
        found = [entry for entry in self._added if entry[0] == callback]
        self._added = [entry for entry in self._added if entry not in found]
        return sum(self._promise.forget(start) for _, start in found)

    def _call(self, callback: _Callback) -> None:
        try:
            callback(self)
        except BaseException as error:
            if not isinstance(error, Exception) and _on_main_thread():
                raise  # it is a signal's, and the program must see it
            log.exception("a pull's callback has failed")

    def __await__(self) -> Generator[Any, None, PullResult]:
        threads.check_not_forked(self._forks)
        try:
            yield from until_ended(self._promise, self._cancel, self._early)
        except asyncio.CancelledError:
            self.result()  # that the blocks are lost matters more
            raise
        return self.result()

    @property
    def _asyncio_future_blocking(self) -> None:
        """`asyncio.isfuture` reads this, and None means no. It is all that we see of a new task."""
        start_early(sys._getframe(1).f_back, self._start)

    def _start(self, coroutine: Generator[Any, None, Any]) -> None:
        if self._forks == threads.forks:
            self._early = True
            try:
                coroutine.send(None)
            finally:
                self._early = False


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


# For each event loop, the pulls whose awaits are being cancelled at this moment.
_cancelled: WeakKeyDictionary[asyncio.AbstractEventLoop, list[Promise[Any]]] = WeakKeyDictionary()


def call_on(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any) -> None:
    with contextlib.suppress(RuntimeError):  # the event loop has closed
        loop.call_soon_threadsafe(callback, *args)


def until_ended(
    promise: Promise[Any], cancel: Callable[[], object], early: bool
) -> Generator[Any, None, None]:
    """Cancelling this cancels the pull, and is passed on once that has ended.

    It is `early` when `start_early` takes the first step, and not a task.
    """
    try:
        if early:
            yield
        yield from _wait(promise).__await__()
    except asyncio.CancelledError:
        cancel()
        yield from _outlast(promise).__await__()
        raise


async def _wait(promise: Promise[Any]) -> None:
    if not promise.done:
        ended = asyncio.Event()
        promise.then(partial(call_on, asyncio.get_running_loop(), ended.set))
        await ended.wait()


async def _outlast(promise: Promise[Any]) -> None:
    """Pulls that are cancelled together end together: `gather` raises when its first child does."""
    loop = asyncio.get_running_loop()
    if loop not in _cancelled:
        # Tasks that were cancelled with this one hear of it within a round or two.
        loop.call_soon(loop.call_soon, _cancelled.pop, loop)
    together = _cancelled.setdefault(loop, [])
    together.append(promise)
    while _cancelled.get(loop) is together:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(0)
    while together:
        with contextlib.suppress(asyncio.CancelledError):
            last = together[-1]
            await _wait(last)
            if together and together[-1] is last:
                together.pop()


def start_early(frame: types.FrameType | None, start: Callable[[Any], object]) -> None:
    """If `frame` is `ensure_future`, give `start` the coroutine that it is about to make a task of.

    A task that is cancelled before its first step ends at once, and never tells what it was to
    await; `wait_for(pull, 0)` does just that. asyncio has no hook for it, so we take that step.
    """
    if not (frame and frame.f_code.co_name.endswith("ensure_future")):
        return

    def before_the_task() -> None:
        for value in list(frame.f_locals.values()):
            if inspect.iscoroutine(value) and inspect.getcoroutinestate(value) == "CORO_CREATED":
                start(value)
            if inspect.isgenerator(value) and inspect.getgeneratorstate(value) == "GEN_CREATED":
                start(value)  # before Python 3.12

    with contextlib.suppress(RuntimeError):  # no event loop, as ensure_future will say itself
        (frame.f_locals.get("loop") or asyncio.get_event_loop()).call_soon(before_the_task)
