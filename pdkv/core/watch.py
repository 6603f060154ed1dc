"""Noticing what has stopped: a peer that no longer answers, or a pump's work that never ends."""

from typing import TYPE_CHECKING, Any

from pdkv.core.effects import LinkClusters, UnlinkClusters
from pdkv.core.kernel import Signal
from pdkv.core.runtime import STUCK_CALLS, Runtime
from pdkv.status import Outcome, Status
from pdkv.wire.messages import Refusal, Reply, Request

if TYPE_CHECKING:
    from pdkv import _native

MISSES = 3
SILENT = (Status.WAIT_PROC_TIMEOUT,)


def unreached(outcome: Outcome) -> Outcome:
    """While linking, a peer that says nothing is as good as one that refuses."""
    return Outcome(Status.LINK_FAILED, outcome.message) if outcome.status in SILENT else outcome


class Watch:
    """Asks a peer the same thing again and again. It is lost after MISSES silences in a row."""

    def __init__(self, runtime: Runtime, address: str, request: Request) -> None:
        self._runtime, self._address, self._request = runtime, address, request
        self._missed = 0

    async def ask(self) -> Reply | None:
        """The reply, or None for a failure that does not count yet."""
        reply = await self._runtime.requests.send(self._address, self._request)
        silent = isinstance(reply, Refusal) and reply.outcome.status in SILENT
        self._missed = self._missed + 1 if silent else 0
        return None if 0 < self._missed < MISSES else reply

    async def until_lost(self, every: float, stop: Signal[Any]) -> Outcome | None:
        """Ask after each `every` seconds. The failure, or None if stopped."""
        await self._runtime.wait(stop, seconds=every)
        while not stop.done:
            if isinstance(reply := await self.ask(), Refusal) and not stop.done:
                return reply.outcome
            await self._runtime.wait(stop, seconds=every)
        return None


class Watchdog:
    """Finds the calls and copies of a pump that never return.

    It counts how often it has seen each running, and not the time. So a pause of this whole
    process, however long, counts only once. Nor does it count while a read may only be waiting
    for one of the library's two locks, which a call to a sick peer can hold for long:

    - A link's first read fetches the peer's table through a buffer that all links share, and so
      does linking. A call to a peer whose fabric is down holds that buffer until it times out.
    - No read starts while an unlink runs. Whoever has asked for the unlink watches that.
    """

    def __init__(self, runtime: Runtime, pump: "_native.Half") -> None:
        self._runtime, self._pump = runtime, pump
        self._looks: dict[tuple[int, bool], int] = {}  # how often each has been seen running
        self._first_reads: set[int] = set()  # those that were running at the last look

    async def stuck_work(self) -> list["_native.Work"]:
        """Wait for one call timeout, and look."""
        await self._runtime.wait(seconds=self._runtime.policy.call_timeout)
        running = {(work.number, work.copy): work for work in self._pump.running()}
        first_reads = {work.number for work in running.values() if work.first_read}
        buffer_has_moved_on = bool(self._first_reads - first_reads)
        self._first_reads = first_reads
        looks = {}
        for key, work in running.items():
            if work.first_read and buffer_has_moved_on and not self._runtime.dead.done:
                looks[key] = 0
            else:
                looks[key] = self._looks.get(key, 0) + (0 if self._may_wait_for_a_job(work) else 1)
        self._looks = looks
        return [work for key, work in running.items() if looks[key] > STUCK_CALLS]

    def _may_wait_for_a_job(self, work: "_native.Work") -> bool:
        runtime = self._runtime
        if work.copy or runtime.dead.done:
            return False
        for job, started, _ in runtime.jobs.running.values():
            if isinstance(job, UnlinkClusters):
                return True
            age = runtime.now - started
            if (
                work.first_read
                and isinstance(job, LinkClusters)
                and work.seconds < age < job.timeout
            ):
                return True
        return False


def copier_fault(why: str) -> Outcome:
    """An agent dies of this, whatever its policy says: no later copy could be believed."""
    return Outcome(Status.COPY_CACHE_FAILED, f"a copy on this device failed: {why}")
