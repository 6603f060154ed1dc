import os
import resource
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import msgspec
import numpy as np
import psutil
import pytest

from pdkv import Status, sim
from pdkv.sim import handshake
from tests.engines import eventually
from tests.sim.nodes import cluster_info, fails_with, free_port

OK = [Status.SUCCESS]
OLD, NEW, OTHER = (bytes([n]) * 32 for n in range(3))


def test_the_overall_status_is_the_last_failure(pair, node):
    (source, reader), fresh = pair, node(source=True)
    peers = [(1, free_port()), (source.cluster, source.port), (fresh.cluster, fresh.port)]
    overall, each = reader.datadist.link_clusters([cluster_info(*peer) for peer in peers])
    assert each == [Status.LINK_FAILED, Status.ALREADY_LINK, Status.SUCCESS]
    assert overall is sim.LLMStatusCode.LLM_ALREADY_LINK
    assert reader.info.link_calls == (1, 3)


def test_a_call_takes_one_to_sixteen_clusters(node):
    reader, source = node(), node(source=True)
    infos = [cluster_info(source.cluster, source.port)] * 17
    for call in (reader.datadist.link_clusters, reader.datadist.unlink_clusters):
        assert call([]) == (Status.PARAM_INVALID, [])
        assert call(infos) == (Status.CLUSTER_NUM_EXCEED_LIMIT, [])
    assert reader.info.links == ()


def test_link_arguments_are_checked(node):
    datadist = node().datadist
    with fails_with(Status.PARAM_INVALID, "append_local_ip_info"):
        datadist.link_clusters([cluster_info(1)])
    with fails_with(Status.PARAM_INVALID, "positive"):
        datadist.unlink_clusters([cluster_info(1)], 0)
    with pytest.raises(TypeError, match="remote_cluster_id"):
        datadist.link_clusters([sim.LLMClusterInfo()])
    with pytest.raises(TypeError, match="force"):
        datadist.unlink_clusters([cluster_info(1)], force=1)
    with pytest.raises(RuntimeError, match="IPv4"):
        cluster_info(1).append_remote_ip_info("localhost", 1)


def test_a_link_is_stored_under_the_id_that_the_peer_reports(node):
    source, reader = node(source=True), node()
    mistaken = SimpleNamespace(cluster=5, port=source.port)
    assert reader.link(mistaken) == OK
    with fails_with(Status.NOT_YET_LINK):
        reader.pull(mistaken)
    assert [link.peer for link in reader.info.links] == [source.cluster]


def test_a_plain_unlink_removes_both_halves_or_neither(pair):
    source, reader = pair
    assert reader.unlink(source, force=False) is Status.SUCCESS
    assert source.info.links == reader.info.links == ()
    assert reader.link(source) == OK
    source.datadist.finalize()
    assert reader.unlink(source, force=False) is Status.UNLINK_FAILED
    assert len(reader.info.links) == 1


def test_a_dialler_that_does_not_listen_cannot_be_read(pair):
    source, reader = pair
    with fails_with(Status.FEATURE_NOT_ENABLED, "listen_ip_info"):
        source.pull(reader)


def test_an_unlink_waits_for_the_running_call_and_stalls_other_links(pair, node):
    (source, reader), other = pair, node(source=True)
    assert reader.link(other) == OK
    held = sim.Fault("pull", peer=source.cluster, pause=True)
    with ThreadPoolExecutor(3) as pool, sim.inject(held) as faults:
        pull = pool.submit(reader.pull, source)
        faults.wait_paused()
        reader.pull(other)  # links run in parallel
        unlink = pool.submit(reader.unlink, source)
        eventually(lambda: wait([pool.submit(reader.pull, other)], 0.2).not_done)
        assert not unlink.done()
    assert (pull.result(), unlink.result()) == (None, Status.SUCCESS)


