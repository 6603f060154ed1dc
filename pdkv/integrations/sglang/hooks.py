"""How the backend gets into SGLang, which has no registry of backends. Only this file imports it.

SGLang merely logs a hook that it cannot apply. So every name is looked up first, and if one is
missing, `pdkv` does not become a choice of --disaggregation-transfer-backend. A server that uses it
checks again, when it starts, that every hook was applied. In other servers the hooks do nothing.
"""

import enum
import logging
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

from pdkv.integrations.sglang import identity, updates
from pdkv.integrations.sglang.pools import unsupported
from pdkv.integrations.sglang.transfer import Prompt
from pdkv.integrations.sglang.weights import Weights

log = logging.getLogger("pdkv")

NAME = "pdkv"
TESTED_RELEASE = "1.0.1"

_ROOT = "sglang.srt."
_BACKENDS = "disaggregation.utils.TransferBackend"
_PREFILL = "disaggregation.prefill.PrefillBootstrapQueue"
_DECODE = "disaggregation.decode.DecodePreallocQueue"
_ADD_CHOICES = "arg_groups.choices.add_disagg_transfer_backend_choices"
_REGISTRY, _KINDS = "plugins.hook_registry.HookRegistry", "plugins.hook_registry.HookType"
_PARALLEL, _DISAGG = "runtime_context.get_parallel", "runtime_context.get_disagg"
_STORAGE = "mem_cache.static_kv_storage.kv_storage_of"
_ENVIRONMENT = "environ.envs"
_MODEL, _EXECUTION = "runtime_context.get_model", "runtime_context.get_exec"
_DIGEST = "multimodal.cache.digest.structured_digest"
_CLEAR_EMBEDDINGS = "managers.mm_schedule.clear_mm_embedding_cache"
_APPLIED = f"{_REGISTRY}._patched"
_USED = [_BACKENDS, _ADD_CHOICES, _REGISTRY, _KINDS, _PARALLEL, _DISAGG, _STORAGE, _ENVIRONMENT]
_USED += [_MODEL, _EXECUTION, _DIGEST, _CLEAR_EMBEDDINGS, _APPLIED]


@dataclass(frozen=True)
class _Running:
    weights: Weights
    identity: identity.Identity


@dataclass(frozen=True)
class _Arrival:
    epoch: int
    media_mark: str | None


_running: _Running | None = None  # once the backend has started in this process's scheduler


def _hooks() -> dict[str, tuple[str, Callable[..., Any]]]:
    on_updates = updates.hooks(lambda: _find(_EXECUTION)().features)
    return {
        "disaggregation.utils.get_kv_class": ("AROUND", _class_of),
        f"{_PREFILL}._init_kv_manager": ("AFTER", _start),
        f"{_DECODE}._init_kv_manager": ("AFTER", _start),
        f"{_PREFILL}.create_sender": ("AFTER", _show_request_to_sender),
        f"{_DECODE}._create_receiver_and_enqueue": ("AFTER", _show_request_to_receiver),
        "managers.tokenizer_manager.TokenizerManager._create_tokenized_object": ("AFTER", _mark),
        "managers.scheduler.Scheduler._maybe_namespace_elastic_radix_cache": ("BEFORE", _arrive),
        "lora.lora.LoRAAdapter._normalize_weights": ("AFTER", _sample_adapter),
        **{name: ("AROUND", partial(_with_weights, hook)) for name, hook in on_updates.items()},
    }


def install() -> None:
    hooks = _hooks()
    for name in (*_USED, *hooks):
        try:
            _find(name)
        except (ImportError, AttributeError) as error:
            log.warning(
                "--disaggregation-transfer-backend %s is refused: SGLang %s has no %s (%s); "
                "use SGLang %s",
                *(NAME, version("sglang"), _ROOT + name, error, TESTED_RELEASE),
            )
            return
    backends = _find(_BACKENDS)
    members = {each.name: each.value for each in backends} | {NAME.upper(): NAME}
    wider = enum.Enum(backends.__name__, members, module=backends.__module__)  # type: ignore[misc]
    for name, (kind, hook) in (hooks | {_BACKENDS: ("REPLACE", wider)}).items():
        _find(_REGISTRY).register(_ROOT + name, hook, _find(_KINDS)[kind])
    _find(_ADD_CHOICES)([NAME])


def _find(name: str) -> Any:
    return pkgutil.resolve_name(_ROOT + name)


class _NoBootstrapServer:
    """The prompt agent itself listens on the bootstrap port, in the first rank's process."""

    def __init__(self, host: str, port: int) -> None:
        pass


