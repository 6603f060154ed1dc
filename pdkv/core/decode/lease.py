"""A pull's side of the lease on an offer: claim, confirm and release."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from msgspec.structs import replace

from pdkv.cache.layout import Tables
from pdkv.control import messages
from pdkv.control.messages import RankInfo, Reader, Reply, outcome_of, refuse
from pdkv.core.planning.sources import Source
from pdkv.core.runtime.kernel import Signal
from pdkv.core.runtime.runtime import Runtime
from pdkv.refusals import OTHER_TOKENS
from pdkv.status import OK, Outcome, Status
from pdkv.ticket import PromptDigest, Ticket

_AT_ONCE = 1e-6  # a patience cannot be 0
_CONFIRM_GRACE = 0.1  # seconds that a stopped pull still waits to have its last wave confirmed
_Wait = Callable[[], object]  # hears each time that the offer is still to come, or still growing


class Lease:
    """Its requests are given up when the pull is `stopped`.

    The first `written` tokens of the prompt side's `tables` may be read.
    """

    def __init__(
        self,
        runtime: Runtime,
        ticket: Ticket,
        reader: Reader,
        stopped: Signal[Outcome],
        identity: dict[str, str],
    ) -> None:
        self.ticket = ticket  # it names no offer until `find` has found one
        self.tables: Tables = []
        self.written = 0  # back to 0 when the blocks are taken back
        self.attachment = b""
        self.refusal = ""  # the cause for which the desk refused the claim
        self._runtime, self._reader, self._stopped = runtime, reader, stopped
        self._identity = identity
        self._epoch = 0
        self._awaited: dict[Signal[Reply], float] = {}
        self._released = False

    @property
    def _names(self) -> tuple[str, str, Reader]:
        return self.ticket.incarnation, self.ticket.offer, self._reader

    async def find(self, name: str, prompt: PromptDigest, on_wait: _Wait) -> Outcome:
        """Anyone may guess a name, so the reader must know the tokens that the offer is for."""
        wanted = self.ticket
        reply = await self._poll(
            messages.Find(name, self._runtime.policy.call_timeout / 2), on_wait
        )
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
        ticket, patience = self.ticket, self._runtime.policy.call_timeout / 2
        claim = messages.Claim(
            ticket.incarnation,
            ticket.offer,
            self._reader,
            ticket.num_tokens,
            ticket.digest,
            self._identity,
            beyond=self.written,
            patience=patience,
        )
        reply = await self._poll(claim, on_wait)
        if not isinstance(reply, messages.Claimed):
            return self._refused("claim at", reply)
        tables, written = reply.tables, reply.written
        if not all(_fits(each, tables, written, ticket.num_tokens) for each in sources):
            wrong = Outcome(Status.PARAM_INVALID, "its block ids do not fit its own cache")
            return self.failure("claim at", wrong)
        self.tables, self.written, self._epoch = tables, written, reply.epoch
        self.attachment = reply.attachment
        if reply.growing:
            on_wait()
        return OK

    async def _poll(self, request: messages.Find | messages.Claim, on_wait: _Wait) -> Reply:
        # A pull's first question is answered at once, so that a wait is known to be the prefill's.
        asked = request if self.tables else replace(request, patience=_AT_ONCE)
        while True:
            self._awaited.clear()
            reply = await self.answer(self._runtime.requests.send(self.ticket.address, asked), 0)
            if not isinstance(reply, messages.NotReady):
                return reply
            asked = request
            if reply.growing:
                on_wait()

    def _refused(self, step: str, reply: Reply) -> Outcome:
        self.refusal = "" if self._stopped.done else messages.cause_of(reply)
        return self.failure(step, outcome_of(reply, messages.Claimed))

    async def confirm(self, read_directly: Iterable[RankInfo], release: bool) -> Outcome:
        """Has the offer been held without a break, by ranks that have not restarted?

        If its blocks were taken back but may be offered again, that is no failure: `written` is 0.
        """
        address, send = self.ticket.address, self._runtime.requests.send
        # An agent that is both desk and rank need not be asked twice.
        ranks = {rank.cluster: rank.address for rank in read_directly if rank.address != address}
        # All are asked at once. A release must follow the ranks' answers, or a drain could end
        # between the two.
        release = release and not ranks
        self._awaited.clear()
        alive = [self.answer(send(at, messages.Heartbeat(name, 0))) for name, at in ranks.items()]
        held = self.answer(send(address, messages.Confirm(*self._names, release, self._epoch)))
        for reply in alive:
            outcome = outcome_of(await reply)
            # NOT_YET_LINK is from the same cluster, whose memory is all that matters here.
            if outcome.status not in (Status.SUCCESS, Status.NOT_YET_LINK):
                return self.failure("confirm with a rank of", outcome)
        if isinstance(answer := await held, messages.Refusal) and answer.cause == messages.MOVED:
            self.written = 0
            return OK
        outcome = outcome_of(answer)
        self._released = release and outcome.ok
        return outcome if outcome.ok else self.failure("confirm at", outcome)

    def release(self) -> None:
        if self.ticket.offer and not self._released:
            self._runtime.requests.send(self.ticket.address, messages.Release(*self._names))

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
    needed = group.blocks_for(written) if group.prefix or written == num_tokens else range(0)
    blocks = tables[number][needed.start : needed.stop]
    return len(blocks) == len(needed) and (
        not blocks or (min(blocks) >= 0 and max(blocks) < group.num_blocks)
    )
