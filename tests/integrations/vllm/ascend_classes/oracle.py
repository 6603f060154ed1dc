"""What belongs in each rank's cache, worked out without pdkv.

Every value is a hash of its layer, of the prompt up to its token, and of its place in the *whole*
model: its head, or a convolution's channel. So a value does not depend on how an engine is split,
and one that lands on another rank, head, row or layer is wrong.

A rank's heads and channels are those that its weights compute. They are found by giving the model's
own weight loaders a checkpoint in which each row holds its own number.
"""

import inspect
import itertools
import math
import zlib

import torch
from vllm.distributed import get_dcp_group, get_pcp_group, get_tp_group
from vllm.model_executor.layers.linear import QKVParallelLinear

from tests.integrations.vllm.ascend_classes import npu

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_MANY = 1 << 16  # more than any layer has of heads or channels
_LANE = 32  # QFA keeps a head as [lane, row, 32 values]
_ONE_HEAD = torch.tensor([0])


def keys_of(tokens):
    """For each token, a number that depends on it and on all before it."""
    sums = itertools.accumulate(
        tokens, lambda so_far, token: zlib.crc32(b"%d" % token, so_far), initial=0
    )
    return torch.tensor(list(sums)[1:])


def _hashed(name, dtype, *axes):
    """A tensor with one axis for each list of numbers. Each value depends on its own numbers."""
    values = torch.tensor(zlib.crc32(name.encode()))
    for numbers in axes:
        values = (values[..., None] + numbers) * 0x1E3779B97F4A7C15
        values ^= values >> 31
    return values.to(dtype)


def _as_integers(tensor):
    """Integers compare bit for bit, where NaNs do not."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def _same_start(one, other):
    return one.data_ptr() == other.data_ptr()


def _rows_loaded(loader, shape, total, *part):
    """Which of a checkpoint's `total` rows a weight loader puts into a parameter of this shape."""
    parameter = torch.nn.Parameter(torch.full(shape, -1.0), requires_grad=False)
    parameter.output_dim = 0
    loader(parameter, torch.arange(float(total)), *part)
    return parameter[parameter >= 0].long()


def _channels(weight):
    """This rank's channels of a convolution. A checkpoint may have its Q, K and V apart."""
    loader = weight.weight_loader
    rows = weight.shape[:1]
    part = inspect.signature(loader).parameters.get("loaded_shard_id")
    if not part or part.default is None:
        return _rows_loaded(loader, rows, _MANY)
    return torch.cat([_rows_loaded(loader, rows, _MANY, at) + at * _MANY for at in range(3)])


def _kv_heads(module, owner):
    """The KV heads that this rank computes for an attention layer. Latents count as one head."""
    for child in (*module.children(), *owner.children()):
        if isinstance(child, QKVParallelLinear):
            total = child.total_num_kv_heads * child.head_size
            rows = _rows_loaded(child.weight_loader, [child.output_size_per_partition], total, "k")
            return rows[:: child.head_size] // child.head_size
    if fused := getattr(owner, "qkvg_proj", None):  # Q, K, V and a gate
        total = fused.output_sizes[1]
        rows = _rows_loaded(fused.weight_loader, [fused.output_size_per_partition], total, 1)
        return rows[:: owner.head_dim] // owner.head_dim
    return _ONE_HEAD


def _context_place(spec):
    """This rank's number among those that split a prompt's tokens, and how many they are."""
    if getattr(spec, "indexer_cp_size", 1) > 1:
        return get_tp_group().rank_in_group, get_tp_group().world_size
    dcp, pcp = get_dcp_group(), get_pcp_group()
    if npu.HAS_V1_RUNNER:  # there, prefill context parallelism splits them further
        number = pcp.rank_in_group * dcp.world_size + dcp.rank_in_group
        return number, pcp.world_size * dcp.world_size
    return dcp.rank_in_group, dcp.world_size


