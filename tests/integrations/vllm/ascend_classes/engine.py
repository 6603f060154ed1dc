"""An engine of vllm-ascend's own classes around the real connector, on a CPU.

These are real: the configuration, the model and its draft, the workers and their model runners, the
cache's plan and allocation, vLLM's engine core, and the scheduler that vllm-ascend chooses. These
are stand-ins: the NPU (`npu.py`), the processes (`processes.py`) and the forward pass
(`forward.py`). Of a data-parallel engine, the last is built, with all its ranks.

    prompt = ascend("producer", "Qwen3-32B", tp=2)
    decode = ascend("consumer", "Qwen3-32B", additional=RECOMPUTE)
    move(prompt, decode, range(300))
"""

from tests.integrations.vllm.ascend_classes import npu  # isort: skip

import copy
import dataclasses
import itertools
import queue
import random
import time
from unittest import mock

from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine import core
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from pdkv.integrations.vllm.metrics import ConnectorStats
from tests.integrations.vllm.ascend_classes import models
from tests.integrations.vllm.ascend_classes.forward import SAMPLED, Forward
from tests.integrations.vllm.ascend_classes.processes import Process
from tests.integrations.vllm.ascend_classes.ranks import InThisProcess, Rank
from tests.integrations.vllm.decode_first import Proxy

RECOMPUTE = {"recompute_scheduler_enable": True}
# No deadline may pass merely because the machine is busy.
SETTINGS = {
    "lease": "10min",
    "staging_bytes": "32MiB",
    "policy": {"pull_timeout": 120, "call_timeout": 30},
}
_DEFAULTS = {
    "max_model_len": 2048,
    "max_num_batched_tokens": 1024,
    "max_num_seqs": 4,
    "enable_prefix_caching": False,
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "distributed_executor_backend": "mp",
}
_ids = itertools.count()


def mtp(tokens):
    return {"method": "mtp", "num_speculative_tokens": tokens}


def eagle3(model, tokens):
    return {"method": "eagle3", "model": model, "num_speculative_tokens": tokens}


def _transfer_config(role, settings, siblings, on_failure):
    own = {
        "kv_connector": "PdkvConnector",
        "kv_role": f"kv_{role}",
        "kv_connector_extra_config": SETTINGS | (settings or {}),
    }
    if siblings:
        children = {"connectors": siblings(own)}
        own = own | {"kv_connector": "MultiConnector", "kv_connector_extra_config": children}
    return KVTransferConfig(kv_load_failure_policy=on_failure, **own)


