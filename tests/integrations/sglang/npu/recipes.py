"""The prefill/decode recipes that SGLang publishes for Ascend. docs/deployments.md lists them.

Each side has the variables and options of its recipe that bear on the caches, the ranks or the
scheduler. Left out are addresses, parsers, graphs' sizes, and the settings of HCCL and DeepEP.
"""

from dataclasses import dataclass

from tests.integrations.sglang.npu import models


@dataclass(frozen=True)
class Recipe:
    name: str
    checkpoint: models.Checkpoint
    prefill: str
    decode: str


def side(*parts):
    """A command: all the parts' variables, and then their options."""
    variables, options = [], []
    for part in parts:
        before, dashes, after = part.partition("--")
        variables.append(before)
        options.append(dashes + after)
    return " ".join([*variables, *options])


def drafts(algorithm, tokens):
    return (
        f"--speculative-algorithm {algorithm} --speculative-num-steps {tokens - 1} "
        f"--speculative-eagle-topk 1 --speculative-num-draft-tokens {tokens}"
    )


def sizes(running, chunk=None):
    return f"--max-running-requests {running}" + (
        f" --chunked-prefill-size {chunk}" if chunk else ""
    )


ASCEND = "PYTORCH_NPU_ALLOC_CONF=expandable_segments:True --attention-backend ascend"
MODELSLIM = "--quantization modelslim --dtype bfloat16"
NO_RADIX = "--disable-radix-cache"
ROUND_ROBIN = "--load-balance-method round_robin"
UNQUANTIZED_DRAFT = "--speculative-draft-model-quantization unquant"
ZBAL = "SGLANG_ZBAL_LOCAL_MEM_SIZE=61184 ZBAL_NPU_ALLOC_CONF=use_vmm_for_static_memory:True"
PLAN_STREAM = "SGLANG_ENABLE_OVERLAP_PLAN_STREAM=1"
NO_ALL_GATHER = "SGLANG_SCHEDULER_SKIP_ALL_GATHER=1"


def experts(mode, backend="deepep"):
    return f"--moe-a2a-backend {backend} --deepep-mode {mode}"


def deepseek_r1(name, prefill, decode, backend="deepep"):
    both = side(ASCEND, MODELSLIM, "SGLANG_NPU_USE_MLAPO=1 SGLANG_USE_FIA_NZ=1")
    both = side(both, "--disable-shared-experts-fusion")
    return Recipe(
        f"DeepSeek-R1 {name}",
        models.DEEPSEEK_R1,
        side(both, experts("normal", backend), NO_RADIX, drafts("NEXTN", 2), "--tp 16", *prefill),
        side(both, experts("low_latency", backend), PLAN_STREAM, ROUND_ROBIN, *decode),
    )


def deepseek_r1_low_latency(name, engines):
    prefill = ["--attn-dp-size 2 --enable-attn-tp-input-scattered", sizes(4, -1)]
    decode = [f"--tp 32 --attn-dp-size {engines} --enable-dp-lm-head --moe-dense-tp-size 1"]
    decode += [NO_ALL_GATHER, sizes(32), drafts("NEXTN", 4)]
    return deepseek_r1(f"W8A8 2P1D 32P {name}", prefill, decode)


def context(ranks, strategy):
    return f"--tp {ranks} --attn-cp-size {ranks} --enable-prefill-cp --cp-strategy {strategy}"


def deepseek_v3_2(name):
    both = side(ASCEND, "--quantization modelslim --moe-dense-tp-size 1", NO_RADIX)
    decode = side(both, experts("low_latency"), PLAN_STREAM, NO_ALL_GATHER, sizes(32, -1))
    return Recipe(
        f"DeepSeek-V3.2 W8A8 1P1D 32P IN128K OUT1K {name}",
        models.DEEPSEEK_V3_2,
        # The recipes say zigzag, which this release of SGLang refuses for this model.
        side(both, experts("normal"), context(32, "interleave"), sizes(1, -1), drafts("NEXTN", 2)),
        side(decode, "--tp 32 --attn-dp-size 8 --ep 32 --enable-dp-lm-head", drafts("NEXTN", 4)),
    )


