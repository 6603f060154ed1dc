"""A pull as a row of steps, which its waves take in order.

The prefix groups come first, and go together in token order. A step is there the largest number of
tokens that divides all their block sizes, and each group moves the blocks that end within a wave.
Every window and state then follows by itself, with a step for each block. So in a cache of one
prefix group, a step is a block.
"""

import functools
import math
from collections.abc import Sequence

from msgspec import Struct

from pdkv.cache.layout import Group, Tables
from pdkv.cache.tables import shortage


class Leg(Struct, frozen=True, gc=False):
    """The steps from `start` to `stop`, each of `tokens`, which move the same groups."""

    groups: tuple[int, ...]
    start: int
    stop: int
    tokens: int
    first_token: int


class _Kinds(Struct, frozen=True):
    """What the steps of every pull into one cache have in common."""

    prefix: tuple[int, ...]  # the groups that keep every token
    others: tuple[int, ...]
    step_tokens: int  # of the first leg; 0 if it has no group
    leg_of: tuple[int, ...]  # each group
    are_blocks: bool


@functools.lru_cache(64)
def _kinds_of(groups: tuple[Group, ...]) -> _Kinds:
    prefix = tuple(number for number, group in enumerate(groups) if group.prefix)
    others = tuple(number for number, group in enumerate(groups) if not group.prefix)
    return _Kinds(
        prefix,
        others,
        step_tokens=math.gcd(*(groups[number].block_size for number in prefix)),
        leg_of=tuple(others.index(at) + 1 if at in others else 0 for at in range(len(groups))),
        are_blocks=not others and len(groups) == groups[0].row_tokens == 1,
    )


class Steps:
    """The caller has what lies before step `first`."""

    def __init__(self, groups: Sequence[Group], num_tokens: int, skip_tokens: int) -> None:
        self.groups, self.num_tokens, self._skip = groups, num_tokens, skip_tokens
        kinds = _kinds_of(tuple(groups))
        self._leg_of, self._are_blocks = kinds.leg_of, kinds.are_blocks
        self.divisible = not kinds.others  # or else it is all or nothing
        size = kinds.step_tokens or num_tokens or 1
        at = -(-num_tokens // size) if kinds.prefix else 0
        self.legs: tuple[Leg, ...] = (Leg(kinds.prefix, 0, at, size, 0),)
        for number in kinds.others:
            group = groups[number]
            tokens, blocks = group.block_size or num_tokens or 1, group.blocks_for(num_tokens)
            start = min(max(blocks.start, skip_tokens // tokens), blocks.stop)
            self.legs += (Leg((number,), at, at + blocks.stop - start, tokens, start * tokens),)
            at = self.legs[-1].stop
        self.total = at
        self.first = at if skip_tokens >= num_tokens else skip_tokens // size

    def leg(self, step: int) -> Leg:
        for leg in self.legs:
            if step < leg.stop:
                return leg
        raise IndexError(f"there is no step {step}")

    def token(self, group: int, step: int) -> int:
        """The group's first token that the steps before `step` have not moved."""
        leg = self.legs[self._leg_of[group]]
        if step >= leg.stop:
            return self.num_tokens
        token = leg.first_token
        if step > leg.start:
            token += (step - leg.start) * leg.tokens
        return token - token % (self.groups[group].block_size or leg.tokens)

    def block(self, group: int, step: int) -> int:
        """The same, as an entry of its table."""
        if self._are_blocks:
            return step
        block_tokens = self.groups[group].block_size or self.num_tokens or 1
        return -(-self.token(group, step) // block_tokens)

    def after(self, group: int, step: int, blocks: int) -> int:
        """The step by which the group has moved so many more blocks."""
        tokens, size = self.legs[self._leg_of[group]].tokens, self.groups[group].block_size
        ratio = max(1, size // tokens)
        return step - step % ratio + blocks * ratio

    def below(self, written: int) -> int:
        """The steps that need no more than the first `written` tokens."""
        return self.total if written >= self.num_tokens else written // self.legs[0].tokens

    def within(self, tables: Tables) -> int:
        """The steps that the tables have room for."""
        if self._are_blocks:
            return min(self.total, len(tables[0]))
        room = self.total
        for number, (group, table) in enumerate(zip(self.groups, tables, strict=True)):
            if shortage("", group, table, self.num_tokens, self.block(number, self.first)):
                fits = len(table) * group.block_size // self.legs[0].tokens
                room = min(room, fits if self.divisible else 0)
        return room

    def loaded(self, step: int) -> int:
        """The tokens that are in place when the steps before `step` are."""
        if step == self.total:
            return self.num_tokens
        if not (step or self._skip):
            return 0
        if self.divisible:
            return min([self.token(number, step) for number in self.legs[0].groups])
        sizes = [group.block_size for group in self.groups if not group.state]
        return min([self._skip // size * size for size in sizes], default=0)

    def kept(self, group: int, step: int) -> int:
        """The entries of its table that count when the steps before `step` do."""
        if step == self.total or not self.divisible:
            return self.block(group, step if step == self.total else self.first)
        enough = -(-self.loaded(step) // self.groups[group].block_size)
        return max(enough, self.block(group, self.first))
