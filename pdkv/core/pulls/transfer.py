"""The sequence of one pull: link, find, claim, move and confirm waves, release, clean up."""

from functools import partial
from typing import TYPE_CHECKING

from pdkv.cache.tables import as_given
from pdkv.core.attempts import Attempts
from pdkv.core.kernel import Signal, Timer
from pdkv.core.links.peers import Route
from pdkv.core.links.queue import GONE, Place
from pdkv.core.pulls.destination import Destination
from pdkv.core.pulls.lease import RENEWALS, Lease
from pdkv.core.pulls.mover import Mover
from pdkv.core.pulls.order import Deadline, Order, Phases, PullResult, conclude
from pdkv.core.pulls.verify import Check
from pdkv.plan.waves import DirectRead, Planner, StagingTooSmallError
from pdkv.settings.policy import Action
from pdkv.status import OK, Outcome, Status
from pdkv.wire.messages import RankInfo
from pdkv.wire.ticket import Ticket

if TYPE_CHECKING:
    from pdkv.core.pulls.puller import Puller


_SOON = 1e-6
_TAKEN_BACK = Outcome(Status.KV_CACHE_NOT_EXIST, "the offer's blocks were taken back")


class Transfer:
    _check: Check  # of the attempt that is moving
    _queued = False  # for its links
    _distrust: Outcome | None = None
    _after: Signal[Outcome] | None = None  # the wait for the caller's event
    _alarm: Timer

    def __init__(self, puller: "Puller", order: Order, number: int) -> None:
        self.order, self._puller, runtime = order, puller, puller.runtime
        self._runtime, self._number = runtime, number
        self._deadline = Deadline(runtime, order.timeout)
        self._stopped: Signal[Outcome] = Signal(runtime)
        self._attempts = Attempts(runtime, order)
        self._phases = Phases(runtime)
        self._lease = Lease(runtime, order.ticket, order.reader, self._stopped, order.identity)
        self._progress = progress = order.progress
        self._into = Destination(runtime, puller.layout, order.tables, order.pool, progress)
        self._mover = Mover(runtime, progress.total, self._phases, self._deadline, self._into.zero)

    @property
    def ticket(self) -> Ticket:
        return self._lease.ticket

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
        runtime, puller, order, lease = self._runtime, self._puller, self.order, self._lease
        self._alarm = runtime.after(min(order.timeout, order.ticket.lease / RENEWALS), self._ring)
        if self._unfinished:
            breaker = puller.peers.breakers.refusal(order.ticket.address, order.ticket.incarnation)
            if refusal := order.refusal or breaker:
                self.stop(refusal)
            if order.after is not None and self._progress.confirmed < self._into.goal:
                self._after = runtime.spawn(runtime.events.wait_for(order.after, self._stopped))
            self._give_up_on(
                await self._attempts.repeat(self._advance, self._stopped, self._mover.shrink)
            )
        if unfinished := self._unfinished or not self._progress.complete:
            self.stop(self._into.shortfall(self._progress))
            self._phases.enter("cleanup")

        self._alarm.cancel()
        puller.holds.drop(lease.ticket)
        lease.release()
        mover, progress = self._mover, self._progress.touch(self._mover.touched)
        progress = progress.void() if self._distrust else progress
        ok = progress.complete and not unfinished
        needs_cleaning = self._into.zeroing or not ok
        if mover.lost or (needs_cleaning and not await self._into.clean_up(progress)):
            return None
        outcome = OK if ok else self._distrust or self._stopped.value
        blocks = as_given(self._into.kept(progress), order.nested)
        attachment = lease.attachment if ok else b""
        return conclude(
            runtime,
            outcome,
            progress,
            blocks,
            self._attempts,
            mover.nbytes,
            mover.reads,
            self._phases,
            attachment,
        )

    @property
    def _unfinished(self) -> bool:
        """A reader by name that has every token still waits, for the attachment."""
        if self._progress.confirmed < self._into.goal:
            return True
        if self.order.name is None:
            return False
        return self._progress.complete and self._lease.written < self.ticket.num_tokens

    def _ring(self) -> None:
        """One timer serves twice: a pull that lasts must hold its offer, and has a deadline."""
        if self._runtime.now - self._attempts.started > self.order.ticket.lease / RENEWALS - _SOON:
            self._hold()
        if self._deadline.left <= _SOON:
            self._time_out()
        else:
            seconds = min(self._deadline.left, self.order.ticket.lease / RENEWALS)
            self._alarm = self._runtime.after(seconds, self._ring)

    def _hold(self) -> None:
        if self.ticket.offer:
            self._puller.holds.hold(self.ticket)

    def _on_wait(self) -> None:
        """The offer is still to come, or grows. From now on only a stall is too long."""
        policy = self._runtime.policy
        self._phases.switch("claim", "prefill")
        if self.order.patient:
            self._deadline.limit = policy.max_hold if self.ticket.offer else policy.name_timeout
            self._deadline.renew()
        self._attempts.progress()

    def _time_out(self) -> None:
        log, ticket = self._attempts.log, self.ticket
        message = f"the deadline of {self._deadline.seconds:g} s has passed"
        if self._phases.current == "prefill" and not self._attempts.failing:
            what = "is still being written" if ticket.offer else "has not been made"
            cause = f"{message}, and the offer at {ticket.address} {what}"
            self.stop(Outcome(Status.WAIT_PROC_TIMEOUT, cause))
        elif not log:
            status = Status.TIMEOUT if self.moving else Status.WAIT_PROC_TIMEOUT
            self.stop(Outcome(status, f"{message} for the pull from {ticket.address}"))
        elif not self._stopped.done:
            cause = f"{message}; before that, {log[-1].message}"
            outcome = Outcome(log[-1].status, cause)
            # Time that was spent in our own queue is not the peer's fault.
            if self._attempts.failing and not (self._queued and not self._mover.reading):
                self._puller.blame(ticket, outcome, Action.RECOMPUTE)
            self.stop(outcome)

    def _give_up_on(self, outcome: Outcome | None) -> None:
        """Unless it is a success, the policy has tried all that it will."""
        if outcome and not outcome.ok:
            self.stop(outcome, None)
            self._puller.blame(self.ticket, outcome, self._attempts.log[-1].action)

    async def _advance(self) -> Outcome:
        """Go on from the last confirmed step until the end, or until something fails."""
        peers, lease, route = self._puller.peers, self._lease, None
        while self._unfinished and not self._stopped.done:
            ticket = lease.ticket
            if not (route and route.up):
                route = peers.ready(ticket.address, ticket.incarnation)
            if route is None:
                self._phases.enter("link")
                connecting = self._runtime.spawn(peers.connect(ticket.address, ticket.incarnation))
                self._stopped.then(connecting.set)  # the link is still made
                outcome = await connecting
                route = peers.ready(ticket.address, ticket.incarnation) if outcome.ok else None
                if route is None:
                    return lease.failure("link to", GONE if outcome.ok else outcome)
            if self.order.name and not ticket.offer:
                self._phases.enter("claim")
                outcome = await lease.find(*self.order.name, self._on_wait)
                self._hold()
                route = None  # the ticket now names an incarnation, which may be a new one
            elif (written := self._progress.steps.below(lease.written)) <= self._progress.confirmed:
                first = not lease.tables
                self._phases.enter("claim" if first else "prefill")
                if (outcome := await lease.claim(route.sources, self._on_wait)) is OK:
                    self._on_claimed(first=first)
            else:
                outcome = await self._waves(route, written)
            if not outcome.ok:
                return outcome
        return OK

    def _on_claimed(self, *, first: bool) -> None:
        self._attempts.progress()
        if first and self.order.pool is not None:
            turns = self._puller.turns_at(self.order.pool)
            self._runtime.spawn(self._into.fill(turns, self._attempts, self._stopped))

    async def _waves(self, route: Route, end: int) -> Outcome:
        """Move the steps before `end` that have room. With a pool, more blocks may come free."""
        puller, into, mover = self._puller, self._into, self._mover
        if self._after:
            self._phases.enter("device")
            outcome = await self._after
            if not outcome.ok or self._stopped.done:
                return outcome
        planner = Planner(
            puller.layout,
            puller.pumping.area,
            puller.copy_cost,
            route.sources,
            route.models,
            src=self._lease.tables,
            dst=into.tables,
            steps=self._progress.steps,
            known=route.supplies,
        )
        self._check = Check(puller.verifier, planner, route)
        if end > into.goal:
            end = into.goal
        large = planner.large(self._progress.confirmed, end)
        mover.begin(route.queues, planner, Place(large, self._number), end)
        while (at := self._progress.confirmed) < end and at < into.goal and not mover.halted:
            if at == into.room:
                self._phases.enter("blocks")
                await self._runtime.wait(into.changed, mover.changed())
            else:
                await self._move(planner, end, follows=large and mover.links_busy)
        if mover.refusal:
            self.stop(mover.refusal)
        elif mover.failure:
            self._phases.enter("retry")
        return mover.failure or OK

    async def _move(self, planner: Planner, end: int, *, follows: bool) -> None:
        """Waves are confirmed while later ones move."""
        runtime, into, mover = self._runtime, self._into, self._mover
        at, confirming = self._progress.confirmed, None
        self._queued = True
        self._phases.enter("queue")
        while at < end and at < into.room and not mover.halted:
            stop = min(at + mover.wave_limit, end, into.room)
            try:
                room = self._puller.pumping.native.room()
                wave = planner.wave(at, stop, room=room, busy=mover.links_busy, follows=follows)
            except StagingTooSmallError as error:
                mover.fail(Outcome(Status.BLOCKS_OUT_OF_MEMORY, str(error)), at)
                break
            mover.start(wave)
            at, follows = wave.stop, False
            if at < end and at < into.room:
                await mover.next_turn()
                if confirming and not mover.overlaps:
                    await confirming
                if not confirming or confirming.done:
                    confirming = runtime.spawn(self._confirm())
        while not mover.settled:
            await mover.changed()
        self._phases.enter("confirm")
        self._queued = False
        if mover.lost:
            self.stop(mover.failure or runtime.dead.value, Action.DEAD)
        if confirming:
            await confirming
        await self._confirm()

    async def _confirm(self) -> None:
        """Count the waves that have landed, once the prompt side says that it held them."""
        lease, check, landed = self._lease, self._check, self._mover.take_landed()
        if not landed or landed[0].start != self._progress.confirmed:
            return
        ranks: list[RankInfo] = []
        for flight in landed:
            for read in flight.reads:
                if isinstance(read, DirectRead):
                    ranks.append(read.source.rank)
        last = landed[-1].stop == self._into.goal
        # The desk is asked afterwards, so that a lapsed offer is not taken for a bad link.
        if not await check.compare(landed, lease):
            last = False
        outcome: Outcome | None = await lease.confirm(ranks, last)
        if outcome is not OK and not self._stopped.done:
            again = partial(lease.confirm, ranks, last)
            outcome = await self._attempts.repeat(again, self._stopped, self._mover.shrink, outcome)
            self._give_up_on(outcome)
        if not lease.written:
            self._mover.stop(_TAKEN_BACK)
            return
        for flight in landed if outcome and outcome.ok else ():
            if flight.stop > check.agreed:
                self._mover.fail(check.blame())
                return
            self._progress = self._progress.confirm(flight.stop)
            self._deadline.renew()
            self._attempts.progress()
