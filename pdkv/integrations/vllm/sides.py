"""The connector in an engine's scheduler: the parts that its role needs, over one agent.

`Offers` serves prefills, `Loads` pulls, and `Kept` keeps finished requests on offer. In an engine
that has several of these, each request's `kv_transfer_params` say which it is for.
"""

import logging
from collections.abc import Sequence
from typing import Any

import pdkv
from pdkv.integrations.refusals import unsupported
from pdkv.integrations.vllm import old_schedulers, options
from pdkv.integrations.vllm.identity import Identity, RequestFilter
from pdkv.integrations.vllm.kept import Kept
from pdkv.integrations.vllm.loads import Loads
from pdkv.integrations.vllm.media import Media
from pdkv.integrations.vllm.messages import Handshake, Step, StepOutcome
from pdkv.integrations.vllm.metrics import ConnectorStats
from pdkv.integrations.vllm.offers import Offers
from pdkv.integrations.vllm.prompts import Prompts, transfer_param
from pdkv.integrations.vllm.proxy import Proxy
from pdkv.integrations.vllm.reuse import Reuse
from pdkv.integrations.vllm.roles import Role
from pdkv.integrations.vllm.sleep import Sleep
from pdkv.integrations.vllm.standstill import Standstill
from pdkv.integrations.vllm.traces import Traces

log = logging.getLogger("pdkv")

_Agent = pdkv.Agent | pdkv.PromptAgent | pdkv.TicketHolder


def _start_agent(role: Role, addresses: list[str], settings: dict[str, Any]) -> _Agent:
    if role.offers and role.pulls:
        return pdkv.Agent.for_ranks(addresses, **settings)
    if role.offers:
        return pdkv.PromptAgent.for_ranks(addresses, **settings)
    return pdkv.TicketHolder.for_ranks(addresses, **settings)


