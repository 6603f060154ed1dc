"""SGLang's memory pools as a `pdkv.KVCache`. What SGLang calls a page is a block here.

SGLang has one list of entries for the KV of full attention, and one for each *state*, which is its
word for all else that must move. Each kind of state has its own block numbers, or shares another's.
This file sorts the entries into groups that share a table, and makes a request's tables.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import pdkv
from pdkv.integrations.refusals import unsupported
from pdkv.integrations.sglang import states
from pdkv.integrations.sglang.entries import (
    ANOTHER_BACKEND,
    INDEXER,
    WINDOW,
    Entry,
    Finder,
    compresses,
    layers_of,
)
from pdkv.integrations.sglang.states import Recurrent, Ring
from pdkv.integrations.sglang.transfer import Prompt

# The kinds of state, by their values in SGLang's `StateType`.
# These have the KV's block numbers, and every rank has all of them.
_INDEXERS = (INDEXER, "qsa_compressed", "minimax_index_k")
# These have the KV's block numbers and its heads.
_LIKE_KV = ("block_scale", "minimax_dense_kv")
_RINGS: dict[str, Callable[[Entry], Ring | None]] = {
    "c128_state": states.compressor_ring,
    "dsa_tail": states.indexer_tail_ring,
    "qsa_pending": states.pending_keys_ring,
    "request_row": lambda entry: Ring(size=1),
}
_RECURRENT = "mamba"
_COMPRESSED = "dsv4_c128"
KINDS = (*_INDEXERS, *_LIKE_KV, *_RINGS, WINDOW, _RECURRENT, _COMPRESSED)

_COMPRESSED_ROW_TOKENS = 128
_LONGEST_PROMPT = 1 << 27  # that pdkv takes

_Tensors = list[tuple[str, pdkv.CacheTensor]]


class _Request(NamedTuple):
    blocks: list[int]
    state_indices: Sequence[Any]  # for each of SGLang's lists of state
    num_tokens: int
    row: int


class _Part(NamedTuple):
    """A group that moves last, and how to make a request's table for it."""

    group: pdkv.CacheGroup
    table: Callable[[_Request], list[Any]]


