"""Many peers are frozen or cut off, and only their own pulls suffer.

A staging area has as many cells whatever its size, so these are the default ones in small: a block
of MLA is about half a cell, and a state is a sixty-fourth of the area.
"""

import contextlib
import resource

import psutil
import pytest

import pdkv
from pdkv import Status
from pdkv.sim import Fault, inject
from tests.engines import Event, eventually, holds, make_cache, prefill
from tests.remote import Remote
from tests.sides import BACKENDS, ELSEWHERE, INTO, PATIENCE, Decode, Prompt

SICK = 64
STAGING = 512 << 10  # in cells of 1 KiB
# A pull of each is 128 KiB or more, so four would fill the area.
MLA = {"layers": 4, "block_size": 4, "kv_heads": 1, "head_dim": 72, "num_blocks": 32}
STATE = {"layers": 1, "block_size": 1, "kv_heads": 2, "head_dim": 2048, "num_blocks": 8}
PATIENT = {"wave_blocks": None, "call_timeout": PATIENCE, "pull_timeout": 300}


@pytest.fixture(autouse=True)
def many_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


class Prompts(contextlib.ExitStack):
    """Prompt agents over one cache, all of whose blocks each offers as the request "r"."""

    def __init__(self, count, shape, **settings):
        super().__init__()
        cache = make_cache(**shape)
        self._blocks = list(reversed(range(cache.num_blocks)))
        self._tokens = cache.num_blocks * cache.block_size
        prefill(cache, "r", self._blocks, self._tokens)
        settings |= {"cache": cache, "staging_bytes": STAGING, "lease": 300}
        self.agents = [self.enter_context(Prompt(**settings)) for _ in range(count)]
        self.address = self.agents[0].address

    def clusters(self):
        return [each.cluster for each in self.agents]

    def claims(self):
        return sum(each.stats()["claims_open"] for each in self.agents)

    def tickets(self, name="r"):
        return [each.offer(name, self._blocks, self._tokens) for each in self.agents]


class Reader(Decode):
    """Has blocks for one pull from each of many `Prompts`."""

    def __init__(self, shape, pulls, policy=None, **settings):
        self._each = shape["num_blocks"]
        shape = shape | {"num_blocks": pulls * self._each}
        super().__init__(shape, staging_bytes=STAGING, policy=PATIENT | (policy or {}), **settings)

    def _place(self, number):
        return list(range(number * self._each, (number + 1) * self._each))

    def begin(self, ticket, number, **terms):
        self.wipe(self._place(number))
        return self.pull(ticket, into=self._place(number), **terms)

    def has_loaded(self, pull, number):
        result = pull.result()
        assert result.ok, result
        return holds(self.cache, "r", self._place(number), range(result.loaded_tokens))

    def loads_at_the_first_try(self, ticket, number=0):
        pull = self.begin(ticket, number)
        return self.has_loaded(pull, number) and not pull.result().attempts

    def staging_used(self):
        return self.stats()["staging_bytes_used"]


def stalls(clusters, **when):
    """Each peer has one read that stops half-way."""
    return [Fault("pull", peer=each, times=1, landed=0.5, pause=True, **when) for each in clusters]


