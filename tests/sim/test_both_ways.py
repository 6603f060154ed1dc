"""Two instances that both serve and pull. On the default backend they share one link."""

from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import psutil
import pytest

from pdkv import Status, _native, sim
from pdkv.sim import Fault, inject
from pdkv.sim.instance import live
from tests.engines import eventually
from tests.sim.nodes import LARGE, SMALL, RemoteNode, fails_with, free_port, noise

OK = [Status.SUCCESS]
HIXL = {"transfer_backend": "hixl"}
HIXL_CS = HIXL | {"local_comm_res": '{"version": "1.3"}'}
ENDS = ["dialler", "dialled"]


@pytest.fixture
def ends(node):
    """Gives two linked instances: first the one in the named part, and then the other."""

    def make(first="dialler", **attributes):
        dialler = node(source=True, seed=1, **attributes)
        dialled = node(source=True, seed=2, **attributes)
        assert dialler.link(dialled) == OK
        return (dialler, dialled) if first == "dialler" else (dialled, dialler)

    return make


def assert_reads(reader, owner):
    """The owner's first four blocks arrive in the reader's last four. No pull writes the former."""
    reader.bytes[:, 4:8] = 0
    reader.pull(owner, range(4), range(4, 8))
    assert np.array_equal(reader.bytes[:, 4:8], owner.bytes[:, :4])


def instance_of(node):
    return next(each for each in live if each.cluster_id == node.cluster)


def test_one_record_at_each_end_carries_pulls_both_ways(transport, ends):
    dialler, dialled = ends()
    assert_reads(dialled, dialler)
    assert_reads(dialler, dialled)
    for end, other in ((dialler, dialled), (dialled, dialler)):
        (link,) = end.info.links
        assert (link.peer, link.transport) == (other.cluster, transport)
        assert link.inbound == (end is dialled)


def test_a_dialler_in_another_process_is_read_until_it_dies(transport, keep, node):
    dialled, dialler = node(source=True, shape=LARGE, seed=1), keep(RemoteNode(LARGE))
    assert dialler.link_to(dialled.cluster, dialled.port) == OK
    dialled.pull(dialler, range(100), range(99, -1, -1))
    assert np.array_equal(dialled.bytes[:, ::-1], dialler.bytes)
    dialler.kill()
    for _ in range(3):
        with fails_with(Status.FAILED):
            dialled.pull(dialler)


def test_the_way_back_needs_no_entry_to_the_diallers_port(transport, keep, node):
    dialler, dialled = (node(source=True, seed=seed, link_keys=[bytes(32)]) for seed in (1, 2))
    try:
        gates = [_native.Gate("127.0.0.1", end.port) for end in (dialler, dialled)]
    except PermissionError:
        pytest.skip("this user may not attach a socket filter")
    try:
        assert dialled.link(dialler, timeout=100) == [Status.TIMEOUT]  # the gate does work
        gates[1].admit(["127.0.0.1"])
        assert dialler.link(dialled) == OK
        gates[1].admit([])
        for _ in range(3):
            assert_reads(dialled, dialler)
            assert_reads(dialler, dialled)
    finally:
        for gate in gates:
            gate.let_go()


def test_each_of_the_diallers_caches_is_read_by_its_own_transport(node):
    dialler, dialled = node(source=True), node(source=True)
    for model in range(1, 59):  # a description too long for a request before the proof
        private, _ = dialler.register(SMALL, model=model, shared=False)
    private[:] = noise(SMALL, seed=3)
    assert dialler.link(dialled) == OK
    dialled.pull(dialler, model=58)
    assert np.array_equal(dialled.bytes, private)
    assert [link.transport for link in dialler.info.links] == ["shm"]
    assert [link.transport for link in dialled.info.links] in (["cma"], ["tcp"])


