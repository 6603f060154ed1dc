"""The digest of some tokens of a cache, which is the same for any layout, copier and device.

This function is a part of the protocol. The tokens are gathered in pieces, each in staging's
order, and padded with zeroes to whole lines of int32 words. A piece's number is the sum of its
words, each times the weights of its line and of its column, modulo 2**64. The pieces' numbers are
the digits of one number, modulo a prime.

The weights are odd, so a change within one word always changes the digest. The sum is twice as wide
as a word, so that even a word's sign bit moves 33 bits of it. Other changes, swaps among them, are
therefore missed about once in a billion times at the worst.
"""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from pdkv.cache.copier import NativeCopier
from pdkv.cache.layout import Layout, Selection
from pdkv.cache.torch_copier import TorchCopier

_PIECE_BYTES = 4 << 20  # unless one row of one cut is larger
_LINE_WORDS = 1024
_LINE_BYTES = 4 * _LINE_WORDS
_PRIME, _BASE = 2**127 - 1, 3**79


class Digester:
    """It has one scratch buffer, so only one thread may use it at a time."""

    def __init__(self, layout: Layout, copier: NativeCopier | TorchCopier) -> None:
        self._layout, self._copier = layout, copier
        widest = max(tensor.heads * tensor.width for tensor in layout.tensors)
        lines = -(-max(_PIECE_BYTES, widest) // _LINE_BYTES)
        self._weights: Any = _weights(b"line", lines), _weights(b"column", _LINE_WORDS)
        self._scratch: Any = np.zeros(lines * _LINE_BYTES, np.int8)
        if isinstance(copier, TorchCopier):
            self._move_to_device(copier)

    def digest(self, selection: Selection) -> bytes:
        total, copier = 0, self._copier
        for piece in _pieces(selection, self._layout):
            copier.copy(piece, self._scratch, gather=True)
            nbytes = piece.nbytes(self._layout)
            if isinstance(copier, TorchCopier):
                number = self._sum_on_device(copier, nbytes)
            else:
                number = self._sum_on_host(nbytes)
            total = (total * _BASE + number) % _PRIME
        return total.to_bytes(16, "big")

    def _padded(self, nbytes: int) -> Any:
        padded = self._scratch[: nbytes + -nbytes % _LINE_BYTES]
        if len(padded) > nbytes:
            padded[nbytes:] = 0
        return padded

    def _sum_on_host(self, nbytes: int) -> int:
        lines, columns = self._weights
        words = self._padded(nbytes).view(np.int32).reshape(-1, _LINE_WORDS)
        return int(np.einsum("lc,c->l", words, columns) @ lines[: len(words)])

    def _sum_on_device(self, copier: TorchCopier, nbytes: int) -> int:
        torch, (lines, columns) = copier._torch, self._weights
        with copier._side_stream():
            words = self._padded(nbytes).view(torch.int32).view(-1, _LINE_WORDS)
            sums = words.to(torch.int64).mul_(columns).sum(1)
            return int(sums.mul_(lines[: len(sums)]).sum().item())

    def _move_to_device(self, copier: TorchCopier) -> None:
        """A device whose products saturated would agree with its peer about different bytes."""
        nbytes = 4 * _LINE_BYTES
        self._scratch[:nbytes] = _weights(b"trial", nbytes // 8).view(np.int8)
        expected = self._sum_on_host(nbytes)
        with copier._side_stream():
            self._scratch = copier._upload(self._scratch)
            self._weights = [copier._upload(each) for each in self._weights]
        if self._sum_on_device(copier, nbytes) != expected:
            raise ArithmeticError("verify needs a device whose int64 arithmetic wraps around")


def _weights(name: bytes, count: int) -> Any:
    """The first of them are the same for any count."""
    return np.frombuffer(hashlib.shake_128(name).digest(8 * count), "<i8") | 1


def _pieces(selection: Selection, layout: Layout) -> Iterator[Selection]:
    """Many rows of few cuts, since a copy may cost a call for each cut.

    They depend only on the count of rows and the sizes of the cuts, which both sides share.
    """
    cuts = selection.cuts
    sizes = [cut.heads * layout.tensors[cut.tensor].width for cut in cuts]
    fitting = max(1, _PIECE_BYTES // max(sizes))
    rows = 1 << fitting.bit_length() - 1  # so that pieces tend to end where blocks do
    for at in range(0, selection.count, rows):
        count = min(rows, selection.count - at)
        step = fitting // count
        for cut in range(0, len(cuts), step):
            yield selection.part(layout, at, count, cuts[cut : cut + step])
