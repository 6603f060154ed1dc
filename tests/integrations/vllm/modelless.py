"""vLLM's real scheduler and the real connectors, around a stand-in for the model.

The stand-in writes a number for each layer, head and token that depends on the whole prefix,
the weights and the adapter. At every step it checks each number that the scheduler believes to be
computed. A recurrent layer keeps only the last token's number, and a layer with a window needs only
those that its next token attends to.
"""

import copy
import dataclasses
import functools
import itertools
import math
import time
import zlib
from typing import NamedTuple

import torch
from vllm import SamplingParams
from vllm.config import (
    CacheConfig,
    DeviceConfig,
    KVTransferConfig,
    ModelConfig,
    ParallelConfig,
    SchedulerConfig,
    VllmConfig,
)
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.multimodal.inputs import (
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    MultiModalSharedField,
    PlaceholderRange,
)
from vllm.plugins import load_general_plugins
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, KVConnectorOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from pdkv.integrations.vllm.metrics import ConnectorStats
from scripts import vllm_servers as servers
from tests.integrations.vllm.pair import BLOCK, SETTINGS
from tests.integrations.vllm.weight_workers import Executor

LAYERS = ["model.layers.0.self_attn.attn", "model.layers.1.self_attn.attn"]
HEADS = 3
STATE = 16  # values in a recurrent layer's state
TOKENS = range(1000, 1200)
_ids = itertools.count()

load_general_plugins()
init_none_hash(sha256)
torch.set_num_threads(1)  # on a busy machine, its threads spend their time waiting for each other


@functools.cache
def model_config():
    directory = servers.model_directory(servers.SMOLLM2)
    return ModelConfig(directory, dtype="float32", max_model_len=512, skip_tokenizer_init=True)


def cache_group(layers, kind="FullAttention", **fields):
    size = fields.pop("block_size", BLOCK)
    page = {"block_size": size, "num_kv_heads": HEADS, "head_size": 64, "dtype": torch.float32}
    if kind == "Mamba":
        page = {"block_size": size, "shapes": ((STATE,),), "dtypes": (torch.float32,)}
    if hasattr(specs, "KVCacheGroupSpec"):
        return specs.KVCacheGroupSpec(layers, getattr(specs, f"{kind}Spec")(**page, **fields))
    spec = (specs.MambaSpec if kind == "Mamba" else specs.AttentionSpec)(**page)
    if kind == "FullAttention":  # from 0.35 on, a layer that is kept whole forgets its window
        fields.pop("sliding_window", None)
    manager = getattr(managers, f"{kind}Manager").config(**fields)
    return specs.KVCacheGroup(dict.fromkeys(layers, spec), manager, size)


def with_layers(group, names):
    """A group as a pipeline stage sees it."""
    if hasattr(group, "kv_cache_spec"):
        return dataclasses.replace(group, layer_names=names)
    if hasattr(group, "for_layers"):  # from 0.36 on
        return group.for_layers(names)
    own = {name: group.kv_cache_specs[name] for name in names}
    return dataclasses.replace(group, kv_cache_specs=own, unprojected_specs=group.distinct_specs)


def planned(num_blocks, own_groups, all_groups):
    """A KVCacheConfig, with what vLLM's planner adds to it from 0.36 on."""
    caches = specs.KVCacheConfig(num_blocks, [], own_groups)
    if hasattr(caches, "global_kv_cache_groups"):
        caches.global_kv_cache_groups = tuple(all_groups)
        caches.needs_kv_cache_zeroing = any(Rules.of(group).state for group in all_groups)
    return caches


def state_group(layers, *, prefix_caching, **fields):
    """With no prefix cache, one block serves a request from its start to its end."""
    if prefix_caching and hasattr(specs, "KVCacheGroupSpec"):
        fields["mamba_cache_mode"] = "align"
    elif prefix_caching:
        fields["enable_prefix_caching"] = True
    return cache_group(layers, "Mamba", block_size=BLOCK if prefix_caching else 512, **fields)


