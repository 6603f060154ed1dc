"""A prompt rank's staging slots, leased to readers as blocks are."""

import itertools
from collections import Counter
from typing import NamedTuple

from pdkv.cache.layout import Layout
from pdkv.control.messages import DONE, Reply, Stage, Staged, Unstage, refuse
from pdkv.core import limits
from pdkv.core.actions import Copy
from pdkv.core.context import Context
from pdkv.core.kernel import Signal, Timer, Tokens
from pdkv.status import Status

SLOTS = 8
_SHARE = SLOTS // 2  # that one reader may hold, so that a frozen one cannot starve the rest


class _Grant(NamedTuple):
    generation: int
    reader: int
    expiry: Timer


class Staging:
    def __init__(self, context: Context, layout: Layout, slot_bytes: int) -> None:
        self.slots = Tokens(context, SLOTS)
        self._context = context
        self._layout = layout
        self._slot_bytes = slot_bytes
        self._grants: dict[int, _Grant] = {}
        self._generations = itertools.count(1)
        self._wanted: Counter[int] = Counter()  # slots held or awaited, by reader
        self._retired: Signal[None] = Signal(context)

    async def stage(self, request: Stage) -> Reply:
        context, selection, reader = self._context, request.selection, request.reader
        if not selection.fits(self._layout) or selection.nbytes(self._layout) > self._slot_bytes:
            return refuse(Status.PARAM_INVALID, "the gather does not fit the cache or a slot")
        full = refuse(Status.DEVICE_OUT_OF_MEMORY, "no staging slot came free; see staging_bytes")
        if self._wanted[reader] >= _SHARE or self._wanted.total() >= limits.QUEUED_GATHERS:
            return full
        self._wanted[reader] += 1
        slot = await self.slots.take(self._retired, request.patience)
        if slot is None:
            self._let_go(reader, None)
            return full
        gather = context.start(Copy(selection, slot, gather=True))
        if not await context.finishes(gather, "a gather"):
            return refuse(Status.COPY_CACHE_FAILED, "the gather never returned")
        if not gather.value.outcome.ok:
            self._let_go(reader, slot)
            return refuse(*gather.value.outcome)
        expiry = context.after(request.lease, lambda: self._free(slot))
        grant = self._grants[slot] = _Grant(next(self._generations), reader, expiry)
        return Staged(slot, grant.generation)

    def unstage(self, request: Unstage) -> Reply:
        grant = self._grants.get(request.slot)
        if grant is None or grant.generation != request.generation:
            return refuse(Status.WAIT_PROC_TIMEOUT, "the staging slot's lease ran out")
        self._free(request.slot)
        return DONE

    def forget(self, reader: int) -> None:
        for slot in [slot for slot, grant in self._grants.items() if grant.reader == reader]:
            self._free(slot)

    def retire(self) -> None:
        self._retired.set(None)

    def _free(self, slot: int) -> None:
        grant = self._grants.pop(slot)
        grant.expiry.cancel()
        self._let_go(grant.reader, slot)

    def _let_go(self, reader: int, slot: int | None) -> None:
        self._wanted[reader] -= 1
        if not self._wanted[reader]:
            del self._wanted[reader]
        if slot is not None:
            self.slots.give(slot)
