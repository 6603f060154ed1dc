"""SGLang's own pools, made on the CPU, for the models and the device that cannot run here.

SGLang describes each pool, as it does for a server, and the values are compared in its buffers.
"""

import itertools
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.disaggregation import utils
from sglang.srt.disaggregation.base import conn
from sglang.srt.hardware_backend.npu import memory_pool_npu as npu
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.static_kv_storage import StaticKVStorage
from sglang.srt.runtime_context import get_parallel

from pdkv.integrations.sglang import transfer
from pdkv.integrations.sglang.decode import Receiver
from pdkv.integrations.sglang.pools import Pools, tensors_of
from pdkv.integrations.sglang.prefill import Sender
from tests.integrations.sglang.mocked.engines import PAGE, Engine, joined, move, pages

SOURCE, INTO, TOKENS = pages(5, 2, 7), pages(3, 4, 1), 3 * PAGE
COMMON = {"size": 8 * PAGE, "page_size": PAGE, "dtype": torch.bfloat16, "device": "cpu"}
COMMON |= {"enable_memory_saver": False}
MLA = {"kv_lora_rank": 32, "qk_rope_head_dim": 16, "layer_num": 2}


def described(make):
    def pools(rank, ranks):
        with get_parallel().override(attn_dcp_size=1, attn_dcp_rank=0):
            pool = make(ranks)
        state = getattr(getattr(pool, "mamba_pool", None), "mamba_cache", None)
        for owner in (getattr(pool, "full_kv_pool", pool), state):
            for _, tensor in tensors_of(owner):
                if tensor.is_floating_point():
                    tensor.normal_()
        allocator = SimpleNamespace(get_kvcache=lambda: pool, state=None)
        storage = StaticKVStorage(SimpleNamespace(), allocator, num_hidden_layers=2)
        args = conn.KVArgs()
        args.page_size = PAGE
        args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens = utils.get_kv_transfer_buf_infos(
            storage
        )
        utils.setup_state_kv_args(args, storage, total_kv_layers=2)
        return Pools(args, pool, 4, rank, ranks)

    return pools


def of_pages(buffer, table, heads=1):
    return buffer.reshape(-1, PAGE, heads, buffer.shape[-1])[table.tolist()]


def keys_and_values(engine, table, layer):
    def part(pool):
        buffers = pool.get_key_buffer(layer), pool.get_value_buffer(layer)
        return torch.cat([of_pages(each, table, pool.head_num) for each in buffers])

    return joined(engine, part, dim=2)


@pytest.mark.parametrize(("there", "here"), [(2, 1), (1, 2)])
@pytest.mark.parametrize("fia", ["0", "1"])
def test_the_npu_pool(keep, monkeypatch, fia, there, here):
    monkeypatch.setenv("ASCEND_USE_FIA", fia)
    sizes = {"head_dim": 16, "layer_num": 2, "enable_alt_stream": False}
    pools = described(lambda tp: npu.NPUMHATokenToKVPool(head_num=4 // tp, **sizes, **COMMON))
    prefill, decode = keep(Engine("prefill", pools, there)), keep(Engine("decode", pools, here))
    assert decode.pools[0].target.use_fia == (fia == "1")
    move(prefill, decode, TOKENS, SOURCE, INTO)
    for layer in range(2):
        got, sent = keys_and_values(decode, INTO, layer), keys_and_values(prefill, SOURCE, layer)
        assert torch.equal(got, sent)


@pytest.mark.parametrize(
    ("kind", "options", "nz", "buffers"),
    [
        (memory_pool.MLATokenToKVPool, {}, "0", ["kv_buffer"]),
        (npu.NPUMLATokenToKVPool, {}, "0", ["k_buffer", "v_buffer"]),
        (npu.NPUMLATokenToKVPool, {}, "1", ["k_buffer", "v_buffer"]),
        (npu.NPUMLATokenToKVPool, {"use_combined_kv_buffer": True}, "0", ["kv_buffer"]),
        (npu.NPUMLATokenToKVPool, {"index_head_dim": 16}, "0", ["k_buffer", "index_k_buffer"]),
    ],
)
def test_every_rank_gets_all_of_an_mla_pool(keep, monkeypatch, kind, options, nz, buffers):
    monkeypatch.setenv("SGLANG_USE_FIA_NZ", nz)
    pools = described(lambda _: kind(**MLA, **COMMON, **options))
    prefill, decode = keep(Engine("prefill", pools)), keep(Engine("decode", pools, 2))
    states = [[table] * len(prefill.pools[0].args.state_types) for table in (SOURCE, INTO)]
    move(prefill, decode, TOKENS, SOURCE, INTO, *states)
    for rank, name, layer in itertools.product(decode.pools, buffers, range(2)):
        sent = of_pages(getattr(prefill.pools[0].target, name)[layer], SOURCE)
        assert torch.equal(of_pages(getattr(rank.target, name)[layer], INTO), sent)


def test_the_nz_order_on_one_side_alone_is_refused(keep, monkeypatch):
    pools = described(lambda _: npu.NPUMLATokenToKVPool(**MLA, **COMMON))
    prefill = keep(Engine("prefill", pools))
    monkeypatch.setenv("SGLANG_USE_FIA_NZ", "1")
    prefill.sender(7, range(TOKENS))
    receiver = keep(Engine("decode", pools)).receiver(prefill.address, 7, range(TOKENS))
    receiver.call("send_metadata", INTO, 0, [])
    assert "CACHE_INCOMPATIBLE" in receiver.failure()


@pytest.mark.parametrize(("there", "here"), [(2, 1), (1, 2)])
def test_a_gated_delta_net_beside_attention(keep, there, here):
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

    def state(engine, slot):
        tp, caches = len(engine.pools), [x.target.mamba_pool.mamba_cache for x in engine.pools]
        parts = [each.conv[0][0, slot].split([16 // tp, 16 // tp, 32 // tp]) for each in caches]
        conv = torch.cat([torch.cat(part) for part in zip(*parts, strict=True)])
        return conv, torch.cat([each.temporal[0, slot] for each in caches])

    pools = described(make)
    prefill, decode = keep(Engine("prefill", pools, there)), keep(Engine("decode", pools, here))
    move(prefill, decode, TOKENS, SOURCE, INTO, [[pages(2)]], [[pages(1)]])
    assert torch.equal(keys_and_values(decode, INTO, 1), keys_and_values(prefill, SOURCE, 1))
    assert list(map(torch.equal, state(decode, 1), state(prefill, 2))) == [True, True]


def test_the_classes_keep_to_sglangs_contract():
    polls = {name.lower(): value for name, value in vars(conn.KVPoll).items() if name[0] != "_"}
    assert {each.name.replace("_", "").lower(): each for each in transfer.Poll} == polls
    assert transfer.ABORTED == utils.ABORT_REASON_REQUEST
    for ours, base in ((Sender, conn.BaseKVSender), (Receiver, conn.BaseKVReceiver)):
        assert base.__abstractmethods__
        assert [name for name in base.__abstractmethods__ if not hasattr(ours, name)] == []
