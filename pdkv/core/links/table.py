"""A device's one table of links. Only this makes the library unlink.

A link has up to two users: our pulls from the peer (outbound.py), and the peer's pulls from us
(inbound.py). It lasts while it has any. But a read that fails may go on writing until its link is
torn down, so either end may `close` a link whatever its count. The other direction then links
again, and what it has read meanwhile does not count, since its confirmation names the old link.

How much the two directions share depends on the library's backend:

- On the default backend, one link carries both. So the table has one entry for each peer.
- On the hixl backends, each direction is a link of its own, and only the reader's end has a record
  to unlink. So the table has an entry for each direction, and no link has two users.

No read starts while the library unlinks. That is brief, except on the hixl backend proper (not
hixl_cs), where even a forced unlink takes these steps under the library's lock:

1. It dials the peer's data port. A refusal is no failure, and a silence is TIMEOUT.
2. It aborts the link's reads, pauses if one has failed, and destroys our half.
3. It waits for the peer's answer, without end. If the peer dies instead, that is FAILED.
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
from pdkv.wire.messages import (
    ADMISSION_SECONDS,
    DONE,
    Drop,
    Heartbeat,
    Knock,
    Reply,
    Request,
    outcome_of,
    refuse,
)

SILENT_PEER = Outcome(Status.UNLINK_FAILED, "the peer is silent")
_PEER_IS_GONE = (Status.LINK_FAILED, Status.KV_CACHE_NOT_EXIST)  # as answers to a Heartbeat
_HIXL_PAUSE = 0.1  # seconds that hixl spends in an unlink after a failed read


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
    """`cluster` is this device's id, and `transfer_backend` is as in RankInfo."""

    def __init__(self, runtime: Runtime, cluster: int, transfer_backend: str) -> None:
        self.cluster = cluster
        self.transfer_backend = transfer_backend
        self.one_way = transfer_backend != "default"  # each direction has its own link
        self.is_shut = False
        self._finalized = False  # its library is gone, and a later one's links are not ours
        self.links: dict[tuple[int, Direction], Link] = {}
        self._runtime = runtime
        self._unlinker = Batcher[int](runtime, UnlinkClusters)
        self._rested = runtime.resolved(None)  # the next slow unlink on hixl waits for this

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
        self._finalized = True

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
        if self.one_way:
            return await self._unlink_on_hixl(link)
        return await self._unlink(link)

    async def _unlink_on_hixl(self, link: Link) -> Outcome:
        """Only from a peer that has just answered, or refused; but hixl_cs needs no peer.

        Unlinks that will pause go one at a time, with a rest for other links' reads after each.
        Many come together when frozen peers thaw, and would stop all reads for seconds.
        """
        runtime = self._runtime
        dials = self.transfer_backend == "hixl"
        while True:
            if dials and (await self._ask_until_answered(link, Knock())).status in SILENT:
                return SILENT_PEER
            if self._rested.done or not link.unsettled:
                break
            await self._rested
        if dials:
            runtime.spawn(self.keep_admitted(link.peer_address, link.closed))
        if not link.unsettled:
            return await self._unlink(link)
        rested = self._rested = Signal(runtime)
        started = runtime.now
        outcome = await self._unlink(link)
        runtime.after(min(runtime.now - started, _HIXL_PAUSE), lambda: rested.set(None))
        return outcome

    async def _ask_until_answered(self, link: Link, request: Request) -> Outcome:
        """The peer's answer or refusal; or its silence, if this agent ends first."""
        runtime = self._runtime
        while True:
            answer = outcome_of(await runtime.requests.send(link.peer_address, request))
            if answer.status not in SILENT:
                return answer
            if not link.postponed.done:
                link.postponed.set(None)
                runtime.note("warning", f"{link.peer_address} is silent; its unlink must wait")
            if runtime.dead.done or self._finalized:
                return answer

    async def _outlast_a_freeze(self, link: Link, call: Signal[Outcome]) -> None:
        """An unlink on hixl that does not return is waiting for a peer, which may yet thaw."""
        runtime, policy = self._runtime, self._runtime.policy
        await runtime.wait(call, runtime.dead, seconds=policy.call_timeout)
        if not (call.done or runtime.dead.done):
            runtime.note(
                "warning",
                f"unlinking {link.peer_address} has not returned, and the hixl backend starts no "
                "read meanwhile; if that process is frozen, resume or kill it",
            )
            await runtime.wait(call, runtime.dead, seconds=policy.max_hold)

    async def _only_lacked_an_answer(self, link: Link, outcome: Outcome) -> bool:
        """Whether an unlink on hixl has failed in its last step, by when our half is gone.

        A failure to destroy our half has the same code, so the peer must be seen to have died.
        """
        if self.transfer_backend != "hixl" or outcome.status is not Status.FAILED:
            return False
        answer = await self._ask_until_answered(link, Heartbeat(link.peer, self.cluster, link=""))
        return answer.status in _PEER_IS_GONE

    async def _unlink(self, link: Link) -> Outcome:
        """Always by force, and again as the policy says."""
        runtime = self._runtime
        peer = link.peer_address or f"cluster {link.peer}"
        stuck: Signal[Outcome] = Signal(runtime)

        async def once() -> Outcome:
            if self._finalized:
                return OK
            call = self._unlinker.submit(link.peer)
            if self.transfer_backend == "hixl":
                await self._outlast_a_freeze(link, call)
            if await runtime.finishes(call, f"unlinking {peer}"):
                outcome = OK if call.value.status is Status.NOT_YET_LINK else call.value
                if await self._only_lacked_an_answer(link, outcome):
                    outcome = OK
            else:
                outcome = Outcome(Status.UNLINK_FAILED, "the library call never returned")
                stuck.set(outcome)
            link.aborted.set(outcome)
            return outcome

        return await Attempts(runtime, f"unlink from {peer}").repeat(once, stuck) or stuck.value
