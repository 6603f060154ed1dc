"""The queue in which an instance makes its links' communicators, one at a time."""

import math
import threading
import time


class Communicators:
    """It keeps only the time at which the queue will be empty, so that joining never blocks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._empty_at = -math.inf

    def join(self, seconds: float) -> float:
        """Queues one that takes `seconds` to make. Returns the seconds until it is made."""
        with self._lock:
            now = time.monotonic()
            wait = max(0.0, self._empty_at - now) + seconds
            self._empty_at = now + wait
            return wait
