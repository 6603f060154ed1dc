import re

import pytest

import pdkv
from pdkv.sim import Fault, inject
from pdkv.wire.messages import Health
from pdkv.wire.stats import PHASES
from tests import ROOT
from tests.sides import ELSEWHERE, INTO, TOKENS, Decode, Desk, Prompt, RankSide, shard
from tests.tools.monitor.prometheus import RULES, promtool
from tests.tools.monitor.tools import NASTY, TAMED, Impostor, Monitor

MANUAL = (ROOT / "docs/operations.md").read_text()


@pytest.fixture
def busy(keep):
    """After a pull that needed a retry, and one that loaded 8 tokens; with an offer still open."""
    prompt, decode = keep(Prompt()), keep(Decode(staging_bytes="1MiB"))
    with inject(Fault("pull", pdkv.Status.TIMEOUT, times=1)):
        results = [decode.load(prompt.put())]
    results.append(decode.pull(prompt.put("short"), into=INTO[:2]).result())
    prompt.ends(2)
    prompt.put("open", ELSEWHERE)
    return keep(Monitor(prompt, decode)), results, (prompt, decode)


def test_metrics_count_what_the_pulls_returned(busy):
    monitor, results, (prompt, _) = busy
    expected = {
        ("pdkv_loaded_tokens_total", "1"): TOKENS + 8,
        ("pdkv_recomputed_tokens_total", "1"): TOKENS - 8,
        ("pdkv_pulled_bytes_total", "1"): sum(result.nbytes for result in results),
        ("pdkv_pulls_total", "1", "SUCCESS"): 1,
        ("pdkv_pulls_total", "1", "SEQ_LEN_OVER_LIMIT"): 1,
        ("pdkv_decisions_total", "1", "relink", "TIMEOUT"): 1,
        ("pdkv_decisions_total", "1", "report", "FAILED"): 0,
        ("pdkv_pull_duration_seconds_count", "1"): 2,
        ("pdkv_pull_duration_seconds_sum", "1"): pytest.approx(sum(r.seconds for r in results)),
        ("pdkv_links", "1"): 1,
        ("pdkv_staging_bytes", "1"): 1 << 20,
        ("pdkv_offers_total", "0"): 3,
        ("pdkv_offers_open", "0"): 1,
        ("pdkv_offers_released_total", "0", "pulled"): 2,
        ("pdkv_offers_released_total", "0", "expired"): 0,
        ("pdkv_engine_info", "0", "prompt"): 1,
        ("pdkv_ready", "0"): 1,
        ("pdkv_routable", "0"): 1,
        ("pdkv_address_info", "0", prompt.address): 1,
        ("pdkv_peer_pulls", "1", prompt.address): 2,
        ("pdkv_peer_failed_pulls", "1", prompt.address): 1,
        ("pdkv_peer_read_seconds", "1", prompt.address): pytest.approx(results[0].phases["read"]),
    }
    samples = monitor.samples()
    assert {name: samples[name] for name in expected} == expected
    buckets = {float(name[2]): n for name, n in samples.items() if name[:2] == (
        "pdkv_pull_duration_seconds_bucket", "1")}  # fmt: skip
    assert len(buckets) > 10
    assert buckets == {le: sum(result.seconds <= le for result in results) for le in buckets}


def test_each_phase_is_a_histogram_of_the_pulls_that_went_through_it(busy):
    monitor, results, _ = busy
    samples = monitor.samples()
    sums = {name[2]: n for name, n in samples.items() if name[0] == "pdkv_pull_phase_seconds_sum"}
    assert {"link", "claim", "read", "confirm", "retry"} <= sums.keys()
    assert sum(sums.values()) == pytest.approx(samples["pdkv_pull_duration_seconds_sum", "1"])
    for phase, total in sums.items():
        spent = [seconds for result in results if (seconds := result.phases.get(phase))]
        assert total == pytest.approx(sum(spent))
        for le in (*map(float, pdkv.LATENCY_BOUNDS), "+Inf"):
            below = sum(seconds <= float(le) for seconds in spent)
            assert samples["pdkv_pull_phase_seconds_bucket", "1", str(le), phase] == below


