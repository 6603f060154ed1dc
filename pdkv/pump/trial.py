"""Proves a device's copier at start-up, on scratch memory and never on the cache.

The same copies run on the device and on the host, and must give the same bytes. The trial also
times the copier, and warms it up, since an operator may be compiled at its first use.
"""

import math
import time
from typing import Any

import numpy as np

from pdkv import _native
from pdkv.cache.groups import CacheTensor
from pdkv.cache.kv_cache import KVCache
from pdkv.cache.layout import Cut, Selection
from pdkv.errors import PdkvError
from pdkv.plan.cost import CopyCost
from pdkv.pump.places import allocations_of, host_copier
from pdkv.pump.workspace import Workspace
from pdkv.status import Status

_BLOCKS = 16
_ROWS = 4  # in a block
_WIDTHS = 8192, 8192, 8192, 8192, 3  # the bytes in a row of each tensor; 3 cannot move as int32
_REPEATS = 5


class Trial:
    """A small cache on the device, and its twin on the host, which must stay equal."""

    def __init__(self, workspace: Workspace, served: KVCache) -> None:
        self._served = served
        self._workspace = workspace
        random = np.random.default_rng(0)
        shapes = [(_BLOCKS, _ROWS, 1, width) for width in _WIDTHS]
        self._expected = [random.integers(-128, 128, shape, np.int8) for shape in shapes]
        self._expected.append(np.zeros(sum(each.size for each in self._expected), np.int8))
        self._actual = [
            workspace.torch.from_numpy(each.copy()).to(workspace.device) for each in self._expected
        ]
        *tensors, staging = self._expected
        twin = KVCache([tensors], block_size=_ROWS)
        self._on_host = host_copier(twin, staging)
        self._on_device = self._new_copier()
        (self._cuts,) = twin._layout.whole_tensors.values()

    def _new_copier(self) -> _native.Copier:
        *tensors, staging = self._actual
        return self._workspace.copier(KVCache([tensors], block_size=_ROWS), staging)

    def _blocks(self, blocks: list[int]) -> Selection:
        return Selection(self._cuts, blocks, 0, len(blocks) * _ROWS)

    def check_copies(self) -> None:
        try:
            for copier in (self._on_host, self._on_device):
                copier.copy(self._blocks([5, 0, 9]), 0, gather=True)
                copier.copy(self._blocks([2, 15, 7]), 0, gather=False)
                copier.zero([self._blocks([9, 3])])
            sample = [self._blocks([7])]
            fetches_rightly = self._on_device.fetch(sample) == self._on_host.fetch(sample)
        except OSError as error:
            raise _unusable(error.strerror or str(error)) from error
        for expected, actual in zip(self._expected, self._actual, strict=True):
            if not np.array_equal(expected, actual.cpu().numpy()):
                raise _unusable("a gather, a scatter or zeroing gave wrong bytes")
        if not fetches_rightly:
            raise _unusable("a copy to the host gave wrong bytes")

    def digest_fault(self) -> str:
        """Why the device's digests cannot be used, or "" if they equal the host's.

        A digest needs products that wrap around. If they saturated, different bytes would get the
        same digest, and `verify` would pass a wrong wave.
        """
        everything = self._blocks(list(range(_BLOCKS)))
        try:
            right = self._new_copier().digest(everything) == self._on_host.digest(everything)
        except OSError as error:
            return f"verify needs operators that this device lacks: {error.strerror}"
        return "" if right else "verify needs a device whose int64 arithmetic wraps around"

    def cost(self) -> CopyCost:
        """What a copy costs the host. The device's own time is learnt later, from whole waves."""
        one = self._seconds(tensors=1)
        four = self._seconds(tensors=4)
        per_operator = max(0.0, four - one) / 3
        operators_per_tensor = len(allocations_of(self._served)) / len(self._served._placed)
        return CopyCost(
            per_range=max(0.0, one - per_operator),
            per_tensor=per_operator * operators_per_tensor,
            beside_the_link=True,
        )

    def _seconds(self, tensors: int) -> float:
        """The time to copy one row of so many tensors: the mean of a gather and a scatter."""
        selection = Selection(self._cuts[:tensors], blocks=[1], first=0, count=1)
        best = math.inf
        for _ in range(_REPEATS):
            started = time.perf_counter()
            self._on_device.copy(selection, 0, gather=True)
            self._on_device.copy(selection, 0, gather=False)
            best = min(best, (time.perf_counter() - started) / 2)
        return best


def check_conversions(workspace: Workspace, served: KVCache) -> None:
    """Prove each conversion that the served cache may need, and no other."""
    kinds: set[tuple[str, str, str | None]] = set()
    for tensor, quantiser in zip(
        served._layout.tensors, served._quantisers.of_tensors, strict=True
    ):
        if tensor.lanes > 1:
            kinds.add(("NZ", "float16", None))
        if quantiser and tensor.can_be_quantised:
            kinds.add(("NHD", tensor.dtype, quantiser.arithmetic))
    for order, dtype, arithmetic in kinds:
        what = f"quantising {dtype}" if arithmetic else "a copy in the NZ order"
        try:
            right = _converts_rightly(workspace, order, dtype, arithmetic)
        except OSError as error:
            raise _unusable(f"{what}: {error.strerror or error}") from error
        if not right:
            raise _unusable(f"{what} gave wrong bytes")


def _converts_rightly(workspace: Workspace, order: str, dtype: str, arithmetic: str | None) -> bool:
    torch = workspace.torch
    random = np.random.default_rng(0)
    values = 64
    head_counts = 2, 2, 3  # so that some tensors can share an operator, and some cannot

    def numbers(kind: str, spread: float, *shape: int) -> Any:
        return torch.from_numpy(random.normal(0, spread, shape)).to(getattr(torch, kind))

    def quantising(heads: int) -> dict[str, Any]:
        """Some products are then clamped, and some lie halfway between two integers."""
        if not arithmetic:
            return {}
        return {
            "int8_multiplier": numbers(arithmetic, 8, heads, values),
            "int8_offset": numbers(arithmetic, 2, heads, values),
        }

    def cache_of(tensors: list[Any]) -> KVCache:
        layers = [
            CacheTensor(tensor, heads=range(heads), **rule)
            for tensor, heads, rule in zip(tensors, head_counts, rules, strict=True)
        ]
        return KVCache(layers, block_size=_ROWS, layout=order)

    rules = [quantising(heads) for heads in head_counts]
    expected = [numbers(dtype, 8, _BLOCKS, _ROWS, heads, values) for heads in head_counts]
    expected.append(torch.from_numpy(np.zeros(expected[-1].nbytes, np.int8)))  # for staging
    actual = [each.clone().to(workspace.device) for each in expected]
    twin, cache = cache_of(expected[:-1]), cache_of(actual[:-1])
    cuts = tuple(Cut(at, 0, 2, quantised=bool(arithmetic)) for at in range(len(head_counts)))
    for copier in (host_copier(twin, expected[-1]), workspace.copier(cache, actual[-1])):
        copier.copy(Selection(cuts, [5, 0, 9], 0, 3 * _ROWS), 0, gather=True)
        if not arithmetic:
            copier.copy(Selection(cuts, [2, 15], 0, 2 * _ROWS), 0, gather=False)
    return all(torch.equal(one, other.cpu()) for one, other in zip(expected, actual, strict=True))


def _unusable(why: str) -> PdkvError:
    return PdkvError(
        f"this device cannot make pdkv's copies ({why}); `pdkv doctor` checks this host",
        status=Status.COPY_CACHE_FAILED,
    )
