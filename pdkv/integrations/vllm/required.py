"""The names in vLLM and vllm-ascend that the connector depends on, by release.

The connector supports many releases, so it often asks whether an object has a name, and does
without if it has not. It also overrides hooks, wraps methods, sets attributes, and tells classes by
name. If a release had renamed one of those, nothing would fail: a hook would never run, or a
default would stand in for the true value, and the KV could be wrong. So every such name is listed
here with the releases that have it, and `releases.py` refuses an engine that lacks one.
"""

from dataclasses import KW_ONLY, dataclass

from pdkv.integrations.vllm import versions
from pdkv.integrations.vllm.versions import Release


@dataclass(frozen=True)
class Need:
    """Names that a module or a class has, in some releases of its own package."""

    owner: str  # "module" or "module:Class"
    names: str  # with spaces between them
    _: KW_ONLY
    since: Release = (0, 0)
    before: Release | None = None
    in_instances: bool = False  # a constructor sets them, so they are sought in an object
    in_workers: bool = False  # the scheduler's process has no need to import the module
    device: str | None = None  # they are needed only on this kind

    @property
    def package(self) -> str:
        return self.owner.partition(":")[0].partition(".")[0]

    @property
    def short_owner(self) -> str:
        return self.owner.rpartition(":")[2]


_CONNECTOR = "vllm.distributed.kv_transfer.kv_connector.v1.base"
_HOOKS = f"{_CONNECTOR}:KVConnectorBase_V1"
_ENGINE = "vllm.v1.engine.core:EngineCore"
_WORKER = "vllm.v1.worker.gpu_worker:Worker"  # a platform's own class may support no updates
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_BLOCKS = "vllm.v1.core.kv_cache_manager:KVCacheManager"
_BLOCK_PARTS = "vllm.v1.core.kv_cache_utils"
_CAPTURE = "vllm.distributed.aux_output_connector.connector"
_REQUEST = "vllm.v1.request:Request"
_SPECS = "vllm.v1.kv_cache_interface"
_MANAGERS = "vllm.v1.core.single_type_kv_cache_manager"
_LAYERS = "vllm.model_executor.layers"
_ASCEND_SPECS = "vllm_ascend.core.kv_cache_interface"

_TO_BE_CALLED = [
    Need(
        _HOOKS,
        "shutdown set_xfer_handshake_metadata_pp_aware on_new_request get_num_new_matched_tokens "
        "update_state_after_alloc build_connector_meta update_connector_output request_finished "
        "reset_cache register_kv_caches get_handshake_metadata bind_connector_metadata "
        "start_load_kv wait_for_layer_load save_kv_layer wait_for_save get_finished "
        "build_connector_worker_meta get_kv_connector_stats build_kv_connector_stats "
        "build_prom_metrics",
    ),
    Need(f"{_CONNECTOR}:SupportsHMA", "request_finished_all_groups"),
    Need(_HOOKS, "supports_divergent_local_hybrid_hits", since=(0, 28)),
    Need(_HOOKS, "get_loaded_kv_cache_group_ids get_external_cache_hit_sources", since=(0, 32)),
    Need("vllm.v1.metrics.cache_hit_source:CacheHitSource", "P2P", since=(0, 32)),
    Need(_HOOKS, "may_load_async kv_cache_access", since=(0, 34)),
    Need("vllm.config.kv_transfer:KVCacheAccess", "REGISTERS", since=(0, 34)),
    Need(_HOOKS, "supports_transfer_polling", since=(0, 35)),
    Need(_HOOKS, "has_unordered_loads", since=(0, 36)),
]