class Rules(NamedTuple):
    block_size: int
    window: int | None
    state: bool

    @classmethod
    def of(cls, group):
        if hasattr(group, "kv_cache_spec"):
            fields, size = group.kv_cache_spec, group.kv_cache_spec.block_size
        else:
            fields, size = group.manager_config.params, group.block_size
        state = hasattr(fields, "num_speculative_blocks")
        return cls(size, getattr(fields, "sliding_window", None), state)


def request(tokens, parameters=None, *, max_tokens=3, sampling=None, hash_block=BLOCK, **more):
    extra = {"kv_transfer_params": parameters}
    params = SamplingParams(max_tokens=max_tokens, extra_args=extra, **(sampling or {}))
    hasher = get_request_block_hasher(hash_block, sha256)
    name = more.pop("request_id", f"request-{next(_ids)}")
    return Request(name, list(tokens), params, None, block_hasher=hasher, **more)


def image(shows, *, identifier=None, modality="image", length=8):
    """`identifier` is vLLM's hash, which by default follows from what it shows."""
    seeded = torch.Generator().manual_seed(zlib.crc32(shows.encode()))
    pixels = MultiModalFieldElem(
        torch.rand(length, 1000, generator=seeded), MultiModalSharedField(batch_size=1)
    )
    data, position = MultiModalKwargsItem({"pixels": pixels}), PlaceholderRange(4, length)
    return {"mm_features": [MultiModalFeatureSpec(data, modality, identifier or shows, position)]}


def serve(prompt, decode, *requests):
    for each in requests:
        decode.add(each)
    decode.drain()
    prompt.drain()
    assert all(each.status == RequestStatus.FINISHED_LENGTH_CAPPED for each in requests)


