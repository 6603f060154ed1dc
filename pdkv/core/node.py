"""One agent's whole protocol state: the parts that its role needs, its health and its life."""

from collections.abc import Awaitable, Callable, Sequence
from enum import Enum
from typing import Any

from pdkv.control.messages import (
    FEATURES,
    DeskRequest,
    Health,
    Hello,
    Inspect,
    RankInfo,
    Reply,
    Report,
    Request,
    Welcome,
    refuse,
)
from pdkv.core.counters import with_ranks
from pdkv.core.decode.holds import Holds
from pdkv.core.decode.puller import Puller, PullerConfig
from pdkv.core.links.roster import Roster
from pdkv.core.prompt.desk import Desk
from pdkv.core.prompt.offer import Released
from pdkv.core.prompt.rank import Rank
from pdkv.core.runtime.effects import Answer, LinkClusters
from pdkv.core.runtime.kernel import Signal
from pdkv.core.runtime.runtime import Context
from pdkv.status import OK, Outcome, Status
from pdkv.ticket import Ticket

CLOSED = Outcome(Status.ENGINE_FINALIZED, "the agent was closed")
_ASLEEP = Outcome(Status.LINK_BUSY, "the agent was put to sleep")
_STUCK_WORKER_CALLS = 2  # a first pull on a link may wait twice


class State(Enum):
    READY = "ready"
    DRAINING = "draining"
    SLEEPING = "sleeping"
    DEAD = "dead"


