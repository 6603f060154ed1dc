"""Moves one wave: all of its reads at once, with one outcome after every one has stopped."""

from collections.abc import Sequence

from pdkv.control.messages import PAGES, RankInfo, Reply, Stage, Staged, Unstage, outcome_of
from pdkv.core.links.link import Link, Read
from pdkv.core.planning import waves as plan
from pdkv.core.policy import GRAVE
from pdkv.core.runtime.area import Area, AreaSize, power_of_two_within
from pdkv.core.runtime.effects import Copy, ReadBlocks, ReadRange
from pdkv.core.runtime.kernel import Signal
from pdkv.core.runtime.runtime import Context
from pdkv.status import OK, Outcome, Status

_SLOT_LEASE_CALLS = 3  # a slot may wait for the call ahead of it, and then be read


class Mover:
    """`halt` stops the reads that have not started. `lost` means that some may still write."""

    def __init__(self, context: Context, area: Area, links: Sequence[Link]) -> None:
        self.halt: Signal[Outcome] = Signal(context)
        self.lost = False
        self.nbytes = self.reads = 0
        self._context = context
        self._area = area
        self._links = {link.rank.cluster: link for link in links}
        self._failure: Outcome | None = None
        self._queued: list[Read] = []

    @property
    def started(self) -> bool:
        return any(read.started for read in self._queued)

    async def move(self, wave: plan.Wave) -> Outcome:
        if len(wave.reads) == 1:
            await self._move(wave.reads[0])
        else:
            await self._context.all_of(self._context.spawn(self._move(r)) for r in wave.reads)
        return self._failure or OK

    async def _move(self, piece: plan.Direct | plan.Staged) -> None:
        link = self._links[piece.source.rank.cluster]
        if isinstance(piece, plan.Direct):
            job = ReadBlocks(link.rank.cluster, piece.source.calls, piece.pairs)
            outcome = await self._read(link, Read(self._context, job, piece.nbytes), piece.reads)
        elif (turn := await link.window.take(self.halt)) is None:
            outcome = None
        else:
            outcome = await self._staged(link, piece)
            link.window.give(turn)

        if outcome is None:
            self._failure = self._failure or self.halt.value
        elif not outcome.ok:
            outcome = Outcome(outcome.status, f"read from {link.rank.address}: {outcome.message}")
            grave = self._context.policy.action(outcome.status) in GRAVE
            # A read that found its link gone is only the echo of the failure that took it down.
            if grave or not self._failure or self._failure.status is Status.NOT_YET_LINK:
                self._failure = outcome
            self.halt.set(outcome)

    async def _read(self, link: Link, read: Read, pieces: int) -> Outcome | None:
        self._queued.append(read)
        link.submit(read, self.halt)
        outcome = await read.done
        self.lost |= read.lost
        if outcome and outcome.ok:
            self.nbytes += read.nbytes
            self.reads += pieces
        return outcome

    async def _staged(self, link: Link, piece: plan.Staged) -> Outcome | None:
        # Their slot is taken before ours, and ours waits for nothing remote but the read itself,
        # so no cycle of waits can form.
        context, rank = self._context, link.rank
        timeout = context.policy.call_timeout
        paged, terms = PAGES in rank.features, (timeout / 2, _SLOT_LEASE_CALLS * timeout)
        request = Stage(rank.cluster, link.reader, piece.theirs, *terms, anywhere=paged)

        def unstage(grant: Reply) -> Signal[Reply]:
            if not isinstance(grant, Staged):
                return context.resolved(grant)
            return context.request(
                rank.address, Unstage(rank.cluster, grant.slot, grant.generation)
            )

        granted = context.request(rank.address, request)
        await context.wait(granted, self.halt)
        if granted.done and not isinstance(granted.value, Staged):
            return outcome_of(granted.value, Staged)
        if not granted.done:
            granted.then(unstage)
            return None
        grant = granted.value
        assert isinstance(grant, Staged)
        there, unit = grant.slot * rank.slot_bytes + grant.offset, _unit(rank, self._area.size)
        lead = there % unit
        slot = await self._area.take(lead + piece.nbytes, self.halt, alignment=unit)
        if slot is None:
            unstage(grant)
            return None

        staging_id = None if paged else rank.staging_id
        job = ReadRange(rank.cluster, there - lead, slot, lead + piece.nbytes, unit, staging_id)
        outcome = await self._read(link, Read(context, job, piece.nbytes), 1)
        confirmed = unstage(grant)
        if outcome and outcome.ok:
            scatter = context.start(Copy(piece.mine, slot + lead, gather=False))
            self.lost |= not await context.finishes(scatter, "a scatter")
            outcome = scatter.value.outcome if scatter.done else context.dead.value
        if not self.lost:
            self._area.give(slot)
        if not outcome or not outcome.ok:
            return outcome
        await context.wait(confirmed, self.halt)
        return outcome_of(confirmed.value) if confirmed.done else None


def _unit(rank: RankInfo, mine: AreaSize) -> int:
    """The pieces in which a peer's staging area is read. They must divide our own."""
    if PAGES in rank.features:
        return min(rank.page_bytes, mine.page_bytes)
    return min(
        power_of_two_within(min(rank.slot_bytes, mine.slot_bytes)), mine.nbytes & -mine.nbytes
    )
