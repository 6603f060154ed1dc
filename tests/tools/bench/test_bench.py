import json
import os
import re
import signal
import socket
import statistics

import pytest
from click.testing import CliRunner

import pdkv.sim
from pdkv.tools.bench import tables
from pdkv.tools.cli import main
from tests.engines import eventually
from tests.tools.cli.commands import PDKV, children_of, has_links, is_running, run, started

MIB = 1 << 20
QUICK = ["--layers", "1", "--samples", "2", "--seconds", "10ms"]
ENDLESS = [*PDKV, "bench", "-w", "llama8b", "-t", "tcp", "--layers", "1", "--samples", "1000000"]


def measure(*options, **where):
    return json.loads(run(*PDKV, "bench", *QUICK, "--json", "-", *options, **where))


def test_each_transport_is_timed_checked_and_compared_with_memcpy(tmp_path):
    file = tmp_path / "results.json"
    table = run(*PDKV, "bench", *QUICK, "-w", "mla", "--json", file)
    output = json.loads(file.read_text())
    allowed = [name for name, refusal in pdkv.sim.transports().items() if not refusal]
    assert [speed["transport"] for speed in output["speeds"]] == allowed
    assert set(output["skipped"]) == {"shm", "cma", "tcp"} - set(allowed)
    for speed in output["speeds"]:
        share = speed["bytes_per_second"] / speed["memcpy_bytes_per_second"]
        memory = tables.size(speed["memory_bytes"])
        row = rf"mla +{speed['transport']} +\w+ +4.5 MiB .* {share:.0%} +{memory}"
        assert re.search(row, table)
        assert speed["pull_bytes"] == 4.5 * MIB
        assert speed["checked_bytes"] == 3 * speed["pull_bytes"]  # the warm-up, and two samples
        rates = speed["sample_bytes_per_second"]
        assert len(rates) == 2 and speed["bytes_per_second"] == statistics.median(rates)
        assert not speed["modelled"]
    assert "modelled" not in table


def test_the_memory_figure_does_not_grow_with_the_pull():
    (speed,) = measure("-w", "llama8b", "-t", "shm", "--layers", "8")["speeds"]
    assert speed["pull_bytes"] == 64 * MIB
    assert speed["memory_bytes"] < 16 * MIB  # so no pull passed through a private copy


def test_format_1_keeps_its_fields():
    output = measure("-w", "tiny", "-t", "shm", "--device", "cpu")  # torch tensors, as on an NPU
    assert output["format"] == 1
    top = """pdkv started machine backend device two_hosts profile path sim_faults prompt_layout
        decode_layout samples sample_seconds workloads skipped speeds faults"""
    speed = """workload transport modelled pulls pull_bytes reads_per_pull waves retries
        bytes_per_second sample_bytes_per_second median_seconds p99_seconds modelled_link_seconds
        memcpy_bytes_per_second memory_bytes checked_bytes"""
    assert output.keys() >= set(top.split())
    assert output["speeds"][0].keys() >= set(speed.split())


def test_each_fault_is_met_by_its_own_action(tmp_path):
    file = tmp_path / "results.json"
    table = run(*PDKV, "bench", *QUICK, "--faults", "-t", "shm", "--path", "direct", "--json", file)
    costs = json.loads(file.read_text())["faults"]
    assert [(cost["scenario"], cost["actions"], cost["loaded_share"]) for cost in costs] == [
        ("clean", [], 1),
        ("retry", ["retry"], 1),
        ("incremental pull", ["incremental"], 1),
        ("relink", ["relink"], 1),
        ("partial recompute", ["recompute"], 0.5),
    ]
    assert re.search(r"partial recompute +recompute .* 50%", table)


