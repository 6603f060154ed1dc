"""Parsers for values as people type them, shared by arguments, variables and the command line.

Each parser takes the name that an error should show, and the value. It accepts its own output too,
and raises InvalidArgumentError for anything that it cannot read.
"""

import difflib
import ipaddress
import itertools
import json
import math
import operator
import re
import reprlib
import socket
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from pdkv.errors import InvalidArgumentError
from pdkv.settings import limits

MAX_PORT = 65535
MAX_COUNT = 2**31 - 1
WILDCARD = "0.0.0.0"

_OCTET = r"(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
# An address in a ticket or a message: dialling it never needs a name server.
WireAddress = Annotated[str, Meta(pattern=rf"\A(?:{_OCTET}\.){{3}}{_OCTET}:[1-9][0-9]{{0,4}}\Z")]

# Integers are read so many at a time: as Python objects they take five times an array's room.
_CHUNK = 1 << 16
_LONGEST = 366 * 86400  # seconds; a longer duration is cut to this, so that no timer overflows
_QUANTITY = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([a-zµ]*)")
# fmt: off
_SECONDS = {
    "ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3,
    "": 1, "s": 1, "sec": 1,
    "m": 60, "min": 60, "h": 3600,
}
_BYTES = {
    "": 1, "b": 1,
    "k": 10**3, "kb": 10**3, "ki": 2**10, "kib": 2**10,
    "m": 10**6, "mb": 10**6, "mi": 2**20, "mib": 2**20,
    "g": 10**9, "gb": 10**9, "gi": 2**30, "gib": 2**30,
    "t": 10**12, "tb": 10**12, "ti": 2**40, "tib": 2**40,
}
_FLAGS = {
    "1": True, "true": True, "yes": True, "on": True,
    "0": False, "false": False, "no": False, "off": False,
}
# fmt: on
HOST_NAME = re.compile(r"(?![\d.]+\Z)[\w.-]+", re.ASCII)

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 100


def quoted(value: object) -> str:
    """Show someone else's value on one short line."""
    try:
        return _short.repr(value)
    except ValueError:  # it holds an integer with too many digits to print
        return f"<a huge {type(value).__name__}>"


def printable(text: str) -> str:
    """Escape someone else's text, so that it cannot start a line in a log or steer a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def invalid(name: str, value: object, wanted: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} must be {wanted}, not {quoted(value)}")


def unknown_name(kind: str, name: object, known: Iterable[str]) -> InvalidArgumentError:
    """The error for a misspelt name, with the nearest right one."""
    by_lower = {each.lower(): each for each in known}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower, n=1, cutoff=0.5)
    if nearest:
        hint = f"did you mean {by_lower[nearest[0]]!r}?"
    else:
        hint = f"the choices are {', '.join(by_lower.values())}"
    return InvalidArgumentError(f"unknown {kind} {quoted(name)}; {hint}")


def parse_int(name: str, value: Any, least: int = 0, most: float = 2**64) -> int:
    try:
        number = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        number = None
    if number is None or isinstance(value, bool) or number < least:
        raise invalid(name, value, f"a whole number, at least {least}")
    if number > most:
        raise invalid(name, value, f"a whole number, at most {most}")
    return number


def parse_count(name: str, value: Any) -> int:
    """A number that peers are told, and so must fit in a message."""
    return parse_int(name, value, 1, MAX_COUNT)


def parse_ints(name: str, values: Any, most: int) -> "array[int]":
    """A list, range, array, tensor or iterator of at most `most` integers."""
    if not isinstance(values, Sized):
        most = min(most, limits.ITERATOR_ITEMS)
        numbers = first_ints(name, values, most + 1)
        if len(numbers) > most:
            raise InvalidArgumentError(
                f"{name}= has not ended after {most} entries, which is the limit for an iterator; "
                "give a list or an array"
            )
        return numbers
    try:
        length = len(values)
    except (TypeError, OverflowError):  # an array of no dimensions, or a vast range
        raise invalid(name, values, f"a sequence of at most {most} integers") from None
    if length > most:
        raise InvalidArgumentError(f"{name}= has {length} entries; the limit is {most}")
    return first_ints(name, values, most)


def first_ints(name: str, values: Any, count: int) -> "array[int]":
    """Up to `count` integers from the start of `values`, which may be of any length, or endless."""
    numbers = array("q")
    try:
        if isinstance(values, str | bytes | bytearray | set | frozenset | dict):
            raise TypeError
        for chunk in _chunks(values, count):
            if chunk and isinstance(chunk[0], bool):  # a mask, not ids
                raise TypeError
            numbers.fromlist(chunk)
    except (TypeError, OverflowError):
        raise invalid(name, values, "a sequence of integers") from None
    return numbers


def _chunks(values: Any, count: int) -> Iterator[list[Any]]:
    if type(values) is list and len(values) <= count:
        yield values
    elif hasattr(values, "tolist"):  # which is far quicker than a tensor's iterator
        if getattr(values, "ndim", 1) != 1:
            raise TypeError
        count = min(count, len(values))
        for start in range(0, count, _CHUNK):
            part = values[start : min(start + _CHUNK, count)]
            yield part.tolist() if hasattr(part, "tolist") else list(part)
    else:
        items = itertools.islice(values, count)
        while chunk := list(itertools.islice(items, _CHUNK)):
            yield chunk


def parse_buffer(name: str, value: object, most: int) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise invalid(name, value, "bytes")
    nbytes = value.nbytes if isinstance(value, memoryview) else len(value)
    if nbytes > most:
        raise InvalidArgumentError(f"{name}= has {nbytes} bytes; the limit is {most}")
    return bytes(value)


def _quantity(value: object, units: Mapping[str, float]) -> float | None:
    """A number times its unit, or None if `value` is no such thing."""
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    if not match or match[2] not in units:
        return None
    amount = float(match[1]) * units[match[2]]
    return amount if math.isfinite(amount) else None


def parse_seconds(name: str, value: object, *, zero: bool = False) -> float:
    seconds = _quantity(value, _SECONDS)
    if seconds is None or (seconds == 0 and not zero):
        bound = "" if zero else " above zero"
        raise invalid(name, value, f"a duration{bound}, such as 2.5, '30s' or '500ms'")
    return min(seconds, _LONGEST)


def parse_bytes(name: str, value: object) -> int:
    amount = _quantity(value, _BYTES)
    if amount is None:
        raise invalid(name, value, "a size, such as 1048576, '256MiB' or '1GB'")
    if amount > limits.MEMORY_BYTES:
        raise invalid(name, value, f"a size of at most {limits.MEMORY_BYTES} bytes")
    return int(amount)


def parse_flag(name: str, value: object) -> bool:
    flag = _FLAGS.get(str(value).strip().lower())
    if flag is None:
        raise invalid(name, value, "true or false")
    return flag


def parse_choice(name: str, value: object, choices: Iterable[str]) -> str:
    word = str(value).strip().lower()
    if word not in choices:
        raise unknown_name(name, value, choices)
    return word


def parse_mapping(name: str, value: object) -> dict[Any, Any]:
    """A mapping, given as one or as a JSON object."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except ValueError as error:
            raise invalid(name, value, f"a JSON object ({error})") from None
    if not isinstance(value, Mapping):
        raise invalid(name, value, "a mapping or a JSON object")
    return dict(value)


