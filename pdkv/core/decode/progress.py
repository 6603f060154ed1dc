"""How far a pull has come. A pure value, so that the result's arithmetic can be checked alone."""

from msgspec import Struct
from msgspec.structs import replace


class Progress(Struct, frozen=True):
    """Positions are in decode blocks, and first <= verified <= touched <= total.

    The caller had the blocks before `first`. Those before `verified` count. Those from there to
    `touched` may have been written, and do not count.
    """

    num_tokens: int
    block_size: int
    total: int
    first: int
    verified: int
    touched: int

    @classmethod
    def start(cls, num_tokens: int, block_size: int, skip_tokens: int) -> "Progress":
        total = -(-num_tokens // block_size)
        first = total if skip_tokens >= num_tokens else skip_tokens // block_size
        return cls(num_tokens, block_size, total, first, first, first)

    def touch(self, stop: int) -> "Progress":
        return replace(self, touched=max(self.touched, stop))

    def verify(self, stop: int) -> "Progress":
        return replace(self, verified=stop, touched=max(self.touched, stop))

    def void(self) -> "Progress":
        """Nothing that was read counts."""
        return replace(self, verified=self.first)

    @property
    def complete(self) -> bool:
        return self.verified == self.total

    @property
    def skipped_tokens(self) -> int:
        return min(self.first * self.block_size, self.num_tokens)

    @property
    def loaded_tokens(self) -> int:
        return min(self.verified * self.block_size, self.num_tokens)

    @property
    def recompute(self) -> range:
        return range(self.loaded_tokens, self.num_tokens)