class Sides:
    """`workers` are in the order of their ranks."""

    def __init__(
        self,
        config: Any,
        scheduler: Any,
        role: Role,
        settings: pdkv.Settings,
        prompts: Prompts,
        stats: ConnectorStats,
        workers: list[Handshake],
    ) -> None:
        if role.keep_seconds and any(each.is_quantised for each in workers):
            log.warning(
                "this engine keeps no KV for a chat's next turn: its cache is int8, which cannot "
                "fill a prompt engine's floats"
            )
            role = role.keeping_nothing()
        if role.reuses and old_schedulers.cannot_load(scheduler):
            if role.decodes:
                what = f"kv_both here, since {old_schedulers.CANNOT_LOAD_STATE}"
                raise unsupported(what, "use vLLM's own scheduler, or turn prefix caching off")
            log.warning("this engine reuses no KV: %s", old_schedulers.CANNOT_LOAD_STATE)
        limits = options.prefill_limits(
            config,
            role,
            settings.policy,
            # Under MultiConnector, this connector's own failure policy does not count.
            recomputes=scheduler.recompute_kv_load_failures,
            has_nz_order=any(each.has_nz_order for each in workers),
        )
        identity = Identity(config, settings, scheduler)
        identity.on_change = self._forget
        media = Media(config, identity.media_processing, hashed=prompts.hashes_media)
        own_settings = settings.for_engine(config.parallel_config.data_parallel_index)
        addresses = [each.address for each in workers]
        agent = _start_agent(role, addresses, own_settings)
        agent.show_role(role.name)
        identity.show_in(agent)

        self.agent = agent
        self.identity = identity
        self.offers: Offers | None = None
        self.loads: Loads | None = None
        self.kept: Kept | None = None
        self._reuses = role.reuses
        self._traces = Traces() if config.observability_config.otlp_traces_endpoint else None
        self._proxy: Proxy | None = None
        self._standstill: Standstill | None = None
        if role.prefills:
            assert not isinstance(agent, pdkv.TicketHolder)
            self.offers = Offers(agent, prompts, stats, identity, media, scheduler)
        reuse = None
        if role.reuses:
            assert isinstance(agent, pdkv.Agent)
            reuse = Reuse(agent, prompts, stats, identity, scheduler, least=role.least_reused)
        if role.pulls:
            assert not isinstance(agent, pdkv.PromptAgent)
            proxy = Proxy(agent, settings, insists=not limits.computes_rest)
            self._proxy = proxy
            self.loads = Loads(
                agent, prompts, stats, identity, media, limits, proxy, reuse, scheduler
            )
            if role.prefills:
                self._standstill = Standstill(scheduler, self.loads)
        if role.keep_seconds:
            assert isinstance(agent, pdkv.Agent)
            self.kept = Kept(agent, prompts, stats, identity, scheduler, seconds=role.keep_seconds)
        self.sleep = Sleep(
            scheduler,
            agent,
            identity,
            ranks=addresses,
            offers=self.offers,
            loads=self.loads,
            grace=settings.policy.pull_timeout,
        )

    def close(self) -> None:
        if self._proxy:
            self._proxy.close()
        self.agent.close()

    def _is_prefill(self, request: Any) -> bool:
        return bool(self.offers and transfer_param(request, "do_remote_decode"))

    def arrive(self, request: Any) -> None:
        if self._traces:
            self._traces.arrive(request)
        # Even a request with no ticket hits and fills vLLM's caches, which must be up to date.
        self.identity.refresh_for(request)
        is_prefill = self._is_prefill(request)
        if self.offers and is_prefill:
            self.offers.arrive(request)  # first, since it may shorten the prompt
        if self.loads:
            self.loads.arrive(request, is_prefill=is_prefill)
        if self.kept and request.kv_transfer_params and not is_prefill:
            self.kept.arrive(request)
        # This comes last, since it changes the keys of the media, which the others compare.
        self.identity.old_results.avoid_in(request)

    def match(self, request: Any, hit: int) -> int | None:
        """How many tokens can be loaded after the local `hit`. None means to ask again later."""
        if self.sleep.unmapped:  # 0.23 resumes its scheduler when only the weights have woken
            return None
        return self.loads.match(request, hit) if self.loads else 0

    def allocated(self, request: Any, blocks: Any, num_tokens: int) -> None:
        if self.offers:
            self.offers.allocated(request)
        if self.loads:
            self.loads.allocated(request, blocks, num_tokens)

    def next_step(self, plan: Any) -> Step:
        self.sleep.on_step()
        step = self.loads.next_step() if self.loads else Step()
        if self.offers:
            self.offers.add_to_step(step, plan)
        if self.kept:
            self.kept.next_step(plan)
        if not isinstance(self.agent, pdkv.TicketHolder):
            for released in self.agent.released():
                if not (self.kept and self.kept.on_released(released)):
                    assert self.offers
                    self.offers.on_released(released, step)
        if self._standstill:
            self._standstill.on_step_planned(plan, frees_blocks=bool(step.released))
        return step

    def on_step_ended(self, outcome: StepOutcome, loaded_on_every_rank: set[str]) -> None:
        if outcome.loaded_weights:
            self.identity.unsettle()
        if self.loads:
            self.loads.on_loads_ended(outcome.loads, loaded_on_every_rank)
        if self.offers and outcome.written_step:
            self.offers.on_step_written(outcome.written_step)

    def finish(
        self, request: Any, blocks: Sequence[list[int]]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Whether vLLM must keep the request's blocks, and the parameters for its answer."""
        if self._traces:
            self._traces.finish(request)
        if self.loads:
            self.loads.finish(request)
        if self.offers and self._is_prefill(request):
            on_offer, parameters = self.offers.finish(request, blocks)
            if self._reuses and not parameters:
                # Given none, vLLM's proxy for chats would pass this request's own parameters on.
                # An engine of both roles would then take the request for a prefill again.
                parameters = {"do_remote_prefill": False, "do_remote_decode": False}
            return on_offer, parameters
        if self.kept and (ticket := self.kept.finish(request, blocks)):
            flags = {"do_remote_prefill": False, "do_remote_decode": True}
            return False, flags | {"pdkv": ticket.to_dict()}
        return False, None

    def _forget(self, affected: RequestFilter) -> None:
        for part in (self.offers, self.loads, self.kept):
            if part:
                part.forget(affected)
