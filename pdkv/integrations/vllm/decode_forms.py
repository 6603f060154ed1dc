"""The forms in which vllm-ascend keeps a layer's cache on the decode side alone.

- With `enable_kv_nz`, MLA's latents are in the NZ order.
- With int8 FA they are too, and the first of the two is quantised by the checkpoint's scale.
- With C8, keys and values are in the NZ order, quantised by the checkpoint's scales and offsets.

The prompt side keeps plain floats, and has the same numbers. No shape shows the NZ order, so the
layer itself is asked. What a checkpoint declares does not decide it: vllm-ascend ignores that in
layers with no scales and under sparse attention, and on an Ascend 950 both sides keep FA in fp8.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from pdkv.integrations.refusals import unsupported
from pdkv.integrations.vllm.groups import kinds_of
from pdkv.integrations.vllm.ranks import StagePosition

# The layers whose cache is int8 here, each with its checkpoint's numbers as pdkv was given them.
_registered: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()


class Quantising(NamedTuple):
    """A tensor's `int8_multiplier` and `int8_offset`."""

    multiplier: Any = None
    offset: Any = None


def _backend_is(kind: str, module: Any) -> bool:
    return kind in kinds_of(type(getattr(module, "impl", None)))  # indexers have no backend


def _has_c8_scales(module: Any) -> bool:
    return _backend_is("AscendC8AttentionBackendImpl", module)


def _has_fa_scales(module: Any) -> bool:
    if not _backend_is("AscendMLAImpl", module):
        return False
    return bool(module.impl.fa_quant_layer) or hasattr(module, "fa_k")


def is_nz(config: Any, name: str, module: Any, tensors: list[Any]) -> bool:
    """Whether the layer is in the NZ order. A form that its kernels would misread is refused."""
    dtype = tensors[0].dtype
    is_mla = _backend_is("AscendMLAImpl", module)
    if _has_c8_scales(module) and config.kv_transfer_config.kv_role == "kv_both":
        what = "kv_both with C8, whose attention runs either prefills or decodes"
        raise unsupported(what, "use 'kv_producer' or 'kv_consumer'")
    if dtype == torch.int8 and (is_mla or _has_c8_scales(module)):
        if config.kv_transfer_config.is_kv_producer:
            what = f"{name} in int8 on a prompt engine or with kv_both, whose prefill writes floats"
            raise unsupported(what, "leave out --kv-cache-dtype there")
        if is_mla and not module.impl.fa_quant_layer:
            what = f"{name} in int8, since the checkpoint has no FA scale for it"
            raise unsupported(what, "give its number to --kv-cache-dtype-skip-layers")
    elif not (is_mla and module.impl.enable_kv_nz):
        return False
    elif dtype.itemsize != 2:  # vllm-ascend's lanes would then not have 32 bytes
        raise unsupported(f"enable_kv_nz with {name} in {dtype}", "turn that off")
    if is_mla and config.parallel_config.decode_context_parallel_size > 1:
        what = "enable_kv_nz or int8 FA with DCP, whose kernel reads the plain order"
        raise unsupported(what, "set decode_context_parallel_size to 1")
    return True


def quantising(config: Any, module: Any, tensors: list[Any]) -> list[Quantising]:
    """For each of a layer's tensors, how a float becomes the decode side's int8, if it does."""
    found = [Quantising()] * len(tensors)
    dtype = tensors[0].dtype
    if _has_c8_scales(module):
        position = StagePosition.of(config)
        found = [
            Quantising(*(_own_heads(each, tensor, position) for each in (_inverse(scale), offset)))
            for tensor, (scale, offset) in zip(tensors, _numbers(module), strict=True)
        ]
    elif _has_fa_scales(module) and dtype != torch.float8_e4m3fn:
        # FA has a kernel of its own, which computes in float32.
        ((scale, offset),) = _numbers(module)
        found[0] = Quantising(_inverse(scale).float(), offset.float())
    if dtype == torch.int8 and found[0].multiplier is not None:
        _registered[module] = _copy_of_numbers(module)
    return found


def is_quantised(config: Any) -> bool:
    """Whether a worker keeps in int8 what a prompt engine keeps in floats."""
    layers = config.compilation_config.static_forward_context.values()
    return any(module in _registered for module in layers)


def scales_have_changed(config: Any) -> bool:
    """Whether an update has changed the numbers by which one of a worker's caches is quantised."""
    return any(
        not all(map(torch.equal, _registered[module], _copy_of_numbers(module)))
        for module in config.compilation_config.static_forward_context.values()
        if module in _registered
    )


def _numbers(module: Any) -> list[tuple[Any, Any]]:
    """The checkpoint's scale and offset for each tensor that has them."""
    if _has_fa_scales(module):
        return [(module.fa_k.scale, module.fa_k.offset)]
    return [
        (module.k_cache_scale, module.k_cache_offset),
        (module.v_cache_scale, module.v_cache_offset),
    ]


def _copy_of_numbers(module: Any) -> list[Any]:
    return [each.detach().cpu().clone() for pair in _numbers(module) for each in pair]


def _inverse(scale: Any) -> Any:
    """In the scale's own dtype, as vllm-ascend has it. A channel that is never used may have 0."""
    return torch.nan_to_num(1.0 / scale)


def _own_heads(numbers: Any, tensor: Any, position: StagePosition) -> Any:
    """C8 has one number for the whole layer, or one for each value of each of the model's heads."""
    if numbers.numel() == 1:
        return numbers.reshape(1)
    by_head = numbers.reshape(-1, tensor.shape[-1])
    if len(by_head) == tensor.shape[2]:  # as in a draft that is whole on every rank
        return by_head
    heads = position.heads_among(len(by_head))
    return by_head[heads.start : heads.stop]
