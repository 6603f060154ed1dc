"""Moves a pull's waves: all the reads of one at once, with one outcome after all have stopped."""

from collections.abc import Sequence

from pdkv.control.messages import PAGES, Reply, Stage, Staged, Unstage, outcome_of
from pdkv.core.links.link import Link
from pdkv.core.links.reads import Read
from pdkv.core.planning import waves as plan
from pdkv.core.planning.pages import read_unit
from pdkv.core.policy import GRAVE
from pdkv.core.runtime.area import Area
from pdkv.core.runtime.effects import Copy, ReadBlocks, ReadRange
from pdkv.core.runtime.kernel import Signal
from pdkv.core.runtime.runtime import Runtime
from pdkv.status import OK, Outcome, Status

_SLOT_LEASE_CALLS = 3  # a slot may wait for the call ahead of it, and then be read


class Mover:
    """`halt` stops the reads that have not started. `lost` means that some may still write."""

    def __init__(self, runtime: Runtime, area: Area, total: int) -> None:
        self.halt: Signal[Outcome] = Signal(runtime)
        self.lost = False
        self.nbytes = self.reads = 0
        self._runtime, self._area = runtime, area
        self._most = self.wave_limit = runtime.policy.wave_blocks or total  # in blocks
        self._wave = range(0)
        self._failure: Outcome | None = None
        self._queued: list[tuple[Read, int]] = []

    @property
    def touched(self) -> int:
        """The block after the last that a read may have written to."""
        return max((stop for read, stop in self._queued if read.started), default=0)

    def shrink(self) -> bool:
        blocks = len(self._wave)
        if blocks:
            self.wave_limit = max(1, blocks // 2)
            self._wave = self._wave[: self.wave_limit]
        return blocks > 1

    async def move(self, wave: plan.Wave, start: int, links: Sequence[Link]) -> Outcome:
        runtime, by_cluster = self._runtime, {link.rank.cluster: link for link in links}
        self._wave, self._failure, self.halt = range(start, wave.stop), None, Signal(runtime)
        moves = [self._move(read, by_cluster[read.source.rank.cluster]) for read in wave.reads]
        await (moves[0] if len(moves) == 1 else runtime.all_of(map(runtime.spawn, moves)))
        if self._failure:
            return self._failure
        self.wave_limit = min(2 * self.wave_limit, self._most)
        direct = all(isinstance(read, plan.DirectRead) for read in wave.reads)
        runtime.counters.waves["direct" if direct else "staged"] += 1
        return OK

    async def _move(self, piece: plan.DirectRead | plan.StagedRead, link: Link) -> None:
        if isinstance(piece, plan.DirectRead):
            job = ReadBlocks(link.rank.cluster, piece.source.calls, piece.pairs)
            outcome = await self._read(link, Read(self._runtime, job, piece.nbytes), piece.reads)
        elif not await link.reads.window.take(self.halt):
            outcome = None
        else:
            outcome = await self._staged(link, piece)
            link.reads.window.give()

        if outcome is None:
            self._failure = self._failure or self.halt.value
        elif not outcome.ok:
            outcome = Outcome(outcome.status, f"read from {link.rank.address}: {outcome.message}")
            grave = self._runtime.policy.action(outcome.status) in GRAVE
            # A read that found its link gone says less than the failure that took it down.
            if grave or not self._failure or self._failure.status is Status.NOT_YET_LINK:
                self._failure = outcome
            self.halt.set(outcome)

    async def _read(self, link: Link, read: Read, pieces: int) -> Outcome | None:
        self._queued.append((read, self._wave.stop))
        link.reads.submit(read, self.halt)
        outcome = await read.done
        self.lost |= read.lost
        if outcome and outcome.ok:
            self.nbytes += read.nbytes
            self.reads += pieces
        return outcome

    async def _staged(self, link: Link, piece: plan.StagedRead) -> Outcome | None:
        # Their slot is taken before ours, and ours waits for nothing remote but the read itself,
        # so no cycle of waits can form.
        runtime, rank = self._runtime, link.rank
        timeout = runtime.policy.call_timeout
        paged, terms = PAGES in rank.features, (timeout / 2, _SLOT_LEASE_CALLS * timeout)
        request = Stage(rank.cluster, link.reader, piece.theirs, *terms, anywhere=paged)

        def unstage(grant: Reply) -> Signal[Reply]:
            if not isinstance(grant, Staged):
                return runtime.resolved(grant)
            return runtime.requests.send(
                rank.address, Unstage(rank.cluster, grant.slot, grant.generation)
            )

        granted = runtime.requests.send(rank.address, request)
        await runtime.wait(granted, self.halt)
        if granted.done and not isinstance(granted.value, Staged):
            return outcome_of(granted.value, Staged)
        if not granted.done:
            granted.then(unstage)
            return None
        grant = granted.value
        assert isinstance(grant, Staged)
        there, unit = grant.slot * rank.slot_bytes + grant.offset, read_unit(rank, self._area.size)
        lead = there % unit
        slot = await self._area.take(lead + piece.nbytes, self.halt, alignment=unit)
        if slot is None:
            unstage(grant)
            return None

        staging_id = None if paged else rank.staging_id
        job = ReadRange(rank.cluster, there - lead, slot, lead + piece.nbytes, unit, staging_id)
        outcome = await self._read(link, Read(runtime, job, piece.nbytes), 1)
        confirmed = unstage(grant)
        if outcome and outcome.ok:
            scatter = runtime.jobs.start(Copy(piece.mine, slot + lead, gather=False))
            self.lost |= not await runtime.finishes(scatter, "a scatter")
            outcome = scatter.value.outcome if scatter.done else runtime.dead.value
        if not self.lost:
            self._area.give(slot)
        if not outcome or not outcome.ok:
            return outcome
        await runtime.wait(confirmed, self.halt)
        return outcome_of(confirmed.value) if confirmed.done else None
