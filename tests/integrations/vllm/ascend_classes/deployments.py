"""The prefill/decode deployments in vllm-ascend's tutorials, at its commit 182b75e.

Each has its tutorial's parallel sizes, drafts, scheduling, cache options and connector keys.
Options that only choose kernels or place experts are left out, and so is the weights' quantisation.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from unittest import mock

from tests.integrations.vllm.ascend_classes import models, npu
from tests.integrations.vllm.ascend_classes.engine import (
    RECOMPUTE,
    decode_first,
    eagle3,
    move,
    mtp,
    prompt_first,
)
from tests.integrations.vllm.siblings import beside


@dataclass(frozen=True)
class Deployment:
    """`prompt` and `decode` are each an engine's own options, and `both` those that they share."""

    model: str | dict
    prompt: dict
    decode: dict
    both: dict = field(default_factory=dict)
    # Mooncake's, in kv_connector_extra_config, beside its parallel sizes. With None it has neither.
    keys: dict | None = field(default_factory=dict)
    chip: str = "A3"
    decode_first: bool = False
    environment: dict = field(default_factory=dict)  # of the prompt engine
    releases: Sequence = ("0.23", "0.35")  # of vllm-ascend, that can run it
    staged: bool = False  # the two sides' pages hold other heads, so no pull can be direct

    def start(self, ascend, role, **settings):
        shared = self.both | {"settings": settings}
        if self.keys is not None:
            shared["settings"] = self.keys | self._sizes() | settings
        if self._has_experts():
            shared["enable_expert_parallel"] = True
        own = self.prompt if role == "producer" else self.decode
        with mock.patch.dict(os.environ, self.environment if role == "producer" else {}):
            return ascend(role, self.model, **_for_this_release(shared | own))

    def _has_experts(self):
        return "num_experts_per_tok" in str(models.config_of(self.model))

    def _sizes(self):
        """As Mooncake's connectors take them. vllm-ascend checks them for any connector."""
        sizes = {}
        for name, side in {"prefill": self.prompt, "decode": self.decode}.items():
            sizes[name] = {"tp_size": side["tp"]}
            # With a draft, it checks this key again after vLLM has made each replica of a dense
            # model an engine by itself, and then refuses it.
            if self._has_experts() or not side["draft"]:
                sizes[name]["dp_size"] = side["dp"]
        return sizes

    def prompt_length(self, prompt, decode):
        """The prompt fills a block on each context-parallel rank, and ends inside the next."""
        return max(256, *map(_tokens_in_a_block, (prompt.config, decode.config))) + 46

    def move(self, prompt, decode):
        tokens = range(self.prompt_length(prompt, decode))
        move(prompt, decode, tokens, decode_first if self.decode_first else prompt_first)


def _tokens_in_a_block(config):
    parallel = config.parallel_config
    ranks = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    return config.cache_config.block_size * ranks


def _for_this_release(options):
    """Four of the tutorials' options have moved or gone in 0.35, and one needs another in 0.23."""
    additional = dict(options.get("additional", {}))
    options = options | {"additional": additional}
    if npu.HAS_V1_RUNNER:
        if additional.get("enable_dsa_cp"):
            additional["enable_flashcomm1"] = True
        return options
    additional.pop("enable_dsa_cp", None)
    additional.pop("profiling_chunk_config", None)
    if additional.pop("enable_sparse_li_c8", None):
        options["attention_config"] = {"indexer_kv_dtype": "int8"}
    if additional.pop("enable_sparse_sfa_c8", None):
        options["kv_cache_dtype"] = "int8"
    return options


def prompt_side(dp, tp, draft=None, additional=None, **more):
    return {"dp": dp, "tp": tp, "draft": draft, "additional": additional or {}} | more


