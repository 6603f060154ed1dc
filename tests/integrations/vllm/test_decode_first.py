"""Real engines with windows and full attention, behind a proxy that calls decode first."""

import contextlib
import http.client
import json

import pytest

from scripts.vllm_servers import HOST
from tests.integrations.vllm.decode_first import Proxy
from tests.integrations.vllm.pair import eventually, ids, together
from tests.integrations.vllm.test_models import alone, block_size, body_of, boundaries, engines

pytestmark = pytest.mark.timeout(1800)

MODEL = "gemma3"
PATH = "/v1/completions"
# Chunks of 64 tokens, shared among requests that are admitted before there is room for all of them.
CROWDED = "--max-num-batched-tokens 64 --long-prefill-token-threshold 32"
CROWDED += " --num-gpu-blocks-override 60 --no-scheduler-reserve-full-isl"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with engines(MODEL, tmp_path_factory.mktemp("engines"), prompt=CROWDED) as started:
        yield started


@pytest.fixture
def relayed(pair, keep):
    """Gives the body and headers with which the proxy would call the decode engine."""
    proxy = keep(Proxy())

    def relay(body, prompts=1):
        def prefill(name, post):
            short = {"max_tokens": 1, "min_tokens": 1, "kv_transfer_params": post}
            pair.prompt.post(PATH, body | short, {"X-Request-Id": name})

        name = proxy.expect(prefill, prompts)
        return body | {"kv_transfer_params": proxy.parameters}, {"X-Request-Id": name}

    return relay


def test_prompts_of_every_length_give_a_single_engine_s_tokens(pair, relayed):
    lengths = [1, *boundaries(block_size(pair))]
    bodies = [body_of(pair, length) for length in lengths]
    expected = alone(pair, bodies)
    with pair.counting() as grown:
        answers = together(lambda body: pair.decode.post(PATH, *relayed(body)), bodies, 3)
    assert list(map(ids, answers)) == expected
    assert (grown["loaded_tokens"], grown["recomputed_tokens"]) == (sum(lengths) - len(lengths), 0)


def test_a_list_of_prompts_with_two_samples_each_is_pulled(pair, relayed):
    bodies = [body_of(pair, length) for length in (70, 150)]
    expected = alone(pair, bodies)
    # vLLM refuses several greedy samples, but a top_k of one draws the same tokens.
    both = bodies[0] | {"prompt": [each["prompt"] for each in bodies]}
    both |= {"n": 2, "temperature": 1, "top_k": 1}
    with pair.counting() as grown:
        choices = pair.decode.post(PATH, *relayed(both, 2))["choices"]
    assert [each["token_ids"] for each in choices] == [expected[at // 2] for at in range(4)]
    assert grown["loaded_tokens"] + grown["skipped_tokens"] == 2 * (69 + 149)


def test_a_prompt_engine_that_preempts_changes_no_token(pair, relayed):
    bodies = [body_of(pair, 1000, seed) for seed in range(4)]
    expected = alone(pair, bodies)
    before = pair.prompt.metrics()["vllm:num_preemptions_total"]
    with pair.counting() as grown:
        answers = together(lambda body: pair.decode.post(PATH, *relayed(body)), bodies)
    assert list(map(ids, answers)) == expected
    assert pair.prompt.metrics()["vllm:num_preemptions_total"] > before
    assert (grown["loaded_tokens"], grown["recomputed_tokens"]) == (4 * 999, 0)


@pytest.mark.parametrize("leaves", [False, True], ids=["stays", "leaves"])
def test_a_client_whose_kv_is_being_pulled_in_mid_prefill(pair, relayed, tmp_path, leaves):
    body, gate = body_of(pair, 500), tmp_path / "gate"
    (expected,) = alone(pair, [body])
    pair.prompt.post("/collective_rpc", {"method": "hold_a_step", "args": [5, str(gate)]})
    client = http.client.HTTPConnection(HOST, pair.decode.port)
    with pair.counting() as grown, contextlib.closing(client), contextlib.ExitStack() as held:
        held.callback(gate.touch)
        with pair.faults("pull:delay=0.001"):
            body, headers = relayed(body)
            headers["Content-Type"] = "application/json"
            client.request("POST", PATH, json.dumps(body), headers)
            eventually(pair.faults_fired)
        if leaves:
            eventually(lambda: pair.decode.metrics()["vllm:kv_cache_usage_perc"])
            client.close()
            eventually(lambda: not pair.decode.metrics()["vllm:kv_cache_usage_perc"])
        held.close()
        if not leaves:
            assert ids(json.load(client.getresponse())) == expected
    assert grown["offers"] == grown["offers_released"] == 1
