"""A decode device's pump as the core sees it: the waves that are in it, and their ends."""

import itertools
from typing import TYPE_CHECKING

from pdkv.core.links.queue import Part
from pdkv.core.runtime import Runtime
from pdkv.core.watchdog import Watchdog, copier_fault
from pdkv.settings.staging_area import AreaSize

if TYPE_CHECKING:
    from pdkv import _native


class Pumping:
    """The threads that make the pump's calls read `parts`."""

    def __init__(
        self, runtime: Runtime, native: "_native.ReaderHalf", area: AreaSize, world_size: int
    ) -> None:
        self.native, self.area = native, area
        self.world_size = world_size  # of this device's engine
        self.parts: dict[int, Part] = {}
        self._runtime = runtime
        self._numbers = itertools.count(1)
        self._watched = False

    def enter(self, part: Part) -> int:
        self.parts[number := next(self._numbers)] = part
        if not self._watched:
            self._watched = True
            self._runtime.spawn(self._watch())
        return number

    def take_ends(self) -> None:
        for end in self.native.take_ends():
            if end.code and (why := self.native.fault()):
                self._runtime.die(copier_fault(why))
            part = self.parts.pop(end.wave)
            if not part.over:
                part.queue.on_end(part, end)

    async def _watch(self) -> None:
        watchdog = Watchdog(self._runtime, self.native)
        while any(not part.over for part in self.parts.values()):
            for work in await watchdog.stuck_work():
                for queue in dict.fromkeys(part.queue for part in self.parts.values()):
                    if not work.copy and queue.number != work.link:  # all links share the copier
                        continue
                    what = "a scatter" if work.copy else f"a read from {queue.address}"
                    self._runtime.die_stuck(what)
                    queue.abandon(self._runtime.dead.value)
        self._watched = False
