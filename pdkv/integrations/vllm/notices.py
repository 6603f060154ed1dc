"""What an operator does to a running engine, and vLLM tells no connector of.

vLLM has no hook for these, so four of its methods are wrapped. Each runs as ever, on the
scheduler's thread, and then the connectors of that engine are told.
"""

import functools
import traceback
from typing import Any
from weakref import WeakKeyDictionary

# Each listener has a method `after_<name>`, which gets the call's first argument.
_ENGINE_METHODS = ("add_lora", "collective_rpc", "set_weight_version")  # 0.23 lacks the last
_listeners: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def listen(listener: Any, config: Any) -> None:
    _wrap_methods()
    # MultiConnector gives its children copies of the configuration, which share this part.
    _listeners[listener] = config.scheduler_config


def scheduler_in_the_making() -> Any:
    """The scheduler whose constructor is building a connector, which vLLM does not pass to it.

    Only it knows the failure policy and the block tables under MultiConnector in every release.
    """
    from vllm.v1.core.sched.scheduler import Scheduler

    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next((each for each in callers if isinstance(each, Scheduler)), None)


@functools.cache
def _wrap_methods() -> None:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore

    _wrap(Scheduler, "set_pause_state")
    for name in _ENGINE_METHODS:
        if hasattr(EngineCore, name):
            _wrap(EngineCore, name)


def _wrap(owner: type, name: str) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def call_and_tell(engine: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(engine, *args, **kwargs)
        for listener, config in list(_listeners.items()):
            if config is engine.vllm_config.scheduler_config:
                getattr(listener, f"after_{name}")([*args, *kwargs.values()][0])
        return result

    setattr(owner, name, call_and_tell)
