from collections import Counter

import ml_dtypes
import numpy as np
import pytest
import torch

import pdkv
from pdkv import CacheTensor, InvalidArgumentError, KVCache, Shard


def zeros(*shape, dtype="float16"):
    return np.zeros(shape, dtype)


def pages(cache):
    """For each bank, the bytes of a page and the number of its planes."""
    counts = Counter((plane.bank, plane.page_bytes) for plane in cache._layout.planes)
    return [(page_bytes, count) for (_, page_bytes), count in counts.items()]


def test_it_gives_the_tensors_back_as_given():
    tensors = [(zeros(8, 4, 2, 8), zeros(8, 4, 2, 8))]
    cache = KVCache(tensors, block_size=4)
    assert cache.tensors is tensors
    assert (cache.num_blocks, cache.block_size, cache.block_bytes) == (8, 4, 256)


@pytest.mark.parametrize(
    ("dtype", "numpy", "in_torch"),
    [
        ("fp32", np.float32, torch.float32),
        (np.float16, np.float16, torch.float16),
        (torch.bfloat16, ml_dtypes.bfloat16, torch.bfloat16),
        ("fp8", ml_dtypes.float8_e4m3fn, torch.float8_e4m3fn),
        ("int8", np.int8, torch.int8),
    ],
)
def test_numpy_and_torch_caches_of_one_dtype_have_one_layout(dtype, numpy, in_torch):
    shape = {"layers": 2, "num_blocks": 3, "block_size": 4, "kv_heads": 2, "head_dim": 8}
    plain = KVCache.allocate(**shape, dtype=dtype)
    torched = KVCache.allocate(**shape, dtype=dtype, device="cpu")
    assert (plain.tensors[1][0].dtype, plain.tensors[1][0].shape) == (numpy, (3, 4, 2, 8))
    assert torched.tensors[1][0].dtype == in_torch
    assert plain._layout == torched._layout


def test_there_is_one_bank_for_each_page_size():
    mla = KVCache.allocate(layers=3, num_blocks=4, block_size=2, kv_heads=1, head_dim=(512, 64))
    assert pages(mla) == [(2048, 3), (256, 3)]


def test_views_that_tile_a_buffer_are_registered_as_one_page():
    whole, fused = zeros(8, 2, 4, 2, 8), zeros(8, 4, 2, 16)
    layers = [(whole[:, 0], whole[:, 1]), (fused[..., :8], fused[..., 8:])]
    assert pages(KVCache(layers, block_size=4)) == [(256, 2)]


def test_padding_and_too_many_addresses_leave_only_staging():
    padded = KVCache([(zeros(8, 5, 2, 8)[:, :4],)], block_size=4)
    assert "padded" in padded._layout.unregistrable
    deep = KVCache.allocate(layers=126, num_blocks=2, block_size=2, kv_heads=1, head_dim=2)
    assert "252 addresses" in deep._layout.unregistrable
    assert pages(padded) == pages(deep) == []
    with pytest.raises(InvalidArgumentError, match=r"252 addresses.*staging_bytes"):
        pdkv.PromptAgent(deep, staging_bytes=0)


@pytest.mark.parametrize(("tensors", "registered"), [(237, [(8, 237)]), (238, [])])
def test_three_of_the_library_s_240_addresses_are_left_for_pdkv(tensors, registered):
    cache = KVCache([zeros(2, 2, 1, 2) for _ in range(tensors)], block_size=2)
    assert pages(cache) == registered


SAME = zeros(8, 4, 2, 8)
FROZEN = np.broadcast_to(SAME, SAME.shape)


@pytest.mark.parametrize(
    ("tensors", "options", "words"),
    [
        ([], {}, "at least one layer"),
        ([()], {}, "layer 0 has no tensors"),
        ([([1, 2],)], {}, "tensor 0 of layer '0' must be a NumPy array or a torch tensor"),
        ([(SAME, zeros(9, 4, 2, 8))], {}, "tensor 1 of layer '0' has 9 blocks, but .* has 8"),
        ([(SAME,), (SAME,)], {}, "overlaps"),
        ([(SAME[:4], SAME[2:6])], {}, "overlaps"),
        ([(SAME[::-1],)], {}, "run backwards"),
        ([(FROZEN,)], {}, "writeable"),
        ([(torch.zeros(1, 4, 2, 8).expand(8, 4, 2, 8),)], {}, "overlap"),
        ([(torch.zeros(8, 4, 2, 8, device="meta"),)], {}, "'meta'"),
        ([(SAME[..., ::2],)], {}, "must be contiguous"),
        ([(SAME,)], {"block_size": 16}, r"\(8, 4, 2, 8\).*block_size=16"),
        ([(SAME,)], {"block_size": 0}, "block_size must be"),
        ([(zeros(8, 4, 2, 12),)], {"layout": "NZ"}, "NZ order needs a multiple of 32"),
        ([(zeros(8, 4, 2, 32)[:, :, :1],)], {"layout": "NZ"}, "one run of memory"),
        ([(zeros(8, 4, 32),)], {"layout": "NZ"}, r"\[blocks, block_size, heads, head_dim\]"),
        ([CacheTensor(SAME, int8_multiplier=[1, 2, 3])], {}, r"broadcast to .* \[2, 8\]"),
        ([CacheTensor(SAME, int8_multiplier="much")], {}, "int8_multiplier .* must be numbers"),
        ([CacheTensor(SAME, int8_multiplier=1, int8_offset=np.inf)], {}, "int8_offset .* finite"),
        ([CacheTensor(SAME.view("uint8"), int8_multiplier=1)], {}, "int8 or one of .* uint8"),
        ([CacheTensor(SAME, int8_multiplier=1)], {"layout": "mine"}, "the packing 'mine'"),
        ([(SAME,)], {"shard": Shard(heads=range(4))}, "4 heads.*hold 2"),
    ],
)
def test_tensors_that_disagree_are_refused_by_name(tensors, options, words):
    with pytest.raises(InvalidArgumentError, match=words):
        KVCache(tensors, **{"block_size": 4} | options)


@pytest.mark.parametrize(
    "fields", [{"rank": 2, "world_size": 2}, {"rank": -1}, {"heads": range(0)}, {"heads": [0, 1]}]
)
def test_an_impossible_shard_is_refused(fields):
    with pytest.raises(InvalidArgumentError, match=next(iter(fields))):
        Shard(**fields)


def test_a_pool_gives_the_lowest_blocks_and_refuses_a_double_free():
    pool = pdkv.BlockPool(4)
    assert pool.allocate(3) == [0, 1, 2]
    pool.free([1])
    with pytest.raises(InvalidArgumentError, match="block 1 is already free"):
        pool.free([0, 1])
    with pytest.raises(pdkv.PdkvError, match="3 blocks were asked for, but 2") as caught:
        pool.allocate(3)
    assert caught.value.status is pdkv.Status.NO_FREE_BLOCK
    assert pool.allocate(2) == [1, 3]
