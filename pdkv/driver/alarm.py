"""What a loop's threads wait on: its sockets, a timer, and a wake-up from any thread."""

import contextlib
import math
import os
import select
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

from pdkv import _native

_LONGEST_WAIT = 3600.0


class Alarm:
    """Each piece of news wakes one of the threads that wait: the one that came last."""

    def __init__(self, descriptors: Iterable[int]) -> None:
        self.due = math.inf
        self._reminded_by = 0.0
        with contextlib.ExitStack() as stack:
            self.epoll = stack.enter_context(select.epoll())
            self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            stack.callback(os.close, self._wakeup)
            self._timer = _native.make_timer()
            stack.callback(os.close, self._timer)
            self._reminder = _native.make_timer()
            stack.callback(os.close, self._reminder)
            for descriptor in (self._wakeup, self._timer, self._reminder, *descriptors):
                self.epoll.register(descriptor, select.EPOLLIN | select.EPOLLET)
            self._resources = stack.pop_all()

    def wake(self) -> None:
        _native.ring(self._wakeup)

    def post(self, inbox: deque[Any], work: object) -> None:
        """Only the first piece of work wakes a thread, which must then empty the inbox."""
        _native.post(inbox, work, self._wakeup)

    def wake_within(self, seconds: float) -> None:
        """For any thread, always with the same `seconds`."""
        if (now := time.monotonic()) >= self._reminded_by:
            with contextlib.suppress(OSError):  # it is closed
                _native.set_timer(self._reminder, math.ceil(seconds * 1e9))
            self._reminded_by = now + seconds

    def wake_at(self, due: float, now: float) -> None:
        """No later than `due`. An earlier time that was set before stands."""
        if self.due <= now:
            self.due = math.inf
        if due < self.due:
            self.due = min(due, now + _LONGEST_WAIT)
            _native.set_timer(self._timer, max(1, math.ceil((self.due - now) * 1e9)))

    def close(self) -> None:
        self._wakeup = self._reminder = -1  # another thread may still call wake()
        self._resources.close()
