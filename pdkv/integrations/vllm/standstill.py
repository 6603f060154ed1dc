"""Ends a standstill between engines that both offer and pull.

Two such engines can fill their caches with offers for each other, so that neither has blocks to
pull into. Behind a proxy that calls the decode engine first, they can fill them with requests that
await each other's prefills. Neither can see the other's queue. So an engine that has stood still
for lack of blocks stops waiting for others, and computes those prompts itself.
"""

import time
from typing import Any

from vllm.v1.request import RequestStatus

from pdkv.integrations.vllm.loads import Loads

_PATIENCE = 1.0  # seconds
_QUEUED = (RequestStatus.WAITING, RequestStatus.PREEMPTED)


class Standstill:
    def __init__(self, scheduler: Any, loads: Loads) -> None:
        self._scheduler = scheduler
        self._loads = loads
        self._since: float | None = None

    def on_step_planned(self, *, frees_blocks: bool) -> None:
        now = time.monotonic()
        if frees_blocks or not self._stands_still():
            self._since = None
        elif self._since is None:
            self._since = now
        elif now - self._since > _PATIENCE:
            self._since = None
            self._loads.do_without_peers()

    def _stands_still(self) -> bool:
        """Whether nothing runs and nothing is pulled, though a request is ready to start."""
        scheduler = self._scheduler
        is_paused = not scheduler.get_num_unfinished_requests()
        if scheduler.running or is_paused or self._loads.is_pulling():
            return False
        return any(
            request.status in _QUEUED and not self._loads.holds_back(request)
            for request in scheduler.requests.values()
        )
