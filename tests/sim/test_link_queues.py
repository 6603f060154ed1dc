"""What links wait for: an instance's queue of communicators, and its one table buffer."""

import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from pdkv import Status, sim
from pdkv.sim import Fault, inject
from pdkv.sim.instance import live
from tests.sim.nodes import RemoteNode, fails_with, free_port

OK = [Status.SUCCESS]


@pytest.mark.parametrize("backend", [{}, {"transfer_backend": "hixl"}], ids=["default", "hixl"])
@pytest.mark.parametrize("crowd", ["sources", "readers"])
def test_communicators_are_made_one_at_a_time_on_both_ends(node, backend, crowd):
    sources = [node(source=True, **backend) for _ in range(4 if crowd == "sources" else 1)]
    readers = [node(**backend) for _ in range(4 if crowd == "readers" else 1)]
    started = time.monotonic()
    with inject(Fault("link", delay=0.05)), ThreadPoolExecutor(4) as pool:
        statuses = list(pool.map(lambda reader: reader.link(*sources), readers))
    assert time.monotonic() - started >= 4 * 0.05  # a lower bound, which no load can break
    assert statuses == [OK * len(sources)] * len(readers)


def test_an_end_waits_only_the_timeout_for_the_others_communicator(node):
    source, reader = node(source=True), node()
    # Real links ahead in the source's queue would make the wait depend on this machine's load.
    source_end = next(each for each in live if each.cluster_id == source.cluster)
    source_end.communicators.join = lambda seconds: 1.01
    assert reader.link(source, timeout=1) == [Status.TIMEOUT]  # rounded up to a second
    assert reader.info.links == source.info.links == ()
    source_end.communicators.join = lambda seconds: 0.1
    assert reader.link(source, timeout=99) == OK


def test_a_frozen_peer_and_a_hung_link_keep_no_other_link_waiting(node, keep):
    reader, frozen, hung = node(), keep(RemoteNode()), node(source=True)
    frozen.freeze()
    with ThreadPoolExecutor(1) as pool, inject(Fault("link", peer=hung.cluster, hang=True)) as held:
        try:
            stuck = pool.submit(reader.link, frozen, hung)
            held.wait_paused()
            assert (reader.link(node(source=True)), stuck.done()) == (OK, False)
        finally:
            frozen.thaw()
    assert stuck.result() == OK * 2


def test_links_and_first_pulls_share_one_table_buffer(node):
    reader, (slow, used, fresh, unlinked) = node(), [node(source=True) for _ in range(4)]
    assert reader.link(slow, used, fresh) == OK * 3
    reader.pull(used)
    with ThreadPoolExecutor(3) as pool, inject(Fault("table", times=1, pause=True)) as faults:
        calls = [pool.submit(reader.pull, slow)]
        faults.wait_paused()
        reader.pull(used)
        calls += [pool.submit(reader.pull, fresh), pool.submit(reader.link, unlinked)]
        assert not wait(calls, 0.2).done
    assert [call.result() for call in calls] == [None, None, OK]


def test_a_table_that_cannot_be_read_fails_the_link_or_its_first_pull(pair, node):
    source, reader = pair
    with inject(Fault("table", Status.TIMEOUT)):
        assert reader.link(node(source=True)) == [Status.TIMEOUT]
        with fails_with(Status.TIMEOUT):
            reader.pull(source)
    assert len(reader.info.links) == 1 and not reader.bytes.any()


def test_linking_over_a_stale_record_asks_the_peer_first(pair, node):
    source, reader = pair
    assert reader.link(source) == [Status.ALREADY_LINK]
    source.datadist.finalize()
    assert reader.link(source) == [Status.LINK_FAILED]
    restarted = node(source=True, at=source.address)
    assert reader.link(restarted, timeout=1000) == [Status.TIMEOUT]
    assert [reader.unlink(restarted), *reader.link(restarted)] == OK * 2


def test_a_link_that_failed_at_the_peer_leaves_a_stale_record_here(node):
    source, reader = node(source=True), node()
    with inject(Fault("link", Status.LINK_FAILED, landed=0.5)):
        assert reader.link(source) == [Status.LINK_FAILED]
    assert (len(reader.info.links), source.info.links) == (1, ())


@pytest.mark.parametrize(("host", "fabric"), [("127.0.0.1", "a2-hccs"), ("127.0.0.2", "a2-roce")])
def test_a2_uses_hccs_only_between_ends_that_give_the_same_ip(monkeypatch, node, host, fabric):
    monkeypatch.setenv("PDKV_SIM_PROFILE", "a2-hccs")
    port = free_port()
    source, reader = node(source=True, at=(7, port), listen_ip_info=f"{host}:{port}"), node()
    assert reader.link(source, host=host) == OK
    reader.pull(source)
    assert reader.info.modelled_seconds == pytest.approx(4 * sim.modelled_seconds(fabric, 8192))
