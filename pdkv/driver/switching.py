"""A shorter wait for the GIL, while any agent of this process has a transfer open.

Beside a busy Python thread, each of pdkv's threads waits one switch interval whenever it wakes. The
default of 5 ms is 120 MB of an A2 link. Nothing here takes a lock, since `pull()` calls it and may
be interrupted. What a race undoes, the next call does again.
"""

import math
import os
import sys

_wanted: dict[object, float] = {}
_changed: list[float] = []  # the interval that the program had, and the one that we set


def shorten(user: object, seconds: float) -> None:
    _wanted[user] = seconds
    current = sys.getswitchinterval()
    if current > seconds * 1.05:  # it is kept in whole microseconds
        before = _changed[:]
        _changed[:] = before[0] if before and _is_ours(current, before) else current, seconds
        sys.setswitchinterval(seconds)


def restore(user: object) -> None:
    """Unless another agent still wants it short, or the program has set it since."""
    _wanted.pop(user, None)
    if not _wanted and (before := _changed[:]) and _is_ours(sys.getswitchinterval(), before):
        sys.setswitchinterval(before[0] + 1e-9)
        _changed.clear()


def _restore_in_child() -> None:
    _wanted.clear()
    restore(None)


os.register_at_fork(after_in_child=_restore_in_child)


def _is_ours(current: float, changed: list[float]) -> bool:
    return math.isclose(current, changed[1], abs_tol=1.1e-6)
