"""Makes the links that this device's pulls need. Only this makes the library link.

Each link starts with an Attach to the rank. That opens the rank's gate to us, shows that the rank
is alive (the library's call would hang on a frozen one), and settles who dials: see inbound.py.
"""

import itertools
from collections.abc import Callable, Sequence

from pdkv.core.effects import LinkClusters
from pdkv.core.kernel import Signal
from pdkv.core.links.batcher import Batcher
from pdkv.core.links.outbound import Outbound
from pdkv.core.links.probe import Probes
from pdkv.core.links.queue import GONE, Pumping
from pdkv.core.links.table import Direction, LinkTable
from pdkv.core.neighbours import Neighbours
from pdkv.core.runtime import Runtime
from pdkv.core.watch import MISSES, Watch, unreached
from pdkv.plan.cost import Curve, LinkModel
from pdkv.plan.sources import Source
from pdkv.settings import limits
from pdkv.status import OK, Outcome, Status
from pdkv.wire.messages import (
    Attach,
    Attached,
    Heartbeat,
    NotReady,
    RankInfo,
    Reply,
    outcome_of,
    refuse,
)

BUSY = Outcome(Status.PROCESSING_LINK, "an earlier call on this link has not returned")
_ONE_ENDED = Outcome(Status.ALREADY_LINK, "only one end still has the link")
_STILL_DIALLING = refuse(Status.PROCESSING_LINK, "its library has yet to return from dialling us")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25  # between requests to a peer that is dialling us