class Engine:
    """
    - `model` is a name in `models.CONFIGS` or a config.json, and `files` are more files of its
      checkpoint, such as a quant_model_description.json.
    - `draft` and `additional` are --speculative-config and --additional-config.
    - `settings` are the connector's. `siblings(own)` gives the children of a MultiConnector.
    - `loaded(rank)` is called when a rank has built its model, and has no cache yet.
    - Without `oracle`, the forward pass neither writes nor checks the caches.
    - `arguments` go to vLLM's EngineArgs.
    """

    def __init__(
        self,
        role,
        model,
        *,
        tp=1,
        dp=1,
        blocks=24,
        draft=None,
        additional=None,
        files=None,
        settings=None,
        siblings=None,
        on_failure="fail",
        loaded=None,
        oracle=True,
        **arguments,
    ):
        if draft and "model" in draft:
            draft = draft | {"model": models.checkpoint(draft["model"])}
        if "text_config" in models.config_of(model):
            arguments.setdefault("language_model_only", True)
        given = EngineArgs(
            model=models.checkpoint(model, files),
            tensor_parallel_size=tp,
            data_parallel_size=dp,
            data_parallel_size_local=1,
            num_gpu_blocks_override=blocks,
            speculative_config=copy.deepcopy(draft),
            additional_config=copy.deepcopy(additional or {}),
            kv_transfer_config=_transfer_config(role, settings, siblings, on_failure),
            **_DEFAULTS | arguments,
        )
        self.process = Process()  # the scheduler's
        self.ranks = []
        self.core = None
        try:
            with self.process:
                self._start(given, loaded)
            self.forward = Forward(self.ranks, self.scheduler) if oracle else None
        except BaseException:
            self.__exit__()
            raise
        self.computed = 0  # prompt tokens that the model has run
        self.outputs = {}  # the last that each request's client was told
        self._stats = ConnectorStats()
        self.connector.get_kv_connector_stats = self._keep_stats

    def _start(self, arguments, loaded):
        self.config = config = arguments.create_engine_config()
        self._become_the_last_replica()
        self.ranks = [Rank(config, number) for number in range(config.parallel_config.world_size)]
        for rank in self.ranks:
            rank.load()
            if loaded:
                with rank.running():
                    loaded(rank)
        with mock.patch.multiple(core, freeze_gc_heap=mock.DEFAULT, enable_envs_cache=mock.DEFAULT):
            self.core = core.EngineCore(config, lambda _: InThisProcess(config, self.ranks), False)
        self.scheduler = self.core.scheduler
        children = getattr(self.scheduler.connector, "_connectors", [self.scheduler.connector])
        (self.connector,) = (each for each in children if type(each).__name__ == "PdkvConnector")
        # Blocks in order, and the same on both sides, would hide a wrong table.
        pool = self.scheduler.kv_cache_manager.block_pool
        free = pool.get_new_blocks(pool.get_num_free_blocks())
        random.Random(config.kv_transfer_config.kv_role).shuffle(free)
        pool.free_blocks(free)

    def _become_the_last_replica(self):
        """As vLLM does when it starts a data-parallel engine's process."""
        parallel = self.config.parallel_config
        parallel.data_parallel_index = parallel.data_parallel_size - 1
        parallel.data_parallel_rank_local = 0
        if self.config.model_config.is_moe:
            parallel.data_parallel_rank = parallel.data_parallel_index
        else:  # the replicas of a dense model have nothing to do with each other
            parallel.data_parallel_size = 1

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.core:
            self.core.scheduler.connector.shutdown()
        for rank in self.ranks:
            if rank.connector:
                rank.connector.shutdown()

    def add(self, tokens, parameters=None, *, max_tokens=1, name=None, extra=None, **more):
        """Start a request with these kv_transfer_params. `extra` are its other extra_args."""
        assert len(tokens) < self.config.model_config.max_model_len, "it would never run"
        extra = {"kv_transfer_params": parameters} | (extra or {})
        sampling = SamplingParams(max_tokens=max_tokens, extra_args=extra)
        name = name or f"request-{next(_ids)}"
        hasher = self.core.request_block_hasher
        request = Request(name, list(tokens), sampling, None, block_hasher=hasher, **more)
        with self.process:
            self.scheduler.add_request(request)
        return request

    def step(self):
        with self.process:
            plan = self.scheduler.schedule()
            self.take(plan, self.execute(plan))

    def take(self, plan, output):
        for batch in self.scheduler.update_from_output(plan, output).values():
            self.outputs |= {each.request_id: each for each in batch.outputs}

    def execute(self, plan):
        if self.forward:
            self.forward.prepare(plan)
        for rank in self.ranks:
            rank.connector.handle_preemptions(plan.kv_connector_metadata)
            rank.connector.bind_connector_metadata(plan.kv_connector_metadata)
        names = list(plan.num_scheduled_tokens)
        sampled = [self._run(name, count) for name, count in plan.num_scheduled_tokens.items()]
        outputs = []
        for rank in self.ranks:
            output = copy.copy(EMPTY_MODEL_RUNNER_OUTPUT)
            output.req_ids = names
            output.sampled_token_ids = sampled
            if npu.HAS_V1_RUNNER:
                output.req_id_to_index = {name: at for at, name in enumerate(names)}
            output.kv_connector_output = _end_step(rank.connector, plan)
            outputs.append(output)
        output = self.core.model_executor.kv_output_aggregator.aggregate(outputs)
        if self.forward:
            self.forward.on_loaded(output.kv_connector_output.finished_recving or ())
        return output

    def _run(self, name, count):
        """The tokens that the model samples. It rejects every drafted one."""
        request = self.scheduler.requests[name]
        start = request.num_computed_tokens - count
        stop = min(request.num_computed_tokens, request.num_tokens)
        self.computed += max(0, min(stop, request.num_prompt_tokens) - start)
        if self.forward:
            self.forward.run(request, start, stop)
        return [SAMPLED] if stop == request.num_tokens else []

    def run_until(self, condition, *others):
        """Step this engine, and the others beside it."""
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, "it did not happen in two minutes"
            for engine in (self, *others):
                engine.step()
            time.sleep(0.002)

    def drain(self, *others):
        """Run until nothing is left, and check that every block has come back."""
        self.run_until(lambda: not self.scheduler.has_requests(), *others)
        assert self.scheduler.kv_cache_manager.usage == 0, "a block has leaked"

    def ticket(self, tokens, **more):
        request = self.add(tokens, {"do_remote_decode": True}, **more)
        self.run_until(request.is_finished)
        return self.outputs[request.request_id].kv_transfer_params

    def _keep_stats(self):
        self._stats.aggregate(type(self.connector).get_kv_connector_stats(self.connector))

    def count(self, name):
        """One of the connector's counters, such as "loaded_tokens"."""
        self._keep_stats()
        return self._stats.reduce().get(name, 0)


def _end_step(connector, plan):
    connector.start_load_kv(None)
    connector.wait_for_save()
    if npu.HAS_V1_RUNNER:
        sent, received = connector.get_finished(plan.finished_req_ids)
        ended = {"finished_sending": sent, "finished_recving": received}
    else:
        ended = dataclasses.asdict(connector.get_transfer_results(plan.finished_req_ids))
    output = KVConnectorOutput(
        **ended,
        invalid_block_ids=connector.get_block_ids_with_load_errors(),
        kv_connector_worker_meta=connector.build_connector_worker_meta(),
    )
    connector.clear_connector_metadata()
    return output


def prompt_first(prompt, decode, tokens):
    return decode.add(tokens, prompt.ticket(tokens))


def decode_first(prompt, decode, tokens):
    """As behind vllm-ascend's layerwise proxy, which relays a post from the decode engine."""
    posts = queue.Queue()
    with Proxy() as proxy:
        name = f"cmpl-{proxy.expect(lambda _, post: posts.put(post))}-0-0123abcd"
        request = decode.add(tokens, proxy.parameters, name=name)
        decode.run_until(posts.qsize)
    prompt.add(tokens, posts.get(), name=name)
    return request


def move(prompt, decode, tokens, order=prompt_first):
    """Move one request between two idle engines, and check all that can be checked.

    Every layer of every decode rank holds what the oracle says, the last block's tail is zero,
    nothing else was written, only the last token is computed again, and no block leaks.
    """
    for engine, byte in ((prompt, 0x3C), (decode, 0x5A)):
        assert engine.scheduler.reset_prefix_cache()
        engine.forward.scribble(byte)
    ours, theirs = ({layer.name for layer in each.forward.layers} for each in (decode, prompt))
    decode.forward.unsent = ours - theirs
    decode.forward.compared.clear()
    computed = decode.computed
    request = order(prompt, decode, tokens)
    decode.drain(prompt)
    prompt.drain()
    assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
    assert decode.computed - computed == 1
    assert {rank for rank, _ in decode.forward.compared} == set(range(len(decode.ranks)))
