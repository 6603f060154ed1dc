import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pdkv
from pdkv.cache.copier import NativeCopier, TorchCopier
from pdkv.cache.layout import Cut, Selection

BLOCKS, SIZE, HEADS = 6, 4, 3


def make(form, dtype):
    """A cache of random bytes, and the buffer under it."""
    raw = torch.randint(
        0, 256, (BLOCKS, 2 * SIZE * HEADS * 16 + 32), generator=torch.manual_seed(1)
    )
    raw = raw.to(torch.uint8)
    values = raw[:, :-32].view(dtype)
    inner = (SIZE, HEADS) if form == "NHD" else (HEADS, SIZE)
    paged = values.unflatten(1, (2, *inner, -1))
    return pdkv.KVCache([(paged[:, 0], paged[:, 1])], block_size=SIZE, layout=form), raw


@st.composite
def selections(draw, rows):
    blocks = draw(st.permutations(range(BLOCKS)))[: draw(st.integers(1, BLOCKS))]
    first = draw(st.integers(0, len(blocks) * rows - 1))
    count = draw(st.integers(1, len(blocks) * rows - first))
    cuts = []
    for tensor in draw(st.permutations(range(2))):
        head = draw(st.integers(0, HEADS - 1))
        cuts.append(Cut(tensor, head, draw(st.integers(1, HEADS - head))))
    return Selection(tuple(cuts), blocks, first, count)


@pytest.mark.parametrize("form", ["NHD", "HND", "packed"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float32])
@settings(max_examples=25, deadline=None, derandomize=True)
@given(data=st.data())
def test_the_torch_form_moves_the_same_bytes_as_the_native_form(form, dtype, data):
    with torch.inference_mode():  # as in an engine
        (native_cache, native_raw), (torch_cache, torch_raw) = make(form, dtype), make(form, dtype)
    native, torched, before = (
        NativeCopier(native_cache),
        TorchCopier(torch_cache),
        torch_raw.clone(),
    )
    selection = data.draw(selections(native_cache._layout.rows))
    size = selection.nbytes(native_cache._layout)

    native_slot, torch_slot = np.zeros(size + 8, np.uint8), torch.zeros(size + 8, dtype=torch.uint8)
    native.copy(selection, native_slot, gather=True)
    torched.copy(selection, torch_slot, gather=True)
    assert np.array_equal(native_slot, torch_slot.numpy())

    native.copy(selection, ~native_slot, gather=False)
    torched.copy(selection, ~torch_slot, gather=False)
    assert torch.equal(native_raw, torch_raw)
    assert (torch_raw != before).sum() == size

    native.zero(selection.blocks)
    torched.zero(selection.blocks)
    before[selection.blocks, :-32] = 0
    assert torch.equal(native_raw, before)
    assert torch.equal(torch_raw, before)
