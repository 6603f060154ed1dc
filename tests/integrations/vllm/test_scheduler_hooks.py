"""Every hook that vLLM gives a connector is overridden, or left at its default for a reason."""

import dataclasses
import inspect

import pytest
from vllm.config import DeviceConfig, KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA

from pdkv.integrations.vllm import versions
from pdkv.integrations.vllm.connector import PdkvConnector
from pdkv.sim import inject
from tests.integrations.vllm.modelless import TOKENS, request, serve
from tests.integrations.vllm.pair import BLOCK
from tests.integrations.vllm.siblings import beside
from tests.integrations.vllm.test_scheduler_groups import CACHES
from tests.integrations.vllm.test_scheduler_hits import BROKEN

from_0_36 = pytest.mark.skipif(not versions.since(0, 36), reason="it is new in 0.36")

# Why the default is right, and the hooks for which that is so.
DEFAULTS = {
    "It is the base class's own bookkeeping.": (
        "role bind_kv_cache_manager clear_connector_metadata has_connector_metadata"
    ),
    "It calls a hook that is overridden, or that hook takes its place.": (
        "get_transfer_results get_loaded_kv_cache_group_ids_for_prefix set_xfer_handshake_metadata"
    ),
    "It goes by the role: an offer must be delivered.": "requires_kv_delivery",
    "A growing offer is taken back in the scheduler, before the step that reuses its blocks.": (
        "handle_preemptions"
    ),
    "A pull loads all the groups from the hit on, so MultiConnector must not give it a part.": (
        "supports_load_range load_range_alignment update_state_after_alloc_for_range "
        "get_loadable_window_group_ids"
    ),
    "sleep.py follows the RPCs that unmap the cache, which every release has.": (
        "supports_sleep_mode unregister_kv_caches restore_kv_caches"
    ),
    "vLLM refuses a checkpoint of a process with this connector.": (
        "supports_checkpoint checkpoint_prepare checkpoint_restore"
    ),
    "A failed load is handled in the scheduler, once it has ended on every rank.": (
        "get_block_ids_with_load_errors"
    ),
    "Every worker reports every load and release.": "get_finished_count",
    "A pull goes by tokens, and never by block hashes.": "supports_lookahead_block_hashes",
    "A pull may convert between layouts, and it zeroes rows that the engine would not.": (
        "only_restores_canonical_kv"
    ),
    "A pull moves the windows.": "requests_sliding_window_replay",
    "It reads the cache where it is, in any layout.": (
        "get_required_kvcache_layout get_mem_pool_context set_host_xfer_buffer_ops "
        "on_kv_cache_ready prefer_cross_layer_blocks register_cross_layers_kv_cache"
    ),
    "It does nothing inside a forward pass.": (
        "finish_forward reset_capture_state requires_piecewise_for_cudagraph"
    ),
    "An offer may last for a whole lease, so no running request should wait for its blocks.": (
        "has_pending_block_frees"
    ),
    "It pushes nothing, and has no cache of its own.": (
        "has_pending_push_work register_finished_partial_tail bind_gpu_block_pool take_events "
        "get_kv_connector_kv_cache_events"
    ),
}

# The fields of --kv-transfer-config.
OPTIONS = {
    "They are read.": "kv_connector kv_role kv_connector_extra_config kv_load_failure_policy",
    "vLLM uses them itself.": "kv_connector_module_path engine_id",
    "They are for other connectors.": (
        "kv_buffer_device kv_buffer_size kv_rank kv_parallel_size kv_ip kv_port "
        "enable_permute_local_kv"
    ),
    "vLLM refuses it on an NPU or a CPU.": "enable_kv_checksum",
}

HOOKS = {
    name: hook
    for base in (KVConnectorBase_V1, SupportsHMA)
    for name, hook in vars(base).items()
    if not name.startswith("_")
}


def names_in(table):
    return {name for names in table.values() for name in names.split()}


def test_every_hook_has_been_decided_on():
    assert HOOKS.keys() - vars(PdkvConnector).keys() - names_in(DEFAULTS) == set()
    assert vars(PdkvConnector).keys() & names_in(DEFAULTS) == set()


def test_every_option_has_been_decided_on():
    fields = {field.name for field in dataclasses.fields(KVTransferConfig)}
    assert fields - names_in(OPTIONS) == set()


@pytest.mark.parametrize("name", sorted(HOOKS.keys() & vars(PdkvConnector).keys()))
def test_an_override_is_of_its_hook_s_kind_and_takes_all_its_arguments(name):
    hook, override = HOOKS[name], vars(PdkvConnector)[name]
    assert type(override) is type(hook)
    if not isinstance(hook, property):
        arguments = inspect.signature(inspect.unwrap(hook)).parameters.values()
        named = [each for each in arguments if each.kind == each.POSITIONAL_OR_KEYWORD]
        inspect.signature(inspect.unwrap(override)).bind(*named)


@pytest.mark.skipif(not versions.since(0, 32), reason="0.23 does not ask")
def test_vllm_counts_loaded_tokens_as_a_peer_s(decode):
    sources = decode.scheduler.connector.get_external_cache_hit_sources(request(TOKENS), 199)
    assert {source.name: count for source, count in sources.items()} == {"P2P": 199}


@from_0_36
def test_vllm_keeps_a_step_s_blocks_from_a_load_until_the_step_has_ended(prompt, decode):
    assert decode.workers[0].has_unordered_loads
    assert prompt.workers[0].requires_kv_delivery


@from_0_36
def test_vllm_refuses_a_checkpoint(decode):
    assert not decode.scheduler.connector.supports_checkpoint(decode.config)


@from_0_36
def test_vllm_refuses_its_checksums_by_name():
    transfer = KVTransferConfig("PdkvConnector", kv_role="kv_consumer", enable_kv_checksum=True)
    with pytest.raises(ValueError, match="enable_kv_checksum"):
        VllmConfig(device_config=DeviceConfig("cpu"), kv_transfer_config=transfer)


@from_0_36
def test_a_prompt_moves_when_its_chunks_are_aligned(engine):
    prompt = engine("producer", **CACHES["state"]())
    decode = engine("consumer", **CACHES["cached state"]())
    for each in (prompt, decode):
        each.scheduler.prefill_chunk_alignment = BLOCK
    prompt.scheduler.max_num_scheduled_tokens = 2 * BLOCK + 8
    lengths = [2 * BLOCK + 1, 2 * BLOCK + 1, 2 * BLOCK + 2, 4 * BLOCK + 2, 200]
    for length in lengths:
        serve(prompt, decode, request(TOKENS[:length], prompt.ticket(TOKENS[:length])))
    assert decode.computed == len(lengths)


@from_0_36
def test_a_multi_connector_that_composes_ranges_gives_it_the_whole_load(
    engine, prompt, monkeypatch
):
    post_init = KVTransferConfig.__post_init__

    def with_ranges(config):
        if config.kv_connector == "MultiConnector":
            config.kv_connector_extra_config["load_policy"] = "range_aware"
        post_init(config)

    monkeypatch.setattr(KVTransferConfig, "__post_init__", with_ranges)
    decode = engine("consumer", siblings=beside(role="kv_both"))
    assert decode.scheduler.connector._range_load
    serve(prompt, decode, request(TOKENS, prompt.ticket(TOKENS)))
    with inject(BROKEN):
        serve(prompt, decode, request(TOKENS[::-1], prompt.ticket(TOKENS[::-1])))
    assert (decode.computed, decode.count("loaded_tokens")) == (1 + len(TOKENS), 199)
