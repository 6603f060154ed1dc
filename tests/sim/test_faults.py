import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from pdkv import InvalidArgumentError, Status, sim
from pdkv.sim import Fault, inject
from tests.engines import eventually
from tests.sim.nodes import RemoteNode, fails_with

OK = [Status.SUCCESS]
BUSY, TIMEOUT = Status.LINK_BUSY, Status.TIMEOUT


def outcomes(reader, source, count, **keywords):
    def one():
        try:
            reader.pull(source, **keywords)
        except sim.LLMException as error:
            return Status(error.status_code.value)
        return None

    return [one() for _ in range(count)]


def landed(reader):
    return np.count_nonzero(reader.bytes) / reader.bytes.size


@pytest.mark.parametrize("status", [status for status in Status if status])
def test_any_code_can_strike_any_call(pair, node, status):
    (source, reader), other = pair, node(source=True)
    with inject(Fault("init", status)), fails_with(status):
        node()
    with inject(*(Fault(call, status) for call in ("register", "link", "unlink", "pull"))):
        with fails_with(status):
            reader.register((1, 1, 1))
        assert outcomes(reader, source, 1) == reader.link(other) == [status]
        assert reader.unlink(source) is status
    assert [link.peer for link in reader.info.links] == [other.cluster]


def test_faults_strike_by_count_and_in_order(pair):
    source, reader = pair
    first, second = (
        Fault("pull", BUSY, skip=1, times=2),
        Fault("pull", Status.FAILED, skip=1, times=1),
    )
    with inject(first, second) as faults:
        assert outcomes(reader, source, 5) == [None, BUSY, BUSY, Status.FAILED, None]
    assert faults.fired == [2, 1]


def test_a_seed_repeats_its_chances(pair):
    def run(seed):
        with inject(Fault("pull", BUSY, chance=0.25, seed=seed)):
            return outcomes(*reversed(pair), 200)

    assert run(1) == run(1) != run(2)
    assert 30 < run(1).count(BUSY) < 70


def test_a_fault_selects_by_instance_peer_port_and_label(pair, node):
    (source, reader), other, bystander = pair, node(source=True), node()
    assert reader.link(other) == bystander.link(source) == OK
    for peer in ({"peer": source.cluster}, {"port": source.port}):
        with inject(Fault("pull", BUSY, local=reader.cluster, **peer)):
            assert outcomes(reader, source, 1) == [BUSY]
            assert outcomes(reader, other, 1) == outcomes(bystander, source, 1) == [None]
            assert outcomes(reader, source, 1, label="probe") == [None]
    with inject(Fault("probe", BUSY)):
        assert outcomes(reader, source, 1, label="probe") == [BUSY]


def test_one_entry_of_a_later_batch_fails_and_leaves_its_records(node):
    reader, sources = node(), [node(source=True) for _ in range(20)]
    with inject(Fault("link", Status.LINK_FAILED, skip=18, times=1)):
        statuses = reader.link(*sources[:16]) + reader.link(*sources[16:])
    assert statuses == OK * 18 + [Status.LINK_FAILED] + OK
    failed = sources[18]
    assert (reader.link(failed), len(failed.info.links)) == ([Status.ALREADY_LINK], 1)
    assert outcomes(reader, failed, 1) == [Status.NOT_YET_LINK]
    assert [reader.unlink(failed), *reader.link(failed)] == OK * 2
    assert outcomes(reader, failed, 1) == [None]


def test_a_timeout_lands_part_and_kills_the_link(transport, pair):
    source, reader = pair
    with inject(Fault("pull", TIMEOUT, times=1, landed=0.25)):
        assert outcomes(reader, source, 2) == [TIMEOUT, TIMEOUT]
    assert [reader.unlink(source), *reader.link(source)] == OK * 2
    assert landed(reader) == 0.25
    assert outcomes(reader, source, 1) == [None]


def test_a_paused_pull_reads_the_rest_as_it_is_on_resuming(transport, pair):
    source, reader = pair
    with ThreadPoolExecutor(1) as pool, inject(Fault("pull", landed=0.5, pause=True)) as faults:
        pull = pool.submit(reader.pull, source)
        faults.wait_paused()
        assert landed(reader) == 0.5
        want = source.bytes.copy()
        source.bytes[:] = want[2:] = 255
        faults.resume()
        pull.result()
    assert np.array_equal(reader.bytes, want)


@pytest.mark.parametrize("call", ["link", "pull"])
def test_a_hung_call_holds_finalize_until_the_block_ends(pair, node, call):
    (source, reader), other = pair, node(source=True)
    with ThreadPoolExecutor(2) as pool:
        with inject(Fault(call, hang=True)) as faults:
            hung = pool.submit(getattr(reader, call), other if call == "link" else source)
            faults.wait_paused()
            faults.resume()
            finalize = pool.submit(reader.datadist.finalize)
            assert not wait([hung, finalize], 0.1).done
        assert hung.exception() is finalize.exception() is None


