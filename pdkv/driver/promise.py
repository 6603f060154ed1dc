"""A value that one thread hands to others."""

import logging
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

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
