"""In a prompt engine's scheduler: lets a prefill start from KV that another engine has.

The ticket is that of a chat's last turn (`kept.py`), or of another prompt engine's prefill. Its
tokens may part from this prompt's anywhere. vLLM must know the length of a load before it gives
blocks to the request, so the ticket's engine is asked as the request arrives. `Loads` then loads
the answer as it would a prefill's KV, except that a request can always do without it.

Such a ticket has often lapsed, or is for an edited history. So a miss is counted, but is no fault.
"""

import logging
import math
import time
from typing import Any

import pdkv
from pdkv.integrations.vllm import finished, old_schedulers, versions
from pdkv.integrations.vllm.arrivals import Wanted
from pdkv.integrations.vllm.identity import Identity
from pdkv.integrations.vllm.metrics import ConnectorStats
from pdkv.integrations.vllm.prompts import Label, Prompts, transfer_param
from pdkv.integrations.vllm.tickets import Tickets

log = logging.getLogger("pdkv")

# For how many seconds after a request's arrival the scheduler waits for the answer. It usually
# takes less, and a request that misses a step of a prompt engine waits a hundred times as long.
_PATIENCE = 0.01
# vLLM adds this to the parameters that come with a ticket. It is for the ticket's own prompt.
_POSITION_OFFSET = "mrope_position_delta"
_SPLIT = "_mamba_block_aligned_split"  # a private method of the scheduler


class Reuse:
    """`least` is the number of tokens that a load must save."""

    def __init__(
        self,
        agent: pdkv.Agent,
        prompts: Prompts,
        stats: ConnectorStats,
        identity: Identity,
        scheduler: Any,
        *,
        least: float,
    ) -> None:
        self.least = least
        self._agent = agent
        self._prompts = prompts
        self._stats = stats
        self._identity = identity
        self._is_causal = finished.is_causal(scheduler, prompts)
        self._cannot_load = old_schedulers.cannot_load(scheduler)
        self._block_size = math.lcm(*(each.block_size for each in prompts.groups if not each.state))
        if any(group.state for group in prompts.groups):
            _stop_at_the_next_edge(scheduler)

    def admit(self, request: Any, tickets: Tickets) -> Wanted | None:
        """Ask how much of its ticket the request can use. It uses that ticket from now on."""
        given = transfer_param(request, "pdkv")
        if given is None:
            return None
        request.kv_transfer_params.pop(_POSITION_OFFSET, None)
        try:
            ticket = pdkv.Ticket.from_dict(given)
        except pdkv.InvalidArgumentError as error:
            log.warning("request %r pulls nothing: %s", request.request_id[:200], error)
            self.count(request, "missed")
            return None
        if ticket.address == self._agent.address:
            self.count(request, "needless", "its ticket is this engine's own")
        elif obstacle := self._obstacle(request):
            self.count(request, "missed", obstacle)
        else:
            tickets.use_and_hold(ticket)
            return self._ask(request, ticket)
        tickets.give_back_if_unused(ticket)
        return None

    def _obstacle(self, request: Any) -> str | None:
        if not self._is_causal:
            return "the model's KV of a token depends on where the prompt ends"
        if self._cannot_load:
            return old_schedulers.CANNOT_LOAD_STATE
        if self._identity.in_update:
            return "it came while the engine was paused for new weights"
        return self._prompts.obstacle(request)

    def _ask(self, request: Any, ticket: pdkv.Ticket) -> Wanted:
        label, identity = Label.of(request), self._identity.of(request)
        most = max(0, request.num_prompt_tokens - self._prompts.left_out)
        match = self._agent.match_prefix(
            ticket,
            tokens=label.tokens(versions.prompt_tokens(request))[:most],
            block_size=self._block_size,
            context=label.context,
            identity=identity,
        )
        wait_until = time.monotonic() + _PATIENCE
        return Wanted(request, ticket, identity, label, match=match, wait_until=wait_until)

    def count_unused(self, wanted: Wanted) -> None:
        """The request runs with no load."""
        match = wanted.match
        assert match
        if not match.done():
            self.count(wanted.request, "missed", "its ticket's engine has not answered")
        elif match.result():
            self.count(wanted.request, "needless", "its ticket would save too little")
        else:
            self.count(wanted.request, "missed", match.why)

    def count(self, request: Any, outcome: str, why: str = "") -> None:
        self._stats.add("reuse_tickets", label=outcome)
        if why:
            log.debug("request %r reuses no other engine's KV: %s", request.request_id[:200], why)


def _stop_at_the_next_edge(scheduler: Any) -> None:
    """Make the first chunk after a load end with the block in which the load has ended.

    vLLM caches each block of a state as the state at that block's edge. But a loaded state may be
    from inside its block, and a chunk that crosses the edge would leave it there as it is. Some
    releases of vLLM see to this themselves, for some models.
    """
    split = getattr(scheduler, _SPLIT)
    size = scheduler.cache_config.block_size

    def split_at_the_edge(request: Any, tokens: int, *hits: int) -> int:
        start = request.num_computed_tokens + sum(hits)
        to_the_edge = -start % size
        may_have_loaded = transfer_param(request, "pdkv") is not None
        if may_have_loaded and start < request.num_prompt_tokens and 0 < to_the_edge <= tokens:
            return int(to_the_edge)
        return int(split(request, tokens, *hits))

    setattr(scheduler, _SPLIT, split_at_the_edge)
