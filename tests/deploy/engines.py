"""Engines that serve many requests at once, on this release of pdkv or on the last.

They may run beside the last release, so they use only pdkv's public names.
"""

import pdkv
from pdkv.tools.rig.engine import Engine
from pdkv.tools.rig.pattern import PatternedCache

TOKENS = 30
_BLOCKS = 8  # in a request
_SHAPE = {"layers": 2, "num_blocks": 1024, "block_size": 4, "kv_heads": 2, "head_dim": 8}


class _Serving(Engine):
    """`model` stands for the weights: it decides the bytes of a request's KV."""

    def __init__(self, model, agent_class, **settings):
        super().__init__(PatternedCache(pdkv.KVCache.allocate(**_SHAPE)), agent_class, **settings)
        self._model = model
        self._pool = pdkv.BlockPool(self.kv.cache.num_blocks)


class PromptEngine(_Serving):
    def __init__(self, model, **settings):
        super().__init__(model, pdkv.PromptAgent, **settings)

    def run(self, request):
        for done in self.released(0):
            self._pool.free(done.blocks)
        blocks = self._pool.allocate(_BLOCKS)
        self.kv.prefill(f"{self._model}/{request}", blocks, range(TOKENS))
        return self.agent.offer(request, blocks, TOKENS).to_dict()


class DecodeEngine(_Serving):
    def __init__(self, model, **settings):
        super().__init__(model, pdkv.DecodeAgent, **settings)

    def run(self, request, ticket, tokens=None):
        """It cannot compute a prompt, so anything but all the right KV fails the request."""
        blocks = self._pool.allocate(_BLOCKS)
        result = self.agent.pull(ticket, into=blocks, tokens=tokens).result()
        right = self.kv.holds(f"{self._model}/{request}", blocks, range(TOKENS))
        self._pool.free(blocks)
        if not result.ok:
            return result.message
        return "ok" if right else "wrong KV"

    def run_by_name(self, request, address):
        """Pull with no ticket, from the prompt engine at `address`."""
        return self.run(request, pdkv.OfferName(address, "room", TOKENS), range(TOKENS))
