"""A scheduler's watch over the ranks of its engine."""

from collections.abc import Callable, Sequence

from pdkv.control.messages import Hello, Inspect, RankInfo, Report, Welcome, outcome_of
from pdkv.core.links.link import MISSED_HEARTBEATS
from pdkv.core.links.owner import unreached
from pdkv.core.runtime.kernel import Signal
from pdkv.core.runtime.runtime import Context
from pdkv.status import Outcome, Status

_ABSENT = ("sleeping", "dead")


class Roster:
    def __init__(self, context: Context, addresses: Sequence[str]) -> None:
        self.addresses = tuple(addresses)
        self.reports: dict[str, Report] = {}  # the latest of each rank
        self.missing: dict[str, str] = {}  # and why
        self._context = context
        self._missed = dict.fromkeys(addresses, 0)
        self._alarm: Signal[None] = Signal(context)

    def on_unreachable(self, address: str) -> None:
        if address in self._missed and address not in self.missing:
            self._alarm.set(None)

    async def watch(self, after_each_round: Callable[[], object], until: Signal[Outcome]) -> None:
        context = self._context
        while not until.done:
            self._alarm = Signal(context)
            await self.call()
            after_each_round()
            await context.wait(self._alarm, until, seconds=context.policy.heartbeat)

    async def call(self) -> None:
        """Ask every rank how it is."""
        context = self._context
        replies = await context.all_of(context.request(at, Inspect()) for at in self.addresses)
        for address, reply in zip(self.addresses, replies, strict=True):
            outcome = outcome_of(reply, Report)
            silent = outcome.status is Status.WAIT_PROC_TIMEOUT
            self._missed[address] = self._missed[address] + 1 if silent else 0
            if isinstance(reply, Report):
                self.reports[address] = reply
                if reply.health.reason in _ABSENT:
                    self.missing[address] = reply.health.message
                else:
                    self.missing.pop(address, None)
            elif not silent or self._missed[address] >= MISSED_HEARTBEATS:
                self.missing[address] = outcome.message

    def has_lost_any_of(self, ranks: Sequence[RankInfo]) -> bool:
        present = {report.incarnation for report in self.reports.values()}
        return bool(self.missing) or any(f"{rank.cluster:x}" not in present for rank in ranks)

    async def muster(self) -> list[RankInfo] | Outcome:
        """Greet every prompt rank, and check that together they make one engine."""
        context = self._context
        replies = await context.all_of(context.request(at, Hello()) for at in self.addresses)
        ranks: dict[int, RankInfo] = {}
        for address, reply in zip(self.addresses, replies, strict=True):
            if not isinstance(reply, Welcome):
                status, message = unreached(outcome_of(reply, Welcome))
                return Outcome(status, f"rank at {address}: {message}")
            if reply.incarnation or len(reply.ranks) != 1:
                return Outcome(Status.PARAM_INVALID, f"{address} is not a PromptRank")
            (rank,) = reply.ranks
            layout, first = rank.layout, next(iter(ranks.values()), rank).layout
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
            for field in ("block_size", "model"):
                if getattr(layout, field) != getattr(first, field):
                    return Outcome(
                        Status.CACHE_INCOMPATIBLE,
                        f"{field} differs: {getattr(layout, field)!r} on rank {layout.rank}, "
                        f"{getattr(first, field)!r} on rank {first.rank}",
                    )
            ranks[layout.rank] = rank
        return [ranks[number] for number in sorted(ranks)]
