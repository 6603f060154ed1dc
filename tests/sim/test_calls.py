"""The simulator refuses what the library refuses, and more, and keeps its awkward habits."""

import subprocess
import sys

import numpy as np
import pytest

from pdkv import InvalidArgumentError, Status, _native, sim
from tests import ROOT
from tests.sim.nodes import describe, fails_with, options

OK = [Status.SUCCESS]


def test_every_status_can_be_carried():
    assert {code.value for code in sim.LLMStatusCode} == {status.value for status in Status}
    assert sim.LLMStatusCode.LLM_WAIT_PROCESS_TIMEOUT == Status.WAIT_PROC_TIMEOUT
    assert sim.LLMException("no code").status_code is sim.LLMStatusCode.LLM_SUCCESS


def test_a_missing_call_is_named(node):
    some = node()
    for owner, name in ((sim, "KvCache"), (some.datadist, "link"), (some.manager, "push_blocks")):
        with pytest.raises(AttributeError, match=rf"pdkv.sim has no \w+\.{name}"):
            getattr(owner, name)


def test_attributes_become_the_librarys_options():
    assert options(
        sync_kv_timeout="7", rdma_service_level=3, enable_cache_manager=True, typo=1
    ) == {
        "ge.exec.deviceId": "0",
        "llm.LocalCommRes": "",
        "llm.SyncKvCacheWaitTime": "7",
        "llm.RdmaServiceLevel": "3",
        "llm.EnableCacheManager": "1",
    }


@pytest.mark.parametrize(
    ("attributes", "error"),
    [
        ({"device_id": np.int64(0)}, TypeError),
        ({"device_id": -1}, sim.LLMException),
        ({"sync_kv_timeout": 0}, sim.LLMException),
        ({"sync_kv_timeout": 2**31}, ValueError),
        ({"sync_kv_timeout": 1.5}, TypeError),
        ({"enable_cache_manager": False}, sim.LLMException),
        ({"enable_remote_cache_accessible": False}, sim.LLMException),
        ({"listen_ip_info": "127.0.0.1"}, sim.LLMException),
        ({"listen_ip_info": "127.0.0.1:x"}, ValueError),
        ({"listen_ip_info": "localhost:1"}, sim.LLMException),
        ({"transfer_backend": "other"}, sim.LLMException),
        ({"transfer_backend": "hixl"}, sim.LLMException),
        ({"link_keys": [b"short"]}, sim.LLMException),
    ],
)
def test_bad_options_are_refused(attributes, error):
    before = sim.instances()
    with pytest.raises(error):
        sim.LLMDataDist(sim.LLMRole.MIX, 1).init(options(**attributes))
    assert len(sim.instances()) == len(before)


@pytest.mark.parametrize(
    "name", ["PDKV_SIM_TRANSPORT", "PDKV_SIM_PROFILE", "PDKV_SIM_FAULTS", "PDKV_SIM_RELEASE"]
)
def test_a_bad_variable_is_named_with_its_choices(monkeypatch, node, name):
    monkeypatch.setenv(name, "rdma")
    with pytest.raises(InvalidArgumentError, match=f"{name}.*'rdma'.*use"):
        node()


def test_two_flags_select_the_one_sided_mode_too():
    flags = options(enable_cache_manager=True, enable_remote_cache_accessible=True)
    del flags["llm.LocalCommRes"]
    datadist = sim.LLMDataDist(sim.LLMRole.MIX, 1)
    datadist.init(flags)
    assert sim.instances()[-1].cluster_id == 1
    datadist.finalize()
    del flags["llm.EnableRemoteCacheAccessible"]
    with fails_with(Status.PARAM_INVALID, "needs llm.EnableRemoteCacheAccessible"):
        datadist.init(flags)


def test_only_the_default_backend_links_to_itself_and_then_cannot_pull(node):
    some, other = node(source=True), node(transfer_backend="hixl")
    assert some.link(some) + other.link(other) == [Status.SUCCESS, Status.PARAM_INVALID]
    with fails_with(Status.PARAM_INVALID, "from itself"):
        some.pull(some)
    assert (some.unlink(some, force=False), some.info.links) == (Status.SUCCESS, ())


