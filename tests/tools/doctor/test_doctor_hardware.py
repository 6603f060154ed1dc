import json
import re

import pytest

from pdkv import PdkvError, Policy, Settings
from pdkv.pump.copier import Copier
from pdkv.tools.doctor import device, hardware, questions
from pdkv.tools.doctor.contract import CHECKS
from pdkv.tools.doctor.hardware import STEPS, Step, acceptance_run, choose_steps, take
from pdkv.tools.doctor.report import Report, this_host
from pdkv.tools.doctor.subject import Conditions, Place, Subject
from tests import ROOT
from tests.pump import stand_in_npu
from tests.tools.cli import commands
from tests.tools.monitor.tools import run

RECORDED = ROOT / "tests" / "tools" / "doctor" / "hardware-report.json"
BY_SECTION = "contract", "conversions"  # the manual describes these as wholes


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
    env["TASK_QUEUE_ENABLE"] = "2"
    env["PDKV_SIM_PROFILE"] = "a2-roce"
    code, output = run("doctor", "--hardware", "--devices", "cpu", "--report", path, env=env)
    assert code == 0 and "SIMULATED" in output and "(modelled as a2-roce)" in output, output
    assert secret not in path.read_text() + output

    report = json.loads(path.read_text())
    assert [report[key] for key in ("version", "simulated", "finished", "passed")] == [1] * 4
    assert_readable_as(report, json.loads(RECORDED.read_text()))
    assert report["environment"].items() >= {("HCCL_RDMA_SL", "3"), ("TASK_QUEUE_ENABLE", "2")}
    assert report["every_check"] and report["running"] is None
    for step in STEPS:
        entry = report[step.section][step.name]
        assert entry["verdict"] != "skip" or re.search("needs an NPU|no gate", entry["found"])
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
    assert {step.name for step in STEPS if step.section not in BY_SECTION} <= described
    assert {step.section for step in STEPS} <= described


def begin(path, steps, subject=None):
    subject = subject or Subject.on_this_host()
    host = this_host(subject.decode, [])
    return acceptance_run(subject, Report(path, host, host, two_hosts=False), steps)


def check(name, subject=None):
    (step,) = choose_steps(name)
    return take(step, subject or Subject.on_this_host())


def test_the_report_names_the_running_step_and_has_each_result_before_the_next(tmp_path):
    path, seen = tmp_path / "report.json", []

    def failing(subject):
        seen.append(json.loads(path.read_text()))
        raise KeyError("a mistake of the check's own")

    findings = list(begin(path, [Step("link", name, failing) for name in ("one", "two")]))
    assert [finding.verdict for finding in findings] == ["FAIL", "FAIL", "note"]
    assert [report["running"] for report in seen] == ["one", "two"]
    assert not seen[1]["finished"] and "in failing" in seen[1]["link"]["one"]["traceback"]
    report = json.loads(path.read_text())
    assert report["finished"] and not report["passed"] and not report["every_check"]
    assert list(tmp_path.iterdir()) == [path]


def test_a_library_that_crashes_costs_only_its_own_step(tmp_path):
    subject = Subject.on_this_host(module="tests.tools.doctor.crashing")
    crashed, after, _ = begin(
        tmp_path / "report.json", choose_steps("time_to_link,a_codes_value_is_its_status"), subject
    )
    assert crashed.verdict == "FAIL" and after.verdict == "ok"
    assert re.search(r"Segmentation fault; it was in .*_link_clusters \(crashing.py", crashed.found)


def test_no_step_begins_once_the_time_is_over(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "_MINUTES", 0)
    path = tmp_path / "report.json"
    rest, _ = begin(path, STEPS)
    assert rest.verdict == "FAIL" and f"{len(STEPS)} checks were not run" in rest.found
    report = json.loads(path.read_text())
    assert not report["finished"] and "minutes were over" in report["link"]["bandwidth"]["found"]


def test_a_second_run_keeps_the_first_one_s_report(tmp_path):
    for only in ("streams", "device_memory"):  # which a CPU skips
        commands.run(*commands.PDKV, "doctor", "--hardware", "--only", only, cwd=tmp_path)
    assert "streams" in json.loads((tmp_path / "pdkv-hardware-report-1.json").read_text())
    assert "streams" not in json.loads((tmp_path / "pdkv-hardware-report.json").read_text())


@pytest.mark.parametrize(
    ("given", "wanted", "expected"),
    [
        ("", None, "expandable_segments:True"),
        ("page_size:1g", None, "page_size:1g,expandable_segments:True"),
        ("expandable_segments:False", None, None),
        ("max_split_size_mb:250", None, None),
        ("max_split_size_mb:250, page_size:1g", True, "page_size:1g,expandable_segments:True"),
        ("expandable_segments:True", False, "expandable_segments:False"),
    ],
)
@pytest.mark.parametrize("variable", ["PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_segments_are_set_as_vllm_ascend_sets_them(monkeypatch, variable, given, wanted, expected):
    monkeypatch.setenv(variable, given)
    environment = Conditions(expandable_segments=wanted).environment()
    assert environment == ({variable: expected} if expected else {})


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
    answer = check("staged_pull")
    assert answer.verdict == "FAIL" and "FEATURE_NOT_ENABLED" in answer.found


def test_verify_names_a_link_that_lies_once(monkeypatch):
    monkeypatch.setenv("PDKV_SIM_FAULTS", "pull,flip,times=1")
    answer = check("verify")
    assert (answer.verdict, answer.found) == ("FAIL", "waves whose digests differed: 1")
    assert answer.facts["pulls"][0]["wrong_bytes"] == 0  # the wave was read again


def test_a_link_that_is_slower_than_its_timeout_gives_the_remedy_and_later_steps_use_it(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("PDKV_SIM_FAULTS", "link,delay=0.3,times=1")
    subject = Subject.on_this_host(settings=Settings(policy=Policy(link_timeout=0.25)))
    path = tmp_path / "report.json"
    slow, later, _ = begin(path, choose_steps("time_to_link,into_nz"), subject)
    assert slow.verdict == "FAIL" and "raise link_timeout from 0.25 s to" in slow.found
    assert later.verdict in ("ok", "warn")
    assert json.loads(path.read_text())["conversions"]["into_nz"]["conditions"]["link_timeout"] >= 1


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
