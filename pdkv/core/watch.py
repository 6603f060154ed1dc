"""The one way to watch a peer: ask it the same thing again and again, and count its silences."""

from typing import Any

from pdkv.core.kernel import Signal
from pdkv.core.runtime import Runtime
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
