"""vllm-ascend's caches, as CPU tensors of the same shapes and strides, through real agents."""

from types import SimpleNamespace as Fields

import pytest
import torch

import pdkv
from pdkv.integrations.vllm import layout

BLOCKS, TOKENS = 6, 300
SOURCE, TARGET = [4, 1, 3], [2, 5, 1]
POLICY = {"pull_timeout": 60, "call_timeout": 30}
BF16, INT8 = torch.bfloat16, torch.int8


def model(heads=4, *, mla=False, **more):
    plain = dict.fromkeys(("revision", "quantization", "enable_sleep_mode", "hf_text_config"))
    return Fields(
        **plain | {"served_model_name": "model"} | more,
        use_mla=mla,
        get_total_num_kv_heads=lambda: heads,
        get_sliding_window=lambda: None,
    )


def config(model_config=None, *, rank=0, tp=1, pp=1, dcp=1, pcp=1, **more):
    parallel = Fields(rank=rank, tensor_parallel_size=tp, pipeline_parallel_size=pp)
    parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size = dcp, pcp
    plain = dict.fromkeys(("speculative_config", "quant_config", "additional_config"))
    plain["kv_transfer_config"] = Fields(kv_role="kv_consumer")
    plain["cache_config"] = Fields(cache_dtype="auto")
    return Fields(model_config=model_config or model(), parallel_config=parallel, **plain | more)


def noise(*shape, dtype=BF16):
    """Made as vllm-ascend makes a cache: int8, viewed as the dtype."""
    raw = torch.randint(-128, 128, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=INT8)
    return raw.view(dtype)


def separate(*widths, heads=1, blocks=BLOCKS, dtypes=(BF16,) * 4):
    return tuple(
        noise(blocks, 128, heads, width, dtype=dtype)
        for width, dtype in zip(widths, dtypes, strict=False)
    )


def paged(heads=4):
    """One buffer in which each page holds K and then V."""
    return noise(BLOCKS, 2, 128, heads, 16).unbind(1)


def paged_by_head():
    return noise(BLOCKS, 2, 4, 128, 16).unbind(1)


def indexer_with_scales():
    keys = BLOCKS * 128 * 32
    raw = noise(keys + BLOCKS * 128 * 2, dtype=INT8)
    scales = raw[keys:].view(torch.float16)
    return raw[:keys].view(BLOCKS, 128, 1, 32), scales.view(BLOCKS, 128, 1, 1)


def token_bytes(tensor, blocks):
    """[token, head, byte] of a prompt, from a tensor in blocks of 128."""
    by_token = tensor if tensor.shape[1] == 128 else tensor.transpose(1, 2)
    return by_token.view(INT8)[blocks].flatten(0, 1)[:TOKENS]


def wrap(engine, layers, num_blocks=BLOCKS, block_size=128):
    layout.check_config(engine)
    return layout.cache_of(engine, layers, num_blocks, block_size, None)


def pull(keep, sources, target, blocks=SOURCE):
    ranks = [keep(pdkv.PromptRank(cache, staging_bytes="8MiB")).address for cache in sources]
    desk = keep(pdkv.PromptAgent.for_ranks(ranks, policy=POLICY))
    decode = keep(pdkv.DecodeAgent(target, policy=POLICY, staging_bytes="8MiB"))
    return decode.pull(desk.offer("a", blocks, TOKENS), into=TARGET, request_id="a").result()


