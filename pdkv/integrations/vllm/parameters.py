"""In a worker: follows what each of the engine's RPCs does to the model's weights.

vLLM changes weights only in a `collective_rpc`, so the scheduler has the workers run `begin` before
each one and `end` after it. Tensors that pass through the model's `load_weights` go into a sample,
which names the new weights. But anything else may write to the parameters too. So each parameter is
also sampled before and after the RPC, and if one has changed that `load_weights` does not account
for, the weights are unknown. They are sampled around a sleep too, to see whether it has kept them.
"""

import functools
import itertools
import logging
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

import pdkv
from pdkv.integrations.checkpoints import watch_loads
from pdkv.integrations.vllm import decode_forms, versions
from pdkv.integrations.vllm.lost_weights import Contents, LostWeights, content_of, contents_of

log = logging.getLogger("pdkv")

_Tensors = Iterable[tuple[str, Any]]
_NAN_PROBES = 4096

_watches: "WeakKeyDictionary[Any, _Watch]" = WeakKeyDictionary()  # by worker


@dataclass(frozen=True)
class Finding:
    """What one worker holds, as it tells the scheduler."""

    sample: pdkv.WeightsSample | None  # None while no KV may move, as during an update
    adapters: set[int]  # the ids of those that the RPC has loaded, or that a sleep has dropped


def begin(worker: Any, method: object, first_sample: pdkv.WeightsSample | None) -> None:
    """An RPC is about to run. With the first comes a sample of the engine's checkpoint."""
    _watch_of(worker, first_sample).begin(worker, method)


def end(worker: Any, method: object, failed: bool) -> Finding:
    """The RPC has run."""
    return _watches[worker].end(worker, method, failed=failed)


def look(worker: Any) -> Finding:
    """What the worker holds, between two RPCs."""
    return _watches[worker].finding(worker, set())


def before_sleep(worker: Any, first_sample: pdkv.WeightsSample | None) -> None:
    """The weights are about to be unmapped."""
    _watch_of(worker, first_sample).before_sleep(worker)


def after_wake(worker: Any) -> Finding:
    """The weights are mapped again, with their values or without."""
    return _watches[worker].after_wake(worker)


def _watch_of(worker: Any, first_sample: pdkv.WeightsSample | None) -> "_Watch":
    if worker not in _watches:
        _watches[worker] = _Watch(first_sample or pdkv.WeightsSample())
    return _watches[worker]


def loaded_between_rpcs(config: Any) -> bool:
    """Whether `load_weights` has run outside any RPC, as it may on an extension's own thread."""
    return any(
        watch.loaded_unasked and worker.vllm_config.scheduler_config is config.scheduler_config
        for worker, watch in _watches.items()
    )


@dataclass
class _Change:
    """A span in which weights may change: one RPC, or all the RPCs of a trainer's update."""

    expected: dict[str, object]  # each parameter's `_state`, unless something writes to it unseen
    # It is one of vLLM's own updates, which rearrange the parameters after `load_weights`.
    by_vllm: bool
    spans_rpcs: bool = False
    for_draft: bool = False
    any_loaded: bool = False  # `load_weights` has run
    modules: set[str] = field(default_factory=set)  # those that `load_weights` has filled


