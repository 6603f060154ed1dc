"""Settings that are valid, but cannot do what they were most likely meant to."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pdkv.settings.parse import is_loopback, parse_ports
from pdkv.settings.policy import EFFECTS, TABLE, Action, Policy
from pdkv.settings.staging_area import AreaSize
from pdkv.status import Status

if TYPE_CHECKING:
    from pdkv.settings.settings import Settings

_SYSTEM = Path("/proc/sys/net/ipv4")
_PYTHON_SWITCH_INTERVAL = 0.005
_LEAST_LINK_TIMEOUT = 0.2
_OURS = {
    "ge.exec.deviceId": "the cache's device",
    "llm.listenIpInfo": "the data port that peers are told",
    "llm.SyncKvCacheWaitTime": "call_timeout",
    "llm.EnableCacheManager": "the one-sided mode",
    "llm.EnableRemoteCacheAccessible": "the one-sided mode",
}


def in_settings(settings: "Settings") -> Iterator[str]:
    """A warning for each. None depends on the role, since both may share their variables."""
    yield from _network(settings)
    yield from _times(settings, settings.policy)
    yield from _actions(settings.policy)
    if not AreaSize.of(nbytes := settings.staging_bytes).nbytes:
        if nbytes:
            yield f"staging_bytes={nbytes} is too small to stage anything; add a unit, as in 128MiB"
        elif settings.path == "staged":
            yield "path=staged cannot load anything with staging_bytes=0; drop one of the two"
    for key in sorted(_OURS.keys() & settings.backend_options.keys()):
        yield f"backend_options sets {key}, which overrides {_OURS[key]}; leave it to pdkv"


def warn_about_cache(
    *, staging_bytes: int, path: str, largest_block: int, unregistrable: str, pulls: bool
) -> None:
    limit = AreaSize.of(staging_bytes).block_limit
    if 0 < limit < largest_block and path != "direct":
        _warn(
            f"staging_bytes={staging_bytes} is too small to stage this cache: an eighth "
            f"of it must hold one block of one tensor, which is {largest_block} bytes"
        )
    if pulls and path == "direct" and unregistrable:
        _warn(f"path=direct cannot load this cache, which must be staged ({unregistrable})")


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)  # always from this line, so Python shows each only once


def _network(settings: "Settings") -> Iterator[str]:
    listen, host, ports = settings.listen, settings.host, settings.ports
    if is_loopback(host) and not is_loopback(listen.host):
        yield f"advertise={host} is loopback, so no other host can dial listen on {listen.host}"
    if is_loopback(listen.host) and not is_loopback(host):
        yield f"advertise={host} tells peers to dial there, but listen is on {listen.host} alone"
    if settings.insecure and settings.secret:
        yield (
            "insecure beside a secret still refuses peers and tickets without it; it only lets an "
            "agent start with its data port open, where no gate can be set"
        )
    if ports is None:
        return
    name, usable = f"ports={min(ports)}-{max(ports)}", set(ports) - {settings._first_engine}
    if len(usable) < (1 if listen.port else 2):
        yield f"{name} is too small for one prompt device, which needs two ports; widen it"
    elif 2 * len(usable & _ephemeral_ports()) > len(usable):
        yield (
            f"{name} is in the range from which the system gives out ports to any connection "
            "(net.ipv4.ip_local_port_range), so they may be taken; move it, or reserve it in "
            "net.ipv4.ip_local_reserved_ports"
        )


def _ephemeral_ports() -> set[int]:
    with contextlib.suppress(OSError):  # a sandbox may hide them
        first, last = (_SYSTEM / "ip_local_port_range").read_text().split()
        reserved = (_SYSTEM / "ip_local_reserved_ports").read_text().replace(",", " ").split()
        ports = set(range(int(first), int(last) + 1))
        return ports.difference(*(parse_ports("a reserved range", each) for each in reserved))
    return set()


def _times(settings: "Settings", policy: Policy) -> Iterator[str]:
    times = vars(policy) | {"lease": settings.lease, "read_cost": settings.read_cost or 0.0}
    blamed: set[str] = set()
    for short, long, why in (
        ("pull_timeout", "call_timeout", "a slow call overruns the deadline, and is never retried"),
        ("lease", "call_timeout", "an offer expires before a lost renewal is sent again"),
        ("lease", "heartbeat", "offers expire before a lost rank or link is noticed"),
        ("max_hold", "lease", "an offer still lasts for its first lease"),
        ("call_timeout", "wave_seconds", "a full wave times out"),
        ("call_timeout", "read_cost", "no read could end in time; a bare number is in seconds"),
        ("pull_timeout", "backoff", "a pull ends before its first retry"),
        ("max_backoff", "backoff", "every pause is max_backoff"),
    ):
        if times[short] < times[long] and not blamed & {short, long}:
            blamed |= {short, long}
            yield f"{short} ({times[short]:g} s) is less than {long} ({times[long]:g} s): {why}"
    if policy.link_timeout and policy.link_timeout < _LEAST_LINK_TIMEOUT:
        yield f"link_timeout is less than the {_LEAST_LINK_TIMEOUT:g} s that the library is given"
    if settings.switch_interval > _PYTHON_SWITCH_INTERVAL:
        yield (
            f"switch_interval ({settings.switch_interval:g} s) is above Python's own 5 ms, and "
            "pdkv only ever shortens that; a bare number is in seconds"
        )


def _actions(policy: Policy) -> Iterator[str]:
    for status, action in policy.actions.items():
        name = f"the action {action} for {status}"
        if action is TABLE[status].action:
            continue
        if status is Status.PREFIX_ALREADY_EXIST:
            if action is not Action.REJECT:
                yield f"{name} never applies: offer() can only reuse or reject"
        elif action is Action.REUSE:
            yield f"{name} never applies: only a shared prefix can be reused"
        elif EFFECTS[action].again and policy.max_attempts == 1 and action not in _FREE_OF_ATTEMPTS:
            yield f"{name} never tries again, since max_attempts is 1"


_FREE_OF_ATTEMPTS = Action.INCREMENTAL, Action.RECLAIM, Action.SPLIT