class Engine:
    """`model` replaces fields of the ModelConfig; `late` does so once the scheduler exists.

    `siblings(own)` gives the children of a MultiConnector, from this connector's configuration.
    """

    def __init__(
        self,
        role,
        *,
        tp=1,
        pp=1,
        index=0,
        num_blocks=40,
        max_num_seqs=8,
        on_failure="recompute",
        groups=None,
        prefix_caching=True,
        model=None,
        late=None,
        hybrid_manager=True,
        additional=None,
        siblings=None,
        scheduling="fcfs",
        **settings,
    ):
        transfer = {
            "kv_connector": "PdkvConnector",
            "kv_role": f"kv_{role}",
            "kv_connector_extra_config": SETTINGS | {"staging_bytes": "8MiB"} | settings,
        }
        if siblings:
            children = {"connectors": siblings(transfer)}
            transfer = transfer | {
                "kv_connector": "MultiConnector",
                "kv_connector_extra_config": children,
            }
        self.config = config = VllmConfig(
            model_config=copy.copy(model_config()),
            device_config=DeviceConfig("cpu"),
            cache_config=CacheConfig(block_size=BLOCK, enable_prefix_caching=prefix_caching),
            parallel_config=ParallelConfig(),
            scheduler_config=SchedulerConfig(
                max_num_seqs=max_num_seqs,
                max_model_len=512,
                is_encoder_decoder=False,
                async_scheduling=False,
                policy=scheduling,
            ),
            kv_transfer_config=KVTransferConfig(kv_load_failure_policy=on_failure, **transfer),
        )
        config.additional_config = additional or {}
        # 0.35 finds no platform here, and so would turn the manager off.
        config.scheduler_config.disable_hybrid_kv_cache_manager = not hybrid_manager
        vars(config.model_config).update(model or {})
        config.cache_config.num_gpu_blocks = num_blocks
        groups = groups or [cache_group(LAYERS)]
        caches = planned(num_blocks, groups, groups)
        self.scheduler = self._scheduler(caches)
        self.scheduler.max_num_encoder_input_tokens = 512  # this model has no encoder of its own
        self.scheduler.encoder_cache_manager = EncoderCacheManager(512)
        vars(config.model_config).update(late or {})
        self.core = EngineCore.__new__(EngineCore)  # for the calls that an operator makes
        self.core.vllm_config, self.core.model_executor = config, Executor(config, tp * pp)
        self._salts = {}
        self.unchecked = set()  # the ids of requests that run across a change of the weights
        self.weights, self.adapters = 1, {}  # what the model's numbers depend on
        parallel = config.parallel_config
        parallel.tensor_parallel_size, parallel.pipeline_parallel_size = tp, pp
        parallel.data_parallel_index = index
        self.workers = []
        try:
            self.handshakes = self._start_workers(caches)
            self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(self.handshakes)
        except Exception:
            self.__exit__()
            raise
        self._aggregator = KVOutputAggregator(len(self.workers))
        self._stats = ConnectorStats()
        children = getattr(self.scheduler.connector, "_connectors", [self.scheduler.connector])
        (self._own,) = (each for each in children if type(each).__name__ == "PdkvConnector")
        self._own.get_kv_connector_stats = self._keep_stats
        self.computed = 0  # prompt tokens that the model has run
        self.loads_ended = []
        self.parameters, self.finish_reasons = {}, {}  # what each request's client was told
        self.last_outputs = {}
        self.encoded = 0  # images and the like that the encoder has run

    def _scheduler(self, caches):
        config, rules = self.config, [Rules.of(group) for group in caches.kv_cache_groups]
        size = math.lcm(*(each.block_size for each in rules))
        if any(each.state for each in rules) and config.cache_config.enable_prefix_caching:
            config.cache_config.mamba_cache_mode = "align"
        return Scheduler(config, caches, StructuredOutputManager(config), block_size=size)

    def _start_workers(self, caches):
        """The n-th layers of all groups are views of the same pages, as they are in vLLM."""
        parallel, handshakes = self.config.parallel_config, {}
        tp, pp = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        self._rules = [Rules.of(group) for group in caches.kv_cache_groups]
        self._heads = [[] for _ in self._rules]
        names = sorted(name for group in caches.kv_cache_groups for name in group.layer_names)
        for stage, rank in itertools.product(range(pp), range(tp)):
            parallel.rank = stage * tp + rank
            heads = range(HEADS) if tp == 1 else [rank // (tp // HEADS)]
            shape = caches.num_blocks, len(heads), BLOCK, 128
            memory, layers, groups = torch.full((len(names), *shape), -1.0), {}, []
            for group, rules, views in zip(
                caches.kv_cache_groups, self._rules, self._heads, strict=True
            ):
                own = [name for name in group.layer_names if name in names[stage::pp]]
                groups.append(with_layers(group, own))
                for name, pages in zip(own, memory, strict=False):
                    number = names.index(name) * HEADS
                    if rules.state:
                        state = pages.flatten(1)[:, :STATE]
                        layers[name] = state.view(torch.int8)[:, None, None]
                        views.append((state, number))
                    else:
                        layers[name] = pages
                        views += [(pages[:, at], number + head) for at, head in enumerate(heads)]
            local = planned(caches.num_blocks, groups, caches.kv_cache_groups)
            worker = KVConnectorFactory.create_connector(self.config, KVConnectorRole.WORKER, local)
            self.workers.append(worker)
            worker.register_kv_caches(layers)
            handshakes[stage, rank] = worker.get_handshake_metadata()
        return handshakes

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for connector in (self.scheduler.connector, *self.workers):
            connector.shutdown()

    def add(self, *requests):
        for each in requests:
            self._salts[each.request_id] = each.cache_salt  # as the client gave it
            self.scheduler.add_request(each)
        return requests[0]

    def abort(self, aborted):
        self.scheduler.finish_requests(aborted.request_id, RequestStatus.FINISHED_ABORTED)

    def step(self, scribble=False):
        """`scribble` overwrites the whole cache, as other requests in this step may.

        It follows the scheduling, since vLLM writes to a block only in a step that it has planned.
        """
        plan = self.scheduler.schedule()
        for view, _ in itertools.chain(*self._heads) if scribble else ():
            view.fill_(-2)
        for worker in self.workers:
            worker.bind_connector_metadata(plan.kv_connector_metadata)
        self.encoded += sum(map(len, plan.scheduled_encoder_inputs.values()))
        ids = list(plan.num_scheduled_tokens)
        sampled = [self._run(name, count) for name, count in plan.num_scheduled_tokens.items()]
        outputs = [copy.copy(EMPTY_MODEL_RUNNER_OUTPUT) for _ in self.workers]
        for output, worker in zip(outputs, self.workers, strict=True):
            output.req_ids, output.sampled_token_ids = ids, sampled
            if hasattr(output, "req_id_to_index"):  # gone in 0.35
                output.req_id_to_index = {name: at for at, name in enumerate(ids)}
            output.kv_connector_output = self._hooks(worker, plan)
        output = self._aggregator.aggregate(outputs)
        self.loads_ended += output.kv_connector_output.finished_recving or ()
        for batch in self.scheduler.update_from_output(plan, output).values():
            self.parameters |= {each.request_id: each.kv_transfer_params for each in batch.outputs}
            self.last_outputs |= {each.request_id: each for each in batch.outputs}
            self.finish_reasons |= {each.request_id: each.finish_reason for each in batch.outputs}

    def _keep_stats(self):
        self._stats.aggregate(type(self._own).get_kv_connector_stats(self._own))

    @staticmethod
    def _hooks(worker, plan):
        worker.start_load_kv(None)
        worker.wait_for_save()
        if hasattr(KVConnectorOutput(), "failed_recving"):
            ended = dataclasses.asdict(worker.get_transfer_results(plan.finished_req_ids))
        else:  # 0.23
            sent, received = worker.get_finished(plan.finished_req_ids)
            ended = {"finished_sending": sent, "finished_recving": received}
        return KVConnectorOutput(
            **ended,
            invalid_block_ids=worker.get_block_ids_with_load_errors(),
            kv_connector_stats=worker.get_kv_connector_stats(),
            kv_connector_worker_meta=worker.build_connector_worker_meta(),
        )

    def _run(self, name, count):
        running = self.scheduler.requests[name]
        stop, tokens = running.num_computed_tokens, list(running.all_token_ids)
        start = stop - count
        self.computed += max(0, min(stop, running.num_prompt_tokens) - start)
        adapter = running.lora_request and self.adapters[running.lora_request.lora_int_id]
        seed = zlib.crc32(repr((self._salts.get(name), self.weights, adapter)).encode())
        sums = itertools.accumulate(
            tokens[:stop], lambda so_far, token: zlib.crc32(b"%d" % token, so_far), initial=seed
        )
        values = (torch.tensor(list(sums)[1:]) % 2**19 * 16).float()[:, None]
        tables = self.scheduler.kv_cache_manager.get_block_ids(name)
        for (size, window, state), table, heads in zip(
            self._rules, tables, self._heads, strict=True
        ):
            positions = torch.arange(max(0, start - window + 1) if window else 0, stop)
            blocks, rows = torch.tensor(table)[positions // size], positions % size
            for head, number in heads:
                if state:
                    right = (
                        not start or (head[blocks[start - 1]] == values[start - 1] + number).all()
                    )
                    assert right, f"{name} has the wrong state after {start} tokens"
                    head[blocks[-1]] = values[-1] + number
                    continue
                head[blocks[-count:], rows[-count:]] = values[start:] + number
                right = (head[blocks, rows] == values[positions] + number).all(1) & (blocks != 0)
                right |= name in self.unchecked
                assert right.all(), f"{name} has wrong KV at token {positions[~right][0]}"
        return [7] if stop == len(tokens) else []

    def run_until(self, condition):
        deadline = time.monotonic() + 90
        while not condition():
            assert time.monotonic() < deadline
            self.step()
            time.sleep(0.001)

    def drain(self):
        """Run until nothing is left, and check that every block has come back."""
        self.run_until(lambda: not self.scheduler.has_requests())
        assert self.scheduler.kv_cache_manager.usage == 0

    def ticket(self, tokens, **more):
        asked = self.add(request(tokens, {"do_remote_decode": True}, max_tokens=1, **more))
        self.run_until(asked.is_finished)
        return self.parameters[asked.request_id]

    def count(self, name):
        return self._stats.reduce().get(name, 0)
