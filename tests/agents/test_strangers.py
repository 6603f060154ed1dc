"""Secrets, forged tickets, and the limits on what others can make an agent hold."""

import logging
import select
import socket
import subprocess

import msgspec
import psutil
import pytest
import zmq

import pdkv
from pdkv import Status, sim
from pdkv.settings import limits
from pdkv.sim.transfers import CacheManager
from pdkv.wire import messages
from tests.engines import Event, eventually
from tests.remote import Remote
from tests.sides import ELSEWHERE, PATIENCE, TOKENS, Decode, Prompt

OLD, NEW, WRONG = "the old secret", "the new secret", "a stranger's secret"
FAR_AWAY = "192.0.2.1:26000"
ISOLATED = ("unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")


@pytest.fixture
def dealer(keep):
    """Connects to an agent's control port as a client of our own."""

    def connect(address):
        client = keep(context.socket(zmq.DEALER))
        client.linger = 0
        client.connect(f"tcp://{address}")
        return client

    context = keep(zmq.Context())
    return connect


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [(OLD, OLD), (OLD, [OLD, NEW]), ([NEW, OLD], [OLD, NEW]), ([OLD, NEW], [NEW, OLD])],
)
def test_each_step_of_a_rotation_works(keep, monkeypatch, transport, theirs, ours):
    monkeypatch.setenv("PDKV_SIM_TRANSPORT", transport)
    prompt, decode = keep(Prompt(secret=theirs)), keep(Decode(secret=ours))
    result = decode.load(prompt.put().to_dict())
    assert result.ok and not result.attempts


@pytest.mark.parametrize(("theirs", "ours"), [(OLD, WRONG), (OLD, None), (None, OLD), (NEW, OLD)])
def test_without_the_same_secret_nothing_links_loads_or_is_released(keep, theirs, ours):
    prompt, decode = keep(Prompt(secret=theirs)), keep(Decode(secret=ours))
    ticket = prompt.put()
    with pytest.raises(pdkv.LinkError, match="secret"):
        decode.link([prompt.address])
    result = decode.load(ticket)
    assert result.loaded_tokens == 0 and "secret" in result.message
    decode.discard(ticket)
    decode.close()
    assert prompt.released() == [] and keep(Decode(secret=theirs)).load(ticket).ok


def test_a_forged_or_altered_ticket_dials_nobody(keep):
    prompt, decode = keep(Prompt(secret=OLD)), keep(Decode(secret=OLD))
    bait = keep(socket.create_server(("127.0.0.1", 0)))
    lure = {"address": f"127.0.0.1:{bait.getsockname()[1]}"}
    genuine = prompt.put(context=b"tenant").to_dict()
    changes = {"incarnation": "ab", "offer": "ab", "num_tokens": 4, "lease": 1e6, "shared": True}
    changes |= {"digest": "", "signature": ""} | lure
    forgeries = [genuine | {field: value} for field, value in changes.items()]
    forgeries += [keep(Prompt(secret=secret)).put().to_dict() | lure for secret in (None, WRONG)]
    for forged in forgeries:
        assert decode.check(forged) is None
        decode.hold(forged)
        decode.discard(forged)
        result = decode.load(forged)
        assert result.status is Status.PARAM_INVALID and "secret" in result.message
    assert not decode.links and not prompt.stats()["late_messages"]
    assert decode.load(genuine).ok
    assert select.select([bait], [], [], 0)[0] == []


def test_a_secret_is_never_shown(keep, caplog):
    caplog.set_level(logging.DEBUG)
    prompt, decode = keep(Prompt(secret=OLD)), keep(Decode(secret=[WRONG]))
    ticket = prompt.put()
    shown = [ticket, decode.load(ticket), pdkv.Settings.load(secret=OLD)]
    shown += [prompt, prompt.stats(), decode, decode.stats()]
    eventually(lambda: "secret" in caplog.text)  # the refusal has been logged
    assert not any(secret in repr(shown) + caplog.text for secret in (OLD, WRONG))


