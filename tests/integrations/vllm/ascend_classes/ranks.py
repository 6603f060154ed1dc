"""vllm-ascend's own worker and model runner for each rank, behind an executor for vLLM's core.

A worker builds its model, plans and allocates its cache, and registers it with the connector, all
as on an NPU. The weights are allocated but never read or written, so they take no memory.
"""

import contextlib
import copy
import gc
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.executor.abstract import Executor
from vllm.v1.serial_utils import run_method
from vllm.v1.worker.worker_base import CompilationTimes
from vllm_ascend.worker.worker import NPUWorker

from tests.integrations.vllm.ascend_classes import npu
from tests.integrations.vllm.ascend_classes.processes import Process, as_member


def _build_only(loader, vllm_config, model_config, prefix=""):
    with (
        set_default_torch_dtype(model_config.dtype),
        mock.patch.object(torch.nn.Linear, "reset_parameters"),
    ):
        return initialize_model(vllm_config, prefix=prefix, model_config=model_config).eval()


class _Worker(NPUWorker):
    def _init_device(self):
        self._init_worker_distributed_environment()
        return torch.device("cpu")

    def determine_available_memory(self):
        return 1 << 40  # the engine's `blocks` decides

    def profile_prefill_latency(self, tokens):
        return 1 + tokens / 100 + (tokens / 1000) ** 2  # for 0.23's scheduler of dynamic chunks

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)


class Rank:
    """One worker.

    `modules` and `tensors` have each layer's module and cache by its name. `caches` is the worker's
    KVCacheConfig. To call the worker's own code, be `with rank.running():`.
    """

    def __init__(self, config, number):
        self.number = number
        self.config = copy.deepcopy(config)
        self.connector = None
        self.caches = None
        self.tensors = {}
        self._process = Process()

    @contextlib.contextmanager
    def running(self):
        parallel = self.config.parallel_config
        first = parallel.data_parallel_rank * parallel.world_size
        with (
            self._process,
            as_member(first + self.number, parallel.world_size_across_dp),
            npu.OnTheCpu(),
            set_current_vllm_config(self.config),
        ):
            yield

    def load(self):
        rotary_embedding._ROPE_DICT.clear()
        with (
            self.running(),
            mock.patch.object(DefaultModelLoader, "load_model", _build_only),
            mock.patch.object(gc, "collect"),  # it would take most of the time
        ):
            self.worker = _Worker(self.config, self.number, self.number, "unused")
            self.worker.init_device()
            self.worker.load_model()
            current_platform.update_block_size_for_backend(self.config)
        self.modules = self.config.compilation_config.static_forward_context

    def allocate(self, configs):
        self.caches = configs[self.number]
        with self.running(), self._taking_tensors():
            try:
                self.worker.initialize_from_config(self.caches)
            finally:
                with contextlib.suppress(AssertionError):  # it has none if that refused to start
                    self.connector = get_kv_transfer_group()

    @contextlib.contextmanager
    def _taking_tensors(self):
        runner = self.worker.model_runner
        if npu.HAS_V1_RUNNER:
            allocate = runner.initialize_kv_cache_tensors

            def allocate_and_keep(caches):
                self.tensors = allocate(caches)
                return self.tensors

            runner.initialize_kv_cache_tensors = allocate_and_keep
            yield
            return
        # The plan for copying KDA's states insists on a real device.
        with mock.patch("vllm_ascend.ops.kda_state_copy_plan.initialize_kda_state_copy"):
            yield
        self.tensors = runner.kv_caches_by_layer

    @property
    def models(self):
        """The model, and the draft if this rank has one."""
        runner = self.worker.model_runner
        drafter = runner.drafter if npu.HAS_V1_RUNNER else runner.speculator
        return [self.worker.get_model(), *([drafter.model] if drafter else [])]

    @property
    def zeroes_new_blocks(self):
        """Whether its model runner does, when the scheduler asks. 0.23's seldom does."""
        return not npu.HAS_V1_RUNNER or hasattr(self.worker.model_runner, "_kv_block_zeroer")

    def members(self, layer):
        """A layer's tensors that hold anything."""
        given = self.tensors.get(layer)
        given = given if isinstance(given, list | tuple) else [given]
        return [each for each in given if each is not None and each.numel()]


class InThisProcess(Executor):
    def __init__(self, config, ranks):
        self._ranks = ranks
        super().__init__(config)

    def _init_executor(self):
        pass

    def check_health(self):
        pass

    def shutdown(self):
        pass

    def initialize_from_config(self, configs):
        for rank in self._ranks:
            rank.allocate(copy.deepcopy(configs))
        if npu.HAS_V1_RUNNER:
            self.collective_rpc("compile_or_warm_up_model")

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        results = []
        for rank in self._ranks:
            with rank.running():
                results.append(run_method(rank.worker, method, copy.deepcopy(args), kwargs or {}))
        return results
