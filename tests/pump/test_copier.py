"""The device's copier, run on a CPU, beside the host's and beside NumPy."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from torch.profiler import ProfilerActivity, profile

import pdkv
import pdkv.sim
from pdkv.cache.layout import Cut, Selection
from pdkv.cache.memory import allocate_bytes
from pdkv.pump import workspace
from pdkv.pump.copier import Copier, uses_operators
from pdkv.pump.workspace import LARGEST_VIEW
from tests.cache.forms import BLOCKS, FORMS, SIZE, make
from tests.engines import make_cache
from tests.pump.copiers import OnDevice, OnHost, whole_blocks, whole_tensors
from tests.pump.stand_in_npu import Interception

MIB = 1 << 20
JOBS = ["gather", "scatter", "zero"]


@st.composite
def selections(draw, layout):
    blocks = draw(st.permutations(range(BLOCKS)))[: draw(st.integers(1, BLOCKS))]
    rows = layout.tilings[0].rows
    step = min(rows, draw(st.sampled_from([1, 2, SIZE])))
    steps = len(blocks) * rows // step
    first = draw(st.integers(0, steps - 1))
    count = draw(st.integers(1, steps - first))
    numbers = range(len(layout.tensors))
    cuts = []
    for tensor in draw(st.just(numbers) | st.permutations(numbers))[draw(st.integers(0, 2)) :]:
        heads = layout.tensors[tensor].heads
        head = draw(st.integers(0, heads - 1))
        cuts.append(Cut(tensor, head, heads - head - draw(st.integers(0, heads - head - 1))))
    return Selection(tuple(cuts), blocks, first * step, count * step)


def selected_by_numpy(form, cache, selection):
    """The bytes that a gather should give."""
    order, tensors = FORMS[form][0], [each for layer in cache.tensors for each in layer]
    parts = []
    for cut in selection.cuts:
        view = tensors[cut.tensor].view(torch.uint8).numpy()
        if order == "HND":
            view = view.swapaxes(1, 2)
        elif order == "packed":  # one row, whose heads are opaque
            view = view.reshape(BLOCKS, 1, view.shape[1], -1)
        rows = np.concatenate(view[selection.blocks])[selection.first :][: selection.count]
        parts.append(rows[:, cut.head : cut.head + cut.heads].ravel())
    return np.concatenate(parts)


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    data=st.data(),
    shared=st.booleans(),
    skip=st.sampled_from([0, 2, 64]),
    offset=st.sampled_from([64, 3]),
    window=st.sampled_from([LARGEST_VIEW, 4096, 300]),
)
def test_both_copiers_move_the_bytes_that_numpy_selects(form, data, shared, skip, offset, window):
    (cache, expected), (twin, actual) = (make(form, shared=shared, skip=skip) for _ in range(2))
    selection, before = data.draw(selections(cache._layout)), actual.snapshot()
    right = selected_by_numpy(form, cache, selection)
    copiers = OnHost(cache, len(right) + 72), OnDevice(twin, len(right) + 72, window=window)
    assert len({copier.digest(selection) for copier in copiers}) == 1

    for copier in copiers:
        copier.gather(selection, offset)
        assert np.array_equal(copier.staging, np.pad(right, (offset, 72 - offset)))
        np.invert(copier.staging, out=copier.staging)
        copier.scatter(selection, offset)
        assert np.array_equal(selected_by_numpy(form, copier.cache, selection), ~right)
    assert torch.equal(expected.snapshot(), actual.snapshot())
    assert (actual.snapshot() != before).sum() == len(right)

    for copier in copiers:
        copier.zero(whole_blocks(cache, selection.blocks))
    assert torch.equal(expected.snapshot(), actual.snapshot())
    assert (actual.snapshot() == 0).sum() == len(selection.blocks) * cache.block_bytes
    for layer in twin.tensors:
        assert not any(tensor.view(torch.int8)[selection.blocks].any() for tensor in layer)


class Operations(Interception):
    """Records every operator, and the tensors that are indexed or given as values."""

    def __init__(self):
        super().__init__()
        self.names, self.indexed, self.values = [], [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.append(name := operation.name())
        if any(word in name for word in ("index", "gather", "scatter", "take", "put")):
            self.indexed.append(args[0])
            self.values.append(kwargs["out"] if kwargs and "out" in kwargs else args[2])
        return operation(*args, **kwargs or {})


def operations(form, layers, job, count=3 * SIZE, *, shared=True, window=LARGEST_VIEW):
    """What the device's copier does for three blocks of all its tensors."""
    cache, _ = make(form, layers, shared=shared)
    selection = whole_blocks(cache, [4, 1, 3])
    if job != "zero":
        selection = Selection(selection.cuts, selection.blocks, 0, min(count, selection.count))
    copier = OnDevice(cache, selection.nbytes(cache._layout), window=window)
    with Operations() as seen:
        getattr(copier, job)(selection)
    return seen


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("job", [*JOBS, "digest"])
@pytest.mark.parametrize("count", [3 * SIZE, 2 * SIZE + 1])
@pytest.mark.parametrize("shared", [True, False], ids=["one allocation", "many"])
def test_only_contiguous_views_of_int32_or_int8_are_indexed(form, job, count, shared):
    seen = operations(form, 3, job, count, shared=shared)
    assert seen.indexed and all(view.is_contiguous() for view in seen.indexed + seen.values)
    assert {view.dtype for view in seen.indexed} <= {torch.int32, torch.int8}
    if form != "odd sizes":
        assert seen.indexed[0].dtype == torch.int32


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("count", [3 * SIZE, 2 * SIZE + 1])
def test_more_layers_in_one_allocation_cost_no_more_operators(form, job, count):
    few, many = (operations(form, layers, job, count) for layers in (2, 12))
    if form == "indexer with scales" and count % SIZE and job != "zero":
        # A row of scales is under 4 bytes. It is kept apart, so that the rest still moves as int32.
        assert len(many.indexed) == 2 * 12
        return
    assert many.names == few.names
    assert 1 <= len(many.indexed) <= 4  # one for each shape of tensor


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("job", JOBS)
def test_each_allocation_costs_one_operator_and_all_share_one_upload(form, job):
    allocations = len(make(form, 12, shared=False)[1].buffers)
    seen = operations(form, 12, job, shared=False)
    assert len(seen.indexed) == allocations and len(seen.names) == allocations + 1


