"""How the backend gets into SGLang, which has no registry of backends. Only this file imports it.

A plugin may put hooks before, after or around any of SGLang's functions. With those, this file adds
"pdkv" to the choices of --disaggregation-transfer-backend, hands SGLang the backend's classes, and
shows them what SGLang does not pass to a backend: the pools' tensors, each request's tokens and
media, and every update of the weights.

SGLang merely logs a hook that it cannot apply, and a missing hook could let wrong KV move. So every
name is looked up first, and if one is missing, "pdkv" does not become a choice. A server that uses
it checks again, when it starts, that every hook was applied. In other servers the hooks do nothing.
"""

import enum
import logging
import pkgutil
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from pdkv.integrations.refusals import unsupported
from pdkv.integrations.sglang import identity, options, requests, updates
from pdkv.integrations.sglang.agents import Agents
from pdkv.integrations.sglang.decode import DecodeSide, Receiver
from pdkv.integrations.sglang.prefill import PrefillSide, Sender
from pdkv.integrations.sglang.rank import SchedulerRank, describe
from pdkv.integrations.sglang.retraction import Api, Recomputer
from pdkv.integrations.sglang.weights import Weights

log = logging.getLogger("pdkv")

NAME = "pdkv"
TESTED_RELEASE = "1.0.1"

# SGLang's names are given without this prefix.
_ROOT = "sglang.srt."

_SCHEDULER = "managers.scheduler.Scheduler"
# The queues that make the manager, and each request's sender or receiver
_PREFILL_QUEUE = "disaggregation.prefill.PrefillBootstrapQueue"
_DECODE_QUEUE = "disaggregation.decode.DecodePreallocQueue"

_ADD_CHOICES = "arg_groups.choices.add_disagg_transfer_backend_choices"
_APPLIED_HOOKS = "plugins.hook_registry.HookRegistry._patched"
_BACKENDS = "disaggregation.utils.TransferBackend"
_CLEAR_EMBEDDINGS = "managers.mm_schedule.clear_mm_embedding_cache"
_DIGEST = "multimodal.cache.digest.structured_digest"
_ENVIRONMENT = "environ.envs"
_GET_DISAGG_OPTIONS = "runtime_context.get_disagg"
_GET_EXECUTION_OPTIONS = "runtime_context.get_exec"
_GET_MEMORY_OPTIONS = "runtime_context.get_memory"
_GET_MODEL_OPTIONS = "runtime_context.get_model"
_GET_PARALLEL_OPTIONS = "runtime_context.get_parallel"
_GET_SERVING_OPTIONS = "runtime_context.get_serving"
_HOOK_REGISTRY = "plugins.hook_registry.HookRegistry"
_HOOK_TYPE = "plugins.hook_registry.HookType"
_IS_SPARSE_MLA = "configs.model_config.is_deepseek_dsa"
_KV_STORAGE_OF = "mem_cache.static_kv_storage.kv_storage_of"
# What `install` looks up, besides the targets of the hooks
_USED = [
    _BACKENDS,
    _ADD_CHOICES,
    _APPLIED_HOOKS,
    _CLEAR_EMBEDDINGS,
    _DIGEST,
    _ENVIRONMENT,
    _GET_DISAGG_OPTIONS,
    _GET_EXECUTION_OPTIONS,
    _GET_MEMORY_OPTIONS,
    _GET_MODEL_OPTIONS,
    _GET_PARALLEL_OPTIONS,
    _GET_SERVING_OPTIONS,
    _HOOK_REGISTRY,
    _HOOK_TYPE,
    _IS_SPARSE_MLA,
    _KV_STORAGE_OF,
]


# Once the backend has started in this process. A model's updater does not know its scheduler.
_weights: Weights | None = None


