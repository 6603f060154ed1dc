"""All that decides a token's KV and is not in the cache's fingerprint or in a prompt's context."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import pdkv
from pdkv.integrations.checkpoints import as_text, read_json, without_idle_keys
from pdkv.integrations.vllm import notices, versions
from pdkv.integrations.vllm.adapters import Adapters
from pdkv.integrations.vllm.old_results import OldResults, Requests
from pdkv.integrations.vllm.weights import Weights

_MEDIA_OPTIONS = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate")
_ADAPTER_OPTIONS = ("target_modules", "enable_tower_connector_lora")


def _options(config: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """Only those that are set, since one release has options that another lacks."""
    return {name: value for name in names if (value := getattr(config, name, None))}


def _read_json(model: Any, member: str) -> Any:
    return read_json(model.hf_config_path or model.model, member, model.revision)


def _configured_parts(model: Any) -> dict[str, str]:
    # The file and not the loaded object, whose keys change with the release of transformers.
    stored, overrides = _read_json(model, "config.json"), model.hf_overrides or {}
    if stored and isinstance(overrides, dict):
        overrides = {key: value for key, value in overrides.items() if stored.get(key) != value}
    code = _options(model, ("code_revision", "model_class_overrides"))
    parts = {
        "hf_overrides": without_idle_keys(overrides),
        "model_code": code | {"transformers": model.using_transformers_backend()},
        "rope_length": _rope_length(model),
    }
    if stored:
        parts["config.json"] = without_idle_keys(stored)
    return {name: as_text(value) for name, value in parts.items() if value is not None}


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


class Identity:
    """One engine's. `on_change` gets the requests whose KV so far is no longer to be trusted."""

    def __init__(self, config: Any, settings: pdkv.Settings, scheduler: Any) -> None:
        model = config.model_config
        self.scheduler = scheduler
        self.on_change: Callable[[Requests], None] = lambda _: None
        self.in_update = False  # paused, and reset or changed since: new weights may yet come
        self.old_results = OldResults(scheduler)
        media = _options(model.multimodal_config, _MEDIA_OPTIONS)
        self.media_processing = as_text([media, _read_json(model, "preprocessor_config.json")])
        self._show: Callable[[str], None] = lambda _: None
        self._paused = False
        self._configured = _configured_parts(model)
        self._weights = Weights(config, settings)
        self._held = self._weights.parts()
        self._adapters = Adapters()
        self._adapter_options = _options(config.lora_config, _ADAPTER_OPTIONS)
        self._cached_under: dict[str, str] = {}  # the values last seen under each adapter's name
        notices.listen(self)

    def show_in(self, agent: pdkv.PromptAgent | pdkv.TicketHolder) -> None:
        """Keep the weights' name in the agent's stats, also while no request comes."""
        self._show = agent.show_weights
        self._show(self._held["weights"])

    def of(self, request: Any) -> dict[str, str]:
        parts = self._held | self._configured
        if adapter := request.lora_request:
            options = self._adapter_options | _options(adapter, ("is_3d_lora_weight",))
            parts |= {"adapter": self._adapters.name(adapter), "adapter_options": as_text(options)}
        if request.mm_features:
            parts["media_processing"] = self.media_processing
        return parts

    def has_name(self) -> bool:
        """Whether any other engine can have weights of the same name."""
        return self._weights.has_name(self._held["weights"])

    def refresh_for(self, request: Any) -> None:
        """Also take up its adapter, which a request may have the workers load or reload."""
        self.refresh()
        if request.lora_request:
            self._follow_adapter(request.lora_request)

    def refresh(self) -> None:
        """Take up the weights' name, which `weights_file` may change at any time."""
        held = self._weights.parts()
        if given := self._weights.take_given_name():
            self._adapters.give_name(given)
        if held != self._held:
            self._held = held
            self._show(held["weights"])
            self.reset()
            self.old_results.disown(lambda request: request.num_computed_tokens > 0)

    def reset(self) -> None:
        self.in_update = self._paused
        self.on_change(lambda _: True)

    def unsettle(self) -> None:
        """A worker has loaded weights between RPCs, and may not have finished."""
        self._weights.unsettle()
        self.refresh()

    def _follow_adapter(self, adapter: Any) -> None:
        """vLLM finds cached blocks by an adapter's name, which may now stand for other values."""
        name, values = adapter.lora_name, self._adapters.name(adapter)
        if self._cached_under.setdefault(name, values) == values:
            return
        self._cached_under[name] = values

        def has_its_id(request: Any) -> bool:
            own = request.lora_request
            return bool(own) and own.lora_int_id == adapter.lora_int_id

        def is_old(request: Any) -> bool:
            if has_its_id(request):
                return bool(request.num_computed_tokens)
            return bool(request.lora_request) and request.lora_request.lora_name == name

        self.on_change(has_its_id)
        self.old_results.disown(is_old)

    def _follow_adapter_id(self, number: int) -> None:
        """The workers have other values under this id, which requests in the engine may use."""
        for request in list(self.scheduler.requests.values()):
            if request.lora_request and request.lora_request.lora_int_id == number:
                self._follow_adapter(request.lora_request)

    # What `notices` calls

    def after_set_pause_state(self, state: Any) -> None:
        if state.name == "UNPAUSED":
            self._weights.look()
        self.refresh()
        self._paused = state.name != "UNPAUSED"
        self.in_update &= self._paused

    @contextlib.contextmanager
    def around_set_weight_version(self, engine: Any, version: str) -> Iterator[None]:
        yield
        self._weights.look()
        self._weights.set_version(version)
        self.refresh()

    @contextlib.contextmanager
    def around_collective_rpc(self, engine: Any, method: object) -> Iterator[None]:
        if method in versions.ROUTINE:
            yield
            return
        self.refresh()  # a name that is in the file by now was given to the old weights
        self._weights.before_rpc(engine.model_executor, method)
        failed = True
        try:
            yield
            failed = False
        finally:
            adapters = self._weights.after_rpc(method, failed=failed)
            self.refresh()
            for number in adapters:
                self._adapters.load_unread(number)
                self._follow_adapter_id(number)

    @contextlib.contextmanager
    def around_add_lora(self, engine: Any, adapter: Any) -> Iterator[None]:
        self.refresh()
        try:
            yield
            self._adapters.load(adapter)
        except BaseException:
            if adapter.load_inplace:  # some ranks may have replaced it
                self._adapters.load_unread(adapter.lora_int_id)
            raise
        finally:
            self._follow_adapter_id(adapter.lora_int_id)

    @contextlib.contextmanager
    def around_remove_lora(self, engine: Any, number: int) -> Iterator[None]:
        yield
        self._adapters.remove(number)
        self._follow_adapter_id(number)
