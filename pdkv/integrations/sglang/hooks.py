"""How the backend gets into SGLang, which has no registry of backends. Only this file imports it.

SGLang merely logs a hook that it cannot apply. So every name is looked up first, and if one is
missing, `pdkv` does not become a choice of --disaggregation-transfer-backend.
"""

import enum
import logging
import pkgutil
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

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
_USED = (_BACKENDS, _ADD_CHOICES, _REGISTRY, _KINDS, _PARALLEL, _DISAGG, _STORAGE, _ENVIRONMENT)


def install() -> None:
    hooks: dict[str, tuple[str, Callable[..., Any]]] = {
        "disaggregation.utils.get_kv_class": ("AROUND", _class_of),
        f"{_PREFILL}._init_kv_manager": ("AFTER", _start),
        f"{_DECODE}._init_kv_manager": ("AFTER", _start),
        f"{_PREFILL}.create_sender": ("AFTER", _show_request_to_sender),
        f"{_DECODE}._create_receiver_and_enqueue": ("AFTER", _show_request_to_receiver),
    }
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


def _start(manager: Any, queue: Any) -> Any:
    if not isinstance(manager, _Unstarted):
        return manager
    from pdkv.integrations.sglang.decode import DecodeSide
    from pdkv.integrations.sglang.prefill import PrefillSide
    from pdkv.integrations.sglang.rank import describe

    scheduler, envs = queue.scheduler, _find(_ENVIRONMENT)
    storage = _find(_STORAGE)(scheduler.req_to_token_pool, scheduler.token_to_kv_pool_allocator)
    rank = describe(queue, manager.kv_args, _find(_PARALLEL)(), _find(_DISAGG)(), storage)
    if manager.mode == "prefill":
        timeout = envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get()
        return PrefillSide(rank, queue.bootstrap_port, timeout)
    return DecodeSide(rank, envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get())


def _show_request_to_sender(_: None, queue: Any, req: Any, *args: Any, **kwargs: Any) -> None:
    _show(req.disagg_kv_sender, req)


def _show_request_to_receiver(queued: Any, *args: Any, **kwargs: Any) -> None:
    _show(queued.kv_receiver, queued.req)


def _show(transfer: Any, req: Any) -> None:
    """SGLang tells a sender or a receiver neither the prompt nor its length."""
    if type(transfer).__module__.startswith(__package__):
        transfer.open(req.rid, req.origin_input_ids)
