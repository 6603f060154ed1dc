"""A device's KV cache in miniature.

A CPU copies memory far more slowly than an NPU does. So a cache and its staging area are `SCALE`
times smaller than real ones, with as many tensors and blocks, which brings a gather down to about a
device's time. The modelled link charges for the real size.
"""

import os
from dataclasses import dataclass

import pdkv
from pdkv.tools.rig.pattern import PatternedCache

SCALE = 256
STAGING_BYTES = (128 << 20) // SCALE
KIB = 1 << 10
_FLOAT16_BYTES = 2


@dataclass(frozen=True)
class Model:
    """The cache of a real model, as vllm-ascend allocates it.

    `allocations` describes one layer. Each allocation lists its tensors, by the real size of one
    block. The tensors of one allocation are of one size, and lie side by side in each block's page.
    """

    layers: int
    allocations: tuple[tuple[int, ...], ...]

    @property
    def page_bytes(self):
        return [sum(tensors) for tensors in self.allocations]

    @property
    def block_bytes(self):
        return self.layers * sum(self.page_bytes)


MODELS = {
    "mla": Model(61, ((128 * KIB,), (16 * KIB,))),  # DeepSeek-V3: the latent, and the rope
    "gqa": Model(94, ((32 * KIB, 32 * KIB),)),  # Qwen3-235B, one device of four
    "llama8b": Model(32, ((32 * KIB,), (32 * KIB,))),
    "tp8-small": Model(80, ((4 * KIB,), (4 * KIB,))),
}


@dataclass(frozen=True)
class ScaledShape:
    """A miniature of a model's cache.

    A scaled block has too few bytes for its real number of tokens, so by default it holds four.
    With `world_size` above 1, this is the cache of one rank, which holds `kv_heads` of the heads.
    """

    model: Model
    num_blocks: int
    block_size: int = 4
    kv_heads: int = 1
    rank: int = 0
    world_size: int = 1

    def allocate(self):
        """Make the cache, of torch tensors, and select the copier that an NPU runs."""
        os.environ |= {"PDKV_SIM_COPIER": "torch", "PDKV_SIM_PROFILE": "", "OMP_NUM_THREADS": "1"}
        import torch  # only now, since OpenMP reads its variable as it loads

        def tensors_of(allocation):
            rows = self.block_size * self.kv_heads
            head_dim, rest = divmod(allocation[0], SCALE * rows * _FLOAT16_BYTES)
            if rest:
                raise ValueError(f"{allocation[0]} bytes do not scale down to {rows} equal rows")
            page = (len(allocation), self.block_size, self.kv_heads, head_dim)
            pages = torch.zeros(self.num_blocks, *page, dtype=torch.float16)
            return [pages[:, place] for place in range(len(allocation))]

        layers = [
            tuple(tensor for each in self.model.allocations for tensor in tensors_of(each))
            for _ in range(self.model.layers)
        ]
        shard = None
        if self.world_size > 1:
            heads = range(self.rank * self.kv_heads, (self.rank + 1) * self.kv_heads)
            shard = pdkv.Shard(rank=self.rank, world_size=self.world_size, heads=heads)
        return PatternedCache(pdkv.KVCache(layers, block_size=self.block_size, shard=shard))
