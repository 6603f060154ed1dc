"""Links that take long to make, or are made over a slow network or beside a busy thread."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import threading
import time

import pytest

import pdkv
from pdkv import Status
from pdkv.sim import Fault, inject
from pdkv.sim.communicators import Communicators
from tests.chaos.network import Namespaces
from tests.engines import eventually
from tests.remote import Remote
from tests.sides import ELSEWHERE, INTO, PATIENCE, Decode, Prompt, health


def test_eight_peers_link_at_the_first_try_though_each_takes_half_a_second(keep, decode):
    given = [keep(Prompt()).address for _ in range(8)]
    with inject(Fault("link", delay=0.5)):
        assert decode.link(given) == dict.fromkeys(given, Status.SUCCESS)
    assert decode.library().link_calls == (8,) and not decode.stats()["decisions"]


@pytest.fixture
def waits(monkeypatch):
    """How long each end of each link was to wait in the simulated library's queue of links."""
    seconds, join = [], Communicators.join

    def record(queue, takes):
        wait = join(queue, takes)
        seconds.append(wait)
        return wait

    monkeypatch.setattr(Communicators, "join", record)
    return seconds


def pull_in_turn(waits, decode, ticket, into=INTO):
    """Starts a pull, and returns once its link has a place in the queue at both ends.

    A reader allows time only for the links that were asked for before its own. The start of its
    library call does not yet give it a place, and a reader that is overtaken there times out.
    """
    before = len(waits)
    pull = decode.pull(ticket, into=into)
    eventually(lambda: len(waits) >= before + 2)
    return pull


def assert_all_load_at_the_first_try(pulls):
    results = [pull.result() for pull in pulls]
    assert [(result.ok, result.attempts) for result in results] == [(True, ())] * len(pulls)


def test_pulls_from_many_new_peers_allow_for_each_other_s_links(keep, waits):
    tickets = [keep(Prompt()).put("r", [0], 4) for _ in range(8)]
    decode = keep(Decode(policy={"link_timeout": 1, "pull_timeout": PATIENCE}))
    with inject(Fault("link", delay=0.5)):
        pulls = [pull_in_turn(waits, decode, each, [n]) for n, each in enumerate(tickets)]
        assert_all_load_at_the_first_try(pulls)
    assert max(waits) > 1  # so a link did wait for longer than link_timeout


def test_many_readers_of_one_peer_allow_for_each_other_s_links(keep, prompt, waits):
    policy = {"link_timeout": 1, "pull_timeout": PATIENCE}
    decodes = [keep(Decode(policy=policy)) for _ in range(8)]
    ticket = prompt.put(readers=8)
    with inject(Fault("link", delay=0.5)):
        assert_all_load_at_the_first_try([pull_in_turn(waits, each, ticket) for each in decodes])
    assert max(waits) > 0.5  # so links did wait for each other


def test_a_late_reader_allows_for_links_that_have_long_been_queued(keep, waits):
    policy = {"link_timeout": 1, "pull_timeout": PATIENCE}
    prompt = keep(Prompt(policy=policy))
    *early, late = [keep(Decode(policy=policy)) for _ in range(10)]
    ticket = prompt.put(readers=10)
    with inject(Fault("link", delay=0.5)):
        pulls = [pull_in_turn(waits, each, ticket) for each in early]
        pulls[2].result()  # three links take longer than one link_timeout, and six still wait
        pulls.append(pull_in_turn(waits, late, ticket))
        assert_all_load_at_the_first_try(pulls)


@pytest.mark.parametrize("linked", [False, True], ids=["linking", "their first reads"])
def test_a_first_read_that_waits_behind_peers_with_no_fabric_is_not_stuck(keep, prompt, linked):
    policy = {"call_timeout": 0.5, "link_timeout": PATIENCE, "pull_timeout": PATIENCE}
    decode, cut_off = keep(Decode(policy=policy)), [keep(Prompt()) for _ in range(5)]
    decode.link([each.address for each in [prompt, *cut_off[: 5 * linked]]])
    # Together they hold the library's one table buffer for eight call timeouts.
    slow_tables = [Fault("table", peer=each.cluster, delay=0.8, times=1) for each in cut_off]
    with inject(*slow_tables) as faults:
        pulls = [
            decode.pull(each.put("r", [0], 4), into=[block])
            for each, block in zip(cut_off, ELSEWHERE, strict=False)
        ]
        eventually(lambda: sum(faults.fired) >= 2)  # by when the others are waiting too
        assert decode.pull(prompt.put(), into=INTO).result().ok
        assert all(pull.result().ok for pull in pulls)
    assert faults.fired == [1] * 5 and decode.stats()["state"] == "ready"


