"""vllm-ascend's ways to lay out a cache, over random bytes."""

import math

import torch

import pdkv

BLOCKS, SIZE, HEADS = 6, 8, 3
BF16, INT8, FP8 = torch.bfloat16, torch.int8, torch.float8_e4m3fn
LATENTS = [(64, BF16), (8, BF16)]
INDEXER = [(32, INT8), (1, torch.float16)]


class Memory:
    """Gives out tensors from one allocation, or from one each, and keeps the bytes under them."""

    def __init__(self, shared, skip=0):
        self.buffers, self.shared, self.skip, self.used = [], shared, skip, 0
        self.random = torch.Generator().manual_seed(1)

    def take(self, *shape, dtype=BF16):
        size = math.prod(shape) * dtype.itemsize
        if not (self.shared and self.buffers):
            room = 1 << 18 if self.shared else self.skip + size + 3
            self.buffers.append(torch.randint(1, 128, (room,), dtype=INT8, generator=self.random))
            self.used = self.skip
        self.used += size
        return self.buffers[-1][self.used - size : self.used].view(dtype).view(shape)

    def snapshot(self):
        return torch.cat(self.buffers)


def paged(memory, inner=(SIZE, HEADS, 16), padding=0, dtype=BF16):
    values = 2 * math.prod(inner)
    pages = memory.take(BLOCKS, values + padding, dtype=dtype)
    return pages[:, :values].unflatten(1, (2, *inner)).unbind(1)


def planes(memory, kinds, heads=1):
    return tuple(memory.take(BLOCKS, SIZE, heads, width, dtype=dtype) for width, dtype in kinds)


FORMS = {
    "K and V in a page": ("NHD", paged),
    "by head": ("HND", lambda memory: paged(memory, (HEADS, SIZE, 16))),
    "opaque": ("packed", lambda memory: paged(memory, (HEADS, SIZE, 16))),
    "padded": ("NHD", lambda memory: paged(memory, padding=16)),
    "odd sizes": ("NHD", lambda memory: paged(memory, (SIZE, HEADS, 5), 3, FP8)),
    "K and V in a row": ("NHD", lambda memory: memory.take(BLOCKS, SIZE, HEADS, 32).chunk(2, 3)),
    "K and V apart": ("NHD", lambda memory: planes(memory, [(16, BF16)] * 2, HEADS)),
    "MLA": ("NHD", lambda memory: planes(memory, LATENTS)),
    "indexer with scales": ("NHD", lambda memory: planes(memory, LATENTS + INDEXER)),
}


def make(form, layers=2, *, shared=True, skip=0):
    """A cache, and the memory under it."""
    order, layer = FORMS[form]
    with torch.inference_mode():  # as in an engine
        memory = Memory(shared, skip)
        tensors = [layer(memory) for _ in range(layers)]
    return pdkv.KVCache(tensors, block_size=SIZE, layout=order), memory