def test_a_transport_that_rules_out_the_way_back_spares_the_way_there(monkeypatch, node):
    monkeypatch.setenv("PDKV_SIM_TRANSPORT", "shm")
    dialler, dialled = node(source=True, seed=1, shared=False), node(source=True)
    assert dialler.link(dialled) == OK
    for _ in range(3):
        assert_reads(dialler, dialled)
    with fails_with(Status.FEATURE_NOT_ENABLED, "PDKV_SIM_TRANSPORT"):
        dialled.pull(dialler)


def test_the_way_back_is_charged_by_the_profile_between_its_hosts(monkeypatch, node):
    monkeypatch.setenv("PDKV_SIM_PROFILE", "a2-hccs")
    port = free_port()
    dialler = node(source=True, at=(7, port), listen_ip_info=f"127.0.0.2:{port}")
    dialled = node(source=True)
    assert dialler.link(dialled) == OK
    dialled.pull(dialler)
    assert dialled.info.modelled_seconds == pytest.approx(4 * sim.modelled_seconds("a2-roce", 8192))


@pytest.mark.parametrize("first", ENDS)
def test_a_pull_that_waits_and_times_out_spares_the_other_direction(transport, ends, first):
    one, other = ends(first)
    fault = Fault("pull", Status.TIMEOUT, local=one.cluster, port=other.port, times=1, pause=True)
    with ThreadPoolExecutor(1) as pool, inject(fault) as faults:
        pull = pool.submit(one.pull, other)
        faults.wait_paused()
        assert_reads(other, one)
    assert pull.exception().status_code == Status.TIMEOUT
    with fails_with(Status.TIMEOUT, "link again"):
        one.pull(other)
    for _ in range(3):
        assert_reads(other, one)


def test_linking_back_is_already_link_and_spares_the_link(ends):
    dialler, dialled = ends()
    assert dialled.link(dialler) == [Status.ALREADY_LINK]
    for _ in range(3):
        assert_reads(dialled, dialler)
        assert_reads(dialler, dialled)


@pytest.mark.parametrize("first", ENDS)
def test_a_plain_unlink_at_either_end_ends_both_directions(ends, first):
    one, other = ends(first)
    assert one.unlink(other, force=False) is Status.SUCCESS
    for reader, owner in ((one, other), (other, one)):
        with fails_with(Status.NOT_YET_LINK):
            reader.pull(owner)


@pytest.mark.parametrize("first", ENDS)
def test_after_a_forced_unlink_the_peer_reads_once_more_and_then_times_out(transport, ends, first):
    one, other = ends(first, sync_kv_timeout=500)
    assert one.unlink(other) is Status.SUCCESS
    with fails_with(Status.NOT_YET_LINK):
        one.pull(other)
    assert_reads(other, one)
    other.bytes[:] = 0
    with fails_with(Status.TIMEOUT, "no longer has its half"):
        other.pull(one)
    assert np.count_nonzero(other.bytes) == other.bytes.size // 2
    assert (len(one.info.links), len(other.info.links)) == (0, 1)


@pytest.mark.parametrize("first", ENDS)
def test_the_end_that_kept_its_record_cannot_link_until_it_unlinks(ends, first):
    one, other = ends(first)
    assert one.unlink(other) is Status.SUCCESS
    assert other.link(one, timeout=1000) == [Status.TIMEOUT]
    assert [other.unlink(one), *other.link(one)] == OK * 2
    assert_reads(one, other)


@pytest.mark.parametrize("first", ENDS)
def test_linking_again_replaces_the_peers_record_even_if_it_timed_out(transport, ends, first):
    one, other = ends(first)
    with inject(Fault("pull", Status.TIMEOUT)), fails_with(Status.TIMEOUT):
        other.pull(one)
    assert [one.unlink(other), *one.link(other)] == OK * 2
    for _ in range(3):
        assert_reads(other, one)
    assert len(one.info.links) == len(other.info.links) == 1


