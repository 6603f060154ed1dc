"""SGLang's memory pools as a `pdkv.KVCache`.

SGLang lists what must move as addresses and sizes (its `KVArgs`), in the same way on every device.
Each entry becomes a view of the pool's tensor that holds that address.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

import pdkv

_PREFIX, _WINDOW, _STATE = "dsa", "swa", "mamba"  # SGLang's names for what is beside the KV


def unsupported(what: str, remedy: str) -> pdkv.InvalidArgumentError:
    return pdkv.InvalidArgumentError(
        f"the pdkv transfer backend does not support {what}; {remedy}",
        status=pdkv.Status.FEATURE_NOT_ENABLED,
    )


@dataclass(frozen=True)
class Pools:
    """One rank's. The counts of KV heads are the whole model's."""

    args: Any
    target: Any
    heads: int
    rank: int = 0
    ranks: int = 1
    window: int | None = None
    window_heads: int = 0
    draft: Any = None
    draft_heads: int = 0

    def cache(self) -> pdkv.KVCache:
        """The groups are the prefix, and then each window and state in SGLang's order."""
        args, page = self.args, self.args.page_size
        full, draft = (getattr(pool, "full_kv_pool", pool) for pool in (self.target, self.draft))
        entries = list(zip(args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens, strict=True))
        split = len(entries) - args.num_draft_entries
        prefix = self._pages("kv", full, self.heads, entries[:split])
        prefix |= self._pages("draft", draft, self.draft_heads, entries[split:])
        others = []
        for at, kind in enumerate(each.value for each in args.state_types):
            lists = args.state_data_ptrs[at], args.state_data_lens[at], args.state_item_lens[at]
            entries = list(zip(*lists, strict=True))
            if kind == _PREFIX:
                prefix |= _index_pages(full, draft, entries)
            elif kind == _WINDOW:
                layers = self._pages("window", self.target.swa_kv_pool, self.window_heads, entries)
                # The prefix cache may keep the window's first page, so all of that must be right.
                group = pdkv.CacheGroup(
                    layers, block_size=page, window=self.window, whole_blocks=True
                )
                others.append(group)
            elif kind == _STATE:
                others.append(pdkv.CacheGroup(dict(self._states(at, entries)), state=True))
            else:
                raise unsupported(f"this model's {kind!r} state", "use another transfer backend")
        return pdkv.KVCache.of_groups(
            [pdkv.CacheGroup(_of_equal_length(prefix), block_size=page), *others],
            shard=pdkv.Shard(rank=self.rank, world_size=self.ranks, heads=self._own_heads),
            # SGLang stores every 8-bit float as uint8, so the tensors do not show which it is.
            model=f"sglang {full.dtype}",
        )

    def tables(self, pages: list[int], state_indices: Sequence[Any] | None) -> list[list[Any]]:
        """A block table for each group. `state_indices` come only with a prompt's last pages."""
        tables: list[list[Any]] = [pages]
        for at, kind in enumerate(each.value for each in self.args.state_types):
            if kind == _PREFIX:
                continue
            if state_indices is None:
                tables.append([])
            elif kind == _WINDOW:
                tables.append(
                    [None] * (len(pages) - len(state_indices[at])) + state_indices[at].tolist()
                )
            else:
                tables.append(state_indices[at][0].reshape(-1).tolist())
        return tables

    @property
    def _own_heads(self) -> range:
        return self._heads(getattr(self.target, "full_kv_pool", self.target), self.heads)

    def _heads(self, pool: Any, total: int) -> range:
        """Where there are more ranks than heads, neighbours hold the same one. So it is in MLA."""
        if hasattr(pool, "kv_lora_rank"):
            return range(1)
        first = self.rank * (total // pool.head_num) // self.ranks * pool.head_num
        return range(first, first + pool.head_num)

    def _pages(
        self, name: str, pool: Any, total_heads: int, entries: Sequence[tuple[int, int, int]]
    ) -> dict[str, pdkv.CacheTensor]:
        if not entries:
            return {}
        if (order := getattr(pool, "kv_cache_layout", "nhd")) != "nhd":
            raise unsupported(f"the KV cache layout {order!r}", "use the default, 'nhd'")
        heads, packed = self._heads(pool, total_heads), getattr(pool, "use_fia_nz", False)
        inner = (len(heads), -1) if packed else (self.args.page_size, len(heads), -1)
        return {
            f"{name}.{number}": pdkv.CacheTensor(
                _view(name, entry, pool)[1].unflatten(1, inner),
                heads=None if heads == self._own_heads else heads,
                optional=name == "draft",
                layout="sglang-fia-nz" if packed else None,
            )
            for number, entry in enumerate(entries)
            if entry[1]
        }

    def _states(
        self, at: int, entries: Sequence[tuple[int, int, int]]
    ) -> Iterator[tuple[str, tuple[pdkv.CacheTensor, ...]]]:
        """Each is [slot, row, channel, ...]. A convolution's channels are several parts in a row,
        each of which is split over the ranks by itself."""
        args = self.args
        for number, entry in enumerate(entries):
            field, slots = _view("state", entry, self.target.mamba_pool.mamba_cache)
            name, channels = f"state.{number}", args.state_dim_per_tensor[at][number]
            if not channels:  # every rank has all of it
                yield name, (pdkv.CacheTensor(slots.unflatten(1, (1, 1, -1)), heads=range(1)),)
                continue
            slots = slots.unflatten(1, (args.state_slice_outer_counts[at][number], channels, -1))
            parts = args.state_conv_shard_groups[at][number] or ()
            if sum(parts) == channels * self.ranks:
                sizes = [part // self.ranks for part in parts]
            else:
                sizes = [channels]
                if field == "conv":  # its parts are unknown, so only an equal split can read it
                    name += f" at TP {self.ranks}"
            yield (
                name,
                tuple(
                    pdkv.CacheTensor(part, heads=range(self.rank * size, (self.rank + 1) * size))
                    for part, size in zip(slots.split(sizes, dim=2), sizes, strict=True)
                ),
            )


def _index_pages(
    target: Any, draft: Any, entries: Sequence[tuple[int, int, int]]
) -> dict[str, pdkv.CacheTensor]:
    """A sparse attention's indexer has the KV's page numbers, and every rank has all of it."""
    return {
        f"index.{number}": pdkv.CacheTensor(
            _view("index", entry, target, draft)[1].unsqueeze(1),
            heads=range(1),
            optional=not _holder(entry, target),
            layout="sglang-index",
        )
        for number, entry in enumerate(entries)
        if entry[1]
    }


def _of_equal_length(layers: dict[str, pdkv.CacheTensor]) -> dict[str, pdkv.CacheTensor]:
    """Pools that share page numbers differ in their padding."""
    pages = min(len(each.tensor) for each in layers.values())
    return {name: replace(each, tensor=each.tensor[:pages]) for name, each in layers.items()}


def tensors_of(owner: Any) -> Iterator[tuple[str, Any]]:
    """The tensors among an object's attributes, or in its lists, under the attribute's name."""
    for name, value in getattr(owner, "__dict__", {}).items():
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, torch.Tensor) and each.numel():
                yield name, each


def _holder(entry: tuple[int, int, int], *owners: Any) -> tuple[str, Any] | None:
    address, size, _ = entry
    for name, tensor in (each for owner in owners for each in tensors_of(owner)):
        if tensor.is_contiguous() and 0 <= address - tensor.data_ptr() <= tensor.nbytes - size:
            return name, tensor
    return None


def _view(what: str, entry: tuple[int, int, int], *owners: Any) -> tuple[str, Any]:
    """An entry as [page or slot, values], and the name of the attribute that holds it."""
    address, size, item = entry
    if not (found := _holder(entry, *owners)):
        raise unsupported(
            f"{type(owners[0]).__name__}, whose {what} memory is in none of its tensors",
            "use another transfer backend",
        )
    name, tensor = found
    first, width = ((address - tensor.data_ptr()) // tensor.itemsize), item // tensor.itemsize
    return name, tensor.view(-1)[first : first + size // item * width].view(-1, width)
