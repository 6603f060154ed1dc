"""A scheduler's watch over its engine's ranks: whether each is there, and how it is."""

from collections.abc import Callable, Sequence

from pdkv.cache.layout import Layout
from pdkv.core.kernel import Signal
from pdkv.core.runtime import Runtime
from pdkv.core.watch import SILENT, Watch, unreached
from pdkv.status import Outcome, Status
from pdkv.wire.messages import Hello, Inspect, Inspected, RankInfo, Welcome, outcome_of

_ABSENT = ("sleeping", "dead")


def _common(layout: Layout) -> dict[str, object]:
    """What every rank of an engine must say alike."""
    return {
        "block_size": layout.block_size,
        "model": layout.model,
        "the list of groups": [group.kind for group in layout.cache_groups],
    }


class Roster:
    """`question` tells each rank of its scheduler."""

    def __init__(self, runtime: Runtime, addresses: Sequence[str], question: Inspect) -> None:
        self.addresses = tuple(addresses)
        self.answers: dict[str, Inspected] = {}  # the latest of each rank
        self.missing: dict[str, str] = {}  # by address, why each cannot serve
        self._gone: set[str] = set()  # those of them that are more than silent
        self._runtime = runtime
        self._watches = [Watch(runtime, address, question) for address in addresses]
        self._ask_now: Signal[None] = Signal(runtime)

    def on_unreachable(self, address: str) -> None:
        if address in self.addresses and address not in self.missing:
            self._ask_now.set(None)

    async def watch(self, after_each_round: Callable[[], object], until: Signal[Outcome]) -> None:
        while not until.done:
            self._ask_now = Signal(self._runtime)
            await self.ask_all()
            after_each_round()
            await self._runtime.wait(self._ask_now, until, seconds=self._runtime.policy.heartbeat)

    async def ask_all(self) -> None:
        """Ask every rank how it is."""
        runtime = self._runtime
        replies = await runtime.all_of(runtime.spawn(each.ask()) for each in self._watches)
        for address, reply in zip(self.addresses, replies, strict=True):
            if isinstance(reply, Inspected):
                self.answers[address] = reply
                if reply.health.reason in _ABSENT:
                    self.missing[address] = reply.health.message
                    self._gone.add(address)
                else:
                    self.missing.pop(address, None)
                    self._gone.discard(address)
            elif reply:
                status, self.missing[address] = outcome_of(reply, Inspected)
                if status not in SILENT:
                    self._gone.add(address)

    def has_lost_any_of(self, ranks: Sequence[RankInfo]) -> bool:
        """Whether the KV of any is gone. A rank that is only silent may be back with all of it."""
        present = {answer.incarnation for answer in self.answers.values()}
        return bool(self._gone) or any(f"{rank.cluster:x}" not in present for rank in ranks)

    async def greet(self) -> list[RankInfo] | Outcome:
        """Greet every prompt rank, and check that together they make one engine."""
        runtime = self._runtime
        replies = await runtime.all_of(runtime.requests.send(at, Hello()) for at in self.addresses)
        ranks: dict[int, RankInfo] = {}
        for address, reply in zip(self.addresses, replies, strict=True):
            if not isinstance(reply, Welcome):
                status, message = unreached(outcome_of(reply, Welcome))
                return Outcome(status, f"rank at {address}: {message}")
            if not reply.joins or len(reply.ranks) != 1:
                return Outcome(Status.PARAM_INVALID, f"{address} is not a PromptRank")
            (rank,) = reply.ranks
            layout = rank.layout
            first = next(iter(ranks.values()), rank).layout
            if twin := ranks.get(layout.rank):
                return Outcome(
                    Status.CACHE_KEY_ALREADY_EXIST,
                    f"{twin.address} and {address} both say that they are rank {layout.rank}; "
                    "give each cache its own Shard",
                )
            if layout.world_size != len(self.addresses):
                return Outcome(
                    Status.PARAM_INVALID,
                    f"{address} has a world_size of {layout.world_size}, but "
                    f"{len(self.addresses)} ranks were given",
                )
            for field, here in _common(layout).items():
                there = _common(first)[field]
                if here != there:
                    return Outcome(
                        Status.CACHE_INCOMPATIBLE,
                        f"{field} differs: {here!r} on rank {layout.rank}, "
                        f"{there!r} on rank {first.rank}",
                    )
            ranks[layout.rank] = rank
        return [ranks[number] for number in sorted(ranks)]
