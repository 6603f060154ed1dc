"""A thread for calls that block."""

import queue
import threading
from collections.abc import Callable
from typing import TypeVar

from pdkv.driver import resources
from pdkv.driver.promise import Promise

T = TypeVar("T")


class Worker:
    """Runs tasks in order. Handing one over is a single step, so a signal may land anywhere.

    Not a ThreadPoolExecutor, whose threads are joined at exit: a library call may never return.
    """

    def __init__(self, name: str) -> None:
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
