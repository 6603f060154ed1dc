"""vLLM's MooncakeConnector, with the two things that it lacks to be timed on a CPU.

An engine loads this as its `kv_connector_module_path`. The transfer itself is untouched.
"""

from unittest import mock

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector


class MooncakeConnector(mooncake_connector.MooncakeConnector):
    def __init__(self, vllm_config, role, kv_cache_config):
        # Its worker asks for the accelerator's index, which raises where there is none. It only
        # passes that to `set_device`, which does nothing on a CPU.
        with mock.patch("torch.accelerator.current_device_index", return_value=0):
            super().__init__(vllm_config, role, kv_cache_config)

    @classmethod
    def build_prom_metrics(cls, *args):
        return _Metrics(*args)


class _Metrics(KVConnectorPromMetrics):
    """Puts on /metrics what the connector measures of each transfer, and would only log."""

    def __init__(self, *args):
        super().__init__(*args)
        self._seconds = self._histogram_cls("mooncake_transfer_seconds", "The time of a write.")
        self._bytes = self._counter_cls("mooncake_transferred_bytes", "The bytes written.")

    def observe(self, transfer_stats_data, engine_idx=0):
        for seconds in transfer_stats_data["transfer_duration"]:
            self._seconds.observe(seconds)
        self._bytes.inc(sum(transfer_stats_data["bytes_transferred"]))
