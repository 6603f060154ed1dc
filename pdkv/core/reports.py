"""What an engine's ranks tell its scheduler, where the engine has no channel of its own for that.

A scheduler may offer only what every rank has written. The stages of a pipeline, for one, finish a
chunk at different times, and each may keep it in other blocks. A report is the caller's own bytes.
It is sent until it is acknowledged, so it may arrive twice, and overtake an earlier one.
"""

from collections import deque
from collections.abc import Callable

from pdkv.core.runtime import Runtime
from pdkv.settings import limits
from pdkv.status import Status
from pdkv.wire.messages import DONE, Done, Reply, Report, refuse


class Reports:
    """On a rank, those that are on their way. On a scheduler, those that have `arrived`."""

    def __init__(self, runtime: Runtime) -> None:
        self.arrived: deque[bytes] = deque()  # any thread may take from it
        self.on_arrival: Callable[[], None] = lambda: None
        self.on_their_way = 0
        self._runtime = runtime

    def serve(self, report: Report) -> Reply:
        if len(self.arrived) >= limits.REPORTS:
            cause = f"{limits.REPORTS} reports have not been collected, which is the limit"
            return refuse(Status.LINK_BUSY, cause)
        self.arrived.append(report.data)
        self.on_arrival()
        return DONE

    async def send(self, desk: str, data: bytes, event: object) -> None:
        """Deliver a report once the device has passed `event`, if there is one."""
        runtime = self._runtime
        self.on_their_way += 1
        try:
            if event is not None:
                outcome = await runtime.events.wait_for(event, runtime.dead)
                if not outcome.ok:
                    runtime.note("error", f"a report is not sent: {outcome.message}")
                    return
            await self._deliver(desk, Report(data))
        finally:
            self.on_their_way -= 1

    async def _deliver(self, desk: str, report: Report) -> None:
        runtime = self._runtime
        give_up = runtime.now + runtime.policy.max_hold  # by then its offer has expired
        pause = runtime.policy.backoff
        while not runtime.dead.done and runtime.now < give_up:
            if isinstance(await runtime.requests.send(desk, report), Done):
                return
            runtime.warn("report", f"the engine's agent at {desk} has not taken a report yet")
            await runtime.wait(runtime.dead, seconds=pause)
            pause = min(2 * pause, runtime.policy.max_backoff)
