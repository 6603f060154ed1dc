"""When a pull gives up. The time that the prompt side takes to compute is not held against it."""

from pdkv.core.kernel import Kernel


class Deadline:
    """Once it has a `limit`, each `renew` starts the timeout again, up to that many seconds."""

    __slots__ = ("_kernel", "_started", "_timeout", "at", "limit")

    def __init__(self, kernel: Kernel, timeout: float) -> None:
        self._kernel, self._started, self._timeout = kernel, kernel.now, timeout
        self.at, self.limit = kernel.now + timeout, 0.0

    @property
    def seconds(self) -> float:
        return round(self.at - self._started, 6)

    @property
    def left(self) -> float:
        return self.at - self._kernel.now

    def renew(self) -> None:
        if self.limit:
            self.at = max(
                self.at, min(self._kernel.now + self._timeout, self._started + self.limit)
            )
