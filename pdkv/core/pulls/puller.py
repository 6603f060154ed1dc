"""The pulling side of one device: its running pulls, and what an operator sees of past ones."""

import functools
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from msgspec import Struct

from pdkv.cache.layout import Layout, Tables
from pdkv.cache.tables import as_given
from pdkv.core.attempts import Attempts
from pdkv.core.digests import Digests
from pdkv.core.kernel import Semaphore, Signal
from pdkv.core.links.dialler import Dialler
from pdkv.core.links.mismatches import Mismatches
from pdkv.core.links.peers import Peers
from pdkv.core.links.queue import Pumping
from pdkv.core.links.table import LinkTable
from pdkv.core.neighbours import Neighbours
from pdkv.core.pulls.destination import WhyNotWritable
from pdkv.core.pulls.doors import Doors
from pdkv.core.pulls.lease import Holds
from pdkv.core.pulls.order import Order, Phases, Progress, PullResult, conclude
from pdkv.core.pulls.transfer import Shared, Transfer
from pdkv.core.runtime import Runtime
from pdkv.plan.cost import HOST_COPY, CopyCost, curve_of
from pdkv.plan.sources import find_sources
from pdkv.settings import limits
from pdkv.settings.parse import has_host_name
from pdkv.settings.policy import EFFECTS, Action
from pdkv.settings.staging_area import AreaSize
from pdkv.status import Outcome, Status
from pdkv.wire import refusals
from pdkv.wire.refusals import TicketError
from pdkv.wire.stats import (
    LATEST_PULLS,
    LATEST_SECONDS,
    FailedPull,
    PeerStats,
    Stats,
    summed_phases,
)
from pdkv.wire.ticket import Ticket

if TYPE_CHECKING:
    from pdkv import _native

_PEERS = 256
_GONE = (Status.KV_CACHE_NOT_EXIST, Status.PREFIX_NOT_EXIST)
_MOVING = ("link", "stage", "read", "confirm", "retry")  # the phases that are no mere wait
# A pull that ends in one of these has met a limit or a queue, which says nothing against its peer.
_NO_FAULT = (
    Status.NO_FREE_BLOCK,
    Status.BLOCKS_OUT_OF_MEMORY,
    Status.DEVICE_OUT_OF_MEMORY,
    Status.OUT_OF_MEMORY,
    Status.LINK_BUSY,
    Status.PROCESSING_LINK,
    Status.CLUSTER_NUM_EXCEED_LIMIT,
)


class _PastPull(Struct, frozen=True, gc=False):
    ended: float
    nbytes: int
    phases: Mapping[str, float]
    failure: FailedPull | None


