"""benchmarks/vllm_chats.py, with a tiny model. No speed is asserted."""

import json
import subprocess
import sys

import pytest

from tests import ROOT
from tests.integrations.vllm import tiny_models

pytestmark = pytest.mark.timeout(1800)


def test_it_gives_each_turn_s_computed_tokens_and_times_with_and_without_reuse(tmp_path):
    model = tiny_models.write("llama", tmp_path / "llama")
    command = [sys.executable, "-m", "benchmarks.vllm_chats", "--model", model]
    command += ["--turns", "3", "--question", "100", "--answer", "100", "--rounds", "1"]
    command += ["--json", tmp_path / "results.json"]
    table = subprocess.check_output(command, cwd=ROOT, text=True)
    output = json.loads((tmp_path / "results.json").read_text())
    assert output["format"] == 1
    turns = [each["ways"] for each in output["results"]]
    # With no reuse, the first prompt engine has three blocks of the first turn in the third.
    assert [each["no reuse"]["computed_tokens"] for each in turns] == [100, 300, 500 - 96]
    assert [each["reuse"]["computed_tokens"] for each in turns] == [100, 101, 101]
    assert "| 3 | 500 | 404 | 101 |" in table
    for each in output["results"]:
        ours, plain = each["ways"]["reuse"], each["ways"]["no reuse"]
        assert ours["first_token_ms"] > ours["prompt_engine_ms"] > 0
        assert each["first_token_ratio"] == ours["first_token_ms"] / plain["first_token_ms"]
