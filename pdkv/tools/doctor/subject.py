"""What the acceptance run examines: two devices, on one host or on two."""

import dataclasses
import secrets
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

from pdkv.settings.parse import Address
from pdkv.settings.settings import Settings
from pdkv.tools.rig.child import Child

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
R = TypeVar("R")
P = ParamSpec("P")

_PATIENCE = 120.0  # seconds for one answer of a child, which may include importing torch-npu


class Process(Protocol[T_co]):
    """An object in a process: a `Child` on this host, or its like on the other."""

    def run(
        self, method: Callable[Concatenate[T_co, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    def kill(self) -> None: ...


class Starter(Protocol):
    """Starts processes for a device: a `Place` on this host, or an `OtherHost`."""

    def start(self, name: str, kind: type[T], *args: Any) -> AbstractContextManager[Process[T]]: ...


@dataclasses.dataclass(frozen=True)
class Place:
    """A device of this host. `module` names its transfer library: "pdkv.sim" or "llm_datadist"."""

    module: str
    device: str
    settings: Settings

    @classmethod
    def of(cls, device: str, settings: Settings) -> "Place":
        return cls("pdkv.sim" if device == "cpu" else "llm_datadist", device, settings)

    @property
    def npu(self) -> str | None:
        return None if self.device == "cpu" else self.device

    def start(self, name: str, kind: type[T], *args: Any) -> Child[T]:
        """Make `kind(self, *args)` in a fresh process."""
        make: Callable[..., T] = kind
        return Child(name, partial(make, self, *args), patience=_PATIENCE)


class Subject(NamedTuple):
    prompt: Starter
    decode: Place

    @classmethod
    def on_this_host(
        cls, devices: Sequence[str] = ("cpu", "cpu"), settings: Settings | None = None, **more: Any
    ) -> "Subject":
        """Two devices that talk over loopback, whatever a shell has set for a real deployment.

        `more` replaces fields of both places.
        """
        settings = dataclasses.replace(
            settings or Settings(),
            listen=Address("127.0.0.1", 0),
            advertise="127.0.0.1",
            secret=(secrets.token_hex(32).encode(),),
            insecure=False,
        )
        prompt, decode = (dataclasses.replace(Place.of(each, settings), **more) for each in devices)
        return cls(prompt, decode)

    @property
    def two_hosts(self) -> bool:
        return not isinstance(self.prompt, Place)