class Node:
    """To drive one: set `context.now`, deliver events, `context.run()`, then carry out and clear
    `context.outputs`. Run it again by `context.next_due()`.

    A role is made by starting parts: a rank and a desk, a rank alone, a desk over a roster, a
    puller, or none but the holds.
    """

    def __init__(self, context: Context, role: str, address: str) -> None:
        self.context = context
        self.role = role
        self.address = address
        self.state = State.READY
        self.ended: Signal[None] = Signal(context)  # it is dead, and has wound everything up
        self.holds = Holds(context)
        self.rank: Rank | None = None
        self.desk: Desk | None = None
        self.puller: Puller | None = None
        self.roster: Roster | None = None
        self._open_desk: Callable[[Sequence[RankInfo]], Desk] | None = None
        self._mustering = False
        self._retiring: Signal[None] = context.resolved(None)
        context.dead.then(self._on_death)

    def start_rank(self, info: RankInfo) -> None:
        self.rank = Rank(self.context, info)
        if self._open_desk:
            self.desk = self._open_desk([info])

    def start_puller(self, config: PullerConfig) -> None:
        self.puller = Puller(self.context, config, self.holds)

    def keep_desk(self, lease: float, on_release: Callable[[Released], object]) -> None:
        """From now on, open a desk over the ranks whenever they are all there."""
        self._open_desk = lambda ranks: Desk(self.context, self.address, ranks, lease, on_release)

    async def watch_ranks(self, addresses: Sequence[str]) -> Outcome:
        context = self.context
        self.roster = roster = Roster(context, addresses)
        outcome = await self._muster() if self._open_desk else OK
        await roster.call()
        if outcome.ok and roster.missing:
            address, cause = next(iter(roster.missing.items()))
            outcome = Outcome(Status.LINK_FAILED, f"rank at {address}: {cause}")
        if outcome.ok:
            context.spawn(roster.watch(self._review_ranks, context.dead))
        return outcome

    async def _muster(self) -> Outcome:
        assert self.roster and self._open_desk
        self._mustering = True
        ranks = await self.roster.muster()
        await self._retiring
        self._mustering = False
        if isinstance(ranks, Outcome):
            return ranks
        if self.state in (State.READY, State.DRAINING) and (not self.desk or self.desk.retired):
            self.desk = self._open_desk(ranks)
        return OK

    def _review_ranks(self) -> None:
        assert self.roster
        desk = self.desk
        if desk and not desk.retired and self.roster.has_lost_any_of(desk.ranks):
            self.context.note("error", "a rank was lost or has restarted; every offer is revoked")
            desk.abandon()
        if desk and desk.retired and not (self.roster.missing or self._mustering):
            self.context.spawn(self._muster())

    def on_request(self, route: bytes, number: int, request: Request) -> None:
        reply, outputs = self._serve(request), self.context.outputs
        if isinstance(reply, Signal):
            reply.then(lambda late: outputs.append(Answer(route, number, late)))
        else:
            outputs.append(Answer(route, number, reply))

    def _serve(self, request: Request) -> Reply | Signal[Reply]:
        if isinstance(request, DeskRequest):
            if self.desk:
                return self.desk.serve(request)
        elif isinstance(request, Inspect):
            incarnation = f"{self.rank.info.cluster:x}" if self.rank else self.holds.name
            return Report(incarnation, self.health(), self.stats())
        elif isinstance(request, Hello):
            if self.state in (State.SLEEPING, State.DEAD) or (self.desk and self.desk.retired):
                return refuse(Status.LINK_FAILED, self.health().message)
            if self.desk:
                return Welcome(self.desk.incarnation, self.desk.ranks, FEATURES)
            return Welcome("", (self.rank.info,) if self.rank else (), FEATURES)
        elif self.rank:
            return self.rank.serve(request)
        return refuse(Status.KV_CACHE_NOT_EXIST, f"what listens there is a {self.role} agent")

    def on_reply(self, address: str, number: int, reply: Reply) -> None:
        self.context.on_reply(address, number, reply)

    def on_unreachable(self, address: str, outcome: Outcome) -> None:
        self.context.hang_up(address, outcome)
        if self.puller:
            self.puller.peers.on_unreachable(address, outcome)
        if self.roster:
            self.roster.on_unreachable(address)

    def hold(self, ticket: Ticket) -> None:
        if self.state in (State.READY, State.DRAINING):
            self.holds.hold(ticket)

    def discard(self, ticket: Ticket) -> None:
        if not (self.puller and self.puller.is_pulling(ticket)):
            self.holds.discard(ticket)

    async def drain(self, seconds: float) -> bool:
        """Refuse new work, and say whether the old work ended in time."""
        if self.state is State.READY:
            self.state = State.DRAINING
        if self.desk:
            self.desk.revoke_shared()
        idle = self.context.all_of(part.idle() for part in (self.desk, self.puller) if part)
        await self.context.wait(idle, seconds=seconds)
        return idle.done

    async def sleep(self) -> None:
        """When this returns, nothing uses the cache."""
        if self.state in (State.READY, State.DRAINING):
            self.state = State.SLEEPING
            self._retiring = self.context.spawn(self._retire(_ASLEEP, self._retiring))
        await self._retiring

    async def wake(self) -> None:
        """The caller has started a new rank or puller, if the role has one."""
        if self.state is not State.DEAD:
            self.state = State.READY
            if self.roster:
                await self.roster.call()
                if self.desk and self.desk.retired:
                    await self._muster()

    async def close(self) -> None:
        self.context.dead.set(CLOSED)
        await self.ended

    def _on_death(self, cause: Outcome) -> None:
        self.state = State.DEAD
        if self.desk and cause is not CLOSED:
            self.desk.abandon()
        self._retiring = self.context.spawn(self._retire(cause, self._retiring))
        self._retiring.then(self.ended.set)

    async def _retire(self, cause: Outcome, earlier: Awaitable[None]) -> None:
        context = self.context
        await earlier
        if self.desk:
            await self.desk.retire()
        if self.rank:
            await self.rank.retire()
        if self.puller:
            await self.puller.retire(cause)
        self.holds.drop_all()
        farewells = context.all_of(context.unanswered())
        await context.wait(farewells, seconds=context.policy.call_timeout / 4)

    def health(self) -> Health:
        if self.context.dead.done:
            status, message = self.context.dead.value
            return Health("dead", message, {"status": status.name})
        if self.state is State.SLEEPING:
            return Health("sleeping", "the agent is asleep; call wake()")
        if self.state is State.DRAINING:
            return Health("draining", "the agent is draining and takes no new work")
        return self._roster_health() or self._worker_health() or self._peer_health() or Health()

    def _roster_health(self) -> Health | None:
        if not self.roster:
            return None
        if self.roster.missing or (self.desk and self.desk.retired):
            missing = dict(self.roster.missing)
            names = ", ".join(missing) or "a rank that has restarted"
            reports = self.roster.reports.items()
            dead = [address for address, report in reports if report.health.reason == "dead"]
            details = {"ranks": missing, "dead": dead}
            return Health("rank_missing", f"the engine is waiting for {names}", details)
        for address, report in self.roster.reports.items():
            if (health := report.health).reason:
                message = f"rank at {address}: {health.message}"
                return Health(health.reason, message, health.details | {"rank": address})
        return None

    def _worker_health(self) -> Health | None:
        context = self.context
        for job, started, _ in context.jobs.values():  # the oldest is first
            allowed = _STUCK_WORKER_CALLS * context.policy.call_timeout
            if isinstance(job, LinkClusters):
                allowed += job.timeout
            if (age := context.now - started) > allowed:
                call = type(job).__name__
                details = {"call": call, "seconds": round(age, 3)}
                return Health("stuck_worker", f"{call} has run for {age:.1f} s", details)
        return None

    def _peer_health(self) -> Health | None:
        if not self.puller:
            return None
        if trouble := self.puller.peers.links.health():
            return trouble
        failing = self.puller.peers.breakers.failing()
        if not failing or self.puller.peers.linked():
            return None
        shown = dict(list(failing.items())[:16])
        message = f"no prompt engine is linked, and {len(failing)} cannot be reached"
        return Health("no_peer_reachable", message, {"peers": shown})

    def stats(self) -> dict[str, Any]:
        stats = {"role": self.role, "address": self.address, "state": self.state.value}
        merged = stats | self.context.counters.snapshot() | {"holds": len(self.holds)}
        for part in (self.rank, self.desk, self.puller):
            merged |= part.stats() if part else {}
        if self.roster:
            return with_ranks(merged, [report.stats for report in self.roster.reports.values()])
        return merged