_TO_STEER_REQUESTS = [
    Need(
        _SCHEDULER,
        "update_from_output finish_requests get_num_unfinished_requests _mamba_block_aligned_split",
    ),
    Need(
        _SCHEDULER,
        "requests running block_size kv_cache_config kv_cache_manager encoder_cache_manager "
        "failed_recving_kv_req_ids finished_req_ids_dict recompute_kv_load_failures "
        "need_mamba_block_aligned_split",
        in_instances=True,
    ),
    Need(_SCHEDULER, "prefix_replay_tokens", since=(0, 32), in_instances=True),
    Need(_SCHEDULER, "aux_output_connector", since=(0, 33), in_instances=True),
    Need(f"{_CAPTURE}:AuxOutputSchedulerConnector", "cap_external_hit", since=(0, 33)),
    Need("vllm.v1.core.encoder_cache_manager:EncoderCacheManager", "cached", in_instances=True),
    Need(_BLOCKS, "cache_blocks evict_blocks get_block_ids get_computed_blocks"),
    Need(_BLOCKS, "get_computed_blocks_for_connector create_kv_cache_blocks", since=(0, 27)),
    Need(
        "vllm.v1.core.kv_cache_coordinator:HybridKVCacheCoordinator",
        "find_longest_cache_hit_per_group",
        since=(0, 24),
    ),
    Need(_REQUEST, "is_finished num_tokens num_output_tokens take_events update_block_hashes"),
    Need(
        _REQUEST,
        "_all_token_ids abort_immediately block_hashes cache_salt client_index kv_transfer_params "
        "lora_request max_tokens mm_features num_computed_tokens num_preemptions num_prompt_tokens "
        "priority prompt_embeds prompt_token_ids sampling_params status trace_headers",
        in_instances=True,
    ),
    Need(_REQUEST, "get_skip_reading_prefix_cache", before=(0, 34)),
    Need(_REQUEST, "skip_reading_prefix_cache", before=(0, 34), in_instances=True),
    Need(_REQUEST, "get_prefix_cache_hit_limit", since=(0, 34)),
    Need(_REQUEST, "prefix_cache_hit_limit", since=(0, 34), in_instances=True),
    Need(f"{_SPECS}:KVCacheConfig", "prefix_cacheable_group_ids", since=(0, 32)),
    Need("vllm.v1.engine:EngineCoreOutput", "new_logprobs", before=(0, 36)),
    Need("vllm.v1.engine:EngineCoreOutputs", "packed_logprobs", since=(0, 36)),
    Need(
        "vllm_ascend.patch.platform.patch_balance_schedule:BalanceScheduler",
        "_balance_enabled",
        in_instances=True,
    ),
    Need("vllm_ascend.device.device_config", "is_950", since=(0, 35)),
    Need("vllm.sampling_params:SamplingParams", "skip_reading_prefix_cache num_logprobs"),
    Need("vllm.config:SpeculativeConfig", "num_speculative_tokens draft_model_config"),
    Need("vllm.config:SpeculativeConfig", "use_multi_module_mtp", since=(0, 27), before=(0, 31)),
    Need("vllm.config:VllmConfig", "num_prefill_lookahead_tokens", since=(0, 31)),
    Need(
        "vllm_ascend.ascend_config:AscendConfig",
        "enable_mlapo mlapo_keep_prefill_weights finegrained_tp_config",
        since=(0, 35),
    ),
    Need(
        "vllm_ascend.ascend_config:FinegrainedTPConfig",
        "oproj_tensor_parallel_size mlp_tensor_parallel_size shared_expert_tensor_parallel_size "
        "gproj_tensor_parallel_size qkv_iproj_tensor_parallel_size",
        since=(0, 35),
    ),
    Need(
        "vllm_ascend.ascend_config:SchedulerConfig",
        "recompute_scheduler_enable decoder_append_prefill_enable",
        since=(0, 35),
    ),
]

_TO_NOTICE_CHANGES = [
    Need(_SCHEDULER, "set_pause_state"),
    Need("vllm.v1.core.sched.interface:PauseState", "UNPAUSED"),
    Need(_ENGINE, "collective_rpc add_lora remove_lora"),
    Need(_ENGINE, "set_weight_version", since=(0, 27)),
    Need(
        _WORKER,
        f"get_model {versions.RELOAD} {versions.START} {versions.UPDATE} {versions.FINISH}",
        in_workers=True,
    ),
    Need(_WORKER, versions.START_DRAFT, since=(0, 26), in_workers=True),
    Need("vllm.lora.worker_manager:WorkerLoRAManager", "add_adapter", in_workers=True),
    Need("torch:Tensor", "_version"),
]