def deepseek_v4():
    both = side(
        "PYTORCH_NPU_ALLOC_CONF=expandable_segments:True SGLANG_DSV4_FP4_EXPERTS=False",
        PLAN_STREAM,
        "--attention-backend dsv4 --page-size 128 --kv-cache-dtype bfloat16",
        "--tp 16 --attn-dp-size 16 --enable-dp-lm-head --quantization modelslim",
        "--speculative-algorithm DSPARK --speculative-num-draft-tokens 6",
        "--speculative-draft-model-path $MODEL --speculative-draft-model-quantization modelslim",
        "--speculative-draft-attention-backend ascend",
        NO_RADIX,
    )
    barrier = "SGLANG_ENABLE_WAR_BARRIER=1 SGLANG_FORCE_COARSE_WAR_BARRIER=1"
    return Recipe(
        "DeepSeek-V4-Flash W8A8 1P1D 16P IN8K OUT1K 50ms",
        models.DEEPSEEK_V4,
        side(both, barrier, experts("normal"), ROUND_ROBIN, sizes(112, 131072)),
        side(both, experts("auto"), sizes(896, -1)),
    )


def glm(name, checkpoint, prefill, *, decode_ranks=32, decode_running):
    both = side(ASCEND, MODELSLIM, "--disable-shared-experts-fusion")
    # The recipes say --dp-size with --enable-dp-attention, which SGLang has replaced by this.
    engines = f"--tp {decode_ranks} --attn-dp-size {decode_ranks} --ep {decode_ranks}"
    decode = side(both, experts("low_latency"), PLAN_STREAM, ROUND_ROBIN, engines)
    return Recipe(
        name,
        checkpoint,
        side(both, experts("normal"), "--moe-dense-tp-size 1", *prefill),
        side(decode, sizes(decode_running), drafts("NEXTN", 4), UNQUANTIZED_DRAFT),
    )


def glm_5_1(name, prefill, decode_running, checkpoint=models.GLM_5_1):
    return glm(f"GLM-5.1 W4A8 1P1D 32P {name}", checkpoint, prefill, decode_running=decode_running)


CP32 = side(context(32, "interleave"), ROUND_ROBIN)
CP32_WITH_DRAFT = side(CP32, ZBAL, NO_RADIX, drafts("NEXTN", 2), UNQUANTIZED_DRAFT)
CP4 = side(context(4, "zigzag"), "--enable-dp-lm-head")


def kimi(name, prefill, decode):
    both = side(ASCEND, MODELSLIM, experts("auto"), "--tp 16 --enable-multimodal")
    draft = side("--speculative-draft-model-path $MODEL/draft", UNQUANTIZED_DRAFT)
    decode = side(PLAN_STREAM, "SGLANG_NPU_USE_MLAPO=1 --enable-dp-lm-head", NO_RADIX, *decode)
    return Recipe(
        f"Kimi-K2.6 W4A8 1P1D 16P {name} 100ms",
        models.KIMI_K2_6,
        side(both, *prefill),
        side(both, draft, decode),
    )


MIMO = side(ASCEND, "ASCEND_USE_FIA=1 --swa-full-tokens-ratio 0.3")


def mimo_v2_flash(name, decode_running):
    prefill = "SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK=1 --tp 8 --dp-size 2"
    decode = "--tp 16 --attn-dp-size 2 --enable-dp-lm-head --enable-multi-layer-eagle"
    decode = side(decode, experts("low_latency"), sizes(decode_running), drafts("EAGLE", 4))
    return Recipe(
        f"MiMo-V2-Flash 1P1D 12P {name}",
        models.MIMO_V2_FLASH,
        side(MIMO, NO_RADIX, prefill, sizes(64, 8192)),
        side(MIMO, NO_RADIX, decode),
    )


