"""Where a pull's time goes. It is in one phase at a time, so the phases add up to the whole."""

from pdkv.core.runtime.kernel import Kernel

_ALWAYS = dict.fromkeys(("queue", "link", "claim", "read", "confirm"), 0.0)


class Phases:
    """A new phase needs its name in `counters.PHASES`, or metrics count it as "other"."""

    __slots__ = ("_kernel", "_seconds", "_since", "current")

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._since = kernel, kernel.now
        self._seconds = _ALWAYS.copy()
        self.current = "queue"

    def enter(self, name: str) -> None:
        if (now := self._kernel.now) != self._since:
            seconds, current = self._seconds, self.current
            seconds[current] = seconds.get(current, 0.0) + now - self._since
            self._since = now
        self.current = name

    def switch(self, old: str, new: str) -> None:
        if self.current == old:
            self.enter(new)

    def on_first_read(self, dequeued: float, staging: float) -> None:
        """The pump tells afterwards when a wave had its turn, and how long the rank then took."""
        if self.current == "queue":
            self._enter_at("stage", dequeued)
            self._enter_at("read", dequeued + staging)

    def _enter_at(self, name: str, then: float) -> None:
        if (then := min(then, self._kernel.now)) > self._since:
            self._seconds[self.current] = self._seconds.get(self.current, 0.0) + then - self._since
            self._since = then
        self.current = name

    def end(self) -> dict[str, float]:
        self.enter(self.current)
        return self._seconds
