"""KVCache: one device's paged KV tensors."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from pdkv.cache.groups import CacheGroup, CacheTensor, parse_order
from pdkv.cache.layout import Shard
from pdkv.cache.memory import allocate_tensors, memory_of, parse_dtype
from pdkv.cache.placed import Placed
from pdkv.cache.survey import survey
from pdkv.errors import InvalidArgumentError
from pdkv.settings import limits
from pdkv.settings.parse import invalid, parse_int


class KVCache:
    """Wraps an engine's tensors, torch or NumPy, without copying them.

    `tensors` is a list of layers, or a mapping from each layer's name in the whole model. A layer
    is a tuple of tensors with blocks on axis 0. `layout` is the order inside a block: "NHD",
    "HND", Ascend's "NZ", or the name of an opaque packing, which is never cut by token. `model` is
    a fingerprint: two sides that both give one must agree.
    """

    tensors: Any
    shard: Shard

    def __init__(
        self,
        tensors: Sequence[Any] | Mapping[str, Any],
        *,
        block_size: int,
        layout: str = "NHD",
        shard: Shard | None = None,
        model: str | None = None,
    ) -> None:
        if not isinstance(tensors, Mapping | list | tuple) or not tensors:
            raise invalid("tensors", type(tensors), "a list or a mapping of at least one layer")
        self.tensors = tensors
        layers: Any = tensors if isinstance(tensors, Mapping) else dict(enumerate(tensors))
        group = CacheGroup(layers, block_size=block_size, layout=layout)
        self._survey([group], shard, model, of_groups=False)

    @classmethod
    def of_groups(
        cls,
        groups: Sequence[CacheGroup],
        *,
        shard: Shard | None = None,
        model: str | None = None,
    ) -> "KVCache":
        """A cache with a block table for each group. Groups may be views of the same memory."""
        if not isinstance(groups, list | tuple) or not all(
            isinstance(group, CacheGroup) for group in groups
        ):
            raise invalid("groups", groups, "a list of pdkv.CacheGroup")
        cache = cls.__new__(cls)
        cache.tensors = {name: layer for group in groups for name, layer in group.layers.items()}
        if not cache.tensors:
            raise InvalidArgumentError("groups= has no layer")
        cache._survey(groups, shard, model, of_groups=True)
        return cache

    def _survey(
        self,
        groups: Sequence[CacheGroup],
        shard: Shard | None,
        model: str | None,
        *,
        of_groups: bool,
    ) -> None:
        if not isinstance(shard, Shard | None):
            raise invalid("shard", shard, "a pdkv.Shard")
        if not isinstance(model, str | None):
            raise invalid("model", model, "a string")
        self.shard = shard or Shard()
        self._placed = _place(groups)
        self._layout, self._banks, self._quantisers = survey(
            self._placed,
            groups,
            shard=self.shard,
            model=model,
            named=isinstance(self.tensors, Mapping),
            of_groups=of_groups,
        )

    @classmethod
    def allocate(
        cls,
        *,
        layers: int | Sequence[str],
        num_blocks: int,
        block_size: int,
        kv_heads: int,
        head_dim: int | Sequence[int],
        dtype: Any = "float16",
        layout: str = "NHD",
        shard: Shard | None = None,
        model: str | None = None,
        device: Any = None,
    ) -> "KVCache":
        """Allocate zeroed tensors: NumPy arrays, or torch tensors if `device` is given.

        `layers` is a count or the layers' names, and `kv_heads` is what this device holds. One
        `head_dim` gives K and V; several give a tensor each, such as (512, 64) for MLA.
        """
        names = layers if isinstance(layers, list | tuple) else None
        if names is not None and len(set(names)) != len(names):
            raise invalid("layers", layers, "distinct names")
        count = parse_int("layers", layers if names is None else len(names), 1, limits.LAYERS)
        blocks = parse_int("num_blocks", num_blocks, 1, limits.CACHE_BLOCKS)
        rows = parse_int("block_size", block_size, 1)
        heads = parse_int("kv_heads", kv_heads, 1)
        tokens_first = parse_order(layout) in ("NHD", "NZ")
        dims = head_dim if isinstance(head_dim, list | tuple) and head_dim else [head_dim] * 2
        shapes = []
        for given in dims:
            dim = parse_int("head_dim", given, 1)
            shapes.append(
                (blocks, rows, heads, dim) if tokens_first else (blocks, heads, rows, dim)
            )
        dtype = parse_dtype(dtype)
        nbytes = count * sum(map(math.prod, shapes)) * dtype.itemsize
        if nbytes > limits.MEMORY_BYTES:
            raise InvalidArgumentError(
                f"these layers, num_blocks, block_size, kv_heads and head_dim make {nbytes} bytes; "
                f"the limit is {limits.MEMORY_BYTES}"
            )
        flat = allocate_tensors(shapes * count, dtype, None if device is None else str(device))
        made = [tuple(flat[at : at + len(dims)]) for at in range(0, len(flat), len(dims))]
        tensors = made if names is None else dict(zip(names, made, strict=True))
        return cls(tensors, block_size=block_size, layout=layout, shard=shard, model=model)

    @property
    def block_size(self) -> int:
        return self._layout.block_size

    @property
    def num_blocks(self) -> int:
        return self._layout.num_blocks

    @property
    def block_bytes(self) -> int:
        """The size of one block, over every tensor of every layer."""
        return self._layout.block_bytes

    @property
    def device(self) -> str:
        return self._placed[0].memory.device

    def __repr__(self) -> str:
        if self._layout.of_groups:
            kinds = "; ".join(group.kind for group in self._layout.cache_groups)
            return f"<KVCache: {len(self.tensors)} layers ({kinds}), on {self.device}>"
        return (
            f"<KVCache: {len(self.tensors)} layers, {self.num_blocks} blocks of "
            f"{self.block_size} tokens, {self._layout.tilings[0].order}, on {self.device}>"
        )


def _place(groups: Sequence[CacheGroup]) -> list[Placed]:
    """Every tensor of every layer of every group, in that order."""
    placed = []
    group_of_layer: dict[str, int] = {}
    for number, group in enumerate(groups):
        for name, layer in group.layers.items():
            if str(name) in group_of_layer:  # peers know a layer only by its name as text
                where = "given twice" if group_of_layer[str(name)] == number else "in two groups"
                raise InvalidArgumentError(f"layer {str(name)!r} is {where}")
            group_of_layer[str(name)] = number
            members = layer if isinstance(layer, list | tuple) else [layer]
            if not members:
                raise InvalidArgumentError(f"layer {name!r} has no tensors")
            for index, member in enumerate(members):
                given = member if isinstance(member, CacheTensor) else CacheTensor(member)
                memory = memory_of(f"tensor {index} of layer {str(name)!r}", given.tensor)
                placed.append(Placed(str(name), index, given, memory, number))
    return placed
