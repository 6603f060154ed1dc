"""Every agent's settings: one set of names and checks for arguments and PDKV_* variables."""

import dataclasses
import json
import math
import os
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pdkv.errors import InvalidArgumentError
from pdkv.settings import futile, parse
from pdkv.settings.allow_dial import LOOPBACK, Allowed, allows, parse_allowed
from pdkv.settings.parse import WILDCARD, Address, invalid, is_loopback, parse_choice, unknown_name
from pdkv.settings.policy import Policy, parse_policy

_SIMULATOR_VARIABLES = (
    "PDKV_SIM_COPIER",
    "PDKV_SIM_FAULTS",
    "PDKV_SIM_PROFILE",
    "PDKV_SIM_RELEASE",
    "PDKV_SIM_TRANSPORT",
)


def _parse_secrets(name: str, value: object) -> tuple[bytes, ...]:
    """One secret; or several, as a list, a JSON list or lines. No error shows the value."""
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


def _read_secrets(name: str, value: Any) -> tuple[bytes, ...]:
    return _parse_secrets(*_read_text(name, value))


def _read_text(name: str, value: Any) -> tuple[str, str]:
    """What to call the file in an error, and its text."""
    path = Path(str(value).strip()).expanduser()
    try:
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise ValueError("it has NUL bytes")
    except OSError as error:
        raise InvalidArgumentError(f"{name}: cannot read {str(path)!r}: {error.strerror}") from None
    except ValueError:
        raise InvalidArgumentError(f"{name}: {str(path)!r} is not UTF-8 text") from None
    return f"{name} ({path})", text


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
    never = value == math.inf or _is_off(value)
    return math.inf if never else parse.parse_seconds(name, value, zero=True)


def _parse_interval(name: str, value: object) -> float:
    seconds = 0.0 if _is_off(value) else parse.parse_seconds(name, value, zero=True)
    return seconds and max(seconds, 1e-6)


_PARSERS: Mapping[str, Callable[[str, Any], object]] = {
    "listen": partial(parse.parse_address, any_port=True),
    "advertise": parse.parse_host,
    "ports": parse.parse_ports,
    "secret": _parse_secrets,
    "secret_file": _read_secrets,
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
        """The given values, else the PDKV_* variables, else the defaults. None is not given."""
        first_engine = given.pop("_first_engine", 0)  # from for_engine() or for_rank()
        for name in given.keys() - _PARSERS:
            raise unknown_name("setting", name, _PARSERS)
        arguments = {name: (name, value) for name, value in given.items() if value is not None}
        variables = _from_environment()
        chosen = variables | arguments
        for pair in (("secret", "secret_file"), ("weights", "weights_file")):
            if arguments.keys() & pair:
                chosen = {n: v for n, v in chosen.items() if n in arguments or n not in pair}
            if chosen.keys() >= set(pair):
                both = " and ".join(chosen[name][0] for name in pair)
                raise InvalidArgumentError(f"{both} are both set; keep one")
        values: dict[str, Any] = {
            name.replace("secret_file", "secret"): _PARSERS[name](source, value)
            for name, (source, value) in chosen.items()
        }
        listen = values.get("listen", cls.listen)
        settings = cls(**values, _first_engine=first_engine or listen.port)
        for warning in futile.in_settings(settings):
            warnings.warn(warning, stacklevel=1)  # from one place, so Python shows it once
        return settings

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

        Without `allow_dial`, only an agent on loopback dials any, and only on loopback.
        """
        usual = LOOPBACK if is_loopback(self.host) else ()
        return allows(usual if self.allow_dial is None else self.allow_dial, host, port)

    def weights_name(self) -> str | None:
        """The operator's name for the weights, if any. `weights_file` is read at every call."""
        if self.weights_file:
            return _parse_text(*_read_text("weights_file", self.weights_file))
        return self.weights

    def for_engine(self, index: int) -> dict[str, Any]:
        """The keyword arguments for engine `index` of a pool: it listens on PORT + index."""
        return self._arguments(self.listen.for_engine(index))

    def for_rank(self) -> dict[str, Any]:
        """The keyword arguments for a rank, which leaves the control port to its engine."""
        return self._arguments(Address(self.listen.host, 0))

    def _arguments(self, listen: Address) -> dict[str, Any]:
        return vars(self) | {"listen": listen, "secret": self.secret or None}


def _from_environment() -> dict[str, tuple[str, Any]]:
    found = {}
    for variable, value in os.environ.items():
        if variable in _VARIABLES:
            if value.strip():
                found[_VARIABLES[variable]] = variable, value
        elif variable.startswith("PDKV_") and variable not in _SIMULATOR_VARIABLES:
            # Only a warning: Kubernetes makes such variables for a service named pdkv.
            known = [*_VARIABLES, *_SIMULATOR_VARIABLES]
            warnings.warn(f"ignoring {unknown_name('variable', variable, known)}", stacklevel=1)
    return found
