"""How much memory some processes have taken, by the kernel's count."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Growth(NamedTuple):
    """By how many bytes memory has grown, at its peak.

    `resident` counts all of it. `private` leaves out shared mappings, such as the staging area
    and a peer's cache.
    """

    private: int
    resident: int


class Gauge:
    """Measures the growth of some processes from the moment that the gauge is made."""

    def __init__(self, pids: Iterable[int]) -> None:
        self._before: dict[int, dict[str, int]] | None = None
        with contextlib.suppress(OSError, KeyError):
            before = {}
            for pid in pids:
                Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
                before[pid] = _status(pid)
            self._before = before

    def read(self) -> Growth | None:
        """None if this kernel does not keep the counts, or a process has gone."""
        if self._before is None:
            return None
        private = resident = 0
        for pid, before in self._before.items():
            try:
                now = _status(pid)
            except (OSError, KeyError):
                return None
            given_back = now["VmHWM"] - now["VmRSS"]
            private += max(0, now["RssAnon"] - before["RssAnon"] + given_back)
            resident += max(0, now["VmHWM"] - before["VmRSS"])
        return Growth(private, resident)


def _status(pid: int) -> dict[str, int]:
    sizes = dict(re.findall(r"(\w+):\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text()))
    return {name: int(sizes[name]) << 10 for name in ("VmHWM", "VmRSS", "RssAnon")}