@dataclass(frozen=True)
class Heads:
    """Some layers' KV heads in the whole model, and this rank's place among their ranks."""

    total: int
    rank: int
    ranks: int

    def held(self, count: int) -> range:
        """Which they are, if this rank has `count`. With few heads, neighbours have the same."""
        first = self.rank * (self.total // count) // self.ranks * count
        return range(first, first + count)


@dataclass(frozen=True, kw_only=True)
class Pools:
    """One rank's pools."""

    args: Any  # SGLang's `KVArgs`
    shard: pdkv.Shard  # its place in the whole engine
    target: Any  # the model's own pool
    draft: Any  # or None
    heads: Heads
    draft_heads: Heads
    window: int | None
    window_heads: Heads
    recurrent: Recurrent
    has_every_layer: bool

    @property
    def block_size(self) -> int:
        return int(self.args.page_size)

    def cache(self, groups: Sequence[pdkv.CacheGroup] | None = None) -> pdkv.KVCache:
        """The cache of this rank's `groups()`, or of a list that has those among others."""
        # SGLang stores every 8-bit float as uint8, so the tensors do not show which it is.
        model = f"sglang {self.target.dtype} {self.args.kv_layout or ''}".strip()
        return pdkv.KVCache.of_groups(groups or self.groups(), shard=self._shard, model=model)

    def groups(self) -> list[pdkv.CacheGroup]:
        """The first group keeps every token. Windows and states follow."""
        return [self._every_token, *(part.group for part in self._parts)]

    def tables(
        self, blocks: list[int], state_indices: Sequence[Any] | None, prompt: Prompt
    ) -> list[list[Any]]:
        """A table for each group. `state_indices` come only with a prompt's last blocks."""
        if state_indices is None:
            return [blocks, *([] for _ in self._parts)]
        request = _Request(blocks, state_indices, len(prompt.tokens), prompt.row())
        return [blocks, *(part.table(request) for part in self._parts)]

    # SGLang's lists

    @cached_property
    def _finder(self) -> Finder:
        return Finder(self.target, self.draft, has_every_layer=self.has_every_layer)

    @cached_property
    def _kv(self) -> list[Entry]:
        args = self.args
        return self._finder.entries(
            "kv", args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens, args.kv_layer_ids
        )

    @cached_property
    def _states(self) -> list[tuple[str, list[Entry]]]:
        """The kind and the entries of each list of state."""
        args = self.args
        lists = zip(
            args.state_data_ptrs,
            args.state_data_lens,
            args.state_item_lens,
            args.state_layer_ids,
            strict=True,
        )
        found = []
        for state_type, columns in zip(args.state_types, lists, strict=True):
            kind = state_type.value
            if kind not in KINDS:
                raise unsupported(f"this model's {kind!r} state", ANOTHER_BACKEND)
            found.append((kind, self._finder.entries(kind, *columns)))
        return found

    def _lists(self, *kinds: str) -> Iterator[tuple[int, Entry]]:
        """The entries of some kinds of state, each with the number of its list."""
        for at, (kind, entries) in enumerate(self._states):
            if kind in kinds:
                for entry in entries:
                    yield at, entry

    # What is kept for each token

    @cached_property
    def _shard(self) -> pdkv.Shard:
        """It has the heads of the model's full attention."""
        held = [
            self._heads_of(entry, self.heads) for entry in self._kv if not entry.holder.is_draft
        ]
        return replace(self.shard, heads=held[0] if held else range(1))

    @cached_property
    def _every_token(self) -> pdkv.CacheGroup:
        tensors: _Tensors = []
        for entry in self._kv:
            tensor = self._attention(entry, self.heads)
            if not entry.holder.is_draft and not compresses(self.target):
                tensor = replace(tensor, heads=None)  # they are the shard's
            tensors.append((entry.name, tensor))
        for _, entry in self._lists(*_LIKE_KV):
            tensors.append((entry.name, self._attention(entry, self.heads)))
        for _, entry in self._lists(*_INDEXERS):
            tensors.append((entry.name, entry.on_every_rank()))
        return pdkv.CacheGroup(layers_of(tensors), block_size=self.block_size)

    def _heads_of(self, entry: Entry, heads: Heads) -> range:
        holder = entry.holder
        pool = holder.owner
        if compresses(holder.owners[0]) or hasattr(pool, "kv_lora_rank"):
            return range(1)  # a latent head, which is on every rank
        if not hasattr(pool, "kv_cache_layout"):
            raise unsupported(f"the tensors of {type(pool).__name__}", ANOTHER_BACKEND)
        if pool.kv_cache_layout != "nhd":
            raise unsupported(
                f"the KV cache layout {pool.kv_cache_layout!r}", "use the default, 'nhd'"
            )
        return (self.draft_heads if holder.is_draft else heads).held(pool.head_num)

    def _attention(self, entry: Entry, heads: Heads) -> pdkv.CacheTensor:
        """Keys, values or their scales. `heads` are the target model's."""
        holder = entry.holder
        if compresses(holder.owners[0]):  # its blocks are packed in ways that differ by device
            return entry.on_every_rank()
        held = self._heads_of(entry, heads)
        describe = partial(pdkv.CacheTensor, heads=held, optional=holder.is_draft)
        # The tensor says how wide a head is. SGLang's size of a block is wrong for some NPU pools.
        width = holder.tensor.shape[-1]
        if "scale" in holder.attribute:
            if not getattr(holder.owner, "is_modelslim_mxfp8", False):
                raise unsupported(f"the scales of {type(holder.owner).__name__}", ANOTHER_BACKEND)
            width *= holder.tensor.shape[-2]  # they come in pairs
        if _is_in_nz_order(holder.owner):
            # Where an indexer pools its keys, a block is several of the kernel's.
            parts = holder.owner.index_kpool
            tensor = entry.in_blocks_of(self.block_size // parts, len(held), width)
            return describe(tensor, layout="NZ", kernel_blocks=parts)
        return describe(entry.in_blocks_of(self.block_size, len(held), width))

    # What moves last

    @cached_property
    def _parts(self) -> list[_Part]:
        return [*self._window(), *self._compressed(), *self._recurrent(), *self._rings()]

    def _window(self) -> Iterator[_Part]:
        """A draft's window is in a list of its own, but has the same block numbers."""
        tensors = [
            (entry.name, self._attention(entry, self.window_heads))
            for _, entry in self._lists(WINDOW)
            if not states.compressor_ring(entry)
        ]
        if tensors:
            group = pdkv.CacheGroup(
                layers_of(tensors),
                block_size=self.block_size,
                window=self.window,
                # The prefix cache may keep the window's first block, so all of that must be right.
                whole_blocks=True,
            )
            yield _Part(group, self._window_table)

    def _window_table(self, request: _Request) -> list[Any]:
        at, _ = next(self._lists(WINDOW))
        in_window: list[int] = request.state_indices[at].tolist()
        return [*[None] * (len(request.blocks) - len(in_window)), *in_window]

    def _compressed(self) -> Iterator[_Part]:
        """Rows of many tokens, in blocks of their own.

        SGLang names those blocks only at the prompt's end. So they are a window that takes in any
        prompt, since a window moves last.
        """
        found = list(self._lists(_COMPRESSED))
        if not found:
            return
        at, first = found[0]
        rows = first.holder.owner.kernel_page_size
        describe = partial(
            pdkv.CacheTensor, heads=range(1), tokens_per_row=_COMPRESSED_ROW_TOKENS, compressed=True
        )
        tensors = [
            (entry.name, describe(entry.blocks.unflatten(1, (rows, 1, -1)))) for _, entry in found
        ]
        group = pdkv.CacheGroup(
            layers_of(tensors), block_size=rows * _COMPRESSED_ROW_TOKENS, window=_LONGEST_PROMPT
        )
        yield _Part(group, lambda request: request.state_indices[at].tolist())

    def _recurrent(self) -> Iterator[_Part]:
        found = list(self._lists(_RECURRENT))
        if not found:
            return
        at, _ = found[0]
        tensors: _Tensors = []
        for _, entry in found:
            tensors += self.recurrent.tensors(
                entry,
                channels=self.args.state_dim_per_tensor[at][entry.number],
                rows=self.args.state_slice_outer_counts[at][entry.number],
                parts=self.args.state_conv_shard_groups[at][entry.number],
            )
        group = pdkv.CacheGroup(layers_of(tensors), state=True)
        yield _Part(group, lambda request: request.state_indices[at][0].reshape(-1).tolist())

    def _rings(self) -> Iterator[_Part]:
        by_ring: dict[Ring, list[Entry]] = defaultdict(list)
        for kind, ring_of in (_RINGS | {WINDOW: states.compressor_ring}).items():
            for _, entry in self._lists(kind):
                if ring := ring_of(entry):
                    by_ring[ring].append(entry)
        for ring, entries in by_ring.items():
            for back in range(ring.pieces):
                tensors = [(f"{entry.name}[-{back + 1}]", ring.tensor(entry)) for entry in entries]
                group = pdkv.CacheGroup(layers_of(tensors), state=True)
                yield _Part(group, partial(self._ring_table, ring, back))

    def _ring_table(self, ring: Ring, back: int, request: _Request) -> list[int]:
        token = ring.first_token(request.num_tokens, back)
        if ring.in_window:
            return [
                ring.block(self._window_table(request)[max(token, 0) // self.block_size], token)
            ]
        return [ring.block(request.row, token)]


def _is_in_nz_order(pool: Any) -> bool:
    """Only the NPU's pool for MLA can be, and only if it keeps its two parts in two tensors."""
    if not hasattr(pool, "use_fia_nz"):
        return False
    return bool(pool.use_fia_nz and not (pool.use_combined_kv_buffer or pool.dsa_kv_cache_store_c8))


def describe_pools(queue: Any, args: Any, storage: Any, parallel: Any, shard: pdkv.Shard) -> Pools:
    """This rank's pools, from the queue of SGLang's that makes the manager, and its `KVArgs`."""
    scheduler = queue.scheduler
    model = scheduler.model_config
    heads = Heads(model.get_total_num_kv_heads(), parallel.attn_tp_rank, parallel.attn_tp_size)
    window = next(iter(storage.retained_window_lengths().values()), None)
    draft = queue.draft_token_to_kv_pool
    return Pools(
        args=args,
        shard=shard,
        target=queue.token_to_kv_pool,
        draft=draft,
        heads=heads,
        draft_heads=heads if draft is None else _draft_heads(scheduler.draft_worker, heads),
        window=window,
        window_heads=replace(heads, total=model.get_swa_num_kv_heads(1)) if window else heads,
        recurrent=Recurrent(heads.rank, heads.ranks, _npu_convolution_windows(scheduler)),
        has_every_layer=parallel.pp_size == 1,
    )


def _draft_heads(worker: Any, of_target: Heads) -> Heads:
    """A draft may be split over other ranks than the target is, as under context parallelism."""
    _, runner = worker.weight_update_runners()[0]
    heads = replace(of_target, total=runner.model_config.get_total_num_kv_heads())
    layout = worker.draft_parallel_layout
    if layout is None or layout.tp_group is None:
        return heads
    return replace(heads, rank=layout.tp_group.rank_in_group, ranks=layout.tp_group.world_size)


def _npu_convolution_windows(scheduler: Any) -> list[int] | None:
    config = scheduler.tp_worker.model_runner.kv_cache_configurator.mambaish_config
    if config is None or scheduler.device != "npu":
        return None
    params = config.mamba2_cache_params
    return [shape[0] if params.is_kda else shape[1] for shape in params.shape.conv]
