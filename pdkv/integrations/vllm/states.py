"""A recurrent layer's state, cut into parts that each split over ranks as heads do.

pdkv moves a tensor between engines of different sizes by joining or splitting ranges of heads. Most
states are simply split by head, but a convolution state is not: each rank holds its share of
several parts side by side. Rank 0 has the channels Q0 K0 V0 and rank 1 has Q1 K1 V1, where a single
rank would have Q0 Q1 K0 K1 V0 V1. So each part becomes a tensor of its own, whose channels count as
heads.

From vLLM 0.36 on, a layer's spec says what its parts are. In earlier releases they are worked out
from the layer's class. Both ways give the same tensors, so the two sides' releases may differ.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch

from pdkv.integrations.refusals import unsupported
from pdkv.integrations.vllm.groups import kinds_of
from pdkv.integrations.vllm.ranks import StagePosition, drafted_tokens, share

_KERNEL_SIZES = ("conv_kernel_size", "conv_size", "L_cache")  # vLLM's layers have one of these


@dataclass(frozen=True)
class Part:
    tensor: Any  # as [block, row, head, ...]
    heads: range


@dataclass(frozen=True)
class _Channels:
    """One part of a convolution state."""

    size: int
    repeated: bool = False  # every rank has the same


def parts_of(
    config: Any, name: str, tensors: list[Any], spec: Any, module: Any, num_blocks: int
) -> tuple[str, list[Part]]:
    """The name under which the layer is paired, and its parts."""
    states = _states(name, tensors, spec, num_blocks)
    if "Mamba" not in kinds_of(type(spec)):
        # A ring has the last few inputs of an indexer or a compressor, which every rank computes.
        # A token's row depends on the ring's size, so the name explains why two sizes are refused.
        return f"{name}, a ring whose size may follow num_speculative_tokens", _whole(states)
    drafted = drafted_tokens(config)
    if getattr(spec, "tp_replicated", False):
        convolution = _by_row(states[0], module, drafted) if len(states) == 1 else None
        if convolution is None:
            return name, _whole(states)
        return name, [Part(convolution, range(convolution.shape[2]))]
    position = StagePosition.of(config)
    number = _share_number(position, module)
    if number is not None:
        if hasattr(spec, "component_specs"):
            parts = _declared_parts(states, spec, module, number, position.stage_size)
        else:
            parts = _parts_by_class(states, module, number, drafted)
        if parts:
            return name, parts
    name, heads = position.for_unknown_split(name, 1)
    return name, [Part(each[:, None, None], heads) for each in states]


def _whole(states: list[Any]) -> list[Part]:
    """The parts of a layer of which every rank has the same."""
    return [Part(each[:, None, None], range(1)) for each in states]


def _states(name: str, tensors: list[Any], spec: Any, num_blocks: int) -> list[Any]:
    """Each of the layer's states, as [block, ...]."""
    shapes = spec.shapes if "Mamba" in kinds_of(type(spec)) else None
    if shapes and len(tensors) == 1 and tensors[0].shape[1:-1] == (1, 1):
        tensors = _unpack(tensors[0], spec)
    too_short = any(len(each) < num_blocks for each in tensors)
    found = [tuple(each.shape[1:]) for each in tensors]
    if too_short or (shapes and found != [tuple(shape) for shape in shapes]):
        raise unsupported(
            f"the state of {name}, whose shapes {[tuple(each.shape) for each in tensors]} are not "
            f"{num_blocks} blocks of {shapes}",
            "use another connector",
        )
    return [each[:num_blocks] for each in tensors]


def _unpack(pages: Any, spec: Any) -> list[Any]:
    """From 0.27 on, vLLM gives only each block's bytes, in which the states lie in a row."""
    if hasattr(spec, "split_states"):
        return list(spec.split_states(pages))
    alignment = getattr(spec, "state_alignment", 1)
    states = []
    start = 0
    for shape, dtype in zip(spec.shapes, spec.dtypes, strict=False):
        size = math.prod(shape) * dtype.itemsize
        states.append(pages[:, 0, 0, start : start + size].view(dtype).unflatten(1, shape))
        start += math.ceil(size / alignment) * alignment
    return states


