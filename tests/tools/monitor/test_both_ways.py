"""The operator's tools, on agents that offer and pull at once."""

import json

import pytest

import pdkv
from tests.agents.test_both_ways import Both, Engine
from tests.engines import eventually
from tests.sides import TOKENS
from tests.tools.monitor.prometheus import again_and_again, alerts, scrape
from tests.tools.monitor.test_incidents import TIMED, status
from tests.tools.monitor.tools import Monitor, run


@pytest.fixture
def busy(keep):
    """An agent that has pulled once and been pulled from twice, with an open offer and a hold."""
    agent, other = keep(Both()), keep(Both())
    agent.load(other, "in")
    for request in ("out", "out again"):
        other.load(agent, request)
    agent.put("open")
    agent.hold(other.put("queued"))
    return agent, other


def counts(row):
    return row["role"], row["open"], row["ended"], row["failed"]


def test_status_shows_its_offers_and_its_pulls(busy):
    agent, other = busy
    code, rows, _ = status(agent, other)
    assert code == 0
    assert counts(rows[agent.address]) == ("both", "1+0", "2+1", "0+0")
    assert counts(rows[other.address]) == ("both", "1+0", "1+2", "0+0")
    assert rows[agent.address, other.address]["pulls"] == "1"
    assert rows[other.address, agent.address]["pulls"] == "2"
    (engine,) = json.loads(run("status", "--json", agent.address)[1])["engines"]
    assert engine["stats"] == agent.stats()


def test_status_shows_the_offers_of_several_devices_only_at_their_scheduler(keep):
    engine, other = Engine(keep, 2), Engine(keep, 1)
    engine.put("open")
    assert all(pull.result().ok for pull in engine.pull(other.put("in"), "in"))
    eventually(lambda: engine.scheduler.stats()["pulls"])
    _, rows, _ = status(engine.scheduler, engine.ranks[1])
    assert counts(rows[engine.scheduler.address]) == ("both", "1+0", "0+1", "0+0")
    assert engine.ranks[1].address not in rows
    alone = run("status", "--only", engine.ranks[1].address)[1]
    assert alone.splitlines()[1].split()[1:] == ["both", "ready", "1", "0", "1", "0", "0"]


def test_a_drain_waits_for_both_directions(busy):
    agent, other = busy
    at_once = "drain", "--idle", "0", "--deadline", "0", agent.address
    code, output = run(*at_once)
    assert code == 1 and output.endswith("open offers: 1, held tickets: 1\n")
    agent.abort("open")
    code, output = run(*at_once)
    assert code == 1 and output.endswith("0 s: held tickets: 1\n")
    other.abort("queued")
    eventually(lambda: not agent.stats()["holds"])
    assert run(*at_once) == (0, f"{agent.address}: idle\n")


def test_the_loads_and_the_metrics_have_both_sides(keep, busy):
    agent, other = busy
    monitor = keep(Monitor(agent))
    (entry,) = monitor.loads()
    queues = entry["disaggregation"]
    assert queues.pop("kv_transfer_latency_ms") > 0 and queues.pop("kv_transfer_speed_gb_s") > 0
    assert queues == {
        "mode": "both",
        "prefill_inflight_queue_reqs": 1,
        "decode_prealloc_queue_reqs": 1,
        "decode_transfer_queue_reqs": 0,
    }
    expected = {
        ("pdkv_engine_info", "0", "both"): 1,
        ("pdkv_offers_total", "0"): 3,
        ("pdkv_offers_open", "0"): 1,
        ("pdkv_pulls_total", "0", "SUCCESS"): 1,
        ("pdkv_loaded_tokens_total", "0"): TOKENS,
        ("pdkv_links", "0"): 1,
        ("pdkv_peer_linked", "0", other.address): 1,
        ("pdkv_staging_bytes", "0"): 2 * pdkv.Settings.load().staging_bytes,
    }
    samples = monitor.samples()
    assert {name: samples[name] for name in expected} == expected


def test_traffic_in_both_directions_sets_off_no_alert(keep):
    agent, other = keep(Both()), keep(Both())
    monitor = keep(Monitor(agent, other))
    before = scrape(monitor)
    agent.load(other, "in")
    other.load(agent, "out")
    links = {("PdkvSlowLink", engine) for engine in range(2)}  # as with TIMED, on a busy machine
    assert alerts(again_and_again(before, scrape(monitor))) - TIMED - links == set()


def test_its_many_offers_do_not_hide_that_it_refuses_every_ticket(keep):
    agent, reader = keep(Both(weights="v2")), keep(Both(weights="v2"))
    stale = keep(Both(weights="v1"))
    monitor = keep(Monitor(agent))
    before = scrape(monitor)
    for number in range(30):
        reader.load(agent, f"out {number}")
    assert not agent.check(stale.put("in"))
    assert alerts(again_and_again(before, scrape(monitor))) == {("PdkvEnginesDisagree", 0)}
