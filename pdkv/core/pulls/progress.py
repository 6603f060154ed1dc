"""How far a pull has come. A pure value, so that the result's arithmetic can be checked alone."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from pdkv.cache.layout import Group
from pdkv.plan.steps import Steps


class Progress(Struct, frozen=True, gc=False):
    """Positions are in steps, and first <= confirmed <= touched <= total.

    The caller had the steps before `first`. Those before `confirmed` count. Those from there to
    `touched` may have been written, and do not count.
    """

    steps: Steps
    total: int
    first: int
    confirmed: int
    touched: int

    @classmethod
    def start(cls, groups: Sequence[Group], num_tokens: int, skip_tokens: int) -> "Progress":
        steps = Steps(groups, num_tokens, skip_tokens)
        return cls(steps, steps.total, steps.first, steps.first, steps.first)

    def touch(self, stop: int) -> "Progress":
        return replace(self, touched=stop) if stop > self.touched else self

    def confirm(self, stop: int) -> "Progress":
        touched = stop if stop > self.touched else self.touched
        return Progress(self.steps, self.total, self.first, stop, touched)

    def void(self) -> "Progress":
        """Nothing that was read counts."""
        return replace(self, confirmed=self.first)

    @property
    def complete(self) -> bool:
        return self.confirmed == self.total

    @property
    def skipped_tokens(self) -> int:
        return self.steps.loaded(self.first)

    @property
    def loaded_tokens(self) -> int:
        return self.steps.loaded(self.confirmed)

    @property
    def recompute(self) -> range:
        return range(self.loaded_tokens, self.steps.num_tokens)

    def kept(self, group: int) -> int:
        """The entries of the group's table that count."""
        return self.steps.kept(group, self.confirmed)

    def spoiled(self, group: int) -> range:
        """The entries that may have been written, and do not count."""
        return range(self.kept(group), self.steps.block(group, self.touched))
