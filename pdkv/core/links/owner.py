"""A decode device's links, by cluster id, and how new ones are made."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

from pdkv.control.messages import FEATURES, Attach, Attached, Health, RankInfo, Reply, outcome_of
from pdkv.core.links.batcher import Batcher, Unlinker
from pdkv.core.links.link import GONE, MISSED_HEARTBEATS, Link, Read
from pdkv.core.planning.cost import Curve
from pdkv.core.planning.sources import Source
from pdkv.core.runtime.effects import LinkClusters, Measure
from pdkv.core.runtime.kernel import Signal
from pdkv.core.runtime.runtime import Context
from pdkv.status import OK, Outcome, Status

T = TypeVar("T")

_KNOWN_HOSTS = 1024
_PROBE_CALLS = 0.25  # of a call timeout: the probe's budget, and how long a new link waits for it
_PROBE_AGAIN = 10.0  # seconds after a probe that found nothing; it doubles each time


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
        hixl: bool,
    ) -> None:
        self.by_cluster: dict[int, Link] = {}
        self._context = context
        self._cluster = cluster
        self._curve = curve
        self._on_loss = on_loss
        self._hixl = hixl
        self._measured: dict[str, Curve] = {}
        self._next_probe: dict[str, tuple[float, float]] = {}  # by host: when, and the pause after
        self._linking = 0  # clusters in the library's link calls
        self._stuck: dict[str, int] = {}  # how often in a row each rank gave ALREADY_LINK
        self._generations = itertools.count(1)
        self._linker = Batcher[tuple[RankInfo, float]](context, _link_job)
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
        # The hixl backend knows a link by its data address, which a restarted peer may keep.
        addresses = {source.rank.data_address for source in sources}
        links = (link for link in self.by_cluster.values() if link.rank.data_address in addresses)
        if leaving := [link.closed for link in links if link.closing.done]:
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
                link.rank.address,
                Attach(link.rank.cluster, link.reader, link.generation, silence, FEATURES),
            )
            for link, _ in fresh
        )
        party = object()  # a call that hangs must not take another pull's link with it
        queued = self._linking + len(fresh)
        for (link, source), reply in zip(fresh, replies, strict=True):
            context.spawn(self._establish(link, source, reply, queued, party))
        return await context.all_of(opened)

    def _add(self, rank: RankInfo, owner: object) -> Link:
        identity = self._cluster, next(self._generations)
        link = Link(self._context, self._unlinker, rank, identity, owner, self._hixl)
        self.by_cluster[rank.cluster] = link
        link.closed.then(lambda _: self.by_cluster.pop(rank.cluster))
        return link

    async def _establish(
        self, link: Link, source: Source, attached: Reply, queued: int, party: object
    ) -> None:
        context = self._context
        if isinstance(attached, Attached):
            outcome, queued = OK, queued + attached.ahead
        else:
            outcome = unreached(outcome_of(attached))
        if outcome.ok and not link.closing.done:
            outcome = await self._link(link, queued, party)
        if outcome.ok and not link.closing.done:
            link.up = True
            context.note("info", f"linked to {link.rank.address}")
            if source.calls and source.slot_bytes:
                await self._price(link)
            link.opened.set(OK if link.up else GONE)
            return
        link.close()  # a failed link leaves a record, and an abandoned one may yet succeed
        if link.call.done:
            await context.wait(link.detached, seconds=context.policy.call_timeout)
        link.opened.set(GONE if outcome.ok else outcome)

    async def _link(self, link: Link, queued: int, party: object) -> Outcome:
        """Each process makes one link at a time, so the deadline allows for all that are queued."""
        context, address = self._context, link.rank.address
        seconds = queued * context.policy._link_seconds
        lost: Signal[Outcome] = Signal(context)
        context.spawn(
            link.watch(lambda why: self._on_loss(link, why) if link.up else lost.set(why))
        )
        self._linking += 1
        link.call = call = self._linker.submit((link.rank, seconds), party)
        # The library's own timeout comes first, unless a frozen peer holds the call.
        await context.wait(call, lost, link.closing, seconds=seconds + context.policy.call_timeout)
        self._linking -= 1
        if lost.done:
            return unreached(lost.value)
        if not call.done:
            overrun = Outcome(Status.TIMEOUT, f"the library has not linked in {seconds:g} s")
            return GONE if link.closing.done else overrun
        times = self._stuck.pop(address, 0)
        if self._hixl and call.value.status is Status.ALREADY_LINK:
            self._stuck[address] = times + 1
        return call.value

    async def _price(self, link: Link) -> None:
        """Find what small reads cost: from the setting, or by measuring once for each host."""
        context = self._context
        if curve := self._curve or self._measured.get(_host(link)):
            link.model = link.model._replace(curve=curve)
        else:
            probed: Signal[None] = Signal(context)
            context.spawn(self._probe(link, probed))
            await context.wait(probed, seconds=2 * _PROBE_CALLS * context.policy.call_timeout)

    async def _probe(self, link: Link, probed: Signal[None]) -> None:
        """The link is up whatever this finds. A slow link or a busy process finds nothing."""
        context, host = self._context, _host(link)
        while link.up and host not in self._measured:
            due, pause = self._next_probe.get(host, (context.now, _PROBE_AGAIN))
            if due > context.now:
                probed.set(None)
                await context.wait(link.closing, seconds=due - context.now)
                continue
            _remember(self._next_probe, host, (context.now + pause, 2 * pause))
            job = Measure(link.rank.cluster, _PROBE_CALLS * context.policy.call_timeout)
            link.submit(read := Read(context, job, 0), Signal(context))
            await read.done
            if read.value:
                _remember(self._measured, host, read.value)
                for other in self.by_cluster.values():
                    if _host(other) == host:
                        other.model = other.model._replace(curve=read.value)
        probed.set(None)

    def forget(self, address: str) -> None:
        """The rank at this address has gone, or is not wanted."""
        self._stuck.pop(address, None)

    def health(self) -> Health | None:
        """What the hixl backend cannot get over without an operator."""
        links = self.by_cluster.values()
        if frozen := [link.rank.address for link in links if link.parked.done and link.unsettled]:
            message = (
                f"a read from {frozen[0]} failed, and the hixl backend cannot drop the link while "
                "that process is silent, so the pull keeps its blocks; resume or kill that process"
            )
            return Health("peer_frozen", message, {"ranks": frozen[:16]})
        # One ALREADY_LINK is a stale record, which the unlink that followed it has removed.
        if stuck := [address for address, times in self._stuck.items() if times > 1]:
            message = (
                f"a link to {stuck[0]} failed half-way, and the hixl backend will not link to its "
                "data port again; restart that engine on another data port, or this one"
            )
            return Health("link_stuck", message, {"ranks": stuck[:16]})
        return None


def _link_job(wanted: list[tuple[RankInfo, float]]) -> LinkClusters:
    ranks, timeouts = zip(*wanted, strict=True)
    return LinkClusters(ranks, max(timeouts))


def _host(link: Link) -> str:
    return link.rank.data_address.partition(":")[0]


def _remember(by_host: dict[str, T], host: str, value: T) -> None:
    by_host[host] = value
    if len(by_host) > _KNOWN_HOSTS:
        del by_host[next(iter(by_host))]
