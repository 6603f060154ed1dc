"""vLLM's hooks. It builds this class once in the scheduler's process, and once in each worker."""

import logging
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

import pdkv
from pdkv.integrations.vllm import layout, versions
from pdkv.integrations.vllm.identity import Identity
from pdkv.integrations.vllm.messages import Handshake, Report, Step
from pdkv.integrations.vllm.metrics import Prometheus, Stats
from pdkv.integrations.vllm.scheduler import Loads, Offers, Prompts
from pdkv.integrations.vllm.worker import Worker

log = logging.getLogger("pdkv")


def _prompts_of(config: Any, groups: list[Any]) -> Prompts:
    if len(groups) != 1:
        raise layout.unsupported(f"models with {len(groups)} cache groups", "use another connector")
    block_size, kinds, window = versions.describe_group(groups[0])
    if "FullAttention" in kinds:
        window = None  # even if some layers have one, every block is kept
    elif window is None:
        what = "recurrent state" if "Mamba" in kinds else f"caches of the kinds {sorted(kinds)}"
        raise layout.unsupported(what, "use another connector")
    # With both of these caches off, vLLM numbers images and the like instead of hashing them.
    media_cache = getattr(config.model_config.multimodal_config, "mm_processor_cache_gb", 1)
    return Prompts(
        block_size, window, bool(media_cache or config.cache_config.enable_prefix_caching)
    )


class PdkvConnector(KVConnectorBase_V1):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        if not log.hasHandlers():
            engine_log = logging.getLogger("vllm")
            log.handlers, log.level = list(engine_log.handlers), engine_log.level
        transfer = vllm_config.kv_transfer_config
        layout.check_config(vllm_config)
        self._settings = pdkv.Settings.load(**transfer.kv_connector_extra_config)
        self._prompts = _prompts_of(vllm_config, kv_cache_config.kv_cache_groups)
        self._prompt_side = transfer.is_kv_producer
        self._stats = Stats()
        self._side: Offers | Loads | None = None
        self._identity: Identity | None = None
        self._worker: Worker | None = None
        self._loaded = Report([])

    def shutdown(self) -> None:
        if part := self._side or self._worker:
            part.agent.close()

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        return versions.registered_access()

    # In the scheduler

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Handshake]) -> None:
        config, window = self._vllm_config, self._prompts.window
        ranks = [metadata[key].address for key in sorted(metadata)]
        settings = self._settings.for_engine(config.parallel_config.data_parallel_index)
        identity = self._identity = Identity(config, self._settings)
        if self._prompt_side:
            desk = pdkv.PromptAgent.for_ranks(ranks, **settings)
            self._side = Offers(desk, self._prompts, self._stats, identity)
        else:
            holder = pdkv.TicketHolder.for_ranks(ranks, **settings)
            self._side = Loads(holder, self._prompts, self._stats, identity)
            if config.kv_transfer_config.kv_load_failure_policy != "recompute":
                # Under MultiConnector this is the child's policy, and the outer one is hidden.
                log.warning(
                    "a pull that fails will fail its request, unless the outermost object of "
                    '--kv-transfer-config has "kv_load_failure_policy": "recompute"; under '
                    "MultiConnector, only that one counts"
                )
        if window and window <= config.model_config.max_model_len:
            log.warning(
                "every layer has a window of %d tokens, and vLLM frees the blocks that leave it, "
                "so the decode engine computes prompts of that length or more itself",
                window,
            )
        log.info("pdkv's control port is %s", self._side.agent.address)

    def on_new_request(self, request: Any) -> None:
        if isinstance(self._side, Loads):
            self._side.arrive(request)

    def may_load_async(self, request: Any) -> bool:
        """From 0.35 on, such a request may start to load while the running batch is full."""
        return isinstance(self._side, Loads) and self._side.may_load(request.request_id)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if not isinstance(self._side, Loads):
            return 0, False
        count = self._side.match(request.request_id, num_computed_tokens)
        return count, bool(count)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        assert self._side
        self._side.allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        assert self._side
        return self._side.step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if isinstance(self._side, Loads):
            report = connector_output.kv_connector_worker_meta or Report([])
            self._side.hear(report.loads, connector_output.finished_recving or set())

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        if isinstance(self._side, Offers):
            parameters = self._side.offer(request, block_ids)
            return parameters is not None, parameters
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
        config, block_size = self._vllm_config, self._prompts.block_size
        on_cpu = config.device_config.device_type == "cpu"
        packing = versions.cpu_packing(config, block_size) if on_cpu else None
        num_blocks = self._kv_cache_config.num_blocks
        cache = layout.cache_of(config, kv_caches, num_blocks, block_size, packing)
        self._worker = Worker(cache, self._settings, prompt_side=self._prompt_side)

    def get_handshake_metadata(self) -> Handshake:
        assert self._worker
        return Handshake(self._worker.agent.address)

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        """The first hook of a step that follows all other use of newly allocated blocks."""
        super().bind_connector_metadata(connector_metadata)
        assert self._worker
        self._worker.start(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """From 0.32 on this follows the forward pass, which a load would then have to wait for."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only after its load has ended."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """The decode side reads the blocks where they are."""

    def wait_for_save(self) -> None:
        """An offer follows a sampled token, which proves every layer written but a draft's."""
        assert self._worker
        if self._vllm_config.speculative_config:
            self._worker.wait_if_a_prompt_ends()

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        assert self._worker
        released, loaded = self._worker.poll(finished_req_ids)
        self._loaded.loads += loaded
        return released, {each.request_id for each in loaded}

    def get_block_ids_with_load_errors(self) -> set[int]:
        assert self._worker
        return self._worker.take_bad_blocks()

    def build_connector_worker_meta(self) -> Report | None:
        report, self._loaded = self._loaded, Report([])
        return report if report.loads else None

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
