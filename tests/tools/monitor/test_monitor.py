import contextlib
import math
import os
import select
import signal
import socket

import msgspec
import pytest

import pdkv
from pdkv.sim import Fault, inject
from pdkv.wire.messages import Health, Inspect
from tests.engines import eventually
from tests.remote import Remote
from tests.sides import PATIENCE, Decode, Prompt, shard
from tests.tools.monitor.tools import NASTY, Impostor, Monitor, run


def test_health_follows_each_engine_and_only_death_fails_live(keep):
    prompt, decode = keep(Prompt()), keep(Decode())
    monitor = keep(Monitor(prompt, decode))
    assert monitor.address.startswith("127.0.0.1:")
    assert monitor.reasons() == (200, [None, None])

    prompt.drain()
    decode.sleep()
    assert monitor.reasons() == (503, ["draining", "sleeping"])
    assert monitor.reasons("/live") == (200, ["draining", "sleeping"])
    prompt.wake()
    decode.wake()
    assert monitor.reasons() == (200, [None, None])

    with (
        inject(Fault("pull", pdkv.Status.DEVICE_MEM_ERROR)),
        contextlib.suppress(pdkv.AgentDeadError),
    ):
        decode.load(prompt.put())
    status, body = monitor.get("/live")
    assert (status, body["ok"]) == (503, False)
    assert body["engines"][1] | {"message": ""} == {
        "dp_rank": 1,
        "address": decode.address,
        "ready": False,
        "reason": "dead",
        "message": "",
        "details": {"status": "DEVICE_MEM_ERROR"},
    }


def test_a_dead_rank_fails_live_for_its_engine(keep):
    prompt, rank = keep(Prompt()), keep(Decode())
    holder = keep(pdkv.TicketHolder.for_ranks([rank.address], policy={"heartbeat": 0.05}))
    monitor = keep(Monitor(holder))
    rank.sleep()
    eventually(lambda: monitor.reasons("/live") == (200, ["rank_missing"]))
    rank.wake()
    with (
        inject(Fault("pull", pdkv.Status.DEVICE_MEM_ERROR)),
        contextlib.suppress(pdkv.AgentDeadError),
    ):
        rank.load(prompt.put())
    eventually(lambda: monitor.reasons("/live") == (503, ["rank_missing"]))


def test_an_unreachable_peer_fails_health_but_not_ready_or_live(keep):
    prompt, decode = keep(Remote(Prompt)), keep(Decode())
    monitor = keep(Monitor(decode))
    decode.link([prompt.address])
    prompt.kill()
    eventually(lambda: monitor.reasons() == (503, ["no_peer_reachable"]))
    assert list(monitor.get("/health")[1]["engines"][0]["details"]["peers"]) == [prompt.address]
    assert monitor.reasons("/live") == monitor.reasons("/ready") == (200, ["no_peer_reachable"])
    assert decode.load(keep(Prompt()).put()).ok  # the request that only a ready engine gets
    assert monitor.reasons() == (200, [None])


def test_ready_ignores_peers_and_nothing_else(keep):
    engine = keep(Impostor())
    monitor, answer = keep(Monitor(engine)), engine.replies[Inspect]
    peers = ("no_peer_reachable", "peer_frozen", "link_stuck", "peer_incompatible")
    own = ("draining", "sleeping", "dead", "rank_missing", "of a later release")
    for health, status in (
        *((Health(reason), 200) for reason in ("", *peers)),
        *((Health(reason), 503) for reason in own),
        (Health("stuck_worker", "", {"call": "LinkClusters"}), 200),
        (Health("stuck_worker", "", {"call": "ReadBlocks"}), 503),
    ):
        engine.replies[Inspect] = msgspec.structs.replace(answer, health=health)
        assert monitor.get("/ready")[0] == status, health


def test_a_peers_trouble_does_not_hide_a_missing_rank_from_ready(keep):
    ranks = [keep(Decode(shard(rank, 2, model="a"))) for rank in range(2)]
    addresses = [rank.address for rank in ranks]
    monitor = keep(
        Monitor(keep(pdkv.TicketHolder.for_ranks(addresses, policy={"heartbeat": 0.05})))
    )
    assert not ranks[0].load(keep(Prompt({"model": "b"})).put(), request_id="req").ok
    eventually(lambda: monitor.reasons("/ready") == (200, ["peer_incompatible"]))
    ranks[1].close()
    eventually(lambda: monitor.reasons("/ready") == (503, ["rank_missing"]))


