"""Three pulls go wrong, and each ends with the right bytes in the cache. Needs only pdkv.

Both engines are in one process, which the simulator allows. An NPU needs a process for each.
"""

import logging
import sys

import numpy as np

import pdkv
from pdkv.sim import Fault, inject

BLOCK_SIZE = 16
NUM_BLOCKS = 16
NUM_TOKENS = 70
SHAPE = {"layers": 4, "num_blocks": NUM_BLOCKS, "kv_heads": 2, "head_dim": 64}
PROMPT_BLOCKS = [9, 7, 5, 3, 1]
# The right KV of the prompt, as [layer, K or V, token, head, value].
KV = np.random.default_rng(0).random((4, 2, NUM_TOKENS, 2, 64)).astype(np.float16)


def slots(blocks, positions):
    """An index into a tensor: the block of each position, and its row in that block."""
    return [blocks[at // BLOCK_SIZE] for at in positions], [at % BLOCK_SIZE for at in positions]


def prefill(cache, blocks, positions):
    """Stands in for a model: it writes the KV of these positions."""
    for layer, values in zip(cache.tensors, KV, strict=True):
        for tensor, value in zip(layer, values, strict=True):
            tensor[slots(blocks, positions)] = value[positions]


def main():
    logging.getLogger("pdkv").setLevel(logging.ERROR)  # result.attempts is printed instead
    source, cache = (pdkv.KVCache.allocate(**SHAPE, block_size=BLOCK_SIZE) for _ in range(2))
    prefill(source, PROMPT_BLOCKS, range(NUM_TOKENS))
    pool = pdkv.BlockPool(NUM_BLOCKS)

    with pdkv.PromptAgent(source) as prompt, pdkv.DecodeAgent(cache) as decode:

        def pull(request_id, timeout=None):
            print(request_id)
            for k, v in cache.tensors:  # so that nothing passes on an earlier pull's KV
                k[:] = v[:] = 0
            ticket = prompt.offer(request_id, PROMPT_BLOCKS, NUM_TOKENS)
            return decode.pull(ticket, into=pool, timeout=timeout).result()

        def finish(result):
            """All that an engine has to do, however the pull ended."""
            blocks = result.blocks + pool.allocate(len(PROMPT_BLOCKS) - len(result.blocks))
            prefill(cache, blocks, result.recompute)
            held = [[t[slots(blocks, range(NUM_TOKENS))] for t in layer] for layer in cache.tensors]
            pool.free(blocks)

            for attempt in result.attempts:
                print(f"  {attempt.status} -> {attempt.action}")
            print(f"  loaded {result.loaded_tokens} tokens, recomputed {len(result.recompute)}")
            if not np.array_equal(held, KV):
                sys.exit("  some bytes are wrong")
            print("  every byte is right\n")

        with inject(Fault("pull", pdkv.Status.NOT_YET_LINK, times=1)):
            finish(pull("the link is gone"))

        with inject(Fault("pull", pdkv.Status.DEVICE_OUT_OF_MEMORY, times=2)):
            finish(pull("the device is short of memory"))

        # No fault here: other requests really hold all but two blocks, until after the deadline.
        others = pool.allocate(pool.available - 2)
        result = pull("the pool has too few blocks", timeout=2)
        pool.free(others)
        finish(result)


if __name__ == "__main__":
    main()
