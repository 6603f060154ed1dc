"""Finds the library for a cache, and turns pdkv's settings into its options."""

import importlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from pdkv.cache.memory import torch_for
from pdkv.control.ports import own_address
from pdkv.errors import InvalidArgumentError
from pdkv.optional import require
from pdkv.parse import WILDCARD, invalid, parse_int, unknown_name
from pdkv.settings import Settings
from pdkv.status import Status

_SET_BY_PDKV = {
    "device_id": "it follows the cache's tensors",
    "listen_ip_info": "use listen=, advertise= and ports=",
    "sync_kv_timeout": "use Policy(call_timeout=)",
    "enable_cache_manager": "pdkv needs the one-sided mode",
    "enable_remote_cache_accessible": "pdkv needs the one-sided mode",
}
_RDMA = {"rdma_traffic_class": range(0, 256, 4), "rdma_service_level": range(8)}


def load(backend: Any, device: str) -> Any:
    """The module to use. NPU tensors never fall back to the simulator."""
    on_npu = device != "cpu"
    if backend == "auto":
        backend = "ascend" if on_npu else "sim"
    if backend == "sim":
        if on_npu:
            raise InvalidArgumentError(
                f"the cache is on {device}, and the simulator moves only CPU memory; "
                "use backend='ascend'"
            )
        return importlib.import_module("pdkv.sim")
    if backend == "ascend":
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


def uses_hixl(given: Mapping[str, Any]) -> bool:
    """That backend listens at both ends. With the default one, only the prompt side does."""
    return "transfer_backend" in given or "llm.TransferBackend" in given


def listen_host(settings: Settings) -> str:
    """The library takes this for the host's identity too, so it is never a wildcard."""
    bind, advertise = settings.listen.host, settings.host
    host = own_address(advertise) if bind == WILDCARD else bind
    if host != advertise and uses_hixl(settings.backend_options):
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
    """`given` has attributes of `LLMConfig`, or the library's own keys, which contain a dot."""
    config = library.LLMConfig()
    if uses_hixl(given) and not hasattr(config, "transfer_backend"):
        raise InvalidArgumentError(
            "backend_options: transfer_backend needs CANN 9.0 or later, and this one is older",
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
    if _selects_hixl_cs(options.get("llm.LocalCommRes")) and "llm.TransferBackend" not in options:
        raise InvalidArgumentError(
            "backend_options: local_comm_res version 1.3 needs transfer_backend='hixl'; "
            "without it the library starts, and then every link fails"
        )
    return options


def _set(config: Any, name: str, value: Any) -> None:
    if name in _SET_BY_PDKV:
        raise InvalidArgumentError(f"backend_options may not set {name}: {_SET_BY_PDKV[name]}")
    # The class accepts any attribute, so a misspelt one would be ignored silently.
    kind = type(config)
    known = [each for each in dir(kind) if getattr(getattr(kind, each), "fset", None)]
    if name not in known:
        raise unknown_name("backend option", name, sorted(set(known) - set(_SET_BY_PDKV)))
    if name in _RDMA:
        value, allowed = parse_int(name, value), _RDMA[name]
        if value not in allowed:
            raise invalid(name, value, f"from 0 to {allowed[-1]} in steps of {allowed.step}")
    if name == "transfer_backend" and value != "hixl":
        raise invalid(name, value, "'hixl' (or left out, for the default)")
    try:
        setattr(config, name, value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"backend option {name}={value!r}: {error}") from error


def _selects_hixl_cs(local_comm_res: str | None) -> bool:
    try:
        return bool(json.loads(local_comm_res or "{}")["version"] == "1.3")
    except (ValueError, KeyError, TypeError):
        return False
