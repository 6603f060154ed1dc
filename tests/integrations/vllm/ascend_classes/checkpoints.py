"""What the ModelSlim checkpoints of quantised models declare."""

from tests.integrations.vllm.ascend_classes.models import CONFIGS

_WEIGHTS = {
    "self_attn": "q_proj k_proj v_proj o_proj q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj "
    "indexer.wk indexer.weights_proj",
    "linear_attn": "in_proj_qkv in_proj_z in_proj_b in_proj_a",
    "mlp": "gate gate_proj up_proj down_proj",
    "mlp.experts.0": "gate_proj up_proj down_proj",
    "mlp.shared_expert": "gate_proj up_proj down_proj",
    "mlp.shared_experts": "gate_proj up_proj down_proj",
}
FA = {"fa_quant_type": "FAKQuant"}, {"fa_k.scale": "FAKQuant"}
C8 = {"kv_cache_type": "C8"}, {"k_proj.kv_cache_scale": "C8"}
QFA = {"fa_quant_type": "FAKQuant"}, {"quant_type": "QK_INT8_DYNAMIC_V_INT8"}
QSA_INT8 = (
    {"fa_quant_type": "FAKQuant"},
    {"quant_type": "QK_INT8_DYNAMIC_V_INT8_PER_CHANNEL", "indexer.quant_type": "QK_INT8_DYNAMIC"},
)
QSA_MXFP4 = (
    {},
    {
        "quant_type": "QK_MXFP4_DYNAMIC_V_MXFP4_PER_CHANNEL",
        "indexer.quant_type": "QK_MXFP4_DYNAMIC",
    },
)


def declaring(model, whole, in_attention):
    """Options for a ModelSlim checkpoint that has plain weights, and declares this of its KV."""
    description = whole | {"lm_head.weight": "FLOAT", "model.embed_tokens.weight": "FLOAT"}
    layers = CONFIGS[model]["num_hidden_layers"]
    for number in range(layers + 1):  # the last is a draft's, which declares nothing of its KV
        layer = f"model.layers.{number}"
        for module, names in _WEIGHTS.items():
            description |= {f"{layer}.{module}.{name}.weight": "FLOAT" for name in names.split()}
        if number < layers:
            description |= {f"{layer}.self_attn.{key}": kind for key, kind in in_attention.items()}
    return {"quantization": "ascend", "files": {"quant_model_description.json": description}}
