"""Bounds the rate of log lines that can come with every request."""

BURST = 10  # lines of one kind
PAUSE = 10.0  # seconds between the lines that follow those


class Throttle:
    """Kinds must come from a fixed list. It takes no lock, so a race may let one more line pass."""

    def __init__(self) -> None:
        self._due: dict[str, float] = {}  # when each kind has its whole burst again
        self._dropped: dict[str, int] = {}

    def line(self, kind: str, text: str, now: float) -> str | None:
        """What to log, if anything."""
        due = max(self._due.get(kind, now), now)
        if due - now > (BURST - 1) * PAUSE + 1e-6:
            self._dropped[kind] = self._dropped.get(kind, 0) + 1
            return None
        self._due[kind] = due + PAUSE
        dropped = self._dropped.pop(kind, 0)
        return f"{text} ({dropped:,} more like this were not logged)" if dropped else text
