"""The benchmarks are only as good as their checks, so each is shown to be able to fail."""

import importlib
import inspect
import itertools
import os
import threading
from functools import partial

import numpy as np
import psutil
import pytest
from msgspec.structs import replace

import pdkv
from pdkv import _native
from pdkv.tools.rig.child import Child
from pdkv.tools.rig.engine import Engine, Job, next_jobs
from pdkv.tools.rig.gauge import Gauge
from pdkv.tools.rig.pattern import UNTOUCHED
from pdkv.tools.rig.prompt import Host
from pdkv.tools.rig.workloads import WORKLOADS, Arrangement, Side, Workload, routes
from tests.builds import install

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
    assert Side(replace(workload, pool_blocks=1)).allocate().page_bytes == workload.page_bytes


def test_each_lap_visits_the_whole_pool_in_a_new_order():
    walk = SIDE.walk(1)
    first, second = (list(itertools.chain(*itertools.islice(walk, 4))) for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second


@pytest.mark.parametrize(
    "shared, device, order", [(True, None, "NHD"), (False, None, "HND"), (True, "cpu", "HND")]
)
def test_the_check_notices_one_wrong_bit(shared, device, order):
    kv = Side(SIDE.workload, Arrangement(order), shared).allocate(device=device)
    kv.fill()
    assert kv.check([5, 2, 9], [5, 2, 9]) == SIDE.workload.pull_bytes
    kv.tensors[3].raw[9, -1, -1, -1] ^= 1
    with pytest.raises(pdkv.PdkvError, match="token 11 of tensor 3, in block 9"):
        kv.check([5, 2, 9], [5, 2, 9])


def test_no_two_words_of_a_filled_cache_are_equal_and_no_byte_looks_unwritten():
    kv = SIDE.allocate()
    kv.fill()
    held = np.concatenate([tensor.raw.ravel() for tensor in kv.tensors])
    assert len(np.unique(held.view(np.uint64))) == len(held) // 8
    assert not np.isin(held, [0, UNTOUCHED]).any()


def test_a_prefill_is_held_only_by_its_request_and_in_its_order():
    kv = SIDE.allocate()
    kv.prefill("a", [5, 2], range(7))
    assert kv.holds("a", [5, 2], range(7))
    assert not kv.holds("a", [5, 2], range(8))
    assert not kv.holds("a", [2, 5], range(4))
    assert not kv.holds("b", [5, 2], range(7))
    assert kv.stray_bytes([5, 2]) == 0
    assert kv.stray_bytes([2]) == sum(kv.page_bytes)


def test_the_engines_own_memory_cannot_be_mapped_by_a_peer():
    shared = SIDE.allocate()
    private = replace(SIDE, shared=False).allocate()
    assert _native.find_shared(shared.addresses[0], 1) is not None
    assert _native.find_shared(private.addresses[0], 1) is None


def test_one_engine_class_offers_and_pulls_between_unlike_layouts(keep):
    other = Side(SIDE.workload, Arrangement("HND", block_size=6))
    prompt = keep(Engine(SIDE.allocate(), pdkv.PromptAgent))
    decode = keep(Engine(other.allocate(), pdkv.DecodeAgent))
    prompt.fill()
    (job,) = next_jobs(prompt.offer, routes(SIDE, other), 1)
    (result,), _ = decode.pull([job])
    assert result.ok
    assert decode.kv.check(job.src, job.dst, src_block_size=4) == SIDE.workload.pull_bytes


def test_engines_whose_agents_both_offer_and_pull_load_from_each_other(keep):
    first, second = (keep(Engine(SIDE.allocate(), pdkv.Agent)) for _ in range(2))
    for source, reader, request in ((first, second, "there"), (second, first, "back")):
        source.kv.prefill(request, [3, 1], range(8))
        (ticket,) = source.offer([[3, 1]])
        (result,), _ = reader.pull([Job(ticket, [3, 1], [7, 5])])
        assert result.ok and reader.kv.holds(request, [7, 5], range(8))


def test_a_child_on_an_earlier_build_has_that_pdkv_and_this_rig():
    def file_of(module):
        with Child("test", partial(importlib.import_module, module), build=install()) as child:
            return child.run(inspect.getfile)

    assert file_of("pdkv").startswith(str(install()))
    assert file_of(Engine.__module__) == inspect.getfile(Engine)


def test_a_closed_engine_leaves_no_thread_that_refers_to_it():
    before = set(threading.enumerate())
    with Engine(None) as engine:
        engine.set_activity("busy")
        assert set(threading.enumerate()) - before
    assert not set(threading.enumerate()) - before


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
        child.run(len)
        assert gauge.read().private < 8 * MIB
        child.run(list.extend, itertools.repeat(0, 8 * MIB))  # 64 MiB of pointers
        assert gauge.read().private > 56 * MIB
        child.run(list.clear)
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
        child.run(os._exit)


def test_a_child_that_does_not_answer_is_killed_and_says_where_it_was(monkeypatch):
    with (
        pytest.raises(pdkv.PdkvError, match=r"has not answered in 0.5 s; it was in \w+ \(\w+.py:"),
        Child("test", partial(threading.Semaphore, 0)) as child,
    ):
        child.wait_ready()
        monkeypatch.setattr(child, "_patience", 0.5)
        child.run(threading.Semaphore.acquire)
    assert not psutil.pid_exists(child.pid)
