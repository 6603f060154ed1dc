"""A recurrent layer's state, cut into parts that each split over ranks as heads do.

A rank's convolution state holds its share of each part side by side, as in Q0 K0 V0, so two ranks
join to Q0 Q1 K0 K1 V0 V1. Each channel counts as a head, so either order of the axes will do.
"""

import math
from typing import Any, NamedTuple

from pdkv.integrations.vllm.groups import kinds_of
from pdkv.integrations.vllm.ranks import Rank, is_latent, share
from pdkv.integrations.vllm.refusals import unsupported

_KERNEL_SIZES = ("conv_kernel_size", "conv_size", "L_cache")  # vLLM's layers have one of these


class Part(NamedTuple):
    tensor: Any  # as [block, row, head, ...]
    heads: range


class _Channels(NamedTuple):
    """One part of a convolution state."""

    size: int
    repeated: bool = False  # every rank has the same


def parts_of(
    config: Any, name: str, tensors: list[Any], spec: Any, module: Any, num_blocks: int
) -> tuple[str, list[Part]]:
    """The name under which the layer is paired, and its parts."""
    rank, states = Rank.of(config), _states(name, tensors, spec, num_blocks)
    if getattr(spec, "tp_replicated", False) or is_latent(spec):
        return name, [Part(each[:, None, None], range(1)) for each in states]
    number = _share_number(rank, module)
    if number is not None and (parts := _split(states, module, number, _drafted(config))):
        return name, parts
    name, heads = rank.apart(name, 1)
    return name, [Part(each[:, None, None], heads) for each in states]


def _drafted(config: Any) -> int:
    return int(getattr(config.speculative_config, "num_speculative_tokens", 0) or 0)


def _states(name: str, tensors: list[Any], spec: Any, num_blocks: int) -> list[Any]:
    """Each state as [block, ...]. From 0.32 on, vLLM itself gives only the bytes of the pages."""
    shapes = getattr(spec, "shapes", None)  # a ring has none
    if shapes and len(tensors) == 1 and tensors[0].shape[1:-1] == (1, 1):
        pages, tensors, at = tensors[0][:, 0, 0], [], 0
        alignment = getattr(spec, "state_alignment", 1)
        for shape, dtype in zip(shapes, spec.dtypes, strict=False):
            size = math.prod(shape) * dtype.itemsize
            tensors.append(pages[:, at : at + size].view(dtype).unflatten(1, shape))
            at += -(-size // alignment) * alignment
    found = [tuple(each.shape[1:]) for each in tensors]
    if min(map(len, tensors)) < num_blocks or (shapes and found != list(map(tuple, shapes))):
        raise unsupported(
            f"the state of {name}, whose shapes {[tuple(each.shape) for each in tensors]} are not "
            f"{num_blocks} blocks of {shapes}",
            "use another connector",
        )
    return [each[:num_blocks] for each in tensors]


def _share_number(rank: Rank, module: Any) -> int | None:
    """Which share of the heads this rank has. None if other ranks may or may not hold the same."""
    if getattr(module, "tp_size", rank.tp_size) != rank.tp_size * rank.pcp_size:
        return None
    return int(getattr(module, "tp_rank", rank.tp))


def _split(states: list[Any], module: Any, number: int, drafted: int) -> list[Part] | None:
    """None if this is not one of vLLM's own layers, in its usual form."""
    kinds = kinds_of(type(module))
    by_head = [Part(each[:, None], share(number, each.shape[1])) for each in states]
    if "LinearAttention" in kinds and len(states) == 1:
        return by_head
    convolution = _by_row(states[0], module, drafted)
    if convolution is None:
        return None
    pieces = _channels(kinds, module, convolution.shape[2], states[1:])
    if not pieces or min(each.size for each in pieces) < 1:
        return None
    cut = convolution.split([each.size for each in pieces], dim=2)
    return [
        Part(tensor, share(0 if each.repeated else number, each.size))
        for tensor, each in zip(cut, pieces, strict=True)
    ] + by_head[1:]


def _by_row(state: Any, module: Any, drafted: int) -> Any:
    """A convolution state as [block, row, channel], without the rows for drafted tokens."""
    kernel = next((getattr(module, key) for key in _KERNEL_SIZES if hasattr(module, key)), 0)
    if kernel < 2 or state.dim() != 3:
        return None
    axes = [axis for axis in (1, 2) if state.shape[axis] in (kernel - 1, kernel - 1 + drafted)]
    return state.transpose(1, axes[0])[:, : kernel - 1] if len(axes) == 1 else None


def _channels(kinds: set[str], module: Any, total: int, rest: list[Any]) -> list[_Channels]:
    if ("ShortConv" in kinds and not rest) or ("MambaMixer" in kinds and len(rest) == 1):
        return [_Channels(total)]
    if len(rest) != 1 or rest[0].dim() != 4:
        return []
    values = rest[0].shape[1] * rest[0].shape[2]  # the heads of the second state, by their size
    pair, odd = divmod(total - values, 2)
    if "MambaMixer2" in kinds and not odd:  # x, B and C; its own n_groups counts the repeats
        group = _Channels(pair, repeated=module.norm.n_groups == 1)
        return [_Channels(values), group, group]
    if "GatedDeltaNetAttention" in kinds and not odd:  # Q, K and V
        return [_Channels(pair), _Channels(pair), _Channels(values)]
    return []
