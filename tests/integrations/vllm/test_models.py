"""Pairs of real engines with tiny models of each kind of cache. `-k granite` selects one."""

import contextlib
import random

import pytest

from tests.integrations.vllm import tiny_models
from tests.integrations.vllm.pair import Pair, call, ids, together
from tests.integrations.vllm.tiny_models import MODELS, WINDOW

pytestmark = pytest.mark.timeout(1800)

IN_BFLOAT16 = "qwen3-next"  # its tokens depend on how a prompt is batched, so bytes are compared
PLAIN = "llama"  # test_pair.py has a trained model of this kind


@contextlib.contextmanager
def engines(name, directory, prompt="", decode=""):
    pair = Pair(tiny_models.write(name, directory / name), directory, routed=False)
    flags = f"--skip-tokenizer-init --kv-cache-memory-bytes {32 << 20} {MODELS[name].flags}"
    with contextlib.closing(pair):
        pair.start(prompt=f"{flags} {prompt}", decode=f"{flags} {decode}")
        yield pair


def body_of(pair, length, seed=None):
    draw = random.Random(length if seed is None else seed)
    prompt = [draw.randrange(3, tiny_models.VOCABULARY) for _ in range(length)]
    return pair.body(prompt, return_token_ids=True, ignore_eos=True)


def alone(pair, bodies):
    return [ids(answer) for answer in pair.alone(bodies)]


def moved(pair, body):
    return ids(pair.decode.post("/v1/completions", pair.ticketed(body)))


def block_size(pair):
    return int(call(pair.prompt, "attention_block_size"))


def boundaries(size):
    """Prompts that end, or whose offers or windows do, on either side of a block's edge."""
    edges = {size, 2 * size, 3 * size, WINDOW, WINDOW + size, WINDOW + 2 * size}
    return [2, 3, 5, *sorted({edge + more for edge in edges for more in (-1, 0, 1, 2)}), 333]


def check_boundaries(pair):
    lengths = boundaries(block_size(pair))
    bodies = [body_of(pair, length) for length in lengths]
    expected = alone(pair, bodies)
    assert len(set(map(tuple, expected))) > len(bodies) // 2, "the model ignores its prompts"
    with pair.counting() as grown:
        assert together(lambda body: moved(pair, body), bodies) == expected
    assert (grown["loaded_tokens"], grown["recomputed_tokens"]) == (sum(lengths) - len(bodies), 0)


def test_qwen3_next_has_the_prompt_engine_s_bytes_when_its_load_ends(tmp_path):
    with engines(IN_BFLOAT16, tmp_path) as pair:
        call(pair.decode, "watch_loads")
        size = block_size(pair)
        for length in boundaries(size):
            for engine in (pair.prompt, pair.decode):
                call(engine, "zero_cache")
            with pair.counting() as grown:
                moved(pair, body_of(pair, length))
            pages = call(pair.prompt, "pages")
            assert len(pages) == 3 + -(-(length - 1) // size)
            assert call(pair.decode, "pages_after_the_load") == pages
            assert grown["loaded_tokens"] == length - 1


def test_a_hybrid_moves_from_two_devices_to_one(tmp_path):
    with engines("nemotron-h", tmp_path, prompt="--tensor-parallel-size 2") as pair:
        check_boundaries(pair)


@pytest.fixture(
    scope="module", params=[name for name in MODELS if name not in (IN_BFLOAT16, PLAIN)]
)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def pair(name, tmp_path_factory):
    with engines(name, tmp_path_factory.mktemp("engines")) as started:
        yield started


def test_pulled_prompts_give_a_single_engine_s_tokens(pair):
    check_boundaries(pair)


def test_the_tokens_depend_on_the_bytes_that_were_pulled(pair):
    body = body_of(pair, 200)
    (expected,) = alone(pair, [body])
    ticketed = pair.ticketed(body)
    call(pair.prompt, "zero_cache")
    assert ids(pair.decode.post("/v1/completions", ticketed)) != expected
    pair.forget(pair.prompt)


def test_a_pull_that_breaks_off_changes_no_token(pair):
    bodies = [body_of(pair, 300, seed) for seed in range(3)]
    faults = "FAILED,landed=0.5", "FAILED,skip=2,landed=0.5", "FAILED,skip=1"
    for body, expected, fault in zip(bodies, alone(pair, bodies), faults, strict=True):
        with pair.counting() as grown, pair.faults(f"pull:{fault}"):
            assert moved(pair, body) == expected
        assert grown["recomputed_tokens"]


def test_a_local_prefix_hit_is_not_pulled_again(pair, name):
    if name not in ("gemma3", "gpt-oss"):
        pytest.skip("on a CPU, vLLM has no prefix cache for this model")
    bodies = [body_of(pair, length, seed=0) for length in (130, 150, 300)]
    expected = alone(pair, bodies)
    with pair.counting() as grown:
        assert [moved(pair, body) for body in bodies] == expected
    assert (grown["skipped_tokens"], grown["recomputed_tokens"]) == (2 * 128, 0)
