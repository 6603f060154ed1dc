"""Notices a call or a copy of the pump's that never returns."""

from typing import TYPE_CHECKING

from pdkv.core.runtime.runtime import STUCK_CALLS, Runtime
from pdkv.status import Outcome, Status

if TYPE_CHECKING:
    from pdkv import _native


class Watchdog:
    """It counts its looks and not the time, so a pause of this whole process is only one."""

    def __init__(self, runtime: Runtime, pump: "_native.Half") -> None:
        self._runtime, self._pump = runtime, pump
        self._looks: dict[tuple[int, bool], int] = {}  # how often each has been seen running

    async def stuck_work(self) -> list["_native.Work"]:
        """Wait for one call timeout, and look."""
        await self._runtime.wait(seconds=self._runtime.policy.call_timeout)
        running = {(work.number, work.copy): work for work in self._pump.running()}
        self._looks = {key: self._looks.get(key, 0) + 1 for key in running}
        return [work for key, work in running.items() if self._looks[key] > STUCK_CALLS]


def copier_fault(why: str) -> Outcome:
    """An agent dies of this, whatever its policy says: no later copy could be believed."""
    return Outcome(Status.COPY_CACHE_FAILED, f"a copy on this device failed: {why}")
