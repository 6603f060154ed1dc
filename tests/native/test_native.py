"""The extension's own calls. scripts/test-native runs the C++ tests beside this file."""

import gc
import os
import runpy
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pdkv
from pdkv import _native
from pdkv.cache.layout import Cut, Selection
from pdkv.pump.places import host_copier

MIB = 2**20


def bytes_in_use(array):
    fd, _, _ = _native.find_shared(array.ctypes.data, array.size)
    try:
        return os.fstat(fd).st_blocks * 512
    finally:
        os.close(fd)


@pytest.mark.parametrize("populate", [False, True])
@pytest.mark.parametrize("nbytes", [0, 1, 4097, 5 * MIB + 3])
def test_shared_memory_is_aligned_zeroed_and_writeable(nbytes, populate):
    array = _native.allocate_shared(nbytes, populate)
    assert (array.dtype, array.shape, array.ctypes.data % (2 * MIB)) == (np.uint8, (nbytes,), 0)
    assert not array.any()
    array[:] = 7
    assert array.sum() == 7 * nbytes


def test_only_populated_memory_is_paid_for_at_once():
    assert bytes_in_use(_native.allocate_shared(128 * MIB, False)) == 0
    assert bytes_in_use(_native.allocate_shared(5 * MIB, True)) >= 5 * MIB


def test_shared_memory_lives_as_long_as_any_view_of_it():
    gc.collect()
    descriptors = psutil.Process().num_fds()
    view = _native.allocate_shared(MIB, False)[4096:]
    address = view.ctypes.data
    assert bytes_in_use(view) == 0
    assert _native.find_shared(address, view.size + MIB) is None
    del view
    assert _native.find_shared(address, 1) is None
    assert psutil.Process().num_fds() == descriptors


@pytest.mark.parametrize("nbytes", [2**45, 2**64 - 1])
def test_more_memory_than_the_host_has_is_refused(nbytes):
    with pytest.raises(MemoryError):
        _native.allocate_shared(nbytes, True)


@settings(deadline=None, derandomize=True)
@given(st.data(), st.booleans(), st.integers(1, 5), st.sampled_from([1, 24, 256, 1000]))
def test_gather_and_scatter_equal_numpy(data, heads_first, block_size, width):
    def cache(make):
        if heads_first:
            return make((2, 6, 3, block_size, width)).swapaxes(2, 3)
        return make((2, 6, block_size, 3, width))

    def copy(tensors, *, gather):
        native = [each.swapaxes(1, 2) if heads_first else each for each in tensors]
        layout = "HND" if heads_first else "NHD"
        copier = host_copier(pdkv.KVCache([native], block_size=block_size, layout=layout), flat)
        cuts = tuple(Cut(tensor, 3 - heads, heads) for tensor in range(2))
        copier.copy(Selection(cuts, blocks, first, count), 0, gather=gather)

    heads = data.draw(st.integers(1, 3))
    blocks = data.draw(st.permutations(range(6)))[:4]
    first = data.draw(st.integers(0, 4 * block_size - 1))
    count = data.draw(st.integers(1, 4 * block_size - first))
    tokens = np.arange(first, first + count)
    where = np.s_[:, np.array(blocks)[tokens // block_size], tokens % block_size, -heads:]
    source = cache(lambda shape: np.random.default_rng(0).integers(1, 256, shape, np.uint8))
    got, want = (cache(lambda shape: np.zeros(shape, np.uint8)) for _ in range(2))
    want[where] = source[where]
    staging = np.zeros((2, count, heads, width), np.uint8)
    flat = staging.reshape(-1)

    copy(source, gather=True)
    assert np.array_equal(staging, source[where])
    copy(got, gather=False)
    assert np.array_equal(got, want)


def test_tokens_beyond_the_block_list_are_refused():
    cache = pdkv.KVCache([[np.zeros((4, 16, 1, 8), np.uint8)]], block_size=16)
    copier = host_copier(cache, staging := np.ones(4096, np.uint8))
    with pytest.raises(ValueError, match="cache"):
        copier.copy(Selection((Cut(0, 0, 1),), [0, 1], 30, 3), 0, gather=True)
    assert staging.all()


def test_the_baseline_copies_each_block_of_each_tensor():
    sources = [np.random.default_rng(0).integers(1, 256, (4, n), np.uint8) for n in (10, 33)]
    targets = [np.zeros_like(source) for source in sources]
    addresses = ([array.ctypes.data for array in arrays] for arrays in (sources, targets))
    _native.memcpy_blocks(*addresses, [10, 33], [3, 0], [0, 1])
    for source, target in zip(sources, targets, strict=True):
        assert np.array_equal(target[:2], source[[3, 0]])
        assert not target[2:].any()


def test_a_missing_extension_says_what_to_do():
    with pytest.raises(ImportError, match="start Python in another directory"):
        runpy.run_path(str(Path(pdkv.__file__).with_name("_native.py")))
