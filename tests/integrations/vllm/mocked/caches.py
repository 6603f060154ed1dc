"""Stand-ins for vLLM's configuration, and small CPU tensors in vllm-ascend's forms."""

from types import SimpleNamespace as Fields

import torch

BLOCKS, TOKENS = 6, 300
SOURCE, TARGET = [4, 1, 3], [2, 5, 1]
POLICY = {"pull_timeout": 60, "call_timeout": 30}
BF16, INT8 = torch.bfloat16, torch.int8


def model(heads=4, **more):
    plain = dict.fromkeys(("revision", "quantization"))
    return Fields(
        **plain | {"served_model_name": "model", "hf_text_config": Fields()} | more,
        use_mla=False,
        get_total_num_kv_heads=lambda: heads,
        get_total_num_hidden_layers=lambda: 2,
        get_sliding_window=lambda: None,
    )


def config(model_config=None, *, rank=0, tp=1, pp=1, dcp=1, pcp=1, modules=None, **more):
    parallel = Fields(rank=rank, tensor_parallel_size=tp, pipeline_parallel_size=pp)
    parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size = dcp, pcp
    parallel.cp_kv_cache_interleave_size = 128
    plain = dict.fromkeys(("speculative_config", "quant_config", "additional_config"))
    plain["kv_transfer_config"] = Fields(kv_role="kv_consumer")
    plain["cache_config"] = Fields(cache_dtype="auto", enable_prefix_caching=False)
    plain["device_config"] = Fields(device_type="npu")
    plain["compilation_config"] = Fields(static_forward_context=modules or {})
    return Fields(model_config=model_config or model(), parallel_config=parallel, **plain | more)


def drafting(draft, tp, tokens=1):
    sizes = Fields(tensor_parallel_size=tp)
    return Fields(
        draft_model_config=draft, draft_parallel_config=sizes, num_speculative_tokens=tokens
    )


def spec(*kinds, module="vllm", **fields):
    """A layer's spec as in vLLM 0.23, of a class with these names, the most special first."""
    kind = Fields
    for name in reversed(kinds or ["FullAttention"]):
        kind = type(f"{name}Spec", (kind,), {"__module__": module})
    return kind(**{"block_size": 128} | fields)


def caches(*groups, num_blocks=BLOCKS):
    """A KVCacheConfig, from each group's specs by layer."""
    return Fields(
        num_blocks=num_blocks,
        kv_cache_groups=[
            Fields(layer_names=list(each), kv_cache_spec=Fields(kv_cache_specs=each))
            for each in groups
        ],
    )


def one_group(layers, num_blocks=BLOCKS, **fields):
    """The specs that vLLM would give these layers."""
    specs = {}
    for name, tensors in layers.items():
        heads = min(tensors[0].shape[1:3])
        specs[name] = spec(num_kv_heads=heads, **fields)
    return caches(specs, num_blocks=num_blocks)


def noise(*shape, dtype=BF16):
    """Made as vllm-ascend makes a cache: int8, viewed as the dtype."""
    raw = torch.randint(-128, 128, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=INT8)
    return raw.view(dtype)


def separate(*widths, heads=1, blocks=BLOCKS, dtypes=(BF16,) * 4):
    return tuple(
        noise(blocks, 128, heads, width, dtype=dtype)
        for width, dtype in zip(widths, dtypes, strict=False)
    )


def paged(heads=4):
    """One buffer in which each page holds K and then V."""
    return noise(BLOCKS, 2, 128, heads, 16).unbind(1)


def paged_by_head():
    return noise(BLOCKS, 2, 4, 128, 16).unbind(1)


def token_bytes(tensor, blocks):
    """[token, head, byte] of a prompt, from a tensor in blocks of 128."""
    by_token = tensor if tensor.shape[1] == 128 else tensor.transpose(1, 2)
    return by_token.view(INT8)[blocks].flatten(0, 1)[:TOKENS]


DENSE = model()
FORMS = {
    "narrow V": lambda: separate(24, 16, heads=4),
    "spare blocks": lambda: separate(16, 16, heads=4, blocks=BLOCKS + 3),
}