def test_hixl_cs_without_its_backend_starts_and_cannot_link(node):
    reader = node(local_comm_res='{"version": "1.3"}')
    assert reader.link(node(source=True)) == [Status.PARAM_INVALID]


def test_nothing_works_after_finalize(pair):
    source, reader = pair
    reader.datadist.finalize()
    with pytest.raises(RuntimeError, match="not initialised"):
        reader.link(source)
    with fails_with(Status.PARAM_INVALID, "finalized"):
        reader.pull(source)
    with fails_with(Status.FAILED, "finalized"):
        reader.register((1, 1, 1))
    with fails_with(Status.FAILED, "finalized"):
        reader.manager.unregister_cache(reader.cache.cache_id)


def test_bad_registrations_are_refused(node):
    some = node()
    register, at = some.manager.register_blocks_cache, some.bytes.ctypes.data
    with pytest.raises(TypeError, match="addrs must be list"):
        register(describe(1, [8, 1024]), (at,))
    for desc, addresses, cause in [
        (describe(2, [8, 1024]), [at], "1 entries for 2 tensors"),
        (describe(1, [0, 1024]), [at], "positive"),
        (describe(1, [8, 1024]), [0], "not 8192 bytes of memory"),
        (describe(1, [2**62, 2**62]), [at], "bytes of memory"),
    ]:
        with fails_with(Status.PARAM_INVALID, cause):
            register(desc, addresses)
    with fails_with(Status.FAILED, "overlap"):
        register(describe(1, [8, 1024]), [at + 1024])


def test_registration_has_the_documented_limits(node):
    some = node()
    huge = _native.allocate_shared(50 * 2**30, False)
    with fails_with(Status.FAILED, "limits"):
        some.manager.register_blocks_cache(describe(1, [50, 2**30]), [huge.ctypes.data])
    _, cache = some.register((236, 1, 64), model=1)
    with fails_with(Status.FAILED, "241 addresses"):
        some.register((1, 1, 64), model=2)
    some.manager.unregister_cache(cache.cache_id)
    some.register((1, 1, 64), model=2)


@pytest.mark.parametrize(
    ("src", "dst", "keywords", "cause"),
    [
        ([7, 8], [0, 1], {}, "source block 8 is out of range"),
        ([0], [8], {}, "destination block 8 is out of range"),
        ([], [], {}, "not empty"),
        ([0, 1], [0], {}, "equally long"),
        ([0], [0], {"src_layer_range": range(1, 3), "dst_layer_range": range(2)}, "4 tensors"),
        ([0], [0], {"src_layer_range": range(1)}, "2 source tensors but 4"),
        ([0], [0], {"dst_layer_range": range(0, 2, 2)}, "step of 1"),
        ([0], [0], {"dst_layer_range": range(1), "tensor_num_per_layer": 3}, "3 a layer"),
        ([0] * 65531, [0] * 65531, {}, "131064 at most"),
    ],
)
def test_a_bad_pull_is_refused_before_anything_moves(pair, src, dst, keywords, cause):
    source, reader = pair
    with fails_with(Status.PARAM_INVALID, cause):
        reader.pull(source, src, dst, **keywords)
    assert not reader.bytes.any()


@pytest.mark.parametrize("blocks", [range(1), np.array([0]), [np.int64(0)], [-1], [0.0]])
def test_blocks_are_plain_ints_in_lists(pair, blocks):
    source, reader = pair
    with pytest.raises(TypeError, match="src_blocks"):
        reader.manager.pull_blocks(sim.BlocksCacheKey(source.cluster), reader.cache, blocks, [0])


def test_an_empty_layer_range_means_every_layer(pair):
    source, reader = pair
    reader.pull(source, src_layer_range=range(0), dst_layer_range=range(0))
    assert np.array_equal(reader.bytes, source.bytes)


def test_neighbours_merge_only_in_the_given_order(pair):
    source, reader = pair
    reader.pull(source, [0, 1, 2, 4, 3], [1, 2, 3, 5, 4])
    assert (reader.info.calls, reader.info.reads, reader.info.nbytes) == (1, 4 * 3, 4 * 5 * 1024)


