"""The models' configurations, with few layers, and what stands in for their classes.

The caches' widths and heads are meant to be the real models', but were not taken from their
checkpoints. All else is as small as SGLang allows.
"""

import json
from dataclasses import dataclass, replace

import torch
from safetensors.torch import save_file
from sglang.srt.distributed import get_pp_indices
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.runtime_context import get_parallel

VOCABULARY = 1024
BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "max_position_embeddings": 262144,
    "dtype": "bfloat16",
    "bos_token_id": 0,
    "eos_token_id": 1,
}
EXPERTS = {
    "n_routed_experts": 32,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "n_group": 1,
    "topk_group": 1,
}
MLA = {
    "num_hidden_layers": 3,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "num_nextn_predict_layers": 1,
} | EXPERTS
INDEXER = {"index_head_dim": 128, "index_n_heads": 32, "index_topk": 2048}


def config(architecture, model_type, *parts, **fields):
    merged = {"architectures": [architecture], "model_type": model_type} | BASE
    for part in (*parts, fields):
        merged |= part
    return merged


def with_vision(architecture, model_type, text, **vision):
    names = {"architectures": [architecture], "model_type": model_type, "dtype": "bfloat16"}
    return names | {"text_config": text, "vision_config": vision}


def tensors(value):
    return {name: torch.full((8,), value) for name in ("lm_head.weight", "norm")}


@dataclass(frozen=True)
class Checkpoint:
    config: dict
    draft: dict | None = None  # if the draft has a checkpoint of its own
    weight: float = 1.0  # the value in all of its tensors

    def changed(self, **fields):
        return replace(self, config=self.config | fields)

    def save(self, directory):
        for path, fields in ((directory, self.config), (directory / "draft", self.draft)):
            if fields:
                path.mkdir(parents=True)
                (path / "config.json").write_text(json.dumps(fields))
                (path / "quant_model_description.json").write_text("{}")
                save_file(tensors(self.weight), path / "model.safetensors")


def llama(heads=8, **fields):
    sizes = {"num_attention_heads": 64, "num_key_value_heads": heads, "head_dim": 128}
    return config("LlamaForCausalLM", "llama", sizes, {"num_hidden_layers": 2}, fields)


def eagle3(heads):
    return llama(
        heads,
        architectures=["LlamaForCausalLMEagle3"],
        num_hidden_layers=1,
        draft_vocab_size=VOCABULARY,
    )


def mimo(architecture, heads, window_heads):
    return config(
        architecture,
        "llama",  # its own configuration class comes with the checkpoint
        EXPERTS,
        num_hidden_layers=4,
        hybrid_layer_pattern=[0, 1, 1, 0],
        num_attention_heads=64,
        num_key_value_heads=heads,
        swa_num_key_value_heads=window_heads,
        head_dim=192,
        v_head_dim=128,
        swa_head_dim=192,
        swa_v_head_dim=128,
        sliding_window=128,
        sliding_window_size=128,
    )


DFLASH = llama(
    architectures=["DFlashDraftModel"],
    model_type="qwen3",
    num_target_layers=4,
    block_size=8,
    dflash_config={"mask_token_id": 2, "target_layer_ids": [1, 2]},
)

LLAMA = Checkpoint(llama(), eagle3(2))
DEEPSEEK_R1 = Checkpoint(config("DeepseekV3ForCausalLM", "deepseek_v3", MLA))
DEEPSEEK_V3_2 = Checkpoint(config("DeepseekV32ForCausalLM", "deepseek_v32", MLA, INDEXER))
GLM_5_1 = Checkpoint(config("GlmMoeDsaForCausalLM", "glm_moe_dsa", MLA, INDEXER))
# Only some of its layers have an indexer. The others use the choice of the one before.
GLM_5_2 = GLM_5_1.changed(
    num_hidden_layers=6, indexer_types=["full", "full", "shared", "shared", "full", "shared"]
)
DEEPSEEK_V4 = Checkpoint(
    config(
        "DeepseekV4ForCausalLM",
        "deepseek_v4",
        EXPERTS,
        INDEXER,
        num_hidden_layers=5,
        compress_ratios=[0, 4, 128, 4, 128],
        num_attention_heads=64,
        num_key_value_heads=1,
        head_dim=512,
        qk_nope_head_dim=448,
        qk_rope_head_dim=64,
        sliding_window=128,
        window_size=128,
        hc_mult=4,
        num_nextn_predict_layers=1,
        dspark_block_size=5,
        dspark_noise_token_id=2,
        dspark_target_layer_ids=[2, 3, 4],
        dspark_markov_rank=8,
    )
)
KIMI_K2_6 = Checkpoint(
    with_vision(
        "KimiK25ForConditionalGeneration",
        "kimi_k25",
        DEEPSEEK_R1.config | {"num_nextn_predict_layers": 0},
    ),
    eagle3(64),
)
MIMO_V2_FLASH = Checkpoint(mimo("MiMoV2FlashForCausalLM", 4, 8))
MIMO_V2_5_PRO = Checkpoint(mimo("MiMoV2ForCausalLM", 8, 8), DFLASH)

