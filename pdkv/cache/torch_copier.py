"""The device's copier: gathers, scatters and zeroing as tensor operations.

Three facts shape it. CANN copies a strided view out and back whole in order to index it, which can
undo what the engine wrote meanwhile, so only flat views of an allocation are indexed. Its vector
cores index int32 and int8, but leave int16 and uint8 to a slow CPU. And each torch call gives up
the GIL, so one index serves all the tensors of one shape in an allocation.

A view never spans two allocations, since what lies between them may not be mapped. Tensors that
are allocations of their own therefore cost one call each, and share one index.
"""

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pdkv.cache.kv_cache import KVCache
from pdkv.cache.layout import REMEMBERED_CUTS, Cut, Selection
from pdkv.cache.memory import flat_bytes, torch_for
from pdkv.cache.strides import Strides, strides_of

# CANN expands a written scalar to the size of all that it is written to.
_ZEROED_AT_ONCE = 64 << 20


class _Pattern(NamedTuple):
    """How some cuts of one allocation lie in a flat view of it, as [line, `unit` bytes]."""

    word: int  # bytes
    unit: int
    rows: int  # how many of a block's rows are moved together, as one step
    block_stride: int  # in lines, as are the rest
    step_stride: int
    starts: tuple[int, ...]  # of each cut
    lines: tuple[int, ...]  # of one step, from its start


class _Batch(NamedTuple):
    """The allocations that one index serves."""

    pattern: _Pattern
    first_step: Any  # on the device: the lines of the first step of block 0, as [cut, 1, line]
    views: list[Any]
    row_bytes: int  # over all its cuts


class _Order(NamedTuple):
    """Cut a buffer into pieces of these bytes for each row, and join them in this order."""

    row_bytes: list[int]
    pieces: list[int]


class _Plan(NamedTuple):
    """Batches read and write their cuts one after another, which may not be staging's order."""

    batches: list[_Batch]
    to_staging: _Order | None  # None if the two orders are the same
    from_staging: _Order | None