def parse_host(name: str, value: object) -> str:
    """An IPv4 address; a host name is resolved, since LLM-DataDist takes nothing else."""
    host = value.strip() if isinstance(value, str) else ""
    try:
        return str(ipaddress.IPv4Address(WILDCARD if host == "*" else host))
    except ValueError:
        if not HOST_NAME.fullmatch(host):
            raise invalid(name, value, "an IPv4 address or a host name") from None
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError) as error:
        raise InvalidArgumentError(f"{name}: cannot resolve {quoted(host)}: {error}") from None


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    def for_engine(self, index: int) -> "Address":
        """Where engine `index` of a pool listens: `index` ports up, unless any port will do."""
        index = parse_int("the engine index", index, most=math.inf)
        if not self.port:
            return self
        if self.port + index > MAX_PORT:
            raise InvalidArgumentError(
                f"engine {index} would listen on port {self.port} + {index} = "
                f"{self.port + index}, past {MAX_PORT}; lower the base port"
            )
        return Address(self.host, self.port + index)


def parse_address(name: str, value: object, *, any_port: bool = False) -> Address:
    """`host:port`. With `any_port`, port 0 leaves the choice to the system."""
    text = str(value).strip() if isinstance(value, str | Address) else ""
    match = re.fullmatch(r"([^:/\s]+):(\d{1,5})", text, re.ASCII)
    least = 0 if any_port else 1
    if not match or not least <= int(match[2]) <= MAX_PORT:
        raise invalid(name, value, f"'host:port' (IPv4), with a port from {least} to {MAX_PORT}")
    return Address(parse_host(name, match[1]), int(match[2]))


def parse_ports(name: str, value: object) -> range:
    """Text such as `26000-26099`, with both ends included, or a Python range."""
    ports = value if isinstance(value, range) else None
    if match := re.fullmatch(r"(\d{1,5})(?:\s*[-:]\s*(\d{1,5}))?", str(value).strip()):
        ports = range(int(match[1]), int(match[2] or match[1]) + 1)
    if not ports or min(ports[0], ports[-1]) < 1 or max(ports[0], ports[-1]) > MAX_PORT:
        raise invalid(name, value, f"a range of ports within 1-{MAX_PORT}, such as '26000-26099'")
    return ports


def parse_name(name: str, value: object) -> str:
    """A request's id or an offer's name."""
    if not (isinstance(value, str) and 0 < len(value) <= limits.NAME_CHARACTERS):
        raise invalid(name, value, f"a string of 1 to {limits.NAME_CHARACTERS} characters")
    if not value.isascii() and value.encode(errors="replace").decode() != value:
        raise invalid(name, value, "valid Unicode")
    return value


def has_host_name(address: str) -> bool:
    """Whether `host:port` needs a lookup. ZeroMQ and the library never get such an address."""
    host = address.rpartition(":")[0]
    return bool(host.strip("0123456789."))


def is_loopback(address: str) -> bool:
    """Whether a parsed host or address stays on this machine."""
    return address.startswith("127.")