@pytest.mark.parametrize("shared", [True, False], ids=["one allocation", "many"])
def test_a_last_block_that_is_filled_up_costs_a_gather_one_more_operator(shared):
    cache, _ = make("K and V in a page", 12, shared=shared)
    full = whole_blocks(cache, [4, 1, 3])
    seen = []
    for selection in full, replace(full, blank=SIZE - 1):
        copier = OnDevice(cache, full.nbytes(cache._layout))
        with Operations() as operators:
            copier.gather(selection)
        seen.append(len(operators.names))
    assert seen[1] == seen[0] + 1
    rows = copier.staging.reshape(len(full.cuts), full.count, -1)
    assert rows[:, : 2 * SIZE + 1].all() and not rows[:, 2 * SIZE + 1 :].any()


@pytest.mark.parametrize(
    ("form", "job", "count", "line_bytes"),
    [
        ("K and V in a page", "gather", 3 * SIZE, SIZE * 96),
        ("K and V in a page", "gather", 2 * SIZE + 1, 96),
        ("by head", "gather", 3 * SIZE, 32),
        ("by head", "zero", 3 * SIZE, SIZE * 96),
    ],
)
def test_lines_are_as_wide_as_the_layout_allows(form, job, count, line_bytes):
    (view,) = operations(form, 2, job, count).indexed
    assert view[0].nbytes == line_bytes


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("job", [*JOBS, "digest"])
@pytest.mark.parametrize("window", [300, 1024, 12_000])
def test_no_indexed_view_is_larger_than_the_window(form, job, window):
    assert max(view.nbytes for view in operations(form, 12, job).indexed) > window
    assert max(view.nbytes for view in operations(form, 12, job, window=window).indexed) <= window


@pytest.mark.parametrize("window", [LARGEST_VIEW, 1024], ids=["near", "far"])
@pytest.mark.parametrize("form", ["by head", "odd sizes", "indexer with scales"])
def test_a_copy_with_more_lines_than_the_index_holds_is_made_in_turns(monkeypatch, form, window):
    monkeypatch.setattr(workspace, "_INDEX_NUMBERS", 16)
    cache, memory = make(form)
    selection, before = whole_blocks(cache, [5, 0, 3, 2, 4]), memory.snapshot()
    copier = OnDevice(cache, selection.nbytes(cache._layout), window=window)
    with Operations() as seen:
        copier.gather(selection)
    assert seen.names.count("aten::copy_") > 1
    assert np.array_equal(copier.staging, selected_by_numpy(form, cache, selection))
    copier.zero(selection)
    assert (memory.snapshot() == 0).sum() == len(copier.staging)
    copier.scatter(selection)
    assert torch.equal(memory.snapshot(), before)