@pytest.mark.parametrize(
    ("shape", "theirs", "in_turn", "fate"),
    [
        pytest.param(MLA, {"block_size": 8, "num_blocks": 16}, True, "thaw", id="MLA in turn"),
        pytest.param(STATE, {}, False, "kill", id="states at once"),
    ],
)
def test_pulls_go_on_beside_64_peers_that_froze_under_a_read(
    keep, monkeypatch, shape, theirs, in_turn, fate
):
    monkeypatch.setenv("PDKV_SIM_TRANSPORT", "tcp")  # on which a frozen peer serves no read
    sick, healthy = keep(Remote(Prompts, SICK, shape | theirs)), keep(Prompts(1, shape | theirs))
    # Blocks of different sizes cannot be read directly.
    decode = keep(Reader(shape, 1 + SICK, path="auto" if theirs else "staged"))
    with inject(*stalls(sick.clusters(), skip=int(in_turn))) as faults:
        pulls = {}
        for number, ticket in enumerate(sick.tickets(), start=1):
            pulls[number] = decode.begin(ticket, number)
            if in_turn:
                faults.wait_paused(PATIENCE, calls=number)
        faults.wait_paused(PATIENCE, calls=SICK)
        sick.freeze()
    for name in "abc":
        assert decode.loads_at_the_first_try(*healthy.tickets(name))
    assert not any(pull.done() for pull in pulls.values()) and decode.staging_used()

    getattr(sick, fate)()
    if fate == "thaw":
        assert all(decode.has_loaded(pull, number) for number, pull in pulls.items())
    else:
        assert not any(pull.result().ok for pull in pulls.values())
    eventually(lambda: not decode.staging_used())
    assert decode.loads_at_the_first_try(*healthy.tickets("last"))


def test_on_hixl_cs_64_frozen_peers_neither_take_every_channel_nor_stall_the_unlinks(keep):
    cs = {"backend_options": BACKENDS["hixl_cs"]}
    sick, healthy = keep(Remote(Prompts, SICK, STATE, **cs)), keep(Prompts(1, STATE, **cs))
    decode = keep(Reader(STATE, 1 + SICK, path="direct", policy={"call_timeout": 2}, **cs))
    with inject(*stalls(sick.clusters())) as faults:
        pulls = [decode.begin(ticket, n) for n, ticket in enumerate(sick.tickets(), start=1)]
        faults.wait_paused(PATIENCE, calls=SICK)
        assert decode.has_loaded(decode.begin(*healthy.tickets(), 0), 0)
    assert all(pull.result().ok for pull in pulls)
    addresses = [each for each in decode.links if each != healthy.address]
    sick.freeze()
    decode.unlink(addresses)
    eventually(lambda: decode.linked_clusters() == set(healthy.clusters()))
    assert decode.has_loaded(decode.begin(*healthy.tickets("next"), 0), 0)


@pytest.mark.parametrize("when", ["linking", "before their first range"])
def test_a_new_peer_is_read_beside_64_that_froze_earlier(keep, when):
    sick, healthy = keep(Remote(Prompts, SICK, STATE)), keep(Prompts(1, STATE))
    decode, device_is_ready = keep(Reader(STATE, 1 + SICK, path="staged")), Event()
    with inject(*[Fault("link", pause=True)] * (when == "linking")) as faults:
        tickets = enumerate(sick.tickets(), start=1)
        pulls = {n: decode.begin(ticket, n, after=device_is_ready) for n, ticket in tickets}
        if when == "linking":
            faults.wait_paused(PATIENCE, calls=SICK)
        else:
            eventually(lambda: sick.claims() == SICK)
        sick.freeze()
    device_is_ready.set()
    if when != "linking":
        eventually(lambda: len(decode._puller.pumping.parts) >= SICK)
    assert decode.loads_at_the_first_try(*healthy.tickets())
    assert not any(pull.done() for pull in pulls.values())
    sick.thaw()
    assert all(decode.has_loaded(pull, number) for number, pull in pulls.items())


