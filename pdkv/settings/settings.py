"""Every agent's settings: one set of names and checks for arguments and PDKV_* variables."""

import dataclasses
import json
import math
import os
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pdkv.errors import InvalidArgumentError
from pdkv.settings import futile, parse
from pdkv.settings.allow_dial import LOOPBACK, Allowed, allows, parse_allowed
from pdkv.settings.parse import WILDCARD, Address, invalid, is_loopback, parse_choice, unknown_name
from pdkv.settings.policy import Policy, parse_policy

T = TypeVar("T")

_SIMULATOR_VARIABLES = (
    "PDKV_SIM_COPIER",
    "PDKV_SIM_FAULTS",
    "PDKV_SIM_PROFILE",
    "PDKV_SIM_RELEASE",
    "PDKV_SIM_TRANSPORT",
)


def _parse_secrets(name: str, value: object) -> tuple[bytes, ...]:
    """Read one secret, or several as a list, a JSON list or lines. No error shows the value."""
    if isinstance(value, str) and value.strip().startswith("["):
        try:
            value = json.loads(value)
        except ValueError:
            raise InvalidArgumentError(f"{name} starts with '[' but is not a JSON list") from None
    elif isinstance(value, str):
        value = [line for line in value.splitlines() if line.strip()]
    given: Any = value if isinstance(value, list | tuple) else [value]
    secrets = tuple(each.strip().encode() if isinstance(each, str) else each for each in given)
    if not secrets or not all(isinstance(each, bytes) and each for each in secrets):
        raise InvalidArgumentError(
            f"{name} must hold text that is not empty; `openssl rand -hex 32` makes a good secret"
        )
    return secrets


def _parse_file(name: str, value: object, parse_text: Callable[[str, object], T]) -> T:
    """Parse the text of the file whose path is `value`."""
    path = Path(str(value).strip()).expanduser()
    try:
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise ValueError("it has NUL bytes")
    except OSError as error:
        raise InvalidArgumentError(f"{name}: cannot read {str(path)!r}: {error.strerror}") from None
    except ValueError:
        raise InvalidArgumentError(f"{name}: {str(path)!r} is not UTF-8 text") from None
    return parse_text(f"{name} ({path})", text)


def _parse_text(name: str, value: object) -> str:
    # JSON turns a name such as 42 into a number.
    if isinstance(value, bool) or not isinstance(value, str | int | Path) or not str(value).strip():
        raise invalid(name, value, "text that is not empty")
    return str(value).strip()


def _parse_backend(name: str, value: object) -> object:
    if isinstance(value, str):
        return parse_choice(name, value, ("auto", "ascend", "sim"))
    if not hasattr(value, "LLMDataDist"):
        raise invalid(name, value, "'auto', 'ascend', 'sim' or a module like llm_datadist")
    return value


def _is_off(value: object) -> bool:
    return str(value).strip().lower() in ("off", "false", "no")


def _parse_threshold(name: str, value: object) -> float:
    """A duration, or infinity for "off"."""
    if value == math.inf or _is_off(value):
        return math.inf
    return parse.parse_seconds(name, value, zero=True)


def _parse_interval(name: str, value: object) -> float:
    """A duration of at least Python's least switch interval, or 0 for "off"."""
    if _is_off(value):
        return 0.0
    seconds = parse.parse_seconds(name, value, zero=True)
    return max(seconds, 1e-6) if seconds else 0.0


_PARSERS: Mapping[str, Callable[[str, Any], object]] = {
    "listen": partial(parse.parse_address, any_port=True),
    "advertise": parse.parse_host,
    "ports": parse.parse_ports,
    "secret": _parse_secrets,
    "secret_file": partial(_parse_file, parse_text=_parse_secrets),
    "insecure": parse.parse_flag,
    "data_port_fenced": parse.parse_flag,
    "allow_dial": parse_allowed,
    "backend": _parse_backend,
    "backend_options": parse.parse_mapping,
    "lease": parse.parse_seconds,
    "staging_bytes": parse.parse_bytes,
    "path": partial(parse_choice, choices=("auto", "direct", "staged")),
    "read_cost": partial(parse.parse_seconds, zero=True),
    "verify": partial(parse_choice, choices=("off", "sample", "all")),
    "policy": parse_policy,
    "switch_interval": _parse_interval,
    "slow_pull": _parse_threshold,
    "weights": _parse_text,
    "weights_file": _parse_text,
}
_VARIABLES = {f"PDKV_{name.upper()}": name for name in _PARSERS}
# Each of these can be given itself or as a file, but not in both ways.
_ALTERNATIVES = (("secret", "secret_file"), ("weights", "weights_file"))


class _Given(NamedTuple):
    """A setting before it is parsed. `source` is the argument or variable that errors name."""

    source: str
    value: Any


