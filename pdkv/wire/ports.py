"""Choosing the ports that an agent listens on."""

import errno
import random
import socket
from collections.abc import Iterator

from pdkv.errors import InvalidArgumentError

_TRIES = 64  # how often the system is asked for any free port
_POOL = 64  # so many ports from that of a pool's first engine on are left to its engines
_LARGEST_POOL = 1024  # a pool that starts further below `ports` than this never reaches them


def in_order(ports: range, first_engine: int) -> list[int]:
    """The ports in the order in which to try them.

    Engine i of a pool listens on `first_engine` + i, and may not have started yet, so a port that
    is free may still be an engine's. We do not know how large the pool is, but it grows upwards. So
    we go downwards, and keep the ports just after `first_engine` for last.
    """
    order = sorted(set(ports) - {first_engine}, reverse=True)
    if first_engine and min(ports) - _LARGEST_POOL < first_engine <= max(ports):
        return sorted(order, key=lambda port: first_engine < port < first_engine + _POOL)
    # No engine is near. The upper half is shuffled so that an agent that restarts gets a new data
    # port, since a peer's library may still be stuck on the old one.
    half = len(order) // 2
    return random.SystemRandom().sample(order[:half], half) + order[half:]


def port_before(port: int, first_engine: int) -> int | None:
    """Where the engine before this one listens, if this is a later engine of a pool."""
    return port - 1 if first_engine and 0 < port - first_engine < _LARGEST_POOL else None


def free_ports(host: str, ports: range | None, first_engine: int = 0) -> Iterator[int]:
    """Yield free ports, and raise when there are no more.

    No other agent takes a port while the caller is trying it, but another program may.
    """
    cause: object = "the engine listens on the only one"
    for port in in_order(ports, first_engine) if ports else [0] * _TRIES:
        with socket.socket(socket.AF_UNIX) as claim:
            try:
                with socket.create_server((host, port)) as probe:
                    port = probe.getsockname()[1]
                    # Agents lock a port by binding this name. It is abstract, so it leaves no
                    # file, and like the port it belongs to one network namespace.
                    claim.bind(f"\0pdkv-port-{host}:{port}")
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS):
                    raise
                cause = error
                continue
            if not ports and first_engine and first_engine <= port < first_engine + _POOL:
                continue  # the system has chosen a port that an engine may need
            cause = "it was taken meanwhile"
            yield port
    where = f"ports={ports[0]}-{ports[-1]}" if ports else "any port"
    raise InvalidArgumentError(
        f"cannot listen on {host} with {where} ({cause}); each prompt device needs two ports "
        "and every other agent one, on an address of this host"
    )


def own_address(advertised: str) -> str:
    """`advertised` if this host has it; or, behind a NAT, the address that leads to it."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.bind((advertised, 0))
        except OSError:
            try:
                probe.connect((advertised, 1))  # this only looks up the route, and sends nothing
            except OSError as error:
                raise InvalidArgumentError(
                    f"advertise={advertised} is not an address of this host, and no route leads to "
                    f"it ({error.strerror}); give this host's address in listen="
                ) from None
        return str(probe.getsockname()[0])
