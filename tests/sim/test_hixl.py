"""The hixl backend's links are another state machine than the default's."""

from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import numpy as np
import pytest

from pdkv import Status, _native
from pdkv.sim import Fault, inject
from pdkv.sim.instance import live
from tests.engines import eventually
from tests.sim.nodes import RemoteNode, fails_with

OK, ALREADY = [Status.SUCCESS], [Status.ALREADY_LINK]


@pytest.fixture
def hixl(node):
    return lambda **keywords: node(transfer_backend="hixl", **keywords)


@pytest.fixture
def pair(hixl):
    source, reader = hixl(source=True), hixl()
    assert reader.link(source) == OK
    return source, reader


def test_each_direction_is_a_link_of_its_own(pair):
    source, reader = pair
    with fails_with(Status.NOT_YET_LINK):
        source.pull(reader)
    assert source.link(reader) == OK
    assert reader.unlink(source) is Status.SUCCESS
    source.pull(reader)
    assert not source.bytes.any()


def test_a_link_is_stored_under_the_callers_id_and_its_address_is_taken(hixl):
    source, reader = hixl(source=True), hixl()
    mistaken = SimpleNamespace(cluster=5, port=source.port)
    assert reader.link(mistaken) == OK
    reader.pull(mistaken)
    assert np.array_equal(reader.bytes, source.bytes)
    assert reader.link(source) == ALREADY
    assert [reader.unlink(mistaken), *reader.link(source)] == OK * 2


def test_linking_an_id_to_a_second_address_loses_the_first_for_good(pair, hixl):
    (source, reader), other = pair, hixl(source=True)
    assert reader.link(SimpleNamespace(cluster=source.cluster, port=other.port)) == OK
    assert reader.unlink(source) is Status.SUCCESS
    assert reader.link(source, other) == ALREADY + OK


def test_only_the_reader_can_unlink_and_force_is_ignored(pair):
    source, reader = pair
    assert source.unlink(reader) is Status.SUCCESS
    with fails_with(Status.PARAM_INVALID, "a link still uses"):
        source.manager.unregister_cache(source.cache.cache_id)
    assert reader.unlink(source, force=True) is Status.SUCCESS
    assert source.info.links == ()


def test_a_peer_that_is_gone_can_be_unlinked_and_a_refused_connect_is_failed(pair):
    source, reader = pair
    source.datadist.finalize()
    assert [reader.unlink(source), *reader.link(source)] == [Status.SUCCESS, Status.FAILED]


@pytest.mark.parametrize(("end", "status"), [("thaw", Status.SUCCESS), ("kill", Status.FAILED)])
def test_an_unlink_waits_for_a_frozen_peer_and_stalls_every_pull(pair, keep, end, status):
    (source, reader), frozen = pair, keep(RemoteNode(transfer_backend="hixl"))
    assert reader.link(frozen) == OK
    frozen.freeze()
    with ThreadPoolExecutor(2) as pool:
        try:
            unlink = pool.submit(reader.unlink, frozen)
            eventually(lambda: wait([pool.submit(reader.pull, source)], 0.2).not_done)
            assert not unlink.done()
        finally:
            getattr(frozen, end)()
    assert (unlink.result(), reader.unlink(frozen)) == (status, Status.SUCCESS)
    assert reader.link(frozen) != ALREADY


def test_an_unlink_that_cannot_connect_in_time_keeps_its_address_for_good(monkeypatch, pair):
    source, reader = pair
    monkeypatch.setattr("pdkv.sim.backends._HIXL_UNLINK_SECONDS", 0.1)
    try:
        gate = _native.Gate("127.0.0.1", source.port)
    except PermissionError:
        pytest.skip("this user may not attach a socket filter")
    try:
        assert reader.unlink(source) is Status.TIMEOUT
        gate.admit(["127.0.0.1"])
        assert [reader.unlink(source), *reader.link(source)] == OK + ALREADY
    finally:
        gate.let_go()


@pytest.mark.parametrize(("landed", "again"), [(0, OK), (0.5, ALREADY)])
def test_a_link_that_failed_half_way_keeps_its_address_for_good(hixl, landed, again):
    source, reader = hixl(source=True), hixl()
    with inject(Fault("link", Status.TIMEOUT, landed=landed)):
        assert reader.link(source) == [Status.TIMEOUT]
    assert (reader.info.links, reader.unlink(source)) == ((), Status.SUCCESS)
    source.datadist.finalize()
    assert reader.link(hixl(source=True, at=(7, source.port))) == again


def test_a_link_that_failed_half_way_keeps_its_memory_registered(hixl):
    source, reader = hixl(source=True), hixl()
    with inject(Fault("link", Status.FAILED, landed=0.5)):
        assert reader.link(source) == [Status.FAILED]
    with fails_with(Status.PARAM_INVALID, "a link still uses"):
        reader.manager.unregister_cache(reader.cache.cache_id)


@pytest.mark.parametrize("status", [Status.TIMEOUT, Status.FAILED])
def test_any_failed_read_ends_the_link(pair, status):
    source, reader = pair
    with inject(Fault("pull", status)), fails_with(status):
        reader.pull(source)
    with fails_with(Status.FAILED, "link again"):
        reader.pull(source)


def test_the_devices_own_error_codes_become_failed(monkeypatch, hixl):
    monkeypatch.setenv("PDKV_SIM_TRANSPORT", "tcp")
    source, reader = hixl(source=True), hixl()
    assert reader.link(source) == OK
    next(each for each in live if each.cluster_id == source.cluster).server.expose([])
    with fails_with(Status.FAILED, "outside its registered memory"):
        reader.pull(source)


def test_a_dead_readers_half_makes_room_for_a_new_reader(monkeypatch, pair, hixl):
    (source, reader), new = pair, hixl()
    monkeypatch.setattr("pdkv.sim.backends.MAX_LINKS", 1)
    reader.datadist.finalize()
    assert [link.peer for link in source.info.links] == [reader.cluster]
    assert new.link(source) == OK
    assert [link.peer for link in source.info.links] == [new.cluster]


def test_a_peer_must_be_dialled_exactly_as_it_listens(hixl, caplog):
    source, reader = hixl(source=True), hixl()
    # Linux takes a connection to the wildcard for one to loopback.
    assert reader.link(source, host="0.0.0.0") == [Status.FAILED]
    assert "exactly as it listens" in caplog.text
    assert reader.link(source, host="0.0.0.0") == reader.link(source) == ALREADY


def test_both_ends_need_the_same_backend(hixl, node):
    assert hixl().link(node(source=True)) == [Status.PARAM_INVALID]
    assert node().link(hixl(source=True)) == [Status.FAILED]


def test_late_bytes_land_before_an_unlink_succeeds(pair):
    source, reader = pair
    with inject(Fault("pull", Status.TIMEOUT, late=True)):
        with fails_with(Status.TIMEOUT):
            reader.pull(source)
        assert not reader.bytes.any()
        assert reader.unlink(source) is Status.SUCCESS
        assert np.array_equal(reader.bytes, source.bytes)
