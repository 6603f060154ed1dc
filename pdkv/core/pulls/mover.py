"""Hands a pull's waves to the queues of its links, and notes which have landed.

A wave has a part for each rank that it reads from, and has landed when all its parts have. Waves
may land in any order, but are given back in token order, so that what counts is always a prefix.
"""

from collections.abc import Callable, Mapping

from msgspec import Struct

from pdkv.cache.layout import Selection
from pdkv.core.kernel import Signal
from pdkv.core.links.queue import LinkQueue, Part, Place
from pdkv.core.pulls.order import Deadline, Phases
from pdkv.core.pulls.trace import PullTrace
from pdkv.core.runtime import Runtime
from pdkv.plan.waves import DirectRead, Planner, StagedRead, Wave
from pdkv.settings.policy import GRAVE
from pdkv.status import Outcome, Status


class Flight(Struct):
    """A wave that has been started. It has landed when none of its parts is open or has failed."""

    start: int
    stop: int
    reads: list[DirectRead | StagedRead]
    open: int  # its parts that have not ended
    blanks: list[Selection]
    before_blanks: set[Part] = set()  # those that must land before the blanks are zeroed
    failed: bool = False


class Mover:
    """`zero` starts zeroing a wave's blank rows."""

    # These are set for each attempt, by `begin`.
    place: Place
    _queues: Mapping[int, LinkQueue]  # by cluster
    _planner: Planner
    _end: int  # the step at which the attempt stops

    def __init__(
        self,
        runtime: Runtime,
        total: int,
        phases: Phases,
        deadline: Deadline,
        zero: Callable[[list[Selection]], None],
        trace: PullTrace | None,
    ) -> None:
        self.halted: Outcome | None = None  # why no more waves start
        self.failure: Outcome | None = None  # if that is a failure
        self.refusal: Outcome | None = None  # or if a queue has found that it cannot end in time
        self.lost = False  # some read may still write, and nothing can stop it
        self.under_way = False
        self.touched = 0  # the step after the last that a read may have written to
        self.nbytes = 0
        self.reads = 0
        self.wave_limit = runtime.policy.wave_blocks or total  # in steps; failures halve it
        # With `Policy.wave_blocks`, and after a failure, waves go one at a time.
        self.overlaps = runtime.policy.wave_blocks is None
        self._runtime = runtime
        self._phases = phases
        self._deadline = deadline
        self._zero = zero
        self._trace = trace
        self._most = self.wave_limit
        self._last_wave = 0  # its steps
        self._flights: list[Flight] = []
        self._open: dict[Part, Flight] = {}
        self._waiting = 0  # parts that are not yet in a pump
        self._changed: Signal[None] | None = None

    @property
    def reading(self) -> bool:
        """Whether the library has any of its reads."""
        return any(part.queue.touched(part) for part in self._open)

    @property
    def links_busy(self) -> bool:
        """Whether a wave that started now would have others before it."""
        return any(queue.busy for queue in self._queues.values())

    def begin(
        self, queues: Mapping[int, LinkQueue], planner: Planner, place: Place, end: int
    ) -> None:
        """Start an attempt. No part of the one before is still open."""
        self.place = place
        self._queues = queues
        self._planner = planner
        self._end = end
        if self.halted:
            self.halted = None
            self.failure = None
            self._flights.clear()

    def start(self, wave: Wave) -> None:
        flight = Flight(wave.start, wave.stop, wave.reads, open=len(wave.reads), blanks=wave.blanks)
        self._flights.append(flight)
        self._last_wave = wave.stop - wave.start
        parts, alone = [], []
        for read in wave.reads:
            queue = self._queues[read.source.rank.cluster]
            overlaps = self.overlaps and self.place.large
            if isinstance(read, DirectRead):
                overlaps = overlaps and not read.alone and queue.model.direct.fits(read.nbytes)
            part = Part(queue, read, self, overlaps=overlaps)
            parts.append(part)
            self._open[part] = flight
            if isinstance(read, DirectRead) and read.alone:
                alone.append(part)
        if wave.blanks and parts:
            flight.before_blanks = set(alone or parts)
        elif wave.blanks:
            self._zero(wave.blanks)
        self._waiting += len(parts)
        for part in parts:
            if not part.over:  # an earlier part may have failed at once, and withdrawn it
                part.queue.submit(part)

    async def next_turn(self) -> None:
        """Until it is time to plan another wave."""
        # Until a wave has been timed, nobody knows how large the next should be.
        timed = all(part.queue.pace_of(part).measured for part in self._open)
        alone = not (self.overlaps and timed)
        while self._waiting or (alone and self._open):
            await self.changed()

    @property
    def settled(self) -> bool:
        """Whether no part is open."""
        return not self._open

    def changed(self) -> Signal[None]:
        """Set when every part has gone into the pump, when every part has ended, or at a halt."""
        if self._changed is None or self._changed.done:
            self._changed = Signal(self._runtime)
        return self._changed

    def take_landed(self) -> list[Flight]:
        """The next waves in order that have landed."""
        flights, landed = self._flights, []
        while flights and not (flights[0].open or flights[0].failed):
            landed.append(flights.pop(0))
        return landed

    def stop(self, cause: Outcome, first: int = 0) -> None:
        """Start no more waves, and stop those from step `first` on."""
        self.halted = self.halted or cause
        for part, flight in list(self._open.items()):
            if flight.start >= first:
                part.queue.withdraw(part)
        self._announce()

    def fail(self, outcome: Outcome, first: int = 0) -> None:
        # A read that found its link gone says less than the failure that took it down.
        grave = self._runtime.policy.action(outcome.status) in GRAVE
        if grave or not self.failure or self.failure.status is Status.NOT_YET_LINK:
            self.failure = outcome
        self.overlaps = False
        self.stop(outcome, first)

    def shrink(self) -> bool:
        """Halve the waves. False if they cannot be smaller."""
        blocks = self._last_wave
        if blocks:
            self.wave_limit = self._last_wave = max(1, blocks // 2)
        return blocks > 1

    def _announce(self) -> None:
        if self._changed:
            self._changed.set(None)

    # What the queues ask and tell

    def seconds_left(self) -> float:
        return self._deadline.left

    def is_patient(self) -> bool:
        return self._deadline.limit > 0

    def bytes_left(self, part: Part) -> float:
        assert isinstance(part.read, DirectRead | StagedRead)
        return self._planner.nbytes(
            part.read.source.rank.cluster, self._open[part].start, self._end
        )

    def refuse(self, cause: Outcome) -> None:
        self.refusal = cause
        self.stop(cause)

    def on_entered(self, part: Part) -> None:
        self.under_way = True
        self._waiting -= 1
        if self._changed and not self._waiting:
            self._announce()

    def on_ended(self, part: Part, outcome: Outcome | None) -> None:
        flight, end = self._open.pop(part), part.end
        flight.open -= 1
        if not part.number:
            self._waiting -= 1
        if part.lost:
            self.lost = True
        touched = end is not None and end.touched
        if (touched or part.lost) and flight.stop > self.touched:
            self.touched = flight.stop
        if end and touched:
            self._phases.on_first_read(part.entered + end.queued, end.staging)
        if end and end.calls:
            self.nbytes += end.nbytes
            self.reads += part.read.reads if isinstance(part.read, DirectRead) else end.calls
        if end and self._trace:
            assert isinstance(part.read, DirectRead | StagedRead)
            nbytes = end.nbytes if end.calls else 0
            self._trace.add_read(part.read.source.rank, nbytes, part.entered, self._runtime.now)
        if outcome and outcome.ok:
            if part in flight.before_blanks:
                flight.before_blanks.remove(part)
                if not flight.before_blanks:
                    self._zero(flight.blanks)
            if not (flight.open or flight.failed):
                self._on_landed(flight)
        else:
            flight.failed = True
            stopped = end and end.code == Status.REQUEST_ALREADY_COMPLETED and not end.call_failed
            stopped_by_us = stopped and self.halted
            if outcome and not stopped_by_us:
                cause = f"read from {part.queue.address}: {outcome.message}"
                self.fail(Outcome(outcome.status, cause), flight.start)
        if not self._open or not self._waiting:
            self._announce()

    def _on_landed(self, flight: Flight) -> None:
        staged = StagedRead in map(type, flight.reads)
        self._runtime.stats.waves["staged" if staged else "direct"] += 1
        if self.wave_limit < self._most:
            self.wave_limit = min(2 * self.wave_limit, self._most)
        self.overlaps = self._runtime.policy.wave_blocks is None and not self.failure
