"""What every transport must do, and how one is chosen."""

import ctypes
import errno
import gc
import os
import platform
import socket
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from pdkv import Status, _native, sim
from tests.engines import eventually
from tests.sim.conftest import forbidden
from tests.sim.nodes import LARGE, SMALL, Node, RemoteNode, fails_with

OK = [Status.SUCCESS]
MANY_PIECES = (3, 3000, 24)  # more than one vectored call takes


@pytest.mark.parametrize("shape", [SMALL, LARGE, MANY_PIECES])
def test_scattered_blocks_arrive_from_another_process(transport, keep, node, shape):
    source, reader = keep(RemoteNode(shape)), node(shape=shape)
    assert reader.link(source) == OK
    src, dst = (np.random.default_rng(seed).permutation(shape[1])[2:].tolist() for seed in (1, 2))
    reader.pull(source, src, dst)
    want = np.zeros(shape, np.uint8)
    want[:, dst] = source.bytes[:, src]
    assert np.array_equal(reader.bytes, want)
    assert [link.transport for link in reader.info.links] == [transport]


def test_a_run_of_blocks_of_an_odd_size_arrives_in_one_read(transport, node):
    shape = 1, 9, 100_001
    source, reader = node(source=True, shape=shape), node(shape=shape)
    assert reader.link(source) == OK
    reader.pull(source, range(2, 8), range(1, 7))
    want = np.zeros(shape, np.uint8)
    want[:, 1:7] = source.bytes[:, 2:8]
    assert np.array_equal(reader.bytes, want) and reader.info.reads == 1


def test_several_readers_pull_at_once(transport, node):
    source, readers = node(source=True, shape=LARGE), [node(shape=LARGE) for _ in range(4)]

    def pull(reader):
        assert reader.link(source) == OK
        reader.pull(source, range(100), range(99, -1, -1))
        return np.array_equal(reader.bytes[:, ::-1], source.bytes)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(pull, readers))


def test_a_source_killed_among_pulls_is_an_error(transport, keep, node):
    source, reader = keep(RemoteNode(LARGE)), node(shape=LARGE)
    assert reader.link(source) == OK
    threading.Timer(0.02, source.process.kill).start()
    with fails_with(Status.FAILED):
        while True:
            reader.pull(source, range(100), range(100))
    source.kill()
    with fails_with(Status.FAILED, "died or finalized"):
        reader.pull(source)


def test_a_finalized_source_is_an_error(transport, pair):
    source, reader = pair
    source.datadist.finalize()
    with fails_with(Status.FAILED, "died or finalized"):
        reader.pull(source)


def test_a_frozen_source_is_read_or_times_out_and_never_writes_late(transport, keep, node):
    source, reader = keep(RemoteNode()), node(sync_kv_timeout=200)
    assert reader.link(source) == OK
    source.freeze()
    if transport != "tcp":
        reader.pull(source)
        assert np.array_equal(reader.bytes, source.bytes)
        return
    with fails_with(Status.TIMEOUT):
        reader.pull(source)
    source.thaw()
    witness = node()
    assert witness.link(source) == OK
    witness.pull(source)
    with fails_with(Status.TIMEOUT, "link again"):
        reader.pull(source)
    assert not reader.bytes.any()


def test_a_forced_unlink_at_the_source_does_not_stop_the_reader(transport, pair):
    source, reader = pair
    assert [(x.peer, x.inbound, x.transport) for x in source.info.links] == [
        (reader.cluster, True, transport)
    ]
    assert source.unlink(reader) is Status.SUCCESS
    reader.pull(source)
    assert np.array_equal(reader.bytes, source.bytes)
    assert source.info.links == ()


def test_links_and_instances_leave_nothing_behind(transport):
    def usage():
        maps = Path("/proc/self/maps").read_text().count("memfd:pdkv")
        return psutil.Process().num_fds(), psutil.Process().num_threads(), maps

    def no_more_than(before):
        return lambda: all(now <= then for now, then in zip(usage(), before, strict=True))

    gc.collect()
    at_first = usage()
    with Node(source=True, shape=LARGE) as source, Node(shape=LARGE) as reader:
        assert reader.link(source) == OK
        linked = usage()
        for _ in range(5):
            reader.pull(source, range(100), range(100))
            assert (reader.unlink(source), *reader.link(source)) == (Status.SUCCESS,) * 2
        eventually(no_more_than(linked))
    del source, reader
    eventually(no_more_than(at_first))


def test_an_idle_link_wakes_no_thread(transport, keep, node):
    source, reader = keep(RemoteNode()), node()
    assert reader.link(source) == OK
    reader.pull(source)
    threads = [psutil.Process(thread.id) for thread in psutil.Process(source.process.pid).threads()]

    def sleeps_throughout():
        before = [thread.num_ctx_switches() for thread in threads]
        time.sleep(0.3)
        asleep = all(thread.status() == psutil.STATUS_SLEEPING for thread in threads)
        return asleep and before == [thread.num_ctx_switches() for thread in threads]

    eventually(sleeps_throughout)


def test_untouched_memory_stays_free_when_a_peer_links(node):
    source, reader = node(source=True), node()
    staging, _ = source.register((1, 4, 2**25), model=1)
    assert reader.link(source) == OK
    reader.pull(source)
    fd, _, _ = _native.find_shared(staging.ctypes.data, 1)
    with open(fd, "rb") as file:
        assert os.fstat(file.fileno()).st_blocks == 0


