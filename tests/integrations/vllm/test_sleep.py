"""Real engines that sleep and wake, on a worker that dies if its unmapped memory is touched."""

import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integrations.vllm import tiny_models
from tests.integrations.vllm.pair import Pair, eventually, texts, together
from tests.integrations.vllm.test_parallel import DP2, TP2
from tests.integrations.vllm.test_updates import reload, weights_of

pytestmark = pytest.mark.timeout(1800)

WORKER = "tests.integrations.vllm.sleeping_worker.SleepingWorker"
FLAGS = f"--kv-cache-memory-bytes {32 << 20} --worker-cls {WORKER}"
PROMPTS = [list(range(start, start + 100)) for start in (10, 120, 230, 340)]
TO_PULL = 99 * len(PROMPTS)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    return [tiny_models.write_blip2(root / f"v{seed}", seed) for seed in range(2)]


@pytest.fixture(scope="module")
def pair(files, tmp_path_factory):
    with contextlib.closing(Pair(files[0], tmp_path_factory.mktemp("engines"), routed=False)) as it:
        it.start(prompt=FLAGS, decode=FLAGS)
        yield it


@pytest.fixture(scope="module")
def expected(pair):
    return [texts(each) for each in pair.alone([pair.body(tokens) for tokens in PROMPTS])]


def through(pair):
    """The answers through both engines, and how many tokens were pulled for them."""
    pair.forget(pair.decode)
    with pair.counting() as grown:
        answers = together(lambda tokens: pair.decoded(pair.ticketed(pair.body(tokens))), PROMPTS)
        pair.prompt.post("/reset_prefix_cache?reset_external=true", {})  # ends refused offers
        pair.decoded(pair.body([1]))  # 0.23 collects the counts in the step after
    return answers, grown["loaded_tokens"]


def state_of(pair, side):
    command = [sys.executable, "-m", "pdkv", "status", "--json", "--timeout", "60s"]
    done = subprocess.run([*command, pair.control_address(side)], capture_output=True, check=False)
    return json.loads(done.stdout)["engines"][0]["stats"]["state"]


@pytest.mark.parametrize("side", ["prompt", "decode"])
def test_an_engine_that_has_slept_and_woken_serves_again(pair, expected, side):
    engine = getattr(pair, side)
    assert through(pair) == (expected, TO_PULL)
    from_before = pair.ticketed(pair.body(PROMPTS[0]))
    engine.post("/sleep?level=1", {})
    assert state_of(pair, side) == "sleeping"
    engine.post("/wake_up", {})
    assert state_of(pair, side) == "ready"
    assert pair.decoded(from_before) == expected[0]
    assert through(pair) == (expected, TO_PULL)


def test_a_request_that_is_loading_is_kept_through_a_sleep(pair, expected):
    pair.forget(pair.decode)
    ticketed = pair.ticketed(pair.body(PROMPTS[0]))
    with ThreadPoolExecutor(1) as client:
        with pair.faults("pull:delay=3"):
            answer = client.submit(pair.decoded, ticketed)
            eventually(pair.faults_fired)
            pair.decode.post("/sleep?level=1&mode=keep", {})
        assert not answer.done()
        pair.decode.post("/wake_up", {})
        assert answer.result() == expected[0]
    assert through(pair) == (expected, TO_PULL)


def retrain(engine, path):
    engine.post("/sleep?level=2", {})
    engine.post("/wake_up?tags=weights", {})
    if path:
        reload(engine, path)
    engine.post("/wake_up?tags=kv_cache", {})


def test_weights_that_a_sleep_drops_are_named_by_what_replaces_them(pair, expected, files):
    first = weights_of(pair, "prompt")
    retrain(pair.prompt, None)
    assert weights_of(pair, "prompt").startswith("unknown")
    retrain(pair.prompt, files[1])
    assert through(pair) == (expected, 0)

    retrain(pair.decode, files[1])
    new = [texts(each) for each in pair.alone([pair.body(tokens) for tokens in PROMPTS])]
    assert new != expected and through(pair) == (new, TO_PULL)

    for engine in (pair.prompt, pair.decode):
        retrain(engine, files[0])
    assert weights_of(pair, "prompt") == first
    assert through(pair) == (expected, TO_PULL)


def test_parallel_engines_sleep_and_serve_again(pair, expected):
    pair.start(prompt=f"{FLAGS} {TP2}", decode=f"{FLAGS} {DP2}")
    assert through(pair) == (expected, TO_PULL)
    pair.ticketed(pair.body(PROMPTS[0]))
    for engine in (pair.prompt, pair.decode):
        engine.post("/sleep?level=1", {})
        engine.post("/wake_up", {})
    assert through(pair) == (expected, TO_PULL)
