"""The caller's handle on a running pull, for threads and for asyncio.

A pull may write to its blocks until it has ended, so nothing here stops waiting before that. For
a thread this is easy. asyncio, however, expects whatever it cancels to stop at once. So an `await`
that is cancelled asks the pull to stop, goes on waiting, and raises only when the pull has ended.

A `Pull` is a plain awaitable, since neither of asyncio's other kinds would do. If it were a future,
`wait_for` would learn of a timeout only from `result()` raising CancelledError, but `result()` must
give what was kept. If it were a coroutine, `asyncio.wait` would refuse it. A plain awaitable leaves
three gaps, and each is closed where it arises:

- A task that is cancelled before its first step never awaits the pull: `_start_wrapper_early`.
- A cancelled `gather` raises as soon as its first child does: `_wait_for_all_cancelled_now`.
- `asyncio.wait` adds a callback that is not thread-safe: `Pull.add_done_callback`.
"""

import asyncio
import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Generator
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from pdkv.core.pulls.order import PullResult
from pdkv.driver import threads
from pdkv.driver.threads import Promise, Worker, log
from pdkv.errors import PdkvError
from pdkv.settings.parse import invalid

_Callback = Callable[["Pull"], object]


class Pull:
    """A pull that has been started. Its blocks belong to pdkv until it is done."""

    __slots__ = ("_added", "_callbacks", "_cancel", "_forks", "_promise")

    def __init__(
        self, promise: Promise[PullResult], cancel: Callable[[], object], callbacks: Worker
    ) -> None:
        self._promise = promise
        self._cancel = cancel
        self._callbacks = callbacks
        # Each of the caller's callbacks, with the function that the promise calls to schedule it.
        self._added: list[tuple[_Callback, Callable[[], object]]] = []
        self._forks = threads.forks

    def result(self) -> PullResult:
        """Wait for the end, and say what was loaded.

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
        """Ask the pull to stop after the wave in flight. What is confirmed by then is kept."""
        threads.check_not_forked(self._forks)
        self._cancel()

    def cancelled(self) -> bool:
        """Always False, since a cancelled pull has a result too. `asyncio.wait` calls this."""
        threads.check_not_forked(self._forks)
        return False

    def add_done_callback(self, callback: _Callback) -> None:
        """Call `callback(pull)` at the end, on the agent's thread for callbacks; now, if done."""
        if not callable(callback):
            raise invalid("callback", callback, "callable")
        threads.check_not_forked(self._forks)
        # `asyncio.wait` treats whatever it is given as a future of its own loop, so its callback
        # must run there. The caller's callbacks may block or outlive that loop, so they must not.
        if getattr(callback, "__module__", None) == "asyncio.tasks":
            schedule = partial(_call_on_loop, asyncio.get_running_loop(), callback, self)
        elif self._promise.done:
            self._run_callback(callback)
            return
        else:
            schedule = partial(self._callbacks.submit, partial(self._run_callback, callback))
        self._added.append((callback, schedule))
        self._promise.then(schedule)

    def remove_done_callback(self, callback: _Callback) -> int:
        """Take back a callback that is not yet due, and say how many times it had been added."""
        threads.check_not_forked(self._forks)
        found = [entry for entry in self._added if entry[0] == callback]
        self._added = [entry for entry in self._added if entry not in found]
        return sum(self._promise.forget(schedule) for _, schedule in found)

    def _run_callback(self, callback: _Callback) -> None:
        try:
            callback(self)
        except BaseException as error:
            on_main_thread = threading.current_thread() is threading.main_thread()
            if on_main_thread and not isinstance(error, Exception):
                raise  # such as KeyboardInterrupt from a signal, which the program must see
            log.exception("a pull's callback has failed")

    def __await__(self) -> Generator[Any, None, PullResult]:
        try:
            if asyncio.current_task() is None:
                yield  # `_start_wrapper_early` has brought us here, and the task does the rest
            if not self.done():
                yield from _wait_for(self._promise).__await__()
        except asyncio.CancelledError:
            self.cancel()
            yield from _wait_for_all_cancelled_now(self._promise).__await__()
            self.result()  # an error of the pull's own matters more than the cancellation
            raise
        return self.result()

    @property
    def _asyncio_future_blocking(self) -> None:
        """None tells `asyncio.isfuture` that a pull is not a future.

        `ensure_future` asks that just before it wraps a pull in a task, and tells us nothing else.
        """
        caller_of_isfuture = sys._getframe(1).f_back
        if caller_of_isfuture and caller_of_isfuture.f_code.co_name.endswith("ensure_future"):
            _start_wrapper_early(caller_of_isfuture)


def _start_wrapper_early(ensure_future: FrameType) -> None:
    """Make sure that the task which `ensure_future` is about to create reaches `Pull.__await__`.

    The task runs a coroutine of asyncio's own that wraps the pull. If it is cancelled before its
    first step, as in `wait_for(pull, 0)`, it ends at once, while the pull knows nothing and goes on
    writing. So we take the wrapper's first step ourselves, from a callback that the loop runs
    ahead of the task. asyncio has no hook for this, so we find the wrapper in the frame's locals.
    """

    def take_first_step() -> None:
        for value in list(ensure_future.f_locals.values()):
            if _is_unstarted(value):
                value.send(None)

    with contextlib.suppress(RuntimeError):  # there is no event loop, as `ensure_future` will say
        loop = ensure_future.f_locals.get("loop") or asyncio.get_event_loop()
        loop.call_soon(take_first_step)


def _is_unstarted(value: object) -> bool:
    if inspect.isgenerator(value):  # asyncio's wrapper is a generator before Python 3.12
        return inspect.getgeneratorstate(value) == inspect.GEN_CREATED
    return inspect.iscoroutine(value) and inspect.getcoroutinestate(value) == inspect.CORO_CREATED


async def _wait_for(promise: Promise[PullResult]) -> None:
    ended = asyncio.Event()
    promise.then(partial(_call_on_loop, asyncio.get_running_loop(), ended.set))
    await ended.wait()


def _call_on_loop(
    loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any
) -> None:
    with contextlib.suppress(RuntimeError):  # the event loop has closed
        loop.call_soon_threadsafe(callback, *args)


# For each event loop, the pulls whose awaits have been cancelled in its last two rounds.
_open_batches: WeakKeyDictionary[asyncio.AbstractEventLoop, list[Promise[PullResult]]]
_open_batches = WeakKeyDictionary()


async def _wait_for_all_cancelled_now(promise: Promise[PullResult]) -> None:
    """Wait until this pull has ended, and so has every other that was cancelled along with it.

    Otherwise a cancelled `gather` would raise when its quickest pull ends. A pull cannot see its
    siblings, but they all hear of the cancellation within two rounds of the loop, so those rounds
    make a batch. Further cancellations are ignored meanwhile.
    """
    loop = asyncio.get_running_loop()
    if loop not in _open_batches:
        _open_batches[loop] = []
        loop.call_soon(loop.call_soon, _open_batches.pop, loop)
    batch = _open_batches[loop]
    batch.append(promise)
    while _open_batches.get(loop) is batch:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(0)
    while batch:
        if batch[-1].done:
            batch.pop()
        else:
            with contextlib.suppress(asyncio.CancelledError):
                await _wait_for(batch[-1])
