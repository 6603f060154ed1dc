"""What a cache looks like, with no address in it. Peers exchange this before they link.

Two engines may store the same KV in different shapes, so each describes its cache in one common
form, and a reader pairs the two descriptions. Every tensor is seen as [entry, row, head, bytes]:

- A block is what an id in a block table names. It is one entry of axis 0, or several in a row.
- A row of an entry usually holds one token, but may stand for several, or be part of a state.
- A `Tiling` says how tokens map to a tensor's entries and rows, and a `Split` which tokens this
  device holds at all. A `Group` is the layers that share a block table.

Data is named in two ways, one for each way of moving it. A copy names a `Selection`: some rows of
some `Cut`s, where a cut is some heads of one tensor. A direct read names pages, which are runs of
memory that one block fills exactly, and a `Plane` says where those lie in registered memory.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from pdkv.errors import InvalidArgumentError
from pdkv.settings.parse import MAX_COUNT, invalid, parse_count, parse_int

TOKEN_ORDERS = ("NHD", "HND", "NZ")
LANE = 32  # bytes. In the NZ order an entry is [head, lane, row, LANE].
FLOATS = ("float32", "float16", "bfloat16")  # the dtypes that can be quantised

# LLM-DataDist's documented limits, less the addresses of two staging areas and the link probe.
MAX_ADDRESSES = 240 - 3
MAX_REGISTERED_BYTES = 50 * 10**9

# Selections use the same few tuples of cuts again and again, so results are cached for this many.
REMEMBERED_CUTS = 256

Tables = list[list[int]]  # a block table for each group
ABSENT = -1  # stands in a table for a block that its window has left behind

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
    """The layers that share a block table.

    It keeps every token (a prefix), the last `window` tokens, or one state.
    """

    block_size: _Count  # 0: it holds a state
    num_blocks: _Count  # 0: this device has none of its layers
    window: _Count = 0
    whole_blocks: bool = False  # the block in which the window starts must be filled
    pool: _Count = 0  # groups with the same number are views of the same memory
    row_tokens: _Size = 1  # every row stands for a multiple of so many tokens

    @property
    def state(self) -> bool:
        return not self.block_size

    @property
    def prefix(self) -> bool:
        return bool(self.block_size) and not self.window

    @property
    def kind(self) -> str:
        """What it keeps, in words."""
        if self.state:
            return "state"
        kept = f"a window of {self.window}" if self.window else "every token"
        return f"{kept} in blocks of {self.block_size}"

    def blocks_for(self, tokens: int) -> range:
        """The places in its table that hold what it keeps of so many tokens."""
        size = self.block_size
        if not size:
            return range(1)
        start = max(0, tokens - self.window) // size if self.window else 0
        return range(start, -(-tokens // size))

    def least_blocks(self, tokens: int) -> int:
        """How long its table must be for so many tokens.

        An engine that writes a row only once it is complete may have no block for the last one.
        """
        return self.blocks_for(tokens - tokens % self.row_tokens).stop


class Split(NamedTuple):
    """Which tokens a device holds: runs of `run` tokens are dealt in turn to `size` devices."""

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
    """Where a group's tokens lie in a tensor."""

    group: _Count
    order: str  # one of TOKEN_ORDERS, or the name of an opaque packing
    rows: _Size  # in one entry; an opaque packing has one
    row_tokens: _Count  # the tokens that one row stands for; 0 in a state
    entries: _Size = 1  # in one block
    split: Split = Split()
    compressed: bool = False  # a row that is incomplete holds nothing

    @property
    def opaque(self) -> bool:
        return self.order not in TOKEN_ORDERS

    def rows_in(self, tokens: int) -> int:
        """How many rows a device needs for so many of its tokens. The last may be incomplete."""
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
    index: int  # among its layer's tensors
    dtype: str
    heads: int
    sharded: bool
    head_shape: tuple[int, ...]
    width: int  # the bytes in one head of one row
    token_stride: int  # the bytes from one row to the next
    head_stride: int
    tiling: Tiling
    first_head: _Count | None = None
    optional: bool = False
    int8_digests: tuple[int, ...] = ()  # for each head, if it has numbers for quantising

    @property
    def lanes(self) -> int:
        """The separate runs of memory in one head of one row."""
        return self.width // LANE if self.tiling.order == "NZ" else 1

    @property
    def can_be_quantised(self) -> bool:
        return bool(self.int8_digests) and self.dtype in FLOATS

    def row_bytes(self, cut: "Cut") -> int:
        """The bytes that a copy makes of one row of a cut."""
        return cut.heads * (math.prod(self.head_shape) if cut.quantised else self.width)


class Plane(Struct, frozen=True):
    """One page of every block, at equal distances, inside a registered region."""

    bank: Annotated[int, Meta(ge=0)]  # the set of registered regions, all of one size
    region: Annotated[int, Meta(ge=0)]  # its number in the bank
    region_bytes: Annotated[int, Meta(ge=1)]
    start: Annotated[int, Meta(ge=0)]  # of the first page, in bytes into the region
    page_bytes: int
    tensors: tuple[tuple[int, int], ...]  # (tensor, byte offset) in a page
    gap: _Count = 0  # the bytes between one page and the next


class Units(NamedTuple):
    """Where some planes lie in the units of one `pull_blocks`, which reads by the units' ids."""

    nbytes: int  # in one unit
    per_page: int
    starts: tuple[tuple[int, int], ...]  # the first unit of each plane, there and here
    gaps: tuple[int, int] = (0, 0)  # the units between one page and the next, there and here


