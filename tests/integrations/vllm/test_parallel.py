"""Real engines of several shapes, with gpt2. Each test replaces one engine under the other."""

import json
import subprocess
import sys

import pytest

from tests.integrations.vllm.pair import Pair, text, texts, together

pytestmark = pytest.mark.timeout(1800)

TP1, TP2, PP2, DP2 = (
    "",
    "--tensor-parallel-size 2",
    "--pipeline-parallel-size 2",
    "--data-parallel-size 2",
)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    engines = Pair("openai-community/gpt2", tmp_path_factory.mktemp("engines"))
    yield engines
    engines.close()


@pytest.fixture(scope="module")
def prompts(pair):
    """Requests, what an engine of one device answers, and how many tokens there are to pull."""
    pair.start(prompt=TP1, decode=TP2)
    bodies = [pair.body(text(words, words)) for words in (5, 29, 30, 70, 100, 180)]
    answers = pair.alone(bodies)
    wanted = [answer["usage"]["prompt_tokens"] - 1 for answer in answers]
    return bodies, [texts(answer) for answer in answers], wanted


@pytest.mark.parametrize(
    ("prompt", "decode"),
    [(TP1, TP2), (TP2, TP2), (TP2, TP1), (PP2, DP2)],
    ids=["TP1-TP2", "TP2-TP2", "TP2-TP1", "PP2-DP2"],
)
def test_engines_of_any_shape_give_a_single_engines_output(pair, prompts, prompt, decode):
    bodies, expected, wanted = prompts
    pair.forget(pair.decode)
    old_ticket, old_engine = pair.ticketed(bodies[3]), pair.prompt
    pair.start(prompt=prompt, decode=decode)
    if prompt == PP2:  # vLLM's eager CPU worker skips the warm-up that makes a stage's buffers
        pair.prompt.post("/collective_rpc", {"method": "execute_dummy_batch"})
    with pair.counting() as grown:
        assert pair.decoded(old_ticket) == expected[3]
    restarted = pair.prompt is not old_engine
    assert grown["recomputed_tokens" if restarted else "loaded_tokens"] == wanted[3]

    pair.forget(pair.decode)
    with pair.counting() as grown:
        assert together(pair.routed, bodies) == expected
    assert (grown["loaded_tokens"], grown["recomputed_tokens"]) == (sum(wanted), 0)

    pair.forget(pair.decode)
    with pair.counting() as grown, pair.faults("pull:FAILED,skip=2,landed=0.5"):
        # Of a pool's engines, only the first says whether a fault has struck.
        first = {"X-data-parallel-rank": "0"}
        answer = pair.decode.post("/v1/completions", pair.ticketed(bodies[-1]), first)
    assert texts(answer) == expected[-1]
    assert 0 < grown["recomputed_tokens"] < wanted[-1]

    addresses = [pair.control_address("decode", engine) for engine in range(1 + (decode == DP2))]
    command = [sys.executable, "-m", "pdkv", "status", "--json", "--timeout", "60s", *addresses]
    engines = json.loads(subprocess.check_output(command))["engines"]
    assert [each["stats"]["ranks"] for each in engines] == [1 + (decode == TP2)] * len(addresses)
