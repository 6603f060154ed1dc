"""Both copiers into and out of the NZ order, and from floats to int8, against NumPy."""

import itertools
from collections import Counter

import ml_dtypes
import numpy as np
import pytest
import torch
from msgspec.structs import replace

import pdkv
from pdkv.cache.layout import Cut, Selection
from pdkv.pump import workspace
from tests.cache import reference
from tests.pump.copiers import OnDevice, OnHost, whole_blocks
from tests.pump.stand_in_npu import Interception

BF16 = np.dtype(ml_dtypes.bfloat16)
COPIERS = pytest.mark.parametrize("kind", [OnHost, OnDevice])
BLOCKS, ROWS = 12, 8


def random_selection(random, cache, *, quantised=()):
    """Some heads of each tensor, and some rows: of whole blocks, of pieces, or from anywhere."""
    cuts = []
    for number, tensor in enumerate(cache._layout.tensors):
        head = int(random.integers(tensor.heads)) * int(random.integers(2))
        heads = int(random.choice([1, tensor.heads - head]))
        cuts.append(Cut(number, head, heads, number in quantised))
    piece = int(random.choice([0, 0, 1, 4]))
    rows = piece or ROWS
    blocks = random.permutation(BLOCKS * ROWS // rows)[: random.integers(1, BLOCKS)].tolist()
    first, count = 0, len(blocks) * rows
    if random.random() < 0.5:
        first = int(random.integers(count))
        count = int(random.integers(1, count - first + 1))
    return Selection(tuple(cuts), blocks, first, count, piece)


def rows_in(selection):
    """The block and the row of each of its rows."""
    rows = selection.piece or ROWS
    numbers = (np.array(selection.blocks)[:, None] * rows + np.arange(rows)).ravel()
    return np.divmod(numbers[selection.first : selection.first + selection.count], ROWS)


def heads_in(cut):
    return slice(cut.head, cut.head + cut.heads)


def stream_of(tensors, selection):
    parts = [tensors[cut.tensor][rows_in(selection)][:, heads_in(cut)] for cut in selection.cuts]
    return b"".join(part.tobytes() for part in parts)


@pytest.fixture(params=["ample", "scarce"])
def work_memory(request, monkeypatch):
    """If it is scarce, a device must cut its stretches, and even its blocks."""
    if request.param == "scarce":
        monkeypatch.setattr(workspace, "_WORK_PIECES", 1)
        monkeypatch.setattr(workspace._native, "digest_piece_bytes", lambda _: 4096)
    return request.param


@COPIERS
def test_the_nz_order_is_gathered_scattered_and_zeroed_by_token(kind, work_memory):
    random = np.random.default_rng(1)
    for _ in range(150):
        shapes = [(3, 64, "int8"), (3, 64, "int8"), (1, 512, "float16"), (1, 16, "float16")]
        plain = [
            random.integers(1, 100, (BLOCKS, ROWS, heads, width)).astype(dtype)
            for heads, width, dtype in shapes
        ]
        tiled = [reference.to_nz(each) for each in plain]
        cache = pdkv.KVCache([tiled], block_size=ROWS, layout="NZ")
        selection = random_selection(random, cache)
        right = stream_of(plain, selection)
        offset = int(random.choice([0, 3, 8]))
        copier = kind(cache, offset + len(right))
        copier.gather(selection, offset)
        assert copier.staging[offset:].tobytes() == right
        assert copier.native.fetch([selection]) == [right]

        other = [each + 1 for each in plain]
        copier.staging[offset:] = np.frombuffer(stream_of(other, selection), np.uint8)
        copier.scatter(selection, offset)
        assert_only_its_rows_changed(selection, tiled, before=plain, after=other)
        copier.zero(selection)
        assert_only_its_rows_changed(
            selection, tiled, before=plain, after=map(np.zeros_like, plain)
        )


def assert_only_its_rows_changed(selection, tiled, *, before, after):
    for cut, actual, old, new in zip(selection.cuts, tiled, before, after, strict=True):
        place = (*rows_in(selection), heads_in(cut))
        expected = old.copy()
        expected[place] = new[place]
        assert np.array_equal(reference.from_nz(actual), expected)


def quantising_cache(random, kinds, *, order="NHD"):
    """A cache with a tensor for each (dtype, rule, whether it has offsets), and each as int8."""
    tensors, right = [], []
    for dtype, rule, shifts in kinds:
        heads = random.choice([2, 2, 3, 4])
        values = random.normal(0, 8, (BLOCKS, ROWS, heads, 32)).astype(dtype)
        wanted = dtype if rule is reference.c8 else np.float32
        multiplier = random.normal(0, 8, (heads, 32)).astype(wanted)
        offset = (random.normal(0, 4, (heads, 32)) * shifts).astype(wanted)
        stored = {"NHD": values, "HND": values.swapaxes(1, 2), "NZ": reference.to_nz(values)}[order]
        tensors.append(
            pdkv.CacheTensor(stored.copy(), int8_multiplier=multiplier, int8_offset=offset)
        )
        right.append((values, rule(values, multiplier, offset)))
    return pdkv.KVCache([tensors], block_size=ROWS, layout=order), right


@COPIERS
@pytest.mark.parametrize("order", ["NHD", "HND", "NZ"])
def test_a_gather_quantises_as_the_engine_would(kind, order, work_memory):
    random = np.random.default_rng(2)
    dtypes = np.dtype("float32"), np.dtype("float16"), BF16
    every_kind = list(itertools.product(dtypes, (reference.c8, reference.fa), (False, True)))
    for first, second in itertools.product(every_kind, every_kind[::3]):
        kinds = [first] * 4 + [second] * 2
        cache, right = quantising_cache(random, kinds, order=order)
        quantised = [number for number in range(len(kinds)) if random.random() < 0.8]
        selection = random_selection(random, cache, quantised=quantised)
        if random.random() < 0.3:
            selection = replace(selection, cuts=selection.cuts[::-1])
        expected = [forms[number in quantised] for number, forms in enumerate(right)]
        stream = stream_of(expected, selection)
        offset = int(random.choice([0, 3]))
        copier = kind(cache, offset + len(stream))
        copier.gather(selection, offset)
        assert selection.nbytes(cache._layout) == len(stream)
        assert copier.staging[offset:].tobytes() == stream
        assert copier.native.fetch([selection]) == [stream]
        if work_memory == "ample":
            stored = pdkv.KVCache([expected], block_size=ROWS)
            plain_cuts = tuple(cut._replace(quantised=False) for cut in selection.cuts)
            there = replace(selection, cuts=plain_cuts)
            assert copier.digest(selection) == OnHost(stored).digest(there)


@COPIERS
@pytest.mark.parametrize("dtype", [np.dtype("float16"), BF16], ids=str)
@pytest.mark.parametrize("rule", [reference.c8, reference.fa])
def test_every_number_of_a_16_bit_dtype_is_quantised_rightly(kind, dtype, rule):
    numbers = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    numbers = numbers[~np.isnan(numbers.astype(np.float32))]
    pairs = [(1, 0), (0.5, 0.5), (3.3, -7.25), (-61.7, 100), (3e4, -6e4), (1e-3, 0.499)]
    wanted = dtype if rule is reference.c8 else np.float32
    multiplier, offset = np.array(pairs).T.astype(wanted)
    values = np.repeat(numbers, len(pairs)).reshape(1, -1, 1, len(pairs))
    tensor = pdkv.CacheTensor(values, int8_multiplier=multiplier, int8_offset=offset)
    copier = kind(pdkv.KVCache([tensor], block_size=len(numbers)), values.size)
    copier.gather(Selection((Cut(0, 0, 1, quantised=True),), [0], 0, len(numbers)))
    assert np.array_equal(copier.staging.view(np.int8), rule(values, multiplier, offset).ravel())


@COPIERS
def test_like_cuts_of_tensors_of_any_sizes_each_get_their_own_numbers(kind):
    random = np.random.default_rng(4)
    for _ in range(20):
        cache, right = quantising_cache(random, [(BF16, reference.c8, True)] * 5)
        cuts = tuple(Cut(number, 1, 1, quantised=True) for number in range(5))
        selection = Selection(cuts, [3], 0, ROWS)
        copier = kind(cache, 5 * ROWS * 32)
        copier.gather(selection)
        assert copier.staging.tobytes() == stream_of([int8 for _, int8 in right], selection)


def test_the_two_rules_differ():
    random = np.random.default_rng(3)
    values, multiplier = random.normal(0, 8, (2, 1000)).astype(BF16)
    zero = BF16.type(0)
    assert (reference.c8(values, multiplier, zero) != reference.fa(values, multiplier, zero)).any()


@COPIERS
def test_only_a_gather_of_a_tensor_with_a_multiplier_may_quantise(kind):
    values = np.ones((BLOCKS, ROWS, 1, 4), np.float16)
    tensors = [pdkv.CacheTensor(values, int8_multiplier=2), values.copy()]
    cache = pdkv.KVCache([tensors], block_size=ROWS)
    copier = kind(cache, 1000)
    with_one, without = (Selection((Cut(at, 0, 1, quantised=True),), [0], 0, 1) for at in (0, 1))
    assert with_one.fits(cache._layout) and not without.fits(cache._layout)
    with pytest.raises(ValueError, match="cannot be quantised"):
        copier.gather(without)
    with pytest.raises(ValueError, match="only a gather"):
        copier.scatter(with_one)
    assert (values == 1).all()


class Counting(Interception):
    def __init__(self):
        super().__init__()
        self.launched = Counter()
        self.indices = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator._schema.is_mutable:
            self.launched[operator.name().removeprefix("aten::").partition(".")[0]] += 1
        if operator is torch.ops.aten.index_put_.default:
            self.indices += len(args[1][0])
        return operator(*args, **kwargs or {})


def test_layers_that_are_alike_share_the_operators_that_convert_them():
    layers = 40
    floats = [
        pdkv.CacheTensor(torch.ones(BLOCKS, ROWS, 2, 64), int8_multiplier=number + 1)
        for number in range(layers)
    ]
    source = OnDevice(pdkv.KVCache([floats], block_size=ROWS), 1 << 20)
    cuts = tuple(Cut(number, 1, 1, quantised=True) for number in range(layers))
    with Counting() as gather:
        source.gather(Selection(cuts, [3, 1, 7], 0, 3 * ROWS))
    once = {"mul": 1, "round_": 1, "clamp_": 1}
    assert gather.launched == {"index_select": layers, "copy_": 2, **once}

    tiled = [torch.zeros(BLOCKS, ROWS, 1, 64, dtype=torch.int8) for _ in range(layers)]
    target = OnDevice(pdkv.KVCache([tiled], block_size=ROWS, layout="NZ"), 1 << 20)
    with Counting() as scatter:
        target.scatter(whole_blocks(target.cache, [5, 0, 2]))
    assert scatter.launched == {"index_put_": layers, "copy_": 2}
    assert scatter.indices == 3 * layers  # one for each block, and not for each lane of each row
