"""A reader's prompt that starts as an offer does, and what its pull may and must load.

A `Turn` knows how it was made, and so how many tokens agree. It shares no arithmetic with the core.
"""

from dataclasses import dataclass, replace

from pdkv.status import Status
from pdkv.wire.ticket import PromptDigest
from tests.simulation import caches
from tests.simulation.device import PAST
from tests.simulation.world import require

WEIGHTS, OTHER_WEIGHTS = {"weights": "v1"}, {"weights": "v2"}
_CONTEXT = b"adapter"
_ANOTHER_TOKEN = -1


def _tokens(request, count):
    return [request * 100 + at for at in range(count)]


def offered_prompt(request, num_tokens):
    """It has a few tokens more than are offered, which a turn may well agree with too."""
    return PromptDigest(_tokens(request, num_tokens + 4), _CONTEXT)


@dataclass(frozen=True)
class Turn:
    """Its first `agreeing` tokens are those of the `offered` ones."""

    prompt: PromptDigest
    identity: dict
    offered: int
    agreeing: int
    hybrid: bool
    stranger: bool  # it must be refused
    ticket_tokens: int = 0  # if its ticket is cut already, and so its pull is not partial

    @classmethod
    def of(cls, world, request, offered, length, parting, context=_CONTEXT, identity=WEIGHTS):
        """One token differs, at `parting`. Those after it are the offer's again."""
        tokens = _tokens(request, length)
        if parting < length:
            tokens[parting] = _ANOTHER_TOKEN
        stranger = context != _CONTEXT or identity != WEIGHTS
        agreeing = 0 if stranger else min(offered, length, parting)
        prompt = PromptDigest(tokens, context)
        return cls(prompt, identity, offered, agreeing, world.hybrid, stranger)

    @classmethod
    def random(cls, world, request, offered):
        random = world.random
        length = random.randint(1, offered) if random.random() < 0.2 else offered
        length += random.choice((0, random.randint(1, 12), random.randint(1, 12)))
        parting = random.choice((length, random.randrange(length)))
        context = random.choice((_CONTEXT,) * 18 + (b"another", None))
        identity = random.choice((WEIGHTS,) * 11 + (OTHER_WEIGHTS,))
        return cls.of(world, request, offered, length, parting, context, identity)

    @property
    def length(self):
        return len(self.prompt.tokens)

    @property
    def partial(self):
        return not self.ticket_tokens

    def due(self, block_size):
        """The tokens that a reader with such blocks is to get: no more, and no fewer."""
        if self.stranger:
            return 0
        if self.ticket_tokens:
            return self.ticket_tokens
        if self.agreeing == self.offered:
            return self.offered
        return 0 if self.hybrid else self.agreeing // block_size * block_size

    def with_ticket_for(self, num_tokens):
        """The same reader, once it has a cut ticket, however it came by that."""
        of_use = num_tokens <= self.agreeing and (num_tokens == self.offered or not self.hybrid)
        return replace(self, ticket_tokens=num_tokens, stranger=not of_use)

    def blocks_to_spare(self, tables, skip, size):
        """Those that its pull is given, and must leave alone."""
        due = self.due(size)
        if skip >= due:
            return caches.blocks_in(tables)
        return caches.blocks_in([table[-(-due // size) :] for table in tables[: caches.STATE]])

    def check_nothing_more(self, result, skip, size):
        """The tokens that the caller had count, whether or not they agree."""
        due = self.due(size)
        require(result.loaded_tokens <= max(due, skip), PAST, result)
        require(skip < due or not result.nbytes, PAST, result)
        require(due == self.offered or not result.attachment, "nothing is told of the rest", result)

    def check_partial_pull(self, request, order, result, skip, size):
        """It loads all that agrees, or fails on the way there."""
        due, loaded = self.due(size), result.loaded_tokens
        had = self.length if skip >= self.length else skip // size * size
        require(
            (loaded == due or loaded <= skip or (loaded % size == 0 and not self.hybrid))
            and loaded >= had
            and result.recompute == range(loaded, self.length),
            "token order",
            result,
        )
        require(loaded >= due or not result.ok, "all that agrees", result)
        if skip < min(self.offered, self.length):  # or else it has no need to ask
            require(not (self.stranger and result.ok), "a stranger is refused", result)
        if result.ok and skip < due == self.offered:
            require(result.attachment == b"%d" % request, "no wrong byte", "the attachment")
        fits = skip >= due or len(order.tables[0]) * size >= due
        too_short = result.status is Status.SEQ_LEN_OVER_LIMIT and "into" in result.message
        require(order.name or not (fits and too_short), "room for what agrees is enough", result)

    def fate(self, result, skip, size):
        """What became of its partial pull, for the counts."""
        due = self.due(size)
        if self.stranger:
            return "other weights" if self.identity != WEIGHTS else "other prompt"
        if not result.ok:
            return "stopped midway" if skip < result.loaded_tokens else "fails"
        if skip >= due:
            return "had it already" if due else "none agree"
        return "all agree" if due == self.offered else "some agree"
