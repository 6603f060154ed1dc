"""Caches whose bytes say where they belong, so that a misplaced one is always noticed."""

import threading
import time
import zlib

import numpy as np

import pdkv

SHAPE = {"layers": 2, "num_blocks": 32, "block_size": 4, "kv_heads": 2, "head_dim": 8}
UNTOUCHED = 0xA5


def make_cache(**changes):
    """A small cache in which every byte is UNTOUCHED."""
    cache = pdkv.KVCache.allocate(**SHAPE | changes)
    for _, _, view in byte_views(cache):
        view[...] = UNTOUCHED
    return cache


def byte_views(cache):
    """(layer, index, a [block, token, head, byte] view) for each tensor of a NumPy cache."""
    layers = cache.tensors
    for name, layer in layers.items() if isinstance(layers, dict) else enumerate(layers):
        for index, tensor in enumerate(layer):
            view = tensor.view(np.uint8)
            yield (
                name,
                index,
                view if cache._layout.tilings[0].order == "NHD" else view.swapaxes(1, 2),
            )


def kv_bytes(request, layer, index, tokens, heads, width):
    """The right [token, head, byte] values; never 0 or UNTOUCHED."""
    seed = np.uint64(zlib.crc32(f"{request}/{layer}/{index}".encode()))
    token, head, byte = np.ix_(*(np.array(r, np.uint64) for r in (tokens, heads, range(width))))
    mixed = (seed + token * 1_000_003 + head * 10_007 + byte) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return (mixed >> np.uint64(57)).astype(np.uint8) + 1


def _places(cache, request, blocks, tokens):
    positions = np.array(tokens, int)
    index = np.array(blocks, int)[positions // cache.block_size], positions % cache.block_size
    for layer, number, view in byte_views(cache):
        heads = cache.shard.heads or range(view.shape[2])
        yield view, index, kv_bytes(request, layer, number, tokens, heads, view.shape[3])


def prefill(cache, request, blocks, num_tokens):
    for view, index, right in _places(cache, request, blocks, range(num_tokens)):
        view[index] = right


def holds(cache, request, blocks, tokens):
    """Whether the positions in the range `tokens` have the request's KV."""
    return all(
        np.array_equal(view[index], right)
        for view, index, right in _places(cache, request, blocks, tokens)
    )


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
    kept = -(-result.loaded_tokens // cache.block_size)
    assert result.recompute.start == result.loaded_tokens
    assert holds(cache, request, into, range(skipped * cache.block_size, result.loaded_tokens))
    by_token = not cache._layout.tilings[0].opaque
    if by_token and kept > skipped and (rows := result.loaded_tokens % cache.block_size):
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
