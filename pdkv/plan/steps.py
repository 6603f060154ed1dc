"""Puts a pull's blocks in one order, so that a single number says how far the pull has come.

A cache may have several groups, with different block sizes, yet a pull that stops early must leave
a prefix of the tokens in all of them. So a pull is a row of steps, a wave is a range of steps, and
the row is made of legs:

- The first leg moves all the prefix groups together, in token order. Its step is the largest number
  of tokens that divides all their block sizes. A wave moves the blocks that end within its steps.
- Then each window and each state has a leg of its own, with a step for each block. They come last
  because they describe the end of the prompt, and are of no use without all the rest.

In the usual cache, which has one prefix group, there is one leg and a step is simply a block.
"""

import functools
import math
from collections.abc import Sequence

from msgspec import Struct

from pdkv.cache.layout import Group, Tables
from pdkv.cache.tables import shortage


class Leg(Struct, frozen=True, gc=False):
    """The steps from `start` to `stop`, which all move the same groups."""

    groups: tuple[int, ...]
    start: int
    stop: int
    tokens: int  # in each step
    first_token: int  # of step `start`


class _Outline(Struct, frozen=True):
    """What the steps of every pull into one cache have in common. Groups are given by number."""

    prefix_groups: tuple[int, ...]
    other_groups: tuple[int, ...]
    step_tokens: int  # in the first leg; 0 if there is no prefix group
    leg_of_group: tuple[int, ...]
    steps_are_blocks: bool


@functools.lru_cache(64)
def _outline_of(groups: tuple[Group, ...]) -> _Outline:
    prefix = tuple(number for number, group in enumerate(groups) if group.prefix)
    others = tuple(number for number, group in enumerate(groups) if not group.prefix)
    leg_of_group = [0] * len(groups)
    for leg, number in enumerate(others, start=1):
        leg_of_group[number] = leg
    return _Outline(
        prefix_groups=prefix,
        other_groups=others,
        step_tokens=math.gcd(*(groups[number].block_size for number in prefix)),
        leg_of_group=tuple(leg_of_group),
        steps_are_blocks=len(groups) == 1 and groups[0].prefix and groups[0].row_tokens == 1,
    )


class Steps:
    """The steps of one pull. It moves those from `first` to `total`, and the caller has the rest.

    A pull is `divisible` if a part of it is worth keeping. With a window or a state, it is not.
    """

    def __init__(self, groups: Sequence[Group], num_tokens: int, skip_tokens: int) -> None:
        outline = _outline_of(tuple(groups))
        self.groups = groups
        self.num_tokens = num_tokens
        self.divisible = not outline.other_groups
        self._skip_tokens = skip_tokens
        self._leg_of_group = outline.leg_of_group
        self._are_blocks = outline.steps_are_blocks

        step_tokens = outline.step_tokens or num_tokens or 1
        total = -(-num_tokens // step_tokens) if outline.prefix_groups else 0
        self.legs = [Leg(outline.prefix_groups, 0, total, step_tokens, 0)]
        for number in outline.other_groups:
            tokens = self._block_tokens(number)
            blocks = groups[number].blocks_for(num_tokens)
            first_block = min(max(blocks.start, skip_tokens // tokens), blocks.stop)
            stop = total + blocks.stop - first_block
            self.legs.append(Leg((number,), total, stop, tokens, first_block * tokens))
            total = stop
        self.total = total
        self.first = total if skip_tokens >= num_tokens else skip_tokens // step_tokens

    def _block_tokens(self, group: int) -> int:
        """The tokens in one block of a group. A state's one block stands for all of them."""
        return self.groups[group].block_size or self.num_tokens or 1

    def leg(self, step: int) -> Leg:
        for leg in self.legs:
            if step < leg.stop:
                return leg
        raise IndexError(f"there is no step {step}")

    def token(self, group: int, step: int) -> int:
        """The group's first token that the steps before `step` have not moved."""
        leg = self.legs[self._leg_of_group[group]]
        if step >= leg.stop:
            return self.num_tokens
        token = leg.first_token
        if step > leg.start:
            token += (step - leg.start) * leg.tokens
        return token - token % (self.groups[group].block_size or leg.tokens)

    def block(self, group: int, step: int) -> int:
        """The first place in the group's table that the steps before `step` have not moved."""
        if self._are_blocks:
            return step
        return -(-self.token(group, step) // self._block_tokens(group))

    def after(self, group: int, step: int, blocks: int) -> int:
        """The step by which the group has moved `blocks` more blocks than it had at `step`."""
        leg = self.legs[self._leg_of_group[group]]
        steps_in_block = max(1, self.groups[group].block_size // leg.tokens)
        return step - step % steps_in_block + blocks * steps_in_block

    def below(self, written: int) -> int:
        """How many steps can be read when the prompt side has written only so many tokens."""
        return self.total if written >= self.num_tokens else written // self.legs[0].tokens

    def within(self, tables: Tables) -> int:
        """How many steps the tables have room for."""
        if self._are_blocks:
            return min(self.total, len(tables[0]))
        room = self.total
        for number, (group, table) in enumerate(zip(self.groups, tables, strict=True)):
            if shortage("", group, table, self.num_tokens, self.block(number, self.first)):
                if not self.divisible:
                    return 0
                room = min(room, len(table) * group.block_size // self.legs[0].tokens)
        return room

    def loaded(self, step: int) -> int:
        """How many tokens are in place, in every group, when the steps before `step` are done."""
        if step == self.total:
            return self.num_tokens
        if step == 0 and self._skip_tokens == 0:
            return 0
        if self.divisible:
            return min([self.token(number, step) for number in self.legs[0].groups])
        # Nothing that was read counts. What remains is the whole blocks that the caller had.
        sizes = [group.block_size for group in self.groups if not group.state]
        return min([self._skip_tokens // size * size for size in sizes], default=0)

    def kept(self, group: int, step: int) -> int:
        """How much of the group's table holds KV that counts, if the pull ends at `step`."""
        if step == self.total:
            return self.block(group, step)
        skipped = self.block(group, self.first)
        if not self.divisible:
            return skipped
        return max(skipped, -(-self.loaded(step) // self.groups[group].block_size))
