"""The agent, and its four views.

`Agent` has every part: a desk for its offers, a server for its readers, a puller, and holds. Each
view is the same agent with only some of those, and the methods that go with them. A part that is
absent opens no port and takes no memory.
"""

from collections.abc import Iterable
from typing import Any

from pdkv.agents.holding import Holding
from pdkv.agents.offering import Offering
from pdkv.agents.pulling import Pulling
from pdkv.agents.reporting import Reporting
from pdkv.cache.kv_cache import KVCache
from pdkv.cache.layout import Tables
from pdkv.core.pulls.order import Order
from pdkv.errors import InvalidArgumentError


class Agent(Offering, Reporting, Pulling):
    """One device of an engine that both offers KV and pulls it.

    In an engine of several devices, each has an Agent that pulls, and `Agent.for_ranks` offers.
    """

    _role = "both"

    def __init__(self, cache: KVCache, **settings: Any) -> None:
        self._start_on_device(cache, settings, serves=True, pulls=True)

    @classmethod
    def for_ranks(cls, addresses: Iterable[str], **settings: Any) -> "Agent":
        """The agent of an engine's scheduler, over the addresses of its devices' Agents.

        It offers and holds for the whole engine, and answers for its health and stats.
        """
        agent = cls.__new__(cls)
        agent._start_over_ranks(addresses, settings, device=agent._device_of_this_process())
        return agent

    def _check_not_on_offer(self, order: Order) -> None:
        """Over ranks the offers are in another process, so the core asks there before it writes."""
        if self._ledger and self._ledger.open:
            blocks = order.overwrites()
            if mistake := self._loop.ask(lambda: self._node.why_not_writable(blocks)):
                raise InvalidArgumentError(mistake)

    def _check_not_being_pulled(self, tables: Tables) -> None:
        if not self._pulls:
            return
        block = self._writing.first_among(tables)
        if block is None:
            block = self._first_taken_from_a_pool(tables[0])
        if block is not None:
            raise InvalidArgumentError(
                f"blocks= has block {block}, which a pull is still writing to; wait for its result"
            )

    def _first_taken_from_a_pool(self, blocks: list[int]) -> int | None:
        """A pull from a pool has marked no blocks, since they were not known when it began."""
        for transfer in list(self._puller.transfers.values()):
            order = transfer.order
            if order.pool and (taken := set(blocks).intersection(order.tables[0])):
                return min(taken)
        return None


class PromptAgent(Offering):
    """The view that only offers: an engine's desk, and for an engine of one device, that too."""

    _role = "prompt"

    def __init__(self, cache: KVCache, **settings: Any) -> None:
        if isinstance(cache, KVCache) and cache.shard.world_size > 1:
            raise InvalidArgumentError(
                f"the cache is one of {cache.shard.world_size} shards; start a PromptRank on "
                "each, and then PromptAgent.for_ranks(addresses)"
            )
        self._start_on_device(cache, settings, serves=True, pulls=False)

    @classmethod
    def for_ranks(cls, addresses: Iterable[str], **settings: Any) -> "PromptAgent":
        """The desk of an engine of several devices, over the addresses of their PromptRanks.

        In the process of one of those, its offers wait for that device as a PromptAgent's do.
        """
        agent = cls.__new__(cls)
        agent._start_over_ranks(addresses, settings, device=agent._device_of_this_process())
        return agent


class PromptRank(Reporting):
    """The view that only lets others read one device. See `PromptAgent.for_ranks`."""

    _role = "rank"

    def __init__(self, cache: KVCache, **settings: Any) -> None:
        self._start_on_device(cache, settings, serves=True, pulls=False)


class DecodeAgent(Pulling):
    """The view that only pulls, for one device."""

    _role = "decode"

    def __init__(self, cache: KVCache, **settings: Any) -> None:
        self._start_on_device(cache, settings, serves=False, pulls=True)


class TicketHolder(Holding):
    """The view that only checks, holds and discards tickets, for a scheduler with no cache."""

    _role = "decode"

    def __init__(self, **settings: Any) -> None:
        self._start(settings, device="cpu", then=lambda: None)

    @classmethod
    def for_ranks(cls, addresses: Iterable[str], **settings: Any) -> "TicketHolder":
        """One that also answers for the health and stats of its engine's DecodeAgents."""
        holder = cls.__new__(cls)
        holder._start_over_ranks(addresses, settings, device="cpu")
        return holder
