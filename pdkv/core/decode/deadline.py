"""When a pull gives up. The time that the prompt side takes to compute is not held against it."""

from collections.abc import Callable

from pdkv.core.runtime.kernel import Kernel, Timer

_SOON = 1e-6


class Deadline:
    """Once it has a `limit`, each `renew` starts the timeout again, up to that many seconds."""

    __slots__ = ("_kernel", "_started", "_timeout", "_timer", "at", "limit")
    _timer: Timer

    def __init__(self, kernel: Kernel, timeout: float) -> None:
        self._kernel, self._started, self._timeout = kernel, kernel.now, timeout
        self.at, self.limit = kernel.now + timeout, 0.0

    @property
    def seconds(self) -> float:
        return round(self.at - self._started, 6)

    def renew(self) -> None:
        if self.limit:
            self.at = max(
                self.at, min(self._kernel.now + self._timeout, self._started + self.limit)
            )

    def watch(self, on_passed: Callable[[], object]) -> None:
        def ring() -> None:
            if self.at - self._kernel.now > _SOON:
                self.watch(on_passed)
            else:
                on_passed()

        self._timer = self._kernel.after(self.at - self._kernel.now, ring)

    def cancel(self) -> None:
        self._timer.cancel()
