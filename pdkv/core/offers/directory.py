"""How a reader that was given no ticket finds its offer: by a name, or by an invitation.

A router that calls both engines at once has no ticket to pass on. So either the reader asks for a
name that both sides know, or the offering side sends the ticket to the reader that invited it.
"""

from collections import OrderedDict

from pdkv.core.kernel import Signal
from pdkv.core.offers.offer import Offer
from pdkv.core.runtime import Runtime
from pdkv.settings import limits
from pdkv.status import Status
from pdkv.wire import refusals
from pdkv.wire.messages import Deliver, Find, Found, NotReady, Reply, outcome_of, refuse


class Directory:
    """The offers that have names, and the readers that wait for one. Any thread may read it."""

    def __init__(self, runtime: Runtime) -> None:
        self.offers: dict[str, Offer] = {}
        self.waiting = 0
        self._runtime = runtime
        self._askers: dict[str, list[Signal[Reply]]] = {}
        # Names whose offers have failed, with why and until when, so that a late reader does not
        # wait for them.
        self._failed: OrderedDict[str, tuple[str, float]] = OrderedDict()

    def add(self, name: str, offer: Offer) -> None:
        self.offers[name] = offer
        self._failed.pop(name, None)
        for reply in self._askers.get(name, ()):
            reply.set(Found(offer.ticket))

    def remove(self, name: str, reason: str) -> None:
        del self.offers[name]
        if reason in ("revoked", "expired"):
            self._failed[name] = reason, self._runtime.now + self._runtime.policy.name_timeout
            if len(self._failed) > limits.REMEMBERED_OFFERS:
                self._failed.popitem(last=False)

    def serve(self, request: Find) -> Reply | Signal[Reply]:
        runtime, name = self._runtime, request.name
        if offer := self.offers.get(name):
            return Found(offer.ticket)
        reason, until = self._failed.get(name, ("", 0.0))
        if reason and until > runtime.now:
            return refuse(Status.KV_CACHE_NOT_EXIST, f"the offer is {reason}", refusals.EXPIRED)
        if self.waiting >= limits.AWAITED_NAMES:
            cause = f"{limits.AWAITED_NAMES} readers wait for names, which is the limit"
            return refuse(Status.LINK_BUSY, cause)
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