# Models that no recipe has, for the other kinds of state
DEEPSEEK_V4_1 = DEEPSEEK_V4.changed(
    model_type="deepseek_v41",
    compress_ratios=[0, 2, 2, 1, 1],
    kv_source_layer_ids=[1, 3],
    index_source_layer_ids=[1, 3],
)
GATED_DELTA_NET = {
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "num_experts": 32,
    "num_experts_per_tok": 2,
}
QWEN3_NEXT = Checkpoint(config("Qwen3NextForCausalLM", "qwen3_next", GATED_DELTA_NET))
QWEN4 = Checkpoint(
    with_vision(
        "Qwen4ExpForConditionalGeneration",
        "qwen4_exp",
        BASE
        | GATED_DELTA_NET
        | {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
        | {"indexer_budget": 2048, "indexer_compress_ratio": 4, "ple_layer_ids": [1]}
        | {"partial_rotary_factor": 0.25},
    )
)


def glm_5_3_flash(kpool=4):
    text = BASE | MLA | INDEXER | {"num_hidden_layers": 4, "qk_rope_head_dim": 0}
    text |= {"layer_types": ["linear_attention", "deepseek_sparse_attention"] * 2}
    text |= {"linear_num_heads": 4, "linear_head_dim": 32}
    text |= {"index_kpool": kpool, "index_kpool_compress": kpool > 1}
    names = ("Glm5NextForConditionalGeneration", "glm5_next")
    return Checkpoint(with_vision(*names, text | {"pad_token_id": 0}, swiglu_limit=10.0))


MINIMAX_M3 = Checkpoint(
    llama(
        4,
        architectures=["MiniMaxM3SparseForCausalLM"],
        num_hidden_layers=4,
        sparse_attention_config={
            "sparse_attention_freq": [0, 1, 1, 1],
            "sparse_disable_index_value": [0, 1, 1, 1],
            "sparse_index_dim": 128,
            "sparse_num_index_heads": 4,
            "sparse_block_size": 128,
            "sparse_topk_blocks": 16,
        },
    )
)


class Model(torch.nn.Module):
    """Has no layers, but tells SGLang which it would have on this pipeline stage."""

    is_draft = False
    hot_token_id = candidate_selector = lilicorr = markov_head = confidence_head = None
    sample_from_anchor = True

    def __init__(self, config, quant_config=None, **_):
        super().__init__()
        self.config = config
        self.lm_head = torch.nn.Embedding(VOCABULARY, 8)
        self.norm = torch.nn.Parameter(torch.zeros(8))
        self.requires_grad_(False)
        parallel = get_parallel()
        self.attention_place = (parallel.attn_tp_rank, parallel.attn_tp_size)
        if not self.is_draft:
            self.start_layer, self.end_layer = get_pp_indices(
                config.get_text_config().num_hidden_layers, parallel.pp_rank, parallel.pp_size
            )

    def forward(self, input_ids, positions, forward_batch, pp_proxy_tensors=None):
        raise NotImplementedError

    def get_input_embeddings(self):
        return self.lm_head

    def get_embed_and_head(self):
        return self.lm_head.weight, self.lm_head.weight

    def set_embed_and_head(self, embed, head):
        self.lm_head.weight = head

    def load_weights(self, weights):
        for name, tensor in weights:
            self.get_parameter(name).data.copy_(tensor)

    def _ignore(self, *args, **kwargs):
        pass

    set_embed = attach_shared_modules = _ignore
    set_block_size = set_dflash_layers_to_capture = set_dspark_layers_to_capture = _ignore


class Draft(Model):
    is_draft = True


class AnyArchitecture(dict):
    DRAFTS = ("NextN", "MTP", "Eagle3", "DSpark", "DFlash")

    def __contains__(self, architecture):
        return True

    def __getitem__(self, architecture):
        return Draft if any(word in architecture for word in self.DRAFTS) else Model

    get = __getitem__


ModelRegistry.models = AnyArchitecture()
