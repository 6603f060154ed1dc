"""Finds the library for a cache, and turns pdkv's settings into its options."""

import dataclasses
import importlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pdkv.cache.memory import torch_for
from pdkv.errors import InvalidArgumentError, require
from pdkv.settings.parse import WILDCARD, invalid, parse_int, unknown_name
from pdkv.settings.settings import Settings
from pdkv.status import Status
from pdkv.wire.ports import own_address

_SET_BY_PDKV = {
    "device_id": "it follows the cache's tensors",
    "listen_ip_info": "use listen=, advertise= and ports=",
    "sync_kv_timeout": "use Policy(call_timeout=)",
    "enable_cache_manager": "pdkv needs the one-sided mode",
    "enable_remote_cache_accessible": "pdkv needs the one-sided mode",
}
_RDMA = {"rdma_traffic_class": range(0, 256, 4), "rdma_service_level": range(8)}

# The two names of an option: the attribute of `LLMConfig`, and the library's own key.
_BACKEND = "transfer_backend", "llm.TransferBackend"
_RESOURCES = "local_comm_res", "llm.LocalCommRes"
_GLOBAL_CONFIG = "global_resource_config", "llm.GlobalResourceConfig"

_HIXL_CS_VERSION = "1.3"  # of local_comm_res

# hixl_cs reads through a pool of channels, which it makes as it starts. Each takes a context and
# two of the device's streams, which the engine needs too. A link holds one for the length of a
# read, and a read that finds none free fails at once. Before CANN 9.2, llm_datadist cannot set
# the pool's size. Our number leaves some for healthy peers while reads from 64 frozen ones wait
# for their timeout. More would add nothing, since all links share the device's bandwidth.
_CHANNELS_KEY = "comm_resource_config.max_active_channels"
_LIBRARY_CHANNELS = 128
_OUR_CHANNELS = 72


def is_simulated(backend: Any, device: str) -> bool:
    return backend == "sim" or (backend == "auto" and device == "cpu")


def load(backend: Any, device: str) -> Any:
    """The library's module, or the simulator. NPU tensors never fall back to the simulator."""
    on_npu = device != "cpu"
    if is_simulated(backend, device):
        if on_npu:
            raise InvalidArgumentError(
                f"the cache is on {device}, and the simulator moves only CPU memory; "
                "use backend='ascend'"
            )
        return importlib.import_module("pdkv.sim")
    if backend in ("ascend", "auto"):
        module = require(
            "llm_datadist",
            "it comes with Huawei's CANN toolkit (8.5 or later) and is not on PyPI: install CANN "
            "and source its set_env.sh, or use backend='sim' where there is no NPU",
        )
        if not on_npu:
            raise InvalidArgumentError(
                "backend='ascend' needs a cache on an NPU, such as "
                "KVCache.allocate(..., device='npu:0'); for CPU tensors use backend='sim'"
            )
        return module
    return backend


def select_device(device: str) -> int:
    """Make the cache's device current, as the library needs before `init`, and give its number."""
    if not device.startswith("npu"):
        return 0
    torch_for(device).npu.set_device(device)
    return int(device.partition(":")[2] or 0)


def is_950(chip: str) -> bool:
    """Whether the chip's name is an Ascend 950's. The library goes by the name too."""
    return "Ascend950" in chip


def settings_for(device: str, settings: Settings) -> Settings:
    """Adds the options that the device needs, where the user has given none.

    An Ascend 950 works only with hixl_cs. If `local_comm_res` has just the version, hixl_cs finds
    the device's endpoints by itself.
    """
    if not device.startswith("npu") or not is_950(torch_for(device).npu.get_device_name(device)):
        return settings
    options = dict(settings.backend_options)
    if not uses_hixl(options):
        options["transfer_backend"] = "hixl"
    in_a_file = "local_comm_res_path" in _global_config(options)
    if not _option(options, _RESOURCES) and not in_a_file:
        options.pop("llm.LocalCommRes", None)  # an empty one would override the attribute
        options["local_comm_res"] = {"version": _HIXL_CS_VERSION}
    return dataclasses.replace(settings, backend_options=options)


def uses_hixl(given: Mapping[str, Any]) -> bool:
    """Whether the options select the hixl backend, on which a reader has a data port too."""
    return any(name in given for name in _BACKEND)


def transfer_backend_of(options: Mapping[str, Any]) -> str:
    """The library's backend for these options: "default", "hixl" or "hixl_cs".

    Two devices can link only if they have the same one.
    """
    if not uses_hixl(options):
        return "default"
    config = _global_config(options)
    resources = _option(options, _RESOURCES) or _text_of(config.get("local_comm_res_path"))
    if resources:
        return "hixl_cs" if _selects_hixl_cs(resources) else "hixl"
    return "hixl_cs" if config.get("comm_resource_config.protocol_desc") else "hixl"


def most_active_links(options: Mapping[str, str]) -> int:
    """How many links may have reads in the library at once, or 0 if any number may.

    Calls on one link run in turn, and so need one channel between them. Linking reads the peer's
    table, for one peer at a time, so one more channel is kept for that.
    """
    if transfer_backend_of(options) != "hixl_cs":
        return 0
    channels = int(_global_config(options).get(_CHANNELS_KEY, _LIBRARY_CHANNELS))
    return max(1, channels - 1)


