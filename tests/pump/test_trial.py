import time

import pytest

from tests.pump import stand_in_npu
from tests.sides import Decode, Prompt

SHAPE = {"layers": 4, "num_blocks": 256, "head_dim": 64}


@pytest.mark.filterwarnings("ignore:.*not aligned to 2 MiB")
@pytest.mark.parametrize(("delay", "way"), [(0, "staged"), (0.1, "direct")])
def test_the_planner_goes_by_what_the_device_s_copies_were_found_to_cost(
    keep, monkeypatch, delay, way
):
    def slow_upload(name, _):
        if name == "aten::copy_":
            time.sleep(delay)

    npu = stand_in_npu.install(monkeypatch)
    prompt = keep(Prompt(SHAPE))
    npu.on_launch = slow_upload
    # The direct reads lose 64 ms in all, and the slow gather and scatter take more.
    decode = keep(Decode(SHAPE, read_cost="80us", policy={"wave_blocks": None}))
    assert decode.load(prompt.put("req", range(0, 200, 2), 400), into=list(range(100))).ok
    assert decode.stats()["waves"] == {way: 1}
