"""The sequence of one pull, from its order to its result.

1. Link to the ranks that hold what this device needs.
2. Claim the offer. The desk answers with its block ids, and with how many tokens are written.
3. Cut those tokens into waves, and move them.
4. Ask the desk whether it held the blocks all the while. Only then do the waves count.
5. Release the offer, zero what was written but does not count, and give the result.

A partial pull first cuts its ticket to the tokens that agree (prefix.py). An offer that grows
repeats steps 2 to 4. After a failure the policy says whether to go on, which is always from the
last token that counts. A stop only keeps more work from starting: the pull ends when nothing can
write to its blocks any more.

A pull whose request is given up, on this side or on the other, is *cancelled*. That happens all the
time, as when a client leaves. So it is no failure: the policy never sees it, and nobody is warned.
But if its peer has fallen silent by then, it ends with that failure.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pdkv.cache.layout import Layout
from pdkv.cache.tables import as_given
from pdkv.core.attempts import Attempts
from pdkv.core.digests import Digests
from pdkv.core.kernel import Semaphore, Signal, Timer
from pdkv.core.links.peers import Peers, Route
from pdkv.core.links.queue import GONE, Place, Pumping
from pdkv.core.pulls.destination import Destination, WhyNotWritable
from pdkv.core.pulls.doors import Doors
from pdkv.core.pulls.lease import RENEWALS, Holds, Lease
from pdkv.core.pulls.mover import Flight, Mover
from pdkv.core.pulls.order import (
    Deadline,
    Named,
    Order,
    Partial,
    Phases,
    PullResult,
    conclude,
    is_mendable,
)
from pdkv.core.pulls.prefix import count_agreement
from pdkv.core.pulls.verify import Comparison
from pdkv.core.runtime import Runtime
from pdkv.plan.cost import CopyCost
from pdkv.plan.waves import Planner, StagingTooSmallError
from pdkv.settings.parse import has_host_name
from pdkv.settings.policy import Action
from pdkv.status import OK, Outcome, Status
from pdkv.wire import refusals
from pdkv.wire.ticket import Ticket

_SOON = 1e-6  # a timer may ring this much early, by rounding
_NOT_REACHED = (Status.LINK_FAILED, Status.WAIT_PROC_TIMEOUT)
_TAKEN_BACK = Outcome(Status.KV_CACHE_NOT_EXIST, "the offer's blocks were taken back")


@dataclass(frozen=True)
class Shared:
    """What the pulls of one device have in common."""

    runtime: Runtime
    layout: Layout
    copy_cost: CopyCost
    verify: str  # the setting
    peers: Peers
    pumping: Pumping
    digests: Digests
    holds: Holds
    doors: Doors
    check_blocks: WhyNotWritable | None  # None if the engine makes no offers
    turns_at: Callable[[object], Semaphore]  # for taking blocks from a pool
    blame: Callable[[Ticket, Outcome, Action], None]  # hears of each pull that gives up


class Transfer:
    """`number` is the pull's age: among equal priorities, a lower one goes first."""

    _alarm: Timer

    def __init__(self, shared: Shared, order: Order, number: int) -> None:
        runtime = shared.runtime
        self.order = order
        self._shared = shared
        self._runtime = runtime
        self._number = number
        self._progress = order.progress
        self._deadline = Deadline(runtime, order.timeout)
        self._phases = Phases(runtime, order.trace.timeline if order.trace else None)
        self._attempts = Attempts(runtime, order, has_deadline=True)
        self._stopped: Signal[Outcome] = Signal(runtime)
        self._lease = Lease(runtime, order.ticket, order.reader, self._stopped, order.identity)
        self._into = Destination(runtime, shared.layout, order, shared.check_blocks)
        total = order.progress.total
        self._mover = Mover(
            runtime, total, self._phases, self._deadline, self._into.zero, order.trace
        )
        # Anyone may guess a name, so by name all of the offer's tokens must agree.
        self._to_compare = None if order.name else order.partial
        self._checking_blocks = False  # it waits for its own engine's desk
        self._distrusted: Outcome | None = None  # why nothing that it has read may count
        self._cancelled = False
        self._device_ready: Signal[Outcome] | None = None  # the wait for the caller's event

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

    def miss(self, status: Status) -> str:
        """The kind of miss, if `status` only says that a kept prefix is no longer to be had.

        Nobody has promised that it would be. So that is no failure to count, nor its peer's fault.
        """
        if not self.ticket.lifetime or self.refusal:
            return ""
        if status is Status.PREFIX_NOT_EXIST:
            return refusals.LAPSED
        return refusals.UNREACHABLE if self._to_compare and status in _NOT_REACHED else ""

    def stop(self, cause: Outcome) -> None:
        """The caller has cancelled it, or its agent sleeps, closes or has died."""
        if self._runtime.dead.done and cause.status is not Status.ENGINE_FINALIZED:
            self._stop(cause)
        elif cause.status is Status.REQUEST_ALREADY_COMPLETED and self._attempts.waiting:
            # Clients have less patience than a deadline, so a silent peer would fail no pull.
            self._stop_with_last_failure(cause.message)
        else:
            self._cancel(cause)

    def _cancel(self, cause: Outcome) -> None:
        if not self._stopped.done:
            self._cancelled = True
            self._runtime.note("info", f"{self.order}: {cause.message}")
            self._stop(cause, action=None)

    def _stop_if_given_up(self) -> None:
        if self._lease.given_up:
            why = f"the pull was cancelled, since {self.ticket.address} has given its request up"
            self._cancel(Outcome(Status.REQUEST_ALREADY_COMPLETED, why))

    def _stop(self, cause: Outcome, action: Action | None = Action.RECOMPUTE) -> None:
        """Start no more work. `action` goes into its attempts, unless that is recorded already."""
        if not self._stopped.done:
            if action:
                self._attempts.record(cause, action)
            self._stopped.set(cause)
            self._mover.stop(cause)
            self._lease.give_up()

    def distrust(self, cause: Outcome) -> None:
        """Stop, and keep nothing that was read. A pull that is already cleaning up is too late."""
        self._distrusted = cause
        self._stop(cause, Action.QUARANTINE)

    async def run(self) -> PullResult | None:
        """None means that something may still write to the blocks, so they are lost."""
        runtime, order, mover = self._runtime, self.order, self._mover
        self._alarm = runtime.after(min(order.timeout, order.ticket.lease / RENEWALS), self._ring)
        if self._unfinished:
            await self._load()
        ok = self._progress.complete and not self._unfinished
        if not ok:
            self._stop(self._into.shortfall(self._progress))  # unless it has stopped already
            self._phases.enter("cleanup")

        self._alarm.cancel()
        if order.trace:
            order.trace.ticket = self.ticket
            order.trace.missed = not ok and bool(self.miss(self._stopped.value.status))
        if not order.mistake:
            self._lease.release()
            self._shared.holds.let_go(self.ticket, order.reader.attempt)
        progress = self._progress.touch(mover.touched)
        if self._distrusted:
            progress = progress.void()
            ok = ok and progress.complete
        if mover.lost:
            return None
        if (self._into.zeroing or not ok) and not await self._into.clean_up(progress):
            return None
        outcome = OK if ok else self._distrusted or self._stopped.value
        mendable = not ok and (self._lease.given_up or is_mendable(outcome, self.refusal))
        return conclude(
            runtime,
            outcome,
            progress,
            blocks=as_given(self._into.kept(progress), order.nested),
            attempts=self._attempts,
            phases=self._phases,
            nbytes=mover.nbytes,
            reads=mover.reads,
            attachment=self._lease.attachment if ok else b"",
            mendable=mendable and not runtime.dead.done,
            partial=order.partial,
            miss=self.miss(outcome.status),
            cancelled=self._cancelled and not (ok or self._distrusted),
        )

    @property
    def _unfinished(self) -> bool:
        if self._progress.confirmed < self._into.goal:
            return True
        if self.order.name is None:
            # The tables may be too short for all that could agree, and yet enough for what does.
            return self._to_compare is not None and not self._progress.complete
        # A reader by name that needs no token still waits for the offer, for its attachment.
        return self._progress.complete and self._lease.written < self.ticket.num_tokens

    async def _load(self) -> None:
        runtime, order, shared = self._runtime, self.order, self._shared
        if order.refusal:
            self._stop(order.refusal)
        if shared.check_blocks and order.pool is None:
            self._checking_blocks = True
            order.mistake = await shared.check_blocks(order.overwrites(), self._stopped)
            self._checking_blocks = False
            if order.mistake:
                self._stop(Outcome(Status.PARAM_INVALID, order.mistake), Action.REJECT)
        if order.after is not None and self._progress.confirmed < self._into.goal:
            self._device_ready = runtime.spawn(runtime.events.wait_for(order.after, self._stopped))
        outcome = await self._attempts.repeat(self._try, self._stopped, self._mover.shrink)
        self._give_up_on(outcome)

    async def _try(self) -> Outcome:
        began = self._runtime.now
        outcome = await self._advance()
        self._stop_if_given_up()
        if outcome.ok or self._attempts.has_waited(outcome, self._runtime.now - began):
            return outcome
        if refusal := self._shared.peers.breakers.refusal(self.ticket, outcome):
            self._stop(refusal)
        return outcome

    async def _advance(self) -> Outcome:
        """Go on from the last step that counts, until the end or a failure."""
        lease = self._lease
        if self.order.name and not lease.ticket.offer:
            outcome = await self._find(self.order.name)
            if not outcome.ok:
                return outcome
        if self._to_compare and not (outcome := await self._compare(self._to_compare)).ok:
            return outcome
        route: Route | Outcome | None = None
        while self._unfinished and not self._stopped.done:
            if not (isinstance(route, Route) and route.up):
                route = await self._route()
                if isinstance(route, Outcome):
                    return route
            written = self._progress.steps.below(lease.written)
            if written <= self._progress.confirmed:
                outcome = await self._claim(route)
            else:
                outcome = await self._move_all(route, written)
            if not outcome.ok:
                return outcome
        return OK

    async def _find(self, named: Named) -> Outcome:
        """Get the ticket. Meanwhile, link to the engine that is most likely to have it."""
        lease, peers = self._lease, self._shared.peers
        door = self._shared.doors.at(self.ticket.address)
        if not door.has_had_a_desk:
            self._phases.enter("link")
            if not (outcome := await lease.locate(door)).ok:
                return outcome
        if door.is_a_desk:
            if isinstance(route := await self._route(), Outcome):
                return route
        elif door.desks and not peers.ready(newest := next(reversed(door.desks)), ""):
            self._runtime.spawn(peers.connect(newest))
        self._phases.enter("claim")
        outcome = await lease.find(door, named, self._on_wait)
        self._hold()
        return outcome

    async def _compare(self, wanted: Partial) -> Outcome:
        """From here on, the pull is for the tokens on which the offer and the prompt agree."""
        groups = self._shared.layout.cache_groups
        block = math.lcm(*(group.block_size for group in groups if group.prefix))
        self._phases.enter("claim")
        agreed = await self._lease.compare(wanted.prompt, block)
        if isinstance(agreed, Outcome):
            return agreed
        # The offer may keep every token where we keep a window. A window that ends sooner lies in
        # other blocks than those that were checked and marked for this pull.
        if agreed < self.order.ticket.num_tokens and not self._progress.steps.divisible:
            agreed = 0
        count_agreement(self._runtime, agreed)
        self._to_compare = None
        self._progress = wanted.progress(groups, agreed)
        self._into.shorten(self._progress)
        self._attempts.progress()
        return OK

    async def _route(self) -> Route | Outcome:
        peers, ticket = self._shared.peers, self.ticket
        if route := peers.ready(ticket.address, ticket.incarnation):
            return route
        if quarantine := peers.breakers.refusal(ticket):
            self._stop(quarantine)
            return quarantine
        self._phases.enter("link")
        connecting = self._runtime.spawn(peers.connect(ticket.address, ticket.incarnation))
        self._stopped.then(connecting.set)  # a stop ends our wait, but the link is still made
        outcome = await connecting
        if outcome.ok and (route := peers.ready(ticket.address, ticket.incarnation)):
            return route
        return self._lease.failure("link to", GONE if outcome.ok else outcome)

    async def _claim(self, route: Route) -> Outcome:
        first = not self._lease.tables
        self._phases.enter("claim" if first else "prefill")
        outcome = await self._lease.claim(route.sources, self._on_wait)
        if outcome is OK:
            self._attempts.progress()
            if first and self.order.pool is not None:
                turns = self._shared.turns_at(self.order.pool)
                self._runtime.spawn(self._into.fill(turns, self._attempts, self._stopped))
        return outcome

    async def _move_all(self, route: Route, written: int) -> Outcome:
        """Move the steps that are written. With a pool, wait for blocks as they come free."""
        shared, into, mover = self._shared, self._into, self._mover
        if self._device_ready:
            self._phases.enter("device")
            outcome = await self._device_ready
            if not outcome.ok or self._stopped.done:
                return outcome
        planner = Planner(
            shared.layout,
            shared.pumping.area,
            shared.copy_cost,
            route.sources,
            route.models,
            src=self._lease.tables,
            dst=into.tables,
            steps=self._progress.steps,
            known=route.supplies,
        )
        end = min(written, into.goal)
        large = planner.large(self._progress.confirmed, end)
        place = Place(self.order.priority, self._number, large=large)
        mover.begin(route.queues, planner, place, end)
        while self._progress.confirmed < min(end, into.goal) and not mover.halted:
            if self._progress.confirmed == into.room:
                self._phases.enter("blocks")
                await self._runtime.wait(into.changed, mover.changed())
            else:
                await self._move_waves(route, planner, end, follows=large and mover.links_busy)
        if mover.refusal:
            self._stop(mover.refusal)
        elif mover.failure:
            self._phases.enter("retry")
        return mover.failure or OK

    async def _move_waves(self, route: Route, planner: Planner, end: int, *, follows: bool) -> None:
        """As far as there are blocks for. Waves are confirmed while later ones move."""
        runtime, into, mover = self._runtime, self._into, self._mover
        at = self._progress.confirmed
        confirming: Signal[None] | None = None
        self._phases.enter("queue")
        while at < end and at < into.room and not mover.halted:
            stop = min(at + mover.wave_limit, end, into.room)
            room = self._shared.pumping.native.room(route.link_numbers)
            try:
                wave = planner.wave(at, stop, room=room, busy=mover.links_busy, follows=follows)
            except StagingTooSmallError as error:
                mover.fail(Outcome(Status.BLOCKS_OUT_OF_MEMORY, str(error)), at)
                break
            mover.start(wave)
            at = wave.stop
            follows = False
            if at < end and at < into.room:
                await mover.next_turn()
                if confirming and not mover.overlaps:
                    await confirming
                if not confirming or confirming.done:
                    confirming = runtime.spawn(self._confirm(route, planner))
        while not mover.settled:
            await mover.changed()
        self._phases.enter("confirm")
        if mover.lost:
            self._stop(mover.failure or runtime.dead.value, Action.DEAD)
        if confirming:
            await confirming
        await self._confirm(route, planner)

    async def _confirm(self, route: Route, planner: Planner) -> None:
        """Count the waves that have landed, once the other side says that it held them."""
        shared, lease, mover = self._shared, self._lease, self._mover
        landed = mover.take_landed()
        if not landed or landed[0].start != self._progress.confirmed:
            return
        reads = [read for flight in landed for read in flight.reads]
        witnesses = route.witnesses(reads, desk=self.ticket.address)
        release = landed[-1].stop == self._into.goal

        # The desk is asked after the bytes are compared. Otherwise an offer that has lapsed
        # meanwhile, and whose blocks have rightly changed, would be taken for a bad link.
        comparison = None
        if any(map(route.lacks_proof, reads)) or shared.verify != "off":
            comparison = Comparison(self._runtime, shared.digests, shared.verify, planner, route)
            if not await comparison.run(landed, lease):
                release = False
        outcome: Outcome | None = await lease.confirm(witnesses, release=release)
        self._stop_if_given_up()
        if outcome is not OK and not self._stopped.done:
            again = partial(lease.confirm, witnesses, release=release)
            outcome = await self._attempts.repeat(again, self._stopped, mover.shrink, outcome)
            self._give_up_on(outcome)

        if not lease.written:
            mover.stop(_TAKEN_BACK)
        elif dropped := lease.dropped:
            if dropped.up:
                dropped.close_link()
            cause = f"{dropped.rank.address} dropped the link before its reads were confirmed"
            mover.fail(Outcome(Status.NOT_YET_LINK, cause))
        elif outcome and outcome.ok:
            self._count(landed, comparison)

    def _count(self, confirmed: list[Flight], comparison: Comparison | None) -> None:
        for flight in confirmed:
            if comparison and flight.stop > comparison.agreed:
                self._mover.fail(comparison.blame())
                return
            self._progress = self._progress.confirm(flight.stop)
            self._deadline.renew()
            self._attempts.progress()

    def _give_up_on(self, outcome: Outcome | None) -> None:
        """If `outcome` is a failure, the policy has tried all that it will."""
        if outcome and not outcome.ok:
            self._stop(outcome, action=None)
            if not self.miss(outcome.status):
                self._shared.blame(self.ticket, outcome, self._attempts.log[-1].action)

    def _ring(self) -> None:
        """The pull's one timer: it holds the offer if the pull lasts, and keeps its deadline."""
        renewal = self.order.ticket.lease / RENEWALS
        if self._runtime.now - self._attempts.started > renewal - _SOON:
            self._hold()
        if self._deadline.left <= _SOON:
            self._time_out()
        else:
            self._alarm = self._runtime.after(min(self._deadline.left, renewal), self._ring)

    def _hold(self) -> None:
        if self.ticket.offer:
            self._shared.holds.hold(self.ticket, self.order.reader.attempt)

    def _on_wait(self) -> None:
        """The desk says that the offer is still to come, or grows. That time is not the pull's."""
        policy = self._runtime.policy
        self._phases.switch("claim", "prefill")
        if self.order.patient:
            self._deadline.limit = policy.max_hold if self.ticket.offer else policy.name_timeout
            self._deadline.renew()
        self._attempts.progress()

    def _time_out(self) -> None:
        log, ticket = self._attempts.log, self.ticket
        message = f"the deadline of {self._deadline.seconds:g} s has passed"
        if self._checking_blocks:
            cause = f"{message}, and this engine's own scheduler has not said what it has on offer"
            self._stop(Outcome(Status.WAIT_PROC_TIMEOUT, cause))
        elif self._phases.current == "prefill" and not self._attempts.failing:
            what = "is still being written" if ticket.offer else "has not been made"
            cause = f"{message}, and the offer at {ticket.address} {what}"
            self._stop(Outcome(Status.WAIT_PROC_TIMEOUT, cause))
        elif not log and has_host_name(ticket.address):
            cause = f"{message}, and the name server has not answered for {ticket.address}"
            self._stop(Outcome(Status.WAIT_PROC_TIMEOUT, cause))
        elif not log:
            status = Status.TIMEOUT if self.moving else Status.WAIT_PROC_TIMEOUT
            self._stop(Outcome(status, f"{message} for the pull from {ticket.address}"))
        else:
            self._stop_with_last_failure(message)

    def _stop_with_last_failure(self, message: str) -> None:
        last, ticket = self._attempts.log[-1], self.ticket
        if not self._stopped.done:
            outcome = Outcome(last.status, f"{message}; before that, {last.message}")
            if self._attempts.waiting:
                self._shared.peers.breakers.unreachable(ticket.address, ticket.incarnation, outcome)
            self._stop(outcome)
