"""An offer's frontier: how many of its tokens are written, and so may be read."""

from collections.abc import Sequence

from pdkv.cache.layout import Group, Tables
from pdkv.cache.tables import check_written
from pdkv.core.offers.offer import Offer
from pdkv.errors import InvalidArgumentError
from pdkv.wire.messages import Claimed


def check_extension(offer: Offer, groups: Sequence[Group], tables: Tables, written: int) -> None:
    terms = offer.terms
    if not terms.written <= written <= terms.num_tokens:
        raise InvalidArgumentError(
            f"written is {written}, but request {terms.request_id!r} has {terms.written} of its "
            f"{terms.num_tokens} tokens written; to start again, revoke it with now=True"
        )
    check_written(tables, groups, written, written == terms.num_tokens)
    for group, old, new in zip(groups, terms.tables, tables, strict=True):
        held = group.blocks_for(terms.written)
        held = range(held.start, min(held.stop, len(old)))
        fixed = group.num_blocks and (group.prefix or terms.written == terms.num_tokens)
        if fixed and old[held.start : held.stop] != new[held.start : held.stop]:
            at = next(at for at in held if old[at : at + 1] != new[at : at + 1])
            now = f"block {new[at]}" if at < len(new) else "no block"
            raise InvalidArgumentError(
                f"blocks= has {now} at entry {at}, but readers were given {old[at]}; "
                "to move what is written, revoke it with now=True and offer it again"
            )


def claimed(offer: Offer, groups: Sequence[Group]) -> Claimed:
    """What a reader may know of it now."""
    terms, written, whole = offer.terms, offer.frontier, offer.whole
    tables = [
        table[: group.blocks_for(written).stop] if whole or group.prefix else []
        for group, table in zip(groups, terms.tables, strict=True)
    ]
    attachment = terms.attachment if whole else b""
    return Claimed(tables, written, offer.epoch, terms.grows, attachment)
