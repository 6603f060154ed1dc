"""One process offers a request's KV, and another pulls it. Needs only pdkv."""

import json
import multiprocessing

import pdkv

SHAPE = {"layers": 4, "num_blocks": 16, "block_size": 16, "kv_heads": 2, "head_dim": 64}


def prompt_engine(router):
    cache = pdkv.KVCache.allocate(**SHAPE)
    blocks = [7, 3, 9]
    for k, v in cache.tensors:  # an engine's prefill would write these
        for block in blocks:
            k[block], v[block] = block, -block

    with pdkv.PromptAgent(cache) as prompt:
        ticket = prompt.offer("req-1", blocks=blocks, num_tokens=40)
        router.send(json.dumps(ticket.to_dict()))  # a ticket may travel any way you like
        for done in prompt.released(timeout=60):
            print(f"prompt: {done.request_id} was {done.reason}; blocks {done.blocks} are free")
        router.recv()  # stay until the decode side has unlinked


def decode_engine(router):
    cache = pdkv.KVCache.allocate(**SHAPE)
    with pdkv.DecodeAgent(cache) as decode:
        pull = decode.pull(json.loads(router.recv()), into=[0, 1, 2])  # returns at once
        result = pull.result()
    router.send("done")

    result.raise_for_status()  # an engine would recompute `result.recompute` instead
    k, _ = cache.tensors[-1]
    print(f"decode: {result.loaded_tokens} tokens; blocks 0 to 2 hold {k[:3, 0, 0, 0].tolist()}")


if __name__ == "__main__":
    processes = multiprocessing.get_context("spawn")
    here, there = processes.Pipe()
    child = processes.Process(target=prompt_engine, args=(there,), daemon=True)
    child.start()
    there.close()
    decode_engine(here)
    child.join()
