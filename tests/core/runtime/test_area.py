"""No two ranges of a staging area share a byte, whatever their sizes."""

import random

import pytest
from pdkv.core.runtime.area import Area

from pdkv.core.planning.pages import PARTS, AreaSize
from pdkv.core.runtime.kernel import Kernel


@pytest.mark.parametrize("staging_bytes", [1024, 5700, 8 << 20, 3_000_000])
def test_ranges_never_overlap_and_all_the_parts_come_free(staging_bytes):
    dice, size = random.Random(staging_bytes), AreaSize.of(staging_bytes)
    area, held = Area(Kernel(0), size), {}
    for _ in range(5000):
        if held and dice.random() < 0.45:
            area.give(offset := dice.choice(list(held)))
            del held[offset]
            continue
        nbytes = dice.randint(1, size.part_bytes)
        offset = area.lend(nbytes)
        if offset is not None:
            assert offset % size.page_bytes == 0 and 0 <= offset <= size.nbytes - nbytes
            assert all(offset + nbytes <= at or end <= offset for at, end in held.items())
            held[offset] = offset + nbytes
    for offset in held:
        area.give(offset)
    assert not area.used and None not in [area.lend(size.part_bytes) for _ in range(PARTS)]
