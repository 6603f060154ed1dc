"""Which engines of a data-parallel pool a monitor fronts, and where each listens."""

import math
from collections import Counter
from collections.abc import Sequence

from pdkv.errors import InvalidArgumentError
from pdkv.settings.parse import Address, parse_address, parse_int


def slice_of(
    agents: Sequence[str], size: int, start: int | None = None, count: int | None = None
) -> dict[int, Address]:
    """The addresses of `count` engines from number `start` on, in a pool of `size`, by number.

    `agents` has either the address of the pool's engine 0, or one address for each of these
    engines.
    """
    addresses = [parse_address("--agent", agent) for agent in agents]
    if count is None and len(addresses) > 1:
        count = len(addresses)
    numbers = _numbers(size, start, count)
    if len(addresses) == 1:
        # This raises if the last port is out of range, before a vast pool is gone through.
        addresses[0].for_engine(numbers[-1])
        return {number: addresses[0].for_engine(number) for number in numbers}
    if len(addresses) != count:
        raise InvalidArgumentError(
            f"--agent is given {len(addresses)} times for {count} engines; "
            "give it once for each engine, or once with the port of engine 0"
        )
    ((address, times),) = Counter(addresses).most_common(1)
    if times > 1:
        raise InvalidArgumentError(
            f"--agent names {address} {times} times; each engine has a port of its own"
        )
    return dict(zip(numbers, addresses, strict=True))


def _numbers(size: int, start: int | None, count: int | None) -> range:
    size = parse_int("--data-parallel-size", size, 1, math.inf)  # the ports bound it later
    first = 0 if start is None else parse_int("--engine-start-index", start)
    if first >= size:
        raise InvalidArgumentError(
            f"--engine-start-index is {first}, but a pool of {size} has engines 0 to {size - 1}"
        )
    count = size - first if count is None else parse_int("--engine-count", count, 1)
    if start is None and count != size:
        raise InvalidArgumentError(
            f"with no --engine-start-index the monitor fronts the whole pool, so the count of "
            f"engines ({count}) must equal --data-parallel-size ({size})"
        )
    if first + count > size:
        raise InvalidArgumentError(
            f"engines [{first}, {first + count}) are not all inside a pool of {size}; from "
            f"--engine-start-index {first} there is room for {size - first}, not {count}"
        )
    return range(first, first + count)
