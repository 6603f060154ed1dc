"""All that decides a token's KV and is not in the cache's fingerprint or in a prompt's context."""

import json
import logging
import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pdkv
from pdkv.integrations.checkpoints import directory_of, sample_model
from pdkv.integrations.vllm import notices

log = logging.getLogger("pdkv")

Requests = Callable[[Any], bool]  # says whether a request is among them

# Keys of a model's configuration that change no KV, or that the cache's layout already shows.
_IDLE_KEYS = {"_name_or_path", "transformers_version", "torch_dtype", "dtype", "use_cache"}
_IDLE_KEYS |= {"bos_token_id", "eos_token_id", "pad_token_id", "max_model_len", "head_dtype"}
_IDLE_KEYS |= {"num_nextn_predict_layers", "max_position_embeddings"}
_MEDIA_OPTIONS = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate")
_ADAPTER_OPTIONS = ("target_modules", "enable_tower_connector_lora")
_UPDATES = ("finish_weight_update", "reload_weights")


def _text(value: object) -> str:
    """The same in every process. A function, as `hf_overrides` may be, has only its name."""
    return json.dumps(value, sort_keys=True, default=lambda v: getattr(v, "__qualname__", str(v)))


def _options(config: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """Only those that are set, since one release has options that another lacks."""
    return {name: value for name in names if (value := getattr(config, name, None))}


def _sample_model(model: Any, load: Any) -> str:
    name = getattr(model, "model_weights", "") or model.model
    return sample_model(name, model.revision, load.download_dir, load.load_format)


def _read_json(model: Any, member: str) -> Any:
    directory = directory_of(model.hf_config_path or model.model, member, model.revision)
    try:
        return json.loads(Path(directory, member).read_bytes())
    except (OSError, ValueError):
        return None


def _effective(fields: Any) -> Any:
    if not isinstance(fields, dict):
        return fields
    return {key: _effective(value) for key, value in fields.items() if key not in _IDLE_KEYS}


def _configured_parts(model: Any) -> dict[str, str]:
    # The file and not the loaded object, whose keys change with the release of transformers.
    stored, overrides = _read_json(model, "config.json"), model.hf_overrides or {}
    if stored and isinstance(overrides, dict):
        overrides = {key: value for key, value in overrides.items() if stored.get(key) != value}
    code = _options(model, ("code_revision", "model_class_overrides"))
    parts = {
        "hf_overrides": _effective(overrides),
        "model_code": code | {"transformers": model.using_transformers_backend()},
        "rope_length": _rope_length(model),
    }
    if stored:
        parts["config.json"] = _effective(stored)
    return {name: _text(value) for name, value in parts.items() if value is not None}


def _rope_length(model: Any) -> object:
    """Two kinds of RoPE depend on a length, which the roles may otherwise choose freely."""
    text = model.hf_text_config
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        short = (
            rope.get("original_max_position_embeddings") or text.original_max_position_embeddings
        )
        return [text.max_position_embeddings, "long" if model.max_model_len > short else "short"]
    return text.max_position_embeddings if rope.get("rope_type") == "dynamic" else None


@dataclass(frozen=True)
class _Adapter:
    files: object  # their names, sizes and times, which are quicker to read than a sample
    sample: str


def _files_of(path: str) -> object:
    try:
        stats = {each.path: each.stat() for each in os.scandir(os.path.expanduser(path))}
    except (OSError, ValueError):
        return None
    return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}


