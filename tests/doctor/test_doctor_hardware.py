import json
import re

import pytest

from pdkv import PdkvError, Settings
from pdkv.doctor import questions
from pdkv.doctor.contract import CHECKS
from pdkv.doctor.hardware import acceptance_run
from pdkv.doctor.library import Subject
from pdkv.doctor.pulls import verified_pull
from tests import ROOT
from tests.observe.tools import run

CPUS = ["cpu", "cpu"]


@pytest.mark.timeout(900)
def test_the_acceptance_run_passes_on_the_simulator_and_says_that_it_is_simulated(tmp_path):
    path, secret = tmp_path / "report.json", "not to be found in the report"
    env = {"PDKV_SECRET": secret, "HCCL_RDMA_SL": "3", "HCCL_TOKEN": secret}
    env["PDKV_SIM_PROFILE"] = "a2-roce"
    code, output = run("doctor", "--hardware", "--devices", "cpu", "--report", path, env=env)
    assert code == 0 and "SIMULATED" in output and "(modelled as a2-roce)" in output, output
    assert secret not in path.read_text() + output

    report = json.loads(path.read_text())
    assert [report[key] for key in ("version", "simulated", "finished", "passed")] == [1] * 4
    assert report["environment"]["HCCL_RDMA_SL"] == "3"
    assert list(report["contract"]) == list(CHECKS)
    for way in ("direct", "staged"):
        pulls = report["pulls"][f"{way}_pull"]["pulls"]
        assert [(pull["paths"], pull["wrong_bytes"]) for pull in pulls] == [([way], 0)] * 3
    rates = report["link"]["bandwidth"]["gb_s_by_read_bytes"]
    assert len(rates) == 8 and 0 < rates["16384"] <= 0.7  # so the reads were not merged

    answers = report["questions"]
    assert answers["writes_after_a_timeout"]["bytes_after_teardown"] == 0
    assert answers["a_pull_from_a_dead_peer"]["status"] == "FAILED"
    assert answers["a_finer_view_of_registered_memory"]["wrong_bytes"] == 0
    assert answers["memory_that_is_not_aligned"]["wrong_bytes"] == 0
    assert answers["overlapping_registrations"]["registering"] == "FAILED"
    assert answers["one_address_over_the_limit"]["registering"] == "FAILED"
    assert answers["codes_that_the_source_never_returns"]["codes_unknown_to_pdkv"] == []
    assert set(answers) <= set(re.findall(r"`(\w+)`", (ROOT / "docs/ascend.md").read_text()))


def test_a_failed_step_is_in_the_report_before_the_next_begins(tmp_path, monkeypatch):
    monkeypatch.setenv("PDKV_SIM_FAULTS", "link:LINK_FAILED")
    path = tmp_path / "report.json"
    assert next(acceptance_run(Settings(), CPUS, [], path)).verdict == "FAIL"
    report = json.loads(path.read_text())
    assert not report["finished"] and not report["passed"]
    assert [entry["verdict"] for entry in report["contract"].values()] == ["FAIL"]


def test_a_write_after_teardown_is_a_fault():
    answer = questions.ask(questions.writes_after_a_timeout, Subject("tests.doctor.leaky"))
    assert (answer.verdict, answer.facts) == ("FAIL", {"bytes_after_teardown": 7})


def test_no_bandwidth_is_reported_for_wrong_bytes():
    with pytest.raises(PdkvError, match="16,384 wrong bytes"):
        questions.ask(questions.bandwidth, Subject("tests.doctor.contract.careless"))


def test_a_pull_that_fails_is_a_fault(monkeypatch):
    monkeypatch.setenv("PDKV_SIM_FAULTS", "pull:FEATURE_NOT_ENABLED")
    answer = verified_pull("staged", Settings(), CPUS)
    assert answer.verdict == "FAIL" and "FEATURE_NOT_ENABLED" in answer.found