def test_a_pull_lets_go_of_the_gil_in_one_place(transport, node, monkeypatch):
    monkeypatch.setenv("PDKV_SIM_PROFILE", "a2-roce")
    source, reader = node(source=True), node()
    assert reader.link(source) == OK
    me, places, done = threading.get_ident(), [], threading.Event()

    def watch():
        while not done.wait(0.0001):
            frame = sys._current_frames()[me]
            if "/pdkv/sim/" in frame.f_code.co_filename:
                places.append((frame.f_code.co_name, frame.f_lineno))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so the watcher runs only when this thread lets go
    try:
        threading.Thread(target=watch).start()
        while len(places) < 300:
            reader.pull(source, [1, 3], [4, 2])
    finally:
        done.set()
        sys.setswitchinterval(interval)
    assert len(set(places)) == 1


def test_python_exits_cleanly_while_a_daemon_thread_pulls(transport):
    program = """
import threading
from tests.sim.nodes import LARGE, Node
source, reader, started = Node(True, LARGE), Node(False, LARGE), threading.Event()
reader.link(source)
import contextlib
def pull(source, reader):
    with contextlib.suppress(RuntimeError):  # the exit handler finalizes both
        while True:
            reader.pull(source, range(100), range(100))
            started.set()
threading.Thread(target=pull, args=(source, reader), daemon=True).start()
started.wait()
"""
    root = Path(__file__).parents[2]
    run = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True)
    assert (run.returncode, run.stderr) == (0, b"")


def test_tcp_serves_nothing_that_was_unregistered(monkeypatch, node):
    monkeypatch.setenv("PDKV_SIM_TRANSPORT", "tcp")
    source, reader = node(source=True), node()
    assert reader.link(source) == OK
    source.unlink(reader)
    source.manager.unregister_cache(source.cache.cache_id)
    with fails_with(Status.SUSPECT_REMOTE_ERROR, "outside its registered memory"):
        reader.pull(source)
    assert not reader.bytes.any()


# For each rule: the system call's number on x86-64 and on aarch64, and an argument to match.
RULES = {
    "mapping": ((9, 222), (3, 0x11)),  # mmap with MAP_SHARED | MAP_FIXED
    "cma": ((310, 270), None),
    "unix": ((41, 198), (0, socket.AF_UNIX)),
    "vmsplice": ((278, 75), None),
}


def sandboxed(rules, work):
    """Runs `work` on a thread to which, with its offspring, the kernel refuses some calls."""

    def forbid(numbers, argument):
        load, equal, finish = 0x20, 0x15, 0x06
        tests = [(0, numbers[platform.machine() == "aarch64"])]
        tests += [(16 + 8 * argument[0], argument[1])] if argument else []
        program = []
        for i, (offset, value) in enumerate(tests):
            program += [(load, 0, 0, offset), (equal, 0, 2 * (len(tests) - i) - 1, value)]
        program += [(finish, 0, 0, 0x50000 | errno.EPERM), (finish, 0, 0, 0x7FFF0000)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *op) for op in program))
        header = struct.pack("HP", len(program), ctypes.addressof(code))
        prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_ulong(0)
        no_new_privileges, seccomp = 38, 22
        prctl(no_new_privileges, ctypes.c_ulong(1), zero, zero, zero)
        if prctl(seccomp, ctypes.c_ulong(2), header, zero, zero):
            pytest.skip("this kernel has no seccomp filters")

    def run():
        for rule in rules:
            forbid(*RULES[rule])
        return work()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


@pytest.mark.parametrize(
    ("shared", "rules", "chosen"),
    [
        (True, [], "shm"),
        (True, ["cma"], "shm"),
        (True, ["mapping"], "cma"),
        (True, ["mapping", "cma"], "tcp"),
        (True, ["unix"], "tcp"),
        (False, [], "cma"),
        (False, ["cma"], "tcp"),
    ],
)
def test_the_fastest_transport_that_is_allowed_is_chosen(keep, node, shared, rules, chosen):
    if reason := forbidden()[chosen]:
        pytest.skip(reason)
    source, reader = keep(RemoteNode(shared=shared)), node()
    sandboxed(rules, lambda: (reader.link(source), reader.pull(source)))
    assert [link.transport for link in reader.info.links] == [chosen]
    assert np.array_equal(reader.bytes, source.bytes)


def test_tcp_copies_where_it_may_not_lend_pages(monkeypatch, node):
    monkeypatch.setenv("PDKV_SIM_TRANSPORT", "tcp")
    source = sandboxed(["vmsplice"], lambda: node(source=True, shape=LARGE))
    reader = node(shape=LARGE)
    assert reader.link(source) == OK
    reader.pull(source, range(100), range(100))
    assert np.array_equal(reader.bytes, source.bytes)


def test_a_forced_transport_never_falls_back(monkeypatch, node, caplog):
    monkeypatch.setenv("PDKV_SIM_TRANSPORT", "shm")
    source, reader = node(source=True, shared=False), node()
    assert reader.link(source) == [Status.FEATURE_NOT_ENABLED]
    assert "not made by KVCache.allocate" in caplog.text
    assert source.info.links == reader.info.links == ()


def test_the_host_check_notices_a_forbidden_transport():
    reasons = sandboxed(["cma"], sim.transports)
    assert reasons["shm"] == reasons["tcp"] == ""
    assert "Operation not permitted" in reasons["cma"]