class Identity:
    """One engine's. `on_change` gets the requests whose KV so far is no longer to be trusted."""

    def __init__(self, config: Any, settings: pdkv.Settings) -> None:
        model, self._settings = config.model_config, settings
        self.on_change: Callable[[Requests], None] = lambda _: None
        self._show: Callable[[str], None] = lambda _: None
        self.in_update = False  # paused, and reset or changed since: new weights may yet come
        self._paused = self._draft_update = False
        self._updates = 0
        self._unknown = f"unknown {secrets.token_hex(8)}"  # no other engine has this
        self._name = self._setting = settings.weights_name()
        self._parts = _configured_parts(model)
        self._samples: dict[str, str] = {}
        if not self._name:
            self._samples["weights"] = _sample_model(model, config.load_config)
            draft = getattr(config.speculative_config, "draft_model_config", None)
            if draft and draft.model != model.model:
                self._samples["draft_weights"] = _sample_model(draft, config.load_config)
        media = _options(model.multimodal_config, _MEDIA_OPTIONS)
        self.media_processing = _text([media, _read_json(model, "preprocessor_config.json")])
        self._adapter_options = _options(config.lora_config, _ADAPTER_OPTIONS)
        self._loaded: dict[int, str] = {}  # the sample of each adapter, when it was loaded
        self._seen: dict[str, _Adapter] = {}  # by path
        log.info("the weights are known as %r", self._weights()["weights"])
        notices.listen(self, config)

    def show_in(self, agent: pdkv.PromptAgent | pdkv.TicketHolder) -> None:
        """Keep the weights' name in the agent's stats, also while no request comes."""
        self._show = agent.show_weights
        self._show(self._weights()["weights"])

    def of(self, request: Any) -> dict[str, str]:
        parts = self._weights() | self._parts
        if adapter := request.lora_request:
            options = self._adapter_options | _options(adapter, ("is_3d_lora_weight",))
            parts |= {"adapter": self._adapter(adapter), "adapter_options": _text(options)}
        if request.mm_features:
            parts["media_processing"] = self.media_processing
        return parts

    def _weights(self) -> dict[str, str]:
        if self._name:
            return {"weights": self._name}
        updates = f", after {self._updates} update(s) in place" if self._updates else ""
        return self._samples | {"weights": self._samples["weights"] + updates}

    def _adapter(self, adapter: Any) -> str:
        sample = self._sample_adapter(adapter.lora_path)
        if adapter.lora_int_id not in self._loaded or adapter.load_inplace:
            self.after_add_lora(adapter)
        # A worker reads the files again if it has evicted the adapter, so it may have either.
        if sample not in (None, self._loaded[adapter.lora_int_id]):
            return f"{self._unknown}: its files have changed since it was loaded"
        return self._loaded[adapter.lora_int_id]

    def _sample_adapter(self, given: str) -> str | None:
        """None if its files are not there."""
        path = directory_of(given, "adapter_config.json")
        if not (files := _files_of(path)):
            return None
        if path not in self._seen or self._seen[path].files != files:
            self._seen[path] = _Adapter(files, pdkv.sample_weights(path))
        return self._seen[path].sample

    def refresh(self) -> None:
        """Follow `weights_file`."""
        try:
            name = self._settings.weights_name()
        except pdkv.InvalidArgumentError as error:
            name = self._unknown
            if self._setting != name:
                log.error("no KV is moved until the weights have a name again: %s", error)
        if name != self._setting:
            self._setting = name
            self._rename(name)

    def reset(self) -> None:
        self.in_update = self._paused
        self._show(self._weights()["weights"])
        self.on_change(lambda _: True)

    def _rename(self, name: str | None) -> None:
        if name != self._name:
            self._name = name
            log.info("the weights are now known as %r", name)
            self.reset()

    def after_set_pause_state(self, state: Any) -> None:
        self.refresh()
        self._paused = state.name != "UNPAUSED"
        self.in_update &= self._paused

    def after_set_weight_version(self, version: str) -> None:
        self._rename(version or self._name)

    def after_collective_rpc(self, method: object) -> None:
        if method in ("start_weight_update", "start_draft_weight_update"):
            self._draft_update = method == "start_draft_weight_update"
        if method in (*_UPDATES, "update_weights"):
            self.reset()
        if method in _UPDATES:
            self._updates += not self._draft_update  # one role may train its draft alone
            self._draft_update = False
            self._show(self._weights()["weights"])

    def after_add_lora(self, adapter: Any) -> None:
        number, path = adapter.lora_int_id, adapter.lora_path
        sample = self._sample_adapter(path) or pdkv.sample_weights(path)
        if self._loaded.setdefault(number, sample) != sample and adapter.load_inplace:
            self._loaded[number] = sample
            self.on_change(lambda each: getattr(each.lora_request, "lora_int_id", 0) == number)