class Dialler:
    """`on_loss` hears of each link that was up and has lost its peer."""

    def __init__(
        self,
        runtime: Runtime,
        table: LinkTable,
        pumping: Pumping,
        curve: Curve,
        neighbours: Neighbours,
    ) -> None:
        self.table = table
        self.by_cluster: dict[int, Outbound] = {}
        self.on_loss: Callable[[Outbound, Outcome], object] = lambda *_: None
        self.already_linked: dict[str, int] = {}  # on hixl: how often in a row each rank said so
        self._runtime = runtime
        self._pumping = pumping
        self._neighbours = neighbours
        self._probes = Probes(runtime, self.by_cluster.values(), curve)
        self._generations = itertools.count(1)
        self._linker = Batcher[tuple[RankInfo, float]](runtime, _link_job)
        self._provisional: dict[Outbound, object] = {}  # the link() that may still roll each back
        self._models: dict[int, LinkModel] = {}  # by cluster

    def of(self, sources: Sequence[Source]) -> list[Outbound]:
        """Those links to `sources` that exist, in any state."""
        found = (self.by_cluster.get(source.rank.cluster) for source in sources)
        return [outbound for outbound in found if outbound]

    def up(self, sources: Sequence[Source]) -> list[Outbound] | None:
        """The links to `sources`, if every one is up."""
        links = [outbound for outbound in self.of(sources) if outbound.up]
        return links if len(links) == len(sources) else None

    def keep(self, links: Sequence[Outbound]) -> None:
        """They are in use, so they are no longer rolled back."""
        for outbound in links:
            self._provisional.pop(outbound, None)

    def drop(self, sources: Sequence[Source]) -> list[Outbound]:
        """Stop reading from `sources`."""
        for source in sources:
            self.already_linked.pop(source.rank.address, None)
        links = self.of(sources)
        for outbound in links:
            outbound.stop()
        return links

    def roll_back(self, sources: Sequence[Source], caller: object) -> list[Outbound]:
        """Stop reading from those `sources` that only this caller of `open` has linked to."""
        links = [each for each in self.of(sources) if self._provisional.get(each) is caller]
        for outbound in links:
            outbound.stop()
        return links

    def on_unreachable(self, address: str, cause: Outcome) -> None:
        self.already_linked.pop(address, None)
        for outbound in list(self.by_cluster.values()):
            if outbound.rank.address == address:
                self._lose(outbound, cause)

    def _lose(self, outbound: Outbound, cause: Outcome) -> None:
        if not outbound.up:
            return
        self._runtime.note("warning", f"lost the link to {outbound.rank.address}: {cause.message}")
        if cause.status is Status.NOT_YET_LINK:
            outbound.close_link()
        outbound.stop()
        self.on_loss(outbound, unreached(cause))

    async def open(self, sources: Sequence[Source], caller: object = None) -> list[Outcome]:
        """One try at a link to each source. A link that fails is gone from both sides.

        The links that are new may be rolled back by `caller`, until somebody else needs them.
        """
        runtime = self._runtime
        await self._clear_the_way([source.rank for source in sources])
        if self.table.is_shut:
            return [GONE] * len(sources)

        fresh: list[tuple[Outbound, Source]] = []
        opened: list[Signal[Outcome]] = []
        for source in sources:
            outbound = self.by_cluster.get(source.rank.cluster)
            link = self.table.find(source.rank.cluster, Direction.OUTBOUND)
            if (outbound and outbound.stopped.done) or (link and link.closing.done):
                opened.append(runtime.resolved(BUSY))
                continue
            if outbound is None:
                outbound = self._add(source.rank, caller)
                fresh.append((outbound, source))
            elif self._provisional.get(outbound) is not caller:
                self.keep([outbound])
            opened.append(outbound.opened)

        # All the answers are awaited, so that the links can share one call to the library.
        replies = await runtime.all_of(self._attach(outbound) for outbound, _ in fresh)
        batch = object()  # a call that hangs must not take another pull's link with it
        # The library may make any link that is still under way before these.
        queued = sum(not (x.stopped.done or x.dialled.done) for x in self.by_cluster.values())
        for (outbound, source), reply in zip(fresh, replies, strict=True):
            runtime.spawn(self._establish(outbound, source, reply, queued, batch))
        return await runtime.all_of(opened)

    async def _clear_the_way(self, ranks: Sequence[RankInfo]) -> None:
        """Wait a while for old links to these ranks' data ports to go.

        The hixl backend knows a link by that port, which a restarted peer may keep.
        """
        runtime = self._runtime
        ports = {rank.data_address for rank in ranks}
        leaving: list[Signal[None] | Signal[Outcome]] = []
        for outbound in self.by_cluster.values():
            if outbound.stopped.done and outbound.rank.data_address in ports:
                leaving.append(outbound.left)
        for rank in ranks:  # a link that only the peer has used may be going too
            link = self.table.find(rank.cluster, Direction.OUTBOUND)
            if link and link.closing.done:
                leaving.append(link.closed)
        deadline = runtime.now + runtime.policy.call_timeout
        for signal in leaving:
            await runtime.wait(signal, seconds=max(0.0, deadline - runtime.now))

    def _add(self, rank: RankInfo, caller: object) -> Outbound:
        runtime = self._runtime
        link = self.table.find_or_add(rank.cluster, Direction.OUTBOUND)
        outbound = Outbound(
            runtime,
            self.table,
            link,
            rank,
            pumping=self._pumping,
            model=self._model_of(rank.cluster),
            generation=next(self._generations),
        )
        link.users.append(outbound)
        link.peer_address = rank.address
        link.must_tell = True
        self.by_cluster[rank.cluster] = outbound
        if caller:
            self._provisional[outbound] = caller
        outbound.left.then(lambda _: self.keep([self.by_cluster.pop(rank.cluster)]))
        runtime.spawn(self.table.keep_admitted(rank.address, until=outbound.dialled))
        return outbound

    def _model_of(self, cluster: int) -> LinkModel:
        """What was learnt on an earlier link to this rank is kept for the next."""
        policy = self._runtime.policy
        model = self._models.pop(cluster, None)
        if model is None:
            model = LinkModel(self._pumping.area.nbytes, policy.wave_seconds, policy.call_timeout)
        self._models[cluster] = model
        if len(self._models) > limits.PEERS:
            del self._models[next(iter(self._models))]
        return model

    def _attach(self, outbound: Outbound) -> Signal[Reply]:
        policy, link = self._runtime.policy, outbound.link
        link.asking = True
        request = Attach(
            cluster=link.peer,
            reader=self.table.cluster,
            generation=outbound.generation,
            silence=(MISSES + 1) * (policy.heartbeat + policy.call_timeout),
            link=link.name if link.made else "",
            engine=self._neighbours.engine,
        )
        return self._runtime.requests.send(outbound.rank.address, request)

    async def _establish(
        self, outbound: Outbound, source: Source, reply: Reply, queued: int, batch: object
    ) -> None:
        runtime, link = self._runtime, outbound.link
        reply = await self._settle_who_dials(outbound, reply)
        if outbound.stopped.done:
            outcome = GONE
        elif isinstance(reply, Attached):
            outcome = await self._make_or_join(outbound, reply, queued, batch)
        else:
            outcome = unreached(outcome_of(reply, Attached))
        if not link.dialling:
            outbound.dialled.set(outcome)

        if outcome.ok and not outbound.stopped.done:
            outbound.up = True
            runtime.note("info", f"linked to {outbound.rank.address}")
            if source.region_pairs and source.block_limit:
                await self._probes.price(outbound)
        else:
            outbound.stop()
            if not link.dialling:
                await runtime.wait(outbound.detached, seconds=runtime.policy.call_timeout)
        outbound.opened.set(GONE if outcome.ok and not outbound.up else outcome)

    async def _settle_who_dials(self, outbound: Outbound, reply: Reply) -> Reply:
        """Ask again while the peer is dialling us or has our leave to, for one link's time."""
        runtime, link = self._runtime, outbound.link
        deadline = runtime.now + runtime.policy._link_seconds
        pause = _FIRST_PAUSE
        while not outbound.stopped.done:
            gave_way = isinstance(reply, Attached) and not link.asking
            link.asking = False
            if not (gave_way or isinstance(reply, NotReady)):
                break
            if runtime.now >= deadline:
                return _STILL_DIALLING
            await runtime.wait(outbound.stopped, seconds=pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            if not outbound.stopped.done:
                reply = await self._attach(outbound)
        return reply

    async def _make_or_join(
        self, outbound: Outbound, attached: Attached, queued: int, batch: object
    ) -> Outcome:
        runtime, policy, link = self._runtime, self._runtime.policy, outbound.link
        ends_agree = not link.made if attached.dial else attached.link == link.name
        link.name = attached.link
        if not ends_agree:
            outbound.close_link()
            return _ONE_ENDED

        # The library has no way to ask whether a link is alive, so we ask the peer.
        outbound.heartbeat = Heartbeat(link.peer, self.table.cluster, link.name)
        watch = Watch(runtime, outbound.rank.address, outbound.heartbeat)
        lost = runtime.spawn(watch.until_lost(policy.heartbeat, outbound.stopped))
        lost.then(lambda cause: self._lose(outbound, cause) if cause else None)
        if not attached.dial:
            link.made = True
            return OK
        # Each process makes one link at a time, so the deadline allows for all that are queued.
        seconds = (max(1, queued) + attached.ahead) * policy._link_seconds
        return await self._dial(outbound, seconds, batch, lost)

    async def _dial(
        self, outbound: Outbound, seconds: float, batch: object, lost: Signal[Outcome | None]
    ) -> Outcome:
        runtime, link, address = self._runtime, outbound.link, outbound.rank.address
        call = link.dial = self._linker.submit((outbound.rank, seconds), batch)

        def returned(outcome: Outcome) -> None:
            link.made = outcome.ok  # even if we have given up on it meanwhile
            outbound.dialled.set(outcome)

        call.then(returned)
        # The library's own timeout comes first, unless a frozen peer holds the call.
        await runtime.wait(call, lost, seconds=seconds + runtime.policy.call_timeout)
        if lost.done:
            return unreached(lost.value or GONE)
        if not call.done:
            return Outcome(Status.TIMEOUT, f"the library has not linked in {seconds:g} s")
        times = self.already_linked.pop(address, 0)
        if self.table.one_way and call.value.status is Status.ALREADY_LINK:
            self.already_linked[address] = times + 1
        return call.value


def _link_job(wanted: list[tuple[RankInfo, float]]) -> LinkClusters:
    ranks, timeouts = zip(*wanted, strict=True)
    return LinkClusters(ranks, max(timeouts))
