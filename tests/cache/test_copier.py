from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pdkv.cache.copier import NativeCopier, TorchCopier, copier_for
from torch.utils._python_dispatch import TorchDispatchMode

import pdkv
import pdkv.sim
from pdkv.cache import torch_copier
from pdkv.cache.layout import Cut, Selection
from tests.cache.forms import BLOCKS, FORMS, SIZE, make
from tests.engines import make_cache


def whole_tensors(cache):
    (cuts,) = cache._layout.whole_tensors.values()
    return cuts


def whole_blocks(cache, blocks):
    return Selection(whole_tensors(cache), blocks, 0, len(blocks) * cache._layout.tilings[0].rows)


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


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=40, deadline=None, derandomize=True)
@given(data=st.data(), shared=st.booleans(), skip=st.sampled_from([0, 2, 64]))
def test_the_torch_form_moves_the_same_bytes_as_the_native_form(form, data, shared, skip):
    (cache, expected), (twin, actual) = (make(form, shared=shared, skip=skip) for _ in range(2))
    native, torched, before = NativeCopier(cache), TorchCopier(twin), actual.snapshot()
    selection = data.draw(selections(cache._layout))
    size = selection.nbytes(cache._layout)

    native_area = np.zeros(size + 72, np.uint8)
    torch_area = torch.zeros(size + 72, dtype=torch.uint8)
    native.copy(selection, native_area[64:], gather=True)
    torched.copy(selection, torch_area[64:], gather=True)
    assert np.array_equal(native_area, torch_area.numpy())
    assert np.count_nonzero(native_area) == size

    native.copy(selection, (~native_area)[64:], gather=False)
    torched.copy(selection, (~torch_area)[64:], gather=False)
    assert torch.equal(expected.snapshot(), actual.snapshot())
    assert (actual.snapshot() != before).sum() == size

    native.zero(whole_blocks(cache, selection.blocks))
    torched.zero(whole_blocks(cache, selection.blocks))
    assert torch.equal(expected.snapshot(), actual.snapshot())
    assert (actual.snapshot() == 0).sum() == len(selection.blocks) * cache.block_bytes
    for layer in twin.tensors:
        assert not any(tensor.view(torch.int8)[selection.blocks].any() for tensor in layer)


class Operations(TorchDispatchMode):
    """Records every operation, the tensors that are indexed, and the bytes that are allocated."""

    def __init__(self):
        super().__init__()
        self.names, self.indexed, self.written, self.allocated = [], [], [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        name = operation.name()
        self.names.append(name)
        if any(word in name for word in ("index", "gather", "scatter", "take", "put")):
            self.indexed.append(args[0])
        if operation._schema.is_mutable:
            self.written.append(result)
        elif not operation.is_view and isinstance(result, torch.Tensor):
            self.allocated += result.nbytes
        return result


def operations(form, layers, job, count=3 * SIZE, shared=True):
    """What a copier does for all its tensors, the second time that it is asked."""
    cache, _ = make(form, layers, shared=shared)
    copier, blocks = TorchCopier(cache), [4, 1, 3]
    selection = Selection(
        whole_tensors(cache), blocks, 0, min(count, 3 * cache._layout.tilings[0].rows)
    )
    slot = torch.zeros(selection.nbytes(cache._layout), dtype=torch.uint8)
    for _ in range(2):
        with Operations() as seen:
            if job == "zero":
                copier.zero(whole_blocks(cache, blocks))
            else:
                copier.copy(selection, slot, gather=job == "gather")
    return seen, len(slot)


JOBS = ["gather", "scatter", "zero"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("count", [3 * SIZE, 2 * SIZE + 1])
def test_only_flat_views_are_indexed_and_more_layers_cost_no_more_calls(form, job, count):
    (few, _), (many, nbytes) = (operations(form, layers, job, count) for layers in (2, 12))
    assert many.names == few.names
    assert 1 <= len(many.indexed) <= 4  # one for each shape of tensor
    assert all(view.is_contiguous() for view in many.indexed + many.written)
    assert {view.dtype for view in many.indexed} <= {torch.int32, torch.int8}
    if form != "odd sizes":
        assert many.indexed[0].dtype == torch.int32
        assert many.allocated <= 1.5 * nbytes


@pytest.mark.parametrize("form", ["K and V apart", "MLA"])
@pytest.mark.parametrize("job", JOBS)
def test_a_tensor_that_is_an_allocation_of_its_own_costs_one_call(form, job):
    few, many = (operations(form, layers, job, shared=False)[0] for layers in (2, 12))
    assert len(many.names) - len(few.names) == 2 * (12 - 2)
    assert all(view.is_contiguous() for view in many.indexed + many.written)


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
    (view,) = operations(form, 2, job, count)[0].indexed
    assert view[0].nbytes == line_bytes


def test_many_blocks_are_zeroed_a_few_at_a_time(monkeypatch):
    cache, memory = make("K and V in a page")
    monkeypatch.setattr(torch_copier, "_ZEROED_AT_ONCE", 2 * cache.block_bytes)
    with Operations() as seen:
        TorchCopier(cache).zero(whole_blocks(cache, [5, 0, 2, 1, 4]))
    assert len(seen.indexed) == 3
    assert (memory.snapshot() == 0).sum() == 5 * cache.block_bytes


@pytest.mark.parametrize("kind", [NativeCopier, TorchCopier])
def test_threads_share_a_copier(kind):
    cache, _ = make("indexer with scales")
    copier, cuts = kind(cache), whole_tensors(cache)

    def gather(block):
        slot = np.zeros(cache.block_bytes, np.uint8)
        copier.copy(Selection(cuts, [block], 0, SIZE), slot, gather=True)
        parts = [t.view(torch.uint8)[block].flatten() for layer in cache.tensors for t in layer]
        return np.array_equal(slot, torch.cat(parts).numpy())

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(gather, list(range(BLOCKS)) * 10))


def test_the_environment_chooses_the_copier_of_a_cpu_cache(monkeypatch):
    monkeypatch.delenv("PDKV_SIM_COPIER", raising=False)
    assert isinstance(copier_for(make_cache()), NativeCopier)
    monkeypatch.setenv("PDKV_SIM_COPIER", "torch")
    assert isinstance(copier_for(make_cache()), TorchCopier)
    monkeypatch.setenv("PDKV_SIM_COPIER", "numpy")
    before = len(pdkv.sim.instances())
    with pytest.raises(pdkv.InvalidArgumentError, match=r"PDKV_SIM_COPIER.*native.*torch"):
        pdkv.PromptAgent(make_cache())
    assert len(pdkv.sim.instances()) == before
