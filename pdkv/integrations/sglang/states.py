"""What SGLang keeps for each request and not for each token: recurrent states, and rings.

A *ring* holds a request's last few tokens, such as those that a compressor has not yet made into a
row. Token t is in its row t % size. A server with a draft model has larger rings, so the same token
is in another row there, and a ring cannot move as a whole.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pdkv
from pdkv.integrations.refusals import unsupported
from pdkv.integrations.sglang.entries import ANOTHER_BACKEND, Entry


@dataclass(frozen=True)
class Ring:
    """Rings of `size` rows, of which the last `pieces` pieces of `piece` tokens are still needed.

    Each of those pieces moves as a state of its own, whose block is wherever that side has it.
    """

    size: int
    piece: int = 1
    pieces: int = 1
    in_window: bool = False  # each block of the window has a ring, and not each request
    listed_by_piece: bool = False  # what SGLang lists as a block is a piece, and not a whole ring

    def tensor(self, entry: Entry) -> pdkv.CacheTensor:
        """The entry, with a block for each piece."""
        cuts = 1 if self.listed_by_piece else self.size // self.piece
        return entry.on_every_rank(entry.blocks.view(len(entry.blocks) * cuts, -1))

    def first_token(self, num_tokens: int, back: int) -> int:
        """Of the piece that is `back` pieces before the last. In a short prompt it is negative."""
        return ((num_tokens - 1) // self.piece - back) * self.piece

    def block(self, ring: int, token: int) -> int:
        return (ring * self.size + token % self.size) // self.piece


def compressor_ring(entry: Entry) -> Ring | None:
    """The ring of the compressor that an entry belongs to, if it belongs to one."""
    states = [owner for owner in entry.holder.owners if hasattr(owner, "request_scoped")]
    if not states:
        return None
    state = states[0]
    if state.online:
        raise unsupported("online compression", "unset SGLANG_OPT_USE_ONLINE_COMPRESS")
    if not state.request_scoped:
        # These compressors overlap: a row is made of its own tokens and those of the row before.
        return Ring(state.ring_size, piece=state.ratio, pieces=2, in_window=True)
    ring_bytes = state.ring_size * entry.holder.tensor[0].nbytes
    by_piece = entry.blocks[0].nbytes < ring_bytes
    return Ring(state.ring_size, piece=state.ratio, listed_by_piece=by_piece)


def indexer_tail_ring(entry: Entry) -> Ring:
    """The keys that an indexer has not yet pooled."""
    pool = entry.holder.owner
    return Ring(pool.index_kpool + pool.tail_extra_slots, pieces=pool.index_kpool - 1)


def pending_keys_ring(entry: Entry) -> Ring:
    """The keys that a QSA indexer has not yet compressed, and their positions."""
    pool = entry.holder.owner
    return Ring(pool.qsa_ring_size, pieces=pool.qsa_compress_ratio - 1)


@dataclass(frozen=True)
class Recurrent:
    """How one rank of `ranks` holds the recurrent states.

    On an NPU, `windows` has the tokens in each of a layer's convolutions. Elsewhere it is None.
    """

    rank: int
    ranks: int
    windows: list[int] | None

    def tensors(
        self, entry: Entry, channels: int, rows: int, parts: list[int] | None
    ) -> Iterator[tuple[str, pdkv.CacheTensor]]:
        """A state as [slot, row, channel, ...], with its name. Channels count as heads.

        The last three are what SGLang says of it. A convolution's channels are several `parts` side
        by side. Each is split over the ranks by itself, so each becomes a tensor of its own.
        """
        name = f"{entry.name}.{entry.holder.attribute}"
        if not channels:
            yield name, entry.on_every_rank()
            return
        is_convolution = entry.holder.attribute == "conv"
        if is_convolution and self.windows is not None:
            slots = self._npu_convolution(entry, self.windows)
        else:
            slots = entry.blocks.unflatten(1, (rows, channels, -1))
        sizes = [slots.shape[2]]
        if parts and sum(parts) == slots.shape[2] * self.ranks:
            sizes = [part // self.ranks for part in parts]
        elif is_convolution:
            # Its parts are unknown. This name pairs it only with a server of equal size.
            name += f" at TP {self.ranks}"
        for part, size in zip(slots.split(sizes, dim=2), sizes, strict=True):
            yield (
                name,
                pdkv.CacheTensor(part, heads=range(self.rank * size, (self.rank + 1) * size)),
            )

    @staticmethod
    def _npu_convolution(entry: Entry, windows: list[int]) -> Any:
        """The NPU's pool is [row, channel], whatever SGLang says of it.

        It has a row more for each draft token. The kernels keep the state in the last rows, and use
        the others only within a step.
        """
        holder = entry.holder
        window = windows[[each is holder.tensor for each in holder.owner.conv].index(True)]
        rows, channels = holder.tensor.shape[-2:]
        if rows < window:
            raise unsupported(f"a convolution of {window} tokens in {rows} rows", ANOTHER_BACKEND)
        return entry.blocks.unflatten(1, (rows, channels, 1))[:, -window:]
