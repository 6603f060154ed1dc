"""A reader's side of the lease on an offer.

A read's success proves nothing, since the other side may have reused the blocks or restarted. So a
pull claims the offer before it reads, and afterwards asks whether the offer has been held all the
while. An offer expires unless it hears from somebody, so a request that waits in a queue, and a
pull that lasts, hold it.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from pdkv.core.kernel import Signal
from pdkv.core.links.outbound import Outbound
from pdkv.core.pulls.doors import Door
from pdkv.core.pulls.order import Named
from pdkv.core.pulls.prefix import agreed_tokens, cut
from pdkv.core.runtime import Runtime
from pdkv.plan.sources import Source
from pdkv.settings import limits
from pdkv.status import OK, Outcome, Status
from pdkv.wire import messages
from pdkv.wire.messages import Discard, Hold, Reader, Reply, outcome_of, refuse
from pdkv.wire.refusals import OTHER_TOKENS
from pdkv.wire.ticket import PromptDigest, Ticket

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
        self.given_up = False  # the other side has cancelled the request
        self.dropped: Outbound | None = None  # a link that the last `confirm` found to be dropped
        self._runtime = runtime
        self._reader = reader
        self._stopped = stopped
        self._identity = identity
        self._epoch = 0
        self._released = False
        self._awaited: dict[Signal[Reply], float] = {}  # each with its grace

    async def locate(self, door: Door) -> Outcome:
        """Learn which desk is behind the address in the offer's name."""
        reply = await self._ask(door.look())
        return OK if isinstance(reply, messages.Located) else self._refused("find at", reply)

    async def find(self, door: Door, named: Named, on_wait: _Wait) -> Outcome:
        """Wait until some desk behind the door has the offer, and take its ticket."""
        # As in `claim`, the first request asks for an answer at once.
        request = messages.Find(named.name, _AT_ONCE)
        is_wanted = partial(named.describes, num_tokens=self.ticket.num_tokens)
        while isinstance(reply := await self._ask(door.ask(request, is_wanted)), messages.NotReady):
            on_wait()
            request = replace(request, patience=self._patience)
        if not isinstance(reply, messages.Found):
            return self._refused("find at", reply)
        if not is_wanted(reply.ticket):
            cause = "the offer of that name is for other tokens"
            return self._refused("find at", refuse(Status.KV_CACHE_NOT_EXIST, cause, OTHER_TOKENS))
        self.ticket = reply.ticket
        return OK

    async def compare(self, prompt: PromptDigest, block: int) -> int | Outcome:
        """Cut the ticket to the tokens on which the offer and the prompt agree, and count those."""
        send = partial(self._runtime.requests.send, self.ticket.address)
        agreed = await agreed_tokens(
            lambda request: self._ask(send(request)), self.ticket, prompt, self._identity, block
        )
        if isinstance(agreed, messages.Refusal):
            return self._refused("compare at", agreed)
        self.ticket = cut(self.ticket, prompt, agreed)
        return agreed

    async def claim(self, sources: Sequence[Source], on_wait: _Wait) -> Outcome:
        """Get the block ids, once more tokens are written than we knew of."""
        ticket, send = self.ticket, self._runtime.requests.send
        # The first claim asks for an answer at once, so that any wait after it counts as prefill.
        claim = messages.Claim(
            incarnation=ticket.incarnation,
            offer=ticket.offer,
            reader=self._reader,
            num_tokens=ticket.num_tokens,
            digest=ticket.digest,
            identity=self._identity,
            beyond=self.written,
            patience=self._patience if self.tables else _AT_ONCE,
            epoch=self._epoch,
            known=[len(table) for table in self.tables],
        )
        while isinstance(reply := await self._ask(send(ticket.address, claim)), messages.NotReady):
            if reply.growing:
                on_wait()
            claim = replace(claim, patience=self._patience)
        if not isinstance(reply, messages.Claimed):
            return self._refused("claim at", reply)
        if not self._take_in(reply, sources):
            self.tables = ()
            self.written = 0
            wrong = Outcome(Status.PARAM_INVALID, "its block ids do not fit its own cache")
            return self.failure("claim at", wrong)
        if reply.growing:
            on_wait()
        return OK

    def _take_in(self, reply: messages.Claimed, sources: Sequence[Source]) -> bool:
        """Add the new block ids to those that we have. False if they make no sense."""
        if reply.epoch != self._epoch or not self.tables:
            self.tables = reply.tables
        elif len(reply.tables) == len(self.tables):
            for table, more in zip(self.tables, reply.tables, strict=True):
                table.extend(more)
        self.written = reply.written
        self._epoch = reply.epoch
        self.attachment = reply.attachment
        return all(_fits(each, self.tables, reply, self.ticket.num_tokens) for each in sources)

    @property
    def _patience(self) -> float:
        return self._runtime.policy.call_timeout / 2

    def _ask(self, reply: Signal[Reply]) -> Signal[Reply]:
        self._awaited.clear()
        return self.answer(reply, grace=0)

    def _refused(self, step: str, reply: Reply) -> Outcome:
        self._note_if_given_up(reply)
        self.refusal = "" if self._stopped.done or self.given_up else messages.cause_of(reply)
        return self.failure(step, outcome_of(reply, messages.Claimed))

    def _note_if_given_up(self, reply: Reply) -> None:
        cause = reply.cause if isinstance(reply, messages.Refusal) else ""
        if cause == messages.GIVEN_UP and not self._stopped.done:
            self.given_up = True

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
            self._note_if_given_up(answer)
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


