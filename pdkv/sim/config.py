"""llm_datadist's configuration classes, and what an instance makes of its options.

As in the library, a user sets attributes on an LLMConfig, which turns them into a dict of strings
for `init`. `Settings.read` parses that dict again, along with the simulator's own variables.
"""

import functools
import ipaddress
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from pdkv.errors import InvalidArgumentError
from pdkv.sim.codes import INT32, UINT16, UINT32, UINT64, check_int, check_type, invalid
from pdkv.sim.profiles import Profile, find_profile
from pdkv.sim.releases import Release, current_release

TRANSPORTS = ("shm", "cma", "tcp")  # fastest first
_LINK_KEYS = "pdkv.LinkKeys"
_KEY_BYTES = 32
_CHANNELS_KEY = "comm_resource_config.max_active_channels"
_DEFAULT_CHANNELS = 128


class LLMRole(IntEnum):
    PROMPT = 1
    DECODER = 2
    MIX = 3


def _ip_number(ip: str | int) -> int:
    check_type("ip", ip, str, int)
    if isinstance(ip, int):
        check_int("ip", ip, UINT32)
        return ip
    try:
        return int.from_bytes(ipaddress.IPv4Address(ip).packed, "little")
    except ValueError:
        raise RuntimeError(f"{ip!r} is not an IPv4 address") from None


def ip_text(number: int) -> str:
    return str(ipaddress.IPv4Address(number.to_bytes(4, "little")))


class LLMClusterInfo:
    """One peer in a call to link or unlink."""

    def __init__(self) -> None:
        self._remote_cluster_id: int | None = None
        self.remote_role_type: int | None = None
        self.local_ip_info_list: list[tuple[int, int]] = []
        self.remote_ip_info_list: list[tuple[int, int]] = []

    @property
    def remote_cluster_id(self) -> int | None:
        return self._remote_cluster_id

    @remote_cluster_id.setter
    def remote_cluster_id(self, value: int) -> None:
        check_int("remote_cluster_id", value, UINT64)
        self._remote_cluster_id = value

    def append_local_ip_info(self, ip: str | int, port: int) -> None:
        check_int("port", port, UINT16)
        self.local_ip_info_list.append((_ip_number(ip), port))

    def append_remote_ip_info(self, ip: str | int, port: int) -> None:
        check_int("port", port, UINT16)
        self.remote_ip_info_list.append((_ip_number(ip), port))


class _Option(property):
    """An attribute of LLMConfig that is checked when set, and becomes the option `key`."""

    def __init__(self, key: str, kind: type, allowed: range | None = None, least: int = 0) -> None:
        super().__init__(self._get, self._set)
        self.key = key
        self._kind = kind
        self._allowed = allowed  # the range of its C type, outside which it is a ValueError
        self._least = least  # below which it is PARAM_INVALID

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def _get(self, config: "LLMConfig") -> Any:
        return config._values.get(self.key)

    def _set(self, config: "LLMConfig", value: Any) -> None:
        if self._name == "sync_kv_timeout" and isinstance(value, str):
            value = int(value)
        check_type(self._name, value, self._kind)
        if self._allowed is not None:
            check_int(self._name, value, self._allowed)
            if value < self._least:
                raise invalid(f"{self._name} is {value}, but must be at least {self._least}")
        config._values[self.key] = value


class LLMConfig:
    """Set attributes, then pass generate_options() to init.

    As in the library, a misspelt attribute is silently ignored.
    """

    device_id = _Option("ge.exec.deviceId", int, INT32)
    local_comm_res = _Option("llm.LocalCommRes", str)
    listen_ip_info = _Option("llm.listenIpInfo", str)
    sync_kv_timeout = _Option("llm.SyncKvCacheWaitTime", int, INT32, least=1)
    enable_cache_manager = _Option("llm.EnableCacheManager", bool)
    enable_remote_cache_accessible = _Option("llm.EnableRemoteCacheAccessible", bool)
    transfer_backend = _Option("llm.TransferBackend", str)
    global_resource_config = _Option("llm.GlobalResourceConfig", str)
    rdma_traffic_class = _Option("llm.RdmaTrafficClass", int, UINT32)
    rdma_service_level = _Option("llm.RdmaServiceLevel", int, UINT32)
    mem_pool_cfg = _Option("llm.MemPoolConfig", str)
    host_mem_pool_cfg = _Option("llm.HostMemPoolConfig", str)
    link_total_time = _Option("llm.LinkTotalTime", int, UINT32)
    link_retry_count = _Option("llm.LinkRetryCount", int, UINT32)

    def __init__(self) -> None:
        self._values: dict[str, str | int] = {}
        # Not in the library. The data port admits only peers that prove one of these keys.
        self.link_keys: list[bytes] = []

    def generate_options(self) -> dict[str, str]:
        options = {}
        for name, value in self._values.items():
            options[name] = value if isinstance(value, str) else str(int(value))  # True is "1"
        if any(not isinstance(key, bytes) or len(key) != _KEY_BYTES for key in self.link_keys):
            raise invalid(f"each of link_keys must be {_KEY_BYTES} bytes")
        if self.link_keys:
            options[_LINK_KEYS] = " ".join(key.hex() for key in self.link_keys)
        return options