class TorchCopier:
    """Its operations run on a stream of their own, and have finished when a method returns."""

    def __init__(self, cache: KVCache) -> None:
        self._torch = torch = torch_for(cache.device)
        self._cache = cache
        self._device = cache.device
        self._layout = cache._layout
        self._streams = torch.get_device_module(cache.device)
        self._stream = self._streams.Stream(cache.device) if cache.device != "cpu" else None
        # The narrowest dtype comes last and is kept, since only it surely reaches the last byte.
        members = sorted(cache._placed, key=lambda each: -each.memory.itemsize)
        tensors = {each.memory.allocation: each.given.tensor for each in members}
        self._flat = {where: flat_bytes(tensor, where) for where, tensor in tensors.items()}
        self._plan = functools.lru_cache(REMEMBERED_CUTS)(self._plan_copy)
        self._zeroing = functools.lru_cache(REMEMBERED_CUTS)(self._plan_zeroing)

    def copy(self, selection: Selection, slot: Any, *, gather: bool) -> None:
        torch, first, count = self._torch, selection.first, selection.count
        with self._side_stream():
            plan = self._plan(selection.cuts, math.gcd(first, count, selection.rows(self._layout)))
            slot = slot[: selection.nbytes(self._layout)]
            slot = torch.from_numpy(slot) if isinstance(slot, np.ndarray) else slot
            packed = slot = slot.view(torch.int8)
            if plan.from_staging:
                packed = torch.empty_like(slot)
                if not gather:
                    self._reorder(slot, plan.from_staging, count, packed)
            at = 0
            for batch in plan.batches:
                index = self._index(batch, selection)
                size, like = count * batch.row_bytes, batch.views[0]
                lines = packed[at : at + size].view(like.dtype).view(-1, len(index), like.shape[1])
                for view, values in zip(batch.views, lines.unbind(), strict=True):
                    if gather:
                        torch.index_select(view, 0, index, out=values)
                    else:
                        view.index_put_((index,), values)
                at += size
            if gather and plan.to_staging:
                self._reorder(packed, plan.to_staging, count, slot)

    def zero(self, selection: Selection) -> None:
        """Either whole entries, or some rows of one."""
        layout, cuts, count = self._layout, selection.cuts, selection.count
        rows = selection.rows(layout)
        with self._side_stream():
            if count < rows:
                batches = self._plan(cuts, math.gcd(selection.first, count, rows)).batches
            else:
                batches = self._zeroing(cuts, rows)
            for batch in batches:
                block_bytes = rows * batch.row_bytes // len(batch.views)
                most = rows * max(1, _ZEROED_AT_ONCE // block_bytes)
                zero = batch.views[0].new_zeros(())
                for at in range(0, count, most):
                    some = selection.part(layout, at, min(most, count - at), cuts)
                    index = self._index(batch, some)
                    for view in batch.views:
                        view.index_put_((index,), zero)

    def _index(self, batch: _Batch, selection: Selection) -> Any:
        pattern, first, rows = batch.pattern, selection.first, selection.rows(self._layout)
        listed, row = np.divmod(np.arange(first, first + selection.count, pattern.rows), rows)
        entry_rows = self._layout.tilings[selection.cuts[0].tensor].rows
        entry, row = np.divmod(np.array(selection.blocks)[listed] * rows + row, entry_rows)
        steps = entry * pattern.block_stride + row // pattern.rows * pattern.step_stride
        return (batch.first_step + self._upload(steps[:, None])).view(-1)

    def _upload(self, numbers: Any) -> Any:
        return self._torch.from_numpy(numbers).to(self._device)

    def _reorder(self, source: Any, order: _Order, count: int, out: Any) -> None:
        pieces = source.split_with_sizes([count * size for size in order.row_bytes])
        self._torch.cat([pieces[at] for at in order.pieces], out=out)

    def _plan_copy(self, cuts: tuple[Cut, ...], rows: int) -> _Plan:
        """For selections that start and end at a multiple of `rows`."""
        strides = strides_of(self._cache, cuts)
        batches, order = self._batches(cuts, strides, rows)
        if order == sorted(order):
            return _Plan(batches, None, None)
        sizes = [each.heads * each.width for each in strides]
        back = np.argsort(order).tolist()
        return _Plan(batches, _Order([sizes[at] for at in order], back), _Order(sizes, order))

    def _plan_zeroing(self, cuts: tuple[Cut, ...], rows: int) -> list[_Batch]:
        """For whole entries, which have `rows`."""
        strides = [_in_any_order(each, rows) for each in strides_of(self._cache, cuts)]
        return self._batches(cuts, strides, rows)[0]

    def _batches(
        self, cuts: Sequence[Cut], strides: Sequence[Strides], rows: int
    ) -> tuple[list[_Batch], list[int]]:
        """The batches, and the numbers of the cuts in the order in which those take them."""
        alike: dict[tuple[range, tuple[int, ...]], list[int]] = defaultdict(list)
        for at, (cut, each) in enumerate(zip(cuts, strides, strict=True)):
            alike[self._cache._placed[cut.tensor].memory.allocation, each[1:]].append(at)

        views: dict[_Pattern, list[Any]] = defaultdict(list)
        taken: dict[_Pattern, list[int]] = defaultdict(list)
        for (allocation, _), numbers in alike.items():
            members = [strides[at] for at in numbers]
            start = min(each.address for each in members)
            pattern = _pattern(members, rows, start, allocation)
            flat = self._flat[allocation][start - allocation.start :]
            flat = flat[: len(flat) - len(flat) % pattern.unit]
            word = self._torch.int32 if pattern.word == 4 else self._torch.int8
            views[pattern].append(flat.view(word).view(-1, pattern.unit // pattern.word))
            taken[pattern] += numbers

        # Those in int32 go first, so that each starts at a multiple of four bytes.
        patterns = sorted(views, key=lambda pattern: -pattern.word)
        batches = [
            _Batch(
                pattern,
                self._upload(np.add.outer(pattern.starts, pattern.lines)[:, None]),
                views[pattern],
                sum(strides[at].heads * strides[at].width for at in taken[pattern]),
            )
            for pattern in patterns
        ]
        return batches, [at for pattern in patterns for at in taken[pattern]]

    @contextlib.contextmanager
    def _side_stream(self) -> Iterator[None]:
        # Engines make their caches in inference mode, and only that mode may write to them.
        with self._torch.inference_mode():
            if self._stream is None:
                yield
                return
            self._streams.set_device(self._device)
            try:
                with self._streams.stream(self._stream):
                    yield
            finally:  # also after an error: what was queued must not land later
                self._stream.synchronize()


def _pattern(members: Sequence[Strides], rows: int, start: int, allocation: range) -> _Pattern:
    """The widest lines for cuts that differ only in address, in a view that begins at `start`."""
    _, block, step, head, heads, run = members[0]
    runs = [at * head for at in range(heads)]
    if heads == 1 or head == run:
        run, runs = run * heads, [0]
    if len(runs) == 1 and step == run:
        run = step = run * rows
    else:
        rows = 1
    starts = [each.address - start for each in members]
    unit = math.gcd(run, block, step, *runs, *starts)
    word = 4 if math.gcd(unit, start, allocation.start) % 4 == 0 else 1
    lines = itertools.chain(*(range(at // unit, (at + run) // unit) for at in runs))
    in_lines = tuple(at // unit for at in starts)
    return _Pattern(word, unit, rows, block // unit, step // unit, in_lines, tuple(lines))


def _in_any_order(each: Strides, rows: int) -> Strides:
    """Zeroes have no order, so a block that is contiguous by head counts as contiguous by row."""
    if (each.row, each.head) == (each.width, rows * each.width):
        return each._replace(row=each.heads * each.width, head=each.width)
    return each
