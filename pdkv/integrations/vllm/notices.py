"""Notices when an operator pauses an engine, puts it to sleep, or changes its weights or adapters.

vLLM has no hook that tells a connector of these, so the methods that do them are wrapped. Each
still does what it did, on the scheduler's thread, and also tells the engine's `Identity` and
`Sleep`. If a release of vLLM had renamed one of them, KV from old weights would pass for new. So
all of them are in `required.py`.
"""

import contextlib
import functools
import inspect
import traceback
from typing import Any
from weakref import WeakSet

from pdkv.integrations.refusals import unsupported
from pdkv.integrations.vllm import versions

# The workers' methods that unmap their memory and map it again. Releases before 0.32 may lack the
# last.
SLEEP = "sleep"
WAKE_UP = "wake_up"
SLEEP_RPCS = (SLEEP, WAKE_UP, "discard")

_SLEEP_METHODS = ("sleep", "_reset_caches", "wake_up")  # of EngineCore

# The listeners of every engine in this process. Each has a `scheduler`, and for those wrapped
# methods of vLLM's EngineCore that concern it, a context manager `around_<name>(engine, *args)`.
_listeners: WeakSet[Any] = WeakSet()


def listen(listener: Any) -> None:
    scheduler = listener.scheduler
    _wrap_engine()
    set_pause_state = scheduler.set_pause_state

    def set_and_tell(pause_state: Any) -> None:
        set_pause_state(pause_state)
        listener.after_set_pause_state(pause_state)

    scheduler.set_pause_state = set_and_tell
    _listeners.add(listener)


def scheduler_in_the_making() -> Any:
    """The scheduler whose constructor is building this connector.

    vLLM does not pass the scheduler to its connector, so it is found on the stack.
    """
    from vllm.v1.core.sched.interface import SchedulerInterface

    for frame, _ in traceback.walk_stack(None):
        caller = frame.f_locals.get("self")
        if isinstance(caller, SchedulerInterface):
            return caller
    raise unsupported(
        "being built outside the constructor of vLLM's scheduler",
        "use one of vLLM's or vllm-ascend's own schedulers",
    )


@functools.cache
def _wrap_engine() -> None:
    from vllm.v1.engine.core import EngineCore

    for name in (*versions.engine_methods(), *_SLEEP_METHODS):
        _wrap(EngineCore, name)


def _wrap(owner: type, name: str) -> None:
    method = getattr(owner, name)
    signature = inspect.signature(method)
    hook = f"around_{name.lstrip('_')}"

    @functools.wraps(method)
    def run_and_tell(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        engine = bound.args[0]
        with contextlib.ExitStack() as stack:
            for listener in list(_listeners):
                # A process may have several engines. Each has a scheduler config of its own.
                config = listener.scheduler.vllm_config
                is_its_own = config.scheduler_config is engine.vllm_config.scheduler_config
                if is_its_own and hasattr(listener, hook):
                    stack.enter_context(getattr(listener, hook)(*bound.args))
            return method(*args, **kwargs)

    setattr(owner, name, run_and_tell)
