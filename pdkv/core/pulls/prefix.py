"""Finds how much of an offer is the start of a reader's own prompt.

The two token lists may part anywhere, and neither side shows its tokens to the other. The reader
sends the digests of its prompt's prefixes, at the edges of its blocks, and the desk says how many
of those are the offer's too. A long prompt has more edges than one message should hold. The reader
then asks about evenly spaced ones, and next about those between the last yes and the first no.

The result is the ticket, *cut* to the tokens that agree, which is pulled like any other. The desk
checks its digest again at the claim, and tells that reader of no block after those tokens.
"""

from collections.abc import Awaitable, Callable, Mapping

from msgspec.structs import replace

from pdkv.core.kernel import Signal
from pdkv.core.runtime import Runtime
from pdkv.settings import limits
from pdkv.status import Status
from pdkv.wire import refusals
from pdkv.wire.messages import Compare, Compared, Refusal, Reply, outcome_of, refuse
from pdkv.wire.ticket import PromptDigest, Ticket, check_identity

_OTHER_CONTEXT = refuse(
    Status.KV_CACHE_NOT_EXIST,
    "the offer is for another context than this request's, or was made without tokens=",
    refusals.OTHER_TOKENS,
)
_GONE = (Status.KV_CACHE_NOT_EXIST, Status.REQUEST_ALREADY_COMPLETED)


async def agreed_tokens(
    ask: Callable[[Compare], Awaitable[Reply]],
    ticket: Ticket,
    prompt: PromptDigest,
    identity: Mapping[str, str],
    block: int,
) -> int | Refusal:
    """All of the offer's tokens if they all agree, and otherwise the whole blocks that do."""
    assert prompt.tokens is not None
    try:  # first, so that a request with another adapter does not learn how far its tokens agree
        check_identity(ticket, identity)
    except refusals.TicketError as error:
        return refuse(Status.KV_CACHE_NOT_EXIST, str(error), error.cause)
    offered = ticket.num_tokens
    # In blocks: `low` agree, and no more than `high` can. The offer's last may be part-full.
    low = 0
    high = -(-offered // block) if len(prompt.tokens) >= offered else len(prompt.tokens) // block
    while True:
        stride = max(1, -(-(high - low) // (limits.PREFIXES - 1)))
        edges = [*range(low, high, stride), high]
        ends = [min(edge * block, offered) for edge in edges]
        digests = list(prompt.prefixes(ticket.offer, ends))
        reply = await ask(Compare(ticket.incarnation, ticket.offer, ends, digests))
        if isinstance(reply, Refusal):
            return reply
        if not isinstance(reply, Compared):
            return refuse(*outcome_of(reply, Compared))
        if not reply.count:  # not even the prefix of no tokens
            return _OTHER_CONTEXT
        if reply.count >= len(edges):
            return ends[-1] if reply.divisible or ends[-1] == offered else 0
        if not reply.divisible:
            return 0
        low, high = edges[reply.count - 1], edges[reply.count] - 1
        if low == high:
            return low * block


async def match(
    runtime: Runtime,
    ticket: Ticket,
    prompt: PromptDigest,
    identity: Mapping[str, str],
    block: int,
    seconds: float,
) -> Ticket | str:
    """The same outside a pull, in one try. Gives the cut ticket, or why there is none."""
    late: Signal[Reply] = Signal(runtime)
    silence = refuse(Status.WAIT_PROC_TIMEOUT, f"no answer in {seconds:g} s")
    timer = runtime.after(seconds, lambda: late.set(silence))

    def ask(request: Compare) -> Signal[Reply]:
        reply = runtime.requests.send(ticket.address, request)
        late.then(reply.set)
        return reply

    agreed = await agreed_tokens(ask, ticket, prompt, identity, block)
    timer.cancel()
    if isinstance(agreed, Refusal):
        why = f"compare at {ticket.address}: {agreed.message}"
        count_miss(runtime, _kind_of_miss(agreed), why)
        return why
    count_agreement(runtime, agreed)
    if not agreed:
        return "the tokens part before any of the offer is of use"
    return cut(ticket, prompt, agreed)


def _kind_of_miss(refusal: Refusal) -> str:
    if refusal.cause in refusals.TICKET_CAUSES:
        return refusals.REFUSED
    return refusals.LAPSED if refusal.outcome.status in _GONE else refusals.UNREACHABLE


def count_agreement(runtime: Runtime, agreed: int) -> None:
    runtime.stats.prefix_matches[refusals.MATCHED if agreed else refusals.PARTED] += 1


def count_miss(runtime: Runtime, kind: str, why: str) -> None:
    """Offers lapse all the time. Any other miss is logged, since it may be a fault."""
    runtime.stats.prefix_matches[kind] += 1
    if kind != refusals.LAPSED:
        runtime.warn(f"match/{kind}", f"a prefix cannot be reused ({kind}): {why}")


def cut(ticket: Ticket, prompt: PromptDigest, num_tokens: int) -> Ticket:
    """The ticket for the offer's first `num_tokens`, which are the prompt's too. It is unsigned."""
    digest = prompt.digest(ticket.offer, num_tokens)
    return replace(ticket, num_tokens=num_tokens, digest=digest, signature="")
