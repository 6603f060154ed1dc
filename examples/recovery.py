"""Three pulls of a real model's KV go wrong, and each ends in the tokens of a single process.

Needs pdkv's `model` extra. The small engine around transformers is the one that `pdkv demo`
uses; it is not public API, so copy pdkv/rig/model.py if you want to build on it.
"""

import logging
import sys
from functools import partial

import pdkv
from pdkv.rig.child import Child
from pdkv.rig.model import ModelPrompt, PagedModel, encode, generate_alone, load
from pdkv.sim import Fault, inject

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = (
    "The lighthouse keeper's name was Maren. She had a grey cat called Tuesday, and every night "
    "she climbed 112 steps to light the lamp. What was the cat called, and how many steps were "
    "there?"
)
NEW_TOKENS = 32
NUM_BLOCKS = 16


def main():
    logging.getLogger("pdkv").setLevel(logging.ERROR)  # result.attempts is printed instead
    tokenizer, model = load(MODEL)
    tokens = encode(tokenizer, PROMPT)
    engine = PagedModel(model, num_blocks=NUM_BLOCKS)
    pool = pdkv.BlockPool(NUM_BLOCKS)

    with (
        Child("prompt", partial(ModelPrompt, MODEL)) as prompt,
        pdkv.DecodeAgent(engine.cache) as decode,
    ):
        expected = generate_alone(model, tokens, NEW_TOKENS)
        print(f"One process: {tokenizer.decode(expected)!r}")
        needed = len(prompt.call(ModelPrompt.prefill, tokens))

        def pull(request_id, timeout=None):
            print(f"\n{request_id}")
            for layer in engine.cache.tensors:  # so that nothing passes on an earlier pull's KV
                for tensor in layer:
                    tensor.zero_()
            ticket = prompt.call(ModelPrompt.offer, request_id)
            return decode.pull(ticket, into=pool, tokens=tokens, timeout=timeout).result()

        def answer(result):
            """All that an engine has to do, however the pull ended."""
            blocks = result.blocks + pool.allocate(needed - len(result.blocks))
            engine.computed = 0
            engine.prefill(tokens, blocks, result.recompute)
            made = engine.generate(tokens, blocks, NEW_TOKENS)
            pool.free(blocks)

            for attempt in result.attempts:
                print(f"  {attempt.status} -> {attempt.action}")
            print(f"  loaded {result.loaded_tokens} tokens, recomputed {engine.computed}")
            if made != expected:
                sys.exit(f"  other tokens: {tokenizer.decode(made)!r}")
            print(f"  the same {NEW_TOKENS} tokens")

        with inject(Fault("pull", pdkv.Status.NOT_YET_LINK, times=1)):
            answer(pull("the link is gone"))

        with inject(Fault("pull", pdkv.Status.DEVICE_OUT_OF_MEMORY, times=2)):
            answer(pull("the device is short of memory"))

        # No fault here: other requests really hold all but two blocks, until after the deadline.
        others = pool.allocate(pool.available - 2)
        result = pull("the pool runs dry", timeout=2)
        pool.free(others)
        answer(result)


if __name__ == "__main__":
    main()