class _Unstarted:
    """What SGLang gives a manager has no tensors in it, so `_start` makes the real one."""

    def __init__(self, args: Any, mode: Any, *_: Any) -> None:
        self.kv_args, self.mode = args, mode.value


def _class_of(original: Callable[..., Any], transfer_backend: Any, class_type: Any) -> Any:
    if transfer_backend.value != NAME or class_type.value == "kvargs":
        return original(transfer_backend, class_type)
    from pdkv.integrations.sglang.decode import Receiver
    from pdkv.integrations.sglang.prefill import Sender

    classes = {"manager": _Unstarted, "bootstrap_server": _NoBootstrapServer}
    return (classes | {"sender": Sender, "receiver": Receiver})[class_type.value]


def _check_hooks() -> None:
    for name in _hooks():
        if _ROOT + name not in _find(_APPLIED):
            raise unsupported(
                f"this SGLang, which could not apply the hook on {_ROOT + name}",
                f"use SGLang {TESTED_RELEASE}",
            )
    updates.refuse_other_updates(_find(updates.SCHEDULER_UPDATER))


def _start(manager: Any, queue: Any) -> Any:
    global _running
    if not isinstance(manager, _Unstarted):
        return manager
    from pdkv.integrations.sglang.decode import DecodeSide
    from pdkv.integrations.sglang.prefill import PrefillSide
    from pdkv.integrations.sglang.rank import describe

    _check_hooks()
    scheduler, envs = queue.scheduler, _find(_ENVIRONMENT)
    storage = _find(_STORAGE)(scheduler.req_to_token_pool, scheduler.token_to_kv_pool_allocator)
    rank = describe(queue, manager.kv_args, _find(_PARALLEL)(), _find(_DISAGG)(), storage)
    # Images' embeddings are cached too, by no key that could tell the epochs apart.
    rank.weights.on_new_epoch = _find(_CLEAR_EMBEDDINGS)
    runner = scheduler.tp_worker.model_runner
    configured = identity.configured_parts(
        scheduler.model_config, _find(_MODEL)(), _find(_EXECUTION)(), runner.model
    )
    _running = _Running(
        rank.weights, identity.Identity(configured, runner.lora_manager, _find(_DIGEST))
    )
    if manager.mode == "prefill":
        timeout = envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get()
        return PrefillSide(rank, queue.bootstrap_port, timeout)
    return DecodeSide(rank, envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get())


def _show_request_to_sender(_: None, queue: Any, req: Any, *args: Any, **kwargs: Any) -> None:
    _show(req.disagg_kv_sender, req)


def _show_request_to_receiver(queued: Any, *args: Any, **kwargs: Any) -> None:
    _show(queued.kv_receiver, queued.req)


def _show(transfer: Any, req: Any) -> None:
    if _running and type(transfer).__module__.startswith(__package__):
        arrival = _arrival_of(req, _running.weights)
        parts = _running.identity.of(req, arrival.media_mark)
        transfer.open(Prompt(req.rid, req.origin_input_ids, parts, arrival.epoch))


def _arrive(scheduler: Any, req: Any) -> None:
    """The last moment before SGLang uses a request's key in the prefix cache."""
    if _running:
        _arrival_of(req, _running.weights)


def _arrival_of(req: Any, weights: Weights) -> _Arrival:
    """The first call puts the request into the present epoch of the weights."""
    if not hasattr(req, "pdkv_arrival"):
        req.pdkv_arrival = _Arrival(weights.epoch, identity.take_media_mark(req))
        if weights.cache_namespace:
            req.extra_key = (req.extra_key or "") + weights.cache_namespace
    arrival: _Arrival = req.pdkv_arrival
    return arrival


def _with_weights(
    hook: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    if _running:
        return hook(_running.weights, original, *args, **kwargs)
    return original(*args, **kwargs)


def _is_chosen() -> bool:
    """For hooks that run in another process than a scheduler's, or before the backend starts."""
    disagg = _find(_DISAGG)()
    backend: str = disagg.disaggregation_transfer_backend
    return backend == NAME and disagg.disaggregation_mode != "null"


def _mark(tokenized: Any, manager: Any, request: Any, *args: Any, **kwargs: Any) -> None:
    if hasattr(tokenized, "extra_key") and _is_chosen():  # a request for an embedding has none
        identity.mark_media(request, tokenized, _find(_DIGEST))


def _sample_adapter(_: None, adapter: Any) -> None:
    if _is_chosen():
        identity.sample_adapter(adapter)
