"""The one way to watch a peer: ask it the same thing again and again, and count its silences."""

from collections.abc import Collection
from typing import Any

from pdkv.control.messages import Refusal, Reply, Request
from pdkv.core.runtime.kernel import Signal
from pdkv.core.runtime.runtime import Runtime
from pdkv.status import Outcome, Status

MISSES = 3
SILENT = (Status.WAIT_PROC_TIMEOUT,)


class Watch:
    """A failure with a status in `excused` counts only if it is the `misses`-th in a row."""

    def __init__(
        self,
        runtime: Runtime,
        address: str,
        request: Request,
        misses: int = MISSES,
        excused: Collection[Status] = SILENT,
    ) -> None:
        self._runtime, self._address, self._request = runtime, address, request
        self._misses, self._excused, self._missed = misses, excused, 0

    async def ask(self) -> Reply | None:
        """The reply, or None for a failure that does not count yet."""
        reply = await self._runtime.requests.send(self._address, self._request)
        excused = isinstance(reply, Refusal) and reply.outcome.status in self._excused
        self._missed = self._missed + 1 if excused else 0
        return None if 0 < self._missed < self._misses else reply

    async def until_lost(self, first: float, every: float, stop: Signal[Any]) -> Outcome | None:
        """Ask after `first` seconds and then every so often. The failure, or None if stopped."""
        await self._runtime.wait(stop, seconds=first)
        while not stop.done:
            if isinstance(reply := await self.ask(), Refusal) and not stop.done:
                return reply.outcome
            await self._runtime.wait(stop, seconds=every)
        return None
