"""Agents that run on either release: they use public names alone, and give only plain values."""

import pdkv
from tests.engines import UNTOUCHED, assert_sound, byte_views, make_cache, prefill


class _Device:
    def __init__(self, shape=None, *, rank=0, world_size=1, **settings):
        shape = {"kv_heads": 2} | (shape or {})
        held = shape["kv_heads"] // world_size
        heads = range(rank * held, (rank + 1) * held)
        shard = pdkv.Shard(rank=rank, world_size=world_size, heads=heads)
        self.cache = make_cache(**shape | {"kv_heads": held, "shard": shard})
        super().__init__(self.cache, **settings)

    def prefill(self, request, blocks, num_tokens):
        prefill(self.cache, request, blocks, num_tokens)

    def source(self):
        return pdkv.__file__


class _Offers:
    def ticket(self, *args, **terms):
        return self.offer(*args, **terms).to_dict()

    def ended(self):
        return {each.request_id: each.reason for each in self.released(30)}


class Prompt(_Offers, _Device, pdkv.PromptAgent):
    pass


class Rank(_Device, pdkv.PromptRank):
    pass


class Desk(_Offers, pdkv.PromptAgent):
    pass


class Decode(_Device, pdkv.DecodeAgent):
    def load(self, ticket, request, into, reader=None, **terms):
        """The status and the loaded tokens, after a check of every byte of the cache."""
        for _, _, view in byte_views(self.cache):
            view[...] = UNTOUCHED
        result = self.pull(ticket, into=into, request_id=reader or request, **terms).result()
        assert_sound(self.cache, request, into, result)
        return result.status.name, result.loaded_tokens
