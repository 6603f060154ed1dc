"""A small checkpoint for each family of models.

Each has its family's kinds of layer, head counts and widths, though those were not compared with
the published files. The depth, the vocabulary and the feed-forward layers are cut down.
"""

import json
import tempfile
import zlib
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.integrations.vllm.ascend_classes import npu

_ANY = {
    "torch_dtype": "bfloat16",
    "vocab_size": 1024,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 0,
    "num_hidden_layers": 2,
    "intermediate_size": 512,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
_EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 256, "norm_topk_prob": True}
_DEEPSEEK_EXPERTS = _EXPERTS | {
    "n_routed_experts": 64,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 64}
_YARN = {
    "type": "yarn",
    "factor": 4,
    "original_max_position_embeddings": 1024,
    "beta_fast": 32,
    "beta_slow": 1,
}


def _named(architecture, model_type):
    return {"architectures": [architecture], "model_type": model_type}


def _heads(hidden, query, kv, width=None):
    sizes = {"hidden_size": hidden, "num_attention_heads": query, "num_key_value_heads": kv}
    return sizes | ({"head_dim": width} if width else {})


def _with_vision(architecture, model_type, text, **more):
    """Its engines are started with `language_model_only`, so the tower keeps its defaults."""
    text = {key: value for key, value in text.items() if key != "architectures"}
    outer = {"torch_dtype": "bfloat16", "tie_word_embeddings": False, "text_config": text}
    return _named(architecture, model_type) | outer | more


def _rope(**fields):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6} | fields}


def _eagle3(hidden, query, kv):
    names = _named("LlamaForCausalLMEagle3", "llama")
    sizes = {"num_hidden_layers": 1, "draft_vocab_size": 1024}
    return _ANY | names | _heads(hidden, query, kv, 128) | _rope() | sizes


_LATENTS = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_INDEXER = {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}

_DEEPSEEK_V3 = {
    **_ANY,
    **_DEEPSEEK_EXPERTS,
    **_LATENTS,
    **_named("DeepseekV3ForCausalLM", "deepseek_v3"),
    **_heads(7168, 128, 128),
    "rope_theta": 10000,
    "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
_DEEPSEEK_V4 = {
    **_ANY,
    **_DEEPSEEK_EXPERTS,
    **_INDEXER,
    **_named("DeepseekV4ForCausalLM", "deepseek_v4"),
    **_heads(4096, 64, 1, 512),
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128, 0],
    "sliding_window": 128,
    "q_lora_rank": 1024,
    "o_lora_rank": 1024,
    "o_groups": 8,
    "qk_rope_head_dim": 64,
    "index_topk": 512,
    "scoring_func": "sqrtsoftplus",
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "num_hash_layers": 1,
    "swiglu_limit": 10.0,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": _YARN,
}
_DSPARK = {
    "compress_ratios": [0, 4, 128, 0, 0, 0],
    "dspark_num_mtp_layers": 3,
    "dspark_block_size": 7,
    "dspark_target_layer_ids": [0, 1, 2],
    "dspark_markov_rank": 256,
    "dspark_noise_token_id": 2,
}
_DEEPSEEK_V41 = {
    **{key: value for key, value in _DEEPSEEK_V4.items() if key != "model_type"},
    "hidden_size": 5120,
    "q_lora_rank": 1280,
    "num_hidden_layers": 6,
    "compress_ratios": [0, 0, 2, 2, 1, 1],
    "kv_source_layer_ids": [2, 4],
    "index_source_layer_ids": [2, 4, 5],
    "index_n_heads": 32,
    "candidate_source_layer_id": 4,
    "candidate_topk_blocks": 2048,
    "candidate_block_size": 8,
    "engram_layer_ids": [],
    "num_hash_layers": 0,
    "num_nextn_predict_layers": 0,
}
_GLM_5 = {
    **_ANY,
    **_DEEPSEEK_EXPERTS,
    **_LATENTS,
    **_INDEXER,
    **_named("GlmMoeDsaForCausalLM", "glm_moe_dsa"),
    **_heads(6144, 64, 64),
    **_rope(),
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "rope_interleave": True,
    "indexer_rope_interleave": True,
}
_QWEN3_MOE = _ANY | _QWEN_EXPERTS | _heads(4096, 64, 4, 128) | _rope()
_QWEN3_5 = {
    **_ANY,
    **_rope(partial_rotary_factor=0.25, mrope_section=[11, 11, 10], mrope_interleaved=True),
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "mamba_ssm_dtype": "float32",
    "attn_output_gate": True,
    "mtp_num_hidden_layers": 1,
}

