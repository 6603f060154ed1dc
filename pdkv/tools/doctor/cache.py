"""A cache whose right bytes both sides can work out, in any size and any stored form.

It is written and read only by plain copies between the host and runs of whole blocks, and the
expected bytes come from NumPy. So no check rests on the device's operators that it is checking.
"""

import itertools
import math
import secrets
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from msgspec import Struct

import pdkv
from pdkv.cache.memory import allocate_bytes, parse_dtype, torch_for
from pdkv.tools.rig.pattern import Bytes, kv_bytes, read, write
from pdkv.tools.rig.workloads import Count

BLOCK_SIZE = 128  # tokens
_VALUES = 128  # in a head
_LANE_BYTES = 32  # of the NZ order


class Form(Struct, frozen=True):
    """A cache, each of whose tensors is an allocation. One head of one block is 32 KiB of floats.

    Only the blocks in `used` are ever touched, if it names any. A `quantised` cache has the numbers
    by which `floats` become int8, and with `holds_int8` it keeps the results.
    """

    tensors: Count
    blocks: Count
    heads: Count = 1
    used: tuple[int, ...] = ()
    floats: Literal["float16", "bfloat16"] = "float16"
    layout: Literal["NHD", "NZ"] = "NHD"
    quantised: bool = False
    holds_int8: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return parse_dtype("int8" if self.holds_int8 else self.floats)

    @property
    def page_bytes(self) -> int:
        """The size of one block of one tensor."""
        return BLOCK_SIZE * self.heads * _VALUES * self.dtype.itemsize

    @property
    def used_blocks(self) -> list[int]:
        return list(self.used or range(self.blocks))


def sparse_form(nbytes: int, offsets: Iterable[int]) -> Form:
    """One tensor of up to `nbytes`, of which only the ends and the blocks at `offsets` are used.

    Its pages are 96 KiB, so that one lies astride any offset that is a power of two.
    """
    page = Form(tensors=1, blocks=1, heads=3).page_bytes
    blocks = nbytes // page
    centres = [0, blocks - 1, *(offset // page for offset in offsets)]
    near = {centre + step for centre in centres for step in (-1, 0, 1)}
    used = tuple(sorted(block for block in near if 0 <= block < blocks))
    return Form(tensors=1, blocks=blocks, heads=3, used=used)


class Contents(Struct, frozen=True):
    """The first `tokens` tokens of these blocks, of a cache that was filled from `seed`."""

    seed: int
    blocks: list[int]
    tokens: int


class KnownCache:
    """Its used blocks hold the pattern of `seed`, but for those that a pull has written."""

    def __init__(self, form: Form, npu: str | None) -> None:
        self.form = form
        self.seed = 0
        self._npu = npu
        self.pages = [self._allocate(form.blocks) for _ in range(form.tensors)]
        # Some products are clamped, and many lie halfway between two integers.
        steps = np.arange(form.heads * _VALUES).reshape(form.heads, _VALUES)
        self._multiplier = (0.25 + steps % 47 / 4).astype(parse_dtype(form.floats))
        self._offset = (steps % 7 - 3).astype(parse_dtype(form.floats))
        numbers: dict[str, Any] = {}
        if form.quantised:
            numbers = {"int8_multiplier": self._multiplier, "int8_offset": self._offset}
        dtype = getattr(torch_for(npu), form.dtype.name) if npu else form.dtype
        shape = form.blocks, BLOCK_SIZE, form.heads, _VALUES
        layers = [
            pdkv.CacheTensor(pages.view(dtype).reshape(shape), **numbers) for pages in self.pages
        ]
        self.cache = pdkv.KVCache(layers, block_size=BLOCK_SIZE, layout=form.layout)

    def _allocate(self, blocks: int) -> Any:
        flat = allocate_bytes(blocks * self.form.page_bytes, self._npu, populate=False)
        return flat.reshape(blocks, self.form.page_bytes)

    def fill(self) -> None:
        """Write a pattern that no cache has held before."""
        for target, content in self._new_pattern():
            write(target, content)

    def prepare_fill(self) -> list[tuple[Any, Any]]:
        """Put a new pattern elsewhere on the device. Gives the copies, (to, from), that fill."""
        copies = []
        for target, content in self._new_pattern():
            source = self._allocate(len(content))
            write(source, content)
            copies.append((target, source))
        return copies

    def wrong_bytes(self, pulled: Contents, into: Sequence[int]) -> int:
        """Count the used blocks' wrong bytes, after a pull. Those outside `into` count too."""
        wrong = 0
        for tensor, pages in enumerate(self.pages):
            arrived = self._pages_of(tensor, pulled)
            for run in self._runs():
                right = self._own_pages(tensor, run)
                within = [at for at, block in enumerate(into) if block in run]
                right[[into[at] - run.start for at in within]] = arrived[within]
                wrong += int(np.count_nonzero(read(pages[run.start : run.stop]) != right))
        return wrong

    def _new_pattern(self) -> Iterator[tuple[Any, Bytes]]:
        self.seed = secrets.randbits(32)
        for tensor, pages in enumerate(self.pages):
            for run in self._runs():
                yield pages[run.start : run.stop], self._own_pages(tensor, run)

    def _runs(self) -> Iterator[range]:
        """The used blocks, as runs of neighbours."""
        numbered = enumerate(self.form.used_blocks)
        for _, group in itertools.groupby(numbered, lambda pair: pair[1] - pair[0]):
            blocks = [block for _, block in group]
            yield range(blocks[0], blocks[-1] + 1)

    def _own_pages(self, tensor: int, run: range) -> Bytes:
        return self._pages_of(tensor, Contents(self.seed, list(run), len(run) * BLOCK_SIZE))

    def _pages_of(self, tensor: int, contents: Contents) -> Bytes:
        """The contents as this cache would hold them, as [block, byte]."""
        form, count = self.form, len(contents.blocks)
        positions = np.array(contents.blocks, int)[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)
        rows = kv_bytes(contents.seed, tensor, 0, positions.ravel(), range(form.heads), 2 * _VALUES)
        if form.quantised:  # it needs finite numbers, of a size that suits int8
            values = (rows[..., 1::2].view(np.int8) / 8).astype(parse_dtype(form.floats))
            if form.holds_int8:
                scaled = (values * self._multiplier + self._offset).astype(np.float32)
                values = np.rint(scaled).clip(-128, 127).astype(np.int8)
            rows = values.view(np.uint8)
        rows[contents.tokens :] = 0
        if form.layout == "NZ":
            lanes = math.prod(rows.shape[1:]) // _LANE_BYTES
            rows = rows.reshape(count, BLOCK_SIZE, lanes, _LANE_BYTES).swapaxes(1, 2)
        return rows.reshape(count, form.page_bytes)
