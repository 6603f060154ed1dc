"""A pull's side of the lease on an offer: claim, confirm and release."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from msgspec.structs import replace

from pdkv.cache.layout import Tables
from pdkv.core.kernel import Signal
from pdkv.core.runtime import Runtime
from pdkv.plan.sources import Source
from pdkv.settings import limits
from pdkv.status import OK, Outcome, Status
from pdkv.wire import messages
from pdkv.wire.messages import Discard, Hold, RankInfo, Reader, Reply, outcome_of, refuse
from pdkv.wire.refusals import OTHER_TOKENS
from pdkv.wire.ticket import PromptDigest, Ticket

_AT_ONCE = 1e-6  # a patience cannot be 0
_CONFIRM_GRACE = 0.1  # seconds that a stopped pull still waits to have its last wave confirmed
_Wait = Callable[[], object]  # hears each time that the offer is still to come, or still growing


class Lease:
    """Its requests are given up when the pull is `stopped`.

    The first `written` tokens of the prompt side's `tables` may be read.
    """

    tables: Sequence[list[int]] = ()
    written = 0  # back to 0 when the blocks are taken back
    attachment = b""
    refusal = ""  # the cause for which the desk refused the claim
    _epoch = 0
    _released = False

    def __init__(
        self,
        runtime: Runtime,
        ticket: Ticket,
        reader: Reader,
        stopped: Signal[Outcome],
        identity: dict[str, str],
    ) -> None:
        self.ticket = ticket  # it names no offer until `find` has found one
        self._runtime, self._reader, self._stopped = runtime, reader, stopped
        self._identity = identity
        self._awaited: dict[Signal[Reply], float] = {}

    async def find(self, name: str, prompt: PromptDigest, on_wait: _Wait) -> Outcome:
        """Anyone may guess a name, so the reader must know the tokens that the offer is for."""
        wanted = self.ticket
        reply = await self._ask(messages.Find(name, _AT_ONCE))
        if isinstance(reply, messages.NotReady):
            reply = await self._keep_asking(messages.Find(name, _AT_ONCE), reply, on_wait)
        if not isinstance(reply, messages.Found):
            return self._refused("find at", reply)
        found = reply.ticket
        if found.num_tokens != wanted.num_tokens or not prompt.matches(found, must_know=True):
            cause = "the offer of that name is for other tokens"
            return self._refused("find at", refuse(Status.KV_CACHE_NOT_EXIST, cause, OTHER_TOKENS))
        self.ticket = replace(found, address=wanted.address)
        return OK

    async def claim(self, sources: Sequence[Source], on_wait: _Wait) -> Outcome:
        """Until more is written than before."""
        ticket = self.ticket
        # A pull's first question is answered at once, so that a wait is known to be the prefill's.
        patience = self._patience if self.tables else _AT_ONCE
        claim = messages.Claim(
            ticket.incarnation,
            ticket.offer,
            self._reader,
            ticket.num_tokens,
            ticket.digest,
            self._identity,
            self.written,
            patience,
        )
        reply = await self._ask(claim)
        if isinstance(reply, messages.NotReady):
            reply = await self._keep_asking(claim, reply, on_wait)
        if not isinstance(reply, messages.Claimed):
            return self._refused("claim at", reply)
        tables, written = reply.tables, reply.written
        for source in sources:
            if not _fits(source, tables, written, ticket.num_tokens):
                wrong = Outcome(Status.PARAM_INVALID, "its block ids do not fit its own cache")
                return self.failure("claim at", wrong)
        self.tables, self.written, self._epoch = tables, written, reply.epoch
        self.attachment = reply.attachment
        if reply.growing:
            on_wait()
        return OK

    @property
    def _patience(self) -> float:
        return self._runtime.policy.call_timeout / 2

    def _ask(self, request: messages.Find | messages.Claim) -> Signal[Reply]:
        self._awaited.clear()
        return self.answer(self._runtime.requests.send(self.ticket.address, request), 0)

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

    async def confirm(self, read_directly: Iterable[RankInfo], release: bool) -> Outcome:
        """Has the offer been held without a break, by ranks that have not restarted?

        If its blocks were taken back but may be offered again, that is no failure: `written` is 0.
        """
        ticket, send = self.ticket, self._runtime.requests.send
        # An agent that is both desk and rank need not be asked twice.
        ranks = {}
        for rank in read_directly:
            if rank.address != ticket.address:
                ranks[rank.cluster] = rank.address
        # All are asked at once. A release must follow the ranks' answers, or a drain could end
        # between the two.
        release = release and not ranks
        self._awaited.clear()
        alive = []
        for cluster, address in ranks.items():
            alive.append(self.answer(send(address, messages.Heartbeat(cluster, 0))))
        request = messages.Confirm(
            ticket.incarnation, ticket.offer, self._reader, release, self._epoch
        )
        held = self.answer(send(ticket.address, request))
        for reply in alive:
            outcome = outcome_of(await reply)
            # NOT_YET_LINK is from the same cluster, whose memory is all that matters here.
            if outcome.status not in (Status.SUCCESS, Status.NOT_YET_LINK):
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
        ticket, (status, message) = self.ticket, outcome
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
        """The pull has been stopped."""
        refusal = refuse(*self._stopped.value)
        while self._awaited:
            reply, grace = self._awaited.popitem()
            if not reply.done:
                self._runtime.after(grace, partial(reply.set, refusal))


def _fits(source: Source, tables: Tables, written: int, num_tokens: int) -> bool:
    """The library does not check source bounds."""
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
    def __init__(self, runtime: Runtime) -> None:
        self.name = runtime.fresh_id()
        self._runtime = runtime
        self._held: dict[str, Signal[None]] = {}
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

    def discard_named(self, wanted: Ticket, name: str, prompt: PromptDigest) -> None:
        """`wanted` is what is known of its ticket. It may be made up to one lease later."""
        if self._sought < limits.AWAITED_NAMES:
            self._sought += 1
            self._runtime.spawn(self._seek(wanted, name, prompt))

    async def _seek(self, wanted: Ticket, name: str, prompt: PromptDigest) -> None:
        runtime, find = self._runtime, messages.Find(name, self._runtime.policy.call_timeout / 2)
        until = runtime.now + wanted.lease
        reply = await runtime.requests.send(wanted.address, find)
        while isinstance(reply, messages.NotReady) and runtime.now < until:
            reply = await runtime.requests.send(wanted.address, find)
        self._sought -= 1
        # Anyone may guess a name, so only one who knows the offer's tokens may end it.
        if (
            isinstance(reply, messages.Found)
            and reply.ticket.num_tokens == wanted.num_tokens
            and prompt.matches(reply.ticket, must_know=True)
        ):
            self.discard(replace(reply.ticket, address=wanted.address))

    async def _renew(self, ticket: Ticket, dropped: Signal[None]) -> None:
        """Until the desk refuses, or has been silent for so long that the offer has expired."""
        runtime, request = self._runtime, Hold(ticket.incarnation, ticket.offer, self.name)
        every = max(ticket.lease / RENEWALS, _FASTEST_RENEWAL)
        renewed = runtime.now
        while not dropped.done:
            asked = runtime.now
            status = outcome_of(await runtime.requests.send(ticket.address, request)).status
            if status is Status.SUCCESS:
                renewed, pause = runtime.now, every
            elif status in _UNANSWERED and asked < renewed + ticket.lease:
                # A desk that comes back in the lease's last moment must find a renewal waiting.
                pause = asked + min(every, runtime.policy.call_timeout) - runtime.now
            else:
                break
            await runtime.wait(dropped, seconds=max(pause, 0.0))
        if not dropped.done:
            self.drop(ticket)
