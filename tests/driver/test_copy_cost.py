import time

import pytest
from pdkv.cache.torch_copier import TorchCopier

from tests.engines import UNTOUCHED, filled_with
from tests.sides import Decode, Prompt

SHAPE = {"layers": 4, "num_blocks": 256, "head_dim": 64}


@pytest.mark.parametrize(("delay", "way"), [(0, "staged"), (0.1, "direct")])
def test_the_planner_goes_by_what_the_device_s_copies_were_found_to_cost(
    keep, monkeypatch, delay, way
):
    def copy(copier, selection, slot, *, gather):
        copied.add(copier._cache)
        time.sleep(delay)
        real(copier, selection, slot, gather=gather)

    copied, real, prompt = set(), TorchCopier.copy, keep(Prompt(SHAPE))
    monkeypatch.setenv("PDKV_SIM_COPIER", "torch")
    monkeypatch.setattr(TorchCopier, "copy", copy)
    decode = keep(Decode(SHAPE, read_cost="200us", policy={"wave_blocks": None}))
    assert copied and decode.cache not in copied
    assert filled_with(decode.cache, range(256), UNTOUCHED)
    assert decode.load(prompt.put("req", range(0, 200, 2), 400), into=list(range(100))).ok
    assert decode.stats()["waves"] == {way: 1}
