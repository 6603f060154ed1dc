"""What is pulled: the shapes of real models' caches, and the ways that a side can hold them."""

import random
from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct

from pdkv.cache.layout import TOKEN_ORDERS
from pdkv.settings.parse import invalid, parse_int

ITEM_BYTES = 2  # every workload is float16
MOST_RANKS = 64  # each is a process

Count = Annotated[int, Meta(ge=1)]  # checked where it comes from another host


class Workload(Struct, frozen=True):
    """A layer has a tensor for each of `head_dims`. One pull takes `pull_blocks` of the pool."""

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
    """How one side holds a workload. With no `block_size`, it has the workload's own."""

    order: str = "NHD"
    block_size: Count | None = None
    tp: Annotated[int, Meta(ge=1, le=MOST_RANKS)] = 1

    @classmethod
    def parse(cls, name: str, text: str) -> "Arrangement":
        """From words such as `HND,block=32,tp=2`."""
        order, numbers = "NHD", {}
        for word in filter(None, map(str.strip, text.split(","))):
            key, _, value = (part.strip() for part in word.partition("="))
            if word.upper() in TOKEN_ORDERS:
                order = word.upper()
            elif key.lower() in ("block", "tp"):
                numbers[key.lower()] = parse_int(f"{key} in {name}", value, 1)
            else:
                raise invalid(name, text, "some of NHD or HND, block=N and tp=N, with commas")
        if numbers.get("tp", 1) > MOST_RANKS:
            raise invalid(f"tp in {name}", numbers["tp"], f"at most {MOST_RANKS}")
        return cls(order, numbers.get("block"), numbers.get("tp", 1))

    def __str__(self) -> str:
        block = f",block={self.block_size}" if self.block_size else ""
        return f"{self.order}{block},tp={self.tp}"


class Side(Struct, frozen=True):
    """One side's cache: from `KVCache.allocate` if `shared`, else in the engine's own memory."""

    workload: Workload
    arrangement: Arrangement = Arrangement()
    shared: bool = True

    @property
    def block_size(self) -> int:
        return self.arrangement.block_size or self.workload.block_size

    @property
    def num_blocks(self) -> int:
        return -(-self.workload.pool_blocks * self.workload.block_size // self.block_size)

    def heads(self, rank: int) -> range:
        """Where there are more ranks than heads, some are replicas."""
        heads, tp = self.workload.kv_heads, self.arrangement.tp
        first = rank * heads // tp
        return range(first, max(first + 1, (rank + 1) * heads // tp))

    def walk(self, seed: int) -> Iterator[list[int]]:
        """The scattered blocks of each pull, for ever.

        Each pass visits the whole pool, so that no CPU cache helps, and in a new order, so that
        bytes left by an earlier pull fail the check.
        """
        generator, count = random.Random(seed), -(-self.workload.tokens // self.block_size)
        while True:
            order = generator.sample(range(self.num_blocks), self.num_blocks)
            for at in range(0, len(order) - count + 1, count):
                yield order[at : at + count]