class _Watch:
    """Follows one worker's model."""

    def __init__(self, sample: pdkv.WeightsSample) -> None:
        self.loaded_unasked = False
        self._sample = sample
        self._model: Any = None
        self._change: _Change | None = None
        self._rescaled = False  # the KV scales are no longer those that pdkv was given
        self._adapters: set[int] | None = None  # the ids that the running RPC has loaded
        self._before_sleep: Contents = {}
        self._lost: LostWeights | None = None

    def _follow_model(self, worker: Any) -> None:
        if self._model is not worker.get_model():
            self._model = worker.get_model()
            self._wrap_load_weights(self._model)
            if worker.vllm_config.lora_config:
                self._wrap_add_adapter(worker.model_runner.lora_manager)

    def begin(self, worker: Any, method: object) -> None:
        self._follow_model(worker)
        self._adapters = set()
        if not (self._change and self._change.spans_rpcs):
            by_vllm = method in (versions.RELOAD, versions.START, versions.START_DRAFT)
            self._change = _Change(expected=_states(self._model), by_vllm=by_vllm)

    def end(self, worker: Any, method: object, *, failed: bool) -> Finding:
        adapters = self._adapters or set()
        self._adapters = None
        change = self._change
        if change and method in (versions.START, versions.START_DRAFT) and not failed:
            change.spans_rpcs = True
            change.for_draft = method == versions.START_DRAFT
        ends_update = method == versions.FINISH or (method == versions.UPDATE and failed)
        goes_on = change and change.spans_rpcs and not ends_update
        if not goes_on:
            self._change = None
            if not (change and _is_accounted_for(worker, change, failed=failed)):
                self._sample.forget()
            self._check_scales(worker)
        return self.finding(worker, adapters)

    def before_sleep(self, worker: Any) -> None:
        self._follow_model(worker)
        self._before_sleep = contents_of(self._model)

    def after_wake(self, worker: Any) -> Finding:
        """The parameters tell what was dropped, since a sleep's level does not decide it alone."""
        before = self._before_sleep
        now = contents_of(self._model)
        if dropped := {name for name in now if now[name] != before.get(name)}:
            self._lost = self._lost or LostWeights(self._sample.name, before)
            derived = _parameters_in(self._model, _attention_layers(self._model))
            self._lost.on_dropped(dropped - derived)
            if not versions.since(0, 35):  # later releases drop only parameters
                self._lost.adapters |= _loaded_adapters(worker)
        return self.finding(worker, set())

    def _check_scales(self, worker: Any) -> None:
        rescaled = decode_forms.scales_have_changed(worker.vllm_config)
        if rescaled and not self._rescaled and not self._lost:
            log.error("an update has changed the KV scales, so no KV is loaded; restart the engine")
        self._rescaled = rescaled

    def finding(self, worker: Any, adapters: set[int]) -> Finding:
        self.loaded_unasked = False
        if self._change or self._rescaled:
            return Finding(None, adapters)
        if lost := self._lost:
            if not lost.are_replaced(self._model, self._sample):
                return Finding(lost.stand_in(self._sample), adapters)
            self._lost = None
            # vLLM's own reload may have removed the adapters, which are then read again.
            adapters = adapters | (lost.adapters & _loaded_adapters(worker))
        return Finding(self._sample, adapters)

    def _wrap_load_weights(self, model: Any) -> None:
        unwatched = model.load_weights
        watch_loads(model, lambda: self._sample)
        watched = model.load_weights

        @functools.wraps(unwatched)
        def load_weights(weights: _Tensors, *args: Any, **kwargs: Any) -> Any:
            first, weights = _peek(weights)
            if first is None or not _has_values(first):
                return unwatched(weights, *args, **kwargs)
            try:
                names = watched(weights, *args, **kwargs)
            finally:
                if self._change is None:
                    self.loaded_unasked = True
            if _is_patch(first):
                self._sample.forget()
            modules = _filled_modules(model, names)
            if self._change:
                _account_for(modules, self._change, model)
            if self._lost:
                self._lost.on_filled(_parameters_in(model, modules))
            return names

        model.load_weights = load_weights

    def _wrap_add_adapter(self, manager: Any) -> None:
        add_adapter: Callable[[Any], bool] = manager.add_adapter

        def add_and_record(lora_request: Any) -> bool:
            if self._adapters is not None:
                self._adapters.add(lora_request.lora_int_id)
            return add_adapter(lora_request)

        manager.add_adapter = add_and_record


def _loaded_adapters(worker: Any) -> set[int]:
    if not worker.vllm_config.lora_config:
        return set()
    return set(worker.model_runner.lora_manager.list_adapters())


