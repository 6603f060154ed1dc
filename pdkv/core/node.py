"""One agent's whole protocol state. It has no socket, thread, clock or random source.

A node is made of parts, and has only those that its agent needs:

- a desk, which keeps the engine's offers;
- a rank server, which lets others read this device;
- a puller, which reads from others;
- a roster, with which a scheduler that has no device watches its engine's ranks.

To drive one: set `runtime.now`, deliver events, call `hear_pumps()` and `runtime.run()`, and then
carry out and clear `runtime.outputs`. Do so again by `runtime.next_due()`, or when a pump has news.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any

from pdkv.cache.layout import Tables
from pdkv.core import health
from pdkv.core.effects import Answer
from pdkv.core.health import Running
from pdkv.core.kernel import Signal
from pdkv.core.links.admissions import Gate
from pdkv.core.links.mismatches import Mismatches
from pdkv.core.links.table import Link, LinkTable
from pdkv.core.neighbours import Neighbours
from pdkv.core.offers.desk import Desk
from pdkv.core.offers.offer import Released
from pdkv.core.pulls.doors import Doors
from pdkv.core.pulls.invitations import Invitations
from pdkv.core.pulls.lease import Holds
from pdkv.core.pulls.puller import Puller, PullerConfig
from pdkv.core.rank import RankServer
from pdkv.core.reports import Reports
from pdkv.core.roster import Roster
from pdkv.core.runtime import Runtime
from pdkv.core.service import DRAINING, DrainSwitch, Followers
from pdkv.core.watch import SILENT, copier_fault
from pdkv.settings import limits
from pdkv.status import OK, Outcome, Status
from pdkv.wire import messages, refusals
from pdkv.wire.messages import Health, RankInfo, Reply, Request, Welcome, refuse
from pdkv.wire.stats import Stats
from pdkv.wire.ticket import Ticket

if TYPE_CHECKING:
    from pdkv import _native

CLOSED = Outcome(Status.ENGINE_FINALIZED, "the agent was closed")
_ASLEEP = Outcome(Status.LINK_BUSY, "the agent was put to sleep")


class State(Enum):
    READY = "ready"
    DRAINING = "draining"
    SLEEPING = "sleeping"
    DEAD = "dead"


class Node:
    """`role` is only a label, for stats and messages."""

    def __init__(self, runtime: Runtime, role: str, address: str) -> None:
        self.runtime = runtime
        self.role = role
        self.address = address
        self.state = State.READY
        self.ended: Signal[None] = Signal(runtime)  # it is dead, and has wound everything up
        self.on_reply = runtime.requests.on_reply
        self.arrivals: deque[Callable[[], object]] = deque()  # any thread may append
        self.holds = Holds(runtime)
        self.invitations = Invitations(runtime, self.hold)
        self.mismatches = Mismatches(runtime, address)
        self.neighbours = Neighbours(runtime, address)
        self.doors = Doors(runtime, self.mismatches, self.discard)
        self.desk: Desk | None = None
        self.rank: RankServer | None = None
        self.puller: Puller | None = None
        self.links: LinkTable | None = None  # shared by the rank server and the puller
        self.roster: Roster | None = None
        self.engine_desk: str | None = None  # the address of a desk that has us for a rank
        self.reports = Reports(runtime)
        self.front: str | None = None  # the desk at which our offers' names are listed too
        self._drain = DrainSwitch(runtime, self.holds.name)
        self._followers = Followers(runtime, self.holds.name)
        self._open_desk: Callable[[Sequence[RankInfo]], Desk] | None = None
        self._opening_desk = False
        self._retiring: Signal[None] = runtime.resolved(None)
        runtime.dead.then(self._on_death)

    def start_rank(self, info: RankInfo, pump: "_native.RankHalf", gate: Gate | None) -> None:
        table = self._table_for(info.cluster, info.transfer_backend)
        self.rank = RankServer(self.runtime, info, table, pump, gate, self.neighbours)
        if self._open_desk:
            self.desk = self._open_desk([info])

    def start_puller(self, config: PullerConfig) -> None:
        """On a device that does both, this comes after `start_rank`."""
        self.puller = Puller(
            self.runtime,
            config,
            table=self._table_for(config.cluster, config.transfer_backend),
            holds=self.holds,
            doors=self.doors,
            mismatches=self.mismatches,
            neighbours=self.neighbours,
            check_blocks=self._check_blocks if self.rank else None,
        )

    def _table_for(self, cluster: int, transfer_backend: str) -> LinkTable:
        """A device has a new cluster id, and so a new table, each time that it starts or wakes."""
        if self.links is None or self.links.cluster != cluster:
            self.links = LinkTable(self.runtime, cluster, transfer_backend)
        return self.links

    async def _check_blocks(self, blocks: Tables, stopped: Signal[Any]) -> str:
        """Why a pull must not write these blocks, if our own engine has any of them on offer."""
        mistake = self.why_not_writable(blocks)
        step = limits.REQUEST_BYTES // 8 // len(blocks)  # an id takes at most five bytes
        for at in range(0, max(map(len, blocks)), step):
            if self.engine_desk and not mistake:
                mistake = await self._ask_own_desk([ids[at : at + step] for ids in blocks], stopped)
        return mistake

    async def _ask_own_desk(self, blocks: Tables, stopped: Signal[Any]) -> str:
        runtime = self.runtime
        while self.engine_desk and not stopped.done:
            reply = runtime.requests.send(self.engine_desk, messages.CheckBlocks(blocks))
            await runtime.wait(reply, stopped)
            if reply.done and messages.outcome_of(reply.value).status not in SILENT:
                # A desk that is gone confirms no more reads, so its offers cannot be harmed.
                status, message = messages.outcome_of(reply.value)
                return message if status is Status.PARAM_INVALID else ""
        return ""

    def why_not_writable(self, blocks: Tables) -> str:
        """The same, for the offers of this node's own desk."""
        return self.desk.book.why_not_writable(blocks) if self.desk else ""

    def keep_desk(self, lease: float, on_release: Callable[[Released], object]) -> None:
        """From now on, open a desk over the ranks whenever they are all there."""

        def open_desk(ranks: Sequence[RankInfo]) -> Desk:
            desk = Desk(self.runtime, self.address, ranks, lease, on_release)
            desk.book.directory.front = self.front
            return desk

        self._open_desk = open_desk

    def list_at(self, front: str) -> None:
        self.front = front
        self.neighbours.introduce_to(front)
        if self.desk:
            self.desk.book.directory.front = front

    async def watch_ranks(self, addresses: Sequence[str]) -> Outcome:
        """Become the scheduler of these ranks. They must all answer now."""
        runtime = self.runtime
        question = messages.Inspect(self.address, has_desk=self._open_desk is not None)
        self.roster = roster = Roster(runtime, addresses, question)
        outcome = await self._reopen_desk() if self._open_desk else OK
        await roster.ask_all()
        if outcome.ok and roster.missing:
            address, cause = next(iter(roster.missing.items()))
            outcome = Outcome(Status.LINK_FAILED, f"rank at {address}: {cause}")
        if outcome.ok:
            runtime.spawn(roster.watch(self._review_ranks, runtime.dead))
        return outcome

    async def _reopen_desk(self) -> Outcome:
        assert self.roster and self._open_desk
        self._opening_desk = True
        ranks = await self.roster.greet()
        await self._retiring
        self._opening_desk = False
        if isinstance(ranks, Outcome):
            return ranks
        if self.state in (State.READY, State.DRAINING) and (not self.desk or self.desk.retired):
            self.desk = self._open_desk(ranks)
        return OK

    def _review_ranks(self) -> None:
        assert self.roster
        self._followers.tell(self.health())  # a rank may have been drained
        desk = self.desk
        if desk and not desk.retired and self.roster.has_lost_any_of(desk.ranks):
            self.runtime.note("error", "a rank was lost or has restarted; every offer is revoked")
            desk.abandon()
        if desk and desk.retired and not (self.roster.missing or self._opening_desk):
            self.runtime.spawn(self._reopen_desk())

    def catch_up(self) -> None:
        """Enter the offers that callers have made. Their tickets may already be out."""
        while self.arrivals:
            self.arrivals.popleft()()

    def hear_pumps(self) -> None:
        if self.puller:
            self.puller.pumping.take_ends()
        if self.rank and (why := self.rank.pump.fault()):
            self.runtime.die(copier_fault(why))

    def on_request(self, sender: bytes, host: str, number: int, request: Request) -> None:
        self.catch_up()
        reply = self._serve(request, host)
        outputs = self.runtime.outputs
        if isinstance(reply, Signal):
            reply.then(lambda late: outputs.append(Answer(sender, number, late)))
        else:
            outputs.append(Answer(sender, number, reply))

    def _serve(self, request: Request, host: str) -> Reply | Signal[Reply]:
        if isinstance(request, messages.DeskRequest):
            if self.desk:
                return self.desk.serve(request)
        elif isinstance(request, messages.RankRequest):
            if self.rank:
                return self.rank.serve(request, host)
        elif isinstance(request, messages.Find):
            if self.desk:
                return self.desk.book.directory.serve(request)
        elif isinstance(request, messages.Listing):
            if self.desk:
                return self.desk.book.directory.take_listing(request)
        elif isinstance(request, messages.Report):
            if self.desk:
                return self.reports.serve(request)
        elif isinstance(request, messages.CheckBlocks):
            mistake = self.why_not_writable(request.blocks)
            return refuse(Status.PARAM_INVALID, mistake) if mistake else messages.DONE
        elif isinstance(request, messages.Drop):
            if self.links:
                return self.runtime.spawn(self.links.serve_drop(request))
        else:
            return self._serve_as_any_agent(request)
        return refuse(Status.KV_CACHE_NOT_EXIST, f"what listens there is a {self.role} agent")

    def _serve_as_any_agent(self, request: messages.AgentRequest) -> Reply | Signal[Reply]:
        if isinstance(request, messages.Hello):
            return self._welcome()
        if isinstance(request, messages.Locate):
            return messages.Located(self.address)
        if isinstance(request, messages.Inspect):
            return self._inspected(request)
        if isinstance(request, messages.Deliver):
            return self.invitations.serve(request)
        if isinstance(request, messages.Drain):
            return self.runtime.spawn(self._switch_drain(request))
        if isinstance(request, messages.Follow):
            return self.runtime.spawn(self._followers.serve(request))
        if isinstance(request, messages.Mismatch):
            self.mismatches.add(request.address, refusals.OTHER_MODEL, request.why)
        self.neighbours.meet(request.address)
        return messages.DONE

    def _inspected(self, request: messages.Inspect) -> Reply:
        neighbours = self.neighbours
        neighbours.engine = request.engine or neighbours.engine
        if request.has_desk:
            self.engine_desk = request.engine
        ranks = self.roster.answers.values() if self.roster else ()
        return messages.Inspected(
            incarnation=f"{self.rank.info.cluster:x}" if self.rank else self.holds.name,
            health=self.health(),
            stats=self.stats(),
            engine=None if neighbours.engine == self.address else neighbours.engine,
            neighbours=neighbours.addresses(each for rank in ranks for each in rank.neighbours),
        )

    async def _switch_drain(self, request: messages.Drain) -> Reply:
        reply = self._drain.serve(request)
        await self._followers.tell(self.health())
        return reply

    def _welcome(self) -> Reply:
        if self.state in (State.SLEEPING, State.DEAD) or (self.desk and self.desk.retired):
            return refuse(Status.LINK_FAILED, self.health().message)
        if self.desk:
            return Welcome(self.desk.incarnation, self.desk.ranks, joins=self.puller is not None)
        if self.rank:
            return Welcome("", (self.rank.info,), joins=True)
        return Welcome("", ())

    def on_unreachable(self, address: str, outcome: Outcome) -> None:
        self.runtime.requests.hang_up(address, outcome)
        if self.puller:
            self.puller.peers.links.on_unreachable(address, outcome)
        if self.roster:
            self.roster.on_unreachable(address)

    def on_other_version(self, why: str) -> None:
        """A request has come that cannot be read, so its sender's address is not known."""
        self.runtime.warn(f"peer/{refusals.VERSION}", f"refused a peer: {why}")

    def hold(self, ticket: Ticket) -> None:
        if self.state in (State.READY, State.DRAINING):
            self.holds.hold(ticket)

    def discard(self, ticket: Ticket) -> None:
        """A pull that is running will end the offer by itself."""
        if self.puller and ticket.offer in self.puller.offers:
            self.holds.let_go(ticket)
        else:
            self.holds.discard(ticket, scheduler=self.puller is None)

    def close_invitation(self, name: str) -> None:
        for ticket in self.invitations.close(name):
            self.discard(ticket)

    async def drain(self, seconds: float) -> bool:
        """Refuse new work, and say whether the old work ended in time."""
        if self.state is State.READY:
            self.state = State.DRAINING
        told = self._followers.tell(self.health())
        if self.desk:
            self.desk.revoke_shared()
        parts = self.desk and self.desk.book, self.puller
        idle = self.runtime.all_of(part.idle for part in parts if part)
        await self.runtime.wait(idle, seconds=seconds)
        in_time = idle.done
        await told
        return in_time

    async def sleep(self) -> None:
        """When this returns, nothing uses the cache."""
        if self.state in (State.READY, State.DRAINING):
            self.state = State.SLEEPING
            self._retiring = self.runtime.spawn(self._retire(_ASLEEP, self._retiring))
        await self._followers.tell(self.health())
        await self._retiring

    async def wake(self) -> None:
        """The caller has started a new rank or puller, if the role has one."""
        if self.state is not State.DEAD:
            self.state = State.READY
            if self.roster:
                await self.roster.ask_all()
                if self.desk and self.desk.retired:
                    await self._reopen_desk()
            await self._followers.tell(self.health())

    async def close(self) -> None:
        self.runtime.dead.set(CLOSED)
        await self.ended

    def _on_death(self, cause: Outcome) -> None:
        self.state = State.DEAD
        if self.desk and cause is not CLOSED:
            self.desk.abandon()
        self._retiring = self.runtime.spawn(self._retire(cause, self._retiring))
        self._retiring.then(self.ended.set)

    async def _retire(self, cause: Outcome, earlier: Awaitable[None]) -> None:
        """End all work, and then every link. A sleep and a close may overlap, so they queue."""
        runtime = self.runtime
        await earlier
        if self.puller:
            self.puller.stop_all(cause)
        if self.desk:
            await self.desk.retire()
        if self.rank:
            await self.rank.retire()
        if self.puller:
            await self.puller.retire()
        if self.links:
            await self.links.shut()
        self.holds.drop_all()
        last_requests = runtime.all_of(runtime.requests.unanswered())
        await runtime.wait(last_requests, seconds=runtime.policy.call_timeout / 4)

    def transferring(self) -> bool:
        """Whether an offer or a pull is open, or a rank has just served one."""
        if self.rank and self.rank.served_at == self.runtime.now:
            return True
        return bool((self.puller and self.puller.transfers) or (self.desk and self.desk.busy))

    def health(self) -> Health:
        if self.runtime.dead.done:
            status, message = self.runtime.dead.value
            return Health("dead", message, {"status": status.name})
        if self.state is State.SLEEPING:
            return Health("sleeping", "the agent is asleep; call wake()")
        if self.state is State.DRAINING:
            return Health("draining", "the agent is draining and takes no new work")
        if self._drain.on:
            return DRAINING
        retired = bool(self.desk and self.desk.retired)
        peers = self.puller.peers if self.puller else None
        return health.gravest(
            self.runtime, self._pump_work(), self.roster, retired, peers, self.mismatches
        )

    def _pump_work(self) -> list[Running]:
        work = []
        for each in self.rank.pump.running() if self.rank else ():
            work.append(Running("Gather", each.seconds))
        for each in self.puller.pumping.native.running() if self.puller else ():
            name = "Scatter" if each.copy else "ReadBlocks"
            work.append(Running(name, each.seconds, first_read=each.first_read))
        return work

    def stats(self) -> Stats:
        stats = self.runtime.snapshot()
        stats.role = self.role
        stats.address = self.address
        stats.state = self.state.value
        stats.holds = len(self.holds)
        for part in (self.rank, self.desk, self.puller):
            if part:
                part.fill_in(stats)
        if self.links:
            stats.links = len(self._links_in_use())
        if self.roster:
            stats.take_in([answer.stats for answer in self.roster.answers.values()])
        return stats

    def _links_in_use(self) -> set[Link]:
        inbound = self.rank.inbound.readers.values() if self.rank else ()
        outbound = self.puller.peers.links.by_cluster.values() if self.puller else ()
        return {each.link for each in inbound} | {each.link for each in outbound if each.up}
