"""The caller's handle on a running pull."""

import asyncio
import sys
import threading
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from pdkv.agents import awaiting
from pdkv.core.pulls.result import PullResult
from pdkv.driver import forks
from pdkv.driver.loop import log
from pdkv.driver.promise import Promise
from pdkv.driver.workers import Worker
from pdkv.errors import PdkvError
from pdkv.settings.parse import invalid

_Callback = Callable[["Pull"], object]


class Pull:
    """Its blocks are pdkv's until it is done, so nothing here gives up waiting before that."""

    __slots__ = ("_added", "_callbacks", "_cancel", "_depth", "_early", "_promise")

    def __init__(
        self, promise: Promise[PullResult], cancel: Callable[[], object], callbacks: Worker
    ) -> None:
        self._promise = promise
        self._cancel = cancel
        self._callbacks = callbacks
        self._added: list[tuple[_Callback, Callable[[], object]]] = []
        self._depth = forks.depth
        self._early = False

    def result(self) -> PullResult:
        """Wait for the end.

        AgentDeadError means that a write could not be stopped: never reuse those blocks.
        """
        forks.check(self._depth)
        return self._promise.result()

    def exception(self) -> PdkvError | None:
        """Wait for the end, and give what `result()` would raise."""
        forks.check(self._depth)
        try:
            self._promise.result()
        except PdkvError as error:
            return error
        return None

    def done(self) -> bool:
        forks.check(self._depth)
        return self._promise.done

    def cancel(self) -> None:
        """Ask it to stop after the wave in flight. What is confirmed by then is kept."""
        forks.check(self._depth)
        self._cancel()

    def cancelled(self) -> bool:
        """Always False, since a cancelled pull has a result too. `asyncio.wait` asks."""
        forks.check(self._depth)
        return False

    def add_done_callback(self, callback: _Callback) -> None:
        """Call `callback(pull)` at the end, on a thread that callbacks share; or now, if done."""
        if not callable(callback):
            raise invalid("callback", callback, "callable")
        done = self.done()
        # `asyncio.wait` takes a pull for a future, and its callback is not thread-safe.
        if getattr(callback, "__module__", None) == "asyncio.tasks":
            start = partial(awaiting.call_on, asyncio.get_running_loop(), callback, self)
        elif done:
            return self._call(callback)
        else:
            start = partial(self._callbacks.submit, partial(self._call, callback))
        self._added.append((callback, start))
        return self._promise.then(start)

    def remove_done_callback(self, callback: _Callback) -> int:
        """Take back a callback that is not yet due, and say how many times it had been added."""
        forks.check(self._depth)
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
        forks.check(self._depth)
        try:
            yield from awaiting.until_ended(self._promise, self._cancel, self._early)
        except asyncio.CancelledError:
            self.result()  # that the blocks are lost matters more
            raise
        return self.result()

    @property
    def _asyncio_future_blocking(self) -> None:
        """`asyncio.isfuture` reads this, and None means no. It is all that we see of a new task."""
        awaiting.start_early(sys._getframe(1).f_back, self._start)

    def _start(self, coroutine: Generator[Any, None, Any]) -> None:
        if self._depth == forks.depth:
            self._early = True
            try:
                coroutine.send(None)
            finally:
                self._early = False


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
