"""Pairs of engines that differ in ways that no tutorial's do."""

import functools

from tests.integrations.vllm.ascend_classes.deployments import Deployment, v4_blocks
from tests.integrations.vllm.ascend_classes.engine import eagle3, mtp
from tests.integrations.vllm.ascend_classes.models import CONFIGS

_MAMBA2_OF_EIGHT_GROUPS = CONFIGS["Granite-4"] | {"mamba_n_groups": 8}
_TWO_KV_HEADS = CONFIGS["Qwen3-32B"] | {"hidden_size": 3072, "num_key_value_heads": 2}
_LONG_WINDOW = CONFIGS["Qwen3-32B"] | {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "sliding_window": 1024,
}
_DRAFT = eagle3("MiniMax-M2.7-EAGLE3", 1)
_INT8_INDEXER = {"additional": {"enable_sparse_li_c8": True}}

_LONG = {"max_model_len": 4096}
_MANY_BLOCKS = {"blocks": 80}

Pair = functools.partial(Deployment, keys=None)
Staged = functools.partial(Pair, staged=True)
Newer = functools.partial(Pair, releases=["0.35"])
NewerStaged = functools.partial(Newer, staged=True)
Older = functools.partial(Pair, releases=["0.23"])


def side(tp=1, draft=None, *, dcp=1, pcp=1, **more):
    if dcp > 1:
        more |= {"decode_context_parallel_size": dcp, "cp_kv_cache_interleave_size": 128}
    return {"dp": 1, "tp": tp, "draft": draft, "prefill_context_parallel_size": pcp} | more


VARIATIONS = {
    "gated delta, joined": Staged("Qwen3.5-27B", side(4, mtp(1)), side(2, mtp(3)), _LONG),
    "gated delta, split": Staged("Qwen3.5-27B", side(2), side(4), _LONG),
    "Mamba2": NewerStaged(_MAMBA2_OF_EIGHT_GROUPS, side(4), side(2)),
    "Mamba2, one group": NewerStaged("Granite-4", side(2), side(4)),
    "short convolution": NewerStaged("LFM2", side(2), side(1)),
    "compressed, unequal blocks": Staged(
        "DeepSeek-V4-Flash", side(1, mtp(1), **v4_blocks(32)), side(1, mtp(1), **v4_blocks(128))
    ),
    "compressed, on a 950": Pair("DeepSeek-V4-Flash", side(2), side(1), v4_blocks(128), chip="A5"),
    "folded index keys": Newer("DeepSeek-V4.1", side(), side(), v4_blocks(128), chip="A5"),
    "draft on the prompt side alone": Pair(
        "Kimi-K2.5", side(2, eagle3("Kimi-K2.5-EAGLE3", 1)), side(1)
    ),
    "draft, split further": Staged(_TWO_KV_HEADS, side(2, _DRAFT), side(4, _DRAFT)),
    "draft, whole on each rank": Staged(
        _TWO_KV_HEADS, side(2, _DRAFT), side(2, _DRAFT | {"draft_tensor_parallel_size": 1})
    ),
    "stages on both sides": Staged(
        "Qwen3-32B", side(2, pipeline_parallel_size=2), side(1, pipeline_parallel_size=2)
    ),
    "DCP, joined": Pair("GLM-5.2", side(4, dcp=4), side(1), _INT8_INDEXER),
    "DCP, split": Pair("GLM-5.2", side(1), side(2, dcp=2), _INT8_INDEXER),
    "DCP, unequal": Pair("DeepSeek-V3", side(4, dcp=2), side(4, dcp=4)),
    "DCP, dense": Older(_TWO_KV_HEADS, side(4, dcp=2), side(8, dcp=4)),
    "PCP": Newer("DeepSeek-V3", side(2, pcp=2), side(2)),
    "PCP with DCP": Newer("DeepSeek-V3", side(2, pcp=2, dcp=4), side(2, dcp=2)),
    "PCP with DCP, dense": Older(_TWO_KV_HEADS, side(4, pcp=2, dcp=2), side(1), staged=True),
    "int8 indexer on a 950": Pair("GLM-5.2", side(2), side(1), _INT8_INDEXER, chip="A5"),
    "mxfp4 indexer": Newer(
        "GLM-5.2", side(), side(), {"attention_config": {"indexer_kv_dtype": "mxfp4"}}, chip="A5"
    ),
    "kernel blocks": Staged("Qwen3-235B", side(1, block_size=256), side(2, block_size=384)),
    "heads first": Newer(
        "Qwen3-235B",
        side(2, block_size=256),
        side(1),
        environment={"VLLM_KV_CACHE_LAYOUT": "HND"},
        staged=True,
    ),
    "a window longer than the prompt": Pair(_LONG_WINDOW, side(), side()),
    "shared caches, and layers with heads of their own": NewerStaged(
        "Gemma-4", side(1), side(4), _MANY_BLOCKS
    ),
}
