"""The `allow_dial` setting: which of the addresses that API clients name may be dialled."""

import contextlib
import fnmatch
import re
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network
from typing import NamedTuple

from pdkv.settings.parse import HOST_NAME, MAX_PORT, invalid, parse_ports

_ALL_PORTS = range(1, MAX_PORT + 1)


class Allowed(NamedTuple):
    """One entry of `allow_dial`."""

    hosts: IPv4Network | str  # a network, or a pattern for host names
    ports: range = _ALL_PORTS


LOOPBACK = (Allowed(IPv4Network("127.0.0.0/8")), Allowed("localhost"))


def parse_allowed(name: str, value: object) -> tuple[Allowed, ...]:
    """Read a list of entries, or text with commas or spaces between them."""
    entries = re.findall(r"[^\s,\[\]\"']+", value) if isinstance(value, str) else value
    if not isinstance(entries, list | tuple):
        raise invalid(name, value, "a list of networks or host names")
    return tuple(each if isinstance(each, Allowed) else _entry(name, each) for each in entries)


def _entry(name: str, entry: object) -> Allowed:
    hosts, colon, ports = str(entry).strip().lower().partition(":")
    allowed = parse_ports(f"the ports in {name}", ports) if colon else _ALL_PORTS
    with contextlib.suppress(ValueError):
        return Allowed(IPv4Network(hosts), allowed)
    if not HOST_NAME.fullmatch(hosts.removeprefix("*.")):
        wanted = "a network such as '10.2.0.0/16' or a name such as '*.svc', and then any ports"
        raise invalid(f"an entry of {name}", entry, wanted)
    return Allowed(hosts, allowed)


def allows(rules: Sequence[Allowed], host: str, port: int) -> bool:
    """Whether any rule allows an address.

    A host name is matched only against patterns. It is never resolved to see whether it is in an
    allowed network, since whoever owns the name chooses what it resolves to.
    """
    hosts = [rule.hosts for rule in rules if port in rule.ports]
    try:
        address = IPv4Address(host)
    except ValueError:
        if not HOST_NAME.fullmatch(host):
            return False
        return any(fnmatch.fnmatch(host.lower(), each) for each in hosts if isinstance(each, str))
    return any(address in each for each in hosts if isinstance(each, IPv4Network))
