"""Finds the tensors behind the addresses that SGLang gives a transfer backend.

Each kind of model and device has a pool class of its own, with its tensors under other attributes.
But for all of them, SGLang lists the memory that must move in one form, its `KVArgs`: an address, a
size and the bytes of a block, for each *entry*. pdkv needs tensors and not addresses, so each entry
becomes a view of whichever tensor of the pool holds that address. It is named for its layer in the
whole model, so that it pairs with the same layer however the other server divides them.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

import pdkv
from pdkv.integrations.refusals import unsupported

ANOTHER_BACKEND = "use another transfer backend"

# SGLang's names for the lists that hold layers of a window, and of a sparse attention's indexer
WINDOW = "swa"
INDEXER = "dsa"

Layers = dict[str, list[pdkv.CacheTensor]]


@dataclass(frozen=True)
class Holder:
    """One of a pool's tensors."""

    tensor: Any
    attribute: str
    owners: tuple[Any, ...]  # from the pool down to the object that has the attribute
    is_draft: bool

    @property
    def owner(self) -> Any:
        return self.owners[-1]

    def holds(self, address: int, nbytes: int) -> bool:
        offset = address - self.tensor.data_ptr()
        return bool(self.tensor.is_contiguous() and 0 <= offset <= self.tensor.nbytes - nbytes)

    def view(self, address: int, nbytes: int) -> Any:
        first = (address - self.tensor.data_ptr()) // self.tensor.itemsize
        return self.tensor.view(-1)[first : first + nbytes // self.tensor.itemsize]


@dataclass(frozen=True)
class Entry:
    name: str  # the same for all the entries of one layer in one list, such as its K and V
    number: int  # its place in its list
    values: Any  # all of it, on one axis
    block_bytes: int  # the block of a state is what one request has of it
    holder: Holder

    @property
    def blocks(self) -> Any:
        return self.in_blocks_of(self.block_bytes // self.values.itemsize)

    def in_blocks_of(self, *shape: int) -> Any:
        """As many whole blocks of some shape as it has."""
        size = math.prod(shape)
        return self.values[: len(self.values) // size * size].view(-1, *shape)

    def on_every_rank(self, blocks: Any = None) -> pdkv.CacheTensor:
        """Its blocks, or others made of them, as bytes that are never cut or split over ranks."""
        blocks = self.blocks if blocks is None else blocks
        return pdkv.CacheTensor(
            blocks.unsqueeze(1), heads=range(1), layout="sglang-page", optional=self.holder.is_draft
        )


class Finder:
    """Reads SGLang's lists for one rank. `has_every_layer` is false if ranks divide the layers."""

    def __init__(self, target: Any, draft: Any, *, has_every_layer: bool) -> None:
        # The target's come first, since a draft's pool may refer to them too.
        self._holders = [*_holders(target, is_draft=False), *_holders(draft, is_draft=True)]
        self._target = target
        self._has_every_layer = has_every_layer

    def entries(
        self,
        kind: str,
        addresses: Sequence[int],
        sizes: Sequence[int],
        block_sizes: Sequence[int],
        layer_ids: Sequence[int],
    ) -> list[Entry]:
        """The entries of one list that are not empty. SGLang gives `layer_ids` for some pools."""
        of_target: list[Entry | None] = []
        of_draft: list[Entry | None] = []
        for number, (address, nbytes, block_bytes) in enumerate(
            zip(addresses, sizes, block_sizes, strict=True)
        ):
            if not nbytes:  # a layer that has nothing of this kind; a draft has no such layer
                of_target.append(None)
                continue
            holder = self._holder_of(kind, address, nbytes)
            entry = Entry("", number, holder.view(address, nbytes), block_bytes, holder)
            (of_draft if holder.is_draft else of_target).append(entry)
        return [
            *self._named(kind, kind, of_target, layer_ids),
            *self._named(kind, f"draft.{kind}", of_draft, layer_ids),
        ]

    def _holder_of(self, kind: str, address: int, nbytes: int) -> Holder:
        for holder in self._holders:
            if holder.holds(address, nbytes):
                return holder
        pool = type(self._target).__name__
        raise unsupported(f"{pool}, whose {kind} memory is in none of its tensors", ANOTHER_BACKEND)

    def _named(
        self, kind: str, prefix: str, entries: list[Entry | None], layer_ids: Sequence[int]
    ) -> Iterator[Entry]:
        """The target's or the draft's entries of a list, with their names."""
        for place, entry in enumerate(entries):
            if entry is None:
                continue
            pool = entry.holder.owners[0]
            if not layer_ids:
                layer = self._layer_at(place, len(entries), kind, entry.holder)
            elif kind == INDEXER and hasattr(pool, "full_kv_pool") and not entry.holder.is_draft:
                # These ids count only the attention layers of this pipeline stage.
                layer = _layers_in(pool, kind)[layer_ids[entry.number]]
            else:
                layer = layer_ids[entry.number]
            yield replace(entry, name=f"{prefix}.{layer}")

    def _layer_at(self, place: int, count: int, kind: str, holder: Holder) -> int:
        """The layer of an entry in a list that has no ids.

        Such a list goes through the pool's layers once for each of their tensors, as for K and then
        for V. If it does not, the entry's place must do, which is the same on both servers only if
        both list every layer.
        """
        pool = holder.owners[0]
        layers = _layers_in(pool, kind)
        if not compresses(pool) and layers and count % len(layers) == 0:
            return layers[place % len(layers)]
        if self._has_every_layer or holder.is_draft:
            return place
        raise unsupported(
            f"dividing the layers of {type(pool).__name__}, which does not say to which layers its "
            f"{kind} memory belongs",
            "leave out --pp-size",
        )


def compresses(pool: Any) -> bool:
    """Whether a pool keeps one row for several tokens, at ratios that differ between layers."""
    return hasattr(pool, "compression_ratios")


def _layers_in(pool: Any, kind: str) -> list[int]:
    """The model's numbers of the layers that a pool has in a list of this kind."""
    if hasattr(pool, "layers_mapping"):  # windows beside full attention
        return [
            layer
            for layer, (_, has_window) in pool.layers_mapping.items()
            if has_window == (kind == WINDOW)
        ]
    if hasattr(pool, "full_attention_layer_id_mapping"):  # recurrent layers beside it
        return list(pool.full_attention_layer_id_mapping)
    return list(range(pool.start_layer, pool.start_layer + pool.layer_num))


def layers_of(tensors: Iterable[tuple[str, pdkv.CacheTensor]]) -> Layers:
    """A group's layers, from their names and tensors.

    All are cut to one number of blocks, since pools that share block numbers differ in padding.
    """
    tensors = list(tensors)
    length = min((len(each.tensor) // each.kernel_blocks for _, each in tensors), default=0)
    layers: Layers = defaultdict(list)
    for name, each in tensors:
        layers[name].append(replace(each, tensor=each.tensor[: length * each.kernel_blocks]))
    return dict(layers)


def _members(owner: Any) -> Iterator[tuple[str, Any]]:
    """An object's attributes, and what its lists and dicts hold, under the attribute's name."""
    for name, value in getattr(owner, "__dict__", {}).items():
        if isinstance(value, dict):
            value = list(value.values())
        for each in value if isinstance(value, list | tuple) else [value]:
            yield name, each


def tensors_of(owner: Any) -> Iterator[tuple[str, Any]]:
    for name, each in _members(owner):
        if isinstance(each, torch.Tensor) and each.numel():
            yield name, each


def _holders(pool: Any, *, is_draft: bool) -> Iterator[Holder]:
    """The tensors of a pool and of SGLang's objects in it, the nearest first."""
    seen = {id(pool)}
    paths: deque[tuple[Any, ...]] = deque([(pool,)])
    while paths:
        owners = paths.popleft()
        for attribute, tensor in tensors_of(owners[-1]):
            yield Holder(tensor, attribute, owners, is_draft)
        for _, each in _members(owners[-1]):
            if type(each).__module__.startswith("sglang.") and id(each) not in seen:
                seen.add(id(each))
                paths.append((*owners, each))