def check_links_do_not_queue(options: Mapping[str, str]) -> None:
    """With a pool of channels, hixl makes one link at a time. All would wait behind pin.py's."""
    if any(key.startswith("channel_pool") for key in _global_config(options)):
        raise InvalidArgumentError(
            "backend_options: an Agent cannot use a channel_pool in global_resource_config; remove "
            "it, or use a PromptAgent or a DecodeAgent"
        )


def listen_host(settings: Settings) -> str:
    """The data port's IP address. It is never a wildcard: the library tells hosts apart by it."""
    bind = settings.listen.host
    advertise = settings.host
    host = own_address(advertise) if bind == WILDCARD else bind
    if host != advertise and transfer_backend_of(settings.backend_options) == "hixl":
        raise InvalidArgumentError(
            f"the hixl backend must be dialled at the address that it listens on, {host}, but "
            f"advertise is {advertise}; advertise an address of this host, and listen on it"
        )
    return host


def options_for(
    library: Any,
    given: Mapping[str, Any],
    *,
    device_id: int,
    listen: str | None,
    timeout_ms: int,
    link_keys: Sequence[bytes],
) -> dict[str, str]:
    """The options with which the library starts: pdkv's own, and then the user's.

    `given` has attributes of `LLMConfig`, or the library's own keys, which contain a dot.
    """
    config = library.LLMConfig()
    if uses_hixl(given) and not hasattr(config, "transfer_backend"):
        raise InvalidArgumentError(
            "backend_options: transfer_backend needs CANN 9.0 or later, and this one is older",
            status=Status.FEATURE_NOT_ENABLED,
        )
    has_global_config = hasattr(config, "global_resource_config")
    if _option(given, _GLOBAL_CONFIG) and not has_global_config:
        raise InvalidArgumentError(
            "backend_options: global_resource_config needs CANN 9.2 or later, and this one is "
            "older",
            status=Status.FEATURE_NOT_ENABLED,
        )
    config.device_id = device_id
    config.local_comm_res = ""  # selects the one-sided mode
    config.sync_kv_timeout = timeout_ms
    # Only the simulator can refuse links without the secret. Huawei's class ignores the attribute.
    config.link_keys = list(link_keys)
    if listen:
        config.listen_ip_info = listen
    raw = {}
    for name, value in given.items():
        if isinstance(value, Mapping):
            value = json.dumps(value)
        if "." in str(name):
            raw[name] = str(value)
        else:
            _set(config, name, value)
    options: dict[str, str] = config.generate_options() | raw
    if _selects_hixl_cs(_option(options, _RESOURCES)) and not uses_hixl(options):
        raise InvalidArgumentError(
            "backend_options: local_comm_res version 1.3 needs transfer_backend='hixl'; "
            "without it the library starts, and then every link fails"
        )
    if transfer_backend_of(options) == "hixl_cs" and has_global_config:
        _bound_channels(options)
    return options


def _bound_channels(options: dict[str, str]) -> None:
    given = _option(options, _GLOBAL_CONFIG) or "{}"
    config = _json_object(given)
    if config is None:
        raise invalid("global_resource_config", given, "a JSON object")
    options["llm.GlobalResourceConfig"] = json.dumps({_CHANNELS_KEY: _OUR_CHANNELS, **config})


def _set(config: Any, name: str, value: Any) -> None:
    if name in _SET_BY_PDKV:
        raise InvalidArgumentError(f"backend_options may not set {name}: {_SET_BY_PDKV[name]}")
    # The class accepts any attribute, so a misspelt one would be ignored silently.
    kind = type(config)
    known = [each for each in dir(kind) if getattr(getattr(kind, each), "fset", None)]
    if name not in known:
        raise unknown_name("backend option", name, sorted(set(known) - set(_SET_BY_PDKV)))
    if name in _RDMA:
        value = parse_int(name, value)
        allowed = _RDMA[name]
        if value not in allowed:
            raise invalid(name, value, f"from 0 to {allowed[-1]} in steps of {allowed.step}")
    if name == "transfer_backend" and value != "hixl":
        raise invalid(name, value, "'hixl' (or left out, for the default)")
    try:
        setattr(config, name, value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"backend option {name}={value!r}: {error}") from error


def _option(options: Mapping[str, Any], names: tuple[str, str]) -> Any:
    """An option's value under either name. The library's own key overrides the attribute."""
    attribute, key = names
    return options.get(key, options.get(attribute))


def _global_config(options: Mapping[str, Any]) -> Mapping[str, Any]:
    return _json_object(_option(options, _GLOBAL_CONFIG)) or {}


def _selects_hixl_cs(local_comm_res: object) -> bool:
    return (_json_object(local_comm_res) or {}).get("version") == _HIXL_CS_VERSION


def _json_object(value: object) -> Mapping[str, Any] | None:
    """An option that is given as a mapping or as JSON text, or None if it is neither."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except ValueError:
            return None
    return value if isinstance(value, Mapping) else None


def _text_of(path: object) -> str:
    """A file's text, or "" if it cannot be read. The library will then refuse the file itself."""
    try:
        return Path(path).read_text() if isinstance(path, str) else ""
    except (OSError, ValueError):
        return ""
