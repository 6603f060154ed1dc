"""A device's one table of links. Only this makes the library unlink.

A link has up to two users: our pulls from the peer (outbound.py), and the peer's pulls from us
(inbound.py). It lasts while it has any. But a read that fails may go on writing until its link is
torn down, so either end may `close` a link whatever its count. The other direction then links
again, and what it has read meanwhile does not count, since its confirmation names the old link.

How much the two directions share depends on the library's backend:

- On the default backend, one link carries both. So the table has one entry for each peer.
- On the hixl backends, each direction is a link of its own, and only the reader's end has a record
  to unlink. Yet the directions still meet in one place. The library frees a buffer with its last
  outbound link, and inbound links may have that buffer bound. So our last outbound link is kept
  while anybody reads from us; and if it must go all the same, those readers are sent away first.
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
_FAREWELL = 0.25  # of a call timeout, for which readers that are sent away are waited for


class Direction(Enum):
    OUTBOUND = "we read from the peer"
    INBOUND = "the peer reads from us"
    BOTH = "either may read"


class User(Protocol):
    """One direction's use of a link."""

    peer_address: str  # its control port; empty if it has none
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
        self.made = False  # we know that both ends have it
        self.unsettled = False  # a read has failed, and may still write
        self.tell = ""  # the control address that must hear if we drop the link
        self.data_address = ""  # the peer's, if we have read from it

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
        self.one_way = engine != "default"
        self.is_shut = False
        self.links: dict[tuple[int, Direction], Link] = {}
        self._runtime = runtime
        self._unlinker = Batcher[int](runtime, UnlinkClusters)
        self._freeing: list[Link] = []  # the last outbound links, while they are being removed
        self._era = runtime.fresh_id()  # it changes whenever the library frees that buffer

    def find(self, peer: int, direction: Direction) -> Link | None:
        return self.links.get(self._key(peer, direction))

    def _key(self, peer: int, direction: Direction) -> tuple[int, Direction]:
        return peer, direction if self.one_way else Direction.BOTH

    def find_or_add(self, peer: int, direction: Direction) -> Link:
        key = self._key(peer, direction)
        if key not in self.links:
            self.links[key] = Link(self._runtime, peer, direction=key[1])
        return self.links[key]

    def in_the_way_of_reader(self, peer: int) -> Link | None:
        """A link that must be gone before this peer may link to us."""
        link = self.find(peer, Direction.INBOUND)
        if link and link.closing.done:
            return link  # its unlink would take the new link with it
        return next(iter(self._freeing), None)

    def new_name(self) -> str:
        return f"{self._era}-{self._runtime.fresh_id()}"

    def is_of_this_era(self, name: str) -> bool:
        """Whether a link that we have named has outlived no buffer of the library's."""
        return name.startswith(self._era)

    def leave(self, link: Link, user: User) -> None:
        """The user is idle, and needs the link no more."""
        link.users.remove(user)
        if not link.users and not self._holds_the_buffer(link):
            self.close(link)

    def close_unused(self) -> None:
        """Close a link that was kept only for the library's buffer, once that is not needed."""
        if self.one_way:
            for link in list(self.links.values()):
                if not link.users and not self._holds_the_buffer(link):
                    self.close(link)

    def _holds_the_buffer(self, link: Link) -> bool:
        """Whether removing it would free the buffer under an inbound link."""
        if not self._is_last_outbound(link):
            return False
        return any(other.direction is Direction.INBOUND for other in self.links.values())

    def _is_last_outbound(self, link: Link) -> bool:
        if link.direction is not Direction.OUTBOUND or not link.made:
            return False
        others = (other for other in self.links.values() if other is not link)
        return not any(other.made and not other.closing.done for other in others)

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
        await runtime.all_of(link.closed for link in links if not link.data_address)
        told = runtime.all_of(link.told for link in links)
        await runtime.wait(told, seconds=runtime.policy.call_timeout)

    async def serve_drop(self, request: Drop) -> Reply:
        """The peer has dropped its half of a link, or wants ours gone."""
        if request.cluster != self.cluster:
            return DONE
        found = [self.find(request.peer, way) for way in (Direction.INBOUND, Direction.OUTBOUND)]
        link = next((each for each in found if each and each.name == request.link), None)
        if not any(found) and not self.one_way and not self.is_shut:
            # We may have reaped the peer before a stuck call of its own made our half.
            link = self.find_or_add(request.peer, Direction.BOTH)
        if link is None:
            return DONE
        if link.direction is not Direction.OUTBOUND:
            link.tell = ""
        self.close(link)
        if link in self._freeing:  # it may be waiting for that very peer
            return DONE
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
        if link in self._freeing:
            self._freeing.remove(link)
        link.aborted.set(outcome)
        link.closed.set(outcome)
        self.close_unused()
        if link.tell and link.name:
            request = Drop(link.peer, self.cluster, link.name)
            answer = outcome_of(await self._runtime.requests.send(link.tell, request))
            if outcome.ok and not answer.ok:
                outcome = Outcome(Status.NOTIFY_PROMPT_UNLINK_FAILED, answer.message)
        link.told.set(outcome)

    async def _remove_our_half(self, link: Link) -> Outcome:
        if link.direction is Direction.INBOUND:
            return OK  # the library has no record of it, and would remove our outbound link
        if self.engine == "hixl":  # hixl_cs and the default backend unlink without their peer
            if not await self._peer_can_be_unlinked(link):
                return SILENT_PEER
            self._runtime.spawn(self.keep_admitted(link.tell, link.closed))
        if self._is_last_outbound(link) and not self.is_shut:
            self._freeing.append(link)
            self._era = self._runtime.fresh_id()
            await self._send_readers_away()
        return await self._unlink(link)

    async def _peer_can_be_unlinked(self, link: Link) -> bool:
        """Wait until the peer answers or refuses. False if this agent ends first.

        On the hixl backend even a forced unlink dials the peer's data port and waits for it, which
        stalls every other link.
        """
        runtime = self._runtime
        while outcome_of(await runtime.requests.send(link.tell, Knock())).status in SILENT:
            if not link.postponed.done:
                link.postponed.set(None)
                runtime.note("warning", f"{link.tell} is silent; its unlink must wait")
            if runtime.dead.done:
                return False
        return True

    async def _send_readers_away(self) -> None:
        runtime = self._runtime
        inbound = [link for link in self.links.values() if link.direction is Direction.INBOUND]
        for link in inbound:
            for user in link.users:
                link.tell = user.peer_address
            self.close(link)
        gone = runtime.all_of(link.told for link in inbound)
        await runtime.wait(gone, seconds=_FAREWELL * runtime.policy.call_timeout)

    async def _unlink(self, link: Link) -> Outcome:
        """Always by force, and again as the policy says."""
        runtime = self._runtime
        peer = link.tell or f"cluster {link.peer}"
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
