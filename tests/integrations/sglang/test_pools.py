"""Pools that SGLang has only on other devices than an NPU, and that no server on a CPU can run."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.disaggregation import utils
from sglang.srt.disaggregation.base.conn import KVArgs
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.static_kv_storage import StaticKVStorage
from sglang.srt.runtime_context import get_parallel

import pdkv
from pdkv.integrations.sglang import transfer
from pdkv.integrations.sglang.entries import tensors_of
from pdkv.integrations.sglang.pools import Heads, Pools
from pdkv.integrations.sglang.states import Recurrent

PAGE, SOURCE, INTO = 16, [5, 2, 7], [3, 4, 1]
SOURCE_SLOT, INTO_SLOT = 2, 1
PROMPT = transfer.Prompt("request", range(3 * PAGE), {}, epoch=0, row=lambda: 1)
COMMON = {"size": 8 * PAGE, "page_size": PAGE, "dtype": torch.bfloat16, "device": "cpu"}
COMMON |= {"enable_memory_saver": False}


def described(make, rank, ranks):
    """One rank's pool, with random values, as SGLang describes it to a backend."""
    with get_parallel().override(attn_dcp_size=1, attn_dcp_rank=0):
        pool = make(ranks)
    state = getattr(getattr(pool, "mamba_pool", None), "mamba_cache", None)
    for owner in (getattr(pool, "full_kv_pool", pool), state):
        for _, tensor in tensors_of(owner):
            if tensor.is_floating_point():
                tensor.normal_()
    allocator = SimpleNamespace(get_kvcache=lambda: pool, state=None)
    storage = StaticKVStorage(SimpleNamespace(), allocator, num_hidden_layers=2)
    args = KVArgs()
    args.page_size = PAGE
    args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens = utils.get_kv_transfer_buf_infos(
        storage
    )
    args.kv_layer_ids = storage.regions(storage.owner).layer_ids
    utils.setup_state_kv_args(args, storage, total_kv_layers=2)
    heads = Heads(4, rank, ranks)
    return Pools(
        args=args,
        shard=pdkv.Shard(rank=rank, world_size=ranks),
        target=pool,
        draft=None,
        heads=heads,
        draft_heads=heads,
        window=None,
        window_heads=heads,
        recurrent=Recurrent(rank, ranks, windows=None),
        has_every_layer=True,
    )


@pytest.fixture
def moved(keep):
    """Moves a prompt, and gives each side's pools."""

    def moved(make, there, here):
        prefill = [described(make, rank, there) for rank in range(there)]
        decode = [described(make, rank, here) for rank in range(here)]
        addresses = [keep(pdkv.PromptRank(each.cache())).address for each in prefill]
        tables = prefill[0].tables(SOURCE, [[np.array([SOURCE_SLOT])]], PROMPT)
        ticket = keep(pdkv.PromptAgent.for_ranks(addresses)).offer("request", tables, 3 * PAGE)
        pulls = []
        for each in decode:
            into = each.tables(INTO, [[np.array([INTO_SLOT])]], PROMPT)
            agent = keep(pdkv.DecodeAgent(each.cache()))
            pulls.append(agent.pull(ticket, into=into, request_id="request"))
        assert all(pull.result().ok for pull in pulls)
        return [each.target for each in prefill], [each.target for each in decode]

    return moved


def of_pages(buffer, table):
    return buffer.unflatten(0, (-1, PAGE))[table]


def test_every_rank_gets_all_of_an_mla_pool(moved):
    sizes = {"kv_lora_rank": 32, "qk_rope_head_dim": 16, "layer_num": 2}
    (source,), decode = moved(lambda _: memory_pool.MLATokenToKVPool(**sizes, **COMMON), 1, 2)
    for pool in decode:
        for got, sent in zip(pool.kv_buffer, source.kv_buffer, strict=True):
            assert torch.equal(of_pages(got, INTO), of_pages(sent, SOURCE))


@pytest.mark.parametrize(("there", "here"), [(2, 1), (1, 2)])
def test_a_convolution_whose_channels_come_first(moved, there, here):
    def make(tp):
        sizes = {"intermediate_size": 32, "n_groups": 2, "num_heads": 4, "head_dim": 8}
        shape = Mamba2StateShape.create(
            tp_world_size=tp, state_size=8, conv_kernel=4, conv_shard_groups=[16, 16, 32], **sizes
        )
        state = memory_pool.MambaPool(
            size=3,
            spec_state_size=0,
            cache_params=Mamba2CacheParams(shape=shape, layers=[0]),
            mamba_layer_ids=[0],
            device="cpu",
        )
        return memory_pool.HybridLinearKVPool(
            head_num=4 // tp, head_dim=16, full_attention_layer_ids=[1], mamba_pool=state, **COMMON
        )

    def joined(pools, table, slot):
        tp = len(pools)
        caches = [pool.mamba_pool.mamba_cache for pool in pools]
        parts = [each.conv[0][0, slot].split([16 // tp, 16 // tp, 32 // tp]) for each in caches]
        return [
            torch.cat([torch.cat(part) for part in zip(*parts, strict=True)]),
            torch.cat([each.temporal[0, slot] for each in caches]),
            torch.cat([of_pages(pool.get_key_buffer(1), table) for pool in pools], dim=2),
            torch.cat([of_pages(pool.get_value_buffer(1), table) for pool in pools], dim=2),
        ]

    prefill, decode = moved(make, there, here)
    got, sent = joined(decode, INTO, INTO_SLOT), joined(prefill, SOURCE, SOURCE_SLOT)
    assert list(map(torch.equal, got, sent)) == [True] * 4


def test_an_abort_has_sglang_s_own_words():
    assert transfer.ABORTED == utils.ABORT_REASON_REQUEST