def test_waiting_for_a_pause_that_never_comes_says_so():
    with inject(Fault("pull", pause=True)) as faults, pytest.raises(TimeoutError, match="0 of 1"):
        faults.wait_paused(0.01)


LATE = Fault("pull", TIMEOUT, landed=0.5, late=True)


def test_late_bytes_land_on_resuming(transport, pair):
    source, reader = pair
    with inject(LATE) as faults:
        assert (outcomes(reader, source, 1), landed(reader)) == ([TIMEOUT], 0.5)
        faults.resume()
        assert np.array_equal(reader.bytes, source.bytes)
        reader.unlink(source)
        reader.bytes[:] = 0
    assert landed(reader) == 0


@pytest.mark.parametrize("backend", [{}, {"transfer_backend": "hixl"}], ids=["default", "hixl"])
def test_late_bytes_land_just_after_an_unlink_and_never_later(
    monkeypatch, transport, node, backend
):
    monkeypatch.setenv("PDKV_SIM_RELEASE", "9.0")  # later ones wait for them, on hixl
    source, reader = node(source=True, **backend), node(**backend)
    assert reader.link(source) == OK

    def lands_after_unlinking():  # not every time, on a busy machine
        with inject(LATE):
            assert outcomes(reader, source, 1) == [TIMEOUT]
            assert reader.unlink(source) is Status.SUCCESS
            reader.bytes[:] = 0
            for thread in threading.enumerate():
                if isinstance(thread, threading.Timer):
                    thread.join()
            share, reader.bytes[:] = landed(reader), 0
        assert (landed(reader), reader.link(source)) == (0, OK)
        return share == 0.5

    eventually(lands_after_unlinking)


@pytest.mark.parametrize("backend", [{}, {"transfer_backend": "hixl"}], ids=["default", "hixl"])
def test_a_second_unlink_succeeds_and_stops_nothing(node, backend):
    source, reader = node(source=True, **backend), node(**backend)
    assert reader.link(source) == OK
    with inject(LATE, Fault("unlink", Status.UNLINK_FAILED, times=1)) as faults:
        assert outcomes(reader, source, 1) == [TIMEOUT]
        assert (reader.unlink(source), reader.info.links) == (Status.UNLINK_FAILED, ())
        assert (reader.unlink(source), landed(reader)) == (Status.SUCCESS, 0.5)
        faults.resume()
        assert landed(reader) == 1


def test_a_dead_peers_reused_memory_is_read_without_an_error(transport, keep, node):
    source, reader = keep(RemoteNode()), node()
    assert reader.link(source) == OK
    with inject(Fault("pull", reused=True)):
        reader.pull(source, [0], [0])
        source.kill()
        reader.pull(source, [1], [1])
    assert np.array_equal(reader.bytes[:, 0], source.bytes[:, 0])
    assert np.isnan(reader.bytes[:, 1].view(np.float16)).all()
    assert not reader.bytes[:, 2:].any()


def test_each_instance_counts_the_variables_faults_itself(monkeypatch, node):
    monkeypatch.setenv("PDKV_SIM_FAULTS", "pull:LINK_BUSY,skip=1,times=1")
    source = node(source=True)
    for reader in (node(), node()):
        assert reader.link(source) == OK
        assert outcomes(reader, source, 3) == [None, BUSY, None]


def test_typed_faults_mean_the_same_as_pythons():
    assert sim.parse_faults(" pull: llm_timeout, landed = .5 late ;link:delay=2,port=80; ") == [
        Fault("pull", TIMEOUT, landed=0.5, late=True),
        Fault("link", delay=2.0, port=80),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("push:TIMEOUT", "'push' is not a call: use one of init"),
        ("pull:TIMEDOUT", "'TIMEDOUT' is neither"),
        ("pull:TIMEOUT,count=1", "'count=1' is neither"),
        ("pull:TIMEOUT,FAILED", "status is given twice"),
        ("pull:SUCCESS", "other than SUCCESS"),
        ("pull:TIMEOUT,times=x", "times= needs a whole number"),
        ("pull:TIMEOUT,skip=-1", "skip=-1 must be"),
        ("pull:TIMEOUT,chance=10", "from 0 to 1"),
        ("pull:delay=nan", "delay=nan must be"),
        ("pull:FAILED,late", "late needs the status TIMEOUT"),
        ("unlink:FAILED,landed=0.5", "applies to pull, probe and link"),
        ("link:reused", "apply to pull and probe"),
        ("link:flip", "apply to a pull that succeeds"),
        ("pull:FAILED,swap", "apply to a pull that succeeds"),
        ("init:FAILED,port=1", "init has no peer"),
        ("pull:pause", "nothing could resume"),
        ("pull", "does nothing"),
    ],
)
def test_a_mistyped_fault_is_explained(text, cause):
    with pytest.raises(InvalidArgumentError, match=f"PDKV_SIM_FAULTS: in '{text}', .*{cause}"):
        sim.parse_faults(text)
