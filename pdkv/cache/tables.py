"""Block tables as callers give them, and as the core keeps them: one list for each group."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from pdkv import _native
from pdkv.cache.layout import ABSENT, Group, Layout, Tables
from pdkv.errors import InvalidArgumentError
from pdkv.settings import limits
from pdkv.settings.parse import first_ints, invalid, parse_ints
from pdkv.status import Status


def parse_blocks(name: str, blocks: object, num_blocks: int) -> list[int]:
    """Distinct block ids of a cache of `num_blocks`, as plain ints."""
    enough = num_blocks + 1  # if there are so many, one of those is already wrong
    ids = blocks[:enough] if type(blocks) is list else first_ints(name, blocks, enough).tolist()
    try:  # `wrong` is the place of the first id that is out of range or repeated, or else -1
        wrong = _native.mark_blocks(bytearray(num_blocks), ids, True)
    except TypeError:  # a list of something else, such as NumPy's integers
        return parse_blocks(name, first_ints(name, ids, enough), num_blocks)
    if wrong < 0:
        return ids
    block = ids[wrong]
    if 0 <= block < num_blocks:
        raise InvalidArgumentError(f"{name}= has block {block} {ids.count(block)} times")
    raise InvalidArgumentError(
        f"{name}= has block {block}, but the cache has blocks 0 to {num_blocks - 1}"
    )


def parse_tables(
    name: str, given: Any, groups: Sequence[Group], of_groups: bool
) -> tuple[Tables, bool]:
    """A checked table for each group, and whether the caller gave a nested list.

    A plain cache takes one flat table. A cache `of_groups` takes a list of tables, or a flat table
    if it has only one group. An empty list stands for tables that are all empty.
    """
    if not of_groups:
        return [parse_blocks(name, given, groups[0].num_blocks)], False
    listed = isinstance(given, list | tuple)
    nested = len(groups) > 1 or bool(listed and given and _is_table(given[0]))
    if not nested:
        return [_parse_table(name, given, groups[0])], False
    if not listed or len(given) not in (0, len(groups)) or not all(map(_is_table, given)):
        raise invalid(name, given, f"a list of {len(groups)} block tables, one for each group")
    tables = [
        _parse_table(f"{name}[{number}]", given[number] if given else [], group)
        for number, group in enumerate(groups)
    ]
    taken: dict[int, set[int]] = defaultdict(set)  # by pool
    for group, table in zip(groups, tables, strict=True):
        twice = taken[group.pool].intersection(table) - {ABSENT}
        if twice:
            raise InvalidArgumentError(
                f"{name}= has block {min(twice)} in two groups that are views of the same memory"
            )
        taken[group.pool].update(table)
    return tables, True


def _is_table(entry: object) -> bool:
    return isinstance(entry, Sequence) or bool(getattr(entry, "ndim", 0))


def _parse_table(name: str, given: Any, group: Group) -> list[int]:
    def parse(ids: object) -> list[int]:
        if not group.num_blocks:  # this device holds no layer of it, so any ids will do
            return parse_ints(name, ids, limits.BLOCKS).tolist()
        return parse_blocks(name, ids, group.num_blocks)

    if group.window and isinstance(given, list | tuple):
        ids = iter(parse([block for block in given if block is not None]))
        return [ABSENT if block is None else next(ids) for block in given]
    table = parse(given)
    if group.state and len(table) > 1:
        raise InvalidArgumentError(f"{name}= has {len(table)} blocks, but a state is in one")
    return table


def as_given(tables: Tables, nested: bool) -> list[Any]:
    """Tables in the form in which the caller gave them."""
    return [_shown(table) for table in tables] if nested else _shown(tables[0])


def _shown(table: list[int]) -> list[Any]:
    if ABSENT not in table:
        return table
    return [None if block == ABSENT else block for block in table]


def common_groups(layouts: Sequence[Layout]) -> tuple[Group, ...]:
    """An engine's groups, from its ranks' layouts. Each has the blocks that all its holders do."""
    common = []
    for on_each_rank in zip(*(layout.cache_groups for layout in layouts), strict=True):
        held = [group for group in on_each_rank if group.num_blocks] or on_each_rank
        least = min(group.num_blocks for group in held)
        row_tokens = math.gcd(*(group.row_tokens for group in held))
        common.append(replace(held[0], num_blocks=least, row_tokens=row_tokens))
    return tuple(common)


def shortage(name: str, group: Group, table: list[int], tokens: int, start: int = 0) -> str:
    """Why a table cannot hold a group's `tokens` from block `start` on, if it cannot."""
    if not group.num_blocks:  # with none of its layers here, we cannot know how long its rows are
        return ""
    least = group.least_blocks(tokens)
    if len(table) < least:
        if group.state:
            return f"{name}= has no block for the state"
        size = group.block_size
        return f"{tokens} tokens need {least} blocks of {size}, but {name}= has {len(table)}"
    needed = group.blocks_for(tokens)
    start = max(start, needed.start)
    if group.window and ABSENT in table[start : needed.stop]:
        return (
            f"entry {table.index(ABSENT, start)} of {name}= is None, but the window of "
            f"{group.window} tokens needs every entry from {start} on"
        )
    return ""


def check_length(groups: Sequence[Group], num_tokens: int) -> None:
    """A prompt must be within the limits, however little of it is written so far."""
    if num_tokens > limits.TOKENS:
        raise InvalidArgumentError(
            f"num_tokens must be within the limit, at most {limits.TOKENS}, not {num_tokens}",
            status=Status.SEQ_LEN_OVER_LIMIT,
        )
    if num_tokens * len(groups) <= limits.BLOCKS:  # even in blocks of one token
        return
    blocks = sum(group.blocks_for(num_tokens).stop for group in groups)
    if blocks > limits.BLOCKS:
        raise InvalidArgumentError(
            f"{num_tokens} tokens need {blocks} entries in their block tables, and the limit is "
            f"{limits.BLOCKS}; use larger blocks",
            status=Status.SEQ_LEN_OVER_LIMIT,
        )


def check_written(tables: Tables, groups: Sequence[Group], written: int, whole: bool) -> None:
    """An offer's tables must have room for the `written` tokens.

    Windows and state are checked only once the `whole` prompt is written, since they move last.
    """
    for number, (group, table) in enumerate(zip(groups, tables, strict=True)):
        if not (whole or group.prefix):
            continue
        name = f"blocks[{number}]" if len(groups) > 1 else "blocks"
        if cause := shortage(name, group, table, written):
            raise InvalidArgumentError(cause, status=Status.SEQ_LEN_OVER_LIMIT)