def test_figures_from_a_profile_are_labelled_as_modelled(tmp_path):
    file = tmp_path / "results.json"
    options = ["-w", "llama8b", "--profile", "a2-roce", "--path", "direct", "--json", file]
    table = run(*PDKV, "bench", *QUICK, *options)
    (speed,) = json.loads(file.read_text())["speeds"]
    assert "no NPU was measured" in table and "modelled" in table
    assert speed["modelled"] and list(speed["waves"]) == ["direct"]
    assert speed["modelled_link_seconds"] == pytest.approx(8 * MIB / 1.3e9, rel=0.05)


def test_unequal_layouts_are_staged_and_only_the_wanted_heads_move():
    layouts = ["--prompt-layout", "HND,tp=3,block=24", "--decode-layout", "block=64, tp=2"]
    (speed,) = measure("-w", "llama8b", "-t", "shm", *layouts)["speeds"]
    assert list(speed["waves"]) == ["staged"]
    assert speed["pull_bytes"] == 4 * MIB and speed["checked_bytes"] == 12 * MIB


@pytest.mark.parametrize(
    "options, words",
    [
        ("--prompt-layout tp=0", "tp in --prompt-layout must be a whole number, at least 1"),
        ("--prompt-layout tp=800", "tp in --prompt-layout must be at most 64"),
        ("--decode-layout DHN", "--decode-layout must be some of NHD or HND"),
        ("--seconds soon", "--seconds must be a duration"),
        ("--role decode", "--role decode and --peer HOST:PORT go together"),
        ("--role decode --peer nowhere", "--peer must be 'host:port'"),
        ("--role prompt --workload mla", "give --workload to the decode role"),
        ("--role prompt --listen 0.0.0.0:0", "names no host that peers can dial"),
        ("--json /no/such/folder/results.json", "--json must be a file that can be written"),
        ("--device cuda:0", "--device must be 'cpu' or an NPU"),
        ("--backend sim --device npu:0", "the simulator moves only CPU memory"),
        ("--backend ascend --device cpu", "CANN|needs a cache on an NPU"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(options, words):
    result = CliRunner().invoke(main, ["bench", *options.split()])
    assert result.exit_code == 2 and re.search(words, result.output), result.output


def test_a_direct_path_between_unequal_layouts_is_refused_by_name():
    options = ["-w", "tiny", "-t", "shm", "--path", "direct", "--decode-layout", "block=32"]
    assert "block_size differs" in run(*PDKV, "bench", *QUICK, *options, code=1)


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = CliRunner().invoke(main, ["bench", "--role", "prompt", "--listen", address])
    assert result.exit_code == 2 and f"cannot listen on {address}" in result.output


def test_a_peer_that_is_not_there_is_named():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        peer = f"127.0.0.1:{deaf.getsockname()[1]}"
        options = ["bench", "--role", "decode", "--peer", peer, "--wait", "50ms"]
        result = CliRunner().invoke(main, options)
    assert result.exit_code == 1 and f"nothing answered at {peer}" in result.output


def running(bench):
    children = children_of(bench, 2)
    eventually(lambda: all(map(has_links, children)), seconds=100)
    return children


def test_ctrl_c_ends_both_children_quietly():
    with started(*ENDLESS) as bench:
        children = running(bench)
        os.killpg(bench.pid, signal.SIGINT)
        _, errors = bench.communicate()
    assert bench.returncode == 1 and errors.strip().endswith("Aborted!")
    assert "Traceback" not in errors and not any(map(is_running, children))


def test_children_do_not_outlive_a_killed_bench():
    with started(*ENDLESS) as bench:
        children = running(bench)
        bench.kill()
        assert "Traceback" not in bench.communicate()[1]
    eventually(lambda: not any(map(is_running, children)))


@pytest.mark.parametrize("which", [0, 1])
def test_a_child_that_dies_is_named_and_the_other_is_ended(which):
    with started(*ENDLESS) as bench:
        children = running(bench)
        children[which].kill()
        _, errors = bench.communicate()
    assert bench.returncode == 1 and f"process (pid {children[which].pid}) died" in errors
    assert "Traceback" not in errors and not any(map(is_running, children))
