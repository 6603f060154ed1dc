"""A device's one table of links. Only this makes the library unlink.

A link has up to two users: our pulls from the peer (outbound.py), and the peer's pulls from us
(inbound.py). It lasts while it has any. But a read that fails may go on writing until its link is
torn down, so either end may `close` a link whatever its count. The other direction then links
again, and what it has read meanwhile does not count, since its confirmation names the old link.

How much the two directions share depends on the library's backend:

- On the default backend, one link carries both. So the table has one entry for each peer.
- On the hixl backends, each direction is a link of its own, and only the reader's end has a record
  to unlink. So the table has an entry for each direction, and no link has two users.
"""

from enum import Enum
from typing import Protocol

from pdkv.core.attempts import Attempts
from pdkv.core.effects import UnlinkClusters
from pdkv.core.kernel import Signal
from pdkv.core.links.batcher import Batcher
from pdkv.core.runtime import Runtime
from pdkv.core.watch import SILENT
from pdkv.status import OK, Outcome, Status
from pdkv.wire.messages import ADMISSION_SECONDS, DONE, Drop, Knock, Reply, outcome_of, refuse

SILENT_PEER = Outcome(Status.UNLINK_FAILED, "the peer is silent")


class Direction(Enum):
    OUTBOUND = "we read from the peer"
    INBOUND = "the peer reads from us"
    BOTH = "either may read"


class User(Protocol):
    """One direction's use of a link."""

    idle: Signal[None]  # it has stopped, and the library has no call of it

    def stop(self) -> None:
        """Start nothing more on the link."""


class Link:
    """Our end of the library's connection to the cluster `peer`.

    The end that is dialled gives the link its `name`, which never comes again. Messages about a
    link carry that name, so that one which comes late cannot be taken to mean the next link.
    """

    def __init__(self, runtime: Runtime, peer: int, direction: Direction) -> None:
        self.peer = peer
        self.direction = direction
        self.name = ""
        self.users: list[User] = []
        self.asking = False  # we have asked the peer whether we may dial, and have not given way
        self.dial: Signal[Outcome] | None = None  # the library's link call, if we have made one
        self.made = False  # our dial has succeeded, or the peer has said that its own has
        self.unsettled = False  # a read has failed, and may still write
        self.must_tell = False  # the peer needs a Drop if we close it
        self.peer_address = ""  # its control port, if we have read from it

        # The steps of its end, in order.
        self.closing: Signal[None] = Signal(runtime)
        self.postponed: Signal[None] = Signal(runtime)  # the unlink waits for a silent peer
        self.aborted: Signal[Outcome] = Signal(runtime)  # the first try at unlinking has ended
        self.closed: Signal[Outcome] = Signal(runtime)  # our half is gone
        self.told: Signal[Outcome] = Signal(runtime)  # the peer has answered our Drop, or failed to

    @property
    def dialling(self) -> bool:
        """Whether the library has yet to return from linking."""
        return self.dial is not None and not self.dial.done


