"""How a reader that was given no ticket finds its offer: by a name, or by an invitation.

A router that calls both engines at once has no ticket to pass on. So either the reader asks for a
name that both sides know, or the offering side sends the ticket to the reader that invited it.

The router may know only one address for several engines, as when a server picks one of its
data-parallel engines itself. The desk at that address is then their *front*. The others list their
offers' names there, and it passes each reader's question on. The answer is a ticket, which names
the right desk, so nothing else goes through the front.
"""

from collections import OrderedDict

from pdkv.core.kernel import Signal
from pdkv.core.offers.offer import Offer
from pdkv.core.runtime import Runtime
from pdkv.settings import limits
from pdkv.status import Status
from pdkv.wire import refusals
from pdkv.wire.messages import (
    DONE,
    GIVEN_UP,
    Deliver,
    Find,
    Found,
    Listing,
    NotReady,
    Reply,
    outcome_of,
    refuse,
)

CANCELLED = refuse(Status.REQUEST_ALREADY_COMPLETED, "the request was given up", GIVEN_UP)


class Directory:
    """The offers that have names, and the readers that wait for one. Any thread may read it."""

    def __init__(self, runtime: Runtime) -> None:
        self.offers: dict[str, Offer] = {}
        self.waiting = 0
        self.front: str | None = None
        self._runtime = runtime
        self._askers: dict[str, list[Signal[Reply]]] = {}
        # Names whose offers have failed, with why and until when, so that a late reader does not
        # wait for them.
        self._failed: OrderedDict[str, tuple[str, float]] = OrderedDict()
        # Names that other desks have listed here, with where and until when. The oldest is first.
        self._listed: OrderedDict[str, tuple[str, float]] = OrderedDict()

    def add(self, name: str, offer: Offer) -> None:
        self.offers[name] = offer
        self._failed.pop(name, None)
        self._listed.pop(name, None)
        for reply in self._askers.get(name, ()):
            reply.set(Found(offer.ticket))
        if self.front and not offer.terms.invitation:
            self._runtime.spawn(self._keep_listed(self.front, offer))

    async def _keep_listed(self, front: str, offer: Offer) -> None:
        """List it again and again, since the front may start late, or restart."""
        runtime = self._runtime
        listing = Listing(offer.terms.name, offer.ticket.address)
        while True:
            status, why = outcome_of(await runtime.requests.send(front, listing))
            pause = runtime.policy.heartbeat
            if status is not Status.SUCCESS:
                runtime.warn("listing", f"{offer}: cannot list its name at {front}: {why}")
                pause = runtime.policy.max_backoff
            await runtime.wait(offer.ended, seconds=pause)
            if offer.ended.done:
                return

    def take_listing(self, listing: Listing) -> Reply:
        if self.front:  # or a question could be passed round in a circle
            return refuse(Status.PARAM_INVALID, f"it lists its own offers at {self.front}")
        runtime, name = self._runtime, listing.name
        self._failed.pop(name, None)
        self._listed[name] = listing.address, runtime.now + runtime.policy.name_timeout
        self._listed.move_to_end(name)
        if len(self._listed) > limits.LISTINGS:
            self._listed.popitem(last=False)
        for reply in self._askers.get(name, ()):
            reply.set(NotReady(growing=True))  # so it asks again, and is passed on
        return DONE

    def remove(self, name: str, reason: str) -> None:
        del self.offers[name]
        if reason in ("revoked", "expired", GIVEN_UP):
            self._failed[name] = reason, self._runtime.now + self._runtime.policy.name_timeout
            if len(self._failed) > limits.REMEMBERED_OFFERS:
                self._failed.popitem(last=False)

    def serve(self, request: Find) -> Reply | Signal[Reply]:
        runtime, name = self._runtime, request.name
        if offer := self.offers.get(name):
            return Found(offer.ticket)
        reason, until = self._failed.get(name, ("", 0.0))
        if reason and until > runtime.now:
            if reason == GIVEN_UP:
                return CANCELLED
            return refuse(Status.KV_CACHE_NOT_EXIST, f"the offer is {reason}", refusals.EXPIRED)
        if self.waiting >= limits.AWAITED_NAMES:
            cause = f"{limits.AWAITED_NAMES} readers wait for names, which is the limit"
            return refuse(Status.LINK_BUSY, cause)
        desk, until = self._listed.get(name, ("", 0.0))
        if desk and until > runtime.now and not self.front:
            self.waiting += 1
            return runtime.spawn(self._pass_on(desk, request))
        reply: Signal[Reply] = Signal(runtime)
        patience = min(request.patience, runtime.policy.call_timeout)
        timer = runtime.after(patience, lambda: reply.set(NotReady(growing=True)))
        self._askers.setdefault(name, []).append(reply)
        self.waiting += 1

        def answered(_: Reply) -> None:
            timer.cancel()
            self.waiting -= 1
            self._askers[name].remove(reply)
            if not self._askers[name]:
                del self._askers[name]

        reply.then(answered)
        return reply

    async def _pass_on(self, desk: str, request: Find) -> Reply:
        """If that desk is silent or gone, the reader must not think that this one is."""
        runtime = self._runtime
        reply = runtime.requests.send(desk, request)
        await runtime.wait(reply, seconds=runtime.policy.call_timeout / 2)
        self.waiting -= 1
        if not reply.done:
            return NotReady(growing=True)
        status, why = outcome_of(reply.value)
        if status is Status.LINK_FAILED:
            return refuse(Status.KV_CACHE_NOT_EXIST, f"its engine at {desk} has gone: {why}")
        return NotReady(growing=True) if status is Status.WAIT_PROC_TIMEOUT else reply.value


async def deliver_ticket(runtime: Runtime, offer: Offer) -> bool:
    """Send its ticket to the reader that invited it. False if that reader has given up."""
    assert offer.terms.invitation
    address, invitation = offer.terms.invitation
    pause = runtime.policy.backoff
    while not (offer.ended.done or offer.readers.ever_claimed):
        reply = await runtime.requests.send(address, Deliver(invitation, offer.ticket))
        status, why = outcome_of(reply)
        if status is Status.SUCCESS or offer.ended.done or offer.readers.ever_claimed:
            break
        if status is Status.REQUEST_ALREADY_COMPLETED:
            return False
        runtime.warn("deliver", f"{offer}: cannot deliver its ticket to {address}: {why}")
        await runtime.wait(offer.ended, seconds=min(pause, runtime.policy.max_backoff))
        pause *= 2
    return True