@pytest.fixture
def many_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < 4096:
        pytest.skip("needs 4096 descriptors")
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_512_readers_link_to_one_source_and_no_more(many_descriptors, transport, node):
    source, readers = node(source=True), [node(shared=False) for _ in range(513)]
    process = psutil.Process()
    descriptors, threads = process.num_fds(), process.num_threads()
    assert [reader.link(source)[0] for reader in readers] == OK * 512 + [Status.LINK_FAILED]
    for reader in readers[:512]:
        reader.pull(source)
        assert np.array_equal(reader.bytes, source.bytes)
    assert process.num_fds() - descriptors <= 512 * (4 if transport == "tcp" else 1) + 8
    assert process.num_threads() - threads <= 2


def test_one_reader_links_to_512_sources_and_no_more(many_descriptors, node):
    reader, sources = node(), [node(source=True, seed=seed) for seed in range(513)]
    statuses = [s for at in range(0, 513, 16) for s in reader.link(*sources[at : at + 16])]
    assert statuses == OK * 512 + [Status.LINK_FAILED]
    for source in sources[:512]:
        reader.pull(source)
        assert np.array_equal(reader.bytes, source.bytes)


@pytest.mark.parametrize(
    ("keys", "admitted"), [([OLD], True), ([OTHER, NEW], True), ([OTHER], False), ([], False)]
)
def test_the_data_port_admits_only_a_peer_with_a_key(transport, node, keys, admitted):
    source, reader = node(source=True, link_keys=[NEW, OLD]), node(link_keys=keys)
    assert reader.link(source) == [Status.SUCCESS if admitted else Status.LINK_FAILED]
    assert len(source.info.links) == admitted


def greeted(address):
    connection = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
    connection.connect(address)
    return connection, msgspec.msgpack.decode(connection.recv(4096)[4:], type=handshake.Greeting)


@pytest.mark.parametrize("verb", ["describe", "stream", "back_stream", "link", "unlink"])
def test_a_proof_for_another_connection_opens_nothing(node, keep, verb):
    source = node(source=True, link_keys=[NEW])
    first, earlier = greeted(("127.0.0.1", source.port))
    second, _ = greeted(handshake.unix_address(earlier.listener))
    keep(first), keep(second)
    second.sendall(handshake.frame(handshake.Request(verb, 1, handshake.prove([NEW], earlier))))
    data, descriptors, _, _ = socket.recv_fds(second, 4096, 8)
    reply = msgspec.msgpack.decode(data[4:], type=handshake.Reply)
    assert (reply, descriptors) == (handshake.Reply("the two sides share no secret"), [])
    assert second.recv(1) == b""


def test_idle_and_malformed_callers_do_not_keep_others_out(node, keep):
    source, reader = node(source=True), node()
    random = np.random.default_rng(0)
    good = handshake.frame(handshake.Request("describe", 1, [b"x" * 32]))
    damaged = [good[:at] + random.bytes(1) + good[at + 1 :] for at in range(len(good))]
    nested = handshake.LENGTH.pack(4003) + b"\x81\xa1x" + b"\x91" * 4000
    for data in [b"", good[:2], good[:-1], b"GET / HTTP/1.1\r\n\r\n", nested, *damaged]:
        keep(greeted(("127.0.0.1", source.port))[0]).sendall(data)
    assert reader.link(source) == OK
    reader.pull(source)
    assert np.array_equal(reader.bytes, source.bytes)


@pytest.mark.parametrize("answer", [b"", b"\x03\0\0\0abc", b"SSH-2.0-server\r\n"])
def test_a_port_that_is_not_a_simulators_fails_the_link(node, keep, answer):
    door = keep(socket.create_server(("127.0.0.1", 0)))

    def serve():
        with door.accept()[0] as connection:
            connection.sendall(answer)

    threading.Thread(target=serve).start()
    stranger = SimpleNamespace(cluster=1, port=door.getsockname()[1])
    assert node().link(stranger) in ([Status.FAILED], [Status.LINK_FAILED])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_keep_a_finalized_source_alive(pair):
    source, reader = pair
    held, release = os.pipe()
    if (child := os.fork()) == 0:
        os.close(release)
        os.read(held, 1)
        os._exit(0)
    try:
        source.datadist.finalize()
        with fails_with(Status.FAILED):
            reader.pull(source)
    finally:
        os.close(held)
        os.close(release)
        os.waitpid(child, 0)