def test_a_link_outlives_the_pull_that_asked_for_it(keep, prompt):
    decode = keep(Decode(policy={"heartbeat": 0.05, "call_timeout": 0.5, "link_timeout": PATIENCE}))
    with inject(Fault("link", pause=True)) as faults:
        assert not decode.load(prompt.put("impatient"), timeout=0.2).ok
        faults.wait_paused(PATIENCE)
        time.sleep(2.5)  # longer than a silent reader is kept, or an ordinary call may take
        assert health(decode) == ""
    eventually(lambda: decode.links)
    assert decode.load(prompt.put()).ok and decode.library().link_calls == (1,)
    assert not prompt.stats()["reaped_peers"]


def test_a_peer_that_freezes_in_a_link_call_fails_it_long_before_its_deadline(keep):
    prompt = keep(Remote(Prompt))
    policy = {"heartbeat": 0.05, "call_timeout": 0.5, "link_timeout": "1h"}
    decode = keep(Decode(policy=policy))
    with inject(Fault("link", pause=True)) as faults:
        pull = decode.pull(prompt.put(), into=INTO, timeout="1h")
        faults.wait_paused(PATIENCE)
        prompt.freeze()
        eventually(lambda: "LINK_FAILED/roll_back" in decode.stats()["decisions"])
        prompt.thaw()
    assert decode.sound(pull).ok


def test_a_slow_probe_neither_fails_a_link_nor_keeps_it_for_long(keep, prompt):
    decode = keep(Decode(read_cost=None))
    with inject(Fault("probe", delay=0.2)) as faults:
        assert decode.link([prompt.address]) == {prompt.address: Status.SUCCESS}
        assert not decode.load(prompt.put()).attempts
    assert decode.library().link_calls == (1,) and faults.fired == [2]


def test_a_probe_that_always_fails_keeps_no_pull_from_its_link(keep, prompt):
    decode = keep(Decode(read_cost=None))
    with inject(Fault("probe", Status.TIMEOUT), Fault("unlink", Status.FAILED, times=1)) as faults:
        assert decode.load(prompt.put()).ok
    assert all(faults.fired)


class BusyDecode(Decode):
    def link_beside_a_busy_thread(self, address):
        def keep_the_gil():
            while not linked.is_set():
                ctypes.PyDLL(None).usleep(200_000)
                time.sleep(0.002)

        linked = threading.Event()
        threading.Thread(target=keep_the_gil).start()
        try:
            return self.link([address]), self.library().link_calls
        finally:
            linked.set()


def test_a_link_is_made_at_the_first_try_beside_a_thread_that_keeps_the_gil(keep, prompt):
    decode = keep(Remote(BusyDecode, read_cost=None, policy={"call_timeout": 4}))
    assert decode.link_beside_a_busy_thread(prompt.address) == (
        {prompt.address: Status.SUCCESS},
        (1,),
    )
    assert decode.load(prompt.put()).ok


@pytest.mark.skipif(os.geteuid() or not shutil.which("tc"), reason="it needs root and iproute2")
def test_a_link_is_made_at_the_first_try_at_100_mbit(keep):
    network, agents = keep(contextlib.closing(Namespaces())), []
    for number, kind in enumerate((Prompt, Decode)):
        host, inside = network.add_host(number)
        slow = "tc qdisc add dev eth0 root tbf rate 100mbit burst 32kb latency 100ms"
        subprocess.run([*inside, *slow.split()], check=True)
        settings = {"listen": f"{host}:0", "secret": "s", "read_cost": None}
        agents.append(keep(Remote(kind, prefix=inside, **settings)))
    prompt, decode = agents
    result = decode.load(prompt.put())
    assert result.ok and not result.attempts and decode.library().link_calls == (1,)


def test_the_link_timeout_is_a_duration():
    assert pdkv.Policy(link_timeout="1m").link_timeout == 60
    with pytest.raises(pdkv.InvalidArgumentError, match="link_timeout"):
        pdkv.Policy(link_timeout=0)
