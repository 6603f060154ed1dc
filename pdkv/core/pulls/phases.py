"""Where a pull's time goes. It is in one phase at a time, so the phases add up to the whole."""

import math

from pdkv.core.kernel import Kernel

_ALWAYS = dict.fromkeys(("queue", "link", "claim", "read", "confirm"), 0.0)


class Phases:
    """A new phase needs its name in `counters.PHASES`, or metrics count it as "other"."""

    __slots__ = ("_kernel", "_seconds", "_since", "current")

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._since = kernel, kernel.now
        self._seconds = _ALWAYS.copy()
        self.current = "queue"

    def enter(self, name: str, since: float = math.inf) -> None:
        """From now on; or from `since`, if that is earlier."""
        now = self._kernel.now
        if since < now:
            now = since
        if now > self._since:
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
            if staging:
                self.enter("stage", dequeued)
            self.enter("read", dequeued + staging)

    def end(self) -> dict[str, float]:
        self.enter(self.current)
        return self._seconds
