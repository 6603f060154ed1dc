"""A reader's side of the lease on an offer.

A read's success proves nothing, since the other side may have reused the blocks or restarted. So a
pull claims the offer before it reads, and afterwards asks whether the offer has been held all the
while. An offer expires unless it hears from somebody, so a request that waits in a queue, and a
pull that lasts, hold it.
"""

from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from pdkv.cache.layout import Tables
from pdkv.core.kernel import Signal
from pdkv.core.links.outbound import Outbound
from pdkv.core.pulls.hosts import BRIEFLY, Hosts
from pdkv.core.pulls.order import Named
from pdkv.core.runtime import Runtime
from pdkv.plan.sources import Source
from pdkv.settings import limits
from pdkv.status import OK, Outcome, Status
from pdkv.wire import messages
from pdkv.wire.messages import Discard, Hold, Reader, Reply, outcome_of, refuse
from pdkv.wire.refusals import OTHER_TOKENS, SIGNATURE
from pdkv.wire.ticket import Ticket

_AT_ONCE = 1e-6  # a patience cannot be 0
_CONFIRM_GRACE = 0.1  # seconds that a stopped pull still waits to have its last wave confirmed
_Wait = Callable[[], object]  # hears each time that the offer is still to come, or still growing


class Lease:
    """One pull's requests to the desk. They are given up soon after the pull is `stopped`."""

    def __init__(
        self,
        runtime: Runtime,
        ticket: Ticket,
        reader: Reader,
        stopped: Signal[Outcome],
        identity: dict[str, str],
    ) -> None:
        self.ticket = ticket  # for a pull by name, it names no offer until `find` has found one
        self.tables: Sequence[list[int]] = ()  # the other side's
        self.written = 0  # the tokens that may be read; 0 again if the blocks are taken back
        self.attachment = b""
        self.refusal = ""  # the cause for which the desk refused the claim
        self.dropped: Outbound | None = None  # a link that the last `confirm` found to be dropped
        self._runtime = runtime
        self._reader = reader
        self._stopped = stopped
        self._identity = identity
        self._epoch = 0
        self._released = False
        self._awaited: dict[Signal[Reply], float] = {}  # each with its grace

    async def locate(self, named: Named, hosts: Hosts) -> Outcome:
        """Put an address in place of the ticket's host name. Every attempt at `find` does so."""
        first = self.ticket.address == named.host
        patience = BRIEFLY if first else self._patience  # a later attempt follows a failure there
        found = await hosts.look_up(named.host, self._stopped, patience=patience)
        if self._stopped.done:
            return self._stopped.value
        if isinstance(found, Outcome):
            self.refusal = SIGNATURE if found.status is Status.PARAM_INVALID else ""
            return Outcome(found.status, f"look up {named.host}: {found.message}")
        self.ticket = replace(self.ticket, address=found[0])
        if first:
            self._runtime.spawn(self._seek_elsewhere(named, hosts))
        return OK

    async def _seek_elsewhere(self, named: Named, hosts: Hosts) -> None:
        """Until the offer is found, ask the host's other addresses, and turn to one that has it."""
        runtime, pause = self._runtime, self._patience
        while not (self.ticket.offer or self._stopped.done):
            found = await hosts.look_up(named.host, self._stopped, patience=pause, fresh_for=pause)
            for address in () if isinstance(found, Outcome) else found:
                if address != self.ticket.address and not self.ticket.offer:
                    reply = await runtime.requests.send(
                        address, messages.Find(named.name, _AT_ONCE)
                    )
                    if isinstance(reply, messages.Found) and not self.ticket.offer:
                        self.ticket = replace(self.ticket, address=address)
            await runtime.wait(self._stopped, seconds=pause)

    async def find(self, named: Named, on_wait: _Wait) -> Outcome:
        """Anyone may guess a name, so the reader must know the tokens that the offer is for."""
        prompt = named.prompt
        wanted = self.ticket
        request = messages.Find(named.name, _AT_ONCE)
        reply = await self._ask(request)
        if isinstance(reply, messages.NotReady):
            reply = await self._keep_asking(request, reply, on_wait)
        if not isinstance(reply, messages.Found):
            return self._refused("find at", reply)
        found = reply.ticket
        if found.num_tokens != wanted.num_tokens or not prompt.matches(found, must_know=True):
            cause = "the offer of that name is for other tokens"
            return self._refused("find at", refuse(Status.KV_CACHE_NOT_EXIST, cause, OTHER_TOKENS))
        self.ticket = replace(found, address=self.ticket.address)
        return OK

    async def claim(self, sources: Sequence[Source], on_wait: _Wait) -> Outcome:
        """Get the block ids, once more tokens are written than we knew of."""
        ticket = self.ticket
        # The first claim asks for an answer at once, so that any wait after it counts as prefill.
        patience = self._patience if self.tables else _AT_ONCE
        claim = messages.Claim(
            incarnation=ticket.incarnation,
            offer=ticket.offer,
            reader=self._reader,
            num_tokens=ticket.num_tokens,
            digest=ticket.digest,
            identity=self._identity,
            beyond=self.written,
            patience=patience,
        )
        reply = await self._ask(claim)
        if isinstance(reply, messages.NotReady):
            reply = await self._keep_asking(claim, reply, on_wait)
        if not isinstance(reply, messages.Claimed):
            return self._refused("claim at", reply)
        for source in sources:
            if not _fits(source, reply.tables, reply.written, ticket.num_tokens):
                wrong = Outcome(Status.PARAM_INVALID, "its block ids do not fit its own cache")
                return self.failure("claim at", wrong)
        self.tables = reply.tables
        self.written = reply.written
        self._epoch = reply.epoch
        self.attachment = reply.attachment
        if reply.growing:
            on_wait()
        return OK

    @property
    def _patience(self) -> float:
        return self._runtime.policy.call_timeout / 2

    def _ask(self, request: messages.Find | messages.Claim) -> Signal[Reply]:
        self._awaited.clear()
        return self.answer(self._runtime.requests.send(self.ticket.address, request), grace=0)

    async def _keep_asking(
        self, request: messages.Find | messages.Claim, reply: Reply, on_wait: _Wait
    ) -> Reply:
        request = replace(request, patience=self._patience)
        while isinstance(reply, messages.NotReady):
            if reply.growing:
                on_wait()
            reply = await self._ask(request)
        return reply

    def _refused(self, step: str, reply: Reply) -> Outcome:
        self.refusal = "" if self._stopped.done else messages.cause_of(reply)
        return self.failure(step, outcome_of(reply, messages.Claimed))

    async def confirm(self, witnesses: Sequence[Outbound], *, release: bool) -> Outcome:
        """Ask the desk whether it has held the offer all along, and each witness for its link.

        With `release`, the same request ends the lease. Two answers are no failure of the request,
        yet mean that what was read does not count: the blocks were taken back and may be offered
        again, which sets `written` to 0; or a rank has `dropped` its link.
        """
        ticket, send = self.ticket, self._runtime.requests.send
        # All are asked at once. But a release must follow the ranks' answers, or the offer could
        # be gone when one of them says no.
        release = release and not witnesses
        self._awaited.clear()
        self.dropped = None
        asked = {}
        for link in witnesses:
            heartbeat = replace(link.heartbeat, confirming=True)
            asked[link] = self.answer(send(link.rank.address, heartbeat))
        request = messages.Confirm(
            ticket.incarnation, ticket.offer, self._reader, release=release, epoch=self._epoch
        )
        held = self.answer(send(ticket.address, request))
        for link, reply in asked.items():
            outcome = outcome_of(await reply)
            # A rank that does not pull never tears a link down under a read. From such a rank,
            # NOT_YET_LINK still shows all that matters: it has not restarted.
            if outcome.status is Status.NOT_YET_LINK and link.rank.pulls:
                self.dropped = link
            elif outcome.status not in (Status.SUCCESS, Status.NOT_YET_LINK):
                return self.failure("confirm with a rank of", outcome)
        if isinstance(answer := await held, messages.Refusal) and answer.cause == messages.MOVED:
            self.written = 0
            return OK
        if not isinstance(answer, messages.Done):
            return self.failure("confirm at", outcome_of(answer))
        self._released = release
        return OK

    def release(self) -> None:
        if self.ticket.offer and not self._released:
            ticket = self.ticket
            release = messages.Release(ticket.incarnation, ticket.offer, self._reader)
            self._runtime.requests.send(ticket.address, release)

    def failure(self, step: str, outcome: Outcome) -> Outcome:
        ticket = self.ticket
        status, message = outcome
        if status is Status.KV_CACHE_NOT_EXIST and ticket.shared:
            status = Status.PREFIX_NOT_EXIST
        return Outcome(status, f"{step} {ticket.address}: {message}")

    def answer(self, reply: Signal[Reply], grace: float = _CONFIRM_GRACE) -> Signal[Reply]:
        """The reply; or a refusal, `grace` seconds after the pull has been stopped."""
        self._awaited[reply] = grace
        if self._stopped.done:
            self.give_up()
        return reply

    def give_up(self) -> None:
        """The pull has been stopped, so refuse what it still waits for, each after its grace."""
        refusal = refuse(self._stopped.value.status, self._stopped.value.message)
        while self._awaited:
            reply, grace = self._awaited.popitem()
            if not reply.done:
                self._runtime.after(grace, partial(reply.set, refusal))