def test_a_frozen_engine_is_reported_and_a_killed_one_is_dead(keep):
    sick, well = keep(Remote(Prompt)), keep(Prompt())
    monitor = keep(Monitor(sick, well))
    assert monitor.reasons() == (200, [None, None])
    sick.freeze()
    assert monitor.reasons() == (503, ["no_answer", None])
    assert monitor.reasons("/live") == (200, ["no_answer", None])
    sick.thaw()
    assert monitor.reasons() == (200, [None, None])
    sick.kill()
    eventually(lambda: monitor.reasons("/live") == (503, ["dead", None]))
    keep(Prompt(listen=sick.address))
    assert monitor.reasons() == (200, [None, None])


class Mortal(Prompt):
    def die_after(self, *steps):
        """The process is killed the moment that the last of these methods returns."""
        for step in steps:
            getattr(self, step)()
        os.kill(os.getpid(), signal.SIGKILL)


def in_service_once_dead(monitor, count):
    eventually(lambda: monitor.reasons()[1] == ["dead"] * count)
    samples = monitor.samples()
    return [samples["pdkv_in_service", str(index)] for index in range(count)]


def test_a_stop_between_two_scrapes_is_a_failure_only_if_the_engine_was_in_service(keep):
    lives = {
        (): 1,
        ("close",): 1,
        ("drain",): 0,
        ("drain", "close"): 0,
        ("sleep",): 0,
        ("drain", "wake"): 1,
        ("sleep", "wake", "close"): 1,
    }
    engines = [keep(Remote(Mortal, policy={"call_timeout": PATIENCE})) for _ in lives]
    monitor = keep(Monitor(*engines))
    eventually(lambda: monitor.reasons()[0] == 200)
    for engine, steps in zip(engines, lives, strict=True):
        with pytest.raises(pdkv.PdkvError):
            engine.die_after(*steps)
    assert in_service_once_dead(monitor, len(lives)) == list(lives.values())


def test_so_it_is_after_pdkv_drain_and_for_an_engine_that_started_after_its_monitor(keep):
    earlier = [keep(Prompt()) for _ in range(2)]
    monitor = keep(Monitor(*earlier))
    for engine in earlier:
        engine.close()
    retired, recalled = (keep(Prompt(listen=engine.address)) for engine in earlier)
    eventually(lambda: monitor.reasons()[0] == 200)
    assert run("drain", "--idle", "0", retired.address, recalled.address)[0] == 0
    assert monitor.reasons() == (503, ["draining", "draining"])
    assert run("drain", "--undo", recalled.address)[0] == 0
    retired.close()
    recalled.close()
    assert in_service_once_dead(monitor, 2) == [0, 1]


def test_a_monitor_that_restarts_knows_its_engines_before_it_is_scraped(keep):
    drained, serving = keep(Prompt()), keep(Prompt())
    with Monitor(drained, serving) as first:
        assert first.reasons()[0] == 200
    assert drained.drain()
    followers = [engine._node._followers for engine in (drained, serving)]
    before = [set(each._until) for each in followers]
    monitor = keep(Monitor(drained, serving))
    for each, old in zip(followers, before, strict=True):
        eventually(lambda each=each, old=old: each._informed - old)
    drained.close()
    serving.close()
    assert in_service_once_dead(monitor, 2) == [0, 1]


def test_an_engine_that_froze_before_its_monitor_started_is_in_service(keep):
    frozen = keep(Remote(Prompt))
    address = frozen.address
    frozen.freeze()
    samples = keep(Monitor(address, options=["--timeout", "0.5"])).samples()
    assert samples["pdkv_unhealthy", "0", "no_answer"] == samples["pdkv_in_service", "0"] == 1


def test_requests_that_wait_for_a_frozen_engine_delay_no_others(keep):
    sick, well = keep(Remote(Prompt)), keep(Prompt())
    monitor = keep(Monitor(sick, well, options=["--timeout", "1h"]))
    sick.freeze()
    waiting = [keep(contextlib.closing(monitor.send("/health"))) for _ in range(100)]
    assert [entry["dp_rank"] for entry in monitor.loads("dp_rank=1")] == [1]
    assert not select.select([each.sock for each in waiting], [], [], 0)[0]
    waiting.pop().close()
    sick.thaw()
    assert {each.getresponse().status for each in waiting} == {200}


def test_an_engine_that_has_not_started_is_not_dead(keep):
    port = keep(socket.socket())
    port.bind(("127.0.0.1", 0))
    monitor = keep(Monitor(f"127.0.0.1:{port.getsockname()[1]}"))
    assert monitor.reasons() == (503, ["unreachable"])
    assert monitor.reasons("/live") == (200, ["unreachable"])


