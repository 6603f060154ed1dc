"""A rank's method for telling its engine's scheduler what it has written."""

from pdkv.agents.base import AgentBase
from pdkv.errors import AgentUnhealthyError, InvalidArgumentError
from pdkv.settings import limits
from pdkv.settings.parse import parse_buffer


class Reporting(AgentBase):
    def report(self, data: bytes, *, ready: object = None) -> None:
        """Send `data` to the agent over this engine's ranks, whose `reports()` then gives it.

        It leaves once the work on the caller's current stream is done; `ready` is as in `offer`.
        It may arrive more than once, and before an earlier report.
        """
        data = parse_buffer("data", data, limits.REPORT_BYTES)
        self._check_alive()
        node = self._node
        desk = node.engine_desk
        if desk is None:
            raise InvalidArgumentError(
                "this agent has nobody to report to; start for_ranks(addresses) over it first"
            )
        if node.reports.on_their_way >= limits.REPORTS:
            raise AgentUnhealthyError(
                f"{limits.REPORTS} reports wait for {desk}, which is the limit",
                reason="overloaded",
                details={},
            )
        event = None if ready is True else self._streams.event("ready", ready)
        self._loop.post(lambda: node.runtime.spawn(node.reports.send(desk, data, event)))
