"""Caches of groups that are views of one allocation, and a reference that knows only tokens.

A model is a list of `Kind`s. Nothing here shares any arithmetic with pdkv.
"""

from dataclasses import dataclass

import numpy as np

import pdkv
from pdkv.tools.rig.pattern import UNTOUCHED, kv_bytes

BLOCKS, WIDTH, STATE_ROWS = 160, 8, 3


@dataclass(frozen=True)
class Kind:
    """Two layers that share a table. `heads` is over all ranks."""

    name: str
    heads: int = 2
    window: int | None = None
    state: bool = False
    tokens_per_row: int = 1
    optional: bool = False
    compressed: bool = False

    def held(self, tokens):
        """Of so many tokens, those that are in a row."""
        return tokens - tokens % self.tokens_per_row if self.compressed else tokens


def head_ranges(heads, size):
    """Tensor parallelism: the heads are split, unevenly if need be, or else replicated."""
    if size >= heads:
        return [range(rank * heads // size, rank * heads // size + 1) for rank in range(size)]
    return [range(rank * heads // size, (rank + 1) * heads // size) for rank in range(size)]


class Device:
    """`views[kind, layer]` is [block, entry, row, head, byte], inside `memory[layer]`."""

    def __init__(self, engine, rank, tensor_rank, context_rank):
        self.engine, self.context_rank = engine, context_rank
        self.heads = {k: head_ranges(k.heads, engine.tensor)[tensor_rank] for k in engine.kinds}
        shapes = {}
        for kind, heads in self.heads.items():
            rows = engine.sizes[kind] // engine.context // kind.tokens_per_row
            entries = 1 if kind.state or rows % engine.entries else engine.entries
            shapes[kind] = entries, STATE_ROWS if kind.state else rows // entries, len(heads), WIDTH
        page = max(np.prod(shape) for shape in shapes.values())
        self.memory = np.full((2, BLOCKS, page + page % 2), UNTOUCHED, np.uint8)
        self.views, groups = {}, []
        for kind, (entries, *inner) in shapes.items():
            layers = {}
            for layer, memory in enumerate(self.memory):
                flat = memory.reshape(BLOCKS * entries, -1)[:, : np.prod(inner)]
                tensor = flat.reshape(-1, *inner)
                self.views[kind, layer] = tensor.reshape(BLOCKS, entries, *inner)
                assert np.shares_memory(self.views[kind, layer], memory)
                terms = {"tokens_per_row": kind.tokens_per_row, "optional": kind.optional}
                terms["compressed"] = kind.compressed
                layers[f"{kind.name}.{layer}"] = pdkv.CacheTensor(
                    tensor, heads=self.heads[kind], kernel_blocks=entries, **terms
                )
            size = None if kind.state else engine.sizes[kind]
            terms = {"block_size": size, "window": kind.window, "state": kind.state}
            groups.append(pdkv.CacheGroup(layers, **terms))
        shard = pdkv.Shard(
            rank=rank,
            world_size=engine.tensor * engine.context,
            context_rank=context_rank,
            context_size=engine.context,
            interleave=engine.interleave,
        )
        self.cache = pdkv.KVCache.of_groups(groups, shard=shard)

    def rows(self, kind, table, tokens):
        """(token, block, entry, row) for each row of the kind that `tokens` reach here."""
        engine, per_entry = self.engine, self.views[kind, 0].shape[2]
        if kind.state:
            return [(row, table[0], 0, row) for row in range(STATE_ROWS)]
        size, step, found = engine.sizes[kind], kind.tokens_per_row, []

        def mine(token):
            return token // engine.interleave % engine.context == self.context_rank

        for token in range(tokens.start, kind.held(tokens.stop), step):
            if mine(token):
                before = sum(map(mine, range(token - token % size, token)))
                found.append((token, table[token // size], *divmod(before // step, per_entry)))
        return found

    def _places(self, request, kind, table, tokens):
        if rows := self.rows(kind, table, tokens):
            names, *index = zip(*rows, strict=True)
            for layer in range(2):
                right = kv_bytes(request, kind.name, layer, names, self.heads[kind], WIDTH)
                yield self.views[kind, layer], tuple(map(list, index)), right

    def write(self, request, kind, table, tokens):
        for view, index, right in self._places(request, kind, table, tokens):
            view[index] = right

    def holds(self, request, kind, table, tokens):
        places = self._places(request, kind, table, tokens)
        return all(np.array_equal(view[index], right) for view, index, right in places)


class Engine:
    """`sizes` is the block size of each kind, or one for all."""

    def __init__(self, kinds, sizes=4, tensor=1, context=1, interleave=1, entries=1):
        self.kinds, self.tensor, self.context = kinds, tensor, context
        self.sizes = sizes if isinstance(sizes, dict) else dict.fromkeys(kinds, sizes)
        self.interleave, self.entries = interleave, entries
        ranks = range(tensor * context)
        self.devices = [Device(self, rank, *divmod(rank, context)) for rank in ranks]

    def kept(self, kind, num_tokens):
        """The tokens that the kind has of a prompt, from the start of a block."""
        size = self.sizes[kind]
        start = max(0, num_tokens - kind.window) // size * size if kind.window else 0
        return range(start, num_tokens)

    def tables(self, num_tokens, seed=0):
        free, tables = np.random.default_rng(seed).permutation(BLOCKS).tolist(), []
        for kind in self.kinds:
            kept, size = self.kept(kind, num_tokens), self.sizes[kind]
            stop = kind.held(kept.stop) if seed % 3 else kept.stop  # either length will do
            starts = [0] if kind.state else range(0, stop, size)
            tables.append([None if at < kept.start else free.pop() for at in starts])
        return tables

    def prefill(self, request, tables, num_tokens, stop=None):
        """Up to `stop`. Windows and state are written only with the last token."""
        stop = num_tokens if stop is None else stop
        for kind, table in zip(self.kinds, tables, strict=True):
            if stop == num_tokens or not (kind.window or kind.state):
                for device in self.devices:
                    device.write(request, kind, table, self.kept(kind, stop))

    def prompt_agent(self, keep, **settings):
        if len(self.devices) == 1:
            return keep(pdkv.PromptAgent(self.devices[0].cache, **settings))
        ranks = [keep(pdkv.PromptRank(each.cache, **settings)) for each in self.devices]
        return keep(pdkv.PromptAgent.for_ranks([rank.address for rank in ranks]))

    def assert_sound(self, device, request, tables, result, skip=0, lacking=()):
        """Loaded tokens are right, a row with no token is clean, and nothing else was written."""
        num_tokens, loaded, own = result.recompute.stop, result.loaded_tokens, set()
        whole = any(kind.window or kind.state for kind in self.kinds)
        assert result.ok == (loaded == num_tokens)
        assert result.ok or not whole or loaded <= skip
        for kind, table in zip(self.kinds, tables, strict=True):
            size = self.sizes[kind]
            first = 0 if kind.state else skip // size
            blocks = [block for block in table[first:] if block is not None] * (skip < num_tokens)
            own.update(blocks)
            start = max(first * size, num_tokens - (kind.window or num_tokens))
            start -= start % kind.tokens_per_row
            if blocks and kind not in lacking and (result.ok or not whole):
                assert device.holds(request, kind, table, range(start, loaded))
            for layer in range(2):
                view = device.views[kind, layer].copy()
                if result.ok and blocks:
                    filled = range(self.kept(kind, num_tokens).start, loaded)
                    for _, *index in device.rows(kind, table, filled) * (kind not in lacking):
                        view[tuple(index)] = 0
                    assert not view[blocks].any()
                elif whole:
                    assert np.isin(view[blocks], (0, UNTOUCHED)).all()
                else:
                    spare = table[max(first, -(-loaded // size)) :]
                    assert np.isin(view[spare], (0, UNTOUCHED)).all()
        assert (np.delete(device.memory, list(own), axis=1) == UNTOUCHED).all()
