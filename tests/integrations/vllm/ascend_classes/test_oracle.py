"""Faults that are planted in the connector, to show that each check of `move` can fail."""

import pytest

import pdkv
from pdkv.integrations.vllm.connector import PdkvConnector
from tests.integrations.vllm.ascend_classes.deployments import v4_blocks
from tests.integrations.vllm.ascend_classes.engine import move

TOKENS = range(300)


def after_a_load(monkeypatch, decode, spoil):
    """`spoil(blocks, table)` gets the last tensor of the last rank, and the request's table."""
    on_loaded = decode.forward.on_loaded

    def spoil_first(names):
        for name in names:
            layer = decode.forward.layers[-1]
            tables = decode.scheduler.kv_cache_manager.get_block_ids(name)
            spoil(layer.blocks[-1], tables[layer.group])
        on_loaded(names)

    monkeypatch.setattr(decode.forward, "on_loaded", spoil_first)


def flip_one_bit(blocks, table):
    blocks[table[1], 0, 5, -1, -1] ^= 1


def leave_a_stale_row(blocks, table):
    blocks[table[2], 0, -1] = 1


def write_to_another_block(blocks, table):
    other = next(block for block in range(1, len(blocks)) if block not in table)
    blocks[other, 0, 0] = 0


@pytest.mark.parametrize(
    ("spoil", "finding"),
    [
        (flip_one_bit, "is wrong on rank 1"),
        (leave_a_stale_row, "has a stale tail on rank 1"),
        (write_to_another_block, "a write outside the request's blocks"),
    ],
)
def test_a_fault_on_the_last_stage_is_found(ascend, monkeypatch, spoil, finding):
    prompt = ascend("producer", "Qwen3-32B")
    decode = ascend("consumer", "Qwen3-32B", pipeline_parallel_size=2)
    after_a_load(monkeypatch, decode, spoil)
    with pytest.raises(AssertionError, match=finding):
        move(prompt, decode, TOKENS)


def test_states_that_are_joined_in_the_wrong_order_are_found(ascend, monkeypatch):
    """Each of two ranks describes its heads and channels as the other's."""
    describe = pdkv.CacheTensor

    def as_the_other_rank(tensor, *, heads=None, **fields):
        if heads and tensor.shape[1] < 128:  # a state
            first = len(heads) - heads.start
            heads = range(first, first + len(heads))
        return describe(tensor, heads=heads, **fields)

    with monkeypatch.context() as patch:
        patch.setattr(pdkv, "CacheTensor", as_the_other_rank)
        prompt = ascend("producer", "Qwen3.5-27B", tp=2)
    with pytest.raises(AssertionError, match="linear_attn is wrong on rank 0"):
        move(prompt, ascend("consumer", "Qwen3.5-27B"), TOKENS)


@pytest.mark.chip("A5")
def test_a_folded_row_that_is_taken_for_a_compressed_one_is_found(ascend, monkeypatch):
    describe = pdkv.CacheTensor

    def as_compressed(tensor, *, tokens_per_row=1, compressed=False, **fields):
        compressed = tokens_per_row > 1
        return describe(tensor, tokens_per_row=tokens_per_row, compressed=compressed, **fields)

    monkeypatch.setattr(pdkv, "CacheTensor", as_compressed)
    prompt = ascend("producer", "DeepSeek-V4.1", **v4_blocks(128))
    decode = ascend("consumer", "DeepSeek-V4.1", **v4_blocks(128))
    with pytest.raises(AssertionError, match="k_cache_folded is wrong"):
        move(prompt, decode, TOKENS)


def test_a_block_that_is_never_given_back_is_found(ascend, monkeypatch):
    prompt, decode = ascend("producer", "Qwen3-32B"), ascend("consumer", "Qwen3-32B")
    finish = PdkvConnector.request_finished_all_groups

    def keep_a_block(connector, request, block_ids):
        if connector is prompt.connector:
            pool = prompt.scheduler.kv_cache_manager.block_pool
            pool.touch([pool.blocks[block_ids[0][0]]])
        return finish(connector, request, block_ids)

    monkeypatch.setattr(PdkvConnector, "request_finished_all_groups", keep_a_block)
    with pytest.raises(AssertionError, match="a block has leaked"):
        move(prompt, decode, TOKENS)
