"""What the acceptance run examines: two devices, on one host or on two."""

import dataclasses
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Concatenate, Literal, NamedTuple, ParamSpec, Protocol, TypeVar

import msgspec

from pdkv.pump.library import transfer_backend_of
from pdkv.settings.parse import Address
from pdkv.settings.settings import Settings
from pdkv.tools.rig.child import Child

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
R = TypeVar("R")
P = ParamSpec("P")

Hixl = Literal["hixl", "hixl_cs"]

_PATIENCE = 120.0  # seconds for one answer of a child, which may include importing torch-npu
_OPTIONS: dict[Hixl, dict[str, Any]] = {
    "hixl": {"transfer_backend": "hixl"},
    "hixl_cs": {"transfer_backend": "hixl", "local_comm_res": {"version": "1.3"}},
}
# torch_npu refuses the last two beside expandable segments.
_SEGMENT_OPTIONS = "expandable_segments", "max_split_size_mb", "garbage_collection_threshold"


class Conditions(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a step's processes differ from the user's settings. None means that they do not."""

    expandable_segments: bool | None = None
    engine: Hixl | None = None
    link_timeout: float | None = None

    def applied_to(self, settings: Settings) -> Settings:
        if self.engine and self.engine != transfer_backend_of(settings.backend_options):
            settings = dataclasses.replace(settings, backend_options=_OPTIONS[self.engine])
        if self.link_timeout:
            policy = dataclasses.replace(settings.policy, link_timeout=self.link_timeout)
            settings = dataclasses.replace(settings, policy=policy)
        return settings

    def environment(self) -> dict[str, str]:
        """The options of torch_npu's allocator.

        As in vllm-ascend, segments are expandable unless the user's own options rule that out.
        """
        # torch_npu reads either variable, and refuses to start with both.
        name = "PYTORCH_ALLOC_CONF"
        if name not in os.environ:
            name = "PYTORCH_NPU_ALLOC_CONF"
        given = [each.strip() for each in os.environ.get(name, "").split(",") if each.strip()]
        others = [each for each in given if not each.startswith(_SEGMENT_OPTIONS)]
        if self.expandable_segments is None and others != given:
            return {}
        expandable = self.expandable_segments is not False
        return {name: ",".join([*others, f"expandable_segments:{expandable}"])}


class Process(Protocol[T_co]):
    """An object in a process: a `Child` on this host, or its like on the other."""

    def run(
        self, method: Callable[Concatenate[T_co, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    def kill(self) -> None: ...


class Starter(Protocol):
    """Starts processes for a device: a `Place` on this host, or an `OtherHost`."""

    def start(
        self, name: str, kind: type[T], conditions: Conditions
    ) -> AbstractContextManager[Process[T]]: ...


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

    def under(self, conditions: Conditions) -> "Place":
        return dataclasses.replace(self, settings=conditions.applied_to(self.settings))

    def start(
        self, name: str, kind: type[T], conditions: Conditions
    ) -> AbstractContextManager[Process[T]]:
        """Make `kind(place)` in a fresh process."""
        make: Callable[..., T] = kind
        env = conditions.environment() if self.npu else {}
        return Child(name, partial(make, self.under(conditions)), env=env, patience=_PATIENCE)


class Subject(NamedTuple):
    """The two devices, with what earlier steps have found out about them."""

    prompt: Starter
    decode: Place
    conditions: Conditions = Conditions()
    peak_gb_s: float = 0.0  # of the bare library, or 0 if it is unknown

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
            data_port_fenced=False,
        )
        prompt, decode = (dataclasses.replace(Place.of(each, settings), **more) for each in devices)
        return cls(prompt, decode)

    @property
    def two_hosts(self) -> bool:
        return not isinstance(self.prompt, Place)

    @property
    def link_timeout(self) -> float:
        """The user's own, whatever the conditions."""
        return self.decode.settings.policy._link_seconds

    def under(self, conditions: Conditions) -> "Subject":
        """With those of `conditions` that are not None in place of its own."""
        changes = msgspec.to_builtins(conditions)
        return self._replace(conditions=msgspec.structs.replace(self.conditions, **changes))

    @contextmanager
    def start(self, kind: type[T]) -> Iterator[tuple[Process[T], Process[T]]]:
        """A fresh prompt process and decode process."""
        with (
            self.prompt.start("prompt", kind, self.conditions) as prompt,
            self.decode.start("decode", kind, self.conditions) as decode,
        ):
            yield prompt, decode
