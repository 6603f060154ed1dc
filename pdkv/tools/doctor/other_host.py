"""The acceptance run between two hosts.

The decode host takes every step, as it would alone, but `OtherHost` sends the prompt side's part to
the prompt host. That host starts one object at a time in a child, and runs its methods on request.
It accepts only the classes and methods in `_METHODS`, and converts each JSON argument to the type
that the method's annotations declare. So the other host cannot make it run arbitrary code.
"""

import contextlib
import inspect
import typing
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import msgspec
import numpy as np

import pdkv
from pdkv.settings.parse import Address
from pdkv.tools.doctor.engine import DoctorEngine
from pdkv.tools.doctor.library import Instance
from pdkv.tools.doctor.probe import Probe
from pdkv.tools.doctor.report import HostFacts
from pdkv.tools.doctor.subject import Conditions, Place, Process
from pdkv.tools.rig import roles

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

_ROLES = roles.Roles("pdkv doctor --hardware --listen", "pdkv doctor --hardware")
_WAIT_SECONDS = 30.0

# All that the other host may ask for. None of these methods opens a file, and only a pull dials:
# the address in a ticket, which its agent checks as in any engine.
_LIBRARY = "free_address", "start", "register", "alias", "unlink", "finalize"
_METHODS: dict[type, tuple[str, ...]] = {
    Instance: _LIBRARY,
    Probe: (*_LIBRARY, "allocate", "view"),
    DoctorEngine: (
        "hold", "refill", "start", "close_agents", "keep_busy",
        "unlink", "library_engine", "pin_holds", "data_address", "why_no_gate",
        "make_offer", "release_reasons", "begin_pull", "judge_pull",
        "launch_backlog", "refill_behind_a_backlog", "backlog_runs", "wait_for_task_queue",
        "finish_backlog", "capture_graph", "replay_graph", "graph_counts_rightly", "free_streams",
        "free_bytes", "is_expandable", "churn", "use_sleep_memory", "sleep_and_wake",
    ),
}  # fmt: skip


class Describe(msgspec.Struct, tag=True):
    pass


class Start(msgspec.Struct, tag=True):
    kind: str
    conditions: Conditions


class Run(msgspec.Struct, tag=True):
    method: str
    args: list[Any]
    kwargs: dict[str, Any]


class End(msgspec.Struct, tag=True):
    kill: bool


Request = Describe | Start | Run | End


class _Array(msgspec.Struct):
    shape: list[int]
    content: bytes


def _plain(values: Any) -> Any:
    """`values` as JSON types. The only values that msgspec cannot encode are arrays of bytes."""
    return msgspec.to_builtins(values, enc_hook=lambda array: _Array(array.shape, array.tobytes()))


def _array(_: type, value: Any) -> Any:
    array = msgspec.convert(value, _Array)
    return np.frombuffer(array.content, np.uint8).reshape(array.shape)


def _typed(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Convert JSON arguments to the types that a method declares, and return them by name."""
    try:
        bound = inspect.signature(function).bind(None, *args, **kwargs)
    except TypeError as error:
        raise pdkv.InvalidArgumentError(f"{function.__qualname__}: {error}") from None
    hints = typing.get_type_hints(function)
    _, *given = bound.arguments.items()
    return {name: msgspec.convert(value, hints[name], dec_hook=_array) for name, value in given}


def serve(place: Place, host: HostFacts, say: Callable[[str], object]) -> None:
    """Be the prompt host, until a run has finished. It keeps one child at a time."""
    running: tuple[Any, Process[Any]] | None = None

    def answer(request: Request) -> object:
        nonlocal running
        match request:
            case Describe():
                return host
            case Start(name, conditions):
                kind: Any = next((each for each in _METHODS if each.__name__ == name), None)
                if kind is None:
                    raise pdkv.InvalidArgumentError(f"it cannot start {name!a}")
                answer(End(kill=True))  # a run that was cut off may have left a child
                running = kind, stack.enter_context(place.start("prompt", kind, conditions))
            case Run(name, args, kwargs):
                if not running or name not in _METHODS[running[0]]:
                    raise pdkv.InvalidArgumentError(f"it runs nothing that has {name!a}")
                method = getattr(running[0], name)
                return running[1].run(method, **_typed(method, args, kwargs))
            case End(kill):
                if running and kill:
                    running[1].kill()
                running = None
                stack.close()
        return None

    with contextlib.ExitStack() as stack:
        roles.serve(_ROLES, place.settings, Request, answer, say)


class _Process(Generic[T]):
    """The object that the prompt host keeps in its child."""

    def __init__(self, client: roles.RoleClient) -> None:
        self._ask = client.ask

    def run(
        self, method: Callable[Concatenate[T, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        request = Run(method.__name__, _plain(args), _plain(kwargs))
        answer: R = self._ask(request, typing.get_type_hints(method)["return"])
        return answer

    def kill(self) -> None:
        self._ask(End(kill=True), None)


class OtherHost:
    """The prompt host, as the decode host sees it. It is told to finish when `stack` ends."""

    def __init__(self, stack: contextlib.ExitStack, address: Address, ours: Place) -> None:
        self._client = roles.RoleClient(stack, _ROLES, address, ours.settings, _WAIT_SECONDS)
        self.host: HostFacts = self._client.ask(Describe(), HostFacts)
        if self.host.pdkv != pdkv.__version__:
            raise pdkv.PdkvError(
                f"{address} has pdkv {self.host.pdkv!a} and this host has {pdkv.__version__}; "
                "install the same release on both"
            )
        if (self.host.device == "cpu") != (ours.device == "cpu"):
            raise pdkv.PdkvError(
                f"{address} uses {self.host.device!a} and this host uses {ours.device}; with "
                "--devices, name an NPU on both, or cpu on both"
            )

    @contextlib.contextmanager
    def start(self, name: str, kind: type[T], conditions: Conditions) -> Iterator[_Process[T]]:
        self._client.ask(Start(kind.__name__, conditions), None)
        process = _Process[T](self._client)
        try:
            yield process
        except Exception:
            process.kill()
            raise
        self._client.ask(End(kill=False), None)
