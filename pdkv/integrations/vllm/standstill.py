"""Ends a standstill between engines that both offer and pull.

Two such engines can fill their caches with offers for each other, so that neither has blocks to
pull into. Behind a proxy that calls the decode engine first, they can fill them with requests that
await each other's prefills. Neither can see the other's queue. So an engine that has stood still
for lack of blocks stops waiting for others, and computes those prompts itself.

Under some schedulers, the prefills of one engine can wait for each other's blocks too
(`old_schedulers.py`). Those that have not begun to run then give theirs back.
"""

import time
from typing import Any

from vllm.v1.request import RequestStatus

from pdkv.integrations.vllm import old_schedulers
from pdkv.integrations.vllm.loads import Loads
from pdkv.integrations.vllm.shortfalls import free_blocks_now

_PATIENCE = 1.0  # seconds
_QUEUED = (RequestStatus.WAITING, RequestStatus.PREEMPTED)


class Standstill:
    def __init__(self, scheduler: Any, loads: Loads) -> None:
        self._scheduler = scheduler
        self._loads = loads
        self._has_old_scheduler = old_schedulers.is_one(scheduler)
        self._since: float | None = None

    def on_step_planned(self, plan: Any, *, frees_blocks: bool) -> None:
        now = time.monotonic()
        if frees_blocks or not self._stands_still(plan):
            self._since = None
        elif self._since is None:
            self._since = now
        elif now - self._since > _PATIENCE:
            self._since = None
            self._loads.do_without_peers()
            for request in self._in_the_way():
                free_blocks_now(self._scheduler, request)

    def _stands_still(self, plan: Any) -> bool:
        """Whether nothing runs and nothing is pulled, though a request is ready to go on."""
        scheduler = self._scheduler
        is_paused = not scheduler.get_num_unfinished_requests()
        if plan.num_scheduled_tokens or is_paused or self._loads.is_pulling():
            return False
        if self._in_the_way():
            return True
        return not scheduler.running and any(
            request.status in _QUEUED and not self._loads.holds_back(request)
            for request in scheduler.requests.values()
        )

    def _in_the_way(self) -> list[Any]:
        """The requests that hold blocks, with no promise of the others that they need."""
        if not self._has_old_scheduler:
            return []
        return [each for each in self._loads.loaded_prefills() if each.num_computed_tokens]