class Layout(Struct, frozen=True, dict=True):
    """One device's cache: its share of the model, its tensors, and what can be read in place."""

    model: str | None
    rank: int
    world_size: int
    first_head: int
    num_heads: int
    all_heads: bool  # it claims to hold every head of the model
    all_layers: bool  # it claims to hold every layer
    tensors: Annotated[tuple[TensorLayout, ...], Meta(min_length=1)]
    cache_groups: tuple[Group, ...]
    of_groups: bool  # its callers may give a list of tables, even for one group
    planes: tuple[Plane, ...]  # they cover the whole cache, or there are none
    unregistrable: str = ""  # if there are no planes, why the library cannot register the cache

    def __post_init__(self) -> None:
        """Refuse a layout, such as a peer may send, on which the planner's sums would fail."""
        for tiling in set(self.tilings):
            split = tiling.split
            held = tiling.entry_tokens * tiling.entries  # of the tokens of one block
            if (
                tiling.group >= len(self.cache_groups)
                or self.cache_groups[tiling.group].block_size != held * split.size
                or split.rank >= split.size
                or held % split.run
            ):
                raise ValueError("a tensor's rows do not make up its group's blocks")

    @functools.cached_property
    def block_size(self) -> int:
        """The block size of the first group that is not a state."""
        return next((group.block_size for group in self.cache_groups if group.block_size), 1)

    @functools.cached_property
    def num_blocks(self) -> int:
        """The number of blocks in the first group of which this device has a layer."""
        return self.cache_groups[self.tensors[0].tiling.group].num_blocks

    @functools.cached_property
    def tilings(self) -> tuple[Tiling, ...]:
        """The tiling of each tensor."""
        return tuple(tensor.tiling for tensor in self.tensors)

    @functools.cached_property
    def whole_tensors(self) -> dict[Tiling, tuple["Cut", ...]]:
        """A cut of all the heads of each tensor, by the tensors' tiling."""
        found: dict[Tiling, list[Cut]] = {}
        for number, tensor in enumerate(self.tensors):
            found.setdefault(tensor.tiling, []).append(Cut(number, 0, tensor.heads))
        return {tiling: tuple(cuts) for tiling, cuts in found.items()}

    @property
    def heads(self) -> range:
        return range(self.first_head, self.first_head + self.num_heads)

    def heads_of(self, tensor: TensorLayout) -> range | None:
        """Which of its layer's heads a tensor holds, or None if it cannot be cut by head."""
        if tensor.first_head is not None:
            return range(tensor.first_head, tensor.first_head + tensor.heads)
        return self.heads if tensor.sharded else None

    @property
    def block_bytes(self) -> int:
        return sum(each.tiling.block_rows * each.heads * each.width for each in self.tensors)

    @functools.cached_property
    def row_bytes(self) -> Callable[[tuple["Cut", ...]], int]:
        """A function, which remembers its answers, for the bytes in one row of some cuts.

        It gives 0 unless the cuts all lie inside this cache and are tiled alike.
        """
        tensors, tilings = self.tensors, self.tilings

        @functools.lru_cache(REMEMBERED_CUTS)
        def row_bytes(cuts: tuple[Cut, ...]) -> int:
            for cut in cuts:
                if not (
                    0 <= cut.tensor < len(tensors)
                    and 0 <= cut.head < cut.head + cut.heads <= tensors[cut.tensor].heads
                    and tilings[cut.tensor] == tilings[cuts[0].tensor]
                    and (tensors[cut.tensor].can_be_quantised or not cut.quantised)
                ):
                    return 0
            return sum(tensors[cut.tensor].row_bytes(cut) for cut in cuts)

        return row_bytes


class Cut(NamedTuple):
    """Some heads of one tensor, counted from the first head that the device holds."""

    tensor: int
    head: int
    heads: int
    quantised: bool = False  # a gather turns its floats into int8


class Selection(Struct, frozen=True, array_like=True, gc=False):
    """What a copy moves: `count` rows from row `first` of `blocks`, for each cut.

    `blocks` lists entries of axis 0. With `piece`, it lists pieces instead: every entry is cut into
    pieces of so many rows, which are numbered through the whole tensor. A gather gives zeroes in
    place of the last `blank` of the `count` rows.
    """

    cuts: tuple[Cut, ...]
    blocks: list[int]
    first: int
    count: int
    piece: _Count = 0
    blank: _Count = 0

    def rows(self, layout: Layout) -> int:
        """The rows in each of `blocks`."""
        return self.piece or layout.tilings[self.cuts[0].tensor].rows

    def part(self, layout: Layout, at: int, count: int, cuts: tuple[Cut, ...] = ()) -> "Selection":
        """`count` of its rows from number `at`, for `cuts` if those are given."""
        rows = self.rows(layout)
        first = self.first + at
        blocks = self.blocks[first // rows : -(-(first + count) // rows)]
        return Selection(cuts or self.cuts, blocks, first % rows, count, self.piece)

    def nbytes(self, layout: Layout) -> int:
        return self.count * layout.row_bytes(self.cuts)

    def fits(self, layout: Layout) -> bool:
        """Whether every byte of it lies inside the cache."""
        # This comes first, since `row_bytes` would remember a peer's huge tuple of cuts.
        if len(self.cuts) > len(layout.tensors) * layout.num_heads:
            return False
        if not self.nbytes(layout):
            return False
        tiling = layout.tilings[self.cuts[0].tensor]
        rows = self.rows(layout)
        all_rows = layout.cache_groups[tiling.group].num_blocks * tiling.block_rows
        return (
            0 <= self.first < self.first + self.count <= len(self.blocks) * rows
            and tiling.rows % rows == 0
            and min(self.blocks) >= 0
            and max(self.blocks) * rows < all_rows
        )
