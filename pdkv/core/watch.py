"""The one way to watch a peer: ask it the same thing again and again, and count its silences."""

from typing import TYPE_CHECKING, Any

from pdkv.core.effects import LinkClusters
from pdkv.core.kernel import Signal
from pdkv.core.runtime import STUCK_CALLS, Runtime
from pdkv.status import Outcome, Status
from pdkv.wire.messages import Refusal, Reply, Request

MISSES = 3
SILENT = (Status.WAIT_PROC_TIMEOUT,)


class Watch:
    """Silence counts as a failure only when it has come MISSES times in a row."""

    def __init__(self, runtime: Runtime, address: str, request: Request) -> None:
        self._runtime, self._address, self._request = runtime, address, request
        self._missed = 0

    async def ask(self) -> Reply | None:
        """The reply, or None for a failure that does not count yet."""
        reply = await self._runtime.requests.send(self._address, self._request)
        silent = isinstance(reply, Refusal) and reply.outcome.status in SILENT
        self._missed = self._missed + 1 if silent else 0
        return None if 0 < self._missed < MISSES else reply

    async def until_lost(self, first: float, every: float, stop: Signal[Any]) -> Outcome | None:
        """Ask after `first` seconds and then every so often. The failure, or None if stopped."""
        await self._runtime.wait(stop, seconds=first)
        while not stop.done:
            if isinstance(reply := await self.ask(), Refusal) and not stop.done:
                return reply.outcome
            await self._runtime.wait(stop, seconds=every)
        return None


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
        reads = [work for work in running.values() if not work.copy]
        oldest = min(reads, key=lambda work: work.number, default=None)
        looks = {}
        for key, work in running.items():
            excused = oldest and not work.copy and self._may_be_waiting(work, oldest)
            looks[key] = self._looks.get(key, 0) + (0 if excused else 1)
        self._looks = looks
        return [work for key, work in running.items() if looks[key] > STUCK_CALLS]

    def _may_be_waiting(self, read: "_native.Work", oldest: "_native.Work") -> bool:
        """The library has one buffer for its peers' tables, which a link's first read needs.

        An earlier link call or read holds it until that times out, if its peer's fabric is down.
        """
        runtime = self._runtime
        if runtime.dead.done:
            return False
        if read.link != oldest.link:
            return True
        return any(
            isinstance(job, LinkClusters) and read.seconds < runtime.now - started < job.timeout
            for job, started, _ in runtime.jobs.running.values()
        )


def copier_fault(why: str) -> Outcome:
    """An agent dies of this, whatever its policy says: no later copy could be believed."""
    return Outcome(Status.COPY_CACHE_FAILED, f"a copy on this device failed: {why}")
