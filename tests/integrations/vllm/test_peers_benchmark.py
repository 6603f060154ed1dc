"""scripts/vllm-benchmark, with a tiny model. No speed is asserted."""

import json
import subprocess

import pytest

from tests import ROOT
from tests.integrations.vllm import tiny_models

pytestmark = pytest.mark.timeout(1800)

TOKEN_BYTES = 2 * 2 * 2 * 32 * 4  # layers, K and V, heads, values, bytes


def test_each_connector_moves_the_prompt_s_kv_and_is_timed_beside_pdkv(tmp_path):
    model = tiny_models.write("llama", tmp_path / "llama")
    command = [ROOT / "scripts" / "vllm-benchmark", "--model", model, "--tokens", "128"]
    command += ["--samples", "2", "--json", tmp_path / "results.json"]
    table = subprocess.check_output(command, text=True)
    output = json.loads((tmp_path / "results.json").read_text())
    assert output["format"] == 1
    measured = {each["peer"] for each in output["medians"]}
    assert measured == {"nixl", "mooncake"} - output["left_out"].keys()
    for each in output["medians"]:
        peer = each["peer"]
        for name in ("pdkv", peer):
            assert each["bytes"][name] == pytest.approx(128 * TOKEN_BYTES, abs=TOKEN_BYTES)
            assert each["first_token_ms"][name] > each["transfer_ms"][name] > 0
        assert f"| {peer} | 128 tokens" in table
