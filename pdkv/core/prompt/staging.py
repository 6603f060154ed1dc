"""A prompt rank's staging area, whose ranges are leased to readers as blocks are.

Taking a range back is always safe, since its reader then gets no yes for it and does not count it.
"""

import itertools
from dataclasses import dataclass

from pdkv.control.messages import (
    DONE,
    RANGE_HEARTBEAT,
    RankInfo,
    Reply,
    Stage,
    Staged,
    Unstage,
    refuse,
)
from pdkv.core import limits
from pdkv.core.planning.pages import AreaSize
from pdkv.core.runtime.area import Area
from pdkv.core.runtime.effects import Gather
from pdkv.core.runtime.kernel import Semaphore, Signal, Timer
from pdkv.core.runtime.runtime import Runtime
from pdkv.status import Status

_RANGES_PER_READER = 16  # held or awaited
# Seconds. A reader says that it is alive while it holds a range, so a short silence
# means that it is frozen. One that is alive may still be stuck in the library.
_SILENT, _STUCK, _LONG_SILENT = 3 * RANGE_HEARTBEAT, 0.5, 1.0
_FULL = refuse(Status.DEVICE_OUT_OF_MEMORY, "no staging came free; see staging_bytes")


@dataclass(eq=False)
class _Reader:
    """`weight` makes the ranks of one decode engine count as one."""

    weight: float
    heard: float = 0.0
    advanced: float = 0.0  # when it last got a range, or gave one back
    held: int = 0  # bytes
    ranges: int = 0  # held or awaited


@dataclass(eq=False)
class _Range:
    reader: _Reader
    request: Stage
    nbytes: int
    offset: Signal[int]
    expiry: Timer | None = None


class Staging:
    def __init__(self, runtime: Runtime, info: RankInfo) -> None:
        self.area = Area(runtime, AreaSize(info.staging_bytes, info.page_bytes))
        self._runtime, self._layout = runtime, info.layout
        self._readers: dict[int, _Reader] = {}  # those that hold or await a range
        self._waiting: list[_Range] = []
        self._leased: dict[int, _Range] = {}  # by generation
        self._generations = itertools.count(1)
        self._copier = Semaphore(runtime, 1)  # so that the first range asked for is ready first
        self._next_look: Timer | None = None
        self._retired: Signal[None] = Signal(runtime)

    async def stage(self, request: Stage) -> Reply:
        runtime, selection = self._runtime, request.selection
        nbytes = selection.nbytes(self._layout) if selection.fits(self._layout) else 0
        if not 0 < nbytes <= self.area.size.part_bytes:
            return refuse(Status.PARAM_INVALID, "the gather does not fit the cache or staging")
        reader = self._readers.get(request.reader) or _Reader(1 / request.siblings)
        if reader.ranges >= _RANGES_PER_READER or len(self._waiting) >= limits.QUEUED_GATHERS:
            return _FULL
        self._readers[request.reader] = reader
        reader.heard, reader.ranges = runtime.now, reader.ranges + 1
        self._waiting.append(wanted := _Range(reader, request, nbytes, Signal(runtime)))
        self._serve()
        await runtime.wait(wanted.offset, self._retired, seconds=request.patience)
        if not wanted.offset.done or not await self._copier.take(self._retired):
            self._end(wanted)
            return _FULL
        gather = runtime.jobs.start(Gather(selection, wanted.offset.value))
        if not await runtime.finishes(gather, "a gather"):
            return refuse(Status.COPY_CACHE_FAILED, "the gather never returned")
        self._copier.give()
        if not gather.value.outcome.ok:
            self._end(wanted)
            return refuse(*gather.value.outcome)
        generation = next(self._generations)
        wanted.expiry = runtime.after(request.lease, lambda: self._free(generation))
        self._leased[generation] = wanted
        if not any(x.reader is reader and x is not wanted for x in self._leased.values()):
            reader.heard = reader.advanced = runtime.now  # until now it has waited for us
        return Staged(generation, wanted.offset.value, self._share(reader))

    def unstage(self, request: Unstage) -> Reply:
        if (leased := self._leased.get(request.generation)) is None:
            return refuse(Status.WAIT_PROC_TIMEOUT, "the staging range was taken back")
        leased.reader.heard = leased.reader.advanced = self._runtime.now
        self._free(request.generation)
        return DONE

    def forget(self, reader: int) -> None:
        for generation in [at for at, x in self._leased.items() if x.request.reader == reader]:
            self._end(self._leased.pop(generation))

    def hear(self, reader: int) -> None:
        if reader in self._readers:
            self._readers[reader].heard = self._runtime.now

    def retire(self) -> None:
        self._retired.set(None)

    def _share(self, reader: _Reader) -> int:
        weights = sum(each.weight for each in self._readers.values())
        return int(self.area.size.nbytes * reader.weight / weights)

    def _serve(self) -> None:
        """The engine that holds least is served first."""
        waiting = self._waiting[:]
        while waiting:
            wanted = min(waiting, key=lambda each: each.reader.held / each.reader.weight)
            waiting.remove(wanted)
            while (offset := self.area.lend(wanted.nbytes)) is None and self._take_back(wanted):
                pass
            if offset is None:
                break
            self._waiting.remove(wanted)
            wanted.reader.held += wanted.nbytes
            wanted.offset.set(offset)
        if self._waiting and not self._next_look:  # a reader may fall silent
            self._next_look = self._runtime.after(RANGE_HEARTBEAT, self._look_again)

    def _look_again(self) -> None:
        self._next_look = None
        self._serve()

    def _take_back(self, wanted: _Range) -> bool:
        """End one lease of a silent reader, the newest first, for a reader below its share."""
        mine, now = wanted.reader, self._runtime.now
        if mine.held and mine.held + wanted.nbytes > self._share(mine):
            return False
        for generation, other in reversed(self._leased.items()):
            reader = other.reader
            if reader is mine:
                continue
            silent, stuck = now - reader.heard, now - reader.advanced > _STUCK
            above = reader.held > self._share(reader)
            if silent > _LONG_SILENT or (above and (stuck or silent > _SILENT)):
                self._end(self._leased.pop(generation))
                return True
        return False

    def _free(self, generation: int) -> None:
        self._end(self._leased.pop(generation))

    def _end(self, ended: _Range) -> None:
        reader = ended.reader
        if ended.expiry:
            ended.expiry.cancel()
        if ended.offset.done:
            reader.held -= ended.nbytes
            self.area.give(ended.offset.value)
        else:
            self._waiting.remove(ended)
        reader.ranges -= 1
        if not reader.ranges:
            del self._readers[ended.request.reader]
        if self._waiting:
            self._runtime.last(self._serve)
