"""Starts pdkv's agents in one scheduler process, for every role that its server may take.

A server that may switch roles has `pdkv.Agent`s, which offer and pull, and keeps them for life. It
could close one role's agents and start the other's instead, since the library may be started again
after it was finalized. But SGLang cannot undo a switch that fails half-way, and that way has much
that can fail: finalizing waits for as long as a frozen peer holds a call, and the ports and the
staging memory must be won again, on every rank. An operator's drain would be forgotten too. Agents
that stay cost a second staging area.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import pdkv
from pdkv.integrations.sglang.options import BOTH, DECODE, PREFILL, Roles
from pdkv.integrations.sglang.rank import SchedulerRank
from pdkv.integrations.sglang.stages import engine_cache


class _Classes(NamedTuple):
    alone: Callable[..., Any]  # for an engine of one device
    on_rank: Callable[..., Any]  # otherwise this is on each device,
    over_ranks: Callable[..., Any]  # and this beside the first


_CLASSES = {
    PREFILL: _Classes(pdkv.PromptAgent, pdkv.PromptRank, pdkv.PromptAgent.for_ranks),
    DECODE: _Classes(pdkv.DecodeAgent, pdkv.DecodeAgent, pdkv.TicketHolder.for_ranks),
    BOTH: _Classes(pdkv.Agent, pdkv.Agent, pdkv.Agent.for_ranks),
}


class Agents:
    """`device` has this rank's cache, and `engine` answers for all the ranks of its engine.

    Only the first rank has an `engine`. If there is no other rank, the two are the same agent.
    Every rank must make these at the same time.
    """

    def __init__(self, rank: SchedulerRank, roles: Roles, bootstrap_port: int) -> None:
        settings = rank.settings
        place = rank.place
        classes = _CLASSES[roles]
        if "prefill" in roles:
            cache = engine_cache(rank)
            of_engine = _of_offering_engine(rank, bootstrap_port)
        else:
            cache = rank.pools.cache()
            of_engine = settings.for_engine(place.engine)
        self._gather = rank.gather
        self._over_ranks = None
        if place.is_alone:
            self.device = classes.alone(cache, **of_engine)
        else:
            self.device = classes.on_rank(cache, **settings.for_rank())
            addresses = rank.gather_engine(self.device.address)
            if place.is_first:
                self._over_ranks = classes.over_ranks(addresses, **of_engine)
        self.engine = self.device if place.is_alone else self._over_ranks
        if "prefill" in roles and place.engines > 1:
            # Whole replicas gather each by itself, but they are all on one host.
            front = rank.gather_server(f"{settings.host}:{bootstrap_port}")[0]
            if self.engine and place.engine:
                self.engine.list_at(front)
        if self.engine:
            rank.weights.show_in(self.engine.show_weights)

    def sleep(self) -> None:
        if self._over_ranks:
            self._over_ranks.sleep()
        self.device.sleep()

    def wake(self) -> None:
        self.device.wake()
        # This stage's devices wake before the agent over them. Later stages cannot, so `Sender`
        # waits for those.
        self._gather(None)
        if self._over_ranks:
            self._over_ranks.wake()

    def close(self) -> None:
        if self._over_ranks:
            self._over_ranks.close()
        self.device.close()


def _of_offering_engine(rank: SchedulerRank, bootstrap_port: int) -> dict[str, Any]:
    """The first engine listens on the bootstrap port, and the others on any."""
    listen = rank.settings.listen
    if listen.port not in (0, bootstrap_port):
        raise pdkv.InvalidArgumentError(
            f"PDKV_LISTEN has port {listen.port}, but a server that prefills, or may switch to "
            f"that, listens on --disaggregation-bootstrap-port, which is {bootstrap_port}; make "
            "them equal"
        )
    arguments = rank.settings.for_rank()
    if rank.place.engine == 0:
        arguments["listen"] = f"{listen.host}:{bootstrap_port}"
    return arguments
