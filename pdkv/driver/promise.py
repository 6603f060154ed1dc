"""A value that one thread hands to others."""

import logging
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Promise(Generic[T]):
    """Unlike a Future it takes no lock to be set, so an interrupted waiter cannot block that."""

    __slots__ = ("_callbacks", "_unset", "_value", "done")

    def __init__(self) -> None:
        self.done = False
        self._callbacks: list[Callable[[], object]] = []
        self._unset = threading.Lock()
        self._unset.acquire()

    def set(self, value: T | BaseException) -> None:
        """Once. An exception is raised by `result`."""
        self._value, self.done = value, True
        self._unset.release()
        if self._callbacks:
            self._call_back()

    def result(self) -> T:
        if not self.done:
            with self._unset:
                pass
        if isinstance(self._value, BaseException):
            raise self._value
        return self._value

    def then(self, callback: Callable[[], object]) -> None:
        """Call it once, on the thread that sets the value or on this one. It must not block."""
        self._callbacks.append(callback)
        if self.done:
            self._call_back()

    def _call_back(self) -> None:
        while True:
            try:
                callback = self._callbacks.pop(0)  # atomic, so two threads never get the same
            except IndexError:
                return
            try:
                callback()
            except Exception:
                logging.getLogger("pdkv").exception("a callback could not be started")
