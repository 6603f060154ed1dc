"""The prompt side: it offers finished KV, and gets the blocks back."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pdkv.agents.agent import Agent, parse_event, parse_request_id
from pdkv.agents.ledger import Ledger
from pdkv.cache.kv_cache import KVCache, parse_blocks
from pdkv.core.prompt.offer import Released
from pdkv.errors import InvalidArgumentError
from pdkv.parse import parse_int, parse_seconds
from pdkv.status import Status
from pdkv.ticket import PromptDigest, Ticket, signed


class PromptRank(Agent):
    """One device of a prompt engine that has several. See `PromptAgent.for_ranks`."""

    _role = "rank"

    def __init__(self, cache: KVCache, **settings: Any) -> None:
        self._start(settings, lambda: self._open_device(cache))


class PromptAgent(Agent):
    """The lease desk of a prompt engine, and for an engine of one device, that device too."""

    _role = "prompt"

    def __init__(self, cache: KVCache, **settings: Any) -> None:
        def start() -> None:
            if isinstance(cache, KVCache) and cache.shard.world_size > 1:
                raise InvalidArgumentError(
                    f"the cache is one of {cache.shard.world_size} shards; start a PromptRank on "
                    "each, and then PromptAgent.for_ranks(addresses)"
                )
            self._keep_desk()
            self._open_device(cache)

        self._start(settings, start)

    @classmethod
    def for_ranks(cls, addresses: Iterable[str], **settings: Any) -> "PromptAgent":
        """The desk of an engine of several devices, over the addresses of their PromptRanks."""
        agent = cls.__new__(cls)

        def start() -> None:
            agent._keep_desk()
            agent._watch_ranks(addresses)

        agent._start(settings, start)
        return agent

    def _keep_desk(self) -> None:
        self._ledger = Ledger(self._loop, self._settings.lease)

    def offer(
        self,
        request_id: str,
        blocks: Sequence[int],
        num_tokens: int,
        *,
        tokens: Sequence[int] | None = None,
        context: bytes | None = None,
        ready: object = None,
        readers: int | None = 1,
        identity: Mapping[str, str] | None = None,
        linger: float | None = None,
    ) -> Ticket:
        """Put a prompt's blocks on offer. Leave them as they are until `released()` names them.

        `tokens` and `context` go into the ticket as one digest. `ready` is a device event that
        must pass before anyone reads. `readers=None` makes a shared prefix, which stays until it
        is revoked; or with `linger`, an offer that ends that long after its last reader has left.
        `identity` names what made the KV, and a reader that names a part otherwise is refused.
        """
        parse_request_id(request_id)
        num_tokens = parse_int("num_tokens", num_tokens, 1)
        readers = None if readers is None else parse_int("readers", readers, 1)
        if linger is not None and readers is not None:
            raise InvalidArgumentError("linger= is for any number of readers; add readers=None")
        seconds = 0.0 if linger is None else parse_seconds("linger", linger)
        prompt, parts = PromptDigest(tokens, context), self._identity(identity)
        if prompt.tokens is not None and len(prompt.tokens) < num_tokens:
            raise InvalidArgumentError(
                f"num_tokens is {num_tokens}, but tokens= has only {len(prompt.tokens)}"
            )
        if parse_event("ready", ready) is not None and self._node.roster:
            raise InvalidArgumentError(
                "ready= is for an agent with a device; over ranks, offer only finished KV"
            )
        self._check_ready()
        desk, ledger = self._node.desk, self._ledger
        assert desk
        if desk.retired:
            self.check_health()
        ids = parse_blocks("blocks", blocks, desk.num_blocks)
        if len(ids) * desk.block_size < num_tokens:
            raise InvalidArgumentError(
                f"{num_tokens} tokens need {-(-num_tokens // desk.block_size)} blocks of "
                f"{desk.block_size}, but blocks= has {len(ids)}",
                status=Status.SEQ_LEN_OVER_LIMIT,
            )
        while True:  # again, if another thread offers the same request meanwhile
            offer = desk.draft(
                ledger.open,
                request_id,
                ids,
                num_tokens,
                prompt,
                readers,
                ready,
                identity=parts,
                linger=seconds,
            )
            keys, new = self._ticket_keys, offer.blocks is ids
            ticket = signed(offer.ticket, keys[0]) if keys else offer.ticket
            try:
                if not new or ledger.enter(desk, offer):
                    return ticket
            except BaseException:
                if new:
                    ledger.withdraw(desk, offer)
                raise

    def released(self, timeout: float = 0) -> list[Released]:
        """The offers that have ended, each exactly once; wait up to `timeout` for the first.

        It works on a closed or dead agent too.
        """
        seconds = 0 if timeout == 0 else parse_seconds("timeout", timeout, zero=True)
        self._check_process()
        return self._ledger.take(seconds)

    def revoke(self, request_id: str) -> None:
        """Admit no more readers. The blocks come back through `released()`, as ever."""
        parse_request_id(request_id)
        desk = self._node.desk
        assert desk
        self._loop.ask(lambda: desk.revoke(request_id))
