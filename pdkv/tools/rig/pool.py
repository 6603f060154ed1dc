"""A cache in which every word says where on the prompt side it came from."""

import contextlib
import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pdkv
from pdkv.cache.memory import ALIGNMENT, memory_of, torch_for
from pdkv.tools.rig.workloads import ITEM_BYTES, Side

_ODD = np.uint64(0x9E3779B97F4A7C15)  # multiplying by it spreads a count over all eight bytes


class Pool:
    """One device's cache, zeroed. `raw` has each tensor as bytes, in NumPy or on `device`."""

    def __init__(
        self, side: Side, *, rank: int = 0, world_size: int = 1, device: str | None = None
    ) -> None:
        work, order = side.workload, side.arrangement.order
        self.side = side
        self._heads = heads = side.heads(rank)
        self._torch = torch_for(device) if device else None
        shard = pdkv.Shard(rank=rank, world_size=world_size, heads=heads)
        if side.shared or device:
            self.cache = pdkv.KVCache.allocate(
                layers=work.layers,
                num_blocks=side.num_blocks,
                block_size=side.block_size,
                kv_heads=len(heads),
                head_dim=work.head_dims,
                layout=order,
                shard=shard,
                device=device,
            )
        else:
            inner = (side.block_size, len(heads))[:: 1 if order == "NHD" else -1]
            shapes = [(side.num_blocks, *inner, dim) for dim in work.head_dims]
            layers = _private_layers(work.layers, shapes)
            self.cache = pdkv.KVCache(layers, block_size=side.block_size, layout=order, shard=shard)
        uint8 = (self._torch or np).uint8
        self.raw: list[Any] = [each.view(uint8) for layer in self.cache.tensors for each in layer]
        self.addresses = [memory_of("a tensor", each).address for each in self.raw]
        self.page_bytes = [math.prod(each.shape[1:]) for each in self.raw]

    def _pattern(self, number: int, slots: NDArray[Any]) -> NDArray[np.uint64]:
        """Tensor `number` at the prompt side's token slots, as [slot, head, word]."""
        rows = (number << 48) + (slots[:, None] << 24) + (np.array(self._heads) << 12)
        words = np.arange(1, self.raw[number].shape[3] // 8 + 1, dtype=np.uint64)
        return np.asarray((rows.astype(np.uint64) * _ODD)[:, :, None] + words * _ODD)

    def _reorder(self, blocks: NDArray[Any]) -> NDArray[Any]:
        """From [block, token, head, ...] to the cache's own order, or back."""
        return blocks if self.side.arrangement.order == "NHD" else blocks.swapaxes(1, 2)

    def fill(self) -> "Pool":
        """Stand in for a prefill of every block."""
        blocks, size = self.side.num_blocks, self.side.block_size
        for number, raw in enumerate(self.raw):
            words = self._pattern(number, np.arange(blocks * size))
            values = self._reorder(words.reshape(blocks, size, len(self._heads), -1).view(np.uint8))
            if self._torch:
                raw.copy_(self._torch.from_numpy(np.ascontiguousarray(values)))
            else:
                raw[...] = values
        if self._torch and self.cache.device != "cpu":
            self._torch.npu.synchronize(self.cache.device)
        return self

    def check(self, source: Side, src: Sequence[int], dst: Sequence[int], tokens: int) -> int:
        """Raise unless `dst` has the first tokens of the source's `src`. Gives the bytes read."""
        block, within = np.divmod(np.arange(tokens), source.block_size)
        slots, checked = np.array(src)[block] * source.block_size + within, 0
        for number, raw in enumerate(self.raw if tokens else ()):
            taken = raw[list(dst)].cpu().numpy() if self._torch else raw[list(dst)]
            words = self._reorder(taken.view(np.uint64))
            found = words.reshape(-1, *words.shape[2:])[:tokens]
            wrong = found != self._pattern(number, slots)
            if wrong.any():
                token = int(np.argwhere(wrong)[0][0])
                raise pdkv.PdkvError(
                    f"wrong bytes arrived: token {token} of tensor {number}, in block "
                    f"{dst[token // self.side.block_size]}, is not what the prompt side holds"
                )
            checked += found.nbytes
        return checked


def _private_layers(count: int, shapes: Sequence[tuple[int, ...]]) -> list[tuple[Any, ...]]:
    """Tensors that no peer can map, on huge pages where the kernel has them, all touched."""
    sizes = [math.prod(shape) * ITEM_BYTES for shape in shapes]
    try:
        memory = mmap.mmap(-1, count * sum(sizes) + ALIGNMENT, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot map {count * sum(sizes)} bytes ({error})") from None
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    flat = np.frombuffer(memory, np.uint8)
    flat[:: mmap.PAGESIZE] = 0
    aligned = flat[-flat.ctypes.data % ALIGNMENT :][: count * sum(sizes)]
    return [
        tuple(
            part.view(np.float16).reshape(shape)
            for part, shape in zip(np.split(layer, np.cumsum(sizes)[:-1]), shapes, strict=True)
        )
        for layer in np.split(aligned, count)
    ]
