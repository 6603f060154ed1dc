"""Small caches with the rig's pattern, and the checks that tests make on them."""

import math
import threading
import time

import pdkv
from pdkv.tools.rig.pattern import UNTOUCHED, PatternedCache

SHAPE = {"layers": 2, "num_blocks": 32, "block_size": 4, "kv_heads": 2, "head_dim": 8}


def patterned(cache):
    return PatternedCache(cache, cache._layout.tilings[0].order)


def make_cache(**changes):
    """A small cache in which every byte is UNTOUCHED."""
    cache = pdkv.KVCache.allocate(**SHAPE | changes)
    patterned(cache).wipe(UNTOUCHED)
    return cache


def byte_views(cache):
    """(layer, index, a [block, token, head, byte] view) for each tensor of a NumPy cache."""
    kv = patterned(cache)
    for tensor in kv.tensors:
        yield tensor.layer, tensor.number, kv.by_token(tensor.raw)


def prefill(cache, request, blocks, num_tokens):
    patterned(cache).prefill(request, blocks, range(num_tokens))


def holds(cache, request, blocks, tokens):
    """Whether the positions in the range `tokens` have the request's KV."""
    return patterned(cache).holds(request, blocks, tokens)


def filled_with(cache, blocks, *values):
    """Whether each of the blocks is wholly one of `values`."""
    views = [view for _, _, view in byte_views(cache)]
    return all(
        any(all((view[block] == value).all() for view in views) for value in values)
        for block in blocks
    )


def assert_sound(cache, request, into, result, skip_tokens=0):
    """The promise: loaded tokens are right, the rest is clean, and nothing else was written."""
    skipped = skip_tokens // cache.block_size
    kept = math.ceil(result.loaded_tokens / cache.block_size)
    assert result.recompute.start == result.loaded_tokens
    assert holds(cache, request, into, range(skipped * cache.block_size, result.loaded_tokens))
    by_token = not cache._layout.tilings[0].opaque
    rows = result.loaded_tokens % cache.block_size  # of a last block that is part full
    if by_token and kept > skipped and rows:
        assert not any(view[into[kept - 1], rows:].any() for *_, view in byte_views(cache))
    assert filled_with(cache, into[kept:], 0, UNTOUCHED)
    assert filled_with(cache, set(range(cache.num_blocks)) - set(into[skipped:]), UNTOUCHED)


def eventually(condition, seconds=20):
    """For state that has no event to wait on."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value


class Event(threading.Event):
    """Stands in for a device event."""

    query = threading.Event.is_set
