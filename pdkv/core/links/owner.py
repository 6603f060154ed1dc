"""The one owner of a device's links: only this makes the library link or unlink."""

import itertools
from collections.abc import Callable, Sequence

from pdkv.core.attempts import Attempts
from pdkv.core.effects import LinkClusters, UnlinkClusters
from pdkv.core.kernel import Signal
from pdkv.core.links.batcher import Batcher
from pdkv.core.links.link import Link
from pdkv.core.links.probe import Probes
from pdkv.core.links.queue import GONE, Pumping
from pdkv.core.runtime import Runtime
from pdkv.core.watch import MISSES, SILENT, Watch
from pdkv.plan.cost import Curve, LinkModel
from pdkv.plan.sources import Source
from pdkv.settings import limits
from pdkv.status import OK, Outcome, Status
from pdkv.wire.messages import Attach, Attached, RankInfo, Reply, outcome_of

BUSY = Outcome(Status.PROCESSING_LINK, "an earlier call on this link has not returned")


def unreached(outcome: Outcome) -> Outcome:
    """While linking, a peer that says nothing is as good as one that refuses."""
    return Outcome(Status.LINK_FAILED, outcome.message) if outcome.status in SILENT else outcome


class Links:
    """`on_loss` hears of each link that was up and has lost its peer."""

    def __init__(
        self,
        runtime: Runtime,
        cluster: int,
        pumping: Pumping | None = None,
        curve: Curve = (),
        engine: str = "default",
    ) -> None:
        self._pumping = pumping  # a prompt rank has none, since it only unlinks
        self.by_cluster: dict[int, Link] = {}
        self.on_loss: Callable[[Link, Outcome], object] = lambda *_: None
        self.already_linked: dict[str, int] = {}  # on hixl: how often in a row each rank said so
        self.engine = engine
        self._hixl = engine != "default"
        self._runtime, self._cluster = runtime, cluster
        self._probes = Probes(runtime, self.by_cluster.values(), curve)
        self._generations = itertools.count(1)
        self._linker = Batcher[tuple[RankInfo, float]](runtime, _link_job)
        self._unlinker = Batcher[int](runtime, UnlinkClusters)
        self._provisional: dict[Link, object] = {}  # the link() call that may still roll each back
        self._models: dict[int, LinkModel] = {}  # by cluster
        self._shut = False

    def of(self, sources: Sequence[Source]) -> list[Link]:
        """Those links to `sources` that exist, in any state."""
        found = (self.by_cluster.get(source.rank.cluster) for source in sources)
        return [link for link in found if link]

    def up(self, sources: Sequence[Source]) -> list[Link] | None:
        links = [link for link in self.of(sources) if link.up]
        return links if len(links) == len(sources) else None

    def keep(self, links: Sequence[Link]) -> None:
        """They are in use, so they are no longer rolled back."""
        for link in links if self._provisional else ():
            self._provisional.pop(link, None)

    def drop(self, sources: Sequence[Source], made_by: object = None) -> list[Link]:
        """Close the links to `sources`; or only those that one call to `open` has made."""
        links = [x for x in self.of(sources) if not made_by or self._provisional.get(x) is made_by]
        for link in links:
            link.close()
        for source in () if made_by else sources:
            self.already_linked.pop(source.rank.address, None)
        return links

    def shut(self) -> list[Link]:
        """Close every link, and make no more."""
        self._shut = True
        for link in (links := list(self.by_cluster.values())):
            link.close()
        return links

    def on_unreachable(self, address: str, cause: Outcome) -> None:
        self.already_linked.pop(address, None)
        for link in [x for x in self.by_cluster.values() if x.up and x.rank.address == address]:
            self._lose(link, cause)

    def _lose(self, link: Link, cause: Outcome) -> None:
        self._runtime.note("warning", f"lost the link to {link.rank.address}: {cause.message}")
        link.close()
        self.on_loss(link, unreached(cause))

    async def open(self, sources: Sequence[Source], caller: object = None) -> list[Outcome]:
        """One try at a link to each source. A link that fails is gone from both sides."""
        runtime, policy = self._runtime, self._runtime.policy
        # The hixl backend knows a link by its data address, which a restarted peer may keep.
        addresses = {source.rank.data_address for source in sources}
        links = (link for link in self.by_cluster.values() if link.rank.data_address in addresses)
        if leaving := [link.closed for link in links if link.closing.done]:
            await runtime.wait(runtime.all_of(leaving), seconds=policy.call_timeout)
        if self._shut:
            return [GONE] * len(sources)

        fresh, opened = [], []
        for source in sources:
            link = self.by_cluster.get(source.rank.cluster)
            if link is None:
                fresh.append((link := self._add(source.rank, caller), source))
            elif self._provisional.get(link) is not caller:
                self.keep([link])
            opened.append(runtime.resolved(BUSY) if link.closing.done else link.opened)

        # `link_clusters` hangs on a frozen peer, so it gets only those that have just answered.
        silence = (MISSES + 1) * (policy.heartbeat + policy.call_timeout)
        for link, _ in fresh:
            runtime.spawn(link.keep_admitted(link.dialled))
        replies = await runtime.all_of(
            runtime.requests.send(
                x.rank.address, Attach(x.rank.cluster, x.reader, x.generation, silence)
            )
            for x, _ in fresh
        )
        batch = object()  # a call that hangs must not take another pull's link with it
        # These, and all others that are on their way to the library: any may get there first.
        others = self.by_cluster.values()
        queued = sum(not x.closing.done and (x.stuck or not x.linking) for x in others)
        for (link, source), reply in zip(fresh, replies, strict=True):
            runtime.spawn(self._establish(link, source, reply, queued, batch))
        return await runtime.all_of(opened)

    def _add(self, rank: RankInfo, caller: object) -> Link:
        runtime, policy = self._runtime, self._runtime.policy
        assert self._pumping
        fresh = LinkModel(self._pumping.area.nbytes, policy.wave_seconds, policy.call_timeout)
        model = self._models[rank.cluster] = self._models.pop(rank.cluster, fresh)
        if len(self._models) > limits.PEERS:
            del self._models[next(iter(self._models))]
        link = Link(
            runtime,
            rank,
            self._pumping,
            model,
            self.unlink,
            reader=self._cluster,
            generation=next(self._generations),
            hixl=self.engine == "hixl",  # hixl_cs unlinks without its peer
        )
        self.by_cluster[rank.cluster] = link
        if caller:
            self._provisional[link] = caller
        link.closed.then(lambda _: self.keep([self.by_cluster.pop(rank.cluster)]))
        return link

    async def _establish(
        self, link: Link, source: Source, attached: Reply, queued: int, batch: object
    ) -> None:
        runtime = self._runtime
        if isinstance(attached, Attached):
            outcome, queued = OK, queued + attached.ahead
        else:
            outcome = unreached(outcome_of(attached, Attached))
        if outcome.ok and not link.closing.done:
            outcome = await self._link(link, queued, batch)
        else:
            link.dialled.set(outcome)
        if outcome.ok and not link.closing.done:
            link.up = True
            runtime.note("info", f"linked to {link.rank.address}")
            if source.region_pairs and source.block_limit:
                await self._probes.price(link)
        else:
            link.close()  # a failed link leaves a record, and an abandoned one may yet succeed
            if not link.stuck:
                await runtime.wait(link.detached, seconds=runtime.policy.call_timeout)
        link.opened.set(GONE if outcome.ok and not link.up else outcome)

    async def _link(self, link: Link, queued: int, batch: object) -> Outcome:
        """Each process makes one link at a time, so the deadline allows for all that are queued."""
        runtime, policy, address = self._runtime, self._runtime.policy, link.rank.address
        # The library has no way to ask whether a link is alive, so we ask the peer.
        watch = Watch(runtime, address, link.heartbeat)
        lost = runtime.spawn(watch.until_lost(policy.heartbeat, policy.heartbeat, link.closing))
        lost.then(lambda cause: self._lose(link, cause) if cause and link.up else None)
        seconds = queued * policy._link_seconds
        link.linking = call = self._linker.submit((link.rank, seconds), batch)
        call.then(link.dialled.set)
        # The library's own timeout comes first, unless a frozen peer holds the call.
        await runtime.wait(call, lost, seconds=seconds + policy.call_timeout)
        if lost.done:
            return unreached(lost.value or GONE)
        if not call.done:
            return Outcome(Status.TIMEOUT, f"the library has not linked in {seconds:g} s")
        times = self.already_linked.pop(address, 0)
        if self._hixl and call.value.status is Status.ALREADY_LINK:
            self.already_linked[address] = times + 1
        return call.value

    async def unlink(
        self, cluster: int, peer: str, first: Signal[Outcome] | None = None
    ) -> Outcome:
        """Remove this side's half, always by force. `first` gets the outcome of the first try."""
        runtime, stuck = self._runtime, Signal[Outcome](self._runtime)

        async def once() -> Outcome:
            call = self._unlinker.submit(cluster)
            if not await runtime.finishes(call, f"unlinking {peer}"):
                stuck.set(Outcome(Status.UNLINK_FAILED, "the library call never returned"))
            outcome = call.value if call.done else stuck.value
            outcome = OK if outcome.status is Status.NOT_YET_LINK else outcome
            if first:
                first.set(outcome)
            return outcome

        return await Attempts(runtime, f"unlink from {peer}").repeat(once, stuck) or stuck.value


def _link_job(wanted: list[tuple[RankInfo, float]]) -> LinkClusters:
    ranks, timeouts = zip(*wanted, strict=True)
    return LinkClusters(ranks, max(timeouts))
