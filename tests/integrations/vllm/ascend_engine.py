"""vLLM's real scheduler and the real connectors, around workers that hold vllm-ascend's caches.

It is one of a side's data-parallel engines, with all its ranks. Its stand-in for the model writes
what `ascend` says. Before a request's first step it checks every byte that was loaded, and that no
byte outside the request's blocks has changed.
"""

import copy
import itertools
import random
from dataclasses import dataclass
from types import SimpleNamespace as Fields
from unittest import mock

import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.structured_output import StructuredOutputManager

from tests.integrations.vllm import modelless
from tests.integrations.vllm.ascend import UNWRITTEN, Device, Place, State, page_bytes

MAX_TOKENS = 8192
_HAS_MANAGER_CONFIGS = hasattr(specs, "KVCacheGroup")  # 0.35


@dataclass(frozen=True, kw_only=True)
class IndexerSpec(specs.MLAAttentionSpec):
    sfa_dcp_replicated_indexer_size: int = 1


def _spec(layer, side):
    """A layer's spec, its kind of manager, and that manager's rules."""
    if isinstance(layer, State):
        shapes, dtypes = zip(*layer.shapes(side), strict=True)
        kind, manager, rules = specs.MambaSpec, "Mamba", {"num_speculative_blocks": side.drafted}
        fields = {"block_size": MAX_TOKENS, "shapes": shapes, "dtypes": dtypes}
        fields["page_size_padded"] = page_bytes(layer, side)
    else:
        manager = "SlidingWindow" if layer.window else "FullAttention"
        rules = {"sliding_window": layer.window} if layer.window else {}
        fields = {
            "block_size": layer.block_size,
            "num_kv_heads": max(1, layer.heads // side.tp),
            "head_size": layer.parts[0].values[0],
            "dtype": layer.parts[0].dtype,
            "tokens_per_state": layer.tokens_per_row,
        }
        if layer.indexer:
            kind, fields["sfa_dcp_replicated_indexer_size"] = IndexerSpec, side.dcp
        elif _HAS_MANAGER_CONFIGS:
            kind = specs.MLAAttentionSpec if layer.latent else specs.AttentionSpec
        elif layer.latent:
            kind = specs.SlidingWindowMLASpec if layer.window else specs.MLAAttentionSpec
        else:
            kind = specs.FullAttentionSpec
    return kind(**fields | ({} if _HAS_MANAGER_CONFIGS else rules)), manager, rules


def _group(layers, held, side, *, for_scheduler):
    first, manager, rules = _spec(layers[0], side)
    by_layer = {layer.name: _spec(layer, side)[0] for layer in held}
    if _HAS_MANAGER_CONFIGS:
        rules = getattr(managers, f"{manager}Manager").config(**rules)
        return specs.KVCacheGroup(by_layer, rules, first.block_size, first.dcp_sharded)
    if not for_scheduler and len(set(by_layer.values())) > 1:
        first = specs.UniformTypeKVCacheSpecs(first.block_size, by_layer)
    return specs.KVCacheGroupSpec(list(by_layer), first)


def _model_fields(layer, layers):
    return {
        "use_mla": layer.latent,
        "hf_text_config": Fields(),
        "get_total_num_kv_heads": lambda: 128 if layer.latent else layer.heads,
        "get_total_num_hidden_layers": lambda: layers,
    }


class AscendEngine(modelless.Engine):
    """`undrafted` says that the other side has no draft, so this one's layers must load zeros."""

    def __init__(self, role, model, side, *, length, undrafted=False, **options):
        self.side, self.model, self.devices = side, model(side), []
        self.length, self._undrafted = length, undrafted
        self._started = set()
        self.checked = 0  # bytes
        sizes = {"tp": side.tp, "pp": side.pp, "index": side.dp - 1}
        super().__init__(role, prefix_caching=side.prefix_caching, **sizes, **options)

    def _caches(self, groups, *, for_scheduler=False):
        described = [
            _group(layers, held, self.side, for_scheduler=for_scheduler)
            for layers, held in zip(self.model.groups, groups, strict=True)
        ]
        return specs.KVCacheConfig(self.config.cache_config.num_gpu_blocks, [], described)

    def _scheduler(self, _):
        config, side, first = self.config, self.side, self.model.attention[0]
        parallel = config.parallel_config
        parallel.decode_context_parallel_size = side.dcp
        parallel.prefill_context_parallel_size = side.pcp
        parallel.cp_kv_cache_interleave_size = side.block_size
        own = _model_fields(first, self.model.layers)
        use_mla = {"use_mla": own.pop("use_mla")}  # a property
        config.model_config.__class__ = type("Model", (type(config.model_config),), use_mla)
        vars(config.model_config).update(own)
        config.model_config.max_model_len = config.scheduler_config.max_model_len = MAX_TOKENS
        config.cache_config.block_size = first.block_size // first.tokens_per_row
        # Windows give their blocks back as they go, if a prompt is computed in chunks.
        steps = config.scheduler_config
        steps.max_num_batched_tokens = steps.max_num_scheduled_tokens = side.block_size
        caches = self._caches(self.model.groups, for_scheduler=True)
        block_size, self.hash_block = resolve_kv_cache_block_sizes(caches, config)
        scheduler = Scheduler(
            config,
            caches,
            StructuredOutputManager(config),
            block_size=block_size,
            hash_block_size=self.hash_block,
        )
        scheduler.num_lookahead_tokens = side.drafted
        pool = scheduler.kv_cache_manager.block_pool
        blocks = pool.get_new_blocks(pool.get_num_free_blocks())
        random.Random(config.kv_transfer_config.kv_role).shuffle(blocks)
        pool.free_blocks(blocks)
        return scheduler

    def _start_workers(self, _):
        side, handshakes = self.side, {}
        places = itertools.product(range(side.pp), range(side.pcp), range(side.tp))
        for rank, key in enumerate(places):
            device = Device(Place(side, *key))
            groups = [layers[device.place.stage :: side.pp] for layers in self.model.groups]
            caches = self._caches(groups)
            device.allocate(groups, self.model.memory, caches.num_blocks)
            if self.config.kv_transfer_config.is_kv_consumer:
                for allocation in device.allocations:
                    allocation.fill_(UNWRITTEN)
            config = self._worker_config(rank)
            worker = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, caches)
            group = Fields(world_size=side.dcp, rank_in_group=device.place.dcp)
            with mock.patch("vllm.distributed.get_dcp_group", return_value=group):
                worker.register_kv_caches(device.tensors)
            self.workers.append(worker)
            self.devices.append(device)
            handshakes[key if side.pcp > 1 else key[::2]] = worker.get_handshake_metadata()
        return handshakes

    def _worker_config(self, rank):
        config, side = copy.copy(self.config), self.side
        parallel = config.parallel_config = copy.copy(config.parallel_config)
        parallel.rank = (side.dp - 1) * side.pp * side.pcp * side.tp + rank
        config.device_config = Fields(device_type="npu")
        modules = {each.name: each.module for group in self.model.groups for each in group}
        config.compilation_config = Fields(static_forward_context=modules)
        if draft := next((each for each in self.model.attention if each.draft), None):
            config.speculative_config = Fields(
                draft_model_config=Fields(**_model_fields(draft, 1)),
                draft_parallel_config=Fields(tensor_parallel_size=side.tp),
                num_speculative_tokens=side.drafted,
                use_eagle=lambda: True,
                use_multi_module_mtp=lambda: False,
                speculator_config=Fields(num_prefill_lookahead_tokens=1),
            )
        return config

    def _run(self, name, count):
        running = self.scheduler.requests[name]
        stop = running.num_computed_tokens
        start, tables = stop - count, self.scheduler.kv_cache_manager.get_block_ids(name)
        self.computed += count
        if start and name not in self._started:
            self._check(tables, start)
        self._started.add(name)
        for _, _, (tensor, index, expected) in self._cells(tables, start, stop):
            tensor[index] = expected
        return [7] if stop == running.num_tokens else []

    def _cells(self, tables, start, stop):
        for device, (layers, table) in itertools.product(
            self.devices, zip(self.model.groups, tables, strict=True)
        ):
            for layer in layers:
                if tensors := device.tensors.get(layer.name):
                    cells = layer.cells(device.place, tensors, table, start, stop, self.length)
                    yield from ((device, layer, cell) for cell in cells)

    def _check(self, tables, loaded):
        for device, layer, (tensor, index, expected) in self._cells(tables, 0, loaded):
            if layer.draft and self._undrafted:
                expected = torch.zeros_like(expected)
            assert torch.equal(tensor[index], expected), f"{layer.name} is wrong on {device.place}"
            self.checked += expected.numel()
        for device in self.devices:
            for layers, table in zip(self.model.groups, tables, strict=True):
                for layer in (each for each in layers if each.name in device.tensors):
                    for rows in layer.after(
                        device.place, device.tensors[layer.name], table, loaded
                    ):
                        assert not rows.any(), f"{layer.name} has a stale tail on {device.place}"
            for layers, table in zip(self.model.groups, tables, strict=True):
                for pages in (page for each in layers for page in device.pages.get(each.name, ())):
                    pages[[block for block in table if block]] = UNWRITTEN
            for allocation in device.allocations:
                assert allocation.aminmax() == (UNWRITTEN,) * 2, f"a stray write on {device.place}"
