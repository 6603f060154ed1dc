"""Finds the desk that has an offer of some name, when its address may lead to more than one.

The address in an `OfferName` comes from a router, and may be a stable one that outlasts its server:
a host name, or one that is forwarded, as a Kubernetes Service's is. We call it a door. When the
server is replaced, a connection that is already open still leads to the old one, which has requests
left to prefill. Only a new connection leads to the new one, and a name does not say which of the
two will have its offer.

So a door is used only to look who is behind it, again and again while offers are sought there.
Every desk that has been found is then asked for the name, at its own address. A look may take long,
as when a name server is down, but it holds up only a door at which no desk is known. Most addresses
are a desk's own, and those are looked at just once.
"""

from collections.abc import Callable
from functools import partial

from pdkv.core.effects import Resolve
from pdkv.core.kernel import Signal
from pdkv.core.links.mismatches import Mismatches
from pdkv.core.pulls.order import Named
from pdkv.core.runtime import Runtime
from pdkv.settings import limits
from pdkv.settings.parse import has_host_name
from pdkv.status import Outcome, Status
from pdkv.wire.messages import Find, Found, Locate, Located, NotReady, Refusal, Reply, refuse
from pdkv.wire.refusals import SIGNATURE
from pdkv.wire.ticket import Ticket

_MOST_DESKS = 64  # behind one door
_NOBODY = refuse(Status.LINK_FAILED, "its server has gone, and no other has taken its place yet")
_DIAL_AGAIN = Outcome(Status.WAIT_PROC_TIMEOUT, "the connection was closed, to be dialled afresh")


class Door:
    def __init__(self, runtime: Runtime, address: str, mismatches: Mismatches) -> None:
        # When each was last of use, by its own address. The one that was last found comes last.
        self.desks: dict[str, float] = {}
        self.has_had_a_desk = False
        self._runtime = runtime
        self._address = address
        self._mismatches = mismatches
        self._looking: Signal[Reply] | None = None
        self._next_look = 0.0
        self._new_desk: Signal[None] = Signal(runtime)

    @property
    def is_a_desk(self) -> bool:
        return self._address in self.desks

    def look(self) -> Signal[Reply]:
        """Who is behind it now. The signal is the caller's own, which it may set to give up."""
        if self._looking is None or self._looking.done:
            self._looking = self._runtime.spawn(self._look())
        reply: Signal[Reply] = Signal(self._runtime)
        self._looking.then(reply.set)
        return reply

    async def _look(self) -> Reply:
        runtime = self._runtime
        reply = await self._look_up() if has_host_name(self._address) else Located(self._address)
        if isinstance(reply, Located) and reply.address not in self.desks:
            reply = await self._ask_who(reply.address)
        self._next_look = runtime.now + runtime.policy.call_timeout / 4
        if isinstance(reply, Located):
            self._note(reply.address)
        return reply

    async def _look_up(self) -> Reply:
        jobs = self._runtime.jobs
        if sum(isinstance(each.job, Resolve) for each in jobs.running.values()) >= limits.LOOKUPS:
            cause = f"{limits.LOOKUPS} lookups of host names are running, which is the limit"
            return refuse(Status.LINK_BUSY, cause)
        result = await jobs.start(Resolve(self._address))
        status, message = result.outcome
        if status is Status.PARAM_INVALID:  # it now names what must not be dialled
            self.desks.clear()
            return refuse(status, message, SIGNATURE)
        return Located(result.value) if result.outcome.ok else refuse(status, message)

    async def _ask_who(self, address: str) -> Reply:
        requests = self._runtime.requests
        reply = await requests.send(address, Locate())
        self._mismatches.greeted(address, reply)
        if isinstance(reply, Located) and reply.address != address:
            requests.hang_up(address, _DIAL_AGAIN)
        return reply

    def _note(self, found: str) -> None:
        runtime = self._runtime
        self.has_had_a_desk = True
        if found not in self.desks:
            self._new_desk.set(None)
            self._new_desk = Signal(runtime)
            if self.desks:  # the newest may have been the router's choice until now
                self.desks[next(reversed(self.desks))] = runtime.now
        self.desks.pop(found, None)
        self.desks[found] = runtime.now
        # A request that went to a desk before it was replaced is prefilled within this time.
        too_old = runtime.now - runtime.policy.name_timeout
        newest = list(self.desks.items())[-_MOST_DESKS:]
        self.desks = {desk: used for desk, used in newest if used > too_old}

    def ask(self, request: Find, is_wanted: Callable[[Ticket], bool]) -> Signal[Reply]:
        """The offer, or NotReady while any desk may yet have it; or else some desk's last word."""
        if self.is_a_desk:
            return self._runtime.requests.send(self._address, request)
        return self._runtime.spawn(self._search(request, is_wanted))

    async def _search(self, request: Find, is_wanted: Callable[[Ticket], bool]) -> Reply:
        runtime, new_desk = self._runtime, self._new_desk
        patience = runtime.policy.call_timeout / 2
        known = set(self.desks)
        if known:
            if runtime.now >= self._next_look:
                self.look()
            answer = self._ask_every_desk(request, is_wanted)
            await runtime.wait(answer, new_desk)
            if answer.done and _is_hopeful(answer.value, is_wanted):
                return answer.value
            # No desk that we know has it, but the door may by now lead to another.
            await runtime.wait(self.look(), new_desk, seconds=patience)
        else:
            answer = self.look()
            await answer
        # A desk that refuses at its own address is forgotten, and then found again as if new.
        only_found_again = known and answer.done and self.desks.keys() <= known
        if new_desk.done and not only_found_again:
            return NotReady(growing=True)
        if self.desks or not self.has_had_a_desk or not _is_gone(answer.value):
            return answer.value
        # The door is between two servers. A try that takes this long is not counted.
        await runtime.wait(new_desk, seconds=patience)
        return _NOBODY

    def _ask_every_desk(self, request: Find, is_wanted: Callable[[Ticket], bool]) -> Signal[Reply]:
        """The first answer that gives hope, or else the last."""
        runtime = self._runtime
        answer: Signal[Reply] = Signal(runtime)
        asked = set(self.desks)

        def on_reply(desk: str, reply: Reply) -> None:
            asked.remove(desk)
            if isinstance(reply, Found) and desk in self.desks:
                self.desks[desk] = runtime.now
            elif _is_gone(reply):
                self.desks.pop(desk, None)
            if _is_hopeful(reply, is_wanted) or not asked:
                answer.set(reply)

        for desk in self.desks:
            runtime.requests.send(desk, request).then(partial(on_reply, desk))
        return answer


