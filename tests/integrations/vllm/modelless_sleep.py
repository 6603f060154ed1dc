"""vLLM's own code for pausing and sleeping, around an engine without a model."""

import queue

from vllm.v1.engine import core
from vllm.v1.executor.abstract import Executor

from tests.integrations.vllm import weight_workers
from tests.integrations.vllm.unmapping import Sleeper


class _Worker(Sleeper, weight_workers.Worker):
    caches = ()

    def cache_tensors(self):
        return self.caches

    def _nothing(self):
        pass

    synchronize_device = reset_mm_cache = reset_encoder_cache = _nothing


class _Executor(Executor):
    def __init__(self, side):
        super().__init__(side.config)
        self._side = side
        self.workers = [_Worker(side.config, rank) for rank in range(len(side.workers))]
        # The last worker unmaps all the ranks' caches, since the engine does not keep them apart.
        self.workers[-1].caches = [view for group in side._heads for view, _ in group]

    def _init_executor(self):
        pass

    def check_health(self):
        pass

    def remove_lora(self, number):
        return True

    def get_kv_connector_handshake_metadata(self):
        return [self._side.handshakes]

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        function = getattr(_Worker, method) if isinstance(method, str) else method
        return weight_workers.Executor.collective_rpc(self, function, timeout, args, kwargs)

    _copy = staticmethod(weight_workers.Executor._copy)


class Operator:
    """Gives the engine a core that can sleep: a server's, or one `in_process` of its caller."""

    def __init__(self, side, *, in_process=False):
        kind = core.EngineCore if in_process else core.EngineCoreProc
        self._side = side
        side.core = self.core = kind.__new__(kind)
        vars(self.core).update(
            vllm_config=side.config,
            scheduler=side.scheduler,
            model_executor=_Executor(side),
            mm_receiver_cache=None,
            batch_queue=None,
            engines_running=False,
            output_queue=queue.Queue(),
            _idle_state_callbacks=[],
            _kv_cache_reclaimable=False,
        )
        if hasattr(core, "CheckpointState"):
            self.core._checkpoint_state = core.CheckpointState.RUNNING

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.core.model_executor.workers, workers = [], self.core.model_executor.workers
        for worker in workers:
            worker.wake_up()

    def wait_for(self, future):
        """Take steps as a server's loop does, until a pause is complete."""
        if future:
            self._side.run_until(lambda: not self.core.has_work())
            self.core._notify_idle_state_callbacks()
            future.result(timeout=0)

    def sleep(self, *args, **kwargs):
        self.wait_for(self.core.sleep(*args, **kwargs))
