"""SGLang's memory pools as a `pdkv.KVCache`. What SGLang calls a page is a block here.

Each kind of model and device has a pool class of its own, with its tensors under other attributes.
But for all of them, SGLang lists the memory that must move in one form, its `KVArgs`: an address, a
size and the bytes of a block, for each buffer. pdkv needs tensors and not addresses, so each entry
of those lists becomes a view of whichever tensor of the pool holds that address.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

import pdkv
from pdkv.integrations.refusals import unsupported

# SGLang calls everything beside the KV of full attention a "state". These are its names for them.
_INDEXER = "dsa"
_WINDOW = "swa"
_RECURRENT = "mamba"

_Layers = dict[str, pdkv.CacheTensor]


@dataclass(frozen=True)
class _Buffer:
    """One entry of SGLang's lists."""

    address: int
    nbytes: int
    block_bytes: int  # or those of one request's slot, for a recurrent state


def _buffers(addresses: list[int], sizes: list[int], block_sizes: list[int]) -> list[_Buffer]:
    return [
        _Buffer(address, nbytes, block_bytes)
        for address, nbytes, block_bytes in zip(addresses, sizes, block_sizes, strict=True)
    ]


@dataclass(frozen=True)
class Pools:
    """One rank's pools. The counts of KV heads are the whole model's, and not this rank's."""

    args: Any  # SGLang's `KVArgs`
    target: Any  # the model's own pool, as opposed to its draft's
    heads: int
    rank: int = 0  # among the attention's tensor-parallel `ranks`, which share the heads
    ranks: int = 1
    window: int | None = None
    window_heads: int = 0
    draft: Any = None
    draft_heads: int = 0
    shard: pdkv.Shard = field(default_factory=pdkv.Shard)  # its place in the whole engine

    @property
    def block_size(self) -> int:
        return int(self.args.page_size)

    def cache(self, groups: Sequence[pdkv.CacheGroup] | None = None) -> pdkv.KVCache:
        """The cache of this rank's `groups()`, or of a list that has those among others."""
        return pdkv.KVCache.of_groups(
            groups or self.groups(),
            shard=replace(self.shard, heads=self._own_heads),
            # SGLang stores every 8-bit float as uint8, so the tensors do not show which it is.
            model=f"sglang {_full_attention(self.target).dtype}",
        )

    def groups(self) -> list[pdkv.CacheGroup]:
        """The first group keeps every token. Windows and states follow, in SGLang's order."""
        args = self.args
        full = _full_attention(self.target)
        draft = _full_attention(self.draft)
        buffers = _buffers(args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens)
        first_of_draft = len(buffers) - args.num_draft_entries
        prefix = self._attention("kv", full, self.heads, buffers[:first_of_draft])
        prefix |= self._attention("draft", draft, self.draft_heads, buffers[first_of_draft:])
        other_groups = []
        for at, kind in enumerate(self._state_kinds):
            buffers = _buffers(
                args.state_data_ptrs[at], args.state_data_lens[at], args.state_item_lens[at]
            )
            if kind == _INDEXER:
                prefix |= _indexer(full, draft, buffers)
            elif kind == _WINDOW:
                other_groups.append(self._window_group(buffers))
            elif kind == _RECURRENT:
                other_groups.append(self._recurrent_group(at, buffers))
            else:
                raise unsupported(f"this model's {kind!r} state", "use another transfer backend")
        every_token = pdkv.CacheGroup(_of_equal_length(prefix), block_size=self.block_size)
        return [every_token, *other_groups]

    def tables(self, blocks: list[int], state_indices: Sequence[Any] | None) -> list[list[Any]]:
        """A block table for each group. `state_indices` come only with a prompt's last blocks."""
        tables: list[list[Any]] = [blocks]
        for at, kind in enumerate(self._state_kinds):
            if kind == _INDEXER:
                continue  # it is in the first group
            if state_indices is None:
                tables.append([])
            elif kind == _WINDOW:
                in_window = state_indices[at].tolist()
                tables.append([None] * (len(blocks) - len(in_window)) + in_window)
            else:
                tables.append(state_indices[at][0].reshape(-1).tolist())
        return tables

    @property
    def _state_kinds(self) -> list[str]:
        return [each.value for each in self.args.state_types]

    @property
    def _own_heads(self) -> range:
        return self._heads_in(_full_attention(self.target), self.heads)

    def _heads_in(self, pool: Any, total: int) -> range:
        """Which of its `total` KV heads a pool holds on this rank."""
        if hasattr(pool, "kv_lora_rank"):  # MLA, whose one latent head is on every rank
            return range(1)
        # If there are more ranks than shares, neighbouring ranks hold the same share.
        shares = total // pool.head_num
        first = self.rank * shares // self.ranks * pool.head_num
        return range(first, first + pool.head_num)

    def _attention(self, name: str, pool: Any, total_heads: int, buffers: list[_Buffer]) -> _Layers:
        if not buffers:
            return {}
        order = getattr(pool, "kv_cache_layout", "nhd")
        if order != "nhd":
            raise unsupported(f"the KV cache layout {order!r}", "use the default, 'nhd'")
        heads = self._heads_in(pool, total_heads)
        packed = getattr(pool, "use_fia_nz", False)  # in the NPU's NZ order, which is left opaque
        block_shape = (len(heads), -1) if packed else (self.block_size, len(heads), -1)
        return {
            f"{name}.{number}": pdkv.CacheTensor(
                _view(name, buffer, pool).unflatten(1, block_shape),
                heads=None if heads == self._own_heads else heads,
                optional=name == "draft",
                layout="sglang-fia-nz" if packed else None,
            )
            for number, buffer in enumerate(buffers)
            if buffer.nbytes
        }

    def _window_group(self, buffers: list[_Buffer]) -> pdkv.CacheGroup:
        return pdkv.CacheGroup(
            self._attention("window", self.target.swa_kv_pool, self.window_heads, buffers),
            block_size=self.block_size,
            window=self.window,
            # The prefix cache may keep the window's first block, so all of that must be right.
            whole_blocks=True,
        )

    def _recurrent_group(self, at: int, buffers: list[_Buffer]) -> pdkv.CacheGroup:
        """The recurrent states, each as [slot, row, channel, ...]. Channels count as heads.

        A convolution's channels are several parts side by side. Each part is split over the ranks
        by itself, so each becomes a tensor of its own.
        """
        args = self.args
        pool = self.target.mamba_pool.mamba_cache
        layers = {}
        for number, buffer in enumerate(buffers):
            name = f"state.{number}"
            slots = _view("state", buffer, pool)
            channels = args.state_dim_per_tensor[at][number]
            if not channels:  # every rank has all of it
                layers[name] = [pdkv.CacheTensor(slots.unflatten(1, (1, 1, -1)), heads=range(1))]
                continue
            slots = slots.unflatten(1, (args.state_slice_outer_counts[at][number], channels, -1))
            parts = args.state_conv_shard_groups[at][number] or ()  # their sizes over all ranks
            if sum(parts) == channels * self.ranks:
                sizes = [part // self.ranks for part in parts]
            else:
                sizes = [channels]
                if _is_convolution(buffer, pool):
                    # Its parts are unknown. This name pairs it only with a server of equal size.
                    name += f" at TP {self.ranks}"
            layers[name] = [
                pdkv.CacheTensor(part, heads=range(self.rank * size, (self.rank + 1) * size))
                for part, size in zip(slots.split(sizes, dim=2), sizes, strict=True)
            ]
        return pdkv.CacheGroup(layers, state=True)


def _full_attention(pool: Any) -> Any:
    """A hybrid model's pool wraps one for each kind of layer."""
    return getattr(pool, "full_kv_pool", pool)


def _is_convolution(buffer: _Buffer, pool: Any) -> bool:
    return any(name == "conv" and _holds(tensor, buffer) for name, tensor in tensors_of(pool))


def _indexer(target: Any, draft: Any, buffers: list[_Buffer]) -> _Layers:
    """A sparse attention's indexer. It has the KV's block numbers, and every rank has all of it."""
    return {
        f"index.{number}": pdkv.CacheTensor(
            _view("index", buffer, target, draft).unsqueeze(1),
            heads=range(1),
            optional=_tensor_with(buffer, target) is None,  # it is the draft's
            layout="sglang-index",
        )
        for number, buffer in enumerate(buffers)
        if buffer.nbytes
    }


def _of_equal_length(layers: _Layers) -> _Layers:
    """Cut the layers to one number of blocks. Pools that share block numbers differ in padding."""
    length = min(len(each.tensor) for each in layers.values())
    return {name: replace(each, tensor=each.tensor[:length]) for name, each in layers.items()}


def tensors_of(owner: Any) -> Iterator[tuple[str, Any]]:
    """The tensors among an object's attributes, or in its lists, under the attribute's name."""
    for name, value in getattr(owner, "__dict__", {}).items():
        members = value if isinstance(value, list | tuple) else [value]
        for each in members:
            if isinstance(each, torch.Tensor) and each.numel():
                yield name, each


def _holds(tensor: Any, buffer: _Buffer) -> bool:
    offset = buffer.address - tensor.data_ptr()
    return bool(tensor.is_contiguous() and 0 <= offset <= tensor.nbytes - buffer.nbytes)


def _tensor_with(buffer: _Buffer, *pools: Any) -> Any:
    """The first of the pools' tensors that holds all of the buffer, or None."""
    for pool in pools:
        for _, tensor in tensors_of(pool):
            if _holds(tensor, buffer):
                return tensor
    return None


def _view(what: str, buffer: _Buffer, *pools: Any) -> Any:
    """A buffer as a tensor of [block or slot, values]."""
    tensor = _tensor_with(buffer, *pools)
    if tensor is None:
        raise unsupported(
            f"{type(pools[0]).__name__}, whose {what} memory is in none of its tensors",
            "use another transfer backend",
        )
    first = (buffer.address - tensor.data_ptr()) // tensor.itemsize
    num_blocks = buffer.nbytes // buffer.block_bytes
    width = buffer.block_bytes // tensor.itemsize
    return tensor.view(-1)[first : first + num_blocks * width].view(-1, width)
