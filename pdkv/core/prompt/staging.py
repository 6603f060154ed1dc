"""A prompt rank's staging area, whose ranges are leased to readers as blocks are."""

import itertools
from collections import Counter
from typing import NamedTuple

from pdkv.control.messages import DONE, RankInfo, Reply, Stage, Staged, Unstage, refuse
from pdkv.core import limits
from pdkv.core.planning.pages import AreaSize
from pdkv.core.runtime.area import Area
from pdkv.core.runtime.effects import Copy
from pdkv.core.runtime.kernel import Signal, Timer
from pdkv.core.runtime.runtime import Runtime
from pdkv.status import Status

_SHARE = 4  # ranges that one reader may hold, so that a frozen one cannot starve the rest


class _Grant(NamedTuple):
    offset: int
    reader: int
    expiry: Timer


class Staging:
    def __init__(self, runtime: Runtime, info: RankInfo) -> None:
        self.area = Area(runtime, AreaSize(info.staging_bytes, info.page_bytes, info.slot_bytes))
        self._runtime = runtime
        self._layout = info.layout
        self._grants: dict[int, _Grant] = {}  # by generation
        self._generations = itertools.count(1)
        self._wanted: Counter[int] = Counter()  # ranges held or awaited, by reader
        self._retired: Signal[None] = Signal(runtime)

    async def stage(self, request: Stage) -> Reply:
        runtime, selection, reader = self._runtime, request.selection, request.reader
        nbytes = selection.nbytes(self._layout) if selection.fits(self._layout) else 0
        if not 0 < nbytes <= self.area.size.slot_bytes:
            return refuse(Status.PARAM_INVALID, "the gather does not fit the cache or staging")
        full = refuse(Status.DEVICE_OUT_OF_MEMORY, "no staging came free; see staging_bytes")
        if self._wanted[reader] >= _SHARE or self._wanted.total() >= limits.QUEUED_GATHERS:
            return full
        self._wanted[reader] += 1
        alignment = 1 if request.anywhere else 0
        offset = await self.area.take(nbytes, self._retired, request.patience, alignment=alignment)
        if offset is None:
            self._let_go(reader, None)
            return full
        gather = runtime.jobs.start(Copy(selection, offset, gather=True))
        if not await runtime.finishes(gather, "a gather"):
            return refuse(Status.COPY_CACHE_FAILED, "the gather never returned")
        if not gather.value.outcome.ok:
            self._let_go(reader, offset)
            return refuse(*gather.value.outcome)
        generation = next(self._generations)
        expiry = runtime.after(request.lease, lambda: self._free(generation))
        self._grants[generation] = _Grant(offset, reader, expiry)
        return Staged(0, generation, offset)

    def unstage(self, request: Unstage) -> Reply:
        if request.generation not in self._grants:
            return refuse(Status.WAIT_PROC_TIMEOUT, "the lease on the staging range ran out")
        self._free(request.generation)
        return DONE

    def forget(self, reader: int) -> None:
        for generation in [at for at, grant in self._grants.items() if grant.reader == reader]:
            self._free(generation)

    def retire(self) -> None:
        self._retired.set(None)

    def _free(self, generation: int) -> None:
        grant = self._grants.pop(generation)
        grant.expiry.cancel()
        self._let_go(grant.reader, grant.offset)

    def _let_go(self, reader: int, offset: int | None) -> None:
        self._wanted[reader] -= 1
        if not self._wanted[reader]:
            del self._wanted[reader]
        if offset is not None:
            self.area.give(offset)