_TO_KEEP_KV = [
    Need(_BLOCKS, "remove_skipped_blocks"),
    Need("vllm.v1.core.block_pool:BlockPool", "get_new_blocks free_blocks reset_prefix_cache"),
    Need(f"{_BLOCK_PARTS}:FreeKVCacheBlockQueue", "remove append_n prepend_n"),
    Need(f"{_BLOCK_PARTS}:KVCacheBlock", "block_id block_hash ref_cnt is_null"),
    Need(_REQUEST, "all_token_ids resumable", in_instances=True),
    Need(
        "vllm.v1.core.sched.output:SchedulerOutput",
        "num_scheduled_tokens scheduled_spec_decode_tokens",
    ),
    Need("vllm.v1.outputs:ModelRunnerOutput", "req_ids sampled_token_ids"),
    Need("vllm.config:CacheConfig", "mamba_cache_mode", before=(0, 32)),
    # These tell the models whose KV is no start of a longer prompt's.
    Need("vllm.config:ModelConfig", "is_diffusion", since=(0, 24)),
    Need(_MANAGERS, "RSWAManager", since=(0, 25)),
    Need("vllm.v1.core.sched.prefix_lm_scheduler", "PrefixLMScheduler", since=(0, 35)),
]

_TO_SLEEP = [
    Need(_ENGINE, "sleep wake_up _reset_caches"),
    Need("vllm.v1.core.sched.interface:PauseState", "PAUSED_NEW PAUSED_ALL"),
    Need(_BLOCKS, "free"),
    Need(_SCHEDULER, "pause_state"),
    Need("vllm.distributed.kv_transfer.kv_connector.v1.multi_connector", "MultiConnector"),
    Need(_SCHEDULER, "connector finished_recving_kv_req_ids", in_instances=True),
    Need(_WORKER, "sleep wake_up", in_workers=True),
    Need(_WORKER, "discard", since=(0, 32), in_workers=True),
    Need("vllm.lora.worker_manager:WorkerLoRAManager", "list_adapters", in_workers=True),
]

_TO_COMPARE_ENGINES = [
    Need("vllm.config:ModelConfig", "code_revision"),
    Need("vllm.config:ModelConfig", "model_class_overrides", since=(0, 25)),
    Need(
        "vllm.config:MultiModalConfig",
        "mm_processor_kwargs media_io_kwargs video_pruning_rate mm_processor_cache_gb",
    ),
    Need("vllm.config:LoRAConfig", "target_modules enable_tower_connector_lora"),
    Need("vllm.lora.request:LoRARequest", "is_3d_lora_weight load_inplace"),
]

