"""What a cache looks like, with no address in it. Peers exchange this before they link."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from pdkv.errors import InvalidArgumentError
from pdkv.parse import invalid, parse_int

TOKEN_ORDERS = ("NHD", "HND")

# LLM-DataDist's documented limits, less what staging and the link probe take.
MAX_ADDRESSES = 240 - 2
MAX_REGISTERED_BYTES = 50 * 10**9

# A link's selections repeat a few tuples of cuts, so what follows from one is worked out once.
REMEMBERED_CUTS = 256


@dataclass(frozen=True, kw_only=True)
class Shard:
    """A device's place in its engine, and its range of the model's KV heads (None: all).

    Devices with equal ranges and the same layers are replicas, as in MLA.
    """

    rank: int = 0
    world_size: int = 1
    heads: range | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "world_size", parse_int("world_size", self.world_size, 1))
        object.__setattr__(self, "rank", parse_int("rank", self.rank))
        if self.rank >= self.world_size:
            raise InvalidArgumentError(
                f"rank {self.rank} is outside a world_size of {self.world_size}"
            )
        heads = self.heads
        if heads is not None and not (
            isinstance(heads, range) and heads and heads.step == 1 and heads.start >= 0
        ):
            raise invalid("heads", heads, "a range of consecutive heads, such as range(4, 8)")


class TensorLayout(Struct, frozen=True):
    """One tensor, seen as [block, token, head, width bytes].

    An opaque packing has one "token" per block. A tensor that is not `sharded` has no axis
    that follows the shard's heads, so it is never cut by head.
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


class PageSet(Struct, frozen=True):
    """The pages of one size: one registered cache. A page lists its (tensor, byte offset)s."""

    page_bytes: int
    pages: tuple[tuple[tuple[int, int], ...], ...]


class Plane(Struct, frozen=True):
    """One page of every block, one after another, inside a registered region."""

    group: Annotated[int, Meta(ge=0)]  # the registered cache, whose regions are of one size
    region: Annotated[int, Meta(ge=0)]  # which of them
    region_bytes: Annotated[int, Meta(ge=1)]
    start: Annotated[int, Meta(ge=0)]  # bytes into the region
    page_bytes: int
    tensors: tuple[tuple[int, int], ...]  # (tensor, byte offset) in a page


class Units(NamedTuple):
    """How one `pull_blocks` counts: the library knows a region only as equal units."""

    nbytes: int
    per_page: int
    starts: tuple[tuple[int, int], ...]  # the first unit of each plane, there and here


class Layout(Struct, frozen=True, dict=True):
    order: str
    block_size: Annotated[int, Meta(ge=1)]
    num_blocks: int
    model: str | None
    rank: int
    world_size: int
    first_head: int
    num_heads: int
    all_heads: bool
    all_layers: bool
    tensors: tuple[TensorLayout, ...]
    groups: tuple[PageSet, ...]  # empty unless every plane is registered as a region of its own
    unregistrable: str = ""  # and then, why
    planes: tuple[Plane, ...] = ()  # in place of `groups`, where an allocation is one region

    @property
    def registered(self) -> tuple[Plane, ...]:
        """Every plane that can be read in place: all of the cache, or none."""
        return self.planes or tuple(
            Plane(number, region, self.num_blocks * group.page_bytes, 0, group.page_bytes, page)
            for number, group in enumerate(self.groups)
            for region, page in enumerate(group.pages)
        )

    @property
    def heads(self) -> range:
        return range(self.first_head, self.first_head + self.num_heads)

    @property
    def opaque(self) -> bool:
        return self.order not in TOKEN_ORDERS

    @property
    def rows(self) -> int:
        """The pieces that a block can be cut into along its token axis."""
        return 1 if self.opaque else self.block_size

    @property
    def block_bytes(self) -> int:
        return self.rows * sum(tensor.heads * tensor.width for tensor in self.tensors)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    @functools.cached_property
    def row_bytes(self) -> Callable[[tuple["Cut", ...]], int]:
        """Gives the bytes in one row of some cuts, or 0 if any is outside the cache."""
        tensors = self.tensors

        @functools.lru_cache(REMEMBERED_CUTS)
        def row_bytes(cuts: tuple[Cut, ...]) -> int:
            inside = all(
                0 <= tensor < len(tensors) and 0 <= head < head + heads <= tensors[tensor].heads
                for tensor, head, heads in cuts
            )
            return sum(cut.heads * tensors[cut.tensor].width for cut in cuts) if inside else 0

        return row_bytes


class Cut(NamedTuple):
    """Some heads of one tensor, counted from the first head that the device holds."""

    tensor: int
    head: int
    heads: int


class Selection(Struct, frozen=True, array_like=True):
    """What a gather or a scatter moves: `count` rows from row `first` of `blocks`, per cut."""

    cuts: tuple[Cut, ...]
    blocks: list[int]
    first: int
    count: int

    @classmethod
    def of_rows(
        cls, cuts: tuple[Cut, ...], blocks: list[int], rows: int, first: int, count: int
    ) -> "Selection":
        """It lists only the blocks that it touches, each of which has `rows` rows."""
        return cls(cuts, blocks[first // rows : -(-(first + count) // rows)], first % rows, count)

    def nbytes(self, layout: Layout) -> int:
        return self.count * layout.row_bytes(self.cuts)

    def fits(self, layout: Layout) -> bool:
        """Whether every byte of it lies inside the cache."""
        return (
            0 <= self.first < self.first + self.count <= len(self.blocks) * layout.rows
            and min(self.blocks) >= 0
            and max(self.blocks) < layout.num_blocks
            and len(self.cuts) <= len(layout.tensors) * layout.num_heads  # bounds what is kept
            and layout.row_bytes(self.cuts) > 0
        )