def test_an_engine_of_several_ranks_counts_tokens_once_and_bytes_for_each(keep):
    desk = keep(Desk.over([keep(RankSide(shard(rank, 2))) for rank in range(2)]))
    ranks = [keep(Decode(shard(rank, 2))) for rank in range(2)]
    ticket = desk.put()
    results = [rank.load(ticket, request_id="req") for rank in ranks]
    for rank in ranks:
        rank.pull("junk", into=INTO, request_id="junk").result()
    holder = keep(pdkv.TicketHolder.for_ranks([rank.address for rank in ranks]))
    holder.check("junk")
    samples = keep(Monitor(desk, holder)).samples()
    assert samples["pdkv_loaded_tokens_total", "1"] == TOKENS
    assert samples["pdkv_pulled_bytes_total", "1"] == sum(result.nbytes for result in results)
    assert samples["pdkv_links", "1"] == 2
    assert samples["pdkv_refused_tickets_total", "1", "malformed"] == 2
    assert samples["pdkv_pull_phase_seconds_count", "1", "read"] == 1
    assert samples["pdkv_peer_linked", "1", desk.address] == 1


def test_a_peer_cannot_add_label_values(keep):
    many = {f"{NASTY}{number}": 1 for number in range(100)}
    counts = dict.fromkeys(("pulls", "decisions", "released", "waves", "pull_latency"), many)
    counts |= {"refused_tickets": many, "refused_links": many, "phase_seconds": many}
    counts["phase_latency"] = {name: {"+Inf": 1} for name in many}
    monitor = keep(Monitor(keep(Impostor(Health(NASTY), role=NASTY, **counts))))
    samples = monitor.samples()
    assert "forged" not in monitor.get("/metrics")[1]
    assert samples["pdkv_pulls_total", "0", "other"] == 100
    assert samples["pdkv_decisions_total", "0", "other", "other"] == 100
    assert samples["pdkv_unhealthy", "0", "other"] == 1
    assert samples["pdkv_refused_tickets_total", "0", "other"] == 100
    assert samples["pdkv_pull_phase_seconds_sum", "0", "other"] == 100


def test_the_name_of_the_weights_stays_one_short_label(keep):
    monitor = keep(Monitor(keep(Impostor(weights=f'"}} {NASTY}' + "x" * 10_000))))
    ((_, _, version, weights),) = (name for name in monitor.samples() if "build" in name[0])
    assert version == pdkv.__version__ and weights.startswith(f'"}} {TAMED}') and len(weights) < 300


def test_a_silent_engine_has_its_health_and_no_counts(keep):
    monitor = keep(Monitor(keep(Prompt(secret="unknown to the monitor"))))
    samples = monitor.samples()
    names = {"pdkv_up", "pdkv_ready", "pdkv_routable", "pdkv_in_service", "pdkv_unhealthy"}
    assert {name[0] for name in samples} == names
    assert [name for name, value in samples.items() if value] == [
        ("pdkv_unhealthy", "0", "unreachable")
    ]


def test_the_rules_and_the_manual_name_what_is_exported(busy):
    monitor, _, agents = busy
    exported = {name[0] for name in monitor.samples()}
    assert set(re.findall(r"pdkv_\w+", RULES.read_text())) <= exported
    families = {re.sub(r"_(bucket|count|sum)$", "", name) for name in exported}
    assert set(re.findall(r"`(pdkv_\w+)", MANUAL)) == families
    assert {key for agent in agents for key in agent.stats() if f"`{key}`" not in MANUAL} == set()


def test_the_manual_explains_every_label_and_has_a_remedy_for_every_alert(busy):
    values = {name[2] for name in busy[0].samples() if re.search("unhealthy|refused", name[0])}
    alerts = re.findall(r"alert: (\w+)", RULES.read_text())
    remedies = (ROOT / "docs/troubleshooting.md").read_text()
    assert [name for name in (*PHASES, "other") if f"`{name}`" not in MANUAL] == []
    assert [name for name in (*values - {"other"}, *alerts) if f"`{name}`" not in remedies] == []


def test_promtool_accepts_the_metrics(busy):
    promtool("check", "metrics", text=busy[0].get("/metrics")[1])


def test_promtool_accepts_the_rules_and_each_fires_when_it_should():
    cases = RULES.with_name("alerts.test.yml")
    promtool("check", "rules", RULES)
    promtool("test", "rules", cases)
    tested = re.findall(r'alertname="(\w+)"', cases.read_text())
    assert set(tested) == set(re.findall(r"alert: (\w+)", RULES.read_text()))
