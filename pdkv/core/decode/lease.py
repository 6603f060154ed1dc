"""A pull's side of the lease on an offer: claim, confirm and release."""

from collections.abc import Iterable, Sequence
from functools import partial

from pdkv.control import messages
from pdkv.control.messages import RankInfo, Reader, Reply, outcome_of, refuse
from pdkv.core.runtime.kernel import Signal
from pdkv.core.runtime.runtime import Runtime
from pdkv.status import OK, Outcome, Status
from pdkv.ticket import Ticket

_CONFIRM_GRACE = 0.1  # seconds that a stopped pull still waits to have its last wave confirmed


class Lease:
    """Its requests are given up when the pull is `stopped`."""

    def __init__(
        self,
        runtime: Runtime,
        ticket: Ticket,
        reader: Reader,
        stopped: Signal[Outcome],
        identity: dict[str, str],
    ) -> None:
        self._identity = identity
        self.blocks: list[int] = []  # the prompt side's, once claimed
        self.refusal = ""  # the cause for which the desk refused the claim
        self._runtime, self._ticket, self._stopped = runtime, ticket, stopped
        self._names = ticket.incarnation, ticket.offer, reader
        self._awaited: dict[Signal[Reply], float] = {}
        self._released = False

    async def claim(self, ranks: Sequence[RankInfo]) -> Outcome:
        ticket, send = self._ticket, self._runtime.requests.send
        claim = messages.Claim(
            *self._names, ticket.num_tokens, ticket.digest, messages.FEATURES, self._identity
        )
        while isinstance(
            reply := await self.answer(send(ticket.address, claim), 0), messages.NotReady
        ):
            pass
        if not isinstance(reply, messages.Claimed):
            self.refusal = "" if self._stopped.done else messages.cause_of(reply)
            return self.failure("claim at", outcome_of(reply, messages.Claimed))
        for rank in ranks:  # the library does not check source bounds
            layout, blocks = rank.layout, reply.blocks
            if len(blocks) < layout.blocks_for(ticket.num_tokens) or not (
                min(blocks) >= 0 and max(blocks) < layout.num_blocks
            ):
                wrong = Outcome(Status.PARAM_INVALID, "its block ids do not fit its own cache")
                return self.failure("claim at", wrong)
        self.blocks = reply.blocks
        return OK

    async def confirm(self, read_directly: Iterable[RankInfo], release: bool) -> Outcome:
        """Has the offer been held without a break, by ranks that have not restarted?"""
        address, send = self._ticket.address, self._runtime.requests.send
        # An agent that is both desk and rank need not be asked twice.
        ranks = {rank.cluster: rank.address for rank in read_directly if rank.address != address}
        # All are asked at once. A release must follow the ranks' answers, or a drain could end
        # between the two.
        release = release and not ranks
        self._awaited.clear()
        alive = [self.answer(send(at, messages.Heartbeat(name, 0))) for name, at in ranks.items()]
        held = self.answer(send(address, messages.Confirm(*self._names, release)))
        for reply in alive:
            outcome = outcome_of(await reply)
            # NOT_YET_LINK is from the same cluster, whose memory is all that matters here.
            if outcome.status not in (Status.SUCCESS, Status.NOT_YET_LINK):
                return self.failure("confirm with a rank of", outcome)
        outcome = outcome_of(await held)
        self._released = release and outcome.ok
        return outcome if outcome.ok else self.failure("confirm at", outcome)

    def release(self) -> None:
        if not self._released:
            self._runtime.requests.send(self._ticket.address, messages.Release(*self._names))

    def failure(self, step: str, outcome: Outcome) -> Outcome:
        ticket, (status, message) = self._ticket, outcome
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