def _fits(
    source: Source, tables: Sequence[list[int]], reply: messages.Claimed, num_tokens: int
) -> bool:
    """Whether the ids in `reply` lie in the source's cache. The library does not check that."""
    groups, number = source.rank.layout.cache_groups, source.there.group
    if len(reply.tables) != len(groups) or reply.written > num_tokens:
        return False
    group, table = groups[number], tables[number]
    if group.prefix:
        blocks = reply.tables[number]
    elif reply.written == num_tokens:
        needed = group.blocks_for(num_tokens)
        blocks = table[needed.start : needed.stop]
    else:
        return True
    return len(table) >= group.least_blocks(reply.written) and (
        not blocks or (min(blocks) >= 0 and max(blocks) < group.num_blocks)
    )


RENEWALS = 3  # in the time of one lease
_FASTEST_RENEWAL = 0.01


class _Held(Struct):
    """Who on this agent needs one offer."""

    dropped: Signal[None]
    requests: int = 0  # the caller's holds that no pull or discard has yet used up
    pulls: set[str] = set()  # by attempt


class Holds:
    """Keeps each offer from expiring for as long as anybody here needs it.

    The caller holds an offer once for each request that waits for it, and each pull or discard ends
    one such hold. An offer cannot serve more requests than it has readers, so further holds are
    taken for repeats.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.name = runtime.fresh_id()
        self._runtime = runtime
        self._held: dict[str, _Held] = {}

    def __len__(self) -> int:
        return len(self._held)

    def hold(self, ticket: Ticket, attempt: str = "") -> None:
        """For the pull that is this `attempt`, or else for the caller."""
        held = self._held.get(ticket.offer)
        if held is None:
            if ticket.shared or len(self) >= limits.HOLDS:
                return
            held = self._held[ticket.offer] = _Held(Signal(self._runtime))
            self._runtime.spawn(self._renew(ticket, held))
        if attempt:
            held.pulls.add(attempt)
        else:
            held.requests = min(held.requests + 1, ticket.readers)

    def let_go(self, ticket: Ticket, attempt: str = "") -> bool:
        """A request or a pull has ended. True if nobody here needs the offer any more."""
        held = self._held.get(ticket.offer)
        if held is None:
            return True
        held.requests = max(0, held.requests - 1)
        held.pulls.discard(attempt)
        if held.requests or held.pulls:
            # The desk takes the end of a pull for the end of its agent's hold.
            self._ask_to_hold(ticket)
            return False
        self._drop(ticket.offer)
        return True

    def _drop(self, offer: str) -> None:
        self._held.pop(offer).dropped.set(None)

    def drop_all(self) -> None:
        for offer in list(self._held):
            self._drop(offer)

    def discard(self, ticket: Ticket, *, scheduler: bool) -> None:
        if self.let_go(ticket) and not ticket.shared:
            request = Discard(ticket.incarnation, ticket.offer, self.name, scheduler)
            self._runtime.requests.send(ticket.address, request)

    def _ask_to_hold(self, ticket: Ticket) -> Signal[Reply]:
        request = Hold(ticket.incarnation, ticket.offer, self.name)
        return self._runtime.requests.send(ticket.address, request)

    async def _renew(self, ticket: Ticket, held: _Held) -> None:
        """Until the desk refuses, or cannot have the offer any more.

        A desk that is silent may have been paused, and its leases with it.
        """
        runtime, policy = self._runtime, self._runtime.policy
        every = max(ticket.lease / RENEWALS, _FASTEST_RENEWAL)
        bearable = {Status.WAIT_PROC_TIMEOUT: policy.max_hold, Status.LINK_FAILED: ticket.lease}
        renewed = runtime.now
        while not held.dropped.done:
            asked = runtime.now
            status = outcome_of(await self._ask_to_hold(ticket)).status
            if status is Status.SUCCESS:
                renewed = runtime.now
                pause = every
            elif asked < renewed + bearable.get(status, -math.inf):
                # A desk that comes back in the lease's last moment must find a renewal waiting.
                pause = asked + min(every, policy.call_timeout) - runtime.now
            else:
                break
            await runtime.wait(held.dropped, seconds=max(pause, 0.0))
        if not held.dropped.done:
            self._drop(ticket.offer)