def _peek(weights: _Tensors) -> tuple[Any, _Tensors]:
    """The first tensor, if any, and all the pairs."""
    pairs = iter(weights)
    start = list(itertools.islice(pairs, 1))
    first = start[0][1] if start else None
    if isinstance(weights, Collection):
        return first, weights
    return first, itertools.chain(start, pairs)


def _has_values(tensor: Any) -> bool:
    """False for a fake tensor, which some of vLLM's transfer engines load to plan their copies."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta


def _is_patch(tensor: Any) -> bool:
    """Whether this is a sparse patch, which has NaN wherever the old value is to stay."""
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        return False
    step = max(1, tensor.numel() // _NAN_PROBES)
    return bool(tensor.reshape(-1)[::step].isnan().any())


def _module_of(parameter: str) -> str:
    """The name of a parameter's module, without the level that LoRA's wrapper adds."""
    return parameter.replace(".base_layer.", ".").rpartition(".")[0]


def _parameters_in(model: Any, modules: set[str]) -> set[str]:
    """The names of these modules' parameters, and any other names that tied parameters have."""
    named = list(model.named_parameters(remove_duplicate=False))
    chosen = {id(each) for name, each in named if _module_of(name) in modules}
    return {name for name, each in named if id(each) in chosen}


def _attention_layers(model: Any) -> set[str]:
    """The modules whose own parameters are derived from those that were loaded."""
    return {name for name, each in model.named_modules() if isinstance(each, AttentionLayerBase)}


def _states(model: Any, names: set[str] | None = None) -> dict[str, object]:
    named = model.named_parameters(remove_duplicate=False)
    return {name: _state(each) for name, each in named if names is None or name in names}


def _state(parameter: Any) -> object:
    """A value that changes when the parameter is written to.

    It has two halves, since neither sees every write. A sample misses an edit of a few values, and
    torch's count of writes misses those that go through `.data`.
    """
    if parameter.is_meta:
        return None
    return content_of(parameter), versions.writes_to(parameter)


def _filled_modules(model: Any, names: Iterable[str] | None) -> set[str]:
    """From the names of the parameters that `load_weights` has returned."""
    if names is None:  # a few models do not say which they have filled
        names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    return {_module_of(name) for name in names}


def _account_for(modules: set[str], change: _Change, model: Any) -> None:
    """Note that `load_weights` has filled these modules, so their change is expected."""
    change.any_loaded = True
    change.modules |= modules
    if not change.by_vllm:
        change.expected |= _states(model, _parameters_in(model, modules))


def _is_accounted_for(worker: Any, change: _Change, *, failed: bool) -> bool:
    """Whether all that has changed has passed through `load_weights`."""
    try:
        escapes = _escapes_load_weights(worker, change, failed=failed)
        return not (escapes or _has_other_changes(worker.get_model(), change))
    except (RuntimeError, ValueError) as error:  # a device's fault, or a worker with no model
        log.warning("the parameters cannot be read, so the weights are not known: %s", error)
        return False


def _escapes_load_weights(worker: Any, change: _Change, *, failed: bool) -> bool:
    """Whether one of vLLM's own updates has written what a sample of the parameters may miss."""
    if not change.by_vllm or change.for_draft:
        return False
    if failed:  # an RPC that is refused at once has changed nothing
        return change.any_loaded or change.spans_rpcs
    transfer = worker.vllm_config.weight_transfer_config
    sparse = change.spans_rpcs and "sparse" in transfer.backend
    return sparse or not change.any_loaded


def _has_other_changes(model: Any, change: _Change) -> bool:
    """Whether a parameter has changed in a way that `load_weights` does not account for."""
    names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    if change.by_vllm and change.any_loaded:
        names -= _parameters_in(model, change.modules | _attention_layers(model))
    return any(state != change.expected.get(name) for name, state in _states(model, names).items())
