import re
import shutil
import subprocess

import pytest

import pdkv
from pdkv.control.messages import Health
from pdkv.sim import Fault, inject
from tests import ROOT
from tests.observe.tools import NASTY, Impostor, Monitor
from tests.sides import ELSEWHERE, INTO, TOKENS, Decode, Desk, Prompt, Rank, shard

RULES = ROOT / "examples/alerts.yml"
MANUAL = (ROOT / "docs/operations.md").read_text()


def promtool(*words, text=""):
    if not shutil.which("promtool"):
        pytest.skip("needs promtool, from the prometheus package of Debian or conda-forge")
    done = subprocess.run(["promtool", *words], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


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
    monitor, results, _ = busy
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
    }
    samples = monitor.samples()
    assert {name: samples[name] for name in expected} == expected
    buckets = {float(name[2]): n for name, n in samples.items() if name[:2] == (
        "pdkv_pull_duration_seconds_bucket", "1")}  # fmt: skip
    assert len(buckets) > 10
    assert buckets == {le: sum(result.seconds <= le for result in results) for le in buckets}


def test_an_engine_of_several_ranks_counts_tokens_once_and_bytes_for_each(keep):
    desk = keep(Desk.over([keep(Rank(shard(rank, 2))) for rank in range(2)]))
    ranks = [keep(Decode(shard(rank, 2))) for rank in range(2)]
    ticket = desk.put()
    results = [rank.load(ticket, request_id="req") for rank in ranks]
    holder = keep(pdkv.TicketHolder.for_ranks([rank.address for rank in ranks]))
    samples = keep(Monitor(desk, holder)).samples()
    assert samples["pdkv_loaded_tokens_total", "1"] == TOKENS
    assert samples["pdkv_pulled_bytes_total", "1"] == sum(result.nbytes for result in results)
    assert samples["pdkv_links", "1"] == 2


def test_a_peer_cannot_add_label_values(keep):
    many = {f"{NASTY}{number}": 1 for number in range(100)}
    counts = dict.fromkeys(("pulls", "decisions", "released", "waves", "pull_latency"), many)
    monitor = keep(Monitor(keep(Impostor(Health(NASTY), role=NASTY, **counts))))
    samples = monitor.samples()
    assert "forged" not in monitor.get("/metrics")[1]
    assert samples["pdkv_pulls_total", "0", "other"] == 100
    assert samples["pdkv_decisions_total", "0", "other", "other"] == 100
    assert samples["pdkv_unhealthy", "0", "other"] == 1


def test_a_silent_engine_has_its_health_and_no_counts(keep):
    monitor = keep(Monitor(keep(Prompt(secret="unknown to the monitor"))))
    samples = monitor.samples()
    assert {name[0] for name in samples} == {"pdkv_up", "pdkv_ready", "pdkv_unhealthy"}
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


def test_promtool_accepts_the_metrics(busy):
    promtool("check", "metrics", text=busy[0].get("/metrics")[1])


def test_promtool_accepts_the_rules_and_each_fires_when_it_should():
    cases = RULES.with_name("alerts.test.yml")
    promtool("check", "rules", RULES)
    promtool("test", "rules", cases)
    tested = re.findall(r"alertname: (\w+)\n", cases.read_text())
    assert sorted(tested) == sorted(re.findall(r"alert: (\w+)", RULES.read_text()))