class LinkTable:
    """`cluster` is this device's id, and `engine` is the library's backend, as in RankInfo."""

    def __init__(self, runtime: Runtime, cluster: int, engine: str) -> None:
        self.cluster = cluster
        self.engine = engine
        self.one_way = engine != "default"  # each direction has its own link
        self.is_shut = False
        self.links: dict[tuple[int, Direction], Link] = {}
        self._runtime = runtime
        self._unlinker = Batcher[int](runtime, UnlinkClusters)

    def find(self, peer: int, direction: Direction) -> Link | None:
        return self.links.get(self._key(peer, direction))

    def _key(self, peer: int, direction: Direction) -> tuple[int, Direction]:
        return peer, direction if self.one_way else Direction.BOTH

    def find_or_add(self, peer: int, direction: Direction) -> Link:
        key = self._key(peer, direction)
        if key not in self.links:
            self.links[key] = Link(self._runtime, peer, direction=key[1])
        return self.links[key]

    def leave(self, link: Link, user: User) -> None:
        """The user is idle, and needs the link no more."""
        link.users.remove(user)
        if not link.users:
            self.close(link)

    def close(self, link: Link) -> None:
        """Tear it down, whoever still uses it."""
        if link.closing.done:
            return
        link.closing.set(None)
        for user in list(link.users):
            user.stop()
        self._runtime.spawn(self._tear_down(link))

    async def shut(self) -> None:
        """Close every link, and make no more. One whose call is stuck is left behind."""
        runtime = self._runtime
        self.is_shut = True
        links = list(self.links.values())
        for link in links:
            self.close(link)
        # A link that we never read over has no call of ours to wait for, so it surely closes.
        await runtime.all_of(link.closed for link in links if not link.peer_address)
        told = runtime.all_of(link.told for link in links)
        await runtime.wait(told, seconds=runtime.policy.call_timeout)

    async def serve_drop(self, request: Drop) -> Reply:
        """A peer that read from us has dropped its half of the link."""
        if request.cluster != self.cluster:
            return DONE
        link = self.find(request.peer, Direction.INBOUND)
        if link is None and not self.is_shut:
            # We may have reaped the peer before a stuck call of its own made our half.
            link = self.find_or_add(request.peer, Direction.INBOUND)
        elif link is None or link.name != request.link:
            return DONE
        link.must_tell = False
        self.close(link)
        outcome = await link.closed
        return DONE if outcome.ok else refuse(Status.UNLINK_FAILED, outcome.message)

    async def keep_admitted(self, address: str, until: Signal[Outcome]) -> None:
        """We have just been admitted to a rank's data port. Knock again while the library dials."""
        runtime = self._runtime
        while True:
            await runtime.wait(until, runtime.dead, seconds=ADMISSION_SECONDS / 3)
            if until.done or runtime.dead.done:
                return
            runtime.requests.send(address, Knock())

    async def _tear_down(self, link: Link) -> None:
        # An unlink under a running call would stall every other link.
        for user in list(link.users):
            await user.idle
        outcome = await self._remove_our_half(link)
        del self.links[link.peer, link.direction]
        link.aborted.set(outcome)
        link.closed.set(outcome)
        if link.must_tell and link.name:
            request = Drop(link.peer, self.cluster, link.name)
            answer = outcome_of(await self._runtime.requests.send(link.peer_address, request))
            if outcome.ok and not answer.ok:
                outcome = Outcome(Status.NOTIFY_PROMPT_UNLINK_FAILED, answer.message)
        link.told.set(outcome)

    async def _remove_our_half(self, link: Link) -> Outcome:
        if link.direction is Direction.INBOUND:
            # The library has no record of it. An unlink would remove our link to that peer.
            return OK
        if self.engine == "hixl":  # hixl_cs and the default backend unlink without their peer
            if not await self._peer_can_be_unlinked(link):
                return SILENT_PEER
            self._runtime.spawn(self.keep_admitted(link.peer_address, link.closed))
        return await self._unlink(link)

    async def _peer_can_be_unlinked(self, link: Link) -> bool:
        """Wait until the peer answers or refuses. False if this agent ends first.

        On the hixl backend even a forced unlink dials the peer's data port and waits for it, which
        stalls every other link.
        """
        runtime = self._runtime
        while outcome_of(await runtime.requests.send(link.peer_address, Knock())).status in SILENT:
            if not link.postponed.done:
                link.postponed.set(None)
                runtime.note("warning", f"{link.peer_address} is silent; its unlink must wait")
            if runtime.dead.done:
                return False
        return True

    async def _unlink(self, link: Link) -> Outcome:
        """Always by force, and again as the policy says."""
        runtime = self._runtime
        peer = link.peer_address or f"cluster {link.peer}"
        stuck: Signal[Outcome] = Signal(runtime)

        async def once() -> Outcome:
            call = self._unlinker.submit(link.peer)
            if await runtime.finishes(call, f"unlinking {peer}"):
                outcome = OK if call.value.status is Status.NOT_YET_LINK else call.value
            else:
                outcome = Outcome(Status.UNLINK_FAILED, "the library call never returned")
                stuck.set(outcome)
            link.aborted.set(outcome)
            return outcome

        return await Attempts(runtime, f"unlink from {peer}").repeat(once, stuck) or stuck.value
