"""Engines that serve many requests at once, on this release of pdkv or on the last."""

import pdkv
from tests.engines import holds, make_cache, prefill

TOKENS = 30
_BLOCKS = 8  # in a request
_SHAPE = {"num_blocks": 1024}


class _Engine:
    """`model` stands for the weights: it decides the bytes of a request's KV."""

    def __init__(self, model, **settings):
        self._model, self._cache = model, make_cache(**_SHAPE)
        self._pool = pdkv.BlockPool(self._cache.num_blocks)
        super().__init__(self._cache, **settings)


class PromptEngine(_Engine, pdkv.PromptAgent):
    def run(self, request):
        for done in self.released():
            self._pool.free(done.blocks)
        blocks = self._pool.allocate(_BLOCKS)
        prefill(self._cache, f"{self._model}/{request}", blocks, TOKENS)
        return self.offer(request, blocks, TOKENS).to_dict()


class DecodeEngine(_Engine, pdkv.DecodeAgent):
    def run(self, request, ticket):
        """It cannot compute a prompt, so anything but all the right KV fails the request."""
        blocks = self._pool.allocate(_BLOCKS)
        tokens = range(TOKENS) if isinstance(ticket, pdkv.OfferName) else None
        result = self.pull(ticket, into=blocks, tokens=tokens).result()
        right = holds(self._cache, f"{self._model}/{request}", blocks, range(TOKENS))
        self._pool.free(blocks)
        return ("ok" if right else "wrong KV") if result.ok else result.message