def _hooks() -> dict[str, tuple[str, Callable[..., Any]]]:
    """Each hook's type and function, by its target.

    An AFTER hook gets the target's result and then its arguments, and may return another result. An
    AROUND hook gets the target itself and then its arguments.
    """
    hooks: dict[str, tuple[str, Callable[..., Any]]] = {
        "disaggregation.utils.get_kv_class": ("AROUND", _class_of),
        f"{_PREFILL_QUEUE}._init_kv_manager": ("AFTER", _take_role),
        f"{_DECODE_QUEUE}._init_kv_manager": ("AFTER", _take_role),
        f"{_PREFILL_QUEUE}.__init__": ("AFTER", _drop_checksums),
        f"{_DECODE_QUEUE}.__init__": ("AFTER", _drop_checksums),
        f"{_DECODE_QUEUE}.add": ("BEFORE", _keep_out_of_prefix_cache),
        f"{_PREFILL_QUEUE}.create_sender": ("AFTER", requests.open_sender),
        f"{_DECODE_QUEUE}._create_receiver_and_enqueue": ("AFTER", requests.open_receiver),
        "managers.tokenizer_manager.TokenizerManager._create_tokenized_object": ("AFTER", _mark),
        f"{_SCHEDULER}._maybe_namespace_elastic_radix_cache": (
            "BEFORE",
            requests.arrive,
        ),
        "lora.lora.LoRAAdapter._normalize_weights": ("AFTER", _sample_adapter),
    }
    on_updates = updates.hooks(features=lambda: _find(_GET_EXECUTION_OPTIONS)().features)
    for target, hook in on_updates.items():
        hooks[target] = ("AROUND", partial(_with_weights, hook))
    return hooks


def install() -> None:
    hooks = _hooks()
    for name in (*_USED, *hooks):
        try:
            _find(name)
        except (ImportError, AttributeError) as error:
            log.warning(
                "--disaggregation-transfer-backend %s is refused: SGLang %s has no %s (%s); "
                "use SGLang %s",
                NAME,
                version("sglang"),
                _ROOT + name,
                error,
                TESTED_RELEASE,
            )
            return
    # An enum cannot be extended, so SGLang's is replaced with one that has a member more.
    backends = _find(_BACKENDS)
    members = {each.name: each.value for each in backends} | {NAME.upper(): NAME}
    wider = enum.Enum(backends.__name__, members, module=backends.__module__)  # type: ignore[misc]
    hooks[_BACKENDS] = ("REPLACE", wider)
    for target, (kind, hook) in hooks.items():
        _find(_HOOK_REGISTRY).register(_ROOT + target, hook, _find(_HOOK_TYPE)[kind])
    _find(_ADD_CHOICES)([NAME])


def _find(name: str) -> Any:
    return pkgutil.resolve_name(_ROOT + name)


# Starting the backend


class _NoBootstrapServer:
    """Does nothing, since the first rank's prompt agent itself listens on the bootstrap port."""

    def __init__(self, host: str, port: int) -> None:
        pass


class _Unstarted:
    """Stands in for the manager until `_take_role` gives the real one.

    SGLang gives a manager's constructor only addresses, and pdkv needs the tensors.
    """

    def __init__(
        self, args: Any, disaggregation_mode: Any, server_args: Any, is_mla_backend: bool = False
    ) -> None:
        self.kv_args = args
        self.mode = disaggregation_mode.value


def _class_of(original: Callable[..., Any], transfer_backend: Any, class_type: Any) -> Any:
    if transfer_backend.value != NAME or class_type.value == "kvargs":
        return original(transfer_backend, class_type)
    classes = {
        "manager": _Unstarted,
        "bootstrap_server": _NoBootstrapServer,
        "sender": Sender,
        "receiver": Receiver,
    }
    return classes[class_type.value]


def _check_hooks() -> None:
    for target in _hooks():
        if _ROOT + target not in _find(_APPLIED_HOOKS):
            raise unsupported(
                f"this SGLang, which could not apply the hook on {_ROOT + target}",
                f"use SGLang {TESTED_RELEASE}",
            )
    updates.refuse_other_updates(_find(updates.SCHEDULER_UPDATER))


def _take_role(manager: Any, queue: Any) -> Any:
    """SGLang makes a queue and a manager at start-up, and again at each switch of its role.

    The pools stay through a switch, and both roles list them alike. So the backend starts once.
    """
    if not isinstance(manager, _Unstarted):
        return manager
    scheduler = queue.scheduler
    if not hasattr(scheduler, "pdkv_running"):
        scheduler.pdkv_running = _start(queue, manager.kv_args)
    side = scheduler.pdkv_running.sides[manager.mode]
    side.kv_args = manager.kv_args
    side.rank.first_token.use(queue.metadata_buffers, manager.kv_args.aux_data_ptrs)
    side.take_over()
    return side


