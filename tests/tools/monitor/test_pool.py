import pytest

import pdkv
from pdkv.tools.monitor.pool import slice_of

BASE = ["127.0.0.1:7000"]
TWO = ["127.0.0.1:7000", "127.0.0.2:9"]


@pytest.mark.parametrize(
    ("arguments", "ports"),
    [
        ((BASE, 1), {0: 7000}),
        ((BASE, 3), {0: 7000, 1: 7001, 2: 7002}),
        ((BASE, 2, None, 2), {0: 7000, 1: 7001}),
        ((BASE, 8, 0, 2), {0: 7000, 1: 7001}),
        ((BASE, 8, 6), {6: 7006, 7: 7007}),
        ((BASE, 8, 7, 1), {7: 7007}),
        ((["127.0.0.1:65534"], 10**30, 1, 1), {1: 65535}),
        ((TWO, 2), {0: 7000, 1: 9}),
        ((TWO, 8, 3), {3: 7000, 4: 9}),
    ],
)
def test_a_slice_gives_each_engine_its_port(arguments, ports):
    assert {rank: address.port for rank, address in slice_of(*arguments).items()} == ports


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((BASE, 0), "--data-parallel-size must be a whole number, at least 1, not 0"),
        ((BASE, -2), "at least 1, not -2"),
        ((BASE, 4, 0, 0), "--engine-count must be a whole number, at least 1, not 0"),
        ((BASE, 4, -1, 1), "--engine-start-index must be a whole number, at least 0, not -1"),
        ((BASE, 4, 4), "is 4, but a pool of 4 has engines 0 to 3"),
        ((BASE, 4, 2, 3), "engines [2, 5) are not all inside a pool of 4"),
        ((BASE, 4, None, 2), "engines (2) must equal --data-parallel-size (4)"),
        ((BASE, 4, None, 5), "engines (5) must equal --data-parallel-size (4)"),
        ((["127.0.0.1:65535"], 2), "65535 + 1 = 65536, past 65535"),
        ((BASE, 10**30), f"engine {10**30 - 1} would listen on port 7000 +"),
        ((["127.0.0.1:0"], 1), "a port from 1 to 65535, not '127.0.0.1:0'"),
        ((["127.0.0.1:-1"], 1), "a port from 1 to 65535"),
        ((["127.0.0.1:65536"], 1), "a port from 1 to 65535"),
        ((TWO, 4), "engines (2) must equal --data-parallel-size (4)"),
        ((TWO, 4, 0, 3), "--agent is given 2 times for 3 engines"),
        ((TWO, 4, 3), "engines [3, 5) are not all inside a pool of 4"),
        ((BASE * 2, 2), "--agent names 127.0.0.1:7000 2 times"),
    ],
)
def test_a_bad_slice_is_refused_with_its_numbers(arguments, words):
    with pytest.raises(pdkv.InvalidArgumentError) as refusal:
        slice_of(*arguments)
    assert words in str(refusal.value)