@functools.cache
def config_class(release: Release) -> type:
    """LLMConfig without the options that the release lacks, so that setting one does nothing."""
    if not release.missing_options:
        return LLMConfig
    missing = (*release.missing_options, "__dict__", "__weakref__")
    members = {name: member for name, member in vars(LLMConfig).items() if name not in missing}
    return type("LLMConfig", (), members)


@dataclass(frozen=True)
class Settings:
    """An instance's options, and the environment as it was at init."""

    release: Release
    hixl: bool  # whether the backend is hixl, with either of its engines
    hixl_cs: bool  # whether it is hixl with the hixl_cs engine
    channels: int  # how many links can read at once on hixl_cs
    listen: tuple[str, int] | None
    timeout: float  # of one read, in seconds
    keys: tuple[bytes, ...]  # of which a dialler must prove one, if there are any
    transport: str | None  # the one that is forced
    profile: Profile | None
    needs_local_ip: bool  # whether each cluster to link must name a local IP
    can_link: bool  # false if the options ask for hixl_cs where it cannot be had

    @classmethod
    def read(cls, options: Mapping[str, str]) -> "Settings":
        check_type("options", options, dict)
        for key, value in options.items():
            check_type("an option's name", key, str)
            check_type(f"option {key}", value, str)
        resources = options.get(LLMConfig.local_comm_res.key)
        _check_one_sided(options)
        if LLMConfig.device_id.key not in options:
            raise invalid("device_id is not set")
        listen = options.get(LLMConfig.listen_ip_info.key)
        release = current_release()
        backend = options.get(LLMConfig.transfer_backend.key)
        if "transfer_backend" in release.missing_options:
            backend = None
        if backend not in (None, "hixl"):
            raise invalid(f'transfer_backend is {backend!r}, but the only one is "hixl"')
        if backend and not listen:
            raise invalid(
                f'transfer_backend "hixl" needs listen_ip_info ({LLMConfig.listen_ip_info.key})'
            )
        transport = _forced_transport()
        profile = os.environ.get("PDKV_SIM_PROFILE")
        config = _global_config(options, release) if backend else {}
        if resources:
            wants_cs = '"1.3"' in resources
        else:
            wants_cs = bool(config.get("comm_resource_config.protocol_desc"))
        hixl_cs = wants_cs and bool(backend) and release.has_hixl_cs
        return cls(
            release=release,
            hixl=bool(backend),
            hixl_cs=hixl_cs,
            channels=_channels(config),
            listen=_listen_address(listen) if listen else None,
            timeout=int(options.get(LLMConfig.sync_kv_timeout.key, "1000")) / 1000,
            keys=tuple(bytes.fromhex(key) for key in options.get(_LINK_KEYS, "").split()),
            transport=transport,
            profile=find_profile(profile, "PDKV_SIM_PROFILE") if profile else None,
            needs_local_ip=not resources,
            can_link=hixl_cs or not wants_cs,
        )


def _check_one_sided(options: Mapping[str, str]) -> None:
    """The one-sided mode needs two options, which local_comm_res turns on by default."""
    default = "1" if LLMConfig.local_comm_res.key in options else "0"
    for option in (LLMConfig.enable_cache_manager, LLMConfig.enable_remote_cache_accessible):
        if options.get(option.key, default) != "1":
            raise invalid(
                f"pdkv.sim has only the one-sided mode, which needs {option.key}: set "
                'local_comm_res (to "" if in doubt), which turns it on'
            )


def _forced_transport() -> str | None:
    name = os.environ.get("PDKV_SIM_TRANSPORT") or "auto"
    if name == "auto":
        return None
    if name not in TRANSPORTS:
        raise InvalidArgumentError(f"PDKV_SIM_TRANSPORT is {name!r}: use shm, cma, tcp or auto")
    return name


def _global_config(options: Mapping[str, str], release: Release) -> Mapping[str, Any]:
    text = options.get(LLMConfig.global_resource_config.key)
    if not text or "global_resource_config" in release.missing_options:
        return {}
    try:
        config = json.loads(text)
    except ValueError:
        config = None
    if not isinstance(config, dict):
        raise invalid(f"global_resource_config is {text!r}, but must be a JSON object")
    return config


def _channels(config: Mapping[str, Any]) -> int:
    text = str(config.get(_CHANNELS_KEY, _DEFAULT_CHANNELS))
    if not text.isdecimal() or int(text) not in UINT32[1:]:
        raise invalid(f"{_CHANNELS_KEY} is {text}, but must be a whole number of at least 1")
    return int(text)


def _listen_address(text: str) -> tuple[str, int]:
    if text.count(":") != 1:
        raise invalid(f"listen_ip_info is {text!r}, but must be ipv4:port")
    host, port = text.split(":")
    if int(port) not in UINT16[1:]:
        raise invalid(f"the port of listen_ip_info is {port}, outside 1 to 65535")
    try:
        return ip_text(_ip_number(host)), int(port)
    except RuntimeError as error:
        raise invalid(f"listen_ip_info: {error}") from None
