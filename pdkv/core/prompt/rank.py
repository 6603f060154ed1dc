"""The prompt side of one device: who is linked to it, and its staging area."""

from dataclasses import dataclass
from typing import Any

from pdkv.control.messages import (
    DONE,
    LINK_QUEUE,
    Attach,
    Attached,
    Detach,
    Heartbeat,
    RankInfo,
    RankRequest,
    Reply,
    Stage,
    refuse,
)
from pdkv.core import limits
from pdkv.core.links.batcher import Unlinker
from pdkv.core.prompt.staging import Staging
from pdkv.core.runtime.effects import Copy
from pdkv.core.runtime.kernel import Signal
from pdkv.core.runtime.runtime import Context
from pdkv.status import Outcome, Status


@dataclass
class _Visitor:
    generation: int
    silence: float
    attached: float
    heard: float
    leaving: Signal[None]
    left: Signal[Outcome]


class Rank:
    def __init__(self, context: Context, info: RankInfo) -> None:
        self.info = info
        self._context = context
        self._staging = Staging(context, info)
        self._unlinker = Unlinker(context)
        self._visitors: dict[int, _Visitor] = {}
        self._retired = False

    def serve(self, request: RankRequest) -> Reply | Signal[Reply]:
        if request.cluster != self.info.cluster or self._retired:
            if isinstance(request, Detach):
                return DONE
            return refuse(Status.KV_CACHE_NOT_EXIST, "the rank has restarted, slept or closed")
        if isinstance(request, Heartbeat):
            visitor = self._visitors.get(request.reader)
            if visitor is None or visitor.leaving.done:
                return refuse(Status.NOT_YET_LINK, "the rank has dropped its half of the link")
            visitor.heard = self._context.now
            return DONE
        if isinstance(request, Attach):
            return self._context.spawn(self._attach(request))
        if isinstance(request, Detach):
            return self._context.spawn(self._detach(request))
        if isinstance(request, Stage):
            return self._context.spawn(self._staging.stage(request))
        return self._staging.unstage(request)

    async def _attach(self, request: Attach) -> Reply:
        context = self._context
        # An unlink that is still running here would take the new link with it.
        while (visitor := self._visitors.get(request.reader)) and visitor.leaving.done:
            await visitor.left
        if visitor:
            visitor.generation = max(visitor.generation, request.generation)
            visitor.heard = context.now
        elif self._retired or len(self._visitors) >= limits.PEERS:
            cause = f"the rank is closing, or has {limits.PEERS} readers, which is its limit"
            return refuse(Status.LINK_FAILED, cause)
        else:
            terms = request.generation, request.silence, context.now, context.now
            visitor = _Visitor(*terms, Signal(context), Signal(context))
            self._visitors[request.reader] = visitor
            context.spawn(self._host(request.reader, visitor))
        if LINK_QUEUE not in request.features:
            return DONE
        # The library does not tell this side when a link is made, so recent readers all count.
        since = context.now - context.policy._link_seconds
        others = (each for each in self._visitors.values() if each is not visitor)
        return Attached(sum(each.attached > since for each in others))

    async def _detach(self, request: Detach) -> Reply:
        visitor = self._visitors.get(request.reader)
        if visitor is None:  # reaped, perhaps before a stuck link call made its half here
            await self._attach(Attach(request.cluster, request.reader, request.generation, 1.0))
            visitor = self._visitors.get(request.reader)
        if visitor is None or visitor.generation > request.generation:
            return DONE
        visitor.leaving.set(None)
        outcome = await visitor.left
        return DONE if outcome.ok else refuse(Status.UNLINK_FAILED, outcome.message)

    async def _host(self, reader: int, visitor: _Visitor) -> None:
        context = self._context
        while not visitor.leaving.done:
            heard = visitor.heard
            await context.wait(visitor.leaving, seconds=heard + visitor.silence - context.now)
            if not visitor.leaving.done and visitor.heard == heard:
                context.counters.reaped_peers += 1
                context.note("warning", f"reaping cluster {reader}, which has fallen silent")
                visitor.leaving.set(None)
        self._staging.forget(reader)
        outcome = await self._unlinker.unlink(reader, f"cluster {reader}")
        del self._visitors[reader]
        visitor.left.set(outcome)

    async def retire(self) -> None:
        context = self._context
        self._retired = True
        self._staging.retire()
        for visitor in self._visitors.values():
            visitor.leaving.set(None)
        await context.all_of(visitor.left for visitor in self._visitors.values())
        gathers = [result for job, _, result in context.jobs.values() if isinstance(job, Copy)]
        await context.finishes(context.all_of(gathers), "a gather")

    def stats(self) -> dict[str, Any]:
        return {
            "num_blocks": self.info.layout.num_blocks,
            "block_size": self.info.layout.block_size,
            "links": len(self._visitors),
            "staging_bytes": self.info.staging_bytes,
            "staging_bytes_used": self._staging.area.used,
        }
