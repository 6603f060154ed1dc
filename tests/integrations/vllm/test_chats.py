"""Chats of six turns through a pair of real engines, with a recurrent state and with windows."""

import contextlib
import random

import pytest

from tests.integrations.vllm import tiny_models
from tests.integrations.vllm.pair import ids
from tests.integrations.vllm.test_models import alone, block_size, engines, moved

pytestmark = pytest.mark.timeout(1800)

LENGTHS = [200 + 205 * turn for turn in range(6)]  # of the prompts
ANSWER = 8  # tokens
FLAGS = "--enable-prefix-caching --max-model-len 2048"
# This window is no multiple of a block, so a turn often leaves none behind at a block's edge.
MODELS = {"lfm2": FLAGS, "gemma3": FLAGS + """ --hf-overrides {"sliding_window":40}"""}


@pytest.fixture(scope="module", params=MODELS)
def pair(request, tmp_path_factory):
    flags = MODELS[request.param]
    with engines(request.param, tmp_path_factory.mktemp("engines"), flags, flags) as started:
        yield started


def chat(pair, lengths):
    """The bodies of a chat's turns, each with the answers so far, and one engine's answers."""
    draw, history = random.Random(0), []
    bodies, answers = [], []
    for length in lengths:
        history += [draw.randrange(3, tiny_models.VOCABULARY) for _ in range(length - len(history))]
        bodies.append(
            pair.body(list(history), max_tokens=ANSWER, return_token_ids=True, ignore_eos=True)
        )
        answers += alone(pair, bodies[-1:])
        history += answers[-1]
    assert len(set(map(tuple, answers))) == len(lengths), "the model ignores its prompts"
    return bodies, answers


def test_a_chat_pulls_what_each_turn_adds(pair):
    bodies, expected = chat(pair, LENGTHS)
    with pair.counting() as grown:
        assert [moved(pair, body) for body in bodies] == expected
    assert grown["recomputed_tokens"] == 0
    size = block_size(pair)
    held = [(length + ANSWER - 1) // size * size for length in LENGTHS[:-1]]  # after each turn
    assert grown["loaded_tokens"] == sum(LENGTHS) - len(LENGTHS) - sum(held)
    print(f"{grown['loaded_tokens']:.0f} tokens and {grown['pulled_bytes']:.0f} bytes were pulled")


@pytest.mark.parametrize("fault", ["FAILED,landed=0.5", "FAILED,skip=2,landed=0.5"])
def test_a_chat_is_right_when_pulls_break_off(pair, fault):
    bodies, expected = chat(pair, LENGTHS)
    for turn, (body, answer) in enumerate(zip(bodies, expected, strict=True)):
        breaks = turn in (2, 3)
        faults = pair.faults(f"pull:{fault}") if breaks else contextlib.nullcontext()
        with pair.counting() as grown, faults:
            assert moved(pair, body) == answer
        assert bool(grown["recomputed_tokens"]) == breaks
        assert bool(grown["skipped_tokens"]) == (turn > 0)


def test_a_prompt_whose_full_attention_is_all_cached_is_right_with_or_without_a_ticket(pair):
    (first,), _ = chat(pair, LENGTHS[:1])
    size = block_size(pair)
    starts = [first | {"prompt": first["prompt"][: blocks * size + 1]} for blocks in (2, 1)]
    expected = alone(pair, starts)
    moved(pair, first)
    with pair.counting() as grown:
        assert moved(pair, starts[0]) == expected[0]
    assert grown["loaded_tokens"] and not grown["recomputed_tokens"]
    assert ids(pair.decode.post("/v1/completions", starts[1])) == expected[1]
