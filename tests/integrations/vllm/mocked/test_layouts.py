"""Caches that vllm-ascend's own classes cannot be made to give, as CPU tensors through real agents.

They are shapes that are refused, forms that no model in its releases has, and two releases' forms
in one pull. All others are tested in `ascend_classes/`.
"""

from types import SimpleNamespace as Fields

import pytest
import torch

import pdkv
from pdkv.integrations.vllm import layout
from tests.integrations.vllm.mocked.caches import (
    BLOCKS,
    DENSE,
    FORMS,
    INT8,
    POLICY,
    SOURCE,
    TARGET,
    TOKENS,
    caches,
    config,
    drafting,
    model,
    noise,
    one_group,
    paged,
    paged_by_head,
    separate,
    spec,
    token_bytes,
)


def wrap(engine, layers, num_blocks=BLOCKS, block_size=128):
    layout.check_config(engine)
    return layout.cache_of(engine, one_group(layers, num_blocks, block_size=block_size), layers)


def pull(keep, sources, target, blocks=SOURCE, into=TARGET):
    addresses = [keep(pdkv.PromptRank(cache, staging_bytes="8MiB")).address for cache in sources]
    desk = keep(pdkv.PromptAgent.for_ranks(addresses, policy=POLICY))
    decode = keep(pdkv.DecodeAgent(target, policy=POLICY, staging_bytes="8MiB"))
    return decode.pull(desk.offer("a", blocks, TOKENS), into=into, request_id="a").result()


@pytest.mark.parametrize("form", FORMS)
def test_every_tensor_arrives_and_no_other_block_changes(keep, form):
    theirs, mine = FORMS[form](), FORMS[form]()
    pairs = list(zip(theirs, mine, strict=True))
    others = [block for block in range(BLOCKS) if block not in TARGET]
    before = [target.view(INT8)[others] for _, target in pairs]
    assert pull(keep, [wrap(config(), {"0": theirs})], wrap(config(), {"0": mine})).ok
    for (source, target), untouched in zip(pairs, before, strict=True):
        assert torch.equal(token_bytes(target, TARGET), token_bytes(source, SOURCE))
        assert torch.equal(target.view(INT8)[others], untouched)


@pytest.mark.parametrize("make", [paged, paged_by_head])
def test_the_older_form_is_pulled_into_the_newer(keep, make):
    theirs, mine = separate(16, 16, heads=4), make()
    assert pull(keep, [wrap(config(), {"0": theirs})], wrap(config(), {"0": mine})).ok
    for source, target in zip(theirs, mine, strict=True):
        assert torch.equal(token_bytes(target, TARGET), token_bytes(source, SOURCE))


def with_state(engine, states):
    """An attention layer, and a state whose layer pdkv does not know."""
    shapes = [each.shape[1:] for each in states]
    heads = 4 // engine.parallel_config.tensor_parallel_size
    groups = caches({"0": spec(num_kv_heads=heads)}, {"1": spec("Mamba", shapes=shapes)})
    return layout.cache_of(engine, groups, {"0": paged(heads), "1": states})


def test_a_state_whose_split_is_unknown_moves_only_between_like_ranks(keep):
    theirs, mine = [[noise(BLOCKS, 3, 8)] for _ in range(2)], [noise(BLOCKS, 3, 8)]
    sources = [with_state(config(rank=at, tp=2), each) for at, each in enumerate(theirs)]
    blocks = {"blocks": [SOURCE, [5]], "into": [TARGET, [3]]}
    assert pull(keep, sources, with_state(config(rank=1, tp=2), mine), **blocks).ok
    assert torch.equal(mine[0].view(INT8)[3], theirs[1][0].view(INT8)[5])
    refused = pull(keep, sources, with_state(config(rank=1, tp=4), mine), **blocks)
    assert refused.status is pdkv.Status.CACHE_INCOMPATIBLE
    assert "on both sides" in refused.message


