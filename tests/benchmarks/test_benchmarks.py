"""The scripts in benchmarks/ run on their own, at small sizes. No speed is asserted."""

import importlib
import importlib.util
import json
import math
import statistics
import sys

import click
import pytest

import pdkv.sim
from tests import ROOT
from tests.builds import RELEASED
from tests.tools.cli.commands import run

pytestmark = pytest.mark.timeout(300)
needs_torch = pytest.mark.skipif(
    not importlib.util.find_spec("torch"), reason="the scale model's caches are torch tensors"
)
FIGURE_KEYS = {"name", "value", "target", "unit", "at_least", "detail", "met"}  # of format 1
TRACE = [(1000, 4096), (1000, 129), (1000, 1), (1100, 12_800), (1400, 255)]  # ms, tokens


@pytest.fixture
def benchmark(tmp_path):
    def results_of(script, options):
        command = [ROOT / "benchmarks" / script, *options.split(), "--json", "results.json"]
        table = run(sys.executable, *command, cwd=tmp_path)
        output = json.loads((tmp_path / "results.json").read_text())
        assert output["format"] == 1
        for figure in output["figures"]:
            assert figure["name"] in table and math.isfinite(figure["value"])
            assert figure.keys() == FIGURE_KEYS
        return output | {"printed": table}

    return results_of