def _share_number(position: StagePosition, module: Any) -> int | None:
    """Which share of the heads this rank has. None unless the whole stage splits the layer."""
    if getattr(module, "tp_size", position.tp_size) != position.stage_size:
        return None
    # vllm-ascend also splits some layers over the ranks of PCP, in an order of each layer's own.
    return int(module.tp_rank) if position.pcp_size > 1 else position.tp


def _kept_rows(module: Any) -> int | None:
    """How many rows of a convolution state hold computed tokens. Any more are for drafted ones."""
    if hasattr(module, "conv_state_len"):  # its kernel may skip tokens
        return int(module.conv_state_len)
    return next((getattr(module, key) - 1 for key in _KERNEL_SIZES if hasattr(module, key)), None)


def _by_row(state: Any, module: Any, drafted: int) -> Any:
    """A convolution state as [block, row, channel], without the rows for drafted tokens.

    The rows may be on either axis, and are told by their number. None if that does not tell.
    """
    rows = _kept_rows(module)
    if not rows or state.dim() != 3:
        return None
    axes = [axis for axis in (1, 2) if state.shape[axis] in (rows, rows + drafted)]
    if len(axes) != 1:
        return None
    return state.transpose(1, axes[0])[:, :rows]


# From 0.36 on


def _declared_parts(
    states: list[Any], spec: Any, module: Any, number: int, ranks: int
) -> list[Part]:
    """The parts that the spec names, for rank `number` of `ranks`, if it names them all."""
    if len(spec.component_specs) != len(states):
        return []
    parts = []
    for state, (_, component) in zip(states, spec.component_specs, strict=True):
        page_shape = len(state), component.num_heads, component.num_states, -1
        views = component.slice_for_tp_transfer(state.view(torch.uint8).view(page_shape))
        is_convolution = "ConvComponent" in kinds_of(type(component))
        pieces = component.components.values() if is_convolution else [component]
        for view, piece in zip(views.values(), pieces, strict=True):
            tensor = view.view(state.dtype).transpose(1, 2)
            if is_convolution:
                tensor = tensor[:, : _kept_rows(module), :, 0]
            else:
                tensor = tensor.unflatten(3, state.shape[2:])
            shares = min(ranks, piece.max_tp_shards or ranks)  # neighbouring ranks hold copies
            parts.append(Part(tensor, share(number * shares // ranks, piece.num_heads)))
    return parts


# Before 0.36


def _parts_by_class(states: list[Any], module: Any, number: int, drafted: int) -> list[Part]:
    """The parts of one of vLLM's own layers. Another layer, or one in an odd form, has none."""
    kinds = kinds_of(type(module))
    by_head = [Part(each[:, None], share(number, each.shape[1])) for each in states]
    if "LinearAttention" in kinds and len(states) == 1:
        return by_head
    convolution = _by_row(states[0], module, drafted)
    if convolution is None:
        return []
    pieces = _channels(kinds, module, convolution.shape[2], states[1:])
    if not pieces or min(each.size for each in pieces) < 1:
        return []
    cut = convolution.split([each.size for each in pieces], dim=2)
    parts = []
    for tensor, piece in zip(cut, pieces, strict=True):
        parts.append(Part(tensor, share(0 if piece.repeated else number, piece.size)))
    return parts + by_head[1:]


def _channels(kinds: set[str], module: Any, total: int, rest: list[Any]) -> list[_Channels]:
    """The parts of a convolution state's `total` channels, or none if the layer is not known.

    `rest` are the layer's other states.
    """
    if ("ShortConv" in kinds and not rest) or ("MambaMixer" in kinds and len(rest) == 1):
        return [_Channels(total)]
    if len(rest) != 1 or rest[0].dim() != 4:
        return []
    # One part has a channel for each value of each head. The other two are of equal size.
    values = rest[0].shape[1] * rest[0].shape[2]
    half, odd = divmod(total - values, 2)
    if odd:
        return []
    if "MambaMixer2" in kinds:  # the parts are x, B and C
        # If Mamba's own `n_groups` is 1, every rank has the same B and C. It is read from the norm,
        # since the mixer's attribute of that name also counts those copies.
        b_or_c = _Channels(half, repeated=module.norm.n_groups == 1)
        return [_Channels(values), b_or_c, b_or_c]
    if "GatedDeltaNetAttention" in kinds:  # the parts are Q, K and V
        return [_Channels(half), _Channels(half), _Channels(values)]
    return []
