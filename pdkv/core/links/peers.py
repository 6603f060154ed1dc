"""The engines that this device reads from: who each is, and the route to it.

A ticket names only an engine's desk. Greeting that desk gives the engine's ranks, and their layouts
say which of them this device needs. Those ranks' links are the `Route`, which every pull from that
engine uses until a link of it goes down. breakers.py keeps track of the engines that fail.
"""

from collections.abc import Callable, Sequence

from msgspec import Struct

from pdkv.core.attempts import Attempts
from pdkv.core.kernel import Signal
from pdkv.core.links.breakers import Breakers
from pdkv.core.links.dialler import BUSY, Dialler
from pdkv.core.links.mismatches import Mismatches
from pdkv.core.links.outbound import Outbound
from pdkv.core.neighbours import Neighbours
from pdkv.core.runtime import Runtime
from pdkv.core.watch import unreached
from pdkv.plan.checks import IncompatibleError, check_transfer_backends
from pdkv.plan.sources import Source, one_for_each_rank
from pdkv.plan.waves import DirectRead, KnownSupplies, StagedRead
from pdkv.settings import limits
from pdkv.settings.policy import EFFECTS, Action
from pdkv.status import OK, Outcome, Status
from pdkv.wire.messages import Hello, Locate, Located, RankInfo, Welcome, outcome_of

# Some samples would agree on a link that reads the wrong block too, so they prove nothing. But a
# link that only ever gives such samples must not be sampled for ever.
_MOST_WEAK_SAMPLES = 16


class Route:
    """The links to one engine. The dictionaries are by each rank's cluster id."""

    def __init__(self, sources: list[Source], links: list[Outbound]) -> None:
        self.sources = sources
        self.links = {link.rank.cluster: link for link in links}
        self.queues = {link.rank.cluster: link.queue for link in links}
        self.models = {link.rank.cluster: link.queue.model for link in links}
        self.link_numbers = [link.queue.number for link in links]  # by which the pump knows them
        self.supplies: KnownSupplies = {}

    def witnesses(self, reads: Sequence[DirectRead | StagedRead], desk: str) -> list[Outbound]:
        """The ranks that must confirm these reads, beside the desk at that address.

        A direct read succeeds even from a rank that has restarted, so that rank is asked, unless
        it is the desk. A rank that pulls too may have dropped the link under any read.
        """
        witnesses: list[Outbound] = []
        for read in reads:
            rank = read.source.rank
            unseen = isinstance(read, DirectRead) and rank.address != desk
            if (unseen or rank.pulls) and self.links[rank.cluster] not in witnesses:
                witnesses.append(self.links[rank.cluster])
        return witnesses

    def lacks_proof(self, read: DirectRead | StagedRead) -> bool:
        """Whether its link has yet to be seen to make this kind of read rightly (verify.py)."""
        samples_left = self.links[read.source.rank.cluster].samples_left
        return samples_left.get(_kind_of(read), _MOST_WEAK_SAMPLES) > 0

    def add_proof(self, read: DirectRead | StagedRead, *, weak: bool) -> None:
        """A sample of this read has agreed with its source."""
        samples_left = self.links[read.source.rank.cluster].samples_left
        before = samples_left.get(_kind_of(read), _MOST_WEAK_SAMPLES)
        samples_left[_kind_of(read)] = before - 1 if weak else 0

    @property
    def up(self) -> bool:
        for link in self.links.values():  # noqa: SIM110 (a generator would cost more than the check)
            if not link.up:
                return False
        return True


def _kind_of(read: DirectRead | StagedRead) -> object:
    """Its way, direct or staged, and the tilings of its two ends."""
    return type(read), read.source.there, read.source.here


ROLLED_BACK = Outcome(Status.NOT_YET_LINK, "rolled back, because another link of the call failed")


class Peer(Struct):
    address: str
    incarnation: str
    sources: list[Source]
    ranks: list[Source]  # one for each link
    route: Route | None = None


