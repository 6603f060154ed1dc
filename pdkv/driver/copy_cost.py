"""Times the device's copier at start-up, on scratch memory and never on the cache."""

import math
import time

from pdkv.cache.kv_cache import KVCache
from pdkv.cache.layout import Selection
from pdkv.cache.memory import allocate_bytes
from pdkv.cache.torch_copier import TorchCopier
from pdkv.core.planning.cost import CopyCost

_MOST_BYTES = 16 << 20
_ALLOCATIONS = 4
_REPEATS = 4  # the first of which may compile the operator


def measure_copies(cache: KVCache, range_bytes: int) -> CopyCost:
    """The scratch cache has blocks of the real one's size, in a few allocations of its own."""
    layout, device = cache._layout, cache.device
    page = layout.block_bytes // len(layout.tensors)
    page += -page % 4
    count = max(2, min(range_bytes, _MOST_BYTES) // (_ALLOCATIONS * page))
    tensors = [
        allocate_bytes(count * page, device).view(count, 1, page) for _ in range(_ALLOCATIONS)
    ]
    scratch = KVCache([tensors], block_size=1)
    copier, (cuts,) = TorchCopier(scratch), scratch._layout.whole_tensors.values()
    staging = allocate_bytes(_ALLOCATIONS * count * page, device)

    def seconds(allocations: int, blocks: int) -> float:
        """Of one copy: the mean of a gather and a scatter."""
        selection = Selection(cuts[:allocations], list(reversed(range(blocks))), 0, blocks)
        best = math.inf
        for _ in range(_REPEATS):
            started = time.perf_counter()
            copier.copy(selection, staging, gather=True)
            copier.copy(selection, staging, gather=False)
            best = min(best, (time.perf_counter() - started) / 2)
        return best

    one, several, full = seconds(1, 1), seconds(_ALLOCATIONS, 1), seconds(_ALLOCATIONS, count)
    per_allocation = max(0.0, several - one) / (_ALLOCATIONS - 1)
    # Where a copy is all fixed cost, the difference may be lost in noise.
    rate = _ALLOCATIONS * (count - 1) * page / max(full - several, full / 20)
    allocations = len({each.memory.allocation for each in cache._placed})
    per_tensor = per_allocation * allocations / len(layout.tensors)
    return CopyCost(rate, max(one - per_allocation, one / 2), per_tensor)
