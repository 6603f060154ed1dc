"""Moves a pull's waves. The next one starts as soon as the last one's reads are under way."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from pdkv.control.messages import RankInfo, Reply, Stage, Staged, Unstage, outcome_of
from pdkv.core.decode.phases import Phases
from pdkv.core.links.line import Place
from pdkv.core.links.link import Link
from pdkv.core.links.reads import GONE, Read, ReadJob
from pdkv.core.planning.pages import AreaSize, read_unit
from pdkv.core.planning.waves import DirectRead, Range, StagedRead, Wave
from pdkv.core.policy import GRAVE
from pdkv.core.runtime.effects import ReadBlocks, ReadRange
from pdkv.core.runtime.kernel import Signal
from pdkv.core.runtime.runtime import Runtime
from pdkv.status import OK, Outcome, Status

_RANGE_LEASE_CALLS = 3  # a range may wait for the calls ahead of it, and then be read
_SMALL_RANGE = 4  # times smaller
_MISPLACED = Outcome(Status.PARAM_INVALID, "it named a range outside its own staging area")


class Flight(Struct):
    """A wave that has been started. It has landed when none of its reads is open or has failed."""

    start: int
    stop: int
    read_directly: list[RankInfo] = []
    answers: list[Signal[Reply]] = []  # for each staged range: was it ours throughout?
    open: int = 1
    failed: bool = False


class Mover:
    """`halt` stops the reads that have not started. `lost` means that some may still write.

    With `Policy.wave_blocks`, and after a failure, waves go one at a time.
    """

    def __init__(
        self, runtime: Runtime, area: AreaSize, world_size: int, total: int, phases: Phases
    ) -> None:
        self._phases = phases
        self.halt: Signal[Outcome] = Signal(runtime)
        self.failure: Outcome | None = None
        self.lost = self._under_way = False
        self.touched = 0  # the step after the last that a read may have written to
        self.nbytes = self.reads = 0
        self._runtime, self._area, self._world_size = runtime, area, world_size
        self._most = self.wave_limit = runtime.policy.wave_blocks or total  # in steps
        self._last_wave = 0
        self.overlaps = runtime.policy.wave_blocks is None
        self._flights: list[Flight] = []
        self._submitted: dict[Read, tuple[Flight, Link]] = {}  # those that are not done
        self.on_landed: Callable[[int], object] = lambda _: None  # is told the steps of each wave
        self._open = 0
        self._settled: Signal[None] | None = None

    @property
    def reading(self) -> bool:
        """Whether any of its reads is in the library."""
        return any(read.started.done for read in self._submitted)

    @property
    def under_way(self) -> bool:
        """Whether it has had a turn on a link."""
        return self._under_way or self.reading

    def begin(self, links: Sequence[Link], place: Place) -> None:
        """For each attempt. The last one has settled."""
        self._links, self.place = {link.rank.cluster: link for link in links}, place
        if self.halt.done:
            self.halt, self.failure = Signal(self._runtime), None
            self._flights.clear()

    def stop(self, cause: Outcome) -> None:
        self.halt.set(cause)
        for read, (_, link) in self._submitted.items():
            link.reads.withdraw(read)

    def shrink(self) -> bool:
        blocks = self._last_wave
        if blocks:
            self.wave_limit = self._last_wave = max(1, blocks // 2)
        return blocks > 1

    async def start(self, wave: Wave, last: bool) -> None:
        """Returns when it is time to plan the next wave."""
        runtime = self._runtime
        self._flights.append(flight := Flight(wave.start, wave.stop))
        self._last_wave, self._open = wave.stop - wave.start, self._open + 1
        starts = [
            self._direct(flight, self._links[read.source.rank.cluster], read, last)
            if isinstance(read, DirectRead)
            else self._staged(flight, self._links[read.source.rank.cluster], read)
            for read in wave.reads
        ]
        await (starts[0] if len(starts) == 1 else runtime.all_of(map(runtime.spawn, starts)))
        self._close_one(flight)
        if not self.overlaps:
            await self.settle()

    async def settle(self) -> None:
        """Until no read is open."""
        if self._open:
            self._settled = Signal(self._runtime)
            await self._settled

    def take_landed(self) -> list[Flight]:
        """The next waves in order that have landed."""
        flights, landed = self._flights, []
        while flights and not (flights[0].open or flights[0].failed):
            landed.append(flights.pop(0))
        return landed

    def fail(self, outcome: Outcome) -> None:
        # A read that found its link gone says less than the failure that took it down.
        grave = self._runtime.policy.action(outcome.status) in GRAVE
        if grave or not self.failure or self.failure.status is Status.NOT_YET_LINK:
            self.failure = outcome
        self.overlaps = False
        self.stop(outcome)

    async def _direct(self, flight: Flight, link: Link, plan: DirectRead, last: bool) -> None:
        flight.read_directly.append(link.rank)
        job = ReadBlocks(link.rank.cluster, plan.source.calls, plan.pairs)
        read = self._submit(flight, link, job, plan.nbytes, plan.reads)
        read.overlaps &= not last or link.reads.model.direct.fits(plan.nbytes)
        if not last:  # until a call has been timed, nobody knows how large the next should be
            early = read.started if link.reads.model.direct.measured else read.done
            await self._runtime.wait(early, read.done)

    async def _staged(self, flight: Flight, link: Link, plan: StagedRead) -> None:
        turns, at = link.reads.ranges, 0
        while at < len(plan.source.cut_pairs):
            # The first range is small to be ready sooner. So are all on a link not yet timed.
            small = self.place.large and (turns.idle or not link.reads.model.staged.measured)
            part = plan.range_from(at, plan.range_bytes // (_SMALL_RANGE if small else 1))
            if not await turns.take(self.place, part.nbytes, self.halt):
                flight.failed = True
                return
            self._phases.switch("queue", "stage")
            self._under_way, flight.open, at = True, flight.open + 1, at + len(part.mine.cuts)
            self._runtime.spawn(self._range(flight, link, part)).then(lambda _: turns.give())

    async def _range(self, flight: Flight, link: Link, part: Range) -> None:
        """It returns when the rank's range is given back, which may be before the read counts."""
        runtime, rank, timeout = self._runtime, link.rank, self._runtime.policy.call_timeout
        if not link.up:
            return self._close_one(flight, link, GONE)
        siblings = max(1, self._world_size // rank.layout.world_size)
        terms = timeout / 2, _RANGE_LEASE_CALLS * timeout, siblings
        asked = runtime.requests.send(
            rank.address, Stage(rank.cluster, link.reader, part.theirs, *terms)
        )

        def unstage(grant: Reply) -> Signal[Reply]:
            if not isinstance(grant, Staged):
                return runtime.resolved(grant)
            return runtime.requests.send(rank.address, Unstage(rank.cluster, grant.generation))

        await runtime.wait(asked, self.halt)
        if not asked.done:
            asked.then(unstage)
            return self._close_one(flight, link, None)
        if not isinstance(grant := asked.value, Staged):
            return self._close_one(flight, link, outcome_of(grant, Staged))
        link.keep_ranges()
        link.reads.model.share = grant.share
        there, unit = grant.offset, read_unit(rank, self._area)
        if there % unit or there + part.nbytes > rank.staging_bytes:
            unstage(grant)  # the library does not check source bounds
            return self._close_one(flight, link, _MISPLACED)
        job = ReadRange(rank.cluster, there, part.nbytes, unit, part.mine)
        read = self._submit(flight, link, job, part.nbytes, 1)
        await runtime.wait(read.returned, read.done)
        flight.answers.append(unstage(grant))
        return self._close_one(flight)

    def _submit(self, flight: Flight, link: Link, job: ReadJob, nbytes: int, reads: int) -> Read:
        read = Read(self._runtime, job, nbytes, self.place, self.halt)
        read.overlaps = self.overlaps and self.place.large
        flight.open += 1
        self._submitted[read] = flight, link
        read.done.then(lambda outcome: self._ended(read, reads, outcome))
        if self._phases.current != "read":
            self._phases.switch("stage", "queue")
            read.started.then(self._phases.on_read_started)
        link.reads.submit(read)
        return read

    def _ended(self, read: Read, reads: int, outcome: Outcome | None) -> None:
        flight, link = self._submitted.pop(read)
        self.lost |= read.lost
        if read.started.done:
            self._under_way, self.touched = True, max(self.touched, flight.stop)
        if outcome and outcome.ok:
            self.nbytes, self.reads = self.nbytes + read.nbytes, self.reads + reads
        self._close_one(flight, link, outcome)

    def _close_one(
        self, flight: Flight, link: Link | None = None, outcome: Outcome | None = OK
    ) -> None:
        """One of the wave's reads has ended. An outcome of None means that it was halted."""
        flight.failed |= not (outcome and outcome.ok)
        if link and outcome and not outcome.ok:
            self.fail(Outcome(outcome.status, f"read from {link.rank.address}: {outcome.message}"))
        flight.open -= 1
        if flight.open:
            return
        if not flight.failed:
            self._runtime.counters.waves["staged" if flight.answers else "direct"] += 1
            self.wave_limit = min(2 * self.wave_limit, self._most)
            self.overlaps = self._runtime.policy.wave_blocks is None and not self.failure
            self.on_landed(flight.stop - flight.start)
        self._open -= 1
        if self._settled and not self._open:
            self._settled.set(None)
