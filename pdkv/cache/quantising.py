"""The numbers by which a cache's floats become int8, for a reader whose cache is quantised.

Both sides give them: the side with floats so that it can quantise as it gathers, and the side with
int8 to say what its values mean. The numbers never travel. Each side's layout has a digest of them
for each head, and a reader takes no head whose digest differs from its own.
"""

import hashlib
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pdkv.cache.layout import FLOATS, TensorLayout
from pdkv.cache.placed import Placed
from pdkv.errors import InvalidArgumentError

Numbers = NDArray[np.float32]


class Quantiser(NamedTuple):
    """One tensor's numbers, as [2, head, value]: the multipliers, and then the offsets."""

    numbers: Numbers
    arithmetic: str  # the one of FLOATS in which the product and the sum are rounded

    @property
    def digests(self) -> tuple[int, ...]:
        heads = self.numbers.swapaxes(0, 1)
        hashes = [hashlib.blake2b(head.tobytes(), digest_size=7) for head in heads]
        return tuple(int.from_bytes(each.digest(), "little") for each in hashes)


class Quantisers(NamedTuple):
    """Each tensor's quantiser, or None. Their numbers are views of `table`, in the same order."""

    table: Numbers
    of_tensors: list[Quantiser | None]


def read_quantisers(placed: Sequence[Placed], tensors: Sequence[TensorLayout]) -> Quantisers:
    found = [_read(tensor, layout) for tensor, layout in zip(placed, tensors, strict=True)]
    table = np.empty(sum(each.numbers.size for each in found if each), np.float32)
    start = 0
    for number, each in enumerate(found):
        if each:
            view = table[start : start + each.numbers.size].reshape(each.numbers.shape)
            view[:] = each.numbers
            found[number] = Quantiser(view, each.arithmetic)
            start += view.size
    return Quantisers(table, found)


def _read(tensor: Placed, layout: TensorLayout) -> Quantiser | None:
    given = tensor.given
    if given.int8_multiplier is None:
        return None
    if layout.dtype not in (*FLOATS, "int8"):
        raise InvalidArgumentError(
            f"{tensor} has an int8_multiplier, so it must be int8 or one of {', '.join(FLOATS)}; "
            f"it is {layout.dtype}"
        )
    if layout.tiling.opaque:
        raise InvalidArgumentError(
            f"{tensor} has an int8_multiplier, but pdkv cannot tell its values apart in the "
            f"packing {layout.tiling.order!r}"
        )
    shape = layout.heads, math.prod(layout.head_shape)
    offset = 0.0 if given.int8_offset is None else given.int8_offset
    multipliers = _numbers(f"the int8_multiplier of {tensor}", given.int8_multiplier, shape)
    offsets = _numbers(f"the int8_offset of {tensor}", offset, shape)
    # As in torch, operands of the tensor's own dtype keep the arithmetic in that dtype.
    operands = [each for each in (given.int8_multiplier, given.int8_offset) if each is not None]
    dtypes = {str(getattr(each, "dtype", "")).removeprefix("torch.") for each in operands}
    narrow = dtypes == {layout.dtype} and layout.dtype in FLOATS
    return Quantiser(np.stack([multipliers, offsets]), layout.dtype if narrow else "float32")


def _numbers(name: str, given: Any, shape: tuple[int, int]) -> Numbers:
    torch = sys.modules.get("torch")
    if torch and isinstance(given, torch.Tensor):
        given = given.detach().cpu().float()
    try:
        numbers = np.broadcast_to(np.asarray(given, np.float32), shape)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidArgumentError(
            f"{name} must be numbers that broadcast to [heads, values in a head], which is "
            f"{list(shape)}: {error}"
        ) from None
    if not np.isfinite(numbers).all():
        raise InvalidArgumentError(f"{name} has a number that is not finite")
    return numbers + np.float32(0)  # which makes -0.0 equal to 0.0 in a digest too
