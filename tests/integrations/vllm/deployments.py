"""The prefill/decode deployments in vllm-ascend's tutorials, with fewer layers and blocks.

A model is a function from an engine's options to its caches.
"""

import functools
import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from tests.integrations.vllm.ascend import (
    INT8,
    KERNEL_BLOCK,
    Attention,
    Model,
    Part,
    Side,
    State,
    page_bytes,
)

LATENTS = Part((512,)), Part((64,))
KEYS = (Part((128,)),)
INT8_KEYS = Part((128,), INT8), Part((1,), torch.float16)
MXFP4_KEYS = Part((64,), torch.uint8), Part((2, 2), torch.uint8, (0, 1, 2, 3, 4))
PACKED_LATENTS = (Part((656,), INT8),)
BY_HEAD = (Part((128,), axes=(0, 2, 1, 3)),) * 2
_LANES = Part((4, 32), INT8, (0, 2, 3, 1, 4))
QFA_INT8 = _LANES, Part((1,), torch.float32, (0, 2, 1, 3)), _LANES


def _layers(side, parts, suffix="attn", **fields):
    """Two layers, and a third for multi-token prediction (MTP)."""
    name = f"model.layers.{{}}.self_attn.{suffix}"
    return [
        Attention(name.format(at), parts, block_size=side.block_size, draft=at == 2, **fields)
        for at in range(3 if side.drafted else 2)
    ]


def dense(heads, parts=KEYS * 2):
    def build(side):
        return Model([_layers(side, parts, heads=heads)], "tensors" if side.dcp > 1 else "layers")

    return build


def latent(side):
    return Model([_layers(side, LATENTS, latent=True)], "tensors")


def with_eagle(model, heads):
    """The draft is a dense layer with heads of its own."""

    def build(side):
        built = model(side)
        own = functools.partial(replace, parts=KEYS * 2, heads=heads, latent=False)
        layers = [own(each) if each.draft else each for each in built.groups[0]]
        return replace(built, groups=[layers])

    return build


def sparse(memory, latents=LATENTS, keys=KEYS):
    def build(side):
        indexers = _layers(side, keys, "indexer.k_cache", latent=True, indexer=True)
        return Model([_layers(side, latents, latent=True) + indexers], memory)

    return build


def packed(side):
    """As DeepSeek-V4.1 on a 950 has them: eight tokens' keys and scales side by side in a row."""
    keys = (Part((544,), torch.uint8),)
    name, size = "model.layers.0.self_attn", side.block_size
    layers = [
        Attention(f"{name}.attn", LATENTS[:1], 1, size, latent=True),
        Attention(
            f"{name}.indexer.k_cache_folded",
            keys,
            1,
            size,
            latent=True,
            tokens_per_row=8,
            packed=True,
        ),
    ]
    return Model([layers], "pool", layers=1)


