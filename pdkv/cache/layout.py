"""What a cache looks like, with no address in it. Peers exchange this before they link."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from pdkv.errors import InvalidArgumentError
from pdkv.settings.parse import MAX_COUNT, invalid, parse_count, parse_int

TOKEN_ORDERS = ("NHD", "HND")

# LLM-DataDist's documented limits, less the addresses of two staging areas and the link probe.
MAX_ADDRESSES = 240 - 3
MAX_REGISTERED_BYTES = 50 * 10**9

# A link's selections repeat a few tuples of cuts, so what follows from one is worked out once.
REMEMBERED_CUTS = 256

Tables = list[list[int]]  # a block table for each group
ABSENT = -1  # an entry of a table from before its window

_Count = Annotated[int, Meta(ge=0)]
_Size = Annotated[int, Meta(ge=1, lt=2**31)]


@dataclass(frozen=True, kw_only=True)
class Shard:
    """A device's place in its engine, and its range of the model's KV heads (None: all).

    Devices with equal ranges and the same layers are replicas, as in MLA. With context
    parallelism, it holds token t if (t // interleave) % context_size == context_rank.
    """

    rank: int = 0
    world_size: int = 1
    heads: range | None = None
    context_rank: int = 0
    context_size: int = 1
    interleave: int = 1

    def __post_init__(self) -> None:
        for rank, size in (("rank", "world_size"), ("context_rank", "context_size")):
            object.__setattr__(self, size, parse_count(size, getattr(self, size)))
            object.__setattr__(self, rank, parse_int(rank, getattr(self, rank)))
            if getattr(self, rank) >= getattr(self, size):
                raise InvalidArgumentError(
                    f"{rank} {getattr(self, rank)} is outside a {size} of {getattr(self, size)}"
                )
        object.__setattr__(self, "interleave", parse_count("interleave", self.interleave))
        check_heads(self.heads)


def check_heads(heads: object) -> None:
    if heads is not None and not (
        isinstance(heads, range) and heads.step == 1 and 0 <= heads.start < heads.stop <= MAX_COUNT
    ):
        raise invalid("heads", heads, "a range of consecutive heads, such as range(4, 8)")


class Group(Struct, frozen=True):
    """The layers that share a block table. Those of one `pool` are views of the same memory."""

    block_size: _Count  # 0: it holds a state
    num_blocks: _Count  # 0: this device has none of its layers
    window: _Count = 0
    whole_blocks: bool = False
    pool: _Count = 0
    row_tokens: _Size = 1  # every row stands for a multiple of so many tokens

    @property
    def state(self) -> bool:
        return not self.block_size

    @property
    def prefix(self) -> bool:
        return bool(self.block_size) and not self.window

    @property
    def kind(self) -> str:
        if self.state:
            return "state"
        kept = f"a window of {self.window}" if self.window else "every token"
        return f"{kept} in blocks of {self.block_size}"

    def blocks_for(self, tokens: int) -> range:
        """The entries of its table that hold what it keeps of so many tokens."""
        if not (size := self.block_size):
            return range(1)
        start = max(0, tokens - self.window) // size if self.window else 0
        return range(start, -(-tokens // size))

    def least_blocks(self, tokens: int) -> int:
        """How long its table must be for so many tokens.

        An engine that writes a row only once it is complete may have no block for the last one.
        """
        return self.blocks_for(tokens - tokens % self.row_tokens).stop


class Split(NamedTuple):
    """A device holds one in every `size` runs of tokens."""

    rank: _Count = 0
    size: _Size = 1
    run: _Size = 1

    @property
    def pattern(self) -> tuple[int, int]:
        """What all the devices of one engine have in common: `size` and `run`."""
        return self.size, self.run

    def held(self, tokens: int) -> int:
        """How many of the first `tokens` it holds."""
        rounds, rest = divmod(tokens, self.size * self.run)
        return rounds * self.run + min(self.run, max(0, rest - self.rank * self.run))


class Tiling(Struct, frozen=True):
    """Where a group's tokens lie in a tensor. A block id is one or more entries of its axis 0."""

    group: _Count
    order: str
    rows: _Size  # of one entry; an opaque packing has one
    row_tokens: _Count  # 0 in a state
    entries: _Size = 1
    split: Split = Split()
    compressed: bool = False  # a row that is incomplete holds nothing

    @property
    def opaque(self) -> bool:
        return self.order not in TOKEN_ORDERS

    def rows_in(self, tokens: int) -> int:
        """That so many of a device's tokens reach. The last may be incomplete."""
        return -(-tokens // self.row_tokens)

    @property
    def entry_tokens(self) -> int:
        return self.rows * self.row_tokens

    @property
    def block_rows(self) -> int:
        return self.rows * self.entries


class TensorLayout(Struct, frozen=True, omit_defaults=True):
    """One tensor, seen as [entry, row, head, width bytes].

    A tensor that is not `sharded` has no axis that follows the shard's heads. It is cut by head
    only if it has a `first_head` of its own.
    """

    layer: str
    index: int
    dtype: str
    heads: int
    sharded: bool
    head_shape: tuple[int, ...]
    width: int
    token_stride: int
    head_stride: int
    tiling: Tiling
    first_head: _Count | None = None
    optional: bool = False


class Plane(Struct, frozen=True):
    """One page of every block, at equal distances, inside a registered region."""

    bank: Annotated[int, Meta(ge=0)]  # the set of registered regions, all of one size
    region: Annotated[int, Meta(ge=0)]  # which of them
    region_bytes: Annotated[int, Meta(ge=1)]
    start: Annotated[int, Meta(ge=0)]  # bytes into the region
    page_bytes: int
    tensors: tuple[tuple[int, int], ...]  # (tensor, byte offset) in a page
    gap: _Count = 0  # the bytes between one page and the next


class Units(NamedTuple):
    """How one `pull_blocks` counts: the library knows a region only as equal units."""

    nbytes: int
    per_page: int
    starts: tuple[tuple[int, int], ...]  # the first unit of each plane, there and here
    gaps: tuple[int, int] = (0, 0)  # between one page and the next, there and here


class Layout(Struct, frozen=True, dict=True):
    """One device's cache: its share of the model, its tensors, and what can be read in place."""

    model: str | None
    rank: int
    world_size: int
    first_head: int
    num_heads: int
    all_heads: bool
    all_layers: bool
    tensors: Annotated[tuple[TensorLayout, ...], Meta(min_length=1)]
    cache_groups: tuple[Group, ...]
    of_groups: bool  # its callers may give a list of tables, even for one group
    planes: tuple[Plane, ...]  # all of the cache; or none, if the library cannot register it
    unregistrable: str = ""  # and then, why

    def __post_init__(self) -> None:
        """A peer's layout must not make the planner's arithmetic fail."""
        for tiling in set(self.tilings):
            (rank, size, run), tokens = tiling.split, tiling.entry_tokens * tiling.entries
            group = self.cache_groups[tiling.group : tiling.group + 1]
            if not group or group[0].block_size != tokens * size or rank >= size or tokens % run:
                raise ValueError("a tensor's rows do not make up its group's blocks")

    @functools.cached_property
    def block_size(self) -> int:
        """Of the first group that is not a state."""
        return next((group.block_size for group in self.cache_groups if group.block_size), 1)

    @functools.cached_property
    def num_blocks(self) -> int:
        """Of the first group of which this device has a layer."""
        return self.cache_groups[self.tensors[0].tiling.group].num_blocks

    @functools.cached_property
    def tilings(self) -> tuple[Tiling, ...]:
        """Of each tensor."""
        return tuple(tensor.tiling for tensor in self.tensors)

    @functools.cached_property
    def whole_tensors(self) -> dict[Tiling, tuple["Cut", ...]]:
        found: dict[Tiling, list[Cut]] = {}
        for number, tensor in enumerate(self.tensors):
            found.setdefault(tensor.tiling, []).append(Cut(number, 0, tensor.heads))
        return {tiling: tuple(cuts) for tiling, cuts in found.items()}

    @property
    def heads(self) -> range:
        return range(self.first_head, self.first_head + self.num_heads)

    def heads_of(self, tensor: TensorLayout) -> range | None:
        """Its range of its layer's heads, or None if it cannot be cut by head."""
        if tensor.first_head is not None:
            return range(tensor.first_head, tensor.first_head + tensor.heads)
        return self.heads if tensor.sharded else None

    @property
    def tensor_blocks(self) -> list[int]:
        """The bytes in one block of each tensor."""
        return [each.tiling.block_rows * each.heads * each.width for each in self.tensors]

    @property
    def block_bytes(self) -> int:
        return sum(self.tensor_blocks)

    @functools.cached_property
    def row_bytes(self) -> Callable[[tuple["Cut", ...]], int]:
        """Gives the bytes in one row of some cuts; 0 unless all are in the cache, tiled alike."""
        tensors, tilings = self.tensors, self.tilings

        @functools.lru_cache(REMEMBERED_CUTS)
        def row_bytes(cuts: tuple[Cut, ...]) -> int:
            inside = all(
                0 <= tensor < len(tensors)
                and 0 <= head < head + heads <= tensors[tensor].heads
                and tilings[tensor] == tilings[cuts[0].tensor]
                for tensor, head, heads in cuts
            )
            return sum(cut.heads * tensors[cut.tensor].width for cut in cuts) if inside else 0

        return row_bytes


class Cut(NamedTuple):
    """Some heads of one tensor, counted from the first head that the device holds."""

    tensor: int
    head: int
    heads: int


class Selection(Struct, frozen=True, array_like=True, gc=False):
    """What a copy moves: `count` rows from row `first` of `blocks`, for each cut.

    `blocks` are entries of axis 0; or with `piece`, pieces of so many rows, numbered through them.
    A gather gives zeroes in place of the last `blank` of the `count` rows.
    """

    cuts: tuple[Cut, ...]
    blocks: list[int]
    first: int
    count: int
    piece: _Count = 0
    blank: _Count = 0

    def rows(self, layout: Layout) -> int:
        """In each of `blocks`."""
        return self.piece or layout.tilings[self.cuts[0].tensor].rows

    def part(self, layout: Layout, at: int, count: int, cuts: tuple[Cut, ...] = ()) -> "Selection":
        """Some of its rows, and of its cuts. It lists only the blocks that they touch."""
        rows, first = self.rows(layout), self.first + at
        blocks = self.blocks[first // rows : -(-(first + count) // rows)]
        return Selection(cuts or self.cuts, blocks, first % rows, count, self.piece)

    def nbytes(self, layout: Layout) -> int:
        return self.count * layout.row_bytes(self.cuts)

    def fits(self, layout: Layout) -> bool:
        """Whether every byte of it lies inside the cache."""
        # The first test bounds what the second keeps.
        if len(self.cuts) > len(layout.tensors) * layout.num_heads or not self.nbytes(layout):
            return False
        tiling, rows = layout.tilings[self.cuts[0].tensor], self.rows(layout)
        all_rows = layout.cache_groups[tiling.group].num_blocks * tiling.block_rows
        return (
            0 <= self.first < self.first + self.count <= len(self.blocks) * rows
            and not tiling.rows % rows
            and min(self.blocks) >= 0
            and max(self.blocks) * rows < all_rows
        )
