"""Checks of this host that hold with or without an NPU."""

import os
import platform
import socket
from collections.abc import Iterable, Iterator

import numpy as np

import pdkv
from pdkv import _native, sim
from pdkv.cache.kv_cache import KVCache
from pdkv.cache.layout import Cut, Selection
from pdkv.pump.gate import remedy_for
from pdkv.pump.places import host_copier
from pdkv.settings.parse import is_loopback
from pdkv.settings.settings import Settings
from pdkv.tools.doctor.findings import Finding

_SHORTEST_SECRET = 16
_PORTS_PER_DEVICE = 2
_TRANSPORT_FIXES = {
    "shm": "allow memfd_create and abstract Unix sockets",
    "cma": "set kernel.yama.ptrace_scope=0, or give the container CAP_SYS_PTRACE",
    "tcp": "bring the loopback interface up: ip link set lo up",
}


def check_host(settings: Settings, warnings: Iterable[str]) -> Iterator[Finding]:
    """Check this host. `warnings` are those that were issued while `settings` were loaded."""
    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    yield Finding("ok", "pdkv", f"{pdkv.__version__} on {system}")
    yield _native_module()
    for warning in warnings:
        yield Finding("warn", "settings", warning, "correct or unset that variable")
    yield _secret(settings)
    if settings.secret:
        yield _gate(settings)
    yield from _ports(settings)
    yield from _transports()


def _native_module() -> Finding:
    blocks = np.arange(4 * 4096, dtype=np.uint32).reshape(4, 1, -1)
    copied = np.zeros_like(blocks[:2])
    copier = host_copier(KVCache([blocks], block_size=1), copied.reshape(-1).view(np.uint8))
    copier.copy(Selection((Cut(0, 0, 1),), [3, 1], 0, 2), 0, gather=True)
    kernel = f"the {_native.copy_kernel()} kernel"
    if np.array_equal(copied, blocks[[3, 1]]):
        return Finding("ok", "native module", f"{kernel} gathers the right bytes")
    fix = "build pdkv again on this host, with `pip install --force-reinstall .` in its source"
    return Finding("FAIL", "native module", f"{kernel} gathers wrong bytes", fix)


def _secret(settings: Settings) -> Finding:
    fix = "put the output of `openssl rand -hex 32` in a file, and name it in PDKV_SECRET_FILE"
    if not settings.secret and settings.insecure:
        found = "none, and insecure is set: whoever reaches the ports can read KV"
        return Finding("warn", "secret", found, fix)
    if not settings.secret:
        return Finding("note", "secret", "none, so agents stay on loopback")
    if min(map(len, settings.secret)) < _SHORTEST_SECRET:
        found = f"shorter than {_SHORTEST_SECRET} bytes, so it can be guessed from a ticket"
        return Finding("warn", "secret", found, fix)
    return Finding("ok", "secret", f"{len(settings.secret)} set")


def _gate(settings: Settings) -> Finding:
    if settings.data_port_fenced:
        return Finding("note", "data port gate", "none: data_port_fenced says that you fence it")
    try:
        with socket.create_server(("127.0.0.1", 0)) as port:
            host, number = port.getsockname()
            _native.Gate(host, number).let_go()
    except OSError as error:
        found = f"none can be set ({error}), so an agent on an NPU starts only on loopback"
        return Finding("warn", "data port gate", found, remedy_for(error))
    return Finding("ok", "data port gate", "it admits only hosts that have proved the secret")


def _why_not(host: str, port: int) -> str:
    """Why nothing can listen there, or an empty string."""
    try:
        with socket.socket() as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((host, port))  # without listening, so that no peer gets in
    except OSError as error:
        return os.strerror(error.errno or 0)
    return ""


def _ports(settings: Settings) -> Iterable[Finding]:
    listen = settings.listen
    ports = settings.ports
    if why := _why_not(listen.host, 0):
        fix = "set PDKV_LISTEN to one of the addresses that `ip -4 address` shows"
        yield Finding("FAIL", "listen", f"cannot listen on {listen.host}: {why}", fix)
        return
    if why := _why_not(listen.host, listen.port):
        fix = "unless this host's engine is running there, choose another port in PDKV_LISTEN"
        yield Finding("warn", "listen", f"cannot listen on {listen}: {why}", fix)
    else:
        yield Finding("ok", "listen", f"{listen} is free" if listen.port else listen.host)
    if why := _why_not(settings.host, 0):
        fix = "links start from it, so set PDKV_ADVERTISE to an address of this host"
        yield Finding("warn", "advertise", f"{settings.host} is not this host's: {why}", fix)
    if ports is None:
        if not is_loopback(settings.host):
            fix = "set PDKV_PORTS to a range, and open it to the decode hosts alone"
            yield Finding("warn", "ports", "any port may be used, so no firewall can tell", fix)
        return
    free = sum(not _why_not(listen.host, port) for port in ports)
    found = f"{free} of {len(ports)} are free in {ports[0]}-{ports[-1]}"
    if free >= _PORTS_PER_DEVICE:
        yield Finding("ok", "ports", found)
    else:
        fix = f"widen PDKV_PORTS: each prompt device needs {_PORTS_PER_DEVICE}"
        yield Finding("FAIL", "ports", found, fix)


def _transports() -> Iterator[Finding]:
    """Which of the simulator's transports this host allows.

    The simulator falls back from one to the next, so only tcp, or one that is forced, must work.
    """
    forced = os.environ.get("PDKV_SIM_TRANSPORT", "").strip().lower()
    reasons = sim.transports()
    if forced and forced not in reasons:
        fix = f"unset it, or choose from {', '.join(reasons)}"
        yield Finding("FAIL", "CPU transport", f"PDKV_SIM_TRANSPORT is {forced!r}", fix)
    for name, why in reasons.items():
        check = f"CPU transport {name}"
        if not why:
            yield Finding("ok", check, "allowed")
        else:
            needed = name in (forced, "tcp")
            yield Finding("FAIL" if needed else "warn", check, why, _TRANSPORT_FIXES[name])
