"""A decode device's links, by cluster id, and how new ones are made."""

import itertools
from collections.abc import Callable, Sequence

from pdkv.control.messages import Attach, RankInfo, outcome_of
from pdkv.core.actions import LinkClusters, Measure
from pdkv.core.clusters import Batcher, Unlinker
from pdkv.core.context import Context
from pdkv.core.cost import Curve
from pdkv.core.link import GONE, MISSED_HEARTBEATS, Link
from pdkv.core.route import Source
from pdkv.status import OK, Outcome, Status

_KNOWN_HOSTS = 1024


def unreached(outcome: Outcome) -> Outcome:
    """While linking, a peer that says nothing is as good as one that refuses."""
    if outcome.status is Status.WAIT_PROC_TIMEOUT:
        return Outcome(Status.LINK_FAILED, outcome.message)
    return outcome


class Links:
    def __init__(
        self,
        context: Context,
        cluster: int,
        curve: Curve | None,
        on_loss: Callable[[Link, Outcome], object],
    ) -> None:
        self.by_cluster: dict[int, Link] = {}
        self._context = context
        self._cluster = cluster
        self._curve = curve
        self._on_loss = on_loss
        self._measured: dict[str, Curve] = {}
        self._generations = itertools.count(1)
        self._linker = Batcher[RankInfo](context, LinkClusters)
        self._unlinker = Unlinker(context)
        self._shut = False

    def of(self, sources: Sequence[Source]) -> list[Link]:
        """Those links to `sources` that exist, in any state."""
        found = (self.by_cluster.get(source.rank.cluster) for source in sources)
        return [link for link in found if link]

    def up(self, sources: Sequence[Source]) -> list[Link] | None:
        links = [link for link in self.of(sources) if link.up]
        return links if len(links) == len(sources) else None

    def shut(self) -> list[Link]:
        """Close every link, and make no more."""
        self._shut = True
        links = list(self.by_cluster.values())
        for link in links:
            link.close()
        return links

    async def open(self, sources: Sequence[Source], owner: object = None) -> list[Outcome]:
        """One try at a link to each source. A link that fails is gone from both sides."""
        context = self._context
        if leaving := [link.closed for link in self.of(sources) if link.closing.done]:
            await context.wait(context.all_of(leaving), seconds=context.policy.call_timeout)
        if self._shut:
            return [GONE] * len(sources)

        fresh, opened = [], []
        for source in sources:
            link = self.by_cluster.get(source.rank.cluster)
            if link is None:
                link = self._add(source.rank, owner)
                fresh.append((link, source))
            elif link.owner is not owner:
                link.owner = None
            busy = Outcome(Status.PROCESSING_LINK, "an earlier call on this link has not returned")
            opened.append(context.resolved(busy) if link.closing.done else link.opened)

        # `link_clusters` hangs on a frozen peer, so it gets only those that have just answered.
        silence = (MISSED_HEARTBEATS + 1) * (context.policy.heartbeat + context.policy.call_timeout)
        replies = await context.all_of(
            context.request(
                link.rank.address, Attach(link.rank.cluster, link.reader, link.generation, silence)
            )
            for link, _ in fresh
        )
        party = object()  # a call that hangs must not take another pull's link with it
        for (link, source), reply in zip(fresh, replies, strict=True):
            context.spawn(self._establish(link, source, unreached(outcome_of(reply)), party))
        return await context.all_of(opened)

    def _add(self, rank: RankInfo, owner: object) -> Link:
        identity = self._cluster, next(self._generations)
        link = Link(self._context, self._unlinker, rank, identity, owner)
        self.by_cluster[rank.cluster] = link
        link.closed.then(lambda _: self.by_cluster.pop(rank.cluster))
        return link

    async def _establish(self, link: Link, source: Source, outcome: Outcome, party: object) -> None:
        context = self._context
        if outcome.ok and not link.closing.done:
            link.call = self._linker.submit(link.rank, party)
            outcome = await self._overrun(link) or link.call.value
        if outcome.ok and not link.closing.done and source.calls and source.slot_bytes:
            outcome = await self._price(link)
        if outcome.ok and not link.closing.done:
            link.up = True
            link.opened.set(OK)
            context.note("info", f"linked to {link.rank.address}")
            await link.watch(lambda cause: self._on_loss(link, cause))
            return
        link.close()  # a failed link leaves a record, and an abandoned one may yet succeed
        if link.call.done:
            await context.wait(link.detached, seconds=context.policy.call_timeout)
        link.opened.set(GONE if outcome.ok else outcome)

    async def _overrun(self, link: Link) -> Outcome | None:
        seconds = 1.5 * self._context.policy.call_timeout
        await self._context.wait(link.call, seconds=seconds)
        if link.call.done:
            return None
        return Outcome(Status.TIMEOUT, f"the library has not linked in {seconds:g} s")

    async def _price(self, link: Link) -> Outcome:
        """Find what small reads cost: from the setting, or by measuring once for each host."""
        host = link.rank.data_address.partition(":")[0]
        curve = self._curve or self._measured.get(host)
        if curve is None:
            self._measured[host] = ()  # the links that come meanwhile do not all measure
            link.call = self._context.start(Measure(link.rank.cluster))
            outcome = await self._overrun(link) or link.call.value.outcome
            if not outcome.ok:
                self._measured.pop(host, None)
                return outcome
            if len(self._measured) > _KNOWN_HOSTS:
                del self._measured[next(iter(self._measured))]
            curve = self._measured[host] = link.call.value.value
            for other in self.by_cluster.values():
                if other.rank.data_address.partition(":")[0] == host:
                    other.model = other.model._replace(curve=curve)
        link.model = link.model._replace(curve=curve or ())
        return OK