def test_past_what_the_area_bears_a_pull_is_direct_or_fails_at_once(keep):
    shape = {"layers": 1, "block_size": 4, "kv_heads": 1, "head_dim": 8, "num_blocks": 4}
    small = {"staging_bytes": 512, "policy": PATIENT}  # only 8 cells
    unlike, *sick = (keep(Prompt(shape | {"block_size": 2, "num_blocks": 8})) for _ in range(9))
    alike = keep(Prompt(shape))
    decode = keep(Decode(shape | {"num_blocks": 40}, read_cost="1s", **small))
    with inject(*stalls(each.cluster for each in sick)) as faults:
        pulls = []
        while decode.stats()["staging_bytes_used"] < 512:
            at = 4 * len(pulls) + 4
            ticket = sick[len(pulls)].put("r", list(range(8)), 16)
            pulls.append(decode.pull(ticket, into=list(range(at, at + 4))))
            faults.wait_paused(PATIENCE, calls=len(pulls))
        result = decode.pull(unlike.put("a", list(range(8)), 16), into=[0, 1, 2, 3]).result()
        assert result.status is Status.BLOCKS_OUT_OF_MEMORY
        assert "peers that have stalled hold all of this device's staging area" in result.message
        assert decode.pull(alike.put("b", [3, 2, 1, 0], 16), into=[0, 1, 2, 3]).result().ok
        assert holds(decode.cache, "b", [0, 1, 2, 3], range(16))
        assert decode.stats()["waves"]["direct"] and not decode.stats()["waves"].get("staged")
    assert all(pull.result().ok for pull in pulls)
    assert decode.pull(unlike.put("c", list(range(8)), 16), into=[0, 1, 2, 3]).result().ok


def test_peers_that_freeze_under_their_first_reads_do_not_kill_the_agent(keep):
    """Those reads time out one after another, since each holds the library's one table buffer."""
    sick, healthy = keep(Prompts(12, MLA)), keep(Prompts(1, MLA))
    decode = keep(Reader(MLA, 13, path="staged", policy={"call_timeout": 0.5}))
    assert decode.has_loaded(decode.begin(*healthy.tickets("first"), 0), 0)
    decode.link([each.address for each in sick.agents])
    cut_off = [Fault("table", Status.TIMEOUT, peer=x, delay=0.3, times=1) for x in sick.clusters()]
    with inject(*cut_off) as faults:
        pulls = {n: decode.begin(ticket, n) for n, ticket in enumerate(sick.tickets(), start=1)}
        eventually(lambda: sum(faults.fired) >= 2)
        assert decode.has_loaded(decode.begin(*healthy.tickets(), 0), 0)
        assert sum(faults.fired) < 12
        assert all(decode.has_loaded(pull, number) for number, pull in pulls.items())


def test_a_read_that_hangs_is_noticed_though_a_link_call_is_older(keep):
    stuck, prompt = keep(Prompt()), keep(Prompt())
    decode = keep(Decode(policy={"call_timeout": 0.2, "link_timeout": "1h"}))
    assert decode.load(prompt.put("first"), "first").ok
    with inject(Fault("link", hang=True), Fault("pull", hang=True)) as faults:
        decode.pull(stuck.put(), into=ELSEWHERE)
        faults.wait_paused(PATIENCE)
        pull = decode.pull(prompt.put(), into=INTO)
        eventually(lambda: decode.stats()["state"] == "dead")
    with pytest.raises(pdkv.AgentDeadError, match="never be reused"):
        pull.result()


class Readers(contextlib.ExitStack):
    """Decode agents that stall at their first read, with ranges that a rank has gathered."""

    def __init__(self, count, shape):
        super().__init__()
        self._agents = [self.enter_context(Reader(shape, 1, path="staged")) for _ in range(count)]
        self.address = self._agents[0].address

    def stall(self, ticket):
        self.enter_context(inject(Fault("pull", pause=True)))
        for each in self._agents:
            each.begin(ticket, 0)


