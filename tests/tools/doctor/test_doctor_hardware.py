import json
import re

import pytest

from pdkv import PdkvError, Policy, Settings
from pdkv.pump.copier import Copier
from pdkv.tools.doctor import device, pulls, questions
from pdkv.tools.doctor.contract import CHECKS
from pdkv.tools.doctor.hardware import acceptance_run
from pdkv.tools.doctor.report import Report, this_host
from pdkv.tools.doctor.subject import Place, Subject
from tests import ROOT
from tests.pump import stand_in_npu
from tests.tools.monitor.tools import run

RECORDED = ROOT / "tests" / "tools" / "doctor" / "hardware-report.json"


def assert_readable_as(ours, theirs, where="report"):
    """Whatever read a stored report of format 1 finds each key, with a value of the same type."""
    assert type(ours) is type(theirs), where
    if isinstance(theirs, dict):
        for key in theirs.keys() & ours.keys() if where == "report.contract" else theirs:
            assert_readable_as(ours[key], theirs[key], f"{where}.{key}")
    elif isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=False):
            assert_readable_as(*pair, where)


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
    assert_readable_as(report, json.loads(RECORDED.read_text()))
    assert report["environment"]["HCCL_RDMA_SL"] == "3"
    assert list(report["contract"]) == list(CHECKS)
    for way in ("direct", "staged"):
        pulls = report["pulls"][f"{way}_pull"]["pulls"]
        assert [(pull["paths"], pull["wrong_bytes"]) for pull in pulls] == [([way], 0)] * 3
    rates = report["link"]["bandwidth"]["gb_s_by_read_bytes"]
    assert len(rates) == 8 and 0 < rates["16384"] <= 0.7  # so the reads were not merged
    share = report["link"]["share_of_the_link"]
    assert share["peak_gb_s"] == max(rates.values()) and set(share["shares"]) == {"idle", "busy"}
    assert len(report["link"]["time_to_link"]["link_seconds"]) == 5
    verified = [pull["verified_bytes"] for pull in report["pulls"]["verify"]["pulls"]]
    assert verified[0] == 48 << 20 > verified[3] > verified[6] == 0
    assert [entry["verdict"] for entry in report["device"].values()] == ["ok", "ok"]

    answers = report["questions"]
    assert answers["writes_after_a_timeout"]["bytes_after_teardown"] == 0
    assert answers["a_pull_from_a_dead_peer"]["status"] == "FAILED"
    assert answers["a_finer_view_of_registered_memory"]["wrong_bytes"] == 0
    assert answers["memory_that_is_not_aligned"]["wrong_bytes"] == 0
    assert answers["overlapping_registrations"]["registering"] == "FAILED"
    assert answers["one_address_over_the_limit"]["registering"] == "FAILED"
    assert answers["codes_that_the_source_never_returns"]["codes_unknown_to_pdkv"] == []
    described = set(re.findall(r"`(\w+)`", (ROOT / "docs/hardware-check.md").read_text()))
    assert {*answers, *report["link"], *report["device"], *report["pulls"]} <= described


def test_a_failed_step_is_in_the_report_before_the_next_begins(tmp_path, monkeypatch):
    monkeypatch.setenv("PDKV_SIM_FAULTS", "link:LINK_FAILED")
    path, subject = tmp_path / "report.json", Subject.on_this_host()
    host = this_host(subject.decode, [])
    steps = acceptance_run(subject, Report(path, host, host, two_hosts=False))
    assert next(steps).verdict == "FAIL"
    report = json.loads(path.read_text())
    assert not report["finished"] and not report["passed"]
    assert [entry["verdict"] for entry in report["link"].values()] == ["FAIL"]


def test_a_write_after_teardown_is_a_fault():
    answer = questions.ask(
        questions.writes_after_a_timeout, Subject.on_this_host(module="tests.tools.doctor.leaky")
    )
    assert (answer.verdict, answer.facts) == ("FAIL", {"bytes_after_teardown": 7})


def test_no_bandwidth_is_reported_for_wrong_bytes():
    with pytest.raises(PdkvError, match="16,384 wrong bytes"):
        questions.ask(
            questions.bandwidth, Subject.on_this_host(module="tests.tools.doctor.contract.careless")
        )


def test_a_pull_that_fails_is_a_fault(monkeypatch):
    monkeypatch.setenv("PDKV_SIM_FAULTS", "pull:FEATURE_NOT_ENABLED")
    answer = pulls.by_path(Subject.on_this_host(), "staged")
    assert answer.verdict == "FAIL" and "FEATURE_NOT_ENABLED" in answer.found


def test_verify_names_a_link_that_lies_once(monkeypatch):
    monkeypatch.setenv("PDKV_SIM_FAULTS", "pull,flip,times=1")
    answer = pulls.with_verify(Subject.on_this_host())
    assert (answer.verdict, answer.found) == ("FAIL", "waves whose digests differed: 1")
    assert answer.facts["pulls"][0]["wrong_bytes"] == 0  # the wave was read again


def test_a_link_that_is_slower_than_its_timeout_gives_the_remedy(monkeypatch):
    monkeypatch.setenv("PDKV_SIM_FAULTS", "link,delay=0.3,times=1")
    subject = Subject.on_this_host(settings=Settings(policy=Policy(link_timeout=0.25)))
    answer = questions.ask(questions.time_to_link, subject)
    assert answer.verdict == "FAIL" and "raise link_timeout from 0.25 s to" in answer.found


@pytest.fixture
def cpu():
    return device.Device(Place.of("cpu", Settings()))


def test_a_copier_that_writes_a_whole_tensor_back_is_a_fault(cpu, monkeypatch):
    copy, stale = Copier.copy, cpu.layers[0].copy()
    stale[0::2] = 0  # the engine's blocks, before its first step

    def out_and_back(self, selection, offset, *, gather):
        if not gather:
            cpu.layers[0][...] = stale
        copy(self, selection, offset, gather=gather)

    monkeypatch.setattr(Copier, "copy", out_and_back)
    answer = device.the_copier_beside_a_writing_stream(cpu)
    assert answer.verdict == "FAIL" and "pdkv is not safe here" in answer.found


def test_a_copier_that_loses_bytes_is_a_fault(cpu, monkeypatch):
    monkeypatch.setattr(Copier, "copy", lambda *_, **__: None)
    answer = device.the_copier_beside_a_writing_stream(cpu)
    assert answer.verdict == "FAIL" and "wrong after a gather and a scatter" in answer.found


def test_a_digest_that_is_blind_to_sign_bits_is_a_fault(cpu, monkeypatch):
    def without_signs(self, selection, digest=Copier.digest):
        held = [layer.copy() for layer in cpu.layers]
        for layer in cpu.layers:
            layer[..., 3::4] &= 0x7F
        blind = digest(self, selection)
        for layer, content in zip(cpu.layers, held, strict=True):
            layer[...] = content
        return blind

    monkeypatch.setattr(Copier, "digest", without_signs)
    answer = device.a_digest_sees_one_wrong_bit(cpu)
    assert (answer.verdict, answer.facts["missed"]) == ("FAIL", 1)


@pytest.mark.parametrize("check", device.CHECKS)
def test_the_device_s_checks_run_their_npu_lines_on_cpu_tensors(check, monkeypatch):
    npu = stand_in_npu.install(monkeypatch)
    assert check(device.Device(Place.of("npu:1", Settings()))).verdict == "ok"
    assert {"stream entered", "synchronize"} <= set(npu.calls)
