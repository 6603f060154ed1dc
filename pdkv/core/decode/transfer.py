"""One pull, from the claim to the release."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from msgspec import Struct

from pdkv.cache.layout import Layout
from pdkv.control.messages import (
    FEATURES,
    Claim,
    Claimed,
    Confirm,
    Heartbeat,
    NotReady,
    Reader,
    Release,
    Reply,
    Request,
    outcome_of,
    refuse,
)
from pdkv.core.decode.destination import Destination
from pdkv.core.decode.holds import RENEWALS, Holds
from pdkv.core.decode.mover import Mover
from pdkv.core.decode.result import PullResult
from pdkv.core.links.link import GONE, Link
from pdkv.core.links.peers import Peer, Peers
from pdkv.core.planning import waves as plan
from pdkv.core.planning.cost import CopyCost
from pdkv.core.policy import EFFECTS, GRAVE, Action
from pdkv.core.runtime.area import Area
from pdkv.core.runtime.attempts import Attempts
from pdkv.core.runtime.effects import FreeBlocks, Zero
from pdkv.core.runtime.kernel import Signal, Tokens
from pdkv.core.runtime.runtime import Context
from pdkv.status import OK, Outcome, Status
from pdkv.ticket import Ticket

_LAST_WORD = 0.1  # seconds that a stopped pull still waits to have its last wave confirmed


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


class Device(Protocol):
    """What the pulls of one device share."""

    context: Context
    layout: Layout
    copy_cost: CopyCost
    area: Area
    peers: Peers
    holds: Holds

    def turns_at(self, pool: Any) -> Tokens: ...
    def blame(self, ticket: Ticket, cause: Outcome, action: Action) -> None: ...


class Transfer:
    """Positions are in decode blocks: first <= verified <= touched."""

    def __init__(self, device: Device, order: Order) -> None:
        self.order = order
        self.context = context = device.context
        self.stopped: Signal[Outcome] = Signal(context)
        self._distrust: Outcome | None = None
        self._device = device
        self._started = context.now
        self._attempts = Attempts(context, f"request {order.reader.name!r}")
        self._total = device.layout.blocks_for(order.ticket.num_tokens)
        self._first = min(order.skip_tokens // device.layout.block_size, self._total)
        self._verified = self._touched = self._first
        self._into = Destination(context, order.blocks, order.pool, self._first, self._total)
        self._src: list[int] | None = None
        self._mover: Mover | None = None
        self._wave_limit = self._total
        self._last_wave = 0
        self._nbytes = self._reads = 0
        self._released = self._lost = False

    @property
    def moving(self) -> bool:
        """Whether any of its reads has reached the library."""
        return self._touched > self._first or bool(self._mover and self._mover.started)

    def stop(self, cause: Outcome, action: Action | None = Action.RECOMPUTE) -> None:
        """Start no more work. The pull still ends only when its writes have."""
        if not self.stopped.done:
            if action:
                self._attempts.record(cause, action)
            self.stopped.set(cause)
            if self._mover:
                self._mover.halt.set(cause)

    def distrust(self, cause: Outcome) -> None:
        """Stop, and keep nothing that was read. A pull that is already cleaning up is too late."""
        self._distrust = cause
        self.stop(cause, Action.QUARANTINE)

    async def run(self) -> PullResult | None:
        """None means that something may still write to the blocks, so they are lost."""
        context, device, ticket = self.context, self._device, self.order.ticket
        timers = (
            context.after(self.order.timeout, self._time_out),
            context.after(ticket.lease / RENEWALS, lambda: device.holds.hold(ticket)),
        )
        if self._first < self._into.goal:
            breaker = device.peers.breakers.refusal(ticket.address, ticket.incarnation)
            if refusal := self.order.refusal or breaker:
                self.stop(refusal)
            await self._insist(self._advance)
        if self._verified < self._total:
            self.stop(self._into.shortfall(device.layout.block_size, ticket.num_tokens))

        for timer in timers:
            timer.cancel()
        device.holds.drop(ticket)
        if not self._released:
            release = Release(ticket.incarnation, ticket.offer, self.order.reader)
            context.request(ticket.address, release)
        if self._verified < self._total or self._distrust:
            await self._clean_up()
        return None if self._lost else self._result()

    def _time_out(self) -> None:
        log = self._attempts.log
        status = Status.TIMEOUT if self.moving else Status.WAIT_PROC_TIMEOUT
        message = f"the deadline of {self.order.timeout:g} s has passed"
        if log:
            status, message = log[-1].status, f"{message}; before that, {log[-1].message}"
        else:
            message += f" for the pull from {self.order.ticket.address}"
        if not self.stopped.done:
            if log:
                self._device.blame(self.order.ticket, Outcome(status, message), Action.RECOMPUTE)
            self.stop(Outcome(status, message))

    async def _insist(self, step: Callable[[], Awaitable[Outcome]]) -> None:
        """Repeat `step` as the policy says, until it succeeds or the pull is stopped."""
        while not self.stopped.done:
            outcome = await step()
            if outcome.ok:
                return
            if self.stopped.done and (
                outcome.status is self.stopped.value.status
                or self.context.policy.action(outcome.status) not in GRAVE
            ):
                return
            action, delay = self._attempts.decide(outcome, can_shrink=self._last_wave > 1)
            if delay is None:
                self.stop(outcome, None)
                self._device.blame(self.order.ticket, outcome, action)
                return
            if EFFECTS[action].halves and self._last_wave:
                self._last_wave = self._wave_limit = max(1, self._last_wave // 2)
            await self.context.wait(self.stopped, seconds=delay)

    def _ask(self, address: str, request: Request, grace: float = 0.0) -> Signal[Reply]:
        """A request that is given up `grace` seconds after the pull has been stopped."""
        context = self.context
        reply = context.request(address, request)
        self.stopped.then(
            lambda cause: reply.done or context.after(grace, lambda: reply.set(refuse(*cause)))
        )
        return reply

    def _at(self, stage: str, outcome: Outcome) -> Outcome:
        ticket, (status, message) = self.order.ticket, outcome
        if status is Status.KV_CACHE_NOT_EXIST and ticket.shared:
            status = Status.PREFIX_NOT_EXIST
        return Outcome(status, f"{stage} {ticket.address}: {message}")

    async def _advance(self) -> Outcome:
        """Go on from the last verified block until the end, or until something fails."""
        peers, ticket = self._device.peers, self.order.ticket
        ready = peers.ready(ticket.address, ticket.incarnation)
        if ready is None:
            connecting = self.context.spawn(peers.connect(ticket.address, ticket.incarnation))
            self.stopped.then(connecting.set)
            outcome = await connecting
            ready = peers.ready(ticket.address, ticket.incarnation)
            if not outcome.ok or ready is None:
                return self._at("link to", GONE if outcome.ok else outcome)
        if self._src is None and not (outcome := await self._claim(ready[0])).ok:
            return outcome
        if self.order.after is not None:
            outcome = await self.context.passes(self.order.after, self.stopped)
            if not outcome.ok:
                return outcome
        return await self._waves(*ready)

    async def _claim(self, peer: Peer) -> Outcome:
        order, ticket = self.order, self.order.ticket
        terms = ticket.num_tokens, ticket.digest, FEATURES
        claim = Claim(ticket.incarnation, ticket.offer, order.reader, *terms)
        reply = await self._ask(ticket.address, claim)
        while isinstance(reply, NotReady):
            reply = await self._ask(ticket.address, claim)
        if not isinstance(reply, Claimed):
            return self._at("claim at", outcome_of(reply, Claimed))
        for source in peer.sources:  # the library does not check source bounds
            layout, blocks = source.rank.layout, reply.blocks
            if len(blocks) < layout.blocks_for(ticket.num_tokens) or not (
                min(blocks) >= 0 and max(blocks) < layout.num_blocks
            ):
                wrong = Outcome(Status.PARAM_INVALID, "its block ids do not fit its own cache")
                return self._at("claim at", wrong)
        self._src = reply.blocks
        self._attempts.progress()
        if order.pool is not None:
            turns = self._device.turns_at(order.pool)
            self.context.spawn(self._into.fill(turns, self._attempts, self.stopped))
        return OK

    async def _waves(self, peer: Peer, links: list[Link]) -> Outcome:
        """Each wave is confirmed while the next one moves."""
        context, device, into = self.context, self._device, self._into
        assert self._src is not None
        planner = plan.Planner(
            device.layout,
            peer.sources,
            device.copy_cost,
            self._src,
            into.blocks,
            self.order.ticket.num_tokens,
        )
        at, outcome = self._verified, OK
        confirming: Signal[None] | None = None
        while outcome.ok and at < into.goal and not self.stopped.done:
            if at == len(into.blocks):
                await context.wait(into.changed, self.stopped)
                continue
            size = min(self._wave_limit, context.policy.wave_blocks or self._total)
            try:
                wave = planner.wave(
                    at, min(at + size, len(into.blocks), into.goal), [link.model for link in links]
                )
            except plan.SlotTooSmallError as error:
                self._last_wave, outcome = 1, Outcome(Status.BLOCKS_OUT_OF_MEMORY, str(error))
                break
            outcome = await self._move(wave, at, links)
            if confirming:
                await confirming
            if outcome.ok and self._verified == at:
                at = wave.stop
                if at == into.goal:
                    await self._confirm(wave, last=True)
                else:
                    confirming = context.spawn(self._confirm(wave, last=False))
        if confirming:
            await confirming
        return outcome

    async def _move(self, wave: plan.Wave, start: int, links: list[Link]) -> Outcome:
        self._last_wave = wave.stop - start
        self._mover = mover = Mover(self.context, self._device.area, links)
        outcome = await mover.move(wave)
        if mover.started:
            self._touched = max(self._touched, wave.stop)
        self._nbytes += mover.nbytes
        self._reads += mover.reads
        if mover.lost:
            self._lost = True
            self.stop(outcome, Action.DEAD)
        elif outcome.ok:
            self._wave_limit = min(2 * self._wave_limit, self._total)
            direct = all(isinstance(read, plan.Direct) for read in wave.reads)
            self.context.counters.waves["direct" if direct else "staged"] += 1
        return outcome

    async def _confirm(self, wave: plan.Wave, last: bool) -> None:
        """Count a wave once the prompt side says that it held the blocks throughout."""
        ticket = self.order.ticket
        # A staged read has had its rank's word already, and a desk speaks for its own device.
        ranks = [
            read.source.rank
            for read in wave.reads
            if isinstance(read, plan.Direct) and read.source.rank.address != ticket.address
        ]
        # All are asked at once. The release waits for the ranks' word, or a drain could end first.
        release = last and not ranks

        async def ask() -> Outcome:
            beats = [self._ask(r.address, Heartbeat(r.cluster, 0), _LAST_WORD) for r in ranks]
            request = Confirm(ticket.incarnation, ticket.offer, self.order.reader, release)
            held = self._ask(ticket.address, request, _LAST_WORD)
            for reply in beats:
                outcome = outcome_of(await reply)
                # NOT_YET_LINK is from the same cluster, whose memory is all that matters here.
                if outcome.status not in (Status.SUCCESS, Status.NOT_YET_LINK):
                    return self._at("confirm with a rank of", outcome)
            outcome = outcome_of(await held)
            if not outcome.ok:
                return self._at("confirm at", outcome)
            self._verified, self._released = wave.stop, release
            self._attempts.progress()
            return OK

        await (ask() if self.stopped.done else self._insist(ask))

    async def _clean_up(self) -> None:
        """Zero what was written but does not count, since a stray NaN survives a recompute."""
        context, blocks = self.context, self._into.blocks
        if self._distrust:
            self._verified = self._first
        if self._touched > self._verified and not self._lost:
            zero = context.start(Zero(blocks[self._verified : self._touched]))
            if not await context.finishes(zero, "zeroing blocks") or not zero.value.outcome.ok:
                context.die(zero.value.outcome if zero.done else context.dead.value)
                self._lost = True
        if self.order.pool is not None and not self._lost and blocks[self._verified :]:
            free = context.start(FreeBlocks(self.order.pool, blocks[self._verified :]))
            await context.finishes(free, "freeing blocks")

    def _result(self) -> PullResult:
        num_tokens, size = self.order.ticket.num_tokens, self._device.layout.block_size
        loaded = min(self._verified * size, num_tokens)
        status, message = OK if loaded == num_tokens else self._distrust or self.stopped.value
        seconds = self.context.now - self._started
        counters = self.context.counters
        skipped = min(self._first * size, num_tokens)
        counters.count_pull(status, skipped, loaded - skipped, num_tokens - loaded, seconds)
        counters.bytes += self._nbytes
        counters.reads += self._reads
        return PullResult(
            status,
            message,
            loaded,
            range(loaded, num_tokens),
            self._into.blocks[self._into.own : self._verified],
            tuple(self._attempts.log),
            self._nbytes,
            self._reads,
            seconds,
        )
