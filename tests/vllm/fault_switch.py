"""A vLLM worker extension, with which a test breaks things inside a running engine."""

import contextlib

import pdkv.sim


class FaultSwitch:
    def start_faults(self, text):
        self.fault_scope = contextlib.ExitStack()
        self.faults = self.fault_scope.enter_context(pdkv.sim.inject(*pdkv.sim.parse_faults(text)))

    def stop_faults(self):
        self.fault_scope.close()

    def faults_fired(self):
        return sum(self.faults.fired)

    def zero_cache(self):
        for layer in self.model_runner.kv_caches:
            layer.data.zero_()