class _Layer:
    """`blocks` are its tensors as [block id, ...]."""

    def __init__(self, rank, name, group):
        self.name = name
        self.rank = rank.number
        self.group = group
        count = rank.caches.num_blocks
        self.blocks = []
        for tensor in map(_as_integers, rank.members(name)):
            entries = len(tensor) // count  # a kernel's blocks may be smaller than the scheduler's
            self.blocks.append(tensor[: count * entries].unflatten(0, (count, entries)))

    def write(self, table, keys, start):
        for tensor, index, values in self._cells(table, keys, start):
            tensor[index] = values

    def check(self, table, keys, *, zeros=False):
        """Gives the number of values that were compared."""
        compared = 0
        for tensor, index, values in self._cells(table, keys, self._first_needed(len(keys))):
            wrong = tensor[index] != (0 if zeros else values)
            assert not wrong.any(), (
                f"{self.name} is wrong on rank {self.rank}, after {len(keys)} tokens, "
                f"first at {wrong.nonzero()[0].tolist()} of {list(wrong.shape)}"
            )
            compared += wrong.numel()
        return compared

    def check_tail(self, table, count):
        pass

    def _first_needed(self, count):
        return 0


class State(_Layer):
    """A layer that keeps only what follows from all the tokens so far."""

    def __init__(self, rank, name, group, block_size):
        super().__init__(rank, name, group)
        self._block_size = block_size
        module = rank.modules[name]
        convolution = getattr(module, "conv1d", None) or getattr(module, "conv", None)
        self._channels = None  # an indexer's or a compressor's ring is the same on every rank
        if convolution:
            weight = convolution.weight
            (dilation,) = getattr(convolution, "dilation", [1])
            self._rows = (weight.shape[-1] - 1) * dilation  # any more are for drafted tokens
            is_split = hasattr(weight, "weight_loader")
            self._channels = _channels(weight) if is_split else torch.arange(len(weight))
        if convolution and len(self.blocks) > 1:
            by_head = module.A_log if hasattr(module, "A_log") else module.D
            self._heads = _rows_loaded(by_head.weight_loader, by_head.shape, _MANY)

    def _cells(self, table, keys, start):
        block = table[min((len(keys) - 1) // self._block_size, len(table) - 1)]
        assert block, f"{self.name} has no block for its state after {len(keys)} tokens"
        for number, tensor in enumerate(self.blocks):
            state = tensor[block, 0]
            if self._channels is None:
                axes = [torch.arange(size) for size in state.shape]
            elif number == 0:
                state = (state if state.shape[1] == len(self._channels) else state.T)[: self._rows]
                axes = [torch.arange(self._rows), self._channels]
            else:
                axes = [self._heads, *(torch.arange(size) for size in state.shape[1:])]
            yield state, ..., _hashed(f"{self.name} {number} {keys[-1]}", state.dtype, *axes)


class Attention(_Layer):
    """A layer that keeps a row for each token, or for each few."""

    def __init__(self, rank, name, group, block_size, *, spec, window, heads):
        super().__init__(rank, name, group)
        self._window = window
        self._heads = heads
        ratio = getattr(spec, "tokens_per_state", None) or getattr(spec, "compress_ratio", 1)
        self._tokens_per_row = max(1, int(ratio))
        # Each token writes its own part of a folded row. Other rows are written once complete.
        self._folded = name.endswith("_folded")
        # On a 950, 0.23 gives an indexer a third view, over its keys and scales. Kernels use that.
        self._overlaid = len(self.blocks) > 1 and _same_start(self.blocks[0], self.blocks[-1])
        if self._overlaid:
            self.blocks = self.blocks[-1:]
        self._by_row = [self._with_rows_first(each) for each in self.blocks]
        self._interleave = rank.config.parallel_config.cp_kv_cache_interleave_size
        self._context_rank, self._context_size = _context_place(spec)
        self._block_size = block_size

    def _with_rows_first(self, blocks):
        """As [block id, kernel block, row, head, ...]."""
        if blocks.dim() == 4 or (len(self._heads) == 1 and 1 not in blocks.shape[2:4]):
            return blocks.unsqueeze(3)  # it has no axis for its one head
        if blocks.dim() == 6 and blocks.shape[-1] == _LANE:
            return blocks.movedim(-2, 2)
        if blocks.shape[3] == len(self._heads):
            return blocks
        assert blocks.shape[2] == len(self._heads), f"{self.name} lacks the heads {self._heads}"
        return blocks.movedim(3, 2)

    def _first_needed(self, count):
        return max(0, count - self._window + 1) if self._window else 0

    def _rows_for(self, count):
        return (math.ceil if self._folded else math.floor)(count / self._tokens_per_row)

    def _locate(self, tensor, table, rows):
        """Those of the rows that this rank holds, and their index in the tensor."""
        kernel_rows = tensor.shape[2]
        block_rows = tensor.shape[1] * kernel_rows
        local = rows
        ranks = self._context_size
        if ranks > 1 and block_rows * self._tokens_per_row < self._block_size:
            run = self._interleave // self._tokens_per_row
            rows = rows[rows // run % ranks == self._context_rank]
            local = rows // (run * ranks) * run + rows % run
        blocks = torch.tensor(table, dtype=torch.long)[local // block_rows]
        assert blocks.all(), f"{self.name} needs a block that vLLM has not allocated"
        return rows, (blocks, local % block_rows // kernel_rows, local % kernel_rows)

    def _cells(self, table, keys, start):
        wanted = torch.arange(start // self._tokens_per_row, self._rows_for(len(keys)))
        for number, tensor in enumerate(self._by_row):
            rows, index = self._locate(tensor, table, wanted)
            last_token = self._tokens_per_row - 1
            tokens = rows * self._tokens_per_row + (0 if self._folded else last_token)
            widths = map(torch.arange, tensor.shape[4:])
            name = f"{self.name} {number}"
            yield tensor, index, _hashed(name, tensor.dtype, keys[tokens], self._heads, *widths)

    def check_tail(self, table, count):
        """The rest of the block with the last loaded token is zero, and not another request's."""
        for given, tensor in zip(self.blocks, self._by_row, strict=True):
            block_rows = tensor.shape[1] * tensor.shape[2]
            block_rows = max(block_rows, self._block_size // self._tokens_per_row)
            blocks = min(math.ceil(count / (block_rows * self._tokens_per_row)), len(table))
            first = self._rows_for(count)
            if self._overlaid or (given.dim() == 6 and given.shape[-1] == _LANE):
                first += (
                    -first % tensor.shape[2]
                )  # in a kernel's own order, only its blocks are cut
            _, index = self._locate(tensor, table, torch.arange(first, blocks * block_rows))
            assert not tensor[index].any(), f"{self.name} has a stale tail on rank {self.rank}"


def layers_of(rank, scheduler):
    """All of a rank's layers that have a cache."""
    owners = {
        child: module
        for model in rank.models
        for module in model.modules()
        for child in module.children()
    }
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    layers = []
    with rank.running():
        for number, (group, manager) in enumerate(
            zip(rank.caches.kv_cache_groups, managers, strict=True)
        ):
            kinds = " ".join(kind.__name__ for kind in type(manager).__mro__)
            for name in filter(rank.members, group.layer_names):
                if getattr(rank.modules[name], "kv_sharing_target_layer_name", None):
                    continue  # it reads another layer's cache
                place = rank, name, number, manager.block_size
                if "Mamba" in kinds or "CircularBuffer" in kinds:
                    layers.append(State(*place))
                    continue
                module = rank.modules[name]
                heads = _ONE_HEAD if "index" in name else _kv_heads(module, owners[module])
                rules = manager if npu.HAS_V1_RUNNER else group.manager_config.params
                window = rules.sliding_window if "SlidingWindow" in kinds else None
                layers.append(
                    Attention(*place, spec=_spec(group, name), window=window, heads=heads)
                )
    return layers


def _spec(group, name):
    specs = getattr(group, "kv_cache_spec", group)  # in 0.23, a group has one spec for all
    return specs.kv_cache_specs[name] if hasattr(specs, "kv_cache_specs") else specs
