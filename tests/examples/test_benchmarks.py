"""The scripts in benchmarks/ run on their own, at small sizes. No speed is asserted."""

import json
import math
import sys

import pytest

from tests import ROOT
from tests.builds import RELEASED
from tests.cli.commands import run

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def benchmark(tmp_path):
    def report_of(script, options):
        command = [ROOT / "benchmarks" / script, *options.split(), "--json", "results.json"]
        table = run(sys.executable, *command, cwd=tmp_path)
        report = json.loads((tmp_path / "results.json").read_text())
        assert report["format"] == 1
        for figure in report["figures"]:
            assert figure["name"] in table and math.isfinite(figure["value"])
        return report

    return report_of


def test_overheads_gives_every_row_beside_its_target(benchmark):
    figures = benchmark("overheads.py", "--scale 0.02")["figures"]
    targets = [5000, 40, 30, 30, 30, 90, 50, 0.1, *[11] * 6, 10]
    assert [figure["target"] for figure in figures[1:]] == targets
    assert "2 round trips" in figures[0]["detail"]
    assert figures[-1]["name"] == "peers linked" and figures[-1]["met"]


def test_staging_runs_both_forced_ways_and_the_planners_choice(benchmark):
    report = benchmark("staging.py", "--layers 2 --pulls 1 -w llama8b --profile a2-roce")
    direct, staged, auto = report["runs"]
    assert (direct["taken"], staged["taken"], auto["path"]) == ("direct", "staged", "auto")
    assert direct["read_bytes"] == pytest.approx(32 << 10, rel=0.05)
    assert staged["read_bytes"] >= 1 << 20
    assert direct["modelled_seconds"] == direct["link_seconds"]
    assert direct["link_seconds"] > staged["modelled_seconds"] > staged["link_seconds"]
    assert len(report["figures"]) == 6


def test_compare_runs_pdkv_pyzmq_and_the_limits_and_draws_them(benchmark, tmp_path):
    options = "--installed -w mla --layers 2 --rounds 2 --seconds 0.01 --chart chart.svg"
    report = benchmark("compare.py", options)
    ran = {(each["transport"], each["contender"]) for each in report["results"]}
    for transport in {"shm", "cma", "tcp"} - report["left_out"].keys():
        assert {(transport, who) for who in ("pdkv", "limit, 1 thread", "limit, 2 threads")} <= ran
    assert ("tcp", "pyzmq") in ran
    for peer in ("NIXL", "Mooncake"):
        assert (("tcp", peer) in ran) != (peer in report["left_out"])
    assert all(len(each["sample_bytes_per_second"]) == 2 for each in report["results"])
    assert "TCP over loopback" in (tmp_path / "chart.svg").read_text()


def test_compare_measures_the_release_beside_today_without_the_peers(benchmark):
    options = f"--no-peers -w mla --layers 1 --rounds 1 --seconds 0.01 --against {RELEASED}"
    report = benchmark("compare.py", options)
    assert {"NIXL", "Mooncake", "pyzmq"}.isdisjoint(each["contender"] for each in report["results"])
    transports = {each["transport"] for each in report["against"]}
    assert transports == {"shm", "cma", "tcp"} - report["left_out"].keys()
    for each in report["against"]:
        (ours,), (theirs,) = each["sample_bytes_per_second"], each["commit_sample_bytes_per_second"]
        assert (each["commit"], each["ratio"]) == (RELEASED, ours / theirs)


@pytest.mark.parametrize(
    ("options", "builds"),
    [("--shape mla", ["today"]), (f"--ranks --against {RELEASED}", ["today", RELEASED])],
)
def test_link_fill_accounts_for_all_of_a_pulls_time(benchmark, tmp_path, options, builds):
    cell = "-p a3-hccs -e stepping -j 256MiB --rounds 2 --trace --chart chart.svg"
    report = benchmark("link_fill.py", f"{cell} {options}")
    assert report["modelled"] and [each["build"] for each in report["results"]] == builds
    for each in report["results"]:
        assert 0 < each["modelled_share_of_peak"] < 1
        parts = ("reading", "before_first_read", "between_reads", "after_last_read")
        assert sum(each[f"{part}_seconds"] for part in parts) == pytest.approx(each["seconds"])
        assert sum(call[3] for call in each["timeline"]) > 240 << 20
    assert "a3-hccs (modelled)" in (tmp_path / "chart.svg").read_text()


def test_small_pulls_gives_each_figure_as_a_ratio_to_the_release(benchmark):
    report = benchmark("small_pulls.py", f"--rounds 1 --pulls 64 --against {RELEASED}")
    today, released = report["results"]
    assert (today["build"], released["build"], len(report["ratios"])) == ("today", RELEASED, 4)
    for name, ratio in report["ratios"].items():
        assert ratio == today[name] / released[name] > 0


def test_overlap_gives_the_time_after_the_prefill_beside_that_of_a_whole_pull(benchmark):
    report = benchmark("overlap.py", "--rounds 1 --tokens 1000 --chunk 128 --rate 2000")
    (each,) = report["results"]
    assert report["modelled"] and (each["tokens"], each["chunks"]) == (1000, 8)
    assert each["share_moved_before_the_end"] <= 7 * 128 / 1000
    assert each["ratio"] == pytest.approx(each["modelled_ms_with"] / each["modelled_ms_without"])


def test_verify_gives_each_mode_as_a_ratio_to_off(benchmark):
    off, sample, whole = benchmark("verify.py", "--rounds 1 -w tiny")["results"]
    assert [each["share_checked"] for each in (off, sample, whole)] == [0, 1, 1]
    assert whole["ratio"] == pytest.approx(whole["milliseconds"] / off["milliseconds"])


def test_overload_runs_a_load_a_burst_and_a_frozen_engine(benchmark):
    report = benchmark("overload.py", "--load 2 --timeout 0.3 --timeouts 2")
    steady, burst = report["results"]
    assert report["modelled"] and (steady["load"], burst["pulls"]) == (2, 20)
    assert steady["pulls"] == round(2 * report["capacity_pulls_per_second"]["today"] * 0.6)
    assert burst["completed"] < 20  # the link's modelled time for them is over 7 s
    (frozen,) = report["isolation"]
    assert frozen["alone_ms"] > 0 and frozen["beside_frozen_ms"] > 0
