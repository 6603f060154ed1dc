"""From vLLM 0.36 on, a recurrent layer's spec says how its state splits over ranks."""

import copy
from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.v1 import kv_cache_interface as specs

import pdkv
from pdkv.integrations.vllm import layout, versions
from tests.integrations.vllm import modelless
from tests.integrations.vllm.mocked import caches as older

pytestmark = pytest.mark.skipif(not versions.since(0, 36), reason="its specs do not say")

LAYER = "model.layers.0.mixer"
BLOCKS, ROWS = 4, 3
SEEDED = torch.Generator().manual_seed(0)
# The whole model's state. The last two parts of its convolution have two groups of 6 channels.
PARTS = [torch.rand(ROWS, channels, generator=SEEDED).bfloat16() for channels in (16, 12, 12)]
RECURRENT = torch.rand(8, 2, 5, generator=SEEDED)


def shares(tp, rank):
    """A rank's parts of the convolution, and its recurrent state. Four ranks repeat the groups."""
    groups = min(tp, 2)
    b_and_c = [each.chunk(groups, dim=1)[rank * groups // tp] for each in PARTS[1:]]
    return [PARTS[0].chunk(tp, dim=1)[rank], *b_and_c], RECURRENT.chunk(tp)[rank]


def rank_of(tp, rank, *, dim_first=False, drafted=0, declared=True):
    """A rank's cache, and its states as [block, row, channel] and [block, head, ...]."""
    parts, recurrent = shares(tp, rank)
    sizes = dict(zip("xBC", (each.shape[1] for each in parts), strict=True))
    shape = ROWS + drafted, sum(sizes.values())
    spec = specs.MambaSpec(
        block_size=512,
        shapes=(shape[::-1] if dim_first else shape, tuple(recurrent.shape)),
        dtypes=(torch.bfloat16, torch.float32),
    )
    if declared:
        spec = mamba_utils.create_conv_temporal_state_spec(spec, sizes, dim_first, {"B": 2, "C": 2})
    group = copy.copy(modelless.state_group([LAYER], prefix_caching=False))
    group.kv_cache_specs = {LAYER: spec}
    pages = torch.zeros(BLOCKS, 1, 1, spec.page_size_bytes, dtype=torch.int8)
    config = older.config(rank=rank, tp=tp, modules={LAYER: SimpleNamespace(conv_kernel_size=4)})
    cache = layout.cache_of(config, modelless.planned(BLOCKS, [group], [group]), {LAYER: pages})
    convolution, state = spec.split_states(pages)
    return cache, convolution.transpose(1, 2) if dim_first else convolution, state


def older_rank_of(tp, rank):
    """As `rank_of`, in a release that knows the layer by its class."""
    parts, recurrent = shares(tp, rank)
    convolution = torch.zeros(BLOCKS, *torch.cat(parts, dim=1).shape, dtype=torch.bfloat16)
    states = [convolution, torch.zeros(BLOCKS, *recurrent.shape)]
    fields = {"conv_kernel_size": 4, "norm": SimpleNamespace(n_groups=2)}
    config = older.config(rank=rank, tp=tp, modules={LAYER: type("MambaMixer2", (), fields)()})
    spec = older.spec("Mamba", shapes=[each.shape[1:] for each in states])
    return layout.cache_of(
        config, older.caches({LAYER: spec}, num_blocks=BLOCKS), {LAYER: states}
    ), *states


def offering(keep, ranks):
    """An agent over these ranks, each of which has its share in block 1."""
    for number, (_, convolution, state) in enumerate(ranks):
        parts, recurrent = shares(len(ranks), number)
        convolution[1, :ROWS] = torch.cat(parts, dim=1)
        state[1] = recurrent
    agents = [keep(pdkv.PromptRank(cache, staging_bytes="8MiB")) for cache, *_ in ranks]
    return keep(pdkv.PromptAgent.for_ranks([each.address for each in agents], policy=older.POLICY))


def pull(keep, prompt, cache, name):
    decode = keep(pdkv.DecodeAgent(cache, policy=older.POLICY, staging_bytes="8MiB"))
    return decode.pull(prompt.offer(name, [[1]], 40), into=[[2]], request_id=name).result()


def check_every_rank(keep, prompt, tp, **options):
    for rank in range(tp):
        cache, convolution, state = rank_of(tp, rank, **options)
        assert pull(keep, prompt, cache, f"rank {rank}").ok
        parts, recurrent = shares(tp, rank)
        assert torch.equal(convolution[2, :ROWS], torch.cat(parts, dim=1))
        assert torch.equal(state[2], recurrent)


@pytest.mark.parametrize("dim_first", [False, True])
@pytest.mark.parametrize(("prompt_tp", "decode_tp"), [(4, 1), (2, 4)])
def test_a_layer_of_an_unknown_class_is_split_as_its_spec_says(
    keep, prompt_tp, decode_tp, dim_first
):
    ranks = [rank_of(prompt_tp, rank, dim_first=dim_first) for rank in range(prompt_tp)]
    check_every_rank(keep, offering(keep, ranks), decode_tp, drafted=2)


def test_a_state_comes_from_an_earlier_release(keep):
    check_every_rank(keep, offering(keep, [older_rank_of(2, rank) for rank in range(2)]), 1)


def test_a_spec_that_names_no_parts_needs_equal_tp(keep):
    prompt = offering(keep, [rank_of(2, rank, declared=False) for rank in range(2)])
    check_every_rank(keep, prompt, 2, declared=False)
    refused = pull(keep, prompt, rank_of(1, 0, declared=False)[0], "unequal")
    assert refused.status is pdkv.Status.CACHE_INCOMPATIBLE
    assert "needs TP 2" in refused.message