class History:
    """Counts and logs each pull that ends, and keeps each peer's latest for `pdkv status`.

    A failed pull takes as long as its timeout, or longer, whatever the link's speed. So it is
    counted, but is in none of its peer's times. A cancelled pull says nothing of its peer at all.
    """

    def __init__(self, runtime: Runtime, peers: Peers) -> None:
        self._runtime = runtime
        self._peers = peers
        self._latest: dict[str, deque[_PastPull]] = {}  # the peer that was used last comes last

    def add(self, request_id: str, ticket: Ticket, result: PullResult, refusal: str) -> None:
        """`refusal` is the cause for which the ticket was refused, if that is known."""
        runtime = self._runtime
        runtime.stats.add_phases(result.phases)
        # The time in which the prompt is still being computed is not the transfer's.
        own = dict(result.phases)
        own.pop("prefill", None)
        if not result.ok and (refusal or result.status in _GONE):
            runtime.count_refusal(refusal or refusals.EXPIRED, result.message)
        elif result.cancelled or result.status is Status.REQUEST_ALREADY_COMPLETED:
            own = {name: seconds for name, seconds in own.items() if name in _MOVING}
        elif result.nbytes or not result.ok:
            self._keep(ticket.address, _PastPull(runtime.now, result.nbytes, own, _failure(result)))
        if sum(own.values()) >= runtime.slow_pull:
            spent = ", ".join(f"{name} {seconds:.3f}" for name, seconds in result.phases.items())
            runtime.note(
                "warning",
                f"{refusals.subject(request_id, ticket.offer)}: slow pull from {ticket.address}: "
                f"{result.status} after {result.seconds:.3f} s and {result.nbytes:,} bytes; "
                f"{spent}",
            )

    def _keep(self, address: str, pull: _PastPull) -> None:
        latest = self._latest.pop(address, None) or deque(maxlen=LATEST_PULLS)
        latest.append(pull)
        self._latest[address] = latest
        if len(self._latest) > _PEERS:
            del self._latest[next(iter(self._latest))]

    def stats(self, open_pulls: Iterable[str]) -> dict[str, PeerStats]:
        """By the peer's address. `open_pulls` has the address of each pull that has not ended."""
        linked = set(self._peers.linked())
        failing = self._peers.breakers.failing()
        running = Counter(open_pulls)
        old = self._runtime.now - LATEST_SECONDS
        used = [address for address, latest in self._latest.items() if latest[-1].ended > old]
        # A pull by name has a host name for an address until it has found its offer's engine.
        named = dict.fromkeys([*running, *failing, *used, *sorted(linked)])
        addresses = [address for address in named if not has_host_name(address)]
        peers = {}
        for address in addresses[:_PEERS]:
            latest = [pull for pull in self._latest.get(address, ()) if pull.ended > old]
            good = [pull for pull in latest if not pull.failure]
            failures = [pull.failure for pull in latest if pull.failure]
            peers[address] = PeerStats(
                linked=address in linked,
                failure=failing.get(address, ""),
                open=running[address],
                pulls=len(latest),
                failed=len(failures),
                busy=sum(failure.status == Status.LINK_BUSY.name for failure in failures),
                bytes=sum(pull.nbytes for pull in good),
                phases=summed_phases(pull.phases for pull in good),
                last_failed=failures[-1] if failures else None,
            )
        return peers


def _failure(result: PullResult) -> FailedPull | None:
    if result.ok:
        return None
    gave_up = result.attempts[-1].seconds if result.attempts else result.seconds
    return FailedPull(result.status.name, gave_up, stopping=result.seconds - gave_up)


@dataclass(frozen=True)
class PullerConfig:
    cluster: int
    layout: Layout
    staging: AreaSize
    pump: "_native.ReaderHalf"
    path: str = "auto"
    read_cost: float | None = None
    copy_cost: CopyCost = HOST_COPY
    transfer_backend: str = "default"  # as in RankInfo
    verify: str = "off"


