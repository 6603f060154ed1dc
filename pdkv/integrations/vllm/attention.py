"""Where the blocks, tokens and heads of an attention layer lie in its tensors.

vLLM does not say which axis of a tensor is which, and that differs between attention backends and
releases. So the axes are told from their sizes, and a shape that could be read in two ways is
refused.

A kernel may also use smaller blocks than the scheduler does. One block id then stands for several
consecutive *kernel blocks* on axis 0.
"""

from dataclasses import dataclass
from typing import Any

from pdkv.integrations.refusals import unsupported
from pdkv.integrations.vllm import decode_forms
from pdkv.integrations.vllm.groups import EngineGroup, tokens_per_row
from pdkv.integrations.vllm.ranks import is_latent

_QFA_LANE = 32  # QFA, vllm-ascend's quantised attention, stores a head in lanes of so many bytes


@dataclass(frozen=True)
class BlockTensor:
    """A tensor whose axes are known: [block, row, head, ...].

    With a `packing`, it is [block, head, ...], and the rest is in an order that pdkv does not know.
    The packing "NZ" is one that it knows, and keeps the usual axes.
    """

    tensor: Any
    heads: int
    kernel_blocks: int = 1
    packing: str | None = None
    replicated: bool = False  # it holds every token, although its group's are split over ranks


def indexer_ranks(spec: Any) -> int:
    """Over how many TP ranks an indexer splits its tokens, as with `indexer_decode_cp`."""
    return int(getattr(spec, "indexer_cp_size", 1))


def cpu_packing(config: Any, block_size: int, head_size: int) -> str:
    """The CPU backend's name, which is not public, for the way that it packs a head."""
    from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

    dtype, cache_dtype = config.model_config.dtype, config.cache_config.cache_dtype
    return f"vllm-cpu-{_get_attn_isa(dtype, block_size, head_size, cache_dtype)}"


def on_cpu(config: Any, name: str, tensor: Any, group: EngineGroup, num_blocks: int) -> BlockTensor:
    spec = group.specs[name]
    kernel_blocks, rest = divmod(len(tensor), num_blocks)
    if rest or not kernel_blocks or group.block_size % kernel_blocks:
        raise _misshapen(name, tensor, num_blocks, group.block_size)
    heads = tensor.shape[1] if tensor.dim() == 4 else spec.num_kv_heads
    packing = cpu_packing(config, group.block_size, spec.head_size)
    return BlockTensor(tensor, heads=heads, kernel_blocks=kernel_blocks, packing=packing)


def on_ascend(
    config: Any, name: str, module: Any, tensors: list[Any], group: EngineGroup, num_blocks: int
) -> list[BlockTensor]:
    spec = group.specs[name]
    first = tensors[0]
    if type(spec).__module__.startswith("vllm_ascend.models.") and not _is_by_token(spec, tensors):
        what = f"{type(spec).__name__}, a format of one model whose order pdkv does not know"
        raise unsupported(what, "choose another --kv-cache-dtype")
    if len(tensors) > 1 and tensors[-1].data_ptr() == first.data_ptr():
        # On an Ascend 950, vllm-ascend 0.23 gives an indexer three tensors: its keys, its scales,
        # and a view that covers both in an order of its own. Moving that view moves all.
        both = tensors[-1][:num_blocks].transpose(1, 2)
        return [BlockTensor(both, heads=1, packing="vllm-ascend-indexer")]
    copies = getattr(spec, "sfa_dcp_replicated_indexer_size", 1)
    if copies not in (1, group.context_size):
        raise unsupported("this mix of context parallelism with an indexer", "turn PCP off")
    nz = decode_forms.is_nz(config, name, module, tensors)
    found = []
    for tensor in tensors:
        # In vllm-ascend 0.23 the indexer's tensors follow the latents, in the same layer.
        latent = hasattr(spec, "sparse_head_dim") and len(tensor) == len(first)
        replicated = copies > 1 and not latent
        tokens = group.block_size // (1 if replicated else group.context_size)
        tokens //= indexer_ranks(spec)
        found.append(
            _find_axes(name, tensor, spec, num_blocks, tokens, replicated=replicated, nz=nz)
        )
    return found


def _is_int8(tensor: Any) -> bool:
    return str(tensor.dtype) == "torch.int8"


def _is_by_token(spec: Any, tensors: list[Any]) -> bool:
    """Whether the tensors are keys and values, with at most one scale for each token and head."""
    return all(each.shape[-1] in (spec.head_size, 1) for each in tensors)


def _find_axes(
    name: str, given: Any, spec: Any, num_blocks: int, tokens: int, *, replicated: bool, nz: bool
) -> BlockTensor:
    """One of an Ascend layer's tensors, in which a block id covers so many `tokens`."""
    heads = spec.num_kv_heads
    tensor = given
    packing = "NZ" if nz else None
    if given.dim() == 5 and _is_int8(given) and given.shape[4] == _QFA_LANE:
        # It is [block, head, lane, token, value]. Both sides use this order, so it is left opaque.
        packing = "vllm-ascend-qfa"
        found_heads = given.shape[1]
        kernel_rows = given.shape[3]
    elif heads == 1 and is_latent(spec) and _lacks_a_head_axis(given):
        tensor = given.unsqueeze(2)
        kernel_rows = given.shape[1]
        found_heads = 1
    elif given.dim() in (4, 5) and not given.shape[1] == given.shape[2] > 1:
        if given.dim() == 4 and given.shape[2] != heads:
            tensor = given.transpose(1, 2)  # the heads came before the rows
        kernel_rows = tensor.shape[1]
        found_heads = tensor.shape[2]
    else:  # an unknown form, or as many rows as heads
        raise _misshapen(name, given, num_blocks, tokens)

    rows = tokens // tokens_per_row(spec)
    if found_heads != heads or not kernel_rows or rows % kernel_rows:
        raise _misshapen(name, given, num_blocks, tokens)
    kernel_blocks = rows // kernel_rows
    if len(tensor) < num_blocks * kernel_blocks:
        raise _misshapen(name, given, num_blocks, tokens)
    tensor = tensor[: num_blocks * kernel_blocks]

    # Kernel blocks are joined where they can be. A replicated tensor's are not: its block grows
    # with the size of context parallelism, so only its kernel blocks are the same on both sides.
    if tensor.is_contiguous() and not (packing or replicated):
        tensor = tensor.view(num_blocks, rows, *tensor.shape[2:])
        kernel_blocks = 1
    return BlockTensor(
        tensor, heads=heads, kernel_blocks=kernel_blocks, packing=packing, replicated=replicated
    )


def _lacks_a_head_axis(tensor: Any) -> bool:
    """For a layer with one head, whether its tensor is [block, row, ...]."""
    return bool(tensor.dim() == 3 or (tensor.dim() == 4 and 1 not in tensor.shape[1:3]))


def _misshapen(name: str, tensor: Any, num_blocks: int, block_size: int) -> Exception:
    return unsupported(
        f"the cache of {name}, whose shape {tuple(tensor.shape)} and strides {tensor.stride()} do "
        f"not show where {num_blocks} blocks of {block_size} tokens lie",
        "use another connector",
    )