@pytest.mark.parametrize("keys", [[], [b"k" * 32]], ids=["no key", "a wrong key"])
def test_the_data_port_refuses_a_library_that_lacks_the_secret(keep, keys):
    def links_to(prompt):
        cluster = sim.LLMClusterInfo()
        cluster.remote_cluster_id = prompt.cluster
        cluster.append_local_ip_info("127.0.0.1", 0)
        cluster.append_remote_ip_info("127.0.0.1", prompt.library().port)
        return stranger.link_clusters([cluster], 10_000)[0] == Status.SUCCESS

    config, stranger = sim.LLMConfig(), sim.LLMDataDist(sim.LLMRole.DECODER, 1)
    config.device_id, config.local_comm_res, config.link_keys = 0, "", keys
    stranger.init(config.generate_options())
    try:
        assert links_to(keep(Prompt())) and not links_to(keep(Prompt(secret=OLD)))
    finally:
        stranger.finalize()


def test_by_default_every_port_is_on_loopback(prompt, decode):
    sockets = psutil.Process().net_connections("inet")
    listeners = {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}
    assert ("127.0.0.1", prompt.library().port) in listeners
    assert {host for host, _ in listeners} == {"127.0.0.1"}


def test_only_an_insecure_agent_trusts_an_unsigned_ticket_that_leaves_loopback(keep, prompt):
    ticket = prompt.put().to_dict() | {"address": FAR_AWAY}
    assert keep(pdkv.TicketHolder()).check(ticket) is None
    assert keep(pdkv.TicketHolder(insecure=True)).check(ticket).address == FAR_AWAY


def test_without_a_secret_nothing_beyond_loopback_is_dialled(keep, prompt):
    if subprocess.run(["sh", "-c", '"$@"', "sh", *ISOLATED, "true"]).returncode:
        pytest.skip("this user cannot make a network namespace")
    decode = keep(Remote(Decode, prefix=ISOLATED))
    result = decode.load(prompt.put().to_dict() | {"address": FAR_AWAY})
    assert result.status is Status.PARAM_INVALID and "loopback" in result.message
    with pytest.raises(pdkv.InvalidArgumentError, match="secret"):
        decode.link([FAR_AWAY])


def test_a_request_id_cannot_forge_a_log_line(decode, prompt, caplog):
    decode.load({}, request_id="a\nERROR:pdkv:\x1b[2J")
    message = eventually(lambda: caplog.messages)[0]
    assert "ERROR:pdkv" in message and message.isprintable()


def test_junk_on_either_port_harms_no_pull(keep, dealer, decode, prompt):
    decode.stall(prompt.put())
    for port in int(prompt.address.partition(":")[2]), prompt.library().port:
        keep(socket.create_connection(("127.0.0.1", port)))
        keep(socket.create_connection(("127.0.0.1", port))).sendall(b"GET / HTTP/1.1\r\n\r\n" * 9)
    client, hello = dealer(prompt.address), messages.encode([(1, messages.Hello())])
    header = messages.encode([])[:-1]
    for junk in b"", b"pdkv", hello[:-1], header + b"\x91" * 100_000, header + b"\xdd\xff\xff\xff":
        client.send(junk)
    client.send_multipart([hello, hello])
    client.send(hello)
    assert client.poll(PATIENCE * 1000)
    assert decode.resume().ok and keep(Decode()).load(prompt.put()).ok


@pytest.mark.parametrize(("excess", "answered"), [(-100, True), (100, False)])
def test_a_message_past_the_size_limit_ends_its_connection(dealer, prompt, excess, answered):
    padded = {"type": "Hello", "padding": bytes(limits.REQUEST_BYTES + excess)}
    client = dealer(prompt.address)
    with client.get_monitor_socket(zmq.EVENT_DISCONNECTED) as dropped:
        client.send(messages.encode([])[:-1] + msgspec.msgpack.encode([(1, padded)]))
        ready, _, _ = zmq.select([client, dropped], [], [], PATIENCE)
        assert ready == [client if answered else dropped]
        client.disable_monitor()
    prompt.check_health()