class Puller:
    """`check_blocks` is None if its engine makes no offers."""

    def __init__(
        self,
        runtime: Runtime,
        config: PullerConfig,
        *,
        table: LinkTable,
        holds: Holds,
        doors: Doors,
        mismatches: Mismatches,
        neighbours: Neighbours,
        check_blocks: WhyNotWritable | None,
    ) -> None:
        self.runtime = runtime
        self.layout = config.layout
        self.transfers: dict[str, Transfer] = {}  # by attempt
        self.offers: dict[str, int] = {}  # how many pulls of each are running
        self.pumping = Pumping(runtime, config.pump, config.staging, config.layout.world_size)
        curve = () if config.read_cost is None else curve_of(config.read_cost)
        find = functools.partial(
            find_sources,
            config.layout,
            block_limit=config.staging.block_limit,
            path=config.path,
            salt=config.cluster,
        )
        dialler = Dialler(runtime, table, self.pumping, curve, neighbours)
        self.peers = Peers(runtime, dialler, find, mismatches, neighbours)
        self._shared = Shared(
            runtime=runtime,
            layout=config.layout,
            copy_cost=config.copy_cost,
            verify=config.verify,
            peers=self.peers,
            pumping=self.pumping,
            digests=Digests(runtime, config.layout, serving=False),
            holds=holds,
            doors=doors,
            check_blocks=check_blocks,
            turns_at=self._turns_at,
            blame=self._blame,
        )
        self._history = History(runtime, self.peers)
        self._numbers = itertools.count(1)
        self._pools: WeakKeyDictionary[Any, Semaphore] = WeakKeyDictionary()
        self._idle: Signal[None] | None = None  # while somebody waits for it
        self._retired: Outcome | None = None

    def pull(self, order: Order, on_end: Callable[[PullResult | None], object]) -> None:
        """`on_end` gets None if the pull's blocks are lost."""
        if len(self.transfers) >= limits.PULLS:
            message = f"this agent already has {limits.PULLS} pulls, which is its limit"
            order.refusal = Outcome(Status.LINK_BUSY, message)
        order.refusal = self._retired or order.refusal
        self.peers.needed = not (order.partial or order.ticket.lifetime)
        transfer = Transfer(self._shared, order, next(self._numbers))
        self.transfers[order.reader.attempt] = transfer
        self.offers[order.ticket.offer] = self.offers.get(order.ticket.offer, 0) + 1
        self.runtime.spawn(self._run(transfer, on_end))

    async def _run(self, transfer: Transfer, on_end: Callable[[PullResult | None], object]) -> None:
        result = await transfer.run()
        order = transfer.order
        del self.transfers[order.reader.attempt]
        if others := self.offers.pop(order.ticket.offer) - 1:
            self.offers[order.ticket.offer] = others
        if result and not (order.mistake or transfer.miss(result.status)):
            if self.peers.breakers.by_address and result.nbytes and result.ok:
                self.peers.breakers.forget(transfer.ticket.address)
            self._history.add(order.reader.name, transfer.ticket, result, transfer.refusal)
        on_end(result)
        if self._idle and not self.transfers:
            self._idle.set(None)
            self._idle = None

    @property
    def idle(self) -> Signal[None]:
        """It is set when no pull is running."""
        if not self.transfers:
            return self.runtime.resolved(None)
        self._idle = self._idle or Signal(self.runtime)
        return self._idle

    def refuse(
        self, name: str, error: TicketError, tables: Tables, progress: Progress, *, nested: bool
    ) -> PullResult:
        """The result of a pull whose ticket cannot be used."""
        self.runtime.count_refusal(error.cause, str(error))
        outcome = Outcome(Status.PARAM_INVALID, str(error))
        attempts = Attempts(self.runtime, f"request {name!r}")
        attempts.record(outcome, Action.REJECT)
        kept = [table[: progress.kept(number)] for number, table in enumerate(tables)]
        blocks = as_given(kept, nested)
        phases = Phases(self.runtime)
        return conclude(
            self.runtime, outcome, progress, blocks=blocks, attempts=attempts, phases=phases
        )

    def cancel(self, attempt: str) -> None:
        if transfer := self.transfers.get(attempt):
            transfer.stop(Outcome(Status.REQUEST_ALREADY_COMPLETED, "the pull was cancelled"))

    def _turns_at(self, pool: Any) -> Semaphore:
        return self._pools.setdefault(pool, Semaphore(self.runtime, 1))

    def _blame(self, ticket: Ticket, cause: Outcome, action: Action) -> None:
        """A pull has given up. If its peer is at fault, that counts towards the breaker."""
        quarantine = action is Action.QUARANTINE
        if quarantine:
            for transfer in self.transfers.values():
                if transfer.ticket.address == ticket.address:
                    transfer.distrust(cause)
        retried = EFFECTS[self.runtime.policy.action(cause.status)].again
        at_fault = retried or cause.status is Status.CACHE_INCOMPATIBLE
        if (quarantine or (at_fault and cause.status not in _NO_FAULT)) and not self._retired:
            self.peers.breakers.failed(ticket, cause, quarantine=quarantine)

    def stop_all(self, cause: Outcome) -> None:
        """Stop every pull, and refuse new ones."""
        self._retired = cause
        self.peers.breakers.forget_all()
        for transfer in self.transfers.values():
            transfer.stop(cause)

    async def retire(self) -> None:
        """After `stop_all`. When this returns, no pull uses the cache."""
        await self.idle
        await self._shared.digests.retire()

    def fill_in(self, stats: Stats) -> None:
        transfers = self.transfers.values()
        stats.num_blocks = self.layout.num_blocks
        stats.block_size = self.layout.block_size
        stats.open_breakers = self.peers.breakers.open
        stats.pulls_running = sum(transfer.moving for transfer in transfers)
        stats.pulls_waiting = len(transfers) - stats.pulls_running
        stats.pulling_tokens = sum(transfer.order.ticket.num_tokens for transfer in transfers)
        stats.add_staging(self.pumping.area.nbytes, self.pumping.native.staging_used())
        stats.peers = self._history.stats(transfer.ticket.address for transfer in transfers)
