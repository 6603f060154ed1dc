"""The sequence of one pull: link, claim, move and confirm waves, release, clean up."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from pdkv.control.messages import Reader, outcome_of
from pdkv.core.decode.backlog import Entry
from pdkv.core.decode.destination import Destination
from pdkv.core.decode.holds import RENEWALS
from pdkv.core.decode.lease import Lease
from pdkv.core.decode.mover import Mover
from pdkv.core.decode.phases import Phases
from pdkv.core.decode.progress import Progress
from pdkv.core.decode.result import PullResult, conclude
from pdkv.core.decode.verify import Check
from pdkv.core.links.line import Place
from pdkv.core.links.link import Link
from pdkv.core.links.peers import Peer
from pdkv.core.links.reads import GONE
from pdkv.core.planning.waves import Planner, SlotTooSmallError
from pdkv.core.policy import Action
from pdkv.core.runtime.attempts import Attempts
from pdkv.core.runtime.kernel import Signal
from pdkv.refusals import subject
from pdkv.status import OK, Outcome, Status
from pdkv.ticket import Ticket

if TYPE_CHECKING:
    from pdkv.core.decode.puller import Puller


class Order(Struct):
    """A pull as the caller asked for it. It goes into `blocks`, or into blocks from `pool`."""

    ticket: Ticket
    reader: Reader
    blocks: list[int]
    timeout: float
    skip_tokens: int = 0
    pool: Any = None
    after: object = None
    refusal: Outcome | None = None  # why it must not be tried at all
    identity: dict[str, str] = {}
    cause: str = ""  # of `refusal`, if that is the ticket's fault


class Transfer:
    _check: Check | None = None  # only with `verify`

    def __init__(self, puller: "Puller", order: Order, number: int) -> None:
        self._number, self._deadline = number, puller.runtime.now + order.timeout
        self._queued = False  # for its links
        self.order, self._puller, runtime = order, puller, puller.runtime
        self._runtime = runtime
        self._stopped: Signal[Outcome] = Signal(runtime)
        self._distrust: Outcome | None = None
        self._attempts = Attempts(runtime, subject(order.reader.name, order.ticket.offer))
        self._phases = Phases(runtime)
        self._lease = Lease(runtime, order.ticket, order.reader, self._stopped, order.identity)
        size = puller.layout.block_size
        self._progress = Progress.start(order.ticket.num_tokens, size, order.skip_tokens)
        self._into = Destination(runtime, order.blocks, order.pool, self._progress)
        self._mover = Mover(
            runtime, puller.area.size, order.reader.world_size, self._progress.total, self._phases
        )

    @property
    def moving(self) -> bool:
        """Whether any of its reads has reached the library."""
        return self._mover.touched > 0 or self._mover.reading

    @property
    def refusal(self) -> str:
        """The cause for which its ticket was refused, if one is known."""
        return self.order.cause or self._lease.refusal

    def stop(self, cause: Outcome, action: Action | None = Action.RECOMPUTE) -> None:
        """Start no more work. The pull still ends only when its writes have."""
        if not self._stopped.done:
            if action:
                self._attempts.record(cause, action)
            self._stopped.set(cause)
            self._mover.stop(cause)
            self._lease.give_up()

    def distrust(self, cause: Outcome) -> None:
        """Stop, and keep nothing that was read. A pull that is already cleaning up is too late."""
        self._distrust = cause
        self.stop(cause, Action.QUARANTINE)

    async def run(self) -> PullResult | None:
        """None means that something may still write to the blocks, so they are lost."""
        runtime, puller, ticket = self._runtime, self._puller, self.order.ticket
        timers = (
            runtime.after(self.order.timeout, self._time_out),
            runtime.after(ticket.lease / RENEWALS, lambda: puller.holds.hold(ticket)),
        )
        if self._progress.first < self._into.goal:
            breaker = puller.peers.breakers.refusal(ticket.address, ticket.incarnation)
            if refusal := self.order.refusal or breaker:
                self.stop(refusal)
            await self._repeat(self._advance)
        if not self._progress.complete:
            self.stop(self._into.shortfall(self._progress))
            self._phases.enter("cleanup")

        for timer in timers:
            timer.cancel()
        puller.holds.drop(ticket)
        self._lease.release()
        mover, progress = self._mover, self._progress.touch(self._mover.touched)
        progress = progress.void() if self._distrust else progress
        if mover.lost or not (progress.complete or await self._into.clean_up(progress)):
            return None
        outcome = OK if progress.complete else self._distrust or self._stopped.value
        blocks = self._into.blocks[self._into.own : progress.verified]
        costs = mover.nbytes, mover.reads, self._phases
        return conclude(runtime, outcome, progress, blocks, self._attempts, *costs)

    def _time_out(self) -> None:
        log, ticket = self._attempts.log, self.order.ticket
        message = f"the deadline of {self.order.timeout:g} s has passed"
        if not log:
            status = Status.TIMEOUT if self.moving else Status.WAIT_PROC_TIMEOUT
            self.stop(Outcome(status, f"{message} for the pull from {ticket.address}"))
        elif not self._stopped.done:
            cause = Outcome(log[-1].status, f"{message}; before that, {log[-1].message}")
            # Time that was spent in our own queue is not the peer's fault.
            if self._attempts.failing and not (self._queued and not self._mover.reading):
                self._puller.blame(ticket, cause, Action.RECOMPUTE)
            self.stop(cause)

    async def _repeat(self, step: Callable[[], Awaitable[Outcome]]) -> Outcome | None:
        outcome = await self._attempts.repeat(step, self._stopped, self._mover.shrink)
        if outcome and not outcome.ok:
            self.stop(outcome, None)
            self._puller.blame(self.order.ticket, outcome, self._attempts.log[-1].action)
        return outcome

    async def _advance(self) -> Outcome:
        """Go on from the last verified block until the end, or until something fails."""
        runtime, peers, order = self._runtime, self._puller.peers, self.order
        names = order.ticket.address, order.ticket.incarnation
        if (ready := peers.ready(*names)) is None:
            self._phases.enter("link")
            connecting = runtime.spawn(peers.connect(*names))
            self._stopped.then(connecting.set)  # the link is still made
            outcome = await connecting
            if not outcome.ok or (ready := peers.ready(*names)) is None:
                return self._lease.failure("link to", GONE if outcome.ok else outcome)
        if not self._lease.blocks:
            self._phases.enter("claim")
            outcome = await self._lease.claim([source.rank for source in ready[0].sources])
            if not outcome.ok:
                return outcome
            self._attempts.progress()
            if order.pool is not None:
                turns = self._puller.turns_at(order.pool)
                runtime.spawn(self._into.fill(turns, self._attempts, self._stopped))
        if order.after is not None:
            self._phases.enter("device")
            outcome = await runtime.events.wait_for(order.after, self._stopped)
            if not outcome.ok:
                return outcome
        return await self._waves(*ready)

    async def _waves(self, peer: Peer, links: list[Link]) -> Outcome:
        """Move the blocks that there is room for. With a pool, more may come free."""
        puller, into, mover = self._puller, self._into, self._mover
        if self._stopped.done:
            return OK
        ends = self._lease.blocks, into.blocks, self._progress.num_tokens
        models = [link.reads.model for link in links]
        planner = Planner(
            puller.layout, puller.area.size, puller.copy_cost, peer.sources, models, *ends
        )
        if puller.verifier:
            self._check = puller.verifier.check(peer.address, planner, links)
        small = max(1, models[0].small_bytes // peer.sources[0].block_bytes)
        mover.begin(links, Place(into.goal - self._progress.verified > small, self._number))
        while self._progress.verified < into.goal and not mover.halt.done:
            if self._progress.verified == len(into.blocks):
                self._phases.enter("blocks")
                await self._runtime.wait(into.changed, mover.halt)
            else:
                await self._move(planner, peer.address)
        if mover.failure:
            self._phases.enter("retry")
        return mover.failure or OK

    async def _move(self, planner: Planner, address: str) -> None:
        """Waves are confirmed while later ones move."""
        runtime, into, mover = self._runtime, self._into, self._mover
        at, confirming = self._progress.verified, None
        entry = Entry(min(into.goal, len(into.blocks)) - at, self._deadline, mover, self.stop)
        backlog = self._puller.backlog(address, mover.place.large)
        mover.on_landed, self._queued = partial(backlog.landed, self._number), True
        self._phases.enter("queue")
        backlog.join(self._number, entry)
        while at < (end := min(into.goal, len(into.blocks))) and not mover.halt.done:
            try:
                wave = planner.wave(at, min(at + mover.wave_limit, end))
            except SlotTooSmallError as error:
                mover.fail(Outcome(Status.BLOCKS_OUT_OF_MEMORY, str(error)))
                break
            await mover.start(wave, wave.stop == end)
            if confirming and not mover.overlaps:
                await confirming
            if (at := wave.stop) < end and (not confirming or confirming.done):
                confirming = runtime.spawn(self._confirm())
        await mover.settle()
        self._phases.enter("confirm")
        self._puller.leave(address, mover.place.large, self._number)
        self._queued = False
        if mover.lost:
            self.stop(mover.failure or runtime.dead.value, Action.DEAD)
        if confirming:
            await confirming
        await self._confirm()

    async def _confirm(self) -> None:
        """Count the waves that have landed, once the prompt side says that it held them."""
        lease, landed = self._lease, self._mover.take_landed()
        if not landed or landed[0].start != self._progress.verified:
            return
        ranks = [rank for flight in landed for rank in flight.read_directly]
        # If a rank has taken a range back, the offer is needed for another try.
        last = landed[-1].stop == self._into.goal and not any(each.answers for each in landed)
        # The desk is asked afterwards, so that a lapsed offer is not taken for a bad link.
        if (check := self._check) and not await check.compare(landed, lease):
            last = False
        confirm = partial(lease.confirm, ranks, last)
        outcome = await (confirm() if self._stopped.done else self._repeat(confirm))
        for flight in landed if outcome and outcome.ok else ():
            for answer in flight.answers:
                if not (kept := outcome_of(await lease.answer(answer))).ok:
                    self._mover.fail(lease.failure("stage with a rank of", kept))
                    return
            if check and flight.stop > check.agreed:
                self._mover.fail(check.blame())
                return
            self._progress = self._progress.verify(flight.stop)
            self._attempts.progress()
