"""vLLM's hooks. vLLM builds this class once in the scheduler's process, and once in each worker.

The scheduler's instance decides what is offered and loaded, in `Sides`. A worker's instance holds
the agent of one device, in `Worker`. The two talk only through what vLLM carries for them, which is
in `messages.py`.
"""

import logging
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    SupportsHMA,
)

from pdkv.integrations.refusals import unsupported
from pdkv.integrations.vllm import (
    decode_forms,
    layout,
    notices,
    options,
    parameters,
    releases,
    versions,
)
from pdkv.integrations.vllm.hits import forbid_divergent_hits
from pdkv.integrations.vllm.messages import Handshake, Step, StepOutcome
from pdkv.integrations.vllm.metrics import ConnectorStats, Prometheus
from pdkv.integrations.vllm.prompts import Prompts
from pdkv.integrations.vllm.roles import Role
from pdkv.integrations.vllm.sides import Sides
from pdkv.integrations.vllm.worker import Worker

log = logging.getLogger("pdkv")


def _by_rank(handshakes: dict[Any, Any]) -> list[Handshake]:
    """The workers' handshakes, in the order of their ranks.

    vLLM's keys are tuples of a pipeline stage and a tensor-parallel rank. vllm-ascend's also have
    the rank of prefill context parallelism. Both kinds sort into the order of the ranks.
    """
    if not all(isinstance(each, Handshake) for each in handshakes.values()):
        raise unsupported(
            "a place after another connector with a handshake, in this release's MultiConnector",
            'make it the first of "connectors"',
        )
    return [handshakes[key] for key in sorted(handshakes)]


def _log_as_vllm_does() -> None:
    if not log.hasHandlers():
        engine_log = logging.getLogger("vllm")
        log.handlers = list(engine_log.handlers)
        log.level = engine_log.level


class PdkvConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log_as_vllm_does()
        releases.check_classes(vllm_config, in_worker=role == KVConnectorRole.WORKER)
        layout.check_config(vllm_config)
        self._settings = options.settings_of(vllm_config)
        self._prompts = Prompts.of(vllm_config, kv_cache_config)
        self._kv_role = Role.of(vllm_config)
        self._stats = ConnectorStats()

        # In the scheduler. All but the first are set once the workers have sent their addresses.
        self._scheduler: Any = None
        self._ranks: list[Handshake] = []
        self._sides: Sides | None = None

        # In a worker
        self._worker: Worker | None = None
        self._handshake: Handshake | None = None
        self._outcome = StepOutcome()

        if role == KVConnectorRole.SCHEDULER:
            self._scheduler = notices.scheduler_in_the_making()
        else:
            releases.check_layers(vllm_config)

    def shutdown(self) -> None:
        if self._sides:
            self._sides.close()
        if self._worker:
            self._worker.agent.close()

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        return versions.registered_access()

    # In the scheduler

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Any]) -> None:
        """Start the scheduler's agent, over the workers' agents."""
        releases.check_scheduler(self._scheduler)
        ranks = _by_rank(metadata)
        if self._sides:  # vllm-ascend repeats the handshake after a fault, with the same workers
            if ranks != self._ranks:
                raise unsupported("workers that are replaced in a running engine", "restart it")
            return
        self._ranks = ranks
        forbid_divergent_hits(self._scheduler)
        self._sides = Sides(
            self._vllm_config,
            self._scheduler,
            self._kv_role,
            self._settings,
            self._prompts,
            self._stats,
            ranks,
        )
        log.info("pdkv's control port is %s", self._sides.agent.address)

    def on_new_request(self, request: Any) -> None:
        assert self._sides
        self._sides.arrive(request)

    def may_load_async(self, request: Any) -> bool:
        """From 0.34 on, vLLM lets such a request start to load while the running batch is full."""
        assert self._sides
        return bool(self._sides.loads and self._sides.loads.may_load(request.request_id))

    @property
    def has_unordered_loads(self) -> bool:
        """From 0.36 on, this keeps a block from a load until its last owner's steps have ended."""
        return self._kv_role.pulls

    @property
    def supports_divergent_local_hybrid_hits(self) -> bool:
        """From 0.32 on, this makes vLLM take a request's prefix hit from `hits.py`."""
        return versions.since(0, 32)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        assert self._sides
        count = self._sides.match(request, num_computed_tokens)
        loads_in_the_background = bool(count)
        return count, loads_in_the_background

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        """The groups whose new blocks vLLM must not zero, since that could race with a pull."""
        return tuple(group.index for group in self._prompts.groups)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        assert self._sides
        self._sides.allocated(request, blocks, num_external_tokens)

    def get_external_cache_hit_sources(
        self, request: Any, num_external_tokens: int
    ) -> dict[Any, int]:
        """From 0.32 on, vLLM's own metrics say where loaded tokens have come from."""
        return {versions.from_a_peer(): num_external_tokens} if num_external_tokens else {}

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        assert self._sides
        return self._sides.next_step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        assert self._sides
        outcome = connector_output.kv_connector_worker_meta or StepOutcome()
        self._sides.on_step_ended(outcome, connector_output.finished_recving or set())

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        """MultiConnector uses this hook if another of its children cannot have several groups."""
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        assert self._sides
        return self._sides.finish(request, block_ids)

    def reset_cache(self) -> bool:
        """Revoke every offer, give back every ticket, and keep nothing of the loads that run."""
        assert self._sides
        self._sides.identity.reset()
        return True

    # In a worker

    @property
    def supports_transfer_polling(self) -> bool:
        """From 0.35 on, this makes vLLM look for loads that have ended while a step runs.

        In an engine that prefills, it could then send a `StepOutcome` before its KV is written.
        """
        return not self._kv_role.prefills

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        cache = layout.cache_of(self._vllm_config, self._kv_cache_config, kv_caches)
        settings = options.with_endpoints(self._settings, self._vllm_config)
        is_quantised = decode_forms.is_quantised(self._vllm_config)
        role = self._kv_role.keeping_nothing() if is_quantised else self._kv_role
        self._worker = Worker(cache, settings, role)
        self._handshake = Handshake(
            self._worker.agent.address,
            has_nz_order=layout.has_nz_order(cache),
            is_quantised=is_quantised,
        )

    def get_handshake_metadata(self) -> Handshake:
        assert self._handshake
        return self._handshake

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        """Start the step's loads.

        This is the earliest hook of a step at which vLLM has queued all its own work on the blocks
        that it has just allocated.
        """
        super().bind_connector_metadata(connector_metadata)
        assert self._worker
        self._worker.start(connector_metadata)
        self._outcome.written_step = connector_metadata.number

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Loads do not start here: from 0.32 on, they would then wait for the forward pass."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """There is nothing to wait for, since a request runs only after its load has ended."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """There is nothing to save, since the decode side reads the blocks where they are."""

    def wait_for_save(self) -> None:
        """Wait until the KV that this step adds to an offer is written.

        vLLM may take the `StepOutcome` before this hook, but it sends it only afterwards.
        """
        assert self._worker
        self._worker.wait_for_offered_kv(drafts=bool(self._vllm_config.speculative_config))

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        assert self._worker
        loads = self._worker.take_ended_loads(finished_req_ids)
        self._outcome.loads += loads
        return self._worker.take_released(), {each.request_id for each in loads}

    def build_connector_worker_meta(self) -> StepOutcome | None:
        outcome = self._outcome
        self._outcome = StepOutcome()
        outcome.loaded_weights = parameters.loaded_between_rpcs(self._vllm_config)
        if outcome.loads or outcome.written_step or outcome.loaded_weights:
            return outcome
        return None

    # In both, and in the API server

    def get_kv_connector_stats(self) -> ConnectorStats:
        """The samples since vLLM last asked.

        A worker has none. It still answers with empty stats and not with None, since 0.23 asks the
        scheduler's instance only if a worker has answered.
        """
        return self._stats.take()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> ConnectorStats:
        return ConnectorStats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any) -> Prometheus:
        return Prometheus(*args)
