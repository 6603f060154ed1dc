"""Direct reads between agents, where an allocation is registered once, and in long calls."""

import contextlib
import itertools
import math
import sys

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import pdkv
import pdkv.sim
from pdkv.cache.memory import ALIGNMENT
from pdkv.sim.transfers import CacheManager
from tests.pump import stand_in_npu

pytestmark = pytest.mark.filterwarnings("error:.*not aligned")

SIZE = 4
WIDTHS = (128, 24, 32, 2)  # bytes in a row of the latents, the rope, an indexer's keys and scales
POLICY = {"pull_timeout": 60, "call_timeout": 30}


@pytest.fixture(autouse=True)
def npu(monkeypatch):
    monkeypatch.setitem(sys.modules, "llm_datadist", pdkv.sim)
    return stand_in_npu.install(monkeypatch)


@pytest.fixture
def calls(monkeypatch):
    """(tensors of the destination cache, runs, ids) of each `pull_blocks` for a cache's blocks."""
    seen, pull_blocks = [], CacheManager.pull_blocks

    def record(self, key, cache, src, dst, **options):
        if "src_layer_range" in options:
            steps = itertools.pairwise(zip(src, dst, strict=True))
            runs = 1 + sum(after != (a + 1, b + 1) for (a, b), after in steps)
            seen.append((len(cache.tensor_addrs), runs, len(src)))
        pull_blocks(self, key, cache, src, dst, **options)

    monkeypatch.setattr(CacheManager, "pull_blocks", record)
    return seen


def make(sharing, blocks, layers=2, widths=WIDTHS, *, gap=0, spare=0):
    """A cache and its memory. `sharing` has the number of planes in each allocation, repeating."""
    shapes = [(blocks, SIZE, 1, width) for width in widths * layers]
    tensors, buffers, counts = [], [], itertools.cycle(sharing)
    while some := shapes[len(tensors) : len(tensors) + next(counts)]:
        sizes = [math.prod(shape) + gap for shape in some]
        buffers.append(stand_in_npu.aligned(sum(sizes), spare))
        for part, shape in zip(buffers[-1].split(sizes), some, strict=True):
            tensors.append(part[: len(part) - gap].view(shape))
    by_layer = [tensors[at : at + len(widths)] for at in range(0, len(tensors), len(widths))]
    return pdkv.KVCache(by_layer, block_size=SIZE), buffers


APART, INDEXER, BY_LAYER, ONE = (1,), (1, 1, 2), (4,), (1000,)


def pull(keep, source, target, src, dst, **options):
    """Checks that the blocks arrive, and that no other byte of the target's memory changes."""
    (theirs, _), (mine, buffers) = source, target
    options = {"policy": POLICY} | (options or {"path": "direct", "staging_bytes": 0})
    pairs = list(zip(*(itertools.chain(*cache.tensors) for cache in (theirs, mine)), strict=True))
    before, replaced = torch.cat(buffers), [tensor[dst] for _, tensor in pairs]
    prompt = keep(pdkv.PromptAgent(theirs, **options))
    decode = keep(pdkv.DecodeAgent(mine, **options))
    result = decode.pull(prompt.offer("r", src, len(src) * SIZE), into=dst).result()
    assert result.ok, result.message
    for (sent, arrived), old in zip(pairs, replaced, strict=True):
        assert torch.equal(arrived[dst], sent[src])
        arrived[dst] = old
    assert torch.equal(torch.cat(buffers), before)
    return result


@st.composite
def sides(draw):
    blocks = draw(st.sampled_from([5, 8, 11]))
    sharing = draw(st.sampled_from([APART, INDEXER, BY_LAYER, ONE, (3,)]))
    gap, spare = draw(st.sampled_from([0, 0, 6])), draw(st.sampled_from([0, 100, 1 << 16]))
    ids = draw(st.just(range(blocks - 4, blocks)) | st.permutations(range(blocks)))
    return make(sharing, blocks, gap=gap, spare=spare), list(ids[:4])


@settings(
    max_examples=40,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(sides(), sides())
def test_any_two_ways_to_share_allocations_are_read_in_place(theirs, mine):
    with contextlib.ExitStack() as stack:
        pull(stack.enter_context, theirs[0], mine[0], theirs[1], mine[1])


def test_an_allocation_is_one_aligned_address_however_many_planes_it_has(keep, calls):
    source, target = (make(ONE, blocks, 130, (128, 32)) for blocks in (8, 12))
    ((addresses, _, _),) = source[0]._banks
    assert [address % ALIGNMENT for address in addresses] == [0]
    result = pull(keep, source, target, [6, 7, 2], [3, 4, 11])
    assert result.reads == sum(runs for _, runs, _ in calls) == 2 * 260
    assert [ids for _, _, ids in calls] == [3 * 130] * 2  # whole pages, in a call for each size


def test_indexers_of_all_layers_are_read_together_in_whole_pages(keep, calls):
    source, target = (make(INDEXER, blocks, 5, spare=4096) for blocks in (7, 9))
    pull(keep, source, target, [6, 2], [3, 8])
    assert calls == [(5, 2, 2)] * 4


def test_aligned_planes_of_one_allocation_stay_pages():
    cache, _ = make(ONE, 4096, 1, (128, 128))
    places = [(plane.bank, plane.region, plane.start) for plane in cache._layout.planes]
    assert places == [(0, 0, 0), (0, 1, 0)] and not cache._layout.unregistrable


def test_planes_on_a_cpu_stay_pages(monkeypatch):
    monkeypatch.undo()
    layout = make(ONE, 8)[0]._layout
    places = [(plane.bank, plane.region, plane.start) for plane in layout.planes]
    assert places == [(bank, region, 0) for bank in range(4) for region in range(2)]


@pytest.mark.parametrize(("gap", "staged"), [(0, False), (1, True)])
def test_planes_that_need_tiny_units_are_staged_if_that_is_allowed(keep, calls, gap, staged):
    source, target = (make(ONE, 8, 2, (1 << 14,), gap=gap) for _ in range(2))
    pull(keep, source, target, [6, 2], [3, 7], staging_bytes="4MiB", read_cost=1e-9)
    assert bool(calls) != staged


@pytest.mark.parametrize("sharing", [APART, ONE])
def test_no_call_has_more_runs_than_the_oldest_library_takes(keep, calls, sharing):
    source, target = (make(sharing, 4000, 3, (2,)) for _ in range(2))
    pull(keep, source, target, list(range(4000)), list(range(4000))[::-1])
    assert 7159 <= max(tensors + 2 * runs for tensors, runs, _ in calls) <= 7160
