"""Choosing the ports that an agent listens on."""

import random
import socket
from collections.abc import Iterator

from pdkv.errors import InvalidArgumentError

_TRIES = 8


def free_ports(host: str, ports: range | None) -> Iterator[int]:
    """Yield ports that were free a moment ago: the caller's own bind may still lose a race."""
    # Shuffled, since the ranks of an engine all start at once.
    for port in random.SystemRandom().sample(ports, len(ports)) if ports else [0] * _TRIES:
        try:
            with socket.create_server((host, port)) as probe:
                port = probe.getsockname()[1]
        except OSError as error:
            cause = error
            continue
        cause = OSError("it was taken meanwhile")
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
