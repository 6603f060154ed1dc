"""What an operator does to a running engine, and vLLM tells no connector of.

vLLM has no hook for these, so some of its methods are wrapped. Each runs as ever, on the
scheduler's thread, and that engine's listener is told. If one of them had moved, KV from old
weights would pass for new, so the engine does not start without all of them.
"""

import contextlib
import functools
import inspect
import traceback
from typing import Any
from weakref import WeakSet

import vllm

from pdkv.integrations.vllm import versions
from pdkv.integrations.vllm.refusals import unsupported

# Each has a `scheduler`, and for each wrapped method of the engine a context manager
# `around_<name>(engine, first argument)`.
_listeners: WeakSet[Any] = WeakSet()


def listen(listener: Any) -> None:
    from vllm.v1.engine.core import EngineCore

    scheduler = listener.scheduler
    _require(type(scheduler), ["set_pause_state"])
    _require(EngineCore, versions.engine_methods(EngineCore))
    _wrap_engine()
    set_pause_state = scheduler.set_pause_state

    def set_and_tell(pause_state: Any) -> None:
        set_pause_state(pause_state)
        listener.after_set_pause_state(pause_state)

    scheduler.set_pause_state = set_and_tell
    _listeners.add(listener)


def check_workers() -> None:
    """The methods that `parameters.py` calls, wraps or knows by name.

    They are sought in vLLM's own worker, since a platform's may leave out the updates.
    """
    from vllm.lora.worker_manager import WorkerLoRAManager
    from vllm.v1.worker.gpu_worker import Worker

    _require(Worker, versions.worker_methods())
    _require(WorkerLoRAManager, ["add_adapter"])


def scheduler_in_the_making() -> Any:
    """The scheduler whose constructor is building a connector, which vLLM does not pass to it."""
    from vllm.v1.core.sched.interface import SchedulerInterface

    for frame, _ in traceback.walk_stack(None):
        if isinstance(caller := frame.f_locals.get("self"), SchedulerInterface):
            return caller
    raise unsupported(
        "being built outside the constructor of vLLM's scheduler",
        "use one of vLLM's or vllm-ascend's own schedulers",
    )


def _require(owner: type, names: list[str]) -> None:
    for name in names:
        if not callable(getattr(owner, name, None)):
            raise unsupported(
                f"vLLM {vllm.__version__} without {owner.__name__}.{name}, through which it "
                "notices new weights and adapters",
                "use a release of vLLM that this release of pdkv was tested with",
            )


@functools.cache
def _wrap_engine() -> None:
    from vllm.v1.engine.core import EngineCore

    for name in versions.engine_methods(EngineCore):
        _wrap(EngineCore, name)


def _wrap(owner: type, name: str) -> None:
    method = getattr(owner, name)
    signature = inspect.signature(method)

    @functools.wraps(method)
    def call_and_tell(*args: Any, **kwargs: Any) -> Any:
        engine, first, *_ = signature.bind(*args, **kwargs).arguments.values()
        with contextlib.ExitStack() as stack:
            for listener in list(_listeners):
                config = listener.scheduler.vllm_config
                if config.scheduler_config is engine.vllm_config.scheduler_config:
                    stack.enter_context(getattr(listener, f"around_{name}")(engine, first))
            return method(*args, **kwargs)

    setattr(owner, name, call_and_tell)