def test_engines_answer_only_behind_their_secret(keep, tmp_path):
    (tmp_path / "secret").write_text("right\n")
    ours, theirs = keep(Prompt(secret="right")), keep(Prompt(secret="other"))
    monitor = keep(Monitor(ours, theirs, options=["--secret-file", tmp_path / "secret"]))
    assert monitor.reasons() == (503, [None, "unreachable"])
    assert "secret" in monitor.get("/health")[1]["engines"][1]["message"]

    ours.close()
    keep(Prompt(secret="rotated", listen=ours.address))
    eventually(lambda: monitor.reasons("/live") == (200, ["unreachable", "unreachable"]))


def test_engine_i_is_found_at_port_plus_i(keep):
    prompt = keep(Prompt())
    base = f"127.0.0.1:{int(prompt.address.partition(':')[2]) - 5}"
    options = ["--data-parallel-size", 8, "--engine-start-index", 5, "--engine-count", 1]
    status, body = keep(Monitor(base, options=options)).get("/health")
    (engine,) = body["engines"]
    assert (status, engine["dp_rank"], engine["address"]) == (200, 5, prompt.address)


def test_a_strange_answer_spoils_only_its_own_engine(keep):
    engines = [
        keep(Impostor(offers="many")),
        keep(Impostor().from_the_future()),
        keep(Impostor(Health(NASTY, NASTY, {"raw": b"\xff", "nan": float("nan")}), added=1)),
        keep(Prompt()),
    ]
    monitor = keep(Monitor(*engines))
    assert monitor.reasons() == (503, ["incompatible", "incompatible", NASTY, None])
    assert monitor.get("/health")[1]["engines"][2]["details"] == {"raw": "/w==", "nan": None}
    assert len(monitor.loads()) == 4


def test_stats_that_make_no_sense_are_incompatible_and_worth_an_alert(keep):
    link = dict.fromkeys(("open", "pulls", "failed", "busy", "bytes"), 1)
    link |= {"linked": True, "failure": "", "phases": {}}
    cases = [
        ({"offers": -1}, "offers"),
        ({"pulls": [1]}, "pulls"),
        ({"pull_seconds": math.nan}, "pull_seconds"),
        ({"phase_seconds": {"read": math.inf}}, "phase_seconds"),
        ({"peers": {"127.0.0.1:1": link | {"phases": {"read": -1}}}}, "peers"),
        ({"peers": {NASTY: link}}, "peers"),
        ({"fault_reports": [{"keys": {b"\xff": 1, (1, 2): 2}}]}, "keys"),
        ({"role": ""}, "no role"),
    ]
    monitor = keep(Monitor(*(keep(Impostor(**stats)) for stats, _ in cases)))
    engines = monitor.get("/health")[1]["engines"]
    samples = monitor.samples()
    for (_, cause), engine in zip(cases, engines, strict=True):
        assert engine["reason"] == "incompatible"
        assert engine["message"].startswith("its answer cannot be read: ")
        assert cause.removeprefix("stats").removeprefix("$") in engine["message"]
        assert samples["pdkv_up", str(engine["dp_rank"])] == 0
        assert samples["pdkv_in_service", str(engine["dp_rank"])] == 1


def test_bad_options_are_refused_before_anything_starts(keep):
    agent = keep(Prompt()).address
    busy = keep(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    for options, words in (
        (["--port", 0, "--data-parallel-size", 4, "--engine-count", 2], "(2) must equal"),
        (["--port", 65536], "0<=x<=65535"),
        (["--port", busy], f"cannot serve on 127.0.0.1:{busy}: Address already in use"),
        (["--port", agent.partition(":")[2]], "is where engine 0 listens"),
        (["--port", 0, "--secret", "x"], "No such option"),
    ):
        code, output = run("monitor", "--agent", agent, *options)
        assert code == 2 and words in output


@pytest.mark.parametrize("module", ["aiohttp", "prometheus_client"])
def test_a_missing_extra_is_named(keep, tmp_path, module):
    (tmp_path / f"{module}.py").write_text("raise ImportError('it is not installed')")
    agent, env = keep(Prompt()).address, {"PYTHONPATH": str(tmp_path)}
    code, output = run("monitor", "--agent", agent, "--port", 0, env=env)
    assert code == 2 and module in output and "pip install '.[monitor]'" in output
    assert run("status", agent, env=env)[0] == 0