_TO_READ_GROUPS = [
    Need("vllm.config:CacheConfig", "calculate_kv_scales", before=(0, 28)),
    Need("vllm.config:CacheConfig", "use_replayssm", since=(0, 27)),
    Need(_SPECS, "MambaSpec MLAAttentionSpec"),
    Need(f"{_SPECS}:MLAAttentionSpec", "compress_ratio", before=(0, 29)),
    Need(f"{_SPECS}:AttentionSpec", "tokens_per_state", since=(0, 29)),
    Need(f"{_SPECS}:AttentionSpec", "dcp_sharded max_tp_shards", since=(0, 31)),
    # Before 0.35, a spec's class says which tokens are kept.
    Need(
        _SPECS,
        "FullAttentionSpec SlidingWindowSpec SlidingWindowMLASpec ChunkedLocalAttentionSpec",
        before=(0, 35),
    ),
    Need(_SPECS, "CircularBufferSpec", since=(0, 29), before=(0, 35)),
    Need(_SPECS, "KpoolTailSpec", since=(0, 30), before=(0, 32)),
    Need(f"{_SPECS}:UniformTypeKVCacheSpecs", "kv_cache_specs", before=(0, 35)),
    Need(f"{_SPECS}:SlidingWindowSpec", "extra_retained_tokens", since=(0, 28), before=(0, 35)),
    Need(f"{_SPECS}:KVCacheGroupSpec", "enable_kv_transfer", since=(0, 29), before=(0, 35)),
    Need(f"{_SPECS}:KVCacheGroupSpec", "host_resident", since=(0, 30), before=(0, 35)),
    # From 0.35 on, a manager's class does.
    Need(
        _MANAGERS,
        "FullAttentionManager SlidingWindowManager ChunkedLocalAttentionManager MambaManager "
        "CircularBufferManager",
        since=(0, 35),
    ),
    Need(f"{_MANAGERS}:SlidingWindowManager.Params", "extra_retained_tokens", since=(0, 35)),
    Need(
        f"{_SPECS}:KVCacheGroup",
        "manager_config kv_cache_specs dcp_sharded enable_kv_transfer host_resident",
        since=(0, 35),
    ),
    Need(f"{_SPECS}:KVCacheGroup", "distinct_specs", since=(0, 35), before=(0, 36)),
    Need(f"{_SPECS}:KVCacheConfig", "global_kv_cache_groups", since=(0, 36)),
    Need(_ASCEND_SPECS, "AscendMLAAttentionSpec"),
    Need(f"{_ASCEND_SPECS}:AscendMLAAttentionSpec", "store_on_host", since=(0, 26)),
    Need("vllm_ascend.core.kv_cache_compat", "SlidingWindowMLASpec", since=(0, 35)),
]

_TO_READ_LAYERS = [
    Need(f"{_LAYERS}.attention:Attention", "kv_sharing_target_layer_name", in_instances=True),
    Need(f"{_LAYERS}.attention_layer_base:AttentionLayerBase", "is_draft_layer", since=(0, 31)),
    Need("vllm.config:ModelConfig", "model_arch_config", in_instances=True),
    Need("vllm.config.model_arch:ModelArchitectureConfig", "per_layer_overrides", since=(0, 28)),
    Need(f"{_SPECS}:MambaSpec", "tp_replicated", since=(0, 29)),
    Need(f"{_SPECS}:MambaSpec", "state_alignment", since=(0, 34), before=(0, 36)),
    Need(f"{_SPECS}:MambaSpec", "split_states component_specs", since=(0, 36)),
    Need(f"{_SPECS}:ComponentSpec", "slice_for_tp_transfer max_tp_shards", since=(0, 36)),
    Need(f"{_LAYERS}.mamba.mamba_utils", "ConvComponentSpec", since=(0, 36), in_workers=True),
    Need("vllm.v1.attention.backends.cpu_attn", "_get_attn_isa", in_workers=True, device="cpu"),
    Need(
        "vllm_ascend.attention.mla_v1:AscendMLAImpl",
        "fa_quant_layer enable_kv_nz",
        in_instances=True,
        in_workers=True,
    ),
    Need(f"{_LAYERS}.attention:Attention", "impl", in_instances=True),
    Need(f"{_LAYERS}.attention:MLAAttention", "impl", in_instances=True),
    Need("vllm_ascend.attention.attention_v1", "AscendC8AttentionBackendImpl", in_workers=True),
    Need(
        f"{_ASCEND_SPECS}:AscendSFAIndexerCacheSpec",
        "sfa_dcp_replicated_indexer_size",
        since=(0, 24),
    ),
    Need(f"{_ASCEND_SPECS}:AscendSFAIndexerCacheSpec", "indexer_cp_size", since=(0, 35)),
]

# By what the connector does with them, in words that end an error's sentence.
NEEDS = {
    "is called": _TO_BE_CALLED,
    "offers and loads a request's KV": _TO_STEER_REQUESTS,
    "notices new weights and adapters": _TO_NOTICE_CHANGES,
    "keeps KV for a chat's next turn": _TO_KEEP_KV,
    "follows sleep and waking": _TO_SLEEP,
    "compares two engines": _TO_COMPARE_ENGINES,
    "learns which tokens a cache keeps": _TO_READ_GROUPS,
    "learns how a layer's cache is laid out": _TO_READ_LAYERS,
}
