"""vLLM's hooks. It builds this class once in the scheduler's process, and once in each worker."""

import logging
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    SupportsHMA,
)

import pdkv
from pdkv.integrations.vllm import layout, notices, options, parameters, versions
from pdkv.integrations.vllm.identity import Identity
from pdkv.integrations.vllm.loads import Limits, Loads
from pdkv.integrations.vllm.media import Media
from pdkv.integrations.vllm.media_guard import MediaGuard
from pdkv.integrations.vllm.messages import Handshake, Report, Step
from pdkv.integrations.vllm.metrics import Prometheus, Stats
from pdkv.integrations.vllm.offers import Offers
from pdkv.integrations.vllm.prompts import Prompts
from pdkv.integrations.vllm.proxy import Proxy
from pdkv.integrations.vllm.refusals import unsupported
from pdkv.integrations.vllm.worker import Worker

log = logging.getLogger("pdkv")


def _addresses(handshakes: dict[Any, Any]) -> list[str]:
    """vllm-ascend's keys have the rank of prefill context parallelism too, and sort as well."""
    if not all(isinstance(each, Handshake) for each in handshakes.values()):
        raise unsupported(
            "a place after another connector with a handshake, in this release's MultiConnector",
            'make it the first of "connectors"',
        )
    return [handshakes[key].address for key in sorted(handshakes)]


def _limits(config: Any, policy: pdkv.Policy, *, recomputes: bool) -> Limits:
    """A decode engine's, which it also says at start-up."""
    if not (cause := options.why_no_prefill(config)):
        if not recomputes:
            log.warning(
                "a pull that fails will fail its request, unless the outermost object of "
                '--kv-transfer-config has "kv_load_failure_policy": "recompute"; under '
                "MultiConnector, only that one counts"
            )
        return Limits()
    timeout = max(policy.pull_timeout, policy.max_hold)
    if recomputes:
        log.warning(
            'this engine must not prefill, since %s, but "kv_load_failure_policy": "recompute" '
            'defeats that: it prefills whatever is not loaded. Use "fail" in the outermost object '
            'of --kv-transfer-config, or set "local_prefill": true if a prefill is safe here',
            cause,
        )
        return Limits(pull_timeout=timeout)
    log.info(
        "this engine must not prefill, since %s; so a pull may take %g s, and a request whose KV "
        "is not loaded fails",
        cause,
        timeout,
    )
    drafts = getattr(config.speculative_config, "num_speculative_tokens", 0)
    return Limits(most_tokens=1 + drafts, pull_timeout=timeout)


class PdkvConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        if not log.hasHandlers():
            engine_log = logging.getLogger("vllm")
            log.handlers, log.level = list(engine_log.handlers), engine_log.level
        layout.check_config(vllm_config)
        self._settings = options.settings_of(vllm_config)
        self._prompts = Prompts.of(vllm_config, kv_cache_config)
        self._prompt_side = vllm_config.kv_transfer_config.is_kv_producer
        self._scheduler: Any = None
        if role == KVConnectorRole.SCHEDULER:
            self._scheduler = notices.scheduler_in_the_making()
        else:
            notices.check_workers()
        self._stats = Stats()
        self._ranks: list[str] = []
        self._side: Offers | Loads | None = None
        self._identity: Identity | None = None
        self._proxy: Proxy | None = None
        self._worker: Worker | None = None
        self._report = Report()

    def shutdown(self) -> None:
        if self._proxy:
            self._proxy.close()
        if part := self._side or self._worker:
            part.agent.close()

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        return versions.registered_access()

    # In the scheduler

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Any]) -> None:
        """vllm-ascend calls this again after a fault, with the same workers."""
        config, ranks = self._vllm_config, _addresses(metadata)
        if self._side:
            if ranks != self._ranks:
                raise unsupported("workers that are replaced in a running engine", "restart it")
            return
        self._ranks = ranks
        settings = self._settings.for_engine(config.parallel_config.data_parallel_index)
        identity = self._identity = Identity(config, self._settings, self._scheduler)
        media = Media(config, identity.media_processing, hashed=self._prompts.hashes_media)
        if self._prompt_side:
            desk = pdkv.PromptAgent.for_ranks(ranks, **settings)
            self._side = Offers(desk, self._prompts, self._stats, identity, media, self._scheduler)
        else:
            holder = pdkv.TicketHolder.for_ranks(ranks, **settings)
            self._side = self._loads(holder, identity, media)
        identity.show_in(self._side.agent)
        log.info("pdkv's control port is %s", self._side.agent.address)

    def _loads(self, holder: pdkv.TicketHolder, identity: Identity, media: Media) -> Loads:
        scheduler = self._scheduler
        # Under MultiConnector, only the scheduler has the policy that counts.
        recomputes = scheduler.recompute_kv_load_failures
        if not (versions.FAILS_REQUESTS or self._prompts.divisible):
            versions.take_requests_for_blocks(scheduler)
        limits = _limits(self._vllm_config, self._settings.policy, recomputes=recomputes)
        proxy = self._proxy = Proxy(holder, self._settings)
        guard = MediaGuard(holder, media, self._stats, identity, proxy, scheduler)
        return Loads(holder, self._prompts, self._stats, identity, guard, limits, proxy, scheduler)

    def on_new_request(self, request: Any) -> None:
        assert self._side and self._identity
        self._identity.refresh_for(request)  # even with no ticket, it may hit or fill the caches
        self._side.arrive(request)
        self._identity.old_results.avoid_in(request)  # last, since it changes the media's keys

    def may_load_async(self, request: Any) -> bool:
        """From 0.35 on, such a request may start to load while the running batch is full."""
        return isinstance(self._side, Loads) and self._side.may_load(request.request_id)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if not isinstance(self._side, Loads):
            return 0, False
        count = self._side.match(request, num_computed_tokens)
        return count, bool(count)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        """vLLM leaves the new blocks of these groups alone, where its zeroing could race a pull."""
        return tuple(group.index for group in self._prompts.groups)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        assert self._side
        self._side.allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        assert self._side
        return self._side.step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        report = connector_output.kv_connector_worker_meta or Report()
        if report.loaded_weights:
            assert self._identity
            self._identity.unsettle()
        if isinstance(self._side, Loads):
            self._side.hear(report.loads, connector_output.finished_recving or set())
        elif self._side and report.step:
            self._side.hear(report.step)

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        """MultiConnector calls this if another of its children cannot have several groups."""
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        if isinstance(self._side, Offers):
            return self._side.finish(request, block_ids)
        assert self._side
        self._side.finish(request)
        return False, None

    def reset_cache(self) -> bool:
        """No offer or ticket from before this loads, and no running load is kept."""
        assert self._identity
        self._identity.reset()
        return True

    # In a worker

    @property
    def supports_transfer_polling(self) -> bool:
        """From 0.35 on, the worker then looks for loads that have ended while a step runs."""
        return not self._prompt_side

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        cache = layout.cache_of(self._vllm_config, self._kv_cache_config, kv_caches)
        settings = options.with_endpoints(self._settings, self._vllm_config)
        self._worker = Worker(cache, settings, self._prompts, prompt_side=self._prompt_side)

    def get_handshake_metadata(self) -> Handshake:
        assert self._worker
        return Handshake(self._worker.agent.address)

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        """The first hook of a step that follows all other use of newly allocated blocks."""
        super().bind_connector_metadata(connector_metadata)
        assert self._worker
        self._worker.start(connector_metadata)
        self._report.step = connector_metadata.number

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """From 0.32 on this follows the forward pass, which a load would then have to wait for."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only after its load has ended."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """The decode side reads the blocks where they are."""

    def wait_for_save(self) -> None:
        """The step's output leaves after this, even where its report was taken before."""
        assert self._worker
        self._worker.wait_for_offered_kv(drafts=bool(self._vllm_config.speculative_config))

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        assert self._worker
        released, loaded = self._worker.poll(finished_req_ids)
        self._report.loads += loaded
        return released, {each.request_id for each in loaded}

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        assert self._worker
        sent, received = self.get_finished(finished_req_ids)
        return versions.transfer_results(sent, received, self._worker.take_failed_requests())

    def get_block_ids_with_load_errors(self) -> set[Any]:
        assert self._worker
        failed = set() if versions.FAILS_REQUESTS else self._worker.take_failed_requests()
        return {*self._worker.take_bad_blocks(), *failed}

    def build_connector_worker_meta(self) -> Report | None:
        report, self._report = self._report, Report()
        report.loaded_weights = parameters.loaded_between_rpcs(self._vllm_config)
        return report if report.loads or report.step or report.loaded_weights else None

    # In both, and in the API server

    def get_kv_connector_stats(self) -> Stats:
        """A worker's are empty, but 0.23 asks the scheduler only if a worker has sent some."""
        return self._stats.take()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any) -> Prometheus:
        return Prometheus(*args)