def _fits(source: Source, tables: Tables, written: int, num_tokens: int) -> bool:
    """Whether the block ids lie in the source's cache. The library does not check that."""
    groups, number = source.rank.layout.cache_groups, source.there.group
    if len(tables) != len(groups) or written > num_tokens:
        return False
    group = groups[number]
    if not group.prefix and written < num_tokens:
        return True
    needed = group.blocks_for(written)
    blocks = tables[number][needed.start : needed.stop]
    return len(tables[number]) >= group.least_blocks(written) and (
        not blocks or (min(blocks) >= 0 and max(blocks) < group.num_blocks)
    )


RENEWALS = 3  # in the time of one lease
_FASTEST_RENEWAL = 0.01
_UNANSWERED = (Status.WAIT_PROC_TIMEOUT, Status.LINK_FAILED)


class Holds:
    """Keeps offers from expiring, and lets go of those that are not wanted."""

    def __init__(self, runtime: Runtime) -> None:
        self.name = runtime.fresh_id()
        self._runtime = runtime
        self._held: dict[str, Signal[None]] = {}
        self.hosts = Hosts(runtime)  # for the node's pulls too
        self._sought = 0  # names whose offers are to be discarded

    def __len__(self) -> int:
        return len(self._held)

    def hold(self, ticket: Ticket) -> None:
        if ticket.offer not in self._held and not ticket.shared and len(self) < limits.HOLDS:
            dropped = self._held[ticket.offer] = Signal[None](self._runtime)
            self._runtime.spawn(self._renew(ticket, dropped))

    def drop(self, ticket: Ticket) -> None:
        if dropped := self._held.pop(ticket.offer, None):
            dropped.set(None)

    def drop_all(self) -> None:
        while self._held:
            self._held.popitem()[1].set(None)

    def discard(self, ticket: Ticket) -> None:
        self.drop(ticket)
        if not ticket.shared:
            request = Discard(ticket.incarnation, ticket.offer, self.name)
            self._runtime.requests.send(ticket.address, request)

    def discard_named(self, wanted: Ticket, named: Named) -> None:
        """`wanted` is what is known of its ticket. The offer may be made up to one lease later."""
        if self._sought < limits.AWAITED_NAMES:
            self._sought += 1
            self._runtime.spawn(self._discard_named(wanted, named))

    async def _discard_named(self, wanted: Ticket, named: Named) -> None:
        runtime = self._runtime
        found: list[str] | Outcome = [wanted.address]
        if named.host:
            found = await self.hosts.look_up(named.host, runtime.dead, patience=wanted.lease)
        if not isinstance(found, Outcome):
            places = [replace(wanted, address=address) for address in found]
            await runtime.all_of(runtime.spawn(self._seek(place, named)) for place in places)
        self._sought -= 1

    async def _seek(self, wanted: Ticket, named: Named) -> None:
        runtime = self._runtime
        find = messages.Find(named.name, patience=runtime.policy.call_timeout / 2)
        until = runtime.now + wanted.lease
        reply = await runtime.requests.send(wanted.address, find)
        while isinstance(reply, messages.NotReady) and runtime.now < until:
            reply = await runtime.requests.send(wanted.address, find)
        # Anyone may guess a name, so only one who knows the offer's tokens may end it.
        if (
            isinstance(reply, messages.Found)
            and reply.ticket.num_tokens == wanted.num_tokens
            and named.prompt.matches(reply.ticket, must_know=True)
        ):
            self.discard(replace(reply.ticket, address=wanted.address))

    async def _renew(self, ticket: Ticket, dropped: Signal[None]) -> None:
        """Until the desk refuses, or has been silent for so long that the offer has expired."""
        runtime = self._runtime
        request = Hold(ticket.incarnation, ticket.offer, self.name)
        every = max(ticket.lease / RENEWALS, _FASTEST_RENEWAL)
        renewed = runtime.now
        while not dropped.done:
            asked = runtime.now
            status = outcome_of(await runtime.requests.send(ticket.address, request)).status
            if status is Status.SUCCESS:
                renewed = runtime.now
                pause = every
            elif status in _UNANSWERED and asked < renewed + ticket.lease:
                # A desk that comes back in the lease's last moment must find a renewal waiting.
                pause = asked + min(every, runtime.policy.call_timeout) - runtime.now
            else:
                break
            await runtime.wait(dropped, seconds=max(pause, 0.0))
        if not dropped.done:
            self.drop(ticket)
