"""Warnings about settings that are valid, but cannot do what they were most likely meant to.

An engine that cannot load KV recomputes it, so such a mistake would show only as a slow service,
long after the start. A mistake that makes the start fail needs no warning, and has none here.

Only `warn_about_cache` depends on what an agent does, since the two sides of a deployment often
share their variables.
"""

import warnings
from collections.abc import Mapping
from pathlib import Path

from pdkv.settings.parse import is_loopback, parse_ports
from pdkv.settings.policy import EFFECTS, TABLE, Action, Policy
from pdkv.settings.staging_area import AreaSize
from pdkv.status import Status

_SYSTEM = Path("/proc/sys/net/ipv4")
_PYTHON_SWITCH_INTERVAL = 0.005
_LEAST_LINK_TIMEOUT = 0.2

# Each row is a duration, another that it should not be less than, and what happens if it is.
_ORDER_OF_DURATIONS = (
    ("pull_timeout", "call_timeout", "a slow call overruns the deadline, and is never retried"),
    ("lease", "call_timeout", "an offer expires before a lost renewal is sent again"),
    ("lease", "heartbeat", "offers expire before a lost rank or link is noticed"),
    ("max_hold", "lease", "an offer still lasts for its first lease"),
    ("call_timeout", "wave_seconds", "a full wave times out"),
    ("call_timeout", "read_cost", "no read could end in time; a bare number is in seconds"),
    ("pull_timeout", "backoff", "a pull ends before its first retry"),
    ("max_backoff", "backoff", "every pause is max_backoff"),
)

# The library's options that pdkv sets itself, and what it sets them to.
_OUR_OPTIONS = {
    "ge.exec.deviceId": "the cache's device",
    "llm.listenIpInfo": "the data port that peers are told",
    "llm.SyncKvCacheWaitTime": "call_timeout",
    "llm.EnableCacheManager": "the one-sided mode",
    "llm.EnableRemoteCacheAccessible": "the one-sided mode",
}

# These can try again without using up any of `max_attempts`.
_FREE_OF_ATTEMPTS = (Action.INCREMENTAL, Action.RECLAIM, Action.SPLIT)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)  # always from this line, so Python shows each only once


def warn_about_hosts(*, listen: str, advertise: str) -> None:
    if is_loopback(advertise) and not is_loopback(listen):
        _warn(f"advertise={advertise} is loopback, so no other host can dial listen on {listen}")
    if is_loopback(listen) and not is_loopback(advertise):
        _warn(f"advertise={advertise} tells peers to dial there, but listen is on {listen} alone")


def warn_about_insecure(*, insecure: bool, has_secret: bool) -> None:
    if insecure and has_secret:
        _warn(
            "insecure beside a secret still refuses peers and tickets without it; it only lets an "
            "agent start with its data port open, where no gate can be set"
        )


def warn_about_ports(ports: range | None) -> None:
    if ports and len(_ephemeral_ports().intersection(ports)) > len(ports) / 2:
        _warn(
            f"ports={min(ports)}-{max(ports)} is in the range from which the system gives out "
            "ports to any connection (net.ipv4.ip_local_port_range), so they may be taken; move "
            "it, or reserve it in net.ipv4.ip_local_reserved_ports"
        )


def _ephemeral_ports() -> set[int]:
    """The ports that the system may give to any outgoing connection."""
    try:
        first, last = (_SYSTEM / "ip_local_port_range").read_text().split()
        reserved = (_SYSTEM / "ip_local_reserved_ports").read_text().replace(",", " ").split()
    except OSError:  # a sandbox may hide these files
        return set()
    ports = set(range(int(first), int(last) + 1))
    for each in reserved:
        ports.difference_update(parse_ports("a reserved range", each))
    return ports


def warn_about_durations(
    policy: Policy, *, lease: float, read_cost: float | None, switch_interval: float
) -> None:
    seconds = vars(policy) | {"lease": lease, "read_cost": read_cost or 0.0}
    named: set[str] = set()  # one wrong duration may break several rows, but gets one warning
    for name, other, result in _ORDER_OF_DURATIONS:
        if seconds[name] < seconds[other] and name not in named and other not in named:
            named |= {name, other}
            _warn(
                f"{name} ({seconds[name]:g} s) is less than {other} ({seconds[other]:g} s): "
                f"{result}"
            )
    if policy.link_timeout and policy.link_timeout < _LEAST_LINK_TIMEOUT:
        _warn(f"link_timeout is less than the {_LEAST_LINK_TIMEOUT:g} s that the library is given")
    if switch_interval > _PYTHON_SWITCH_INTERVAL:
        _warn(
            f"switch_interval ({switch_interval:g} s) is above Python's own 5 ms, and "
            "pdkv only ever shortens that; a bare number is in seconds"
        )


def warn_about_actions(policy: Policy) -> None:
    for status, action in policy.actions.items():
        if action is TABLE[status].action:
            continue
        override = f"the action {action} for {status}"
        needs_attempts = EFFECTS[action].again and action not in _FREE_OF_ATTEMPTS
        if status is Status.PREFIX_ALREADY_EXIST:
            if action is not Action.REJECT:
                _warn(f"{override} never applies: offer() can only reuse or reject")
        elif action is Action.REUSE:
            _warn(f"{override} never applies: only a shared prefix can be reused")
        elif needs_attempts and policy.max_attempts == 1:
            _warn(f"{override} never tries again, since max_attempts is 1")


def warn_about_backend_options(options: Mapping[str, object]) -> None:
    for key, meaning in _OUR_OPTIONS.items():
        if key in options:
            _warn(f"backend_options sets {key}, which overrides {meaning}; leave it to pdkv")


def warn_about_staging(*, staging_bytes: int, path: str) -> None:
    if staging_bytes and not AreaSize.of(staging_bytes).nbytes:
        _warn(
            f"staging_bytes={staging_bytes} is too small to stage anything; add a unit, as in "
            "128MiB"
        )
    if path == "staged" and not staging_bytes:
        _warn("path=staged cannot load anything with staging_bytes=0; drop one of the two")


def warn_about_cache(
    *, staging_bytes: int, path: str, largest_row: int, unregistrable: str, pulls: bool
) -> None:
    """Warn if the settings do not suit an agent's cache.

    `largest_row` is the most bytes in one row of any one tensor. `unregistrable` says why the
    cache cannot be read directly, and is empty if it can.
    """
    limit = AreaSize.of(staging_bytes).block_limit
    if 0 < limit < largest_row and path != "direct":
        _warn(
            f"staging_bytes={staging_bytes} is too small to stage this cache: an eighth "
            f"of it must hold one row of one tensor, which is {largest_row} bytes"
        )
    if pulls and path == "direct" and unregistrable:
        _warn(f"path=direct cannot load this cache, which must be staged ({unregistrable})")
