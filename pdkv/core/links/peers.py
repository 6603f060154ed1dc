"""The prompt engines that a decode device knows: greeting, linking with rollback, unlinking."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pdkv.control.messages import Hello, RankInfo, Welcome, outcome_of
from pdkv.core import limits
from pdkv.core.links.breaker import Breakers
from pdkv.core.links.link import Link
from pdkv.core.links.owner import Links, unreached
from pdkv.core.planning.cost import Curve
from pdkv.core.planning.sources import IncompatibleError, Source
from pdkv.core.policy import Action
from pdkv.core.runtime.attempts import Attempts
from pdkv.core.runtime.kernel import Signal
from pdkv.core.runtime.runtime import Context
from pdkv.status import OK, Outcome, Status

ROLLED_BACK = Outcome(Status.NOT_YET_LINK, "rolled back, because another link of the call failed")


class Peer(NamedTuple):
    address: str
    incarnation: str
    sources: list[Source]


def _first_failure(outcomes: Sequence[Outcome]) -> Outcome:
    return next((outcome for outcome in outcomes if not outcome.ok), OK)


class Peers:
    def __init__(
        self,
        context: Context,
        cluster: int,
        curve: Curve | None,
        route: Callable[[Sequence[RankInfo]], list[Source]],
        *,
        hixl: bool,
    ) -> None:
        self.links = Links(context, cluster, curve, self._on_loss, hixl)
        self.breakers = Breakers(context, self._probe)
        self._context = context
        self._route = route
        self._known: dict[str, Peer] = {}
        self._greeting: dict[str, Signal[Peer | Outcome]] = {}
        self._sweep_at = 16

    def linked(self) -> list[str]:
        return [peer.address for peer in self._known.values() if self.links.up(peer.sources)]

    def ready(self, address: str, incarnation: str) -> tuple[Peer, list[Link]] | None:
        """The peer and its links, if a pull can start at once. They are no longer rolled back."""
        peer = self._known.get(address)
        links = peer and peer.incarnation == incarnation and self.links.up(peer.sources)
        if not peer or not links:
            return None
        for link in links:
            link.owner = None
        return peer, links

    async def connect(self, address: str, incarnation: str | None) -> Outcome:
        """One try at linking on demand."""
        peer = await self._greet(address)
        if isinstance(peer, Outcome):
            return peer
        if incarnation not in (None, peer.incarnation):
            return Outcome(Status.KV_CACHE_NOT_EXIST, "it has restarted since it made the offer")
        outcome = _first_failure(await self.links.open(peer.sources))
        self._known.setdefault(address, peer)
        return outcome

    async def _probe(self, address: str) -> Outcome:
        return await self.connect(address, None)

    def _greet(self, address: str) -> Signal[Peer | Outcome]:
        if address not in self._greeting:
            self._greeting[address] = self._context.spawn(self._hello(address))
        return self._greeting[address]

    async def _hello(self, address: str) -> Peer | Outcome:
        reply = await self._context.request(address, Hello())
        del self._greeting[address]
        if not isinstance(reply, Welcome):
            return unreached(outcome_of(reply, Welcome))
        if not reply.incarnation or not reply.ranks:
            return Outcome(Status.LINK_FAILED, "what listens there is not a PromptAgent")
        if known := self._known.get(address):
            if known.incarnation == reply.incarnation:
                return known
            self._context.note("info", f"{address} has restarted; its old links are dropped")
            self._drop(known)
        try:
            peer = Peer(address, reply.incarnation, self._route(reply.ranks))
        except IncompatibleError as error:
            return Outcome(Status.CACHE_INCOMPATIBLE, str(error))
        if len(self._known) >= self._sweep_at:  # callers put back those that they are linking
            self._known = {at: old for at, old in self._known.items() if self.links.of(old.sources)}
            self._sweep_at = 16 + 2 * len(self._known)
        self._known[address] = peer
        return peer

    def _drop(self, peer: Peer) -> list[Link]:
        self._known.pop(peer.address, None)
        for source in peer.sources:
            self.links.forget(source.rank.address)
        links = self.links.of(peer.sources)
        for link in links:
            link.close()
        return links

    def _on_loss(self, link: Link, cause: Outcome) -> None:
        self._context.note("warning", f"lost the link to {link.rank.address}: {cause.message}")
        link.close()
        for peer in self._known.values():
            if any(source.rank.cluster == link.rank.cluster for source in peer.sources):
                self.breakers.failed(peer.address, peer.incarnation, unreached(cause), weight=0)

    def on_unreachable(self, address: str, cause: Outcome) -> None:
        self.links.forget(address)
        for link in list(self.links.by_cluster.values()):
            if link.up and link.rank.address == address:
                self._on_loss(link, cause)

    async def link(self, addresses: Sequence[str], atomic: bool) -> dict[str, Outcome]:
        context, call = self._context, object()
        greeted = await context.all_of(map(self._greet, addresses))
        peers = [peer for peer in greeted if isinstance(peer, Peer)]
        failures = {
            address: outcome
            for address, outcome in zip(addresses, greeted, strict=True)
            if isinstance(outcome, Outcome)
        }
        for address, outcome in failures.items():
            Attempts(context, f"link to {address}").record(outcome, Action.ROLL_BACK)
        wanted = [(peer.address, source) for peer in peers for source in peer.sources]
        for at in range(0, len(wanted), limits.CLUSTERS_PER_CALL):
            if not (atomic and failures):
                failures |= await self._link_batch(wanted[at : at + limits.CLUSTERS_PER_CALL], call)

        undone = []
        for peer in peers:
            self._known.setdefault(peer.address, peer)
            for link in self.links.of(peer.sources):
                if link.owner is call and failures and (atomic or peer.address in failures):
                    link.close()
                    if link.call.done:
                        undone.append(link.detached)
        await context.all_of(undone)
        linked = {peer.address for peer in peers if self.links.up(peer.sources)}
        return {
            address: failures.get(address, OK if address in linked else ROLLED_BACK)
            for address in addresses
        }

    async def _link_batch(
        self, batch: list[tuple[str, Source]], call: object
    ) -> dict[str, Outcome]:
        context = self._context
        deadline = context.now + len(batch) * context.policy._link_seconds
        pending = [(at, source, Attempts(context, f"link to {at}")) for at, source in batch]
        failures = {}
        while pending:
            outcomes = await self.links.open([source for _, source, _ in pending], call)
            again, pause = [], 0.0
            for (address, source, attempts), outcome in zip(pending, outcomes, strict=True):
                if outcome.ok:
                    continue
                action, delay = attempts.decide(outcome)
                if action is Action.ROLL_BACK or delay is None or context.now > deadline:
                    failures[address] = outcome
                else:
                    again.append((address, source, attempts))
                    pause = max(pause, delay)
            if pending := again:
                await context.wait(seconds=pause)
        return failures

    async def unlink(self, addresses: Sequence[str]) -> dict[str, Outcome]:
        context = self._context
        links = {}
        for address in addresses:
            self.breakers.forget(address)
            links[address] = self._drop(self._known[address]) if address in self._known else []
        everything = context.all_of(link.detached for each in links.values() for link in each)
        await context.wait(everything, seconds=context.policy.pull_timeout)
        busy = Outcome(Status.PROCESSING_LINK, "a call on this link has not returned")
        return {
            address: _first_failure(
                [link.detached.value if link.detached.done else busy for link in each]
            )
            for address, each in links.items()
        }
