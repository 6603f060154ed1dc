"""The caller's handle on a running pull."""

import asyncio
import contextlib
from collections.abc import Callable, Generator
from typing import Any

from pdkv.core.decode.result import PullResult
from pdkv.driver.loop import log
from pdkv.driver.promise import Promise
from pdkv.driver.workers import Workers
from pdkv.parse import invalid


class Pull:
    """Its blocks are pdkv's until it is done, so nothing here gives up waiting before that."""

    __slots__ = ("_callbacks", "_cancel", "_promise")

    def __init__(
        self, promise: Promise[PullResult], cancel: Callable[[], object], callbacks: Workers
    ) -> None:
        self._promise = promise
        self._cancel = cancel
        self._callbacks = callbacks

    def result(self) -> PullResult:
        """Wait for the end.

        AgentDeadError means that a write could not be stopped: never reuse those blocks.
        """
        return self._promise.result()

    def done(self) -> bool:
        return self._promise.done

    def cancel(self) -> None:
        """Ask it to stop after the wave in flight. What is verified by then is kept."""
        self._cancel()

    def add_done_callback(self, callback: Callable[["Pull"], object]) -> None:
        """Call `callback(pull)` at the end, on a thread that callbacks share; or now, if done."""
        if not callable(callback):
            raise invalid("callback", callback, "callable")

        def call() -> None:
            try:
                callback(self)
            except BaseException:
                log.exception("a pull's callback has failed")

        if self.done():
            call()
        else:
            self._promise.then(lambda: self._callbacks.submit(call))

    def __await__(self) -> Generator[Any, None, PullResult]:
        return self._wait().__await__()

    async def _wait(self) -> PullResult:
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the event loop has closed
                loop.call_soon_threadsafe(ended.set)

        self._promise.then(wake)
        cancelled = None
        while not self.done():
            try:
                await ended.wait()
            except asyncio.CancelledError as error:
                cancelled = error
                self.cancel()
        result = self.result()
        if cancelled:
            raise cancelled
        return result