@pytest.fixture
def module(monkeypatch):
    """Imports a module of benchmarks/."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def lines_of(requests):
    return [json.dumps({"timestamp": ms, "input_length": n, "id": "x"}) for ms, n in requests]


@pytest.mark.slow
def test_overheads_measures_every_row(benchmark):
    output = benchmark("overheads.py", "--scale 0.02")
    figures = {figure["name"]: figure for figure in output["figures"]}
    assert len(figures) == 16
    assert "a bare round trip" in figures["one-block pull, median"]["detail"]
    assert "3 runs of 12 pulls" in figures["small pulls, 2 peers, 256 in flight"]["detail"]
    # These figures do not depend on the host's speed.
    assert figures["peers linked"]["value"] == 10
    assert 5 < figures["ten times the open offers: memory"]["value"] < 15


@pytest.mark.slow
@needs_torch
def test_staging_runs_both_forced_ways_and_the_planners_choice(benchmark):
    output = benchmark("staging.py", "--layers 2 --pulls 1 -w llama8b --profile a2-roce")
    direct, staged, auto = output["runs"]
    assert (direct["taken"], staged["taken"], auto["path"]) == ("direct", "staged", "auto")
    assert direct["read_bytes"] == pytest.approx(32 << 10, rel=0.05)
    assert staged["read_bytes"] >= 1 << 20
    assert direct["modelled_seconds"] > direct["link_seconds"]
    assert direct["link_seconds"] > 5 * staged["link_seconds"]  # both are calculated
    assert len(output["figures"]) == 6


def test_compare_runs_pdkv_pyzmq_and_the_limits_and_draws_them(benchmark, tmp_path):
    options = "--installed -w mla --layers 2 --rounds 2 --seconds 0.01 --chart chart.svg"
    output = benchmark("compare.py", options)
    ran = {(each["transport"], each["contender"]) for each in output["results"]}
    for transport in {"shm", "cma", "tcp"} - output["left_out"].keys():
        assert {(transport, who) for who in ("pdkv", "limit, 1 thread", "limit, 2 threads")} <= ran
    assert ("tcp", "pyzmq") in ran
    for peer in ("NIXL", "Mooncake"):
        assert (("tcp", peer) in ran) != (peer in output["left_out"])
    assert all(len(each["sample_bytes_per_second"]) == 2 for each in output["results"])
    assert "TCP over loopback" in (tmp_path / "chart.svg").read_text()


@pytest.mark.slow
def test_compare_measures_the_release_beside_today_without_the_peers(benchmark):
    options = f"--no-peers -w mla --layers 1 --rounds 1 --seconds 0.01 --against {RELEASED}"
    output = benchmark("compare.py", options)
    assert {"NIXL", "Mooncake", "pyzmq"}.isdisjoint(each["contender"] for each in output["results"])
    transports = {each["transport"] for each in output["against"]}
    assert transports == {"shm", "cma", "tcp"} - output["left_out"].keys()
    for each in output["against"]:
        (ours,), (theirs,) = each["sample_bytes_per_second"], each["commit_sample_bytes_per_second"]
        assert (each["commit"], each["ratio"]) == (RELEASED, ours / theirs)


@pytest.mark.parametrize("name", pdkv.sim.PROFILES)
def test_the_modelled_link_charges_what_the_simulator_does(module, name):
    profile = module("workers.link").Profile.named(name)
    for nbytes in (1, 16 << 10, 24 << 10, 144 << 10, 2 << 20, 33 << 20):
        assert profile.seconds(nbytes) == pytest.approx(pdkv.sim.modelled_seconds(name, nbytes))


@pytest.mark.parametrize(
    ("src", "dst", "reads"),
    [
        ([7], [2], 1),
        ([4, 5, 6], [0, 1, 2], 1),
        ([4, 5, 6], [0, 1, 9], 2),
        ([0, 2, 1, 3], [0, 1, 2, 3], 4),
    ],
)
def test_the_modelled_link_merges_only_neighbours_on_both_sides(module, src, dst, reads):
    assert module("workers.link")._count_runs(src, dst) == reads


@needs_torch
def test_link_fill_gives_the_mean_of_two_models_for_each_forced_path(benchmark, tmp_path):
    cell = "-p a3-hccs-two-hosts -e stepping -j 256MiB --rounds 2 --trace --chart chart.svg"
    output = benchmark("link_fill.py", f"{cell} --path direct --path staged")
    direct, staged = output["results"]
    assert (direct["path"], staged["path"]) == ("direct", "staged")
    # 29 blocks of 122 pages, and 43 of 94, less the few that happen to be neighbours.
    assert direct["models"]["mla"]["reads"] == pytest.approx(29 * 122, rel=0.1)
    assert direct["models"]["gqa"]["reads"] == pytest.approx(43 * 94, rel=0.1)
    assert staged["reads"] < 100
    assert direct["modelled_direct_share_of_peak"] == pytest.approx(0.17, abs=0.01)
    for each in output["results"]:
        shares = [model["modelled_share_of_peak"] for model in each["models"].values()]
        assert each["modelled_share_of_peak"] == pytest.approx(statistics.mean(shares))
        assert all(0 < share < 1 for share in shares)
        row = f"| stepping | {each['path']} | {each['modelled_share_of_peak']:.2f} |"
        assert row in output["printed"]
        parts = ("reading", "before_first_read", "between_reads", "after_last_read")
        assert sum(each[f"{part}_seconds"] for part in parts) == pytest.approx(each["seconds"])
        assert sum(call[3] for call in each["timeline"]) > 240 << 20
    assert "a3-hccs-two-hosts (modelled)" in (tmp_path / "chart.svg").read_text()


@pytest.mark.slow
@needs_torch
def test_link_fill_runs_ranks_and_the_release_on_a_link_that_the_release_lacks(benchmark):
    cell = "-p a3-hccs-two-hosts -m gqa -e busy -j 8x256MiB --rounds 1"
    output = benchmark("link_fill.py", f"{cell} --ranks --against {RELEASED}")
    assert [each["build"] for each in output["results"]] == ["today", RELEASED]
    for each in output["results"]:
        assert each["seconds_at_peak"] == pytest.approx(8 * 43 * 94 * 65536 / 117.5e9)
        assert each["seconds"] > each["reading_seconds"] > 0.99 * each["seconds_at_peak"]


@needs_torch
def test_replay_keeps_the_bursts_and_the_blocks_of_a_trace_at_the_load(benchmark, tmp_path):
    (tmp_path / "trace.jsonl").write_text("\n".join(lines_of(TRACE)))
    output = benchmark("replay.py", "trace.jsonl -p a2-roce --load 0.1 --stall 0.05 --timeout 60")
    assert [each["path"] for each in output["results"]] == ["auto", "direct"]
    span = 137 * 94 * 65536 / (0.1 * 24.1e9)
    for each in output["results"]:
        pulls = each["requests"]
        assert [pull["blocks"] for pull in pulls] == [32, 2, 1, 100, 2]
        assert [pull["due"] for pull in pulls] == pytest.approx([0, 0, 0, span / 4, span])
        assert each["statuses"] == {"SUCCESS": 5}
        times = sorted((pull["ended"] - pull["started"]) * 1e3 for pull in pulls)
        assert (each["modelled_median_ms"], each["modelled_p99_ms"]) == (times[2], times[4])


@pytest.mark.slow
@needs_torch
def test_replay_counts_pulls_that_cannot_end_in_time(benchmark, tmp_path):
    # Each needs a quarter of a second at the link's peak.
    (tmp_path / "trace.jsonl").write_text("\n".join(lines_of([(0, 128_000), (1, 128_000)])))
    output = benchmark("replay.py", "trace.jsonl -p a2-roce --timeout 0.02")
    for each in output["results"]:
        assert (each["completed"], each["refused"] + each["failed"]) == (0, 2)
        assert each["modelled_median_ms"] is None
    assert "| failed | failed |" in output["printed"]


def test_replay_counts_a_pull_that_did_not_complete_as_slowest(module):
    outcome = module("workers.modelled").Outcome
    outcomes = [outcome(1, 0, 0, seconds, "SUCCESS") for seconds in (3, 1, 4, 2)]
    outcomes += [outcome(1, 0, 0, 0, status) for status in ("LINK_BUSY", "TIMEOUT", "NO_BLOCKS")]
    figures = module("replay").summary(outcomes, block_seconds=0.5)
    assert (figures["modelled_median_ms"], figures["modelled_p99_ms"]) == (4000, None)
    assert figures["modelled_median_of_completed_ms"] == 2000
    assert [figures[key] for key in ("completed", "refused", "failed", "no_blocks")] == [4, 1, 1, 1]
    assert figures["modelled_share_carried"] == 0.5


def test_replay_keeps_a_partly_filled_last_block_so(module):
    scaled = [module("replay").scaled_tokens(tokens, 4) for tokens in (1, 64, 127, 128, 129, 256)]
    assert scaled == [1, 2, 3, 4, 5, 8]


def test_a_trace_from_windows_and_out_of_order_reads_as_a_clean_one(module, tmp_path):
    lines = lines_of([TRACE[-1], *TRACE[:-1]])
    (tmp_path / "trace").write_bytes(("\r\n \r\n".join(lines) + "\r\n").encode("utf-8-sig"))
    requests = module("traces").read_trace(tmp_path / "trace", 4)
    assert [(each.timestamp, each.input_length) for each in requests] == TRACE[:4]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "cannot read .*No such file"),
        (b"\n\n", "has no requests"),
        (b'{"timestamp": 0, "input_length": 1}\n\n{"timestamp": 1', "line 3: .*truncated"),
        (b'{"timestamp": 0}', "line 1: .*missing required field `input_length`"),
        (b'{"timestamp": 0, "input_length": 0}', "line 1: .*>= 1.*input_length"),
        (b'{"timestamp": "nan", "input_length": 1}', "line 1: .*timestamp`"),
        (b"\n\xff", "line 2: not UTF-8"),
        (b'{"timestamp": 7, "input_length": 1}\n' * 2, "has the timestamp 7,"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line_and_cause(module, tmp_path, content, complaint):
    if content is not None:
        (tmp_path / "trace").write_bytes(content)
    with pytest.raises(click.ClickException, match=complaint):
        module("traces").read_trace(tmp_path / "trace", 10)


def test_small_pulls_gives_each_figure_as_a_ratio_to_the_release(benchmark):
    output = benchmark("small_pulls.py", f"--rounds 1 --pulls 64 --against {RELEASED}")
    today, released = output["results"]
    assert (today["build"], released["build"], len(output["ratios"])) == ("today", RELEASED, 4)
    for name, ratio in output["ratios"].items():
        (ours,), (theirs,) = today["samples"], released["samples"]
        assert ratio == ours[name] / theirs[name]


@needs_torch
def test_overlap_gives_the_time_after_the_prefill_beside_that_of_a_whole_pull(benchmark):
    output = benchmark("overlap.py", "--rounds 1 --tokens 1000 --chunk 128 --rate 2000")
    (each,) = output["results"]
    assert output["modelled"] and (each["tokens"], each["chunks"]) == (1000, 8)
    assert each["share_moved_before_the_end"] <= 7 * 128 / 1000
    assert each["ratio"] == pytest.approx(each["modelled_ms_with"] / each["modelled_ms_without"])


def test_verify_gives_each_mode_as_a_ratio_to_off(benchmark):
    off, sample, whole = benchmark("verify.py", "--rounds 1 -w tiny")["results"]
    assert [each["share_checked"] for each in (off, sample, whole)] == [0, 1, 1]
    assert whole["ratio"] == pytest.approx(whole["milliseconds"] / off["milliseconds"])


@needs_torch
def test_conversions_give_the_share_of_the_bytes_that_is_staged(benchmark):
    nz, fa, c8 = benchmark("conversions.py", "--layers 4 --blocks 2 --rounds 1")["results"]
    assert [each["bytes_over_plain"] for each in (nz, fa, c8)] == [1, (512 + 128) / 1152, 0.5]
    assert nz["operators"] == nz["operators_plain"] + 2  # one for all latents, one for the rest


@pytest.mark.slow
@needs_torch
def test_overload_runs_a_load_a_burst_and_a_frozen_engine(benchmark):
    output = benchmark("overload.py", "--load 2 --timeout 0.3 --timeouts 2")
    steady, burst = output["results"]
    assert output["modelled"] and (steady["load"], burst["pulls"]) == (2, 20)
    assert steady["pulls"] == round(2 * output["capacity_pulls_per_second"]["today"] * 0.6)
    assert burst["completed"] < 20  # the link's modelled time for them is over 7 s
    (frozen,) = output["isolation"]
    assert frozen["status"] == "SUCCESS"  # a frozen engine fails no other reader