def mimo_v2_5_pro():
    both = side(MIMO, "--tp 8 --attn-dp-size 2 --enable-dp-lm-head")
    draft = "--speculative-algorithm DFLASH --speculative-num-draft-tokens 8"
    draft += " --speculative-draft-model-path $MODEL/draft"
    return Recipe(
        "MiMo-V2.5-Pro 1P1D",
        models.MIMO_V2_5_PRO,
        side(both, experts("normal"), sizes(32, 8192)),
        side(both, experts("low_latency"), PLAN_STREAM, sizes(32), draft),
    )


RECIPES = [
    deepseek_r1(
        "W4A8 1P1D 16P IN3K5 OUT1K5 50ms",
        ["--attn-dp-size 8", sizes(32, 20480)],
        ["--tp 16 --attn-dp-size 16 --enable-dp-lm-head", sizes(416), drafts("NEXTN", 3)],
    ),
    deepseek_r1(
        "W8A8 2P1D 32P IN3K5 OUT1K5 50ms",
        ["--attn-dp-size 4 --enable-attn-tp-input-scattered", sizes(16, -1)],
        ["--tp 32 --attn-dp-size 32 --moe-dense-tp-size 1", sizes(1024), drafts("NEXTN", 2)],
        backend="ascend_fuseep",
    ),
    deepseek_r1_low_latency("IN3K5 OUT1K5 20ms", 16),
    deepseek_r1_low_latency("IN3K5 OUT1K 19.0ms", 16),
    deepseek_r1_low_latency("IN3K9 OUT1K 19.0ms", 16),
    deepseek_r1_low_latency("IN6K OUT1K6 20.5ms", 8),
    deepseek_v3_2("26ms"),
    deepseek_v3_2("BS16"),
    deepseek_v3_2("BS8"),
    deepseek_v4(),
    glm_5_1("IN128K OUT1K 56.4ms", [CP32_WITH_DRAFT, sizes(16, 524288)], 64),
    glm_5_1("IN64K OUT1K 55.2ms", [CP32_WITH_DRAFT, sizes(32, 524288)], 64),
    glm_5_1("IN16K OUT1K 50ms", [CP32, sizes(64, 524288)], 96),
    glm_5_1("IN65K OUT1K5 PREFIX90 25ms", [CP32, sizes(64, 53248)], 96),
    glm_5_1(
        "IN64K OUT1K 50ms",
        [CP4, "--pp-size 8", sizes(16, 32768)],
        32,
        models.GLM_5_1.changed(num_hidden_layers=8),
    ),
    glm(
        "GLM-5.2 W4A8 3P1D 32P IN16K OUT1K 50ms",
        models.GLM_5_2,
        [
            CP4,
            "SGLANG_PP_LAYER_PARTITION=1,2,2,1 --pp-size 4",  # 18,20,24,16 of the real model's
            ZBAL,
            sizes(16, 4096),
            drafts("NEXTN", 2),
            UNQUANTIZED_DRAFT,
        ],
        decode_ranks=16,
        decode_running=128,
    ),
    kimi("IN128K OUT1K", [ZBAL, NO_RADIX, sizes(2, 16384)], [sizes(2), drafts("EAGLE3", 4)]),
    kimi("IN128K OUT1K PREFIX90", [ZBAL, sizes(2, 16384)], [sizes(2), drafts("EAGLE3", 4)]),
    kimi("IN64K OUT1K5", [NO_RADIX, sizes(1, 16384)], [sizes(16), drafts("EAGLE3", 5)]),
    kimi(
        "IN64K OUT1K5 PREFIX90",
        [sizes(2, 16384)],
        ["--attn-dp-size 2", sizes(2), drafts("EAGLE3", 5)],
    ),
    mimo_v2_flash("IN16K OUT1 TTFT 5s", 64),
    mimo_v2_flash("IN16K OUT1K TPOT 20ms", 32),
    mimo_v2_flash("IN32K OUT1 TTFT 5s", 64),
    mimo_v2_flash("IN32K OUT1K TPOT 20ms", 64),
    mimo_v2_5_pro(),
]