def test_offers_past_the_limit_are_refused_until_one_ends(keep, decode):
    prompt = keep(Prompt(lease=1000))
    ticket = prompt.put()
    for number in range(limits.OFFERS - 1):
        prompt.offer(str(number), [0], 1)
    with pytest.raises(pdkv.AgentUnhealthyError, match=str(limits.OFFERS)):
        prompt.offer("one more", [0], 1)
    assert decode.load(ticket).ok
    prompt.offer("one more", [0], 1)


def test_pulls_past_the_limit_end_at_once_and_release_their_offers(decode, prompt, monkeypatch):
    monkeypatch.setattr(limits, "PULLS", 2)
    gate = Event()
    admitted = [decode.pull(prompt.put(f"r{n}", [n], 4), into=[n], after=gate) for n in (28, 29)]
    result = decode.load(prompt.put())
    assert result.status is Status.LINK_BUSY and "limit" in result.message
    assert prompt.ends().keys() == {"req"}
    gate.set()
    assert all(pull.result().ok for pull in admitted)


def test_holds_past_the_limit_are_ignored(keep, decode, monkeypatch):
    monkeypatch.setattr(limits, "HOLDS", 1)
    prompt = keep(Prompt(lease=1.5))
    decode.hold(prompt.put())
    decode.hold(prompt.put("second", ELSEWHERE))
    assert prompt.ends() == {"second": "expired"} and decode.stats()["holds"] == 1


def test_peers_past_the_limit_are_refused_on_both_sides(keep, decode, prompt, monkeypatch):
    monkeypatch.setattr(limits, "PEERS", 1)
    decode.link([prompt.address])
    for reader, source in (decode, keep(Prompt())), (keep(Decode()), prompt):
        result = reader.load(source.put("refused"))
        assert result.recompute == range(TOKENS) and "limit" in result.message
    assert decode.load(prompt.put()).ok


def test_an_offer_too_old_to_be_remembered_is_still_refused(decode, prompt, monkeypatch):
    monkeypatch.setattr(limits, "REMEMBERED_OFFERS", 1)
    tickets = []
    for _ in range(2):
        tickets.append(prompt.put())
        assert decode.load(tickets[-1]).ok
    statuses = [decode.load(ticket).status for ticket in tickets]
    assert statuses == [Status.KV_CACHE_NOT_EXIST, Status.REQUEST_ALREADY_COMPLETED]


def test_a_prompt_with_more_blocks_than_one_call_takes_is_loaded(keep):
    count = limits.BLOCKS_PER_CALL + 10_000
    shape = {"layers": 1, "num_blocks": count, "block_size": 1, "kv_heads": 1, "head_dim": 2}
    prompt, decode = keep(Prompt(shape)), keep(Decode(shape, policy={"wave_blocks": None}))
    blocks = list(range(count))
    assert decode.load(prompt.put("req", blocks[::-1], count), into=blocks, timeout=60).ok
    assert decode.library().calls >= 2


def test_no_direct_read_has_more_blocks_than_the_limit(keep, prompt, monkeypatch):
    sizes, pull_blocks = [], CacheManager.pull_blocks

    def record(manager, key, cache, src, dst, **more):
        sizes.append(len(src))
        pull_blocks(manager, key, cache, src, dst, **more)

    monkeypatch.setattr(CacheManager, "pull_blocks", record)
    monkeypatch.setattr(limits, "BLOCKS_PER_CALL", 3)
    decode = keep(Decode(path="direct", policy={"wave_blocks": None}))
    assert decode.load(prompt.put()).ok
    assert max(sizes) == 3 and sum(sizes) == 8