def decode_side(dp, tp, draft=None, additional=RECOMPUTE, **more):
    graphs = {"enforce_eager": False, "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}
    return prompt_side(dp, tp, draft, additional, max_num_batched_tokens=256) | graphs | more


_CACHED = {"enable_prefix_caching": True}
_DIRECT = {"use_ascend_direct": True}
_ENDPOINTS = {"ascend_local_comm_res_path": "/etc/hixlep"}
_DSA_CP = {"enable_dsa_cp": True}
_INT8_INDEXER = {"enable_sparse_li_c8": True}
_INT8_CACHES = _INT8_INDEXER | {"enable_sparse_sfa_c8": True}
_DSPARK = {"method": "dspark", "num_speculative_tokens": 7}
_CHUNKED_PP = {
    "additional": {"profiling_chunk_config": {"enabled": True, "min_chunk": 256}},
    "pipeline_parallel_size": 2,
    "async_scheduling": False,
    "enable_prefix_caching": True,
}
_DCP8 = {"decode_context_parallel_size": 8, "cp_kv_cache_interleave_size": 128}


def v4_blocks(size):
    """DeepSeek-V4's compressors take many small blocks, so it gets more, and shorter steps."""
    return {
        "block_size": size,
        "blocks": 160,
        "max_num_batched_tokens": size,
        "max_model_len": 1024,
    }


_V4_32 = v4_blocks(32)
_V4_128 = v4_blocks(128)

TUTORIALS = {
    "1 DeepSeek-V3.1, chunked PP": Deployment(
        "DeepSeek-V3", prompt_side(1, 8, **_CHUNKED_PP), decode_side(32, 1)
    ),
    "2 DeepSeek-R1, layerwise": Deployment(
        "DeepSeek-V3", prompt_side(2, 8, mtp(1)), decode_side(32, 1, mtp(1)), decode_first=True
    ),
    "3 DeepSeek-R1": Deployment(
        "DeepSeek-V3", prompt_side(2, 8, mtp(1)), decode_side(32, 1, mtp(1))
    ),
    "4 Qwen2.5-VL-7B": Deployment(
        "Qwen2.5-VL-7B", prompt_side(1, 1), decode_side(1, 1, additional={}), chip="A2"
    ),
    "5 DeepSeek-V3.1, A3": Deployment(
        "DeepSeek-V3", prompt_side(2, 8, mtp(1), RECOMPUTE), decode_side(32, 1, mtp(1))
    ),
    "6 DeepSeek-V3.1, 950DT": Deployment(
        "DeepSeek-V3",
        prompt_side(4, 4, mtp(1)),
        decode_side(32, 1, mtp(1)),
        keys=_ENDPOINTS,
        chip="A5",
    ),
    "7 DeepSeek-V3.2": Deployment(
        "DeepSeek-V3.2", prompt_side(2, 16, mtp(1), _DSA_CP), decode_side(8, 4, mtp(2))
    ),
    "8 DeepSeek-V4-Flash, A3": Deployment(
        "DeepSeek-V4-Flash",
        prompt_side(4, 4, mtp(1), _DSA_CP, **_V4_32, **_CACHED),
        decode_side(16, 1, mtp(1), **_V4_32),
    ),
    "9 DeepSeek-V4-Flash, DSpark": Deployment(
        "DeepSeek-V4-Flash-DSpark",
        prompt_side(4, 4, _DSPARK, served_model_name="dsv4-spark", **_V4_32, **_CACHED),
        decode_side(16, 1, _DSPARK, served_model_name="dsv4", **_V4_32),
        releases=["0.35"],
    ),
    "10 DeepSeek-V4-Flash, A2": Deployment(
        "DeepSeek-V4-Flash",
        prompt_side(8, 1, mtp(1), **_V4_128, **_CACHED),
        decode_side(32, 1, mtp(1), **_V4_128),
        chip="A2",
    ),
    "11 DeepSeek-V4-Pro, A3": Deployment(
        "DeepSeek-V4-Pro",
        prompt_side(2, 16, mtp(1), _DSA_CP, **_V4_128, **_CACHED),
        decode_side(16, 2, mtp(1), **_V4_128),
    ),
    "12 DeepSeek-V4-Pro, A2": Deployment(
        "DeepSeek-V4-Pro",
        prompt_side(4, 8, mtp(1), _DSA_CP),
        decode_side(8, 4, mtp(1)),
        both={"blocks": 400, "max_model_len": 512},
        chip="A2",
    ),
    "13 GLM-4.7": Deployment(
        "GLM-4.7", prompt_side(2, 8, mtp(1)), decode_side(8, 4, mtp(3)), _CACHED, staged=True
    ),
    "14 GLM-5.2": Deployment(
        "GLM-5.2",
        prompt_side(4, 8, mtp(1), _DSA_CP | _INT8_INDEXER),
        decode_side(32, 1, mtp(5), RECOMPUTE | _INT8_INDEXER),
        both=_CACHED,
        keys=_DIRECT,
    ),
    "15 GLM-5.2, KV pool": Deployment(
        "GLM-5.2",
        prompt_side(4, 8, mtp(1), _DSA_CP | _INT8_CACHES),
        decode_side(8, 4, mtp(3), RECOMPUTE | _INT8_CACHES),
        both=_CACHED | {"siblings": beside(), "on_failure": "recompute"},
        chip="A2",
    ),
    "16 GLM-5.2, 1M tokens": Deployment(
        "GLM-5.2",
        prompt_side(4, 8, mtp(1), RECOMPUTE | _DSA_CP | _INT8_INDEXER),
        decode_side(4, 8, mtp(3), RECOMPUTE | _INT8_INDEXER),
        both=_CACHED | _DCP8,
        keys=_DIRECT,
    ),
    "17 GLM-5": Deployment(
        "GLM-5", prompt_side(2, 16, mtp(1), _DSA_CP), decode_side(16, 4, mtp(3)), _CACHED, _DIRECT
    ),
    "18 Kimi-K2.5": Deployment(
        "Kimi-K2.5",
        prompt_side(2, 8, eagle3("Kimi-K2.5-EAGLE3", 1), RECOMPUTE),
        decode_side(32, 1, eagle3("Kimi-K2.5-EAGLE3", 3)),
        staged=True,
    ),
    "19 Kimi-K2.6": Deployment(
        "Kimi-K2.5",
        prompt_side(4, 4, additional=RECOMPUTE),
        decode_side(8, 4, eagle3("Kimi-K2.5-EAGLE3", 3)),
        keys=_DIRECT,
    ),
    "20 MiniMax-M2.7": Deployment(
        "MiniMax-M2.7",
        prompt_side(2, 8, eagle3("MiniMax-M2.7-EAGLE3", 1), **_CACHED),
        decode_side(2, 8, eagle3("MiniMax-M2.7-EAGLE3", 3), additional={}),
        keys=_DIRECT,
    ),
    "21 Qwen3-235B": Deployment(
        "Qwen3-235B", prompt_side(2, 8), decode_side(8, 4, additional={}), keys=_DIRECT
    ),
    "22 Qwen3-VL-235B": Deployment(
        "Qwen3-VL-235B", prompt_side(2, 8), decode_side(4, 4, additional={})
    ),
    "23 Qwen3.5-27B": Deployment(
        "Qwen3.5-27B", prompt_side(8, 2, mtp(3)), decode_side(8, 2, mtp(3))
    ),
    "24 Qwen3.5-397B, layerwise": Deployment(
        "Qwen3.5-397B", prompt_side(1, 16, mtp(3)), decode_side(1, 16, mtp(3)), decode_first=True
    ),
    "25 Qwen3.5-397B, 950": Deployment(
        "Qwen3.5-397B",
        prompt_side(1, 8, mtp(1), RECOMPUTE),
        decode_side(1, 8, mtp(3)),
        keys=_ENDPOINTS,
        chip="A5",
    ),
}
