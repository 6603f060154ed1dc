"""A thread for calls that block."""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import TypeVar

from pdkv.driver import resources
from pdkv.driver.promise import Promise
from pdkv.pump.library import select_device

T = TypeVar("T")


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
