"""How a caller describes a cache that is more than one table of equal tensors."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from pdkv.cache.layout import TOKEN_ORDERS, check_heads
from pdkv.errors import InvalidArgumentError
from pdkv.settings.parse import invalid, parse_count, parse_flag


@dataclass(frozen=True, eq=False)
class CacheTensor:
    """Stands in for a tensor that differs from the others of its cache.

    `heads` is its own range of its layer's heads, where that is not the shard's. One of its rows
    stands for `tokens_per_row` tokens; if it is `compressed`, a row is written only once it has all
    of them. One block id is `kernel_blocks` entries of axis 0. If it is `replicated`, it holds
    every token though the shard splits them. If it is `optional`, the other side may lack it.
    `layout` overrides the group's.

    With `int8_multiplier` on both sides, a tensor of floats can fill one of int8. A value becomes
    round(value * int8_multiplier + int8_offset), within -128 and 127. Both are numbers or arrays
    that broadcast to [heads, values in a head], and are copied when the KVCache is made.
    """

    tensor: Any
    _: KW_ONLY
    heads: range | None = None
    tokens_per_row: int = 1
    kernel_blocks: int = 1
    replicated: bool = False
    optional: bool = False
    layout: str | None = None
    compressed: bool = False
    int8_multiplier: Any = None
    int8_offset: Any = None

    def __post_init__(self) -> None:
        check_heads(self.heads)
        for name in ("tokens_per_row", "kernel_blocks"):
            object.__setattr__(self, name, parse_count(name, getattr(self, name)))
        for name in ("replicated", "optional", "compressed"):
            object.__setattr__(self, name, parse_flag(name, getattr(self, name)))
        if self.layout is not None:
            object.__setattr__(self, "layout", parse_order(self.layout))
        if self.int8_multiplier is None and self.int8_offset is not None:
            raise InvalidArgumentError("an int8_offset needs an int8_multiplier")


@dataclass(frozen=True, eq=False)
class CacheGroup:
    """Layers that share a block table. One block id covers `block_size` tokens.

    With `window`, only so many of the last tokens are moved. `whole_blocks` then refuses a peer
    that could not fill the block in which the window starts. With `state`, one block holds the
    state after the last token, as [block, row, head, ...].
    """

    layers: Mapping[str, Any]
    _: KW_ONLY
    block_size: int | None = None
    layout: str = "NHD"
    window: int | None = None
    whole_blocks: bool = False
    state: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.layers, Mapping):
            raise invalid("layers", type(self.layers), "a mapping from layers' names to tensors")
        object.__setattr__(self, "layout", parse_order(self.layout))
        for name in ("whole_blocks", "state"):
            object.__setattr__(self, name, parse_flag(name, getattr(self, name)))
        if not self.state:
            object.__setattr__(self, "block_size", parse_count("block_size", self.block_size))
        elif self.block_size is not None or self.window is not None:
            raise InvalidArgumentError("a state group has neither a block_size nor a window")
        if self.window is not None:
            object.__setattr__(self, "window", parse_count("window", self.window))


def parse_order(layout: object) -> str:
    if not isinstance(layout, str) or not layout.strip():
        raise invalid("layout", layout, "'NHD', 'HND', 'NZ' or the name of an opaque packing")
    upper = layout.strip().upper()
    return upper if upper in TOKEN_ORDERS else layout
