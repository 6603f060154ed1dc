"""Models of a few megabytes with seeded weights and no tokenizer, one for each kind of cache.

With transformers' own initialisation a model hardly reads its cache, and a wrong transfer would
change no token. So the weights are drawn again, large enough that the mixers decide the output.
"""

import json
from dataclasses import dataclass, field

import torch
import transformers

from scripts import vllm_servers as servers

VOCABULARY = 512
WINDOW = 64

_SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@dataclass(frozen=True)
class Model:
    family: str  # transformers' name for it
    config: dict = field(default_factory=dict)
    flags: str = ""


def _layers(*kinds):
    return {"layer_types": list(kinds), "num_hidden_layers": len(kinds)}


_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_NO_PREFIX_CACHE = "--no-enable-prefix-caching"  # with it, the CPU's Mamba2 raises IndexError
# The CPU's compiled RoPE gives wrong tokens in LFM2, and in MLA unless that has YaRN.
_PLAIN_ROPE = json.dumps({"custom_ops": ["all", "-rotary_embedding"]}, separators=(",", ":"))
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "mscale": 1.0}
_YARN |= {"mscale_all_dim": 1.0, "original_max_position_embeddings": 512}

# fmt: off
MODELS = {
    "llama": Model("llama", {"num_hidden_layers": 2}),
    "gemma3": Model("gemma3_text", _layers(_SLIDING, _SLIDING, _SLIDING, _FULL) | {
        "sliding_window": WINDOW, "head_dim": 32, "query_pre_attn_scalar": 32,
    }),
    "gpt-oss": Model("gpt_oss", _layers(_SLIDING, _FULL, _SLIDING, _FULL) | {
        "sliding_window": WINDOW, "head_dim": 64, "max_position_embeddings": 131072,
        "num_local_experts": 4, "num_experts_per_tok": 2,
    }),
    "granite": Model("granitemoehybrid", _layers("mamba", "attention", "mamba", "attention") | {
        "mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_n_groups": 1,
        "mamba_chunk_size": 32, "position_embedding_type": "rope", "attention_multiplier": 0.18,
        "num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 128,
    }, _NO_PREFIX_CACHE),
    "nemotron-h": Model("nemotron_h", {
        "hybrid_override_pattern": "M*M-", "head_dim": 32, "mamba_num_heads": 8,
        "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 32,
    }, _NO_PREFIX_CACHE),
    "lfm2": Model("lfm2", _layers("conv", _FULL, "conv", _FULL) | {
        "conv_dim": 128, "block_dim": 128, "block_auto_adjust_ff_dim": False,
        "tie_word_embeddings": True,
    }, f"{_NO_PREFIX_CACHE} --compilation-config {_PLAIN_ROPE}"),
    # The CPU's kernel for MLA knows only a latent of 512 + 64, and blocks of 16.
    "deepseek-v3": Model("deepseek_v3", {
        "num_hidden_layers": 2, "num_key_value_heads": 4, "rope_parameters": _YARN,
        "kv_lora_rank": 512, "qk_rope_head_dim": 64, "q_lora_rank": 64, "qk_nope_head_dim": 32,
        "v_head_dim": 32, "first_k_dense_replace": 2, "n_routed_experts": 4, "n_group": 1,
        "topk_group": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "moe_layer_freq": 1,
    }, "--block-size 16"),
    # Its kernel for gated delta nets takes only bfloat16, and no heads smaller than these.
    "qwen3-next": Model("qwen3_next", _layers(_LINEAR, _LINEAR, _LINEAR, _FULL) | {
        "head_dim": 128, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
        "linear_key_head_dim": 64, "linear_value_head_dim": 64, "num_experts": 4,
        "num_experts_per_tok": 2, "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
    }, f"{_NO_PREFIX_CACHE} --dtype bfloat16"),
}
# fmt: on


def _draw(name, weight, config):
    if name.endswith("A_log"):  # a state that lasts for hundreds of tokens
        weight.uniform_(-6, -3)
    elif name.endswith("dt_bias"):
        weight.fill_(-1)
    elif "embed" in name:  # Gemma scales its own up, and tied ones would decide the output alone
        small = config.tie_word_embeddings or "gemma" in config.model_type
        weight.normal_(std=0.02 if small else 0.3)
    elif weight.dim() > 1 and "bias" not in name:
        convolution = "conv" in name and weight.dim() == 3
        scores = any(part in name for part in ("q_proj", "q_b_proj", "k_proj"))
        weight.normal_(std=0.5 if convolution else (1.5 if scores else 1) / weight.size(-1) ** 0.5)


def write(name, directory):
    config = transformers.AutoConfig.for_model(MODELS[name].family, **_SHARED | MODELS[name].config)
    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for key, weight in model.named_parameters():
        _draw(key, weight.data, config)
    model.save_pretrained(directory)
    return str(directory)


def write_blip2(directory, seed):
    """One that sees an image, and needs no torchvision for it. It takes SmolLM2's tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(servers.model_directory(servers.SMOLLM2))
    images = transformers.BlipImageProcessor(size={"height": 32, "width": 32})
    transformers.Blip2Processor(images, tokenizer, num_query_tokens=16).save_pretrained(directory)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    sizes["num_hidden_layers"] = 1
    text = _SHARED | {"vocab_size": len(tokenizer), "num_hidden_layers": 2}
    config = transformers.Blip2Config(
        vision_config=sizes | {"image_size": 32, "patch_size": 8},
        qformer_config=sizes,
        text_config=text | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
        num_query_tokens=16,
        image_token_index=tokenizer.get_vocab()["<image>"],
    )
    torch.manual_seed(seed)
    model = transformers.Blip2ForConditionalGeneration(config)
    for key, weight in model.named_parameters():
        _draw(key, weight.data, config.text_config)
        if "norm.weight" in key:
            weight.data.uniform_(0.5, 1.5)
    model.save_pretrained(directory)
    return str(directory)
