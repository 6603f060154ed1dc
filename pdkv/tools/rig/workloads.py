"""What is pulled: the shapes of real models' caches, and the ways that a side can hold them."""

import contextlib
import math
import mmap
import random
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

import pdkv
from pdkv.tools.rig.pattern import PatternedCache

ITEM_BYTES = 2  # every workload is float16
MOST_RANKS = 64  # each is a process
_HUGE_PAGE_BYTES = 2 << 20

Count = Annotated[int, Meta(ge=1)]  # msgspec checks this in a request from another host


class Workload(Struct, frozen=True):
    """The cache of one model, and the size of a pull from it.

    A layer has a tensor for each of `head_dims`. The cache has `pool_blocks` blocks, and one pull
    moves `pull_blocks` of them.
    """

    name: str
    layers: Count
    kv_heads: Count
    head_dims: tuple[Count, ...]
    block_size: Count
    pool_blocks: Count
    pull_blocks: Count

    @property
    def tokens(self) -> int:
        return self.pull_blocks * self.block_size

    @property
    def page_bytes(self) -> list[int]:
        """The size of one block of each tensor."""
        row = self.block_size * self.kv_heads * ITEM_BYTES
        return [row * dim for dim in self.head_dims] * self.layers

    @property
    def pull_bytes(self) -> int:
        return self.pull_blocks * sum(self.page_bytes)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("llama8b", 32, 8, (128, 128), 16, 512, 128),  # Llama 3 8B on one device
        Workload("tp8-small", 80, 1, (128, 128), 16, 1024, 256),  # a 70B model, one rank of eight
        Workload("mla", 61, 1, (512, 64), 128, 128, 32),  # DeepSeek-V3: latent and rope
        Workload("tiny", 30, 3, (64, 64), 16, 1024, 1),  # SmolLM2-135M, one block
    )
}


class Arrangement(Struct, frozen=True):
    """How one side lays out and shards a workload. `block_size` overrides the workload's."""

    order: str = "NHD"
    block_size: Count | None = None
    tp: Annotated[int, Meta(ge=1, le=MOST_RANKS)] = 1

    def __str__(self) -> str:
        block = f",block={self.block_size}" if self.block_size else ""
        return f"{self.order}{block},tp={self.tp}"


class Side(Struct, frozen=True):
    """The cache of the prompt side or the decode side.

    A `shared` cache comes from `KVCache.allocate`, so a peer on this host can map it. Any other
    is in private memory, as an engine's own tensors are.
    """

    workload: Workload
    arrangement: Arrangement = Arrangement()
    shared: bool = True

    @property
    def block_size(self) -> int:
        return self.arrangement.block_size or self.workload.block_size

    @property
    def num_blocks(self) -> int:
        return math.ceil(self.workload.pool_blocks * self.workload.block_size / self.block_size)

    @property
    def pull_blocks(self) -> int:
        return math.ceil(self.workload.tokens / self.block_size)

    def heads(self, rank: int) -> range:
        """The heads that a rank holds. With more ranks than heads, some ranks hold the same one."""
        heads, tp = self.workload.kv_heads, self.arrangement.tp
        first = rank * heads // tp
        return range(first, max(first + 1, (rank + 1) * heads // tp))

    def allocate(
        self, *, rank: int = 0, world_size: int = 1, device: str | None = None
    ) -> PatternedCache:
        """One rank's cache, zeroed: NumPy arrays, or torch tensors on `device`."""
        work, order = self.workload, self.arrangement.order
        heads = self.heads(rank)
        shard = pdkv.Shard(rank=rank, world_size=world_size, heads=heads)
        if self.shared or device:
            cache = pdkv.KVCache.allocate(
                layers=work.layers,
                num_blocks=self.num_blocks,
                block_size=self.block_size,
                kv_heads=len(heads),
                head_dim=work.head_dims,
                layout=order,
                shard=shard,
                device=device,
            )
        else:
            if order == "NHD":
                outer = (self.num_blocks, self.block_size, len(heads))
            else:
                outer = (self.num_blocks, len(heads), self.block_size)
            layers = _private_layers(work.layers, [(*outer, dim) for dim in work.head_dims])
            cache = pdkv.KVCache(layers, block_size=self.block_size, layout=order, shard=shard)
        return PatternedCache(cache, order)

    def walk(self, seed: int) -> Iterator[list[int]]:
        """An endless series of scattered block lists, one for each pull.

        Each lap visits the whole cache, so that no CPU cache helps. Each lap has a new order, so
        that bytes left by an earlier pull fail the check.
        """
        generator = random.Random(seed)
        count = self.pull_blocks
        while True:
            order = generator.sample(range(self.num_blocks), self.num_blocks)
            for at in range(0, len(order) - count + 1, count):
                yield order[at : at + count]


def routes(source: Side, destination: Side) -> Iterator[tuple[list[int], list[int]]]:
    """An endless series of (source blocks, destination blocks), one for each pull."""
    return zip(source.walk(1), destination.walk(2), strict=True)


def _private_layers(count: int, shapes: Sequence[tuple[int, ...]]) -> list[tuple[Any, ...]]:
    """Tensors that no peer can map, on the kernel's huge pages if it has them."""
    sizes = [math.prod(shape) * ITEM_BYTES for shape in shapes]
    total = count * sum(sizes)
    try:
        memory = mmap.mmap(-1, total + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot map {total} bytes ({error})") from None
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    flat = np.frombuffer(memory, np.uint8)
    flat[:: mmap.PAGESIZE] = 0  # so that no pull pays for page faults
    offset = -flat.ctypes.data % _HUGE_PAGE_BYTES
    layers = []
    for _ in range(count):
        layer = []
        for shape, size in zip(shapes, sizes, strict=True):
            layer.append(flat[offset : offset + size].view(np.float16).reshape(shape))
            offset += size
        layers.append(tuple(layer))
    return layers
