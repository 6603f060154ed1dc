"""Any two layouts, against a reference that knows only tokens, heads and layers."""

import contextlib
import itertools
from collections import Counter
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pdkv
import pdkv.sim
from pdkv import Status
from tests.engines import UNTOUCHED, assert_sound, holds, make_cache, prefill
from tests.sides import Decode, Prompt

BLOCKS = 48


def head_ranges(heads, size):
    """Tensor parallelism: the heads are split, unevenly if need be, or else replicated."""
    if size >= heads:
        return [range(rank * heads // size, rank * heads // size + 1) for rank in range(size)]
    return [range(rank * heads // size, (rank + 1) * heads // size) for rank in range(size)]


def caches(stages, heads, size, *, memory="separate", **shape):
    places = list(itertools.product(stages, head_ranges(heads, size)))
    made = []
    for rank, (layers, held) in enumerate(places):
        shard = pdkv.Shard(rank=rank, world_size=len(places), heads=held)
        names = [f"layers.{layer}" for layer in layers]
        cache = make_cache(
            layers=names, num_blocks=BLOCKS, kv_heads=len(held), shard=shard, **shape
        )
        if memory != "separate":
            tensors = {name: in_one_buffer(pair, memory) for name, pair in cache.tensors.items()}
            order = cache._layout.tilings[0].order
            cache = pdkv.KVCache(tensors, block_size=cache.block_size, layout=order, shard=shard)
        made.append(cache)
    return made


def in_one_buffer(pair, memory):
    sizes = [tensor[0].nbytes for tensor in pair]
    buffer = np.full((BLOCKS, sum(sizes) + 64 * (memory == "padded")), UNTOUCHED, np.uint8)
    parts = buffer[:, : sizes[0]], buffer[:, sizes[0] : sum(sizes)]
    return tuple(part.view(t.dtype).reshape(t.shape) for part, t in zip(parts, pair, strict=True))


def prompt_engine(keep, shards, **options):
    if len(shards) == 1:
        return keep(pdkv.PromptAgent(shards[0], **options))
    ranks = [keep(pdkv.PromptRank(cache, **options)) for cache in shards]
    return keep(pdkv.PromptAgent.for_ranks([rank.address for rank in ranks]))


def transfer(keep, sources, targets, num_tokens, skip=0, seed=0, **options):
    """Pull one request into every decode rank, check it, and return the results."""
    random = np.random.default_rng(seed)
    src = random.permutation(BLOCKS)[: -(-num_tokens // sources[0].block_size)].tolist()
    dst = random.permutation(BLOCKS)[: -(-num_tokens // targets[0].block_size)].tolist()
    for cache in sources:
        prefill(cache, "r", src, num_tokens)
    prompt = prompt_engine(keep, sources, staging_bytes=options.get("staging_bytes"))
    decodes = [keep(pdkv.DecodeAgent(cache, **options)) for cache in targets]
    ticket = prompt.offer("r", src, num_tokens)
    pulls = [each.pull(ticket, into=dst, request_id="r", skip_tokens=skip) for each in decodes]
    results = [pull.result() for pull in pulls]
    for cache, result in zip(targets, results, strict=True):
        assert_sound(cache, "r", dst, result, skip)
    assert [done.blocks for done in prompt.released(20)] == [src]
    return results


@st.composite
def engines(draw, layers, heads, head_dim):
    cut = draw(st.integers(1, layers))
    return caches(
        [stage for stage in (range(cut), range(cut, layers)) if stage],
        heads,
        draw(st.integers(1, 3)),
        memory=draw(st.sampled_from(["separate", "separate", "tiled", "padded"])),
        block_size=draw(st.sampled_from([1, 3, 4, 4, 4, 16])),
        layout=draw(st.sampled_from(["NHD", "NHD", "HND"])),
        head_dim=head_dim,
    )


FAULTS = [Status.TIMEOUT, Status.DEVICE_OUT_OF_MEMORY, Status.FAILED, Status.KV_CACHE_NOT_EXIST]


class Examples:
    """Runs the examples of a random test, and counts what they have come to."""

    def __init__(self, faulty, chance):
        self._codes = FAULTS if faulty else []
        self._chance = chance  # that a read fails with each code, when half its bytes have landed
        self._reached = Counter()

    def run(self, transfer, seed, **terms):
        """The results of `transfer(keep, seed=seed, **terms)`, whose agents are then closed."""
        faults = [
            pdkv.sim.Fault("pull", code, chance=self._chance, seed=seed + n, landed=0.5)
            for n, code in enumerate(self._codes)
        ]
        with contextlib.ExitStack() as stack, pdkv.sim.inject(*faults):
            results = transfer(partial(self._keep, stack), seed=seed, **terms)
        for result in results:
            if not result.ok:
                self._reached["failed"] += 1
            elif result.attempts:
                self._reached["recovered"] += 1
        return results

    def _keep(self, stack, agent):
        """Like the `keep` fixture, and counts a decode agent's waves before it closes."""
        stack.enter_context(agent)
        if isinstance(agent, pdkv.DecodeAgent):
            stack.callback(lambda: self._reached.update(agent.stats()["waves"]))
        return agent

    def assert_enough(self):
        reached = self._reached
        assert reached["direct"] and reached["staged"], reached
        if self._codes:
            assert reached["recovered"] and reached["failed"], reached


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("faulty", "copier"), [(False, "native"), (True, "native"), (False, "torch"), (True, "torch")]
)
def test_random_pairs_of_layouts_equal_the_reference(monkeypatch, faulty, copier):
    monkeypatch.setenv("PDKV_SIM_COPIER", copier)
    examples = Examples(faulty, chance=0.1)

    @settings(max_examples=60, deadline=None, derandomize=True)
    @given(data=st.data())
    def pull_and_check(data):
        model = [data.draw(st.sampled_from(of)) for of in ([1, 3], [1, 2, 6], [8, (24, 8)])]
        sources = data.draw(engines(*model))
        targets = data.draw(engines(*model))
        num_tokens = data.draw(st.integers(1, BLOCKS))
        skip = data.draw(st.integers(0, num_tokens - 1))
        seed = data.draw(st.integers(0, 999))
        results = examples.run(
            transfer,
            seed,
            sources=sources,
            targets=targets,
            num_tokens=num_tokens,
            skip=skip,
            staging_bytes=data.draw(st.sampled_from(["40KiB", "1MiB"])),
            read_cost=data.draw(st.sampled_from([0, None])),  # at 0, all that can be is direct
            policy={"wave_blocks": data.draw(st.sampled_from([2, None])), "pull_timeout": 60},
        )
        assert faulty or all(result.ok for result in results)

    pull_and_check()
    examples.assert_enough()


@pytest.mark.parametrize(("heads", "prompt_size", "decode_size"), [(8, 8, 2), (6, 2, 3), (2, 4, 1)])
def test_only_wanted_bytes_cross_the_link(keep, heads, prompt_size, decode_size):
    sources = caches([range(2)], heads, prompt_size, block_size=16)
    targets = caches([range(2)], heads, decode_size, block_size=4, layout="HND")
    results = transfer(keep, sources, targets, num_tokens=37, skip=8)
    assert all(result.ok for result in results)
    # To the end of the decode side's last block, and not of the prompt side's.
    assert sum(result.nbytes for result in results) == (40 - 8) * 2 * 2 * heads * 16


def test_uneven_pipeline_stages_are_read_in_place(keep):
    sources = caches([range(3), range(3, 5)], 2, 1)
    targets = caches([range(1), range(1, 5)], 2, 1)
    assert all(r.ok for r in transfer(keep, sources, targets, 20, path="direct", staging_bytes=0))


def test_readers_spread_over_replicas(keep):
    sources, targets = (caches([range(2)], 1, size, head_dim=(32, 8)) for size in (4, 2))
    assert all(result.ok for result in transfer(keep, sources, targets, 20))
    links = [each.links for each in pdkv.sim.instances() if each.port and each.links]
    assert [len(inbound) for inbound in links] == [1, 1]


def test_126_layers_of_k_and_v_move_by_staging_alone(keep):
    (result,) = transfer(keep, *(caches([range(126)], 1, 1) for _ in range(2)), num_tokens=9)
    assert (result.ok, result.reads) == (True, 1)


def test_a_request_ten_times_the_size_of_staging_completes(keep):
    sources, targets = (caches([range(10)], 2, 1, block_size=size) for size in (16, 32))
    (result,) = transfer(keep, sources, targets, 640, staging_bytes=40_960)
    assert (result.ok, result.nbytes) == (True, 409_600)


@pytest.mark.parametrize("copier", ["native", "torch"])
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize(("size", "num_tokens", "skip"), [(68, 150, 0), (68, 136, 68), (67, 70, 0)])
def test_a_block_that_is_larger_than_staging_moves_in_runs_of_rows(
    keep, monkeypatch, copier, layout, size, num_tokens, skip
):
    monkeypatch.setenv("PDKV_SIM_COPIER", copier)
    sources = caches([range(2)], 4, 2, block_size=34)
    targets = caches([range(2)], 4, 1, block_size=size, layout=layout)
    (result,) = transfer(keep, sources, targets, num_tokens, skip, staging_bytes=2048, verify="all")
    assert (result.ok, result.attempts) == (True, ())


def test_an_opaque_packing_moves_by_whole_heads(keep):
    sources, targets = (caches([range(2)], 4, size, layout="packed") for size in (2, 1))
    (result,) = transfer(keep, sources, targets, 10)
    assert (result.ok, result.nbytes) == (True, 3 * targets[0].block_bytes)


def test_torch_and_numpy_caches_exchange_bytes(keep):
    source = make_cache(dtype="bfloat16")
    target = pdkv.KVCache.allocate(
        layers=2, num_blocks=4, block_size=4, kv_heads=2, head_dim=8, dtype="bf16", device="cpu"
    )
    prefill(source, "r", [5], 4)
    ticket = keep(pdkv.PromptAgent(source)).offer("r", [5], 4)
    assert keep(pdkv.DecodeAgent(target)).pull(ticket, into=[2]).result().ok
    import torch

    arrived = [tuple(t.view(torch.uint8).numpy() for t in layer) for layer in target.tensors]
    assert holds(pdkv.KVCache(arrived, block_size=4), "r", [2], range(4))


def shard(rank, world_size, heads):
    return {"shard": pdkv.Shard(rank=rank, world_size=world_size, heads=heads)}


@pytest.mark.parametrize(
    ("theirs", "mine", "options", "words"),
    [
        ({}, {"dtype": "bfloat16"}, {}, "dtype differs.*'float16'.*'bfloat16'"),
        ({}, {"head_dim": 16}, {}, "head_dim differs"),
        ({}, {"kv_heads": 1}, {}, "kv_heads differs: 2 on the prompt side, 1"),
        ({}, {"kv_heads": 4}, {}, "kv_heads differs"),
        ({}, {"layers": 3}, {}, "no prompt rank holds tensor 0 of layer '2'"),
        ({}, {"layers": 1}, {}, "decode side lacks tensor 0 of layer '1'"),
        ({}, shard(1, 2, range(2, 4)), {}, "no prompt rank holds head 2"),
        ({"model": "a"}, {"model": "b"}, {}, "model differs: 'a'.*'b'"),
        ({"layout": "packed"}, {"layout": "HND"}, {}, "layout differs"),
        ({"layout": "packed"}, {"layout": "packed", "block_size": 8}, {}, "block_size.*'packed'"),
        ({}, {"block_size": 8}, {"staging_bytes": 0}, "block_size differs: 4.*8.*staging_bytes"),
        ({}, {"layout": "HND"}, {"path": "direct"}, "layout.*path is 'direct'"),
    ],
)
def test_unequal_caches_are_refused_at_link_time_by_field(keep, theirs, mine, options, words):
    prompt = keep(pdkv.PromptAgent(make_cache(**theirs)))
    decode = keep(pdkv.DecodeAgent(make_cache(**mine), **options))
    with pytest.raises(pdkv.LinkError, match=words) as caught:
        decode.link([prompt.address])
    assert caught.value.results == {prompt.address: Status.CACHE_INCOMPATIBLE}


@pytest.mark.parametrize(
    ("there", "here"), [("8MiB", "4MiB"), ("4MiB", "8MiB"), ("5MB", "700KB"), ("100KB", "128MiB")]
)
def test_the_two_sides_may_have_any_staging(keep, there, here):
    shape = {"layers": 4, "num_blocks": 128, "block_size": 16, "head_dim": 128}
    prompt = keep(Prompt(shape, staging_bytes=there))
    decode = keep(Decode(shape, staging_bytes=here, path="staged", policy={"wave_blocks": None}))
    assert decode.load(prompt.put("req", range(27, 127), 1595), into=list(range(100))[::-1]).ok
