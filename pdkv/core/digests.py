"""Digests of a cache's rows, with which a reader checks what it has read (pulls/verify.py).

A copier has scratch memory for one digest, and its copies wait while it makes one. So digests take
turns. A device that both offers and pulls has a copier for each, and a `Digests` for each too.
"""

from pdkv.cache.layout import Layout, Selection
from pdkv.core.effects import DigestTokens, JobResult
from pdkv.core.kernel import Semaphore, Signal
from pdkv.core.runtime import Runtime
from pdkv.core.watch import copier_fault
from pdkv.settings import limits
from pdkv.status import Status
from pdkv.wire.messages import Digest, Reply, refuse

_BUSY = refuse(Status.LINK_BUSY, "too many digests are waiting for the device")


class Digests:
    def __init__(self, runtime: Runtime, layout: Layout, *, serving: bool) -> None:
        self.turns = Semaphore(runtime, 1)
        self._runtime = runtime
        self._layout = layout
        self._serving = serving
        self._job: Signal[JobResult] | None = None
        self._waiting = 0
        self._retired = False

    async def serve(self, request: Digest) -> Reply:
        """For a reader, who waits for a turn only as long as its patience."""
        runtime = self._runtime
        if not self._allows(request):
            return refuse(Status.PARAM_INVALID, "the digest is outside the cache, or too large")
        if self._waiting >= limits.QUEUED_DIGESTS:
            return _BUSY
        late: Signal[None] = Signal(runtime)
        timer = runtime.after(request.patience, lambda: late.set(None))
        self._waiting += 1
        taken = await self.turns.take(late)
        self._waiting -= 1
        timer.cancel()
        if not taken:
            return _BUSY
        return await self.run(request.selections, on_host=request.on_host)

    def _allows(self, request: Digest) -> bool:
        layout, selections = self._layout, request.selections
        if len(selections) > limits.SAMPLE_SPOTS:
            return False
        if any(each.blank or not each.fits(layout) for each in selections):
            return False
        rows = sum(each.count for each in selections)
        most = limits.SAMPLE_BYTES if request.on_host else limits.DIGEST_BYTES
        return rows <= 2 or sum(each.nbytes(layout) for each in selections) <= most

    async def run(self, selections: list[Selection], *, on_host: bool) -> Reply:
        """The caller has taken the turn, and this gives it back."""
        runtime = self._runtime
        reply: Reply = refuse(Status.KV_CACHE_NOT_EXIST, "the agent has slept or closed")
        if not (self._retired or runtime.dead.done):
            job = self._job = runtime.jobs.start(DigestTokens(selections, on_host, self._serving))
            if not await runtime.finishes(job, "a digest"):
                reply = refuse(Status.COPY_CACHE_FAILED, "the digest never returned")
            else:
                outcome = job.value.outcome
                reply = job.value.value if outcome.ok else refuse(outcome.status, outcome.message)
                if outcome.status is Status.COPY_CACHE_FAILED:
                    runtime.die(copier_fault(outcome.message))
        self.turns.give()
        return reply

    async def retire(self) -> None:
        """When this returns, no digest reads the cache."""
        self._retired = True
        if self._job:
            await self._runtime.finishes(self._job, "a digest")
