"""The benchmarks are only as good as their checks, so each is shown to be able to fail."""

import itertools
import os
from functools import partial

import numpy as np
import pytest
from msgspec.structs import replace

import pdkv
from pdkv import _native
from pdkv.tools.rig.child import Child
from pdkv.tools.rig.gauge import Gauge
from pdkv.tools.rig.pool import Pool
from pdkv.tools.rig.prompt import Host
from pdkv.tools.rig.workloads import WORKLOADS, Arrangement, Side, Workload

SIDE = Side(Workload("small", 2, 2, (8, 16), 4, 12, 3))
KIB, MIB = 1 << 10, 1 << 20


@pytest.mark.parametrize(
    "name, pages, segments, nbytes",
    [
        ("llama8b", {32 * KIB}, 8192, 256 * MIB),
        ("tp8-small", {4 * KIB}, 40960, 160 * MIB),
        ("mla", {128 * KIB, 16 * KIB}, 3904, 274.5 * MIB),
        ("tiny", {6 * KIB}, 60, 360 * KIB),
    ],
)
def test_workloads_keep_their_sizes_so_that_old_results_compare(name, pages, segments, nbytes):
    workload = WORKLOADS[name]
    assert set(workload.page_bytes) == pages
    assert len(workload.page_bytes) * workload.pull_blocks == segments
    assert workload.pull_bytes == nbytes
    assert Pool(Side(replace(workload, pool_blocks=1))).page_bytes == workload.page_bytes


def test_each_lap_visits_the_whole_pool_in_a_new_order():
    walk = SIDE.walk(1)
    first, second = (list(itertools.chain(*itertools.islice(walk, 4))) for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second


@pytest.mark.parametrize(
    "shared, device, order", [(True, None, "NHD"), (False, None, "HND"), (True, "cpu", "HND")]
)
def test_the_check_notices_one_wrong_bit(shared, device, order):
    pool = Pool(Side(SIDE.workload, Arrangement(order), shared), device=device).fill()
    assert pool.check(SIDE, [5, 2, 9], [5, 2, 9], 12) == SIDE.workload.pull_bytes
    pool.raw[3][9, -1, -1, -1] ^= 1
    with pytest.raises(pdkv.PdkvError, match="token 11 of tensor 3, in block 9"):
        pool.check(SIDE, [5, 2, 9], [5, 2, 9], 12)


def test_no_two_words_of_a_pool_are_equal():
    words = np.concatenate([raw.view(np.uint64).ravel() for raw in Pool(SIDE).fill().raw[::2]])
    assert len(np.unique(words)) == len(words) and words.all()


def test_the_engines_own_memory_cannot_be_mapped_by_a_peer():
    pool = Pool(replace(SIDE, shared=False))
    assert _native.find_shared(pool.addresses[0], 1) is None


def test_each_process_takes_the_next_npu():
    assert [Host({}, name).after(2).device for name in ("npu", "npu:3", "cpu", None)] == [
        "npu:2",
        "npu:5",
        "cpu",
        None,
    ]


def test_the_gauge_sees_memory_that_is_kept_and_memory_that_is_given_back():
    with Child("test", list) as child:
        child.wait_ready()
        gauge = Gauge([child.pid])
        child.call(len)
        assert gauge.read().private < 8 * MIB
        child.call(list.extend, itertools.repeat(0, 8 * MIB))  # 64 MiB of pointers
        assert gauge.read().private > 56 * MIB
        child.call(list.clear)
        assert gauge.read().private > 56 * MIB


def test_an_error_in_a_child_is_raised_in_the_parent():
    with (
        pytest.raises(pdkv.InvalidArgumentError, match="num_blocks"),
        Child("test", partial(pdkv.BlockPool, 0)) as child,
    ):
        child.wait_ready()


def test_a_child_that_exits_is_named_with_its_code():
    with (
        pytest.raises(pdkv.PdkvError, match=r"the test process \(pid \d+\) exited with code 7"),
        Child("test", partial(int, 7)) as child,
    ):
        child.call(os._exit)
