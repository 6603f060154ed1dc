"""Real engines whose every wave is staged, by the copier that an NPU runs."""

import contextlib

import pytest

from scripts import vllm_servers as servers
from tests.integrations.vllm.pair import Pair, text, texts, together

pytestmark = pytest.mark.timeout(1800)


def test_staged_pulls_give_a_single_engines_output_and_survive_a_fault(tmp_path):
    environment = {"PDKV_SIM_COPIER": "torch", "PDKV_PATH": "staged"}
    with contextlib.closing(Pair(servers.SMOLLM2, tmp_path, environment=environment)) as pair:
        pair.start(prompt="", decode="")
        bodies = [pair.body(text(words, words)) for words in (5, 29, 30, 70, 100, 400)]
        answers = pair.alone(bodies)
        expected = [texts(answer) for answer in answers]
        wanted = [answer["usage"]["prompt_tokens"] - 1 for answer in answers]

        with pair.counting() as grown:
            assert together(pair.routed, bodies) == expected
        assert (grown["loaded_tokens"], grown["recomputed_tokens"]) == (sum(wanted), 0)
        assert pair.decode_stats()["waves"].keys() == {"staged"}

        pair.forget(pair.decode)
        with pair.counting() as grown, pair.faults("pull:FAILED,skip=2,landed=0.5"):
            assert pair.routed(bodies[-1]) == expected[-1]
        assert 0 < grown["recomputed_tokens"] < wanted[-1]