def test_unlike_shapes_give_the_wrong_bytes_and_succeed(node):
    source, reader = node(source=True), node(shape=(4, 2, 512))
    assert reader.link(source) == OK
    reader.pull(source, [3], [0])
    assert np.array_equal(reader.bytes[:, 0], source.bytes[:, 1, 512:])


def test_the_last_run_from_a_ragged_source_is_cut_to_the_bytes_left_over(node):
    source, reader = node(source=True), node(shape=(4, 4, 1000))  # 8192 bytes leave 192
    assert reader.link(source) == OK
    reader.pull(source, [5, 1, 2], [0, 2, 3])
    want, flat = np.zeros_like(reader.bytes), source.bytes.reshape(4, -1)
    want[:, 0], want[:, 2, :192] = flat[:, 5000:6000], flat[:, 1000:1192]
    assert np.array_equal(reader.bytes, want)
    with fails_with(Status.PARAM_INVALID, "out of range"):
        reader.pull(source, [9], [0])


def test_views_of_registered_memory_add_no_address(node):
    some = node()
    _, cache = some.register((236, 1, 64), model=1)
    addresses = [*cache.tensor_addrs[::-1]]
    views = [
        some.manager.register_blocks_cache(describe(236, [4, 16]), addresses, None, True),
        some.manager.register_blocks_cache(describe(236, [2, 32]), addresses, None, True),
    ]
    assert [view.cache_id for view in views] == [3, 4]


def test_memory_that_a_link_uses_cannot_be_unregistered(pair):
    source, reader = pair
    for side, other in (pair, (reader, source)):
        manager, addresses = side.manager, side.cache.tensor_addrs
        view = manager.register_blocks_cache(describe(4, [16, 512]), addresses, None, True)
        for unused in (view, side.register((1, 1, 64), model=1)[1]):
            manager.unregister_cache(unused.cache_id)
        with fails_with(Status.FAILED, "a link still uses"):
            manager.unregister_cache(side.cache.cache_id)
        assert side.unlink(other) is Status.SUCCESS
        manager.unregister_cache(side.cache.cache_id)


AT_EXIT = """
import atexit
atexit.register(lambda: print("registered earlier:", len(sim.instances())))
from pdkv import sim
from tests.sim.nodes import Node
atexit.register(lambda: print("registered later:", len(sim.instances())))
Node()
"""


def test_importing_registers_an_exit_handler_that_finalizes():
    printed = subprocess.check_output([sys.executable, "-c", AT_EXIT], cwd=ROOT, timeout=90)
    assert printed == b"registered later: 1\nregistered earlier: 0\n"


def test_a_link_knows_only_the_memory_registered_before_it(pair):
    source, reader = pair
    source.register((4, 8, 1024), model=1)
    with fails_with(Status.KV_CACHE_NOT_EXIST):
        reader.pull(source, model=1)
    addresses = reader.cache.tensor_addrs
    reader.cache = reader.manager.register_blocks_cache(
        describe(4, [16, 512]), addresses, None, True
    )
    reader.pull(source, range(16), range(16))  # a finer view is not new memory
    assert np.array_equal(reader.bytes, source.bytes)
    _, reader.cache = reader.register((4, 8, 1024), model=1)
    with fails_with(Status.PARAM_INVALID, "after linking"):
        reader.pull(source)
    assert (reader.unlink(source), *reader.link(source)) == (Status.SUCCESS,) * 2
    reader.pull(source, model=1)


def test_an_unregistered_destination_is_never_written(pair):
    source, reader = pair
    reader.pull(source, [0], [0])
    reader.unlink(source)
    reader.manager.unregister_cache(reader.cache.cache_id)
    assert reader.link(source) == OK
    with fails_with(Status.KV_CACHE_NOT_EXIST):
        reader.pull(source)
    assert not reader.bytes[:, 1:].any()


def test_host_memory_is_not_remotely_accessible_by_default(node):
    source, reader = node(source=True), node()
    source.register((4, 8, 1024), model=1, accessible=None)
    assert reader.link(source) == OK
    with fails_with(Status.PARAM_INVALID, "remote_accessible"):
        reader.pull(source, model=1)
