"""Threads for calls that block."""

import math
import queue
import threading
import time
from collections.abc import Callable

_IDLE_SECONDS = 5.0


class Workers:
    """Grows so that no task waits behind a stuck one, and shrinks when idle.

    Not a ThreadPoolExecutor, whose threads are joined at exit: a library call may never return.
    """

    def __init__(self, name: str, limit: float = math.inf) -> None:
        self._name = name
        self._limit = limit
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads: set[threading.Thread] = set()
        self._spare = 0  # idle threads, less waiting tasks

    def submit(self, task: Callable[[], object]) -> None:
        """`task` must not raise."""
        with self._lock:
            if self._spare > 0 or len(self._threads) >= self._limit:
                self._spare -= 1
            else:
                thread = threading.Thread(target=self._work, name=self._name, daemon=True)
                thread.start()
                self._threads.add(thread)
            self._tasks.put(task)

    def _work(self) -> None:
        while True:
            try:
                task = self._tasks.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._spare > 0:
                        self._spare -= 1
                        self._threads.discard(threading.current_thread())
                        return
                continue
            if task is None:
                return
            task()
            del task
            with self._lock:
                self._spare += 1

    def close(self, seconds: float) -> None:
        """Let the tasks finish, and leave behind any thread that takes longer than `seconds`."""
        with self._lock:
            threads, self._threads, self._spare = self._threads, set(), 0
            for _ in threads:
                self._tasks.put(None)
        deadline = time.monotonic() + seconds
        for thread in threads - {threading.current_thread()}:
            thread.join(max(0.0, deadline - time.monotonic()))