DENSE, MLA = model(), model(128, mla=True)
FORMS = {
    "dense": (DENSE, lambda: {"0": separate(16, 16, heads=4), "1": separate(16, 16, heads=4)}),
    "narrow V": (DENSE, lambda: {"0": separate(24, 16, heads=4)}),
    "spare blocks": (DENSE, lambda: {"0": separate(16, 16, heads=4, blocks=BLOCKS + 3)}),
    "paged": (DENSE, lambda: {"0": paged(), "1": paged()}),
    "paged by head": (DENSE, lambda: {"0": paged_by_head()}),
    "draft": (DENSE, lambda: {"0": paged(), "draft.0": separate(8, 8, heads=2)}),
    "MLA": (MLA, lambda: {"0": separate(64, 8), "mtp": separate(64, 8)}),
    "MLA in fp8": (MLA, lambda: {"0": separate(64, 8, dtypes=(torch.float8_e4m3fn, BF16))}),
    "MLA without rope": (MLA, lambda: {"0": (*separate(64), torch.empty(BLOCKS, 128, 1, 0))}),
    "sparse": (MLA, lambda: {"0": separate(64, 8, 32), "1": separate(64, 8)}),
    "sparse, quantised": (
        MLA,
        lambda: {"0": separate(80, dtypes=(INT8,)) + indexer_with_scales()},
    ),
    "sparse, indexer apart": (MLA, lambda: {"0": separate(64, 8), "0.i": indexer_with_scales()}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_tensor_arrives_and_no_other_block_changes(keep, form):
    kind, make = FORMS[form]
    theirs, mine = make(), make()
    pairs = [pair for name in mine for pair in zip(theirs[name], mine[name], strict=True)]
    pairs = [(source, target) for source, target in pairs if target.numel()]
    others = [block for block in range(BLOCKS) if block not in TARGET]
    before = [target.view(INT8)[others] for _, target in pairs]
    assert pull(keep, [wrap(config(kind), theirs)], wrap(config(kind), mine)).ok
    for (source, target), untouched in zip(pairs, before, strict=True):
        assert torch.equal(token_bytes(target, TARGET), token_bytes(source, SOURCE))
        assert torch.equal(target.view(INT8)[others], untouched)


@pytest.mark.parametrize("make", [paged, paged_by_head])
def test_the_older_form_is_pulled_into_the_newer(keep, make):
    theirs, mine = separate(16, 16, heads=4), make()
    assert pull(keep, [wrap(config(), {"0": theirs})], wrap(config(), {"0": mine})).ok
    for source, target in zip(theirs, mine, strict=True):
        assert torch.equal(token_bytes(target, TARGET), token_bytes(source, SOURCE))


def test_kernel_blocks_are_joined_into_the_schedulers(keep):
    theirs, mine = separate(16, 16, heads=4), paged()
    large = wrap(config(), {"0": theirs}, num_blocks=3, block_size=256)
    assert pull(keep, [large], wrap(config(), {"0": mine}), blocks=[2, 0]).ok
    assert torch.equal(token_bytes(mine[1], TARGET), token_bytes(theirs[1], [4, 5, 0]))


@pytest.mark.parametrize(
    ("kind", "tp", "heads"),
    [
        (DENSE, 2, [range(2), range(2, 4)]),
        (model(2), 4, [range(1), range(1), range(1, 2), range(1, 2)]),
        (MLA, 2, [range(1), range(1)]),
    ],
)
def test_each_stage_deals_out_the_heads_as_vllm_does(kind, tp, heads):
    shards = [layout.shard_of(config(kind, rank=rank, tp=tp, pp=2)) for rank in range(2 * tp)]
    assert [shard.heads for shard in shards] == heads * 2
    assert [(each.rank, each.world_size) for each in shards] == [(r, 2 * tp) for r in range(2 * tp)]


def test_a_layer_that_borrows_anothers_cache_is_moved_once():
    shared = paged()
    assert list(wrap(config(), {"0": shared, "1": shared}).tensors) == ["0"]


def test_a_draft_with_heads_of_its_own_needs_equal_parallel_sizes(keep):
    """On either side each rank has one head of each model, but not the same draft head."""

    def rank(number, tp):
        sizes = Fields(tensor_parallel_size=tp)
        draft = Fields(draft_model_config=model(2), draft_parallel_config=sizes)
        engine = config(MLA, rank=number, tp=tp, speculative_config=draft)
        return wrap(engine, {"0": separate(64, 8), "draft.0": separate(8, 8)})

    assert pull(keep, [rank(0, 2), rank(1, 2)], rank(1, 2)).ok
    refused = pull(keep, [rank(0, 2), rank(1, 2)], rank(1, 4))
    assert refused.status is pdkv.Status.CACHE_INCOMPATIBLE and "draft" in refused.message


@pytest.mark.parametrize(
    "other",
    [
        {"served_model_name": "other"},
        {"revision": "v2"},
        {"hf_text_config": Fields(rope_parameters={"rope_type": "yarn"})},
    ],
)
def test_equal_shapes_from_another_model_are_not_pulled(keep, other):
    theirs, mine = wrap(config(model(**other)), {"0": paged()}), wrap(config(), {"0": paged()})
    assert pull(keep, [theirs], mine).status is pdkv.Status.CACHE_INCOMPATIBLE


@pytest.mark.parametrize(
    ("engine", "name"),
    [
        (config(dcp=2), "context parallelism"),
        (config(pcp=2), "context parallelism"),
        (config(additional_config={"enable_kv_nz": True}), "NZ order"),
        (config(quant_config=Fields(enable_c8_quant=True)), "C8"),
        (config(quant_config=Fields(enable_fa_quant=True)), "int8 FA"),
        (config(kv_transfer_config=Fields(kv_role="kv_both")), "kv_both"),
        (config(model(enable_sleep_mode=True)), "sleep mode"),
        (config(model(hf_text_config=Fields(compress_ratios=[4]))), "compressed"),
        (config(cache_config=Fields(calculate_kv_scales=True)), "calculate-kv-scales"),
    ],
)
def test_what_cannot_be_moved_is_refused_by_name(engine, name):
    with pytest.raises(pdkv.InvalidArgumentError, match=name):
        wrap(engine, {"0": separate(16, 16, heads=4, dtypes=(INT8, INT8))})


@pytest.mark.parametrize(
    ("layer", "num_blocks", "block_size"),
    [
        (paged(heads=128), BLOCKS, 128),  # tokens and heads cannot be told apart
        (paged(), 3, 256),  # kernel blocks that do not lie next to each other
        (paged(), BLOCKS + 1, 128),
        (noise(2, BLOCKS, 128, 4, 16), BLOCKS, 128),
    ],
)
def test_a_shape_that_could_be_misread_is_refused(layer, num_blocks, block_size):
    with pytest.raises(pdkv.InvalidArgumentError, match="do not show where"):
        wrap(config(), {"0": layer}, num_blocks, block_size)
