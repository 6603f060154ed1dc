import contextlib
import json
import re

import pytest

import pdkv
from pdkv.settings.parse import parse_address
from pdkv.tools.doctor import other_host
from pdkv.tools.doctor.library import Instance
from pdkv.tools.doctor.probe import Probe
from pdkv.tools.doctor.subject import Conditions, Place
from tests.engines import eventually
from tests.hosts import DECODE, PROMPT, two_hosts
from tests.tools.cli.commands import PDKV, children_of, is_running, run, started
from tests.tools.doctor.stand_in_host import environment_for_a_command

DOCTOR = [*PDKV, "doctor", "--hardware", "--devices", "cpu"]


@contextlib.contextmanager
def prompt_host(listen, *prefix, env=None, device="cpu"):
    with started(*prefix, *DOCTOR[:-1], device, "--listen", listen, env=env) as process:
        for line in process.stdout:
            if waiting := re.match(r"Waiting for: pdkv doctor --hardware (\S+)", line):
                yield process, waiting[1]
                return
        pytest.fail(process.stderr.read())


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_acceptance_run_passes_between_two_hosts_that_share_a_secret(tmp_path):
    path, env = tmp_path / "report.json", {"PDKV_SECRET": "ours!", "PDKV_PORTS": "26000-26009"}
    with (
        two_hosts() as (there, here),
        prompt_host(f"{PROMPT}:7000", *there, env=env | {"HCCL_RDMA_SL": "3"}) as (prompt, address),
    ):
        command = *here, *DOCTOR, address, "--report", path
        assert "needs a secret" in run(*command, code=2)
        assert "the same secret" in run(*command, env={"PDKV_SECRET": "theirs"}, code=1)
        assert "SIMULATED" in run(*command, env=env)
        assert prompt.wait() == 0
    report = json.loads(path.read_text())
    assert report["finished"] and report["passed"] and "ours!" not in path.read_text()
    assert report["prompt_host"]["environment"] == {"HCCL_RDMA_SL": "3"}
    assert PROMPT in str(report["prompt_host"]["host"]) and DECODE in str(report["host"])
    verdicts = [each["verdict"] for each in report["contract"].values()]
    assert verdicts.count("skip") == 1 and set(verdicts) == {"ok", "skip"}
    for name in ("both_directions_at_once", "the_pin_on_hixl", "the_pin_on_hixl_cs"):
        assert len(report["link"][name]["pulls"]) >= 7
    assert report["questions"]["writes_after_a_timeout"]["bytes_after_teardown"] == 0
    assert report["questions"]["a_pull_from_a_dead_peer"]["status"] == "FAILED"


@pytest.mark.slow
def test_the_checks_that_need_an_npu_can_drive_another_host(tmp_path):
    path, env = tmp_path / "report.json", environment_for_a_command(tmp_path)
    with prompt_host("127.0.0.1:0", env=env, device="npu:0") as (_, address):
        only = "expandable_segments,streams,the_memory_of_sleep_mode"
        command = *DOCTOR[:-1], "npu:1", address, "--report", path, "--only", only
        with started(*command, "--timeout", 9, env=env) as decode:
            output, errors = decode.communicate()
    report = json.loads(path.read_text())
    entries = [*report["memory"].values(), *report["streams"].values()]
    assert [entry["verdict"] for entry in entries] == ["ok"] * 5, output + errors
    assert report["prompt_host"]["engine_environment"] == {
        "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True"
    }


def test_the_run_ends_unfinished_when_the_prompt_host_is_lost(tmp_path):
    path = tmp_path / "report.json"
    with (
        prompt_host("127.0.0.1:0") as (prompt, address),
        started(*DOCTOR, address, "--report", path) as decode,
    ):
        children = children_of(prompt, 1)
        prompt.kill()
        output, errors = decode.communicate()
    assert decode.returncode == 1 and "Traceback" not in errors
    assert output.count(f"the prompt role at {address} has gone") == 1
    report = json.loads(path.read_text())
    assert not report["finished"] and not report["passed"]
    last = report["questions"]["codes_that_the_source_never_returns"]
    assert last == {"verdict": "skip", "found": "not run: the prompt host was lost"}
    eventually(lambda: not any(map(is_running, children)))


def test_the_prompt_host_refuses_what_no_run_asks_for_and_carries_on():
    cpu, npu = (Place.of(device, pdkv.Settings()) for device in ("cpu", "npu:0"))
    with prompt_host("127.0.0.1:0") as (prompt, text), contextlib.ExitStack() as stack:
        address = parse_address("address", text)
        with pytest.raises(pdkv.PdkvError, match="name an NPU on both, or cpu on both"):
            other_host.OtherHost(stack, address, npu)
        other = other_host.OtherHost(stack, address, cpu)
        with pytest.raises(pdkv.PdkvError, match="cannot start 'Place'"):
            stack.enter_context(other.start("prompt", Place, Conditions()))
        with other.start("prompt", Probe, Conditions()) as probe:
            with pytest.raises(pdkv.PdkvError, match="nothing that has 'link'"):
                probe.run(Instance.link)
            with pytest.raises(pdkv.PdkvError, match="missing a required argument"):
                probe.run(Probe.allocate)
            with pytest.raises(pdkv.PdkvError, match="Expected `int`, got `str`"):
                probe.run(Probe.allocate, "much", filled=True)
            assert probe.run(Instance.free_address).host == "127.0.0.1"
        stack.close()
        assert prompt.wait() == 0
