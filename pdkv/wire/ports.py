"""Choosing the ports that an agent listens on."""

import errno
import random
import socket
from collections.abc import Iterator

from pdkv.errors import InvalidArgumentError

_TRIES = 64
_POOL = 64  # the ports from a pool's first on, which are used last
_LARGEST_POOL = 1024


def in_order(ports: range, first_engine: int) -> list[int]:
    """Those least likely to be an engine's come first, since it may not have started yet.

    Engine i of a pool listens on `first_engine` + i. Nobody knows the size of every pool on a
    host, but they all grow upwards, so we go downwards.
    """
    order = sorted(set(ports) - {first_engine}, reverse=True)
    if first_engine and min(ports) - _LARGEST_POOL < first_engine <= max(ports):
        return sorted(order, key=lambda port: first_engine < port < first_engine + _POOL)
    # An agent that restarts should get a new data port: a peer's library may be stuck on the old.
    half = len(order) // 2
    return random.SystemRandom().sample(order[:half], half) + order[half:]


def free_ports(host: str, ports: range | None, first_engine: int = 0) -> Iterator[int]:
    """Yield free ports. No other agent takes one meanwhile, but another program may."""
    cause: object = "the engine listens on the only one"
    for port in in_order(ports, first_engine) if ports else [0] * _TRIES:
        with socket.socket(socket.AF_UNIX) as claim:
            try:
                with socket.create_server((host, port)) as probe:
                    port = probe.getsockname()[1]
                    # An abstract name, which like a port is one network namespace's, and leaves
                    # no file. Nothing listens on it.
                    claim.bind(f"\0pdkv-port-{host}:{port}")
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS):
                    raise
                cause = error
                continue
            if ports or not (first_engine and 0 <= port - first_engine < _POOL):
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
