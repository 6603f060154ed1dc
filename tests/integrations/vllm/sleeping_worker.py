"""vLLM's CPU worker ignores sleep mode. This one unmaps its cache and its weights."""

from vllm.v1.worker.cpu_worker import CPUWorker

from tests.integrations.vllm.unmapping import Sleeper


class SleepingWorker(Sleeper, CPUWorker):
    def cache_tensors(self):
        return self.model_runner.kv_caches