@dataclasses.dataclass(frozen=True)
class Settings:
    """Checked settings. Make them with `Settings.load`; docs/configuration.md describes each."""

    listen: Address = Address("127.0.0.1", 0)  # noqa: RUF009
    advertise: str | None = None
    ports: range | None = None
    secret: tuple[bytes, ...] = dataclasses.field(default=(), repr=False)
    insecure: bool = False
    backend: Any = "auto"
    backend_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    lease: float = 30.0
    staging_bytes: int = 128 << 20
    path: str = "auto"
    read_cost: float | None = None
    policy: Policy = dataclasses.field(default_factory=Policy)
    switch_interval: float = 0.0002
    weights: str | None = None
    weights_file: str | None = None
    verify: str = "off"
    slow_pull: float = 1.0
    allow_dial: tuple[Allowed, ...] | None = None
    data_port_fenced: bool = False
    _first_engine: int = dataclasses.field(default=0, repr=False)  # the port of a pool's engine 0

    @classmethod
    def load(cls, /, **given: Any) -> "Settings":
        """Take each setting from its argument, else its PDKV_* variable, else its default.

        An argument of None counts as left out.
        """
        first_engine = given.pop("_first_engine", 0)  # from for_engine() or for_rank()
        values: dict[str, Any] = {}
        for name, (source, value) in _choose(given).items():
            field = "secret" if name == "secret_file" else name
            values[field] = _PARSERS[name](source, value)
        listen = values.get("listen", cls.listen)
        settings = cls(**values, _first_engine=first_engine or listen.port)
        settings._warn_if_futile()
        return settings

    def _warn_if_futile(self) -> None:
        futile.warn_about_hosts(listen=self.listen.host, advertise=self.host)
        futile.warn_about_insecure(insecure=self.insecure, has_secret=bool(self.secret))
        futile.warn_about_ports(self.ports)
        futile.warn_about_durations(
            self.policy,
            lease=self.lease,
            read_cost=self.read_cost,
            switch_interval=self.switch_interval,
        )
        futile.warn_about_actions(self.policy)
        futile.warn_about_staging(staging_bytes=self.staging_bytes, path=self.path)
        futile.warn_about_backend_options(self.backend_options)

    def __post_init__(self) -> None:
        if self.host == WILDCARD:
            raise InvalidArgumentError(
                f"listen={self.listen} names no host that peers can dial; set advertise= to this "
                "host's address"
            )
        self._check_reach(self.listen.host)
        self._check_reach(self.host)

    @property
    def host(self) -> str:
        """The host that peers dial, and by which the library knows this one."""
        return self.advertise or self.listen.host

    def _check_reach(self, address: str) -> None:
        """Refuse to listen on, or to dial, anything but loopback without a secret."""
        if not (is_loopback(address) or self.secret or self.insecure):
            raise InvalidArgumentError(
                f"{address} is not loopback, so it needs a secret (secret=, PDKV_SECRET or "
                "PDKV_SECRET_FILE), or insecure=True on a network that you trust"
            )

    def allows(self, host: str, port: int) -> bool:
        """Whether an unsigned address from a request may be dialled.

        Without `allow_dial`, an agent on loopback may dial loopback, and any other agent nothing.
        """
        if self.allow_dial is not None:
            return allows(self.allow_dial, host, port)
        return is_loopback(self.host) and allows(LOOPBACK, host, port)

    def weights_name(self) -> str | None:
        """The operator's name for the weights, if any. `weights_file` is read at every call."""
        if self.weights_file:
            return _parse_file("weights_file", self.weights_file, _parse_text)
        return self.weights

    def for_engine(self, index: int) -> dict[str, Any]:
        """The keyword arguments for engine `index` of a pool: it listens on PORT + index."""
        return self._arguments(self.listen.for_engine(index))

    def for_rank(self) -> dict[str, Any]:
        """The keyword arguments for a rank, which leaves the control port to its engine."""
        return self._arguments(Address(self.listen.host, 0))

    def _arguments(self, listen: Address) -> dict[str, Any]:
        return vars(self) | {"listen": listen, "secret": self.secret or None}


def _choose(given: Mapping[str, Any]) -> dict[str, _Given]:
    """The arguments, and the variables that no argument overrides."""
    arguments = {}
    for name, value in given.items():
        if name not in _PARSERS:
            raise unknown_name("setting", name, _PARSERS)
        if value is not None:
            arguments[name] = _Given(name, value)
    variables = _from_environment()
    for itself, as_file in _ALTERNATIVES:
        if itself in arguments or as_file in arguments:  # either overrides both variables
            variables.pop(itself, None)
            variables.pop(as_file, None)
    chosen = variables | arguments
    for itself, as_file in _ALTERNATIVES:
        if itself in chosen and as_file in chosen:
            raise InvalidArgumentError(
                f"{chosen[itself].source} and {chosen[as_file].source} are both set; keep one"
            )
    return chosen


def _from_environment() -> dict[str, _Given]:
    found = {}
    for variable, value in os.environ.items():
        if variable in _VARIABLES:
            if value.strip():
                found[_VARIABLES[variable]] = _Given(variable, value)
        elif variable.startswith("PDKV_") and variable not in _SIMULATOR_VARIABLES:
            # Only a warning: Kubernetes makes such variables for a service named pdkv.
            known = [*_VARIABLES, *_SIMULATOR_VARIABLES]
            warnings.warn(f"ignoring {unknown_name('variable', variable, known)}", stacklevel=1)
    return found
