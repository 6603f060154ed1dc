"""A KV cache whose bytes show where they belong.

In place of a model's KV, each head of each token gets a hash of its request, layer, tensor, token
position and head number. The hash does not depend on the block size, the order inside a block or
the sharding. So any reader can work out what it should have received, whatever the layout of the
other side, and a byte that lands in the wrong place is noticed.

Tests prefill one request at a time. Benchmarks cannot afford that, so `fill` writes the whole cache
once, as if it were one long request, and `check` works out the positions from the source's blocks.
"""

import math
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

import pdkv

Bytes = NDArray[np.uint8]

UNTOUCHED = 0xA5  # like 0, a byte that the pattern never holds

# Multiplying by a large odd number spreads a small count over all eight bytes of a word.
_SPREAD = np.uint64(0x9E3779B97F4A7C15)
_SPREAD_AGAIN = np.uint64(0xBF58476D1CE4E5B9)
_ALWAYS_SET = np.uint64(0x0202020202020202)  # a bit of each byte that 0 and UNTOUCHED both lack
_WHOLE_CACHE = "the whole cache"  # the name of the request that `fill` writes


def kv_bytes(
    request: object, layer: object, index: int, positions: ArrayLike, heads: ArrayLike, width: int
) -> Bytes:
    """The pattern of tensor `index` of a layer, as [position, head, byte]."""
    seed = np.uint64(zlib.crc32(f"{request}/{layer}/{index}".encode()))
    tokens = np.array(positions, np.uint64)[:, None]
    rows = (seed << np.uint64(32)) + (tokens << np.uint64(10)) + np.array(heads, np.uint64)
    rows *= _SPREAD
    rows ^= rows >> np.uint64(29)
    rows *= _SPREAD_AGAIN
    rows ^= rows >> np.uint64(32)
    words = rows[:, :, None] + np.arange(math.ceil(width / 8), dtype=np.uint64) * _SPREAD
    words |= _ALWAYS_SET
    pattern: Bytes = words.view(np.uint8)[:, :, :width]
    return pattern


def read(tensor: Any) -> Bytes:
    """The bytes of a NumPy array or a torch tensor, in host memory."""
    array: Bytes = tensor if isinstance(tensor, np.ndarray) else tensor.cpu().numpy()
    return array


def write(tensor: Any, content: Bytes | int, where: Any = slice(None)) -> None:
    """Set `tensor[where]`, and wait for the device, since the library waits for no stream."""
    if isinstance(tensor, np.ndarray):
        tensor[where] = content
        return
    torch = sys.modules["torch"]
    if isinstance(content, int):
        tensor[where] = content
    else:
        tensor[where] = torch.from_numpy(np.ascontiguousarray(content))
    if str(tensor.device) != "cpu":
        torch.npu.synchronize(tensor.device)


class Tensor(NamedTuple):
    """One tensor of a cache. `raw` is its memory as uint8, in the cache's own order."""

    layer: object
    number: int  # within its layer
    raw: Any