@pytest.mark.parametrize("width", [256, 255], ids=["as int32", "as int8"])
@pytest.mark.parametrize("layers", [2, 16], ids=["far", "near"])
def test_both_ends_of_an_allocation_with_more_than_2_to_the_32_words(layers, width):
    page = 2, 15, 7, width
    count = (17 << 30) // layers // math.prod(page)
    sparse = allocate_bytes(layers * count * math.prod(page), None, populate=False)
    memory = sparse.reshape(layers, count, *page)  # only the pages that are touched take any
    cache = pdkv.KVCache([(layer[:, 0], layer[:, 1]) for layer in memory], block_size=15)
    blocks = [count - 1, 0, count // 2]
    content = np.random.default_rng(0).integers(1, 256, (layers, len(blocks), *page), np.uint8)
    memory[:, blocks] = content
    selection, copier = whole_blocks(cache, blocks), OnDevice(cache, content.size)

    assert copier.digest(selection) == OnHost(cache).digest(selection)
    copier.gather(selection)
    assert np.array_equal(copier.staging, content.swapaxes(1, 2).ravel())
    copier.zero(selection)
    assert not memory[:, blocks].any()
    copier.scatter(selection)
    assert np.array_equal(memory[:, blocks], content)


def large_cache(head_dim, layout="NHD"):
    shape = {"layers": 2, "num_blocks": 128, "block_size": 128, "kv_heads": 1}
    return pdkv.KVCache.allocate(**shape, head_dim=head_dim, layout=layout, device="cpu")


@pytest.mark.parametrize("window", [LARGEST_VIEW, 6 * MIB], ids=["near", "far"])
@pytest.mark.parametrize("head_dim", [256, (512, 64)], ids=["K and V", "MLA"])
@pytest.mark.parametrize("job", [*JOBS, "digest"])
def test_nothing_takes_a_temporary_that_grows_with_its_range(job, head_dim, window):
    cache = large_cache(head_dim)
    selection = whole_blocks(cache, range(127, 0, -1))
    copier = OnDevice(cache, selection.nbytes(cache._layout), window=window)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        getattr(copier, job)(selection)
        torch.empty(1000, dtype=torch.int8)  # which shows that allocations are seen
    largest = max(event.cpu_memory_usage for event in profiled.events())
    assert len(copier.staging) > 30 * MIB and 1000 <= largest < MIB


def test_many_blocks_are_zeroed_a_few_at_a_time():
    """CANN expands the zero to the size of all that one operator writes."""

    class Written(Interception):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if "index_put" in operation.name():
                table, (index,) = args[:2]
                written.append(len(index) * table.nbytes // len(table))
            return operation(*args, **kwargs or {})

    cache, written = large_cache((512, 64)), []
    copier = OnDevice(cache)
    with Written():
        copier.zero(whole_blocks(cache, range(128)))
    assert sum(written) == 128 * cache.block_bytes and max(written) <= 4 * MIB


@pytest.mark.parametrize("kind", [OnHost, OnDevice])
def test_a_selection_outside_the_cache_or_the_staging_area_is_refused(kind):
    cache, _ = make("K and V apart")
    copier, cuts = kind(cache, cache.block_bytes), whole_tensors(cache)
    for selection in (
        Selection(cuts, [BLOCKS], 0, SIZE),
        Selection(cuts, [0, 1], 2 * SIZE - 2, 3),
        Selection((Cut(len(cuts), 0, 1),), [0], 0, 1),
        Selection((Cut(0, 2, 2),), [0], 0, 1),
    ):
        for job in (copier.gather, copier.scatter, copier.zero, copier.digest):
            with pytest.raises(ValueError, match="cache"):
                job(selection)
    with pytest.raises(ValueError, match="staging"):
        copier.gather(whole_blocks(cache, [0]), offset=1)
    assert not copier.staging.any()


@pytest.mark.parametrize("kind", ["native", "torch"])
def test_threads_share_a_copier(keep, monkeypatch, kind):
    monkeypatch.setenv("PDKV_SIM_COPIER", kind)
    form = "indexer with scales"
    cache, _ = make(form)
    slots = np.zeros((10 * BLOCKS, cache.block_bytes), np.uint8)
    copier = keep(closing(Copier(cache, slots.reshape(-1))))

    def gather(slot):
        selection = whole_blocks(cache, [slot % BLOCKS])
        copier.copy(selection, slot * cache.block_bytes, gather=True)
        return np.array_equal(slots[slot], selected_by_numpy(form, cache, selection))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(gather, range(len(slots))))


def test_the_environment_chooses_the_copier_of_a_cpu_cache(monkeypatch):
    assert not uses_operators(make_cache())
    monkeypatch.setenv("PDKV_SIM_COPIER", "torch")
    assert uses_operators(make_cache())
    monkeypatch.setenv("PDKV_SIM_COPIER", "numpy")
    before = len(pdkv.sim.instances())
    with pytest.raises(pdkv.InvalidArgumentError, match=r"PDKV_SIM_COPIER.*native.*torch"):
        pdkv.PromptAgent(make_cache())
    assert len(pdkv.sim.instances()) == before
