"""Where the hixl_cs engine differs from hixl's other one, as the library's own code does."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from pdkv import Status
from pdkv.sim import Fault, inject
from pdkv.sim.dial import Dialler
from tests.engines import eventually
from tests.sim.nodes import RemoteNode, fails_with

OK = [Status.SUCCESS]
HIXL_CS = {"transfer_backend": "hixl", "local_comm_res": '{"version": "1.3"}'}
ONE_CHANNEL = '{"comm_resource_config.max_active_channels": 1}'


@pytest.fixture
def cs(node):
    return lambda **keywords: node(**HIXL_CS | keywords)


@contextmanager
def reading(reader, source):
    """A read stays in the library until the block ends."""
    with ThreadPoolExecutor(1) as pool, inject(Fault("pull", times=1, pause=True)) as faults:
        read = pool.submit(reader.pull, source)
        faults.wait_paused()
        yield
    read.result()


def test_a_read_past_the_last_channel_fails_and_leaves_its_link_sound(cs):
    first, second = cs(source=True), cs(source=True, seed=1)
    reader = cs(global_resource_config=ONE_CHANNEL)
    assert reader.link(first, second) == OK * 2
    with reading(reader, first), fails_with(Status.FAILED, "all 1 channels"):
        reader.pull(second)
    reader.pull(second)
    assert np.array_equal(reader.bytes, second.bytes)


def test_linking_needs_a_channel_too_and_can_be_tried_again(cs):
    first, second, reader = cs(source=True), cs(source=True), cs(global_resource_config=ONE_CHANNEL)
    assert reader.link(first) == OK
    with reading(reader, first):
        assert reader.link(second) == [Status.FAILED]
    assert reader.link(second) == OK


def test_a_failed_read_gives_its_channel_back(cs):
    first, second = cs(source=True), cs(source=True, seed=1)
    reader = cs(global_resource_config=ONE_CHANNEL)
    assert reader.link(first, second) == OK * 2
    with inject(Fault("pull", Status.TIMEOUT)), fails_with(Status.TIMEOUT):
        reader.pull(first)
    reader.pull(second)
    assert np.array_equal(reader.bytes, second.bytes)


def test_an_unlink_does_not_wait_for_a_frozen_peer(cs, keep):
    reader, frozen = cs(), keep(RemoteNode(**HIXL_CS))
    assert reader.link(frozen) == OK
    frozen.freeze()
    try:
        assert reader.unlink(frozen) is Status.SUCCESS
    finally:
        frozen.thaw()
    assert reader.link(frozen) == OK


def test_a_peer_that_runs_drops_its_half_after_an_unlink(cs):
    source, reader = cs(source=True), cs()
    assert reader.link(source) == OK
    assert len(source.info.links) == 1
    assert reader.unlink(source) is Status.SUCCESS
    eventually(lambda: not source.info.links)


def test_an_unlink_that_reaches_the_peer_late_spares_the_next_link(monkeypatch, cs):
    source, reader = cs(source=True), cs()
    relinked, arrived = threading.Event(), threading.Event()
    unlink = Dialler.unlink

    def late_unlink(dialler, **terms):
        relinked.wait()
        unlink(dialler, **terms)
        arrived.set()

    monkeypatch.setattr(Dialler, "unlink", late_unlink)
    assert [*reader.link(source), reader.unlink(source), *reader.link(source)] == OK * 3
    relinked.set()
    assert arrived.wait(60)
    assert [link.peer for link in source.info.links] == [reader.cluster]


def test_a_peer_need_not_be_dialled_exactly_as_it_listens(cs):
    source, reader = cs(source=True), cs()
    # Linux takes a connection to the wildcard for one to loopback.
    assert reader.link(source, host="0.0.0.0") == OK
