"""KVCache: one device's paged KV tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

from pdkv import _native
from pdkv.cache.layout import TOKEN_ORDERS, Shard
from pdkv.cache.memory import allocate_tensors, memory_of, parse_dtype
from pdkv.cache.survey import Placed, survey
from pdkv.errors import InvalidArgumentError
from pdkv.parse import invalid, parse_int, parse_ints
from pdkv.status import Status


class KVCache:
    """Wraps an engine's tensors, torch or NumPy, without copying them.

    `tensors` is a list of layers, or a mapping from each layer's name in the whole model. A layer
    is a tuple of tensors with blocks on axis 0. `layout` is the order inside a block: "NHD",
    "HND", or the name of an opaque packing, which is never cut by token. `model` is a
    fingerprint: two sides that both give one must agree.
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
        if not isinstance(shard, Shard | None):
            raise invalid("shard", shard, "a pdkv.Shard")
        if not isinstance(model, str | None):
            raise invalid("model", model, "a string")
        self.tensors = tensors
        self.shard = shard or Shard()
        self._placed = _place(tensors)
        self._layout, self._regions = survey(
            self._placed,
            block_size=parse_int("block_size", block_size, 1),
            order=_parse_order(layout),
            shard=self.shard,
            model=model,
            named=isinstance(tensors, Mapping),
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
        count = parse_int("layers", layers if names is None else len(names), 1)
        blocks = parse_int("num_blocks", num_blocks, 1)
        inner = parse_int("block_size", block_size, 1), parse_int("kv_heads", kv_heads, 1)
        if _parse_order(layout) != "NHD":
            inner = inner[::-1]
        dims = head_dim if isinstance(head_dim, list | tuple) and head_dim else [head_dim] * 2
        shapes = [(blocks, *inner, parse_int("head_dim", dim, 1)) for dim in dims]
        flat = allocate_tensors(
            shapes * count, parse_dtype(dtype), None if device is None else str(device)
        )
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
        return (
            f"<KVCache: {len(self.tensors)} layers, {self.num_blocks} blocks of "
            f"{self.block_size} tokens, {self._layout.order}, on {self.device}>"
        )


def _parse_order(layout: object) -> str:
    if not isinstance(layout, str) or not layout.strip():
        raise invalid("layout", layout, "'NHD', 'HND' or the name of an opaque packing")
    upper = layout.strip().upper()
    if upper == "NZ":
        raise InvalidArgumentError(
            "the NZ order is not supported; turn it off (enable_kv_nz in vllm-ascend)",
            status=Status.FEATURE_NOT_ENABLED,
        )
    return upper if upper in TOKEN_ORDERS else layout


def _place(tensors: object) -> list[Placed]:
    if not isinstance(tensors, Mapping | list | tuple) or not tensors:
        raise invalid("tensors", type(tensors), "a list or a mapping of at least one layer")
    layers = tensors.items() if isinstance(tensors, Mapping) else enumerate(tensors)
    placed = []
    for name, layer in layers:
        members = layer if isinstance(layer, list | tuple) else [layer]
        if not members:
            raise InvalidArgumentError(f"layer {name!r} has no tensors")
        for index, tensor in enumerate(members):
            memory = memory_of(f"tensor {index} of layer {str(name)!r}", tensor)
            placed.append(Placed(str(name), index, tensor, memory))
    return placed


def parse_blocks(name: str, blocks: object, num_blocks: int) -> list[int]:
    """Distinct block ids of a cache of `num_blocks`, as plain ints."""
    ids = blocks.copy() if type(blocks) is list else parse_ints(name, blocks).tolist()
    try:
        wrong = _native.mark_blocks(bytearray(num_blocks), ids, True)
    except TypeError:  # a list of something else, such as NumPy's integers
        return parse_blocks(name, parse_ints(name, ids), num_blocks)
    if wrong < 0:
        return ids
    block = ids[wrong]
    if 0 <= block < num_blocks:
        raise InvalidArgumentError(f"{name}= has block {block} {ids.count(block)} times")
    raise InvalidArgumentError(
        f"{name}= has block {block}, but the cache has blocks 0 to {num_blocks - 1}"
    )