def _is_gone(reply: Reply) -> bool:
    return isinstance(reply, Refusal) and reply.code == Status.LINK_FAILED


def _is_hopeful(reply: Reply, is_wanted: Callable[[Ticket], bool]) -> bool:
    return is_wanted(reply.ticket) if isinstance(reply, Found) else isinstance(reply, NotReady)


class Doors:
    """An agent's doors, by address. `discard` lets go of an offer whose ticket has been found."""

    def __init__(
        self, runtime: Runtime, mismatches: Mismatches, discard: Callable[[Ticket], object]
    ) -> None:
        self._runtime = runtime
        self._mismatches = mismatches
        self._discard = discard
        self._doors: dict[str, Door] = {}  # the one that was used last comes last
        self._sought = 0  # names whose offers are to be discarded

    def at(self, address: str) -> Door:
        door = self._doors.pop(address, None) or Door(self._runtime, address, self._mismatches)
        self._doors[address] = door
        if len(self._doors) > limits.PEERS:
            del self._doors[next(iter(self._doors))]
        return door

    def discard(self, wanted: Ticket, named: Named) -> None:
        """`wanted` is what is known of its ticket. The offer may be made up to one lease later."""
        if self._sought < limits.AWAITED_NAMES:
            self._sought += 1
            self._runtime.spawn(self._seek(wanted, named))

    async def _seek(self, wanted: Ticket, named: Named) -> None:
        runtime, door = self._runtime, self.at(wanted.address)
        find = Find(named.name, patience=runtime.policy.call_timeout / 2)
        until = runtime.now + wanted.lease
        is_wanted = partial(named.describes, num_tokens=wanted.num_tokens)
        while runtime.now < until:
            reply = await door.ask(find, is_wanted)
            if isinstance(reply, Found) and is_wanted(reply.ticket):
                self._discard(reply.ticket)
            silent = isinstance(reply, Refusal) and reply.code == Status.WAIT_PROC_TIMEOUT
            if not (silent or isinstance(reply, NotReady)):
                break
        self._sought -= 1