@pytest.mark.parametrize("frozen", [True, False], ids=["frozen", "with no fabric"])
def test_64_idle_readers_keep_no_healthy_one_from_a_rank_s_staging(keep, frozen):
    sick = keep(Remote(Readers, SICK, STATE))
    prompt, decode = (
        keep(Prompt(STATE, staging_bytes=STAGING)),
        keep(Reader(STATE, 1, path="staged")),
    )
    sick.stall(prompt.put("r", list(range(8)), 8, readers=None))
    eventually(lambda: prompt.stats()["claims_open"] == SICK)
    eventually(lambda: prompt.stats()["staging_bytes_used"] > STAGING * 3 // 4)
    if frozen:
        sick.freeze()
    for name in "abc":
        assert decode.has_loaded(decode.begin(prompt.offer(name, list(range(8)), 8), 0), 0)
    sick.kill()


@contextlib.contextmanager
def unlinking_after_a_failed_read(decode, remote):
    """On the hixl backend, with the library's lock held. The unlink goes on after the block."""
    with inject(Fault("unlink", times=1, pause=True)) as faults:
        decode.stall(remote.put(), Status.TIMEOUT, timeout=PATIENCE)
        decode._stall.close()
        faults.wait_paused(PATIENCE)
        yield


def test_on_hixl_a_peer_that_is_killed_during_an_unlink_spares_its_reader(keep):
    hixl = {"backend_options": BACKENDS["hixl"]}
    remote, prompt, decode = (
        keep(Remote(Prompt, **hixl)),
        keep(Prompt(**hixl)),
        keep(Decode(**hixl)),
    )
    with unlinking_after_a_failed_read(decode, remote):
        remote.freeze()
    eventually(lambda: has_unread_connection(remote))
    remote.kill()
    assert not decode.sound(decode.stalled).ok
    assert decode.load(prompt.put()).ok


def has_unread_connection(remote):
    """Whether the kernel has a connection that the frozen process has yet to accept."""
    listening = psutil.Process(remote.process.pid).net_connections("tcp4")
    ports = {each.laddr.port for each in listening if each.status == psutil.CONN_LISTEN}
    accepted = {each.raddr for each in listening}
    ours = psutil.Process().net_connections("tcp4")
    return any(x.raddr and x.raddr.port in ports and x.laddr not in accepted for x in ours)


def test_on_hixl_an_unlink_that_fails_with_its_peer_alive_proves_nothing(keep):
    hixl = {"backend_options": BACKENDS["hixl"]}
    prompt, decode = keep(Prompt(**hixl)), keep(Decode(**hixl))
    late = Fault("pull", Status.TIMEOUT, times=1, late=True)
    with inject(late, Fault("unlink", Status.FAILED, times=1)):
        pull = decode.pull(prompt.put(), into=INTO)
        with pytest.raises(pdkv.AgentDeadError, match="never be reused"):
            pull.result()


def test_on_hixl_a_reader_outlasts_a_peer_that_freezes_during_an_unlink(keep, caplog):
    hixl = {"backend_options": BACKENDS["hixl"]}
    remote, prompt = keep(Remote(Prompt, **hixl)), keep(Prompt(**hixl))
    decode = keep(Decode(policy={"call_timeout": 0.3}, **hixl))
    decode.link([prompt.address])
    with unlinking_after_a_failed_read(decode, remote):
        remote.freeze()
    held_up = decode.pull(prompt.put("other", ELSEWHERE), into=ELSEWHERE, timeout=PATIENCE)
    eventually(lambda: f"unlinking {remote.address} has not returned" in caplog.text)
    eventually(lambda: any(work.seconds > 2.5 for work in decode._puller.pumping.native.running()))
    remote.thaw()
    assert held_up.result().ok and decode.stalled.result().ok


@pytest.mark.parametrize("backend", ["hixl", "hixl_cs"])
def test_reads_go_on_between_the_unlinks_of_many_failed_links(keep, backend):
    hixl = {"backend_options": BACKENDS[backend]}
    sick, healthy = keep(Prompts(10, MLA, **hixl)), keep(Prompts(1, MLA, **hixl))
    decode = keep(Reader(MLA, 11, path="direct", **hixl))
    assert decode.loads_at_the_first_try(*healthy.tickets("first"))
    failures = [Fault("pull", Status.TIMEOUT, peer=x, times=1, pause=True) for x in sick.clusters()]
    with inject(*failures, Fault("unlink", delay=0.001)) as faults:
        pulls = {n: decode.begin(ticket, n) for n, ticket in enumerate(sick.tickets(), start=1)}
        faults.wait_paused(PATIENCE, calls=10)
        faults.resume()
        eventually(lambda: faults.fired[-1])
        assert decode.loads_at_the_first_try(*healthy.tickets()) and faults.fired[-1] < 10
        assert all(decode.has_loaded(pull, number) for number, pull in pulls.items())
