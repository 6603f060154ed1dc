"""The processes of an engine: each has an agent, and a thread in place of the engine's Python."""

import contextlib
import ctypes
import logging
import mmap
import random
import threading
import time
import uuid

import numpy as np

import pdkv
from pdkv import KVCache
from workers.scaled import ScaledShape

# The seconds of each step with the GIL, and then without it.
ENGINES = {"idle": (0, 0.05), "stepping": (0.01, 0.02), "busy": (0.05, 0)}


class Side(contextlib.ExitStack):
    """`shape` is a ScaledShape, or the arguments of `KVCache.allocate`.

    A `private` cache is in memory that no peer can map, as a scaled one always is.
    """

    def __init__(self, shape, private=False):
        super().__init__()
        logging.getLogger("pdkv").addHandler(logging.NullHandler())  # failures are in the results
        self.cache = None
        if isinstance(shape, ScaledShape):
            self.cache = shape.allocate()
        elif shape:
            self.cache = _private_cache(**shape) if private else KVCache.allocate(**shape)
        self._engine = None

    def open(self, agent):
        self.agent = self.enter_context(agent)
        self.address = agent.address

    def set_engine(self, name):
        first, self._engine = self._engine is None, ENGINES[name]
        if first:
            threading.Thread(target=self._run_engine, daemon=True).start()

    def _run_engine(self):
        # PyDLL keeps the GIL over a call. So the thread contends for it without using a core,
        # which a real host has to spare and a small one does not.
        usleep = ctypes.PyDLL(None).usleep
        while True:
            python, device = self._engine
            until = time.perf_counter() + python
            while time.perf_counter() < until:
                usleep(100)
            if device:
                time.sleep(device * random.uniform(0.8, 1.2))

    def words(self):
        """Each tensor as a row of 16-bit words for each block."""
        tensors = (np.asarray(tensor) for layer in self.cache.tensors for tensor in layer)
        return [tensor.view(np.uint16).reshape(self.cache.num_blocks, -1) for tensor in tensors]

    def fill(self):
        for tensor, rows in enumerate(self.words()):
            rows[:] = _pattern(tensor, range(len(rows)), rows.shape[1])

    def check(self, src, dst):
        """That the blocks `dst` hold what `fill` puts in the blocks `src`."""
        for tensor, rows in enumerate(self.words()):
            if (rows[dst] != _pattern(tensor, src, rows.shape[1])).any():
                raise RuntimeError("a pull loaded wrong bytes")


def _pattern(tensor, blocks, width):
    """Words that differ with the tensor, the block and the place in the block."""
    firsts = np.array(blocks) * 40_503 + tensor * 977 + 1
    return firsts.astype(np.uint16)[:, None] + np.arange(width).astype(np.uint16)


def _private_cache(layers, num_blocks, block_size, kv_heads, head_dim):
    def tensor(dim):
        memory = mmap.mmap(-1, num_blocks * block_size * kv_heads * dim * 2, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(memory, np.float16).reshape(num_blocks, block_size, kv_heads, dim)

    tensors = [tuple(map(tensor, head_dim)) for _ in range(layers)]
    return KVCache(tensors, block_size=block_size)


class Rank(Side):
    def __init__(self, shape, **settings):
        super().__init__(shape)
        self.open(pdkv.PromptRank(self.cache, **settings))


class Prompt(Side):
    """An engine of one device; or with `ranks`, the desk over those addresses."""

    def __init__(self, shape, private=False, ranks=(), **settings):
        super().__init__(None if ranks else shape, private)
        self._block_size = (
            shape.block_size if isinstance(shape, ScaledShape) else shape["block_size"]
        )
        if ranks:
            self.open(pdkv.PromptAgent.for_ranks(ranks, **settings))
        else:
            self.open(pdkv.PromptAgent(self.cache, **settings))

    def offer(self, prompts, readers=1, lengths=None):
        """A ticket for each list of blocks. They are full, unless `lengths` gives the tokens."""
        self.agent.released()
        lengths = lengths or [len(blocks) * self._block_size for blocks in prompts]
        return [
            self.agent.offer(uuid.uuid4().hex, blocks, tokens, readers=readers).to_dict()
            for blocks, tokens in zip(prompts, lengths, strict=True)
        ]

    def offer_unwritten(self, num_tokens):
        self._growing = uuid.uuid4().hex
        return self.agent.offer(self._growing, [], num_tokens, written=0).to_dict()

    def prefill(self, blocks, num_tokens, chunk, seconds):
        """Extend that offer after every so many seconds. Gives when the last chunk was written."""
        for written in [*range(chunk, num_tokens, chunk), num_tokens]:
            time.sleep(seconds)
            ended = time.perf_counter()
            so_far = blocks[: -(-written // self._block_size)]
            self.agent.extend(self._growing, so_far, written=written)
        return ended
