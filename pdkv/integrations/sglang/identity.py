"""All that decides a request's KV besides its tokens and the weights, as parts of `identity=`."""

import hashlib
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pdkv
from pdkv.integrations.checkpoints import (
    as_text,
    kv_relevant,
    kv_relevant_overrides,
    read_json,
    sample_tensors,
    scaled_ropes,
)

# SGLang's options that change what is computed, and not only how fast or how it is rounded.
_QUANTISATION = ("modelopt_quant", "quantize_and_serve")
_MODEL_OPTIONS = ("training_free_loop", "inkling2_loop_num_passes", "inkling2_loop_share_cache")
_INDEXER_DTYPES = ("indexer_kv_cache_dtype", "qsa_indexer_dtype")
_INDEXER_FORMATS = ("enable_fp4_indexer", "enable_dsa_fp4_indexer")

_MEDIA_MARK = re.compile(r"\|pdkv-media=([0-9a-f]{64});")

Digest = Callable[[Any], bytes]  # SGLang's own, of nested values, images and tensors


def configured_parts(config: Any, options: Any, execution: Any, model: Any) -> dict[str, str]:
    """The parts that are fixed at start-up.

    They come from SGLang's `ModelConfig`, its options for the model and for running it, and the
    model.
    """
    stored = _stored_config(config, options)
    parts = {
        "config.json": kv_relevant(stored),
        "model_overrides": kv_relevant_overrides(config.model_override_args, stored),
        "rope_length": _rope_length(config.hf_text_config),
        "model_class": type(model).__name__,
        "dtype": config.dtype,
        "quantization": {
            "method": config.quantization,
            "flash_rl": options.load_format == "flash_rl",
            "restored": _sample_of(options.modelopt_checkpoint_restore_path),
            "cpu_experts": _sample_of(execution.moe.kt_weight_path),
            **_chosen(options, _QUANTISATION),
        },
        "kv_scales": _sample_of(options.quantization_param_path),
        "indexer": _chosen(options, _INDEXER_DTYPES) | _chosen(execution.kernel, _INDEXER_FORMATS),
        "model_options": _chosen(options, _MODEL_OPTIONS)
        | _chosen(execution.dllm, ("dllm_algorithm",)),
    }
    return {name: as_text(value) for name, value in parts.items()}


def _chosen(options: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """The options of these names that are set. It raises if a release has renamed one."""
    return {name: getattr(options, name) for name in names if getattr(options, name)}


def _sample_of(path: str | None) -> str | None:
    return pdkv.sample_weights(path) if path else None


def _stored_config(config: Any, options: Any) -> dict[str, Any]:
    """The model's config.json if there is one. The loaded object's keys vary with transformers."""
    member = options.decrypted_config_file or "config.json"
    return dict(
        read_json(config.model_path, member, options.revision) or config.hf_config.to_dict()
    )


def _rope_length(text_config: Any) -> int | None:
    """The length that the model's RoPE may depend on in SGLang, or None if it depends on none.

    With plain RoPE, each server may choose its own length. Any scaled kind counts, since SGLang
    uses this length in place of an original length that the configuration leaves out.
    """
    if not scaled_ropes(text_config):
        return None
    return getattr(text_config, "max_position_embeddings", None)


@dataclass(frozen=True)
class _AdapterSample:
    name: str  # of the sample
    tensors: tuple[str, ...]  # their names


def sample_adapter(adapter: Any) -> None:
    """Sample a `LoRAAdapter` that has got all its tensors, from files or from a trainer."""
    tensors = adapter.embedding_layers | adapter.added_tokens_embeddings
    for layer in adapter.layers:
        tensors |= layer.weights
    sample = sample_tensors(tensors.items())
    adapter.pdkv_sample = _AdapterSample(sample.name, tuple(tensors))


def mark_media(request: Any, tokenized: Any, digest: Digest) -> None:
    """Put a digest of the media that the client sent into a field that reaches the scheduler.

    SGLang's own hashes of them will not do. They also cover the model's path and how the features
    were made and carried, in all of which two servers that belong together may differ.
    """
    if request.contains_mm_input():
        try:
            media = digest([request.image_data, request.video_data, request.audio_data])
        except (TypeError, ValueError):  # objects from a Python caller; SGLang's hashes then serve
            return
        tokenized.extra_key = f"{tokenized.extra_key or ''}|pdkv-media={media.hex()};"


def take_media_mark(req: Any) -> str | None:
    """Take the digest that `mark_media` has added out of the request's `extra_key`.

    That field is also a key of the prefix cache. If the digest stayed in it, prompts with different
    media would not even share the text before them.
    """
    marks = list(_MEDIA_MARK.finditer(req.extra_key or ""))
    if not marks:
        return None
    last = marks[-1]
    rest = req.extra_key[: last.start()] + req.extra_key[last.end() :]
    req.extra_key = rest or None
    return last[1]


@dataclass(frozen=True)
class Identity:
    """Gives each request's identity on one server, without the weights."""

    configured: dict[str, str]
    adapters: Any  # SGLang's `LoRAManager`, if it has one
    digest: Digest

    def of(self, req: Any, media_mark: str | None) -> dict[str, str]:
        return self.configured | {
            "adapter": self._adapter(req.lora_id) if req.lora_id else "none",
            "media": self._media(req, media_mark),
            "other_inputs": self._other_inputs(req),
        }

    def adapter_name(self, req: Any) -> str | None:
        """The name by which a client asks for the request's adapter, if that is loaded."""
        loaded = self.adapters.lora_refs.get(req.lora_id) if req.lora_id else None
        return loaded.lora_name if loaded else None

    def _adapter(self, lora_id: str) -> str:
        adapter = self.adapters.loras.get(lora_id)
        if adapter is None:
            return _unmatched("not loaded")
        sample = adapter.pdkv_sample
        # A server applies an adapter only to the modules that it was started for.
        modules = self.adapters.target_modules
        applied = sorted(each for each in modules if any(each in name for name in sample.tensors))
        return as_text([sample.name, adapter.scaling, adapter.config.use_dora, applied])

    def _media(self, req: Any, mark: str | None) -> str:
        items = req.multimodal_inputs.mm_items if req.multimodal_inputs else []
        from_earlier_turns = req.session is not None or req.inherits_session_context
        # The mark covers only what the client sent with this request. Where that is not all,
        # SGLang's own hashes are compared, although they may differ for the same media.
        if items and (mark is None or from_earlier_turns):
            return hashlib.sha256(b"".join(item.cache_key for item in items)).hexdigest()
        return mark or "none"

    def _other_inputs(self, req: Any) -> str:
        """Vectors in the place of tokens, and whatever changes which tokens attend to which."""
        overrides = req.positional_embed_overrides
        inputs = [
            req.input_embeds,
            overrides and [overrides.embeds, overrides.positions],
            req.token_type_ids,
            req.multi_item_delimiter_indices,
            req.bidir_prefix_len if req.bidir_prefix_len >= 0 else None,
        ]
        if all(each is None for each in inputs):
            return "none"
        try:
            return self.digest(inputs).hex()
        except (TypeError, ValueError) as error:
            return _unmatched(str(error))


def _unmatched(why: str) -> str:
    """A part that equals no other server's, so that no KV moves."""
    return f"{why} ({secrets.token_hex(8)})"