class PatternedCache:
    """Writes and checks the pattern in `cache`, whose blocks are laid out in `order`."""

    def __init__(self, cache: pdkv.KVCache, order: str = "NHD") -> None:
        self.cache = cache
        self._order = order
        layers = cache.tensors
        named = layers.items() if isinstance(layers, Mapping) else enumerate(layers)
        self.tensors = [
            Tensor(name, number, _as_bytes(tensor))
            for name, layer in named
            for number, tensor in enumerate(layer)
        ]

    @property
    def addresses(self) -> list[int]:
        """Where each tensor starts. Only for a cache in host memory."""
        return [read(tensor.raw).ctypes.data for tensor in self.tensors]

    @property
    def page_bytes(self) -> list[int]:
        """The size of one block of each tensor."""
        return [math.prod(tensor.raw.shape[1:]) for tensor in self.tensors]

    def by_token(self, blocks: Any) -> Any:
        """A view of `blocks` as [block, token, head, byte]. The same swap also leads back."""
        return blocks if self._order == "NHD" else blocks.swapaxes(1, 2)

    def wipe(self, value: int = 0, blocks: Any = slice(None)) -> None:
        for tensor in self.tensors:
            write(tensor.raw, value, blocks)

    def prefill(self, request: object, blocks: Sequence[int], positions: range) -> None:
        """Write the request's KV at those positions of its block table."""
        slots = self._slots(blocks, positions)
        for tensor in self.tensors:
            write(self.by_token(tensor.raw), self._pattern(tensor, request, positions), slots)

    def holds(self, request: object, blocks: Sequence[int], positions: range) -> bool:
        """Whether those positions of the block table have the request's KV."""
        compared = self._compare(request, positions, self._slots(blocks, positions))
        return not any(wrong.any() for wrong in compared)

    def fill(self) -> None:
        """Write every block, so that any list of blocks can be offered."""
        blocks, size = self.cache.num_blocks, self.cache.block_size
        for tensor in self.tensors:
            rows = self._pattern(tensor, _WHOLE_CACHE, np.arange(blocks * size))
            write(tensor.raw, self.by_token(rows.reshape(blocks, size, *rows.shape[1:])))

    def check(
        self,
        src: Sequence[int],
        dst: Sequence[int],
        *,
        tokens: int | None = None,
        src_block_size: int | None = None,
    ) -> int:
        """Raise unless `dst` has what `fill` wrote in the blocks `src` of another cache.

        By default the blocks are full, and of one size on both sides. Returns the bytes compared.
        """
        size = src_block_size or self.cache.block_size
        if tokens is None:
            tokens = len(src) * size
        checked = 0
        for number, wrong in enumerate(self._compare_with_fill(src, dst, tokens, size)):
            if wrong.any():
                token = int(np.argwhere(wrong)[0][0])
                raise pdkv.PdkvError(
                    f"wrong bytes arrived: token {token} of tensor {number}, in block "
                    f"{dst[token // self.cache.block_size]}, is not what the prompt side holds"
                )
            checked += wrong.size
        return checked

    def stray_bytes(self, blocks: Sequence[int]) -> int:
        """Count the bytes outside `blocks` that are not zero."""
        others = sorted(set(range(self.cache.num_blocks)) - set(blocks))
        return sum(int(np.count_nonzero(read(tensor.raw)[others])) for tensor in self.tensors)

    def _slots(self, blocks: Sequence[int], positions: range) -> tuple[Any, Any]:
        """The block of each position, and its row in that block."""
        entries, rows = np.divmod(np.array(positions, int), self.cache.block_size)
        return np.array(blocks, int)[entries], rows

    def _pattern(self, tensor: Tensor, request: object, positions: ArrayLike) -> Bytes:
        _, _, held, width = self.by_token(tensor.raw).shape
        heads = self.cache.shard.heads or range(held)
        return kv_bytes(request, tensor.layer, tensor.number, positions, heads, width)

    def _compare(
        self, request: object, positions: ArrayLike, slots: tuple[Any, Any]
    ) -> Iterator[NDArray[np.bool_]]:
        """For each tensor, which bytes of the slots are wrong, as [position, head, byte]."""
        for tensor in self.tensors:
            found = self.by_token(read(tensor.raw))[slots]
            yield found != self._pattern(tensor, request, positions)

    def _compare_with_fill(
        self, src: Sequence[int], dst: Sequence[int], tokens: int, src_block_size: int
    ) -> Iterator[NDArray[np.bool_]]:
        entries, rows = np.divmod(np.arange(tokens), src_block_size)
        positions = np.array(src, int)[entries] * src_block_size + rows
        return self._compare(_WHOLE_CACHE, positions, self._slots(dst, range(tokens)))


def _as_bytes(tensor: Any) -> Any:
    if isinstance(tensor, np.ndarray):
        return tensor.view(np.uint8)
    return tensor.view(sys.modules["torch"].uint8)
