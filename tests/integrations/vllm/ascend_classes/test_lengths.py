"""Prompts that end on either side of the edges of rows, blocks and windows."""

import pytest

from tests.integrations.vllm.ascend_classes import npu
from tests.integrations.vllm.ascend_classes.deployments import v4_blocks
from tests.integrations.vllm.ascend_classes.engine import RECOMPUTE, move, mtp


def around(*edges):
    return [length for edge in edges for length in range(edge - 1, edge + 4)]


def sweep(prompt, decode, lengths):
    for length in lengths:
        move(prompt, decode, range(length, 2 * length))


@pytest.mark.parametrize("block_size", [32, 128])
def test_a_compressed_block_with_no_complete_row_keeps_no_other_groups_bytes(ascend, block_size):
    """A block of rows for 4 tokens ends at `4 * block_size`. Other rows are for 128 tokens."""
    options = v4_blocks(block_size) | {"draft": mtp(1)}
    prompt = ascend("producer", "DeepSeek-V4-Flash", enable_prefix_caching=True, **options)
    decode = ascend("consumer", "DeepSeek-V4-Flash", additional=RECOMPUTE, **options)
    sweep(prompt, decode, [*around(3, 128, 4 * block_size + 1), 100, 700])


@pytest.mark.chip("A5")
@pytest.mark.skipif(npu.HAS_V1_RUNNER, reason="vllm-ascend 0.23 lacks this model")
def test_a_folded_row_that_is_incomplete_arrives(ascend):
    """On a 950, DeepSeek-V4.1 keeps the index keys of 8 tokens side by side in a row."""
    prompt = ascend("producer", "DeepSeek-V4.1", **v4_blocks(128))
    decode = ascend("consumer", "DeepSeek-V4.1", additional=RECOMPUTE, **v4_blocks(128))
    assert any(layer.name.endswith("_folded") for layer in decode.forward.layers)
    sweep(prompt, decode, [*around(3, 128), *range(697, 706)])


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_a_state_is_the_one_after_the_last_loaded_token(ascend, prefix_caching):
    options = {"enable_prefix_caching": prefix_caching, "max_num_batched_tokens": 2048}
    prompt = ascend("producer", "Qwen3.5-27B", tp=2, draft=mtp(1), **options)
    decode = ascend("consumer", "Qwen3.5-27B", tp=2, draft=mtp(3), additional=RECOMPUTE, **options)
    sweep(prompt, decode, [2, 3, *around(decode.config.cache_config.block_size)])


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (
            "GLM-5.2",
            {"tp": 2, "decode_context_parallel_size": 2, "cp_kv_cache_interleave_size": 128},
        ),
        ("GLM-4.7", {"tp": 2}),
    ],
)
def test_only_what_follows_a_prefix_hit_is_pulled(ascend, model, options):
    options = options | {"draft": mtp(1), "enable_prefix_caching": True}
    prompt = ascend("producer", model, **options)
    decode = ascend("consumer", model, additional=RECOMPUTE, **options)
    first = 3 * decode.scheduler.block_size + 46
    move(prompt, decode, range(first))
    longer = range(first + 300)
    decode.add(longer, prompt.ticket(longer))
    decode.drain(prompt)
    assert decode.computed == 2
    assert first + 299 <= decode.count("loaded_tokens") < 2 * first + 298
