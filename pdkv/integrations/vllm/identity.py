"""In the scheduler: what decides a request's KV besides its tokens, as the parts of `identity=`.

That is the model's configuration, its weights, and the request's LoRA adapter. The weights and the
adapters can change while the engine runs, and `notices.py` tells `Identity` when they may have. It
then does two things. It has `Sides` drop the KV that is kept or on its way, and it keeps new
requests from what vLLM has cached.
"""

import contextlib
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import pdkv
from pdkv.integrations.checkpoints import (
    as_text,
    kv_relevant,
    kv_relevant_overrides,
    read_json,
    scaled_ropes,
)
from pdkv.integrations.vllm import notices, versions
from pdkv.integrations.vllm.adapters import Adapters
from pdkv.integrations.vllm.weights import Weights

RequestFilter = Callable[[Any], bool]  # chooses some of vLLM's requests

_MEDIA_OPTIONS = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate")
_ADAPTER_OPTIONS = ("target_modules", "enable_tower_connector_lora")


def _options(config: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """The options of these names that are set. One release has options that another lacks."""
    return {name: getattr(config, name) for name in names if getattr(config, name, None)}


def _read_json(model: Any, member: str) -> Any:
    return read_json(model.hf_config_path or model.model, member, model.revision)


def _configured_parts(model: Any) -> dict[str, str]:
    """The parts that are fixed at start-up, from vLLM's ModelConfig."""
    # The file is compared and not the loaded object, whose keys change with each transformers.
    stored = _read_json(model, "config.json")
    code = _options(model, ("code_revision", "model_class_overrides"))
    parts = {
        "hf_overrides": kv_relevant_overrides(model.hf_overrides or {}, stored),
        "model_code": code | {"transformers": model.using_transformers_backend()},
        "rope_length": _rope_length(model),
    }
    if stored:
        parts["config.json"] = kv_relevant(stored)
    return {name: as_text(value) for name, value in parts.items() if value is not None}


def _rope_length(model: Any) -> object:
    """The lengths that the model's RoPE depends on in vLLM, or None if it depends on none.

    For most models, each engine may choose its own context length.
    """
    text = model.hf_text_config
    ropes = scaled_ropes(text)
    if "longrope" in ropes:
        # vLLM uses the long factors for every token, or for none, by the engine's context length.
        short = ropes["longrope"].get("original_max_position_embeddings")
        short = short or text.original_max_position_embeddings
        return [text.max_position_embeddings, "long" if model.max_model_len > short else "short"]
    if "dynamic" in ropes:
        return text.max_position_embeddings
    return None


class Identity:
    """One engine's identity, kept up to date."""

    def __init__(self, config: Any, settings: pdkv.Settings, scheduler: Any) -> None:
        model = config.model_config
        self.scheduler = scheduler
        # `Sides` sets this. It gets the requests whose KV must no longer move.
        self.on_change: Callable[[RequestFilter], None] = lambda _: None
        # The engine is paused, and was reset or changed since the pause: new weights may yet come.
        self.in_update = False
        self.old_results = OldResults(scheduler)
        media = _options(model.multimodal_config, _MEDIA_OPTIONS)
        self.media_processing = as_text([media, _read_json(model, "preprocessor_config.json")])
        self._show_weights: Callable[[str], None] = lambda _: None
        self._paused = False
        self._configured_parts = _configured_parts(model)
        self._weights = Weights(config, settings)
        self._weights_parts = self._weights.parts()
        self._adapters = Adapters()
        self._adapter_options = _options(config.lora_config, _ADAPTER_OPTIONS)
        self._values_by_adapter_name: dict[str, str] = {}  # as they were when last used
        notices.listen(self)

    def show_in(self, agent: pdkv.Agent | pdkv.PromptAgent | pdkv.TicketHolder) -> None:
        """Keep the weights' name in the agent's stats, also while no request comes."""
        self._show_weights = agent.show_weights
        self._show_weights(self._weights_parts["weights"])

    def of(self, request: Any) -> dict[str, str]:
        parts = self._weights_parts | self._configured_parts
        if adapter := request.lora_request:
            options = self._adapter_options | _options(adapter, ("is_3d_lora_weight",))
            parts["adapter"] = self._adapters.values_of(adapter)
            parts["adapter_options"] = as_text(options)
        if request.mm_features:
            parts["media_processing"] = self.media_processing
        return parts

    def has_name(self) -> bool:
        """Whether any other engine can have weights of the same name."""
        return self._weights.can_be_matched(self._weights_parts["weights"])

    def refresh_for(self, request: Any) -> None:
        """`refresh`, and look at the request's adapter too, which it may make the workers load."""
        self.refresh()
        if request.lora_request:
            self._follow_adapter(request.lora_request)

    def refresh(self) -> None:
        """Act on any change of the weights' name, which `weights_file` may bring at any time."""
        parts = self._weights.parts()
        if given := self._weights.take_given_name():
            self._adapters.give_name(given)
        if parts != self._weights_parts:
            self._weights_parts = parts
            self._show_weights(parts["weights"])
            self.reset()
            self.old_results.disown(lambda request: request.num_computed_tokens > 0)

    def reset(self) -> None:
        """Drop all the KV that is on its way to or from this engine."""
        self.in_update = self._paused
        self.on_change(lambda _: True)

    def unsettle(self) -> None:
        """A worker has loaded weights between RPCs, and may not have finished."""
        self._weights.unsettle()
        self.refresh()

    def before_weights_sleep(self, executor: Any) -> None:
        """The workers are about to unmap the weights, which must not be read until they wake."""
        self._weights.before_sleep(executor)

    def after_weights_wake(self) -> None:
        if self._weights.asleep:
            self._on_findings(self._weights.after_wake())

    def after_all_wakes(self) -> None:
        self._weights.quiet = False
        self.refresh()

    def _on_findings(self, unknown_adapters: set[int]) -> None:
        """The workers have said what they hold, and which adapters' values they cannot name."""
        self.refresh()
        for adapter_id in unknown_adapters:
            self._adapters.on_load_of_unknown_values(adapter_id)
            self._follow_adapter_id(adapter_id)

    def _follow_adapter(self, adapter: Any) -> None:
        """Act if the adapter's name now stands for other values than when it was last used.

        vLLM finds cached blocks by an adapter's name, so it would take the old values' KV.
        """
        name = adapter.lora_name
        values = self._adapters.values_of(adapter)
        if self._values_by_adapter_name.setdefault(name, values) == values:
            return
        self._values_by_adapter_name[name] = values

        def has_its_id(request: Any) -> bool:
            own = request.lora_request
            return bool(own) and own.lora_int_id == adapter.lora_int_id

        def has_old_values(request: Any) -> bool:
            if has_its_id(request):
                return bool(request.num_computed_tokens)
            return bool(request.lora_request) and request.lora_request.lora_name == name

        self.on_change(has_its_id)
        self.old_results.disown(has_old_values)

    def _follow_adapter_id(self, adapter_id: int) -> None:
        """The workers have other values under this id, which requests in the engine may use."""
        for request in list(self.scheduler.requests.values()):
            if request.lora_request and request.lora_request.lora_int_id == adapter_id:
                self._follow_adapter(request.lora_request)

    # `notices.py` runs these with vLLM's methods of the same names.

    def after_set_pause_state(self, state: Any) -> None:
        resumes = state.name == "UNPAUSED"
        self._on_findings(self._weights.look() if resumes else set())
        self._paused = not resumes
        if resumes:
            self.in_update = False

    @contextlib.contextmanager
    def around_set_weight_version(self, engine: Any, version: str, *_: object) -> Iterator[None]:
        yield
        unknown_adapters = self._weights.look()
        self._weights.set_version(version)
        self._on_findings(unknown_adapters)

    @contextlib.contextmanager
    def around_collective_rpc(self, engine: Any, method: object, *_: object) -> Iterator[None]:
        if method in (*versions.ROUTINE_RPCS, *notices.SLEEP_RPCS) or self._weights.asleep:
            yield
            return
        self.refresh()  # a name that is in the file by now was given to the old weights
        self._weights.before_rpc(engine.model_executor, method)
        failed = True
        try:
            yield
            failed = False
        finally:
            self._on_findings(self._weights.after_rpc(method, failed=failed))

    @contextlib.contextmanager
    def around_add_lora(self, engine: Any, adapter: Any, *_: object) -> Iterator[None]:
        self.refresh()
        try:
            yield
            self._adapters.on_load(adapter)
        except BaseException:
            if adapter.load_inplace:  # some ranks may have replaced it
                self._adapters.on_load_of_unknown_values(adapter.lora_int_id)
            raise
        finally:
            self._follow_adapter_id(adapter.lora_int_id)

    @contextlib.contextmanager
    def around_remove_lora(self, engine: Any, adapter_id: int, *_: object) -> Iterator[None]:
        yield
        self._adapters.on_removal(adapter_id)
        self._follow_adapter_id(adapter_id)


class OldResults:
    """Keeps new requests from what vLLM computed with earlier weights.

    vLLM's prefix cache and its encoder's cache outlive a change of the weights or of an adapter,
    unless the operator clears them, which vLLM does only while no block is in use. A prompt engine
    would then offer old KV under the new weights' name, and a decode engine would join new KV to
    old.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._changes = 0
        self._old_media: set[str] = set()  # the keys that the encoder's cache had at any change

    def disown(self, is_old: RequestFilter) -> None:
        """Let no request hit what is cached now, or what the old requests go on to compute."""
        scheduler = self._scheduler
        # A block does not show which adapter it is for, so all lose their hashes. None is freed.
        blocks = range(scheduler.kv_cache_config.num_blocks)
        scheduler.kv_cache_manager.evict_blocks(set(blocks))
        self._changes += 1
        self._old_media.update(scheduler.encoder_cache_manager.cached)
        for request in scheduler.requests.values():
            if request.is_finished():
                continue
            if is_old(request):
                _hash_apart(request)
            if not request.num_computed_tokens:
                self.avoid_in(request)

    def avoid_in(self, request: Any) -> None:
        """Have the request's media encoded again, under another key, if an old result is cached."""
        for feature in request.mm_features:
            if feature.identifier in self._old_media:
                feature.identifier += f" after change {self._changes}"


def _hash_apart(request: Any) -> None:
    """Give the request's blocks hashes that no other request has."""
    request.cache_salt = secrets.token_hex(16)
    request.block_hashes.clear()
    request.update_block_hashes()