def _first_failure(outcomes: Sequence[Outcome]) -> Outcome:
    return next((outcome for outcome in outcomes if not outcome.ok), OK)


class Peers:
    """`find` says which of an engine's ranks supply what, or raises IncompatibleError."""

    def __init__(
        self,
        runtime: Runtime,
        links: Dialler,
        find: Callable[[Sequence[RankInfo]], list[Source]],
        mismatches: Mismatches,
        neighbours: Neighbours,
    ) -> None:
        self._mismatches = mismatches
        self._neighbours = neighbours
        self.links = links
        links.on_loss = self._on_loss
        self.breakers = Breakers(runtime, self._probe)
        # False while the latest pull was only in the hope of saving work, which needs no peer.
        self.needed = True
        self._runtime = runtime
        self._find_sources = find
        self._known: dict[str, Peer] = {}
        self._greeting: dict[str, Signal[Peer | Outcome]] = {}
        self._sweep_at = 16

    def linked(self) -> list[str]:
        return [peer.address for peer in self._known.values() if self.links.up(peer.ranks)]

    def ready(self, address: str, incarnation: str) -> Route | None:
        """The way to a peer, if a pull can start at once. Its links are no longer rolled back.

        An empty `incarnation` means any.
        """
        peer = self._known.get(address)
        if peer is None or (incarnation and incarnation != peer.incarnation):
            return None
        if peer.route is None or not peer.route.up:
            if not (links := self.links.up(peer.ranks)):
                peer.route = None
                return None
            self.links.keep(links)
            peer.route = Route(peer.sources, links)
        return peer.route

    async def connect(self, address: str, incarnation: str | None = None) -> Outcome:
        """One try at linking on demand."""
        peer = await self._greet(address)
        if isinstance(peer, Outcome):
            return peer
        if incarnation and incarnation != peer.incarnation:
            return Outcome(Status.KV_CACHE_NOT_EXIST, "it has restarted since it made the offer")
        outcome = _first_failure(await self.links.open(peer.ranks))
        self._known.setdefault(address, peer)
        return outcome

    async def _probe(self, address: str, incarnation: str) -> Outcome:
        if not incarnation:  # a pull by name has failed before it knew whose address this is
            reply = await self._runtime.requests.send(address, Locate())
            if not (isinstance(reply, Located) and reply.address == address):
                return outcome_of(reply, Located)  # a desk is linked only at its own address
        return await self.connect(address)

    def _greet(self, address: str) -> Signal[Peer | Outcome]:
        if address not in self._greeting:
            self._greeting[address] = self._runtime.spawn(self._hello(address))
        return self._greeting[address]

    async def _hello(self, address: str) -> Peer | Outcome:
        reply = await self._runtime.requests.send(address, Hello())
        del self._greeting[address]
        self._mismatches.greeted(address, reply)
        self._neighbours.meet(address)
        if not isinstance(reply, Welcome):
            return unreached(outcome_of(reply, Welcome))
        if not reply.incarnation or not reply.ranks:
            return Outcome(Status.LINK_FAILED, "what listens there is not a PromptAgent")
        if any(rank.cluster == self.links.table.cluster for rank in reply.ranks):
            return Outcome(Status.PARAM_INVALID, "it is this engine itself, which has that KV")
        if known := self._known.get(address):
            if known.incarnation == reply.incarnation:
                return known
            self._runtime.note("info", f"{address} has restarted; its old links are dropped")
            self._drop(address)
        try:
            check_transfer_backends(self.links.table.transfer_backend, reply.ranks)
            sources = self._find_sources(reply.ranks)
        except IncompatibleError as error:
            self._mismatches.caches_differ(address, str(error))
            return Outcome(Status.CACHE_INCOMPATIBLE, str(error))
        peer = Peer(address, reply.incarnation, sources, one_for_each_rank(sources))
        if len(self._known) >= self._sweep_at:
            # Forget the peers with no link. One that is being linked is put back afterwards.
            self._known = {at: old for at, old in self._known.items() if self.links.of(old.ranks)}
            self._sweep_at = 16 + 2 * len(self._known)
        self._known[address] = peer
        return peer

    def _drop(self, address: str) -> list[Outbound]:
        peer = self._known.pop(address, None)
        return self.links.drop(peer.ranks) if peer else []

    def _on_loss(self, link: Outbound, cause: Outcome) -> None:
        for peer in self._known.values():
            if any(source.rank.cluster == link.rank.cluster for source in peer.ranks):
                self.breakers.unreachable(peer.address, peer.incarnation, cause)
                self._neighbours.meet(peer.address)

    async def link(self, addresses: Sequence[str], *, atomic: bool) -> dict[str, Outcome]:
        """The user's `link()`: greet them all, link 16 ranks at a time, and undo on failure."""
        runtime = self._runtime
        call = object()
        greeted = await runtime.all_of(map(self._greet, addresses))
        peers = [peer for peer in greeted if isinstance(peer, Peer)]
        failures = {
            address: outcome
            for address, outcome in zip(addresses, greeted, strict=True)
            if isinstance(outcome, Outcome)
        }
        for address, outcome in failures.items():
            Attempts(runtime, f"link to {address}").record(outcome, Action.ROLL_BACK)
        wanted = [(peer.address, source) for peer in peers for source in peer.ranks]
        for at in range(0, len(wanted), limits.CLUSTERS_PER_CALL):
            if not (atomic and failures):
                failures |= await self._link_batch(wanted[at : at + limits.CLUSTERS_PER_CALL], call)

        undone = []
        for peer in peers:
            self._known.setdefault(peer.address, peer)
            if failures and (atomic or peer.address in failures):
                undone += self.links.roll_back(peer.ranks, call)
        await runtime.all_of(each.detached for each in undone if not each.link.dialling)
        linked = {peer.address for peer in peers if self.links.up(peer.ranks)}
        return {
            address: failures.get(address, OK if address in linked else ROLLED_BACK)
            for address in addresses
        }

    async def _link_batch(
        self, batch: list[tuple[str, Source]], call: object
    ) -> dict[str, Outcome]:
        """Gives the failures by address. Retries go together, so that they share a call too."""
        runtime, failures = self._runtime, {}
        late: Signal[Outcome] = Signal(runtime)
        timer = runtime.after(len(batch) * runtime.policy._link_seconds, lambda: late.set(BUSY))
        again: dict[str, Outcome] = {}

        async def once() -> Outcome:
            outcomes = await self.links.open([source for _, source in batch], call)
            failed = [pair for pair in zip(batch, outcomes, strict=True) if not pair[1].ok]
            batch.clear()
            again.clear()
            for (address, source), outcome in failed:
                action = runtime.policy.action(outcome.status)
                if action is Action.ROLL_BACK or not EFFECTS[action].again:
                    Attempts(runtime, f"link to {address}").decide(outcome)
                    failures[address] = outcome
                else:
                    batch.append((address, source))
                    again[address] = outcome
            for address, (status, why) in again.items():
                return Outcome(status, f"{address}: {why}")
            return OK

        await Attempts(runtime, "link").repeat(once, late)
        timer.cancel()
        return failures | again

    async def unlink(self, addresses: Sequence[str]) -> dict[str, Outcome]:
        runtime = self._runtime
        for address in addresses:
            self.breakers.forget(address)
        ends = {address: [link.detached for link in self._drop(address)] for address in addresses}
        everything = runtime.all_of(end for each in ends.values() for end in each)
        await runtime.wait(everything, seconds=runtime.policy.pull_timeout)
        return {
            address: _first_failure([end.value if end.done else BUSY for end in each])
            for address, each in ends.items()
        }