CONFIGS = {
    "DeepSeek-V3": _DEEPSEEK_V3,  # R1 and V3.1 too
    "DeepSeek-V3.2": _DEEPSEEK_V3 | _INDEXER | _named("DeepseekV32ForCausalLM", "deepseek_v32"),
    "DeepSeek-V4-Flash": _DEEPSEEK_V4,
    "DeepSeek-V4-Flash-DSpark": _DEEPSEEK_V4 | _DSPARK,
    "DeepSeek-V4-Pro": {
        **_DEEPSEEK_V4,
        **_heads(7168, 128, 1, 512),
        "q_lora_rank": 1536,
        "o_groups": 16,
        "index_topk": 1024,
    },
    "DeepSeek-V4.1": _with_vision(
        "DeepseekV41ForCausalLM", "deepseek_v41", _DEEPSEEK_V41, image_token_id=5
    ),
    "Gemma-4": {
        **_ANY,
        **_named("Gemma4ForCausalLM", "gemma4_text"),
        **_heads(1024, 16, 8, 256),
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "sliding_window": 512,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 2,
        "hidden_size_per_layer_input": 0,
    },
    "GLM-4.7": {
        **_ANY,
        **_DEEPSEEK_EXPERTS,
        **_named("Glm4MoeForCausalLM", "glm4_moe"),
        **_heads(5120, 96, 8, 128),
        **_rope(partial_rotary_factor=0.5),
        "attention_bias": True,
        "use_qk_norm": True,
    },
    "GLM-5": _GLM_5,
    "GLM-5.2": {
        **_GLM_5,
        "num_hidden_layers": 3,
        "indexer_types": ["full", "shared", "full"],
        "index_topk_pattern": "FSF",
        "index_share_for_mtp_iteration": True,
    },
    "GLM-5.3-Flash": {
        **_named("Glm5NextForCausalLM", "glm5_next_text"),
        "torch_dtype": "bfloat16",
        "vocab_size": 1024,
        "pad_token_id": 0,
        "num_hidden_layers": 4,
        "max_position_embeddings": 4096,
        "n_routed_experts": 32,
        "moe_intermediate_size": 256,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "index_kpool": 4,
        "indexer_rope_interleave": True,
        "mhc": True,
        "mla_use_nope": True,
    },
    "Granite-4": {
        **_ANY,
        **_named("GraniteMoeHybridForCausalLM", "granitemoehybrid"),
        **_heads(1024, 8, 4),
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 512,
        "mamba_n_heads": 32,
        "mamba_d_head": 64,
        "mamba_d_state": 128,
        "mamba_n_groups": 1,
    },
    "Kimi-K2.5": _with_vision(  # K2.6 too
        "KimiK25ForConditionalGeneration",
        "kimi_k25",
        _DEEPSEEK_V3 | _heads(7168, 64, 64) | {"num_nextn_predict_layers": 0},
    ),
    "Kimi-K2.5-EAGLE3": _eagle3(7168, 64, 64),
    "Kimi-Linear": {
        **_ANY,
        **_LATENTS,
        **_named("KimiLinearForCausalLM", "kimi_linear"),
        **_heads(2304, 32, 32),
        "num_hidden_layers": 4,
        "first_k_dense_replace": 4,
        "mla_use_nope": True,
        "linear_attn_config": {
            "kda_layers": [1, 2, 3],
            "full_attn_layers": [4],
            "num_heads": 32,
            "head_dim": 128,
            "short_conv_kernel_size": 4,
            "use_full_rank_gate": True,
            "gate_lower_bound": -5.0,
        },
    },
    "LFM2": {
        **_ANY,
        **_named("Lfm2ForCausalLM", "lfm2"),
        **_heads(2048, 32, 8),
        "layer_types": ["conv", "full_attention"],
        "block_dim": 2048,
        "conv_dim": 2048,
        "conv_L_cache": 3,
        "tie_word_embeddings": True,
    },
    "MiniMax-M2.7": {
        **_ANY,
        **_named("MiniMaxM2ForCausalLM", "minimax_m2"),
        **_heads(3072, 48, 8, 128),
        **_rope(),
        "rotary_dim": 64,
        "num_local_experts": 64,
        "num_experts_per_tok": 4,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
    },
    "MiniMax-M2.7-EAGLE3": _eagle3(3072, 24, 8),
    "MiniMax-M3": {
        **_ANY,
        **_named("MiniMaxM3SparseForCausalLM", "minimax_m3_vl_text"),
        "hidden_act": "swigluoai",
        "num_local_experts": 32,
        "layer_types": ["full_attention", "minimax_m3_sparse"],
        "mlp_layer_types": ["dense", "dense"],
    },
    "Qwen2.5-VL-7B": _with_vision(
        "Qwen2_5_VLForConditionalGeneration",
        "qwen2_5_vl",
        _ANY | _heads(3584, 28, 4) | _rope(mrope_section=[16, 24, 24]),
    ),
    "Qwen3-32B": _ANY | _named("Qwen3ForCausalLM", "qwen3") | _heads(5120, 64, 8, 128) | _rope(),
    "Qwen3-235B": _QWEN3_MOE | _named("Qwen3MoeForCausalLM", "qwen3_moe"),
    "Qwen3-VL-235B": _with_vision(
        "Qwen3VLMoeForConditionalGeneration",
        "qwen3_vl_moe",
        _QWEN3_MOE | _rope(mrope_section=[24, 20, 20], mrope_interleaved=True),
        vision_config={"deepstack_visual_indexes": [8], "out_hidden_size": 4096},
    ),
    "Qwen3.5-27B": _with_vision(
        "Qwen3_5ForConditionalGeneration",
        "qwen3_5",
        _QWEN3_5 | _heads(5120, 24, 4, 256) | {"linear_num_value_heads": 48},
        vision_config={"deepstack_visual_indexes": [], "out_hidden_size": 5120},
    ),
    "Qwen3.5-397B": _with_vision(
        "Qwen3_5MoeForConditionalGeneration",
        "qwen3_5_moe",
        _QWEN3_5 | _QWEN_EXPERTS | _heads(4096, 32, 2, 256) | {"linear_num_value_heads": 64},
        vision_config={"deepstack_visual_indexes": [], "out_hidden_size": 4096},
    ),
    "Qwen4": {
        **_named("Qwen4ExpForCausalLM", "qwen4_exp_text"),
        **_rope(partial_rotary_factor=0.25),
        "torch_dtype": "bfloat16",
        "vocab_size": 1024,
        "eos_token_id": 1,
        "num_hidden_layers": 4,
        "num_experts": 32,
        "output_gate_type": "sigmoid",
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    },
}


def config_of(model):
    """`model` is a name in CONFIGS, or a config.json of its own."""
    return CONFIGS[model] if isinstance(model, str) else model


def checkpoint(model, files=None):
    """A new directory with the model's files. Only pdkv reads its weights, to name them.

    `files` are more of them by name: JSON values, or tensors by name for a `.safetensors` file.
    """
    config = config_of(model)
    mark = float(zlib.crc32(json.dumps(config).encode()) % 100_000)
    weights = {"model.embed_tokens.weight": torch.full((64, 64), mark)}
    directory = Path(tempfile.mkdtemp(dir=npu.SCRATCH.name))
    given = {"config.json": config, "model.safetensors": weights} | (files or {})
    for name, content in given.items():
        if name.endswith(".safetensors"):
            save_file(content, directory / name)
        else:
            (directory / name).write_text(json.dumps(content))
    return str(directory)