def gated_delta(tp, rank, convolution, recurrent, *, as_bytes=False, drafted=0):
    module = type("GatedDeltaNetAttention", (), {"conv_kernel_size": 4})()
    draft = drafting(DENSE, tp, drafted) if drafted else None
    engine = config(rank=rank, tp=tp, modules={"1": module}, speculative_config=draft)
    states = [convolution, recurrent]
    shapes, dtypes = [each.shape[1:] for each in states], [each.dtype for each in states]
    if as_bytes:
        pages = torch.cat([each.view(INT8).flatten(1) for each in states], dim=1)
        states = pages[:, None, None]
    groups = caches({"1": spec("Mamba", shapes=shapes, dtypes=dtypes)})
    return layout.cache_of(engine, groups, {"1": states})


@pytest.mark.parametrize("as_bytes", [False, True])
@pytest.mark.parametrize("channels_first", [False, True])
def test_two_ranks_states_are_joined_part_by_part(keep, as_bytes, channels_first):
    """Q, K and V have 4, 4 and 8 channels on each rank. The decode side has rows for a draft."""
    shape = (16, 3) if channels_first else (3, 16)
    theirs = [(noise(BLOCKS, *shape), noise(BLOCKS, 2, 4, 2)) for _ in range(2)]
    mine = noise(BLOCKS, 5, 32), noise(BLOCKS, 4, 4, 2)
    sources = [gated_delta(2, at, *each, as_bytes=as_bytes) for at, each in enumerate(theirs)]
    assert pull(keep, sources, gated_delta(1, 0, *mine, drafted=2), [[4]], [[2]]).ok
    rows = [each[4].view(torch.int16) for each, _ in theirs]
    parts = [(each.T if channels_first else each).split([4, 4, 8], dim=1) for each in rows]
    joined = torch.cat([each for pair in zip(*parts, strict=True) for each in pair], dim=1)
    assert torch.equal(mine[0].view(torch.int16)[2, :3], joined)
    assert torch.equal(mine[1].view(INT8)[2], torch.cat([each.view(INT8)[4] for _, each in theirs]))


def test_equal_shapes_from_another_model_are_not_pulled(keep):
    other = model(hf_text_config=Fields(rope_parameters={"rope_type": "yarn"}))
    theirs, mine = wrap(config(other), {"0": paged()}), wrap(config(), {"0": paged()})
    assert pull(keep, [theirs], mine).status is pdkv.Status.CACHE_INCOMPATIBLE


@pytest.mark.parametrize(
    ("engine", "name"),
    [
        (config(cache_config=Fields(cache_dtype="mxfp8")), "mxfp8"),
        (config(cache_config=Fields(use_replayssm=True)), "ReplaySSM"),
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
        (paged(), 3, 192),  # a block that is no whole number of kernel blocks
        (paged(), BLOCKS + 1, 128),
        ([noise(2, BLOCKS, 128, 4, 16)], BLOCKS, 128),
    ],
)
def test_a_shape_that_could_be_misread_is_refused(layer, num_blocks, block_size):
    with pytest.raises(pdkv.InvalidArgumentError, match="do not show where"):
        wrap(config(), {"0": layer}, num_blocks, block_size)


@pytest.mark.parametrize(
    ("given", "name"),
    [
        (spec("ChunkedLocalAttention"), "disable-hybrid-kv-cache-manager"),
        (spec("CrossAttention"), "CrossAttention"),
        (spec(store_on_host=True), "kept on the host"),
        (spec(tokens_per_state=0.5), "several rows for each token"),
        (spec(indexer_cp_size=2), "indexers that split"),
        (spec("Own", "FullAttention", module="vllm_ascend.models.new", head_size=8), "OwnSpec"),
        (spec("Mamba", shapes=[(3, 8)]), "the state of 0"),
    ],
)
def test_a_kind_of_cache_that_is_not_understood_is_refused_by_name(given, name):
    engine = config()
    with pytest.raises(pdkv.InvalidArgumentError, match=name):
        layout.cache_of(engine, caches({"0": given}), {"0": paged()})