def compressed(drafts=1):
    """One layer of each kind: a window alone, and beside it rows of 4 or of 128 tokens."""

    def build(side):
        size = side.block_size
        large, small = size * 1024, size * 130

        def cache(name, parts, block_size, **fields):
            return Attention(f"model.{name}", parts, 1, block_size, latent=True, **fields)

        def rows(name, parts, tokens):
            return cache(f"layers.{name}", parts, size * tokens, tokens_per_row=tokens)

        def compressor(name, width, block_size, window, page):
            name, parts = f"layers.{name}.state_cache", (Part((width,), torch.float32),)
            return cache(name, parts, block_size, window=window, page=page)

        def recent(name):
            parts, draft = LATENTS[:1], name.startswith("mtp")
            return cache(f"{name}.self_attn.swa_cache", parts, size, window=128, draft=draft)

        names = [f"layers.{at}" for at in range(3)] + [f"mtp.{at}" for at in range(drafts)]
        groups = [
            [rows("1.attn", LATENTS[:1], 4), rows("1.indexer.k_cache", INT8_KEYS, 4)],
            [rows("2.attn", LATENTS[:1], 128)],
            [recent(name) for name in names[::2]],
            [recent(name) for name in names[1::2]],
            [
                compressor("1.compressor", 2048, size // 16, 8, large),
                compressor("1.indexer.compressor", 512, size // 16, 8, small),
            ],
            [compressor("2.compressor", 1024, size // 4, 128, large)],
        ]
        return Model(groups, "pool", layers=3)

    return build


def hybrid(heads, state):
    """Three recurrent layers and one of attention, whose block grows until a state fits in it."""

    def build(side):
        attention = Attention("model.layers.3.self_attn.attn", (Part((256,)),) * 2, heads)
        entries = math.ceil(page_bytes(state, side) / page_bytes(attention, side))
        attention = replace(attention, block_size=entries * KERNEL_BLOCK)
        draft = replace(attention, name="mtp.layers.0.self_attn.attn", draft=True)
        page = page_bytes(attention, side)
        states = [replace(state, name=f"model.layers.{at}.mixer", page=page) for at in range(3)]
        groups = [[attention, draft] if side.drafted else [attention], states[:2], states[2:]]
        return Model(groups, "pool", layers=4)

    return build


def gated_delta(heads):
    return State("", "GatedDeltaNetAttention", (2048, 2048, heads * 128), (heads, 128, 128))


MAMBA2 = State("", "MambaMixer2", (2048, 1024, 1024), (32, 64, 128))
MAMBA2_ONE_GROUP = State("", "MambaMixer2", (2048,), (32, 64, 128), repeated=(128, 128))
SHORT_CONVOLUTION = State("", "ShortConv", (2048,))


@dataclass(frozen=True)
class Deployment:
    model: Any
    prompt: Side
    decode: Side
    extra: dict = field(default_factory=dict)  # vllm-ascend's keys in kv_connector_extra_config
    recompute_scheduler: bool = True
    decode_first: bool = False
    beside_a_pool: bool = False  # as a child of MultiConnector


DIRECT = {"use_ascend_direct": True}
ENDPOINTS = {"ascend_local_comm_res_path": "/etc/hixlep"}
Cached = functools.partial(Side, prefix_caching=True)
Plain = functools.partial(Deployment, recompute_scheduler=False)
GLM_5_2 = sparse("planes", keys=INT8_KEYS)
QWEN_397B = hybrid(2, gated_delta(64))

# Each side is (data-parallel size, tensor-parallel size, drafted tokens).
TUTORIALS = {
    "1 DeepSeek-V3.1, chunked PP": Deployment(latent, Cached(1, 8, pp=2), Side(32)),
    "2 DeepSeek-R1, layerwise": Deployment(
        latent, Side(2, 8, 1), Side(32, 1, 1), decode_first=True
    ),
    "3 DeepSeek-R1": Deployment(latent, Side(2, 8, 1), Side(32, 1, 1)),
    "4 Qwen2.5-VL-7B": Plain(dense(4), Side(), Side()),
    "5 DeepSeek-V3.1, A3": Deployment(latent, Side(2, 8, 1), Side(32, 1, 1)),
    "6 DeepSeek-V3.1, 950DT": Deployment(latent, Side(4, 4, 1), Side(32, 1, 1), ENDPOINTS),
    "7 DeepSeek-V3.2": Deployment(sparse("tensors"), Side(2, 16, 1), Side(8, 4, 2)),
    "8 DeepSeek-V4-Flash, A3": Deployment(
        compressed(), Cached(4, 4, 1, block_size=32), Side(16, 1, 1, block_size=32)
    ),
    "9 DeepSeek-V4-Flash, DSpark": Deployment(
        compressed(drafts=3), Cached(4, 4, 7, block_size=32), Side(16, 1, 7, block_size=32)
    ),
    "10 DeepSeek-V4-Flash, A2": Deployment(compressed(), Cached(8, 1, 1), Side(32, 1, 1)),
    "11 DeepSeek-V4-Pro, A3": Deployment(compressed(), Cached(2, 16, 1), Side(16, 2, 1)),
    "12 DeepSeek-V4-Pro, A2": Deployment(compressed(), Side(4, 8, 1), Side(8, 4, 1)),
    "13 GLM-4.7": Deployment(dense(8), Cached(2, 8, 1), Cached(8, 4, 3)),
    "14 GLM-5.2": Deployment(GLM_5_2, Cached(4, 8, 1), Cached(32, 1, 5), DIRECT),
    "15 GLM-5.2, KV pool": Deployment(
        sparse("planes", PACKED_LATENTS, INT8_KEYS),
        Cached(4, 8, 1),
        Cached(8, 4, 3),
        beside_a_pool=True,
    ),
    "16 GLM-5.2, 1M tokens": Deployment(
        GLM_5_2, Cached(4, 8, 1, dcp=8), Cached(4, 8, 3, dcp=8), DIRECT
    ),
    "17 GLM-5": Deployment(sparse("planes"), Cached(2, 16, 1), Cached(16, 4, 3), DIRECT),
    "18 Kimi-K2.5": Deployment(with_eagle(latent, 64), Side(2, 8, 1), Side(32, 1, 3)),
    "19 Kimi-K2.6": Deployment(with_eagle(latent, 64), Side(4, 4), Side(8, 4, 3), DIRECT),
    "20 MiniMax-M2.7": Plain(with_eagle(dense(8), 8), Cached(2, 8, 1), Side(2, 8, 3), DIRECT),
    "21 Qwen3-235B": Plain(dense(4), Side(2, 8), Side(8, 4), DIRECT),
    "22 Qwen3-VL-235B": Plain(dense(4), Side(2, 8), Side(4, 4)),
    "23 Qwen3.5-27B": Deployment(hybrid(4, gated_delta(48)), Side(8, 2, 3), Side(8, 2, 3)),
    "24 Qwen3.5-397B, layerwise": Deployment(
        QWEN_397B, Side(1, 16, 3), Side(1, 16, 3), decode_first=True
    ),
    "25 Qwen3.5-397B, 950": Deployment(QWEN_397B, Side(1, 8, 1), Side(1, 8, 3), ENDPOINTS),
}

# What no tutorial does.
OTHERS = {
    "gated delta, joined": Plain(QWEN_397B, Side(tp=4, drafted=1), Side(tp=2, drafted=3)),
    "gated delta, split": Plain(QWEN_397B, Side(tp=2), Side(tp=4)),
    "Mamba2": Plain(hybrid(2, MAMBA2), Side(tp=4), Side(tp=2)),
    "Mamba2, one group": Plain(hybrid(2, MAMBA2_ONE_GROUP), Side(tp=2), Side(tp=4)),
    "short convolution": Plain(hybrid(2, SHORT_CONVOLUTION), Side(tp=2), Side()),
    "packed index keys": Plain(packed, Side(), Side()),
    "compressed, unequal blocks": Plain(
        compressed(), Side(drafted=1, block_size=32), Side(drafted=1)
    ),
    "draft on the prompt side alone": Plain(with_eagle(latent, 4), Side(tp=2, drafted=1), Side()),
    "draft, split further": Plain(with_eagle(dense(2), 8), Side(1, 2, 1), Side(1, 4, 1)),
    "DCP, joined": Plain(GLM_5_2, Side(tp=4, dcp=4), Side()),
    "DCP, split": Plain(GLM_5_2, Side(), Side(tp=2, dcp=2)),
    "DCP, unequal": Plain(dense(2), Side(tp=4, dcp=2), Side(tp=8, dcp=4)),
    "PCP": Plain(latent, Side(tp=2, pcp=2), Side(tp=2)),
    "PCP with DCP": Plain(latent, Side(tp=2, pcp=2, dcp=4), Side(tp=2, dcp=2)),
    "PCP with DCP, dense": Plain(dense(2), Side(tp=2, pcp=2, dcp=2), Side()),
    "mxfp4 indexer": Plain(sparse("planes", keys=MXFP4_KEYS), Side(), Side()),
    "QFA int8": Plain(dense(4, QFA_INT8), Side(tp=2), Side(block_size=256)),
    "kernel blocks": Plain(dense(4), Side(block_size=256), Side(tp=2, block_size=384)),
    "heads first": Plain(dense(4, BY_HEAD), Side(tp=2, block_size=256), Side()),
}
