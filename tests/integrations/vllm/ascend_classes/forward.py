"""In place of the model's forward pass: writes what the oracle says, and checks what it finds."""

import torch

from tests.integrations.vllm.ascend_classes import oracle

SAMPLED = 7


class Forward:
    """`compared` counts the values that were found right, by rank and layer."""

    def __init__(self, ranks, scheduler):
        self._scheduler = scheduler
        self.layers = [layer for rank in ranks for layer in oracle.layers_of(rank, scheduler)]
        self.compared = {}
        self.unsent = set()  # layers that the other engine lacks, and that must load as zeros
        self._reached = {}
        self._loaded = {}  # the block tables that each load had
        self._zeroes = ranks[0].zeroes_new_blocks
        self._scribbled = None

    def scribble(self, byte):
        """Overwrite all the caches. The next load must leave that in all but its own blocks."""
        for memory in self._memory():
            memory.fill_(byte)
        self._scribbled = byte

    def on_loaded(self, names):
        for name in names:
            self._loaded[name] = self._scheduler.kv_cache_manager.get_block_ids(name)
            if self._scribbled is not None:
                self._check_other_blocks(self._loaded[name])

    def prepare(self, plan):
        """What the model runner does to blocks before the connector hears of a step."""
        if self._zeroes and plan.new_block_ids_to_zero:
            attention = (layer for layer in self.layers if isinstance(layer, oracle.Attention))
            for blocks in (blocks for layer in attention for blocks in layer.blocks):
                blocks[plan.new_block_ids_to_zero] = 0
        for blocks in (blocks for layer in self.layers for blocks in layer.blocks):
            for source, target in getattr(plan, "kv_cache_block_copies", None) or ():
                blocks[target] = blocks[source]

    def run(self, request, start, stop):
        name = request.request_id
        tables = self._scheduler.kv_cache_manager.get_block_ids(name)
        keys = oracle.keys_of(list(request.all_token_ids)[:stop])
        if start and self._reached.get(name) != start:
            self._check(tables, keys[:start])
        loaded = self._loaded.pop(name, None)
        if loaded and start:
            for layer in self.layers:
                layer.check_tail(loaded[layer.group], start)
        for layer in self.layers:
            layer.write(tables[layer.group], keys, start)
        self._reached[name] = stop
        self._scribbled = None

    def _check(self, tables, keys):
        for layer in self.layers:
            count = layer.check(tables[layer.group], keys, zeros=layer.name in self.unsent)
            key = layer.rank, layer.name
            self.compared[key] = self.compared.get(key, 0) + count

    def _check_other_blocks(self, tables):
        # With the request's own blocks scribbled over for a moment, all the memory must be alike.
        own = [
            (blocks, [block for block in tables[layer.group] if block])
            for layer in self.layers
            for blocks in layer.blocks
        ]
        saved = [blocks[ids] for blocks, ids in own]
        for blocks, ids in own:
            pattern = torch.full((blocks.element_size(),), self._scribbled, dtype=torch.uint8)
            blocks[ids] = pattern.view(blocks.dtype)
        for memory in self._memory():
            assert memory.aminmax() == (self._scribbled,) * 2, (
                "a write outside the request's blocks"
            )
        for (blocks, ids), values in zip(own, saved, strict=True):
            blocks[ids] = values

    def _memory(self):
        """Each allocation that holds caches, as bytes."""
        storages = (blocks.untyped_storage() for layer in self.layers for blocks in layer.blocks)
        distinct = {storage.data_ptr(): storage for storage in storages}
        return [torch.empty(0, dtype=torch.uint8).set_(each) for each in distinct.values()]
