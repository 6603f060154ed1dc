"""Coroutines and timers on a clock that the caller advances.

The protocol is written as coroutines so that it reads in the order in which it happens. Nothing
interrupts one: it leaves a wait only through a signal that it chose to wait for. That is how a
pull is sure to outlive its writes. Given the same events, a kernel always runs in the same order.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterable
from typing import Any, Generic, TypeVar

from msgspec import Struct

T = TypeVar("T")


class Signal(Generic[T]):
    """A value that arrives once. The first `set` wins."""

    __slots__ = ("_ready", "_waiters", "done", "value")
    value: T

    def __init__(self, kernel: "Kernel") -> None:
        self._ready = kernel._ready
        self._waiters: list[Callable[[T], object]] | None = None  # most signals never get one
        self.done = False

    def set(self, value: T) -> None:
        if not self.done:
            self.done = True
            self.value = value
            if self._waiters:
                for waiter in self._waiters:
                    self._ready.append((waiter, value))
                self._waiters = None

    def then(self, waiter: Callable[[T], object]) -> None:
        if self.done:
            self._ready.append((waiter, self.value))
        elif self._waiters is None:
            self._waiters = [waiter]
        else:
            self._waiters.append(waiter)

    def __await__(self) -> Generator["Signal[T]", None, T]:
        if not self.done:
            yield self
        return self.value


class Timer(Struct):
    callback: Callable[[], object] | None

    def cancel(self) -> None:
        self.callback = None


class _Task(Signal[T]):
    """A coroutine that is running. It is set to what the coroutine returns."""

    __slots__ = ("coroutine",)
    coroutine: Coroutine[Any, Any, T]

    def step(self, _: object) -> None:
        try:
            self.coroutine.send(None).then(self.step)
        except StopIteration as end:
            self.set(end.value)


class Kernel:
    """A timer that rings more than `pause` seconds late shows that the process has been paused."""

    def __init__(self, now: float, pause: float) -> None:
        self.now = now
        self.resumed = -math.inf  # when its last pause ended
        self._pause = pause
        self._ready: deque[tuple[Callable[[Any], object], Any]] = deque()
        self._last: deque[Callable[[], object]] = deque()
        self._timers: list[tuple[float, int, Timer]] = []  # a heap
        self._sweep_at = 1024
        self._order = itertools.count()

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> Signal[T]:
        task: _Task[T] = _Task(self)
        task.coroutine = coroutine
        self._ready.append((task.step, None))
        return task

    def resolved(self, value: T) -> Signal[T]:
        signal: Signal[T] = Signal(self)
        signal.set(value)
        return signal

    def after(self, seconds: float, callback: Callable[[], object]) -> Timer:
        if len(self._timers) >= self._sweep_at:  # most timers are cancelled long before their time
            self._timers = [entry for entry in self._timers if entry[2].callback]
            heapq.heapify(self._timers)
            self._sweep_at = 1024 + 2 * len(self._timers)
        timer = Timer(callback)
        heapq.heappush(self._timers, (self.now + seconds, next(self._order), timer))
        return timer

    def last(self, callback: Callable[[], object]) -> None:
        """Call back when nothing else is ready to run, so that work can be batched."""
        self._last.append(callback)

    async def wait(self, *signals: Signal[Any], seconds: float | None = None) -> None:
        """Until one of `signals` is set, or `seconds` have passed."""
        for signal in signals:
            if signal.done:
                return
        woken: Signal[Any] = Signal(self)
        wake = woken.set
        for signal in signals:
            signal.then(wake)
        timer = None if seconds is None else self.after(seconds, lambda: wake(None))
        await woken
        if timer:
            timer.cancel()
        for signal in signals:
            if signal._waiters:
                signal._waiters.remove(wake)

    def all_of(self, signals: Iterable[Signal[T]]) -> Signal[list[T]]:
        async def collect(waited: list[Signal[T]]) -> list[T]:
            return [await signal for signal in waited]

        return self.spawn(collect(list(signals)))

    def run(self) -> None:
        """Run all that is ready, then all that is due by `now`."""
        ready = self._ready
        while True:
            while ready:
                waiter, value = ready.popleft()
                waiter(value)
            if self._last:
                self._last.popleft()()
            elif self._timers and self._timers[0][0] <= self.now:
                due, _, timer = heapq.heappop(self._timers)
                if timer.callback:
                    if self.now - due > self._pause:
                        self.resumed = self.now
                    timer.callback()
            else:
                return

    def next_due(self) -> float:
        """When `run` next has something to do, if no event comes first. It may be infinite."""
        if self._ready or self._last:
            return self.now
        while self._timers and not self._timers[0][2].callback:
            heapq.heappop(self._timers)
        return self._timers[0][0] if self._timers else math.inf


class Semaphore:
    """Turns, given first come, first served."""

    def __init__(self, kernel: Kernel, count: int) -> None:
        self._kernel = kernel
        self._free = count
        self._waiting: deque[Signal[None]] = deque()

    async def take(self, unless: Signal[Any]) -> bool:
        """False if `unless` comes first."""
        if unless.done:
            return False
        if self._free:
            self._free -= 1
            return True
        turn: Signal[None] = Signal(self._kernel)
        self._waiting.append(turn)
        await self._kernel.wait(turn, unless)
        if not turn.done:
            self._waiting.remove(turn)
        return turn.done

    def give(self) -> None:
        if self._waiting:
            self._waiting.popleft().set(None)
        else:
            self._free += 1
