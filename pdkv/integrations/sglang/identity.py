"""All that decides a request's KV besides its tokens and the weights, as parts of `identity=`."""

import hashlib
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pdkv
from pdkv.integrations.checkpoints import as_text, read_json, without_idle_keys

# SGLang's options that change what is computed, and not only how fast or how it is rounded.
_QUANTISATION = ("modelopt_quant", "quantize_and_serve")
_MODEL_OPTIONS = ("training_free_loop", "inkling2_loop_num_passes", "inkling2_loop_share_cache")
_INDEXER_DTYPES = ("indexer_kv_cache_dtype", "qsa_indexer_dtype")
_INDEXER_FORMATS = ("enable_fp4_indexer", "enable_dsa_fp4_indexer")

_MEDIA_MARK = re.compile(r"\|pdkv-media=([0-9a-f]{64});")

Digest = Callable[[Any], bytes]  # SGLang's own, of nested values, images and tensors


def configured_parts(config: Any, options: Any, execution: Any, model: Any) -> dict[str, str]:
    """From SGLang's `ModelConfig`, its options for the model and for running it, and the model."""
    stored = _stored_config(config, options)
    overrides = config.model_override_args.items()
    parts = {
        "config.json": without_idle_keys(stored),
        "model_overrides": without_idle_keys({k: v for k, v in overrides if stored.get(k) != v}),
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
    return {name: value for name in names if (value := getattr(options, name))}


def _sample_of(path: str | None) -> str | None:
    return pdkv.sample_weights(path) if path else None


def _stored_config(config: Any, options: Any) -> dict[str, Any]:
    """The file if there is one, since the loaded object's keys change with transformers."""
    member = options.decrypted_config_file or "config.json"
    return dict(
        read_json(config.model_path, member, options.revision) or config.hf_config.to_dict()
    )


def _rope_length(text_config: Any) -> int | None:
    """Scaled RoPE may depend on this length, which the two servers can otherwise choose freely."""
    rope = getattr(text_config, "rope_parameters", None) or getattr(text_config, "rope_scaling", {})
    kinds = [each for each in (rope or {}).values() if isinstance(each, dict)] or [rope or {}]
    if all(each.get("rope_type", each.get("type")) in (None, "default") for each in kinds):
        return None
    return getattr(text_config, "max_position_embeddings", None)


@dataclass(frozen=True)
class _AdapterSample:
    name: str
    tensors: tuple[str, ...]


def sample_adapter(adapter: Any) -> None:
    """Call it when a `LoRAAdapter` has all its tensors, whether from files or from a trainer."""
    tensors = adapter.embedding_layers | adapter.added_tokens_embeddings
    for layer in adapter.layers:
        tensors |= layer.weights
    sample = pdkv.WeightsSample()
    list(sample.watch(tensors.items()))
    adapter.pdkv_sample = _AdapterSample(sample.name, tuple(tensors))


def mark_media(request: Any, tokenized: Any, digest: Digest) -> None:
    """Put a digest of the media that the client sent into a field that reaches the scheduler.

    SGLang's own hashes of them will not do. They also cover the model's path and how the features
    were made and carried, in all of which two servers that belong together may differ.
    """
    if request.contains_mm_input():
        try:
            media = digest([request.image_data, request.video_data, request.audio_data])
        except (TypeError, ValueError):  # no kind of value that comes over HTTP
            return
        tokenized.extra_key = f"{tokenized.extra_key or ''}|pdkv-media={media.hex()};"


def take_media_mark(req: Any) -> str | None:
    """It must not stay in the key, or prompts with different media would share no prefix."""
    marks = list(_MEDIA_MARK.finditer(req.extra_key or ""))
    if not marks:
        return None
    last = marks[-1]
    req.extra_key = req.extra_key[: last.start()] + req.extra_key[last.end() :] or None
    return last[1]


@dataclass(frozen=True)
class Identity:
    """One server's. `adapters` is SGLang's `LoRAManager`, if it has one."""

    configured: dict[str, str]
    adapters: Any
    digest: Digest

    def of(self, req: Any, media_mark: str | None) -> dict[str, str]:
        return self.configured | {
            "adapter": self._adapter(req.lora_id) if req.lora_id else "none",
            "media": self._media(req, media_mark),
            "other_inputs": self._other_inputs(req),
        }

    def _adapter(self, lora_id: str) -> str:
        adapter = self.adapters.loras.get(lora_id)
        if adapter is None:
            return _unmatched("not loaded")
        sample, config = adapter.pdkv_sample, adapter.config
        # A server applies an adapter only to the modules that it was started for.
        modules = self.adapters.target_modules
        applied = sorted(each for each in modules if any(each in name for name in sample.tensors))
        return as_text([sample.name, adapter.scaling, config.use_dora, applied])

    def _media(self, req: Any, mark: str | None) -> str:
        items = req.multimodal_inputs.mm_items if req.multimodal_inputs else []
        from_earlier_turns = req.session is not None or req.inherits_session_context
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
    return f"{why} ({secrets.token_hex(8)})"
