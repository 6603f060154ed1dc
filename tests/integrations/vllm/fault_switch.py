"""A vLLM worker extension, with which a test breaks things inside a running engine."""

import contextlib
import hashlib
import itertools
import os
import time

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group

import pdkv.sim


class FaultSwitch:
    def start_faults(self, text, rank="any"):
        faults = pdkv.sim.parse_faults(text) if rank in ("any", str(self.rank)) else []
        self.fault_scope = contextlib.ExitStack()
        self.faults = self.fault_scope.enter_context(pdkv.sim.inject(*faults))

    def stop_faults(self):
        self.fault_scope.close()

    def faults_fired(self):
        return sum(self.faults.fired)

    def attention_block_size(self):
        """Beside recurrent state, what vLLM chooses depends on the processor."""
        return self.vllm_config.cache_config.block_size

    def zero_cache(self):
        for layer in self.model_runner.kv_caches:
            for tensor in layer if isinstance(layer, list | tuple) else [layer]:
                tensor.data.zero_()

    def pages(self):
        """Digests of the blocks that are not blank, in a cache whose groups have a layer each.

        All are views of the attention layer's pages. Block 0 is vLLM's scratch space.
        """
        layers = [each for each in self.model_runner.kv_caches if torch.is_tensor(each)]
        pages = max(layers, key=lambda layer: layer[0].nbytes)[1:].flatten(1).view(torch.uint8)
        return sorted(hashlib.sha256(page.numpy()).hexdigest() for page in pages if page.any())

    def hold_a_step(self, count, gate):
        """The `count`-th chunk of a growing offer does not end until the file `gate` exists."""
        connector, chunks = get_kv_transfer_group(), itertools.count(1)

        def wait():
            if connector._get_connector_metadata().number and next(chunks) == int(count):
                del connector.wait_for_save
                while not os.path.exists(gate):
                    time.sleep(0.05)
            type(connector).wait_for_save(connector)

        connector.wait_for_save = wait

    def watch_loads(self):
        """Keep `pages()` from when a load has ended, since the next step changes the state."""
        connector = get_kv_transfer_group()
        get_finished = connector.get_finished

        def look(finished):
            sent, received = get_finished(finished)
            if received:
                self.loaded_pages = self.pages()
            return sent, received

        connector.get_finished = look

    def pages_after_the_load(self):
        return self.loaded_pages
