"""The prompt side: it offers finished KV, and gets the blocks back."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any

from pdkv.agents.agent import Agent, parse_event, parse_request_id
from pdkv.cache.kv_cache import KVCache, parse_blocks
from pdkv.core.node import State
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
        self._released: list[Released] = []
        self._ended = False
        self._news = threading.Condition(threading.Lock())
        with self._loop as node:
            node.keep_desk(self._settings.lease, self._on_release)
            node.ended.then(self._on_release)

    def _on_release(self, released: Released | None) -> None:
        """None: there will be no more."""
        with self._news:
            if released:
                self._released.append(released)
            else:
                self._ended = True
            self._news.notify_all()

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
    ) -> Ticket:
        """Put a prompt's blocks on offer. Leave them as they are until `released()` names them.

        `tokens` and `context` go into the ticket as one digest. `ready` is a device event that
        must pass before anyone reads. `readers=None` makes a shared prefix, which stays until it
        is revoked.
        """
        parse_request_id(request_id)
        num_tokens = parse_int("num_tokens", num_tokens, 1)
        readers = None if readers is None else parse_int("readers", readers, 1)
        prompt = PromptDigest(tokens, context)
        if prompt.tokens is not None and len(prompt.tokens) < num_tokens:
            raise InvalidArgumentError(
                f"num_tokens is {num_tokens}, but tokens= has only {len(prompt.tokens)}"
            )
        if parse_event("ready", ready) is not None and self._node.roster:
            raise InvalidArgumentError(
                "ready= is for an agent with a device; over ranks, offer only finished KV"
            )
        with self._loop as node:
            desk = node.desk
            assert desk
            if desk.retired or node.state is not State.READY:
                self.check_health()
            ids = parse_blocks("blocks", blocks, desk.num_blocks)
            if len(ids) * desk.block_size < num_tokens:
                raise InvalidArgumentError(
                    f"{num_tokens} tokens need {-(-num_tokens // desk.block_size)} blocks of "
                    f"{desk.block_size}, but blocks= has {len(ids)}",
                    status=Status.SEQ_LEN_OVER_LIMIT,
                )
            ticket = desk.offer(request_id, ids, num_tokens, prompt, readers, ready)
        return signed(ticket, self._ticket_keys[0]) if self._ticket_keys else ticket

    def released(self, timeout: float = 0) -> list[Released]:
        """The offers that have ended, each exactly once; wait up to `timeout` for the first.

        It works on a closed or dead agent too.
        """
        seconds = 0 if timeout == 0 else parse_seconds("timeout", timeout, zero=True)
        with self._news:
            if seconds:
                self._news.wait_for(lambda: self._released or self._ended, seconds)
            ended, self._released = self._released, []
        return ended

    def revoke(self, request_id: str) -> None:
        """Admit no more readers. The blocks come back through `released()`, as ever."""
        parse_request_id(request_id)
        with self._loop as node:
            assert node.desk
            node.desk.revoke(request_id)
