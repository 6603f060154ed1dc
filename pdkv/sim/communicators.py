"""The queue in which an instance makes its links' communicators.

A communicator is HCCL's connection between two devices, and each end of a link makes its own half.
The library makes one at a time in a process, so links wait for each other. Nothing is made here:
the queue only works out how long each link would have to wait, and the caller spends that time.
"""

import math
import threading
import time


class Communicators:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._empty_at = -math.inf  # when the last communicator in the queue will be ready

    def join(self, seconds: float) -> float:
        """Queues a communicator that takes `seconds` to make. Returns the wait until it is made."""
        with self._lock:
            now = time.monotonic()
            wait = max(0.0, self._empty_at - now) + seconds
            self._empty_at = now + wait
            return wait