@pytest.mark.parametrize(("timeout", "status"), [(60_000, Status.SUCCESS), (1000, Status.TIMEOUT)])
def test_linking_again_waits_for_the_peers_running_pull(ends, timeout, status):
    one, other = ends()
    with ThreadPoolExecutor(2) as pool, inject(Fault("pull", times=1, pause=True)) as faults:
        pull = pool.submit(other.pull, one)
        faults.wait_paused()
        assert one.unlink(other) is Status.SUCCESS
        link = pool.submit(one.link, other, timeout=timeout)
        eventually(instance_of(other).links_lock.locked)
        assert not wait([link], 1.1).done
    assert (pull.result(), link.result()) == (None, [status])
    assert len(one.info.links) == len(other.info.links) == (status is Status.SUCCESS)


def test_a_failed_link_leaves_the_dialled_end_a_record_that_does_not_last(node):
    dialler, dialled = node(source=True), node(source=True, sync_kv_timeout=500)
    with inject(Fault("link", Status.LINK_FAILED)):
        assert dialler.link(dialled) == [Status.LINK_FAILED]
    dialled.pull(dialler)
    with fails_with(Status.TIMEOUT, "no longer has its half"):
        dialled.pull(dialler)


def test_a_table_fault_at_the_dialled_end_fails_the_link(node):
    dialler, dialled = node(source=True), node(source=True)
    with inject(Fault("table", Status.TIMEOUT, local=dialled.cluster)):
        assert dialler.link(dialled) == [Status.TIMEOUT]
    assert dialled.info.links == ()


def test_a_link_that_crosses_a_finished_one_replaces_it(transport, node):
    one, other = node(source=True, seed=1), node(source=True, seed=2)
    held = Fault("link", local=one.cluster, pause=True)
    with ThreadPoolExecutor(1) as pool, inject(held) as faults:
        slow = pool.submit(one.link, other)
        faults.wait_paused()
        assert other.link(one) == OK
    assert slow.result() == OK
    assert [link.inbound for link in one.info.links + other.info.links] == [False, True]
    for _ in range(3):
        assert_reads(one, other)
        assert_reads(other, one)


def test_links_that_cross_both_succeed_but_leak_one_and_leave_one_end_a_dead_one(transport, node):
    one, other = (node(source=True, seed=seed, sync_kv_timeout=500) for seed in (1, 2))
    # Both find no record. `one` then stops with its link made but not recorded, as `other` links.
    before_dialling = Fault("link", local=other.cluster, pause=True)
    with ThreadPoolExecutor(2) as pool, inject(before_dialling) as dialling:
        second = pool.submit(other.link, one)
        dialling.wait_paused()
        end = instance_of(one)
        add_link = end.add_link

        def add_after_the_other_link(link):
            if not link.inbound:
                dialling.resume()
                second.result()
            add_link(link)

        end.add_link = add_after_the_other_link
        assert one.link(other) == second.result() == OK
    for _ in range(3):
        assert_reads(other, one)
    assert_reads(one, other)
    with fails_with(Status.TIMEOUT, "no longer has its half"):
        one.pull(other)
    assert [one.unlink(other), one.unlink(other)] == OK * 2
    assert [link.peer for link in one.info.links] == [other.cluster]
    with fails_with(Status.FAILED, "a link still uses"):
        one.manager.unregister_cache(one.cache.cache_id)


def test_relinking_both_ways_leaves_no_descriptor_behind(transport, ends):
    one, other = ends()
    linked = psutil.Process().num_fds()
    for _ in range(5):
        one, other = other, one
        assert [one.unlink(other), *one.link(other)] == OK * 2
    eventually(lambda: psutil.Process().num_fds() <= linked)


@pytest.mark.parametrize("backend", [HIXL, HIXL_CS], ids=["hixl", "hixl_cs"])
def test_on_hixl_the_directions_are_independent(transport, ends, backend):
    one, other = ends(**backend)
    with fails_with(Status.NOT_YET_LINK):
        other.pull(one)
    assert other.link(one) == OK
    with inject(Fault("pull", Status.FAILED)), fails_with(Status.FAILED):
        one.pull(other)
    assert one.unlink(other) is Status.SUCCESS
    for _ in range(3):
        assert_reads(other, one)
    assert one.link(other) == OK
    assert_reads(one, other)
