"""SmolLM2 prefills in one process and decodes in another."""

from functools import partial
from types import SimpleNamespace

import pytest

import pdkv
from pdkv.sim import Fault, inject
from pdkv.tools.rig.child import Child
from pdkv.tools.rig.model import ModelPrompt, PagedModel, encode, generate_alone, load
from tests.tools.cli.commands import SMOLLM

pytestmark = pytest.mark.timeout(600)

PROMPT = "Ada has a red boat and Bo has a green one. Tell a short story about their race."
INTO = [9, 2, 11, 5]


@pytest.fixture(scope="module")
def engines():
    with Child("prompt", partial(ModelPrompt, SMOLLM)) as prompt:
        tokenizer, model = load(SMOLLM)
        tokens = encode(tokenizer, PROMPT)
        src = prompt.run(ModelPrompt.prefill, tokens)
        yield SimpleNamespace(model=model, tokens=tokens, prompt=prompt, src=src)


@pytest.fixture
def pulled(engines):
    """A decode engine that has computed nothing, and has the prompt's KV in INTO."""
    paged = PagedModel(engines.model, num_blocks=12)
    ticket = engines.prompt.run(ModelPrompt.offer_prompt)
    with pdkv.DecodeAgent(paged.cache) as decode:
        result = decode.pull(ticket, into=INTO, tokens=engines.tokens).result()
    assert result.ok and result.blocks == INTO
    assert result.loaded_tokens == len(engines.tokens) - 1
    assert result.loaded_tokens % 16, "the prompt must end inside a block"
    assert result.reads == len(INTO) * 2 * len(paged.cache.tensors), "no two blocks are neighbours"
    return paged


def test_32_greedy_tokens_equal_those_of_one_process(engines, pulled):
    expected = generate_alone(engines.model, engines.tokens, 32)
    assert len(expected) == 32 and len(set(expected)) > 16
    assert pulled.generate(engines.tokens, INTO, 32) == expected


def test_one_corrupt_block_gives_other_logits(engines, pulled):
    import torch

    def logits():
        return pulled._forward(engines.tokens[-1:], pulled._gather(INTO, len(engines.tokens) - 1))

    with torch.no_grad():
        alone = engines.model(torch.tensor([engines.tokens])).logits[0, -1]
    assert (logits() - alone).abs().max() < 1e-3
    for layer in pulled.cache.tensors:
        for tensor in layer:
            tensor[INTO[2]] = tensor[INTO[1]]
    assert (logits() - alone).abs().max() > 0.5


@pytest.mark.parametrize(
    ("faults", "free", "decision"),
    [
        ([Fault("pull", pdkv.Status.NOT_YET_LINK, times=1)], 12, "NOT_YET_LINK -> link"),
        (
            [Fault("pull", pdkv.Status.DEVICE_OUT_OF_MEMORY, times=2)],
            12,
            "DEVICE_OUT_OF_MEMORY -> incremental",
        ),
        ([], 2, "NO_FREE_BLOCK -> recompute"),
    ],
)
def test_a_failure_ends_in_the_tokens_of_one_process(engines, faults, free, decision):
    tokens = engines.tokens
    paged = PagedModel(engines.model, num_blocks=12)
    pool = pdkv.BlockPool(12)
    others = pool.allocate(12 - free)
    ticket = engines.prompt.run(ModelPrompt.offer_prompt)
    with pdkv.DecodeAgent(paged.cache) as decode, inject(*faults):
        result = decode.pull(
            ticket, into=pool, tokens=tokens, timeout=2 if others else None
        ).result()
    assert decision in [f"{each.status} -> {each.action}" for each in result.attempts]
    assert result.recompute == range(min(16 * free, len(tokens) - 1), len(tokens) - 1)
    pool.free(others)
    blocks = result.blocks + pool.allocate(len(engines.src) - len(result.blocks))
    paged.prefill(tokens, blocks, result.recompute)
    assert paged.generate(tokens, blocks, 32) == generate_alone(engines.model, tokens, 32)


def test_a_folder_with_no_model_is_named(tmp_path):
    with pytest.raises(pdkv.InvalidArgumentError, match="cannot load the model"):
        load(str(tmp_path))