def _start(queue: Any, kv_args: Any) -> requests.Running:
    global _weights
    _check_hooks()
    scheduler = queue.scheduler
    parallel = _find(_GET_PARALLEL_OPTIONS)()
    disagg = _find(_GET_DISAGG_OPTIONS)()
    envs = _find(_ENVIRONMENT)
    memory = _find(_GET_MEMORY_OPTIONS)()
    options.check_options({"disagg": disagg, "parallel": parallel, "memory": memory}, envs)
    storage = _find(_KV_STORAGE_OF)(
        scheduler.req_to_token_pool, scheduler.token_to_kv_pool_allocator
    )
    rank = describe(queue, kv_args, parallel, storage, options.settings_for(disagg, envs))
    if disagg.enable_pd_role_switch:
        options.check_switch(
            disagg,
            has_sparse_mla=_find(_IS_SPARSE_MLA)(scheduler.model_config.hf_config),
            has_windows_or_state=len(rank.pools.groups()) > 1,
        )
    if rank.place.is_first:
        options.log_variables_without_effect()
    # SGLang also caches the embeddings of images, under keys to which no epoch can be added.
    rank.weights.on_new_epoch = _find(_CLEAR_EMBEDDINGS)

    runner = scheduler.tp_worker.model_runner
    configured = identity.configured_parts(
        config=scheduler.model_config,
        options=_find(_GET_MODEL_OPTIONS)(),
        execution=_find(_GET_EXECUTION_OPTIONS)(),
        model=runner.model,
    )
    _weights = rank.weights
    return requests.Running(
        weights=rank.weights,
        identity=identity.Identity(configured, runner.lora_manager, _find(_DIGEST)),
        sides=_start_sides(rank, disagg, envs),
    )


def _start_sides(
    rank: SchedulerRank, disagg: Any, envs: Any
) -> dict[str, PrefillSide | DecodeSide]:
    roles = options.roles_of(disagg)
    agents = Agents(rank, roles, disagg.disaggregation_bootstrap_port)
    serving = _find(_GET_SERVING_OPTIONS)()
    sides: dict[str, PrefillSide | DecodeSide] = {}
    if "prefill" in roles:
        timeout = envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get()
        api = Api(serving.port, tls=bool(serving.ssl_certfile))
        sides["prefill"] = PrefillSide(rank, agents, timeout, api)
    if "decode" in roles:
        timeout = envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get()
        threads = envs.SGLANG_DISAGGREGATION_THREAD_POOL_SIZE.get()
        recomputer = Recomputer(key=serving.api_key, threads=threads)
        sides["decode"] = DecodeSide(rank, agents, timeout, recomputer)
    return sides


def _drop_checksums(_: None, queue: Any, *args: Any, **kwargs: Any) -> None:
    """pdkv compares the bytes itself if checksums are asked for, so SGLang need compute none."""
    if isinstance(queue.kv_manager, PrefillSide | DecodeSide):
        queue.scheduler.kv_checksum_computer = None


# Following a request, where that takes one of SGLang's names. The rest is in requests.py.


def _mark(tokenized: Any, manager: Any, request: Any, *args: Any, **kwargs: Any) -> None:
    """In the tokenizer's process, which alone sees the media as the client sent them."""
    if hasattr(tokenized, "extra_key") and _is_chosen():  # a request for an embedding has none
        identity.mark_media(request, tokenized, _find(_DIGEST))


def _keep_out_of_prefix_cache(queue: Any, req: Any, *args: Any, **kwargs: Any) -> None:
    """A server that started as a prefill server still has its prefix cache when it decodes.

    Unless it was told to use one there, SGLang fills that cache but never evicts from it, and
    admits no request once the pool is full. The switch emptied the cache, and this keeps it so.
    """
    scheduler = queue.scheduler
    if hasattr(scheduler, "pdkv_running") and not scheduler.disable_radix_cache:
        is_wanted = _find(_GET_DISAGG_OPTIONS)().disaggregation_decode_enable_radix_cache
        req.skip_radix_cache_insert |= not is_wanted


# Following the weights


def _with_weights(
    hook: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    if _weights:
        return hook(_weights, original, *args, **kwargs)
    return original(*args, **kwargs)


def _sample_adapter(_: None, adapter: Any) -> None:
    if _is_chosen():
        identity.sample_adapter(adapter)


def _is_chosen() -> bool:
    """Whether this server uses the backend.

    `_weights` cannot tell that in another process than a scheduler's, or before the backend starts.
    """
    disagg = _find(_GET_DISAGG_OPTIONS)()
    backend: str = disagg.disaggregation_transfer_backend
    return backend == NAME and disagg.disaggregation_mode != "null"
