"""What made a KV cache, as named parts that two sides compare wherever both have them."""

import hashlib
import re
from collections.abc import Mapping

from pdkv.settings.parse import invalid

MAX_PARTS = 32
_MAX_VALUE = 200  # characters; a longer value travels as its start and a digest
_PART_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)


def parse_identity(given: object) -> dict[str, str]:
    if given is None:
        return {}
    if not (
        isinstance(given, Mapping)
        and len(given) < MAX_PARTS  # the agent may add the weights' name
        and all(isinstance(each, str) for pair in given.items() for each in pair)
        and all(map(_PART_NAME.fullmatch, given))
    ):
        wanted = f"fewer than {MAX_PARTS} texts, under names of letters, digits, '_', '.' and '-'"
        raise invalid("identity", given, f"a mapping of {wanted}")
    return {name: _short(value) for name, value in given.items()}


def _short(value: str) -> str:
    text = ascii(value)[1:-1]  # a path need not be valid Unicode
    if len(text) <= _MAX_VALUE:
        return text
    return f"{text[: _MAX_VALUE // 2]}... {hashlib.sha256(text.encode()).hexdigest()}"


def differing(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str | None:
    """The name of the first part that both have, and that is not the same."""
    return next((name for name, value in ours.items() if theirs.get(name, value) != value), None)


def for_ticket(identity: Mapping[str, str], offer: str) -> str:
    """API clients see tickets, so this holds salted digests and no value."""
    return ",".join(map(":".join, _digests(identity, offer).items()))


def differing_from_ticket(identity: Mapping[str, str], offer: str, digests: str) -> str | None:
    theirs = dict(part.partition(":")[::2] for part in digests.split(","))
    return differing(_digests(identity, offer), theirs)


def _digests(identity: Mapping[str, str], offer: str) -> dict[str, str]:
    return {
        name: hashlib.sha256(f"{offer}:{value}".encode()).hexdigest()[:12]
        for name, value in identity.items()
    }
